"""Max pooling of spikes that stores each maximum's position in one byte, where torch uses eight."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from netsim.training.kernels.cuda.launch import Tile, fold_members, launch_kernel, locate_tile

MAX_WINDOW = 4  # the kernels unroll the window


def pool_spikes(spikes: Tensor, window: int, stride: int, padding: int) -> Tensor:
    """Return `max_pool2d` of `spikes` (frames, height, width, channels), in the same layout."""
    return _PoolFunction.apply(spikes, (window, stride, padding))[0]


def _launch_pooling(
    kernel: Any, source: Tensor, positions: Tensor, target: Tensor, *geometry: int
) -> None:
    """Launch one thread for each value of `target`."""
    row_count, tile = target.shape[:3].numel(), Tile(target.shape[3])
    launch_kernel(
        kernel,
        (triton.cdiv(row_count, tile.rows) * tile.column_count,),
        *(source, positions, target, row_count, *source.shape[1:3], *target.shape[1:]),
        *(*geometry, tile.rows, tile.channels),
    )


class _PoolFunction(torch.autograd.Function):
    @staticmethod
    def forward(spikes: Tensor, geometry: tuple[int, int, int]) -> tuple[Tensor, Tensor]:
        (frame_count, *sides, channel_count), (window, stride, padding) = spikes.shape, geometry
        sides = [(side + 2 * padding - window) // stride + 1 for side in sides]
        pooled = spikes.new_empty(frame_count, *sides, channel_count)
        positions = torch.empty_like(pooled, dtype=torch.int8)
        _launch_pooling(pool_kernel, spikes.contiguous(), positions, pooled, *geometry)
        return pooled, positions

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.shape, ctx.geometry = inputs[0].shape, inputs[1]
        ctx.save_for_backward(output[1])
        ctx.mark_non_differentiable(output[1])
        ctx.set_materialize_grads(False)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_pooled: Tensor, _: None) -> tuple[Tensor, None]:
        (positions,), grad_spikes = ctx.saved_tensors, grad_pooled.new_empty(ctx.shape)
        _launch_pooling(
            pool_backward_kernel, grad_pooled.contiguous(), positions, grad_spikes, *ctx.geometry
        )
        return grad_spikes, None

    @staticmethod
    def vmap(info: Any, in_dims: Any, spikes: Tensor, geometry: Any) -> tuple[Any, Any]:
        pooled = pool_spikes(fold_members(spikes, in_dims[0], info.batch_size), *geometry)
        return (pooled.unflatten(-1, (info.batch_size, -1)), None), (3, None)


@triton.jit(do_not_specialize=["row_count", "height", "width", "pooled_height", "pooled_width"])
def pool_kernel(
    spikes: tl.tensor,
    positions: tl.tensor,
    pooled: tl.tensor,
    row_count: int,
    height: int,
    width: int,
    pooled_height: int,
    pooled_width: int,
    channel_count: int,
    WINDOW: tl.constexpr,
    STRIDE: tl.constexpr,
    PADDING: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    """Among equal values the first wins, as in torch."""
    block, channels = locate_tile(channel_count, BLOCK_CHANNELS)
    rows = block * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    mask = (rows < row_count) & (channels < channel_count)
    frames = (rows // (pooled_height * pooled_width)).to(tl.int64)
    maximum = tl.full([BLOCK_ROWS, BLOCK_CHANNELS], -1.0, tl.float32)
    position = tl.zeros([BLOCK_ROWS, BLOCK_CHANNELS], tl.int32)
    for tap in tl.static_range(WINDOW * WINDOW):
        y = rows // pooled_width % pooled_height * STRIDE - PADDING + tap // WINDOW
        x = rows % pooled_width * STRIDE - PADDING + tap % WINDOW
        is_inside = mask & (y >= 0) & (y < height) & (x >= 0) & (x < width)
        source = spikes + ((frames * height + y) * width + x) * channel_count + channels
        value = tl.load(source, is_inside, -1.0).to(tl.float32)
        position = tl.where(value > maximum, tap, position)
        maximum = tl.maximum(value, maximum)
    offsets = rows.to(tl.int64) * channel_count + channels
    tl.store(pooled + offsets, maximum, mask)
    tl.store(positions + offsets, position.to(tl.int8), mask)


@triton.jit(do_not_specialize=["row_count", "height", "width", "pooled_height", "pooled_width"])
def pool_backward_kernel(
    grad_pooled: tl.tensor,
    positions: tl.tensor,
    grad_spikes: tl.tensor,
    row_count: int,
    pooled_height: int,
    pooled_width: int,
    height: int,
    width: int,
    channel_count: int,
    WINDOW: tl.constexpr,
    STRIDE: tl.constexpr,
    PADDING: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    """Each pixel gathers from the windows that cover it, which needs no atomics."""
    block, channels = locate_tile(channel_count, BLOCK_CHANNELS)
    rows = block * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    mask = (rows < row_count) & (channels < channel_count)
    frames = (rows // (height * width)).to(tl.int64)
    padded_y, padded_x = rows // width % height + PADDING, rows % width + PADDING
    overlap: tl.constexpr = (WINDOW + STRIDE - 1) // STRIDE
    total = tl.zeros([BLOCK_ROWS, BLOCK_CHANNELS], tl.float32)
    for index in tl.static_range(overlap * overlap):
        y, x = padded_y // STRIDE - index // overlap, padded_x // STRIDE - index % overlap
        tap_y, tap_x = padded_y - y * STRIDE, padded_x - x * STRIDE
        is_covered = (y >= 0) & (y < pooled_height) & (x >= 0) & (x < pooled_width)
        is_covered = mask & is_covered & (tap_y < WINDOW) & (tap_x < WINDOW)
        offsets = ((frames * pooled_height + y) * pooled_width + x) * channel_count + channels
        is_maximum = tl.load(positions + offsets, is_covered, 0) == tap_y * WINDOW + tap_x
        gradient = tl.load(grad_pooled + offsets, is_covered, 0.0).to(tl.float32)
        total += tl.where(is_maximum, gradient, 0.0)
    tl.store(grad_spikes + rows.to(tl.int64) * channel_count + channels, total, mask)
