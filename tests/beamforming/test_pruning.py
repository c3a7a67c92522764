"""Each pruning rule, checked against an optimum that it must keep.

The heuristics usually find the optimum by themselves, which would hide a wrong rule from any test
of `solve`. Here the rules get no incumbent.
"""

import numpy as np
import pytest
from scipy.optimize import nnls

from netsim.beamforming import dual, qp, relaxation, sca, solve, tree
from netsim.beamforming.problem import normalize_problem

SLACK = 1 + 1e-9


@pytest.fixture(scope="module")
def cases(reference_optima):
    """(problem, optimal value, optimal phases, near-optimal λ), in the problem's units."""
    result = []
    for h, m in reference_optima:
        problem = normalize_problem(h)
        ascent = dual.DualAscent(problem.rows, problem.min_response, barrier=1.0)
        for _ in range(9):
            ascent.advance(ascent.barrier / 2, 50)
        optimum = np.linalg.norm(m * problem.scale) ** 2
        result.append((problem, optimum, np.angle(h.conj() @ m), ascent.multipliers))
    return result


def compute_factor(problem, multipliers):
    factor, is_definite = dual.factorize_slack(problem.rows, multipliers, 1.0)
    assert is_definite
    return factor


def compute_node_bound(problem, multipliers, reference, centers, half_widths, cutoff):
    rows = relaxation.transform_rows(problem.rows, compute_factor(problem, multipliers), reference)
    sectors = np.empty((len(centers), relaxation.SECTOR_FIELDS))
    sector_count = relaxation.initialize_sectors(multipliers, sectors)
    table = qp.allocate_table(rows.shape[1] + sector_count)
    qp.clear_cuts(table)
    for k, (center, half_width) in enumerate(zip(centers, half_widths, strict=True)):
        sector_count = relaxation.set_sector(sectors, sector_count, k, center, half_width)
    return relaxation.solve_relaxed_node(
        rows, problem.min_response, sectors[:sector_count], table, cutoff
    )


def finish_search(search, cutoff):
    while not search.finished:
        search.search(cutoff, 1000)
    return search.get_lower_bound()


def test_root_proof_rejects_bounds_above_optimum(cases):
    rng, local_optimum_count = np.random.default_rng(0), 0
    for problem, optimum, _, best in cases:
        rows, min_response = problem.rows, problem.min_response
        candidates = [best, rng.random(len(min_response))]
        for start in rng.standard_normal((10, rows.shape[1])):
            local_multipliers = np.empty(len(min_response))
            value, _ = sca.run_descent(rows, min_response, start, local_multipliers, 1e-10, 500)
            local_optimum_count += value > optimum * 1.001
            candidates.append(local_multipliers)
        for multipliers in candidates:
            bound = dual.compute_eigenvalue_bound(problem, multipliers)
            assert bound <= optimum * SLACK
            assert dual.proves_bound(rows, min_response, multipliers, bound * (1 - 1e-8))
            assert not dual.proves_bound(rows, min_response, multipliers, bound * (1 + 1e-8))
    assert (
        local_optimum_count > 20
    )  # local optima, whose multipliers must not be accepted as a proof


def test_ascent_bound_is_below_optimum(cases):
    for problem, optimum, _, multipliers in cases:
        relaxed = solve(problem.channels, "sdr").lower_bound * problem.scale**2
        assert 0.98 * relaxed < multipliers @ problem.min_response**2 <= optimum
        units = problem.get_unit_rows()
        assert np.linalg.eigvalsh((units.T * multipliers) @ units.conj())[-1] < 1


@pytest.mark.parametrize("multiplier_scale", [0.0, 1.0], ids=["textbook", "with multipliers"])
@pytest.mark.parametrize("half_width", [1e-4, 0.03, 0.5, np.pi / 2, 2.0])
@pytest.mark.parametrize("position", [-1.0, 0.0, 0.6, 1.0])
def test_chords_edges_and_arcs_keep_the_optimum(cases, multiplier_scale, half_width, position):
    """The optimum lies at `position` in every sector: on either edge, in the middle, or between."""
    for problem, optimum, phases, multipliers in cases:
        for reference in (0, 5):
            centers, half_widths = (
                phases - phases[reference] - position * half_width,
                np.full(len(phases), half_width),
            )
            centers[reference] = half_widths[reference] = 0.0
            cutoff = optimum * (1 + 1e-6)
            bound, is_solved = compute_node_bound(
                problem, multiplier_scale * multipliers, reference, centers, half_widths, cutoff
            )
            assert is_solved and bound <= optimum * SLACK
            if half_width == 1e-4:
                assert bound > optimum * (1 - 1e-4)


