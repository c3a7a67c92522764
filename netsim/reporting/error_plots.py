"""Plots of the aggregation error."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from netsim.reporting import drawing, series
from netsim.reporting.canvas import Canvas, Labels
from netsim.reporting.comparison import Comparison, Source, load_comparison
from netsim.reporting.drawing import NothingToPlot
from netsim.reporting.series import Settings


def error_against_prediction(
    source: Source, *, settings: Settings = None, ax: Axes | None = None, labels: Labels = None
) -> Figure:
    """Plot each round's measured aggregation MSE against the predicted MSE.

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
        Both axes are the MSE of one parameter. Requires AirComp and training.
    """
    comparison = load_comparison(source)
    rounds = comparison.add_labels(comparison.rounds[["mse_predicted", "mse_measured"]])
    rounds = rounds[(rounds["mse_predicted"] > 0) & (rounds["mse_measured"] > 0)]
    if rounds.empty:
        raise NothingToPlot("no round has both errors, which requires AirComp and training")
    canvas = Canvas(ax, labels)
    _draw_scatter(canvas, comparison, settings, rounds, "mse_predicted", "mse_measured")
    predicted = rounds["mse_predicted"]
    diagonal = np.geomspace(predicted.min() / 1.1, predicted.max() * 1.1)
    (line,) = canvas.axes.plot(diagonal, diagonal, ":", color=drawing.get_foreground_color())
    canvas.add_entry(line, "equal")
    drawing.set_log_scale_if_wide(canvas.axes, "x", predicted, 10)
    title = "Measured against predicted error, in each round"
    return canvas.finish(title, "Predicted MSE per parameter", "Measured MSE per parameter")


def error_by_round(
    source: Source, *, settings: Settings = None, ax: Axes | None = None, labels: Labels = None
) -> Figure:
    """Plot the aggregation MSE of one parameter in each round.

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
        The measured MSE, or the predicted MSE if no run trains. Zeros are omitted.
    """
    comparison = load_comparison(source)
    kind = "measured" if (comparison.rounds["mse_measured"] > 0).any() else "predicted"
    column = f"mse_{kind}"
    rounds = comparison.rounds.loc[comparison.rounds[column] > 0, ["round", column]]
    if rounds.empty:
        raise NothingToPlot("no error is above 0: the uplink is ideal, or digital with no training")
    canvas = Canvas(ax, labels)
    _draw_scatter(canvas, comparison, settings, comparison.add_labels(rounds), "round", column)
    drawing.set_integer_ticks(canvas.axes, "x")
    title = f"{kind.capitalize()} error in each round, where over 0"
    return canvas.finish(title, "Round", "MSE per parameter")


def _draw_scatter(
    canvas: Canvas, comparison: Comparison, settings: Settings, rows: pd.DataFrame, x: str, y: str
) -> None:
    axes, featured_settings = canvas.axes, series.featured(comparison, settings)
    for index, setting in enumerate(featured_settings):
        if len(points := rows[rows["setting"] == setting]):
            style = drawing.get_line_style(index)
            markers = drawing.draw_points(axes, points[x], points[y], **style)
            canvas.add_entry(markers, comparison.display_names[setting], setting)
    if len(points := rows[~rows["setting"].isin(featured_settings)]):
        markers = drawing.draw_points(
            axes, points[x], points[y], color=drawing.LIGHT_GRAY, zorder=1
        )
        canvas.add_entry(markers, series.label_other_settings(points["setting"]))
    drawing.set_log_scale_if_wide(axes, "y", rows[y], 10)
