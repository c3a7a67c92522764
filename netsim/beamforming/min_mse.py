"""The minimum error over the beam and the transmit powers together.

In normalized units the problem is min ‖m‖² + Σ max(0, b_k − |u_kᴴm|)² / s_k. Since
min_r λr² + max(0, b − r)² / s = λb² / (1 + λs), any λ ≥ 0 with Σ λ_k u_k u_kᴴ ⪯ I proves the bound
Σ λ_k b_k² / (1 + λ_k s_k). Where no λ closes the gap, the search solves the equivalent
zero-forcing problem with rows [u_k, √s_k e_k] / b_k, in which each device has a slack variable.
"""

import math

import numpy as np
from numpy.typing import ArrayLike

from netsim.beamforming import dual, mse_descent, sca
from netsim.beamforming.api import Beam
from netsim.beamforming.bnb import solve_branch_and_bound
from netsim.beamforming.jit import RealArray
from netsim.beamforming.problem import Problem, SolverConfig, normalize_problem
from netsim.beamforming.validation import (
    DEFAULT_GAP,
    create_config,
    validate_channels,
    validate_finite,
    validate_option,
)
from netsim.errors import InputError

MIN_MSE_METHODS = ("bnb", "alternating")

_MAX_ALTERNATIONS = 1000
_START_COUNT = 16
# Each device in the tree search adds a dimension, so the search takes only a subset of them.
_INITIAL_SEARCH_DEVICES, _MAX_SEARCH_DEVICES = 32, 64
_MAX_SNR = 1e100


def solve_min_mse(
    h: ArrayLike,
    noise_power: float = 1.0,
    *,
    weights: ArrayLike = 1.0,
    max_power: ArrayLike = 1.0,
    method: str = "bnb",
    gap: float = DEFAULT_GAP,
    max_nodes: int | None = None,
) -> Beam:
    """Minimize noise_power · ‖m‖² + Σ max(0, φ_k − √P_k |h_kᴴm|)² over the beam m.

    This is the error of the estimate mᴴy of Σ φ_k s_k, for independent unit-power symbols s_k,
    when device k transmits at its best amplitude, min(√P_k, φ_k / |h_kᴴm|), and cancels its phase.

    Args:
        h: Complex channels (K, N), in linear amplitude. Row k is h_k, and may be zero.
        noise_power: The noise power per antenna, in the units of `max_power`.
        weights: φ_k ≥ 0, a scalar or (K,).
        max_power: The transmit power limits P_k ≥ 0, a scalar or (K,).
        method: "bnb" for the certified optimum, or "alternating" for alternating minimization.
        gap: The relative gap between the bounds that certifies the beam.
        max_nodes: The limit on nodes or iterations. The default depends on K and N.

    Returns:
        The beam, whose `value` is the error, in the units of φ².

    Raises:
        InputError: An argument has an invalid shape or value.
    """
    channels, config = validate_channels(h), create_config(gap, max_nodes)
    validate_finite("h", channels)
    validate_option("noise_power", noise_power)
    if method not in MIN_MSE_METHODS:
        raise InputError(f"method must be one of {', '.join(MIN_MSE_METHODS)}, not {method!r}")
    targets = _validate_per_device("weights", weights, len(channels))
    power = _validate_per_device("max_power", max_power, len(channels))
    with np.errstate(over="ignore", invalid="ignore"):
        effective = channels * (np.sqrt(power) / math.sqrt(noise_power))[:, None]
        snr = np.square(effective.view(np.float64)).sum(axis=1)
    if not snr.max() <= _MAX_SNR:
        raise InputError(f"h: the SNR of channel {snr.argmax()} exceeds the limit of {_MAX_SNR:g}")

    # The error of the other devices does not depend on m, to within rounding.
    is_active = (snr > 1 / _MAX_SNR) & (targets > 1e-30 * targets.max())
    constant = float(np.square(targets[~is_active] * (snr[~is_active] <= 1 / _MAX_SNR)).sum())
    if not is_active.any():
        return Beam(
            np.zeros(channels.shape[1], complex), constant, constant, True, 1, method, False
        )
    problem = normalize_problem(effective[is_active] / targets[is_active, None])
    search = _Search(problem, 1 / snr[is_active], config)
    if method == "bnb":
        search.find_optimum()
    else:
        search.alternate()

    m = problem.to_direction(search.incumbent) / problem.scale
    shortfall = np.maximum(targets - np.abs(effective.conj() @ m), 0)
    value = float(np.vdot(m, m).real + shortfall @ shortfall)
    lower_bound = min((search.lower_bound / problem.scale**2 + constant) * (1 - 1e-12), value)
    certified = value - lower_bound <= config.gap * lower_bound
    hit_limit = search.hit_limit and not certified
    m = m / math.sqrt(noise_power)
    return Beam(m, value, lower_bound, certified, search.node_count, method, hit_limit)


def _validate_per_device(name: str, values: ArrayLike, device_count: int) -> RealArray:
    array = np.asarray(values)
    if array.dtype.kind not in "iuf" or array.shape not in ((), (device_count,)):
        raise InputError(
            f"{name} must be a real scalar or have shape ({device_count},), "
            f"not {array.dtype} of shape {array.shape}"
        )
    if not 0 <= array.min() <= array.max() < np.inf:
        raise InputError(f"{name} must be finite and >= 0: min={array.min()}, max={array.max()}")
    return np.full(device_count, array, np.float64)


