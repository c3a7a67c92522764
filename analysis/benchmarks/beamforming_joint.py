"""The joint optimum, device selection and the surface design, beside the published methods.

    python analysis/benchmarks/beamforming_joint.py [--quick] [power selection surface]

Prints Markdown tables. Times are CPU milliseconds on one thread, as median / worst.
"""

import argparse
from functools import partial

import beamforming_joint_baselines as baselines
import numpy as np
from beamforming import draw_channels, format_case, format_times, print_row, time_calls
from threadpoolctl import threadpool_limits

from netsim.beamforming import (
    combine_channels,
    solve,
    solve_min_mse,
    solve_selection,
    solve_surface,
)


def draw_gaussian(rng: np.random.Generator, *shape: int) -> np.ndarray:
    return rng.standard_normal((*shape, 2)).view(complex)[..., 0] / np.sqrt(2)


def compute_excess_db(values: list[float], references: list[float]) -> np.ndarray:
    return 10 * np.log10(np.divide(values, references))


def benchmark_power(args: argparse.Namespace) -> None:
    """solve_min_mse, and the mean excess error of alternating minimization and of zero forcing."""
    titles = "Certified", "`bnb`", "`alternating`", "Its excess", "Zero forcing's excess"
    print_row("Channel, N, K", "SNR per antenna", *titles, header=True)
    for row, count in [(("Rician", 8, 20), 100), (("Rayleigh", 8, 20), 20)][: 2 - args.quick]:
        draws = draw_channels(row, count, args)
        draws /= np.sqrt(np.mean(np.abs(draws) ** 2, axis=(1, 2), keepdims=True))
        zero_forcing = np.array([solve(h).value for h in draws])
        for snr_db in (-15, 5, 25):
            method = partial(solve_min_mse, noise_power=10 ** (-snr_db / 10))
            bnb_s, beams = time_calls(method, draws)
            alternating_s, others = time_calls(partial(method, method="alternating"), draws)
            optima = [beam.value for beam in beams]
            values = [beam.value for beam in others], zero_forcing * 10 ** (-snr_db / 10)
            print_row(
                format_case(row),
                f"{snr_db} dB",
                f"{sum(beam.certified for beam in beams)} of {len(beams)}",
                format_times(bnb_s),
                format_times(alternating_s),
                *(f"{abs(compute_excess_db(v, optima).mean()):.2f} dB" for v in values),
            )


def benchmark_selection(args: argparse.Namespace) -> None:
    """solve_selection and the DC method, for h ~ CN(0, I). The speed-up is that of the means."""
    titles = "Devices", "Proved", "Time", "DC's devices", "DC has more", "DC's time", "Speed-up"
    print_row("N, K", "`max_value`", *titles, header=True)
    n, device_count = (2, 4) if args.quick else (6, 20)
    for limit_db in (0,) if args.quick else (-6, -4, -2, 0):
        rng, max_value = np.random.default_rng(args.seed), 10 ** (limit_db / 10)
        draws = draw_gaussian(rng, 1 if args.quick else args.draws, device_count, n)
        times_s, selections = time_calls(partial(solve_selection, max_value=max_value), draws)
        dc_s, subsets = time_calls(partial(baselines.select_by_dc, max_value=max_value), draws)
        counts = np.array([len(selection.devices) for selection in selections])
        dc_counts = np.array([len(subset) for subset in subsets])
        print_row(
            f"{n}, {device_count}",
            f"{limit_db} dB",
            f"{counts.mean():.1f}",
            f"{sum(selection.certified for selection in selections)} of {len(draws)}",
            format_times(times_s),
            f"{dc_counts.mean():.1f}",
            f"{np.sum(dc_counts > counts)} of {len(draws)}",
            format_times(dc_s),
            f"{dc_s.mean() / times_s.mean():.0f}×",
        )


def draw_links(direct: np.ndarray, element_count: int, seed: int) -> tuple[np.ndarray, ...]:
    """Add Rician links through a linear surface whose coherent sum is twice a direct amplitude."""
    rng, (device_count, n) = np.random.default_rng(seed), direct.shape
    sines = rng.uniform(-0.3, 0.3, (1 + device_count, 1)) + 0.3
    steering = np.exp(1j * np.pi * sines * np.arange(element_count))
    line_of_sight = np.outer(np.exp(0.5j * np.pi * np.arange(n)), steering[0])
    to_server = (np.sqrt(3) * line_of_sight + draw_gaussian(rng, n, element_count)) / 2
    to_surface = (np.sqrt(3) * steering[1:] + draw_gaussian(rng, device_count, element_count)) / 2
    return direct / np.sqrt(np.mean(np.abs(direct) ** 2)), to_server, 2 * to_surface / element_count


def benchmark_surface(args: argparse.Namespace) -> None:
    """solve_surface at Rician N = 8, K = 20: its gain over each baseline in dB, least / mean."""
    titles = "Time", "Over no surface", "Over random phases", "Over alternating SDR", "Its time"
    print_row("Elements", "Phases", *titles, "Speed-up", header=True)
    directs = draw_channels(("Rician", 8, 20), args.draws, args)
    sizes = [(64, None), (64, 2), (64, 1), (1024, None), (1024, 1)]
    for element_count, phase_bits in [(4, None)] if args.quick else sizes:
        draws = [draw_links(direct, element_count, seed) for seed, direct in enumerate(directs)]
        design = partial(solve_surface, phase_bits=phase_bits)
        times_s, designs = time_calls(lambda links, design=design: design(*links), draws)
        random = np.exp(2j * np.pi * np.random.default_rng(args.seed).random(element_count))
        references = [
            [solve(links[0]).value for links in draws],
            [solve(combine_channels(*links, random)).value for links in draws],
        ]
        speed = ["", "", ""]
        if phase_bits is None and element_count <= 64:
            sdr_s, values = time_calls(lambda links: baselines.alternate_sdr(*links), draws)
            references.append(values)
            speed = [format_times(sdr_s), f"{sdr_s.mean() / times_s.mean():.0f}×"]
        gains = [compute_excess_db(values, [d.value for d in designs]) for values in references]
        cells = [f"{gain.min():.2f} / {gain.mean():.2f}" for gain in gains]
        phases = f"{phase_bits}-bit" if phase_bits else "continuous"
        print_row(element_count, phases, format_times(times_s), *cells, *speed)


def main() -> None:
    parts = {
        "power": benchmark_power,
        "selection": benchmark_selection,
        "surface": benchmark_surface,
    }
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; all by default")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to check that it runs")
    parser.add_argument("--seed", type=int, default=70_000, help="of the first draw")
    parser.add_argument("--draws", type=int, default=5, help="for selection and surface")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(parts):
        parser.error(f"no such part: {', '.join(unknown)}")
    h = draw_gaussian(np.random.default_rng(0), 20, 4)  # compiling is not timed
    for method in ("bnb", "alternating"):
        solve_min_mse(h, 0.1, method=method)
    solve_selection(h, 1.0)
    solve_surface(*draw_links(h, 4, 0), phase_bits=1)
    with threadpool_limits(1):
        for part in args.parts or parts:
            print(f"\n{parts[part].__doc__}")
            parts[part](args)


if __name__ == "__main__":
    main()
