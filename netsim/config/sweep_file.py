"""Study files: a base scenario, and the cases, grids and seeds of a sweep over it."""

import itertools
import json
import math
import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic.fields import FieldInfo

from netsim.config.base import UNSET, suggest_nearest
from netsim.config.dotted import flatten_table, get_config_value, split_group_key
from netsim.config.grid import GridPoint, ScenarioGrid
from netsim.config.inert import get_unmet_requirement
from netsim.config.keys import get_field, validate_section
from netsim.config.loading import OVERRIDE_ORIGIN, find_scenario, map_paths, read_toml
from netsim.config.scenario import Scenario
from netsim.errors import InputError

MAX_RUNS = 100_000
DEFAULT_CASE = "default"
STUDY_KEYS = ("base", "seeds", "grid", "cases")
OnProgress = Callable[[int, int], None]  # settings validated so far, and their total


@dataclass(frozen=True)
class Setting:
    """One point of one case's grid."""

    case: str
    values: dict[str, Any]  # of every swept key, as validated; None where it is unset
    scenario_json: str  # takes far less memory than a Scenario
    label: str  # for messages: the case and its own grid's values

    def build_scenario(self, seed: int | None = None) -> Scenario:
        table = json.loads(self.scenario_json) | ({} if seed is None else {"seed": seed})
        return validate_section(Scenario, table, self.label)


@dataclass(frozen=True)
class Run:
    name: str  # unique in its study: the id, with a suffix if an earlier run has the same one
    id: str
    setting: Setting
    seed: int

    @property
    def label(self) -> str:
        return ", ".join(filter(None, (self.setting.label, f"seed {self.seed}")))


@dataclass(frozen=True)
class Study:
    path: Path
    keys: list[str]  # those that a grid or a case sets
    settings: list[Setting]
    runs: list[Run]


@dataclass(frozen=True)
class _Case:
    name: str
    base: Any
    seeds: Any
    axes: dict[str, list[Any]]  # every key that is set; a fixed one has a single value
    swept_keys: tuple[str, ...]  # those of a grid or a case, which become columns

    def apply_layer(self, layer: _Case) -> _Case:
        """Return this case, with its values replaced by those that `layer` sets."""
        return _Case(
            layer.name or self.name,
            self.base if layer.base is None else layer.base,
            self.seeds if layer.seeds is None else layer.seeds,
            {key: values for key, values in self.axes.items() if key not in layer.axes}
            | layer.axes,
            tuple(dict.fromkeys(self.swept_keys + layer.swept_keys)),
        )

    @property
    def setting_count(self) -> int:
        return math.prod(map(len, self.axes.values()))


def load_study(
    source: str | os.PathLike[str],
    overrides: Mapping[str, Any] | None = None,
    on_progress: OnProgress = lambda count, total: None,
    *,
    defaults: Mapping[str, Any] | None = None,
) -> Study:
    """Expand and validate a study file. Raise InputError with the file, key and cause.

    `overrides` replaces `seeds`, or a scenario key's value or list of values, in every case.
    `defaults` gives values by dotted key for keys that nothing else sets.
    """
    path = Path(source).expanduser()
    if not path.is_file() and Path(f"{path}.toml").is_file():
        path = Path(f"{path}.toml")
    table = read_toml(path)
    try:
        cases = _parse_cases(table, overrides or {})
        run_count = sum(len(case.seeds or [0]) * case.setting_count for case in cases)
        if run_count > MAX_RUNS:
            raise InputError(
                f"grid × cases × seeds is {run_count:,} runs, and the limit is {MAX_RUNS:,}"
            )
        return _expand_cases(path, cases, defaults, on_progress)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _parse_cases(table: dict[str, Any], overrides: Mapping[str, Any]) -> list[_Case]:
    case_tables = table.pop("cases", {})
    if not isinstance(case_tables, dict) or not all(
        isinstance(case, dict) for case in case_tables.values()
    ):
        raise InputError("cases must be named tables, such as [cases.digital]")
    if not case_tables and not table.keys() & STUDY_KEYS:
        raise InputError(f"not a study, since it has none of {', '.join(STUDY_KEYS)}")
    common = _parse_layer(DEFAULT_CASE, table, "")
    converted = {key: _convert_override(key, value) for key, value in overrides.items()}
    override_layer = _parse_layer("", converted, "")
    layers = [_parse_layer(name, case, f"cases.{name}.") for name, case in case_tables.items()]
    cases = [common.apply_layer(layer) for layer in layers] or [common]
    return [case.apply_layer(override_layer) for case in cases]


