"""The devices' state, as arrays of length K. Only `DeviceTable` changes a device's status."""

import copy
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from netsim.config import Scenario
from netsim.config.device_arrays import get_device_array
from netsim.config.profiles import load_group_profiles
from netsim.core.records import DeviceIds, Floats, Mask, Status
from netsim.core.state import Stateful
from netsim.core.units import NEVER
from netsim.devices.availability import AvailabilityModel
from netsim.devices.energy_meter import Activity, EnergyMeter

# A device's latest local training. The field names are checkpoint keys.
JOB_DTYPE = np.dtype(
    [
        ("model_version", np.int64),  # of the model that it started from
        ("end_tick", np.int64),
        ("outcome", np.int8),  # the Status at `end_tick`
        ("offline_tick", np.int64),
        ("frequency_ghz", float),
        ("operations_per_s", float, 4),
        ("spike_rate", float),
        ("mean", float),
        ("std", float),
        ("norm", float),
        ("loss", float),
    ]
)
# What the server decides for a device, for as long as its job lasts. Also checkpoint keys.
SETTINGS_DTYPE = np.dtype(
    [
        ("frequency_ghz", float),  # NaN: the clock of least energy that meets the deadline
        ("max_power_dbm", float),
        ("local_steps", np.int64),
        ("bits", np.int64),
        ("bandwidth_fraction", float),  # NaN: the uplink decides
    ]
)


@dataclass(frozen=True)
class Transitions:
    """The devices that changed between two rounds."""

    restarted_ids: DeviceIds
    handover_ids: DeviceIds


