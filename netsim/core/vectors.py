"""Model-sized vectors: NumPy arrays on the CPU, and torch tensors on a GPU.

Other modules use the array API standard. This one holds the operations that the standard lacks,
and imports torch only when it is given a tensor.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from array_api_compat import array_namespace, device
from numpy.typing import NDArray

type Vector = Any  # (d,) float32

CPU_CHUNK_SIZE = 1 << 16  # stays in the cache
GPU_CHUNK_SIZE = 1 << 24


class Moments(NamedTuple):
    """The statistics that a device reports about its update."""

    mean: float
    std: float
    norm: float


def to_numpy(vector: Vector) -> NDArray[Any]:
    return vector if isinstance(vector, np.ndarray) else vector.numpy(force=True)


def convert_like(values: Any, like: Vector) -> Vector:
    """Return `values` in the array library and on the device of `like`, with its own dtype."""
    if isinstance(like, np.ndarray):
        return to_numpy(values)
    return array_namespace(like).asarray(values, device=device(like))


def create_zeros(shape: int | tuple[int, ...], like: Vector) -> Vector:
    xp = array_namespace(like)
    return xp.zeros(shape, dtype=xp.float32, device=device(like))


def make_read_only(vector: Vector) -> Vector:
    """Return a view that rejects writes, if the array library has such views."""
    return np.broadcast_to(vector, vector.shape) if isinstance(vector, np.ndarray) else vector


def get_chunk_size(like: Vector) -> int:
    """Return how many values an elementwise pipeline should process at a time."""
    return CPU_CHUNK_SIZE if isinstance(like, np.ndarray) else GPU_CHUNK_SIZE


def is_finite(vector: Vector) -> bool:
    return bool(array_namespace(vector).isfinite(vector).all())


def compute_squared_norm(vector: Vector) -> float:
    """Return ‖vector‖², accumulated in float64 without a float64 copy."""
    if isinstance(vector, np.ndarray):
        return float(np.einsum("i,i->", vector, vector, dtype=float))
    import torch

    return float(torch.linalg.vector_norm(vector, dtype=torch.float64)) ** 2


def compute_moments(vector: Vector) -> Moments:
    xp, size = array_namespace(vector), len(vector)
    with np.errstate(invalid="ignore", over="ignore"):
        mean = float(vector.mean(dtype=xp.float64))
        power = compute_squared_norm(vector) / size
        variance = power - mean**2
        if variance < 1e-6 * power:  # catastrophic cancellation
            variance = float(xp.var(xp.astype(vector, xp.float64)))
        return Moments(mean, math.sqrt(variance), math.sqrt(power * size))


def sample_normal(rng: np.random.Generator, size: int, like: Vector) -> Vector:
    """Return `size` float32 draws from N(0, 1), on the device of `like`."""
    if isinstance(like, np.ndarray):
        return rng.standard_normal(size, np.float32)
    return like.new_empty(size).normal_(generator=_create_torch_generator(rng, like))


def sample_uniform(rng: np.random.Generator, like: Any) -> Any:
    """Return float64 draws from [0, 1), with the shape and device of the float64 array `like`."""
    if isinstance(like, np.ndarray):
        return rng.random(like.shape)
    return like.new_empty(like.shape).uniform_(generator=_create_torch_generator(rng, like))


def find_top_k(vector: Vector, count: int) -> Any:
    """Return the indices of the `count` largest magnitudes, in ascending order."""
    if isinstance(vector, np.ndarray):
        return np.sort(np.argpartition(np.abs(vector), -count)[-count:])
    return vector.abs().topk(count, sorted=False).indices.sort().values


def _create_torch_generator(rng: np.random.Generator, like: Vector) -> Any:
    import torch

    return torch.Generator(like.device).manual_seed(int(rng.integers(2**63)))
