"""Study 3: accuracy against round and noise, with the ideal uplink, branch and bound, and SDR."""

import numpy as np
from common import (
    ANALYSIS_DIRECTORY,
    METHOD_STYLES,
    build_parser,
    create_figure,
    print_table,
    run_sweep,
    save_figure,
)

from netsim import metrics

NOISE_KEY, METHOD_KEY = "channel.noise_dbm", "uplink.beamformer"
DATASET_TITLES = {
    "digits": "Digits",
    "fashion": "Fashion-MNIST",
    "cifar10": "CIFAR-10, convnet",
    "resnet18": "CIFAR-10, ResNet-18",
}
IDEAL_STYLE = {"label": "Ideal uplink", "color": "black", "lw": 1, "zorder": 4}


def main() -> None:
    parser = build_parser(__doc__, runs_sweep=True)
    parser.add_argument("data", nargs="?", default="digits", choices=DATASET_TITLES)
    args = parser.parse_args()
    trace = run_sweep(
        ANALYSIS_DIRECTORY / f"accuracy_{args.data}.toml", args, {NOISE_KEY: [-40, -10]}
    )

    curves = metrics.learning_curves(trace).eval("accuracy = 100 * accuracy")
    final = metrics.totals(trace).eval("accuracy = 100 * accuracy")
    # The ideal uplink has no noise. If --set gives it several powers, those runs are identical.
    final = final[(final.case != "ideal") | ~final.duplicated(["case", "seed"])]
    means = metrics.mean_ci(curves[curves.run.isin(final.run)], "accuracy")
    final_means = metrics.mean_ci(final, "accuracy")
    columns = ["case", NOISE_KEY, METHOD_KEY, "seeds", "accuracy", "accuracy_low", "accuracy_high"]
    print_table("Final accuracy (%), with 95% intervals", final_means[columns])
    differences = metrics.paired_differences(
        final[final.case == "aircomp"], {METHOD_KEY: "bnb"}, "accuracy"
    )
    print_table("SDR minus branch and bound (points), paired by seed", differences[columns[1:]])
    # At the lowest noise, the methods' updates, and hence their problems, differ least.
    low_noise = trace.rounds[trace.rounds.case == "aircomp"].pipe(
        lambda table: table[table[NOISE_KEY] == table[NOISE_KEY].min()]
    )
    mse = low_noise.pivot(index=["seed", "round"], columns=METHOD_KEY, values="mse_predicted")
    excess_db = 10 * np.log10(mse.div(mse["bnb"], axis=0))
    print_table(
        "Excess MSE over branch and bound at the lowest noise (dB)", excess_db.agg(["mean", "max"])
    )
    print_table("End reasons", final.value_counts("end_reason").to_frame())

    aircomp, ideal = means[means.case == "aircomp"], means[means.case == "ideal"]
    noise_powers_dbm = sorted(aircomp[NOISE_KEY].unique())
    column_count = (
        len(noise_powers_dbm) + 1 if len(noise_powers_dbm) < 4 else (len(noise_powers_dbm) + 2) // 2
    )
    figure, grid = create_figure(
        column_count, rows=1 + (len(noise_powers_dbm) >= 4), sharey=True, squeeze=False
    )
    *panels, summary_axes = grid.flat[: len(noise_powers_dbm) + 1]
    for axes, noise_dbm in zip(panels, noise_powers_dbm, strict=True):
        axes.plot(ideal["round"], ideal.accuracy, **IDEAL_STYLE)
        for method, style in METHOD_STYLES.items():
            rows = aircomp[(aircomp[NOISE_KEY] == noise_dbm) & (aircomp[METHOD_KEY] == method)]
            axes.plot(rows["round"], rows.accuracy, markevery=len(rows) // 8 + 1, **style)
        axes.set(title=f"Noise power {noise_dbm:g} dBm".replace("-", "−"), xlabel="Round")
        axes.locator_params("x", integer=True)
    summary_axes.axhline(final_means.accuracy[final_means.case == "ideal"].item(), **IDEAL_STYLE)
    for method, style in METHOD_STYLES.items():
        rows, seeds = (
            table[(table.case == "aircomp") & (table[METHOD_KEY] == method)]
            for table in (final_means, final)
        )
        summary_axes.plot(rows[NOISE_KEY], rows.accuracy, **style)
        summary_axes.scatter(
            seeds[NOISE_KEY], seeds.accuracy, s=5, color=style["color"], alpha=0.5, lw=0
        )
    summary_axes.set(
        title="At the end; dots are seeds", xlabel="Noise power (dBm)", xticks=noise_powers_dbm
    )
    for axes in grid[:, 0]:
        axes.set(ylabel="Test accuracy (%)", ylim=(0, min(100, 1.15 * curves.accuracy.max())))
    for axes in grid.flat[len(noise_powers_dbm) + 1 :]:
        axes.remove()
    seed_count = final.seed.nunique()
    figure.suptitle(
        f"{DATASET_TITLES[args.data]}: "
        + (f"mean of {seed_count} seeds" if seed_count > 1 else "one seed")
    )
    save_figure(figure, f"accuracy_{args.data}", args)


if __name__ == "__main__":
    main()
