"""Checkpoint state of netsim's own components."""

from collections.abc import Mapping
from typing import Any, ClassVar, Protocol

import numpy as np

from netsim.errors import InputError


class HasState(Protocol):
    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...


class Stateful:
    """Implements `HasState` from a table, so that renaming an attribute changes no checkpoint."""

    STATE_KEYS: ClassVar[Mapping[str, str]] = {}  # checkpoint key: attribute

    def state_dict(self) -> dict[str, Any]:
        """Return the attributes that change during a run, without copying them."""
        return {key: getattr(self, name) for key, name in self.STATE_KEYS.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore `state`. Raise InputError for a missing or extra key, or a mismatched array."""
        owner = type(self).__name__
        validate_state_keys(owner, state, self.STATE_KEYS)
        for key, name in self.STATE_KEYS.items():
            actual, expected = _describe_array(state[key]), _describe_array(getattr(self, name))
            if actual != expected:
                raise InputError(f"the state {key!r} of {owner} is {actual}; expected {expected}")
            setattr(self, name, state[key])


def validate_state_keys(owner: str, state: Mapping[str, Any], expected: Mapping[str, Any]) -> None:
    """Raise InputError unless `state` has exactly the keys of `expected`."""
    if state.keys() != expected.keys():
        missing, extra = expected.keys() - state.keys(), state.keys() - expected.keys()
        raise InputError(
            f"the state of {owner} has missing keys {sorted(missing)} and "
            f"unexpected keys {sorted(extra)}"
        )


def _describe_array(value: Any) -> str:
    is_array = isinstance(value, np.ndarray)
    return f"an array of shape {value.shape} and dtype {value.dtype}" if is_array else "no array"
