"""Conversion between dotted keys, such as "devices.count", and nested tables."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

from netsim.config.base import UNSET

KeyPath = tuple[str, ...]
GROUP_PREFIX = "devices.groups."


def split_key(key: str) -> KeyPath:
    return tuple(part.strip() for part in key.split("."))


def split_group_key(key: str) -> tuple[str, str] | None:
    """Return (NAME, KEY) for "devices.groups.NAME.KEY", or None. NAME may contain dots."""
    group_name, _, name = key.removeprefix(GROUP_PREFIX).rpartition(".")
    return (group_name, name) if key.startswith(GROUP_PREFIX) and group_name else None


def strip_group(key: str) -> str:
    """Return "devices.KEY" for "devices.groups.NAME.KEY", and any other key unchanged."""
    group_key = split_group_key(key)
    return f"devices.{group_key[1]}" if group_key else key


def nest_keys(table: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of `table` in which top-level dotted keys have become nested tables."""
    nested: dict[str, Any] = {}
    for key, value in table.items():
        for part in reversed(split_key(key)):
            value = {part: value}
        merge_layer(nested, value, {}, "")
    return nested


def flatten_table(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted key and value of each leaf, whether its key is quoted or nested."""
    for name, value in table.items():
        key = prefix + (".".join(split_key(name)) if " " in name else name)
        if isinstance(value, dict):
            yield from flatten_table(value, f"{key}.")
        else:
            yield key, value


def get_config_value(flat_config: Mapping[str, Any], key: str) -> Any:
    """Return `key` of a flattened scenario, or None. A group inherits from [devices]."""
    if key not in flat_config and (group_key := split_group_key(key)):
        group_name, name = group_key
        if f"{GROUP_PREFIX}{group_name}.count" in flat_config:
            return flat_config.get(f"devices.{name}")
    return flat_config.get(key)


def locate_value(table: dict[str, Any], key: str) -> tuple[Any, str | int]:
    """Return the container in `table` that holds the dotted `key`, and its name or index there.

    The last part of `key` may be a list index, as in "aggregation.transforms.0".
    """
    group_key = split_group_key(key)
    *parents, name = ("devices", "groups", *group_key) if group_key else split_key(key)
    container: Any = table
    for parent in parents:
        container = container[parent]
    return container, int(name) if isinstance(container, list) else name


def merge_layer(
    table: dict[str, Any],
    layer: Mapping[str, Any],
    origins: dict[KeyPath, str],
    origin: str,
    path: KeyPath = (),
) -> None:
    """Merge the nested `layer` into `table` in place, and record `origin` for each of its keys."""
    for name, value in layer.items():
        origins[(*path, name)] = origin
        if isinstance(value, dict):
            if not isinstance(table.get(name), dict):
                table[name] = {}
            merge_layer(table[name], value, origins, origin, (*path, name))
        elif value == UNSET and isinstance(table.get(name), dict):
            del table[name]  # removes a whole table, such as an inherited group
        else:
            table[name] = copy.deepcopy(value)
