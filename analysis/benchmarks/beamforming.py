"""The certified beam beside SDR, SCIP and the textbook method, and the sizes that it certifies.

    python analysis/benchmarks/beamforming.py [--quick] [sdr exact frontier large quality delay]

Prints Markdown tables. Times are CPU times on one thread.
It fails if another solver contradicts a bound.
"""

import argparse
import importlib.util
import time
from collections.abc import Callable
from functools import partial

import beamforming_baselines as baselines
import numpy as np
from threadpoolctl import threadpool_limits

import netsim
from netsim.beamforming import METHODS, solve
from netsim.link.beams import estimate_step_s

RICIAN_K = {"Rician": 3, "Rayleigh": 0}
ROWS = [("Rician", 8, 20), ("Rician", 8, 50), ("Rician", 16, 20), ("Rayleigh", 8, 20)]
TOLERANCE = 2e-6  # of the other solvers' own bounds


def draw_channels(row: tuple[str, int, int], draws: int, args: argparse.Namespace) -> np.ndarray:
    """Return channels (draws, K, N) in the main scenario's geometry, one placement per draw."""
    overrides = {
        "channel.rician_k": RICIAN_K[row[0]],
        "server.antennas": row[1],
        "devices.count": row[2],
    }
    seeds = range(args.seed, args.seed + (1 if args.quick else draws))
    return np.concatenate(
        [netsim.draw_channels("circle_120m", 1, overrides | {"seed": seed}) for seed in seeds]
    )


def time_calls(function: Callable, draws: np.ndarray) -> tuple[np.ndarray, list]:
    """Return the CPU seconds and the result of one call for each draw."""
    times_s, results = [], []
    for h in draws:
        start_s = time.thread_time()
        results.append(function(h))
        times_s.append(time.thread_time() - start_s)
    return np.array(times_s), results


def format_times(times_s: np.ndarray) -> str:
    return " / ".join(f"{float(f'{1e3 * f(times_s):.3g}'):,g}" for f in (np.median, np.max))


def print_row(*cells: object, header: bool = False) -> None:
    print("\n" * header + f"| {' | '.join(map(str, cells))} |", flush=True)
    if header:
        print("|---" * len(cells) + "|")


def format_case(row: tuple[str, int, int]) -> str:
    return "{} {}, {}".format(*row)


def check_bounds(beams: list, bounds: list[tuple[float, float]]) -> None:
    for beam, (lower, upper) in zip(beams, bounds, strict=True):
        if beam.lower_bound > upper or lower > beam.value * (1 + TOLERANCE):
            raise SystemExit(f"[{lower}, {upper}] contradicts [{beam.lower_bound}, {beam.value}]")


def benchmark_sdr(args: argparse.Namespace) -> None:
    """Milliseconds, as median / worst. A speed-up is the ratio of medians, then of means."""
    compact_solvers = {
        name: partial(solve, method="sdr-eig", solver=name) for name in ("clarabel", "scs")
    }
    titles = "Usual SDR, Clarabel", "`sdr-eig`, Clarabel", "`sdr-eig`, SCS"
    print_row("Channel, N, K", "Certified", "`bnb`", *titles, header=True)
    for row in ROWS[: 1 if args.quick else None]:
        draws = draw_channels(row, 100, args)
        bnb_s, beams = time_calls(solve, draws)
        standard_s, bounds = time_calls(baselines.solve_standard_sdr, draws)
        check_bounds(beams, [(lower * (1 - 1e-4), upper) for lower, upper in bounds])
        cells = [f"{sum(beam.certified for beam in beams)} of {len(beams)}", format_times(bnb_s)]
        for baseline_s in (
            standard_s,
            *(time_calls(form, draws)[0] for form in compact_solvers.values()),
        ):
            ratios = (f"{f(baseline_s) / f(bnb_s):.3g}×" for f in (np.median, np.mean))
            cells.append(f"{format_times(baseline_s)}: {', '.join(ratios)}")
        print_row(format_case(row), *cells)


def benchmark_exact(args: argparse.Namespace) -> None:
    """Milliseconds, as median / worst, and how many draws were solved within the time limit."""
    solvers = {"Textbook on cvxpy": baselines.solve_textbook}
    if importlib.util.find_spec("pyscipopt"):
        solvers["SCIP"] = baselines.solve_scip
    print_row("Channel, N, K", "Draws", "`bnb`", *solvers, header=True)
    small = [("Rician", 4, 8), ("Rician", 4, 20), ("Rayleigh", 3, 8)]
    for row in small[:1] if args.quick else small + ROWS:
        draws = draw_channels(row, 50 if row in small else args.slow_draws, args)
        bnb_s, beams = time_calls(solve, draws)
        cells = []
        for solver in solvers.values():
            times_s, bounds = time_calls(partial(solver, timeout_s=args.limit_s), draws)
            check_bounds(beams, bounds)
            solved = sum(upper <= lower * (1 + 2 * baselines.GAP) for lower, upper in bounds)
            cells.append(f"{format_times(times_s)}; {solved} solved")
        print_row(format_case(row), len(draws), format_times(bnb_s), *cells)


