"""The same problem without netsim: SDR and the textbook search on cvxpy, and SCIP.

Each takes channels h (K, N), and returns a lower bound on min ‖m‖² and the value of a feasible
beam. `beamforming.py` times them and checks netsim's certificates against them.
"""

import heapq
import itertools
import math
import time
import warnings

import cvxpy as cp
import numpy as np

GAP = 1e-5


def _normalize_channels(h: np.ndarray) -> tuple[np.ndarray, float]:
    """Return channels of order 1, sorted by norm, and the factor that restores ‖m‖²."""
    weakest = np.linalg.norm(h, axis=1).min()
    return h[np.linalg.norm(h, axis=1).argsort()] / weakest, weakest**-2


def _compute_value(h: np.ndarray, m: np.ndarray) -> float:
    with np.errstate(divide="ignore"):
        return float((np.linalg.norm(m) / np.abs(h.conj() @ m).min()) ** 2)


def _build_real_rows(h: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """(K, 2N) each: Re(hᴴm) and Im(hᴴm) as functions of (Re m, Im m)."""
    return np.hstack([h.real, h.imag]), np.hstack([-h.imag, h.real])


def solve_standard_sdr(h: np.ndarray) -> tuple[float, float]:
    """Solve SDR in its usual form: a Hermitian matrix, and a constraint for each device."""
    h, unit = _normalize_channels(h)
    matrix = cp.Variable((h.shape[1],) * 2, hermitian=True)
    gains = [cp.real(cp.trace(np.outer(row, row.conj()) @ matrix)) >= 1 for row in h]
    program = cp.Problem(cp.Minimize(cp.real(cp.trace(matrix))), [matrix >> 0, *gains])
    with warnings.catch_warnings(action="ignore"):
        program.solve(solver="CLARABEL", max_threads=1)
    return program.value * unit, _compute_value(h, np.linalg.eigh(matrix.value)[1][:, -1]) * unit


def solve_textbook(h: np.ndarray, timeout_s: float) -> tuple[float, float]:
    """Halve the sector of the weakest device in the node of least bound. The QP is built once."""
    start_s, (h, unit), (device_count, antenna_count) = (
        time.perf_counter(),
        _normalize_channels(h),
        h.shape,
    )
    real, imaginary = _build_real_rows(h)
    point, rhs = cp.Variable(2 * antenna_count), cp.Parameter(3 * device_count)
    normals = cp.Parameter((3 * device_count, 2 * antenna_count))
    program = cp.Problem(cp.Minimize(cp.sum_squares(point)), [normals @ point >= rhs])

    def solve_node(
        low: np.ndarray, high: np.ndarray, parent: float
    ) -> tuple[float, np.ndarray | None]:
        is_restricted = np.tile(high - low <= math.pi, 3)
        angles = np.concatenate([low + math.pi / 2, high - math.pi / 2, (low + high) / 2])[:, None]
        rows = np.cos(angles) * np.tile(real, (3, 1)) + np.sin(angles) * np.tile(imaginary, (3, 1))
        normals.value = rows * is_restricted[:, None]
        rhs.value = np.where(
            is_restricted, np.append(np.zeros(2 * device_count), np.cos((high - low) / 2)), -1
        )
        for solver in ("CLARABEL", "SCS"):  # an error is no proof that the node is empty
            try:
                with warnings.catch_warnings(action="ignore"):
                    program.solve(solver=solver)
            except cp.SolverError:
                continue
            if point.value is None:
                return math.inf, None
            return max(program.value, parent), point.value[:antenna_count] + 1j * point.value[
                antenna_count:
            ]
        raise RuntimeError("no solver could solve a node")

    counter, upper, open_nodes, bound = itertools.count(), math.inf, [], 0.0
    children = [(np.zeros(device_count), np.append(0, np.full(device_count - 1, 2 * math.pi)))]
    while True:
        for low, high in children:
            lower, m = solve_node(low, high, bound)
            if m is not None:
                upper = min(upper, _compute_value(h, m))
                heapq.heappush(
                    open_nodes, (lower, next(counter), np.abs(h.conj() @ m).argmin(), low, high)
                )
        bound, _, k, low, high = heapq.heappop(open_nodes)
        if upper <= bound * (1 + GAP) or time.perf_counter() - start_s > timeout_s:
            return bound * unit, upper * unit
        is_branched = np.arange(device_count) == k
        children = [
            (low, np.where(is_branched, (low + high) / 2, high)),
            (np.where(is_branched, (low + high) / 2, low), high),
        ]


def solve_scip(h: np.ndarray, timeout_s: float) -> tuple[float, float]:
    """The non-convex program, with one phase fixed and variable bounds from a feasible beam."""
    from pyscipopt import Model, quicksum

    h, unit = _normalize_channels(h)
    starts = np.vstack([h, np.linalg.svd(h.conj())[2][:1].conj()])
    upper = min(_compute_value(h, m) for m in starts)
    model, radius = Model(), math.sqrt(upper) * (1 + 1e-6)
    model.hideOutput()
    model.setParams({"limits/gap": GAP, "limits/time": timeout_s, "numerics/feastol": 1e-7})
    point = [model.addVar(lb=-radius, ub=radius) for _ in range(2 * h.shape[1])]
    for k, rows in enumerate(zip(*_build_real_rows(h), strict=True)):
        max_response = radius * np.linalg.norm(h[k])
        boxes = [(1, max_response), (0, 0)] if k == 0 else [(-max_response, max_response)] * 2
        x, y = (model.addVar(lb=low, ub=high) for low, high in boxes)
        for part, row in zip((x, y), rows, strict=True):
            model.addCons(part == quicksum(a * p for a, p in zip(row, point, strict=True)))
        model.addCons(x * x + y * y >= 1)
    norm = model.addVar(lb=1, ub=radius**2)
    model.addCons(quicksum(p * p for p in point) <= norm)
    model.setObjective(norm)
    model.optimize()
    if model.getNSols():
        real, imaginary = np.split(np.array([model.getVal(p) for p in point]), 2)
        upper = min(upper, _compute_value(h, real + 1j * imaginary))
    return model.getDualbound() * unit, upper * unit
