"""Metrics of runs and sweeps, as DataFrames.

Rows start with `setting`, a label, and one column per key that varies. Times are simulated
seconds. `energy_j` is the devices' energy in joules, and `total_j` adds servers and backhaul.
Values that were not measured are null.
"""

from collections import Counter
from numbers import Integral, Real

import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds

from netsim.errors import InputError
from netsim.reporting.comparison import Comparison, Source, load_comparison
from netsim.reporting.statistics import (
    Baseline,
    ColumnNames,
    aggregate_paired_differences,
    aggregate_seeds,
    non_dominated,
)
from netsim.storage.schemas import PHASES, Status

__all__ = [
    "cheapest",
    "energy_by_kind",
    "fairness",
    "latency_by_phase",
    "learning_curves",
    "lifetime",
    "mean_ci",
    "non_dominated",
    "paired_differences",
    "pareto_front",
    "target_summary",
    "to_target",
    "totals",
]

DEVICE_ENERGIES = ("compute_j", "tx_j", "rx_j", "idle_j", "control_j")
# Each cumulative cost, and its column in `Comparison.rounds`.
COSTS = {
    "rounds": "round",
    "time_s": "end_s",
    "energy_j": "cumulative_energy_j",
    "total_j": "cumulative_total_j",
}


def totals(source: Source) -> pd.DataFrame:
    """Return each run's total costs and final accuracy.

    Parameters
    ----------
    source : Trace, path, or list of them
        Runs and sweeps.

    Returns
    -------
    DataFrame
        One row per run: `status`, `end_reason`, `rounds`, `time_s`, `energy_j`, `total_j`, the
        last evaluation's `accuracy` (0–1) and `loss` (nats), the mean `participants` per round,
        and the last recorded `epsilon`, `inference_s` and `inference_j`.
    """
    comparison = load_comparison(source)
    evaluated = comparison.rounds.dropna(subset="accuracy")
    values = _get_final_costs(comparison).join(
        evaluated.groupby("id").tail(1)[["accuracy", "loss"]]
    )
    values["participants"] = comparison.rounds["participants"].groupby("id").mean()
    last_values = comparison.rounds.reindex(columns=["epsilon", "inference_s", "inference_j"])
    return comparison.add_labels(
        values.join(last_values.groupby("id").last()), "status", "end_reason"
    )


def learning_curves(source: Source) -> pd.DataFrame:
    """Return each evaluation's accuracy and the cumulative costs up to it.

    Parameters
    ----------
    source : Trace, path, or list of them
        Runs and sweeps.

    Returns
    -------
    DataFrame
        One row per run and evaluation: `round`, `time_s`, `energy_j`, `total_j`, `accuracy` (0–1)
        and `loss` (nats).
    """
    comparison = load_comparison(source)
    evaluated = comparison.rounds.dropna(subset="accuracy")
    values = _get_costs(evaluated).rename(columns={"rounds": "round"})
    return comparison.add_labels(
        values.assign(accuracy=evaluated["accuracy"], loss=evaluated["loss"])
    )


def to_target(source: Source, accuracy: float, *, hold: int = 1) -> pd.DataFrame:
    """Return each run's costs of reaching a target accuracy.

    Parameters
    ----------
    source : Trace, path, or list of them
        Runs and sweeps.
    accuracy : float
        Target test accuracy, in (0, 1].
    hold : int
        Number of consecutive evaluations that must be at or above the target.

    Returns
    -------
    DataFrame
        One row per run: `reached`, and `rounds`, `time_s`, `energy_j` and `total_j` up to the
        first of the `hold` evaluations. If not `reached`, the costs are null and `stopped` gives
        the reason.
    """
    validate_target(accuracy)
    if not (isinstance(hold, Integral) and hold >= 1):
        raise InputError(f"hold is {hold!r}; expected an integer >= 1")
    comparison = load_comparison(source)
    evaluated = comparison.rounds.dropna(subset="accuracy").reset_index()
    at_target = evaluated["accuracy"] >= accuracy
    streak = ((at_target != at_target.shift()) | (evaluated["id"].diff() != 0)).cumsum()
    is_held = at_target & (at_target.groupby(streak).transform("size") >= hold)
    first = evaluated[is_held].drop_duplicates("id").set_index("id")
    values = _get_costs(first).reindex(comparison.runs.index).astype({"rounds": "Int64"})
    values.insert(0, "reached", values["rounds"].notna())

    finished = comparison.runs["status"] == "finished"
    stop_reason = comparison.runs["end_reason"].where(
        comparison.runs.index.isin(evaluated["id"]), "no training"
    )
    values["stopped"] = stop_reason.where(finished, comparison.runs["status"]).mask(
        values["reached"]
    )
    return comparison.add_labels(values)


