"""Study 4: the spiking network against its ANN baseline, on dense and on event-driven hardware."""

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

HARDWARE_KEY, RATE_KEY = "devices.hardware", "training.learning_rate"
HARDWARE_LABELS = {"accelerator": "dense", "neuromorphic": "event-driven"}
TARGET, HOLD = 0.9, 2


def add_labels(frame: pd.DataFrame) -> pd.DataFrame:
    spiking = "Spiking, " + frame["model.time_steps"].astype(str) + " steps"
    network = spiking.where(frame.case == "spiking", "ANN baseline")
    return frame.assign(network=network, hardware=frame[HARDWARE_KEY].map(HARDWARE_LABELS))


def count_break_even_inferences(table: pd.DataFrame) -> pd.Series:
    """Return the inferences that repay each row's extra training energy. NaN: it saves none."""
    baseline = table[table.network == "ANN baseline"].sort_values("inference_j").iloc[0]
    saving_j = baseline.inference_j - table.inference_j
    return ((table.training_j - baseline.training_j).clip(lower=0) / saving_j).where(saving_j > 0)


def main() -> None:
    args = build_parser(__doc__, runs_sweep=True).parse_args()
    trace = run_sweep(
        ANALYSIS_DIRECTORY / "spiking_vs_ann.toml", args, {RATE_KEY: 0.1, "model.time_steps": 2}
    )
    target, hold = (0.01, 1) if args.quick else (TARGET, HOLD)

    final = add_labels(metrics.mean_ci(trace, "accuracy"))
    by_rate = final.pivot_table(index="network", columns=RATE_KEY, values="accuracy", sort=False)
    print_table("Final accuracy by learning rate", by_rate)
    best = final[final[RATE_KEY] == final.network.map(by_rate.idxmax(axis=1))].set_index("setting")

    def average_best_settings(frame: pd.DataFrame) -> pd.DataFrame:
        return metrics.mean_ci(frame).set_index("setting").loc[best.index]

    latency = average_best_settings(metrics.latency_by_phase(trace, per_round=True))
    energy = average_best_settings(metrics.energy_by_kind(trace, per_round=True))
    names = best[["network", "hardware", RATE_KEY, "accuracy", "accuracy_low", "accuracy_high"]]
    per_round = [latency[["latency_s", "compute_s"]], energy[["energy_j", "compute_j"]]]
    print_table(
        "At the best rate: a mean round",
        pd.concat([names, *per_round], axis=1).reset_index(drop=True),
    )
    costs = metrics.target_summary(trace, target, hold=hold).set_index("setting").loc[best.index]
    cost_columns = costs.filter(regex="^(reached|rounds|time_s|energy_j)")
    print_table(f"To {target:.0%}", names.iloc[:, :2].join(cost_columns).reset_index(drop=True))
    inference = average_best_settings(metrics.totals(trace))[["inference_s", "inference_j"]]
    table = names.iloc[:, :2].join(inference).assign(training_j=costs.energy_j)
    table["repaid_after"] = count_break_even_inferences(table)
    print_table("One inference, against the ANN of least energy", table.reset_index(drop=True))
    work = add_labels(trace.devices).merge(best[["network", "hardware", RATE_KEY]])
    counts = ["macs", "accumulates", "neuron_updates", "memory_bytes", "spike_rate"]
    print_table("A device's work in a round", work.groupby(["network", "hardware"])[counts].mean())

    curves = metrics.mean_ci(metrics.learning_curves(trace), ["accuracy", "time_s", "energy_j"])
    figure, panels = create_figure(3, sharey=True)
    colors = dict(zip(by_rate.index, COLORS, strict=False))
    x_labels = {"round": "Round", "time_s": "Simulated time (s)", "energy_j": "Devices' energy (J)"}
    for axes, (x, label) in zip(panels, x_labels.items(), strict=True):
        for setting, row in best.iterrows():
            rows, dense = curves[curves.setting == setting], row.hardware == "dense"
            style = {"color": colors[row.network], "ls": "-" if dense else "--"}
            style |= {"marker": "os^"[list(colors).index(row.network) % 3], "markevery": [-1]}
            axes.plot(rows[x], 100 * rows.accuracy, label=f"{row.network}, {row.hardware}", **style)
        axes.set(xlabel=label, xlim=(0, None))
    panels[0].set(ylabel="Test accuracy (%)", ylim=(0 if args.quick else 60, 100))
    figure.suptitle(
        f"Digits: mean of {best.seeds.max()} seeds, each network at its better learning rate"
    )
    save_figure(figure, "spiking_vs_ann", args, legend_columns=3)


if __name__ == "__main__":
    main()
