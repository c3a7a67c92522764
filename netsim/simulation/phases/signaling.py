"""The reliable radio links: the broadcast, pilots and reports."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from netsim.core.records import DeviceIds
from netsim.devices.table import DeviceTable
from netsim.federated.scheduler_state import Reports, SchedulerState
from netsim.link.allocation import allocate_ofdma
from netsim.link.radio import Radio
from netsim.link.uplink import Grants
from netsim.simulation.context import Process, RoundContext
from netsim.simulation.phases.transfers import Transfers


@dataclass
class SignalingPhase:
    context: RoundContext
    radio: Radio
    devices: DeviceTable
    transfers: Transfers
    scheduler_state: SchedulerState
    broadcast_bits: int
    report_bits: int
    model_version: int

    def probe(self, device_ids: DeviceIds) -> Process[DeviceIds]:
        """Make `device_ids` send pilots, and return those that are not depleted afterward."""
        self.context.log_event("probe")
        yield from self.context.run_in_cells(self.send_pilots, device_ids)
        return self.devices.drop_depleted_devices(device_ids, self.context.now)

    def broadcast(
        self, device_ids: DeviceIds, on_received: Callable[[DeviceIds], None]
    ) -> Process[None]:
        """Send the model in each cell, and call `on_received` with that cell's receivers."""

        def broadcast_in_cell(cell_ids: DeviceIds) -> Process[None]:
            self.context.log_event("broadcast-start")
            ticks = self.transfers.count_downlink_ticks(cell_ids, self.broadcast_bits)
            yield from self.transfers.send_downlink(cell_ids, ticks, is_signaling=False)
            self.context.log_event("broadcast-end")
            on_received(self.devices.drop_depleted_devices(cell_ids, self.context.now))

        yield from self.context.run_in_cells(broadcast_in_cell, device_ids)

    def collect_reports(self, device_ids: DeviceIds) -> Process[Reports]:
        """Receive pilots, then each update's moments and buffers."""
        context, pilot_s = self.context, self.context.now_s
        yield from context.run_in_cells(self._report_in_cell, device_ids)
        device_ids = self.devices.drop_depleted_devices(device_ids, context.now)
        jobs = self.devices.jobs[device_ids]
        reports = Reports(
            *(device_ids, pilot_s, jobs["mean"], jobs["std"], jobs["norm"], jobs["loss"]),
            staleness=self.model_version - jobs["model_version"],
            step_counts=self.devices.settings["local_steps"][device_ids],
        )
        self.scheduler_state.store_reports(reports)
        context.recorder.record_devices(
            device_ids,
            staleness=reports.staleness,
            update_norm=reports.norm,
            max_power_dbm=self.devices.settings["max_power_dbm"][device_ids],
        )
        return reports

    def _report_in_cell(self, device_ids: DeviceIds) -> Process[None]:
        yield from self.send_pilots(device_ids)
        context, grid, start_tick = self.context, self.radio.control_grid, self.context.now
        gain = context.channels.power_gain(context.channels.true(device_ids, context.now_s)[0])
        received_w = self.devices.power_limit_w[device_ids] * gain
        grants = allocate_ofdma(grid, self.report_bits, received_w)
        yield from self.send_uplink(device_ids, grants)
        alive_mask = self.devices.meter.alive_mask[device_ids]
        end_tick = start_tick + grid.slots_to_ticks(grants.compute_end_slots())
        context.recorder.log_event("report", end_tick[alive_mask], device_ids[alive_mask])

    def send_pilots(self, device_ids: DeviceIds) -> Process[None]:
        """Each sends one slot of an orthogonal sequence, as many at once as there are sequences."""
        sent_s, ones = self.context.now_s, np.ones(len(device_ids), np.int64)
        first_slot = np.arange(len(device_ids)) // self.radio.pilot_grid.symbols_per_rb
        yield from self.send_uplink(device_ids, Grants(first_slot, ones, ones - 1, ones))
        snr_per_gain = self.devices.max_power_w[device_ids] / self.radio.data_grid.noise_w
        self.scheduler_state.update_csi(self.context.channels, device_ids, sent_s, snr_per_gain)

    def send_uplink(self, device_ids: DeviceIds, grants: Grants) -> Process[None]:
        power_w = self.devices.power_limit_w[device_ids]
        self.transfers.start_uplink(device_ids, grants, power_w, is_signaling=True)
        ticks = self.radio.control_grid.slots_to_ticks(grants.compute_end_slots())
        self.devices.meter.advance_to(device_ids, self.context.now + ticks)
        yield self.context.env.timeout(int(ticks.max()))
