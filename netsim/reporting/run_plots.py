"""Plots of the devices of one run."""

from numbers import Integral

import numpy as np
import pandas as pd
import pyarrow.dataset as ds
from matplotlib import rcParams
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from netsim.errors import InputError
from netsim.reporting import drawing
from netsim.reporting.canvas import Canvas, Labels
from netsim.reporting.comparison import Source, load_comparison
from netsim.reporting.drawing import NothingToPlot, Style, get_line_style
from netsim.storage.reader import Trace
from netsim.storage.schemas import Status

MAX_LINES = 60  # up to this many devices are drawn individually
MIN_PATH_M = 0.25  # a shorter path is covered by the device's marker
MAX_ROUND_BINS = 200
# (color, hatch) of each status, in stacking order.
STATUS_STYLES = {
    Status.UPLOADED: (drawing.BLUE, ""),
    Status.WAITING: (drawing.GREEN, ""),
    Status.COMPUTING: (drawing.SKY, ""),
    Status.LATE: (drawing.ORANGE, ""),
    Status.REJECTED: (drawing.PINK, ""),
    Status.EXCLUDED: (drawing.PINK, "///"),
    Status.DIVERGED: (drawing.RED, "///"),
    Status.LOW_BATTERY: (drawing.RED, ""),
    Status.LEFT: (drawing.YELLOW, "///"),
    Status.OFFLINE: (drawing.YELLOW, ""),
    Status.IDLE: (drawing.LIGHT_GRAY, ""),
    Status.UNREACHABLE: (drawing.GRAY, ""),
    Status.NO_DATA: (drawing.GRAY, "///"),
    Status.DEAD: (drawing.BLACK, ""),
}


def select_run(source: Source, run: str | None) -> tuple[Trace, str]:
    """Return the trace of `run`, and a title suffix that names it if `source` has several."""
    comparison = load_comparison(source)
    if run is not None and run not in (run_names := list(comparison.runs["run"])):
        raise InputError(f"there is no run {run!r} among {run_names[:10]}")
    rows = comparison.started_runs
    if (rows := rows if run is None else rows[rows["run"] == run]).empty:
        raise NothingToPlot("there is no round yet")
    suffix = f": {rows['display_name'].iloc[0]}, seed {rows['seed'].iloc[0]}"
    return comparison.get_trace(rows.index[0]), suffix if len(comparison.runs) > 1 else ""


def get_round_row(trace: Trace, number: int) -> pd.Series:
    """Return the row of round `number`. Raise InputError if the run has no such round."""
    if not (isinstance(number, Integral) and 1 <= number <= len(trace.rounds)):
        raise InputError(f"round is {number!r}; expected an integer from 1 to {len(trace.rounds)}")
    return trace.rounds.iloc[number - 1]


