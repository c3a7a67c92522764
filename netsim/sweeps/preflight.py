"""Selecting the runs of a sweep that are set up before any run starts.

Setup loads data, models and plug-ins, and tests size limits. Those limits are monotonic in each
numeric key, so a grid's corners fail if any of its points does. Options go to arbitrary code, so
no value of an option is skipped.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

from netsim.config.sweep_file import Run

Extremes = Mapping[str, tuple[Any, Any]]  # the minimum and maximum of each numeric key


def select_preflight_runs(runs: Sequence[Run]) -> list[Run]:
    """Return a subset of `runs` whose setup finds every fault that the setup of all would."""
    runs_by_case: defaultdict[str, dict[int, Run]] = defaultdict(dict)
    for run in runs:
        runs_by_case[run.setting.case].setdefault(id(run.setting), run)
    selected = []
    for run_by_setting in runs_by_case.values():
        case_runs = list(run_by_setting.values())
        extremes = _find_extremes(case_runs)
        covered: set[Hashable] = set()
        for run in case_runs:
            combinations = set(_iter_combinations(run.setting.values, extremes))
            if not combinations <= covered:
                covered |= combinations
                selected.append(run)
    return selected


def _is_real(value: Any) -> bool:
    """Whether `value` is a float, or a point of floats."""
    return type(value) is float or (type(value) is list and {*map(type, value)} == {float})


def _is_option(key: str) -> bool:
    return "options" in key


def _find_extremes(runs: Sequence[Run]) -> Extremes:
    extremes = {}
    for key in runs[0].setting.values:
        values = (run.setting.values[key] for run in runs)
        if _is_option(key):  # may mix types, which do not compare
            numbers = [value for value in values if type(value) in (int, float)]
        else:
            numbers = [value for value in values if type(value) is int or _is_real(value)]
        if numbers:
            extremes[key] = min(numbers), max(numbers)
    return extremes


def _iter_combinations(values: Mapping[str, Any], extremes: Extremes) -> Iterator[Hashable]:
    """Yield the combinations of `values` that at least one preflight run must contain."""
    discrete: dict[str, str] = {}  # all but real numbers, on which no size depends
    by_section: defaultdict[str, dict[str, str]] = defaultdict(dict)
    is_corner = True
    for key, value in values.items():
        is_option = _is_option(key)
        is_real = _is_real(value) and not is_option
        is_numeric = is_real or type(value) in (int, float)
        is_extreme = not is_numeric or value in extremes[key]
        if is_option or not is_numeric:
            by_section[key.partition(".")[0]][key] = repr(value)
        if is_extreme:
            yield key, repr(value)
        if not is_real:
            discrete[key] = repr(value)
            is_corner &= is_extreme
    yield from (tuple(combination.items()) for combination in by_section.values())
    if is_corner:
        yield tuple(discrete.items())
