"""The approximate methods: feasibility, valid bounds, and solution quality."""

import cvxpy as cp
import numpy as np
import pytest

from netsim.beamforming import METHODS, semidefinite, solve

BASELINES = [method for method in METHODS if not method.startswith("bnb")]


def compute_excess_db(beams, reference_optima):
    optima = [np.linalg.norm(m) ** 2 for _, m in reference_optima]
    return np.mean(10 * np.log10(np.array([beam.value for beam in beams]) / optima))


@pytest.mark.parametrize("method", BASELINES)
def test_beam_is_feasible_and_bound_is_valid(reference_optima, method):
    for h, m in reference_optima[::2]:
        beam, optimum = solve(1e-5 * h, method, history=True), 1e10 * np.linalg.norm(m) ** 2
        assert beam.method == method
        assert np.abs(1e-5 * h.conj() @ beam.m).min() == pytest.approx(1, rel=1e-9)
        assert 0 < beam.lower_bound <= optimum * (1 + 1e-9) <= beam.value * (1 + 1e-8)
        assert not beam.certified or beam.value <= optimum * (1 + 1e-5)
        assert tuple(beam.history[-1]) == (beam.lower_bound, beam.value)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("case", ["orthogonal", "opposite", "apart", "one device", "one antenna"])
def test_degenerate_channels_get_a_feasible_beam(method, case):
    h, optimum = {
        "orthogonal": (np.eye(3), 3),
        "opposite": ([[1, 1j], [-1, -1j]], 0.5),
        "apart": (np.diag([1, 1e6]), 1 + 1e-12),
        "one device": ([[3, 4j, 0]], 1 / 25),
        "one antenna": ([[2], [-1j], [5]], 1),
    }[case]
    beam = solve(h, method, max_nodes=50)
    assert np.abs(np.conj(h) @ beam.m).min() == pytest.approx(1, rel=1e-8)
    assert beam.lower_bound <= optimum <= beam.value * (1 + 1e-12) < np.inf
    if case in ("opposite", "one device", "one antenna"):
        assert beam.certified


@pytest.mark.filterwarnings("ignore:Solution may be inaccurate")
@pytest.mark.parametrize(("solver", "rel"), [("clarabel", 1e-5), ("scs", 1e-4), ("ascent", 1e-3)])
@pytest.mark.parametrize(("device_count", "antenna_count"), [(12, 3), (5, 7)])
def test_relaxation_matches_standard_formulation(
    draw_rayleigh, solver, rel, device_count, antenna_count
):
    h = draw_rayleigh(1, device_count, antenna_count)
    matrix = cp.Variable((antenna_count, antenna_count), hermitian=True)
    constraints = [cp.real(row.conj() @ matrix @ row) >= 1 for row in h]
    value = cp.Problem(cp.Minimize(cp.real(cp.trace(matrix))), [matrix >> 0, *constraints]).solve(
        solver="CLARABEL"
    )
    top = np.linalg.eigh(matrix.value)[1][:, -1]
    beam = solve(h, "sdr-eig", solver=solver)
    assert beam.lower_bound == pytest.approx(value, rel=rel)
    assert beam.value == pytest.approx(np.abs(h.conj() @ top).min() ** -2, rel=50 * rel)


def test_each_sdr_refinement_reduces_value(reference_optima):
    names = ["sdr-eig", "sdr", "sdr-sca", "dc"]
    beams = {name: [solve(h, name) for h, _ in reference_optima] for name in names}
    for eig, drawn, refined, dc in zip(*beams.values(), strict=True):
        assert refined.value <= drawn.value * (1 + 1e-9) <= eig.value * (1 + 2e-9)
        assert dc.value <= eig.value * (1 + 1e-9)
    eig, drawn, refined, dc = (compute_excess_db(beams[name], reference_optima) for name in names)
    assert refined < 0.2 and dc < eig / 2 and refined < drawn < eig / 2


def test_many_draws_approach_two_antenna_optimum(reference_optima):
    """Real draws, a common mistake, would cover only one circle of the sphere of beams."""
    two_antenna_cases = [case for case in reference_optima if case[0].shape[1] == 2]
    assert (
        compute_excess_db(
            [solve(h, "sdr", draws=100_000) for h, _ in two_antenna_cases], two_antenna_cases
        )
        < 0.03
    )


def test_sdr_is_determined_by_seed(reference_optima):
    values = [
        [solve(h, "sdr", seed=seed).value for h, _ in reference_optima[:4]] for seed in (1, 1, 2)
    ]
    assert values[0] == values[1] != values[2]


def test_sca_ends_at_a_local_optimum(draw_rayleigh):
    h = draw_rayleigh(3, 10, 4)
    m = solve(h, "sca").m
    nearby = m + 1e-3 * np.linalg.norm(m) * draw_rayleigh(4, 5000, 4)
    values = np.linalg.norm(nearby, axis=1) / np.abs(nearby @ h.conj().T).min(axis=1)
    assert values.min() >= np.linalg.norm(m) * (1 - 1e-6)


@pytest.mark.parametrize("method", ["sca", "dc"])
def test_iterations_are_limited(draw_rayleigh, method):
    h = draw_rayleigh(0, 30, 4)
    truncated, full = solve(h, method, max_nodes=2), solve(h, method)
    assert (truncated.nodes, truncated.hit_limit, full.hit_limit) == (2, True, False)
    assert full.nodes > 2 and full.value < truncated.value


def test_the_matched_filter_is_optimal_for_orthogonal_channels():
    assert solve(np.diag([1, 2j, -4]), "matched-filter").value == pytest.approx(1 + 1 / 4 + 1 / 16)


def test_solver_failure_falls_back_to_ascent(draw_rayleigh, monkeypatch):
    h = draw_rayleigh(0, 8, 3)
    monkeypatch.setitem(semidefinite._SOLVER_OPTIONS, "clarabel", {"max_step_fraction": 1e-12})
    assert solve(h, "sdr").value == solve(h, "sdr", solver="ascent").value


def test_sigint_in_scs_is_reraised_without_changing_beam(draw_rayleigh, monkeypatch):
    import scs

    h, original_solve, signals = draw_rayleigh(1, 12, 4), scs.solve, []
    expected = solve(h, "sdr", solver="scs")

    def interrupt_once(*args, **options):
        return original_solve(*args, **options) if signals else {"info": {"status_val": scs.SIGINT}}

    monkeypatch.setattr(scs, "solve", interrupt_once)
    monkeypatch.setattr("signal.raise_signal", signals.append)
    assert solve(h, "sdr", solver="scs").value == expected.value
    assert signals == [2]
