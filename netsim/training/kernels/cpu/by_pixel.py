"""Convolutions of tiny maps, as one matrix product for each output pixel.

Most filter taps overlap only padding there: on a 1×1 map, eight taps of nine. Those are skipped.
"""

from functools import lru_cache
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.nn.grad import conv2d_weight

from netsim.training.kernels.cpu.runtime import allocate_like, to_channels_first, to_channels_last

Overlaps = list[tuple[slice, slice]]


@lru_cache(maxsize=256)
def compute_overlaps(size: int, taps: int, stride: int, padding: int) -> Overlaps:
    """Return, for each output index along an axis, the overlapping input and tap slices."""
    return [
        (
            slice(max(start, 0), min(start + taps, size)),
            slice(max(-start, 0), min(taps, size - start)),
        )
        for start in range(-padding, size + padding - taps + 1, stride)
    ]


class PerPixelConvolution(torch.autograd.Function):
    """Autograd could derive the backward pass, but would zero a whole map for every slice."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, rows: Overlaps, columns: Overlaps) -> Tensor:
        pixels, taps = to_channels_last(x), weight.permute(0, 2, 3, 1)
        y = allocate_like(x, len(x), len(rows), len(columns), len(weight))
        ctx.windows, filters = [], []
        for (i, (row, tap_rows)), (j, (column, tap_columns)) in product(
            enumerate(rows), enumerate(columns)
        ):
            filters.append(taps[:, tap_rows, tap_columns].to(x.dtype).flatten(1))
            y[:, i, j] = _compute_outputs(pixels[:, row, column].flatten(1), filters[-1])
            ctx.windows.append((i, j, row, column, tap_rows, tap_columns))
        ctx.save_for_backward(x, weight, *filters)
        return to_channels_first(y)

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, *filters = ctx.saved_tensors
        pixels, (needs_grad_x, needs_grad_weight, *_) = to_channels_last(x), ctx.needs_input_grad
        grad_pixels = allocate_like(x, *pixels.shape).zero_()
        grad_taps = allocate_like(weight, len(weight), *weight.shape[2:], weight.shape[1]).zero_()
        for (i, j, row, column, tap_rows, tap_columns), filter_matrix in zip(
            ctx.windows, filters, strict=True
        ):
            grad_out, patches = grad_y[:, :, i, j].contiguous(), pixels[:, row, column]
            if needs_grad_x:
                grad_pixels[:, row, column].add_(
                    _compute_grad_patches(grad_out, filter_matrix).view(patches.shape)
                )
            if needs_grad_weight:
                grad_filter = _compute_grad_filters(grad_out, patches.flatten(1))
                grad_taps[:, tap_rows, tap_columns].add_(grad_filter.view(-1, *patches.shape[1:]))
        return (
            to_channels_first(grad_pixels) if needs_grad_x else None,
            to_channels_first(grad_taps) if needs_grad_weight else None,
            None,
            None,
        )


# Three matrix products. In float32 they are written as 1×1 convolutions, which torch dispatches to
# oneDNN: on AMD processors it has twice the throughput of MKL, which `@` would use.


def _compute_outputs(patches: Tensor, filters: Tensor) -> Tensor:
    if patches.dtype != torch.float32:
        return patches @ filters.T
    return _to_matrix(torch.conv2d(_to_image(patches), _to_filter_bank(filters)))


def _compute_grad_patches(grad_out: Tensor, filters: Tensor) -> Tensor:
    if grad_out.dtype != torch.float32:
        return grad_out @ filters
    return _to_matrix(torch.conv_transpose2d(_to_image(grad_out), _to_filter_bank(filters)))


def _compute_grad_filters(grad_out: Tensor, patches: Tensor) -> Tensor:
    if grad_out.dtype != torch.float32:
        return grad_out.T @ patches
    shape = grad_out.shape[1], patches.shape[1]
    bank = conv2d_weight(_to_image(patches), (*shape, 1, 1), _to_image(grad_out))
    return bank.reshape(shape)


def _to_image(matrix: Tensor) -> Tensor:
    return matrix.contiguous().view(1, len(matrix), 1, -1).permute(0, 3, 1, 2)


def _to_filter_bank(matrix: Tensor) -> Tensor:
    return matrix.contiguous().view(len(matrix), 1, 1, -1).permute(0, 3, 1, 2)


def _to_matrix(image: Tensor) -> Tensor:
    return image.permute(0, 2, 3, 1).reshape(-1, image.shape[1])
