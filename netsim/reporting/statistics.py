"""Confidence intervals over seeds and Pareto dominance, for any DataFrame."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from netsim.errors import InputError
from netsim.reporting.display_names import format_value
from netsim.reporting.settings import get_setting_columns

ColumnNames = str | Sequence[str]
Baseline = str | Mapping[str, Any]


def aggregate_seeds(
    frame: pd.DataFrame, columns: ColumnNames | None, by: ColumnNames | None, confidence: float
) -> pd.DataFrame:
    """Compute means and Student's t intervals over seeds. See `metrics.mean_ci`."""
    if not (isinstance(confidence, Real) and 0 < confidence < 1):
        raise InputError(f"confidence is {confidence!r}; expected a value in (0, 1), such as 0.95")
    keys = get_setting_columns(frame) if by is None else validate_columns(frame, by)
    setting_keys = [key for key in keys if key != "round"]
    keys = [*setting_keys, "round"] if "round" in frame else setting_keys
    columns = _select_numeric_columns(frame, columns, keys)
    if "seed" in frame and frame.duplicated([*keys, "seed"]).any():
        raise InputError(
            f"a seed has several rows for one value of {keys}, and they are not independent "
            "samples. Add the column that distinguishes them to `by`, or keep one row."
        )

    frame = frame.reset_index(drop=True)
    group_ids, setting_ids = _number_groups(frame, keys), _number_groups(frame, setting_keys)
    finished = frame["status"].eq("finished") if "status" in frame else group_ids >= 0
    values = frame[columns].astype(float).where(finished, axis=0).groupby(group_ids)
    # A round that some seeds did not reach has no rows for them, so count seeds per setting.
    sample_ids = (
        frame["seed"].fillna(-1) if "seed" in frame else group_ids.groupby(group_ids).cumcount()
    )
    seed_counts = (
        sample_ids.where(finished)
        .groupby(setting_ids)
        .transform("nunique")
        .groupby(group_ids)
        .first()
    )

    result = {key: frame[key][~group_ids.duplicated()].reset_index(drop=True) for key in keys}
    result["seeds"] = seed_counts
    if "status" in frame:
        result["unfinished"] = (~finished).groupby(group_ids).sum()
    means, deviations, counts = values.mean(), values.std(), values.count()
    factor = stdtrit(seed_counts.where(seed_counts > 1) - 1, (1 + confidence) / 2) / np.sqrt(
        seed_counts
    )
    for name in columns:
        mean, half_width = means[name].where(counts[name] == seed_counts), factor * deviations[name]
        result |= {name: mean, f"{name}_low": mean - half_width, f"{name}_high": mean + half_width}
    return pd.DataFrame(result).reset_index(drop=True)


def aggregate_paired_differences(
    frame: pd.DataFrame, baseline: Baseline, columns: ColumnNames | None, confidence: float
) -> pd.DataFrame:
    """Compute means and intervals of differences by seed. See `metrics.paired_differences`."""
    validate_columns(frame, ["setting", "seed"])
    setting_columns = get_setting_columns(frame)
    sample_keys = ["seed", "round"] if "round" in frame else ["seed"]
    columns = _select_numeric_columns(frame, columns, [*setting_columns, *sample_keys])
    frame = frame.reset_index(drop=True).astype(dict.fromkeys(columns, float))
    settings = frame[setting_columns].drop_duplicates("setting")
    pairs = _match_baselines(settings, baseline)

    finished = frame[frame["status"] == "finished"] if "status" in frame else frame
    values = finished[["setting", *sample_keys, *columns]]
    if values.duplicated(["setting", *sample_keys]).any():
        raise InputError("a setting has several rows for one seed; expected one row per run")
    # Pair seeds before rounds, so that a round which only one of two runs reached becomes null.
    seeds = values[["setting", "seed"]].drop_duplicates()
    paired_seeds = (
        pairs[["setting", "baseline"]]
        .merge(seeds)
        .merge(seeds.rename(columns={"setting": "baseline"}))
    )
    rows = paired_seeds.merge(values)
    baseline_rows = rows[["baseline", *sample_keys]].merge(
        values.rename(columns={"setting": "baseline"}), how="left"
    )
    is_equal = np.isclose(rows[columns], baseline_rows[columns], rtol=1e-12, atol=0)
    rows[columns] = (rows[columns] - baseline_rows[columns]).mask(is_equal, 0)  # no rounding error
    means = aggregate_seeds(rows, columns, "setting", confidence).drop(columns="seeds")

    seed_counts = pairs["setting"].map(paired_seeds["setting"].value_counts()).fillna(0).astype(int)
    all_seed_counts = pairs["setting"].map(frame.groupby("setting")["seed"].nunique()).astype(int)
    pairs = pairs.assign(seeds=seed_counts, unpaired=all_seed_counts - seed_counts)
    return pairs.merge(means, how="left", on="setting")


