"""The normalized problem that every method solves, and the conversion back to the caller's units.

With unit rows u_k = h_k/‖h_k‖, the constraints read |u_kᴴm| ≥ b_k, where b_k is
`min_response[k]`: 1 for the weakest channel and less for the others. So all values are of order 1.
Compiled code stores m as a *point*: (Re m_1, Im m_1, Re m_2, …), padded with zeros to a length d
that is a multiple of the SIMD width.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from netsim.beamforming.jit import ComplexArray, RealArray, compile_kernel, compile_no_alloc
from netsim.beamforming.linalg import allocate_matrix, dot, fill_zeros, pad_length
from netsim.errors import InputError

# Outside these limits, squared values overflow or underflow float64.
_MIN_NORM, _MAX_NORM, _MAX_NORM_RATIO = 1e-140, 1e140, 1e100


class Problem(NamedTuple):
    """min ‖m‖² subject to |u_kᴴm| ≥ b_k, in n = min(K, N) dimensions."""

    channels: ComplexArray  # (K, N), as given
    rows: RealArray  # (2K, d); rows 2k and 2k + 1, times a point, are Re and Im of u_kᴴm
    min_response: RealArray  # (K,), b_k in (0, 1]
    scale: float  # the weakest channel's norm: normalized values are the caller's times scale²
    span: ComplexArray | None  # (N, n), an orthonormal basis of the channels' span, if K < N

    @property
    def dimension(self) -> int:
        """The number of complex variables, n."""
        return min(self.channels.shape)

    def get_unit_rows(self) -> ComplexArray:
        """Return the unit rows u_k, (K, n)."""
        return self.rows[::2].view(np.complex128)[:, : self.dimension]

    def to_point(self, m: ComplexArray) -> RealArray:
        """Convert m (n,) to a point (d,)."""
        point = np.zeros(self.rows.shape[1])
        point.view(np.complex128)[: len(m)] = m
        return point

    def to_direction(self, m: ComplexArray | RealArray) -> ComplexArray:
        """Convert m (n,), or its point (d,), to the caller's antenna space (N,)."""
        reduced = np.ascontiguousarray(m).view(np.complex128)[: self.dimension]
        return reduced if self.span is None else self.span @ reduced


class SolverConfig(NamedTuple):
    """The parameters that all methods share."""

    gap: float
    max_nodes: int | None
    history: bool
    seed: int
    stop: NDArray[np.bool_]  # (1,), set by another thread to cancel the solve

    @property
    def search_gap(self) -> float:
        """Slightly below `gap`, so that rounding cannot invalidate a certificate."""
        return 0.99 * max(self.gap, 1e-8)


class MethodResult(NamedTuple):
    """A method's output, before scaling and verification."""

    direction: ComplexArray  # (N,)
    lower_bound: float  # in the problem's units
    nodes: int
    hit_limit: bool = False
    history: list[tuple[float, float]] | RealArray | None = None  # (lower, upper) bounds


def normalize_problem(h: ComplexArray) -> Problem:
    """Normalize C-contiguous (K, N) channels. Raises InputError for a zero or non-finite one."""
    device_count, antenna_count = h.shape
    rows, min_response, scale, invalid_index = _normalize_rows(h)
    if invalid_index >= 0:
        if not np.isfinite(h[invalid_index]).all():
            raise InputError(f"h: channel {invalid_index} is not finite")
        if not h[invalid_index].any():
            raise InputError(f"h: channel {invalid_index} is zero, so the problem is infeasible")
        raise InputError(
            f"h: channel {invalid_index} is out of range: norms must lie between {_MIN_NORM:g} and "
            f"{_MAX_NORM:g}, and within a factor of {_MAX_NORM_RATIO:g} of each other"
        )
    if device_count >= antenna_count:
        return Problem(h, rows, min_response, scale, None)
    # The optimum lies in the channels' span. Keeping all K columns avoids a rank tolerance.
    span, reduced = np.linalg.qr(rows[::2].view(np.complex128)[:, :antenna_count].T)
    return Problem(h, create_problem(reduced.T, min_response).rows, min_response, scale, span)


def create_problem(unit_rows: ComplexArray, min_response: RealArray) -> Problem:
    """Build the problem |u_kᴴm| ≥ b_k from (K, n) rows of order 1 and of any norm."""
    unit_rows = np.ascontiguousarray(unit_rows)
    rows, norm_ratios, _, _ = _normalize_rows(unit_rows)
    return Problem(
        unit_rows, rows, min_response * norm_ratios / (min_response * norm_ratios).max(), 1.0, None
    )


@compile_kernel
def _normalize_rows(h: ComplexArray) -> tuple[RealArray, RealArray, float, int]:
    """Return `rows`, `min_response`, the smallest norm, and the first invalid index or -1."""
    device_count, n = h.shape
    rows = allocate_matrix(2 * device_count, pad_length(2 * n))
    min_response = np.empty(device_count)
    weakest = math.inf
    for k in range(device_count):
        power = 0.0
        for i in range(n):
            power += h[k, i].real * h[k, i].real + h[k, i].imag * h[k, i].imag
        norm = math.sqrt(power)
        if not _MIN_NORM <= norm <= _MAX_NORM:
            return rows, min_response, 0.0, k
        fill_zeros(rows[2 * k])
        fill_zeros(rows[2 * k + 1])
        for i in range(n):
            re, im = h[k, i].real / norm, h[k, i].imag / norm
            rows[2 * k, 2 * i], rows[2 * k, 2 * i + 1] = re, im
            rows[2 * k + 1, 2 * i], rows[2 * k + 1, 2 * i + 1] = -im, re
        min_response[k] = norm
        weakest = min(weakest, norm)
    for k in range(device_count):
        min_response[k] = weakest / min_response[k]
        if min_response[k] * _MAX_NORM_RATIO < 1.0:
            return rows, min_response, 0.0, k
    return rows, min_response, weakest, -1


@compile_kernel
def make_feasible(
    h: ComplexArray, direction: ComplexArray
) -> tuple[ComplexArray, float, int, float]:
    """Scale `direction` so that min |h_kᴴm| is 1, plus a rounding margin.

    Returns m, ‖m‖², the index of the smallest response, and the cosine of its angle with m.
    """
    minimum, weakest = math.inf, 0
    for k in range(h.shape[0]):
        x = 0j
        for i in range(h.shape[1]):
            x += h[k, i].conjugate() * direction[i]
        if abs(x) < minimum:
            minimum, weakest = abs(x), k
    m = np.empty(len(direction), np.complex128)
    value = power = 0.0
    for i in range(len(m)):
        m[i] = direction[i] * ((1.0 + 1e-14) / minimum)
        value += m[i].real * m[i].real + m[i].imag * m[i].imag
        power += h[weakest, i].real ** 2 + h[weakest, i].imag ** 2
    return m, value, weakest, 1.0 / math.sqrt(value * power)


@compile_no_alloc
def compute_feasible_value(min_response: RealArray, point: RealArray, x: RealArray) -> float:
    """Return ‖m‖² after scaling `point`, whose responses are `x` (2K,), to feasibility."""
    minimum = math.inf
    for k in range(len(min_response)):
        minimum = min(
            minimum, (x[2 * k] * x[2 * k] + x[2 * k + 1] * x[2 * k + 1]) / min_response[k] ** 2
        )
    return dot(point, point) / minimum if minimum > 0.0 else math.inf
