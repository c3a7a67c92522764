"""Study 2: the norm of the AirComp noise, branch and bound against the three forms of SDR."""

import numpy as np
import pandas as pd
from common import (
    METHOD_STYLES,
    build_parser,
    create_figure,
    draw_channels,
    load_or_compute,
    print_table,
    save_figure,
)

import netsim

DEVICE_COUNT, ANTENNA_COUNT, NOISE_DBM = 20, 8, -60  # two are constant while the third varies
PARAMETER_COUNT = 11_181_642  # of ResNet-18 with ten classes
TIE_DB = 0.01


def solve_beams(draw_count: int, sizes: list[tuple[int, int]]) -> pd.DataFrame:
    """Return each method's ‖m‖² on the same draws. The beam is independent of the noise power."""
    rows = []
    for device_count, antenna_count in sizes:
        for draw, h in enumerate(draw_channels(draw_count, device_count, antenna_count)):
            for method in METHOD_STYLES:
                solver_options = {} if method == "bnb" else {"solver": "scs"}
                beam = netsim.beamforming.solve(h, method=method, seed=draw, **solver_options)
                rows.append((device_count, antenna_count, draw, method, beam.value, beam.certified))
    return pd.DataFrame(rows, columns=["K", "N", "draw", "method", "value", "certified"])


def compute_parameter_mse(value: pd.Series, device_count: pd.Series, noise_dbm: float) -> pd.Series:
    """Return σ²‖m‖² / (P0 K²): the MSE per parameter for equal weights and unit variance."""
    power_dbm = netsim.load_scenario("circle_120m").devices.max_power_dbm
    return 10 ** ((noise_dbm - power_dbm) / 10) * value / device_count**2


def add_noise_norm(table: pd.DataFrame, noise_dbm: float) -> pd.DataFrame:
    """Add the column `norm`, the RMS noise norm. At this size, a sample is within 0.1% of it."""
    mse = compute_parameter_mse(table.value, table.K, noise_dbm)
    return table.assign(noise_dbm=noise_dbm, norm=np.sqrt(PARAMETER_COUNT * mse))


def main() -> None:
    args = build_parser(__doc__, runs_sweep=False).parse_args()
    device_counts, antenna_counts = (
        ((5, 20), (2,)) if args.quick else ((5, 10, 20, 35, 50), (2, 4, 6, 12, 16))
    )
    sizes = [(k, ANTENNA_COUNT) for k in device_counts] + [
        (DEVICE_COUNT, n) for n in antenna_counts
    ]
    table = load_or_compute(
        "noise_norm", args, lambda: solve_beams(3 if args.quick else 500, sizes)
    )

    values = table.pivot(index=["K", "N", "draw"], columns="method", values="value")
    excess_db = 10 * np.log10(values.div(values["bnb"], axis=0))
    table = table.join(excess_db.stack().rename("excess_db"), on=["K", "N", "draw", "method"])
    by_size = excess_db.drop(columns="bnb").groupby(["K", "N"])
    print_table("Excess MSE over branch and bound: mean (dB)", by_size.mean())
    print_table("Minimum and maximum excess MSE (dB)", by_size.agg(["min", "max"]))
    print_table(
        f"Fraction of draws within {TIE_DB} dB", by_size.agg(lambda db: (db < TIE_DB).mean())
    )
    optimal = table[table.method == "bnb"].groupby(["K", "N"]).certified.agg(["size", "sum"])
    print_table("Draws, and those in which branch and bound is certified", optimal)
    fixed = add_noise_norm(table, NOISE_DBM)
    norms = fixed.pivot_table(index=["K", "N"], columns="method", values="norm")
    print_table(f"Mean noise norm at {NOISE_DBM} dBm", norms)

    default_size = table.query("K == @DEVICE_COUNT and N == @ANTENNA_COUNT")
    panels = {
        "noise_dbm": pd.concat(add_noise_norm(default_size, dbm) for dbm in range(-70, -49, 5)),
        "K": fixed[fixed.N == ANTENNA_COUNT],
        "N": fixed[fixed.K == DEVICE_COUNT],
    }
    labels = {"noise_dbm": "Noise power (dBm)", "K": "Devices, K", "N": "Antennas, N"}
    constant_labels = {
        "noise_dbm": f"{NOISE_DBM} dBm",
        "K": f"K = {DEVICE_COUNT}",
        "N": f"N = {ANTENNA_COUNT}",
    }
    figure, grid = create_figure(3, rows=2, sharex="col")
    for (x, part), column in zip(panels.items(), grid.T, strict=True):
        means = netsim.metrics.mean_ci(part, ["norm", "excess_db"], by=["method", x]).sort_values(x)
        for axes, y in zip(column, ("norm", "excess_db"), strict=True):
            for method, style in METHOD_STYLES.items():
                rows = means[means.method == method]
                axes.plot(rows[x], rows[y], **style)
                band = rows[x], rows[f"{y}_low"], rows[f"{y}_high"]
                axes.fill_between(*band, color=style["color"], alpha=0.2, linewidth=0)
        column[0].set(
            title=", ".join(text for k, text in constant_labels.items() if k != x), ylim=(0, None)
        )
        column[1].set(xlabel=labels[x], xticks=part[x].unique())
    grid[0, 0].set_ylabel("Mean noise norm ‖ĝ − g‖\n(update's standard deviations)")
    grid[1, 0].set_ylabel("Mean excess MSE\nover branch and bound (dB)")
    save_figure(figure, "noise_norm", args)


if __name__ == "__main__":
    main()