def _match_baselines(settings: pd.DataFrame, baseline: Baseline) -> pd.DataFrame:
    """Return the `settings` that are not baselines, each with the label of its `baseline`."""
    conditions = {"setting": baseline} if isinstance(baseline, str) else baseline
    if not isinstance(conditions, Mapping) or not conditions:
        raise InputError(f"baseline is {baseline!r}; expected a setting label or {{key: value}}")
    is_baseline = pd.Series(True, settings.index)
    for key in validate_columns(settings, list(conditions)):
        is_baseline &= settings[key].astype(object).map(format_value) == format_value(
            conditions[key]
        )
    baselines = settings[is_baseline].rename(columns={"setting": "baseline"})
    if baselines.empty:
        raise InputError(
            f"baseline {baseline!r} matches none of the settings {list(settings['setting'][:20])}"
        )
    keys = [
        key for key in baselines if key != "baseline" and baselines[key].nunique(dropna=False) > 1
    ]
    if len(baselines) > 1 and (not keys or baselines.duplicated(keys).any()):
        raise InputError(
            f"baseline {baseline!r} matches settings that differ in no key: "
            f"{list(baselines['baseline'][:20])}. Pass one label."
        )
    others = settings[~is_baseline]
    return others.merge(baselines[[*keys, "baseline"]], how="left" if keys else "cross")


def non_dominated(
    frame: pd.DataFrame, minimise: ColumnNames = (), maximise: ColumnNames = ()
) -> pd.Series:
    """Mark the rows that are Pareto optimal.

    A row is dominated if another is better in one column and no worse in all others. Values that
    agree to 12 significant digits are equal, so rounding error decides nothing.

    Parameters
    ----------
    frame : DataFrame
        One row per candidate.
    minimise, maximise : str or list of str
        The columns in which lower and higher values are better.

    Returns
    -------
    Series of bool
        Indexed as `frame`. A row with a null in these columns is False and dominates no row.
    """
    minimized, maximized = validate_columns(frame, minimise), validate_columns(frame, maximise)
    if not minimized and not maximized:
        raise InputError("minimise and maximise are both empty; expected a column name")
    rounded = frame[minimized + maximized].astype(float).map(lambda value: float(f"{value:.12g}"))
    costs = rounded.to_numpy(float) * ([1] * len(minimized) + [-1] * len(maximized))
    dominated = [((costs <= row).all(axis=1) & (costs < row).any(axis=1)).any() for row in costs]
    return pd.Series(~np.isnan(costs).any(axis=1) & ~np.array(dominated, bool), frame.index)


def validate_columns(frame: pd.DataFrame, names: ColumnNames) -> list[str]:
    """Return `names` as a list. Raise InputError if `frame` lacks one of them."""
    columns = [names] if isinstance(names, str) else list(names)
    if missing := [name for name in columns if name not in frame]:
        raise InputError(f"no column {missing[0]!r}; available: {', '.join(map(str, frame))}")
    return columns


def _select_numeric_columns(
    frame: pd.DataFrame, columns: ColumnNames | None, keys: list[str]
) -> list[str]:
    """Validate `columns`. By default, return all numeric columns that are not keys."""
    numeric = list(frame.select_dtypes(["number", "bool"]))
    if columns is None:
        columns = [name for name in numeric if name not in ("seed", *keys) and "." not in name]
    columns = validate_columns(frame, columns)
    if non_numeric := [name for name in columns if name not in numeric]:
        raise InputError(f"{non_numeric[0]} is not a numeric column")
    return columns


def _number_groups(frame: pd.DataFrame, keys: list[str]) -> pd.Series:
    """Return each row's group index, in order of appearance. Null keys form a group."""
    if not keys:
        return pd.Series(0, frame.index)
    groups = frame.groupby(keys, dropna=False, sort=False, observed=True).ngroup()
    return pd.Series(pd.factorize(groups)[0], frame.index)
