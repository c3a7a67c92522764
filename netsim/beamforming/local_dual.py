"""A node's own multipliers: the semidefinite relaxation with the node's sectors, by dual ascent.

With Z = I − Σ λ_k u_k u_kᴴ positive definite, a = Σ α_k u_k and x_k = u_kᴴm,

    ‖m‖² = mᴴZm − 2 Re(aᴴm) + Σ (λ_k |x_k|² + 2 Re(α_k* x_k)) ≥ −aᴴZ⁻¹a + Σ c_k,

where c_k is the minimum of device k's term over |x_k| ≥ b_k in its sector. The ascent maximizes
this bound plus barrier · log det Z, exactly in one device's (λ_k, α_k) at a time.

A complex vector is a row of its real parts and then its imaginary parts, each padded to a multiple
of LANES. A node's `state` has n rows for the columns of Z⁻¹, and one for the mean Z⁻¹a.
"""

import math

from netsim.beamforming.jit import RealArray, compile_inline, compile_no_alloc
from netsim.beamforming.linalg import LANES, copy_values, fill_zeros
from netsim.core.simd import create_broadcast, create_load, fma, store, sum_lanes

# The columns of `terms`, which has a row for each device. COS_HALF is −1 for a free phase.
LAMBDA, ALPHA_RE, ALPHA_IM, MINIMUM, COS_CENTER, SIN_CENTER, COS_HALF, SIN_HALF = range(8)
TERM_FIELDS = 8

_load, _broadcast = create_load(LANES), create_broadcast(LANES)


@compile_inline
def compute_response(units: RealArray, k: int, state: RealArray) -> tuple[float, float]:
    """Return the real and imaginary parts of u_kᴴ times the mean."""
    width = units.shape[1]
    half, unit, mean = width // 2, k * width, (len(state) - 1) * width
    re = im = _broadcast(units, 0.0)
    for i in range(0, half, LANES):
        a, b = _load(units, unit + i), _load(units, unit + half + i)
        c, d = _load(state, mean + i), _load(state, mean + half + i)
        re, im = fma(a, c, fma(b, d, re)), fma(a, d, im) - b * c
    return sum_lanes(re), sum_lanes(im)


@compile_inline
def _multiply_matrix(state: RealArray, unit: RealArray, out: RealArray) -> float:
    """Write `out` = M u, for the matrix M in `state`. Returns uᴴMu."""
    width, total = len(unit), _broadcast(unit, 0.0)
    half = width // 2
    real_parts, imaginary_parts = unit[:half], unit[half:]
    for i in range(0, half, LANES):
        re_re = im_im = re_im = im_re = _broadcast(unit, 0.0)
        for j in range(len(state) - 1):
            a, b = _load(state, j * width + i), _load(state, j * width + half + i)
            c, d = real_parts[j], imaginary_parts[j]
            re_re, im_im = fma(a, c, re_re), fma(b, d, im_im)
            re_im, im_re = fma(a, d, re_im), fma(b, c, im_re)
        re, im = re_re - im_im, re_im + im_re
        store(out, i, re)
        store(out, half + i, im)
        total = fma(re, _load(unit, i), fma(im, _load(unit, half + i), total))
    return sum_lanes(total)


@compile_inline
def _update_state(state: RealArray, vector: RealArray, scale: float, re: float, im: float) -> None:
    """Add scale · v vᴴ to the matrix, and (re + j·im) · v to the mean."""
    width = len(vector)
    half, mean = width // 2, (len(state) - 1) * width
    real_parts, imaginary_parts = vector[:half], vector[half:]
    for i in range(0, half, LANES):
        a, b, row = _load(vector, i), _load(vector, half + i), mean + i
        store(state, row, fma(a, re, fma(b, -im, _load(state, row))))
        store(state, row + half, fma(b, re, fma(a, im, _load(state, row + half))))
        a, b, minus_a = a * scale, b * scale, a * -scale
        for j in range(len(state) - 1 if scale != 0.0 else 0):
            c, d, row = real_parts[j], imaginary_parts[j], j * width + i
            store(state, row, fma(a, c, fma(b, d, _load(state, row))))
            store(state, row + half, fma(b, c, fma(minus_a, d, _load(state, row + half))))


@compile_inline
def _solve_precision(barrier: float, linear2: float, radius2: float) -> float:
    """Return the p > 0 with linear2 / p² + barrier / p = radius2."""
    return (barrier + math.sqrt(barrier * barrier + 4.0 * radius2 * linear2)) * (0.5 / radius2)