def benchmark_frontier(args: argparse.Namespace) -> None:
    """The largest K tried at which 6 of 11 draws, and so the median, take under 1 s."""
    device_counts = (
        (8, 12) if args.quick else (12, 16, 20, 25, 30, 40, 50, 70, 100, 200, 500, 1000, 2000)
    )
    antennas = (4,) if args.quick else (4, 8, 12, 16, 32, 64)
    print_row("Channel", *(f"N = {n}" for n in antennas), header=True)

    def is_certified_within_1s(row: tuple[str, int, int]) -> bool:
        draws, votes = draw_channels(row, 11, args), []
        while max(votes.count(True), votes.count(False)) <= len(draws) // 2:
            (time_s,), (beam,) = time_calls(solve, draws[len(votes)][None])
            votes.append(bool(beam.certified and time_s < 1))
        return votes[-1]

    for fading in RICIAN_K:
        cells = []
        for n in antennas:
            cells.append(f"under {device_counts[0]}")
            for k in device_counts:
                if not is_certified_within_1s((fading, n, k)):
                    break
                cells[-1] = f"{k}" + " or more" * (k == device_counts[-1])
        print_row(fading, *cells)


def benchmark_large(args: argparse.Namespace) -> None:
    """At the default node limit: milliseconds, the proven gap, and the gain over sdr-sca."""
    titles = "Certified", "Proven gap, median / worst", "Gain over `sdr-sca`, least / median"
    print_row("Channel, N, K", "`bnb`", *titles, header=True)
    for size in [(4, 20)] if args.quick else [(32, 50), (64, 200)]:
        for row in ((fading, *size) for fading in RICIAN_K):
            draws = draw_channels(row, 5, args)
            times_s, beams = time_calls(solve, draws)
            values = np.array([beam.value for beam in beams])
            gaps = values / [beam.lower_bound for beam in beams] - 1
            gains_db = 10 * np.log10([solve(h, "sdr-sca").value for h in draws] / values)
            print_row(
                format_case(row),
                format_times(times_s),
                f"{sum(beam.certified for beam in beams)} of {len(beams)}",
                f"{np.median(gaps):.1%} / {gaps.max():.1%}",
                f"{gains_db.min():.2f} / {np.median(gains_db):.2f} dB",
            )


def benchmark_quality(args: argparse.Namespace) -> None:
    """Mean excess MSE over the optimum in dB, and the fraction of draws within 0.01 dB of it."""
    methods = [method for method in METHODS if "bnb" not in method]
    print_row("Channel, N, K", *(f"`{method}`" for method in methods), header=True)
    for row in [("Rician", 4, 20), *ROWS, ("Rayleigh", 4, 50)][: 1 if args.quick else None]:
        draws = draw_channels(row, 50, args)
        best = np.array([solve(h).value for h in draws])
        excess = (10 * np.log10([solve(h, m).value for h in draws] / best) for m in methods)
        print_row(
            format_case(row), *(f"{abs(db.mean()):.2f} ({np.mean(db < 0.01):.0%})" for db in excess)
        )


def benchmark_delay(args: argparse.Namespace) -> None:
    """The delay that the simulator charges by default, over this host's time: medians."""
    fixed_s = netsim.load_scenario("circle_120m").uplink.design_fixed_s
    print_row("Channel, N, K", *(f"`{method}`" for method in METHODS), header=True)
    sizes = [(4, 8), (8, 20), (8, 50), (8, 200), (16, 20), (32, 50)]
    for antennas, devices in sizes[: 1 if args.quick else None]:
        row, cells = ("Rician", antennas, devices), []
        draws = draw_channels(row, 3 if antennas > 16 else 11, args)
        for method in METHODS:
            options = {"solver": "scs"} if method.startswith(("sdr", "dc")) else {}
            options |= {"max_nodes": 1000} if method == "bnb-textbook" else {}
            times_s, beams = time_calls(partial(solve, method=method, **options), draws)
            step_s = estimate_step_s(method, devices, antennas)
            charged_s = fixed_s + step_s * np.array([beam.nodes for beam in beams])
            cells.append(f"{np.median(charged_s / times_s):.1f}")
        print_row(format_case(row), *cells)


def main() -> None:
    parts = {
        function.__name__.removeprefix("benchmark_"): function
        for function in (
            benchmark_sdr,
            benchmark_exact,
            benchmark_frontier,
            benchmark_large,
            benchmark_quality,
            benchmark_delay,
        )
    }
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; all by default")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to check that it runs")
    parser.add_argument("--seed", type=int, default=70_000, help="of the first draw")
    parser.add_argument("--slow-draws", type=int, default=5, help="for exact, past N = 4")
    parser.add_argument("--limit-s", type=float, default=10, help="for exact, on each draw")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(parts):
        parser.error(f"no such part: {', '.join(unknown)}")
    warmup_channels = draw_channels(
        ("Rayleigh", 4, 12), 3, args
    )  # compiling and importing are not timed
    time_calls(baselines.solve_standard_sdr, warmup_channels)
    time_calls(partial(solve, method="sdr", solver="scs"), warmup_channels)
    for method in METHODS:
        time_calls(partial(solve, method=method), warmup_channels)
    with threadpool_limits(1):
        for part in args.parts or parts:
            print(f"\n{parts[part].__doc__}")
            parts[part](args)


if __name__ == "__main__":
    main()
