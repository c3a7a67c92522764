"""Drawing primitives shared by all plots: colors, series styles and axis scales."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import rcParams, rcParamsDefault
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter
from numpy.typing import ArrayLike

from netsim.errors import InputError

Style = dict[str, Any]

# The Okabe–Ito palette, which is safe for the common color vision deficiencies.
BLUE, ORANGE, GREEN, RED = "#0072B2", "#E69F00", "#009E73", "#D55E00"
PINK, SKY, YELLOW = "#CC79A7", "#56B4E9", "#F0E442"
BLACK, GRAY, LIGHT_GRAY = "#222222", "#8C8C8C", "#D4D4D4"
COLORS = (BLUE, ORANGE, GREEN, RED, PINK, SKY)
MARKERS = "osD^v<>PXph*"
MAX_STYLES = len(MARKERS)
PHASE_COLORS = {
    "downlink": SKY,
    "compute": BLUE,
    "control": YELLOW,
    "design": PINK,
    "uplink": RED,
    "backhaul": GREEN,
}
AXIS_LABELS = {
    "round": "Round",
    "rounds": "Rounds",
    "time_s": "Simulated time (s)",
    "energy_j": "Devices' energy (J)",
    "total_j": "Total energy (J)",
    "accuracy": "Test accuracy (%)",
    "loss": "Test loss (nats)",
    "participants": "Participants per round",
    "epsilon": "Privacy loss ε",
    "inference_s": "Time per inference (s)",
    "inference_j": "Energy per inference (J)",
}
RASTER_THRESHOLD = 300  # above this many markers, a raster image is smaller than vector paths


class NothingToPlot(InputError):
    """Raised when the runs lack the data of a plot, such as accuracy without training."""


def get_line_style(index: int) -> Style:
    """Return the style of series `index`, from `axes.prop_cycle` if the user has changed it."""
    cycle = list(rcParams["axes.prop_cycle"])
    if cycle == list(rcParamsDefault["axes.prop_cycle"]):
        cycle = [{"color": color} for color in COLORS]
    return {
        "color": COLORS[index % len(COLORS)],
        "marker": MARKERS[index % MAX_STYLES],
        "linestyle": "-" if index // len(cycle) % 2 == 0 else "--",
    } | cycle[index % len(cycle)]


def get_foreground_color() -> Any:
    """Return the color of reference lines and markers, which contrasts with the background."""
    return rcParams["text.color"]


def get_thin_line_width() -> float:
    """Return the width in points of background lines and error bars."""
    return 0.5 * rcParams["lines.linewidth"]


def draw_curve(axes: Axes, x: ArrayLike, y: ArrayLike, index: int) -> Line2D:
    """Draw a line in the style of series `index`, with at most 20 markers."""
    marker_interval = 1 if np.size(x) <= 20 else np.size(x) // 10
    style: Style = {"markevery": marker_interval} | get_line_style(index)
    return axes.plot(x, y, **style)[0]


def draw_points(axes: Axes, x: ArrayLike, y: ArrayLike, **style: Any) -> Line2D:
    """Draw unconnected markers."""
    style = {"marker": "o", "alpha": 0.75, **style, "linestyle": "none", "markeredgewidth": 0}
    return axes.plot(x, y, rasterized=np.size(x) > RASTER_THRESHOLD, **style)[0]


def draw_thin_lines(axes: Axes, rows: pd.DataFrame, by: str, x: str, y: str, **style: Any) -> None:
    """Draw one background line per value of column `by`."""
    lines = [group.to_numpy(float) for _, group in rows.groupby(by)[[x, y]]]
    style = {"zorder": 1, "rasterized": len(rows) > 5 * RASTER_THRESHOLD} | style
    axes.add_collection(LineCollection(lines, linewidth=get_thin_line_width(), **style))
    axes.autoscale_view()


def set_log_scale_if_wide(
    axes: Axes, axis_name: str, values: ArrayLike, min_ratio: float = 30
) -> bool:
    """Make axis "x" or "y" logarithmic if `values` are positive and span `min_ratio` or more."""
    finite = np.asarray(values, float)
    finite = finite[np.isfinite(finite)]
    if not len(finite) or finite.min() <= 0 or finite.max() < min_ratio * finite.min():
        return False
    axes.set(**{f"{axis_name}scale": "log"})
    axis = axes.xaxis if axis_name == "x" else axes.yaxis
    if finite.max() < 100 * finite.min():
        axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}".replace("e-0", "e-")))
    axis.set_minor_formatter(NullFormatter())
    return True


def set_integer_ticks(axes: Axes, axis_name: str) -> None:
    """Put the ticks of axis "x" or "y" at integers."""
    axis = axes.xaxis if axis_name == "x" else axes.yaxis
    axis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))


def choose_unit(max_value: float, unit: str) -> tuple[float, str]:
    """Return a scale factor and a prefixed unit for `max_value`, such as (1000, "ms")."""
    if 0 < max_value < 1e-3:
        return 1e6, f"µ{unit}"
    return (1e3, f"m{unit}") if 0 < max_value < 1 else (1.0, unit)


def sample_evenly(items: Iterable[Any], max_count: int) -> list[Any]:
    """Return at most `max_count` evenly spaced `items`, including the first and the last."""
    values = list(items)
    indices = np.linspace(0, len(values) - 1, min(max_count, len(values))).round().astype(int)
    return [values[index] for index in indices]