def device_map(
    source: Source,
    *,
    run: str | None = None,
    round: int | None = None,
    ax: Axes | None = None,
    labels: Labels = None,
) -> Figure:
    """Plot the positions (m) of servers and devices, and the paths of up to 60 devices.

    Parameters
    ----------
    source : Trace, path, or list of them
        Runs and sweeps.
    run : str, optional
        Value of the `run` column that selects a run. Default: the first run with a round.
    round : int, optional
        The round at whose start the positions are taken, from 1. Default: the last.
    ax : Axes, optional
        The axes to draw in. Default: those of a new figure.
    labels : dict of str to str, optional
        Replacement texts, by setting label, by default text, or "title". They may hold mathtext.

    Returns
    -------
    Figure
        Devices are colored by cell, or by group if there is one cell.
    """
    trace, title_suffix = select_run(source, run)
    number = int(get_round_row(trace, len(trace.rounds) if round is None else round)["round"])
    columns = ["group", "cell", "status", "x_m", "y_m"]
    devices = trace.table("devices", columns, [("round", "==", number)])
    cells = trace.scenario.get("cells") or {"server": trace.scenario.get("server")}
    canvas = Canvas(ax, labels)
    axes, foreground = canvas.axes, drawing.get_foreground_color()

    by = "cell" if len(cells) > 1 else "group"
    names = list(cells) if by == "cell" else list(devices["group"].unique())
    size = rcParams["lines.markersize"] * float(np.clip(13 / np.sqrt(len(devices)), 0.3, 1.2))
    is_dead = devices["status"] == Status.DEAD.label
    for index, name in enumerate(names):
        rows, style = devices[~is_dead & (devices[by] == name)], get_line_style(index)
        drawing.draw_points(axes, rows["x_m"], rows["y_m"], **style | {"markersize": size})
        if len(rows) and len(names) <= drawing.MAX_STYLES:
            text = f"{name if len(names) > 1 else 'devices'} ({len(rows):,})"
            style["linestyle"] = "none"
            canvas.add_entry(Line2D([], [], **style), text, name)
    if len(rows := devices[is_dead]):
        style = {"marker": "X", "color": foreground, "linestyle": "none"}
        drawing.draw_points(axes, rows["x_m"], rows["y_m"], markersize=size, **style)
        canvas.add_entry(Line2D([], [], **style), f"dead ({len(rows):,})", "dead")
    if len(devices) <= MAX_LINES:
        paths = _read_sampled_rounds(trace, ["device", "x_m", "y_m"], number)
        if paths.groupby("device")[["x_m", "y_m"]].std().max(axis=None) > MIN_PATH_M:
            drawing.draw_thin_lines(axes, paths, "device", "x_m", "y_m", color=drawing.GRAY)
            handle = Line2D([], [], color=drawing.GRAY, linewidth=drawing.get_thin_line_width())
            canvas.add_entry(handle, "path so far")

    if servers := {name: cell["position_m"][:2] for name, cell in cells.items() if cell}:
        style = {"markersize": 2.5 * rcParams["lines.markersize"], "markeredgewidth": 0}
        (markers,) = axes.plot(*np.transpose([*servers.values()]), "*", color=foreground, **style)
        canvas.add_entry(markers, "server")
    style = {"xytext": (0, 0.7), "textcoords": "offset fontsize", "ha": "center", "size": "small"}
    for name, position in servers.items() if 1 < len(servers) <= drawing.MAX_STYLES else ():
        axes.annotate(canvas.format_text(name, width=0.3, size="small"), position, **style)
    axes.margins(0.1)
    axes.set_aspect("equal", adjustable="datalim")
    return canvas.finish(f"Devices and servers in round {number}{title_suffix}", "x (m)", "y (m)")