def test_pruned_node_has_bound_above_cutoff(cases):
    rng, stopped = np.random.default_rng(0), 0
    for problem, optimum, phases, multipliers in cases:
        for _ in range(20):
            centers = phases - phases[0] + rng.normal(0, 0.5, len(phases))
            half_widths = np.full(len(phases), 0.4)
            centers[0] = half_widths[0] = 0.0
            node = (problem, 0 * multipliers, 0, centers, half_widths)
            early, is_solved = compute_node_bound(*node, optimum)
            full, _ = compute_node_bound(*node, 1e6 * optimum)
            assert early <= full * SLACK
            assert is_solved == (full < optimum) == (early < optimum)
            stopped += not is_solved
    assert stopped > 50


@pytest.mark.parametrize("half_width", [np.pi, 1.2, 0.3, 1e-6])
def test_children_cover_parent_sector(half_width):
    rng, children = np.random.default_rng(0), np.empty((3, 2))
    for center, phase in rng.uniform(-7, 7, (100, 2)):
        for relaxed_phase in (phase, center + half_width * np.sin(phase)):
            count = tree.split_sector(center, half_width, relaxed_phase, children)
            angles = center + half_width * np.linspace(-1, 1, 2001)
            distance = np.abs(np.angle(np.exp(1j * (angles[:, None] - children[:count, 0]))))
            assert np.all((distance <= children[:count, 1] + 1e-14).any(axis=1))
            assert children[:count, 1].sum() == pytest.approx(half_width)
            assert children[:count, 1].max() <= min(np.pi / 2, 0.8 * half_width)


@pytest.mark.parametrize("multiplier_scale", [0.0, 1.0])
@pytest.mark.parametrize("reference", [0, 3, 7])
def test_full_tree_bound_reaches_but_never_exceeds_optimum(cases, multiplier_scale, reference):
    for problem, optimum, _, best in cases:
        multipliers = multiplier_scale * best
        args = (
            problem.rows,
            problem.min_response,
            multipliers,
            compute_factor(problem, multipliers),
            reference,
        )
        below, above = optimum * (1 - 1e-6), optimum * (1 + 1e-6)
        assert below / SLACK <= finish_search(tree.SearchTree(*args), below) <= optimum * SLACK
        assert finish_search(tree.SearchTree(*args), above) <= optimum * SLACK


def test_lower_bound_includes_open_nodes(cases):
    for problem, optimum, _, multipliers in cases:
        factor = compute_factor(problem, multipliers)
        search = tree.SearchTree(problem.rows, problem.min_response, multipliers, factor, 0)
        while not search.finished:
            search.search(optimum * 1.0001, 1)
            assert search.get_lower_bound() <= optimum * SLACK


def test_depth_limit_keeps_bound_valid(cases, monkeypatch):
    monkeypatch.setattr(tree, "_MAX_DEPTH", 2)
    ratios = []
    for problem, optimum, _, multipliers in cases:
        factor = compute_factor(problem, multipliers)
        search = tree.SearchTree(problem.rows, problem.min_response, multipliers, factor, 0)
        ratios.append(finish_search(search, optimum * 1.01) / optimum)
    assert min(ratios) < 0.99 and max(ratios) <= SLACK


@pytest.mark.parametrize(("cut_count", "antenna_count"), [(5, 2), (30, 4), (60, 11), (200, 60)])
def test_the_qp_agrees_with_scipy(draw_rayleigh, cut_count, antenna_count):
    for seed in range(5):
        rows = normalize_problem(draw_rayleigh(seed, cut_count, antenna_count) + 0.9).rows
        normals, table = rows[::2], qp.allocate_table(rows.shape[1])
        residual = nnls(np.vstack([normals.T, np.ones(cut_count)]), np.eye(rows.shape[1] + 1)[-1])[
            1
        ]
        qp.clear_cuts(table)
        while (responses := normals @ table[qp.Z, : rows.shape[1]]).min() < 1 - 1e-10:
            assert qp.add_cut(table, rows, (int(responses.argmin()), 1.0, 0.0, 0, 0.0, 1.0), np.inf)
            assert qp.compute_dual_bound(table, rows) <= (residual**-2 - 1) * SLACK
        assert qp.compute_dual_bound(table, rows) == pytest.approx(residual**-2 - 1, rel=1e-8)
