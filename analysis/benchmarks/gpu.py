"""Test and time `training.kernels = "graphs"` on this machine's GPU, and print a Markdown table.

    python analysis/benchmarks/gpu.py [--cifar10 DIRECTORY] [PART…]

Each netsim figure is the wall time of `python -m netsim`. A step's time is the difference between
a long and a short run, so it includes the radio, aggregation, evaluation and storage. A part
that fails is reported, and the others still run. SpikingJelly's part needs that package.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

DIRECTORY = Path(__file__).parent
WORKLOADS = DIRECTORY / "gpu_workloads.py"
SHORT_ROUND_COUNT = 5
PFL_KEYS = {
    "model.name": f"{WORKLOADS}:create_pfl_network",
    "model.spiking": "false",
    "model.encoding": "direct",
    "devices.count": 1000,
    "scheduling.policy": "random",
    "scheduling.devices_per_round": 50,
    "training.batch_size": 10,
    "training.local_steps": 5,
    "uplink.scheme": "ideal",  # pfl-research has no radio
    "evaluation.every_rounds": 10,
}

type Rows = Iterator[tuple[str, str]]


def run_python(*arguments: object) -> str:
    """Return the last line that a Python process prints."""
    command = [sys.executable, *map(str, arguments)]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return output.strip().rpartition("\n")[2]


def measure_run_s(scenario: str, keys: dict, round_count: int) -> float:
    keys = {"training.device": "cuda", "training.kernels": "graphs", "rounds": round_count} | keys
    options = [f"--set={key}={value}" for key, value in keys.items()]
    with tempfile.TemporaryDirectory() as directory:
        start_s = time.perf_counter()
        run_python("-m", "netsim", scenario, *options, "--out", f"{directory}/run", "--quiet")
        return time.perf_counter() - start_s


def measure_steps(label: str, scenario: str, keys: dict, rounds: int, round_steps: int) -> Rows:
    measure_run_s(scenario, keys, 1)  # fills Triton's and Numba's caches
    short_s, long_s = (measure_run_s(scenario, keys, n) for n in (SHORT_ROUND_COUNT, rounds))
    step_ms = 1e3 * (long_s - short_s) / ((rounds - SHORT_ROUND_COUNT) * round_steps)
    yield f"{label}, one step", f"{step_ms:.3f} ms"
    yield f"{label}, {rounds} rounds with start-up", f"{long_s:.1f} s"


def run_tests(data_keys: dict) -> Rows:
    tests = DIRECTORY.parents[1] / "tests/training/cuda"
    yield "Tests", run_python("-m", "pytest", "-q", tests)


def measure_paper(data_keys: dict) -> Rows:
    return measure_steps("`paper_cifar10`", "paper_cifar10", data_keys, 100, 20 * 5)


def measure_pfl(data_keys: dict) -> Rows:
    return measure_steps("pfl-research's task", "circle_120m", data_keys | PFL_KEYS, 300, 50 * 5)


def measure_spikingjelly(data_keys: dict) -> Rows:
    for form in ("spikingjelly", "spikingjelly-float32-state"):
        yield f"{form}, one step", f"{run_python(DIRECTORY / 'gpu_peers.py', form)} ms"


def measure_norse(data_keys: dict) -> Rows:
    for form in ("norse", "norse-compiled"):
        yield f"{form}, one step", f"{run_python(DIRECTORY / 'gpu_peers.py', form)} ms"


PARTS = {
    "tests": run_tests,
    "paper": measure_paper,
    "pfl": measure_pfl,
    "spikingjelly": measure_spikingjelly,
    "norse": measure_norse,
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=PARTS, help="default: all")
    parser.add_argument("--cifar10", help="a Parquet copy of CIFAR-10; default: random images")
    arguments = parser.parse_args()
    data_keys = {"data.dataset": f"{WORKLOADS}:create_random_images"}
    if arguments.cifar10:
        data_keys = {"data.dataset": "parquet", "data.path": arguments.cifar10}

    import torch

    if not torch.cuda.is_available():
        parser.error("torch finds no CUDA device")
    print(f"| {torch.cuda.get_device_name()}, torch {torch.__version__} | |\n|---|---:|")
    failure_count = 0
    for name in arguments.parts or PARTS:
        try:
            for label, value in PARTS[name](data_keys):
                print(f"| {label} | {value} |", flush=True)
        except subprocess.CalledProcessError as error:
            print(error.stdout, file=sys.stderr)
            print(f"| {name} | failed with status {error.returncode} |", flush=True)
            failure_count += 1
    return int(failure_count > 0)


if __name__ == "__main__":
    sys.exit(main())
