"""The fused neuron kernels as a torch layer, which also runs under `torch.func.vmap`."""

from dataclasses import dataclass
from typing import Any

import torch
import triton
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.overrides import wrap_torch_function

from netsim.config.learning import ModelConfig
from netsim.training.kernels.cuda import neuron_kernels, normalization_kernels
from netsim.training.kernels.cuda.counting import COUNT_LENGTH, count_spikes
from netsim.training.kernels.cuda.launch import Tile, fold_members, launch_kernel
from netsim.training.kernels.cuda.pooling import MAX_WINDOW, pool_spikes
from netsim.training.kernels.rewrite import is_standard_batch_norm, is_standard_max_pool
from netsim.training.neurons import LIF

_MAX_CHUNK_STEPS = 12  # the potentials of more steps do not fit in a thread's registers
_MOMENT_PROGRAM_COUNT = 1024
_REDUCTION_BLOCK = 256, 8  # partial sums, channels


class CudaLIF(LIF):
    """`pool(LIF(norm(x) + residual))`, where `norm`, `residual` and `pool` are each optional."""

    def __init__(self, config: ModelConfig, norm: Any = None, pool: Any = None) -> None:
        super().__init__(config)
        self.norm = norm
        self.pooling = (pool.kernel_size, pool.stride, pool.padding) if pool else None
        self.activity: tuple[Tensor, int] | None = None  # the last call's spikes, neuron steps

    def forward(self, currents: Tensor, residual: Tensor | None = None) -> Tensor:
        spikes, counts = fire_neurons(currents, residual, self.config, self.norm, self.get_leak())
        self.activity = counts, spikes.numel()
        if self.pooling is None:
            return spikes
        return pool_spikes(spikes.permute(0, 2, 3, 1), *self.pooling).permute(0, 3, 1, 2)

    @staticmethod
    def can_fuse_norm(layer: Any) -> bool:
        """Return whether the kernels can replace `layer`, which precedes the neurons."""
        return is_standard_batch_norm(layer)

    @staticmethod
    def can_fuse_pool(layer: Any) -> bool:
        """Return whether the kernels can replace `layer`, which follows `norm` and the neurons."""
        return is_standard_max_pool(layer) and layer.kernel_size <= MAX_WINDOW


@dataclass(frozen=True)
class _Options:
    neuron: ModelConfig
    uses_batch_statistics: bool = False
    momentum: float = 0.0
    epsilon: float = 0.0


