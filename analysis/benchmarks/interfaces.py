"""Host time of every command and public function, on a small and a large input.

python analysis/benchmarks/interfaces.py [--quick]
"""

import contextlib
import inspect
import io
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from matplotlib.figure import Figure
from scale import measure_command

import netsim
from netsim import metrics, plots

NETWORK_ONLY = {"training.enabled": False, "devices.battery_j": "none"}
RESNET = {"model.name": "resnet18", "data.dataset": "cifar10"}


def measure_call(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def print_row(name: str, *times_s: float) -> None:
    print(f"| {name} | " + " | ".join(f"{t:.3f} s" for t in times_s) + " |", flush=True)


def format_overrides(overrides: dict[str, object]) -> list[str]:
    return [
        argument for key, value in overrides.items() for argument in ("--set", f"{key}={value}")
    ]


def benchmark_commands(sizes: list[dict[str, object]], directories: list[str]) -> None:
    def measure_wall_s(*arguments: str) -> float:
        return measure_command(*arguments)[0]

    pairs = list(zip(sizes, directories, strict=True))
    print_row("`netsim --help`", measure_wall_s("--help"))
    print_row("`netsim init`", measure_wall_s("init", "copies"))
    print_row(
        "`netsim check`",
        *(measure_wall_s("check", "circle_120m", *format_overrides(size)) for size in sizes),
    )
    for name, flags in (("`netsim`", []), ("`netsim --resume`, when finished", ["--resume"])):
        print_row(
            name,
            *(
                measure_wall_s(
                    "circle_120m", *format_overrides(size), "--out", path, "--quiet", *flags
                )
                for size, path in pairs
            ),
        )
    print_row(
        "`netsim report`", *(measure_wall_s("report", directory) for directory in directories)
    )


def benchmark_functions(sizes: list[dict[str, object]], directories: list[str]) -> None:
    netsim.run("circle_120m", overrides=sizes[0] | {"rounds": 1})  # warm up the imports
    run, load = partial(netsim.run, "circle_120m", None), netsim.load
    print_row("`run`", *(measure_call(partial(run, size)) for size in sizes))
    print_row(
        "`load(…).rounds`",
        *(measure_call(lambda path=path: load(path).rounds) for path in directories),
    )
    print_row(
        "`load(…).devices`",
        *(measure_call(lambda path=path: load(path).devices) for path in directories),
    )
    draw = partial(netsim.draw_channels, "circle_120m", 100)
    print_row("`draw_channels`, 100 draws", *(measure_call(partial(draw, size)) for size in sizes))

    def render_plot(plot: Callable[[], object]) -> None:
        if isinstance(figure := plot(), Figure):
            figure.savefig(io.BytesIO(), format="png")

    for module, execute in ((metrics, lambda call: call()), (plots, render_plot)):
        for name, function in inspect.getmembers(module, inspect.isfunction):
            parameters = inspect.signature(function).parameters.values()
            required = [
                parameter.name for parameter in parameters if parameter.default is parameter.empty
            ]
            if name in module.__all__ and required in (["source"], ["source", "accuracy"]):
                calls = [
                    partial(function, path, *[0.5] * (len(required) - 1)) for path in directories
                ]
                with contextlib.suppress(netsim.InputError):  # these runs lack the data
                    times_s = [measure_call(partial(execute, call)) for call in calls]
                    print_row(f"`{module.__name__.rpartition('.')[2]}.{name}`", *times_s)


def benchmark_features(quick: bool) -> None:
    """Print the host time of a round with each feature enabled."""
    blocks = {"channel.fading": "block", "channel.coherence_slots": 4} | RESNET
    cells = {f"c{n}": {"position_m": [100 + 10 * n, 0, 20]} for n in range(5)}
    cases = {
        "AirComp": {},
        "OFDMA": {"uplink.scheme": "ofdma"},
        "TDMA": {"uplink.scheme": "tdma"},
        "Buffered, M = 5": {"aggregation.mode": "buffered", "devices.slowdown": 1},
        "Five cells, shadowing": {"cells": cells, "channel.shadowing_db": 6},
        "ResNet-18, 191 blocks, AirComp": blocks,
        "ResNet-18, 191 blocks, OFDMA": blocks | {"uplink.scheme": "ofdma"},
    }
    print("\n| A round, all selected, network only | K = 20 | K = 200 |\n|---|---:|---:|")
    for name, overrides in list(cases.items())[: 2 if quick else None]:
        rounds = 1 if "model.name" in overrides else 10
        runs = (
            NETWORK_ONLY | overrides | {"rounds": rounds, "devices.count": n} for n in (20, 200)
        )
        traces = (netsim.run("circle_120m", overrides=size) for size in runs)
        print_row(name, *(trace.info["host_s"]["rounds"] / rounds for trace in traces))


def main() -> None:
    quick = "--quick" in sys.argv
    base = NETWORK_ONLY | {"scheduling.policy": "random", "uplink.scheme": "ofdma"}
    sizes = [base | {"devices.count": 30, "rounds": 40}]
    if not quick:
        sizes += [base | RESNET | {"devices.count": 7000, "rounds": 300}]
    directories = [f"run{index}" for index in range(len(sizes))]
    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        contextlib.chdir(Path(temporary_directory)),
    ):
        print("| Call | Small | Large |\n|---|---:|---:|")
        benchmark_commands(sizes, directories)
        benchmark_functions(sizes, directories)
        benchmark_features(quick)


if __name__ == "__main__":
    main()
