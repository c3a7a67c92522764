"""The two ways to train on a stream: a replica of the model for one device, a cohort for many."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from netsim.config.learning import TrainingConfig
from netsim.training.counts import OperationTotals
from netsim.training.interface import LossFunction, ModelState, Vector
from netsim.training.kernels.cuda.counting import DeviceCounter
from netsim.training.kernels.cuda.graphs import GraphStream
from netsim.training.kernels.cuda.splits import Batch, HostSplit, ResidentSplit
from netsim.training.network import Network
from netsim.training.optimizers import LocalOptimizer, compute_gradients
from netsim.training.state import FlatState, as_tensor, get_buffer_shapes

_TOTAL_COUNT = 1 + len(fields(OperationTotals))  # the sum of the losses, then the operations
SCORE_COUNT = 1 + _TOTAL_COUNT  # the correct predictions come first


@dataclass(frozen=True)
class SharedInputs:
    """What every worker reads. Graphs hold the tensors' addresses, so they change in place."""

    config: TrainingConfig
    train_split: ResidentSplit | HostSplit
    test_split: ResidentSplit | HostSplit
    global_state: ModelState
    learning_rate: Tensor  # ()


class TrainingJob:
    """The local training of n devices whose batches have equal sizes, and its results.

    Create it on the stream that will read the results.

    Attributes
    ----------
    updates, buffers : (n, d), (n, b)
    statistics : float64 (n, 3 + fields)
        The update's mean and variance, the sum of the losses, and the `OperationTotals`.
    """

    def __init__(
        self,
        state: ModelState,
        seed: int,
        batches: Sequence[Iterable[Batch]],
        gradient_offsets: Sequence[Vector] = (),
        loss_function: LossFunction | None = None,
    ) -> None:
        self.seed, self.batches = seed, batches
        self.gradient_offsets, self.loss_function = gradient_offsets, loss_function
        self.updates: Tensor = state.parameters.new_empty(len(batches), len(state.parameters))
        self.buffers: Tensor = state.buffers.new_empty(len(batches), len(state.buffers))
        shape = len(batches), 2 + _TOTAL_COUNT
        self.statistics = self.updates.new_empty(shape, dtype=torch.float64)


