"""The joint design of the beam and a reflecting surface's phases."""

import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from netsim.beamforming.api import Beam, solve_many
from netsim.beamforming.jit import ComplexArray, RealArray
from netsim.beamforming.surface_descent import Links, run_lbfgs, sweep_phases
from netsim.beamforming.validation import (
    DEFAULT_GAP,
    convert_to_complex,
    create_config,
    validate_finite,
    validate_option,
)
from netsim.errors import InputError

# The stages of the descent: (log₂ of the exponent p, L-BFGS steps, starts that enter the stage).
_STAGES = (
    (1, 15, 16),
    (3, 20, 16),
    (5, 40, 6),
    (7, 60, 3),
    (9, 100, 2),
    (11, 100, 1),
    (14, 100, 1),
)
_QUANTIZED_START_COUNT = 6
# The numbers of starts and of discrete restarts are these, divided by B·K·L.
_START_WORK, _RESTART_WORK, _MAX_RESTARTS = 2**16, 2**17, 100
# All phase settings are enumerated if there are at most this many, and their channels fit.
_MAX_SETTINGS, _MAX_ENUMERATED_ENTRIES, _ENUMERATION_NODES = 1024, 2**22, 200_000


@dataclass(frozen=True, eq=False)
class SurfaceDesign:
    """A surface's setting, and the beams for it.

    Attributes:
        reflection: The coefficients θ (L,), of modulus 1. They are all 0, which switches the
            surface off, if no setting was found that improves on the direct channels.
        channels: The combined channels for this θ, in the shape of `direct`.
        beams: One beam per block. Its certificate holds for this θ, not over all θ.
        value: The mean of the beams' values.
        iterations: The number of gradient evaluations and discrete sweeps.
        nodes: The nodes and SCA steps of the beams for all settings that were evaluated.
    """

    reflection: ComplexArray
    channels: ComplexArray
    beams: tuple[Beam, ...]
    value: float
    iterations: int
    nodes: int


def combine_channels(
    direct: ComplexArray,
    surface_to_server: ComplexArray,
    device_to_surface: ComplexArray,
    reflection: ComplexArray,
) -> ComplexArray:
    """Return the channels h_k = d_k + G diag(r_k) θ, (..., K, N). Leading axes broadcast.

    Args:
        direct: The direct channels d_k, (..., K, N).
        surface_to_server: G, (..., N, L).
        device_to_surface: The rows r_k, (..., K, L).
        reflection: The coefficients θ, (..., L).
    """
    return direct + device_to_surface @ (surface_to_server * reflection[..., None, :]).mT


def solve_surface(
    direct: ArrayLike,
    surface_to_server: ArrayLike,
    device_to_surface: ArrayLike,
    *,
    phase_bits: int | None = None,
    initial_reflection: ArrayLike | None = None,
    gap: float = DEFAULT_GAP,
    max_nodes: int | None = None,
    seed: int = 0,
) -> SurfaceDesign:
    """Minimize ‖m‖² subject to |h_kᴴm| ≥ 1, over m and θ, where h_k = d_k + G diag(r_k) θ.

    The phases are a local optimum, never worse than `initial_reflection` or than no surface. With
    a leading axis of B blocks that share θ, each has its own beam, and the mean is minimized.

    Args:
        direct: The direct channels d_k, (K, N) or (B, K, N), in linear amplitude. May be zero.
        surface_to_server: G, (N, L) or (B, N, L).
        device_to_surface: The rows r_k, (K, L) or (B, K, L).
        phase_bits: Restricts each phase to a multiple of 2π / 2^phase_bits. Default: continuous.
        initial_reflection: A valid θ (L,) to improve on. Default: uniformly random phases.
        gap: As for `solve`.
        max_nodes: As for `solve`, for each beam.
        seed: The seed of the random phases and starts.

    Returns:
        The best design found.

    Raises:
        InputError: An argument has an invalid shape or value, or a device has no path.
    """
    create_config(gap, max_nodes, seed=seed)
    if phase_bits is not None:
        validate_option("phase_bits", phase_bits)
    direct = convert_to_complex("direct", direct)
    links = _validate_links(direct, surface_to_server, device_to_surface)
    search = _Search(links, phase_bits, gap, max_nodes, seed)
    if initial_reflection is None:
        initial = np.exp(1j * search.draw_phases())
    else:
        initial = search.validate_reflection(initial_reflection)
    search.optimize(np.angle(initial))
    search.enumerate_settings()
    search.evaluate(initial)
    search.evaluate(np.zeros_like(initial))
    if search.best is None:
        raise InputError("no surface setting was found at which every channel is non-zero")
    channels = search.best.channels.reshape(direct.shape)
    return replace(
        search.best, channels=channels, iterations=search.iteration_count, nodes=search.node_count
    )


