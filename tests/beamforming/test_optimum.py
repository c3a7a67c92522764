"""Branch and bound against optima that are known by other means."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import nnls

from netsim.beamforming import solve

EXACT_METHODS = ["bnb", "bnb-textbook"]
seeds = st.integers(0, 2**32 - 1)
property_settings = settings(max_examples=60, derandomize=True, deadline=None, database=None)


def assert_optimal(h, optimum, method="bnb"):
    beam = solve(h, method)
    assert np.abs(h.conj() @ beam.m).min() == pytest.approx(1, abs=1e-7)
    assert beam.value == pytest.approx(np.linalg.norm(beam.m) ** 2, rel=1e-12)
    assert beam.certified and not beam.hit_limit
    assert beam.lower_bound <= optimum * (1 + 1e-9)
    assert beam.value <= optimum * (1 + 1e-5)
    return beam


def compute_norm2(m):
    return np.linalg.norm(m) ** 2


@pytest.mark.parametrize("method", EXACT_METHODS)
def test_matches_independent_optima(reference_optima, method):
    beams = [assert_optimal(h, compute_norm2(m), method) for h, m in reference_optima]
    assert sum(beam.nodes > 1 for beam in beams) >= len(beams) / 2


@property_settings
@given(seeds, st.integers(1, 256))
def test_one_device_gets_its_matched_filter(draw_rayleigh, seed, antenna_count):
    h = draw_rayleigh(seed, 1, antenna_count)
    assert_optimal(h, 1 / compute_norm2(h))


@property_settings
@given(seeds, st.integers(1, 200))
def test_one_antenna_value_is_set_by_weakest_channel(draw_rayleigh, seed, device_count):
    h = draw_rayleigh(seed, device_count, 1)
    assert_optimal(h, 1 / np.abs(h).min() ** 2)


@property_settings
@given(seeds, st.integers(2, 12), st.integers(0, 4), st.sampled_from([0, 20, 120]))
def test_orthogonal_channels_have_additive_values(
    draw_rayleigh, seed, device_count, extra_antenna_count, spread_db
):
    basis = np.linalg.qr(draw_rayleigh(seed, device_count + extra_antenna_count, device_count))[0].T
    gains = 10 ** np.linspace(0, spread_db / 20, device_count)
    assert_optimal(basis * gains[:, None], np.sum(gains**-2))


@pytest.mark.parametrize("device_count", [2, 5, 16])
def test_exactly_orthogonal_rows_in_opposite_pairs(device_count):
    assert_optimal(np.vstack([np.eye(device_count), -np.eye(device_count)]), device_count)


@property_settings
@given(seeds, st.integers(2, 9), st.integers(2, 12))
def test_channels_of_rank_two_on_many_antennas(
    draw_rayleigh, solve_two_antennas, seed, device_count, antenna_count
):
    """This covers K < N, and rows that depend on each other."""
    h = draw_rayleigh(seed, device_count, 2)
    basis = np.linalg.qr(draw_rayleigh(seed + 1, antenna_count, 2))[0].T
    assert_optimal(h @ basis, compute_norm2(solve_two_antennas(h)))


@property_settings
@given(seeds, st.sampled_from([0, 1e-15, 1e-12, 1e-9, 1e-7]))
def test_value_is_invariant_to_duplicate_channels(draw_rayleigh, solve_two_antennas, seed, error):
    h = draw_rayleigh(seed, 8, 2)
    duplicates = h * np.exp(1j * np.arange(8))[:, None] + error * draw_rayleigh(seed + 1, 8, 2)
    combined = np.vstack([h, duplicates, h])
    m = solve_two_antennas(h)
    assert_optimal(combined, compute_norm2(m) / np.abs(combined.conj() @ m).min() ** 2)


@property_settings
@given(seeds, st.sampled_from([1e-1, 1e-2, 1e-4, 1e-6]))
def test_near_parallel_rows(draw_rayleigh, solve_two_antennas, seed, spread):
    h = draw_rayleigh(seed, 1, 2) + spread * draw_rayleigh(seed + 1, 8, 2)
    assert_optimal(h, compute_norm2(solve_two_antennas(h)))


@property_settings
@given(seeds, st.integers(1, 7))
def test_gains_120_db_apart(draw_rayleigh, solve_two_antennas, seed, strong_count):
    h = draw_rayleigh(seed, 8, 2)
    h[:strong_count] *= 1e6
    assert_optimal(h, compute_norm2(solve_two_antennas(h)))


@settings(property_settings, max_examples=25)
@given(seeds, st.sampled_from([1e-100, 1e-5, 1e100]))
def test_value_is_invariant_to_scale_phase_order_and_rotation(draw_rayleigh, seed, scale):
    h, rng = draw_rayleigh(seed, 12, 5), np.random.default_rng(seed)
    beam = solve(h)
    rotation = np.linalg.qr(draw_rayleigh(seed + 1, 5, 5))[0]
    phases = np.exp(2j * np.pi * rng.random((12, 1)))
    other = assert_optimal(scale * rng.permutation(h * phases) @ rotation, beam.value / scale**2)
    assert beam.lower_bound <= other.value * scale**2


@pytest.mark.parametrize(("seed", "antenna_count"), [(0, 3), (1, 3), (2, 4), (3, 6)])
def test_exhaustive_phase_search(draw_rayleigh, seed, antenna_count):
    h = draw_rayleigh(seed, 4, antenna_count)
    h /= np.linalg.norm(h, axis=1, keepdims=True)
    best, target = np.inf, np.eye(2 * antenna_count + 1)[-1]
    for phases in itertools.product(np.arange(24) * np.pi / 12, repeat=3):
        # Least distance by non-negative least squares (Lawson and Hanson).
        cuts = (h * np.exp(1j * np.array([0, *phases]))[:, None]).view(float)
        residual = nnls(np.vstack([cuts.T, np.ones(4)]), target)[1]
        best = min(best, 1 / max(residual, 1e-9) ** 2 - 1)
    beam = assert_optimal(h, best)
    assert beam.value >= best * np.cos(np.pi / 24) ** 2


@pytest.mark.parametrize("method", EXACT_METHODS)
@pytest.mark.parametrize("max_nodes", [1, 2, 5, 12, 40])
def test_truncated_search_returns_valid_bound(reference_optima, method, max_nodes):
    beams = [solve(h, method, max_nodes=max_nodes) for h, _ in reference_optima]
    for beam, (h, m) in zip(beams, reference_optima, strict=True):
        assert beam.lower_bound <= compute_norm2(m) * (1 + 1e-9)
        assert np.abs(h.conj() @ beam.m).min() > 1 - 1e-9
        assert beam.nodes <= max_nodes
        assert beam.certified == (beam.value <= beam.lower_bound * (1 + 1e-5))
        assert beam.hit_limit != beam.certified
    assert any(beam.hit_limit for beam in beams)


@pytest.mark.parametrize("method", EXACT_METHODS)
def test_history_is_monotonic_and_does_not_change_result(reference_optima, method):
    for h, m in reference_optima:
        beam, plain = solve(h, method, history=True), solve(h, method)
        lower, upper = beam.history.T
        assert len(lower) == beam.nodes == plain.nodes and plain.history is None
        assert np.array_equal(beam.m, plain.m)
        assert np.all(lower[1:] >= lower[:-1] * (1 - 1e-9)) and lower.max() <= compute_norm2(m) * (
            1 + 1e-9
        )
        assert np.all(upper[1:] <= upper[:-1] * (1 + 1e-9))
        assert (lower[-1], upper[-1]) == (beam.lower_bound, beam.value)


def test_larger_gap_is_met_with_fewer_nodes(draw_rayleigh):
    h = draw_rayleigh(0, 20, 6)
    loose, tight = solve(h, gap=0.05), solve(h)
    assert loose.certified and loose.nodes < tight.nodes
    assert loose.lower_bound <= tight.value and loose.value <= 1.05 * tight.value


def test_the_default_limit_certifies_rayleigh_8_by_20(draw_rayleigh):
    assert all(solve(draw_rayleigh(seed, 20, 8)).certified for seed in range(20))


def test_both_bounds_improve_on_sdr_sca_at_node_limit(draw_rayleigh):
    h = draw_rayleigh(0, 50, 32)
    beam, baseline = solve(h, max_nodes=20_000), solve(h, "sdr-sca")
    assert beam.hit_limit
    assert baseline.lower_bound < beam.lower_bound < beam.value <= baseline.value


def test_unfinished_search_is_no_worse_than_sdr_sca(draw_rayleigh, monkeypatch):
    monkeypatch.setattr("netsim.beamforming.bnb._WORK_LIMIT", 100)  # too little to find a good beam
    for seed in range(10):
        h = draw_rayleigh(seed, 40, 8)
        beam, baseline = solve(h, seed=seed), solve(h, "sdr-sca", seed=seed)
        assert beam.hit_limit and beam.value <= baseline.value * (1 + 1e-9)


@pytest.mark.parametrize(("device_count", "antenna_count"), [(10_000, 8), (6, 256)])
def test_many_devices_or_antennas(draw_rayleigh, device_count, antenna_count):
    h = draw_rayleigh(0, device_count, antenna_count)
    beam = solve(h, max_nodes=2000)
    assert np.abs(h.conj() @ beam.m).min() == pytest.approx(1)
    assert 1 / np.linalg.norm(h, axis=1).min() ** 2 < beam.lower_bound <= beam.value


@pytest.mark.parametrize("seed", [499, 1275])
def test_tree_closes_gap_without_multistart(draw_rayleigh, monkeypatch, seed):
    h = draw_rayleigh(seed, 24, 3)
    h /= np.linalg.norm(h, axis=1, keepdims=True)
    optimum = solve(h).value
    monkeypatch.setattr("netsim.beamforming.bnb._Search.run_multistart", lambda self, count: None)
    assert_optimal(h, optimum)


@pytest.mark.parametrize("gap", [2e-8, 0.5, 2, 10])
def test_any_gap_is_certified(gap):
    h = [[1, 0], [0, 1], [1, 1], [1, -1], [1, 1j], [1, -1j]]
    assert solve(h, gap=gap).certified
