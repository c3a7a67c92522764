"""Plots of one round of one run."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from netsim.config.radio import UplinkConfig
from netsim.errors import InputError
from netsim.reporting import drawing
from netsim.reporting.canvas import Canvas, Labels
from netsim.reporting.comparison import Source
from netsim.reporting.drawing import NothingToPlot, Style
from netsim.reporting.run_plots import get_round_row, select_run
from netsim.storage.reader import Trace

MAX_LANES = 30
MAX_CELLS = 4
GRANT_COLORS = (drawing.SKY, drawing.ORANGE, drawing.PINK, drawing.YELLOW, drawing.GREEN)
EVENT_MARKERS = {
    "report": ("|", "report arrives"),
    "late": (">", "late"),
    "leave": ("<", "leaves"),
    "death": ("x", "battery empty"),
}
Span = tuple[int, str, float, float]  # the lane's device, the phase, start_s and end_s
SERVER = -1


def timeline(
    source: Source,
    *,
    run: str | None = None,
    round: int | None = None,
    ax: Axes | None = None,
    labels: Labels = None,
) -> Figure:
    """Plot a round's phases at the server, and the activity of up to 30 devices.

    Parameters
    ----------
    source : Trace, path, or list of them
        Runs and sweeps.
    run : str, optional
        Value of the `run` column that selects a run. Default: the first run with a round.
    round : int, optional
        The round, from 1. Default: the round of median latency among those with an upload.
    ax : Axes, optional
        The axes to draw in. Default: those of a new figure.
    labels : dict of str to str, optional
        Replacement texts, by setting label, by default text, or "title". They may hold mathtext.

    Returns
    -------
    Figure
        The x axis is simulated time from the round's start.
    """
    trace, title_suffix = select_run(source, run)
    row = select_round(trace, round)
    filters = [("round", "==", int(row["round"]))]
    events, blocks = trace.table("events", None, filters), trace.table("blocks", None, filters)
    devices = trace.table("devices", ["device", "cell", "compute_s", "tx_power_w"], filters)

    # An asynchronous device without a train-start event started in an earlier round.
    train_start_s = _get_first_event_times(events, "train-start")
    devices["begin_s"] = devices["device"].map(train_start_s).fillna(row["start_s"])
    devices["done_s"] = devices["begin_s"] + devices["compute_s"]
    active = devices[(devices["compute_s"] > 0) | devices["device"].isin(events["device"].dropna())]
    indices = drawing.sample_evenly(active.sort_values(["done_s", "device"]).index, MAX_LANES)
    devices = active.loc[indices]
    lanes = {SERVER: -1.5} | {device: lane for lane, device in enumerate(devices["device"])}
    spans = [*_get_server_spans(row, events, blocks), *_get_device_spans(devices, events, blocks)]

    canvas = Canvas(ax, labels, height_em=max(16, 9 + len(devices)))
    axes, foreground = canvas.axes, drawing.get_foreground_color()
    factor, unit = drawing.choose_unit(row["latency_s"], "s")
    for phase, color in drawing.PHASE_COLORS.items():
        boxes = [
            _get_corners(
                *(factor * (time_s - row["start_s"]) for time_s in (start_s, end_s)),
                *(lanes[device] + side * (0.7 if device == SERVER else 0.36) for side in (-1, 1)),
            )
            for device, name, start_s, end_s in spans
            if name == phase and end_s > start_s
        ]
        zorder = 1 if phase == "control" else 1.5  # control fills the gaps between other phases
        axes.add_collection(PolyCollection(boxes, fc=color, lw=0, label=phase, zorder=zorder))
        if boxes:
            canvas.add_entry(Patch(color=color), phase)
    for kind, (marker, name) in EVENT_MARKERS.items():
        rows = events[(events["kind"] == kind) & events["device"].isin(devices["device"])]
        if len(rows):
            x = factor * (rows["time_s"] - row["start_s"])
            (markers,) = axes.plot(x, rows["device"].map(lanes).astype(float), marker, c=foreground)
            canvas.add_entry(markers, name)
    deadline_s = trace.scenario.get("scheduling", {}).get("deadline_s")
    if isinstance(deadline_s, float) and deadline_s <= row["latency_s"]:
        canvas.add_entry(axes.axvline(factor * deadline_s, color=foreground, ls=":"), "deadline")

    lane_names = [canvas.format_text("server"), *map(str, devices["device"])]
    axes.set_yticks(list(lanes.values()), lane_names, fontsize="small")
    axes.set(xlim=(0, 1.01 * factor * row["latency_s"] or None), ylim=(len(devices) - 0.2, -2.6))
    axes.grid(False, axis="y")
    title = f"Timeline of round {row['round']:.0f}"
    if len(devices) < len(active):
        title += f", {len(devices)} of {len(active):,} active devices"
    return canvas.finish(title + title_suffix, f"Time from the round's start ({unit})", "Device")


def resource_grid(
    source: Source,
    *,
    run: str | None = None,
    round: int | None = None,
    cell: str | None = None,
    ax: Axes | None = None,
    labels: Labels = None,
) -> Figure:
    """Plot the resource blocks granted during a round's upload, in up to four cells.

    Parameters
    ----------
    source : Trace, path, or list of them
        Runs and sweeps.
    run : str, optional
        Value of the `run` column that selects a run. Default: the first run with a round.
    round : int, optional
        The round, from 1. Default: the round of median latency among those with an upload.
    cell : str, optional
        The cell to draw. Default: the first four with an upload, or with `ax` the first.
    ax : Axes, optional
        The axes to draw in. Default: those of a new figure.
    labels : dict of str to str, optional
        Replacement texts, by setting label, by default text, or "title". They may hold mathtext.

    Returns
    -------
    Figure
        Simulated time from the upload's start against resource block, over the whole band.
    """
    trace, title_suffix = select_run(source, run)
    row = select_round(trace, round)
    blocks = trace.table("blocks", None, [("round", "==", int(row["round"]))])
    if blocks.empty:
        raise NothingToPlot(
            "no resource blocks were granted: the uplink is ideal, or no device sent"
        )
    all_cells = list(blocks["cell"].unique())
    if cell is not None and cell not in all_cells:
        raise InputError(f"cell is {cell!r}; expected one with an upload: {all_cells[:20]}")
    cells = all_cells[: MAX_CELLS if ax is None else 1] if cell is None else [cell]
    canvas = Canvas(ax, labels, None if len(cells) == 1 else 12 + 7 * len(cells), len(cells))
    start_s, length_s = blocks["start_s"].min(), blocks["end_s"].max() - blocks["start_s"].min()
    factor, unit = drawing.choose_unit(length_s, "s")
    blocks["left"], blocks["right"] = (
        factor * (blocks[name] - start_s) for name in ("start_s", "end_s")
    )
    rb_count = _get_uplink_rb_count(trace) or (blocks["first_rb"] + blocks["rb_count"]).max()

    for axes, name in zip(canvas.panels, cells, strict=True):
        axes.set(xlim=(0, factor * length_s), ylim=(0, rb_count))
        _draw_grants(canvas, axes, blocks[blocks["cell"] == name])
        axes.grid(False)
        drawing.set_integer_ticks(axes, "y")
        if len(cells) > 1:
            axes.set_title(canvas.format_text(name, width=0.7), loc="left", fontsize="small", pad=3)
    title = f"Uplink grants in round {row['round']:.0f}"
    if len(cells) == 1 and len(trace.scenario.get("cells", ())) > 1:
        title += f", cell {cells[0]}"
    elif len(cells) < len(all_cells):
        title += f", {len(cells)} of {len(all_cells)} cells"
    return canvas.finish(
        title + title_suffix, f"Time from the upload's start ({unit})", "Resource block"
    )


def _draw_grants(canvas: Canvas, axes: Axes, blocks: pd.DataFrame) -> None:
    """Draw each grant as a rectangle in its device's color, with the device's id if it fits."""
    blocks = blocks.sort_values(["start_s", "first_rb"])
    left, right, low = (blocks[name].to_numpy() for name in ("left", "right", "first_rb"))
    high = low + blocks["rb_count"].to_numpy()
    device_indices, _ = pd.factorize(blocks["device"], use_na_sentinel=False)
    is_rasterized = len(blocks) > drawing.RASTER_THRESHOLD
    grants = PolyCollection(
        [_get_corners(*edges) for edges in zip(left, right, low, high, strict=True)],
        facecolor=[GRANT_COLORS[index % len(GRANT_COLORS)] for index in device_indices],
        edgecolor="white",
        linewidth=0 if is_rasterized else drawing.get_thin_line_width(),
        rasterized=is_rasterized,
    )
    axes.add_collection(grants)
    widths, heights = (right - left) / axes.get_xlim()[1], (high - low) / axes.get_ylim()[1]
    fits_label = (widths > 0.04) & (heights > 0.035 * len(canvas.panels))
    style: Style = {"ha": "center", "va": "center_baseline", "fontsize": "x-small"}
    for index in () if is_rasterized else np.flatnonzero(fits_label):
        device = blocks["device"].iloc[index]
        prefix = "device " if widths[index] > 0.16 else ""
        name = "shared" if pd.isna(device) else f"{prefix}{device}"
        center = (left[index] + right[index]) / 2, (low[index] + high[index]) / 2
        axes.text(*center, canvas.format_text(name), color=drawing.BLACK, **style)


def select_round(trace: Trace, number: int | None) -> pd.Series:
    """Return round `number`, or by default that of median latency among those with an upload."""
    if number is None:
        rounds = trace.rounds
        candidates = rounds[rounds["participants"] > 0] if rounds["participants"].any() else rounds
        number = int(
            candidates.sort_values(["latency_s", "round"])["round"].iloc[len(candidates) // 2]
        )
    return get_round_row(trace, number)


def _get_first_event_times(events: pd.DataFrame, *kinds: str) -> pd.Series:
    """Return the time in seconds of each device's first event of one of `kinds`."""
    return events[events["kind"].isin(kinds)].groupby("device")["time_s"].min()


