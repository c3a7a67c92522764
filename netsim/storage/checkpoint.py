"""The checkpoint file: one .npz with a JSON document and arrays. Loading it executes no code."""

import json
from collections.abc import Callable, Collection
from pathlib import Path
from typing import IO, Any

import numpy as np

from netsim.core.serialization import decode_value, encode_value
from netsim.errors import InputError
from netsim.storage.files import write_atomically
from netsim.storage.schemas import FORMAT_VERSION, check_version


def save_state(path: Path, state: dict[str, Any]) -> None:
    """Write `state` atomically. Tensors, on any device, are stored as NumPy arrays."""
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        write_state(file, state)


def write_state(file: IO[bytes], state: dict[str, Any]) -> None:
    arrays: dict[str, Any] = {}
    text = json.dumps({"format_version": FORMAT_VERSION, "state": encode_value(state, arrays)})
    np.savez(file, json=np.frombuffer(text.encode(), np.uint8), **arrays)


def load_state(path: Path, keys: Collection[str] | None = None) -> dict[str, Any]:
    """Return the saved state, or only its top-level `keys`, plus the file's "format_version".

    Raise InputError if the file is missing, damaged or of a newer format.
    """
    return read_state(lambda: path.open("rb"), path, keys)


def read_state(
    open_file: Callable[[], IO[bytes]], path: Path, keys: Collection[str] | None = None
) -> dict[str, Any]:
    """Implement `load_state` for any binary file. `path` names it in errors."""
    try:
        with open_file() as file, np.load(file, allow_pickle=False) as arrays:
            document = json.loads(arrays["json"].tobytes())
            check_version(document["format_version"], path)
            items = dict(document["state"][1])
            state = {key: decode_value(items[key], arrays) for key in keys or items}
            return state | {"format_version": document["format_version"]}
    except InputError, MemoryError:
        raise
    except Exception as error:  # zipfile and NumPy raise many types for a corrupt header
        raise InputError(f"{path} is damaged, or is not a netsim checkpoint: {error}") from None
