"""Study 1: branch and bound's upper and lower bounds against iteration."""

import numpy as np
import pandas as pd
from common import (
    COLORS,
    build_parser,
    create_figure,
    draw_channels,
    load_or_compute,
    print_table,
    save_figure,
)

import netsim

SIZES = [(4, 8), (4, 20), (8, 20)]  # antennas and devices
REFERENCE_ITERATIONS = 300  # within which the reference study reports convergence


def compute_bounds(draws: int) -> pd.DataFrame:
    """Return a row for each iteration of the textbook rule, with bounds relative to the optimum."""
    frames = []
    for antenna_count, device_count in SIZES:
        for draw, h in enumerate(draw_channels(draws, device_count, antenna_count)):
            best = netsim.beamforming.solve(h, method="bnb")
            beam = netsim.beamforming.solve(h, method="bnb-textbook", history=True)
            frame = pd.DataFrame(beam.history / best.value, columns=["lower", "upper"])
            columns = {"certified": beam.certified and best.certified, "bnb_nodes": best.nodes}
            size = f"N = {antenna_count}, K = {device_count}"
            frames.append(frame.assign(size=size, draw=draw, iteration=frame.index + 1, **columns))
    return pd.concat(frames, ignore_index=True)


def main() -> None:
    args = build_parser(__doc__, runs_sweep=False).parse_args()
    table = load_or_compute("bounds", args, lambda: compute_bounds(3 if args.quick else 500))
    final_rows = table.groupby(["size", "draw"], sort=False).tail(1)
    summary = final_rows.groupby("size", sort=False).agg(
        draws=("draw", "size"),
        certified=("certified", "sum"),
        median=("iteration", "median"),
        maximum=("iteration", "max"),
        fraction_within_300=("iteration", lambda n: (n <= REFERENCE_ITERATIONS).mean()),
        worst_disagreement=("upper", lambda value: (value - 1).abs().max()),
        bnb_median_nodes=("bnb_nodes", "median"),
        bnb_max_nodes=("bnb_nodes", "max"),
    )
    print_table("Iterations of the textbook rule, and nodes of bnb, to a gap of 1e-5", summary)

    figure, (left, middle, right) = create_figure(3)
    for (size, size_rows), color, style in zip(
        final_rows.groupby("size", sort=False), COLORS, ("-", "--", "-."), strict=False
    ):
        median_draw = size_rows.sort_values("iteration").draw.iloc[len(size_rows) // 2]
        run = table[(table["size"] == size) & (table.draw == median_draw)]
        line_style = {"color": color, "ls": style}
        for bound in (run.upper, run.lower):
            left.plot(run.iteration, 10 * np.log10(bound), drawstyle="steps-post", **line_style)
        middle.loglog(run.iteration, (run.upper / run.lower - 1).clip(1e-5), **line_style)
        right.ecdf(size_rows.iteration, label=size, **line_style)
    for axes in (left, middle, right):
        axes.axvline(REFERENCE_ITERATIONS, color="grey", ls=":", label="300 iterations")
        axes.set(xscale="log", xlabel="Iteration")
    left.set(
        title="Bounds, in the median draw", ylabel="Bound over the optimum (dB)", ylim=(-6, 12)
    )
    middle.set(title="Their gap", ylabel="(upper − lower) / lower")
    right.set(
        title=f"All {summary.draws.max()} draws", ylabel="Fraction of draws that have converged"
    )
    save_figure(figure, "bounds", args)


if __name__ == "__main__":
    main()
