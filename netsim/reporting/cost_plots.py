"""Plots that compare settings by latency and energy."""

import numpy as np
import pandas as pd
from matplotlib import rcParams
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties

from netsim.reporting import drawing, metrics, series
from netsim.reporting.canvas import POINTS_PER_INCH, Canvas, Labels
from netsim.reporting.comparison import Comparison, Source, load_comparison
from netsim.reporting.drawing import AXIS_LABELS, NothingToPlot
from netsim.reporting.series import Settings

Components = dict[str, tuple[str, str]]  # column: (legend label, color)
PHASES: Components = {f"{name}_s": (name, color) for name, color in drawing.PHASE_COLORS.items()}
DEVICE_ENERGIES: Components = {
    "compute_j": ("computing", drawing.BLUE),
    "tx_j": ("sending", drawing.RED),
    "rx_j": ("receiving", drawing.SKY),
    "idle_j": ("idle", drawing.GRAY),
}
INFRASTRUCTURE_ENERGIES: Components = {
    "server_j": ("servers", drawing.PINK),
    "backhaul_j": ("backhaul", drawing.GREEN),
}


def pareto_front(
    source: Source,
    accuracy: float | None = None,
    *,
    hold: int = 1,
    settings: Settings = None,
    ax: Axes | None = None,
    labels: Labels = None,
) -> Figure:
    """Plot each setting's mean energy (J) against its mean time (s), and the Pareto front.

    Parameters
    ----------
    source : Trace, path, or list of them
        Runs and sweeps.
    accuracy : float, optional
        Target test accuracy, in (0, 1]. Default: plot the costs of a mean round.
    hold : int
        Number of consecutive evaluations that must be at or above the target.
    settings : list of str, optional
        Labels of the settings to draw in color. Default: those of `featured`.
    ax : Axes, optional
        The axes to draw in. Default: those of a new figure.
    labels : dict of str to str, optional
        Replacement texts, by setting label, by default text, or "title". They may hold mathtext.

    Returns
    -------
    Figure
        Error bars are 95% confidence intervals over seeds, truncated at 0.
    """
    comparison = load_comparison(source)
    summary = metrics.pareto_front(comparison, accuracy, hold=hold)
    points = summary.dropna(subset=["time_s", "energy_j"])
    reason = "no finished run" if accuracy is None else "a seed that has not reached the target"
    if points.empty:
        raise NothingToPlot(f"every setting has {reason}")
    names, title_suffix = series.label_settings(comparison, points.set_index("setting")["seeds"])
    featured_settings = series.featured(comparison, settings)
    is_featured = points["setting"].isin(featured_settings)
    canvas = Canvas(ax, labels)
    axes, line_width = canvas.axes, drawing.get_thin_line_width()

    for row in points[is_featured].to_dict("records"):
        style = drawing.get_line_style(featured_settings.index(row["setting"]))
        style |= {"linestyle": "none", "elinewidth": line_width, "zorder": 3}
        style |= {
            name: [
                [row[column] - max(row[f"{column}_low"], 0)],
                [row[f"{column}_high"] - row[column]],
            ]
            for name, column in (("xerr", "time_s"), ("yerr", "energy_j"))
            if row["seeds"] > 1
        }
        bars = axes.errorbar(row["time_s"], row["energy_j"], **style)
        canvas.add_entry(bars.lines[0], names[row["setting"]], row["setting"])
    if len(rows := points[~is_featured]):
        markers = drawing.draw_points(axes, rows["time_s"], rows["energy_j"], color=drawing.GRAY)
        canvas.add_entry(markers, series.label_other_settings(rows["setting"]))
    if len(comparison.settings) == 1 and accuracy is None:
        rounds = comparison.rounds["latency_s"], comparison.rounds["energy_j"]
        canvas.add_entry(drawing.draw_points(axes, *rounds, color=drawing.GRAY), "each round")
    if len(points) > 1:
        front = points[points["on_front"]].sort_values("time_s")
        style = {"color": drawing.get_foreground_color(), "linewidth": line_width, "marker": "o"}
        style |= {"markersize": 2 * rcParams["lines.markersize"], "fillstyle": "none"}
        (line,) = axes.step(
            front["time_s"], front["energy_j"], where="post", markeredgewidth=line_width, **style
        )
        canvas.add_entry(line, "Pareto front")

    for axis_name, column in (("x", "time_s"), ("y", "energy_j")):
        limits = points.loc[is_featured, [f"{column}_low", f"{column}_high"]]
        _scale_front_axis(axes, axis_name, points[column], limits)
    objective = "of a mean round" if accuracy is None else f"to reach {100 * accuracy:g}%"
    title = f"Time and energy {objective}{title_suffix}"
    if omitted_count := len(summary) - len(points):
        state = "unfinished" if accuracy is None else "target missed"
        title += f". Not drawn: {omitted_count} of {len(summary)} settings ({state})"
    return canvas.finish(title, AXIS_LABELS["time_s"], AXIS_LABELS["energy_j"])


def _scale_front_axis(axes: Axes, axis_name: str, means: pd.Series, limits: pd.DataFrame) -> None:
    """Fit axis "x" or "y" to the `means` and their intervals' `limits`, without going below 0."""
    is_wide = means.max() >= 10 * means.min()
    if is_wide and drawing.set_log_scale_if_wide(axes, axis_name, np.append(means, limits), 10):
        return
    low, high = axes.dataLim.intervalx if axis_name == "x" else axes.dataLim.intervaly
    margin = 0.08 * (high - low if high - low > 1e-9 * high else high or 1)
    axes.set(**{f"{axis_name}lim": (max(0, low - margin), high + margin)})
    axes.ticklabel_format(axis="x" if axis_name == "x" else "y", useOffset=False)
    if axis_name == "x":
        axes.locator_params("x", nbins=5)  # the labels of a narrow range are long


