"""BLAS-like float64 routines for short rows, where a BLAS call would cost more than its work.

Arrays must be C-contiguous, and the length of each `vector` a multiple of LANES: callers pad with
zeros.
"""

import math

import numpy as np

from netsim.beamforming.jit import RealArray, compile_inline, compile_kernel, compile_no_alloc
from netsim.core.simd import create_broadcast, create_load, fma, store, sum_lanes

LANES = 8
_load, _broadcast = create_load(LANES), create_broadcast(LANES)


@compile_inline
def pad_length(length: int) -> int:
    """Round `length` up to a multiple of LANES."""
    return (length + LANES - 1) & -LANES


@compile_inline
def dot(vector: RealArray, other: RealArray) -> float:
    """Return vector · other[:len(vector)]."""
    sums = _broadcast(vector, 0.0)
    for i in range(len(vector) // LANES):
        sums = fma(_load(vector, i * LANES), _load(other, i * LANES), sums)
    return sum_lanes(sums)


@compile_inline
def add_scaled(vector: RealArray, weight: float, target: RealArray) -> None:
    """target[:len(vector)] += weight · vector."""
    for i in range(len(vector) // LANES):
        offset = i * LANES
        store(target, offset, fma(weight, _load(vector, offset), _load(target, offset)))


@compile_inline
def fill_zeros(vector: RealArray) -> None:
    """vector[:] = 0."""
    for i in range(len(vector) // LANES):
        store(vector, i * LANES, _broadcast(vector, 0.0))


@compile_inline
def copy_values(source: RealArray, target: RealArray, count: int) -> None:
    """target.flat[:count] = source.flat[:count], where `count` is a multiple of LANES."""
    for i in range(count // LANES):
        store(target, i * LANES, _load(source, i * LANES))


@compile_no_alloc
def matvec(matrix: RealArray, vector: RealArray, out: RealArray) -> None:
    """out = matrix[:len(out), :len(vector)] @ vector."""
    for j in range(len(out)):
        out[j] = dot(vector, matrix[j])


@compile_no_alloc
def add_vecmat(matrix: RealArray, weights: RealArray, scale: float, vector: RealArray) -> None:
    """vector += scale · weights @ matrix[:len(weights), :len(vector)]."""
    width, block_count = matrix.shape[1], len(vector) // LANES
    if block_count > 12:  # a matrix this wide must be read in memory order
        for j in range(len(weights)):
            add_scaled(matrix[j, : len(vector)], scale * weights[j], vector)
        return
    # Three accumulators hide the latency of the FMA. Past the end, the last block is repeated.
    last = block_count - 1
    for i in range(0, block_count, 3):
        a, b, c = i * LANES, min(i + 1, last) * LANES, min(i + 2, last) * LANES
        first, second, third = _load(vector, a), _load(vector, b), _load(vector, c)
        for j in range(len(weights)):
            weight = _broadcast(vector, scale * weights[j])
            first = fma(weight, _load(matrix, j * width + a), first)
            second = fma(weight, _load(matrix, j * width + b), second)
            third = fma(weight, _load(matrix, j * width + c), third)
        store(vector, a, first)
        store(vector, b, second)
        store(vector, c, third)


@compile_no_alloc
def add_outer(matrix: RealArray, weights: RealArray, scale: float, vector: RealArray) -> None:
    """matrix[:len(weights), :len(vector)] += scale · outer(weights, vector)."""
    for j in range(len(weights)):
        add_scaled(vector, scale * weights[j], matrix[j])


@compile_kernel
def allocate_matrix(row_count: int, width: int) -> RealArray:
    """Return an uninitialized matrix, aligned to 64 bytes so that no load spans two cache lines."""
    buffer = np.empty(row_count * width + LANES)
    offset = -(np.intp(buffer.ctypes.data) // 8) & (LANES - 1)
    return buffer[offset : offset + row_count * width].reshape((row_count, width))


@compile_no_alloc
def fill_identity(matrix: RealArray) -> None:
    """matrix[:] = I."""
    for i in range(len(matrix)):
        fill_zeros(matrix[i])
        matrix[i, i] = 1.0


@compile_kernel
def factorize_cholesky(matrix: RealArray) -> bool:
    """Replace a symmetric `matrix` with its lower triangular L. Returns whether it is definite."""
    d = len(matrix)
    weights = np.empty(d)
    for j in range(d):
        # The finished part of row j, then zeros, so that the products run over whole rows.
        for i in range(j + 1, d):
            matrix[j, i] = 0.0
        copy_values(matrix[j], weights, d)
        weights[j] = 0.0
        pivot = matrix[j, j] - dot(weights, weights)
        if not pivot > 0.0:
            return False
        matrix[j, j] = math.sqrt(pivot)
        for i in range(j + 1, d):
            matrix[i, j] = (matrix[i, j] - dot(weights, matrix[i])) / matrix[j, j]
    return True


@compile_no_alloc
def solve_lower(factor: RealArray, vector: RealArray, out: RealArray) -> None:
    """out = L⁻¹ vector, for a lower triangular `factor` L. `out` must not be `vector`."""
    fill_zeros(out)
    for i in range(len(out)):
        out[i] = (vector[i] - dot(out, factor[i])) / factor[i, i]


@compile_no_alloc
def solve_upper(factor: RealArray, vector: RealArray, out: RealArray) -> None:
    """out = L⁻ᵀ vector[:len(out)], for a lower triangular `factor` L. `out` may be `vector`."""
    copy_values(vector, out, len(out))
    for j in range(len(out) - 1, -1, -1):
        entry = out[j] / factor[j, j]
        add_scaled(factor[j], -entry, out)
        out[j] = entry
