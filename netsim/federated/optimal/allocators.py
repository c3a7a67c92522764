"""The optimal allocators. Each solves the continuous problem, then rounds and checks it."""

import math
from abc import ABC, abstractmethod
from bisect import bisect_left
from dataclasses import replace

import numpy as np

from netsim.core.records import Floats
from netsim.errors import InputError
from netsim.federated.allocation import Allocation, Allocator, take_devices
from netsim.federated.forecast import Forecast
from netsim.federated.optimal.formulation import Formulation
from netsim.federated.view import View

SPIKE_RATE_MARGIN = 1.15  # event-driven work is known in advance only to about this factor
MAX_ATTEMPTS = 8


class OptimalAllocator(Allocator, ABC):
    """Sets the clock, power limit and bandwidth that the scheduler has left unset."""

    needs_channels = True

    def allocate(self, view: View, allocation: Allocation) -> Allocation:
        allocation = take_devices(allocation, np.argsort(np.asarray(allocation.devices)))
        return self.optimize(view, self.formulate(view, allocation))

    @abstractmethod
    def optimize(self, view: View, problem: Formulation) -> Allocation: ...

    def formulate(self, view: View, allocation: Allocation) -> Formulation:
        device_ids = np.asarray(allocation.devices)
        fastest = replace(allocation, frequency_ghz=view.max_frequency_ghz[device_ids])
        forecast = view.predictor.forecast(fastest)
        if forecast.uplink.resource_model is None:
            raise InputError(
                "scheduling.allocator: the optimal allocators support AirComp, OFDMA, TDMA and "
                f"the ideal uplink, not uplink.scheme = {forecast.radio.scenario.uplink.scheme}"
            )
        return Formulation(allocation, forecast, self.compute_cycle_factor(forecast, device_ids))

    def compute_cycle_factor(self, forecast: Forecast, device_ids: np.ndarray) -> Floats:
        return np.ones(len(device_ids))


class MinEnergyAllocator(OptimalAllocator):
    """Minimizes the devices' energy within `scheduling.round_deadline_s`.

    Devices that cannot meet it at full speed are not selected, unless none can.
    """

    def __init__(self, slowdown_quantile: float = 0.95) -> None:
        if not 0 < slowdown_quantile < 1:
            raise ValueError("slowdown_quantile must be between 0 and 1")
        self.slowdown_quantile = slowdown_quantile

    def compute_cycle_factor(self, forecast: Forecast, device_ids: np.ndarray) -> Floats:
        mean = forecast.devices.slowdown[device_ids]
        factor = (1 - mean * math.log1p(-self.slowdown_quantile)) / (1 + mean)
        is_uncertain = forecast.devices.event_driven_mask[device_ids]
        is_uncertain = is_uncertain & forecast.radio.scenario.training.enabled
        return factor * np.where(is_uncertain, SPIKE_RATE_MARGIN, 1)

    def get_time_price_w(self, problem: Formulation) -> float:
        """Return what each second of the round costs, beyond the devices' activities."""
        return problem.idle_w

    def optimize(self, view: View, problem: Formulation) -> Allocation:
        if self._compute_slack_s(view, problem, problem.forecast) < 0:
            problem = self._drop_slowest(view, problem)
        compute, deadline_s = problem.solver.compute, view.round_deadline_s or math.inf
        total_s = deadline_s - problem.overhead_s - problem.forecast.margin_s
        feasible = [self._fit_clocks(view, problem, problem.allocation, problem.forecast)]
        for _ in range(MAX_ATTEMPTS):
            solution = problem.solver.minimize_energy(total_s, self.get_time_price_w(problem))
            shortfall_s = math.inf
            for candidate in problem.list_allocations(solution):
                forecast = view.predictor.forecast(candidate)
                slack_s = self._compute_slack_s(view, problem, forecast)
                shortfall_s = min(shortfall_s, -slack_s)
                if slack_s >= 0:
                    feasible.append(self._fit_clocks(view, problem, candidate, forecast))
            if shortfall_s <= 0 or not problem.requests:
                break
            # Rounding lengthened the upload beyond what the fastest clocks can make up for.
            total_s = compute.min_s + solution.upload_s - 1.5 * shortfall_s
        return min(feasible, key=lambda pair: pair[0])[1]

    def _compute_slack_s(self, view: View, problem: Formulation, forecast: Forecast) -> float:
        """Return the time left for training beyond the least, given the forecast's upload."""
        end_s = (view.round_deadline_s or math.inf) - forecast.tail_s - forecast.margin_s
        end_s = min(end_s, view.deadline_s or math.inf) - 1e-8  # ticks are rounded
        return end_s - problem.first_start_s - problem.solver.compute.min_s

    def _fit_clocks(
        self, view: View, problem: Formulation, allocation: Allocation, forecast: Forecast
    ) -> tuple[float, Allocation]:
        """Return the cost and the allocation with the best clocks, given the forecast's upload."""
        compute, price_w = problem.solver.compute, self.get_time_price_w(problem)
        line = np.array([[0, 0, price_w]])
        high_s = min(compute.min_s + self._compute_slack_s(view, problem, forecast), compute.max_s)
        end_s = compute.minimize(compute.min_s, high_s, line)[0]
        frequency_ghz, cost = compute.find_clocks(end_s), forecast.cost
        time_j = price_w * (end_s + forecast.tail_s)
        radio_j = cost.upload_j + cost.control_j - compute.problem.idle_w * cost.upload_s
        energy_j = compute.compute_energy_j(frequency_ghz).sum() + radio_j.sum() + time_j
        return energy_j, replace(allocation, frequency_ghz=frequency_ghz)

    def _drop_slowest(self, view: View, problem: Formulation) -> Formulation:
        """Return the problem of the most devices, fastest first, that can meet the deadline."""
        duration_s = problem.solver.compute.min_end_s + problem.forecast.cost.upload_s
        order = np.argsort(duration_s, kind="stable")

        def formulate_fastest(count: int) -> Formulation:
            return self.formulate(view, take_devices(problem.allocation, np.sort(order[:count])))

        def is_late(count: int) -> bool:
            subset = formulate_fastest(count)
            return self._compute_slack_s(view, subset, subset.forecast) < 0

        count = bisect_left(range(1, len(order)), True, key=is_late)
        return formulate_fastest(count) if count else problem