class DeviceTable(Stateful):
    STATE_KEYS: ClassVar = {
        "jobs": "jobs",
        "settings": "settings",
        "computing": "computing_mask",
        "waiting": "waiting_mask",
        "cell": "cell",
    }

    def __init__(
        self,
        scenario: Scenario,
        sample_counts: NDArray[np.int64],
        step_counts: NDArray[np.int64],
        path_span_s: Floats | None = None,
    ) -> None:
        """`sample_counts` and the default `step_counts` of local training are (K,)."""
        groups, count = scenario.devices.list_groups(), scenario.devices.count
        self.device_ids, self.sample_counts = np.arange(count), sample_counts
        self.group_names = [name for name, _, _ in groups]
        self.profiles = load_group_profiles(scenario.devices)
        self.group = np.repeat(np.arange(len(groups)), [size for _, size, _ in groups])
        self.frequency_range_ghz = np.array([p.range_ghz for p in self.profiles])[self.group]
        self.event_driven_mask = np.array([p.kind != "dense" for p in self.profiles])[self.group]
        self.efficiency = get_device_array(scenario, "amplifier_efficiency")
        self.circuit_w = get_device_array(scenario, "circuit_power_w")
        self.rx_w = get_device_array(scenario, "rx_power_w")
        self.slowdown = get_device_array(scenario, "slowdown")
        capacity_j = get_device_array(scenario, "battery_j", np.inf)
        self.restart_j = capacity_j * get_device_array(scenario, "restart_fraction")
        idle_w, harvest_w = (get_device_array(scenario, k) for k in ("idle_power_w", "harvest_w"))
        self.meter = EnergyMeter(capacity_j, idle_w, harvest_w)
        self.availability = AvailabilityModel(scenario, path_span_s)

        clocks_ghz = [
            np.nan if config.frequency_ghz == "deadline" else config.frequency_ghz or p.nominal_ghz
            for (_, _, config), p in zip(groups, self.profiles, strict=True)
        ]
        group_steps = get_device_array(scenario, "local_steps", 0)
        self.default_settings = defaults = np.zeros(count, SETTINGS_DTYPE)
        defaults["frequency_ghz"] = np.array(clocks_ghz)[self.group]
        defaults["max_power_dbm"] = get_device_array(scenario, "max_power_dbm")
        defaults["local_steps"] = np.where(group_steps > 0, group_steps, step_counts)
        defaults["bits"] = get_device_array(scenario, "bits", scenario.uplink.bits)
        defaults["bandwidth_fraction"] = np.nan
        self.settings = defaults.copy()
        self.max_power_w = convert_power_limit(defaults["max_power_dbm"])  # of the hardware
        self.power_limit_w = self.max_power_w.copy()  # of `settings`; updated in place

        self.jobs = np.zeros(count, JOB_DTYPE)
        self.computing_mask = np.zeros(count, bool)
        self.waiting_mask = np.zeros(count, bool)  # holds an update that it has not uploaded
        self.cell = np.full(count, -1)
        self.status = np.zeros(count, np.int8)

    @property
    def busy_mask(self) -> Mask:
        return self.computing_mask | self.waiting_mask

    def begin_round(self, tick: int, cell: NDArray[np.intp], coverage_mask: Mask) -> Transitions:
        """Restart recharged devices, attach all to `cell` (K,), and set each initial status."""
        meter = self.meter
        meter.reset_round_counters()
        recharged_mask = meter.level_j >= self.restart_j * (1 - 1e-9)
        restarted_ids = np.flatnonzero(~meter.alive_mask & recharged_mask)
        meter.alive_mask[restarted_ids] = True
        self.availability.advance_to(tick)
        online_mask = self.availability.get_online_mask(tick)
        handover_mask = (self.cell != cell) & (self.cell >= 0) & meter.alive_mask & online_mask
        self.cell = cell
        np.copyto(self.settings, self.default_settings, where=~self.busy_mask)
        self.power_limit_w[:] = convert_power_limit(self.settings["max_power_dbm"])

        self.status = status = np.full(len(cell), Status.IDLE, np.int8)
        status[~coverage_mask] = Status.UNREACHABLE
        status[~online_mask] = Status.OFFLINE
        status[self.sample_counts == 0] = Status.NO_DATA
        status[self.computing_mask] = Status.COMPUTING
        status[self.waiting_mask] = Status.WAITING
        status[~meter.alive_mask] = Status.DEAD
        return Transitions(restarted_ids, np.flatnonzero(handover_mask))

    def end_round(self, tick: int) -> None:
        """Integrate all energy use up to `tick`, and mark the devices that were depleted."""
        self.meter.advance_to(self.device_ids, tick)
        self.meter.total_j += self.meter.spent_j.sum(axis=0)
        for _, device_ids in self.meter.depletions:
            self.release(device_ids[self.status[device_ids] != Status.UPLOADED], Status.DEAD)

    def apply_settings(self, device_ids: DeviceIds, settings: NDArray[np.void]) -> None:
        self.settings[device_ids] = settings
        self.power_limit_w[device_ids] = convert_power_limit(settings["max_power_dbm"])

    def start_jobs(
        self, device_ids: DeviceIds, jobs: NDArray[np.void], power_w: Floats, tick: int
    ) -> None:
        self.jobs[device_ids] = jobs
        self.meter.start_activity(device_ids, Activity.COMPUTE, power_w, tick, jobs["end_tick"])
        self.status[device_ids] = Status.COMPUTING
        self.computing_mask[device_ids] = True

    def shorten_jobs(self, device_ids: DeviceIds, end_tick: int) -> None:
        """Make running jobs end late, at `end_tick`."""
        self.jobs["end_tick"][device_ids] = self.meter.end_tick[device_ids] = end_tick
        self.jobs["outcome"][device_ids] = Status.LATE

    def finish_job(self, device: int) -> int:
        """End the device's job, and return the value of its new Status."""
        outcome = self.status[device] = int(self.jobs["outcome"][device])
        self.computing_mask[device] = False
        self.waiting_mask[device] = outcome == Status.WAITING
        return outcome

    def release(self, device_ids: DeviceIds, status: Status) -> None:
        """End the participation of `device_ids` with `status`."""
        self.status[device_ids] = status
        self.waiting_mask[device_ids] = False

    def drop_depleted_devices(self, device_ids: DeviceIds, tick: int) -> DeviceIds:
        """Release those of `device_ids` that are depleted at `tick`, and return the others."""
        self.meter.advance_to(device_ids, tick)
        alive_mask = self.meter.alive_mask[device_ids]
        if np.count_nonzero(alive_mask) == len(device_ids):
            return device_ids
        self.release(device_ids[~alive_mask], Status.DEAD)
        return device_ids[alive_mask]

    def compute_tx_power_w(self, device_ids: DeviceIds, radiated_w: Floats) -> Floats:
        """Return the power that `device_ids` draw while they radiate `radiated_w`."""
        return radiated_w / self.efficiency[device_ids] + self.circuit_w[device_ids]

    def predict_return_tick(self, device_ids: DeviceIds, tick: int) -> NDArray[np.int64]:
        """Return the tick from which each is both alive and online: ≤ `tick` if now, or NEVER."""
        depleted_mask = ~self.meter.alive_mask[device_ids]
        depleted_ids, recharge_tick = device_ids[depleted_mask], np.zeros(len(device_ids), np.int64)
        recharge_tick[depleted_mask] = self.meter.predict_recharge_tick(
            depleted_ids, self.restart_j[depleted_ids]
        )
        return np.maximum(recharge_tick, self.availability.predict_online_tick(device_ids, tick))

    def copy_for_prediction(self) -> Self:
        """Return an independent copy, in which no device's departure is known in advance."""
        table = copy.copy(self)
        for name in (*self.STATE_KEYS.values(), "status", "power_limit_w"):
            setattr(table, name, getattr(self, name).copy())
        table.meter, table.availability = copy.deepcopy(self.meter), copy.copy(self.availability)
        table.availability.transition_tick = np.full(len(self.device_ids), NEVER)
        table.availability.exit_tick = np.full(len(self.device_ids), NEVER)
        return table

    def assume_finished(self, device_ids: DeviceIds) -> None:
        """In a copy for prediction, make exactly `device_ids` hold an update, and none compute."""
        self.computing_mask[:] = self.waiting_mask[:] = False
        self.waiting_mask[device_ids] = True
        self.jobs["offline_tick"] = NEVER


def convert_power_limit(dbm: Floats) -> Floats:
    return 10 ** (dbm / 10 - 3)
