"""Host time and memory of network-only runs, by device count and round count.

python analysis/benchmarks/scale.py [--quick]
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SCHEDULING = {"scheduling.policy": "random", "scheduling.devices_per_round": 20}


def measure_command(*arguments: str) -> tuple[float, float]:
    """Return the wall time (s) and peak memory (MB) of one `python -m netsim` process."""
    start_s = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, "-m", "netsim", *arguments], stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise SystemExit(f"netsim {' '.join(arguments)} failed")
    return time.perf_counter() - start_s, usage.ru_maxrss / 1024


def measure_run(overrides: dict[str, object]) -> tuple[float, float, dict]:
    """Return the wall time (s), peak memory (MB) and run.json of circle_120m with `overrides`."""
    arguments = [
        argument for key, value in overrides.items() for argument in ("--set", f"{key}={value}")
    ]
    with tempfile.TemporaryDirectory() as out:
        wall_s, peak_mb = measure_command("circle_120m", *arguments, "--out", out, "--quiet")
        return wall_s, peak_mb, json.loads(Path(out, "run.json").read_text())


def main() -> None:
    sizes = [(1_000, 200), (10_000, 200), (100_000, 200), (1_000, 2_000), (1_000, 10_000)]
    print("| Devices | Rounds | Whole command | Of it, start-up | Checkpoints | Peak memory |")
    print("|---:|---:|---:|---:|---:|---:|")
    for device_count, round_count in [(100, 5)] if "--quick" in sys.argv else sizes:
        overrides = {
            "devices.count": device_count,
            "rounds": round_count,
            "training.enabled": "false",
        }
        wall_s, peak_mb, info = measure_run(SCHEDULING | overrides)
        host_s = info["host_s"]
        startup_s = wall_s - host_s["rounds"] - host_s["tables"] - host_s["checkpoints"]
        print(
            f"| {device_count:,} | {info['rounds']:,} | {wall_s:.1f} s | {startup_s:.1f} s "
            f"| {host_s['checkpoints'] / wall_s:.1%} | {peak_mb:.0f} MB |",
            flush=True,
        )


if __name__ == "__main__":
    main()
