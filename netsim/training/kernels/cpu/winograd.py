"""3×3 convolutions by Winograd's F(4×4, 3×3), which takes a quarter of the multiplications.

A 4×4 tile of the output is `Aᵀ [Σ_channels (G w Gᵀ) ⊙ (Bᵀ x B)] A`, where x is the 6×6 patch around
it. The sum is 36 matrix products. Tiles go through in chunks that stay in the cache: transformed
whole, they would cost more in memory traffic than is saved. All arithmetic is float32 or better,
since the transforms would magnify bfloat16's rounding.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from netsim.core.simd import fma, store
from netsim.training.kernels.cpu.jit import LANES, broadcast, compile_kernel, load
from netsim.training.kernels.cpu.products import multiply_gathered
from netsim.training.kernels.cpu.runtime import (
    allocate_like,
    allocate_scratch,
    get_compute_dtype,
    get_partition_count,
    run_partitions,
    to_flat_array,
)

Array = np.ndarray
Shape = tuple[int, int, int, int]  # (images, height, width, channels)

CHUNK_TILES = 32
_G = np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24
_TAPS_TO_PLANES = {  # (36, 9)
    dtype: torch.tensor(np.kron(_G, _G), dtype=dtype) for dtype in (torch.float32, torch.float64)
}


@compile_kernel
def _get_plane_stride(channels: int) -> int:
    """Return the distance between a chunk's 36 matrices, padded so that they share no cache set."""
    return CHUNK_TILES * channels + LANES


@compile_kernel
def _locate_tile(shape: Shape, tile: int) -> tuple[int, int, int]:
    """Return the flat index, row and column of a tile's first pixel."""
    _, height, width, channels = shape
    tile_rows, tile_columns = (height + 3) // 4, (width + 3) // 4
    image = tile // (tile_rows * tile_columns)
    row = tile // tile_columns % tile_rows * 4
    column = tile % tile_columns * 4
    return ((image * height + row) * width + column) * channels, row, column


@compile_kernel
def _store_bt(out: Array, i: int, step: int, d: Any) -> None:
    """Store Bᵀ d, for six vectors d."""
    even, odd = fma(d[2], -4, d[4]), fma(d[1], -4, d[3])
    outer, inner = d[4] - d[2], d[3] - d[1]
    store(out, i, fma(d[0] - d[2], 4, outer))
    store(out, i + step, even + odd)
    store(out, i + 2 * step, even - odd)
    store(out, i + 3 * step, fma(inner, 2, outer))
    store(out, i + 4 * step, fma(inner, -2, outer))
    store(out, i + 5 * step, fma(inner, -4, d[5] - d[3]))


@compile_kernel
def _store_a(out: Array, i: int, step: int, d: Any) -> None:
    """Store A d, for the middle four of six vectors d."""
    even, odd = d[1] + d[3], d[2] + d[4]
    even_far, odd_far = fma(d[3], 4, d[1]), fma(d[4], 4, d[2])
    store(out, i, d[1])
    store(out, i + step, even + odd)
    store(out, i + 2 * step, even - odd)
    store(out, i + 3 * step, fma(odd_far, 2, even_far))
    store(out, i + 4 * step, fma(odd_far, -2, even_far))
    store(out, i + 5 * step, d[4])


@compile_kernel
def _multiply_at(m: Any) -> Any:
    """Return Aᵀ m, four vectors, for six vectors m."""
    even, odd, even_far, odd_far = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    last = fma(odd_far, 8, odd + m[5])
    return m[0] + even + even_far, fma(odd_far, 2, odd), fma(even_far, 4, even), last


@compile_kernel
def _load_six(x: Array, i: int, step: int) -> Any:
    first = load(x, i), load(x, i + step), load(x, i + 2 * step)
    return *first, load(x, i + 3 * step), load(x, i + 4 * step), load(x, i + 5 * step)


@compile_kernel
def _transform_input(
    x: Array, shape: Shape, first: int, count: int, is_patch: bool, planes: Array, tile: Array
) -> None:
    """Fill planes (36, tiles, channels) with Bᵀ x B of `count` patches, or else A x Aᵀ of tiles."""
    _, height, width, channels = shape
    plane, zero = _get_plane_stride(channels), broadcast(x, 0)
    for t in range(count):
        origin, row, column = _locate_tile(shape, first + t)
        columns_left = width - column
        for c in range(0, channels, LANES):
            for y in range(6):
                i = origin + (y - 1) * width * channels + c
                is_inside = 0 <= row + y - 1 < height and (is_patch or 0 < y < 5)
                d = (
                    load(x, i - channels) if is_inside and column > 0 else zero,
                    load(x, i) if is_inside else zero,
                    load(x, i + channels) if is_inside and columns_left > 1 else zero,
                    load(x, i + 2 * channels) if is_inside and columns_left > 2 else zero,
                    load(x, i + 3 * channels) if is_inside and columns_left > 3 else zero,
                    load(x, i + 4 * channels) if is_inside and columns_left > 4 else zero,
                )
                if is_patch:
                    _store_bt(tile, 6 * y * LANES, LANES, d)
                else:
                    _store_a(tile, 6 * y * LANES, LANES, d)
            for k in range(6):
                d = _load_six(tile, k * LANES, 6 * LANES)
                if is_patch:
                    _store_bt(planes, k * plane + t * channels + c, 6 * plane, d)
                else:
                    _store_a(planes, k * plane + t * channels + c, 6 * plane, d)


