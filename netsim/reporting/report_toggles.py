"""The checkboxes that show and hide the report's learning curves, through CSS alone."""

from dataclasses import dataclass

from matplotlib.colors import to_hex

from netsim.reporting import display_names, drawing, series
from netsim.reporting.comparison import Comparison
from netsim.reporting.learning_plots import MAX_SEPARATE_CURVES


@dataclass(frozen=True)
class Toggle:
    """A checkbox for the SVG groups with one of `classes`."""

    label: str
    classes: list[str]
    color: str | None = None


def build_toggles(comparison: Comparison, featured_settings: list[str]) -> dict[str, list[Toggle]]:
    """Return a checkbox per setting that has a curve, and per value of each key, by group title."""
    gids = series.get_series_gids(comparison)
    evaluated = comparison.rounds.index[comparison.rounds["accuracy"].notna()].unique()
    rows = comparison.runs.loc[evaluated].drop_duplicates("setting")
    is_complete = len(gids) <= MAX_SEPARATE_CURVES
    if not is_complete:
        rows = rows[rows["setting"].isin(featured_settings)]
    if len(rows) < 2:
        return {}

    groups = {}
    keys = [key for key in comparison.setting_columns if key != "setting"] if is_complete else []
    for key in keys:
        values = (
            rows[key]
            .astype(object)
            .map(lambda value, key=key: display_names.describe_value(key, value))
        )
        if 1 < values.nunique() < len(rows):  # otherwise the settings' checkboxes suffice
            groups[key] = [
                Toggle(value, [gids[setting] for setting in settings])
                for value, settings in rows["setting"].groupby(values, sort=False)
            ]
    colors = {
        setting: to_hex(drawing.get_line_style(index)["color"])
        for index, setting in enumerate(featured_settings)
    }
    groups["Settings"] = [
        Toggle(
            comparison.display_names[setting], [gids[setting]], colors.get(setting, drawing.GRAY)
        )
        for setting in rows["setting"]
    ]
    return groups
