"""The per-device searches of the allocation problem, compiled with Numba."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from netsim.core.records import Floats
from netsim.core.simd import compile_cached
from netsim.federated.optimal.problem import LinkProblem

GRID_POINTS = 32  # a voltage curve need not be convex, so a scan precedes the local search
GOLDEN_STEPS = 32
GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


class ComputeTable(NamedTuple):
    """`ComputeProblem` as arrays: (n,), and (profiles, knots) for the voltage curves."""

    gigacycles: Floats
    switching_j: Floats
    net_static_w: Floats
    start_s: Floats
    min_ghz: Floats  # the clock of least energy, below which none is worth running
    profile_index: NDArray[np.intp]
    knots_ghz: Floats
    intercepts: Floats  # of the voltage ratio, on the segment that ends at each knot
    slopes: Floats


@compile_cached
def sum_compute_energy(table: ComputeTable, end_s: float) -> float:
    """Return the clock-dependent energy with which all devices finish by `end_s`."""
    total_j = 0.0
    for k in range(len(table.gigacycles)):
        ghz = max(table.gigacycles[k] / (end_s - table.start_s[k]), table.min_ghz[k])
        profile, knot = table.profile_index[k], 0
        while ghz > table.knots_ghz[profile, knot]:
            knot += 1
        ratio = table.intercepts[profile, knot] + table.slopes[profile, knot] * ghz
        total_j += table.switching_j[k] * ratio**2
        total_j += table.net_static_w[k] * table.gigacycles[k] / ghz
    return total_j


@compile_cached
def _add_lines(table: ComputeTable, end_s: float, lines: Floats) -> float:
    highest = -np.inf
    for line in lines:
        highest = max(highest, line[1] + line[2] * (end_s - line[0]))
    return sum_compute_energy(table, end_s) + highest


@compile_cached
def minimize_compute_cost(
    table: ComputeTable, low_s: float, high_s: float, lines: Floats
) -> tuple[float, float]:
    """Return the end time and the least value of compute energy plus the highest of `lines`.

    Each row of `lines` (L, 3) is a time, the value at that time, and a slope.
    """
    best_s, best_j, ratio = low_s, np.inf, (high_s / low_s) ** (1 / GRID_POINTS)
    for index in range(GRID_POINTS + 1):
        time_s = min(low_s * ratio**index, high_s)
        value_j = _add_lines(table, time_s, lines)
        if value_j < best_j:
            best_s, best_j = time_s, value_j
    a, b = max(best_s / ratio, low_s), min(best_s * ratio, high_s)
    c, d = b - GOLDEN_RATIO * (b - a), a + GOLDEN_RATIO * (b - a)
    c_j, d_j = _add_lines(table, c, lines), _add_lines(table, d, lines)
    for _ in range(GOLDEN_STEPS):
        if c_j < d_j:
            b, d, d_j = d, c, c_j
            c = b - GOLDEN_RATIO * (b - a)
            c_j = _add_lines(table, c, lines)
        else:
            a, c, c_j = c, d, d_j
            d = a + GOLDEN_RATIO * (b - a)
            d_j = _add_lines(table, d, lines)
    return (c, c_j) if c_j < best_j else (best_s, best_j)


@compile_cached
def _compute_link_energy(
    link: LinkProblem, k: int, rate: float, width: float, end_s: float
) -> float:
    area, density_w = link.size_s[k] / rate, link.unit_w[k] * math.expm1(rate)
    if link.time_shared:
        width = max(area / end_s, 1.0)
    return density_w * (area + width * link.signaling_s) + link.circuit_w[k] * area / width


@compile_cached
def find_max_rates(link: LinkProblem, end_s: float, budget_j: Floats, out: Floats) -> float:
    """Write the highest rates that the powers and `budget_j` allow, and return the load.

    The load is the fraction of the channels that the devices then need, to finish by `end_s`.
    """
    total = 0.0
    for k in range(len(out)):
        size, rate = link.size_s[k], link.max_rate[k]
        if link.time_shared:
            rate = min(rate, math.log1p(link.max_w[k] / link.unit_w[k]))
        limit = link.max_w[k] * end_s / (size * link.unit_w[k])  # of (eˣ − 1) / x
        if limit <= 1:
            return np.inf
        rate = _limit_rate(rate, limit)
        if budget_j[k] < np.inf and (
            _compute_link_energy(link, k, rate, size / rate / end_s, end_s) > budget_j[k]
        ):
            rate = _find_rate_within_budget(link, k, rate, end_s, budget_j[k])
        if rate == 0:
            return np.inf
        out[k] = rate
        total += size / rate
    return total / (end_s * link.channel_count)


@compile_cached
def _limit_rate(max_rate: float, limit: float) -> float:
    """Return the highest x ≤ `max_rate` with (eˣ − 1) / x ≤ `limit`, which exceeds 1."""
    rate = min(max_rate, 2 * math.log(limit))  # an upper bound of the root
    for _ in range(100):  # the excess is convex, so Newton's method descends monotonically
        growth = math.expm1(rate)
        if growth - limit * rate <= 1e-13 * growth:
            break
        rate -= (growth - limit * rate) / (growth + 1 - limit)
    return rate


@compile_cached
def _find_rate_within_budget(
    link: LinkProblem, k: int, high: float, end_s: float, budget_j: float
) -> float:
    """Return the highest rate below `high` that `budget_j` covers, or 0."""
    size, unit_w, circuit_w = link.size_s[k], link.unit_w[k], link.circuit_w[k]
    rate = high
    if link.time_shared:
        # On one channel, energy is convex in the rate, so Newton's method descends monotonically.
        while rate > size / end_s:
            density_w, on_s = unit_w * math.expm1(rate), size / rate + link.signaling_s
            excess_j = density_w * on_s + circuit_w * size / rate - budget_j
            if excess_j <= 1e-12 * budget_j:
                return rate
            slope = (density_w + unit_w) * on_s - (density_w + circuit_w) * size / rate**2
            rate = rate - excess_j / slope if slope > 0 else 0.0
        high = min(high, size / end_s)
    # The device sends until `end_s`, so its circuit energy is fixed.
    limit = (budget_j - circuit_w * end_s) / (size * unit_w * (1 + link.signaling_s / end_s))
    return _limit_rate(high, limit) if limit > 1 else 0.0


@compile_cached
def _evaluate_rate(
    link: LinkProblem, k: int, rate: float, end_s: float, price: float
) -> tuple[float, float, float, float]:
    """Return the best width at `rate`, the rising and falling terms of the cost's derivative in
    the rate, and the cost that one more second of upload time would save.
    """
    area, circuit_w, signaling_s = link.size_s[k] / rate, link.circuit_w[k], link.signaling_s
    density_w = link.unit_w[k] * math.expm1(rate)
    slope_w, width = density_w + link.unit_w[k], area / end_s
    rising = area * (slope_w - density_w / rate)
    if link.time_shared and width <= 1:
        falling = (circuit_w * area + price * width) / rate
        return width, rising + slope_w * signaling_s, falling, price * width / end_s
    width_cost = signaling_s * density_w + price
    free_width = 0.0 if link.time_shared else math.sqrt(circuit_w * area / (width_cost + 1e-300))
    if free_width <= width:  # it sends until `end_s`
        rising += slope_w * width * signaling_s
        return width, rising, width_cost * width / rate, width_cost * width / end_s - circuit_w
    max_width = max(link.max_w[k] / density_w, width)
    width = min(free_width, max_width)
    rising += slope_w * width * signaling_s
    if free_width > max_width:  # at the power limit, a higher rate forces a narrower band
        rising += (circuit_w * area / width - width_cost * width) * slope_w / density_w
    return width, rising, circuit_w * area / (width * rate), 0.0


@compile_cached
def respond_to_price(
    link: LinkProblem, end_s: float, price: float, max_rates: Floats, out: Floats
) -> tuple[float, float]:
    """Minimize each device's energy + `price` × width. Return the load and the price of time.

    `out` (3, n) receives the rates, widths and energies. Its rates are also the starting point.
    """
    total_width = time_price = 0.0
    for k in range(len(max_rates)):
        high = max_rates[k]
        low = min(link.min_rate[k], high)
        rate = min(max(out[0, k], low), high)
        # A secant search in log x, in which log(rising / falling) is nearly linear.
        lower, upper, slope, previous_rate, previous = 0.0, np.inf, 2.0 + rate, 0.0, 0.0
        width = rising = falling = saving = 0.0
        for step in range(100):
            width, rising, falling, saving = _evaluate_rate(link, k, rate, end_s, price)
            residual = math.log((rising + 1e-300) / (falling + 1e-300))
            if abs(residual) < 1e-9 or rate == (high if residual < 0 else low):
                break
            lower, upper = (rate, upper) if residual < 0 else (lower, rate)
            if upper - lower < 1e-11 * rate or step == 99:
                break
            if step:
                slope = max((residual - previous) / math.log(rate / previous_rate), 0.5)
            previous_rate, previous = rate, residual
            rate *= math.exp(min(max(-residual / slope, -3.0), 3.0))
            if not lower < rate < upper:
                rate = (lower + upper) / 2
            rate = min(max(rate, low), high)
        area = link.size_s[k] / rate
        drawn_j = link.unit_w[k] * math.expm1(rate) * area
        if rate == high and drawn_j >= link.max_w[k] * end_s * (1 - 1e-9):
            # At the power limit for the whole upload, more time also allows a higher rate.
            energy_slope = area * link.unit_w[k] * math.exp(rate) - drawn_j / rate
            width = area / end_s
            width_cost = link.signaling_s * drawn_j / area + price
            rising = energy_slope + link.signaling_s * link.unit_w[k] * math.exp(rate) * width
            saving = width_cost * width / end_s - link.circuit_w[k]
            saving += (width_cost * width / rate - rising) * link.max_w[k] / energy_slope
        out[0, k], out[1, k] = rate, width
        out[2, k] = _compute_link_energy(link, k, rate, width, end_s)
        total_width += width
        time_price += max(saving, 0.0)
    return total_width / link.channel_count, time_price
