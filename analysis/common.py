"""Shared code of the study scripts: command-line options, result files and figure style."""

import argparse
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import netsim
from netsim.config.loading import parse_assignment

ANALYSIS_DIRECTORY = Path(__file__).parent
COLORS = ("#0072B2", "#D55E00", "#E69F00", "#009E73", "#CC79A7", "#56B4E9")  # Okabe and Ito
METHOD_STYLES: dict[str, dict[str, Any]] = {
    "bnb": {"label": "Branch and bound", "color": COLORS[0], "marker": "o", "zorder": 3},
    "sdr-eig": {"label": "SDR, top eigenvector", "color": COLORS[1], "marker": "s", "ls": ":"},
    "sdr": {"label": "SDR, 100 random draws", "color": COLORS[2], "marker": "^", "ls": "-."},
    "sdr-sca": {"label": "SDR, then SCA", "color": COLORS[3], "marker": "x", "ls": "--", "ms": 7},
}
# A smoke test: too small to give meaningful results.
QUICK_OVERRIDES = {
    "seeds": [1, 2],
    "rounds": 2,
    "devices.count": 3,
    "training.local_steps": 1,
    "evaluation.every_rounds": 1,
    "evaluation.max_samples": 50,
}


def build_parser(description: str | None, runs_sweep: bool) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--quick", action="store_true", help="run a smoke test at a tiny size")
    parser.add_argument("--out", type=Path, default=Path("runs"), help="output directory")
    parser.add_argument("--plot-only", action="store_true", help="use the results in --out")
    if runs_sweep:
        parser.add_argument("--jobs", type=int, help="number of parallel runs")
        parser.add_argument("--scheduler", metavar="ADDRESS", help="address of a Dask scheduler")
        parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    return parser


def get_result_path(name: str, args: argparse.Namespace) -> Path:
    args.out.mkdir(parents=True, exist_ok=True)
    return args.out / (f"{name}-quick" if args.quick else name)


def load_or_compute(
    name: str, args: argparse.Namespace, compute: Callable[[], pd.DataFrame]
) -> pd.DataFrame:
    """Return the table `name`: computed and stored, or with --plot-only read from --out."""
    path = f"{get_result_path(name, args)}.parquet"
    if not args.plot_only:
        compute().to_parquet(path)
    return pd.read_parquet(path)


def run_sweep(
    study_path: Path, args: argparse.Namespace, quick_overrides: Mapping[str, Any]
) -> netsim.Trace:
    """Run or resume the sweep of `study_path`. Exit unless all of its runs have finished."""
    output_directory = get_result_path(study_path.stem, args)
    overrides = {
        **(QUICK_OVERRIDES | dict(quick_overrides) if args.quick else {}),
        **dict(map(parse_assignment, args.set)),
    }
    try:
        if not args.plot_only:
            netsim.sweep(
                study_path,
                output_directory,
                args.jobs,
                args.scheduler,
                overrides=overrides,
                progress=True,
            )
        trace = netsim.load(output_directory)
    except netsim.InputError as error:
        raise SystemExit(f"error: {error}") from None
    if unfinished_count := (trace.runs.status != "finished").sum():
        raise SystemExit(
            f"{unfinished_count} runs have not finished: see {output_directory / 'runs.parquet'}"
        )
    return trace


def draw_channels(draw_count: int, device_count: int, antenna_count: int) -> np.ndarray:
    """Return (draws, K, N) channels, each with an independent placement and fading."""
    overrides = {"devices.count": device_count, "server.antennas": antenna_count}
    seeds = range(1, draw_count + 1)
    return np.concatenate(
        [netsim.draw_channels("circle_120m", 1, overrides | {"seed": seed}) for seed in seeds]
    )


def create_figure(columns: int, rows: int = 1, **layout: Any) -> tuple[Figure, Any]:
    matplotlib.rcParams.update(
        {
            "font.size": 9,
            "axes.titlesize": 9.5,
            "axes.spines.top": False,
            "axes.spines.right": False,
            "axes.grid": True,
            "axes.axisbelow": True,
            "grid.color": "#ECECEC",
            "legend.frameon": False,
            "lines.markersize": 4,
        }
    )
    figure = Figure(figsize=(9.6, 0.7 + 2.8 * rows), layout="constrained")
    return figure, figure.subplots(rows, columns, **layout)


def save_figure(
    figure: Figure, name: str, args: argparse.Namespace, legend_columns: int = 5
) -> None:
    """Add one legend below all panels, and save `figure` as NAME.png in --out."""
    entries = {}
    for axes in figure.axes:
        handles, labels = axes.get_legend_handles_labels()
        entries |= dict(zip(labels, handles, strict=True))
    figure.legend(entries.values(), entries, loc="outside lower center", ncols=legend_columns)
    figure.savefig(path := f"{get_result_path(name, args)}.png", dpi=130)
    print(f"Figure: {path}")


def print_table(title: str, table: pd.DataFrame) -> None:
    print(f"{title}\n{table.to_string(float_format=lambda value: f'{value:.4g}')}\n")
