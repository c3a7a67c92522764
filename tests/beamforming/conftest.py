"""Test channels, and reference optima computed independently of the solver."""

import itertools

import numpy as np
import pytest
from scipy.optimize import minimize


def _draw_rayleigh(seed, device_count, antenna_count):
    return (
        np.random.default_rng(seed).standard_normal((device_count, 2 * antenna_count)).view(complex)
    )


def _scale_to_feasibility(h, m):
    return m / np.abs(h.conj() @ m).min()


def _solve_two_antennas(h):
    """Return the exact optimal m for N = 2, for any K.

    A unit beam is a point s on the Bloch sphere, where each gain is affine: g_k + v_k·s. The least
    gain peaks where one gain peaks, at the top of the circle where two tie, or where three tie.
    """
    cross = h[:, 0].conj() * h[:, 1]
    power = np.abs(h) ** 2
    g = power.sum(axis=1) / 2
    v = np.stack([cross.real, cross.imag, (power[:, 0] - power[:, 1]) / 2], axis=1)
    points = list(v / g[:, None])
    for size in (2, 3):
        for first, *others in itertools.combinations(range(len(h)), size):
            ties = v[others] - v[first]
            center = np.linalg.lstsq(ties, g[first] - g[others])[0]
            if center @ center < 1:
                null_space = np.linalg.svd(ties)[2][size - 1 :]
                offset = null_space.T @ (null_space @ v[first])
                offset *= np.sqrt(1 - center @ center) / np.linalg.norm(offset)
                points += [center + offset, center - offset]  # three gains tie at two points
    x, y, z = max(points, key=lambda s: (g + v @ s).min())
    return _scale_to_feasibility(h, np.array([1 + z, x + 1j * y]))


def _solve_by_multistart(h, start_count=40):
    """Return a feasible m, and very likely the optimum of a small problem, by SciPy's SLSQP."""
    gains = {"type": "ineq", "fun": lambda p: np.abs(h.conj() @ p.view(complex)) ** 2 - 1}
    beams = []
    for start in _draw_rayleigh(0, start_count, h.shape[1]):
        point = _scale_to_feasibility(h, start).view(float)
        result = minimize(lambda p: p @ p, point, jac=lambda p: 2 * p, constraints=gains, tol=1e-12)
        beams.append(_scale_to_feasibility(h, result.x.view(complex)))
    return min(beams, key=np.linalg.norm)


@pytest.fixture(scope="session")
def draw_rayleigh():
    """draw_rayleigh(seed, K, N) returns (K, N) channels."""
    return _draw_rayleigh


@pytest.fixture(scope="session")
def solve_two_antennas():
    return _solve_two_antennas


@pytest.fixture(scope="session")
def reference_optima():
    """(h, an optimal m) for channels whose semidefinite relaxation is mostly not tight."""
    two_antenna_cases = [_draw_rayleigh(seed, 12, 2) for seed in range(12)]
    two_antenna_cases = [
        h / np.linalg.norm(h, axis=1, keepdims=True) ** 0.9 for h in two_antenna_cases
    ]
    three_antenna_cases = [_draw_rayleigh(seed, 9, 3) for seed in range(4)]
    three_antenna_cases = [
        h / np.linalg.norm(h, axis=1, keepdims=True) ** 0.9 for h in three_antenna_cases
    ]
    return [(h, _solve_two_antennas(h)) for h in two_antenna_cases] + [
        (h, _solve_by_multistart(h)) for h in three_antenna_cases
    ]