def target_summary(
    source: Source, accuracy: float, *, hold: int = 1, confidence: float = 0.95
) -> pd.DataFrame:
    """Return each setting's mean costs of reaching a target accuracy.

    Parameters
    ----------
    source : Trace, path, or list of them
        Runs and sweeps.
    accuracy : float
        Target test accuracy, in (0, 1].
    hold : int
        Number of consecutive evaluations that must be at or above the target.
    confidence : float
        Confidence level of the intervals, in (0, 1).

    Returns
    -------
    DataFrame
        One row per setting: `seeds`, `reached` (a count), `share` (0–1), `stopped`, and `rounds`,
        `time_s`, `energy_j` and `total_j` with `_low` and `_high` limits. The means are null
        unless all seeds reached the target, to avoid survivorship bias.
    """
    per_run = to_target(source, accuracy, hold=hold)
    summary = mean_ci(per_run, list(COSTS), confidence=confidence)
    settings = per_run.groupby("setting", sort=False)
    reached = summary["setting"].map(settings["reached"].sum())
    column_index = list(summary).index("seeds") + 1
    summary.insert(column_index, "reached", reached)
    summary.insert(column_index + 1, "share", reached / summary["seeds"])
    return summary.assign(stopped=summary["setting"].map(settings["stopped"].agg(format_counts)))


def cheapest(
    source: Source,
    accuracy: float,
    *,
    within_s: float | None = None,
    hold: int = 1,
    cost: str = "energy_j",
    min_share: float = 1.0,
) -> pd.DataFrame:
    """Rank the settings that reach a target accuracy by their cost per success.

    Parameters
    ----------
    source : Trace, path, or list of them
        Runs and sweeps.
    accuracy : float
        Target test accuracy, in (0, 1].
    within_s : float, optional
        Simulated seconds within which a run must reach the target. Default: no limit.
    hold : int
        Number of consecutive evaluations that must be at or above the target.
    cost : {"energy_j", "total_j", "time_s", "rounds"}
        The column to sort by, ascending.
    min_share : float
        Minimum fraction of a setting's seeds that must succeed, in (0, 1].

    Returns
    -------
    DataFrame
        One row per qualifying setting: `seeds`, `met` (successes), `share` and the four costs,
        summed over all seeds and divided by `met`. A failed seed adds its costs up to the target
        if it reached it too late, and otherwise its total.
    """
    if cost not in COSTS:
        raise InputError(f"cost is {cost!r}; expected one of {', '.join(COSTS)}")
    if not (isinstance(min_share, Real) and 0 < min_share <= 1):
        raise InputError(f"min_share is {min_share!r}; expected a value in (0, 1]")
    if within_s is not None and not (isinstance(within_s, Real) and within_s > 0):
        raise InputError(f"within_s is {within_s!r}; expected a time > 0 in seconds")
    comparison = load_comparison(source)
    per_run = to_target(comparison, accuracy, hold=hold)
    is_success = per_run["reached"] & (per_run["time_s"] <= (within_s or float("inf")))
    costs = per_run[list(COSTS)].astype(float).fillna(_get_final_costs(comparison).astype(float))
    sums = costs.assign(seeds=1, met=is_success).groupby(per_run["setting"], sort=False).sum()
    values = sums[["seeds", "met"]].assign(share=sums["met"] / sums["seeds"])
    values = values.join(sums[list(COSTS)].div(sums["met"], axis=0))
    ranked = (
        per_run[comparison.setting_columns].drop_duplicates("setting").join(values, on="setting")
    )
    ranked = ranked[ranked["share"] >= min_share]
    return ranked.sort_values(cost, kind="stable", ignore_index=True)


