"""The model's way from the cloud to the cells, and the sums' way back."""

from collections.abc import Iterable
from dataclasses import dataclass

from netsim.core.records import DeviceIds
from netsim.core.units import seconds_to_ticks
from netsim.link.backhaul import Backhaul
from netsim.simulation.context import Process, RoundContext


@dataclass
class BackhaulPhase:
    context: RoundContext
    to_cells: Backhaul
    to_cloud: Backhaul
    edge_rounds: int  # above 1, all cells exchange their models with the cloud once in each period
    collect_start_tick: int = 0  # set by `collect_sums`

    def send_model(self, device_ids: DeviceIds) -> Process[None]:
        """Send the model to the cells of `device_ids`."""
        cells = self._select_cells(self.context.split_by_cell(device_ids), self.context.number - 1)
        yield from self._transfer(self.to_cells, cells)

    def collect_sums(self, cells: Iterable[int]) -> Process[None]:
        self.collect_start_tick = self.context.now
        yield from self._transfer(self.to_cloud, self._select_cells(cells, self.context.number))

    def _select_cells(self, active_cells: Iterable[int], finished_rounds: int) -> Iterable[int]:
        if self.edge_rounds == 1:
            return active_cells
        return () if finished_rounds % self.edge_rounds else range(len(self.to_cloud.routes))

    def _transfer(self, backhaul: Backhaul, cells: Iterable[int]) -> Process[None]:
        duration_s, energy_j = backhaul.compute_cost(cells)
        self.context.recorder.add_energy("backhaul_j", energy_j)
        if duration_s:
            self.context.log_event("backhaul-start")
            yield self.context.env.timeout(seconds_to_ticks(duration_s))
            self.context.log_event("backhaul-end")
