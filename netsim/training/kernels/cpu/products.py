"""Small matrix products inside kernels, and the direct convolution built on them."""

from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.backends.cpu import get_cpu_capability
from torch.nn.functional import pad

from netsim.core.simd import create_broadcast, fma, get_lane_count, load_like, store
from netsim.training.kernels.cpu.jit import LANES, broadcast, compile_kernel, load
from netsim.training.kernels.cpu.runtime import (
    allocate_like,
    allocate_scratch,
    get_partition_count,
    run_partitions,
    to_flat_array,
)

# Four rows of this many accumulators fit in the registers.
_MAX_LANES = 64 if get_cpu_capability() == "AVX512" else 16
_broadcast_double, _broadcast_quadruple = create_broadcast(2 * LANES), create_broadcast(4 * LANES)

Array = np.ndarray
Pair = tuple[int, int]


@compile_kernel
def _multiply_with_width(
    zero: Any,
    a: Array,
    rows: Array,
    depths: Array,
    b: Array,
    columns: int,
    out: Array,
    accumulate: bool,
) -> None:
    last = len(rows) - 1
    for column in range(0, columns, get_lane_count(zero)):
        for row in range(0, len(rows), 4):
            r0, r1 = rows[row], rows[min(row + 1, last)]
            r2, r3 = rows[min(row + 2, last)], rows[min(row + 3, last)]
            s0 = s1 = s2 = s3 = zero
            for k in range(len(depths)):
                factor, offset = load_like(zero, b, k * columns + column), depths[k]
                s0, s1 = fma(a[r0 + offset], factor, s0), fma(a[r1 + offset], factor, s1)
                s2, s3 = fma(a[r2 + offset], factor, s2), fma(a[r3 + offset], factor, s3)
            sums = s0, s1, s2, s3
            for r in range(4):
                if row + r <= last:
                    i = (row + r) * columns + column
                    store(out, i, sums[r] + load_like(zero, out, i) if accumulate else sums[r])


@compile_kernel
def multiply_gathered(
    a: Array, rows: Array, depths: Array, b: Array, columns: int, out: Array, accumulate: bool
) -> None:
    """out[r, c] = Σ_k a[rows[r] + depths[k]] · b[k, c], plus out[r, c] itself if `accumulate`.

    The offsets make `a` a matrix, its transpose or an image's patches, with no copy. They are
    unsigned, so that Numba skips its negative-index check. `columns` is a multiple of LANES.
    """
    if _MAX_LANES >= 4 * LANES and columns % (4 * LANES) == 0:
        _multiply_with_width(
            _broadcast_quadruple(out, 0), a, rows, depths, b, columns, out, accumulate
        )
    elif _MAX_LANES >= 2 * LANES and columns % (2 * LANES) == 0:
        _multiply_with_width(
            _broadcast_double(out, 0), a, rows, depths, b, columns, out, accumulate
        )
    else:
        _multiply_with_width(broadcast(out, 0), a, rows, depths, b, columns, out, accumulate)


@compile_kernel
def _convolve_images(
    x: Array,
    patch_offsets: Array,
    tap_offsets: Array,
    taps: Array,
    y: Array,
    is_backward: bool,
    start: int,
    stop: int,
) -> None:
    """Write y (images, pixels · out) from padded x (images, size) and taps (tap count, out).

    If `is_backward`, y is the output's gradient, and the weight gradient is added to `taps`.
    """
    out_channels = len(taps) // len(tap_offsets)
    for image in range(start, stop):
        if is_backward:
            multiply_gathered(
                x[image], tap_offsets, patch_offsets, y[image], out_channels, taps, is_backward
            )
        else:
            multiply_gathered(
                x[image], patch_offsets, tap_offsets, taps, out_channels, y[image], is_backward
            )


@lru_cache(maxsize=16)
def _compute_offsets(padded: tuple[int, ...], window: Pair, stride: Pair) -> tuple[Array, Array]:
    """Return the offsets of patches in an image (height, width, in), and of taps in a patch."""
    index = np.arange(np.prod(padded), dtype=np.uint64).reshape(padded)
    patch_offsets = index[: padded[0] - window[0] + 1, : padded[1] - window[1] + 1, 0]
    return patch_offsets[:: stride[0], :: stride[1]].flatten(), index[
        : window[0], : window[1]
    ].flatten()