def compute_lower_bound(problem: Problem, inverse_snr: RealArray, multipliers: RealArray) -> float:
    """Return the bound that the largest valid multiple of `multipliers` (K,) proves."""
    scaled = dual.scale_to_boundary(problem, multipliers)
    return float(np.sum(scaled * problem.min_response**2 / (1 + scaled * inverse_snr)))


class _Search:
    """The current bounds on the normalized problem, and the steps that tighten them."""

    def __init__(self, problem: Problem, inverse_snr: RealArray, config: SolverConfig) -> None:
        self.problem, self.inverse_snr, self.config = problem, inverse_snr, config
        self.arrays = problem.rows, problem.min_response, inverse_snr
        self.lower_bound, self.upper_bound = 0.0, math.inf
        self.node_count, self.hit_limit = 1, False
        # The response that each device would get if it were alone.
        self.solo_response = problem.min_response / (1 + inverse_snr)
        self.response_scale = self.solo_response.max()
        self.solo_response /= self.response_scale
        self.incumbent = sca.compute_principal_direction(problem.rows, self.solo_response)

    @property
    def is_proved(self) -> bool:
        return self.upper_bound <= self.lower_bound * (1 + self.config.search_gap)

    def alternate(self) -> None:
        """Run alternating minimization from the principal direction."""
        max_steps = self.config.max_nodes or _MAX_ALTERNATIONS
        self.node_count = mse_descent.run_alternation(*self.arrays, self.incumbent, max_steps)
        self.hit_limit = self.node_count == max_steps
        self._update_lower_bound(self._compute_multipliers())

    def find_optimum(self) -> None:
        """Tighten the bounds until the gap closes or a limit is reached."""
        self._start_from(self.incumbent)
        if self.is_proved:
            return
        self._search_lifted()
        if self.is_proved:
            return
        self.hit_limit = True
        if self.config.max_nodes and self.node_count >= self.config.max_nodes:
            return  # the caller's limit bounds the time, and the steps below count no nodes
        rng = np.random.default_rng(0)
        for _ in range(_START_COUNT):
            draw = rng.standard_normal(2 * self.problem.dimension).view(np.complex128)
            self._start_from(self.problem.to_point(draw))
            if self.is_proved:
                return
        rows, min_response, inverse_snr = self.arrays
        ascent = dual.DualAscent(rows, min_response, self.upper_bound, inverse_snr)
        ascent.converge()
        self._update_lower_bound(ascent.multipliers)

    def _start_from(self, point: RealArray) -> None:
        """Descend from `point`, first under zero forcing: alone, Newton is slow at high SNR."""
        rows, multipliers = self.problem.rows, np.empty(len(self.inverse_snr))
        max_steps = sca.get_max_steps(rows)
        sca.run_descent(rows, self.solo_response, point, multipliers, sca.TOLERANCE, max_steps)
        self._update_incumbent(point * self.response_scale)
        if not self.is_proved:
            # Above some 100 dB of SNR the shortfalls are lost in rounding, and these are better.
            self._update_lower_bound(multipliers)

    def _update_incumbent(self, point: RealArray) -> None:
        value = mse_descent.run_newton(*self.arrays, point)
        if value < self.upper_bound:
            self.incumbent, self.upper_bound = point, value
            self._update_lower_bound(self._compute_multipliers())

    def _update_lower_bound(self, multipliers: RealArray) -> None:
        bound = compute_lower_bound(self.problem, self.inverse_snr, multipliers)
        self.lower_bound = max(self.lower_bound, bound)

    def _compute_margins(self, point: RealArray) -> RealArray:
        """Return |u_kᴴm| / b_k, (K,). A device below 1 transmits at full power."""
        return np.abs((self.problem.rows @ point).view(np.complex128)) / self.problem.min_response

    def _compute_multipliers(self) -> RealArray:
        """Return the λ (K,) for which m = Σ λ_k u_k u_kᴴ m, if the incumbent m is stationary."""
        margins = np.maximum(self._compute_margins(self.incumbent), 1e-100)
        return np.maximum(1 / margins - 1, 0) / self.inverse_snr

    def _search_lifted(self) -> None:
        """Solve for a subset of the devices, which gives a lower bound, and grow the subset."""
        problem, max_nodes = self.problem, self.config.max_nodes
        margins = self._compute_margins(self.incumbent)
        count = max(_INITIAL_SEARCH_DEVICES, int(np.count_nonzero(margins < 1)))
        devices = np.sort(np.argsort(margins)[:count])
        # At low SNR, only about this fraction of the value depends on the beam.
        barrier_scale = max(float(self.incumbent @ self.incumbent / self.upper_bound), 1e-6)
        while len(devices) <= _MAX_SEARCH_DEVICES and self.node_count != max_nodes:
            slack = np.diag(np.sqrt(self.inverse_snr[devices]))
            lifted_rows = np.hstack([problem.get_unit_rows()[devices], slack])
            lifted = normalize_problem(lifted_rows / problem.min_response[devices, None])
            remaining = max_nodes and max_nodes - self.node_count
            config = self.config._replace(max_nodes=remaining)
            result = solve_branch_and_bound(lifted, config, barrier_scale)
            self.node_count += result.nodes
            self.lower_bound = max(self.lower_bound, result.lower_bound / lifted.scale**2)
            point = problem.to_point(result.direction[: problem.dimension] / lifted.scale)
            margins = self._compute_margins(point)
            self._update_incumbent(point)
            margins[devices] = math.inf
            added = np.argsort(margins)[: min(8, np.count_nonzero(margins < 1))]
            if self.is_proved or result.hit_limit or not len(added):
                return
            devices = np.union1d(devices, added)
