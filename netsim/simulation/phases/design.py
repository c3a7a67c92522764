"""Planning each cell's upload, for the devices that have the energy and the time for it."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace

import numpy as np

from netsim.core.records import DeviceIds, Floats, Mask, Status
from netsim.core.units import NEVER, seconds_to_ticks, ticks_to_seconds
from netsim.devices.table import DeviceTable
from netsim.federated.scheduler_state import Reports
from netsim.federated.scheduling import Admission
from netsim.link.radio import Radio
from netsim.link.uplink import BeamDesigner, Design, Grants, Plan, Request
from netsim.link.validation import ValidatingUplink
from netsim.simulation.context import Process, RoundContext
from netsim.simulation.phases.transfers import Transfers
from netsim.simulation.progress import HostTimer

FEEDBACK_VALUE_BITS = 32


@dataclass(frozen=True)
class Upload:
    """One cell's planned upload."""

    request: Request
    grants: Grants
    plan: Plan
    feedback_ticks: int

    @property
    def sending_mask(self) -> Mask:
        return self.plan.weights > 0

    @property
    def sender_ids(self) -> DeviceIds:
        return self.request.devices[self.sending_mask]


@dataclass
class DesignPhase:
    context: RoundContext
    radio: Radio
    devices: DeviceTable
    transfers: Transfers
    uplink: ValidatingUplink
    beamformer: BeamDesigner
    payload_values: int
    correlation: float
    timer: HostTimer

    def create_requests(self, reports: Reports, admission: Admission) -> list[Request]:
        """Release the devices that were not admitted, and return each cell's request."""
        weights = admission.weights
        self.devices.release(reports.device_ids[weights[reports.device_ids] == 0], Status.REJECTED)
        by_cell = self.context.split_by_cell(np.flatnonzero(weights > 0))
        return [self._create_request(reports, weights, *item) for item in by_cell.items()]

    def plan_uploads(self, pending: list[Request], admission: Admission) -> Process[list[Upload]]:
        """Return the uploads of the admitted devices, by cell.

        Batteries drain and the deadline nears while the server designs. A cell whose plan has then
        become infeasible is designed again with fewer devices, so that no sum is cut short.
        """
        context, devices, weights = self.context, self.devices, admission.weights
        shares_spectrum = self.radio.scenario.shares_spectrum
        uploads: list[Upload] = []
        feedback_ticks = 0
        while pending:
            planned = self._plan_requests(self._grant_cells(pending, feedback_ticks))
            yield from self.wait_for_designs([upload.plan.designs for upload in planned])
            planned = uploads + [upload for upload in planned if upload.sending_mask.any()]
            ticks = [upload.feedback_ticks for upload in planned]
            feedback_ticks = sum(ticks) if shares_spectrum else max(ticks, default=0)
            pending, uploads = [], []
            for upload in planned:
                request, grants = upload.request, upload.grants
                energy_mask = self._compute_battery_fraction(request, grants, feedback_ticks) <= 1
                if energy_mask[upload.sending_mask].all() and self._fits(grants, feedback_ticks):
                    uploads.append(upload)
                else:
                    pending.append(self._exclude(request, energy_mask, Status.LOW_BATTERY))
                    context.recorder.mark_designs_unused(request.cell)
            while pending and uploads and shares_spectrum:  # their interference will change
                pending.append(replace(uploads.pop().request, time_s=context.now_s))
                context.recorder.mark_designs_unused(pending[-1].cell)
        unsent_mask = devices.waiting_mask & (weights > 0)
        for upload in uploads:
            unsent_mask[upload.sender_ids] = False
        unsent_ids = devices.drop_depleted_devices(np.flatnonzero(unsent_mask), context.now)
        devices.release(unsent_ids, Status.EXCLUDED)
        return sorted(uploads, key=lambda upload: upload.request.cell)

    def _create_request(
        self, reports: Reports, weights: Floats, cell: int, device_ids: DeviceIds
    ) -> Request:
        index, settings = np.searchsorted(reports.device_ids, device_ids), self.devices.settings
        return Request(
            radio=self.radio,
            channels=self.context.channels,
            beamformer=self.beamformer,
            cell=cell,
            parameters=self.payload_values,
            pilot_s=reports.pilot_s,
            time_s=self.context.now_s,
            devices=device_ids,
            weights=weights[device_ids] / weights[device_ids].sum(),
            mean=reports.mean[index],
            std=reports.std[index],
            max_power_w=self.devices.power_limit_w[device_ids],
            bits=settings["bits"][device_ids],
            bandwidth_fraction=settings["bandwidth_fraction"][device_ids],
            correlation=self.correlation,
            pilot_count=len(reports.device_ids) if self.radio.scenario.shares_spectrum else 0,
        )

    def _grant_cells(self, requests: list[Request], feedback_ticks: int) -> list[Request]:
        """Return the requests with feasible grants. In a shared band, an exclusion affects all."""
        shares_spectrum = self.radio.scenario.shares_spectrum
        while True:
            requests = [request for request in requests if len(request.devices)]
            if shares_spectrum:
                requests = self.uplink.anticipate_interference(requests)
            device_count = sum(len(request.devices) for request in requests)
            requests = list(
                filter(None, (self._grant_feasible(r, feedback_ticks) for r in requests))
            )
            if not shares_spectrum or sum(len(r.devices) for r in requests) == device_count:
                return requests

    def _grant_feasible(self, request: Request, feedback_ticks: int) -> Request | None:
        """Exclude devices until the grants fit the batteries and the deadline. None if all go."""
        while len(request.devices):
            grants = self.uplink.create_grants(request)
            fraction = self._compute_battery_fraction(request, grants, 0)
            if (over_count := np.count_nonzero(fraction > 1)) > 0:
                keep_mask = fraction <= 1
                if not grants.shared:
                    # Each one that leaves frees the grid for the rest, so only the worst go.
                    keep_mask[np.argsort(-fraction, kind="stable")[1 + over_count // 32 :]] = True
                request = self._exclude(request, keep_mask, Status.LOW_BATTERY)
            elif not self._fits(grants, feedback_ticks):
                keep_mask = self._find_on_time_mask(request, grants, feedback_ticks)
                self.context.log_event("late", request.devices[~keep_mask])
                request = self._exclude(request, keep_mask, Status.LATE)
            else:
                budget_s = self._compute_design_budget_s(request, grants)
                return replace(request, grants=grants, design_budget_s=budget_s)
        return None

    def _plan_requests(self, requests: list[Request]) -> list[Upload]:
        with self.timer.measure("design"):
            plans = self.uplink.create_plans(requests) if requests else []
        uploads = []
        for request, plan in zip(requests, plans, strict=True):
            assert request.grants
            self.record_designs(request.cell, plan.designs)
            sender_ids, feedback_ticks = request.devices[plan.weights > 0], 0
            if bits := FEEDBACK_VALUE_BITS * plan.feedback_values * len(sender_ids):
                message_ticks = self.transfers.count_downlink_ticks(sender_ids, bits)
                feedback_ticks = plan.feedback_messages * message_ticks
            uploads.append(Upload(request, request.grants, plan, feedback_ticks))
        return uploads

    def record_designs(self, cell: int, designs: Sequence[Design]) -> None:
        for design in designs:
            self.context.recorder.add_row("designs", cell=cell, **asdict(design))

    def wait_for_designs(self, by_cell: Sequence[Sequence[Design]]) -> Process[None]:
        """Each cell's server solves its designs one after another."""
        context = self.context
        ticks = [seconds_to_ticks(sum(d.delay_s for d in designs)) for designs in by_cell]
        design_j = self.radio.scenario.server.design_power_w * ticks_to_seconds(sum(ticks))
        context.recorder.add_energy("server_j", design_j)
        if any(by_cell):
            context.log_event("design-start")
            yield context.env.timeout(max(ticks))
            context.log_event("design-end")

    def _compute_battery_fraction(
        self, request: Request, grants: Grants, feedback_ticks: int
    ) -> Floats:
        """Return the battery fraction (n,) that feedback, waiting and a full-power upload take."""
        device_ids, devices, meter = request.devices, self.devices, self.devices.meter
        meter.advance_to(device_ids, self.context.now)
        idle_w, slot_s = meter.idle_w[device_ids], request.grid.slot_s
        tx_w = devices.compute_tx_power_w(device_ids, request.max_power_w)
        slots = grants.sum_by_device(grants.slots)
        required_j = (
            np.maximum(devices.rx_w[device_ids], idle_w) * ticks_to_seconds(feedback_ticks)
            + idle_w * (grants.compute_end_slots() - slots) * slot_s
            + np.maximum(tx_w, idle_w) * slots * slot_s
        )
        level_j = meter.level_j[device_ids] * meter.alive_mask[device_ids]
        return np.divide(required_j, level_j, out=np.full(len(slots), np.inf), where=level_j > 0)

    def _count_slack_ticks(self, grants: Grants, feedback_ticks: int) -> int:
        airtime_ticks = grants.end_slot * self.radio.data_grid.slot_ticks
        return self.context.deadline_tick - self.context.now - feedback_ticks - airtime_ticks

    def _fits(self, grants: Grants, feedback_ticks: int) -> bool:
        """Whether the upload ends by the round's deadline."""
        has_deadline = self.context.deadline_tick < NEVER
        return not has_deadline or self._count_slack_ticks(grants, feedback_ticks) >= 0

    def _compute_design_budget_s(self, request: Request, grants: Grants) -> float:
        if self.context.deadline_tick == NEVER:
            return self.context.max_design_s
        bits = 2 * FEEDBACK_VALUE_BITS * len(request.devices)
        feedback_ticks = self.transfers.count_downlink_ticks(request.devices, bits)
        return ticks_to_seconds(self._count_slack_ticks(grants, feedback_ticks))

    def _find_on_time_mask(self, request: Request, grants: Grants, feedback_ticks: int) -> Mask:
        """Return (n,) the most devices whose upload meets the deadline, the fastest first."""
        area = grants.sum_by_device(grants.slots * grants.rb_count)
        order = np.argsort(area / np.nan_to_num(request.bandwidth_fraction, nan=1), kind="stable")
        rank = np.argsort(order)

        def is_late(count: int) -> bool:
            grants = self.uplink.create_grants(request.only(rank < count))
            return not self._fits(grants, feedback_ticks)

        return rank < bisect_left(range(1, len(rank)), True, key=is_late)

    def _exclude(self, request: Request, keep_mask: Mask, status: Status) -> Request:
        excluded_ids = request.devices[~keep_mask]
        self.devices.release(
            self.devices.drop_depleted_devices(excluded_ids, self.context.now), status
        )
        return replace(request.only(keep_mask), time_s=self.context.now_s)
