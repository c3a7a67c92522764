"""Convert plain data to JSON-compatible values and NumPy arrays, without pickling."""

from collections import Counter, defaultdict, deque
from collections.abc import Mapping
from typing import Any

import array_api_compat
import numpy as np
from numpy.typing import NDArray

# The type names and tags below are stored in checkpoints.
_SEQUENCE_TYPES = {type_.__name__: type_ for type_ in (list, tuple, set, frozenset)}
_DEFAULT_FACTORIES = {type_.__name__: type_ for type_ in (int, float, list, dict, set)}


def copy_to_host(array: Any) -> NDArray[Any]:
    """Return an array-API array as a NumPy array. An array on the CPU is not copied."""
    return np.asarray(array_api_compat.to_device(array, "cpu"))


def is_plain(value: Any) -> bool:
    """Return whether `decode_value` restores `value` with its types. It does not for a tensor."""
    try:
        encode_value(value, {}, allow_tensors=False)
    except TypeError, RecursionError:
        return False
    return True


def encode_value(value: Any, arrays: dict[str, Any], allow_tensors: bool = True) -> Any:
    """Return `value` as a JSON scalar or a `[tag, body]` pair, and add its arrays to `arrays`.

    With `allow_tensors`, an array of another array-API library is stored as a NumPy array.
    Raise TypeError for an unsupported type.
    """

    def encode(item: Any) -> Any:
        type_ = type(item)
        if item is None or type_ in (bool, int, float, str):
            return item
        if (type_ is np.ndarray or isinstance(item, np.generic)) and not item.dtype.hasobject:
            arrays[name := f"a{len(arrays)}"] = item
            return ["array" if type_ is np.ndarray else "scalar", name]
        if type_ in _SEQUENCE_TYPES.values():
            return [type_.__name__, [encode(element) for element in item]]
        if type_ is deque:
            return ["deque", encode((list(item), item.maxlen))]
        if type_ in (dict, Counter):
            return [type_.__name__, [[encode(key), encode(entry)] for key, entry in item.items()]]
        if type_ is defaultdict and item.default_factory in _DEFAULT_FACTORIES.values():
            return ["defaultdict", encode((item.default_factory.__name__, dict(item)))]
        if type_ is np.random.Generator and type(item.bit_generator) is np.random.PCG64:
            return ["generator", encode(item.bit_generator.state)]
        is_numpy = isinstance(item, np.ndarray | np.generic)
        if allow_tensors and not is_numpy and array_api_compat.is_array_api_obj(item):
            return encode(copy_to_host(item))
        raise TypeError(f"cannot serialize a value of type {type_.__name__}")

    return encode(value)


def decode_value(encoded: Any, arrays: Mapping[str, Any]) -> Any:
    """Invert `encode_value`."""
    if not isinstance(encoded, list):
        return encoded
    tag, body = encoded
    if tag in ("array", "scalar"):
        return arrays[body] if tag == "array" else arrays[body][()]
    if tag in _SEQUENCE_TYPES:
        return _SEQUENCE_TYPES[tag](decode_value(item, arrays) for item in body)
    if tag in ("dict", "Counter"):
        items = {decode_value(key, arrays): decode_value(item, arrays) for key, item in body}
        return items if tag == "dict" else Counter(items)
    body = decode_value(body, arrays)
    if tag == "deque":
        return deque(*body)
    if tag == "defaultdict":
        return defaultdict(_DEFAULT_FACTORIES[body[0]], body[1])
    generator = np.random.default_rng(0)
    generator.bit_generator.state = body
    return generator
