"""The time and energy to a target accuracy of each algorithm, with privacy and under attack."""

import pandas as pd
from common import (
    ANALYSIS_DIRECTORY,
    COLORS,
    build_parser,
    create_figure,
    print_table,
    run_sweep,
    save_figure,
)

from netsim import metrics

TARGET, QUICK_TARGET = 0.85, 0.01
QUICK_OVERRIDES = {
    "seeds": [1],
    "devices.count": 5,
    "data.dirichlet_alpha": 3,
    "training.local_epochs": "none",
    "training.local_steps": 2,
    "training.learning_rate": 1.0,
    "aggregation.server_learning_rate": 0.3,
    "stop.accuracy": QUICK_TARGET,
}
COST_LABELS = {"time_s": "Simulated time (s)", "energy_j": "Devices' energy (J)"}


def main() -> None:
    args = build_parser(__doc__, runs_sweep=True).parse_args()
    trace = run_sweep(ANALYSIS_DIRECTORY / "algorithms.toml", args, QUICK_OVERRIDES)
    target = QUICK_TARGET if args.quick else TARGET

    costs = metrics.target_summary(trace, target).set_index("setting")
    costs["accuracy"] = metrics.mean_ci(trace, "accuracy").set_index("setting").accuracy
    final_epsilon = trace.rounds.groupby("run").epsilon.max()
    totals = metrics.totals(trace)
    costs["epsilon"] = totals.run.map(final_epsilon).groupby(totals.setting).max()
    # The fastest setting of each case, or the most accurate if none reached the target.
    ranked = costs.reset_index().sort_values(["time_s", "accuracy"], ascending=[True, False])
    best = ranked.groupby("case").head(1).set_index("case").loc[pd.unique(costs.case)]
    columns = ["setting", "reached", "accuracy", "rounds", *COST_LABELS, "epsilon"]
    print_table(f"To {target:.0%}, at each case's best setting", best[columns])

    figure, panels = create_figure(2, sharey=True)
    for axes, (column, label) in zip(panels, COST_LABELS.items(), strict=True):
        errors = (best[f"{column}_high"] - best[column]).fillna(0)
        bars = axes.barh(best.index, best[column].fillna(0), xerr=errors, color=COLORS[0])
        axes.bar_label(bars, ["not reached" * pd.isna(cost) for cost in best[column]], padding=3)
        axes.set(xlabel=label, xlim=(0, None))
    panels[0].invert_yaxis()
    figure.suptitle(f"Cost of {target:.0%} on non-IID digits, with 95% intervals over the seeds")
    save_figure(figure, "algorithms", args)


if __name__ == "__main__":
    main()
