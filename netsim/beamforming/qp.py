"""Least-norm problems, min ‖z‖² subject to linear cuts, by a dual active-set method.

The caller finds a violated cut and adds it. The value only rises, and is a lower bound at every
step, so a child node starts from its parent's state and stops as soon as it passes the incumbent.

A cut on device k reads `re·Re x_k + im·Im x_k + aux_weight·z[aux_index] ≥ rhs`, with x = rows @ z.

The state is one table, with a row for z and then one for each active cut, so that saving a node
is one copy. Each row has three parts:

    z              | z as a combination of the active normals: the weights | count, value
    basis vector j | that vector as a combination of the active normals    | cut j

The basis is orthonormal and spans the active normals. One product with it gives both the
direction in which z moves and the rates at which the cuts' weights change.
"""

import math

from netsim.beamforming.jit import RealArray, compile_kernel, compile_no_alloc
from netsim.beamforming.linalg import (
    LANES,
    add_outer,
    add_scaled,
    add_vecmat,
    allocate_matrix,
    dot,
    fill_zeros,
    matvec,
    pad_length,
)

# The last entries of a cut's row, and of z's row.
DEVICE, RE, IM, AUX_INDEX, AUX_WEIGHT, RHS = range(-6, 0)
COUNT, VALUE = -2, -1

# The scratch rows, before z's.
_STEP, _PROJECTION, _REFLECTOR, _REFLECTED = range(4)
Z = 4
FIRST_CUT = 5

Cut = tuple[int, float, float, int, float, float]  # the fields from DEVICE to RHS


@compile_kernel
def allocate_table(variable_count: int) -> RealArray:
    """Allocate the state table. Call `clear_cuts` before use."""
    d = pad_length(variable_count)
    return allocate_matrix(FIRST_CUT + d + 1, 2 * d + LANES)


@compile_no_alloc
def get_variable_count(qp: RealArray) -> int:
    """Return the padded length of z, the first part of row Z."""
    return len(qp) - FIRST_CUT - 1


@compile_no_alloc
def clear_cuts(qp: RealArray) -> None:
    """Remove all cuts, and set z to 0."""
    fill_zeros(qp[Z])


@compile_no_alloc
def add_cut(qp: RealArray, rows: RealArray, cut: Cut, cutoff: float) -> bool:
    """Move to the least-norm point that also satisfies `cut`.

    Returns False if the value reaches `cutoff` first, or if the cuts are infeasible.
    The state is then valid only for `compute_dual_bound`.
    """
    device, re, im, aux_index, aux_weight, rhs = cut
    z, active, count, d = qp[Z], qp[FIRST_CUT:], int(qp[Z, COUNT]), get_variable_count(qp)
    # `direction` is the normal's component orthogonal to the active cuts, then the weights' rates.
    direction = qp[_STEP]
    projection = qp[_PROJECTION]
    reflector = qp[_REFLECTOR]
    reflected = qp[_REFLECTED]
    normal = direction[:d]
    fill_zeros(direction)
    add_scaled(rows[2 * device], re, normal)
    add_scaled(rows[2 * device + 1], im, normal)
    normal[aux_index] += aux_weight
    violation, normal_norm2 = rhs - dot(normal, z), dot(normal, normal)
    if violation <= 0.0:
        return True
    residual_norm2 = normal_norm2
    for _ in range(2):  # heavy cancellation needs a second pass
        matvec(active, normal, projection[:count])
        add_vecmat(active, projection[:count], -1.0, direction[: d + pad_length(count)])
        residual_norm2 = dot(normal, normal)
        if residual_norm2 > 1e-5 * normal_norm2:
            break

    weight = 0.0
    while True:
        full_step = (
            violation / residual_norm2
            if count < d and residual_norm2 > 1e-26 * normal_norm2
            else math.inf
        )
        step = min(full_step, (cutoff - qp[Z, VALUE]) / violation)
        weights, rates = z[d:], direction[d:]
        max_rate, leaving = 1.0 / step, -1
        for j in range(count):
            decay = -rates[j] / max(weights[j], 1e-200)
            if decay > max_rate:
                max_rate, leaving = decay, j
        if leaving >= 0:
            step = 1.0 / max_rate
        if not step < math.inf:
            return False
        add_scaled(direction[: d + pad_length(count)], step, z)
        weight += step
        qp[Z, VALUE] += step * (2.0 * violation - step * residual_norm2)
        violation = max(violation - step * residual_norm2, 1e-300)
        is_cut_off = qp[Z, VALUE] >= cutoff or (leaving < 0 and step < full_step)
        if is_cut_off or leaving < 0:
            row = active[count]
            fill_zeros(row)
            weights[count], row[DEVICE], row[AUX_INDEX] = weight, device, aux_index
            row[RE], row[IM], row[AUX_WEIGHT], row[RHS] = re, im, aux_weight, rhs
            qp[Z, COUNT] = count + 1
            if not is_cut_off:
                direction[d + count] = 1.0
                add_scaled(
                    direction[: d + pad_length(count + 1)], 1.0 / math.sqrt(residual_norm2), row
                )
            return not is_cut_off

        # A weight reached zero. Reflect the basis so that only its last vector needs that cut.
        last, width = count - 1, d + pad_length(count)
        norm, j = 0.0, 0
        while j < count:
            reflector[j] = active[j, d + leaving]
            norm += reflector[j] * reflector[j]
            j += 1
        norm = math.copysign(math.sqrt(norm), reflector[last])
        reflector[last] += norm
        fill_zeros(reflected[:width])
        add_vecmat(active, reflector[:count], 1.0, reflected[:width])
        add_outer(active, reflector[:count], -1.0 / (norm * reflector[last]), reflected[:width])
        # That vector leaves the basis, and the last cut moves to the vacated index.
        released = direction[d + leaving] / norm
        add_scaled(active[last, :width], released, direction)
        residual_norm2 += released * released
        for j in range(last):
            active[j, d + leaving] = active[j, d + last]
            active[j, d + last] = 0.0
        rates[leaving], weights[leaving] = rates[last], weights[last]
        rates[last] = weights[last] = 0.0
        for field in range(DEVICE, 0):
            active[leaving, field] = active[last, field]
        count = last
        qp[Z, COUNT] = count


@compile_no_alloc
def compute_dual_bound(qp: RealArray, rows: RealArray) -> float:
    """Return a lower bound on ‖z‖² from the cuts and their weights alone.

    Any weights w ≥ 0 give (Σ w·normal)·z ≥ Σ w·rhs, and Cauchy–Schwarz gives the bound. It does
    not depend on the basis, so rounding in the basis cannot cause a wrong certificate.
    """
    total = qp[_STEP, : get_variable_count(qp)]
    fill_zeros(total)
    weighted_rhs = 0.0
    for j in range(int(qp[Z, COUNT])):
        cut = qp[FIRST_CUT + j]
        weight, k = max(qp[Z, len(total) + j], 0.0), int(cut[DEVICE])
        weighted_rhs += weight * cut[RHS]
        total[int(cut[AUX_INDEX])] += weight * cut[AUX_WEIGHT]
        if cut[RE] != 0.0 or cut[IM] != 0.0:
            add_scaled(rows[2 * k], weight * cut[RE], total)
            add_scaled(rows[2 * k + 1], weight * cut[IM], total)
    return weighted_rhs * weighted_rhs / dot(total, total) if weighted_rhs > 0.0 else 0.0