def _parse_layer(name: str, table: dict[str, Any], prefix: str) -> _Case:
    """Parse the file's top level, the overrides, or the case whose keys start with `prefix`."""
    table = dict(table)
    base, seeds, grid = table.pop("base", None), table.pop("seeds", None), table.pop("grid", {})
    if not isinstance(base, str | None):
        raise InputError(f"{prefix}base must be the name of one scenario, not {base!r}")
    if not isinstance(grid, dict):
        raise InputError(f"{prefix}grid must be a table of keys and their lists of values")
    for key in table:
        if (section_name := key.partition(".")[0]) not in Scenario.model_fields:
            hint = suggest_nearest(section_name, [*STUDY_KEYS, *Scenario.model_fields])
            hint = " A study names its scenario with base." if key == "extends" else hint
            raise InputError(f"{prefix}{key} is not a key of a study or a scenario.{hint}")

    axes: dict[str, list[Any]] = {}
    swept_keys = []
    for in_grid, entries in ((False, table), (True, grid)):
        for key, value in flatten_table(entries):
            full_key = f"{prefix}{'grid.' * in_grid}{key}"
            # Outside a grid, a list is an axis too, unless the key itself may hold a list.
            is_axis = isinstance(value, list) and (in_grid or _is_scalar_key(key))
            if key in axes:
                raise InputError(f"{full_key} is given twice")
            if key in ("seed", "seeds") and (in_grid or is_axis or prefix):
                raise InputError(f"{full_key}: write seeds = [1, 2, 3], above the first table")
            if is_axis and not value:
                raise InputError(f"{full_key} has no values")
            axes[key] = value if is_axis else [value]
            if is_axis or in_grid or prefix:
                swept_keys.append(key)
    if seeds is not None:
        seeds = _validate_seeds(seeds, f"{prefix}seeds")
        if "seed" in axes:
            raise InputError("seed and seeds are both given")
    elif "seed" in axes:
        seeds = _validate_seeds(axes.pop("seed"), "seed")
    return _Case(name, base, seeds, axes, tuple(swept_keys))


def _validate_seeds(seeds: Any, key: str) -> list[int]:
    if not isinstance(seeds, list):  # 5 could mean seed 5, or five seeds
        raise InputError(f"{key} must be a list, such as [1, 2, 3], not {seeds!r}")
    if not 0 < len(seeds) <= MAX_RUNS:
        raise InputError(f"{key} must have from 1 to {MAX_RUNS:,} values")
    valid_seeds = [validate_section(Scenario, {"seed": seed}, key).seed for seed in seeds]
    seed, count = Counter(valid_seeds).most_common(1)[0]
    if count > 1:
        raise InputError(f"{key} has {seed} twice, which would count one run as two")
    return valid_seeds


def _is_scalar_key(key: str) -> bool:
    field = get_field(Scenario, key)
    return field is not None and "tuple" not in str(field.annotation)


def _convert_override(key: str, value: Any) -> Any:
    """Convert arrays and ranges to lists, and resolve paths from the working directory."""
    if hasattr(value, "tolist"):  # NumPy
        value = value.tolist()
    if isinstance(value, list | tuple | range):
        return [_convert_override(key, item) for item in value]
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if key == "base" and isinstance(value, str):
        return str(find_scenario(value).absolute())
    if field := get_field(Scenario, key):
        return map_paths(field, value, lambda path: os.path.abspath(os.path.expanduser(path)))
    return value


def _expand_cases(
    path: Path, cases: list[_Case], defaults: Mapping[str, Any] | None, on_progress: OnProgress
) -> Study:
    setting_count = sum(case.setting_count for case in cases)
    on_progress(0, setting_count)
    keys = list(dict.fromkeys(key for case in cases for key in case.swept_keys))
    fields = {key: get_field(Scenario, key) for key in keys}
    directory = path.parent
    swept_sections = {key.partition(".")[0] for key in keys}
    grids = [_CaseGrid(case, directory, defaults) for case in cases]
    # Each value is tried once first, so that an error deep in a large grid is found at once.
    for grid in grids:
        grid.validate_axes()

    settings, runs = [], []
    id_counts: Counter[str] = Counter()
    inert_keys = _InertKeyTracker(cases)
    for case, grid in zip(cases, grids, strict=True):
        for indices in itertools.product(*(range(len(values)) for values in case.axes.values())):
            point = grid.build_point(indices)
            flat = dict(flatten_table({name: point.table[name] for name in swept_sections}))
            inert_keys.observe_setting(point.scenario, flat)
            values = {key: _get_column_value(flat, key, fields[key], directory) for key in keys}
            setting = Setting(case.name, values, json.dumps(point.table), grid.get_label(indices))
            settings.append(setting)
            for seed in case.seeds or [point.scenario.seed]:
                run_id = point.get_run_id(seed)
                id_counts[run_id] += 1
                name = run_id if id_counts[run_id] == 1 else f"{run_id}-{id_counts[run_id]}"
                runs.append(Run(name, run_id, setting, seed))
            on_progress(len(settings), setting_count)
    inert_keys.reject_inert_keys()
    return Study(path, keys, settings, runs)


