"""Availability: exponential online and offline periods, within the time span of a path."""

from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from netsim.channel.mobility import MAX_CATCH_UP_STEPS
from netsim.config import Scenario
from netsim.config.device_arrays import get_device_array
from netsim.core.records import DeviceIds, Floats, Mask
from netsim.core.rng import draw_uniform
from netsim.core.state import Stateful
from netsim.core.units import MAX_TICK, NEVER, TICKS_PER_S


class AvailabilityModel(Stateful):
    """A two-state Markov process for each device, which starts in its stationary distribution.

    With `devices.offline_outside_trace`, a device is also offline outside `span_s` (2, K).
    """

    STATE_KEYS: ClassVar = {
        "online": "online_mask",
        "switches": "transition_count",
        "next_switch": "transition_tick",
    }

    def __init__(self, scenario: Scenario, span_s: Floats | None = None) -> None:
        self.seed = scenario.seed
        self.mean_online_ticks = get_device_array(scenario, "mean_online_s", np.inf) * TICKS_PER_S
        self.mean_offline_ticks = get_device_array(scenario, "mean_offline_s") * TICKS_PER_S
        self.mean_cycle_ticks = self.mean_online_ticks + self.mean_offline_ticks
        count = scenario.devices.count
        offline_probability = self.mean_offline_ticks / self.mean_cycle_ticks
        draw = draw_uniform(self.seed, "online", np.arange(count))
        self.online_mask = draw >= offline_probability
        self.transition_count = np.zeros(count, np.int64)
        self.transition_tick = np.full(count, NEVER)  # of the next one
        intermittent_ids = np.flatnonzero(np.isfinite(self.mean_online_ticks))
        self.transition_tick[intermittent_ids] = self._sample_sojourn_time(intermittent_ids)
        if span_s is None or not scenario.devices.offline_outside_trace:
            span_s = np.repeat([[0], [np.inf]], count, axis=1)
        span_ticks = np.rint(np.clip(span_s * TICKS_PER_S, 0, NEVER)).astype(np.int64)
        self.entry_tick, self.exit_tick = span_ticks

    def get_online_mask(self, tick: int) -> Mask:
        """Return (K,) the devices that are online at `tick`, to which the model has advanced."""
        return self.online_mask & (self.entry_tick <= tick) & (tick < self.exit_tick)

    def get_offline_tick(self, device_ids: DeviceIds) -> NDArray[np.int64]:
        """Return the tick at which each of the online `device_ids` goes offline, or NEVER."""
        return np.minimum(self.transition_tick[device_ids], self.exit_tick[device_ids])

    def predict_online_tick(self, device_ids: DeviceIds, tick: int) -> NDArray[np.int64]:
        """Return the earliest tick at which each can be online, or NEVER after its path ends."""
        return_tick = np.where(self.online_mask[device_ids], 0, self.transition_tick[device_ids])
        return_tick = np.maximum(return_tick, self.entry_tick[device_ids])
        can_return = np.maximum(return_tick, tick) < self.exit_tick[device_ids]
        return np.where(can_return, return_tick, NEVER)

    def advance_to(self, tick: int) -> None:
        due_ids = np.flatnonzero(self.transition_tick <= tick)
        if not len(due_ids):
            return
        horizon = np.minimum(MAX_CATCH_UP_STEPS / 2 * self.mean_cycle_ticks[due_ids], tick)
        earliest_tick = tick - horizon.astype(np.int64)
        self.transition_tick[due_ids] = np.maximum(self.transition_tick[due_ids], earliest_tick)
        while len(due_ids):
            self.online_mask[due_ids] ^= True
            self.transition_count[due_ids] += 1
            self.transition_tick[due_ids] += self._sample_sojourn_time(due_ids)
            due_ids = due_ids[self.transition_tick[due_ids] <= tick]

    def _sample_sojourn_time(self, device_ids: DeviceIds) -> NDArray[np.int64]:
        mean_ticks = np.where(
            self.online_mask[device_ids],
            self.mean_online_ticks[device_ids],
            self.mean_offline_ticks[device_ids],
        )
        draw = draw_uniform(self.seed, "spell", device_ids, self.transition_count[device_ids])
        return np.ceil(np.minimum(mean_ticks * -np.log(draw), MAX_TICK)).astype(np.int64)
