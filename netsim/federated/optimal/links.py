"""The digital uplink's side of the allocation problem."""

import math
from collections.abc import Callable

import numpy as np
from scipy.optimize import brentq

from netsim.core.records import Floats
from netsim.federated.optimal import kernels
from netsim.federated.optimal.problem import LinkProblem, LinkSolution

TOLERANCE = 1e-7  # relative, of times and prices
MAX_LOG_SPAN = 200
MAX_DURATION_STEPS = 60  # of 30% each: up to 7 million times the shortest upload


class LinkSolver:
    """One cell's least upload energy, as a function of the upload's duration."""

    def __init__(self, problem: LinkProblem) -> None:
        self.problem, count = problem, len(problem.size_s)
        self.max_rates, self.values = np.empty(count), np.ones((3, count))
        self.unlimited_j = np.full(count, np.inf)
        self.price = float(problem.max_w.mean() * problem.size_s.mean() / problem.channel_count)
        self.lower_bound_s = (
            float(np.sum(problem.size_s / problem.max_rate)) / problem.channel_count
        )
        self.min_s = self.find_min_duration(self.unlimited_j)
        self.lower_bound_s = max(self.lower_bound_s, self.min_s / (1 + 2 * TOLERANCE))

    def find_min_duration(self, budget_j: Floats) -> float:
        """Return the shortest upload in which each device spends at most `budget_j`, or inf."""
        problem = self.problem

        def compute_excess(end_s: float) -> float:
            return min(kernels.find_max_rates(problem, end_s, budget_j, self.max_rates), 1e9) - 1

        if (problem.unit_w * problem.size_s >= budget_j).any():  # the energy as the rate tends to 0
            return math.inf
        low_s = self.lower_bound_s
        # The load falls with the duration, until circuit energy exhausts a budget.
        for step in range(MAX_DURATION_STEPS):
            high_s = low_s * (1 + 2 * TOLERANCE if step == 0 else 1.3)
            if compute_excess(high_s) <= 0:
                end_s = (
                    brentq(compute_excess, low_s, high_s, xtol=1e-300, rtol=1e-9)
                    if step
                    else high_s
                )
                return end_s * (1 + TOLERANCE)
            low_s = high_s
        return math.inf

    def solve(self, end_s: float) -> tuple[float, float]:
        """Return the least energy within `end_s`, and the watts that one more second saves."""
        problem, last = self.problem, (1.0, 0.0)
        kernels.find_max_rates(problem, end_s, self.unlimited_j, self.max_rates)

        def compute_excess(price: float) -> float:
            nonlocal last
            last = kernels.respond_to_price(problem, end_s, price, self.max_rates, self.values)
            return math.log(last[0])

        # The price of a channel, at which the devices ask for exactly the band.
        if (price := find_root(compute_excess, self.price, 0.0)) > 0:
            self.price = price
        compute_excess(price)
        return float(self.values[2].sum()), last[1]

    def get_solution(self) -> LinkSolution:
        """Return the result of the latest `solve`."""
        return LinkSolution(*self.values.copy())

    def solve_fastest(self, end_s: float, budget_j: Floats) -> LinkSolution:
        """Return the highest rates that `budget_j` allows, spread over `end_s`."""
        problem, rates = self.problem, np.empty_like(self.max_rates)
        kernels.find_max_rates(problem, end_s, budget_j, rates)
        return LinkSolution(rates, problem.size_s / rates / end_s, np.full(len(rates), np.nan))


def find_root(function: Callable[[float], float], start: float, lowest: float) -> float:
    """Return where the decreasing `function` is 0, searching from `start` > 0 down to `lowest`.

    The result is `lowest` if the function is not positive there.
    """
    known: dict[float, float] = {}

    def evaluate(log_x: float) -> float:
        if log_x not in known:
            known[log_x] = function(math.exp(log_x))
        return known[log_x]

    near, floor = math.log(start), math.log(lowest) if lowest else -math.inf
    step = 0.5 if evaluate(near) > 0 else -0.5
    while abs(step) < MAX_LOG_SPAN:
        far = max(near + step, floor)
        if (evaluate(far) > 0) != (step > 0):
            return math.exp(brentq(evaluate, near, far, xtol=TOLERANCE))
        if far == floor or (step == -2 and function(lowest) <= 0):
            break
        near, step = far, 2 * step
    return math.exp(near) if step > 0 else lowest
