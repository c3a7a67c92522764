"""Select the settings that a plot draws in color, and label them."""

from collections.abc import Sequence

import pandas as pd

from netsim.errors import InputError
from netsim.reporting import drawing, metrics
from netsim.reporting.comparison import Comparison, Source, load_comparison

Settings = Sequence[str] | None


def featured(source: Source, settings: Settings = None) -> list[str]:
    """Return the labels of the settings that plots draw in color.

    Parameters
    ----------
    source : Trace, path, or list of them
        Runs and sweeps.
    settings : list of str, optional
        Labels to validate and return. Default: all, or 12 evenly spaced by final accuracy.

    Returns
    -------
    list of str
        Values of the metrics' `setting` column.
    """
    comparison = load_comparison(source)
    if settings is not None:
        labels = [settings] if isinstance(settings, str) else list(settings)
        if not labels or set(labels) - set(comparison.settings):
            raise InputError(
                f"settings is {labels}; expected labels among {comparison.settings[:20]}"
            )
        return labels
    if len(comparison.settings) <= drawing.MAX_STYLES:
        return comparison.settings
    means = metrics.totals(comparison).groupby("setting")[["accuracy", "energy_j"]].mean()
    ranked = means.dropna(subset="energy_j").sort_values(["accuracy", "energy_j"]).index
    sampled = drawing.sample_evenly(ranked, drawing.MAX_STYLES)
    return [setting for setting in comparison.settings if setting in sampled]


def get_series_gids(comparison: Comparison) -> dict[str, str]:
    """Return the gid of each setting's artists, by which the report shows and hides them."""
    return {setting: f"series-{index}" for index, setting in enumerate(comparison.settings)}


def label_settings(comparison: Comparison, seed_counts: pd.Series) -> tuple[dict[str, str], str]:
    """Return each setting's display name and a title suffix, one of which states `seed_counts`."""
    names = {setting: comparison.display_names[setting] for setting in seed_counts.index}
    if seed_counts.nunique() == 1:
        count = seed_counts.iloc[0]
        return names, f", over {count} seeds" if count > 1 else ""
    return {
        setting: f"{names[setting]} ({count} seed{'s' * (count > 1)})"
        for setting, count in seed_counts.items()
    }, ""


def label_other_settings(settings: pd.Series) -> str:
    """Return the legend label of the settings that are drawn in gray."""
    return f"{settings.nunique()} other setting{'s' * (settings.nunique() > 1)}"
