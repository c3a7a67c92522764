"""Local methods for the joint problem: min ‖m‖² + Σ max(0, b_k − |u_kᴴm|)² / s_k.

s_k is `inverse_snr[k]`, the inverse of device k's SNR at full power. As it tends to 0, this becomes
the zero-forcing problem.
"""

import math

import numpy as np

from netsim.beamforming.jit import RealArray, compile_kernel, compile_no_alloc
from netsim.beamforming.linalg import (
    add_outer,
    add_scaled,
    allocate_matrix,
    dot,
    factorize_cholesky,
    fill_identity,
    fill_zeros,
    matvec,
    solve_lower,
    solve_upper,
)


@compile_kernel
def run_newton(
    rows: RealArray, min_response: RealArray, inverse_snr: RealArray, point: RealArray
) -> float:
    """Improve `point` (d,) in place by Newton's method with a line search. Returns its value."""
    d = len(point)
    hessian, step = allocate_matrix(d, d), point.copy()
    x, x_step = np.zeros(len(rows)), np.empty(len(rows))
    # The first line search runs from the origin along `point`, and so finds its best scale.
    fill_zeros(point)
    value = math.inf
    for iteration in range(200):
        matvec(rows, step, x_step)
        length, new_value = _search_line(min_response, inverse_snr, point, step, x, x_step)
        if not new_value < value:
            break
        add_scaled(step, length, point)
        matvec(rows, point, x)
        improvement, value = value - new_value, new_value
        if improvement < 1e-15 * value and iteration > 1:
            break
        # Without its negative curvature, the Hessian is that of Gauss-Newton, which is definite.
        for curvature in (1.0, 0.9, 0.6, 0.0):
            _build_newton_system(
                rows, min_response, inverse_snr, point, x, curvature, hessian, step
            )
            if factorize_cholesky(hessian):
                break
        else:
            break
        solve_lower(hessian, step.copy(), step)
        solve_upper(hessian, step, step)
    return value


@compile_kernel
def _build_newton_system(
    rows: RealArray,
    min_response: RealArray,
    inverse_snr: RealArray,
    point: RealArray,
    x: RealArray,
    curvature: float,
    hessian: RealArray,
    descent: RealArray,
) -> None:
    """Write half the Hessian, with its negative part times `curvature`, and −½ the gradient."""
    radial, tangential = np.empty(len(point)), np.empty(len(point))
    fill_identity(hessian)
    fill_zeros(descent)
    add_scaled(point, -1.0, descent)
    # The value is constant along j·m, so the Hessian needs another term to be definite there.
    for i in range(0, len(point), 2):
        tangential[i], tangential[i + 1] = -point[i + 1], point[i]
    add_outer(hessian, tangential, 1.0 / dot(point, point), tangential)
    for k in range(len(min_response)):
        response = math.sqrt(x[2 * k] ** 2 + x[2 * k + 1] ** 2)
        if response >= min_response[k]:
            continue
        cos, sin = (x[2 * k] / response, x[2 * k + 1] / response) if response > 0 else (1.0, 0.0)
        fill_zeros(radial)
        add_scaled(rows[2 * k], cos, radial)
        add_scaled(rows[2 * k + 1], sin, radial)
        force = (min_response[k] - response) / inverse_snr[k]
        add_scaled(radial, force, descent)
        add_outer(hessian, radial, 1.0 / inverse_snr[k], radial)
        if curvature > 0.0 and response > 0.0:
            fill_zeros(tangential)
            add_scaled(rows[2 * k], -sin, tangential)
            add_scaled(rows[2 * k + 1], cos, tangential)
            add_outer(hessian, tangential, -curvature * force / response, tangential)


@compile_no_alloc
def _search_line(
    min_response: RealArray,
    inverse_snr: RealArray,
    point: RealArray,
    step: RealArray,
    x: RealArray,
    x_step: RealArray,
) -> tuple[float, float]:
    """Return the best length along `step` and the value there, by bracketed Newton iterations."""
    norm2, cross, step_norm2 = dot(point, point), dot(point, step), dot(step, step)
    low, high, length = 0.0, math.inf, 1.0
    best_length, best_value = 0.0, math.inf
    for _ in range(60):
        value = norm2 + length * (2.0 * cross + length * step_norm2)
        slope, curvature = cross + length * step_norm2, step_norm2
        for k in range(len(min_response)):
            re, im = x[2 * k] + length * x_step[2 * k], x[2 * k + 1] + length * x_step[2 * k + 1]
            if re * re + im * im < min_response[k] ** 2:
                response = math.sqrt(re * re + im * im)
                shortfall = min_response[k] - response
                rate = (re * x_step[2 * k] + im * x_step[2 * k + 1]) / max(response, 1e-300)
                value += shortfall * shortfall / inverse_snr[k]
                slope -= shortfall * rate / inverse_snr[k]
                curvature += rate * rate / inverse_snr[k]
        if value < best_value:
            best_length, best_value = length, value
        if not slope * slope > 1e-17 * value * curvature:
            break
        low, high = (length, high) if slope < 0.0 else (low, length)
        length -= slope / curvature
        if not low < length < high:
            length = (low + high) / 2
    return best_length, best_value


@compile_kernel
def run_alternation(
    rows: RealArray,
    min_response: RealArray,
    inverse_snr: RealArray,
    point: RealArray,
    max_steps: int,
) -> int:
    """Alternate the best transmit scalars for the beam with the MMSE beam for the scalars.

    The first scalars have full power, and the phases of `point` (d,), which is updated in place.
    Returns the number of steps.
    """
    d = len(point)
    covariance, target, x = allocate_matrix(d, d), np.empty(d), np.empty(len(rows))
    previous_value = math.inf
    for step in range(max_steps):
        matvec(rows, point, x)
        fill_identity(covariance)
        fill_zeros(target)
        value = dot(point, point)
        for k in range(len(min_response)):
            response = math.sqrt(x[2 * k] ** 2 + x[2 * k + 1] ** 2)
            value += max(min_response[k] - response, 0.0) ** 2 / inverse_snr[k]
            amplitude = min(1.0, min_response[k] / response) if step > 0 else 1.0
            weight = amplitude * min_response[k] / inverse_snr[k]
            for j in range(2 * k, 2 * k + 2):
                add_outer(covariance, rows[j], amplitude * amplitude / inverse_snr[k], rows[j])
                phase_part = x[j] / response if response > 0.0 else 1.0 - j % 2
                add_scaled(rows[j], weight * phase_part, target)
        if (step > 1 and value > previous_value * (1 - 1e-9)) or not factorize_cholesky(covariance):
            return max(step, 1)
        previous_value = value
        solve_lower(covariance, target, point)
        solve_upper(covariance, point, point)
    return max_steps
