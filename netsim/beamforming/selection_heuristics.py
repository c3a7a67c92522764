"""Local searches for a beam with ‖m‖² = max_value that serves many devices."""

import math

import numpy as np

from netsim.beamforming import sca
from netsim.beamforming.jit import RealArray, as_int64, compile_kernel
from netsim.beamforming.linalg import (
    add_scaled,
    add_vecmat,
    allocate_matrix,
    copy_values,
    dot,
    fill_zeros,
    matvec,
)

_MAX_DESCENT_COUNT = 48


@compile_kernel
def compute_margins(
    rows: RealArray, min_response: RealArray, max_value: float, point: RealArray
) -> RealArray:
    """Return |u_kᴴm|² / b_k² (K,), with `point` scaled to `max_value`. From 1 on, k is served."""
    x, margins = np.empty(len(rows)), np.empty(len(min_response))
    matvec(rows, point, x)
    scale = max_value / dot(point, point)
    for k in range(len(margins)):
        margins[k] = scale * (x[2 * k] ** 2 + x[2 * k + 1] ** 2) / min_response[k] ** 2
    return margins


@compile_kernel
def count_served(
    rows: RealArray, min_response: RealArray, max_value: float, point: RealArray
) -> int:
    """Return the number of devices that `point` serves, once scaled to `max_value`."""
    count = 0
    for margin in compute_margins(rows, min_response, max_value, point):
        count += margin >= 1.0
    return count


@compile_kernel
def maximize_smooth_count(
    rows: RealArray, min_response: RealArray, max_value: float, point: RealArray
) -> None:
    """Move `point` by gradient ascent on Σ 1 / (1 + margin_k⁻ᵖ), while p doubles up to 128."""
    x, gradient = np.empty(len(rows)), np.empty(len(point))
    for squaring_count in range(1, 8):
        for step in range(8):
            norm2 = dot(point, point)
            matvec(rows, point, x)
            for k in range(len(min_response)):
                power = x[2 * k] ** 2 + x[2 * k + 1] ** 2 + 1e-200 * norm2
                margin = power * max_value / (norm2 * min_response[k] ** 2)
                odds = min(margin, 1.0 / margin)
                for _ in range(squaring_count):
                    odds = odds * odds if odds > 1e-30 else 0.0
                weight = odds / ((1.0 + odds) ** 2 * power)
                x[2 * k] *= weight
                x[2 * k + 1] *= weight
            fill_zeros(gradient)
            add_vecmat(rows, x, 1.0, gradient)
            add_scaled(point, -dot(point, gradient) / norm2, gradient)
            if not dot(gradient, gradient) * norm2 > 1e-24:
                return
            length = (1.0 - step / 10) * 0.6**squaring_count
            add_scaled(gradient, length * math.sqrt(norm2 / dot(gradient, gradient)), point)


@compile_kernel
def remove_devices(
    rows: RealArray, min_response: RealArray, max_value: float, point: RealArray
) -> None:
    """Descend from `point` for all devices, and remove the costliest until the value is met."""
    subset_rows, subset_response = allocate_matrix(len(rows), len(point)), min_response.copy()
    copy_values(rows, subset_rows, rows.size)
    multipliers = np.empty(len(min_response))
    for count in range(len(min_response), max(len(min_response) - _MAX_DESCENT_COUNT, 0), -1):
        subset = subset_rows[: 2 * count], subset_response[:count]
        value, _ = sca.run_descent(*subset, point, multipliers[:count], 1e-4, as_int64(30))
        if value <= max_value:
            return
        costliest, max_cost = 0, 0.0
        for k in range(count):
            if multipliers[k] * subset_response[k] ** 2 > max_cost:
                costliest, max_cost = k, multipliers[k] * subset_response[k] ** 2
        copy_values(subset_rows[2 * count - 2 :], subset_rows[2 * costliest :], 2 * len(point))
        subset_response[costliest] = subset_response[count - 1]


@compile_kernel
def add_devices(
    rows: RealArray, min_response: RealArray, max_value: float, point: RealArray
) -> None:
    """Try to serve one more device, the nearest first, until three tries in a row have failed."""
    d, device_count = len(point), len(min_response)
    subset_rows, subset_response = allocate_matrix(len(rows), d), np.empty(device_count)
    multipliers, max_margin, failure_count = np.empty(device_count), 1.0, 0
    for _ in range(_MAX_DESCENT_COUNT):
        margins = compute_margins(rows, min_response, max_value, point)
        added, count = -1, 0
        for k in range(device_count):
            if margins[k] < max_margin and (added < 0 or margins[k] > margins[added]):
                added = k
        if added < 0 or failure_count == 3:
            return
        for k in range(device_count):
            if margins[k] >= 1.0 or k == added:
                copy_values(rows[2 * k :], subset_rows[2 * count :], 2 * d)
                subset_response[count] = min_response[k]
                count += 1
        trial, subset = point.copy(), (subset_rows[: 2 * count], subset_response[:count])
        value, _ = sca.run_descent(*subset, trial, multipliers[:count], 1e-4, as_int64(30))
        if value <= max_value:
            copy_values(trial, point, d)
            max_margin, failure_count = 1.0, 0
        else:
            max_margin, failure_count = margins[added], failure_count + 1
