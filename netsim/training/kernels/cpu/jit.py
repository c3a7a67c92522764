"""The vector width and the compiler options of the CPU training kernels."""

from collections.abc import Callable
from typing import Any

from netsim.core import simd

LANES = 16
load, broadcast = simd.create_load(LANES), simd.create_broadcast(LANES)


def compile_kernel(function: Callable[..., Any]) -> Any:
    """Compile `function`, and inline it into its compiled callers."""
    # A call that is not inlined passes arrays field by field, and updates their reference counts.
    return simd.compile_cached(function, forceinline=True)
