"""A key-value store for model-sized vectors, which spills to disk past a memory budget."""

import shutil
import tempfile
import weakref
import zlib
from collections.abc import Iterator, Mapping, MutableMapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from netsim.core.serialization import copy_to_host
from netsim.errors import InputError
from netsim.storage.files import sync_file, write_atomically

Vector = Any  # a 1-D array-API array, on any device
Key = tuple[str, int]  # namespace and device index; stored in checkpoints


class VectorStore:
    """Vectors by key. A file is written once, and is kept while the last checkpoint lists it.

    Parameters
    ----------
    directory
        Where files are written. With None, the first spill creates a temporary directory, which
        is removed when the store is garbage-collected.
    budget_bytes
        The total size of the vectors that stay in memory, on the device that they came from.
    """

    def __init__(self, directory: Path | None, budget_bytes: float) -> None:
        if directory is not None:
            self.directory = directory
        self.free_bytes = budget_bytes
        self.in_memory: dict[Key, Vector] = {}
        self.on_disk: dict[Key, int] = {}  # the serial number of each vector's file
        self.checksums: dict[int, int] = {}  # CRC-32 of each file's values, by serial number
        self._checkpointed_serials: set[int] = set()
        self._last_serial = 0

    @cached_property
    def directory(self) -> Path:
        temporary_directory = tempfile.mkdtemp(prefix="netsim-")
        weakref.finalize(self, shutil.rmtree, temporary_directory, ignore_errors=True)
        return Path(temporary_directory)

    def get_namespace(self, namespace: str) -> NamespaceView:
        """Return the vectors of `namespace` as a mutable mapping from device index."""
        return NamespaceView(self, namespace)

    def put(self, key: Key, vector: Vector) -> None:
        """Store `vector` without copying it. The caller must not modify it afterwards."""
        self.remove(key)
        if vector.nbytes <= self.free_bytes:
            self.in_memory[key] = vector
            self.free_bytes -= vector.nbytes
        else:
            self._write_file(key, vector, durable=False)

    def get(self, key: Key) -> Vector:
        """Return the vector, as a NumPy array if it is read from disk. Raise KeyError if unset."""
        if key in self.in_memory:
            return self.in_memory[key]
        return self._read_file(self.on_disk[key])

    def remove(self, key: Key) -> None:
        """Remove the vector, if there is one."""
        if key in self.in_memory:
            self.free_bytes += self.in_memory.pop(key).nbytes
        serial = self.on_disk.pop(key, None)
        if serial is not None and serial not in self._checkpointed_serials:
            self._get_path(serial).unlink()
            del self.checksums[serial]

    def list_keys(self) -> list[Key]:
        return sorted(self.in_memory.keys() | self.on_disk.keys())

    def count_bytes(self) -> int:
        """Return the total size of the vectors, in memory or on disk."""
        paths = (self._get_path(n) for key, n in self.on_disk.items() if key not in self.in_memory)
        memory_bytes = sum(vector.nbytes for vector in self.in_memory.values())
        return memory_bytes + sum(path.stat().st_size for path in paths)

    def verify_files(
        self, manifest: Mapping[Key, int], checksums: Mapping[int, int], sizes: Mapping[str, int]
    ) -> None:
        """Raise InputError unless each file in a checkpoint's `manifest` is intact.

        `sizes` is the expected length by namespace. Format 1 may have no `checksums`.
        """
        for (namespace, _), serial in manifest.items():
            vector, path = self._read_file(serial), self._get_path(serial)
            if namespace in sizes and vector.shape != (sizes[namespace],):
                raise InputError(f"{path} has shape {vector.shape}; expected ({sizes[namespace]},)")
            self.checksums[serial] = _compute_checksum(vector)
            if checksums.get(serial, self.checksums[serial]) != self.checksums[serial]:
                raise InputError(f"{path} does not match the checkpoint's checksum")

    def persist_vectors(self) -> dict[Key, int]:
        """Write every vector durably, and return the manifest: the serial number by key."""
        for serial in set(self.on_disk.values()) - self._checkpointed_serials:
            sync_file(self._get_path(serial))
        for key in self.in_memory.keys() - self.on_disk.keys():
            self._write_file(key, self.in_memory[key], durable=True)
        return dict(self.on_disk)

    def apply_manifest(self, manifest: Mapping[Key, int]) -> None:
        """Record `manifest` as that of the last checkpoint, and delete all other files."""
        serials = set(manifest.values())
        self.on_disk, self._checkpointed_serials = dict(manifest), serials
        self._last_serial = max(self._last_serial, *serials, 0)
        self.checksums = {key: crc for key, crc in self.checksums.items() if key in serials}
        paths = {*self.directory.glob("vector-*.npy"), *self.directory.glob(".vector-*")}
        for path in paths - set(map(self._get_path, serials)):
            path.unlink()

    def _write_file(self, key: Key, vector: Vector, durable: bool) -> None:
        self._last_serial += 1
        array = copy_to_host(vector)
        with (
            write_atomically(self._get_path(self._last_serial), durable) as temporary_path,
            temporary_path.open("wb") as file,
        ):
            np.save(file, array, allow_pickle=False)
        self.on_disk[key] = self._last_serial
        self.checksums[self._last_serial] = _compute_checksum(array)

    def _read_file(self, serial: int) -> NDArray[Any]:
        path = self._get_path(serial)
        try:
            with path.open("rb") as file:
                return np.lib.format.read_array(file, allow_pickle=False)
        except MemoryError:
            raise
        except Exception as error:  # NumPy raises many types for a corrupt header
            raise InputError(f"{path} is missing or damaged: {error}") from None

    def _get_path(self, serial: int) -> Path:
        return self.directory / f"vector-{serial}.npy"


def _compute_checksum(array: NDArray[Any]) -> int:
    return zlib.crc32(np.ascontiguousarray(array).data)


class NamespaceView(MutableMapping[int, Vector]):
    """The vectors of one namespace of a `VectorStore`, by device index."""

    def __init__(self, store: VectorStore, namespace: str) -> None:
        self.store, self.namespace = store, namespace

    def __getitem__(self, device: int) -> Vector:
        return self.store.get((self.namespace, int(device)))

    def __setitem__(self, device: int, vector: Vector) -> None:
        self.store.put((self.namespace, int(device)), vector)

    def __delitem__(self, device: int) -> None:
        self.store.remove((self.namespace, int(device)))

    def __iter__(self) -> Iterator[int]:
        keys = self.store.in_memory.keys() | self.store.on_disk.keys()
        return iter(sorted(device for namespace, device in keys if namespace == self.namespace))

    def __len__(self) -> int:
        return sum(1 for _ in self)