class _CaseGrid:
    """One case's `ScenarioGrid`, with errors that name the grid point."""

    def __init__(self, case: _Case, directory: Path, defaults: Mapping[str, Any] | None) -> None:
        try:
            self.base = None if case.base is None else find_scenario(case.base, directory)
        except InputError as error:
            raise InputError(f"base: {error}") from None
        self.case = case
        self.grid = ScenarioGrid(self.base, case.axes, directory, defaults)

    def get_label(self, indices: Sequence[int]) -> str:
        parts = [f"case {self.case.name}"] * (self.case.name != DEFAULT_CASE)
        for (key, values), index in zip(self.case.axes.items(), indices, strict=True):
            if len(values) > 1:
                parts.append(f"{key} = {_format_value(values[index])}")
        return ", ".join(parts)

    def build_point(self, indices: Sequence[int]) -> GridPoint:
        try:
            return self.grid.build_point(indices)
        except InputError as error:
            source, label = self.base or "scenario", self.get_label(indices)
            cause = str(error).replace(f"{OVERRIDE_ORIGIN}: ", "").removeprefix(f"{source}: ")
            raise InputError(f"{cause} (with {label})" if label else cause) from None

    def validate_axes(self) -> None:
        """Build each value of each axis once, and reject values that give the same scenario."""
        for axis, (key, values) in enumerate(self.case.axes.items()):
            indices = [0] * len(self.case.axes)
            value_by_table: dict[str, Any] = {}
            for index, value in enumerate(values if len(values) > 1 else ()):
                indices[axis] = index
                text = json.dumps(self.build_point(indices).table)
                if text in value_by_table:
                    duplicates = f"{_format_value(value_by_table[text])} and {_format_value(value)}"
                    raise InputError(f"{key} has the same value twice: {duplicates}")
                value_by_table[text] = value


class _InertKeyTracker:
    """Finds the keys of grids and cases that differ between runs and are inert in all of them."""

    def __init__(self, cases: list[_Case]) -> None:
        # Both hold only the keys that have been inert in every setting so far.
        self.requirements: dict[str, str] = {}
        self.distinct_values: dict[str, set[str]] = {
            leaf_key: set()
            for case in cases
            for key in case.swept_keys
            for value in case.axes.get(key, ())
            for leaf_key, _ in flatten_table({key: value})
        }

    def observe_setting(self, scenario: Scenario, flat: Mapping[str, Any]) -> None:
        for key, values in list(self.distinct_values.items()):
            if (requirement := get_unmet_requirement(scenario, key)) is None:
                del self.distinct_values[key]
                continue
            value = get_config_value(flat, key)
            if value is not None or not split_group_key(key):  # None: no such group
                values.add(_format_value(value))
                self.requirements.setdefault(key, requirement)

    def reject_inert_keys(self) -> None:
        messages = [
            f"{key} is swept, but has no effect in any run: it requires {self.requirements[key]}"
            for key, values in self.distinct_values.items()
            if len(values) > 1
        ]
        if messages:
            raise InputError("\n".join(messages))


def _format_value(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _get_column_value(
    flat: dict[str, Any], key: str, field: FieldInfo | None, directory: Path
) -> Any:
    """Return a run's value of `key`, with paths inside `directory` made relative to it."""

    def make_relative(path: str) -> str:
        file, root = Path(path), directory.resolve()
        return (file.relative_to(root) if file.is_relative_to(root) else file).as_posix()

    if field:
        value = map_paths(field, get_config_value(flat, key), make_relative)
    if not field or value is None:  # a table, or an entry of an options table
        prefix = f"{key}."
        table = {name.removeprefix(prefix): flat[name] for name in flat if name.startswith(prefix)}
        value = table or get_config_value(flat, key)
    return None if value == UNSET else value
