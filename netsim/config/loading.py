"""Loading and serializing scenarios: files, dicts, `extends`, overrides and relative paths."""

import os
import tomllib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import tomli_w
from pydantic.fields import FieldInfo

from netsim.config.base import UNSET, Choice, PathMarker, is_unset, suggest_nearest
from netsim.config.dotted import (
    KeyPath,
    locate_value,
    merge_layer,
    nest_keys,
    split_key,
    strip_group,
)
from netsim.config.keys import iter_leaves, validate_section
from netsim.config.scenario import Scenario
from netsim.core import registry
from netsim.core.plugins import ObjectReference
from netsim.errors import InputError

MAX_TOML_BYTES = 10_000_000
OVERRIDE_ORIGIN = "override"
ScenarioLike = Scenario | Mapping[str, Any] | str | os.PathLike[str] | None


def get_bundled_directory() -> Path:
    """Return the bundled scenarios' directory: in the package, or beside it in a checkout."""
    package = Path(__file__).parents[1]
    in_wheel = package / "scenarios"
    return in_wheel if in_wheel.is_dir() else package.parent / "scenarios"


def find_scenario(name: str | os.PathLike[str], directory: Path = Path()) -> Path:
    """Return the file `name` relative to `directory`, or else the bundled scenario `name`."""
    path = directory / Path(name).expanduser()
    for candidate in (path, Path(f"{path}.toml")):
        if candidate.exists() and not candidate.is_dir():
            return candidate
    bundled = {file.stem: file for file in get_bundled_directory().glob("*.toml")}
    if bundled_file := bundled.get(str(name).removesuffix(".toml")):
        return bundled_file
    if path.is_dir():
        raise InputError(f"{path} is a directory, not a scenario file")
    hint = suggest_nearest(path.stem, bundled) or f" Bundled: {', '.join(sorted(bundled))}."
    raise InputError(f"{path}: there is no such file or bundled scenario.{hint}")


def read_toml(path: Path) -> dict[str, Any]:
    """Parse a TOML file. Raise InputError with the path and the cause."""
    try:
        if path.stat().st_size > MAX_TOML_BYTES:
            raise InputError(f"{path}: exceeds the limit of {MAX_TOML_BYTES:,} bytes for TOML")
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: not UTF-8 text ({error.reason}). Save it as UTF-8.") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path}: not valid TOML: {error}") from None


def parse_assignment(assignment: str) -> tuple[str, Any]:
    """Parse the KEY=VALUE of `--set`. VALUE is TOML, or else an unquoted string."""
    key, separator, value = assignment.partition("=")
    if not separator or not key.strip():
        raise InputError(f"--set {assignment}: expected KEY=VALUE")
    try:
        return key.strip(), tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError:
        return key.strip(), value.strip()


def load_scenario(
    source: ScenarioLike = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    base: Path = Path(),
    defaults: Mapping[str, Any] | None = None,
) -> Scenario:
    """Load and validate a scenario.

    Parameters
    ----------
    source : path, str, dict, Scenario or None
        A TOML file, the name of a bundled scenario, a dict with the contents of such a file
        (`extends` and dotted keys included), a loaded scenario, or None for all defaults.
    overrides : dict, optional
        Values by dotted key, which replace those of `source`. None unsets a key. Here and in a
        dict `source`, a key that accepts "file.py:name" also accepts the object itself.
    base : Path, optional
        The directory that paths in `overrides` are relative to.
    defaults : dict, optional
        Values by dotted key, for keys that neither `source` nor `overrides` sets.

    Returns
    -------
    Scenario
        Immutable, with one attribute per section and with absolute paths.

    Raises
    ------
    InputError
        For an unreadable file or an invalid key. The message names the file, key and cause.
    """
    table, origins, label = read_source(source, defaults)
    for key, value in (overrides or {}).items():
        merge_layer(table, build_layer({key: value}, base), origins, OVERRIDE_ORIGIN)
    return validate_section(Scenario, table, label, origins)


def read_source(
    source: ScenarioLike, defaults: Mapping[str, Any] | None = None
) -> tuple[dict[str, Any], dict[KeyPath, str], str]:
    """Return the unvalidated table of `source`, the file that set each key, and a label."""
    label = "scenario"
    if isinstance(source, Scenario):
        return _dump_with_objects(source), {}, label
    if source is None:
        layers = []
    elif isinstance(source, Mapping):
        layers = _resolve_extends(build_layer(source, Path()), label, Path(), ())
    elif isinstance(source, str | os.PathLike):
        path = find_scenario(source)
        label, layers = str(path), _read_layers(path, ())
    else:
        raise InputError(
            f"scenario: expected a path, a name or a dict, not {type(source).__name__}"
        )
    table = build_layer(defaults or {}, Path())
    origins: dict[KeyPath, str] = {}
    for origin, layer in layers:
        merge_layer(table, layer, origins, origin)
    return table, origins, label


