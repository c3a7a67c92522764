"""Lagrange multipliers: the bound that they prove, and their optimization.

For λ ≥ 0 let Z = I − Σ λ_k u_k u_kᴴ. Then ‖m‖² = mᴴZm + Σ λ_k |u_kᴴm|², so if Z is positive
semidefinite, every feasible m has ‖m‖² ≥ Σ λ_k b_k². The best such λ solves the dual of the
semidefinite relaxation.
"""

import math

import numpy as np

from netsim.beamforming.jit import RealArray, as_int64, compile_kernel
from netsim.beamforming.linalg import (
    add_outer,
    add_vecmat,
    allocate_matrix,
    dot,
    factorize_cholesky,
    fill_identity,
    fill_zeros,
)
from netsim.beamforming.problem import Problem


def scale_to_boundary(problem: Problem, multipliers: RealArray) -> RealArray:
    """Return the multiple of λ (K,) with λ_max(Σ λ_k u_k u_kᴴ) = 1. Invalid entries become 0."""
    is_positive = np.isfinite(multipliers) & (multipliers > 0)
    scaled = np.zeros(len(multipliers))
    if is_positive.any():
        unit_rows, weights = problem.get_unit_rows()[is_positive], multipliers[is_positive]
        max_eigenvalue = np.linalg.eigvalsh((unit_rows.T * weights) @ unit_rows.conj())[-1]
        scaled[is_positive] = weights / max_eigenvalue
    return scaled


def compute_eigenvalue_bound(problem: Problem, multipliers: RealArray) -> float:
    """Return Σ λ_k b_k² / λ_max(Σ λ_k u_k u_kᴴ), a valid lower bound for any λ (K,)."""
    return float(scale_to_boundary(problem, multipliers) @ problem.min_response**2)


@compile_kernel
def factorize_slack(
    rows: RealArray, multipliers: RealArray, scale: float
) -> tuple[RealArray, bool]:
    """Compute the Cholesky factorization of Z = I − scale·Σ λ_k u_k u_kᴴ.

    Returns the lower triangular L (d, d), with LLᵀ the real form of Z, and whether Z is positive
    definite. If it is not, L is invalid.
    """
    d = rows.shape[1]
    factor = allocate_matrix(d, d)
    fill_identity(factor)
    for j in range(len(rows)):
        if multipliers[j // 2] > 0.0:
            add_outer(factor, rows[j], -scale * multipliers[j // 2], rows[j])
    return factor, factorize_cholesky(factor)


@compile_kernel
def proves_bound(
    rows: RealArray, min_response: RealArray, multipliers: RealArray, bound: float
) -> bool:
    """Whether some multiple of λ proves `bound`. Costs one Cholesky factorization."""
    total = 0.0
    for k in range(len(min_response)):
        total += multipliers[k] * min_response[k] * min_response[k]
    return total > 0.0 and factorize_slack(rows, multipliers, bound / total)[1]


def sparsify_multipliers(
    rows: RealArray, min_response: RealArray, multipliers: RealArray, value: float
) -> tuple[RealArray, RealArray]:
    """Return λ without the terms that are small against `value`, and the Cholesky factor of its Z.

    Each multiplier adds a variable to every node of a tree. If Z is not definite, λ is 0.
    """
    d = rows.shape[1]
    multipliers = multipliers * (multipliers * min_response**2 > 0.1 * value / d)
    factor, is_definite = factorize_slack(rows, multipliers, 1.0)
    return (multipliers, factor) if is_definite else (np.zeros(len(multipliers)), np.eye(d))


class DualAscent:
    """Coordinate ascent on the multipliers, along the central path of a log-det barrier.

    With `inverse_snr` s (K,), it maximizes the joint problem's bound, Σ λ_k b_k² / (1 + λ_k s_k).
    """

    def __init__(
        self,
        rows: RealArray,
        min_response: RealArray,
        barrier: float,
        inverse_snr: RealArray | None = None,
    ) -> None:
        self.inverse_snr = np.empty(0) if inverse_snr is None else inverse_snr
        self.rows, self.min_response, self.barrier = rows, min_response, barrier
        self.multipliers = np.zeros(len(min_response))
        d = rows.shape[1]
        self.inverse = allocate_matrix(d, d)  # the real form of Z⁻¹
        self.inverse[:] = np.eye(d)

    def extend(self, rows: RealArray, min_response: RealArray) -> None:
        """Take `rows` and `min_response` with devices appended. Their multipliers start at 0."""
        if len(min_response) > len(self.min_response):
            self.multipliers = np.pad(
                self.multipliers, (0, len(min_response) - len(self.min_response))
            )
            self.rows, self.min_response = rows, min_response

    def advance(self, barrier: float, sweep_count: int) -> None:
        """Run `sweep_count` passes over the devices. The duality gap converges to n·barrier."""
        self.barrier = barrier
        run_coordinate_ascent(
            self.rows,
            self.min_response,
            self.inverse_snr,
            self.multipliers,
            self.inverse,
            barrier,
            sweep_count,
        )

    def converge(self) -> None:
        """Halve the barrier for as long as one to two seconds' worth of sweeps can follow it."""
        d = len(self.inverse)
        sweep_count = int(np.clip(5e8 / (len(self.min_response) * d * d), 4, 500))
        for _ in range(30):
            self.advance(self.barrier / 2, sweep_count)
            terms = self.multipliers * self.min_response**2
            if len(self.inverse_snr):
                terms /= 1 + self.multipliers * self.inverse_snr
            if self.barrier * d / 2 < 0.1 / sweep_count * terms.sum():
                return


@compile_kernel
def run_coordinate_ascent(
    rows: RealArray,
    min_response: RealArray,
    inverse_snr: RealArray,
    multipliers: RealArray,
    inverse: RealArray,
    barrier: float,
    sweep_count: int,
) -> None:
    """Maximize the bound + barrier·log det Z by exact steps in one λ_k at a time.

    A step costs O(n²). The multipliers of slack devices stay at zero, so most sweeps skip them.
    `inverse_snr` is empty under zero forcing.
    """
    d = len(inverse)
    scratch = allocate_matrix(as_int64(2), d)
    image, rotated = scratch[0], scratch[1]
    for sweep in range(sweep_count):
        for k in range(len(min_response)):
            if multipliers[k] == 0.0 and sweep % 4 != 0:
                continue
            fill_zeros(image)
            add_vecmat(inverse, rows[2 * k], 1.0, image)  # Z⁻¹u_k
            gain = dot(image, rows[2 * k])
            reserve = barrier / (min_response[k] * min_response[k])
            if len(inverse_snr):  # solve 1/gain − step = reserve·(1 + s·(λ + step))² for the step
                s = inverse_snr[k]
                limit = 1.0 + s * (multipliers[k] + 1.0 / gain)
                reserve *= (2.0 * limit / (1.0 + math.sqrt(1.0 + 4.0 * reserve * s * limit))) ** 2
            step = max(1.0 / gain - reserve, -multipliers[k])
            if step == 0.0:
                continue
            multipliers[k] += step
            for i in range(0, d, 2):
                rotated[i], rotated[i + 1] = -image[i + 1], image[i]  # j times the image
            add_outer(inverse, image, step / (1.0 - step * gain), image)
            add_outer(inverse, rotated, step / (1.0 - step * gain), rotated)
