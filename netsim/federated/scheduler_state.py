"""What the server has learned about each device."""

import copy
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from netsim.channel.channels import Channels
from netsim.config import Scenario
from netsim.core.records import DeviceIds, Floats
from netsim.core.state import Stateful


@dataclass(frozen=True)
class Reports:
    """What n devices tell the server about their updates. Arrays are (n,)."""

    device_ids: DeviceIds  # ascending
    pilot_s: float
    mean: Floats
    std: Floats
    norm: Floats
    loss: Floats
    staleness: NDArray[np.int64]
    step_counts: NDArray[np.int64]


class SchedulerState(Stateful):
    """Arrays are indexed by device. `View` describes them."""

    STATE_KEYS: ClassVar = {
        "channels": "channels",
        "gain": "gain",
        "bits_per_symbol": "bits_per_symbol",
        "heard_s": "pilot_time_s",
        "update_norm": "update_norm",
        "std_per_step": "std_per_step",
        "loss": "loss",
        "staleness": "staleness",
        "participations": "participations",
        "last_selected": "last_selected",
        "correlation": "correlation",
    }

    def __init__(self, scenario: Scenario) -> None:
        count = scenario.devices.count
        self.channels = np.full((count, scenario.server.antennas), np.nan, np.complex128)
        self.gain, self.bits_per_symbol = np.full((2, count), np.nan)
        self.pilot_time_s = np.full(count, -np.inf)
        self.update_norm, self.std_per_step, self.loss = np.full((3, count), np.nan)
        self.staleness, self.participations, self.last_selected = np.zeros((3, count), np.int64)
        self.correlation = scenario.uplink.update_correlation  # between two updates

    def update_csi(
        self, channels: Channels, device_ids: DeviceIds, time_s: float, snr_per_gain: Floats
    ) -> None:
        """Store the estimates from the pilots that `device_ids` sent at `time_s`."""
        estimate = channels.estimate(device_ids, time_s)[0]
        self.channels[device_ids] = estimate[0]
        self.gain[device_ids] = gain = channels.power_gain(estimate)
        self.bits_per_symbol[device_ids] = np.log2(1 + snr_per_gain * gain)
        self.pilot_time_s[device_ids] = time_s

    def store_reports(self, reports: Reports) -> None:
        device_ids = reports.device_ids
        self.update_norm[device_ids] = reports.norm
        self.std_per_step[device_ids] = reports.std / reports.step_counts
        self.loss[device_ids], self.staleness[device_ids] = reports.loss, reports.staleness

    def copy(self) -> Self:
        return copy.deepcopy(self)
