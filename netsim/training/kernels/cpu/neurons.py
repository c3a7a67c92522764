"""The fused neuron kernels as a torch layer."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.overrides import wrap_torch_function

from netsim.config.learning import ModelConfig
from netsim.training import operation_counter
from netsim.training.kernels.cpu import neuron_kernels as kernels
from netsim.training.kernels.cpu.jit import LANES
from netsim.training.kernels.cpu.neuron_kernels import (
    BIAS,
    GAIN,
    INVERSE_STD,
    MEAN,
    Layout,
    NeuronParameters,
)
from netsim.training.kernels.cpu.runtime import (
    allocate_like,
    allocate_scratch,
    get_partition_count,
    run_partitions,
    to_flat_array,
)
from netsim.training.kernels.rewrite import is_standard_batch_norm, is_standard_max_pool
from netsim.training.neurons import LIF


class FusedLIF(LIF):
    """`pool(LIF(norm(x) + residual))`, where `norm`, `residual` and `pool` are each optional."""

    def __init__(self, config: ModelConfig, norm: Any = None, pool: Any = None) -> None:
        super().__init__(config)
        self.norm = norm
        self.pooling = (pool.kernel_size, pool.stride, pool.padding) if pool else (1, 1, 0)
        self.neuron = NeuronParameters(
            config.leak,
            config.threshold,
            config.reset,
            float(config.reset_gradient),
            config.surrogate_scale,
            kernels.SURROGATES.index(config.surrogate),
            False,
        )
        self.activity = (0.0, 0)  # the last call's spikes before pooling, and neuron steps

    def forward(self, currents: Tensor, residual: Tensor | None = None) -> Tensor:
        return _apply_fused_layer(self, currents, residual)

    @staticmethod
    def can_fuse_norm(layer: Any) -> bool:
        """Whether the kernels can replace this layer before the neurons."""
        return is_standard_batch_norm(layer) and layer.num_features % LANES == 0

    @staticmethod
    def can_fuse_pool(layer: nn.Module) -> bool:
        """Whether the kernels can replace this layer after `norm` and the neurons."""
        return is_standard_max_pool(layer)


@wrap_torch_function(lambda layer, currents, residual: (currents,))  # counted as one call
def _apply_fused_layer(layer: FusedLIF, currents: Tensor, residual: Tensor | None) -> Tensor:
    """Reshape `currents` to (batch · steps, height, width, channels), and apply `layer`."""
    norm, leak, neuron_step_count = layer.norm, layer.get_leak(), currents.numel()
    if len(currents) % layer.config.time_steps:
        raise ValueError("a LIF layer needs the batch as its input's first dimension")
    if norm is None:  # all neurons have the same parameters, so their order does not matter
        x = currents.reshape(len(currents), 1, 1, -1)
        size = x.shape[-1]
        x = pad(x, (0, -size % LANES)).contiguous()  # the padding never spikes
        spikes = _FusedLIFFunction.apply(x, None, None, None, leak, layer, neuron_step_count)
        return spikes[..., :size].reshape(currents.shape).contiguous()

    def to_pixel_layout(tensor: Tensor) -> Tensor:
        while tensor.ndim < 4:
            tensor = tensor.unsqueeze(-1)
        return tensor.permute(0, 2, 3, 1).to(currents.dtype).contiguous()

    residual = None if residual is None else to_pixel_layout(residual)
    spikes = _FusedLIFFunction.apply(
        to_pixel_layout(currents), residual, norm.weight, norm.bias, leak, layer, neuron_step_count
    )
    spikes = spikes.permute(0, 3, 1, 2)
    return spikes if currents.ndim == 4 else spikes.reshape(currents.shape)


def _build_norm_table(x: Tensor, values: np.ndarray, norm: Any) -> np.ndarray:
    """Return the kernels' (4, channels) table. In training, also update the running statistics."""
    channels = x.shape[-1]
    table = allocate_scratch(x, 4, channels)
    if norm is None:
        table[MEAN], table[GAIN], table[BIAS], table[INVERSE_STD] = 0, 1, 0, 1
        return table
    mean, variance = norm.running_mean.numpy(), norm.running_var.numpy()
    if norm.training:
        count = len(values) // channels
        sums, moments = np.zeros((get_partition_count(count), 2, channels)), np.empty_like(table)
        run_partitions(
            count, lambda p, a, b: kernels.accumulate_moments(values, channels, a, b, sums[p])
        )
        kernels.finalize_moments(values, sums, count, moments)
        kernels.update_running_statistic(mean, moments[0], 1.0, float(norm.momentum))
        kernels.update_running_statistic(
            variance, moments[1], count / (count - 1), float(norm.momentum)
        )
        norm.num_batches_tracked.numpy()[...] += 1
        mean, variance = moments[0], moments[1]
    kernels.fill_norm_table(
        mean, variance, float(norm.eps), to_flat_array(norm.weight), to_flat_array(norm.bias), table
    )
    return table