class Worker(ABC):
    """Trains `member_count` devices at once on its own stream, with one graph per batch size."""

    def __init__(
        self,
        network: Network,
        flat_state: FlatState,
        shared: SharedInputs,
        parameters: Sequence[Tensor],
        member_count: int,
        uses_graphs: bool,
    ) -> None:
        self.network, self.flat_state, self.member_count = network, flat_state, member_count
        self.stream = GraphStream(flat_state.vector.device, uses_graphs)
        self._shared, self._parameters = shared, parameters
        self._global_parameters = flat_state.create_views(shared.global_state.parameters)
        self._totals = flat_state.vector.new_zeros(member_count, _TOTAL_COUNT, dtype=torch.float64)
        self._offsets: list[Tensor] = []
        self._counters: dict[tuple[str, int], DeviceCounter] = {}
        self._optimizer = LocalOptimizer(
            parameters, shared.config, shared.learning_rate, fused=True
        )
        self._optimizer.step([torch.zeros_like(p) for p in parameters])  # allocates its state

    def train_devices(self, job: TrainingJob) -> Iterator[None]:
        """Enqueue `job`, yielding after each step so that other streams receive work too."""
        self.stream.seed_generators(job.seed)
        self._load_global_state()
        self._load_offsets(job.gradient_offsets)
        self._optimizer.zero_state()
        self._totals.zero_()
        has_offsets = bool(job.gradient_offsets)
        take_step = partial(self._take_step, has_offsets, job.loss_function)
        for batches in zip(*job.batches, strict=True):
            arguments = self._shared.train_split.prepare_batches(batches, self.member_count)
            key = "train", len(batches[0].indices), has_offsets
            self.stream.run_function(key, take_step, arguments)
            yield
        self._store_results(job.updates, job.buffers)
        variances, means = torch.var_mean(job.updates.double(), 1, correction=0, keepdim=True)
        torch.cat([means, variances, self._totals[: len(means)]], 1, out=job.statistics)

    def _load_offsets(self, gradient_offsets: Sequence[Vector]) -> None:
        if gradient_offsets and not self._offsets:
            self._offsets = [torch.zeros_like(parameter) for parameter in self._parameters]
        for member, vector in enumerate(gradient_offsets):
            views = self.flat_state.create_views(as_tensor(vector).to(self.stream.device))
            torch._foreach_copy_([self._select_member(t, member) for t in self._offsets], views)

    def _encode_batches(self, split: Any, arguments: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        inputs, labels = split.encode_batches(*arguments)
        return (inputs if self.network.channels_last else inputs.contiguous()), labels

    def _start_counter(self, mode: str, batch_size: int) -> DeviceCounter:
        """Each graph has its own counter, whose coefficients it reads."""
        if (mode, batch_size) not in self._counters:
            self._counters[mode, batch_size] = DeviceCounter(
                self.network.config.spiking, self.network.counts_integers, self.stream.device
            )
        counter = self._counters[mode, batch_size]
        counter.start_pass()
        return counter

    def _take_step(
        self, has_offsets: bool, loss_function: LossFunction | None, *arguments: Tensor
    ) -> None:
        network, config = self.network, self._shared.config
        inputs, labels = self._encode_batches(self._shared.train_split, arguments)
        batch_size = labels.shape[1]
        network.set_mode(training=True, use_batch_statistics=batch_size > 1)
        counter = self._start_counter("train", batch_size)

        def compute_loss(inputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
            with counter.hook_neurons(network.compiled_model), counter:
                logits = network.compute_logits(inputs)
            if loss_function is None:
                return cross_entropy(logits, labels), counter.stack_counts()
            return loss_function(logits, labels, network.model), counter.stack_counts()

        with torch.enable_grad():
            losses, counts = self._map_members(compute_loss, inputs, labels)
            gradients = compute_gradients(
                losses.sum(),
                self._parameters,
                config.proximal_mu,
                self._global_parameters if config.proximal_mu else [],
                self._offsets if has_offsets else [],
            )
        self._optimizer.step(
            [_match_layout(*pair) for pair in zip(gradients, self._parameters, strict=True)]
        )
        counter.totals.macs += network.summary.other_macs * batch_size
        self._totals[:, 0].add_(losses.detach())
        self._totals[:, 1:].add_(counter.finish_pass(counts))

    @abstractmethod
    def _map_members(self, function: Any, inputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Call `function` with each member's parameters, `inputs` and `labels`."""

    @abstractmethod
    def _select_member(self, tensor: Tensor, member: int) -> Tensor:
        """Return one member's part of a tensor with the shape of one of `_parameters`."""

    @abstractmethod
    def _load_global_state(self) -> None:
        """Copy the global model into every member."""

    @abstractmethod
    def _store_results(self, updates: Tensor, buffers: Tensor) -> None:
        """Write the first n members' `updates` (n, d) and `buffers` (n, b)."""


def _match_layout(gradient: Tensor | None, parameter: Tensor) -> Tensor | None:
    """Return `gradient` with the strides of `parameter`, as torch's fused optimizers require."""
    if gradient is None or gradient.stride() == parameter.stride():
        return gradient
    return torch.empty_like(parameter).copy_(gradient)


class Replica(Worker):
    """Trains one device at a time on `network`, and evaluates."""

    def __init__(
        self, network: Network, flat_state: FlatState, shared: SharedInputs, uses_graphs: bool
    ) -> None:
        super().__init__(network, flat_state, shared, flat_state.parameters, 1, uses_graphs)
        self._scores = self._totals.new_zeros(SCORE_COUNT)

    def _map_members(self, function: Any, inputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        return function(inputs[0], labels[0])

    def _select_member(self, tensor: Tensor, member: int) -> Tensor:
        return tensor

    def _load_global_state(self) -> None:
        self.flat_state.write(self._shared.global_state)

    def _store_results(self, updates: Tensor, buffers: Tensor) -> None:
        trained = self.flat_state.get_tensors()
        torch.sub(trained.parameters, self._shared.global_state.parameters, out=updates[0])
        buffers[0] = trained.buffers

    def evaluate_batches(
        self, seed: int, batches: Iterable[Batch], scores: Tensor
    ) -> Iterator[None]:
        """Enqueue writing the correct count, the summed loss and the operations to `scores`."""
        self.stream.seed_generators(seed)
        self._load_global_state()
        self._scores.zero_()
        for batch in batches:
            arguments = self._shared.test_split.prepare_batches([batch], 1)
            key = "evaluate", len(batch.indices)
            self.stream.run_function(key, self._evaluate_batch, arguments)
            yield
        scores.copy_(self._scores)

    @torch.no_grad()
    def _evaluate_batch(self, *arguments: Tensor) -> None:
        self.network.set_mode(training=False)
        (inputs,), (labels,) = self._encode_batches(self._shared.test_split, arguments)
        counter = self._start_counter("evaluate", len(labels))
        with counter.hook_neurons(self.network.compiled_model), counter:
            logits = self.network.compute_logits(inputs)
        self._scores[2:].add_(counter.finish_pass(counter.stack_counts()))
        self._scores[0].add_(((logits.argmax(1) == labels) & logits.isfinite().all(1)).sum())
        self._scores[1].add_(cross_entropy(logits.double(), labels, reduction="sum"))


class Cohort(Worker):
    """Stacked copies of the tensors of `network`, which `vmap` trains in the same kernels."""

    def __init__(
        self, network: Network, flat_state: FlatState, shared: SharedInputs, member_count: int
    ) -> None:
        def stack_copies(tensor: Tensor) -> Tensor:
            strides = tensor.numel(), *torch.empty_like(tensor, device="meta").stride()
            stacked = tensor.new_empty_strided((member_count, *tensor.shape), strides)
            return stacked.copy_(tensor.detach()).requires_grad_(tensor.requires_grad)

        self._holder = _ModelHolder(network.model)
        trainable = {name: p for name, p in self._holder.named_parameters() if p.requires_grad}
        self._originals: dict[str, Tensor] = trainable | dict(self._holder.named_buffers())
        self._stacked = {name: stack_copies(tensor) for name, tensor in self._originals.items()}
        self._buffers = [self._stacked[name] for name in get_buffer_shapes(self._holder)]
        parameters = [self._stacked[name] for name in trainable]
        super().__init__(network, flat_state, shared, parameters, member_count, uses_graphs=True)

    def _map_members(self, function: Any, inputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        def call_member(tensors: dict[str, Tensor], *batch: Tensor) -> Any:
            return torch.func.functional_call(self._holder, tensors, (function, *batch))

        return torch.func.vmap(call_member, randomness="different")(self._stacked, inputs, labels)

    def _select_member(self, tensor: Tensor, member: int) -> Tensor:
        return tensor[member]

    @torch.no_grad()
    def _load_global_state(self) -> None:
        self.flat_state.write(self._shared.global_state)
        for name, stacked in self._stacked.items():
            stacked.copy_(self._originals[name])

    @torch.no_grad()
    def _store_results(self, updates: Tensor, buffers: Tensor) -> None:
        count = len(updates)
        parts = updates.split([source.numel() for source in self._global_parameters], 1)
        for stacked, source, part in zip(
            self._parameters, self._global_parameters, parts, strict=True
        ):
            target = part.as_strided((count, *source.shape), (updates.stride(0), *source.stride()))
            torch.sub(stacked[:count], source, out=target)
        if self._buffers:
            buffers.copy_(torch.cat([t[:count].reshape(count, -1) for t in self._buffers], 1))


class _ModelHolder(nn.Module):
    """Lets `functional_call` replace the tensors of `model` during a call of any function."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, function: Any, *arguments: Tensor) -> Any:
        return function(*arguments)


def run_programs(programs: dict[Worker, Iterator[None]]) -> None:
    """Advance the workers' programs in turn, each on its stream, without waiting for the GPU.

    On the GPU they follow the current stream's earlier work, and precede its later work.
    """
    for worker in programs:
        worker.stream.fork()
    try:
        unfinished = list(programs.items())
        while unfinished:
            unfinished = [pair for pair in unfinished if _advance_program(*pair)]
    finally:
        for worker in programs:
            worker.stream.join()


def _advance_program(worker: Worker, program: Iterator[None]) -> bool:
    """Return False once `program` has ended."""
    with worker.stream.activate():
        return next(program, StopIteration) is not StopIteration