def build_layer(values: Mapping[str, Any], directory: Path) -> dict[str, Any]:
    """Convert Python `values` by dotted key to a nested table, with paths from `directory`."""
    return _resolve_paths(nest_keys(_convert_to_toml((), values)), directory)


def to_table(scenario: Scenario, include: set[str] | None = None) -> dict[str, Any]:
    """Return `scenario` as TOML data, with "none" for each unset key and a name for each object.

    `include` limits the result to those top-level keys.
    """
    table = scenario.model_dump(mode="json", include=include)
    for path, parent, _ in iter_leaves(Scenario, table):
        if parent[path[-1]] is None:
            parent[path[-1]] = UNSET
    return table


def to_toml(scenario: Scenario) -> str:
    return tomli_w.dumps(to_table(scenario))


def split_file(field: FieldInfo, value: Any) -> tuple[str, str] | None:
    """If `value` names a file or directory, return its path and the rest: ":name" or ""."""
    if not isinstance(value, str) or is_unset(value):
        return None
    value = value.strip()
    location, separator, attribute = value.rpartition(":")
    for marker in field.metadata:
        if isinstance(marker, PathMarker):
            return value, ""
        if isinstance(marker, Choice) and marker.suffix and value.endswith(marker.suffix):
            return value, ""
        if isinstance(marker, Choice) and marker.plugin and location.endswith(".py"):
            return location, separator + attribute
    return None


def map_paths(field: FieldInfo, value: Any, convert: Callable[[str], str]) -> Any:
    """Return `value` with `convert` applied to each path in it, in a list too."""
    if isinstance(value, list):
        return [map_paths(field, item, convert) for item in value]
    parts = split_file(field, value)
    return convert(parts[0]) + parts[1] if parts else value


def _dump_with_objects(scenario: Scenario) -> dict[str, Any]:
    table = to_table(scenario)
    for key in registry.OPTIONS_KEYS:
        section_name, name = split_key(key)
        parent, _ = locate_value(table, key)
        parent[name] = getattr(getattr(scenario, section_name), name)
    for group_name, group in scenario.devices.groups.items():
        if group.attack:
            table["devices"]["groups"][group_name]["attack"] = group.attack
    return table


def _read_layers(path: Path, descendants: tuple[Path, ...]) -> list[tuple[str, dict[str, Any]]]:
    """Return the origin and table of each file that `path` extends, oldest first, then its own."""
    if any(path.samefile(descendant) for descendant in descendants):
        raise InputError(f"extends has a cycle: {' → '.join(map(str, (*descendants, path)))}")
    if not (table := nest_keys(read_toml(path))):
        raise InputError(f"{path}: the file is empty. For all defaults, write seed = 1.")
    table = _resolve_paths(table, path.parent)
    return _resolve_extends(table, str(path), path.parent, (*descendants, path))


def _resolve_extends(
    table: dict[str, Any], origin: str, directory: Path, descendants: tuple[Path, ...]
) -> list[tuple[str, dict[str, Any]]]:
    if (parent := table.pop("extends", None)) is None:
        return [(origin, table)]
    if not isinstance(parent, str):
        raise InputError(f"{origin}: extends must be one file name, not {parent!r}")
    try:
        parent_path = find_scenario(parent, directory)
    except InputError as error:
        raise InputError(f"{origin}: extends: {error}") from None
    return [*_read_layers(parent_path, descendants), (origin, table)]


def _resolve_paths(table: dict[str, Any], directory: Path) -> dict[str, Any]:
    def resolve_path(path: str) -> str:
        return os.path.realpath(directory / os.path.expanduser(path))

    for path, parent, field in iter_leaves(Scenario, table):
        parent[path[-1]] = map_paths(field, parent[path[-1]], resolve_path)
    return table


def _convert_to_toml(path: KeyPath, value: Any) -> Any:
    """Convert a Python value to TOML's types, so that the resolved scenario can be written."""
    key = ".".join(path)
    if value is None:
        return UNSET
    if isinstance(value, ObjectReference):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    is_list = isinstance(value, list | tuple)
    if strip_group(key) in registry.OPTIONS_KEYS and not isinstance(
        value, str | int | float | dict
    ):
        # For data.dataset, a pair is (train, test).
        is_dataset_pair = key == "data.dataset" and is_list and str not in map(type, value)
        if is_dataset_pair or not is_list:
            return registry.reference_object(key, value)
    if hasattr(value, "tolist"):  # NumPy
        return _convert_to_toml(path, value.tolist())
    if isinstance(value, Mapping):
        return {
            str(name): _convert_to_toml((*path, *split_key(str(name))), item)
            for name, item in value.items()
        }
    if is_list:
        return [_convert_to_toml(path, item) for item in value]
    if not isinstance(value, bool | int | float | str):
        raise InputError(
            f"{key}: a scenario cannot hold a {type(value).__name__}. Only these keys accept "
            f"objects: {', '.join(registry.OPTIONS_KEYS)}."
        )
    return value
