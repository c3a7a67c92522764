"""A run's identity: its configuration, and the contents of the files that this names."""

import hashlib
import json
import os
from functools import lru_cache
from pathlib import Path
from typing import Any

from netsim.config.base import CACHE_PATH_MARKER, get_choice
from netsim.config.keys import iter_leaves
from netsim.config.loading import map_paths, split_file, to_table
from netsim.config.scenario import Scenario
from netsim.core import plugins
from netsim.errors import InputError
from netsim.version import VERSION

FILE_PLACEHOLDER = "a file"  # replaces each path in the hashed text, so it is part of run ids


def list_input_files(scenario: Scenario) -> dict[str, list[Path]]:
    """Map each key that names a plug-in, file or directory to its files. Raises InputError.

    An item of a list has its index as the last part of its key: "aggregation.transforms.0".
    """
    return _find_input_files(to_table(scenario))


def _find_input_files(table: dict[str, Any]) -> dict[str, list[Path]]:
    files_by_key = {}
    for path, parent, field in iter_leaves(Scenario, table):
        value = parent[path[-1]]
        if not isinstance(value, str | list) or CACHE_PATH_MARKER in field.metadata:
            continue
        choice, key = get_choice(field), ".".join(path)
        items = {key: value}
        if choice and choice.is_list:
            items = {f"{key}.{index}": item for index, item in enumerate(value)}
        for item_key, item in items.items():
            parts = split_file(field, item)
            if parts and not Path(parts[0]).exists():
                raise InputError(f"{item_key}: there is no file or directory {parts[0]}")
            if choice and choice.plugin and plugins.is_plugin(str(item)):
                with plugins.wrap_plugin_errors(item_key, str(item)):
                    files_by_key[item_key] = plugins.list_source_files(str(item))
            elif parts:
                source = Path(parts[0])
                files_by_key[item_key] = list_visible_files(source) if source.is_dir() else [source]
    return files_by_key


def flatten_config(scenario: Scenario) -> dict[str, Any]:
    """Return every value that can change a result, by dotted key, with paths masked."""
    return flatten_settings(to_table(scenario))


def flatten_settings(table: dict[str, Any]) -> dict[str, Any]:
    """Return `flatten_config` for a result of `to_table`, which may hold only some sections."""
    flat: dict[str, Any] = {}
    for path, parent, field in iter_leaves(Scenario, table):
        value = parent[path[-1]]
        if path[0] == "storage" or (isinstance(value, str) and CACHE_PATH_MARKER in field.metadata):
            continue
        flat[".".join(path)] = map_paths(field, value, lambda _: FILE_PLACEHOLDER)
    # The order of groups numbers the devices, and the order of cells keys their random numbers.
    if "devices" in table:
        flat["devices.groups"] = list(table["devices"]["groups"])
    if "cells" in table:
        flat["cells"] = list(table["cells"])
    return flat


def compute_input_digests(scenario: Scenario) -> dict[str, str]:
    """Return the SHA-256 of the files of each key in `list_input_files`."""
    return digest_inputs(to_table(scenario))


def digest_inputs(table: dict[str, Any]) -> dict[str, str]:
    """Return `compute_input_digests` for a result of `to_table`, which may be partial."""
    digests = {}
    for key, files in _find_input_files(table).items():
        digest = hashlib.sha256()
        for file in files:
            # In an image data set, a file's directory is its label.
            label = file.parent.name if files[0].parent != files[-1].parent else ""
            try:
                stat = file.stat()
                file_digest = _hash_file(file, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
            except OSError as error:
                raise InputError(f"{key}: {file}: {error.strerror}") from None
            digest.update(file_digest + (label.encode() if file.suffix != ".py" else b""))
        digests[key] = digest.hexdigest()
    return digests


def compute_run_id(scenario: Scenario) -> str:
    """Return a short hash of the configuration, netsim's version, and the input files."""
    return hash_identity(flatten_config(scenario), compute_input_digests(scenario))


def hash_identity(flat_config: dict[str, Any], digests: dict[str, str]) -> str:
    """Return the run id for the results of `flatten_config` and `compute_input_digests`."""
    serialized = json.dumps([VERSION, flat_config, digests], sort_keys=True)
    return hashlib.sha256(serialized.encode()).hexdigest()[:12]


def list_visible_files(directory: Path) -> list[Path]:
    """List files recursively, following symlinks and skipping names that start with a dot."""
    files = []
    for parent, directory_names, file_names in os.walk(directory, followlinks=True):
        directory_names[:] = [name for name in directory_names if not name.startswith(".")]
        files += [Path(parent, name) for name in file_names if not name.startswith(".")]
    return sorted(files)


@lru_cache(maxsize=200_000)
def _hash_file(file: Path, *size_and_times: int) -> bytes:
    """Cached, since a sweep hashes the same files for many runs."""
    with file.open("rb") as handle:
        return hashlib.file_digest(handle, "sha256").digest()
