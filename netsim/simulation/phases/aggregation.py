"""From the uploads to the next global model: uplink → aggregator → server optimizer."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from netsim.config import Scenario
from netsim.core.records import DeviceIds, Floats, Status
from netsim.core.rng import create_rng
from netsim.core.vectors import (
    Vector,
    compute_squared_norm,
    convert_like,
    create_zeros,
    make_read_only,
    to_numpy,
)
from netsim.devices.table import DeviceTable
from netsim.federated.aggregators import Aggregator
from netsim.federated.scheduler_state import SchedulerState
from netsim.federated.scheduling import Admission
from netsim.federated.server import Server
from netsim.federated.update_store import PayloadSequence, UpdateStore
from netsim.link.coordination import compute_error_covariance
from netsim.link.grouped import list_receptions
from netsim.link.uplink import Plan, Request, Transmission
from netsim.link.validation import ValidatingUplink
from netsim.simulation.context import RoundContext
from netsim.simulation.phases.design import Upload
from netsim.simulation.progress import HostTimer
from netsim.training.algorithms import ServerRound


@dataclass(frozen=True)
class RoundOutcome:
    uploads: list[Upload]
    diverged: bool = False  # the step was not finite, and the model was kept


@dataclass
class AggregationPhase:
    context: RoundContext
    scenario: Scenario
    devices: DeviceTable
    scheduler_state: SchedulerState
    uplink: ValidatingUplink
    store: UpdateStore
    server: Server | None  # None without training
    timer: HostTimer

    def update_model(self, uploads: list[Upload], admission: Admission) -> RoundOutcome:
        """Weight each cell by its senders' admitted weights, and apply the sum."""
        if not uploads:
            return RoundOutcome(uploads, diverged=not self._finish_round())
        totals = np.array([admission.weights[upload.sender_ids].sum() for upload in uploads])
        cell_weights = totals / totals.sum()
        sender_ids = np.concatenate([upload.sender_ids for upload in uploads])
        weights = np.concatenate(
            [w * u.plan.weights[u.sending_mask] for w, u in zip(cell_weights, uploads, strict=True)]
        )
        uploads, is_finite = list(uploads), True
        if self.server:
            with self.timer.measure("aggregation"), np.errstate(over="ignore", invalid="ignore"):
                damping = self._compute_damping(sender_ids, admission)
                is_finite = self._apply_sum(uploads, cell_weights, sender_ids, weights, damping)

        predicted = [self.uplink.predict_mse(upload.request, upload.plan) for upload in uploads]
        designed = [upload.plan.mse_designed for upload in uploads]
        self.context.recorder.record(
            mse_predicted=_combine_errors(uploads, cell_weights, predicted, estimated=False),
            mse_designed=_combine_errors(uploads, cell_weights, designed, estimated=True),
        )
        self.context.recorder.record_devices(sender_ids, weight=weights)
        self.scheduler_state.participations[sender_ids] += 1
        self.devices.release(sender_ids, Status.UPLOADED)
        self.context.log_event("update")
        return RoundOutcome(uploads, diverged=not (is_finite and self._finish_round()))

    def _finish_round(self) -> bool:
        with np.errstate(over="ignore", invalid="ignore"):
            return self.server is None or self.server.finish_round(self.context.number)

    def _apply_sum(
        self,
        uploads: list[Upload],
        cell_weights: Floats,
        sender_ids: DeviceIds,
        weights: Floats,
        damping: float,
    ) -> bool:
        assert self.server
        server, size = self.server, uploads[0].request.parameters
        error = create_zeros(size, server.model.parameters)
        sums = self._receive_sums(uploads, cell_weights, error)
        ends = np.cumsum([0, *(len(upload.sender_ids) for upload in uploads)])
        for cells in server.split_cells(len(uploads)):
            senders = slice(ends[cells.start], ends[cells.stop])
            total = 1.0 if cells == slice(0, len(uploads)) else cell_weights[cells].sum()
            cell_sums = islice(sums, cells.stop - cells.start)
            if uploads[0].plan.groups:  # each cell has applied the rule already
                payload = Aggregator().aggregate(cell_sums, cell_weights[cells] / total)
            else:
                payload = server.aggregate(cell_sums, cell_weights[cells] / total, size)
            for _ in cell_sums:  # an aggregator may stop early, and every upload still takes place
                pass
            cell = uploads[cells.start].request.cell
            if not self._apply_payload(
                cell, payload, sender_ids[senders], weights[senders] / total, damping
            ):
                return False
        squared_error = compute_squared_norm(error)
        self.context.recorder.record(
            mse_measured=squared_error / size,
            noise_norm=math.sqrt(squared_error),
            train_loss=float(weights @ self.devices.jobs["loss"][sender_ids]),
        )
        return True

    def _apply_payload(
        self, cell: int, payload: Vector, sender_ids: DeviceIds, weights: Floats, damping: float
    ) -> bool:
        assert self.server
        server, devices, buffers = self.server, self.devices, self.server.get_model(cell).buffers
        if not server.estimate_buffers:
            # Noise would turn a variance negative, so buffers are averaged over the control link.
            previous, mean = to_numpy(buffers), np.zeros(len(buffers))
            for device, weight in zip(sender_ids.tolist(), weights, strict=True):
                mean += weight * to_numpy(self.store.buffers[device]).astype(float)
            damped = (damping * mean + (1 - damping) * previous).astype(np.float32)
            buffers = convert_like(damped, buffers)
        server_round = ServerRound(
            scenario=self.scenario,
            round=self.context.number,
            weights=weights,
            step_counts=devices.settings["local_steps"][sender_ids],
            sample_fractions=devices.sample_counts[sender_ids] / devices.sample_counts.sum(),
            commit_fractions=np.ones(len(sender_ids)),
            broadcast=dict(server.broadcast_vectors),
        )
        sums = self.store.unflatten(payload)
        if is_finite := server.update_model(cell, sums, buffers, server_round, damping):
            self.store.commit_state(sender_ids, server_round.commit_fractions)
        return is_finite

    def _receive_sums(
        self, uploads: list[Upload], cell_weights: Floats, error: Vector
    ) -> Iterator[Vector]:
        """Yield each cell's estimate, add its error to `error`, and note its correlation."""
        assert self.server
        # With privacy, the exact sum must not influence anything that the server does.
        measures_correlation = self.scenario.privacy.clip_norm is None
        for index, upload in enumerate(uploads):
            request, plan = upload.request, upload.plan
            rng = create_rng(self.scenario.seed, "noise", self.context.number, request.cell)
            sent = self._create_transmission(request, plan, rng)
            correlation = _measure_correlation(upload, sent.exact) if measures_correlation else None
            if correlation is not None:
                self.scheduler_state.correlation = correlation
                request = replace(request, correlation=correlation)
                uploads[index] = replace(upload, request=request)
            if plan.groups:
                estimate, result = self._receive_groups(request, plan, rng)
            else:
                estimate = result = self.uplink.receive(request, plan, sent)
            error += float(cell_weights[index]) * (estimate - sent.exact)
            yield result

    def _receive_groups(
        self, request: Request, plan: Plan, rng: np.random.Generator
    ) -> tuple[Vector, Vector]:
        """Return the weighted mean of a cell's separate sums, and the rule's result on them."""
        assert self.server
        vectors = []
        for group_request, group_plan in list_receptions(request, plan):
            sent = self._create_transmission(group_request, group_plan, rng)
            vectors.append(self.uplink.receive(group_request, group_plan, sent))
        weights = np.array([group.weight for group in plan.groups])
        mean = Aggregator().aggregate(vectors, weights)
        return mean, self.server.aggregate(iter(vectors), weights, request.parameters)

    def _create_transmission(
        self, request: Request, plan: Plan, rng: np.random.Generator
    ) -> Transmission:
        assert self.server
        like = self.server.model.parameters
        payloads = PayloadSequence(self.store, request.devices, plan.weights > 0, like)
        exact = create_zeros(request.parameters, like)
        for weight, payload in zip(plan.weights.tolist(), payloads, strict=True):
            exact += weight * payload
        sent = Transmission(payloads, make_read_only(exact), rng, self.store.uplink_memory)
        if (interferers := plan.interferers) is not None:
            sending_mask = interferers.transmit.any(axis=0)
            updates = PayloadSequence(self.store, interferers.devices, sending_mask, like)
            sent = replace(sent, interfering_updates=updates)
        return sent

    def _compute_damping(self, sender_ids: DeviceIds, admission: Admission) -> float:
        """Return the mean discount for staleness, which normalizing the weights took out."""
        if not self.scenario.aggregation.damp_stale:
            return 1.0
        sample_counts = self.devices.sample_counts[sender_ids]
        return float(np.average(admission.discount[sender_ids], weights=sample_counts))


def _combine_errors(
    uploads: list[Upload], weights: Floats, errors: list[float | None], estimated: bool
) -> float | None:
    """Return the error of the weighted sum of the cells' estimates, if all errors are known."""
    terms = [w**2 * mse for w, mse in zip(weights.tolist(), errors, strict=True) if mse is not None]
    if len(terms) < len(errors):
        return None
    requests, plans = [upload.request for upload in uploads], [upload.plan for upload in uploads]
    return sum(terms) + compute_error_covariance(requests, plans, weights, estimated)


def _measure_correlation(upload: Upload, exact: Vector) -> float | None:
    """Return the correlation between two updates that explains the variance of their sum."""
    amplitudes = upload.plan.weights * upload.request.std
    independent = float(amplitudes @ amplitudes)
    cross = float(amplitudes.sum()) ** 2 - independent
    is_analog = any(plan.transceiver for _, plan in list_receptions(upload.request, upload.plan))
    if not is_analog or not cross > 1e-9 * independent:
        return None
    mean = float(upload.plan.weights @ upload.request.mean)
    variance = compute_squared_norm(exact) / len(exact) - mean**2
    return min(max((variance - independent) / cross, 0.0), 1.0) if math.isfinite(variance) else None
