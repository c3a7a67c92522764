"""Device selection: the most devices with |h_kᴴm| ≥ 1 under the limit ‖m‖² ≤ max_value."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from netsim.beamforming import sca
from netsim.beamforming import selection_heuristics as heuristics
from netsim.beamforming.bnb import compare_with_threshold
from netsim.beamforming.jit import ComplexArray, RealArray
from netsim.beamforming.problem import Problem, SolverConfig, make_feasible, normalize_problem
from netsim.beamforming.subset_tree import IndexArray, SubsetTree
from netsim.beamforming.validation import (
    create_config,
    validate_channels,
    validate_finite,
    validate_option,
)

# A subset whose optimum equals `max_value` is selected, whatever the rounding.
_TOLERANCE = 5e-10
_START_COUNT = 12
# The default node limit is higher up to _MAX_EXACT_DEVICES, so that the search finishes.
_MAX_EXACT_DEVICES, _EXACT_NODE_LIMIT, _NODE_LIMIT = 12, 5_000_000, 2_500
# A larger tree would take memory in K², and could not finish.
_MAX_TREE_DEVICES = 256
# The nodes that one exact feasibility check is charged, besides those of its own tree.
_CHECK_NODES = 30


@dataclass(frozen=True, eq=False)
class Selection:
    """A subset of the devices, a beam that serves it, and a proven bound on its size.

    Attributes:
        devices: The selected row indices, in increasing order. There may be none.
        m: A complex beam (N,) with min |h_kᴴm| = 1 over `devices`, or zeros if there are none.
            `solve(h[devices])` may find one of smaller norm.
        value: ‖m‖², at most max_value · (1 + 1e-9).
        upper_bound: No beam within `max_value` serves more devices than this.
        certified: Whether len(devices) == upper_bound.
        nodes: The node count of the search.
    """

    devices: IndexArray
    m: ComplexArray
    value: float
    upper_bound: int
    certified: bool
    nodes: int


def select_devices(h: ArrayLike, max_value: float, *, max_nodes: int | None = None) -> IndexArray:
    """Return the sorted indices of as many devices as a beam with ‖m‖² ≤ `max_value` serves.

    `solve_selection` takes the same arguments, and also reports whether the answer is proved.
    """
    return solve_selection(h, max_value, max_nodes=max_nodes).devices


def solve_selection(h: ArrayLike, max_value: float, *, max_nodes: int | None = None) -> Selection:
    """Maximize the number of devices with |h_kᴴm| ≥ 1, subject to ‖m‖² ≤ `max_value`.

    Args:
        h: Complex channels (K, N), in linear amplitude. Row k is h_k, and may be zero. For weights
            φ_k and power limits P_k, pass the rows √P_k h_k / φ_k.
        max_value: The limit on ‖m‖², in the inverse units of ‖h_k‖².
        max_nodes: The node limit. Default: 5,000,000 for up to 12 devices, and else 2,500.

    Returns:
        The largest subset found, and whether it is proved to be the largest.

    Raises:
        InputError: An argument has an invalid shape or value.
    """
    channels, config = validate_channels(h), create_config(1e-8, max_nodes)
    validate_finite("h", channels)
    validate_option("max_value", max_value)
    limit = max_value * (1 + _TOLERANCE)
    with np.errstate(over="ignore", invalid="ignore"):
        eligible = np.flatnonzero(np.square(channels.view(np.float64)).sum(axis=1) * limit >= 1)
    if not len(eligible):
        return Selection(eligible, np.zeros(channels.shape[1], complex), 0.0, 0, True, 1)
    problem = normalize_problem(channels[eligible])
    # Any generic direction serves all devices at the cap, which keeps the margins finite.
    search = _Search(problem, min(limit * problem.scale**2, 1e60), config)
    search.run_multistart()
    search.search_subsets()
    devices = eligible[heuristics.compute_margins(*search.arrays, search.incumbent) >= 1]
    m, value, _, _ = make_feasible(channels[devices], problem.to_direction(search.incumbent))
    is_certified = len(devices) == search.upper_bound
    return Selection(devices, m, value, search.upper_bound, is_certified, search.node_count)


class _Search:
    """The best beam, the number of devices that it serves, and an upper bound on that number."""

    def __init__(self, problem: Problem, max_value: float, config: SolverConfig) -> None:
        self.problem, self.max_value, self.config = problem, max_value, config
        self.arrays = problem.rows, problem.min_response, max_value
        self.upper_bound, self.node_count = len(problem.min_response), 1
        self.incumbent = problem.rows[2 * problem.min_response.argmin()].copy()
        self.served_count = heuristics.count_served(*self.arrays, self.incumbent)

    def update_incumbent(self, point: RealArray) -> None:
        """Extend the set that `point` serves, and keep it if it is the largest."""
        heuristics.add_devices(*self.arrays, point)
        count = heuristics.count_served(*self.arrays, point)
        if count > self.served_count:
            self.incumbent, self.served_count = point, count

    def run_multistart(self) -> None:
        """Start from greedy removal, then from strong channels, then from random directions."""
        problem, rng = self.problem, np.random.default_rng(0)
        point = sca.compute_principal_direction(problem.rows, problem.min_response)
        heuristics.remove_devices(*self.arrays, point)
        self.update_incumbent(point)
        strongest = np.argsort(problem.min_response)[: _START_COUNT // 2]
        draws = rng.standard_normal((_START_COUNT - len(strongest), 2 * problem.dimension))
        starts = [point.copy(), *problem.rows[2 * strongest]]
        for start in starts + [problem.to_point(draw) for draw in draws.view(np.complex128)]:
            if self.served_count == self.upper_bound:
                return
            heuristics.maximize_smooth_count(*self.arrays, start)
            self.update_incumbent(start)

    def search_subsets(self) -> None:
        """Decide every larger subset that the tree's bounds leave, up to the node limit."""
        device_count = len(self.problem.min_response)
        if self.served_count == device_count or device_count > _MAX_TREE_DEVICES:
            return
        default_limit = _EXACT_NODE_LIMIT if device_count <= _MAX_EXACT_DEVICES else _NODE_LIMIT
        node_limit = self.config.max_nodes or default_limit
        tree, undecided_size = SubsetTree(*self.arrays), 0
        while not tree.finished and self.node_count < node_limit:
            previous_count = tree.node_count
            batch = min(node_limit - self.node_count, 2000)  # so that Python sees Ctrl-C
            subset = tree.find_subset(self.served_count + 1, batch)
            self.node_count += tree.node_count - previous_count
            if subset is None:
                continue
            is_infeasible = self._check_subset(subset, max(node_limit - self.node_count, 1))
            if self.served_count < len(subset):
                max_size = tree.prune()
                undecided_size = max(undecided_size, 0 if is_infeasible else max_size)
        self.upper_bound = max(self.served_count, undecided_size, tree.get_upper_bound())

    def _check_subset(self, subset: IndexArray, max_nodes: int) -> bool:
        """Update the incumbent if `subset` is feasible. Returns whether it is proved not to be."""
        problem = self.problem
        subproblem = normalize_problem(
            problem.get_unit_rows()[subset] / problem.min_response[subset, None]
        )
        threshold = self.max_value * subproblem.scale**2
        config = self.config._replace(max_nodes=max_nodes)
        result = compare_with_threshold(subproblem, config, threshold)
        self.node_count += _CHECK_NODES + result.nodes
        if result.lower_bound * (1 + _TOLERANCE / 2) > threshold:
            return True
        self.update_incumbent(problem.to_point(result.direction))
        return False
