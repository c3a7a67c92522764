"""Building the scenarios of a parameter grid, with each section validated and hashed once."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from netsim.config.dotted import merge_layer, strip_group
from netsim.config.identity import digest_inputs, flatten_settings, hash_identity
from netsim.config.keys import validate_section
from netsim.config.loading import OVERRIDE_ORIGIN, build_layer, read_source, to_table
from netsim.config.profiles import load_group_profiles
from netsim.config.scenario import Scenario
from netsim.core import registry
from netsim.core.plugins import is_object_name
from netsim.errors import InputError

MAX_CACHED_SECTIONS = 10_000


@dataclass(frozen=True)
class _ResolvedSection:
    """One top-level entry of a scenario, at one combination of the axes inside it."""

    value: Any  # validated
    table: Any  # as `to_table` returns it
    flat_config: dict[str, Any]
    input_digests: dict[str, str]


@dataclass(frozen=True)
class GridPoint:
    scenario: Scenario
    table: dict[str, Any]  # `to_table(scenario)`; shares its entries with other points
    flat_config: dict[str, Any]
    input_digests: dict[str, str]

    def get_run_id(self, seed: int) -> str:
        """Return `compute_run_id` of the scenario with `seed`."""
        return hash_identity(self.flat_config | {"seed": seed}, self.input_digests)


class ScenarioGrid:
    """The scenario `base` with every combination of `axes`, whose paths start at `directory`."""

    def __init__(
        self,
        base: Path | None,
        axes: Mapping[str, Sequence[Any]],
        directory: Path,
        defaults: Mapping[str, Any] | None,
    ) -> None:
        self._base_table, self._origins, self._label = read_source(base, defaults)
        self._layers = [
            [build_layer({key: value}, directory) for value in values]
            for key, values in axes.items()
        ]
        names = [*Scenario.model_fields, *self._base_table]
        self._axes_by_section: dict[str, list[int]] = {name: [] for name in names}
        for axis, layers in enumerate(self._layers):
            (name,) = layers[0]
            self._axes_by_section.setdefault(name, []).append(axis)
        self._cache: dict[tuple[Any, ...], _ResolvedSection] = {}

    def build_point(self, indices: Sequence[int]) -> GridPoint:
        """Return the point with value `indices[i]` on axis i. Raises InputError."""
        if len(self._cache) > MAX_CACHED_SECTIONS:
            self._cache.clear()
        cache_keys = {
            name: (name, *[indices[axis] for axis in axes])
            for name, axes in self._axes_by_section.items()
        }
        table: dict[str, Any] = {}
        uncached_names = []
        for name, cache_key in cache_keys.items():
            if cached := self._cache.get(cache_key):
                table[name] = cached.value
                continue
            uncached_names.append(name)
            if name in self._base_table:
                table[name] = copy.deepcopy(self._base_table[name])
            for axis in self._axes_by_section[name]:
                merge_layer(
                    table, self._layers[axis][indices[axis]], self._origins, OVERRIDE_ORIGIN
                )
        scenario = validate_section(Scenario, table, self._label, self._origins)
        if "devices" in uncached_names:
            load_group_profiles(scenario.devices)
        for name in uncached_names:
            partial_table = to_table(scenario, {name})
            _reject_objects(flat_config := flatten_settings(partial_table))
            self._cache[cache_keys[name]] = _ResolvedSection(
                getattr(scenario, name),
                partial_table[name],
                flat_config,
                digest_inputs(partial_table),
            )

        point = GridPoint(scenario, {}, {}, {})
        for name, cache_key in cache_keys.items():
            section = self._cache[cache_key]
            point.table[name] = section.table
            point.flat_config.update(section.flat_config)
            point.input_digests.update(section.input_digests)
        return point


def _reject_objects(flat_config: Mapping[str, Any]) -> None:
    for key, value in flat_config.items():
        if strip_group(key) not in registry.OPTIONS_KEYS:
            continue
        for name in filter(is_object_name, value if isinstance(value, list) else [value]):
            raise InputError(
                f"{key} is {name}, and a sweep's worker processes cannot receive a Python object. "
                'Define it in a file, and name it as "file.py:name".'
            )