def pareto_front(
    source: Source, accuracy: float | None = None, *, hold: int = 1, confidence: float = 0.95
) -> pd.DataFrame:
    """Return each setting's mean time and energy, and whether they are Pareto optimal.

    Parameters
    ----------
    source : Trace, path, or list of them
        Runs and sweeps.
    accuracy : float, optional
        Target test accuracy, in (0, 1]. Default: compare the costs of a mean round.
    hold : int
        Number of consecutive evaluations that must be at or above the target.
    confidence : float
        Confidence level of the intervals, in (0, 1).

    Returns
    -------
    DataFrame
        One row per setting: `time_s` and `energy_j` with `_low` and `_high` limits, and
        `on_front`.
    """
    comparison = load_comparison(source)
    if accuracy is None:
        per_run = totals(comparison)
        per_run[["time_s", "energy_j"]] = _divide_by_rounds(
            per_run[["time_s", "energy_j"]], per_run["rounds"]
        )
        summary = mean_ci(per_run, ["time_s", "energy_j", "participants"], confidence=confidence)
        eligible = summary["participants"] > 0  # a round without uploads would always win
    else:
        summary = target_summary(comparison, accuracy, hold=hold, confidence=confidence)
        eligible = summary["share"] == 1
    front = non_dominated(summary[eligible], ["time_s", "energy_j"])
    return summary.assign(on_front=front.reindex(summary.index, fill_value=False))


def latency_by_phase(source: Source, *, per_round: bool = False) -> pd.DataFrame:
    """Return each run's simulated seconds in each phase of the round.

    Parameters
    ----------
    source : Trace, path, or list of them
        Runs and sweeps.
    per_round : bool
        Divide each run's sums by its number of rounds.

    Returns
    -------
    DataFrame
        One row per run: `rounds`, `downlink_s`, `compute_s`, `control_s`, `design_s`, `uplink_s`,
        `backhaul_s` and their sum `latency_s`.
    """
    comparison = load_comparison(source)
    columns = [*(f"{phase}_s" for phase in PHASES), "latency_s"]
    return _build_breakdown(comparison, comparison.rounds[columns].groupby("id").sum(), per_round)


def energy_by_kind(source: Source, *, per_round: bool = False) -> pd.DataFrame:
    """Return each run's energy in joules, by consumer.

    Parameters
    ----------
    source : Trace, path, or list of them
        Runs and sweeps.
    per_round : bool
        Divide each run's sums by its number of rounds.

    Returns
    -------
    DataFrame
        One row per run: `rounds`, `compute_j`, `tx_j`, `rx_j`, `idle_j`, their sum `energy_j`,
        `server_j`, `backhaul_j` and `total_j`. `control_j` is the part of `tx_j` + `rx_j` that is
        signaling, and null unless every round recorded it.
    """
    comparison = load_comparison(source)
    sums = _sum_device_columns(
        comparison, {name: ds.field(name) for name in DEVICE_ENERGIES}, ["id"]
    )
    round_sums = comparison.rounds[["energy_j", "server_j", "backhaul_j"]].groupby("id").sum()
    return _build_breakdown(
        comparison, sums.join(round_sums).assign(total_j=round_sums.sum(axis=1)), per_round
    )


