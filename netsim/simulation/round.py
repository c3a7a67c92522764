"""One round, which pauses at the selection: `Round()`, `select()`, then `finish()`."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from netsim.core.records import DeviceIds, Status
from netsim.core.units import MAX_TICK, NEVER, seconds_to_ticks, ticks_to_seconds
from netsim.devices.inference import estimate_inference_cost
from netsim.errors import InputError, RunError
from netsim.federated.allocation import Allocation, Selection, resolve_allocation
from netsim.federated.forecast import Forecast
from netsim.federated.scheduler_state import Reports
from netsim.federated.scheduling import Admission, SchedulerAdapter, admit_all, as_allocation
from netsim.federated.view import Cost, View
from netsim.simulation.components import Components
from netsim.simulation.context import RoundContext
from netsim.simulation.cost_model import CostModel
from netsim.simulation.round_phases import build_phases, compute_eligible_mask, run_round_phases
from netsim.simulation.rows import RoundResult
from netsim.simulation.views import ADMIT, SELECT, build_view


@dataclass(frozen=True)
class AllocatorPredictor:
    """Predicts an allocation as it is, since the allocator's result is final."""

    round: Round

    def predict_cost(self, allocation: Any) -> Cost:
        return self.round.cost_model.predict_cost(self.round.validate_prediction(allocation))

    def forecast(self, allocation: Any) -> Forecast:
        return self.round.forecast(allocation)


