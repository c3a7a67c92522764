"""A sweep's throughput with one job and with two, from the command's start to its end.

python analysis/benchmarks/sweep.py [--quick]
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import netsim

# name: (overrides of circle_120m as TOML, run count)
WORKLOADS = {
    "Training on digits, 5 rounds": ("rounds = 5", 16),
    "Network only, 100 rounds": ("rounds = 100\ntraining.enabled = false", 32),
}
QUICK_WORKLOADS = {"Network only, 2 rounds": ("rounds = 2\ntraining.enabled = false", 2)}


def measure_sweep(toml_keys: str, run_count: int, job_count: int) -> tuple[float, float]:
    """Return the wall time (s) of the command, and the total time that its runs spent in rounds."""
    with tempfile.TemporaryDirectory() as directory:
        study, out = Path(directory, "study.toml"), Path(directory, "out")
        study.write_text(f'base = "circle_120m"\nseeds = {list(range(run_count))}\n{toml_keys}\n')
        command = ["sweep", str(study), "--out", str(out), "--jobs", str(job_count), "--quiet"]
        start_s = time.perf_counter()
        subprocess.run([sys.executable, "-m", "netsim", *command], check=True)
        wall_s = time.perf_counter() - start_s
        infos = [
            json.loads((out / path / "run.json").read_text()) for path in netsim.load(out).runs.path
        ]
    return wall_s, sum(info["host_s"]["rounds"] for info in infos)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="run a smoke test at a tiny size")
    quick = parser.parse_args().quick
    if not quick:
        measure_sweep("rounds = 1", 1, 1)  # fill Numba's cache before timing
    print("| Workload | Runs | 1 job | Of that, in rounds | 2 jobs | Throughput |")
    print("|---|---|---|---|---|---|")
    for name, (toml_keys, run_count) in (QUICK_WORKLOADS if quick else WORKLOADS).items():
        (one_job_s, rounds_s), (two_jobs_s, _) = (
            measure_sweep(toml_keys, run_count, job_count) for job_count in (1, 2)
        )
        cells = f"{one_job_s:.1f} s | {rounds_s:.1f} s | {two_jobs_s:.1f} s"
        print(f"| {name} | {run_count} | {cells} | {one_job_s / two_jobs_s:.2f}× |", flush=True)


if __name__ == "__main__":
    main()