class _FusedLIFFunction(torch.autograd.Function):
    """x and residual are contiguous (batch · steps, height, width, channels)."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        leak: Tensor | None,
        layer: FusedLIF,
        neuron_step_count: int,
    ) -> Tensor:
        steps, (window, stride, padding) = layer.config.time_steps, layer.pooling
        frames, height, width, channels = x.shape
        pooled = [(side + 2 * padding - window) // stride + 1 for side in (height, width)]
        layout = Layout(steps, height, width, channels, window, stride, padding, *pooled)
        neuron = layer.neuron
        if leak is not None:
            neuron = neuron._replace(leak=leak.item(), learns_leak=True)
        values = to_flat_array(x)
        table = _build_norm_table(x, values, layer.norm)
        inputs = (
            values,
            values[:0] if residual is None else to_flat_array(residual),
            table,
            layout,
        )

        spikes = allocate_like(x, frames, *pooled, channels)
        out, batch = to_flat_array(spikes), frames // steps
        workspace = allocate_scratch(
            x, get_partition_count(batch), steps * height * width * channels
        )
        counts = np.zeros((len(workspace), LANES))
        run_partitions(
            batch,
            lambda p, a, b: kernels.forward_neurons(
                *inputs, neuron, a, b, workspace[p], out, counts[p]
            ),
        )
        layer.activity = (float(counts.sum()), neuron_step_count)
        ctx.save_for_backward(x, residual)
        ctx.table, ctx.layout, ctx.neuron = table, layout, neuron
        ctx.has_norm = layer.norm is not None
        ctx.batch_statistics = ctx.has_norm and layer.norm.training
        return spikes.detach()

    @staticmethod
    def backward(ctx: Any, grad_spikes: Tensor) -> tuple[Tensor | None, ...]:
        (x, residual), table, layout = ctx.saved_tensors, ctx.table, ctx.layout
        values, channels, batch = to_flat_array(x), layout.channels, len(x) // layout.steps
        inputs = (
            values,
            values[:0] if residual is None else to_flat_array(residual),
            table,
            layout,
        )
        grad_current = allocate_like(x, *x.shape)
        grad_out, grad_in = to_flat_array(grad_spikes.contiguous()), to_flat_array(grad_current)
        workspace = allocate_scratch(
            x, get_partition_count(batch), (layout.steps + 2) * len(values) // len(x)
        )
        sums = np.zeros((len(workspace), 3, channels))
        run_partitions(
            batch,
            lambda p, a, b: kernels.backward_neurons(
                *inputs, ctx.neuron, a, b, workspace[p], grad_out, grad_in, sums[p]
            ),
        )
        grad_leak = torch.tensor(sums[:, 2].sum()) if ctx.neuron.learns_leak else None
        if not ctx.has_norm:
            return grad_current, None, None, None, grad_leak, None, None

        count = len(values) // channels
        terms = np.empty_like(table)
        kernels.finalize_backward(sums, table, ctx.batch_statistics / count, terms)
        grad_x = grad_current if residual is None else allocate_like(x, *x.shape)
        out = to_flat_array(grad_x)
        run_partitions(
            count,
            lambda _, a, b: kernels.backward_batch_norm(
                values, table, terms, channels, a, b, grad_in, out
            ),
        )
        grad_residual = None if residual is None else grad_current
        return (
            grad_x,
            grad_residual,
            torch.from_numpy(terms[2]),
            torch.from_numpy(terms[3]),
            grad_leak,
            None,
            None,
        )


def count_spikes(values: Tensor) -> float | None:
    """`operation_counter.count_spikes`, in one pass."""
    ordered = values.permute(0, 2, 3, 1) if values.ndim == 4 and values.stride(1) == 1 else values
    is_supported = values.dtype in (torch.float32, torch.bfloat16) and values.numel() % LANES == 0
    if not (is_supported and ordered.is_contiguous()):
        return operation_counter.count_spikes(values)
    x, vector_count = to_flat_array(ordered), values.numel() // LANES
    sums = np.zeros((get_partition_count(vector_count), 2, LANES))
    run_partitions(
        vector_count,
        lambda p, a, b: kernels.accumulate_spike_counts(x, a * LANES, b * LANES, sums[p]),
    )
    count, non_spike = sums.sum((0, 2))
    return float(count) if non_spike == 0 else None
