"""The plot of learning curves."""

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from netsim.errors import InputError
from netsim.reporting import drawing, metrics, series
from netsim.reporting.canvas import Canvas, Labels
from netsim.reporting.comparison import Source, load_comparison
from netsim.reporting.drawing import AXIS_LABELS, NothingToPlot
from netsim.reporting.series import Settings

MAX_SEPARATE_CURVES = 60  # with more settings, the gray curves are one artist
MAX_BAND_POINTS = 400  # matplotlib simplifies lines, but not polygons


def accuracy(
    source: Source,
    x: str = "round",
    *,
    target: float | None = None,
    band: bool = False,
    settings: Settings = None,
    ax: Axes | None = None,
    labels: Labels = None,
) -> Figure:
    """Plot test accuracy (%) against rounds or a cumulative cost.

    Parameters
    ----------
    source : Trace, path, or list of them
        Runs and sweeps.
    x : {"round", "time_s", "energy_j", "total_j"}
        The x axis: the round, simulated seconds, or joules without or with servers and backhaul.
    target : float, optional
        Accuracy in (0, 1] at which to draw a horizontal line.
    band : bool
        Shade the 95% confidence interval of the mean instead of drawing each seed.
    settings : list of str, optional
        Labels of the settings to draw in color. Default: those of `featured`.
    ax : Axes, optional
        The axes to draw in. Default: those of a new figure.
    labels : dict of str to str, optional
        Replacement texts, by setting label, by default text, or "title". They may hold mathtext.

    Returns
    -------
    Figure
        A thick line joins the means over seeds, at the rounds that all seeds evaluated.
    """
    if x not in ("round", "time_s", "energy_j", "total_j"):
        raise InputError(f"x is {x!r}; expected round, time_s, energy_j or total_j")
    if target is not None:
        metrics.validate_target(target)
    comparison = load_comparison(source)
    curves = metrics.learning_curves(comparison)
    if curves.empty:
        raise NothingToPlot("no run has an accuracy, since training is off or has not begun")
    curves["accuracy"] *= 100
    means = metrics.mean_ci(curves, ["accuracy"] if x == "round" else ["accuracy", x])
    means = means.dropna(subset="accuracy").sort_values("round")
    seed_counts = curves.groupby("setting")["run"].nunique()
    names, title_suffix = series.label_settings(comparison, seed_counts)
    featured_settings = series.featured(comparison, settings)
    gids = series.get_series_gids(comparison)
    canvas = Canvas(ax, labels)
    axes = canvas.axes

    for index, setting in enumerate(featured_settings):
        if setting not in seed_counts:
            continue
        mean = means[means["setting"] == setting]
        style = {"color": drawing.get_line_style(index)["color"], "gid": gids[setting]}
        if seed_counts[setting] > 1 and band:
            rows = mean.loc[drawing.sample_evenly(mean.index, MAX_BAND_POINTS)]
            limits = rows[x], rows["accuracy_low"], rows["accuracy_high"]
            axes.fill_between(*limits, alpha=0.15, linewidth=0, **style)
        elif seed_counts[setting] > 1:
            rows = curves[curves["setting"] == setting]
            drawing.draw_thin_lines(axes, rows, "run", x, "accuracy", alpha=0.35, **style)
        line = drawing.draw_curve(axes, mean[x], mean["accuracy"], index)
        line.set_gid(gids[setting])
        canvas.add_entry(line, names[setting], setting)

    if len(other_means := means[~means["setting"].isin(featured_settings)]):
        style = {"color": drawing.GRAY, "alpha": 0.5}
        if len(gids) <= MAX_SEPARATE_CURVES:
            for setting, rows in other_means.groupby("setting"):
                drawing.draw_thin_lines(
                    axes,
                    rows,
                    "setting",
                    x,
                    "accuracy",
                    gid=gids[setting],
                    rasterized=False,
                    **style,
                )
        else:
            drawing.draw_thin_lines(axes, other_means, "setting", x, "accuracy", **style)
        handle = Line2D([], [], linewidth=drawing.get_thin_line_width(), **style)
        canvas.add_entry(handle, series.label_other_settings(other_means["setting"]))
    if target is not None:
        line = axes.axhline(100 * target, color=drawing.get_foreground_color(), linestyle=":")
        canvas.add_entry(line, "target")

    if x == "round":
        drawing.set_integer_ticks(axes, "x")
    if x == "round" or not drawing.set_log_scale_if_wide(
        axes, "x", curves.groupby("run")[x].max(), 10
    ):
        axes.set_xlim(left=0)
    axes.set_ylim(0, 101)
    title = f"Accuracy against {AXIS_LABELS[x].split(' (')[0].lower()}{title_suffix}"
    return canvas.finish(title, AXIS_LABELS[x], AXIS_LABELS["accuracy"])
