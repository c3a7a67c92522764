"""The radio parameters that are fixed for a run, and coverage."""

from functools import cached_property

import numpy as np

from netsim.channel.channels import Channels, Pilots, Propagation
from netsim.channel.fading import RicianChannel
from netsim.channel.mobility import Motion
from netsim.channel.path_gain import compute_power_law_db
from netsim.config import Scenario
from netsim.config.device_arrays import get_device_array
from netsim.core.records import DeviceIds, Floats, Mask
from netsim.core.units import dbm_to_watts
from netsim.link.grid import Grid


class Radio:
    def __init__(self, scenario: Scenario) -> None:
        self.scenario, config = scenario, scenario.channel
        self.data_grid = Grid.from_scenario(scenario, config.noise_dbm)
        self.control_grid = Grid.from_scenario(scenario, scenario.control.noise_dbm)
        self.pilot_grid = Grid.from_scenario(scenario, scenario.control.pilot_noise_dbm)
        noise_dbm = scenario.downlink.noise_dbm
        self.downlink_grid = Grid.from_scenario(scenario, noise_dbm, whole_band=True)
        self.server_power_w = dbm_to_watts(scenario.downlink.power_dbm)
        band_width = (config.fading == "block" and config.coherence_rbs) or self.data_grid.rbs
        self.band_of_rb = np.arange(self.data_grid.rbs) // band_width
        self.band_rbs = np.bincount(self.band_of_rb)  # (F,) each coherence block's width
        self.propagation = Propagation(scenario, self.band_rbs)

        max_power_w = dbm_to_watts(get_device_array(scenario, "max_power_dbm"))
        uplink_snr = max_power_w * scenario.server.antennas / self.control_grid.noise_w
        downlink_snr = self.server_power_w / self.downlink_grid.noise_w
        self._link_budget_db = 10 * np.log10(np.minimum(uplink_snr, downlink_snr))  # (K,)

    def create_channels(
        self, round_number: int, start_s: float, motion: Motion, pilot_power_w: Floats
    ) -> Channels:
        pilots = Pilots(self.pilot_grid.noise_w, self.pilot_grid.symbols_per_rb, pilot_power_w)
        return self.propagation.create_channels(round_number, start_s, motion, pilots)

    def compute_coverage_mask(self, gain_db: Floats) -> Mask:
        """Return (K,) whether the mean SNR suffices for both the broadcast and a report."""
        return gain_db + self._link_budget_db >= self.scenario.control.min_snr_db

    @cached_property
    def potential_coverage_mask(self) -> Mask:
        """(K,) False for a device that is out of coverage everywhere in its disc."""
        scenario = self.scenario
        is_power_law = type(self.propagation.model.component.instance) is RicianChannel
        if scenario.devices.positions_file or scenario.channel.shadowing_db or not is_power_law:
            return np.ones(scenario.devices.count, bool)
        center_m, radius_m = (get_device_array(scenario, key) for key in ("center_m", "radius_m"))
        max_gain_db = np.full(len(radius_m), -np.inf)
        for site_m in self.propagation.sites_m:
            offset_m = site_m - center_m
            horizontal_m = np.maximum(np.hypot(offset_m[:, 0], offset_m[:, 1]) - radius_m, 0)
            gain_db = compute_power_law_db(scenario, horizontal_m**2 + offset_m[:, 2] ** 2)
            max_gain_db = np.maximum(max_gain_db, gain_db)
        return self.compute_coverage_mask(max_gain_db)

    def count_downlink_ticks(
        self, channels: Channels, device_ids: DeviceIds, time_s: float, bits: int
    ) -> int:
        """Return the time to send `bits` in one cell, unbeamed, at the worst device's rate."""
        grid = self.downlink_grid
        gain = channels.power_gain(channels.true(device_ids, time_s)[0]).min()
        received_w = self.server_power_w * gain / self.scenario.server.antennas
        return grid.slots_to_ticks(int(grid.count_slots(bits, received_w, grid.rbs)))