def lifetime(source: Source) -> pd.DataFrame:
    """Return when one, half and all of each run's batteries were first empty simultaneously.

    Parameters
    ----------
    source : Trace, path, or list of them
        Runs and sweeps.

    Returns
    -------
    DataFrame
        One row per run: `devices`, `first_death_s`, `half_dead_s` and `all_dead_s` (each also as
        `_round`), `alive` at the end, and `observed_s`. A time is null if the event did not occur
        within `observed_s`.
    """
    comparison = load_comparison(source)
    device_count = _sum_device_columns(
        comparison, {"devices": ds.scalar(1)}, ["id"], ds.field("round") == 1
    )["devices"]
    columns = {name: ds.field(name) for name in ("time_s", "round", "kind")}
    chunks = list(
        comparison.scan_table("events", columns, ds.field("kind").isin(["death", "wake"]))
    )
    events = pd.concat(chunks or [pd.DataFrame(columns=["id", *columns], dtype=int)])
    events = events.sort_values(["id", "round", "time_s"], kind="stable", ignore_index=True)
    dead_count = (2 * (events["kind"] == "death") - 1).groupby(events["id"]).cumsum()
    dead_fraction = dead_count / events["id"].map(device_count)

    final_costs = _get_final_costs(comparison)
    values = pd.DataFrame({"devices": device_count.reindex(final_costs.index).astype("Int64")})
    thresholds = {
        "first_death": dead_fraction > 0,
        "half_dead": dead_fraction >= 0.5,
        "all_dead": dead_fraction >= 1,
    }
    for name, is_reached in thresholds.items():
        first = events[is_reached].drop_duplicates("id").set_index("id").reindex(final_costs.index)
        values[f"{name}_s"] = first["time_s"].astype(float)
        values[f"{name}_round"] = first["round"].astype("Int64")
    values["alive"] = comparison.rounds["alive"].groupby("id").last().astype("Int64")
    return comparison.add_labels(values.assign(observed_s=final_costs["time_s"]), "status")


def fairness(source: Source) -> pd.DataFrame:
    """Return how evenly each run's uploads were distributed over the devices that have data.

    Parameters
    ----------
    source : Trace, path, or list of them
        Runs and sweeps.

    Returns
    -------
    DataFrame
        One row per run: `devices`, `jain`, `never_share` (0–1), `min_uploads` and `max_uploads`.
        `jain` is (Σx)² / (n Σx²) of the upload counts x: 1 if all are equal, 1/n if one device
        uploaded, and null if none did.
    """
    comparison = load_comparison(source)
    uploaded = (ds.field("status") == Status.UPLOADED.label).cast(pa.int64())
    columns = {"device": ds.field("device"), "uploads": uploaded}
    uploads = _sum_device_columns(comparison, columns, ["id", "device"], ds.field("samples") > 0)[
        "uploads"
    ]
    by_run = uploads.groupby("id")
    values = pd.DataFrame(
        {
            "devices": by_run.size().astype("Int64"),
            "jain": by_run.mean() ** 2 / (uploads**2).groupby("id").mean(),
            "never_share": (uploads == 0).groupby("id").mean(),
            "min_uploads": by_run.min().astype("Int64"),
            "max_uploads": by_run.max().astype("Int64"),
        }
    )
    return comparison.add_labels(values.reindex(comparison.runs.index), "status")


def mean_ci(
    source: Source | pd.DataFrame,
    columns: ColumnNames | None = None,
    *,
    by: ColumnNames | None = None,
    confidence: float = 0.95,
) -> pd.DataFrame:
    """Return means over seeds with Student's t confidence intervals.

    Parameters
    ----------
    source : DataFrame, Trace, path, or list of traces and paths
        A frame with one row per run, or per run and `round`. Traces stand for their `totals`.
    columns : str or list of str, optional
        The columns to average. Default: all numeric columns that are not keys.
    by : str or list of str, optional
        The columns to group by. Default: those that identify a setting.
    confidence : float
        Confidence level of the intervals, in (0, 1).

    Returns
    -------
    DataFrame
        One row per group (and round): `seeds`, and `X`, `X_low` and `X_high` for each column `X`,
        in its unit. A mean is null if any seed lacks the value, and an interval is null with one
        seed. Rows whose `status` is not "finished" are excluded, and counted in `unfinished`.
    """
    frame = source if isinstance(source, pd.DataFrame) else totals(source)
    return aggregate_seeds(frame, columns, by, confidence)


