"""The scenario's beamformer, and the simulated delay that each design is charged."""

import copy
import importlib
import math
from functools import partial
from pathlib import PurePath
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from netsim.config import Scenario
from netsim.config.radio import MIN_MSE_METHODS
from netsim.core.plugins import is_plugin
from netsim.core.records import Floats, Mask
from netsim.core.registry import Component
from netsim.errors import InputError
from netsim.link.uplink import Design

if TYPE_CHECKING:
    from netsim.beamforming import Beam

KEY = "uplink.beamformer"
SELECTION = "selection"
# A node or iteration takes a + b·K·n + c·n³ seconds, with n = min(K, N): round figures for one
# core, which `analysis/benchmarks/beamforming.py delay` checks. SDR is charged its fastest solver.
RELAXATION_COEFFICIENTS_S = (4e-3, 2.5e-5, 1e-6)
STEP_COEFFICIENTS_S = {
    "bnb": (3e-6, 0.0, 3e-10),
    "bnb-textbook": (2e-5, 1e-9, 0.0),
    "sca": (1e-5, 6e-9, 0.0),
    "matched-filter": (0.0, 8e-8, 0.0),
    "min-mse": (5e-6, 0.0, 3e-10),
    "alternating": (1e-6, 2e-8, 0.0),
    SELECTION: (8e-6, 0.0, 3e-10),
}
START_S_PER_DEVICE = {"min-mse": 1e-5, SELECTION: 7e-5}  # the local search before the first node


def estimate_step_s(method: str, device_count: int, antennas: int) -> float:
    """Return the delay of one node or iteration. Other methods are charged one relaxation."""
    a, b, c = STEP_COEFFICIENTS_S.get(method, RELAXATION_COEFFICIENTS_S)
    n = min(device_count, antennas)
    return a + b * device_count * n + c * n**3