class WeightedAllocator(MinEnergyAllocator):
    """Minimizes the devices' energy + `scheduling.time_weight_w` × latency, within any deadline."""

    def compute_cycle_factor(self, forecast: Forecast, device_ids: np.ndarray) -> Floats:
        config = forecast.radio.scenario.scheduling
        if config.deadline_s or config.round_deadline_s:
            return super().compute_cycle_factor(forecast, device_ids)
        return np.ones(len(device_ids))

    def get_time_price_w(self, problem: Formulation) -> float:
        return problem.idle_w + problem.forecast.radio.scenario.scheduling.time_weight_w


class MinLatencyAllocator(OptimalAllocator):
    """Minimizes the round's latency, with each device within a fraction of its battery.

    Devices whose budget does not cover the round at its least energy are not selected, unless
    that leaves none.
    """

    def __init__(self, battery_fraction: float = 1.0) -> None:
        if not 0 < battery_fraction <= 1:
            raise ValueError("battery_fraction must be over 0, and at most 1")
        self.battery_fraction = battery_fraction

    def optimize(self, view: View, problem: Formulation) -> Allocation:
        limit_j = self.battery_fraction * view.battery_j[problem.device_ids]
        if best := self._find_fastest(view, problem, limit_j):
            return best
        min_energy = problem.list_allocations(problem.solver.minimize_weighted(problem.idle_w))[0]
        excess = _count_required_j(view, min_energy, view.predictor.forecast(min_energy)) / limit_j
        if (excess <= 1).all() or len(excess) == 1:
            return min_energy
        # Each one that leaves shortens the round for the rest, so only the worst go at a time.
        kept = np.argsort(-excess, kind="stable")[(np.count_nonzero(excess > 1) + 1) // 2 :]
        remaining = take_devices(problem.allocation, np.sort(kept))
        return self.optimize(view, self.formulate(view, remaining))

    def _find_fastest(self, view: View, problem: Formulation, limit_j: Floats) -> Allocation | None:
        cost, idle_w = problem.forecast.cost, problem.solver.compute.problem.idle_w
        # The solver accounts for computing and a digital upload. The forecast gives the rest.
        reserve_j = cost.total_j - cost.compute_j + idle_w * cost.compute_s
        if problem.requests:
            reserve_j = reserve_j - cost.upload_j - cost.control_j + idle_w * cost.upload_s
        for attempt in range(MAX_ATTEMPTS):
            solution = problem.solver.minimize_latency(limit_j - reserve_j, problem.cell_indices)
            if solution is None:
                return None
            candidates = problem.list_allocations(solution)
            candidates.append(replace(problem.allocation, frequency_ghz=solution.frequency_ghz))
            forecasts = [view.predictor.forecast(candidate) for candidate in candidates]
            excess_j = [
                _count_required_j(view, *pair) - limit_j
                for pair in zip(candidates, forecasts, strict=True)
            ]
            ranked = [
                (forecast.cost.latency_s, forecast.cost.energy_j, index)
                for index, forecast in enumerate(forecasts)
                if (excess_j[index] <= 0).all()
            ]
            if ranked:
                return candidates[min(ranked)[2]]
            closest_j = min(excess_j, key=lambda values: (values / limit_j).max())
            reserve_j = reserve_j + np.maximum(closest_j, 0) * (1.05 + attempt / 2)
        return None


def _count_required_j(view: View, allocation: Allocation, forecast: Forecast) -> Floats:
    """Return the energy (n,) that each device must hold: the server admits at the power limit."""
    device_ids, cost, devices = np.asarray(allocation.devices), forecast.cost, forecast.devices
    limit_w = devices.compute_tx_power_w(device_ids, devices.power_limit_w[device_ids])
    return (cost.total_j - cost.upload_j + limit_w * cost.upload_s) * (1 + 1e-6)
