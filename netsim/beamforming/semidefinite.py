"""The semidefinite relaxation: min tr X subject to u_kᴴXu_k ≥ b_k² and X ⪰ 0.

It is posed as its dual, in real form, with all the constraints in one matrix. cvxpy takes five
times as long or more over the usual list of K complex constraints.
"""

import signal
import threading
from typing import Any

import numpy as np

from netsim.beamforming import dual
from netsim.beamforming.jit import ComplexArray, RealArray
from netsim.beamforming.problem import Problem

SOLVERS = ("auto", "clarabel", "scs", "ascent")

_SOLVER_OPTIONS: dict[str, dict[str, Any]] = {
    "clarabel": {"tol_gap_abs": 1e-7, "tol_gap_rel": 1e-7, "tol_feas": 1e-7, "max_threads": 1},
    "scs": {"eps_abs": 1e-6, "eps_rel": 1e-6, "max_iters": 5000},
}
_SCS_INTERRUPTED = -5
_CVXPY_LOCK = threading.Lock()  # cvxpy numbers its variables with a global counter


def solve_relaxation(problem: Problem, solver: str) -> tuple[ComplexArray, RealArray]:
    """Return X (n, n) up to scale, and the multipliers λ (K,). Neither is trusted as a bound."""
    device_count, n = len(problem.min_response), problem.dimension
    if solver == "auto":
        # Clarabel is the more exact, but its time grows as n⁶. cvxpy stores 4·K·n² numbers
        # several times over.
        solver = "ascent" if device_count * n * n > 5e5 else "clarabel" if n <= 12 else "scs"
    solution = None if solver == "ascent" else _solve_with_cvxpy(problem, solver)
    return solution or _solve_with_ascent(problem)


def _solve_with_cvxpy(problem: Problem, solver: str) -> tuple[ComplexArray, RealArray] | None:
    """Return X and λ, or None if the solver fails."""
    import cvxpy as cp

    device_count, d = len(problem.min_response), 2 * problem.dimension
    pairs = problem.rows[:, :d].reshape(device_count, 2, d)
    outer = (pairs.transpose(0, 2, 1) @ pairs).reshape(device_count, d * d)
    options = dict(_SOLVER_OPTIONS[solver])
    with _CVXPY_LOCK:
        multipliers = cp.Variable(device_count)
        cone = np.eye(d) - cp.reshape(outer.T @ multipliers, (d, d), order="C") >> 0
        program = cp.Problem(
            cp.Maximize(problem.min_response**2 @ multipliers), [multipliers >= 0, cone]
        )
        data, chain, inverse = program.get_problem_data(solver.upper(), solver_opts=options)
    # These are the steps of Problem.solve, without its irrelevant accuracy warning.
    try:
        raw_result = chain.solve_via_data(program, data, solver_opts=options)
    except cp.SolverError:
        return None
    if solver == "scs" and raw_result["info"]["status_val"] == _SCS_INTERRUPTED:
        signal.raise_signal(signal.SIGINT)  # SCS consumed the signal, so raise it again
        return _solve_with_cvxpy(problem, solver)
    solution = chain.invert(raw_result, inverse)
    if solution.status not in cp.settings.SOLUTION_PRESENT:
        return None
    matrix = _to_complex_form(np.reshape(solution.dual_vars[cone.id], (d, d)))
    if not np.isfinite(matrix).all():
        return None
    return matrix, np.reshape(solution.primal_vars[multipliers.id], device_count)


def _solve_with_ascent(problem: Problem) -> tuple[ComplexArray, RealArray]:
    """Run the compiled ascent. X is a multiple of Z⁻¹."""
    ascent = dual.DualAscent(problem.rows, problem.min_response, barrier=1.0)
    ascent.converge()
    n = problem.dimension
    return _to_complex_form(ascent.inverse)[:n, :n], ascent.multipliers


def _to_complex_form(real: RealArray) -> ComplexArray:
    """Return E[m mᴴ] (n, n), given E[p pᵀ] (2n, 2n) for m's point p."""
    return real[::2, ::2] + real[1::2, 1::2] + 1j * (real[1::2, ::2] - real[::2, 1::2])
