"""The bounds from a node's own multipliers, checked against an optimum that they must keep."""

import numpy as np
import pytest

from netsim.beamforming import bnb, local_dual, solve
from netsim.beamforming.dual_tree import DualTree
from netsim.beamforming.problem import normalize_problem
from netsim.beamforming.tree import SearchTree


def create_tree(h, reference):
    problem = normalize_problem(h)
    rows, min_response = problem.rows, problem.min_response
    subtree = SearchTree(rows, min_response, np.zeros(len(h)), np.eye(rows.shape[1]), reference)
    return DualTree(rows, min_response, problem.dimension, subtree), problem.scale**2


def create_node(h, m, half_width, position):
    """Return a node's arrays, with the optimum at `position` in two sectors of every three."""
    tree, unit = create_tree(h, 0)
    state, terms = tree._states[0], tree._terms[0]
    centers = np.angle(h.conj() @ m) - position * half_width
    for k in np.flatnonzero(np.arange(len(h)) % 3 < (3 if half_width < 0.1 else 2)):
        terms[k, local_dual.COS_CENTER :] = np.exp(1j * np.array([centers[k], half_width])).view(
            float
        )

    def compute_bound():
        arrays = tree._units, tree._min_response, terms, tree._states[-1], tree._image
        return local_dual.compute_proven_bound(*arrays)

    def run_sweep(barrier):
        arrays = tree._units, tree._min_response, state, terms
        return local_dual.run_sweep(*arrays, 0, barrier, np.inf, tree._image)

    return terms, run_sweep, compute_bound, np.linalg.norm(m) ** 2 * unit


@pytest.mark.parametrize("half_width", [1e-3, 0.3, 1.2])
@pytest.mark.parametrize("position", [-1.0, 0.0, 0.6, 1.0])
def test_node_bound_never_exceeds_an_optimum_in_the_node(reference_optima, half_width, position):
    rng = np.random.default_rng(0)
    for h, m in reference_optima:
        terms, run_sweep, compute_bound, optimum = create_node(h, m, half_width, position)
        estimate = sum(run_sweep(optimum * barrier) for barrier in np.geomspace(0.1, 1e-4, 300))
        assert compute_bound() <= optimum * (1 + 1e-9)
        assert compute_bound() == pytest.approx(estimate, rel=1e-6)
        if half_width == 1e-3:
            assert compute_bound() > 0.99 * optimum
        # The proof must also hold for multipliers that no ascent would produce.
        converged = terms[:, :3].copy()
        for scale in np.geomspace(1e-4, 1, 20):
            terms[:, :3] = converged + scale * rng.standard_normal(converged.shape)
            assert compute_bound() <= optimum * (1 + 1e-9)


@pytest.mark.parametrize("reference", [0, 5])
def test_full_tree_bound_reaches_but_never_exceeds_optimum(reference_optima, reference):
    for h, m in reference_optima:
        for factor in (0.9, 1 - 1e-6, 1 + 1e-6):
            tree, unit = create_tree(h, reference)
            optimum = np.linalg.norm(m) ** 2 * unit
            while not tree.finished:
                assert tree.get_lower_bound() <= optimum
                tree.search(factor * optimum, 100)
            assert tree.get_lower_bound() <= optimum * (1 + 1e-9)
            assert factor > 1 or tree.get_lower_bound() >= factor * optimum * (1 - 1e-9)


@pytest.mark.parametrize(("device_count", "n"), [(28, 6), (21, 10)])
def test_agrees_with_fixed_multipliers_in_fewer_nodes(draw_rayleigh, monkeypatch, device_count, n):
    draws = [draw_rayleigh(seed, device_count, n) for seed in range(3)]
    draws = [h / np.linalg.norm(h, axis=1, keepdims=True) for h in draws]
    monkeypatch.setattr(bnb, "_MIN_DUAL_TREE_GAP", 0.08)  # so that these small trees use it
    actual = [solve(h) for h in draws]
    monkeypatch.setattr(bnb, "_MIN_DUAL_TREE_GAP", np.inf)
    expected = [solve(h) for h in draws]
    for beam, reference in zip(actual, expected, strict=True):
        assert beam.certified and beam.lower_bound <= reference.value
        assert beam.value == pytest.approx(reference.value, rel=1e-5)
    assert sum(beam.nodes for beam in actual) < 0.8 * sum(beam.nodes for beam in expected)


def test_finds_optimum_without_multistart_and_with_history(reference_optima, monkeypatch):
    monkeypatch.setattr(bnb._Search, "prefers_dual_tree", lambda self, target: True)
    monkeypatch.setattr(bnb._Search, "run_multistart", lambda self, count: None)
    for h, m in reference_optima:
        beam, plain = solve(h, history=True), solve(h)
        assert beam.certified and beam.value <= np.linalg.norm(m) ** 2 * (1 + 1e-5)
        assert len(beam.history) == beam.nodes == plain.nodes and np.array_equal(beam.m, plain.m)
