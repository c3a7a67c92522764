"""Build the report's tables from the metrics."""

from collections.abc import Sequence
from dataclasses import replace

import pandas as pd

from netsim.reporting import metrics
from netsim.reporting.comparison import Comparison
from netsim.reporting.display_names import format_value
from netsim.reporting.statistics import Baseline
from netsim.reporting.tables import Column, Row, Table, create_number_column, create_text_column

SETTING = replace(create_text_column("Setting", "display_name"), fields=["setting"])
RUN_COLUMNS = [create_text_column("Run", "run"), SETTING, create_text_column("Seed", "seed")]
COST_COLUMNS = [
    create_number_column("Rounds", "rounds"),
    create_number_column("Time (s)", "time_s"),
    create_number_column("Devices' energy (J)", "energy_j"),
    create_number_column("Total energy (J)", "total_j"),
]
RESULT_COLUMNS = [
    create_number_column("Accuracy (%)", "accuracy", 100),
    *COST_COLUMNS,
    create_number_column("Privacy loss ε", "epsilon"),
    create_number_column("Inference (ms)", "inference_s", 1e3),
    create_number_column("Inference (µJ)", "inference_j", 1e6),
]
PARTICIPATION_COLUMNS = [
    create_number_column("Mean participants", "participants"),
    create_number_column("Jain's index of uploads", "jain"),
    create_number_column("Never uploaded (%)", "never_share", 100),
    create_number_column("First death (s)", "first_death_s"),
    create_number_column("Half dead (s)", "half_dead_s"),
    create_number_column("All dead (s)", "all_dead_s"),
]
TOTAL_NOTE = "Total energy includes the servers and the backhaul."
END_COLUMN = create_text_column("Ended by", "ended_by")


def build_tables(
    comparison: Comparison, target: float | None, baseline: Baseline | None
) -> list[Table]:
    """Return the tables that apply to `comparison`, in the order of the page."""
    per_run = metrics.totals(comparison)
    for metric in (metrics.fairness(comparison), metrics.lifetime(comparison)):
        per_run = per_run.join(metric[metric.columns.difference(per_run.columns)])
    is_finished = per_run["status"] == "finished"
    per_run["error"] = comparison.runs["error"]
    per_run["ended_by"] = per_run["end_reason"].where(is_finished, per_run["status"])

    tables = []
    if not is_finished.all():
        status, error = create_text_column("Status", "status"), create_text_column("Error", "error")
        columns = [*RUN_COLUMNS, status, COST_COLUMNS[0], error]
        tables.append(
            Table("unfinished", "Runs that are not finished", "", per_run[~is_finished], columns)
        )
    if target is not None:
        tables.append(_build_target_table(comparison, target))
    if len(per_run) == 1:
        columns = [*_drop_null_columns(per_run, RESULT_COLUMNS), END_COLUMN]
        tables += [
            Table("results", "At the end", TOTAL_NOTE, per_run, columns),
            _build_participation_table(per_run, []),
        ]
    else:
        means = metrics.mean_ci(per_run)
        tables.append(_build_results_table(per_run, means))
    if baseline is not None or _has_paired_seeds(per_run[is_finished]):
        tables += _build_difference_tables(comparison, per_run, target, baseline)
    if len(per_run) > 1:
        columns = [*RUN_COLUMNS, *_drop_null_columns(per_run, RESULT_COLUMNS), END_COLUMN]
        tables.append(_build_participation_table(means, [SETTING]))
        tables.append(Table("runs", "Every run", "", per_run, columns, collapsed=True))
    if len(comparison.settings) > 1:
        tables.append(_build_settings_table(comparison))
    return [
        replace(
            table,
            frame=table.frame.assign(
                display_name=table.frame["setting"].map(comparison.display_names)
            ),
        )
        for table in tables
    ]


def _build_results_table(per_run: pd.DataFrame, means: pd.DataFrame) -> Table:
    end_reasons = per_run.groupby("setting")["ended_by"].agg(metrics.format_counts)
    seeds = Column(
        "Finished seeds",
        ["seeds", "unfinished"],
        lambda row: f"{row['seeds']} of {row['seeds'] + row['unfinished']}",
    )
    note = (
        "Means over the finished seeds, ± the half-width of the 95% interval where they differ. "
        "Settings that ended for different reasons may differ in length. " + TOTAL_NOTE
    )
    columns = [SETTING, seeds, *_drop_null_columns(means, RESULT_COLUMNS), END_COLUMN]
    return Table(
        "results",
        "At the end",
        note,
        means.assign(ended_by=means["setting"].map(end_reasons)),
        columns,
    )


