"""The approximate methods that the optimum is compared with."""

import numpy as np

from netsim.beamforming import sca
from netsim.beamforming.dual import compute_eigenvalue_bound
from netsim.beamforming.jit import ComplexArray
from netsim.beamforming.problem import MethodResult, Problem, SolverConfig, create_problem
from netsim.beamforming.semidefinite import solve_relaxation

DEFAULT_DRAW_COUNT = 100
_MAX_DC_STEPS = 100


def solve_matched_filter(problem: Problem, config: SolverConfig) -> MethodResult:
    """Sum the devices' matched filters h_k/‖h_k‖², rotated to add coherently."""
    unit_rows = problem.get_unit_rows()
    weighted = unit_rows * problem.min_response[:, None]
    principal = np.linalg.eigh(weighted.T @ weighted.conj())[1][:, -1]
    m = np.exp(1j * np.angle(unit_rows.conj() @ principal)) @ weighted
    return MethodResult(problem.to_direction(m), 0.0, 1)


def solve_sca(problem: Problem, config: SolverConfig) -> MethodResult:
    """Run one SCA descent from the channels' principal direction."""
    return _run_sca(problem, config, None)


def solve_sdr_eigenvector(
    problem: Problem, config: SolverConfig, *, solver: str = "auto"
) -> MethodResult:
    """Take the top eigenvector of the relaxation's solution."""
    m, bound = round_relaxation(problem, config.seed, 0, solver)
    return MethodResult(problem.to_direction(m), bound, 1)


def solve_sdr(
    problem: Problem, config: SolverConfig, *, draws: int = DEFAULT_DRAW_COUNT, solver: str = "auto"
) -> MethodResult:
    """Take the best of the top eigenvector and `draws` draws from CN(0, X)."""
    m, bound = round_relaxation(problem, config.seed, draws, solver)
    return MethodResult(problem.to_direction(m), bound, 1)


def solve_sdr_sca(
    problem: Problem, config: SolverConfig, *, draws: int = DEFAULT_DRAW_COUNT, solver: str = "auto"
) -> MethodResult:
    """Run SCA from the SDR beam. It counts as one iteration, since the relaxation dominates."""
    m, bound = round_relaxation(problem, config.seed, draws, solver)
    result = _run_sca(problem, config._replace(max_nodes=None), m)
    return result._replace(lower_bound=max(bound, result.lower_bound), nodes=1)


def solve_dc(
    problem: Problem, config: SolverConfig, *, penalty: float = 1.0, solver: str = "auto"
) -> MethodResult:
    """min tr X + penalty·(tr X − λ_max(X)), with λ_max linearized at the last top eigenvector.

    The first iteration is the plain relaxation. The penalty doubles whenever the iteration
    stalls before rank one.
    """
    unit_rows, min_response = problem.get_unit_rows(), problem.min_response
    matrix, multipliers = solve_relaxation(problem, solver)
    bound = max(compute_eigenvalue_bound(problem, multipliers), 1.0)
    limit = config.max_nodes or _MAX_DC_STEPS
    # The draw breaks the symmetry of cases, such as orthogonal channels, that would never move.
    perturbation = 1e-3 * _draw_complex_normal(config.seed, 1, len(matrix))[0]
    history: list[tuple[float, float]] = []
    best, upper, last_value = perturbation, np.inf, np.inf
    while True:
        eigenvalues, eigenvectors = np.linalg.eigh(matrix)
        top = eigenvectors[:, -1]
        value = _compute_values(problem, top[None])[0]
        if value <= upper:
            best, upper = top, value
        history.append((bound, upper))
        rank_one = eigenvalues[:-1].sum() < 1e-3 * eigenvalues[-1]
        stalled = not value < last_value * (1 - (1e-5 if rank_one else 1e-2))
        done = upper <= bound * (1 + config.gap) or (stalled and (rank_one or penalty > 1e4))
        if done or len(history) == limit:
            direction = problem.to_direction(best)
            return MethodResult(direction, bound, len(history), not done, history)
        if stalled:
            penalty *= 2
            top = (top + perturbation) / np.linalg.norm(top + perturbation)
        last_value = value
        # With X = S Y S the objective is tr Y, so a step is the same relaxation on other channels.
        projector = np.outer(top, top.conj())
        scaling = projector + (np.eye(len(top)) - projector) / np.sqrt(1 + penalty)
        scaled_matrix, _ = solve_relaxation(
            create_problem(unit_rows @ scaling.T, min_response), solver
        )
        matrix = scaling @ scaled_matrix @ scaling


def _run_sca(problem: Problem, config: SolverConfig, start: ComplexArray | None) -> MethodResult:
    rows, min_response = problem.rows, problem.min_response
    limit = config.max_nodes or sca.get_max_steps(rows)
    point = (
        sca.compute_principal_direction(rows, min_response)
        if start is None
        else problem.to_point(start)
    )
    multipliers = np.empty(len(min_response))
    _, steps = sca.run_descent(rows, min_response, point, multipliers, sca.TOLERANCE, limit)
    bound = compute_eigenvalue_bound(problem, multipliers)
    return MethodResult(problem.to_direction(point), bound, steps, steps == limit)


def round_relaxation(
    problem: Problem, seed: int, draws: int, solver: str
) -> tuple[ComplexArray, float]:
    """Return the best beam (n,) of the top eigenvector and the draws, and the SDR bound."""
    matrix, multipliers = solve_relaxation(problem, solver)
    eigenvalues, eigenvectors = np.linalg.eigh(matrix)
    root = eigenvectors * np.sqrt(np.maximum(eigenvalues, 0.0))
    candidates = np.vstack(
        [eigenvectors[:, -1], _draw_complex_normal(seed, draws, len(root)) @ root.T]
    )
    best = candidates[_compute_values(problem, candidates).argmin()]
    return best, compute_eigenvalue_bound(problem, multipliers)


def _draw_complex_normal(seed: int, draws: int, n: int) -> ComplexArray:
    return np.random.default_rng(seed).standard_normal((draws, 2 * n)).view(np.complex128)


def _compute_values(problem: Problem, candidates: ComplexArray) -> np.ndarray:
    """Return ‖m‖² (C,) of `candidates` (C, n) scaled to feasibility, or inf where impossible."""
    channels = (problem.get_unit_rows() / problem.min_response[:, None]).conj().T
    # In chunks, so that many draws for many devices fit in memory.
    chunks = np.array_split(candidates, 1 + len(candidates) * channels.shape[1] // 2**22)
    min_responses = np.concatenate([np.abs(part @ channels).min(axis=1) for part in chunks])
    with np.errstate(divide="ignore", over="ignore"):
        return (np.linalg.norm(candidates, axis=1) / min_responses) ** 2
