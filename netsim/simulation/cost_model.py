"""Predictions of a round, which run its real phases on a copy of the devices' state."""

from bisect import bisect_left
from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np

from netsim.channel.known import KnownChannels
from netsim.config import Scenario
from netsim.core.records import DeviceIds, Status
from netsim.core.units import NEVER, ticks_to_seconds
from netsim.devices.energy_meter import Activity
from netsim.federated.allocation import Selection
from netsim.federated.clients import EstimatedClients
from netsim.federated.forecast import Forecast
from netsim.federated.scheduler_state import Reports
from netsim.federated.scheduling import Admission, admit_all
from netsim.federated.view import Cost
from netsim.simulation.components import Components
from netsim.simulation.context import RoundContext
from netsim.simulation.phases.aggregation import RoundOutcome
from netsim.simulation.progress import HostTimer
from netsim.simulation.round_phases import Phases, build_phases, run_round_phases

# Without current channel estimates, the server starts this fraction of the upload earlier.
UNKNOWN_CHANNEL_MARGIN = 0.1


@dataclass
class CostModel:
    """Predicts from the round's state at the time of each call, and changes nothing."""

    parts: Components
    context: RoundContext

    @cached_property
    def known_channels(self) -> KnownChannels:
        state = self.parts.scheduler_state
        return KnownChannels.from_estimates(
            self.context.channels, state.channels, state.gain, state.pilot_time_s
        )

    def predict_cost(self, selection: Selection) -> Cost:
        return self._fork(self.context.deadline_tick)._simulate(selection)[0]

    def forecast(self, selection: Selection) -> Forecast:
        """Predict the round as if it had no deadlines, and the batteries no limit."""
        fork, device_ids = self._fork(NEVER, self._scenario_without_deadline), selection.device_ids
        parts, phase_ticks = fork.parts, fork.context.recorder.phase_ticks
        parts.devices.meter.remove_limits()
        cost, outcome, phases = fork._simulate(selection)
        tail_ticks = phases.backhaul.collect_start_tick - parts.progress.aggregation_tick
        start_tick, demand = phases.training.get_started_jobs(device_ids)
        return Forecast(
            cost=cost,
            radio=parts.radio,
            devices=parts.devices,
            channels=self.known_channels,
            channels_known=bool(self.known_channels.valid_mask[device_ids].all()),
            uplink=parts.uplink.scheme,
            uploads=[(upload.request, upload.plan) for upload in outcome.uploads],
            demand=demand,
            start_s=ticks_to_seconds(start_tick - self.context.start_tick),
            tail_s=ticks_to_seconds(tail_ticks),
            upload_s=ticks_to_seconds(phase_ticks["uplink"]),
            report_bits=parts.sizes.report_bits,
            margin_s=ticks_to_seconds(self.count_margin_ticks(device_ids, tail_ticks)),
        )

    @cached_property
    def _scenario_without_deadline(self) -> Scenario:
        scenario = self.parts.scenario
        scheduling = scenario.scheduling.model_copy(update={"deadline_s": None})
        aggregation = scenario.aggregation.model_copy(update={"mode": "synchronous"})
        return scenario.model_copy(update={"scheduling": scheduling, "aggregation": aggregation})

    def _simulate(self, selection: Selection) -> tuple[Cost, RoundOutcome, Phases]:
        """Run the round on this fork."""
        device_ids = selection.device_ids
        devices, meter, context = self.parts.devices, self.parts.devices.meter, self.context
        devices.apply_settings(device_ids, selection.settings)
        outcome, phases = self._run(np.sort(device_ids))
        devices.end_round(context.now)
        energy_j, total_j = float(meter.spent_j.sum()), meter.spent_j.sum(axis=0)
        upload_s, upload_j = np.zeros((2, len(total_j)))
        for upload in outcome.uploads:
            request, power_w = upload.request, upload.plan.power_w
            slots = upload.grants.sum_by_device(upload.grants.slots) * upload.sending_mask
            upload_s[request.devices] = duration_s = slots * request.grid.slot_s * (power_w > 0)
            drawn_w = devices.compute_tx_power_w(request.devices, power_w)
            upload_j[request.devices] = drawn_w * duration_s
        # An asynchronous job can outlast the round.
        meter.advance_to(device_ids, np.maximum(meter.end_tick[device_ids], context.now))
        cost = Cost(
            compute_s=meter.compute_s[device_ids],
            compute_j=meter.spent_j[Activity.COMPUTE, device_ids],
            upload_s=upload_s[device_ids],
            upload_j=upload_j[device_ids],
            control_j=meter.control_j[device_ids],
            total_j=total_j[device_ids],
            uploaded=devices.status[device_ids] == Status.UPLOADED,
            latency_s=ticks_to_seconds(context.now - context.start_tick),
            energy_j=energy_j,
            mse=context.recorder.values["mse_predicted"],
        )
        return cost, outcome, phases

    def predict_upload_ticks(self, device_ids: DeviceIds) -> int:
        """Return the time from the pilots of `device_ids` to the end of their upload."""
        fork = self._fork(NEVER)
        fork.context.max_design_s = 0.0  # a design can stop early, so it keeps no device out
        fork.parts.devices.assume_finished(device_ids)
        fork._run(device_ids[:0])
        backhaul_ticks = fork.context.recorder.phase_ticks["backhaul"]
        return fork.context.now - self.context.now - backhaul_ticks

    def count_margin_ticks(self, device_ids: DeviceIds, upload_ticks: int) -> int:
        """Return how much earlier than predicted the server stops waiting for a further update."""
        is_known = self.known_channels.valid_mask[device_ids].all()
        is_exact = is_known and self.parts.scenario.channel.csi == "perfect"
        if is_exact and not self.parts.devices.slowdown[device_ids].any():
            return 0
        margin_ticks = 0 if is_known else int(UNKNOWN_CHANNEL_MARGIN * upload_ticks)
        return self.parts.radio.data_grid.slot_ticks + margin_ticks

    def find_cutoff_tick(self) -> int:
        """Return when training must stop, for the upload to end by the round's deadline.

        The server waits for as long as one more update could still be uploaded with the others.
        That rule is causal. Bisection over the known end ticks only evaluates it faster.
        """
        devices, deadline_tick = self.parts.devices, self.context.deadline_tick
        device_ids = np.flatnonzero(devices.busy_mask)
        completes_mask = devices.jobs["outcome"][device_ids] == Status.WAITING
        end_ticks = np.where(completes_mask, devices.jobs["end_tick"][device_ids], NEVER)
        order = np.argsort(end_ticks, kind="stable")
        device_ids, end_ticks = device_ids[order], end_ticks[order].tolist()

        @cache
        def compute_limit_tick(index: int) -> int:
            upload_ticks = self.predict_upload_ticks(device_ids[: index + 1])
            # With no update in hand, the server risks nothing by waiting to the last tick.
            if end_ticks[index] > end_ticks[0]:
                upload_ticks += self.count_margin_ticks(device_ids[: index + 1], upload_ticks)
            return deadline_tick - upload_ticks

        def is_late(index: int) -> bool:
            return end_ticks[index] > compute_limit_tick(index)

        if not is_late(len(end_ticks) - 1):
            return end_ticks[-1]
        index = bisect_left(range(len(end_ticks)), True, key=is_late)
        # A slot of the wait is left to the design, which is cut short if it needs more.
        limit_tick = compute_limit_tick(index) - self.parts.radio.data_grid.slot_ticks
        return max(limit_tick, end_ticks[index - 1] if index else 0)

    def _fork(self, deadline_tick: int, scenario: Scenario | None = None) -> CostModel:
        parts, context, state = self.parts, self.context, self.parts.scheduler_state
        clients = parts.clients
        if parts.server:
            reported = state.std_per_step[np.isfinite(state.std_per_step)]
            typical = float(np.median(reported)) if len(reported) else 1.0
            clients = EstimatedClients(
                parts.learner, np.nan_to_num(state.std_per_step, nan=typical)
            )
        if parts.accountant:
            clients = EstimatedClients(parts.learner, moments=parts.accountant.mechanism.moments)
        beamformer = parts.beamformer
        if beamformer.component:
            beamformer = beamformer.with_component(beamformer.component.copy())
        forked_parts = replace(
            parts,
            scenario=scenario or parts.scenario,
            devices=parts.devices.copy_for_prediction(),
            scheduler_state=state.copy(),
            clients=clients,
            uplink=parts.uplink.copy(),
            beamformer=beamformer,
            surface=parts.surface
            and replace(parts.surface, component=parts.surface.component.copy()),
            server=None,
            progress=replace(parts.progress),
            timer=HostTimer(),
        )
        forked_context = RoundContext(
            *(context.start_tick, self.known_channels, context.coverage_mask),
            *(deadline_tick, context.now),
        )
        return CostModel(forked_parts, forked_context)

    def _run(self, selected_ids: DeviceIds) -> tuple[RoundOutcome, Phases]:
        context = self.context
        phases = build_phases(self.parts, context, samples_slowdown=False)
        process = run_round_phases(
            context, phases, selected_ids, self._predict_admission, self.find_cutoff_tick
        )
        return context.run(process), phases

    def _predict_admission(self, reports: Reports) -> Admission:
        """Admit as many as the scheduler may. The weakest take longest, so assume those."""
        parts, device_ids = self.parts, reports.device_ids
        exponent = parts.scenario.aggregation.staleness_exponent
        admission = admit_all(reports, parts.devices.sample_counts, exponent)
        if (limit := parts.scheduling.admission_limit) is not None:
            order = np.argsort(self.context.channels.gain_db[device_ids], kind="stable")
            admission.weights[device_ids[order[limit:]]] = 0
        return admission
