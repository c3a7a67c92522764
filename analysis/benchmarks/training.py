"""Training speed and memory through `python -m netsim`, beside plain Norse and SpikingJelly.

    python analysis/benchmarks/training.py [--quick] [PART…]

Prints Markdown tables. Every measurement is a fresh process; run it on an idle machine. The images
are random, since no timing depends on what they show. `fleet` needs 9 GB of temporary disk.
"""

import argparse
import importlib.util
import io
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import tomllib
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

BASELINES = Path(__file__).with_name("training_baselines.py")
# The glibc malloc settings that netsim uses. The baseline libraries do not set them.
MALLOC_ENVIRONMENT = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**30)}
STEP_MULTIPLIER = {"cpu": 1, "cuda": 4}  # a GPU's steps are short, so more of them are timed


@dataclass(frozen=True)
class BenchmarkSize:
    batch: int
    images: int
    rounds: int  # of ResNet-18, with twenty SGD steps in each
    baseline_steps: int
    main_rounds: int
    repeats: int
    max_device_count: int


FULL = BenchmarkSize(
    128, 60_000, rounds=3, baseline_steps=4, main_rounds=30, repeats=2, max_device_count=200
)
QUICK = BenchmarkSize(
    8, 600, rounds=1, baseline_steps=1, main_rounds=2, repeats=1, max_device_count=4
)


@dataclass(frozen=True)
class Measurement:
    time_s: float
    peak_gb: float
    output: dict


def measure_process(command: list, environment: dict[str, str] | None = None) -> Measurement:
    """Return a process's wall time, peak resident memory and JSON output, if any."""
    start_s = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, *map(str, command)],
        stdout=subprocess.PIPE,
        env=os.environ | (environment or {}),
    )
    text = process.stdout.read().decode()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"failed: {' '.join(map(str, command))}")
    peak_gb = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
    output = json.loads(text) if text.startswith("{") else {}
    return Measurement(time.perf_counter() - start_s, peak_gb, output)


