"""Stochastic quantization, and the size of a quantized or sparse payload."""

import math

import numpy as np
from array_api_compat import array_namespace

from netsim.core.vectors import Vector, get_chunk_size, sample_uniform

BUCKET_SIZE = 1024  # values that share one range, which is sent as two floats


def count_kept_values(value_count: int, top_k_fraction: float | None) -> int:
    return value_count if top_k_fraction is None else max(1, round(value_count * top_k_fraction))


def count_payload_bits[T: (int, np.ndarray)](
    value_count: int, bits: T, top_k_fraction: float | None = None
) -> T:
    """Return the bits of the values, their ranges, and top-k's indices or bitmap, the shorter."""
    kept_count = count_kept_values(value_count, top_k_fraction)
    range_bits = (bits != 32) * 64 * math.ceil(kept_count / BUCKET_SIZE)
    index_bits = min(kept_count * (value_count - 1).bit_length(), value_count)
    return kept_count * bits + range_bits + index_bits * (kept_count < value_count)


def quantize(values: Vector, bits: int, rng: np.random.Generator) -> Vector:
    """Round each value at random to one of 2^bits levels over its bucket's range, without bias."""
    if bits == 32:
        return values
    xp, chunk_size = array_namespace(values), get_chunk_size(values)
    result = xp.empty_like(values)
    for start in range(0, len(values), chunk_size):
        chunk = xp.astype(values[start : start + chunk_size], xp.float64)
        padding = xp.broadcast_to(chunk[-1:], (-len(chunk) % BUCKET_SIZE,))
        buckets = xp.reshape(xp.concat([chunk, padding]), (-1, BUCKET_SIZE))
        low = xp.min(buckets, axis=1, keepdims=True)
        step = (xp.max(buckets, axis=1, keepdims=True) - low) / (2**bits - 1)
        scaled = (buckets - low) / xp.where(step > 0, step, 1.0)
        level = xp.floor(scaled + sample_uniform(rng, buckets))
        result[start : start + len(chunk)] = xp.reshape(low + level * step, (-1,))[: len(chunk)]
    return result
