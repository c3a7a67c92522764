"""Memoization of the operations that read or change the learning state.

The learning state is the server, the stored vectors and the state of the learning components. A
hash chain identifies it: each operation's inputs extend the hash of the state before it. If an
earlier run recorded an operation under that hash, its result is used and the operation is only
queued. Loading that run's snapshot of a later state empties the queue. At a cache miss, the queue
is executed first, so the results are always those of a run without reuse.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from netsim.core.records import Mask
from netsim.core.registry import Component
from netsim.core.state import validate_state_keys
from netsim.errors import InputError, RunError
from netsim.federated.server import Server
from netsim.federated.update_store import UpdateStore
from netsim.simulation.reuse.identity import compute_hash
from netsim.storage.training_record import TrainingRecordReader, TrainingRecordWriter
from netsim.storage.vector_store import VectorStore

MAX_QUEUED_DEVICE_ROUNDS = 200_000  # each queued round holds its channels and a device table
MAX_SNAPSHOT_BYTES = 900e6  # SQLite's limit on a value is 1 GB
SNAPSHOT_OVERHEAD_BYTES = 4096
type Operation = Callable[[], Any]  # returns plain data


@dataclass(frozen=True)
class LearningState:
    server: Server
    components: Mapping[str, Component]  # by checkpoint key
    vectors: VectorStore


@dataclass(frozen=True)
class _QueuedOperation:
    operation: Operation
    result_hash: str
    trains_round: int | None


class TrainingMemoizer:
    """Executes every operation directly until `enable` is called.

    Attributes
    ----------
    training_hash
        Identifies the learning state after all operations so far. Empty if one was not hashed.
    reused_round_count
        The rounds whose local training was never executed.
    """

    def __init__(self) -> None:
        self.training_hash, self.reused_round_count = "initial", 0
        self.is_enabled = False
        self.writer: TrainingRecordWriter | None = None
        self._queue: list[_QueuedOperation] = []
        self._queued_device_rounds = 0
        self._snapshot_bytes = 0.0  # of those recorded so far

    def enable(
        self,
        base_hash: str,
        state: LearningState,
        sources: Sequence[TrainingRecordReader],
        writer: TrainingRecordWriter | None,
        snapshot_budget_bytes: float,
        round_limit: int,
    ) -> None:
        """Read results from `sources`, and record them with `writer`."""
        self.is_enabled = bool(self.training_hash)
        self._base_hash, self._state, self._sources = base_hash, state, list(sources)
        self.writer = writer
        self._snapshot_budget_bytes, self._round_limit = snapshot_budget_bytes, round_limit

    @property
    def is_current(self) -> bool:
        """Whether the learning state includes every operation so far."""
        return not self._queue

    def execute(
        self,
        get_inputs: Callable[[], tuple[Any, ...]],
        operation: Operation,
        *,
        detach: Callable[[], Operation] | None = None,
        trains_round: int | None = None,
    ) -> tuple[Any, bool]:
        """Return the result of an operation that changes the state, and whether it was reused.

        Parameters
        ----------
        get_inputs
            Returns the operation's name, and all that it depends on besides the learning state.
        detach
            Returns an `operation` that is valid in later rounds. Default: `operation` itself.
        trains_round
            The round's number, if the operation is local training.
        """
        if not self.is_enabled:
            self.training_hash = ""
            return operation(), False
        key = compute_hash(self._base_hash, self.training_hash, get_inputs())
        # A source without this state has no later one either.
        while self._sources and (result := self._sources[0].get(key)) is None:
            del self._sources[0]
        if is_reused := bool(self._sources):
            queued = detach() if detach else operation
            self._queue.append(_QueuedOperation(queued, compute_hash(result), trains_round))
        else:
            self.execute_queue()
            result = operation()
        self.training_hash = key
        if self.writer:
            self.writer.put(key, result)
        return result, is_reused

    def query(self, name: str, operation: Operation) -> Any:
        """Return the result of an operation that reads the learning state and nothing else."""
        if not self.is_enabled:
            return operation()
        key = compute_hash(self._base_hash, self.training_hash, name)
        results = (source.get(key) for source in self._sources)
        if (result := next((item for item in results if item is not None), None)) is None:
            self.execute_queue()
            result = operation()
        if self.writer:
            self.writer.put(key, result)
        return result

    def end_round(self, round_number: int, store: UpdateStore, busy_mask: Mask) -> None:
        """Delete the updates outside `busy_mask` (K,), and load or record a snapshot."""
        busy_mask = busy_mask.copy()

        def retain_updates() -> bool:
            store.retain(busy_mask)
            return True

        self.execute(lambda: ("retain", busy_mask), retain_updates)
        if not self.is_enabled:
            return
        if self._queue:
            self._queued_device_rounds += len(busy_mask)
            is_loaded = any(map(self._load_snapshot, self._sources))
            if not is_loaded and self._queued_device_rounds > MAX_QUEUED_DEVICE_ROUNDS:
                self.execute_queue()
        elif self.writer and round_number < self._round_limit:  # the checkpoint has the last state
            self._record_snapshot(self.writer, round_number)

    def execute_queue(self) -> None:
        """Bring the learning state up to date by executing the operations that were skipped."""
        for queued in self._queue:
            if compute_hash(queued.operation()) != queued.result_hash:
                raise RunError(
                    "training did not reproduce the results of the run that it reused. "
                    "Run again without --reuse-training."
                )
        self._queue, self._queued_device_rounds = [], 0

    def state_dict(self) -> dict[str, Any]:
        return {
            "training_hash": self.training_hash,
            "reused_rounds": self.reused_round_count,
            "snapshot_bytes": self._snapshot_bytes,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        validate_state_keys("the training record", state, self.state_dict())
        self.training_hash, self.reused_round_count = state["training_hash"], state["reused_rounds"]
        self._snapshot_bytes = state["snapshot_bytes"]

    def _get_snapshot_key(self) -> str:
        return f"snapshot {self.training_hash}"

    def _record_snapshot(self, writer: TrainingRecordWriter, round_number: int) -> None:
        """Record snapshots at even intervals, so that together they fit the budget."""
        server, vectors = self._state.server, self._state.vectors
        parts = {key: part.state_dict() for key, part in self._state.components.items()}
        parts["server"] = server.state_dict()
        size_bytes = SNAPSHOT_OVERHEAD_BYTES + _count_bytes(parts) + vectors.count_bytes()
        budget_bytes = self._snapshot_budget_bytes
        if size_bytes > min(budget_bytes - self._snapshot_bytes, MAX_SNAPSHOT_BYTES):
            return
        interval = math.ceil(self._round_limit / (budget_bytes // size_bytes + 1))
        if round_number % interval == 0:
            stored_vectors = {key: vectors.get(key) for key in vectors.list_keys()}
            writer.put(self._get_snapshot_key(), (parts, stored_vectors))
            self._snapshot_bytes += size_bytes

    def _load_snapshot(self, source: TrainingRecordReader) -> bool:
        """Replace the learning state by that of `source`, if it has stored the current one."""
        state, staged = self._state, VectorStore(None, self._state.vectors.free_bytes)
        if snapshot := source.get(self._get_snapshot_key()):
            parts, vectors = snapshot
            for key, vector in vectors.items():
                staged.put(key, vector)
        elif stored := source.read_checkpoint(self.training_hash):
            parts, source_store = stored
            try:  # copy them first, since a source that is running deletes its old files
                for key in source_store.list_keys():
                    staged.put(key, source_store.get(key))
            except InputError:
                return False
        else:
            return False
        if any(parts[key]["unsaved"] for key in state.components):
            return False

        state.server.load_state_dict(parts["server"])
        for name, component in state.components.items():
            component.load_state_dict(parts[name])
        for key in state.vectors.list_keys():
            state.vectors.remove(key)
        for key in staged.list_keys():
            state.vectors.put(key, staged.get(key))
        self.reused_round_count += len({entry.trains_round for entry in self._queue} - {None})
        self._queue, self._queued_device_rounds = [], 0
        return True


def _count_bytes(value: Any) -> int:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return sum(map(_count_bytes, value))
    return getattr(value, "nbytes", 0)
