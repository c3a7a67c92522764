"""Kernel support: array views of tensors, aligned allocation, and torch's thread pool."""

import ctypes
import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

_Task = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_NUMPY_DTYPES = {torch.float64: np.float64, torch.float32: np.float32, torch.bfloat16: np.uint16}


def to_flat_array(tensor: Tensor) -> np.ndarray:
    """Return a flat view of a contiguous tensor, with bfloat16 as uint16."""
    assert tensor.is_contiguous()
    tensor = tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor
    return tensor.numpy(force=True).ravel()


def to_channels_last(maps: Tensor) -> Tensor:
    """Convert (images, channels, height, width) to contiguous (images, height, width, channels)."""
    return maps.permute(0, 2, 3, 1).contiguous()


def to_channels_first(pixels: Tensor) -> Tensor:
    """The inverse of `to_channels_last`, with no copy."""
    return pixels.permute(0, 3, 1, 2).detach()  # autograd would forbid in-place changes to a view


def get_compute_dtype(tensor: Tensor) -> torch.dtype:
    """Return the dtype in which kernels process `tensor`."""
    return torch.float64 if tensor.dtype == torch.float64 else torch.float32


def _allocate_aligned(shape: tuple[int, ...], dtype: torch.dtype) -> np.ndarray:
    """Allocate an uninitialized array, aligned to a cache line.

    Torch's allocator aligns too, but glibc cannot reuse a freed aligned block for one of equal
    size, so fragmentation would grow the heap by half. NumPy's also requests huge pages.
    """
    size = math.prod(shape) * dtype.itemsize
    block = np.empty(size + 64, np.uint8)
    start = -ctypes.addressof(ctypes.c_char.from_buffer(block)) % 64  # type: ignore[arg-type]
    return np.ndarray(shape, _NUMPY_DTYPES[dtype], block, start)


def allocate_like(like: Tensor, *shape: int) -> Tensor:
    """`like.new_empty(shape)`, for a kernel to fill."""
    return torch.from_numpy(_allocate_aligned(shape, like.dtype)).view(like.dtype)


def allocate_scratch(like: Tensor, partition_count: int, size: int) -> np.ndarray:
    """Allocate an uninitialized (partition_count, size) array of the compute dtype."""
    return _allocate_aligned((partition_count, size), get_compute_dtype(like))


@cache
def _find_openmp_entry() -> Any:
    """Return the function that starts a parallel region in torch's OpenMP library, or None."""
    try:
        start = ctypes.CDLL(torch._C.__file__).GOMP_parallel
    except OSError, AttributeError:
        return None
    start.argtypes, start.restype = [_Task, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint], None
    return start


def get_partition_count(item_count: int) -> int:
    """Return the number of partitions that `run_partitions` uses for `item_count` items."""
    return max(1, min(item_count, torch.get_num_threads()))


def run_partitions(item_count: int, function: Callable[[int, int, int], None]) -> None:
    """Call `function(index, start, stop)` in parallel, on even partitions of `item_count` items.

    They run on torch's threads. Those spin for milliseconds after every operation, so a
    second pool, Python's or Numba's, would compete with them for the cores.
    """
    partition_count = get_partition_count(item_count)
    partitions = [
        (p, item_count * p // partition_count, item_count * (p + 1) // partition_count)
        for p in range(partition_count)
    ]
    if partition_count == 1 or _find_openmp_entry() is None:
        for partition in partitions:
            function(*partition)
        return
    queue, errors = iter(partitions), []

    def run_queue(_: object) -> None:
        try:
            for partition in queue:
                function(*partition)
        except BaseException as error:  # ctypes would print it and continue
            errors.append(error)

    _find_openmp_entry()(_Task(run_queue), None, torch.get_num_threads(), 0)
    if errors:
        raise errors[0]
