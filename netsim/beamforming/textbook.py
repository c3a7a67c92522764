"""The textbook rule for branch and bound (Lu and Liu 2017), on the same relaxation with λ = 0.

An iteration takes the node of least bound and halves the sector of its least |x_k|.
"""

import heapq
import itertools
import math
from typing import NamedTuple

import numpy as np

from netsim.beamforming import qp
from netsim.beamforming.jit import RealArray, as_int64, compile_kernel
from netsim.beamforming.linalg import copy_values, matvec
from netsim.beamforming.problem import MethodResult, Problem, SolverConfig, compute_feasible_value
from netsim.beamforming.relaxation import (
    SECTOR_FIELDS,
    set_sector,
    solve_relaxed_node,
    transform_rows,
)


class _Sector(NamedTuple):
    """One bisection, linked to the one before it."""

    device: int
    center: float
    half_width: float
    parent: _Sector | None


def solve_textbook(problem: Problem, config: SolverConfig) -> MethodResult:
    """The root is the first iteration, and each later one solves two nodes."""
    min_response, (row_count, d) = problem.min_response, problem.rows.shape
    reference = int(
        min_response.argmax()
    )  # a very strong device would barely constrain the other phases
    rows = transform_rows(problem.rows, np.eye(d), reference)
    limit = config.max_nodes or int(np.clip(2e9 // (d * d * (row_count // 2 + d)), 100, 100_000))
    # The root's beam can be orthogonal to a channel, so the first incumbent is an arbitrary one.
    best, upper = problem.to_point(np.ones(problem.dimension, complex)), math.inf
    counter = itertools.count()
    open_nodes: list[tuple[float, int, int, _Sector]] = []
    children, parent_bound, closed_bound = [_Sector(reference, 0.0, 0.0, None)], 0.0, math.inf
    history: list[tuple[float, float]] = []
    while True:
        for child in children:
            path = np.array([sector[:3] for sector in _list_ancestors(child)])
            point = np.empty(d)
            bound, value, weakest = _solve_node(rows, min_response, path, min(upper, 1e300), point)
            bound = max(bound, parent_bound)
            if value < upper:
                best, upper = point, value
            if weakest >= 0 and bound < upper:
                heapq.heappush(open_nodes, (bound, next(counter), weakest, child))
            else:
                closed_bound = min(closed_bound, bound)
        lower = min(open_nodes[0][0] if open_nodes else math.inf, closed_bound, upper)
        history.append((lower, upper))
        done = not open_nodes or upper <= lower * (1 + config.search_gap)
        if done or len(history) == limit or config.stop[0]:
            return MethodResult(problem.to_direction(best), lower, len(history), not done, history)
        parent_bound, _, k, node = heapq.heappop(open_nodes)
        device_sectors = (sector[1:3] for sector in _list_ancestors(node) if sector.device == k)
        center, half_width = next(device_sectors, (math.pi, math.pi))
        children = [
            _Sector(k, center + side * half_width / 2, half_width / 2, node) for side in (-1, 1)
        ]


def _list_ancestors(sector: _Sector | None) -> list[_Sector]:
    """Return the bisections of a node, the latest first."""
    ancestors = []
    while sector is not None:
        ancestors.append(sector)
        sector = sector.parent
    return ancestors


@compile_kernel
def _solve_node(
    rows: RealArray, min_response: RealArray, path: RealArray, cutoff: float, point: RealArray
) -> tuple[float, float, int]:
    """Solve the node whose `path` (depth, 3) lists (device, center, half_width), the latest first.

    Returns its bound, the value of its solution `point` once scaled, and the device with the
    least |x_k|, or -1 if the node reached the cutoff.
    """
    sectors, sector_count = np.empty((len(path), SECTOR_FIELDS)), as_int64(0)
    for j in range(len(path) - 1, -1, -1):
        sector_count = set_sector(sectors, sector_count, int(path[j, 0]), path[j, 1], path[j, 2])
    table = qp.allocate_table(len(point))
    qp.clear_cuts(table)
    bound, solved = solve_relaxed_node(rows, min_response, sectors[:sector_count], table, cutoff)
    if not solved:
        return bound, math.inf, -1
    copy_values(table[qp.Z], point, len(point))
    x, min_power, weakest = np.empty(len(rows)), math.inf, 0
    matvec(rows, point, x)
    for k in range(len(min_response)):
        power = (x[2 * k] ** 2 + x[2 * k + 1] ** 2) / min_response[k] ** 2
        if power < min_power:
            min_power, weakest = power, k
    return bound, compute_feasible_value(min_response, point, x), weakest