def _validate_links(direct: ComplexArray, to_server: ArrayLike, to_surface: ArrayLike) -> Links:
    """Check the shapes and values, and give each array the block axis."""
    arrays = {
        "direct": direct,
        "surface_to_server": convert_to_complex("surface_to_server", to_server),
        "device_to_surface": convert_to_complex("device_to_surface", to_surface),
    }
    if direct.ndim not in (2, 3) or not direct.size:
        raise InputError(f"direct must have shape (K, N) or (B, K, N), not {direct.shape}")
    *blocks, device_count, n = direct.shape
    element_count = max((1, *arrays["surface_to_server"].shape[-1:]))
    shapes = (device_count, n), (n, element_count), (device_count, element_count)
    links = []
    for (name, array), shape in zip(arrays.items(), shapes, strict=True):
        if array.shape not in (shape, (*blocks, *shape)):
            raise InputError(f"{name} must have shape {(*blocks, *shape)}, not {array.shape}")
        validate_finite(name, array)
        links.append(np.broadcast_to(array, (math.prod(blocks), *shape)).copy())
    has_path = links[0].any(axis=2) | ((links[2] != 0) & links[1].any(axis=1)[:, None]).any(axis=2)
    if not has_path.all():
        device = np.argwhere(~has_path)[0, 1]
        raise InputError(f"device {device} has neither a direct nor a reflected path")
    return links[0], links[1], links[2]


