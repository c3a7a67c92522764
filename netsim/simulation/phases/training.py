"""Local training in simulated time: the devices' jobs, and the server's wait for them."""

import math
from collections.abc import Callable
from typing import cast

import numpy as np
import simpy
from numpy.typing import NDArray

from netsim.config import Scenario
from netsim.core.records import DeviceIds, Floats, Status
from netsim.core.rng import draw_uniform
from netsim.core.units import MAX_TICK, NEVER, seconds_to_ticks, ticks_to_seconds
from netsim.devices import processor
from netsim.devices.table import JOB_DTYPE, DeviceTable
from netsim.federated.clients import Clients, TrainingResults
from netsim.simulation.context import Process, RoundContext
from netsim.simulation.progress import HostTimer, Progress

# By the job's outcome. The energy meter records depletions.
END_EVENTS: dict[int, str] = {
    Status.WAITING: "train-end",
    Status.DIVERGED: "train-end",
    Status.LATE: "late",
    Status.LEFT: "leave",
}


class LocalTrainingPhase:
    """Only a device that is computing has a SimPy event."""

    def __init__(
        self,
        context: RoundContext,
        scenario: Scenario,
        devices: DeviceTable,
        clients: Clients,
        progress: Progress,
        timer: HostTimer,
        eligible_ids: DeviceIds,
        samples_slowdown: bool,
    ) -> None:
        """Resume the jobs in flight. Without `samples_slowdown`, jobs have the mean slowdown."""
        self.context, self.scenario, self.devices = context, scenario, devices
        self.clients, self.progress, self.timer = clients, progress, timer
        self.eligible_ids, self.samples_slowdown = eligible_ids, samples_slowdown
        self.spike_rates: list[float] = []  # of the jobs that started in this round
        self.started: list[tuple[DeviceIds, int, processor.ComputeDemand]] = []
        self.running_count = 0
        self.awaited_count: float = math.inf  # updates that the server still waits for
        self.ready_event = context.env.event()
        self._track_jobs(np.flatnonzero(devices.computing_mask))

    def start_jobs(self, device_ids: DeviceIds) -> None:
        """Train on the host at once, since the spikes decide how long a job takes."""
        context, devices, now = self.context, self.devices, self.context.now
        deadline_s = self.scenario.scheduling.deadline_s
        deadline_tick = context.start_tick + seconds_to_ticks(deadline_s) if deadline_s else NEVER
        offline_tick = devices.availability.get_offline_tick(device_ids)
        expired_mask = np.minimum(offline_tick, deadline_tick) <= now
        status = Status.LATE if deadline_tick <= now else Status.LEFT
        devices.release(device_ids[expired_mask], status)
        context.log_event(END_EVENTS[status], device_ids[expired_mask])
        device_ids, offline_tick = device_ids[~expired_mask], offline_tick[~expired_mask]
        if not len(device_ids):
            return

        step_counts = devices.settings["local_steps"][device_ids]
        with self.timer.measure("training"):
            results = self.clients.train(device_ids, step_counts, context.number)
        self.spike_rates += results.spike_rate[~np.isnan(results.spike_rate)].tolist()
        jobs, power_w = self._create_jobs(device_ids, results, deadline_tick)

        depletion_tick = devices.meter.predict_depletion_tick(device_ids, power_w)
        limit_tick = np.minimum(np.minimum(offline_tick, deadline_tick), depletion_tick)
        interrupted_mask = jobs["end_tick"] > limit_tick
        jobs["end_tick"] = np.minimum(jobs["end_tick"], limit_tick)
        jobs["offline_tick"] = offline_tick
        jobs["outcome"][interrupted_mask] = Status.LEFT
        jobs["outcome"][interrupted_mask & (limit_tick == deadline_tick)] = Status.LATE
        jobs["outcome"][jobs["end_tick"] == depletion_tick] = Status.DEAD
        devices.start_jobs(device_ids, jobs, power_w, now)
        context.log_event("train-start", device_ids)
        self._track_jobs(device_ids)

    def wait(
        self, selected_ids: DeviceIds, find_cutoff_tick: Callable[[], int]
    ) -> Process[DeviceIds]:
        """Wait as `aggregation.mode` says, and return the devices whose updates are due."""
        context, config = self.context, self.scenario.aggregation
        target_count = config.buffer_size if config.mode == "buffered" else math.inf
        if not (len(selected_ids) or self.running_count or len(self._collect_ready())):
            yield context.env.timeout(self._count_retry_ticks())
        elif config.mode == "periodic":
            yield from self._wait_until_ready(1)  # a period in which nothing arrives is no round
            earliest = max(context.now, self.progress.aggregation_tick + 1)
            period_ticks = seconds_to_ticks(config.period_s)
            yield context.env.timeout(earliest + -earliest % period_ticks - context.now)
            yield context.env.timeout(0)  # includes the jobs that end at this very tick
        else:
            if self.running_count and context.deadline_tick < NEVER:
                self._stop_jobs_at(max(find_cutoff_tick(), context.now))
            yield from self._wait_until_ready(target_count)
        self.progress.aggregation_tick = context.now
        ready = self._collect_ready()
        earliest_first = ready[np.argsort(self.devices.jobs["end_tick"][ready], kind="stable")]
        return np.sort(earliest_first[: int(min(target_count, len(ready)))])

    def get_started_jobs(
        self, device_ids: DeviceIds
    ) -> tuple[NDArray[np.int64], processor.ComputeDemand]:
        """Return the start ticks (n,) and the demand of the jobs that began in this round."""
        count = len(self.devices.device_ids)
        start_tick, values = np.zeros(count, np.int64), np.zeros((3, count))
        for started_ids, tick, demand in self.started:
            start_tick[started_ids] = tick
            values[:, started_ids] = demand.cycles, demand.switching_j, demand.memory_j
        return start_tick[device_ids], processor.ComputeDemand(*values[:, device_ids])

    def _create_jobs(
        self, device_ids: DeviceIds, results: TrainingResults, deadline_tick: int
    ) -> tuple[NDArray[np.void], Floats]:
        """Return the jobs (n,) as they would run uninterrupted, and their power in watts."""
        devices, now, count = self.devices, self.context.now, len(device_ids)
        exponential = np.ones(count)
        if self.samples_slowdown and devices.slowdown[device_ids].any():
            seed, number = self.scenario.seed, self.context.number
            exponential = -np.log(draw_uniform(seed, "slowdown", number, device_ids))
        slowdown_factor = 1 + devices.slowdown[device_ids] * exponential
        kind = devices.event_driven_mask[device_ids].astype(np.intp)
        operation_counts = results.operation_counts[np.arange(count), kind]
        frequency_ghz = devices.settings["frequency_ghz"][device_ids]
        duration_s, energy_j = np.empty((2, count))
        groups = devices.group[device_ids]
        for group in np.flatnonzero(np.bincount(groups)).tolist():
            mask, profile = groups == group, devices.profiles[group]
            demand = processor.compute_demand(
                profile, operation_counts[mask], slowdown_factor[mask]
            )
            self.started.append((device_ids[mask], now, demand))
            clock_ghz = frequency_ghz[mask]
            if np.isnan(clock_ghz).any():
                time_limit_s = ticks_to_seconds(deadline_tick - now)
                optimal_ghz = processor.find_least_energy_clock(
                    profile, demand, time_limit_s, devices.meter.idle_w[device_ids[mask]]
                )
                clock_ghz = frequency_ghz[mask] = np.where(
                    np.isnan(clock_ghz), optimal_ghz, clock_ghz
                )
            duration_s[mask] = processor.compute_duration_s(demand, clock_ghz)
            energy_j[mask] = processor.compute_energy_j(profile, demand, clock_ghz)
        seconds_to_ticks(duration_s.max())  # raises beyond the clock's range
        # At least one tick, since the energy is charged as a power.
        ticks = np.maximum(np.rint(duration_s * seconds_to_ticks(1)).astype(np.int64), 1)
        duration_s = ticks_to_seconds(ticks)

        jobs = np.zeros(count, JOB_DTYPE)
        jobs["model_version"], jobs["end_tick"] = self.progress.model_version, now + ticks
        jobs["outcome"] = np.where(results.finite_mask, Status.WAITING, Status.DIVERGED)
        jobs["frequency_ghz"] = frequency_ghz
        jobs["operations_per_s"] = operation_counts / duration_s[:, None]
        jobs["mean"], jobs["std"], jobs["norm"] = results.moments.T
        jobs["spike_rate"], jobs["loss"] = results.spike_rate, results.loss
        return jobs, energy_j / duration_s

    def _track_jobs(self, device_ids: DeviceIds) -> None:
        self.running_count += len(device_ids)
        self._schedule_ends(device_ids)

    def _schedule_ends(self, device_ids: DeviceIds) -> None:
        env, now = self.context.env, self.context.now
        end_ticks = self.devices.jobs["end_tick"][device_ids].tolist()
        for device, end_tick in zip(device_ids.tolist(), end_ticks, strict=True):
            env.timeout(end_tick - now, device).callbacks.append(self._end_job)

    def _stop_jobs_at(self, cutoff_tick: int) -> None:
        devices = self.devices
        late_ids = np.flatnonzero(devices.computing_mask & (devices.jobs["end_tick"] > cutoff_tick))
        devices.shorten_jobs(late_ids, cutoff_tick)
        self._schedule_ends(late_ids)

    def _end_job(self, event: simpy.Event) -> None:
        device = cast(int, event.value)
        if not self.devices.computing_mask[device]:  # it was stopped earlier
            return
        outcome = self.devices.finish_job(device)
        if outcome in END_EVENTS:
            self.context.log_event(END_EVENTS[outcome], device)
        self.running_count -= 1
        self.awaited_count -= outcome == Status.WAITING
        if (self.awaited_count <= 0 or not self.running_count) and not self.ready_event.triggered:
            self.ready_event.succeed()

    def _wait_until_ready(self, target_count: float) -> Process[None]:
        while self.running_count and len(ready := self._collect_ready()) < target_count:
            self.awaited_count = target_count - len(ready)
            self.ready_event = self.context.env.event()
            yield self.ready_event

    def _collect_ready(self) -> DeviceIds:
        """Release the waiting devices that can no longer report, and return the others."""
        devices, now = self.devices, self.context.now
        if not len(ready := np.flatnonzero(devices.waiting_mask)):
            return ready
        ready = devices.drop_depleted_devices(ready, now)
        devices.release(ready[~self.context.coverage_mask[ready]], Status.UNREACHABLE)
        devices.release(ready[devices.jobs["offline_tick"][ready] <= now], Status.LEFT)
        return ready[devices.waiting_mask[ready]]

    def _count_retry_ticks(self) -> int:
        """Return how long a round without devices lasts: until one returns, or `retry_s`.

        An absence of all devices could otherwise use up the run's rounds.
        """
        context = self.context
        return_ticks = self.devices.predict_return_tick(self.eligible_ids, context.now)
        return_tick = int(return_ticks.min(initial=NEVER))
        if context.now < return_tick < NEVER:
            return min(return_tick - context.now, MAX_TICK)
        return seconds_to_ticks(self.scenario.scheduling.retry_s)