@compile_no_alloc
def run_sweep(
    units: RealArray,
    min_response: RealArray,
    state: RealArray,
    terms: RealArray,
    first: int,
    barrier: float,
    max_gain: float,
    image: RealArray,
) -> float:
    """Update each device once, from `first` on, until the bound has risen by `max_gain`.

    Returns the rise, which accumulates rounding: only `compute_proven_bound` proves anything.
    Without device k's term, x_k costs max_precision · |x_k|² − 2 Re(linear* x_k). The update picks
    the mean of x_k in the sector's convex hull, and λ_k so that mean² + variance ≥ b_k².
    """
    gain, k = 0.0, first - 1
    for _ in range(len(min_response)):
        k = k + 1 if k + 1 < len(min_response) else 0
        term, radius = terms[k], min_response[k]
        cos, sin, cos_half, sin_half = (
            term[COS_CENTER],
            term[SIN_CENTER],
            term[COS_HALF],
            term[SIN_HALF],
        )
        re, im = compute_response(units, k, state)
        power = re * re + im * im
        if (
            term[LAMBDA] == term[ALPHA_RE] == term[ALPHA_IM] == 0.0
            and power > radius * radius
            and (
                cos_half < 0.0
                or abs(im * cos - re * sin) * cos_half < (re * cos + im * sin) * sin_half
            )
        ):
            continue
        old_variance = _multiply_matrix(state, units[k], image)
        old_precision = 1.0 / old_variance
        max_precision = old_precision + term[LAMBDA]
        linear_re, linear_im = (
            re * old_precision - term[ALPHA_RE],
            im * old_precision - term[ALPHA_IM],
        )
        precision = _solve_precision(barrier, linear_re**2 + linear_im**2, radius * radius)
        alpha_re = alpha_im = minimum = 0.0
        if cos_half < 0.0:
            precision = min(precision, max_precision)
        else:
            radial, signed = linear_re * cos + linear_im * sin, linear_im * cos - linear_re * sin
            tangential = abs(signed)
            on_chord = _solve_precision(barrier, signed**2, (radius * sin_half) ** 2 + 1e-200)
            precision = min(max(precision, on_chord) if radial > 0.0 else on_chord, max_precision)
            # α is the step from the linear coefficient to the hull, both scaled by the precision.
            corner, edge = radius * precision, radial * cos_half + tangential * sin_half
            new_radial, new_tangential = radial, tangential
            if edge > corner and tangential * cos_half > radial * sin_half:
                new_radial, new_tangential = edge * cos_half, edge * sin_half
            elif radial < corner * cos_half:
                new_radial, new_tangential = corner * cos_half, min(tangential, corner * sin_half)
            outward, inward = new_radial - radial, tangential - new_tangential
            minimum = 2.0 * radius * (outward * cos_half - inward * sin_half)
            inward = math.copysign(inward, signed)
            alpha_re, alpha_im = outward * cos + inward * sin, outward * sin - inward * cos
        variance, multiplier = 1.0 / precision, max_precision - precision
        new_re, new_im = (linear_re + alpha_re) * variance, (linear_im + alpha_im) * variance
        minimum += multiplier * radius * radius
        gain += minimum - term[MINIMUM] + power * old_precision
        gain -= (new_re * new_re + new_im * new_im) * precision
        is_unchanged = multiplier == term[LAMBDA] == 0.0
        term[LAMBDA], term[MINIMUM] = multiplier, minimum
        term[ALPHA_RE], term[ALPHA_IM] = alpha_re, alpha_im
        scale = 0.0 if is_unchanged else (variance - old_variance) * old_precision**2
        shift_re, shift_im = (new_re - re) * old_precision, (new_im - im) * old_precision
        _update_state(state, image, scale, shift_re, shift_im)
        if gain >= max_gain:
            break
    return gain


@compile_no_alloc
def reset_state(state: RealArray) -> None:
    """Set the matrix to I, and the mean to 0."""
    for j in range(len(state)):
        fill_zeros(state[j])
    for j in range(len(state) - 1):
        state[j, j] = 1.0


@compile_no_alloc
def compute_proven_bound(
    units: RealArray,
    min_response: RealArray,
    terms: RealArray,
    scratch: RealArray,
    column: RealArray,
) -> float:
    """Return the node's bound from λ, α and the sectors alone, or 0 if Z is not definite.

    It builds Z and a in `scratch`, which has the shape of a state, and eliminates by LDLᴴ.
    """
    n, half = len(scratch) - 1, len(column) // 2
    reset_state(scratch)
    bound = 0.0
    for k in range(len(min_response)):
        term, re, im = terms[k], 0.0, 0.0
        if term[LAMBDA] == term[ALPHA_RE] == term[ALPHA_IM] == 0.0:
            continue
        if term[COS_HALF] > 0.1:
            # The term is least at a corner, if α is in the sector's dual cone. So move it there.
            cos, sin = term[COS_CENTER], term[SIN_CENTER]
            tangential = term[ALPHA_IM] * cos - term[ALPHA_RE] * sin
            min_radial = abs(tangential) * term[SIN_HALF] / term[COS_HALF]
            radial = max(term[ALPHA_RE] * cos + term[ALPHA_IM] * sin, min_radial)
            bound += 2.0 * min_response[k] * (radial - min_radial) * term[COS_HALF]
            re, im = radial * cos - tangential * sin, radial * sin + tangential * cos
        multiplier = max(term[LAMBDA], 0.0)
        bound += multiplier * min_response[k] ** 2
        _update_state(scratch, units[k], -multiplier, re, im)
    for j in range(n):
        pivot, re, im = scratch[j, j], scratch[n, j], scratch[n, half + j]
        if not pivot > 1e-9:
            return 0.0
        bound -= (re * re + im * im) / pivot
        copy_values(scratch[j], column, len(column))
        _update_state(scratch, column, -1.0 / pivot, -re / pivot, -im / pivot)
    return bound
