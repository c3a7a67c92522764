"""Branch and bound: a local optimum, a proof from its multipliers if possible, or a search."""

import math
from collections.abc import Callable

import numpy as np

from netsim.beamforming import dual, sca
from netsim.beamforming.baselines import DEFAULT_DRAW_COUNT, round_relaxation
from netsim.beamforming.dual_tree import DualTree
from netsim.beamforming.jit import RealArray, compile_kernel
from netsim.beamforming.linalg import add_scaled, dot, solve_upper
from netsim.beamforming.problem import MethodResult, Problem, SolverConfig
from netsim.beamforming.tree import SearchTree
from netsim.beamforming.working_set import WorkingSet

# The default limit. A unit of work is about a microsecond of one core, but is only ever counted.
_WORK_LIMIT = 4e6
# The node limit of the first tree, which uses coarse multipliers.
_FIRST_TREE_NODES = 30_000
# With more variables than this, a tree would only cost memory.
_MAX_QP_VARIABLES = 768
# Where `DualTree` was measured to be faster: the relative gap, n, and the devices per dimension.
_MIN_DUAL_TREE_GAP, _DUAL_TREE_DIMENSIONS, _DUAL_TREE_LOADS = 0.4, (6, 12), (2, 9)


def solve_branch_and_bound(
    problem: Problem, config: SolverConfig, barrier_scale: float = 1.0
) -> MethodResult:
    """Return the optimum with its certificate, or the best beam and bound at the node limit.

    `barrier_scale` < 1 makes the multipliers more accurate, for a problem with a very small gap.
    """
    search = _Search(problem, config, barrier_scale=barrier_scale)
    if not search.is_done:
        search.run(config.max_nodes)
    if not search.is_done and config.max_nodes is None:
        # An unfinished search may have missed the local optimum of sdr-sca, so try its start.
        search.update_incumbent(
            problem.to_point(round_relaxation(problem, config.seed, DEFAULT_DRAW_COUNT, "auto")[0])
        )
    return search.get_result(problem)


def compare_with_threshold(
    problem: Problem, config: SolverConfig, threshold: float
) -> MethodResult:
    """Search only until a beam's value is at most `threshold`, or the lower bound reaches it."""
    search = _Search(problem, config, threshold)
    if not search.is_done:
        search.run(config.max_nodes)
    return search.get_result(problem)