def _build_target_table(comparison: Comparison, target: float) -> Table:
    summary = metrics.target_summary(comparison, target)
    summary = summary.sort_values(["energy_j", "share"], ascending=[True, False])
    reached = Column(
        "Seeds that reached it",
        ["reached", "seeds"],
        lambda row: f"{row['reached']} of {row['seeds']}",
    )
    columns = [
        SETTING,
        reached,
        *COST_COLUMNS,
        create_text_column("Why the others stopped", "stopped"),
    ]
    note = (
        "Costs up to the first evaluation at the target, lowest energy first. "
        "There is a mean only if every seed reached it, and ± is its 95% interval."
    )
    return Table("target", f"To reach {100 * target:g}%", note, summary, columns)


def _build_participation_table(frame: pd.DataFrame, label_columns: list[Column]) -> Table:
    note = (
        "Jain's index is 1 if all devices with data uploaded equally often. "
        "A time of death is given only if it occurred in every run of the setting."
    )
    columns = [
        *label_columns,
        *PARTICIPATION_COLUMNS[:1],
        *_drop_null_columns(frame, PARTICIPATION_COLUMNS[1:]),
    ]
    return Table(
        "participation",
        "Participation and lifetime",
        note,
        frame,
        columns,
        collapsed=len(frame) > 4,
    )


def _has_paired_seeds(finished: pd.DataFrame) -> bool:
    """Return whether another setting shares at least two seeds with the first one."""
    if finished.empty:
        return False
    is_first = finished["setting"] == finished["setting"].iloc[0]
    paired = finished[~is_first & finished["seed"].isin(finished.loc[is_first, "seed"])]
    return bool(paired["setting"].duplicated().any())


def _build_difference_tables(
    comparison: Comparison, per_run: pd.DataFrame, target: float | None, baseline: Baseline | None
) -> list[Table]:
    if baseline is None:
        baseline = per_run.loc[per_run["status"] == "finished", "setting"].iloc[0]
    accuracy = create_number_column("Accuracy (points)", "accuracy", 100)
    sources = [("differences", "at the end", per_run, [accuracy, *COST_COLUMNS])]
    if target is not None:
        costs = metrics.to_target(comparison, target).assign(status=per_run["status"])
        sources.append(("target-differences", f"to reach {100 * target:g}%", costs, COST_COLUMNS))

    def format_baseline(row: Row) -> str:
        return comparison.display_names.get(row["baseline"], "none")

    tables = []
    for name, title, frame, columns in sources:
        differences = metrics.paired_differences(
            frame, baseline, [column.fields[0] for column in columns]
        )
        label_columns = [
            SETTING,
            Column("Baseline", ["baseline"], format_baseline),
            create_number_column("Paired seeds", "seeds"),
        ]
        note = (
            "Setting minus baseline, as a mean over the seeds that both finished, ± the "
            "half-width of its 95% interval. --baseline selects the baseline."
        )
        if columns := _drop_null_columns(differences, columns):
            tables.append(
                Table(
                    name,
                    f"Paired differences {title}",
                    note,
                    differences,
                    [*label_columns, *columns],
                    collapsed=len(differences) > 4,
                )
            )
    return tables


def _build_settings_table(comparison: Comparison) -> Table:
    def create_key_column(key: str) -> Column:
        return Column(key, [key], lambda row: format_value(row[key]))

    columns = [SETTING, create_text_column("Label", "setting")]
    columns += [create_key_column(key) for key in comparison.setting_columns if "." in key]
    frame = comparison.runs.drop_duplicates("setting")[comparison.setting_columns]
    note = "The label identifies a setting in the metrics and for --baseline."
    return Table("settings", "Settings and their keys", note, frame, columns, collapsed=True)


def _drop_null_columns(frame: pd.DataFrame, columns: Sequence[Column]) -> list[Column]:
    return [column for column in columns if frame[column.fields[0]].notna().any()]
