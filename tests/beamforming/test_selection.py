"""Device selection against enumeration, closed forms and published feasibility rates."""

import itertools

import numpy as np
import pytest

from netsim.beamforming import select_devices, selection, solve, solve_selection
from netsim.beamforming.problem import normalize_problem
from netsim.beamforming.subset_tree import SubsetTree
from netsim.errors import InputError


@pytest.fixture(scope="module")
def cases(draw_rayleigh):
    """(h, the optimum of each subset, the least optimum for each size), by enumeration."""
    result = []
    for seed, (device_count, n) in enumerate([(12, 3), (10, 2), (9, 4), (9, 3), (6, 8), (7, 1)]):
        h = draw_rayleigh(seed, device_count, n)
        h /= np.linalg.norm(h, axis=1, keepdims=True) ** 0.7
        sizes = range(1, device_count + 1)
        subsets = (s for size in sizes for s in itertools.combinations(range(device_count), size))
        values = {subset: solve(h[list(subset)], gap=1e-7).value for subset in subsets}
        minima = [min(v for subset, v in values.items() if len(subset) == size) for size in sizes]
        result.append((h, values, np.array(minima)))
    return result


def assert_feasible(h, max_value, result):
    assert result.value == pytest.approx(np.linalg.norm(result.m) ** 2)
    assert result.value <= max_value * (1 + 1e-9)
    assert np.all(np.abs(h[result.devices].conj() @ result.m) >= 1 - 1e-12)
    assert np.all(np.diff(result.devices) > 0)


@pytest.mark.parametrize("has_heuristics", [True, False])
def test_equals_enumeration_on_both_sides_of_every_threshold(cases, monkeypatch, has_heuristics):
    if not has_heuristics:  # they usually find the optimum, which would hide a wrong bound
        monkeypatch.setattr(selection._Search, "run_multistart", lambda self: None)
        monkeypatch.setattr(selection.heuristics, "add_devices", lambda *args: None)
    for h, _, minima in cases:
        for max_value in np.outer(minima, [1 - 1e-5, 1 + 1e-5]).ravel():
            result = solve_selection(h, max_value)
            assert_feasible(h, max_value, result)
            assert result.certified
            assert len(result.devices) == result.upper_bound == np.sum(minima <= max_value)


def test_tree_never_prunes_a_feasible_subset(cases):
    pruned_count = 0
    for h, values, minima in cases:
        problem = normalize_problem(h)
        for size, factor in itertools.product(range(1, len(h) + 1), (1 + 1e-6, 1.2)):
            max_value = minima[size - 1] * factor
            tree = SubsetTree(problem.rows, problem.min_response, max_value * problem.scale**2)
            visited = set()
            while (subset := tree.find_subset(size, 10**6)) is not None:
                visited.add(tuple(subset.tolist()))
                tree.prune()
            subsets = {subset for subset in values if len(subset) == size}
            assert {subset for subset in subsets if values[subset] <= max_value} <= visited
            pruned_count += len(subsets - visited)
    assert pruned_count > 5000


@pytest.mark.parametrize("max_nodes", [1, 3, 10, 50])
def test_truncated_search_returns_valid_upper_bound(cases, monkeypatch, max_nodes):
    monkeypatch.setattr(selection._Search, "run_multistart", lambda self: None)
    results = []
    for h, _, minima in cases:
        for max_value in minima * 1.00001:
            results.append(result := solve_selection(h, max_value, max_nodes=max_nodes))
            assert_feasible(h, max_value, result)
            assert len(result.devices) <= np.sum(minima <= max_value) <= result.upper_bound
            assert result.certified == (len(result.devices) == result.upper_bound)
    assert not all(result.certified for result in results)


@pytest.mark.parametrize(
    ("max_value", "expected"),
    [(0, []), (0.06, []), (1 / 16, [3]), (5 / 16, [0, 3]), (1.3, [0, 3]), (1e300, [0, 1, 3])],
)
def test_orthogonal_channels_are_taken_strongest_first(max_value, expected):
    h = np.diag([2, 1j, 0, -4])
    assert h[select_devices(h, max_value)].shape == (len(expected), 4)
    assert select_devices(h, max_value).tolist() == expected


@pytest.mark.parametrize("scale", [1e-100, 1e-5, 1e100])
def test_selection_is_invariant_to_scale(cases, scale):
    h, _, minima = cases[0]
    assert len(select_devices(h * scale, 1.001 * minima[6] / scale**2)) == 7


@pytest.mark.parametrize(("n", "limit_db", "published"), [(4, 3, 0.39), (5, 2, 0.40), (3, 4, 0.28)])
def test_all_devices_are_feasible_at_least_as_often_as_published(
    draw_rayleigh, n, limit_db, published
):
    """The DC method's rates at K = 20 (Yang, Jiang, Shi and Ding), read from a plot to ±0.03."""
    draws = [draw_rayleigh(seed, 20, n) / np.sqrt(2) for seed in range(100)]
    rate = np.mean([len(select_devices(h, 10 ** (limit_db / 10))) == 20 for h in draws])
    assert rate >= published - 0.1  # two standard errors


def test_many_devices_get_at_least_a_planted_subset(draw_rayleigh):
    h = draw_rayleigh(0, 2000, 4) / 4
    h[:600] += np.exp(1j * np.arange(600))[:, None] * [1, 1j, -1, 1]
    planted_count = np.sum(np.abs(h.conj() @ [1, 1j, -1, 1] / 2 * np.sqrt(0.4)) >= 1)
    result = solve_selection(h, 0.4)
    assert_feasible(h, 0.4, result)
    assert 400 < planted_count <= len(result.devices) <= result.upper_bound


@pytest.mark.parametrize(
    ("h", "max_value", "message"),
    [
        ([[np.inf]], 1, r"h\[0, 0\] is not finite"),
        ([1, 2], 1, r"shape \(K, N\)"),
        ([[1]], -1, "max_value must be"),
        ([[1]], np.nan, "max_value must be"),
    ],
)
def test_invalid_arguments_are_rejected(h, max_value, message):
    with pytest.raises(InputError, match=message):
        select_devices(h, max_value)
