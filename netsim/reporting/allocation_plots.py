"""The plot of each device's status and resources in each round."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
import pyarrow.dataset as ds
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from netsim.errors import InputError
from netsim.reporting import display_names, drawing
from netsim.reporting.canvas import Canvas, Labels
from netsim.reporting.comparison import Source, load_comparison
from netsim.reporting.drawing import NothingToPlot, Style
from netsim.reporting.run_plots import MAX_ROUND_BINS, STATUS_STYLES, get_round_row, select_run
from netsim.storage.reader import Trace
from netsim.storage.schemas import TABLES

MAX_DEVICES = 100
COLUMN_LABELS = {
    "status": "Selection",
    "frequency_ghz": "Clock (GHz)",
    "tx_power_w": "Transmit power (dBm)",
    "bits": "Bits per value",
}


def device_rounds(
    source: Source,
    column: str = "status",
    *,
    run: str | None = None,
    rounds: Iterable[int] | None = None,
    ax: Axes | None = None,
    labels: Labels = None,
) -> Figure:
    """Plot a column of the `devices` table as an image of devices against rounds.

    Parameters
    ----------
    source : Trace, path, or list of them
        Runs and sweeps.
    column : str
        "status", or a numeric column such as "frequency_ghz" or "tx_power_w" (drawn in dBm).
    run : str, optional
        Value of the `run` column that selects a run. Default: the first run with a round.
    rounds : range or list of int, optional
        The rounds to draw, from 1. Default: all. More than 200 are sampled evenly.
    ax : Axes, optional
        The axes to draw in. Default: those of a new figure.
    labels : dict of str to str, optional
        Replacement texts, by setting label, by default text, or "title". They may hold mathtext.

    Returns
    -------
    Figure
        A cell is blank where the value is null, or the power is 0 W. Of more than 100 devices, up
        to 100 that computed in these rounds are drawn.
    """
    columns = [
        name for name in TABLES["devices"] if name not in ("round", "device", "group", "cell")
    ]
    if column not in columns:
        raise InputError(f"column is {column!r}; expected one of {', '.join(columns)}")
    trace, title_suffix = select_run(source, run)
    round_numbers = _validate_rounds(trace, rounds)
    device_count = trace.get_dataset("devices").count_rows(filter=ds.field("round") == 1)
    values = _read_matrix(trace, column, round_numbers, device_count)
    if column == "tx_power_w":
        values = 10 * np.log10(values.where(values > 0)) + 30
    if values.isna().all(axis=None):
        raise NothingToPlot(f"no device has a value of {column} in these rounds")

    canvas = Canvas(ax, labels)
    axes, (row_count, column_count) = canvas.axes, values.shape
    label = COLUMN_LABELS.get(column) or display_names.format_axis_label(column)
    style: Style = {"aspect": "auto", "interpolation": "nearest", "origin": "upper"}
    style["extent"] = (0.5, column_count + 0.5, row_count - 0.5, -0.5)
    if column == "status":
        axes.imshow(_color_statuses(canvas, values), **style)
    else:
        image = axes.imshow(values.to_numpy(float, na_value=np.nan), **style)
        is_integer = (values.fillna(0) % 1 == 0).all(axis=None) and column != "frequency_ghz"
        ticks = MaxNLocator("auto", integer=is_integer, min_n_ticks=1, steps=[1, 2, 5, 10])
        axes.figure.colorbar(image, ax=axes, ticks=ticks, label=canvas.format_text(label))
    axes.grid(False)
    drawing.set_integer_ticks(axes, "x")
    drawing.set_integer_ticks(axes, "y")
    _label_ticks(axes.xaxis, dict(enumerate(values.columns, 1)))
    _label_ticks(axes.yaxis, dict(enumerate(values.index)))

    title = f"{label.split(' (')[0]} by device and round"
    if row_count < device_count:
        title += f", {row_count} of {device_count:,} devices"
    if column_count < len(round_numbers):
        title += f", {column_count} of {len(round_numbers):,} rounds"
    return canvas.finish(title + title_suffix, "Round", "Device")


def _validate_rounds(trace: Trace, rounds: Iterable[int] | None) -> list[int]:
    if rounds is None:
        return trace.rounds["round"].tolist()
    numbers = list(rounds) if isinstance(rounds, Iterable) else []
    if not numbers:
        raise InputError(f"rounds is {rounds!r}; expected a non-empty range or list of rounds")
    return sorted({int(get_round_row(trace, number)["round"]) for number in numbers})


def _read_matrix(
    trace: Trace, column: str, round_numbers: list[int], device_count: int
) -> pd.DataFrame:
    """Return `column` by device (rows) and round (columns), sampled to the plot's limits."""
    round_numbers = drawing.sample_evenly(round_numbers, MAX_ROUND_BINS)
    device_ids: Iterable[int] = range(device_count)
    if device_count > MAX_DEVICES:  # a sample of all devices could miss every selected one
        has_computed = ds.field("round").isin(round_numbers) & (ds.field("compute_s") > 0)
        chunks = load_comparison(trace).scan_table(
            "devices", {"device": ds.field("device")}, has_computed
        )
        device_ids = (
            sorted(set().union(*(chunk["device"].unique() for chunk in chunks))) or device_ids
        )
    filters = [
        ("round", "in", round_numbers),
        ("device", "in", drawing.sample_evenly(device_ids, MAX_DEVICES)),
    ]
    rows = trace.table("devices", ["device", "round", column], filters)
    return rows.pivot(index="device", columns="round", values=column)


def _color_statuses(canvas: Canvas, statuses: pd.DataFrame) -> np.ndarray:
    """Return (devices, rounds, 3) RGB values, and add the legend. Hatched statuses are darker."""
    image = np.ones((*statuses.shape, 3))
    for status, (color, hatch) in STATUS_STYLES.items():
        if (mask := (statuses == status.label).to_numpy()).any():
            image[mask] = rgb = (0.6 if hatch else 1) * np.array(to_rgb(color))
            canvas.add_entry(Patch(color=tuple(rgb)), status.label)
    return image


def _label_ticks(axis: Axis, labels: dict[int, int]) -> None:
    axis.set_major_formatter(lambda position, _: str(labels.get(round(position), "")))
