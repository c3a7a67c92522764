"""solve_min_mse against closed forms, a grid search, the lifted problem and a literal link."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import minimize

from netsim.beamforming import MIN_MSE_METHODS, dual, min_mse, solve, solve_min_mse
from netsim.beamforming.problem import normalize_problem
from netsim.errors import InputError

property_settings = settings(max_examples=40, derandomize=True, deadline=None, database=None)


def compute_error(h, noise_power, m, weights=1.0):
    shortfall = np.maximum(weights - np.abs(m @ h.conj().T), 0)
    return noise_power * np.sum(np.abs(m) ** 2, axis=-1) + np.sum(shortfall**2, axis=-1)


def solve_by_multistart(h, noise_power):
    """Polish the best of 20,000 random beams with SciPy."""
    rng = np.random.default_rng(0)
    beams = rng.standard_normal((20_000, 2 * h.shape[1])) * 10 ** rng.uniform(-2, 1, (20_000, 1))
    starts = beams[np.argsort(compute_error(h, noise_power, beams.view(complex)))[:8]]
    return min(
        minimize(lambda p: compute_error(h, noise_power, p.view(complex)), start, tol=1e-10).fun
        for start in starts
    )


@pytest.fixture(scope="module")
def cases(draw_rayleigh):
    """(h, noise power, optimum), mostly with a relaxation that is not tight."""
    channels = [draw_rayleigh(seed, 12, 2 + seed % 2) for seed in range(6)]
    channels = [h / np.linalg.norm(h, axis=1, keepdims=True) ** 0.9 for h in channels]
    return [(h, noise, solve_by_multistart(h, noise)) for h in channels for noise in (0.2, 5.0)]


def test_matches_multistart_optimum(cases):
    beams = [solve_min_mse(h, noise_power) for h, noise_power, _ in cases]
    for beam, (h, noise_power, optimum) in zip(beams, cases, strict=True):
        assert beam.certified and beam.lower_bound <= optimum * (1 + 1e-9)
        assert beam.value == pytest.approx(optimum, rel=2e-5)
        assert beam.value == pytest.approx(compute_error(h, noise_power, beam.m), rel=1e-12)
    assert sum(beam.nodes > 1 for beam in beams) >= 3


@pytest.mark.parametrize("method", MIN_MSE_METHODS)
@pytest.mark.parametrize("max_nodes", [1, 2, 20])
def test_truncated_search_returns_valid_bound(cases, method, max_nodes):
    for h, noise_power, optimum in cases:
        beam = solve_min_mse(h, noise_power, method=method, max_nodes=max_nodes)
        assert 0 < beam.lower_bound <= optimum * (1 + 1e-9) <= beam.value * (1 + 1e-6)
        assert beam.nodes <= max_nodes and not (beam.certified and beam.hit_limit)


def test_dual_bound_never_exceeds_optimum(cases):
    rng = np.random.default_rng(0)
    for h, noise_power, optimum in cases:
        problem = normalize_problem(h / np.sqrt(noise_power))
        inverse_snr = noise_power / np.linalg.norm(h, axis=1) ** 2
        ascent = dual.DualAscent(problem.rows, problem.min_response, 1.0, inverse_snr)
        ascent.converge()
        candidates = [ascent.multipliers, *rng.random((20, len(h))) ** 4]
        bounds = [min_mse.compute_lower_bound(problem, inverse_snr, c) for c in candidates]
        assert max(bounds) / problem.scale**2 <= optimum * (1 + 1e-9)
        # The lifted problem has the same semidefinite relaxation.
        lifted = np.hstack([h / np.sqrt(noise_power), np.eye(len(h))])
        relaxed = solve(lifted, "sdr-eig", solver="scs").lower_bound
        assert bounds[0] / problem.scale**2 == pytest.approx(relaxed, rel=2e-3)


@property_settings
@given(st.integers(0, 2**32 - 1), st.integers(1, 6), st.integers(-60, 150))
def test_orthogonal_channels_match_closed_form(draw_rayleigh, seed, device_count, snr_db):
    rng, noise_power = np.random.default_rng(seed), 10 ** (-snr_db / 10)
    gains, weights, max_power = 10 ** rng.uniform(-1, 1, (3, device_count))
    h = np.linalg.qr(draw_rayleigh(seed, 6, device_count))[0].T * np.sqrt(gains)[:, None]
    expected = np.sum(weights**2 / (1 + gains * max_power / noise_power))
    beam = solve_min_mse(h, noise_power, weights=weights, max_power=max_power)
    assert beam.certified and beam.lower_bound <= expected * (1 + 1e-9)
    assert beam.value == pytest.approx(expected, rel=1e-5)


def test_value_is_the_error_of_a_simulated_link(draw_rayleigh):
    rng, h = np.random.default_rng(0), draw_rayleigh(0, 6, 3)
    weights, max_power = rng.uniform(0.2, 2, (2, 6))
    beam = solve_min_mse(h, 4.0, weights=weights, max_power=max_power)
    gains = h @ beam.m.conj()
    amplitudes = np.minimum(np.sqrt(max_power), weights / np.abs(gains))
    symbols = draw_rayleigh(1, 100_000, 6) / np.sqrt(2)
    received = (symbols * amplitudes * np.exp(-1j * np.angle(gains))) @ h
    received += np.sqrt(4.0 / 2) * draw_rayleigh(2, 100_000, 3)
    error = np.mean(np.abs(received @ beam.m.conj() - symbols @ weights) ** 2)
    assert error == pytest.approx(beam.value, rel=0.015)


def test_approaches_zero_forcing_from_below_at_high_snr(reference_optima):
    for h, m in reference_optima:
        zero_forcing = np.linalg.norm(m) ** 2
        assert solve_min_mse(h, 1.0).value < 0.9 * zero_forcing
        assert solve_min_mse(h, 1e-9).value == pytest.approx(1e-9 * zero_forcing, rel=2e-5)


def test_alternating_descends_to_a_local_optimum(cases):
    ratios = []
    for h, noise_power, optimum in cases:
        beams = [
            solve_min_mse(h, noise_power, method="alternating", max_nodes=count)
            for count in (1, 2, 5, None)
        ]
        assert np.all(np.diff([beam.value for beam in beams]) <= 1e-12)
        ratios.append(beams[-1].value / optimum)
    assert min(ratios) == pytest.approx(1, rel=1e-6) and np.median(ratios) < 1.02


def test_inactive_devices_add_their_squared_weight(draw_rayleigh):
    h = np.vstack([draw_rayleigh(0, 6, 3), np.zeros(3)])
    beam = solve_min_mse(h, weights=[1, 1, 1, 1, 0, 2, 3], max_power=[1, 1, 1, 1, 1, 0, 1])
    assert beam.certified
    assert beam.value == pytest.approx(solve_min_mse(h[:4]).value + 4 + 9, rel=1e-5)
    silent = solve_min_mse(np.zeros((3, 2)))
    assert (silent.value, silent.certified, silent.m.tolist()) == (3, True, [0, 0])


def test_many_devices_are_searched_through_a_small_subset(draw_rayleigh, monkeypatch):
    sizes, normalize = [], min_mse.normalize_problem
    monkeypatch.setattr(
        min_mse, "normalize_problem", lambda h: sizes.append(h.size) or normalize(h)
    )
    h = draw_rayleigh(0, 3000, 3) + 2.5
    beam = solve_min_mse(h, 1e-6)
    assert beam.certified and beam.value == pytest.approx(1e-6 * solve(h).value, rel=1e-4)
    assert len(sizes) > 1 and max(sizes) == h.size


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"h": [[1, np.nan]]}, r"h\[0, 1\] is not finite"),
        ({"h": [[1e200, 0]]}, "SNR of channel 0"),
        ({"noise_power": 0}, "noise_power must be a finite number > 0"),
        ({"weights": [1, 2, 3]}, r"weights must .* shape \(2,\)"),
        ({"weights": 1j}, "weights must be a real"),
        ({"max_power": [1, -1]}, "max_power must be finite and >= 0"),
        ({"max_power": np.nan}, "max_power must be finite"),
        ({"method": "sdr"}, "one of bnb, alternating"),
    ],
)
def test_invalid_arguments_are_rejected(arguments, message):
    with pytest.raises(InputError, match=message):
        solve_min_mse(**{"h": np.eye(2)} | arguments)