def latency_by_phase(
    source: Source, *, settings: Settings = None, ax: Axes | None = None, labels: Labels = None
) -> Figure:
    """Plot the simulated time of a mean round by phase, as bars.

    Parameters
    ----------
    source : Trace, path, or list of them
        Runs and sweeps.
    settings : list of str, optional
        Labels of the settings to draw in color. Default: those of `featured`.
    ax : Axes, optional
        The axes to draw in. Default: those of a new figure.
    labels : dict of str to str, optional
        Replacement texts, by setting label, by default text, or "title". They may hold mathtext.

    Returns
    -------
    Figure
        The axis is in s, ms or µs, as its label states.
    """
    comparison = load_comparison(source)
    per_run = metrics.latency_by_phase(comparison, per_round=True)
    return _plot_breakdown(comparison, per_run, PHASES, "Latency", "s", settings, ax, labels)


def energy_by_kind(
    source: Source,
    *,
    servers: bool = False,
    settings: Settings = None,
    ax: Axes | None = None,
    labels: Labels = None,
) -> Figure:
    """Plot the energy of a mean round by consumer, as bars.

    Parameters
    ----------
    source : Trace, path, or list of them
        Runs and sweeps.
    servers : bool
        Include the servers and the backhaul, as well as the devices.
    settings : list of str, optional
        Labels of the settings to draw in color. Default: those of `featured`.
    ax : Axes, optional
        The axes to draw in. Default: those of a new figure.
    labels : dict of str to str, optional
        Replacement texts, by setting label, by default text, or "title". They may hold mathtext.

    Returns
    -------
    Figure
        The axis is in J, mJ or µJ, as its label states.
    """
    comparison = load_comparison(source)
    per_run = metrics.energy_by_kind(comparison, per_round=True)
    components = DEVICE_ENERGIES | INFRASTRUCTURE_ENERGIES if servers else DEVICE_ENERGIES
    quantity = "Total energy" if servers else "Devices' energy"
    return _plot_breakdown(comparison, per_run, components, quantity, "J", settings, ax, labels)


def _plot_breakdown(
    comparison: Comparison,
    per_run: pd.DataFrame,
    components: Components,
    quantity: str,
    unit: str,
    settings: Settings,
    ax: Axes | None,
    labels: Labels,
) -> Figure:
    is_featured = per_run["setting"].isin(series.featured(comparison, settings))
    per_run = per_run[per_run["rounds"].notna() & is_featured]
    if per_run.empty:
        raise NothingToPlot("there is no round yet")
    # Use unfinished runs only for a setting with no finished run, and mark its label.
    is_finished = per_run["status"] == "finished"
    is_partial = ~is_finished.groupby(per_run["setting"]).transform("any")
    means = metrics.mean_ci(
        per_run[is_finished | is_partial].drop(columns="status"), list(components)
    )
    names, title_suffix = series.label_settings(comparison, means.set_index("setting")["seeds"])
    for setting in per_run.loc[is_partial, "setting"].unique():
        names[setting] += " (unfinished)"
    factor, unit = drawing.choose_unit(means[list(components)].sum(axis=1).max(), unit)
    values = factor * means[list(components)]
    title = f"{quantity} of a mean round{title_suffix}"
    if len(means) < len(comparison.settings):
        title += f", in {len(means)} of {len(comparison.settings)} settings"

    if len(means) == 1:
        canvas = Canvas(ax, labels, height_em=7 + 2 * len(components))
        _draw_component_bars(canvas, values.iloc[0].to_numpy(), components, unit)
        title += f": {names[means['setting'][0]]}"
    else:
        canvas = Canvas(ax, labels, height_em=7 + 2.5 * len(means))
        _draw_stacked_bars(canvas, values, components, names)
    canvas.axes.yaxis.set_inverted(True)
    canvas.axes.grid(False, axis="y")
    return canvas.finish(title, f"{quantity} ({unit})")


def _draw_component_bars(
    canvas: Canvas, values: np.ndarray, components: Components, unit: str
) -> None:
    names, colors = zip(*components.values(), strict=True)
    bars = canvas.axes.barh(range(len(names)), values, color=colors)
    canvas.axes.set_yticks(range(len(names)), [canvas.format_text(name) for name in names])
    texts = [f"{value:.4g} {unit} ({value / (values.sum() or 1):.1%})" for value in values]
    canvas.axes.bar_label(
        bars, [canvas.format_text(text) for text in texts], padding=3, fontsize="small"
    )
    canvas.axes.set_xlim(0, 1.45 * values.max() or None)


def _draw_stacked_bars(
    canvas: Canvas, values: pd.DataFrame, components: Components, names: dict[str, str]
) -> None:
    axes, totals = canvas.axes, np.zeros(len(values))
    for column, (name, color) in components.items():
        bars = axes.barh(values.index, values[column], left=totals, color=color)
        totals = totals + values[column].to_numpy()
        if values[column].any():
            canvas.add_entry(bars[0], name)
    axes.bar_label(bars, [f"{total:.4g}" for total in totals], padding=3, fontsize="small")
    size = rcParams["ytick.labelsize"]
    texts = [canvas.format_text(name, setting, 0.42, size) for setting, name in names.items()]
    axes.set_yticks(values.index, texts)
    extra_line_count = max(0, max(text.count("\n") for text in texts) - 1)  # a row holds two
    line_height_in = 1.2 * FontProperties(size=size).get_size() / POINTS_PER_INCH
    canvas.increase_height(len(texts) * extra_line_count * line_height_in)
    axes.set(xlim=(0, 1.2 * totals.max() or None), ylim=(-0.6, len(values) - 0.4))
