"""The depth-first search over phase sectors. It runs in batches, so that Python sees Ctrl-C."""

import math

import numpy as np

from netsim.beamforming import qp
from netsim.beamforming.jit import RealArray, as_int64, compile_no_alloc
from netsim.beamforming.linalg import LANES, allocate_matrix, copy_values, matvec, solve_upper
from netsim.beamforming.problem import compute_feasible_value
from netsim.beamforming.relaxation import (
    CENTER,
    HALF_WIDTH,
    SECTOR_FIELDS,
    find_sector,
    initialize_sectors,
    set_sector,
    solve_relaxed_node,
    transform_rows,
)

# The entries of a tree's status, and the columns of its stack of open nodes.
_OPEN_COUNT, _NODE_COUNT, _CLOSED_BOUND = range(3)
_LEVEL, _DEVICE, _CENTER, _HALF_WIDTH, _BOUND = range(5)

_STACK_BYTES = 2**28
_MAX_DEPTH = 1000
# Half the width of the sector that a free phase is first given, around its current value.
_FIRST_HALF_WIDTH = 0.9


class SearchTree:
    """A search over all phases, for the relaxation with these multipliers and their factor L.

    The device `reference` keeps the phase 0.
    """

    def __init__(
        self,
        rows: RealArray,
        min_response: RealArray,
        multipliers: RealArray,
        factor: RealArray,
        reference: int,
    ) -> None:
        variable_count = len(factor) + int(np.count_nonzero(multipliers))
        self._problem = (transform_rows(rows, factor, reference), min_response, multipliers, factor)
        self.reference = reference
        self._table = qp.allocate_table(variable_count)
        # A level holds a parent's sectors and QP. Untouched pages use no memory.
        max_depth = min(_MAX_DEPTH, _STACK_BYTES // self._table.nbytes + 1, 30 * len(min_response))
        self._sectors = np.empty(
            (min(len(min_response), variable_count + max_depth), SECTOR_FIELDS)
        )
        self._parents = allocate_matrix(max_depth, LANES + self._sectors.size + self._table.size)
        self._open_nodes = np.empty((3 * max_depth, 5))
        self._x = np.empty(len(rows))
        self.restart(np.empty((0, 3)))

    def restart(self, root_sectors: RealArray) -> None:
        """Start a new search, within the sectors (device, center, half_width) of `root_sectors`."""
        self._root_sectors = root_sectors
        self._open_nodes[0] = -1, self.reference, 0.0, 0.0, 0.0
        self._status = np.array([1.0, 0.0, math.inf])

    def extend(self, rows: RealArray, min_response: RealArray) -> None:
        """Take `rows` and `min_response` with devices appended. All node bounds stay valid."""
        _, old_min_response, multipliers, factor = self._problem
        if len(min_response) > len(old_min_response):
            self._problem = (
                transform_rows(rows, factor, self.reference),
                min_response,
                multipliers,
                factor,
            )
            self._x = np.empty(len(rows))

    @property
    def finished(self) -> bool:
        return not self._status[_OPEN_COUNT]

    @property
    def node_count(self) -> int:
        return int(self._status[_NODE_COUNT])

    def get_lower_bound(self) -> float:
        """Return the minimum bound over all closed and open nodes."""
        open_nodes = self._open_nodes[: int(self._status[_OPEN_COUNT]), _BOUND]
        return float(open_nodes.min(initial=self._status[_CLOSED_BOUND]))

    def search(self, cutoff: float, node_count: int) -> RealArray | None:
        """Prune nodes whose bound reaches `cutoff`, until none is open or `node_count` are solved.

        Stops early, and returns its point, at a node that yields a beam of a value below `cutoff`
        or that has no device left to branch on.
        """
        point = np.empty(self._problem[0].shape[1])
        state = (self._table, self._sectors, self._parents, self._open_nodes, self._status)
        found = _search(
            *self._problem,
            self._root_sectors,
            *state,
            cutoff,
            self.node_count + node_count,
            self._x,
            point,
        )
        return point if found else None


@compile_no_alloc
def _search(
    rows: RealArray,
    min_response: RealArray,
    multipliers: RealArray,
    factor: RealArray,
    root_sectors: RealArray,
    table: RealArray,
    sectors: RealArray,
    parents: RealArray,
    open_nodes: RealArray,
    status: RealArray,
    cutoff: float,
    node_limit: int,
    x: RealArray,
    point: RealArray,
) -> bool:
    """See SearchTree.search. `table` and `sectors` are the current node; `x` is scratch."""
    z = table[qp.Z]
    loaded_level, sector_count = -1, as_int64(0)
    while status[_OPEN_COUNT] > 0 and status[_NODE_COUNT] < node_limit:
        status[_OPEN_COUNT] -= 1
        top = int(status[_OPEN_COUNT])
        node = open_nodes[top]
        level, bound, solved = int(node[_LEVEL]), node[_BOUND], False
        if bound < cutoff:
            if level < 0:
                sector_count = initialize_sectors(multipliers, sectors)
                for j in range(len(root_sectors)):
                    k, center, half_width = (
                        int(root_sectors[j, 0]),
                        root_sectors[j, 1],
                        root_sectors[j, 2],
                    )
                    sector_count = set_sector(sectors, sector_count, k, center, half_width)
                qp.clear_cuts(table)
            elif level != loaded_level:
                sector_count = _restore_node(parents[level], sectors, table)
            sector_count = set_sector(
                sectors, sector_count, int(node[_DEVICE]), node[_CENTER], node[_HALF_WIDTH]
            )
            status[_NODE_COUNT] += 1
            node_bound, solved = solve_relaxed_node(
                rows, min_response, sectors[:sector_count], table, cutoff
            )
            bound = max(bound, node_bound)
        loaded_level = -1
        if not solved or bound >= cutoff:
            status[_CLOSED_BOUND] = min(status[_CLOSED_BOUND], bound)
            continue

        matvec(rows, z[: len(point)], x)
        k, center, half_width = _choose_branch(min_response, x, sectors[:sector_count])
        level = int(open_nodes[top - 1, _LEVEL]) + 1 if top > 0 else 0
        if k < 0 or level == len(parents) or sector_count == len(sectors) < len(min_response):
            # No device to branch on, or the stack is full: the gap may stay open.
            status[_CLOSED_BOUND] = min(status[_CLOSED_BOUND], bound)
        else:
            _save_node(sectors[:sector_count], table, parents[level])
            loaded_level = level
            children = open_nodes[top : top + 3]
            count = split_sector(
                center, half_width, math.atan2(x[2 * k + 1], x[2 * k]), children[:, _CENTER:]
            )
            for j in range(count):
                children[j, _LEVEL], children[j, _DEVICE], children[j, _BOUND] = level, k, bound
            status[_OPEN_COUNT] += count

        # Skip the feasibility check if scaling for device k alone exceeds the cutoff.
        if k < 0 or bound * min_response[k] ** 2 < 1.1 * cutoff * (
            x[2 * k] ** 2 + x[2 * k + 1] ** 2
        ):
            solve_upper(factor, z, point)
            if k < 0 or compute_feasible_value(min_response, point, x) < cutoff:
                return True
    return False


@compile_no_alloc
def _choose_branch(
    min_response: RealArray, x: RealArray, sectors: RealArray
) -> tuple[int, float, float]:
    """Return the device to branch on, or -1 if `x` is feasible, and its sector.

    It has the largest violation. A free phase is discounted, since it takes three child nodes.
    """
    best, chosen = 0.0, (-1, 0.0, 0.0)
    for k in range(len(min_response)):
        power = x[2 * k] ** 2 + x[2 * k + 1] ** 2
        if power >= min_response[k] ** 2:
            continue
        violation = min_response[k] - math.sqrt(power)
        if violation <= max(best, 1e-9):
            continue
        j = find_sector(sectors, len(sectors), k)
        center, half_width = (
            (sectors[j, CENTER], sectors[j, HALF_WIDTH]) if j < len(sectors) else (0.0, math.pi)
        )
        score = violation * 0.4 if half_width > math.pi / 2 else violation
        if score > best and half_width > 1e-7:
            best, chosen = score, (k, center, half_width)
    return chosen


@compile_no_alloc
def split_sector(center: float, half_width: float, phase: float, children: RealArray) -> int:
    """Partition the sector into `children`, each a row (center, half_width). Returns their count.

    The last child contains `phase`, that of the relaxed solution, and is searched first.
    """
    if half_width > math.pi / 2:
        outer_half_width = (math.pi - _FIRST_HALF_WIDTH) / 2
        children[0, 0] = phase + _FIRST_HALF_WIDTH + outer_half_width
        children[0, 1] = outer_half_width
        children[1, 0] = phase - _FIRST_HALF_WIDTH - outer_half_width
        children[1, 1] = outer_half_width
        children[2, 0], children[2, 1] = phase, _FIRST_HALF_WIDTH
        return 3
    offset = (phase - center + math.pi) % (2 * math.pi) - math.pi
    cut = min(abs(offset), half_width) / 2  # halfway from the center to the phase
    side = math.copysign(1.0, offset)
    children[0, 0], children[0, 1] = center + side * (cut - half_width) / 2, (half_width + cut) / 2
    children[1, 0], children[1, 1] = center + side * (cut + half_width) / 2, (half_width - cut) / 2
    return 2


@compile_no_alloc
def _save_node(sectors: RealArray, table: RealArray, parent: RealArray) -> None:
    used = table[qp.Z : qp.FIRST_CUT + int(table[qp.Z, qp.COUNT])]
    parent[0], parent[1] = len(sectors), used.size
    copy_values(sectors, parent[LANES:], sectors.size)
    copy_values(used, parent[LANES + sectors.size :], used.size)


@compile_no_alloc
def _restore_node(parent: RealArray, sectors: RealArray, table: RealArray) -> int:
    """Returns the number of rows of `sectors` in use."""
    sector_count = int(parent[0])
    copy_values(parent[LANES:], sectors, sector_count * SECTOR_FIELDS)
    copy_values(parent[LANES + sector_count * SECTOR_FIELDS :], table[qp.Z :], int(parent[1]))
    return sector_count
