"""The GPU's fast path: a layer of neurons over all its steps is one Triton kernel each way."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.overrides import wrap_torch_function

from netsim.config.learning import ModelConfig
from netsim.training.neurons import LIF, replace_layers

_BLOCK = 512  # neurons of one sample that a program follows through time


def accelerate(model: nn.Module) -> nn.Module:
    """Replace the neurons that these kernels support: those without a learned leak or arctan."""

    def is_supported(layer: nn.Module) -> bool:
        return (
            type(layer) is LIF and layer.leak_logit is None and layer.config.surrogate != "arctan"
        )

    replace_layers(model, is_supported, lambda layer: CudaLIF(layer.config))
    return model


class CudaLIF(LIF):
    def forward(self, currents: Tensor) -> Tensor:
        return _fire(currents, self.config)


@wrap_torch_function(lambda currents, settings: (currents,))  # OperationCounter sees one call
def _fire(currents: Tensor, settings: ModelConfig) -> Tensor:
    if len(currents) % settings.time_steps:
        raise ValueError("a LIF layer needs the batch as its input's first dimension")
    # Every neuron is alike, so their order within a step does not matter.
    if not currents.is_contiguous(memory_format=torch.channels_last):
        currents = currents.contiguous()
    return _Fire.apply(currents, settings)


class _Fire(torch.autograd.Function):
    """Tensors are (batch · steps, …), with each step's neurons side by side in memory."""

    @staticmethod
    def forward(ctx: Any, currents: Tensor, s: ModelConfig) -> Tensor:
        spikes = torch.empty_like(currents)
        potentials = torch.empty_like(currents, dtype=torch.float32)
        ctx.save_for_backward(potentials)
        ctx.config = s
        _launch(_forward, currents, potentials, spikes, s)
        return spikes

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, by_spikes: Tensor) -> tuple[Tensor, None]:
        (potentials,), s = ctx.saved_tensors, ctx.config
        by_currents = torch.empty_like(potentials, dtype=by_spikes.dtype)
        if by_spikes.stride() != by_currents.stride():
            by_spikes = torch.empty_like(by_currents).copy_(by_spikes)
        shape = s.surrogate_scale, s.surrogate == "triangle", s.reset_gradient
        _launch(_backward, by_spikes, potentials, by_currents, s, *shape)
        return by_currents, None


def _launch(
    kernel: Any, source: Tensor, potentials: Tensor, target: Tensor, s: ModelConfig, *more: Any
) -> None:
    size = source.numel() // len(source)
    count = source.numel() // s.time_steps
    neuron = s.time_steps, s.leak, s.threshold, s.reset
    # Without fused multiply-adds, potentials round as the plain layer's do, and so spike alike.
    kernel[(-(-count // _BLOCK),)](
        source, potentials, target, count, size, *neuron, *more, _BLOCK, enable_fp_fusion=False
    )


@triton.jit
def _first_step(count: int, size: int, steps: tl.constexpr, block: tl.constexpr) -> Any:
    """Where this program's neurons lie at step 0, and which of them exist."""
    neurons = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)
    return neurons // size * (steps - 1) * size + neurons, neurons < count


@triton.jit
def _forward(
    currents: tl.tensor,
    potentials: tl.tensor,
    spikes: tl.tensor,
    count: int,
    size: int,
    steps: tl.constexpr,
    leak: float,
    threshold: float,
    reset: float,
    block: tl.constexpr,
) -> None:
    at, exists = _first_step(count, size, steps, block)
    u = tl.zeros([block], tl.float32)
    for _ in range(steps):
        u = leak * u + tl.load(currents + at, exists).to(tl.float32)
        fired = u > threshold
        tl.store(potentials + at, u, exists)
        tl.store(spikes + at, fired.to(tl.float32), exists)
        u = tl.where(fired, reset, u)
        at += size


@triton.jit
def _backward(
    by_spikes: tl.tensor,
    potentials: tl.tensor,
    by_currents: tl.tensor,
    count: int,
    size: int,
    steps: tl.constexpr,
    leak: float,
    threshold: float,
    reset: float,
    height: float,
    is_triangle: tl.constexpr,
    through_reset: tl.constexpr,
    block: tl.constexpr,
) -> None:
    at, exists = _first_step(count, size, steps, block)
    at += tl.cast(size, tl.int64) * steps
    by_u = tl.zeros([block], tl.float32)
    for _ in range(steps):
        at -= size
        u = tl.load(potentials + at, exists)
        by_kept, by_spike = leak * by_u, tl.load(by_spikes + at, exists).to(tl.float32)
        if through_reset:
            by_spike += by_kept * (reset - u)
        away = tl.abs(u - threshold) / threshold
        triangle = tl.where(away > 1, 0.0, 1 - away)  # keeps a NaN, as tl.maximum would not
        slope = triangle if is_triangle else 1 / ((1 + away) * (1 + away))
        by_u = tl.where(u > threshold, 0.0, by_kept) + height * slope * by_spike
        tl.store(by_currents + at, by_u, exists)
