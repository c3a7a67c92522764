"""Validation of the arguments that the public functions share."""

from collections.abc import Callable
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from netsim.beamforming.jit import ComplexArray
from netsim.beamforming.problem import SolverConfig
from netsim.beamforming.semidefinite import SOLVERS
from netsim.errors import InputError

DEFAULT_GAP = 1e-5

_POSITIVE_INTEGER = (lambda x: isinstance(x, Integral) and 0 < int(x) < 2**62, "an integer >= 1")
_POSITIVE = (lambda x: isinstance(x, Real) and 0 < float(x) < np.inf, "a finite number > 0")
_NON_NEGATIVE = (lambda x: isinstance(x, Real) and 0 <= float(x) < np.inf, "a finite number >= 0")
_VALIDATORS: dict[str, tuple[Callable[[Any], bool], str]] = {
    "gap": _NON_NEGATIVE,
    "max_value": _NON_NEGATIVE,
    "max_nodes": _POSITIVE_INTEGER,
    "threads": _POSITIVE_INTEGER,
    "draws": _POSITIVE_INTEGER,
    "seed": (lambda x: isinstance(x, Integral) and int(x) >= 0, "an integer >= 0"),
    "penalty": _POSITIVE,
    "noise_power": _POSITIVE,
    "phase_bits": (lambda x: isinstance(x, Integral) and 1 <= int(x) <= 16, "an integer, 1 to 16"),
    "solver": (lambda x: x in SOLVERS, f"one of {', '.join(SOLVERS)}"),
}


def validate_option(key: str, value: Any) -> None:
    """Raise InputError unless `value` is valid for the parameter `key`."""
    is_valid, expected = _VALIDATORS[key]
    if isinstance(value, bool) or not is_valid(value):
        raise InputError(f"{key} must be {expected}, not {value!r}")


def create_config(
    gap: float, max_nodes: int | None, history: bool = False, seed: int = 0
) -> SolverConfig:
    """Validate the parameters that all methods share."""
    # Validating the defaults would add 10% to a typical solve.
    if gap is not DEFAULT_GAP:
        validate_option("gap", gap)
    if max_nodes is not None:
        validate_option("max_nodes", max_nodes)
    if type(seed) is not int or seed < 0:
        validate_option("seed", seed)
    node_limit = None if max_nodes is None else int(max_nodes)
    return SolverConfig(float(gap), node_limit, bool(history), int(seed), np.zeros(1, np.bool_))


def convert_to_complex(name: str, values: ArrayLike) -> ComplexArray:
    """Return the parameter `name` as a writable, C-contiguous complex array."""
    try:
        array = np.asarray(values, dtype=np.complex128, order="C")
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be an array of complex numbers: {error}") from error
    # Numba would compile again for a read-only array.
    return array if array.flags.writeable else array.copy()


def validate_channels(h: ArrayLike, axes: tuple[str, ...] = ("K", "N")) -> ComplexArray:
    """Convert `h`, and check that it has the named `axes`."""
    channels = convert_to_complex("h", h)
    if channels.ndim != len(axes) or 0 in channels.shape[-2:]:
        raise InputError(
            f"h must have shape ({', '.join(axes)}) with K and N at least 1, not {channels.shape}"
        )
    return channels


def validate_finite(name: str, array: ComplexArray) -> None:
    """Raise InputError, with its index, if an element of `array` is not finite."""
    if not np.isfinite(array).all():
        index = np.argwhere(~np.isfinite(array))[0].tolist()
        raise InputError(f"{name}{index} is not finite")