class Round:
    def __init__(self, parts: Components) -> None:
        """Move the devices, find the candidates and, if the scheduler needs it, probe them."""
        self.parts, progress, devices, radio = parts, parts.progress, parts.devices, parts.radio
        motion = parts.mobility.advance_to(progress.simulated_s)
        channels = radio.create_channels(
            progress.rounds + 1, progress.simulated_s, motion, devices.power_limit_w
        )
        coverage_mask = radio.compute_coverage_mask(channels.gain_db)
        deadline_s = parts.scenario.scheduling.round_deadline_s
        deadline_tick = progress.tick + seconds_to_ticks(deadline_s) if deadline_s else NEVER
        self.context = context = RoundContext(progress.tick, channels, coverage_mask, deadline_tick)

        transitions = devices.begin_round(progress.tick, channels.cell, coverage_mask)
        context.log_event("round-start")
        context.log_event("wake", transitions.restarted_ids)
        context.log_event("handover", transitions.handover_ids)
        self.phases = build_phases(parts, context)
        self.candidates = np.flatnonzero(devices.status == Status.IDLE)
        if parts.scheduling.probes and len(self.candidates):
            probe = self.phases.signaling.probe(self.candidates)
            self.candidates = context.run(context.measure("control", probe))
        self.cost_model = CostModel(parts, context)
        self.has_started = False

    def get_view(self, copy: bool = True) -> View:
        return build_view(self.parts, self.context, SELECT, self.candidates, self, copy)

    def predict_cost(self, allocation: Any) -> Cost:
        """Predict what `finish(select(allocation))` costs."""
        selection = self.validate_prediction(allocation)
        if self.parts.scheduling.allocates:
            selection = self.select(allocation, self.parts.scheduling.with_copied_allocator())
        return self.cost_model.predict_cost(selection)

    def forecast(self, allocation: Any) -> Forecast:
        return self.cost_model.forecast(self.validate_prediction(allocation))

    def select(self, decision: Any = None, scheduling: SchedulerAdapter | None = None) -> Selection:
        """Validate the `decision`, or ask the scheduler, and apply the allocator. Run nothing."""
        scheduling = scheduling or self.parts.scheduling
        get_view = partial(self.get_view, scheduling.has_plugins)
        predictor = AllocatorPredictor(self)
        return scheduling.select(self.candidates, get_view, self._resolve, decision, predictor)

    def finish(self, selection: Selection) -> RoundResult:
        """Run the rest of the round, and return its rows."""
        parts, context, selected_ids = self.parts, self.context, np.sort(selection.device_ids)
        self.has_started = True
        parts.devices.apply_settings(selection.device_ids, selection.settings)
        parts.scheduler_state.last_selected[selected_ids] = context.number
        context.log_event("select", selected_ids)
        context.recorder.record(selected=len(selected_ids))
        find_cutoff_tick = self.cost_model.find_cutoff_tick
        outcome = context.run(
            run_round_phases(context, self.phases, selected_ids, self._admit, find_cutoff_tick)
        )
        if accountant := parts.accountant:
            for upload in outcome.uploads:
                accountant.add_upload(parts.uplink.scheme, upload.request, upload.plan)
            context.recorder.record(epsilon=accountant.epsilon)
        self._finalize_totals()
        self._evaluate_and_check_stop("diverged" if outcome.diverged else None)
        if parts.progress.end_reason:
            parts.memoizer.execute_queue()  # for the final model
        cell_names = list(parts.scenario.sites)
        return context.recorder.build_result(parts.devices, context.channels, cell_names)

    def _resolve(self, allocation: Allocation, device_ids: DeviceIds, source: str) -> Selection:
        scheme = self.parts.uplink.scheme
        return resolve_allocation(
            *(allocation, device_ids, self.parts.devices),
            *(scheme.allocation_fields, scheme.shares_band, source),
        )

    def validate_prediction(self, decision: Any) -> Selection:
        if self.has_started:
            raise InputError(
                f"predict_cost() needs the view of the next round; round {self.context.number} "
                "has already selected its devices"
            )
        source = "predict_cost() was given"
        allocation = as_allocation(decision, self.candidates, source)
        return self._resolve(allocation, np.asarray(allocation.devices), source)

    def _admit(self, reports: Reports) -> Admission:
        parts, scheduling = self.parts, self.parts.scheduling
        exponent = parts.scenario.aggregation.staleness_exponent
        default = admit_all(reports, parts.devices.sample_counts, exponent)
        if not scheduling.admits:
            return default
        view = build_view(
            parts, self.context, ADMIT, reports.device_ids, self, scheduling.has_plugins
        )
        return scheduling.admit(view, default)

    def _finalize_totals(self) -> None:
        parts, context, recorder = self.parts, self.context, self.context.recorder
        devices, progress = parts.devices, parts.progress
        if context.now > MAX_TICK:
            raise RunError(f"round {context.number} ends after 50 simulated years, with the clock")
        devices.end_round(context.now)
        parts.memoizer.end_round(context.number, parts.store, devices.busy_mask)
        for ticks, device_ids in devices.meter.depletions:
            recorder.log_event("death", ticks, device_ids)
        context.log_event("round-end")

        latency_s = ticks_to_seconds(context.now - context.start_tick)
        static_w = parts.scenario.server.static_power_w * len(parts.scenario.sites)
        static_w += parts.scenario.ris.elements * parts.scenario.ris.element_power_w
        recorder.add_energy("server_j", static_w * latency_s)
        status_counts = np.bincount(devices.status, minlength=len(Status)).tolist()
        recorder.record(
            start_s=ticks_to_seconds(context.start_tick),
            end_s=context.now_s,
            latency_s=latency_s,
            energy_j=float(devices.meter.spent_j.sum()),
            participants=status_counts[Status.UPLOADED],
            alive=int(np.count_nonzero(devices.meter.alive_mask)),
        )

        designs = recorder.rows["designs"]
        progress.rounds, progress.tick = context.number, context.now
        progress.energy_j += recorder.values["energy_j"]
        progress.server_j += recorder.values["server_j"]
        progress.backhaul_j += recorder.values["backhaul_j"]
        progress.designs += len(designs)
        progress.certified_designs += sum(bool(row["certified"]) for row in designs)
        progress.designs_at_limit += sum(bool(row["hit_limit"]) for row in designs)
        progress.empty_rounds += not status_counts[Status.UPLOADED]
        progress.diverged_updates += status_counts[Status.DIVERGED]
        if parts.server and (spike_rates := self.phases.training.spike_rates):
            progress.silent_rounds = 0 if any(spike_rates) else progress.silent_rounds + 1

    def _evaluate_and_check_stop(self, end_reason: str | None) -> None:
        """Evaluate on schedule, decide whether the run ends, and if so evaluate its last model."""
        progress = self.parts.progress
        is_scheduled = self.context.number % self.parts.scenario.evaluation.every_rounds == 0
        if is_scheduled:
            self._evaluate_model()
        progress.end_reason = end_reason or self._check_stop_conditions()
        progress.has_final_evaluation = bool(progress.end_reason) and not is_scheduled
        if progress.has_final_evaluation:
            progress.previous_evaluation = (progress.accuracy, progress.test_loss)
            self._evaluate_model()

    def _evaluate_model(self) -> None:
        parts, progress = self.parts, self.parts.progress
        if server := parts.server:
            with parts.timer.measure("evaluation"):
                progress.accuracy, loss, counts = parts.memoizer.query(
                    "evaluate", lambda: tuple(parts.learner.evaluate(server.model))
                )
            progress.test_loss = loss if math.isfinite(loss) else None
            self.context.recorder.record(accuracy=progress.accuracy, loss=progress.test_loss)
            time_s, energy_j = estimate_inference_cost(
                parts.scenario, parts.devices.profiles, counts
            )
            self.context.recorder.record(inference_s=time_s, inference_j=energy_j)

    def _check_stop_conditions(self) -> str | None:
        parts, context = self.parts, self.context
        stop, devices, accuracy = (
            parts.scenario.stop,
            parts.devices,
            context.recorder.values["accuracy"],
        )
        if stop.accuracy is not None and (accuracy or 0) >= stop.accuracy:
            return "accuracy"
        eligible_mask = compute_eligible_mask(parts, context)
        remaining_mask = eligible_mask & (context.now < devices.availability.exit_tick)
        if not ((remaining_mask & devices.meter.alive_mask).any() or devices.computing_mask.any()):
            if not remaining_mask.any():
                return "paths" if eligible_mask.any() else "unreachable"
            remaining_ids = np.flatnonzero(remaining_mask)
            if devices.predict_return_tick(remaining_ids, context.now).min() == NEVER:
                return "batteries"
        if stop.time_s is not None and context.now_s >= stop.time_s:
            return "time"
        if stop.energy_j is not None and parts.progress.energy_j >= stop.energy_j:
            return "energy"
        return "rounds" if context.number >= parts.scenario.rounds else None