def _get_server_spans(row: pd.Series, events: pd.DataFrame, blocks: pd.DataFrame) -> Iterable[Span]:
    times = {kind: rows.tolist() for kind, rows in events.groupby("kind")["time_s"]}
    if row["control_s"]:
        yield SERVER, "control", row["start_s"], row["end_s"]
    for phase, kind in (("downlink", "broadcast"), ("design", "design"), ("backhaul", "backhaul")):
        ends = zip(times.get(f"{kind}-start", []), times.get(f"{kind}-end", []), strict=True)
        yield from ((SERVER, phase, start_s, end_s) for start_s, end_s in ends)
    probing_s = row["control_s"] if "probe" in times and "report" not in times else 0
    compute_start_s = max(times.get("broadcast-end", [row["start_s"] + probing_s]))
    yield SERVER, "compute", compute_start_s, compute_start_s + row["compute_s"]
    if len(blocks):
        yield SERVER, "uplink", blocks["end_s"].max() - row["uplink_s"], blocks["end_s"].max()


def _get_device_spans(
    devices: pd.DataFrame, events: pd.DataFrame, blocks: pd.DataFrame
) -> Iterable[Span]:
    selected = _get_first_event_times(events, "select")
    broadcast_end_s = _get_first_event_times(events, "train-start", "late", "leave", "death")
    broadcast_s = events.loc[events["kind"] == "broadcast-start", "time_s"].min()
    for record in devices.to_dict("records"):
        device = record["device"]
        if device in selected.index and device in broadcast_end_s.index:
            yield device, "downlink", broadcast_s, broadcast_end_s[device]
        yield device, "compute", record["begin_s"], record["done_s"]
        shared = blocks["device"].isna() & (blocks["cell"] == record["cell"])
        is_granted = blocks["device"].isin([device]) | (shared & (record["tx_power_w"] > 0))
        for start_s, end_s in blocks.loc[is_granted, ["start_s", "end_s"]].to_numpy():
            yield device, "uplink", start_s, end_s


def _get_uplink_rb_count(trace: Trace) -> int | None:
    if not (config := trace.scenario.get("uplink")):
        return None
    configured = config["resource_blocks"]
    if isinstance(configured, int):
        return configured
    return UplinkConfig.model_construct(**config).count_resource_blocks(
        trace.scenario["channel"]["carrier_ghz"]
    )


def _get_corners(left: float, right: float, low: float, high: float) -> list[tuple[float, float]]:
    return [(left, low), (right, low), (right, high), (left, high)]
