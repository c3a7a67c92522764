"""A search over phase sectors in which every node has its own multipliers.

Its bounds are stronger than those of `SearchTree`, whose multipliers are the root's. But its ascent
cannot close a small gap, so a node that would split a narrow sector goes to a `SearchTree`.
"""

import math

import numpy as np

from netsim.beamforming import local_dual
from netsim.beamforming.jit import RealArray, compile_no_alloc
from netsim.beamforming.linalg import allocate_matrix, copy_values, pad_length
from netsim.beamforming.local_dual import (
    COS_CENTER,
    COS_HALF,
    LAMBDA,
    SIN_CENTER,
    SIN_HALF,
    TERM_FIELDS,
)
from netsim.beamforming.tree import SearchTree, split_sector

# The entries of the status, and the columns of the stack of open nodes. _ESTIMATE is the parent's
# bound, which is not proven.
_OPEN_COUNT, _NODE_COUNT, _CLOSED_BOUND = range(3)
_LEVEL, _DEVICE, _CENTER, _HALF_WIDTH, _ESTIMATE = range(5)

_MAX_DEPTH = 100
_MIN_HALF_WIDTH = 0.2
# n · barrier, as multiples of the node's gap and of the cutoff. The ascent converges in a few
# sweeps only if the barrier is about as large as the gap.
_BARRIER_PER_GAP, _MIN_BARRIER = 1.3, 0.004


class DualTree:
    """A search with the interface of `SearchTree`. `subtree` is an unused tree for the problem."""

    def __init__(
        self, rows: RealArray, min_response: RealArray, n: int, subtree: SearchTree
    ) -> None:
        device_count, half = len(min_response), pad_length(n)
        units = allocate_matrix(device_count, 2 * half)
        units[:] = 0.0
        units[:, :n], units[:, half : half + n] = rows[::2, : 2 * n : 2], rows[::2, 1 : 2 * n : 2]
        self._units, self._min_response = units, min_response
        # Level 0 is the state before the root, and the last level is scratch.
        level_count = _MAX_DEPTH + 2
        self._states = allocate_matrix(level_count, (n + 1) * 2 * half).reshape(-1, n + 1, 2 * half)
        self._terms = np.empty((level_count, device_count, TERM_FIELDS))
        local_dual.reset_state(self._states[0])
        self._terms[0], self._terms[0, :, COS_HALF] = 0.0, -1.0
        self._open_nodes = np.empty((3 * _MAX_DEPTH, 5))
        self._open_nodes[0] = 1, subtree.reference, 0.0, 0.0, 0.0
        self._image = np.empty(2 * half)
        self._status = np.array([1.0, 0.0, math.inf])
        self._subtree, self._device_count = subtree, device_count
        self._subtree_level = 0  # of the node that `subtree` is searching, or 0 for none

    def extend(self, rows: RealArray, min_response: RealArray) -> None:
        """Take `rows` and `min_response` with devices appended. Only subtrees branch on these."""
        self._subtree.extend(rows, min_response)
        self._device_count = len(min_response)

    @property
    def finished(self) -> bool:
        return not (self._status[_OPEN_COUNT] or self._subtree_level)

    @property
    def node_count(self) -> int:
        return int(self._status[_NODE_COUNT])

    def get_lower_bound(self) -> float:
        """Return the minimum bound over all nodes. An open node has no proven bound."""
        return float(self._status[_CLOSED_BOUND]) if self.finished else 0.0

    def search(self, cutoff: float, node_count: int) -> RealArray | None:
        """See SearchTree.search."""
        subtree = self._subtree
        if not self._subtree_level:
            state = (self._states, self._terms, self._open_nodes, self._status, self._image)
            limit = self.node_count + node_count
            if level := _search(self._units, self._min_response, *state, cutoff, limit):
                self._start_subtree(level, cutoff)
            return None
        if not subtree.finished:
            previous_count = subtree.node_count
            point = subtree.search(cutoff, node_count)
            self._status[_NODE_COUNT] += subtree.node_count - previous_count
            return point
        bound = subtree.get_lower_bound()
        if bound < cutoff and self._subtree_inputs != (cutoff, self._device_count):
            # Nodes closed for a worse beam or a smaller working set have left a gap.
            self._start_subtree(self._subtree_level, cutoff)
        else:
            self._status[_CLOSED_BOUND] = min(self._status[_CLOSED_BOUND], bound)
            self._subtree_level = 0
        return None

    def _start_subtree(self, level: int, cutoff: float) -> None:
        terms = self._terms[level]
        devices = np.flatnonzero(terms[:, COS_HALF] > 0)
        angles = np.arctan2(terms[devices, SIN_CENTER::2], terms[devices, COS_CENTER::2])
        self._subtree.restart(np.column_stack([devices, angles]))
        self._subtree_level, self._subtree_inputs = level, (cutoff, self._device_count)


