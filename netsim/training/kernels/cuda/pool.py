"""The workers of one learner: how many there are, and which devices each of them trains."""

import copy
import gc
from collections.abc import Sequence
from itertools import batched

import torch

from netsim.training.counts import ModelSummary
from netsim.training.kernels.cuda.workers import Cohort, Replica, SharedInputs, Worker
from netsim.training.network import Network
from netsim.training.state import FlatState

MAX_REPLICA_COUNT = 8
MIN_COHORT_SIZE, MAX_COHORT_SIZE = 4, 64
MAX_COHORT_STEP_MACS = 2e9
_MEMORY_FRACTION = 0.25  # of the card's memory: for the replicas, and again for the data
_INTERPRETER_BUDGET_BYTES = 2**32
_PARAMETER_BYTES = 40  # parameters, gradients, optimizer state, offsets and a float64 update
_ACTIVATION_COPIES = 10  # currents, spikes and their gradients, in a graph's pool and outside it


def get_memory_budget(device: torch.device) -> float:
    """Return bytes. They follow the card's size, not its free memory, so that runs repeat."""
    if device.type != "cuda":
        return _INTERPRETER_BUDGET_BYTES
    return _MEMORY_FRACTION * torch.cuda.get_device_properties(device).total_memory


def estimate_member_bytes(summary: ModelSummary, batch_size: int, dtype: torch.dtype) -> float:
    """Return the GPU memory of training one device."""
    activation_bytes = _ACTIVATION_COPIES * dtype.itemsize * batch_size * summary.activation_count
    return activation_bytes + _PARAMETER_BYTES * summary.parameter_count + 4 * summary.frozen_count


def round_cohort_size(device_count: int) -> int:
    """Round up to three significant bits: few sizes need a graph, and under 1/5 is padding."""
    unit = 1 << max(0, device_count.bit_length() - 3)
    return -(-device_count // unit) * unit


class WorkerPool:
    """Creates workers on demand, as copies of `network`.

    Attributes
    ----------
    eager_replica
        Runs `network` itself, without graphs.
    replica_limit
        The number of replicas with graphs. With 0, `eager_replica` trains every device.
    cohort_limit
        The size of the largest cohort. With 0, there are no cohorts.
    """

    def __init__(self, network: Network, flat_state: FlatState, shared: SharedInputs) -> None:
        if flat_state.vector.is_cuda:
            gc.collect()  # an earlier run's graphs hold memory, and may share these streams
        self.shared = shared
        self.eager_replica = Replica(network, flat_state, shared, uses_graphs=False)
        self._replicas: dict[int, Replica] = {}
        self._cohorts: dict[int, Cohort] = {}
        summary, batch_size = network.summary, shared.config.batch_size
        self._member_bytes = estimate_member_bytes(summary, batch_size, network.execution.dtype)
        capacity = int(get_memory_budget(flat_state.vector.device) // self._member_bytes)
        self.replica_limit = min(capacity, MAX_REPLICA_COUNT)
        is_small = summary.per_sample.macs * batch_size < MAX_COHORT_STEP_MACS
        # Cohorts of several sizes may coexist. A power of two is never rounded up.
        limit = min(2 ** (capacity // 4).bit_length() // 2, MAX_COHORT_SIZE)
        self.cohort_limit = limit if is_small and limit >= MIN_COHORT_SIZE else 0

    def estimate_bytes(self, device_count: int) -> float:
        """Return the memory of all workers that rounds of up to `device_count` devices create."""
        limit = min(device_count, self.cohort_limit)
        sizes = {round_cohort_size(count) for count in range(MIN_COHORT_SIZE, limit + 1)}
        return self._member_bytes * (1 + min(device_count, self.replica_limit) + sum(sizes))

    def _copy_network(self) -> tuple[Network, FlatState]:
        original = self.eager_replica.network
        network = copy.deepcopy(original)
        pairs = zip(original.model.parameters(), network.model.parameters(), strict=True)
        for source, target in pairs:  # `deepcopy` drops these, and Norse masks gradients with one
            for hook in (source._backward_hooks or {}).values():
                target.register_hook(hook)
        return network, FlatState(network.model)

    def create_cohort(self, member_count: int) -> Cohort:
        return Cohort(*self._copy_network(), self.shared, member_count)

    def get_replica(self, index: int) -> Replica:
        if not self.replica_limit:
            return self.eager_replica
        index %= self.replica_limit
        if index not in self._replicas:
            self._replicas[index] = Replica(*self._copy_network(), self.shared, uses_graphs=True)
        return self._replicas[index]

    def disable_graphs(self) -> None:
        self.replica_limit = self.cohort_limit = 0
        self._replicas.clear()

    def assign_groups[T](self, groups: Sequence[Sequence[T]]) -> list[tuple[Worker, Sequence[T]]]:
        """Divide `groups` of tasks with equal batch sizes into jobs, and choose their workers."""
        assignments: list[tuple[Worker, Sequence[T]]] = []
        single_tasks: list[T] = []
        for group in groups:
            for tasks in batched(group, self.cohort_limit or 1, strict=False):
                if len(tasks) < MIN_COHORT_SIZE:
                    single_tasks += tasks
                    continue
                size = round_cohort_size(len(tasks))
                if size not in self._cohorts:
                    self._cohorts[size] = self.create_cohort(size)
                assignments.append((self._cohorts[size], tasks))
        return assignments + [(self.get_replica(i), [task]) for i, task in enumerate(single_tasks)]
