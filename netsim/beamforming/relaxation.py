"""A node's convex relaxation: each device's phase is restricted to a sector.

With Z = I − Σ λ_k u_k u_kᴴ = LLᵀ positive definite and x_k = u_kᴴm,

    ‖m‖² = ‖Lᵀm‖² + Σ λ_k r_k²,   where r_k = |x_k| ≥ b_k.

The variables are z = (Lᵀm, √λ_k r_k), which makes the node a least-norm problem. The only relaxed
constraint is r_k = |x_k|: x_k may lie between the sector's arc of radius r_k and its chord.
With λ = 0 this is the textbook relaxation. With the multipliers of the semidefinite relaxation,
the root starts at that bound, and branching has only the rest of the gap to close.
"""

import math

import numpy as np

from netsim.beamforming import qp
from netsim.beamforming.jit import RealArray, as_int64, compile_kernel, compile_no_alloc
from netsim.beamforming.linalg import add_scaled, allocate_matrix, copy_values, dot, fill_zeros

# A node's `sectors` are a table with a row for each device that has a multiplier or a sector.
# RADIUS is 1/√λ_k, which converts the device's entry of z to r_k, or 0 if λ_k = 0.
# HALF_WIDTH is in radians, and π for a free phase.
DEVICE, RADIUS, CENTER, HALF_WIDTH, COS_CENTER, SIN_CENTER, COS_HALF, SIN_HALF = range(8)
SECTOR_FIELDS = 8


@compile_kernel
def transform_rows(rows: RealArray, factor: RealArray, reference: int) -> RealArray:
    """Return the responses as functions of Lᵀm: rows @ L⁻ᵀ, (2K, d).

    The problem is invariant to a common phase, so the direction that makes the response of device
    `reference` non-real is projected out.
    """
    transformed = allocate_matrix(len(rows), len(factor))
    for k in range(len(rows)):
        fill_zeros(transformed[k])
    for start in range(0, len(rows), 64):  # enough rows to overlap, and few enough to stay in cache
        for i in range(len(factor)):
            for k in range(start, min(start + 64, len(rows))):
                transformed[k, i] = (rows[k, i] - dot(factor[i], transformed[k])) / factor[i, i]
    axis = np.empty(len(factor))
    copy_values(transformed[2 * reference + 1], axis, len(axis))
    for k in range(len(rows)):
        add_scaled(axis, -dot(axis, transformed[k]) / dot(axis, axis), transformed[k])
    fill_zeros(transformed[2 * reference + 1])
    return transformed


@compile_no_alloc
def initialize_sectors(multipliers: RealArray, sectors: RealArray) -> int:
    """Add a free sector for each positive multiplier. Returns the number of rows."""
    sector_count = as_int64(0)
    for k in range(len(multipliers)):
        if multipliers[k] > 0.0:
            sector_count = set_sector(sectors, sector_count, k, 0.0, math.pi)
            sectors[sector_count - 1, RADIUS] = 1.0 / math.sqrt(multipliers[k])
    return sector_count


@compile_no_alloc
def find_sector(sectors: RealArray, sector_count: int, k: int) -> int:
    """Return the index of device k's sector, or `sector_count` if it has none."""
    for j in range(sector_count):
        if sectors[j, DEVICE] == k:
            return j
    return sector_count


@compile_no_alloc
def set_sector(
    sectors: RealArray, sector_count: int, k: int, center: float, half_width: float
) -> int:
    """Restrict device k's phase to center ± half_width. Returns the new `sector_count`.

    Only a sector with half_width ≤ π/2 gives cuts.
    """
    j = find_sector(sectors, sector_count, k)
    row = sectors[j]
    if j == sector_count:
        row[DEVICE], row[RADIUS] = k, 0.0
    row[CENTER], row[HALF_WIDTH] = center, half_width
    row[COS_CENTER], row[SIN_CENTER] = math.cos(center), math.sin(center)
    row[COS_HALF], row[SIN_HALF] = math.cos(half_width), math.sin(half_width)
    return max(sector_count, j + 1)


