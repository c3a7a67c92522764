"""Choose and draw the report's figures. A figure that would show nothing becomes a note."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import pyarrow.dataset as ds
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from netsim.errors import InputError
from netsim.reporting import drawing, metrics, plots
from netsim.reporting.comparison import Comparison, load_comparison
from netsim.reporting.key_plots import compute_key_points
from netsim.reporting.report_svg import SvgFigure, render_svg
from netsim.reporting.report_toggles import Toggle, build_toggles
from netsim.reporting.round_plots import select_round
from netsim.reporting.run_plots import count_statuses
from netsim.reporting.settings import find_swept_keys

MAX_RUN_SECTIONS = 4
MAX_KEYS = 4
ALLOCATION_COLUMNS = {
    "frequency_ghz": "clock",
    "tx_power_w": "transmit power",
    "local_steps": "local steps",
    "bits": "bits",
    "max_power_dbm": "power limit",
    "bandwidth_fraction": "bandwidth fraction",
}


@dataclass
class Section:
    """A titled group of figures, and the names of the omitted ones by reason."""

    title: str
    note: str = ""
    toggles: dict[str, list[Toggle]] = field(default_factory=dict)
    figures: list[SvgFigure] = field(default_factory=list)
    omitted: dict[str, list[str]] = field(default_factory=dict)

    def add_plot(self, name: str, plot: Callable[[], Figure], omit: str | None = None) -> None:
        """Draw `plot`, unless `omit` gives a reason not to or it raises NothingToPlot."""
        if not omit:
            try:
                self.figures.append(render_svg(plot(), inline=bool(self.toggles)))
                return
            except plots.NothingToPlot as error:
                omit = str(error)
        self.omitted.setdefault(omit, []).append(name)


def build_sections(comparison: Comparison, target: float | None) -> list[Section]:
    """Return the sections that compare settings, followed by those of single runs."""
    settings = _select_featured_settings(comparison, target)
    sections = [
        _build_learning_section(comparison, target, settings),
        _build_cost_section(comparison, target, settings),
        _build_key_section(comparison, target),
        _build_error_section(comparison, settings),
    ]
    first_runs = comparison.started_runs.drop_duplicates("setting")
    max_count = MAX_RUN_SECTIONS if len(first_runs) <= MAX_RUN_SECTIONS else 2
    for run_id in drawing.sample_evenly(first_runs.index, max_count):
        sections.append(_build_run_section(comparison, run_id))
    return [section for section in sections if section.figures or section.omitted]


def _select_featured_settings(comparison: Comparison, target: float | None) -> list[str] | None:
    """Select the settings that all plots draw in color. Up to half are from the Pareto front."""
    settings = plots.featured(comparison)
    if len(comparison.settings) > drawing.MAX_STYLES and target is not None:
        points = metrics.pareto_front(comparison, target).sort_values("time_s")
        front = drawing.sample_evenly(
            points.loc[points["on_front"], "setting"], drawing.MAX_STYLES // 2
        )
        others = [setting for setting in settings if setting not in front]
        settings = front + drawing.sample_evenly(others, drawing.MAX_STYLES - len(front))
    return settings or None


def _build_learning_section(
    comparison: Comparison, target: float | None, settings: list[str] | None
) -> Section:
    section = Section("Learning", toggles=build_toggles(comparison, settings or []))
    if comparison.runs["setting"].duplicated().any():
        section.note = "A line is the mean over seeds, and a band its 95% interval. "
    if section.toggles:
        section.note += "Clear a checkbox to hide its curves, or point at it to highlight them."
    evaluation_count = comparison.rounds["accuracy"].groupby("id").count().max()
    omit = "no run has more than one evaluation" if evaluation_count == 1 else None
    for name, x in (("round", "round"), ("time", "time_s"), ("energy", "energy_j")):
        plot = partial(plots.accuracy, comparison, x, target=target, band=True, settings=settings)
        section.add_plot(f"accuracy against {name}", plot, omit)
    return section


def _build_cost_section(
    comparison: Comparison, target: float | None, settings: list[str] | None
) -> Section:
    section = Section("Latency and energy")
    section.add_plot(
        "latency by phase", partial(plots.latency_by_phase, comparison, settings=settings)
    )
    section.add_plot("energy by kind", partial(plots.energy_by_kind, comparison, settings=settings))
    if len(comparison.settings) == 1:
        return section
    if comparison.runs["setting"].duplicated().any():
        section.note = "Error bars are 95% intervals. "
    if target is None:
        section.note += "A cheap round may learn little: --target gives the front at one accuracy."
    fronts = {"the front at the target": target} if target is not None else {}
    for name, accuracy in {**fronts, "the front of a mean round": None}.items():
        points = metrics.pareto_front(comparison, accuracy)[["time_s", "energy_j"]].dropna()
        is_one_point = (
            len(points) > 0 and _is_constant(points["time_s"]) and _is_constant(points["energy_j"])
        )
        plot = partial(plots.pareto_front, comparison, accuracy, settings=settings)
        section.add_plot(name, plot, "it would be a single point" if is_one_point else None)
    return section


def _build_key_section(comparison: Comparison, target: float | None) -> Section:
    section = Section("Swept keys", "Means over the finished seeds. Error bars are 95% intervals.")
    quantities: list[tuple[str, str, float | None]] = [
        ("time", "time_s", None),
        ("energy", "energy_j", None),
    ]
    if comparison.rounds["accuracy"].notna().any():
        quantities.insert(0, ("accuracy", "accuracy", None))
        if target is not None:
            quantities += [
                ("time to the target", "time_s", target),
                ("energy to the target", "energy_j", target),
            ]
    key_count = 0
    for key in find_swept_keys(comparison.runs):
        # Separate runs can differ in several keys at once, which isolates the effect of none.
        if key_count == MAX_KEYS or not _has_line(comparison, key):
            continue
        key_count += 1
        for name, y, accuracy in quantities:
            plot = partial(plots.against, comparison, key, y, target=accuracy)
            section.add_plot(
                f"{name} by {key}", plot, _find_key_omission(comparison, key, y, accuracy)
            )
    return section


def _has_line(comparison: Comparison, key: str) -> bool:
    """Return whether two finished settings differ only in `key`."""
    try:
        return bool(compute_key_points(comparison, key, "rounds", None)["line"].duplicated().any())
    except plots.NothingToPlot:
        return False


def _find_key_omission(
    comparison: Comparison, key: str, y: str, target: float | None
) -> str | None:
    try:
        points = compute_key_points(comparison, key, y, target)
    except plots.NothingToPlot as error:
        return str(error)
    if not points["line"].duplicated().any():
        return "no two settings that differ only in this key have a value"
    return (
        "the key does not change it"
        if points.groupby("line")["y"].agg(_is_constant).all()
        else None
    )


def _build_error_section(comparison: Comparison, settings: list[str] | None) -> Section:
    section = Section("Aggregation error")
    has_error = comparison.rounds[["mse_predicted", "mse_measured"]] > 0
    for name, plot, mask in (
        ("predicted against measured", plots.error_against_prediction, has_error.all(axis=1)),
        ("by round", plots.error_by_round, has_error.any(axis=1)),
    ):
        omit = "it would be a single point" if mask.sum() == 1 else None
        section.add_plot(name, partial(plot, comparison, settings=settings), omit)
    return section


def _build_run_section(comparison: Comparison, run_id: int) -> Section:
    row, section = comparison.runs.loc[run_id], Section("Devices and one round")
    if len(comparison.runs) > 1:
        section.title = f"One run: {comparison.display_names[row['setting']]}, seed {row['seed']}"
        section.note = "netsim report on a run's directory gives these plots for any other run."
    try:
        trace = comparison.get_trace(run_id)
    except InputError as error:  # a sweep's tables can be copied without its run directories
        section.omitted[str(error)] = ["its devices"]
        return section
    run = load_comparison(trace)
    section.add_plot("the map", partial(plots.device_map, run))

    statuses = count_statuses(trace).columns
    omit = (
        f'every device has the status "{statuses[0]}" in every round'
        if len(statuses) == 1
        else None
    )
    section.add_plot("statuses", partial(plots.participation, run), omit)
    section.add_plot("selection", partial(plots.device_rounds, run), omit)
    for column, name in ALLOCATION_COLUMNS.items():
        is_drawn = ds.field(column) > 0 if column == "tx_power_w" else ds.field(column).is_valid()
        chunks = run.scan_table("devices", {column: ds.field(column)}, is_drawn)
        extremes = [value for chunk in chunks for value in chunk[column].agg(["min", "max"])]
        if extremes:
            omit = "it is the same for all devices and rounds" if _is_constant(extremes) else None
            section.add_plot(name, partial(plots.device_rounds, run, column), omit)

    section.add_plot("the timeline", partial(plots.timeline, run))
    grants = trace.table(
        "blocks", ["rb_count"], [("round", "==", int(select_round(trace, None)["round"]))]
    )
    omit = (
        f"it is one grant of {grants['rb_count'][0]} resource blocks" if len(grants) == 1 else None
    )
    section.add_plot("the resource grid", partial(plots.resource_grid, run), omit)
    omit = "there is only one round" if len(trace.rounds) == 1 else None
    section.add_plot("batteries", partial(plots.batteries, run), omit)
    return section


def _is_constant(values: ArrayLike) -> bool:
    array = np.asarray(values, float)
    return bool(np.allclose(array, array[0], rtol=1e-9, atol=0))
