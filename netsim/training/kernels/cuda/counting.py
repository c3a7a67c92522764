"""Operation counts that stay on the GPU, so that counting never waits for it."""

from dataclasses import astuple
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from netsim.training.counts import OperationTotals
from netsim.training.kernels.cuda.graphs import copy_to_device
from netsim.training.kernels.cuda.launch import launch_kernel
from netsim.training.operation_counter import OperationCounter

COUNT_LENGTH = 3
_BLOCK = 4096


def count_spikes(values: Tensor, member_dims: int = 0) -> Tensor:
    """Return int64 (…, 3): the sum of the integers' magnitudes, the number of values other than
    0 and ±1, and the number of values other than non-negative integers.

    The first `member_dims` (0 or 1) dimensions of `values` are kept.
    """
    return _CountFunction.apply(values.detach(), member_dims)


class _CountFunction(torch.autograd.Function):
    """A function only for its `vmap` rule."""

    @staticmethod
    def forward(values: Tensor, member_dims: int) -> Tensor:
        members = values if member_dims else values[None]
        # In memory order, any dense tensor is (outer, members, inner) without a copy.
        order = sorted(range(members.ndim), key=lambda dim: -members.stride()[dim])
        if len(members) == 1:
            order.sort(key=bool)
        ordered = members.permute(order).contiguous()
        inner_size = ordered.shape[order.index(0) + 1 :].numel()
        counts = values.new_zeros((len(members), COUNT_LENGTH), dtype=torch.int64)
        size = members[0].numel()
        launch_kernel(
            count_spikes_kernel,
            (triton.cdiv(size, _BLOCK), len(members)),
            ordered,
            counts,
            size,
            inner_size,
            _BLOCK,
        )
        return counts if member_dims else counts[0]

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.mark_non_differentiable(output)

    @staticmethod
    def vmap(info: Any, in_dims: Any, values: Tensor, member_dims: int) -> tuple[Tensor, int]:
        return count_spikes(values.movedim(in_dims[0], 0), 1), 0


@triton.jit
def count_spikes_kernel(
    values: tl.tensor, counts: tl.tensor, size: int, inner_size: int, BLOCK: tl.constexpr
) -> None:
    member, member_count = tl.program_id(1), tl.num_programs(1)
    indices = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    outer = (indices // inner_size).to(tl.int64)
    offsets = (outer * (member_count - 1) + member) * inner_size + indices
    value = tl.load(values + offsets, indices < size, 0).to(tl.float32)
    magnitude = tl.abs(value)
    is_integer = value == tl.floor(value)
    is_spike = (magnitude == 0) | (magnitude == 1)
    counts += 3 * member
    tl.atomic_add(counts, tl.sum(tl.where(is_integer, magnitude, 0.0).to(tl.int64)), sem="relaxed")
    tl.atomic_add(counts + 1, tl.sum(tl.where(is_spike, 0, 1)).to(tl.int64), sem="relaxed")
    is_count = is_integer & (value >= 0)
    tl.atomic_add(counts + 2, tl.sum(tl.where(is_count, 0, 1)).to(tl.int64), sem="relaxed")


class _DeferredTotals(OperationTotals):
    """Totals whose spike counts are tensors from `count_spikes`, which the host never reads.

    A layer's totals are linear in its spike count if the tensor holds only spikes, and constant
    otherwise. So evaluating them for None, 0 and 1 spikes gives all their coefficients.
    """

    def __init__(self) -> None:
        super().__init__()
        self.counts: list[Tensor] = []
        self.samples: list[tuple[float, ...]] = []

    def add_synapses(self, *arguments: Any, **options: Any) -> None:
        self._add_layer(OperationTotals.add_synapses, arguments, options)

    def add_neurons(self, *arguments: Any, **options: Any) -> None:
        self._add_layer(OperationTotals.add_neurons, arguments, options)

    def _add_layer(self, method: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        counts = next((value for value in arguments if isinstance(value, Tensor)), None)
        if counts is None:
            method(self, *arguments, **options)
            return
        self.counts.append(counts)
        for spike_count in (None, 0, 1):
            totals = OperationTotals()
            method(totals, *(spike_count if a is counts else a for a in arguments), **options)
            self.samples.append(astuple(totals))


class DeviceCounter(OperationCounter):
    """Counts one forward pass at a time, with the arithmetic on spike counts left to `device`."""

    totals: _DeferredTotals

    def __init__(self, spiking: bool, counts_integers: bool, device: torch.device) -> None:
        super().__init__(spiking, self._count_spikes)
        self.totals, self._device = _DeferredTotals(), device
        self._counts_integers = counts_integers
        self._last_counted: tuple[Tensor, int, Tensor] | None = None  # values, version, counts
        self._uploaded: tuple[list[tuple[float, ...]], Tensor] | None = None

    def start_pass(self) -> None:
        self.totals, self._last_counted = _DeferredTotals(), None

    def _count_spikes(self, values: Tensor) -> Any:
        """Count `values`, unless they are the unmodified tensor that was counted last."""
        last, version = self._last_counted, _get_version(values)
        if last is None or last[0] is not values or last[1] != version:
            last = self._last_counted = values, version, count_spikes(values)
        return last[2]

    def _add_neurons(self, module: Any, args: Any, output: Any) -> None:
        if getattr(module, "activity", None) and not module.pooling:
            self._last_counted = output, _get_version(output), module.activity[0]
        super()._add_neurons(module, args, output)

    def stack_counts(self) -> Tensor:
        """Return the pass's spike counts (n, 3). Under `vmap`, call this inside it."""
        if not self.totals.counts:
            return torch.empty((0, COUNT_LENGTH), dtype=torch.int64, device=self._device)
        return torch.stack(self.totals.counts)

    def finish_pass(self, counts: Tensor) -> Tensor:
        """Return the fields of `OperationTotals` as float64 (…, fields), for `counts` (…, n, 3)."""
        samples = [astuple(self.totals), *self.totals.samples]
        self.start_pass()  # releases the pass's tensors
        # The eager pass that precedes a capture uploads the coefficients that the graph reads.
        if self._uploaded is None or self._uploaded[0] != samples:
            table = torch.tensor(samples, dtype=torch.float64)
            table[3::3] -= table[2::3]
            table[2::3] -= table[1::3]
            table[0] += table[1::3].sum(0)
            self._uploaded = samples, copy_to_device(table, self._device)
        table = self._uploaded[1]
        if len(samples) == 1:
            return table[0]
        spike_terms = torch.addcmul(table[2::3], counts[..., :1], table[3::3])
        invalid_counts = counts[..., 1:] if self._counts_integers else counts[..., 1:2]
        return table[0] + (spike_terms * (invalid_counts == 0).any(-1, keepdim=True)).sum(-2)


def _get_version(values: Tensor) -> int:
    return torch.func.debug_unwrap(values)._version
