"""Validation of the vectors that algorithms, transforms, aggregators and optimizers return."""

from typing import Any

from array_api_compat import array_namespace

from netsim.core.registry import Component
from netsim.core.vectors import Vector, convert_like
from netsim.errors import InputError


def call_component(component: Component, method: str, *args: Any) -> Any:
    """Call the component's `method`, or the component itself if it is a function."""
    with component.wrap_errors():
        return getattr(component.instance, method, component.instance)(*args)


def validate_vector(
    component: Component, method: str, value: Any, like: Vector, size: int | None = None
) -> Vector:
    """Return `value` as float32 on the device of `like`. Raise InputError for a wrong shape."""
    expected = (size or len(like),)
    if (shape := tuple(getattr(value, "shape", ()))) != expected:
        raise InputError(
            f"{component.key}: {method}() of {component.name} returned a {type(value).__name__} "
            f"of shape {shape}; expected an array of shape {expected}"
        )
    xp = array_namespace(like)
    return xp.astype(convert_like(value, like), xp.float32, copy=False)