class _Search:
    """The current bounds, and the steps that tighten them. The root is the first node."""

    def __init__(
        self,
        problem: Problem,
        config: SolverConfig,
        threshold: float | None = None,
        barrier_scale: float = 1.0,
    ) -> None:
        self.threshold, self.dimension = threshold, problem.dimension
        self.barrier_scale = barrier_scale
        self.working_set = WorkingSet(problem.rows, problem.min_response)
        self.rows, self.min_response = self.working_set.rows, self.working_set.min_response
        self.stop = config.stop
        self.gap, self.max_steps = config.search_gap, sca.get_max_steps(problem.rows)
        self.lower_bound = 1.0
        self.upper_bound = math.inf
        self.cutoff = math.inf
        self.is_proved = False
        self.node_count = 1
        self.history: list[tuple[float, float]] | None = [] if config.history else None
        self.incumbent = sca.compute_principal_direction(problem.rows, problem.min_response)
        self.update_incumbent(self.incumbent)

    @property
    def is_done(self) -> bool:
        return self.is_proved or self.stop[0] or self.upper_bound <= (self.threshold or 0.0)

    def get_result(self, problem: Problem) -> MethodResult:
        direction, hit_limit = problem.to_direction(self.incumbent), not self.is_proved
        return MethodResult(direction, self.lower_bound, self.node_count, hit_limit, self.history)

    @property
    def node_work(self) -> float:
        return 1 + self.variable_count**3 / 5e4 + self.rows.size / 5e3

    @property
    def start_work(self) -> float:
        row_count, d = self.rows.shape
        return 10 + d * d * (d + row_count / 8) / 150

    def prefers_dual_tree(self, target: float) -> bool:
        """Whether it pays to optimize the multipliers in every node, to prove `target`."""
        n, device_count = self.dimension, len(self.min_response)
        return (
            target > self.lower_bound * (1 + _MIN_DUAL_TREE_GAP)
            and _DUAL_TREE_DIMENSIONS[0] <= n <= _DUAL_TREE_DIMENSIONS[1]
            and _DUAL_TREE_LOADS[0] <= device_count / n <= _DUAL_TREE_LOADS[1]
        )

    def run(self, max_nodes: int | None) -> None:
        """Tighten the bounds until the gap closes or the node limit is reached."""

        def get_limit() -> int:
            # The default falls as the working set grows, since each node then costs more.
            return max_nodes or int(_WORK_LIMIT / self.node_work)

        self.ascent = dual.DualAscent(self.rows, self.min_response, barrier=0.2 * self.upper_bound)
        self.start_count = 0
        # Most trees are too small to justify accurate multipliers or many starts.
        self.improve_dual_bound(0.04, sweep_count=12)
        if (max_nodes or _WORK_LIMIT / self.node_work) >= 10 * _FIRST_TREE_NODES:
            self.run_multistart(int(150 * min(self.upper_bound / self.lower_bound - 1.04, 0.2)))
            if not self.prefers_dual_tree(self.cutoff):
                self.search_tree(math.inf, lambda: _FIRST_TREE_NODES)
        if self.is_done:
            return
        self.improve_dual_bound(0.005, sweep_count=40)
        self.run_multistart(40)
        if self.search_tree(math.inf, lambda: get_limit() - get_limit() // 4):
            return
        self.run_multistart(int(get_limit() * self.node_work / self.start_work / 4))
        # A truncated depth-first search proves little. Searches with lower targets can finish.
        stride = (self.cutoff - self.lower_bound) / 32
        for _ in range(32):
            target = self.lower_bound + stride
            if not self.search_tree(target, get_limit) or self.lower_bound < target - stride / 2:
                return

    def update_lower_bound(self, bound: float) -> None:
        """Merge a proven lower bound, and record both bounds in the history."""
        self.lower_bound = max(self.lower_bound, bound)
        self.is_proved = self.lower_bound * (1 + 5e-4 * min(self.gap, 1e-3)) >= self.cutoff
        if self.history is not None:
            self.history[self.node_count - 1 :] = [
                (min(self.lower_bound, self.upper_bound), self.upper_bound)
            ]

    def update_incumbent(self, point: RealArray) -> None:
        """Descend from `point`. A new best beam may be proved optimal by its own multipliers."""
        tolerance = min(sca.TOLERANCE, self.gap / 50)
        self.add_violated(point)
        while True:
            local_multipliers = np.empty(len(self.min_response))
            value, _ = sca.run_descent(
                self.rows, self.min_response, point, local_multipliers, tolerance, self.max_steps
            )
            if not value < self.upper_bound:
                return
            if not self.add_violated(point):
                break
        self.incumbent, self.local_multipliers = point, local_multipliers
        self.upper_bound = value
        self.cutoff = self.threshold or value / (1 + self.gap)
        is_proved = dual.proves_bound(self.rows, self.min_response, local_multipliers, self.cutoff)
        self.update_lower_bound(self.cutoff if is_proved else 0.0)

    def add_violated(self, point: RealArray) -> bool:
        """Extend the working set with devices that `point` violates. Returns whether it grew."""
        if not self.working_set.add_violated(point):
            return False
        self.rows, self.min_response = self.working_set.rows, self.working_set.min_response
        return True

    def improve_dual_bound(self, relative_gap: float, sweep_count: int) -> None:
        """Move the multipliers to within about `relative_gap` of the semidefinite relaxation's."""
        ascent, (row_count, d) = self.ascent, self.rows.shape
        ascent.extend(self.rows, self.min_response)
        sweep_count = min(sweep_count, max(int(2000 * _WORK_LIMIT / (row_count * d * d)), 4))
        final_barrier = self.barrier_scale * relative_gap * self.upper_bound / (d / 2)
        while ascent.barrier > final_barrier and not self.is_done:
            ascent.advance(max(ascent.barrier / 2, final_barrier), sweep_count)
        # The ascent's inverse accumulates rounding, so the bound uses a new factorization.
        if dual.factorize_slack(self.rows, ascent.multipliers, 1.0)[1]:
            self.update_lower_bound(float(ascent.multipliers @ self.min_response**2))
        self.multipliers, self.factor = dual.sparsify_multipliers(
            self.rows, self.min_response, ascent.multipliers, self.upper_bound
        )
        self.variable_count = d + int(np.count_nonzero(self.multipliers))

    def run_multistart(self, start_count: int) -> None:
        """Look for a better beam by short descents from random starts."""
        for index in range(start_count):
            if self.is_done or index >= int(_WORK_LIMIT / 2 / self.start_work):
                return
            local_multipliers = np.empty(len(self.min_response))
            self.start_count += 1
            point = _draw_start(self.factor, self.incumbent, self.start_count)
            value, _ = sca.run_descent(
                self.rows, self.min_response, point, local_multipliers, 3e-3, self.max_steps
            )
            # A short descent ends a little above its minimum. Later starts allow for that.
            if value < self.upper_bound * (1.0 if self.start_count < 40 else 1.01):
                self.update_incumbent(point)

    def search_tree(self, target: float, get_node_limit: Callable[[], int]) -> bool:
        """Search a new tree, to prove `target` or the cutoff, up to `get_node_limit()` nodes.

        Returns whether the tree was finished.
        """
        if (
            self.is_done
            or self.node_count >= get_node_limit()
            or self.variable_count > _MAX_QP_VARIABLES
        ):
            return False
        # The device with the largest multiplier constrains the other phases most.
        multipliers = self.local_multipliers
        reference = int((multipliers * self.min_response[: len(multipliers)] ** 2).argmax())
        subtree = SearchTree(self.rows, self.min_response, self.multipliers, self.factor, reference)
        tree: SearchTree | DualTree = subtree
        if self.prefers_dual_tree(min(target, self.cutoff)):
            tree = DualTree(self.rows, self.min_response, self.dimension, subtree)
        batch_size = 500
        initial_node_count = self.node_count
        start = (self.upper_bound, len(self.min_response))
        while not (tree.finished or self.is_done) and self.node_count < get_node_limit():
            tree.extend(self.rows, self.min_response)
            batch = min(
                batch_size - tree.node_count % batch_size, get_node_limit() - self.node_count
            )
            point = tree.search(min(target, self.cutoff), 1 if self.history else batch)
            self.node_count = initial_node_count + tree.node_count
            self.update_lower_bound(tree.get_lower_bound())
            if point is not None:
                self.update_incumbent(point)
            if tree.node_count % batch_size == 0:
                self.run_multistart(2)
        has_changed = (self.upper_bound, len(self.min_response)) != start
        if tree.finished and has_changed and not self.is_done and self.lower_bound < target:
            # Nodes closed for a worse beam or a smaller working set may have left a gap.
            return self.search_tree(target, get_node_limit)
        return tree.finished


@compile_kernel
def _draw_start(factor: RealArray, incumbent: RealArray, index: int) -> RealArray:
    """Draw a point with covariance Z⁻¹, plus a multiple of `incumbent` chosen by `index`."""
    point = np.empty(len(incumbent))
    for i in range(len(point)):
        point[i] = math.sin(float(index * len(point) + i) ** 2)  # a cheap pseudo-random sequence
    solve_upper(factor, point, point)
    add_scaled(
        incumbent,
        0.6 * (index % 3) * math.sqrt(dot(point, point) / dot(incumbent, incumbent)),
        point,
    )
    return point
