"""Dispatch of each convolution to the fastest algorithm for its shape and dtype."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import wrap_torch_function

from netsim.training import operation_counter
from netsim.training.execution import has_cpu_feature
from netsim.training.kernels.cpu import products, winograd
from netsim.training.kernels.cpu.by_pixel import PerPixelConvolution, compute_overlaps
from netsim.training.kernels.cpu.jit import LANES
from netsim.training.kernels.cpu.runtime import to_channels_first, to_channels_last

Pair = tuple[int, int]


class Convolution(nn.Module):
    """Runs a Conv2d's weights, and returns its output with the channels last in memory."""

    def __init__(self, layer: nn.Conv2d) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, x: Tensor) -> Tensor:
        layer = self.layer
        return convolve(x, layer.weight, layer.bias, layer.stride, layer.padding)

    @staticmethod
    def can_replace(layer: nn.Module) -> bool:
        return (
            type(layer) is nn.Conv2d
            and (layer.groups, layer.dilation, layer.padding_mode) == (1, (1, 1), "zeros")
            and not isinstance(layer.padding, str)
            and all(p < k for p, k in zip(layer.padding, layer.kernel_size, strict=True))
        )


@wrap_torch_function(lambda x, weight, bias, stride, padding: (x, weight))
def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, stride: Pair, padding: Pair) -> Tensor:
    """Compute `torch.conv2d` of `x` (images, in, height, width). Counted as one operation."""
    if torch.is_autocast_enabled("cpu"):
        x = x.to(torch.get_autocast_dtype("cpu"))
        with torch.autocast("cpu", enabled=False):  # each method casts only what it needs
            return convolve(x, weight, bias, stride, padding)
    rows, columns = map(
        compute_overlaps, x.shape[2:], weight.shape[2:], stride, padding, strict=True
    )
    max_pixel_count = 16 if x.dtype == torch.bfloat16 else 4  # measured against oneDNN
    if _supports_winograd(x, weight, stride, padding):
        y = _Winograd.apply(x, weight)
    elif 0 < len(rows) * len(columns) <= max_pixel_count and x.shape[1] >= LANES:
        y = PerPixelConvolution.apply(x, weight, rows, columns)
    elif _supports_direct(x, weight, stride):
        y = _DirectConvolution.apply(x, weight, stride, padding)
    else:
        y = torch.conv2d(_force_channels_last(x), weight.to(x.dtype), None, stride, padding)
    return y if bias is None else y + bias.to(y.dtype)[:, None, None]


operation_counter.SYNAPSES.add(convolve)


def _force_channels_last(x: Tensor) -> Tensor:
    """With one channel both layouts are the same memory, and torch decides from the strides."""
    pixels = to_channels_last(x)
    return pixels.view(-1).view(pixels.shape).permute(0, 3, 1, 2)


def _supports_winograd(x: Tensor, weight: Tensor, stride: Pair, padding: Pair) -> bool:
    return (
        (weight.shape[2:], stride, padding) == ((3, 3), (1, 1), (1, 1))
        and min(x.shape[2:]) >= 4
        and all(channels % LANES == 0 and channels <= 256 for channels in weight.shape[:2])
        and not (
            x.dtype == torch.bfloat16 and has_cpu_feature("amx-bf16")
        )  # oneDNN is faster on AMX
    )


class _Winograd(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return to_channels_first(winograd.convolve(to_channels_last(x), weight.permute(2, 3, 1, 0)))

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (x, weight), grad_y = ctx.saved_tensors, to_channels_last(grad_y)
        grad_x = grad_weight = None
        if ctx.needs_input_grad[1]:
            grad_weight = winograd.compute_weight_gradient(to_channels_last(x), grad_y).permute(
                3, 2, 0, 1
            )
        if ctx.needs_input_grad[0]:
            grad_x = to_channels_first(
                winograd.convolve(grad_y, weight.permute(2, 3, 0, 1).flip(0, 1))
            )
        return grad_x, grad_weight


def _supports_direct(x: Tensor, weight: Tensor, stride: Pair) -> bool:
    """Whether the layer has so few taps or channels that oneDNN's overhead would dominate."""
    out_channels, in_channels = weight.shape[:2]
    if x.dtype != weight.dtype:
        return False
    if x.requires_grad:
        return in_channels < LANES and out_channels <= LANES and stride == (1, 1)
    return weight.numel() <= 32 * out_channels and (
        out_channels % LANES == 0 or out_channels < LANES
    )


def _pad_pixels(pixels: Tensor, padding: Pair) -> Tensor:
    """Pad the height and width of (images, height, width, channels). The result is contiguous."""
    widths = (0, 0, padding[1], padding[1], padding[0], padding[0])
    return (functional.pad(pixels, widths) if any(padding) else pixels).contiguous()


def _pad_channels(tensor: Tensor) -> Tensor:
    """Pad the last axis to a multiple of LANES. The result is contiguous."""
    count = -tensor.shape[-1] % LANES
    return (functional.pad(tensor, (0, count)) if count else tensor).contiguous()


class _DirectConvolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, stride: Pair, padding: Pair) -> Tensor:
        padded = _pad_pixels(x.permute(0, 2, 3, 1), padding)
        ctx.save_for_backward(padded, weight)
        ctx.stride, ctx.padding = stride, padding
        y = products.convolve(padded, _pad_channels(weight.permute(2, 3, 1, 0)), stride)
        return to_channels_first(y[..., : len(weight)].contiguous())

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        (padded, weight), grad_x = ctx.saved_tensors, None
        out_channels, window = len(weight), tuple(weight.shape[2:])
        grad_y = _pad_channels(grad_y.permute(0, 2, 3, 1))
        grad_taps = products.compute_weight_gradient(padded, grad_y, window, ctx.stride)
        if ctx.needs_input_grad[0]:
            taps = _pad_channels(weight.permute(2, 3, 1, 0))
            grad_padded = products.compute_input_gradient(padded, grad_y, taps)
            (top, left), (height, width) = ctx.padding, padded.shape[1:3]
            grad_x = to_channels_first(grad_padded[:, top : height - top, left : width - left])
        return grad_x, grad_taps[..., :out_channels].permute(3, 2, 0, 1), None, None