class Beamformer:
    def __init__(self, scenario: Scenario, preload: bool = False) -> None:
        """With `preload`, import the solver now, so that thread limits apply to its libraries."""
        self.config = config = scenario.uplink
        self.name, self.component = str(config.beamformer), None
        if is_plugin(config.beamformer):
            self.component = Component(KEY, config.beamformer, config.beamformer_options)
            self.name = PurePath(self.name).name
        if preload:
            importlib.import_module("netsim.beamforming")

    def with_component(self, component: Component) -> Self:
        beamformer = copy.copy(self)
        beamformer.component = component
        return beamformer

    def design(
        self,
        effective: NDArray[np.complex128],
        sending: Mask,
        seed: int,
        budget_s: float,
        targets: Floats | None = None,
    ) -> tuple[NDArray[np.complex128], list[Design]]:
        """Return a beam (B, N) for each block's channels (B, n, N) that are `sending` (B, n).

        An iterative method stops early if the B designs would take longer than `budget_s`. With
        `targets` φ (B, n), it minimizes ‖m‖² + Σ max(0, φ_k − |h_kᴴm|)² instead of zero forcing.
        """
        config, antennas = self.config, effective.shape[2]
        beams, designs = np.zeros((len(effective), antennas), np.complex128), []
        counts = sending.sum(axis=1)
        for count in np.unique(counts[counts > 0]).tolist():
            blocks = np.flatnonzero(counts == count)
            problems = effective[blocks][sending[blocks]].reshape(len(blocks), count, -1)
            name, solve, fixed_s = (
                self.name,
                partial(self._solve, problems, seed),
                config.design_fixed_s,
            )
            if targets is not None:
                weights = targets[blocks][sending[blocks]].reshape(len(blocks), count)
                name, solve = config.power_control, partial(self._solve_min_mse, problems, weights)
            step_s = config.design_step_s
            if step_s is None:
                step_s = estimate_step_s(name, count, antennas)
                fixed_s += START_S_PER_DEVICE.get(name, 0) * count
            solutions = solve(config.max_nodes)
            if math.isfinite(budget_s) and step_s:
                max_nodes = max(int((budget_s / len(effective) - fixed_s) / step_s), 1)
                if any(beam.nodes > max_nodes for beam, _ in solutions):
                    solutions = solve(max_nodes)
            for block, (beam, delay_s) in zip(blocks.tolist(), solutions, strict=True):
                beams[block] = beam.m
                result = (beam.value, beam.lower_bound, beam.certified, beam.nodes, beam.hit_limit)
                if delay_s is None:
                    delay_s = fixed_s + step_s * beam.nodes
                designs.append(Design(block, name, count, *result, delay_s))
        return beams, sorted(designs, key=lambda design: design.block)

    def select(
        self, effective: NDArray[np.complex128], max_value: float, budget_s: float
    ) -> tuple[Mask, Design]:
        """Return the most devices (n,) that have a beam of ‖m‖² ≤ `max_value` in every block.

        Each block of `effective` (B, n, N) selects among the devices that the earlier ones kept.
        A larger set may meet the limit in the mean over the blocks, so that proves nothing.
        """
        from netsim.beamforming import solve_selection

        config, (block_count, count, antennas) = self.config, effective.shape
        fixed_s, step_s, max_nodes = config.design_fixed_s, config.design_step_s, config.max_nodes
        if step_s is None:
            step_s = estimate_step_s(SELECTION, count, antennas)
            fixed_s += START_S_PER_DEVICE[SELECTION] * count
        budget_nodes = (budget_s / block_count - fixed_s) / step_s if step_s else math.inf
        indices, results = np.arange(count), []
        for h in effective:
            result = solve_selection(h[indices], max_value, max_nodes=max_nodes)
            if result.nodes > budget_nodes:
                result = solve_selection(h[indices], max_value, max_nodes=max(int(budget_nodes), 1))
            results.append(result)
            if not len(indices := indices[result.devices]):
                break
        node_count = sum(result.nodes for result in results)
        return np.isin(np.arange(count), indices), Design(
            block=0,
            method=SELECTION,
            devices=len(indices),
            value=max(result.value for result in results),
            lower_bound=np.nan,
            certified=len(indices) == (results[0].upper_bound if block_count == 1 else count),
            nodes=node_count,
            hit_limit=not all(result.certified for result in results),
            delay_s=fixed_s * len(results) + step_s * node_count,
        )

    def _solve_min_mse(
        self, problems: NDArray[np.complex128], weights: Floats, max_nodes: int | None
    ) -> list[tuple[Beam, float | None]]:
        from netsim.beamforming import solve_min_mse

        method = MIN_MSE_METHODS[self.config.power_control]
        solve = partial(solve_min_mse, method=method, gap=self.config.gap, max_nodes=max_nodes)
        return [(solve(h, weights=phi), None) for h, phi in zip(problems, weights, strict=True)]

    def _solve(
        self, problems: NDArray[np.complex128], seed: int, max_nodes: int | None
    ) -> list[tuple[Beam, float | None]]:
        """Return each problem's beam, and the delay that a plug-in reported for it."""
        from netsim.beamforming import solve_many

        component, reported_s = self.component, []
        options: dict[str, Any] = {"method": self.name, **self.config.beamformer_options}
        if component is not None:

            def call_plugin(h: NDArray[np.complex128]) -> NDArray[np.complex128]:
                direction = component(h)
                reported_s.append(validate_delay(component))
                return direction

            call_plugin.__name__ = self.name
            options = {"method": call_plugin, "threads": 1}  # it may keep state between calls
        try:
            beams = solve_many(
                problems, seed=seed, gap=self.config.gap, max_nodes=max_nodes, **options
            )
        except InputError as error:
            raise InputError(f"{KEY}: {str(error).removeprefix(f'{KEY}: ')}") from error
        return list(zip(beams, reported_s or [None] * len(beams), strict=True))


def validate_delay(component: Component) -> float | None:
    """Return the `delay_s` that a plug-in reports, if it does."""
    delay_s = component.get_attribute("delay_s")
    if delay_s is None or (isinstance(delay_s, int | float) and 0 <= delay_s <= 1e6):
        return delay_s
    name = PurePath(component.name).name
    raise InputError(f"{component.key}: {name} has delay_s={delay_s!r}; expected 0 to 1e6 seconds")
