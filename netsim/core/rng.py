"""Random numbers, keyed by (seed, purpose, step, device).

No draw depends on an earlier one, so neither the scheme, the worker order nor a resume changes it.
A purpose string is hashed into the seed: changing one changes results.
"""

import random
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

MASK, INCREMENT = 2**64 - 1, 0x9E3779B97F4A7C15
MIX_STEPS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))


def create_rng(seed: int, purpose: str, step: int = 0, device: int = 0) -> np.random.Generator:
    """Return a generator for many draws under one key. `step` is usually the round."""
    return np.random.default_rng(_create_seed_sequence(seed, purpose, step, device))


@contextmanager
def seed_global_rngs(seed: int, step: int, part: int = 0) -> Iterator[None]:
    """Seed `np.random` and `random`, which plug-ins draw from, and restore them on exit."""
    numpy_state, python_state = np.random.get_state(), random.getstate()
    words = _create_seed_sequence(seed, "globals", step, part).generate_state(4)
    np.random.seed(words)
    random.seed(words.tobytes())
    try:
        yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)


def draw_uniform(seed: int, purpose: str, *keys: ArrayLike) -> NDArray[np.float64]:
    """Return one draw in (0, 1) for each element of the integer `keys`, broadcast together.

    A generator for each of 10,000 devices would cost more than the round, and one for all devices
    would make a device's draw depend on which others are drawn. Hashing the keys avoids both.
    """
    return _hash_to_uniform(_hash_keys(_hash_purpose(seed, purpose), *keys))


def draw_complex_normal(seed: int, purpose: str, *keys: ArrayLike) -> NDArray[np.complex128]:
    """Return CN(0, 1) draws, keyed as in `draw_uniform`."""
    state = _hash_keys(_hash_purpose(seed, purpose), *keys)
    radius = np.sqrt(-np.log(_hash_to_uniform(_hash_keys(state, 0))))
    return radius * np.exp(2j * np.pi * _hash_to_uniform(_hash_keys(state, 1)))


def _create_seed_sequence(
    seed: int, purpose: str, step: int, device: int
) -> np.random.SeedSequence:
    # The key always has three words: NumPy pads with zeros, so keys of unequal length collide.
    return np.random.SeedSequence(seed, spawn_key=(zlib.crc32(purpose.encode()), step, device))


@lru_cache(maxsize=256)
def _hash_purpose(seed: int, purpose: str) -> int:
    return int(_create_seed_sequence(seed, purpose, 0, 0).generate_state(1, np.uint64)[0])


def _hash_keys(state: Any, *keys: ArrayLike) -> Any:
    """Advance `state`, an integer or a uint64 array, by each key."""
    for key in keys:
        if isinstance(key, int) and isinstance(state, int):  # much faster than an array of one
            state = _mix((state + (key + 1) * INCREMENT) & MASK)
        else:
            counts = np.atleast_1d(key).astype(np.uint64) + 1
            state = _mix(state + counts * INCREMENT)
    return state


def _mix(state: Any) -> Any:
    """SplitMix64's output function. An array wraps around by itself."""
    for shift, multiplier in MIX_STEPS:
        state = (state ^ (state >> shift)) * multiplier
        state = state & MASK if isinstance(state, int) else state
    return state ^ (state >> 31)


def _hash_to_uniform(state: Any) -> NDArray[np.float64]:
    return (np.atleast_1d(state >> 12) + 0.5) * 2.0**-52