class Benchmark:
    def __init__(self, size: BenchmarkSize, directory: Path) -> None:
        self.size, self.directory, self.compiled = size, directory, set()
        self.measure_resnet, self.measure_baseline = (
            cache(self._measure_resnet),
            cache(self._measure_baseline),
        )
        rng, files = np.random.default_rng(1), []
        for _ in range(100):
            Image.fromarray(rng.integers(256, size=(32, 32, 3), dtype=np.uint8)).save(
                file := io.BytesIO(), "jpeg"
            )
            files.append({"bytes": file.getvalue(), "path": None})
        (directory / "data").mkdir()
        for split, count in (("train", size.images * 5 // 6), ("test", size.images // 6)):
            cells = pa.array(files).take(np.arange(count) % 100)
            table = pa.table({"img": cells, "label": np.arange(count) % 10})
            pq.write_table(table, directory / "data" / f"{split}.parquet")

    def measure_netsim(self, scenario: str, overrides: dict) -> Measurement:
        out = self.directory / "run"
        overrides = {"training.device": "cpu"} | overrides
        settings = [f"--set={key}={value}" for key, value in overrides.items()]
        run = measure_process(
            ["-m", "netsim", scenario, *settings, "--out", out, "--overwrite", "--quiet"]
        )
        info = json.loads((out / "run.json").read_text())
        info["scenario"] = tomllib.loads((out / "scenario.toml").read_text())
        return Measurement(run.time_s, run.peak_gb, info)

    def measure_cifar(
        self,
        precision: str,
        devices: int,
        rounds: int,
        steps: int = 5,
        extra_overrides: dict | None = None,
    ) -> Measurement:
        """Time the rounds, tables and checkpoints of paper_cifar10, excluding evaluation."""
        if precision not in self.compiled:  # Numba compiles on first use; this calls every kernel
            self.measure_netsim("circle_120m", {"rounds": 1, "training.precision": precision})
            self.compiled.add(precision)
        overrides = {
            "devices.count": devices,
            "rounds": rounds,
            "training.local_steps": steps,
            "training.batch_size": self.size.batch,
            "training.precision": precision,
            "data.dataset": "parquet",
            "data.path": self.directory / "data",
            "evaluation.max_samples": 128,
        }
        run = self.measure_netsim("paper_cifar10", overrides | (extra_overrides or {}))
        host_s = run.output["host_s"]
        busy_s = host_s["rounds"] + host_s["tables"] + host_s["checkpoints"] - host_s["evaluation"]
        return Measurement(busy_s, run.peak_gb, run.output)

    def _measure_resnet(
        self, precision: str, device: str = "cpu", kernels: str = "fused"
    ) -> Measurement:
        """Time one SGD step with four devices, after one warm-up round."""
        rounds = self.size.rounds * STEP_MULTIPLIER[device]
        overrides = {"training.device": device, "training.kernels": kernels}
        if device == "cuda":  # Triton compiles on first use
            self.measure_cifar(precision, 1, 1, 1, overrides)
        first, full = (
            self.measure_cifar(precision, 4, n, extra_overrides=overrides) for n in (1, 1 + rounds)
        )
        return Measurement((full.time_s - first.time_s) / (20 * rounds), full.peak_gb, {})

    def _measure_baseline(
        self, library: str, precision: str, keep_memory: bool = False, device: str = "cpu"
    ) -> Measurement:
        """Time one baseline SGD step in the faster of the two memory layouts."""
        size = self.size
        command = [BASELINES, "resnet", "--library", library, "--precision", precision]
        command += ["--device", device, "--count", size.baseline_steps * STEP_MULTIPLIER[device]]
        command += ["--batch", size.batch, "--images", size.images]
        environment = MALLOC_ENVIRONMENT if keep_memory else None
        runs = [
            measure_process(command + layout, environment) for layout in ([], ["--channels-last"])
        ]
        best = min(runs, key=lambda run: run.output["step_s"])
        return Measurement(best.output["step_s"], best.peak_gb, {})


def print_table(header: str, rows: list[list[str]]) -> None:
    lines = [header.split(" | "), ["---"] * (header.count("|") + 1), *rows]
    print("".join(f"| {' | '.join(line)} |\n" for line in lines), flush=True)


def print_comparison(benchmark: Benchmark, cases: list[tuple[str, str, Measurement]]) -> None:
    rows = []
    for precision, name, baseline in cases:
        netsim_result = benchmark.measure_resnet(precision)
        times = [
            f"{netsim_result.time_s:.3f} s",
            f"{baseline.time_s:.3f} s",
            f"{baseline.time_s / netsim_result.time_s:.2f}×",
        ]
        rows.append(
            [
                precision,
                name,
                *times,
                f"{netsim_result.peak_gb:.2f} GB",
                f"{baseline.peak_gb:.2f} GB",
            ]
        )
    print_table(
        "netsim in | Baseline | netsim's step | Its step | Speed-up | netsim's peak | Its peak",
        rows,
    )


def benchmark_norse(benchmark: Benchmark) -> None:
    plain = benchmark.measure_baseline("norse", "float32")
    print_comparison(
        benchmark, [(precision, "Norse, float32", plain) for precision in ("bfloat16", "float32")]
    )


def benchmark_allocator(benchmark: Benchmark) -> None:
    tuned = benchmark.measure_baseline("norse", "float32", keep_memory=True)
    name = "Norse, float32, keeping freed memory"
    print_comparison(benchmark, [(precision, name, tuned) for precision in ("bfloat16", "float32")])


def benchmark_spikingjelly(benchmark: Benchmark) -> None:
    if importlib.util.find_spec("spikingjelly") is None:
        print("SpikingJelly is not installed: pip install spikingjelly\n")
        return
    precisions = ("bfloat16", "float32")
    print_comparison(
        benchmark,
        [
            (p, f"SpikingJelly, {p}", benchmark.measure_baseline("spikingjelly", p))
            for p in precisions
        ],
    )


def benchmark_cuda(benchmark: Benchmark) -> None:
    probe = "import torch; print('{\"gpus\": %d}' % torch.cuda.device_count())"
    if not measure_process(["-c", probe]).output["gpus"]:
        print("There is no CUDA device.\n")
        return
    baseline_s = benchmark.measure_baseline("norse", "float32", device="cuda").time_s
    rows = [["Norse, float32", f"{1e3 * baseline_s:.1f} ms", ""]]
    for precision, kernels in (("bfloat16", "fused"), ("float32", "fused"), ("float32", "plain")):
        netsim_s = benchmark.measure_resnet(precision, "cuda", kernels).time_s
        times = [f"{1e3 * netsim_s:.1f} ms", f"{baseline_s / netsim_s:.2f}×"]
        rows.append([f"netsim, {kernels}, {precision}", *times])
    print_table("On the GPU | Step | Speed-up", rows)


def benchmark_main(benchmark: Benchmark) -> None:
    """Time whole processes, including imports. Norse uses its fastest thread count and layout."""
    size = benchmark.size
    benchmark.measure_netsim("circle_120m", {"rounds": 1})
    variants = [
        ["--threads", n, *layout]
        for n in {1, os.cpu_count()}
        for layout in ([], ["--channels-last"])
    ]
    best = min(
        variants,
        key=lambda variant: measure_process([BASELINES, "fedavg", "--count", 2, *variant]).output[
            "round_s"
        ],
    )
    netsim_result, baseline_result = [], []
    for _ in range(size.repeats):
        netsim_result.append(benchmark.measure_netsim("circle_120m", {"rounds": size.main_rounds}))
        baseline_result.append(
            measure_process([BASELINES, "fedavg", "--count", size.main_rounds, *best])
        )
    netsim_s, baseline_s = (
        statistics.mean(run.time_s for run in runs) for runs in (netsim_result, baseline_result)
    )
    rows = [
        [
            name,
            str(threads),
            ", ".join(f"{run.time_s:.1f} s" for run in runs),
            f"{runs[0].output['accuracy']:.1%}",
            ratio,
        ]
        for name, threads, runs, ratio in (
            (
                "netsim",
                netsim_result[0].output["scenario"]["training"]["threads"],
                netsim_result,
                f"{baseline_s / netsim_s:.2f}×",
            ),
            ("Norse FedAvg loop", best[1], baseline_result, ""),
        )
    ]
    print_table("Main scenario | Threads | Whole process | Accuracy | Speed-up", rows)


def benchmark_fleet(benchmark: Benchmark) -> None:
    """Measure peak memory. One step per device fills the update store."""
    rows = []
    for devices, rounds, steps in ((2, 2, 5), (benchmark.size.max_device_count, 1, 1)):
        run = benchmark.measure_cifar("bfloat16", devices, rounds, steps)
        budget_gb = run.output["scenario"]["storage"]["update_budget_mb"] / 1e3
        rows.append([str(devices), f"{run.peak_gb:.2f} GB", f"{budget_gb:.2f} GB"])
    print_table("Devices | Peak memory | The update store's budget", rows)


def benchmark_blocks(benchmark: Benchmark) -> None:
    """Measure the host time that block fading adds to a round. Training is timed only once."""
    devices = min(20, benchmark.size.max_device_count)
    plain = benchmark.measure_cifar("bfloat16", devices, 1)
    block_fading = {
        "channel.fading": "block",
        "channel.coherence_slots": 15,
        "channel.coherence_rbs": 13,
    }
    rows, rest_s = [], plain.time_s - plain.output["host_s"]["training"]
    for csi in ("perfect", "estimated"):
        run = benchmark.measure_cifar(
            "bfloat16", devices, 1, 1, block_fading | {"channel.csi": csi}
        )
        added_s = run.time_s - run.output["host_s"]["training"] - rest_s
        times = [f"{plain.time_s:.1f} s", f"{added_s:.2f} s", f"{added_s / plain.time_s:.1%}"]
        rows.append([csi, str(run.output["designs"]), *times])
    print_table("Channel knowledge | Blocks | A round with one block | Added | Share", rows)


if __name__ == "__main__":
    benchmarks = (
        benchmark_norse,
        benchmark_allocator,
        benchmark_spikingjelly,
        benchmark_cuda,
        benchmark_main,
        benchmark_fleet,
        benchmark_blocks,
    )
    parts = {part.__name__.removeprefix("benchmark_"): part for part in benchmarks}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; all by default")
    parser.add_argument("--quick", action="store_true", help="run a smoke test at a tiny size")
    parser.add_argument("--repeats", type=int, help="runs of each side in the part main")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"no such part: {', '.join(unknown)}")
    with tempfile.TemporaryDirectory() as directory:
        size = QUICK if arguments.quick else FULL
        size = replace(size, repeats=arguments.repeats or size.repeats)
        benchmark = Benchmark(size, Path(directory))
        for name in arguments.parts or parts:
            parts[name](benchmark)