@compile_kernel
def _transform_output(
    planes: Array, first: int, count: int, tile: Array, shape: Shape, out: Array
) -> None:
    """Write Aᵀ m A for `count` tiles."""
    _, height, width, channels = shape
    plane = _get_plane_stride(channels)
    for t in range(count):
        origin, row, column = _locate_tile(shape, first + t)
        for c in range(0, channels, LANES):
            for k in range(6):
                values = _multiply_at(_load_six(planes, k * plane + t * channels + c, 6 * plane))
                for y in range(4):
                    store(tile, (6 * y + k) * LANES, values[y])
            for y in range(min(4, height - row)):
                values = _multiply_at(_load_six(tile, 6 * y * LANES, LANES))
                for k in range(4):
                    if column + k < width:
                        store(out, origin + (y * width + k) * channels + c, values[k])


@compile_kernel
def _convolve_tiles(
    x: Array,
    x_shape: Shape,
    y: Array,
    y_shape: Shape,
    weights: Array,
    is_backward: bool,
    start: int,
    stop: int,
    workspace: Array,
    tiles: Array,
    channels: Array,
) -> None:
    """Write y from x and `weights` (36, in, out), for tiles `start` to `stop`.

    If `is_backward`, y is the output's gradient, and the weight gradient is added to `weights`.
    `tiles` and `channels` are offsets in a plane.
    """
    in_channels, out_channels = x_shape[3], y_shape[3]
    x_plane, y_plane = _get_plane_stride(in_channels), _get_plane_stride(out_channels)
    y_planes, tile = workspace[36 * x_plane :], workspace[36 * (x_plane + y_plane) :]
    for first in range(start, stop, CHUNK_TILES):
        count = min(CHUNK_TILES, stop - first)
        _transform_input(x, x_shape, first, count, np.bool_(True), workspace, tile)
        if is_backward:
            _transform_input(y, y_shape, first, count, np.bool_(False), y_planes, tile)
        for k in range(36):
            left = workspace[k * x_plane :]
            right = y_planes[k * y_plane :]
            w = weights[k * in_channels * out_channels :]
            if is_backward:
                multiply_gathered(
                    left, channels, tiles[:count], right, out_channels, w, is_backward
                )
            else:
                multiply_gathered(
                    left, tiles[:count], channels, w, out_channels, right, is_backward
                )
        if not is_backward:
            _transform_output(y_planes, first, count, tile, y_shape, y)


def _count_tiles(x: Tensor) -> int:
    images, height, width, _ = x.shape
    return images * -(-height // 4) * -(-width // 4)


def _run_convolution(x: Tensor, y: Tensor, weights: list[Array], is_backward: bool) -> None:
    size = 36 * (CHUNK_TILES * (x.shape[3] + y.shape[3]) + 3 * LANES)
    workspace = allocate_scratch(x, len(weights), size)
    inputs = (to_flat_array(x), tuple(x.shape), to_flat_array(y), tuple(y.shape))
    index = np.arange(CHUNK_TILES * x.shape[3], dtype=np.uint64)
    offsets = index[:: x.shape[3]].copy(), index[: x.shape[3]]
    run_partitions(
        _count_tiles(x),
        lambda p, a, b: _convolve_tiles(
            *inputs, weights[p], is_backward, a, b, workspace[p], *offsets
        ),
    )


def convolve(x: Tensor, taps: Tensor) -> Tensor:
    """Convolve contiguous x (images, height, width, in) with taps (3, 3, in, out), padding 1."""
    planes = _TAPS_TO_PLANES[taps.dtype] @ taps.reshape(9, -1)
    y = allocate_like(x, *x.shape[:3], taps.shape[3])
    _run_convolution(
        x, y, [to_flat_array(planes)] * get_partition_count(_count_tiles(x)), is_backward=False
    )
    return y


def compute_weight_gradient(x: Tensor, grad_y: Tensor) -> Tensor:
    """Return the gradient of `convolve` with respect to `taps`, (3, 3, in, out)."""
    in_channels, out_channels = x.shape[3], grad_y.shape[3]
    sums = torch.zeros(
        get_partition_count(_count_tiles(x)),
        36,
        in_channels * out_channels,
        dtype=get_compute_dtype(x),
    )
    _run_convolution(
        x, grad_y, [to_flat_array(partial_sum) for partial_sum in sums], is_backward=True
    )
    return (_TAPS_TO_PLANES[sums.dtype].T @ sums.sum(0)).view(3, 3, in_channels, out_channels)
