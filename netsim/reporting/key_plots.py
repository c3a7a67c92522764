"""The plot of a metric against a scenario key."""

import numpy as np
import pandas as pd
from matplotlib import rcParams
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from netsim.errors import InputError
from netsim.reporting import display_names, drawing, metrics
from netsim.reporting.canvas import Canvas, Labels
from netsim.reporting.comparison import Comparison, Source, load_comparison
from netsim.reporting.drawing import AXIS_LABELS, NothingToPlot
from netsim.reporting.settings import find_swept_keys


def against(
    source: Source,
    key: str,
    y: str = "accuracy",
    *,
    target: float | None = None,
    ax: Axes | None = None,
    labels: Labels = None,
) -> Figure:
    """Plot a final metric against a scenario key, with one line per value of the other keys.

    Parameters
    ----------
    source : Trace, path, or list of them
        Runs and sweeps.
    key : str
        A dotted key that varies among the runs.
    y : str
        A numeric column of `metrics.totals`, such as "accuracy", "time_s" or "energy_j".
    target : float, optional
        Accuracy in (0, 1]. Plot `y`, a cost, up to this accuracy instead of to the end.
    ax : Axes, optional
        The axes to draw in. Default: those of a new figure.
    labels : dict of str to str, optional
        Replacement texts, by setting label, by default text, or "title". They may hold mathtext.

    Returns
    -------
    Figure
        Error bars are 95% confidence intervals over seeds.
    """
    points = compute_key_points(load_comparison(source), key, y, target)
    line_names = list(points["line"].unique())
    canvas = Canvas(ax, labels)
    axes = canvas.axes
    points["x"], is_numeric = _set_key_axis(canvas, key, points[key])
    points = points.sort_values("x", kind="stable")

    if len(line_names) > drawing.MAX_STYLES:
        drawing.draw_thin_lines(axes, points, "line", "x", "y", color=drawing.GRAY, alpha=0.6)
        markers = drawing.draw_points(axes, points["x"], points["y"], **drawing.get_line_style(0))
        canvas.add_entry(markers, "a setting; lines join those that differ only in this key")
    else:
        for index, name in enumerate(line_names):
            rows, style = points[points["line"] == name], drawing.get_line_style(index)
            x = rows["x"]
            if not is_numeric:
                style["linestyle"] = "none"
                x = x + 0.5 * (index - (len(line_names) - 1) / 2) / len(line_names)
            errors = [rows["y"] - rows["low"], rows["high"] - rows["y"]]
            bars = axes.errorbar(
                x, rows["y"], errors, elinewidth=drawing.get_thin_line_width(), **style
            )
            if name:
                canvas.add_entry(bars.lines[0], name)

    limits = points[["y", "low", "high"]]
    is_wide = points["y"].max() >= 30 * points["y"].min()
    if y == "accuracy":
        axes.set_ylim(0, 101)
    elif not (is_wide and drawing.set_log_scale_if_wide(axes, "y", limits)):
        axes.set_ylim(0, 1.05 * limits.max(axis=None) or None)
    end = "at the end" if target is None else f"to reach {100 * target:g}%"
    title = f"{AXIS_LABELS[y].split(' (')[0]} {end}, by {key}"
    return canvas.finish(title, display_names.format_axis_label(key), AXIS_LABELS[y])


def compute_key_points(
    comparison: Comparison, key: str, y: str, target: float | None
) -> pd.DataFrame:
    """Return the points of `against`: `key`, `line`, and `y`, `low` and `high` in axis units."""
    if key not in (keys := [name for name in comparison.setting_columns if "." in name]):
        raise InputError(f"{key!r} does not vary among these runs; {keys or 'no keys'} do")
    columns = list(AXIS_LABELS)[1:] if target is None else list(metrics.COSTS)
    if y not in columns:
        raise InputError(f"y is {y!r}; expected one of {', '.join(columns)}")
    means = (
        metrics.mean_ci(comparison, y)
        if target is None
        else metrics.target_summary(comparison, target)
    )
    means["line"] = _label_lines(means, key)
    if "case" in means and key in find_swept_keys(means):  # keep only the cases that vary `key`
        cases = means.groupby("case", dropna=False)[key]
        means = means[cases.transform(lambda values: values.nunique(dropna=False)) > 1]
    if (means := means.dropna(subset=y)).empty:
        condition = f"has a finished run with {y}" if target is None else "reaches the target"
        raise NothingToPlot(f"no setting {condition}")
    factor, max_value = (100, 100) if y == "accuracy" else (1, None)
    return means[[key, "line"]].assign(
        y=factor * means[y],
        low=(factor * means[f"{y}_low"]).clip(lower=0),
        high=(factor * means[f"{y}_high"]).clip(upper=max_value),
    )


def _set_key_axis(canvas: Canvas, key: str, values: pd.Series) -> tuple[np.ndarray, bool]:
    """Configure the x axis for a key's `values`. Return their positions, and whether numeric."""
    axes, values = canvas.axes, values.astype(object)
    numbers = pd.to_numeric(values.map(display_names.format_value), errors="coerce")
    if np.isfinite(numbers).all():
        if not drawing.set_log_scale_if_wide(axes, "x", numbers, 15) and (numbers % 1 == 0).all():
            drawing.set_integer_ticks(axes, "x")
        return numbers.to_numpy(float), True
    positions, names = pd.factorize(
        values.map(lambda value: display_names.describe_value(key, value, with_unit=False))
    )
    width, size = 0.72 / len(names), rcParams["xtick.labelsize"]
    axes.set_xticks(
        range(len(names)), [canvas.format_text(name, "", width, size) for name in names]
    )
    axes.set_xlim(-0.5, len(names) - 0.5)
    return positions, False


def _label_lines(means: pd.DataFrame, key: str) -> pd.Series:
    """Return a label per row of `means`, equal for the settings that differ only in `key`."""
    origins = [name for name in ("folder", "case") if name in means]
    origins = [name for name in origins if means[name].nunique(dropna=False) > 1]
    names = {}
    for _, rows in means.groupby(origins, dropna=False) if origins else [((), means)]:
        other_keys = [name for name in find_swept_keys(rows) if name != key]
        for index, row in rows.to_dict("index").items():
            parts = [row[name] for name in origins if pd.notna(row[name])]
            parts.append(display_names.describe_setting(row, other_keys))
            names[index] = ": ".join(filter(None, parts))
    return pd.Series(names, dtype=object)
