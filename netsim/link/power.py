"""AirComp's power control for a given beam, in B blocks at once.

With q_k = P_k |mᴴe_k|² and an alignment level η, device k sends the fraction min(1, η / q_k) of its
power limit, and arrives with min(1, √(q_k / η)) of its target amplitude. A device that is silent in
a block has q = inf there.
"""

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]


def compute_zero_forcing_level(q: Array) -> Array:
    """(B,) The largest η that all devices can reach: the weakest is at its limit. `q` is (B, n)."""
    return q.min(axis=1)


def compute_back_off_level(q: Array, noise: Array, mse_target: float) -> Array:
    """(B,) The least η whose error meets the target, or else full power. `noise` is σ²‖m‖²."""
    return np.minimum(compute_zero_forcing_level(q), noise / (2 * mse_target))


def compute_threshold_level(
    q: Array, noise: Array, weights: Array, std: Array, correlation: float
) -> Array:
    """(B,) The η of least error, when the server divides by the total weight that arrives.

    The weakest devices send at full power, after Cao et al. (2020) and Liu et al. (2020).
    `weights` (B, n) are 0 for silent devices, and `std` is (n,). With the j weakest at full power,
    the error is quadratic in x = 1 / (the total amplitude), so each j has a closed form.
    """
    order = np.argsort(q, axis=1)
    amplitude = np.sqrt(np.take_along_axis(np.where(np.isfinite(q), q, 0), order, axis=1))
    total = weights.sum(axis=1, keepdims=True)
    target = np.take_along_axis(weights * std, order, axis=1)
    weight = np.take_along_axis(weights / total, order, axis=1)

    def sum_weak(values: Array) -> Array:
        return np.cumsum(values, axis=1) - values

    def sum_strong(values: Array) -> Array:
        return np.cumsum(values[:, ::-1], axis=1)[:, ::-1]

    # A weak device misses its target by target · (amplitude · x − 1), and a strong one by
    # target · (slope · x + offset).
    weak, strong = sum_weak(weight * amplitude), sum_strong(weight)
    slope, offset = -weak / strong, 1 / strong - 1
    strong_power, strong_sum = sum_strong(target**2), sum_strong(target)
    sum_slope = sum_weak(target * amplitude) + slope * strong_sum
    sum_offset = offset * strong_sum - sum_weak(target)
    independent = 1 - correlation
    a = independent * (sum_weak((target * amplitude) ** 2) + slope**2 * strong_power)
    a += correlation * sum_slope**2 + noise[:, None] / 2
    b = independent * (slope * offset * strong_power - sum_weak(target**2 * amplitude))
    b += correlation * sum_slope * sum_offset
    c = independent * (sum_weak(target**2) + offset**2 * strong_power) + correlation * sum_offset**2

    previous = np.pad(amplitude[:, :-1], ((0, 0), (1, 0)))
    x = np.clip(-b / a, 1 / (weak + strong * amplitude), 1 / (weak + strong * previous))
    error = np.where(weight > 0, a * x**2 + 2 * b * x + c, np.inf)
    level = np.clip((1 / x - weak) / strong, previous, amplitude)
    return np.take_along_axis(level, error.argmin(axis=1, keepdims=True), axis=1)[:, 0] ** 2