@compile_no_alloc
def solve_relaxed_node(
    rows: RealArray, min_response: RealArray, sectors: RealArray, table: RealArray, cutoff: float
) -> tuple[float, bool]:
    """Add violated cuts to the QP, whose existing cuts must be valid for `sectors`.

    `rows` come from `transform_rows`, and entry d + j of z belongs to row j of `sectors`. Returns a
    proven bound on the node, and whether the QP was solved before the bound reached `cutoff`.
    """
    z, d = table[qp.Z, : qp.get_variable_count(table)], rows.shape[1]
    for _ in range(20 * len(z) + 100):
        max_violation, cut = 1e-10, (-1, 0.0, 0.0, 0, 0.0, 0.0)
        for j in range(len(sectors)):
            sector = sectors[j]
            k, radius = int(sector[DEVICE]), sector[RADIUS]
            r, aux_index = min_response[k], 0
            if radius > 0.0:
                aux_index = d + j
                r = z[aux_index] * radius
                if min_response[k] - r > max_violation:
                    max_violation = min_response[k] - r
                    cut = (k, 0.0, 0.0, aux_index, radius, min_response[k])
            if sector[HALF_WIDTH] > math.pi / 2:
                continue
            re, im = dot(rows[2 * k], z), dot(rows[2 * k + 1], z)
            cos, sin = sector[COS_CENTER], sector[SIN_CENTER]
            cos_half, sin_half = sector[COS_HALF], sector[SIN_HALF]
            radial, tangential = re * cos + im * sin, im * cos - re * sin
            chord = r * cos_half - radial
            if chord > max_violation:
                rhs = 0.0 if aux_index > 0 else min_response[k] * cos_half
                max_violation, cut = chord, (k, cos, sin, aux_index, -cos_half * radius, rhs)
            edge = abs(tangential) * cos_half - radial * sin_half
            if edge > max_violation:
                signed_cos = math.copysign(cos_half, tangential)
                max_violation = edge
                cut = (
                    k,
                    sin_half * cos + signed_cos * sin,
                    sin_half * sin - signed_cos * cos,
                    0,
                    0.0,
                    0.0,
                )
        if cut[0] < 0:
            arc_excess, cut = _find_violated_arc(rows, sectors, z)
            # Tangent cuts approximate the arcs, while their violation is over 40% of the gap.
            if arc_excess <= max(0.4 * (cutoff - table[qp.Z, qp.VALUE]), 1e-13 * cutoff):
                break
        # Overshoot the cutoff slightly, so that the proven bound also exceeds it.
        if not qp.add_cut(table, rows, cut, cutoff * (1.0 + 1e-11)):
            return qp.compute_dual_bound(table, rows), False
    return qp.compute_dual_bound(table, rows), True


@compile_no_alloc
def _find_violated_arc(rows: RealArray, sectors: RealArray, z: RealArray) -> tuple[float, qp.Cut]:
    """Return Σ λ_k max(0, |x_k|² − r_k²), and the tangent cut for its largest term."""
    d = rows.shape[1]
    total, max_violation, row = 0.0, 0.0, 0
    for j in range(len(sectors)):
        k, radius = int(sectors[j, DEVICE]), sectors[j, RADIUS]
        if radius > 0.0:
            power = dot(rows[2 * k], z) ** 2 + dot(rows[2 * k + 1], z) ** 2
            excess = max(power / (radius * radius) - z[d + j] ** 2, 0.0)
            total += excess
            if excess > max_violation:
                max_violation, row = excess, j
    k = int(sectors[row, DEVICE])
    re, im = dot(rows[2 * k], z), dot(rows[2 * k + 1], z)
    norm = math.sqrt(re * re + im * im)
    return total, (k, -re / norm, -im / norm, d + row, sectors[row, RADIUS], 0.0)