def batteries(
    source: Source, *, run: str | None = None, ax: Axes | None = None, labels: Labels = None
) -> Figure:
    """Plot the remaining battery energy (J) against simulated time (s).

    Parameters
    ----------
    source : Trace, path, or list of them
        Runs and sweeps.
    run : str, optional
        Value of the `run` column that selects a run. Default: the first run with a round.
    ax : Axes, optional
        The axes to draw in. Default: those of a new figure.
    labels : dict of str to str, optional
        Replacement texts, by setting label, by default text, or "title". They may hold mathtext.

    Returns
    -------
    Figure
        Each group's median, with each device or, above 60 devices, the group's range.
    """
    trace, title_suffix = select_run(source, run)
    first_round = trace.table("devices", ["group", "battery_j"], [("round", "==", 1)])
    has_battery = first_round["battery_j"].notna()
    if not has_battery.any():
        raise NothingToPlot("all batteries are unlimited")
    levels = _read_sampled_rounds(trace, ["device", "battery_j"], len(trace.rounds))
    levels = levels.pivot(index="round", columns="device", values="battery_j")
    time_s = trace.rounds.set_index("round").loc[levels.index, "end_s"].to_numpy()
    canvas = Canvas(ax, labels)
    axes, draws_each_device = canvas.axes, has_battery.sum() <= MAX_LINES

    groups = first_round[has_battery].groupby("group", sort=False).groups
    for index, (name, members) in enumerate(groups.items()):
        color, energy_j = get_line_style(index)["color"], levels[members].to_numpy()
        if draws_each_device:
            axes.plot(
                time_s, energy_j, "-", color=color, lw=drawing.get_thin_line_width(), alpha=0.45
            )
        else:
            limits = energy_j.min(axis=1), energy_j.max(axis=1)
            axes.fill_between(time_s, *limits, color=color, alpha=0.2, linewidth=0)
        line = drawing.draw_curve(axes, time_s, np.median(energy_j, axis=1), index)
        text = f"median, and {'each device' if draws_each_device else 'range'}"
        if len(groups) <= drawing.MAX_STYLES:
            canvas.add_entry(line, f"{name}: {text}" if len(groups) > 1 else text, name)
    axes.set_xlim(left=0)
    axes.ticklabel_format(axis="y", useOffset=False)
    if levels.min(axis=None) < 0.5 * levels.max(axis=None):
        axes.set_ylim(bottom=0)
    note = "" if has_battery.all() else f" ({(~has_battery).sum():,} more are unlimited)"
    return canvas.finish(f"Batteries{note}{title_suffix}", "Simulated time (s)", "Energy left (J)")


def participation(
    source: Source, *, run: str | None = None, ax: Axes | None = None, labels: Labels = None
) -> Figure:
    """Plot the number of devices with each status in each round.

    Parameters
    ----------
    source : Trace, path, or list of them
        Runs and sweeps.
    run : str, optional
        Value of the `run` column that selects a run. Default: the first run with a round.
    ax : Axes, optional
        The axes to draw in. Default: those of a new figure.
    labels : dict of str to str, optional
        Replacement texts, by setting label, by default text, or "title". They may hold mathtext.

    Returns
    -------
    Figure
        A stacked area. Above 200 rounds, consecutive rounds are averaged.
    """
    trace, title_suffix = select_run(source, run)
    counts = count_statuses(trace)
    bin_width = -(-len(counts) // MAX_ROUND_BINS)
    edges = np.append(np.arange(0, len(counts), bin_width), len(counts)) + 0.5
    counts = counts.groupby((counts.index - 1) // bin_width).mean()
    canvas = Canvas(ax, labels)
    axes, bottom = canvas.axes, np.zeros(len(counts))

    for status, (color, hatch) in STATUS_STYLES.items():
        if status.label in counts:
            top = bottom + counts[status.label].to_numpy()
            style: Style = {"fc": color, "hatch": hatch, "ec": "white", "lw": 0, "fill": True}
            canvas.add_entry(axes.stairs(top, edges, baseline=bottom, **style), status.label)
            bottom = top
    axes.set(xlim=edges[[0, -1]], ylim=(0, bottom.max()))
    drawing.set_integer_ticks(axes, "x")
    drawing.set_integer_ticks(axes, "y")
    return canvas.finish(f"Device statuses{title_suffix}", "Round", "Devices")


def count_statuses(trace: Trace) -> pd.DataFrame:
    """Return the number of devices by round (rows) and status (columns)."""
    columns = {name: ds.field(name) for name in ("round", "status")}
    chunks = load_comparison(trace).scan_table("devices", columns)
    counts = pd.concat(chunk.groupby(["round", "status"]).size() for chunk in chunks)
    return counts.groupby(["round", "status"]).sum().unstack(fill_value=0)


def _read_sampled_rounds(trace: Trace, columns: list[str], last_round: int) -> pd.DataFrame:
    """Read `columns` of `devices` in evenly spaced rounds up to `last_round`."""
    rounds = drawing.sample_evenly(range(1, last_round + 1), MAX_ROUND_BINS // 2)
    return trace.table("devices", ["round", *columns], [("round", "in", rounds)])
