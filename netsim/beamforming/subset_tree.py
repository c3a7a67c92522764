"""The depth-first search for a subset of devices larger than the best known one.

A node has a set S of members, multipliers λ on S with Z = I − Σ λ_k u_k u_kᴴ positive definite, and
a list of candidates. Z − u_j u_jᴴ / (u_jᴴZ⁻¹u_j) is positive semidefinite, so serving S and device
j needs ‖m‖² ≥ Σ λ_k b_k² + b_j² / (u_jᴴZ⁻¹u_j). A candidate whose bound exceeds the limit is
removed, and a node with too few candidates is pruned. The caller decides the remaining subsets.
"""

import numpy as np
from numpy.typing import NDArray

from netsim.beamforming import dual
from netsim.beamforming.jit import RealArray, compile_kernel
from netsim.beamforming.linalg import allocate_matrix, copy_values, dot, solve_lower

IndexArray = NDArray[np.intp]

# The entries of the status, and the columns of a level's range in its list of candidates.
_DEPTH, _NODE_COUNT = range(2)
_NEXT, _END = range(2)

# The duality gap that a node's barrier leaves, as a fraction of the limit, and its ascent sweeps.
# A smaller barrier gives weaker bounds, since a few sweeps do not converge with it.
_BARRIER_GAP, _SWEEP_COUNT = 0.2, 4


class SubsetTree:
    """A search over the subsets that a beam with ‖m‖² ≤ `max_value` may serve.

    Every device must be feasible alone. Level i of each array belongs to the node with i members.
    """

    def __init__(self, rows: RealArray, min_response: RealArray, max_value: float) -> None:
        device_count, d = len(min_response), rows.shape[1]
        self._problem = rows, min_response, max_value * (1 + 1e-9)
        self._barrier = _BARRIER_GAP * max_value / (d / 2)
        self._members = np.empty(device_count, np.intp)
        self._multipliers = np.zeros((device_count + 1, device_count))
        self._inverses = np.empty((device_count + 1, d, d))
        self._inverses[0] = np.eye(d)
        self._candidates = np.empty((device_count + 1, device_count), np.intp)
        self._candidates[0] = np.argsort(-min_response, kind="stable")
        self._ranges = np.zeros((device_count + 1, 2), np.intp)
        self._ranges[0, _END] = device_count
        self._status = np.zeros(2, np.intp)

    @property
    def finished(self) -> bool:
        return bool(self._status[_DEPTH] < 0)

    @property
    def node_count(self) -> int:
        return int(self._status[_NODE_COUNT])

    def get_upper_bound(self) -> int:
        """Return the size of the largest subset that is still open."""
        ranges = self._ranges[: self._status[_DEPTH] + 1]
        sizes = np.arange(len(ranges)) + ranges[:, _END] - ranges[:, _NEXT]
        return int(sizes.max(initial=0))

    def find_subset(self, size: int, node_count: int) -> IndexArray | None:
        """Advance to the next subset of `size` that no bound excludes, within `node_count` nodes.

        The caller then calls `prune`, or asks for a larger size.
        """
        parameters = (*self._problem, self._barrier, _SWEEP_COUNT)
        state = (self._members, self._multipliers, self._inverses, self._candidates, self._ranges)
        if _search(*parameters, *state, self._status, size, self.node_count + node_count):
            return np.sort(self._members[:size])
        return None

    def prune(self) -> int:
        """Discard the current node's subtree. Returns the size of the largest subset in it."""
        depth = int(self._status[_DEPTH])
        self._status[_DEPTH] -= 1
        return depth + int(self._ranges[depth, _END])


@compile_kernel
def _search(
    rows: RealArray,
    min_response: RealArray,
    max_value: float,
    barrier: float,
    sweep_count: int,
    members: IndexArray,
    multipliers: RealArray,
    inverses: RealArray,
    candidates: IndexArray,
    ranges: IndexArray,
    status: IndexArray,
    size: int,
    node_limit: int,
) -> bool:
    """See SubsetTree.find_subset."""
    d = rows.shape[1]
    member_rows, member_response = allocate_matrix(len(rows), d), np.empty(len(members))
    bounds, image, no_inverse_snr = np.empty(len(members)), np.empty(d), np.empty(0)
    copied_count = 0
    while status[_DEPTH] >= 0 and status[_NODE_COUNT] < node_limit:
        depth = status[_DEPTH]
        first, end = ranges[depth, _NEXT], ranges[depth, _END]
        if depth + end - first < size:
            status[_DEPTH] -= 1
            continue
        status[_NODE_COUNT] += 1
        ranges[depth, _NEXT] += 1
        members[depth], count = candidates[depth, first], depth + 1
        for i in range(min(copied_count, depth), count):
            copy_values(rows[2 * members[i] :], member_rows[2 * i :], 2 * d)
            member_response[i] = min_response[members[i]]
        copied_count = count

        weights = multipliers[count, :count]
        for i in range(depth):
            weights[i] = multipliers[depth, i]
        weights[depth] = 0.0
        copy_values(inverses[depth], inverses[count], d * d)
        node_rows, node_response = member_rows[: 2 * count], member_response[:count]
        dual.run_coordinate_ascent(
            node_rows,
            node_response,
            no_inverse_snr,
            weights,
            inverses[count],
            barrier,
            sweep_count,
        )
        # A leaf that is not pruned costs the caller far more than these sweeps.
        for halving_count in range(1, 5 if count == size else 0):
            dual.run_coordinate_ascent(
                node_rows,
                node_response,
                no_inverse_snr,
                weights,
                inverses[count],
                barrier / 2**halving_count,
                2 * sweep_count,
            )
        # The ascent's inverse accumulates rounding, so the bounds use a new factorization.
        factor, is_definite = dual.factorize_slack(node_rows, weights, 1.0)
        bound = 0.0
        for i in range(count if is_definite else 0):
            bound += weights[i] * node_response[i] ** 2
        if bound > max_value:
            continue

        # Sort by decreasing bound: branching on the hardest device prunes soonest.
        kept_count = 0
        for k in candidates[depth, first + 1 : end]:
            solve_lower(factor, rows[2 * k], image)
            new_bound = bound + min_response[k] ** 2 / dot(image, image) if is_definite else 0.0
            if new_bound > max_value:
                continue
            i = kept_count
            while i > 0 and bounds[i - 1] < new_bound:
                bounds[i], candidates[count, i] = bounds[i - 1], candidates[count, i - 1]
                i -= 1
            bounds[i], candidates[count, i] = new_bound, k
            kept_count += 1
        ranges[count, _NEXT], ranges[count, _END] = 0, kept_count
        status[_DEPTH] = count
        if count == size:
            return True
    return False