@compile_no_alloc
def _search(
    units: RealArray,
    min_response: RealArray,
    states: RealArray,
    all_terms: RealArray,
    open_nodes: RealArray,
    status: RealArray,
    image: RealArray,
    cutoff: float,
    node_limit: int,
) -> int:
    """Solve nodes up to `node_limit`. Returns the level of a node that needs a subtree, or 0."""
    n, target = states.shape[1] - 1, cutoff * (1.0 + 1e-7)
    while status[_OPEN_COUNT] > 0 and status[_NODE_COUNT] < node_limit:
        status[_OPEN_COUNT] -= 1
        status[_NODE_COUNT] += 1
        top = int(status[_OPEN_COUNT])
        node = open_nodes[top]
        level, k, estimate = int(node[_LEVEL]), int(node[_DEVICE]), node[_ESTIMATE]
        state, terms = states[level], all_terms[level]
        copy_values(states[level - 1], state, state.size)
        copy_values(all_terms[level - 1], terms, terms.size)
        terms[k, COS_CENTER], terms[k, SIN_CENTER] = (
            math.cos(node[_CENTER]),
            math.sin(node[_CENTER]),
        )
        terms[k, COS_HALF] = math.cos(node[_HALF_WIDTH])
        terms[k, SIN_HALF] = math.sin(node[_HALF_WIDTH])

        best_estimate = estimate
        for sweep in range(40 if level == 1 else 10):
            gap = max(target - best_estimate, 0.0) * (0.2 if level == 1 else 1.0)
            barrier = (_BARRIER_PER_GAP * gap + _MIN_BARRIER * cutoff) / n
            gain = local_dual.run_sweep(
                units, min_response, state, terms, k, barrier, target - estimate, image
            )
            estimate += gain
            best_estimate = max(best_estimate, estimate)
            has_stalled = level > 1 and sweep > 0 and gain < 0.04 * (target - estimate)
            if estimate >= target or has_stalled:
                break
        if not estimate < target:
            bound = local_dual.compute_proven_bound(units, min_response, terms, states[-1], image)
            if not bound >= cutoff:
                return level
            status[_CLOSED_BOUND] = min(status[_CLOSED_BOUND], bound)
            continue

        k, center, half_width, phase = _choose_branch(units, min_response, state, terms)
        if k < 0 or half_width < _MIN_HALF_WIDTH or level == _MAX_DEPTH:
            return level
        children = open_nodes[top : top + 3]
        count = split_sector(center, half_width, phase, children[:, _CENTER:])
        for j in range(count):
            children[j, _LEVEL], children[j, _DEVICE] = level + 1, k
            children[j, _ESTIMATE] = estimate
        status[_OPEN_COUNT] += count
    return 0


@compile_no_alloc
def _choose_branch(
    units: RealArray, min_response: RealArray, state: RealArray, terms: RealArray
) -> tuple[int, float, float, float]:
    """Return the device to branch on or -1, its sector's center and half width, and its phase.

    The score is the mean's violation, weighted by the multiplier that it takes to cover it.
    """
    best_score, k = 0.0, -1
    for j in range(len(min_response)):
        re, im = local_dual.compute_response(units, j, state)
        if re * re + im * im < min_response[j] ** 2:
            violation = min_response[j] - math.sqrt(re * re + im * im)
            score = violation * (terms[j, LAMBDA] + 0.14) ** 0.7
            if terms[j, COS_HALF] < 0.0:
                score *= 0.4  # a free phase takes three child nodes
            if score > best_score:
                best_score, k = score, j
    if k < 0:
        return k, 0.0, 0.0, 0.0
    re, im = local_dual.compute_response(units, k, state)
    center = math.atan2(terms[k, SIN_CENTER], terms[k, COS_CENTER])
    return k, center, math.atan2(terms[k, SIN_HALF], terms[k, COS_HALF]), math.atan2(im, re)