def _run_convolution(
    x: Tensor, y: Tensor, taps: list[Array], window: Pair, stride: Pair, is_backward: bool
) -> None:
    offsets = _compute_offsets(tuple(x.shape[1:]), window, stride)
    images, maps = to_flat_array(x).reshape(len(x), -1), to_flat_array(y).reshape(len(x), -1)
    run_partitions(
        len(x), lambda p, a, b: _convolve_images(images, *offsets, taps[p], maps, is_backward, a, b)
    )


def convolve(padded: Tensor, taps: Tensor, stride: Pair) -> Tensor:
    """Convolve `padded` (images, height, width, in) with taps (rows, columns, in, out)."""
    window = taps.shape[0], taps.shape[1]
    sides = [(n - k) // s + 1 for n, k, s in zip(padded.shape[1:3], window, stride, strict=True)]
    y = allocate_like(padded, len(padded), *sides, taps.shape[3])
    _run_convolution(
        padded,
        y,
        [to_flat_array(taps.contiguous())] * get_partition_count(len(y)),
        window,
        stride,
        is_backward=False,
    )
    return y


def compute_weight_gradient(padded: Tensor, grad_y: Tensor, window: Pair, stride: Pair) -> Tensor:
    """Return the gradient of `convolve` with respect to `taps`."""
    shape = (get_partition_count(len(grad_y)), *window, padded.shape[3], grad_y.shape[3])
    sums = torch.zeros(shape, dtype=padded.dtype)
    _run_convolution(
        padded,
        grad_y,
        list(to_flat_array(sums).reshape(len(sums), -1)),
        window,
        stride,
        is_backward=True,
    )
    return sums.sum(0)


@compile_kernel
def _scatter_patches(
    grad_y: Array,
    pixel_offsets: Array,
    channel_offsets: Array,
    taps: Array,
    patch_offsets: Array,
    row_offsets: Array,
    patches: Array,
    grad_x: Array,
    start: int,
    stop: int,
) -> None:
    """Add each patch's gradient, grad_y · taps (out, window rows · row size), to `grad_x`."""
    column_count = len(taps) // len(channel_offsets)
    row_size = column_count // len(row_offsets)
    for image in range(start, stop):
        multiply_gathered(
            grad_y[image], pixel_offsets, channel_offsets, taps, column_count, patches, False
        )
        out, source = grad_x[image], 0
        for patch in patch_offsets:
            for row in row_offsets:
                for i in range(np.int64(patch + row), np.int64(patch + row) + row_size, LANES):
                    store(out, i, load(out, i) + load(patches, source))
                    source += LANES


def compute_input_gradient(padded: Tensor, grad_y: Tensor, taps: Tensor) -> Tensor:
    """Return the gradient of `convolve` at stride 1 with respect to `padded`."""
    rows, columns, _, out_channels = taps.shape
    patch_offsets, tap_offsets = _compute_offsets(tuple(padded.shape[1:]), (rows, columns), (1, 1))
    # A window's row is contiguous in the image. Zeros extend it to whole vectors.
    by_row = taps.flatten(1, 2).permute(2, 0, 1)
    matrix = to_flat_array(pad(by_row, (0, -by_row.shape[2] % LANES)).contiguous())
    image_size, image_count = padded[0].numel(), len(padded)
    grad_x = padded.new_zeros(image_count, image_size + LANES)
    arguments = (
        to_flat_array(grad_y).reshape(image_count, -1),
        np.arange(len(patch_offsets), dtype=np.uint64) * np.uint64(out_channels),
        np.arange(out_channels, dtype=np.uint64),
        matrix,
        patch_offsets,
        tap_offsets.reshape(rows, -1)[:, 0].copy(),
    )
    patch_size = len(matrix) // out_channels
    patches = allocate_scratch(
        padded, get_partition_count(image_count), len(patch_offsets) * patch_size
    )
    run_partitions(
        image_count, lambda p, a, b: _scatter_patches(*arguments, patches[p], grad_x.numpy(), a, b)
    )
    return grad_x[:, :image_size].view(padded.shape)
