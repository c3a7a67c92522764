"""Energy use of every device. Power is piecewise constant, so its integral is exact."""

from enum import IntEnum
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from netsim.core.records import DeviceIds, Floats
from netsim.core.state import Stateful
from netsim.core.units import NEVER, ticks_to_seconds

type Ticks = NDArray[np.int64]
TICK_S = ticks_to_seconds(1)


class Activity(IntEnum):
    """A device does one of these at a time. Checkpoints store the values."""

    COMPUTE = 0
    TX = 1
    RX = 2
    IDLE = 3


class EnergyMeter(Stateful):
    """Battery levels and energy counters, (K,) each.

    A device's energy is integrated only on demand, so an idle device costs no events.
    """

    STATE_KEYS: ClassVar = {
        "level_j": "level_j",
        "alive": "alive_mask",
        "settled": "integrated_tick",
        "activity": "activity",
        "power_w": "power_w",
        "until": "end_tick",
        "total_j": "total_j",
    }

    def __init__(self, capacity_j: Floats, idle_w: Floats, harvest_w: Floats) -> None:
        count = len(capacity_j)
        self.capacity_j = capacity_j  # inf: unlimited
        self.idle_w = idle_w
        self.harvest_w = np.where(np.isfinite(capacity_j), harvest_w, 0)
        self.harvests = bool(self.harvest_w.any())
        self.level_j = capacity_j.copy()
        self.alive_mask = np.ones(count, bool)
        self.total_j = np.zeros(count)  # in all finished rounds
        self.integrated_tick = np.zeros(count, np.int64)
        self.activity = np.full(count, Activity.IDLE, np.int8)
        self.power_w = np.zeros(count)  # of the activity
        self.end_tick = np.zeros(count, np.int64)  # of the activity, after which the device idles
        self.reset_round_counters()

    def reset_round_counters(self) -> None:
        count = len(self.alive_mask)
        self.spent_j = np.zeros((len(Activity), count))
        self.harvested_j, self.control_j, self.compute_s = np.zeros((3, count))
        self.signaling_mask = np.zeros(count, bool)  # whether the activity counts in `control_j`
        self.depletions: list[tuple[Ticks, DeviceIds]] = []

    def remove_limits(self) -> None:
        """In a copy for prediction, make every battery unlimited."""
        self.capacity_j, self.level_j = np.full((2, len(self.level_j)), np.inf)
        self.harvest_w = np.zeros_like(self.harvest_w)

    def start_activity(
        self,
        device_ids: DeviceIds,
        activity: Activity,
        power_w: ArrayLike,
        start_tick: Ticks | int,
        end_tick: ArrayLike,
        is_signaling: bool = False,
    ) -> None:
        """Make `device_ids` draw `power_w` from `start_tick` to `end_tick`."""
        self.advance_to(device_ids, start_tick)
        self.activity[device_ids] = activity
        self.power_w[device_ids] = power_w
        self.end_tick[device_ids] = end_tick
        self.signaling_mask[device_ids] = is_signaling

    def advance_to(self, device_ids: DeviceIds, end_tick: Ticks | int) -> None:
        """Integrate the energy use of `device_ids` up to `end_tick`, and record depletions."""
        start_tick = self.integrated_tick[device_ids]
        if not np.count_nonzero(start_tick != end_tick):
            return
        stop_tick = np.minimum(np.maximum(self.end_tick[device_ids], start_tick), end_tick)
        if np.count_nonzero(active_ticks := stop_tick - start_tick):
            activity, power_w = self.activity[device_ids], self.power_w[device_ids]
            spent_j, powered_s = self._integrate(device_ids, power_w, active_ticks, stop_tick)
            self.spent_j[activity, device_ids] += spent_j
            self.control_j[device_ids] += spent_j * self.signaling_mask[device_ids]
            self.compute_s[device_ids] += powered_s * (activity == Activity.COMPUTE.value)
        if np.count_nonzero(idle_ticks := end_tick - stop_tick):
            spent_j, _ = self._integrate(device_ids, self.idle_w[device_ids], idle_ticks, end_tick)
            self.spent_j[Activity.IDLE][device_ids] += spent_j

    def predict_depletion_tick(self, device_ids: DeviceIds, power_w: ArrayLike) -> Ticks:
        """Return the tick at which each battery would reach 0 J under `power_w`, or NEVER."""
        net_w = np.asarray(power_w, float) - self.harvest_w[device_ids]
        return self._predict_tick(device_ids, self.level_j[device_ids], net_w)

    def predict_recharge_tick(self, device_ids: DeviceIds, level_j: Floats) -> Ticks:
        """Return the tick at which each depleted device has harvested `level_j`, or NEVER."""
        missing_j = np.maximum(level_j - self.level_j[device_ids], 0)
        return self._predict_tick(device_ids, missing_j, self.harvest_w[device_ids])

    def _predict_tick(self, device_ids: DeviceIds, energy_j: Floats, power_w: Floats) -> Ticks:
        ticks = np.full(len(device_ids), np.inf)
        with np.errstate(over="ignore"):
            np.divide(energy_j / TICK_S, power_w, out=ticks, where=power_w > 0)
        ticks = np.ceil(np.minimum(ticks, NEVER)).astype(np.int64)
        return np.minimum(self.integrated_tick[device_ids] + ticks, NEVER)

    def _integrate(
        self, device_ids: DeviceIds, power_w: Floats, ticks: Ticks, end_tick: Ticks | int
    ) -> tuple[Floats, Floats]:
        """Drain the batteries for `ticks`, and return the energy and the time until depletion."""
        span_s, initial_j = ticks * TICK_S, self.level_j[device_ids]
        spent_j, powered_s = power_w * span_s, span_s
        level_j = initial_j - spent_j
        # Most batteries are far from empty, and only lose what is spent.
        if self.harvests or np.count_nonzero(level_j <= spent_j):
            alive_mask, harvest_w = self.alive_mask[device_ids], self.harvest_w[device_ids]
            depletion_tick = self.predict_depletion_tick(device_ids, power_w)
            depleted_mask = alive_mask & (depletion_tick <= end_tick) & (ticks > 0)
            powered_s = span_s * alive_mask
            if depleted_mask.any():
                net_w = (power_w - harvest_w)[depleted_mask]
                powered_s[depleted_mask] = initial_j[depleted_mask] / net_w
                self.alive_mask[device_ids[depleted_mask]] = False
                self.depletions.append((depletion_tick[depleted_mask], device_ids[depleted_mask]))
            spent_j, offered_j = power_w * powered_s, harvest_w * span_s
            level_j = np.where(
                depleted_mask, harvest_w * (span_s - powered_s), initial_j - spent_j + offered_j
            )
            capacity_j, zeros = self.capacity_j[device_ids], np.zeros(len(device_ids))
            level_j = np.minimum(np.maximum(level_j, 0), capacity_j)  # a full one stores no more
            headroom_j = np.subtract(capacity_j, initial_j, out=zeros, where=harvest_w > 0)
            self.harvested_j[device_ids] += np.minimum(offered_j, headroom_j + spent_j)
        self.level_j[device_ids], self.integrated_tick[device_ids] = level_j, end_tick
        return spent_j, powered_s
