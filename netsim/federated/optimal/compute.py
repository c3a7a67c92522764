"""Local training's side of the allocation problem."""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from netsim.config.devices import HardwareProfile
from netsim.core.records import Floats, Mask
from netsim.devices import processor
from netsim.federated.optimal import kernels
from netsim.federated.optimal.problem import ComputeProblem


class ComputeSolver:
    """Clocks and energy as functions of the time by which training ends, from the first start."""

    def __init__(self, problem: ComputeProblem) -> None:
        self.problem, demand, index = problem, problem.demand, problem.profile_index
        gigacycles, self.is_fixed = demand.cycles / 1e9, ~np.isnan(problem.fixed_ghz)
        max_ghz = np.array([profile.range_ghz[1] for profile in problem.profiles])[index]
        self.max_ghz = np.where(self.is_fixed, problem.fixed_ghz, max_ghz)
        self.min_ghz = self.find_clocks(np.inf)
        self.min_end_s = problem.start_s + gigacycles / self.max_ghz  # (n,)
        self.min_s = float(self.min_end_s.max())
        self.max_s = float((problem.start_s + gigacycles / self.min_ghz).max())
        static_w = np.array([profile.static_power_w for profile in problem.profiles])[index]
        knots_ghz, intercepts, slopes = _tabulate_voltages(tuple(problem.profiles))
        self.table = kernels.ComputeTable(
            gigacycles,
            demand.switching_j,
            static_w - problem.idle_w,
            problem.start_s,
            self.min_ghz,
            index,
            knots_ghz,
            intercepts,
            slopes,
        )

    def find_clocks(self, end_s: float) -> Floats:
        """Return the clocks (n,) of least energy that finish by `end_s`."""
        problem, frequency_ghz = self.problem, self.max_ghz.copy()
        for profile, mask, demand in self._iter_groups(~self.is_fixed):
            frequency_ghz[mask] = processor.find_least_energy_clock(
                profile, demand, end_s - problem.start_s[mask], problem.idle_w[mask]
            )
        return frequency_ghz

    def clip_clocks(self, end_s: float) -> Floats:
        """Return the lowest clocks (n,) that finish by `end_s`, but not below `min_ghz`."""
        required_ghz = self.table.gigacycles / np.maximum(end_s - self.problem.start_s, 1e-300)
        return np.minimum(np.maximum(required_ghz, self.min_ghz), self.max_ghz)

    def compute_energy_j(self, frequency_ghz: Floats) -> Floats:
        """Return each device's energy (n,), less what it would have drawn idle."""
        energy_j = -self.problem.idle_w * self.table.gigacycles / frequency_ghz
        for profile, mask, demand in self._iter_groups(np.ones_like(self.is_fixed)):
            energy_j[mask] += processor.compute_energy_j(profile, demand, frequency_ghz[mask])
        return energy_j

    def minimize(self, low_s: float, high_s: float, lines: Floats) -> tuple[float, float]:
        """See `kernels.minimize_compute_cost`."""
        return kernels.minimize_compute_cost(self.table, low_s, max(high_s, low_s), lines)

    def _iter_groups(
        self, selected: Mask
    ) -> Iterator[tuple[HardwareProfile, Mask, processor.ComputeDemand]]:
        problem, demand = self.problem, self.problem.demand
        for index in np.flatnonzero(np.bincount(problem.profile_index[selected])).tolist():
            mask = selected & (problem.profile_index == index)
            parts = (demand.cycles[mask], demand.switching_j[mask], demand.memory_j[mask])
            yield problem.profiles[index], mask, processor.ComputeDemand(*parts)


@lru_cache(maxsize=16)
def _tabulate_voltages(profiles: tuple[HardwareProfile, ...]) -> tuple[Floats, Floats, Floats]:
    """Return the knots, intercepts and slopes, (profiles, knots) each, of the voltage ratios."""
    count = max(len(profile.operating_points) for profile in profiles) + 1
    knots_ghz = np.full((len(profiles), count), np.inf)
    intercepts, slopes = np.zeros((2, len(profiles), count))
    for row, profile in enumerate(profiles):
        clocks_ghz = np.array([clock for clock, _ in profile.operating_points])
        ratios, last = processor.compute_voltage_ratio(profile, clocks_ghz), len(clocks_ghz)
        knots_ghz[row, :last] = clocks_ghz
        slopes[row, 1:last] = np.diff(ratios) / np.diff(clocks_ghz)
        intercepts[row, :last] = ratios - slopes[row, :last] * clocks_ghz
        intercepts[row, last:] = ratios[-1]
    return knots_ghz, intercepts, slopes