class _Search:
    """The best design so far. `variables` are as in `surface_descent.evaluate_objective`."""

    def __init__(
        self, links: Links, phase_bits: int | None, gap: float, max_nodes: int | None, seed: int
    ) -> None:
        self.links, self.rng = links, np.random.default_rng(seed)
        self.level_count = None if phase_bits is None else 2 ** int(phase_bits)
        self.solve = partial(solve_many, threads=1, gap=gap, max_nodes=max_nodes)
        self.best: SurfaceDesign | None = None
        self.iteration_count = self.node_count = 0
        direct, to_server, to_surface = links
        block_count, _, self.element_count = to_server.shape
        self.offset = 2 * block_count * direct.shape[2]
        # The curvature in a phase is about the fraction of a response that its element supplies.
        reflected = np.abs(to_surface) * np.linalg.norm(to_server, axis=1)[:, None]
        total = reflected.sum(axis=2) + np.linalg.norm(direct, axis=2)
        fractions = np.mean(reflected / total[..., None], axis=(0, 1))
        phase_scales = 1 / np.maximum(fractions, 1e-3 * fractions.max() + 1e-12)
        self.scales = np.concatenate([np.full(self.offset, float(block_count)), phase_scales])
        self.beam_scales = self.scales * (np.arange(len(self.scales)) < self.offset)

    def draw_phases(self) -> RealArray:
        """Return uniformly random valid phases (L,), in radians."""
        return self._round_phases(2 * math.pi * self.rng.random((self.element_count,)))

    def validate_reflection(self, values: ArrayLike) -> ComplexArray:
        """Return `initial_reflection`, if it is a valid setting."""
        reflection = convert_to_complex("initial_reflection", values)
        if reflection.shape != (self.element_count,):
            raise InputError(
                f"initial_reflection must have shape ({self.element_count},), "
                f"not {reflection.shape}"
            )
        validate_finite("initial_reflection", reflection)
        errors = np.abs(reflection - np.exp(1j * self._round_phases(np.angle(reflection))))
        if errors.max() > 1e-6:
            raise InputError(
                f"initial_reflection[{errors.argmax()}] is {reflection[errors.argmax()]:.6g}: "
                "expected modulus 1, and a phase that phase_bits allows"
            )
        return reflection.copy()

    def evaluate(self, reflection: ComplexArray) -> int:
        """Keep `reflection` and its optimal beams if they are the best. Returns the node count."""
        channels = combine_channels(*self.links, reflection)
        if not channels.any(axis=2).all():
            return 0
        if self.best is not None:
            local_beams = self.solve(channels, "sca")
            self.node_count += sum(beam.nodes for beam in local_beams)
            if np.mean([beam.lower_bound for beam in local_beams]) >= self.best.value:
                return 0
        beams = tuple(self.solve(channels))
        value = float(np.mean([beam.value for beam in beams]))
        if self.best is None or value < self.best.value:
            self.best = SurfaceDesign(reflection, channels, beams, value, 0, 0)
        node_count = sum(beam.nodes for beam in beams)
        self.node_count += node_count
        return node_count

    def optimize(self, initial_phases: RealArray) -> None:
        """Descend from many starts, and again whenever the optimal beam is not the descent's."""
        starts = [self._create_start(initial_phases, 0)]
        # The local optima of a large surface differ little, and each start costs more.
        start_count = min(max(_START_WORK // self.links[2].size, 3), _STAGES[0][2])
        starts += [self._create_start(self.draw_phases(), i) for i in range(1, start_count)]
        first_stage = 0
        for _ in range(3):
            objective, variables = self._descend(starts, first_stage)
            previous = self.best
            self.evaluate(np.exp(1j * variables[self.offset :]))
            best = self.best
            if best is None or best is previous:
                return
            if math.log(best.value * len(best.beams)) > objective - 1e-3:
                return
            beams = np.array([beam.m for beam in best.beams])
            starts, first_stage = [self._pack(beams, np.angle(best.reflection))], 2

    def enumerate_settings(self) -> None:
        """If there are few settings, evaluate each one that a cheap bound does not exclude."""
        if self.level_count is None or self.element_count > math.log(
            _MAX_SETTINGS + 1, self.level_count
        ):
            return
        shape = (self.level_count,) * self.element_count
        if math.prod(shape) * self.links[0].size > _MAX_ENUMERATED_ENTRIES:
            return
        levels = np.indices(shape).reshape(self.element_count, -1).T
        settings = np.exp(2j * math.pi / self.level_count * levels)
        gains = np.square(np.abs(combine_channels(*self.links, settings[:, None]))).sum(axis=3)
        with np.errstate(divide="ignore"):
            bounds = np.mean(1 / gains.min(axis=2), axis=1)
        node_count = 0
        for index in np.argsort(bounds):
            if node_count > _ENUMERATION_NODES or (self.best and bounds[index] >= self.best.value):
                return
            node_count += self.evaluate(settings[index])

    def _round_phases(self, phases: RealArray) -> RealArray:
        if self.level_count is None:
            return phases
        spacing = 2 * math.pi / self.level_count
        return np.rint(phases / spacing) % self.level_count * spacing

    def _pack(self, beams: ComplexArray, phases: RealArray) -> RealArray:
        beams = beams / np.linalg.norm(beams, axis=1, keepdims=True)
        return np.concatenate([beams.view(np.float64).ravel(), phases])

    def _create_start(self, phases: RealArray, index: int) -> RealArray:
        """Pair `phases` with random beams, after 0 to 3 power iterations on the channels."""
        beams = self.rng.standard_normal(self.offset).view(np.complex128)
        beams = beams.reshape(len(self.links[0]), -1, 1)
        channels = combine_channels(*self.links, np.exp(1j * phases))
        channels /= np.linalg.norm(channels, axis=2, keepdims=True) + 1e-300
        for _ in range(3 - index % 4):
            beams = channels.mT @ (channels.conj() @ beams) + 1e-3 * beams
        return self._pack(beams[..., 0], phases)

    def _run_lbfgs(
        self, variables: RealArray, scales: RealArray, log2_exponent: int, max_steps: int
    ) -> float:
        objective, count = run_lbfgs(self.links, variables, scales, log2_exponent, max_steps)
        self.iteration_count += count
        return objective

    def _descend(self, starts: list[RealArray], first_stage: int) -> tuple[float, RealArray]:
        """Return the best objective and variables. Each stage keeps only the best starts."""
        for log2_exponent, max_steps, start_count in _STAGES[first_stage:]:
            results = [
                (self._run_lbfgs(start, self.scales, log2_exponent, max_steps), start)
                for start in starts[:start_count]
            ]
            starts = [start for _, start in sorted(results, key=lambda result: result[0])]
            if (
                self.level_count
                and self.level_count <= 16
                and start_count <= _QUANTIZED_START_COUNT
            ):
                break  # the quantization error exceeds what the later stages would gain
        if not self.level_count:
            return min(results, key=lambda result: result[0])
        spacing = 2 * math.pi / self.level_count
        results = [self._quantize(start, spacing) for start in starts]
        return self._refine(min(results, key=lambda result: result[0])[1], spacing)

    def _quantize(self, variables: RealArray, spacing: float) -> tuple[float, RealArray]:
        """Fix the phases nearest to the grid first, so that the others can compensate."""
        scales, phases = self.scales.copy(), variables[self.offset :]
        free = np.arange(self.element_count)
        log2_exponent = _get_log2_exponent(spacing)
        while len(free):
            distances = np.abs(phases[free] / spacing - np.rint(phases[free] / spacing))
            count = max(len(free) // 4, 1 + self.element_count // 32)
            fixed, free = np.split(free[np.argsort(distances)], [count])
            phases[fixed] = self._round_phases(phases[fixed])
            scales[self.offset + fixed] = 0
            self._run_lbfgs(variables, scales, log2_exponent, 12)
        return self._search_neighbors(variables, spacing, log2_exponent), variables

    def _search_neighbors(self, variables: RealArray, spacing: float, log2_exponent: int) -> float:
        """Alternate the beams with single moves of a phase. Returns the objective."""
        for _ in range(10):
            objective = self._run_lbfgs(variables, self.beam_scales, log2_exponent, 12)
            self.iteration_count += 1
            if not sweep_phases(self.links, variables, spacing, log2_exponent):
                break
        return objective

    def _refine(self, variables: RealArray, spacing: float) -> tuple[float, RealArray]:
        """Run an iterated local search, since a coarse grid has many poor local optima."""
        first_exponent = _get_log2_exponent(spacing)
        objective = self._search_neighbors(variables, spacing, first_exponent)
        restart_count = min(_RESTART_WORK // self.links[2].size, _MAX_RESTARTS)
        for index in range(restart_count if spacing > 0.7 else 0):
            trial = variables.copy()
            moved = self.rng.integers(self.element_count, size=2 + index % 5)
            trial[self.offset + moved] += spacing * self.rng.choice((-1, 1), len(moved))
            self._run_lbfgs(trial, self.beam_scales, 1, 6)
            trial_objective = self._search_neighbors(trial, spacing, first_exponent)
            if trial_objective < objective:
                objective, variables = trial_objective, trial
        for log2_exponent in range(first_exponent + 2, 15, 2):
            objective = self._search_neighbors(variables, spacing, log2_exponent)
        variables[self.offset :] = self._round_phases(variables[self.offset :])
        return objective, variables


def _get_log2_exponent(spacing: float) -> int:
    """Return log₂ p for a grid of `spacing` radians. A coarser grid needs a smoother objective."""
    return min(2 + 2 * round(math.log2(2 * math.pi / spacing)), 14)