@wrap_torch_function(lambda currents, *_, **__: (currents,))  # one call, to the operation counter
def fire_neurons(
    currents: Tensor,
    residual: Tensor | None,
    config: ModelConfig,
    norm: Any = None,
    leak: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the spikes for `currents` (batch · steps, …), and their `count_spikes`.

    `norm` is a BatchNorm layer to apply first. A scalar `leak` replaces `config.leak`.
    """
    if len(currents) % config.time_steps:
        raise ValueError("a LIF layer needs the batch as its input's first dimension")
    # Without a norm all neurons are alike, so either memory layout is used as it is.
    moves_channels = currents.ndim > 2 and (norm is not None or currents.stride(1) == 1)

    def to_pixels(tensor: Tensor) -> Tensor:
        tensor = tensor.movedim(1, -1) if moves_channels else tensor
        channel_count = norm.num_features if norm else tensor.shape[1:].numel()
        return tensor.reshape(len(tensor), -1, channel_count)

    x = to_pixels(currents)
    if residual is not None:
        residual = to_pixels(residual.to(x.dtype).expand_as(currents))
    leaks = None if leak is None else leak.expand(x.shape[-1])
    options, normalization = _Options(config), (None, None, None, None)
    if norm is not None:
        options = _Options(config, norm.training, float(norm.momentum), float(norm.eps))
        normalization = norm.weight, norm.bias, norm.running_mean, norm.running_var
        if norm.training:
            norm.num_batches_tracked.add_(1)
    spikes, counts, _ = _FireFunction.apply(x, residual, leaks, *normalization, options)
    if moves_channels:
        return spikes.view(currents.movedim(1, -1).shape).movedim(-1, 1), counts
    return spikes.view(currents.shape), counts


class _Tiling(Tile):
    """How programs divide activations of shape (batch · steps, pixels, channels)."""

    def __init__(self, x: Tensor, time_steps: int) -> None:
        frame_count, pixel_count, self.channel_count = x.shape
        super().__init__(self.channel_count)
        self.frame_row_count = frame_count * pixel_count
        self.row_count = self.frame_row_count // time_steps
        self.chunk_count = triton.cdiv(time_steps, _MAX_CHUNK_STEPS)
        self.block_count = triton.cdiv(self.row_count, self.rows)
        self.sizes = self.row_count, pixel_count, self.channel_count
        chunk_steps = triton.cdiv(time_steps, self.chunk_count)
        self.constants = time_steps, chunk_steps, self.rows, self.channels


def _build_table(x: Tensor, tiling: _Tiling, tensors: list[Any], options: _Options) -> Tensor:
    """Return the normalization table from the layer's weight, bias and running statistics."""
    row_count, channel_count = tiling.frame_row_count, tiling.channel_count
    partial_sums, block_count = None, 0
    if options.uses_batch_statistics:
        block_rows = 4 * tiling.rows
        tile_count = triton.cdiv(row_count, block_rows) * tiling.column_count
        rows_per_program = block_rows * triton.cdiv(tile_count, _MOMENT_PROGRAM_COUNT)
        block_count = triton.cdiv(row_count, rows_per_program)
        partial_sums = x.new_empty((block_count, 2, channel_count), dtype=torch.float32)
        launch_kernel(
            normalization_kernels.sum_moments_kernel,
            (block_count * tiling.column_count,),
            *(x, partial_sums, row_count, rows_per_program, channel_count),
            *(block_rows, tiling.channels),
        )
    table = x.new_empty((4, channel_count), dtype=torch.float32)
    launch_kernel(
        normalization_kernels.build_table_kernel,
        (triton.cdiv(channel_count, _REDUCTION_BLOCK[1]),),
        *(x, partial_sums, *tensors, table, block_count, row_count, channel_count),
        *(options.momentum, options.epsilon, *_REDUCTION_BLOCK),
    )
    return table


def _make_contiguous(*tensors: Tensor | None) -> list[Any]:
    return [None if tensor is None else tensor.contiguous() for tensor in tensors]


class _FireFunction(torch.autograd.Function):
    """`x` and `residual` are (batch · steps, pixels, channels); other tensors are (channels,)."""

    @staticmethod
    def forward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor | None]:
        *tensors, options = arguments
        x, residual, leaks, *normalization = _make_contiguous(*tensors)
        neuron = options.neuron
        tiling, table = _Tiling(x, neuron.time_steps), None
        if normalization[0] is not None:
            table = _build_table(x, tiling, normalization, options)
        spikes, counts = torch.empty_like(x), x.new_zeros(COUNT_LENGTH, dtype=torch.int64)
        launch_kernel(
            neuron_kernels.fire_kernel,
            (tiling.block_count * tiling.column_count,),
            *(x, residual, table, leaks, spikes, counts, *tiling.sizes),
            *(neuron.leak, neuron.threshold, neuron.reset, *tiling.constants),
        )
        return spikes, counts, table

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.save_for_backward(*inputs[:3], output[2])
        ctx.mark_non_differentiable(*(tensor for tensor in output[1:] if tensor is not None))
        ctx.set_materialize_grads(False)
        ctx.options = inputs[-1]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_spikes: Tensor, *_: None) -> tuple[Tensor | None, ...]:
        x, residual, leaks, table = _make_contiguous(*ctx.saved_tensors)
        neuron = ctx.options.neuron
        tiling = _Tiling(x, neuron.time_steps)
        channel_count = tiling.channel_count
        grad_x = grad_currents = torch.empty_like(x)
        checkpoints = partial_sums = grad_leaks = grad_weight = grad_bias = None
        if tiling.chunk_count > 1:
            shape = tiling.chunk_count, tiling.row_count, channel_count
            checkpoints = x.new_empty(shape, dtype=torch.float32)
        if table is not None or leaks is not None:
            shape = tiling.block_count, 2 if leaks is None else 3, channel_count
            partial_sums = x.new_empty(shape, dtype=torch.float32)
        launch_kernel(
            neuron_kernels.fire_backward_kernel,
            (tiling.block_count * tiling.column_count,),
            *(x, residual, table, leaks, grad_spikes.contiguous(), grad_currents),
            *(checkpoints, partial_sums, *tiling.sizes, neuron.leak, neuron.threshold),
            *(neuron.reset, neuron.surrogate_scale, neuron.surrogate, neuron.reset_gradient),
            *tiling.constants,
            warp_count=8,  # with four, a thread's share of the tile spills from its registers
        )
        if partial_sums is not None:
            sums = torch.empty_like(partial_sums[0])
            launch_kernel(
                normalization_kernels.sum_partials_kernel,
                (triton.cdiv(sums.numel(), _REDUCTION_BLOCK[1]),),
                partial_sums,
                sums,
                tiling.block_count,
                sums.numel(),
                *_REDUCTION_BLOCK,
            )
            grad_leaks = None if leaks is None else sums[2]
        if table is not None:
            grad_weight, grad_bias = sums[0], sums[1]
            if residual is not None:
                grad_x = torch.empty_like(x)
            row_count, block_rows = tiling.frame_row_count, 4 * tiling.rows
            launch_kernel(
                normalization_kernels.normalize_backward_kernel,
                (triton.cdiv(row_count, block_rows) * tiling.column_count,),
                *(x, grad_currents, table, sums, grad_x, row_count, channel_count),
                *(ctx.options.uses_batch_statistics / row_count, block_rows, tiling.channels),
            )
        grad_residual = None if residual is None else grad_currents
        return grad_x, grad_residual, grad_leaks, grad_weight, grad_bias, None, None, None

    @staticmethod
    def vmap(info: Any, in_dims: Any, *arguments: Any) -> tuple[Any, Any]:
        """Treat each member's channels as further channels, as a grouped convolution does."""
        *tensors, options = arguments
        folded = [
            None if tensor is None else fold_members(tensor, dim, info.batch_size)
            for tensor, dim in zip(tensors, in_dims, strict=False)
        ]
        spikes = _FireFunction.apply(*folded, options)[0].unflatten(-1, (info.batch_size, -1))
        return (spikes, count_spikes(spikes.movedim(2, 0), 1), None), (2, 0, None)
