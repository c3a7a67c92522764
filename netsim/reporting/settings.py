"""Group runs into settings, and label them. A setting is a set of runs that differ only in seed."""

import json
from collections import Counter
from collections.abc import Mapping
from typing import Any

import pandas as pd

from netsim.config.dotted import flatten_table, get_config_value
from netsim.reporting.display_names import AMBIGUOUS_NAMES, describe_setting, format_value
from netsim.storage.reader import Trace

# Prefixes of the scenario keys that do not distinguish settings.
IGNORED_KEY_PREFIXES = ("seed", "storage.", "data.cache", "training.threads")
MAX_LABEL_KEYS = 3  # standalone runs that differ in more keys are labeled by directory name


def get_setting_columns(frame: pd.DataFrame) -> list[str]:
    """Return the columns of `frame` that identify a setting."""
    label_columns = [name for name in ("setting", "folder", "case") if name in frame]
    return label_columns + [name for name in frame if "." in str(name)]


def find_swept_keys(rows: pd.DataFrame) -> list[str]:
    """Return the dotted keys that take several values within one case, or across `rows`."""
    cases = rows.groupby(rows.get("case", pd.Series(0, rows.index)), dropna=False)
    return [key for key in rows if "." in key and cases[key].nunique(dropna=False).max() > 1]


def find_differing_keys(configs: list[dict[str, Any]]) -> list[str]:
    """Return the dotted keys whose values are not equal in all `configs`."""
    keys = dict.fromkeys(key for config in configs for key in config)
    return [key for key in keys if len({get_config_value(config, key) for config in configs}) > 1]


def flatten_scenario(scenario: dict[str, Any]) -> dict[str, Any]:
    """Return `scenario` by dotted key, with None for "none" and lists as JSON strings."""
    config: dict[str, Any] = {}
    for key, value in flatten_table(scenario):
        scalar = json.dumps(value, ensure_ascii=False) if isinstance(value, list) else value
        config[key] = None if scalar == "none" else scalar
    return config


def get_setting_config(trace: Trace) -> dict[str, Any]:
    """Return the flattened keys of `trace.scenario` that distinguish settings."""
    return {
        key if "." in key else f"scenario.{key}": value  # `rounds` is also a metric column
        for key, value in flatten_scenario(trace.scenario).items()
        if not key.startswith(IGNORED_KEY_PREFIXES)
    }


def format_label(row: Mapping[str, Any], keys: list[str]) -> str:
    """Return "name=value, …" for `keys`, without the section where the name is unambiguous."""
    names = {key: key.rpartition(".")[2] for key in keys}
    counts = Counter(names.values())
    return ", ".join(
        f"{key if counts[name] > 1 or name in AMBIGUOUS_NAMES else name}=" + format_value(row[key])
        for key, name in names.items()
    )


def build_sweep_rows(trace: Trace, name: str, *, is_only_source: bool) -> pd.DataFrame:
    """Return one row per run of a sweep. Unless `is_only_source`, labels start with `name`."""
    keys = [column for column in trace.runs if "." in column]
    columns = ["run", "case", *keys, "seed", "status", "end_reason", "error", "path"]
    runs = trace.runs[columns].reset_index(drop=True)
    prefix = None if is_only_source else name
    cases = runs.groupby("case", dropna=False, sort=False)
    labels: dict[int, str] = {}
    display_names: dict[int, str] = {}
    for case, rows in cases:
        swept_keys = find_swept_keys(rows)
        prefixes = [prefix, str(case) if len(cases) > 1 else None]
        for index, row in rows.to_dict("index").items():
            for texts, format_keys in ((labels, format_label), (display_names, describe_setting)):
                parts = [*prefixes, format_keys(row, swept_keys)]
                texts[index] = ": ".join(filter(None, parts)) or name
    runs = runs.assign(setting=pd.Series(labels), display_name=pd.Series(display_names))
    # Two sweeps can differ in a key that neither sweeps, so their seeds are never pooled.
    return runs.assign(folder=prefix) if prefix else runs


def build_standalone_rows(
    traces: dict[int, Trace], names: list[str], *, label_by_keys: bool
) -> pd.DataFrame:
    """Return one row per run outside a sweep, with a column for each key in which they differ."""
    configs = {index: get_setting_config(trace) for index, trace in traces.items()}
    keys = find_differing_keys(list(configs.values()))
    seeds = {index: trace.scenario.get("seed") for index, trace in traces.items()}
    groups: dict[tuple[Any, ...], list[int]] = {}
    for index, config in configs.items():
        groups.setdefault(tuple(get_config_value(config, key) for key in keys), []).append(index)

    rows = []
    for members in groups.values():
        # A repeated seed is not an independent sample, and an edited plug-in is another setting.
        is_pooled = len({seeds[index] for index in members}) == len(members)
        is_pooled &= len({str(traces[index].info.get("inputs")) for index in members}) == 1
        for index in members:
            info = traces[index].info
            values = {key: get_config_value(configs[index], key) for key in keys}
            if is_pooled and label_by_keys and 0 < len(keys) <= MAX_LABEL_KEYS:
                setting, display_name = format_label(values, keys), describe_setting(values, keys)
            elif is_pooled and len(members) > 1:
                setting = display_name = f"{names[members[0]]} and its other seeds"
            else:
                setting = display_name = names[index]
            rows.append(
                {"run": names[index], "setting": setting, **values, "seed": seeds[index]}
                | {"status": info.get("status", "running"), "end_reason": info.get("end_reason")}
                | {"error": info.get("message"), "source": index, "display_name": display_name}
            )
    return pd.DataFrame(rows)
