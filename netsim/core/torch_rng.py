"""Seeding of torch's global generators. Importing this module imports torch."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def draw_torch_seed(rng: np.random.Generator) -> int:
    """Return a seed for torch's generators, from one draw of `rng`."""
    return int(rng.integers(2**63))


@contextmanager
def seed_torch_rng(rng: np.random.Generator, device: str = "cpu") -> Iterator[None]:
    """Seed torch's global generators with one draw from `rng`, and restore them on exit.

    The CUDA generator is included if `device` is "cuda".
    """
    seed = draw_torch_seed(rng)
    with torch.random.fork_rng([torch.cuda.current_device()] if device == "cuda" else []):
        torch.default_generator.manual_seed(seed)
        if device == "cuda":
            torch.cuda.manual_seed(seed)
        yield
