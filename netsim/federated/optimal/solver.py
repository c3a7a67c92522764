"""The three objectives over continuous clocks, rates and widths.

A round trains for `compute_s` and then uploads for `upload_s`. Given those, the devices' clocks
and the cells' links are independent, so each objective is a search over the two durations.
"""

import math
from collections.abc import Sequence

import numpy as np
from scipy.optimize import minimize_scalar

from netsim.core.records import Floats
from netsim.federated.optimal.compute import ComputeSolver
from netsim.federated.optimal.links import LinkSolver, find_root
from netsim.federated.optimal.problem import ComputeProblem, LinkProblem, Solution

ENERGY_TOLERANCE = 1e-6  # relative
MAX_CUTS = 60


class Solver:
    """With no `links`, the upload takes a time that no decision changes, and counts as 0 s."""

    def __init__(self, compute: ComputeProblem, links: Sequence[LinkProblem]) -> None:
        self.compute, self.links = ComputeSolver(compute), [LinkSolver(link) for link in links]
        self.min_upload_s = max((link.min_s for link in self.links), default=0.0)

    def minimize_weighted(self, time_weight_w: float) -> Solution:
        """Minimize energy + `time_weight_w` × (compute_s + upload_s)."""
        compute, upload_s = self.compute, self.min_upload_s
        line = np.array([[0, 0, time_weight_w]], float)
        compute_s = compute.minimize(compute.min_s, compute.max_s, line)[0]
        if self.links:

            def compute_excess(end_s: float) -> float:
                return math.log((self._solve_links(end_s)[1] + 1e-30) / (time_weight_w + 2e-30))

            upload_s = find_root(compute_excess, 1.5 * upload_s, upload_s)
        return self._build_solution(compute_s, upload_s)

    def minimize_energy(self, total_s: float, time_price_w: float) -> Solution:
        """Minimize energy + `time_price_w` × duration, within `total_s`, or else the duration."""
        compute = self.compute
        if total_s <= compute.min_s + self.min_upload_s:
            return self._build_solution(compute.min_s, self.min_upload_s)
        if time_price_w > 0 or not self.links:
            solution = self.minimize_weighted(time_price_w)
            if solution.compute_s + solution.upload_s <= total_s:
                return solution
        high_s = total_s - self.min_upload_s
        if not self.links:
            line = np.array([[0, 0, time_price_w]], float)
            return self._build_solution(compute.minimize(compute.min_s, high_s, line)[0], 0.0)

        # Kelley's method. Upload energy is convex in its duration, so its tangents bound it from
        # below, and the search over the compute time needs no convexity.
        lines, compute_s, best = [], (compute.min_s + high_s) / 2, (math.inf, 0.0)
        for _ in range(MAX_CUTS):
            upload_j, price_w = self._solve_links(total_s - compute_s)
            lines.append((compute_s, upload_j, price_w))
            value_j = compute.minimize(compute_s, compute_s, np.array(lines[-1:]))[1]
            best = min(best, (value_j, compute_s))
            compute_s, bound_j = compute.minimize(compute.min_s, high_s, np.array(lines))
            if best[0] - bound_j <= ENERGY_TOLERANCE * abs(best[0]):
                break
        return self._build_solution(best[1], total_s - best[1])

    def minimize_latency(
        self, budget_j: Floats, cell_indices: Sequence[np.ndarray]
    ) -> Solution | None:
        """Minimize the duration, with each device within `budget_j` (n,). None if it cannot be.

        `cell_indices` holds the devices of each link problem.
        """
        compute = self.compute

        def split_budget(compute_s: float) -> list[Floats] | None:
            left_j = budget_j - compute.compute_energy_j(compute.clip_clocks(compute_s))
            return [left_j[index] for index in cell_indices] if (left_j >= 0).all() else None

        def find_upload_s(compute_s: float) -> float:
            if (budgets := split_budget(compute_s)) is None:
                return math.inf
            return max(
                map(LinkSolver.find_min_duration, self.links, budgets, strict=True), default=0.0
            )

        low_s, high_s = compute.min_s, compute.max_s
        if find_upload_s(high_s) == math.inf:
            return None
        if find_upload_s(low_s) == math.inf:  # bisect for the earliest end within the budgets
            infeasible_s, low_s = low_s, high_s
            while low_s - infeasible_s > 1e-7 * low_s:
                middle_s = (infeasible_s + low_s) / 2
                if find_upload_s(middle_s) < math.inf:
                    low_s = middle_s
                else:
                    infeasible_s = middle_s
        compute_s, upload_s = low_s, find_upload_s(low_s)
        high_s = min(high_s, low_s + upload_s - self.min_upload_s)
        if high_s > low_s * (1 + 1e-6):  # slower clocks leave more energy for a faster upload
            result = minimize_scalar(
                lambda end_s: end_s + min(find_upload_s(end_s), 1e12),
                bounds=(low_s, high_s),
                options={"xatol": 1e-7 * low_s},
            )
            if result.fun < compute_s + upload_s:
                compute_s, upload_s = result.x, find_upload_s(result.x)
        budgets = zip(self.links, split_budget(compute_s) or (), strict=True)
        links = [
            link.solve_fastest(link.find_min_duration(left_j), left_j) for link, left_j in budgets
        ]
        return Solution(compute_s, upload_s, compute.clip_clocks(compute_s), links)

    def _solve_links(self, end_s: float) -> tuple[float, float]:
        energies_j, prices_w = zip(*(link.solve(end_s) for link in self.links), strict=True)
        return sum(energies_j), sum(prices_w)

    def _build_solution(self, compute_s: float, upload_s: float) -> Solution:
        if self.links:
            self._solve_links(upload_s)
        links = [link.get_solution() for link in self.links]
        return Solution(compute_s, upload_s, self.compute.clip_clocks(compute_s), links)
