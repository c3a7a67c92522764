"""Local training and aggregation as memoized operations."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from netsim.core.records import DeviceIds, Floats
from netsim.federated.clients import Clients, TrainingResults
from netsim.link.grouped import list_receptions
from netsim.simulation.context import RoundContext
from netsim.simulation.phases.aggregation import AggregationPhase
from netsim.simulation.phases.design import Upload
from netsim.simulation.reuse.memoizer import Operation, TrainingMemoizer


@dataclass(frozen=True)
class MemoizedClients:
    clients: Clients
    memoizer: TrainingMemoizer

    def train(
        self, device_ids: DeviceIds, step_counts: NDArray[np.int64], round_number: int
    ) -> TrainingResults:
        inputs = (device_ids.copy(), step_counts.copy(), round_number)
        fields, _ = self.memoizer.execute(
            lambda: ("train", *inputs),
            lambda: vars(self.clients.train(*inputs)),
            trains_round=round_number,
        )
        return TrainingResults(**fields)


@dataclass
class MemoizedAggregationPhase(AggregationPhase):
    memoizer: TrainingMemoizer

    def _apply_sum(
        self,
        uploads: list[Upload],
        cell_weights: Floats,
        sender_ids: DeviceIds,
        weights: Floats,
        damping: float,
    ) -> bool:
        arguments = (cell_weights, sender_ids, weights, damping)

        def get_inputs() -> tuple[Any, ...]:
            step_counts = self.devices.settings["local_steps"][sender_ids]
            return (
                *("aggregate", self.context.number, arguments, step_counts),
                *(self.scheduler_state.correlation, list(map(self._get_upload_inputs, uploads))),
            )

        def detach() -> Operation:
            return partial(self._copy_for_replay()._record_effects, list(uploads), *arguments)

        operation = partial(self._record_effects, uploads, *arguments)
        effects, is_reused = self.memoizer.execute(get_inputs, operation, detach=detach)
        if is_reused:
            self.context.recorder.record(**effects["columns"])
            self.scheduler_state.correlation = effects["correlation"]
            for index, correlation in enumerate(effects["upload_correlations"]):
                request = replace(uploads[index].request, correlation=correlation)
                uploads[index] = replace(uploads[index], request=request)
        return effects["is_finite"]

    def _get_upload_inputs(self, upload: Upload) -> tuple[Any, ...]:
        request, plan = upload.request, upload.plan
        receptions = [
            (
                *(part.devices, part_plan.weights, part_plan.transceiver is None),
                self.uplink.scheme.get_reception_inputs(part, part_plan),
            )
            for part, part_plan in list_receptions(request, plan)
        ]
        return (
            *(request.cell, request.devices, request.mean, request.std, request.correlation),
            *(plan.weights, [group.weight for group in plan.groups], receptions),
        )

    def _record_effects(self, uploads: list[Upload], *arguments: Any) -> dict[str, Any]:
        """Apply the sum, and return its effects outside the learning state."""
        values = self.context.recorder.values
        previous_values = dict(values)
        apply_sum: Callable[..., bool] = super()._apply_sum
        with np.errstate(over="ignore", invalid="ignore"):  # a replay is outside `update_model`
            is_finite = apply_sum(uploads, *arguments)
        return {
            "is_finite": is_finite,
            "columns": {k: v for k, v in values.items() if v is not previous_values.get(k)},
            "correlation": self.scheduler_state.correlation,
            "upload_correlations": [upload.request.correlation for upload in uploads],
        }

    def _copy_for_replay(self) -> MemoizedAggregationPhase:
        """Return a phase that shares only the learning state with the simulation."""
        context = self.context
        return replace(
            self,
            context=RoundContext(context.start_tick, context.channels, context.coverage_mask),
            devices=self.devices.copy_for_prediction(),
            scheduler_state=self.scheduler_state.copy(),
        )