def paired_differences(
    source: Source | pd.DataFrame,
    baseline: Baseline,
    columns: ColumnNames | None = None,
    *,
    confidence: float = 0.95,
) -> pd.DataFrame:
    """Return each setting's mean difference from a baseline, paired by seed, with intervals.

    Runs with one seed share their data, placement and channels. Subtracting them removes that
    variance, so the interval is usually narrower than those of the two means.

    Parameters
    ----------
    source : DataFrame, Trace, path, or list of traces and paths
        A metric with one row per run, or per run and `round`. Traces stand for their `totals`.
    baseline : str or dict
        A setting label, or values of keys, such as {"uplink.beamformer": "bnb"}. If several
        settings match, each other setting is compared with the one that has its values of the
        keys in which those differ.
    columns : str or list of str, optional
        The columns to compare. Default: all numeric columns that are not keys.
    confidence : float
        Confidence level of the intervals, in (0, 1).

    Returns
    -------
    DataFrame
        One row per other setting (and round): `baseline` (a label), `seeds` (finished in both),
        `unpaired` (its other seeds), and for each column `X` the mean of setting minus baseline,
        with the limits `X_low` and `X_high` of Student's t interval, in the unit of `X`. A mean
        is null if any pair lacks the value.
    """
    frame = source if isinstance(source, pd.DataFrame) else totals(source)
    return aggregate_paired_differences(frame, baseline, columns, confidence)


def validate_target(accuracy: float) -> None:
    """Raise InputError unless `accuracy` is in (0, 1]."""
    if not (isinstance(accuracy, Real) and 0 < accuracy <= 1):
        raise InputError(
            f"the target accuracy is {accuracy!r}; expected a value in (0, 1], like 0.9"
        )


def format_counts(reasons: pd.Series) -> str | None:
    """Format the count of each reason, as in "batteries (2 runs), rounds (1 run)"."""
    counts = Counter(reasons.dropna()).most_common()
    return ", ".join(f"{reason} ({n} run{'s' * (n > 1)})" for reason, n in counts) or None


def _get_costs(rounds: pd.DataFrame) -> pd.DataFrame:
    return rounds[list(COSTS.values())].set_axis(list(COSTS), axis=1)


def _get_final_costs(comparison: Comparison) -> pd.DataFrame:
    """Return each run's cumulative costs at its last round, or null if it has none."""
    last = _get_costs(comparison.rounds.groupby("id").tail(1))
    return last.reindex(comparison.runs.index).astype({"rounds": "Int64"})


def _divide_by_rounds(values: pd.DataFrame, rounds: pd.Series) -> pd.DataFrame:
    return values.div(rounds.astype(float), axis=0)


def _build_breakdown(comparison: Comparison, sums: pd.DataFrame, per_round: bool) -> pd.DataFrame:
    rounds = _get_final_costs(comparison)["rounds"]
    values = sums.reindex(rounds.index).astype(float)
    values = _divide_by_rounds(values, rounds) if per_round else values
    return comparison.add_labels(pd.concat([rounds, values], axis=1), "status")


def _sum_device_columns(
    comparison: Comparison,
    columns: dict[str, ds.Expression],
    by: list[str],
    where: ds.Expression | None = None,
) -> pd.DataFrame:
    """Sum `columns` of the `devices` table, grouped by `by`."""
    sums = [
        chunk.groupby(by).sum(skipna=False)
        for chunk in comparison.scan_table("devices", columns, where)
    ]
    empty = pd.DataFrame(columns=["id", *columns], dtype=int).set_index(by)
    return pd.concat(sums or [empty]).groupby(by).sum(skipna=False)
