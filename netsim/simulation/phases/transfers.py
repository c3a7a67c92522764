"""The energy of radio transfers, which the signaling and uplink phases share."""

from dataclasses import dataclass

from netsim.core.records import DeviceIds, Floats
from netsim.core.units import ticks_to_seconds
from netsim.devices.energy_meter import Activity
from netsim.devices.table import DeviceTable
from netsim.link.radio import Radio
from netsim.link.uplink import Grants
from netsim.simulation.context import Process, RoundContext


@dataclass
class Transfers:
    context: RoundContext
    radio: Radio
    devices: DeviceTable

    def count_downlink_ticks(self, device_ids: DeviceIds, bits: int) -> int:
        context = self.context
        return self.radio.count_downlink_ticks(context.channels, device_ids, context.now_s, bits)

    def send_downlink(self, device_ids: DeviceIds, ticks: int, is_signaling: bool) -> Process[None]:
        """Make one cell's server send, and `device_ids` receive, for `ticks`."""
        context, radio, rx_w = self.context, self.radio, self.devices.rx_w[device_ids]
        drawn_w = radio.server_power_w / radio.scenario.server.amplifier_efficiency
        context.recorder.add_energy("server_j", drawn_w * ticks_to_seconds(ticks))
        self.devices.meter.start_activity(
            device_ids, Activity.RX, rx_w, context.now, context.now + ticks, is_signaling
        )
        yield context.env.timeout(ticks)

    def start_uplink(
        self, device_ids: DeviceIds, grants: Grants, radiated_w: Floats, is_signaling: bool
    ) -> None:
        """Make each of `device_ids` with a positive `radiated_w` (n,) send during its grants."""
        now, grid = self.context.now, self.radio.data_grid
        end_tick = now + grid.slots_to_ticks(grants.first_slot + grants.slots)
        start_tick = now + grid.slot_ticks * grants.first_slot
        drawn_w, all_owners = self.devices.compute_tx_power_w(device_ids, radiated_w), grants.owners
        for index in grants.split_by_order():
            index = index[radiated_w[all_owners[index]] > 0]
            owners = all_owners[index]
            self.devices.meter.start_activity(
                *(device_ids[owners], Activity.TX, drawn_w[owners]),
                *(start_tick[index], end_tick[index], is_signaling),
            )
