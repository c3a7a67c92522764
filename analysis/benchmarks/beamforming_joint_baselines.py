"""The published methods for device selection and for a reflecting surface, on cvxpy.

Each program is compiled once and reused through parameters. `beamforming_joint.py` times them.
"""

import warnings

import cvxpy as cp
import numpy as np

_MAX_DC_STEPS, _MAX_ALTERNATIONS, _DRAW_COUNT = 30, 20, 1000


def _solve_program(program: cp.Problem, solver: str) -> bool:
    """Return whether `solver` found a solution."""
    options = {"max_threads": 1} if solver == "CLARABEL" else {"eps": 1e-4}
    try:
        with warnings.catch_warnings(action="ignore"):
            program.solve(solver=solver, warm_start=True, **options)
    except cp.SolverError:
        return False
    return program.status in cp.settings.SOLUTION_PRESENT


def _build_real_forms(h: np.ndarray) -> np.ndarray:
    """Return the (K, 4N²) rows that give |h_kᴴm|² from p pᵀ, where p = (Re m, Im m)."""
    pairs = np.stack([np.hstack([h.real, h.imag]), np.hstack([-h.imag, h.real])], axis=1)
    return (pairs.mT @ pairs).reshape(len(h), -1)


def _to_complex_form(matrix: np.ndarray) -> np.ndarray:
    (a, b), (c, d) = (np.hsplit(half, 2) for half in np.vsplit(matrix, 2))
    return a + d + 1j * (c - b)


def select_by_dc(h: np.ndarray, max_value: float, solver: str = "CLARABEL") -> np.ndarray:
    """Select devices by the two-step DC method of Yang, Jiang, Shi and Ding.

    Step 1 makes the violations x sparse with ‖x‖₁ − |||x|||_k, and M of rank one with
    tr M − ‖M‖₂, for growing k. Step 2 drops devices by decreasing x until a rank-one M exists.
    """
    device_count, n = h.shape
    matrix = cp.Variable((2 * n, 2 * n), PSD=True)
    slack = cp.Variable(device_count, nonneg=True)
    costs, is_selected = cp.Parameter(device_count), cp.Parameter(device_count)
    subgradient = cp.Parameter(4 * n * n)
    entries = cp.vec(matrix, order="C")
    violations = cp.trace(matrix) - max_value * _build_real_forms(h) @ entries
    rank_penalty, is_nonzero = cp.trace(matrix) - subgradient @ entries, cp.trace(matrix) >= 1
    sparse = cp.Problem(
        cp.Minimize(costs @ slack + rank_penalty), [violations <= slack, is_nonzero]
    )
    feasible = cp.Problem(
        cp.Minimize(rank_penalty), [cp.multiply(is_selected, violations) <= 0, is_nonzero]
    )

    def run_dc(program: cp.Problem, sparsity: int = 0) -> tuple[float, np.ndarray | None]:
        """Return the DC objective and the top eigenvector, starting from the convex relaxation."""
        subgradient.value, costs.value = np.zeros(4 * n * n), np.ones(device_count)
        objective, top = np.inf, None
        for _ in range(_MAX_DC_STEPS):
            if not _solve_program(program, solver):
                break
            eigenvalues, eigenvectors = np.linalg.eigh(_to_complex_form(matrix.value))
            top, previous, objective = eigenvectors[:, -1], objective, eigenvalues[:-1].sum()
            subgradient.value = _build_real_forms(top[None])[0]
            if program is sparse:
                costs.value = (np.argsort(np.argsort(-slack.value)) >= sparsity).astype(float)
                objective += costs.value @ slack.value
            if objective < 1e-4 or objective > previous * (1 - 1e-3):
                break
        return objective, top

    for sparsity in range(device_count + 1):
        if run_dc(sparse, sparsity)[0] < 1e-4:
            break
    order = np.argsort(slack.value)
    for count in range(device_count, 0, -1):
        is_selected.value = np.isin(np.arange(device_count), order[:count]).astype(float)
        top = run_dc(feasible)[1]
        # The tolerance, in this method's favor, covers the solver's.
        if top is not None and np.abs(h[order[:count]].conj() @ top).min() ** 2 * max_value > 0.999:
            return np.sort(order[:count])
    return order[:0]


def _draw_candidates(matrix: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the top eigenvector of `matrix`, and draws from CN(0, matrix), as rows."""
    eigenvalues, eigenvectors = np.linalg.eigh(matrix)
    draws = rng.standard_normal((_DRAW_COUNT, 2 * len(matrix))).view(complex)
    root = eigenvectors * np.sqrt(np.maximum(eigenvalues, 0))
    return np.vstack([eigenvectors[:, -1], draws @ root.T])


def alternate_sdr(
    direct: np.ndarray, to_server: np.ndarray, to_surface: np.ndarray, seed: int = 0
) -> float:
    """Alternate SDR for the beam with SDR for the phases, on SCS. Returns the least ‖m‖².

    The phase step maximizes the weakest response. Each step keeps the best of its Gaussian draws
    and of the previous solution, and the loop ends when a round gains less than 0.1%.
    """
    (device_count, n), element_count = direct.shape, to_server.shape[1]
    rng, size = np.random.default_rng(seed), element_count + 1
    beam_matrix = cp.Variable((2 * n, 2 * n), PSD=True)
    forms = cp.Parameter((device_count, 4 * n * n))
    served = forms @ cp.vec(beam_matrix, order="C") >= 1
    beam_program = cp.Problem(cp.Minimize(cp.trace(beam_matrix)), [served])

    theta = np.exp(2j * np.pi * rng.random(element_count))
    m, value = np.ones(n, complex), np.inf
    for _ in range(_MAX_ALTERNATIONS):
        h = direct + to_surface @ (to_server * theta).T
        forms.value = _build_real_forms(h / np.linalg.norm(h, axis=1).min())
        _solve_program(beam_program, "SCS")
        beams = np.vstack([m, _draw_candidates(_to_complex_form(beam_matrix.value), rng)])
        beams /= np.linalg.norm(beams, axis=1, keepdims=True)
        m = beams[np.abs(beams @ h.conj().T).min(axis=1).argmax()]

        # mᴴh_k = a_kᵀ (θ, 1). Parameters for K matrices of this size cost more than they save.
        a = np.column_stack([to_surface * (m.conj() @ to_server), direct @ m.conj()])
        scaled = a / np.linalg.norm(a, axis=1).min()
        phase_matrix, weakest = cp.Variable((size, size), hermitian=True), cp.Variable()
        outer = (scaled[:, :, None] * scaled.conj()[:, None]).reshape(device_count, -1)
        gains = cp.real(outer @ cp.vec(phase_matrix, order="C"))
        constraints = [phase_matrix >> 0, cp.real(cp.diag(phase_matrix)) == 1, gains >= weakest]
        _solve_program(cp.Problem(cp.Maximize(weakest / size), constraints), "SCS")
        draws = _draw_candidates(phase_matrix.value, rng)
        settings = np.vstack([np.append(theta, 1), np.exp(1j * np.angle(draws / draws[:, -1:]))])
        responses = np.abs(settings @ a.T).min(axis=1)
        theta, previous, value = settings[responses.argmax(), :-1], value, responses.max() ** -2
        if value > previous * (1 - 1e-3):
            break
    return float(value)
