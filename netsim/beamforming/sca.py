"""Successive convex approximation: fix each device's phase, solve the QP, and repeat."""

import math

import numpy as np

from netsim.beamforming import qp
from netsim.beamforming.jit import (
    RealArray,
    as_int64,
    compile_inline,
    compile_kernel,
    compile_no_alloc,
)
from netsim.beamforming.linalg import add_vecmat, copy_values, matvec
from netsim.beamforming.problem import compute_feasible_value

# A smaller response is lost in rounding, so the constraint of a very strong device is raised to it.
_MIN_RESPONSE_FLOOR = 1e-9

# Stopping at this relative improvement gives multipliers accurate enough for a gap of 1e-5.
TOLERANCE = 2e-7


def get_max_steps(rows: RealArray) -> int:
    """Return the step limit of one descent. It is below 500 only for very large problems."""
    row_count, d = rows.shape
    return max(min(500, 10**10 // (d * d * (row_count + 4 * d))), 20)


@compile_kernel
def compute_principal_direction(rows: RealArray, min_response: RealArray) -> RealArray:
    """Return a starting point (d,): four power iterations on Σ b_k² u_k u_kᴴ."""
    point, x = np.empty(rows.shape[1]), np.empty(len(rows))
    for i in range(len(point)):
        point[i] = math.sin(1.0 + i * i)  # no pattern that a channel could be orthogonal to
    for _ in range(4):
        matvec(rows, point, x)
        for i in range(len(point)):
            point[i] *= 1e-3
        for j in range(len(x)):
            x[j] *= min_response[j // 2] ** 2
        add_vecmat(rows, x, 1.0, point)
    return point


@compile_kernel
def run_descent(
    rows: RealArray,
    min_response: RealArray,
    point: RealArray,
    multipliers: RealArray,
    tolerance: float,
    max_steps: int,
) -> tuple[float, int]:
    """Improve `point` (d,) in place, until a step improves by less than `tolerance` of the value.

    Returns the value and the steps taken, and fills `multipliers` (K,): at a local optimum,
    m = Σ λ_k u_k u_kᴴ m. The phases are extrapolated with Nesterov momentum. A step that
    increases the value is repeated without momentum.
    """
    table = qp.allocate_table(len(point))
    x, previous, phases = np.empty(len(rows)), np.empty(len(rows)), np.empty(len(rows))
    z = table[qp.Z, : len(point)]
    matvec(rows, point, previous)
    value = compute_feasible_value(min_response, point, previous)
    _extrapolate_phases(previous, previous, 0.0, phases)
    multipliers.fill(0.0)
    streak = steps = 0
    while steps < max_steps:
        steps += 1
        _solve_at_phases(rows, min_response, multipliers, phases, table, x)
        new_value = compute_feasible_value(min_response, z, x)
        gain = 1.0 - new_value / value
        if gain > -1e-12:
            value = new_value
            copy_values(z, point, len(point))
            multipliers.fill(0.0)
            for j in range(int(table[qp.Z, qp.COUNT])):
                cut = table[qp.FIRST_CUT + j]
                multipliers[int(cut[qp.DEVICE])] += (
                    max(table[qp.Z, qp.get_variable_count(table) + j], 0.0) / cut[qp.RHS]
                )
            if gain < tolerance:
                break
            _extrapolate_phases(x, previous, streak / (streak + 2.0), phases)
            x, previous = previous, x
            streak += 1
        elif streak > 1:
            streak = 1
            _extrapolate_phases(previous, previous, 0.0, phases)
        else:
            break
    return value, steps


@compile_no_alloc
def _extrapolate_phases(
    x: RealArray, previous: RealArray, momentum: float, phases: RealArray
) -> None:
    """Write the cosine and sine of each phase of x + momentum·(x − previous)."""
    for k in range(len(x) // 2):
        re = x[2 * k] + momentum * (x[2 * k] - previous[2 * k])
        im = x[2 * k + 1] + momentum * (x[2 * k + 1] - previous[2 * k + 1])
        norm = math.sqrt(re * re + im * im)
        phases[2 * k], phases[2 * k + 1] = (re / norm, im / norm) if norm > 0.0 else (1.0, 0.0)


@compile_no_alloc
def _solve_at_phases(
    rows: RealArray,
    min_response: RealArray,
    multipliers: RealArray,
    phases: RealArray,
    table: RealArray,
    x: RealArray,
) -> None:
    """min ‖m‖² subject to Re(x_k e^(−j·phase_k)) ≥ b_k. Writes m to `table`, and `x`."""
    qp.clear_cuts(table)
    z = table[qp.Z, : rows.shape[1]]
    # Warm start with the previous active set. Each later pass adds the cuts whose violation is
    # within 70% of the largest.
    threshold, is_feasible = math.inf, True
    for pass_index in range(20 * len(z) + 100):
        for k in range(len(min_response)):
            if (
                multipliers[k] > 0.0
                if pass_index == 0
                else _compute_violation(min_response, phases, x, k) >= threshold
            ):
                rhs = max(min_response[k], _MIN_RESPONSE_FLOOR)
                cut = (k, phases[2 * k], phases[2 * k + 1], as_int64(0), 0.0, rhs)
                is_feasible = is_feasible and qp.add_cut(table, rows, cut, math.inf)
        matvec(rows, z, x)
        max_violation = 0.0
        for k in range(len(min_response)):
            max_violation = max(max_violation, _compute_violation(min_response, phases, x, k))
        if max_violation < 1e-15 or not is_feasible:
            return
        threshold = 0.7 * max_violation


@compile_inline
def _compute_violation(min_response: RealArray, phases: RealArray, x: RealArray, k: int) -> float:
    response = x[2 * k] * phases[2 * k] + x[2 * k + 1] * phases[2 * k + 1]
    return max(min_response[k], _MIN_RESPONSE_FLOOR) * (1.0 - 1e-11) - response
