"""The columns that identify a run in each of a sweep's tables."""

import json
from collections.abc import Sequence
from typing import Any

from netsim.config.sweep_file import Study


def build_labels(
    study: Study, run_names: Sequence[str]
) -> tuple[dict[str, str], dict[str, list[Any]]]:
    """Return the pandas dtype of each label column, and its value for each run."""
    dtypes = {"run": "str", "case": "str", "seed": "int64"}
    columns: dict[str, list[Any]] = {
        "run": list(run_names),
        "case": [run.setting.case for run in study.runs],
        "seed": [run.seed for run in study.runs],
    }
    for key in study.keys:
        name = key if "." in key else f"scenario.{key}"
        dtypes[name], columns[name] = _infer_dtype([run.setting.values[key] for run in study.runs])
    return dtypes, columns


def _infer_dtype(values: list[Any]) -> tuple[str, list[Any]]:
    """Keep booleans and numbers, with null for "none". Convert any other mixture to strings."""
    types = {type(value) for value in values if value is not None}
    is_nullable = None in values
    if types == {bool}:
        return "boolean" if is_nullable else "bool", values
    if types == {int}:
        return "Int64" if is_nullable else "int64", values
    if types and types <= {int, float}:
        return "float64", values
    values = ["none" if value is None else value for value in values]
    return "str", [v if isinstance(v, str) else json.dumps(v, ensure_ascii=False) for v in values]
