"""The compiler options of the solver's inner loops, and the array types that they share."""

from collections.abc import Callable
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from netsim.core.simd import compile_cached

RealArray = NDArray[np.float64]
ComplexArray = NDArray[np.complex128]

# Numba specializes a callee for each literal argument, unless the literal is cast with this.
as_int64 = cast(Callable[[int], int], np.int64)

_OPTIONS: dict[str, Any] = {
    # Sums may be reordered, so that they vectorize. Infinity and NaN keep their semantics.
    "fastmath": {"reassoc", "contract", "nsz", "arcp"},
    "no_cfunc_wrapper": True,
}


def compile_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function that may allocate arrays."""
    return compile_cached(function, **_OPTIONS)


def compile_no_alloc[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function that allocates no arrays, without reference counting."""
    return compile_cached(function, _nrt=False, **_OPTIONS)


def compile_inline[Function: Callable[..., Any]](function: Function) -> Function:
    """As `compile_no_alloc`, and inline it: for a loop that costs no more than a call."""
    return compile_cached(function, _nrt=False, forceinline=True, **_OPTIONS)
