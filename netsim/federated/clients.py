"""Local training on the host: client algorithm → ClientUpdate → transforms → privacy → store."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass, replace
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from netsim.config import Scenario
from netsim.core.records import ClientUpdate, DeviceIds, Floats, Mask
from netsim.core.registry import Component
from netsim.core.rng import create_rng
from netsim.core.vectors import (
    Moments,
    Vector,
    compute_moments,
    convert_like,
    is_finite,
    make_read_only,
)
from netsim.devices.table import DeviceTable
from netsim.errors import InputError
from netsim.federated.attacks import Adversary, HonestUpdates
from netsim.federated.privacy import GaussianMechanism
from netsim.federated.server import Server
from netsim.federated.update_store import PayloadSequence, UpdateStore
from netsim.federated.validation import call_component, validate_vector
from netsim.training.algorithms import Client
from netsim.training.interface import Learner, LocalResult, LocalTask


@dataclass(frozen=True)
class TrainingResults:
    """What the simulation needs of n local trainings. Arrays are (n,), and NaN where unknown."""

    operation_counts: Floats  # (n, 2, 4): dense and event-driven, by the fields of Operations
    spike_rate: Floats
    moments: Floats  # (n, 3), by the fields of Moments
    loss: Floats
    finite_mask: Mask


class Clients(Protocol):
    def train(
        self, device_ids: DeviceIds, step_counts: NDArray[np.int64], round_number: int
    ) -> TrainingResults: ...


@dataclass(frozen=True)
class EstimatedClients:
    """Expected operation counts, without training: for network-only runs and cost predictions."""

    learner: Learner
    std_per_step: Floats | None = None  # (K,) Without it, updates have unit variance.
    moments: Moments | None = None  # what every device reports, with privacy

    def train(
        self, device_ids: DeviceIds, step_counts: NDArray[np.int64], round_number: int
    ) -> TrainingResults:
        count, spike_rate = len(device_ids), self.learner.expected_spike_rate
        moments = np.tile(self.moments or [0.0, 1.0, np.nan], (count, 1))
        if self.std_per_step is not None:
            moments[:, 1] = self.std_per_step[device_ids] * step_counts
        return TrainingResults(
            self.learner.estimate_operations(device_ids, step_counts),
            np.full(count, np.nan if spike_rate is None else spike_rate),
            moments,
            np.full(count, np.nan),
            np.ones(count, bool),
        )


@dataclass(frozen=True)
class TrainingClients:
    """Trains each device from the broadcast model, and stores its update."""

    scenario: Scenario
    learner: Learner
    algorithm: Component
    transforms: Sequence[Component]
    server: Server
    store: UpdateStore
    devices: DeviceTable
    adversary: Adversary
    mechanism: GaussianMechanism | None

    def train(
        self, device_ids: DeviceIds, step_counts: NDArray[np.int64], round_number: int
    ) -> TrainingResults:
        """`device_ids` are in one cell."""
        cell = int(self.devices.cell[device_ids[0]])
        model, broadcast = self.server.encode_broadcast(round_number, cell)
        parameters, count = make_read_only(model.parameters), len(device_ids)
        started: deque[tuple[Client, dict[str, Vector]]] = deque()

        def iter_tasks() -> Iterator[LocalTask]:
            for device, step_count in zip(device_ids.tolist(), step_counts.tolist(), strict=True):
                sample_count = int(self.learner.sample_counts[device])
                state = self.store.get_state(device, parameters)
                client = Client(
                    *(self.scenario, device, round_number, sample_count, step_count),
                    *(parameters, broadcast, dict(state)),
                )
                started.append((client, state))
                yield self._create_task(client)

        results = TrainingResults(
            *(np.empty((count, 2, 4)), np.empty(count), np.empty((count, 3)), np.empty(count)),
            np.empty(count, bool),
        )
        for index, result in enumerate(self.learner.train(model, iter_tasks(), round_number)):
            client, initial_state = started.popleft()
            with np.errstate(over="ignore", invalid="ignore"):  # a diverged update is reported
                update = self._build_update(client, initial_state, result)
                update = self._apply_transforms(update, round_number)
                if self.mechanism and self.adversary.honest_mask[client.device]:
                    rng = create_rng(self.scenario.seed, "privacy", round_number, client.device)
                    update = self.mechanism.apply(update, initial_state, rng)
            payload, work = self.store.flatten(update), result.work
            results.moments[index] = update.moments or compute_moments(payload)
            is_valid = np.isfinite(results.moments[index]).all() and is_finite(update.buffers)
            if is_valid:
                self.store.put(update, payload)
            results.finite_mask[index] = is_valid
            results.operation_counts[index] = astuple(work.dense), astuple(work.event_driven)
            results.spike_rate[index] = math.nan if work.spike_rate is None else work.spike_rate
            results.loss[index] = math.nan if update.loss is None else update.loss
        if not self.adversary.honest_mask[device_ids].all():
            with np.errstate(over="ignore", invalid="ignore"):
                self._apply_attacks(device_ids, results, round_number)
        return results

    def _apply_attacks(
        self, device_ids: DeviceIds, results: TrainingResults, round_number: int
    ) -> None:
        """Replace the attackers' stored payloads, and their moments in `results`."""
        payloads, like = self.store.payloads, self.server.model.parameters

        def summarize_payloads(ids: DeviceIds) -> HonestUpdates:
            sequence = PayloadSequence(self.store, ids, np.ones(len(ids), bool), like)
            return HonestUpdates(sequence, len(ids))

        honest_ids = np.array([k for k in payloads if self.adversary.honest_mask[k]], np.intp)
        honest = summarize_payloads(honest_ids)
        for index, device in enumerate(device_ids.tolist()):
            if not ((attack := self.adversary.get_attack(device)) and results.finite_mask[index]):
                continue
            known = honest if honest.count else summarize_payloads(device_ids[[index]])
            rng = create_rng(self.scenario.seed, "attack", round_number, device)
            original = make_read_only(convert_like(payloads[device], like))
            crafted = call_component(attack, "craft_payload", original, known, rng)
            payloads[device] = validate_vector(
                attack, "craft_payload", crafted, like, len(original)
            )
            results.moments[index] = compute_moments(convert_like(payloads[device], like))
            results.finite_mask[index] = np.isfinite(results.moments[index]).all()

    def _create_task(self, client: Client) -> LocalTask:
        method = "compute_gradient_offset"
        if (offset := call_component(self.algorithm, method, client)) is not None:
            offset = validate_vector(self.algorithm, method, offset, client.parameters)
        loss_function = self.algorithm.instance.compute_loss
        if loss_function is not None:
            loss_function = lambda *args: call_component(self.algorithm, "compute_loss", *args)  # noqa: E731
        label_map = self.adversary.get_label_map(client.device, self.learner.dataset_spec.classes)
        return LocalTask(client.device, client.step_count, offset, loss_function, label_map)

    def _build_update(
        self, client: Client, initial_state: dict[str, Vector], result: LocalResult
    ) -> ClientUpdate:
        client.learning_rate = result.learning_rate
        vectors = call_component(self.algorithm, "build_payload", client, result.update)
        if undeclared := client.state.keys() - initial_state.keys():
            raise InputError(
                f"training.algorithm: {self.algorithm.name} sets client.state[{min(undeclared)!r}]"
                f", but its state_names are {tuple(initial_state)}"
            )
        state = {
            name: validate_vector(self.algorithm, "build_payload", vector, client.parameters)
            for name, vector in client.state.items()
            if vector is not initial_state[name]
        }
        update = ClientUpdate(client.device, vectors, result.buffers, result.loss, state=state)
        update = self._validate_update(self.algorithm, "build_payload", update)
        is_same = [id(vector) for vector in update.vectors.values()] == [id(result.update)]
        if result.moments and is_same and self.algorithm.is_builtin:  # a plug-in may write in place
            return replace(update, moments=Moments(*result.moments))
        return update

    def _apply_transforms(self, update: ClientUpdate, round_number: int) -> ClientUpdate:
        for index, transform in enumerate(self.transforms):
            rng = create_rng(self.scenario.seed, f"transform {index}", round_number, update.device)
            result = call_component(transform, "apply", replace(update, moments=None), rng)
            update = self._validate_update(transform, "apply", result)
        return update

    def _validate_update(self, source: Component, method: str, update: object) -> ClientUpdate:
        names, like = self.store.upload_names, self.server.model.parameters
        vectors = update.vectors if isinstance(update, ClientUpdate) else None
        if not isinstance(update, ClientUpdate) or not isinstance(vectors, dict):
            expected = "a dict of vectors" if isinstance(update, ClientUpdate) else "a ClientUpdate"
            raise InputError(f"{source.key}: {method}() of {source.name} must return {expected}")
        if vectors.keys() != set(names):
            raise InputError(
                f"{source.key}: {method}() of {source.name} returned the vectors "
                f"{sorted(vectors)}; expected the algorithm's upload_names, {sorted(names)}"
            )
        validated = {name: validate_vector(source, method, vectors[name], like) for name in names}
        return replace(update, vectors=validated)
