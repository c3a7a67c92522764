"""The comparisons that `netsim validate` runs."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.stats import binom, norm

from netsim.beamforming import solve_many, solve_surface
from netsim.core.vectors import Vector
from netsim.federated.privacy import compute_epsilon
from netsim.link.one_bit import OneBitAirComp
from netsim.link.uplink import Plan, Request, Transmission
from netsim.simulation.simulation import Simulation
from netsim.validation import fedl

# Yang, Jiang, Shi and Ding: the probability that the DC method serves all 20 devices, by the limit
# on ‖m‖² in dB, for N = 2…8. AirCompKit's author read the values from a plot.
PUBLISHED_FEASIBILITY = {
    2: (0, 0.01, 0.10, 0.40, 0.77, 0.92, 0.99),
    3: (0, 0.14, 0.39, 0.78, 0.95, 0.97, 1),
    4: (0.02, 0.28, 0.64, 0.86, 0.99, 1, 1),
}
PLOT_READING_ERROR = 0.03
EPSILON_BY_MU = {1: 4.3772, 2: 9.9973}  # at δ = 1e-5


@dataclass(frozen=True)
class Comparison:
    """One value against its reference. `tolerance` is absolute."""

    name: str
    expected: float
    actual: float
    tolerance: float
    is_lower_bound: bool = False

    @property
    def passed(self) -> bool:
        error = self.actual - self.expected
        return (-error if self.is_lower_bound else abs(error)) <= self.tolerance


def compare_fedl() -> Iterator[Comparison]:
    """FEDL's optimal allocation (Tran, Dinh et al.)"""
    names = ("compute s", "compute J", "upload s", "upload J")
    for time_weight_w, published in fedl.PUBLISHED.items():
        solution = fedl.solve_fedl(time_weight_w)
        for name, expected, actual in zip(names, published, solution, strict=True):
            yield Comparison(f"κ = {time_weight_w:g}, {name}", expected, actual, 1e-4 * expected)


def compare_feasibility(draw_count: int = 400) -> Iterator[Comparison]:
    """Probability that a beam serves all 20 devices (Yang, Jiang, Shi and Ding)"""
    for index, antenna_count in enumerate(range(2, 9)):
        channels = _draw_rayleigh(antenna_count, (draw_count, 20, antenna_count))
        # A beam's value is attained, so a wide gap can only lower the probability.
        values = np.array([beam.value for beam in solve_many(channels, gap=0.05)])
        for limit_db, published in PUBLISHED_FEASIBILITY.items():
            expected, actual = published[index], float(np.mean(values <= 10 ** (limit_db / 10)))
            standard_error = math.sqrt(expected * (1 - expected) / draw_count)
            tolerance = PLOT_READING_ERROR + 2 * standard_error
            name = f"N = {antenna_count}, ‖m‖² ≤ {limit_db} dB"
            if expected > tolerance:  # any probability meets a lower bound of 0
                yield Comparison(name, expected, actual, tolerance, is_lower_bound=True)


def compare_privacy() -> Iterator[Comparison]:
    """ε of the Gaussian mechanism at δ = 1e-5 (Dong, Roth and Su)"""
    for mu, expected in EPSILON_BY_MU.items():
        yield Comparison(f"μ = {mu}", expected, compute_epsilon(mu, 1e-5), 1e-4)


def compare_one_bit() -> Iterator[Comparison]:
    """Error rate of a one-bit vote among 5 devices (Zhu, Du, Gündüz and Huang)"""
    device_count, probability = 5, 0.7
    correct_counts = np.arange(device_count + 1)
    margins = 2 * correct_counts / device_count - 1
    for noise_std in (0.01, 0.5):
        votes = _simulate_votes(device_count, probability, noise_std)
        weights = binom.pmf(correct_counts, device_count, probability)
        expected = float(weights @ norm.cdf(-margins / noise_std))
        tolerance = 4 * math.sqrt(expected * (1 - expected) / len(votes))
        yield Comparison(f"noise {noise_std}", expected, float(np.mean(votes < 0)), tolerance)


def compare_surface() -> Iterator[Comparison]:
    """Loss in dB of a large reflecting surface with discrete phases (Wu and Zhang)"""
    to_server, to_surface = _draw_rayleigh(0, (2, 1, 4096))
    coherent_gain = np.abs(to_server * to_surface).sum() ** 2
    for phase_bits in (1, 2, 3):
        design = solve_surface([[0]], to_server, to_surface, phase_bits=phase_bits)
        expected = -20 * math.log10(np.sinc(2.0**-phase_bits))
        actual = 10 * math.log10(design.value * coherent_gain)
        yield Comparison(f"{phase_bits}-bit phases", expected, actual, 0.07 * expected)


# The docstring of each is its heading in the output.
COMPARISONS: tuple[Callable[[], Iterator[Comparison]], ...] = (
    compare_fedl,
    compare_feasibility,
    compare_privacy,
    compare_one_bit,
    compare_surface,
)


def _draw_rayleigh(seed: int, shape: tuple[int, ...]) -> np.ndarray:
    real, imaginary = np.random.default_rng(seed).standard_normal((2, *shape))
    return (real + 1j * imaginary) / math.sqrt(2)


def _simulate_votes(device_count: int, probability: float, noise_std: float) -> np.ndarray:
    """Return what the server receives (D,) if each sign is positive with `probability`."""
    received = []

    class RecordingUplink(OneBitAirComp):
        def receive(self, request: Request, plan: Plan, sent: Transmission) -> Vector:
            received.append(super().receive(request, plan, sent))
            return received[-1]

    def draw_update(update: Any, rng: np.random.Generator) -> Any:
        return update.map_vectors(lambda vector: probability - rng.random(len(vector)))

    scenario = {
        "rounds": 1,
        "devices": {"count": device_count},
        "uplink": {"scheme": RecordingUplink, "mse_target": noise_std**2},
        "aggregation": {"transforms": [draw_update]},
        "model": {"name": "mlp", "spiking": False, "options": {"hidden": [600]}},
        "training": {"kernels": "plain", "local_steps": 1, "device": "cpu"},
    }
    with Simulation(scenario) as simulation:
        simulation.step()
    return np.asarray(received[0])
