"""Local methods for a surface's phases and the beams together.

With h_k = d_k + G diag(r_k) θ, a block's value is ‖m‖² / min_k |mᴴh_k|². Alternating between m and
θ stalls wherever several devices tie. So these methods minimize a smooth upper bound over both,
‖m‖² (Σ_k |mᴴh_k|^(−2p))^(1/p), summed over the blocks, for a growing exponent p.

Channels are (B, K, N) `direct`, (B, N, L) `to_server` and (B, K, L) `to_surface`.
"""

import math

import numpy as np

from netsim.beamforming.jit import ComplexArray, RealArray, compile_kernel, compile_no_alloc

Links = tuple[ComplexArray, ComplexArray, ComplexArray]  # direct, to_server, to_surface

_HISTORY_SIZE = 8


@compile_no_alloc
def _compute_responses(
    links: Links,
    block: int,
    m: ComplexArray,
    reflection: ComplexArray,
    gains: ComplexArray,
    responses: ComplexArray,
) -> None:
    """Write the elements' `gains` (mᴴG)_l θ_l, (L,), and the `responses` mᴴh_k, (K,)."""
    direct, to_server, to_surface = links[0][block], links[1][block], links[2][block]
    for element in range(len(gains)):
        gains[element] = 0.0
    for i in range(len(m)):
        weight = m[i].conjugate()
        for element in range(len(gains)):
            gains[element] += weight * to_server[i, element]
    for element in range(len(gains)):
        gains[element] *= reflection[element]
    for k in range(len(responses)):
        total = 0j
        for i in range(len(m)):
            total += m[i].conjugate() * direct[k, i]
        for element in range(len(gains)):
            total += gains[element] * to_surface[k, element]
        responses[k] = total


@compile_no_alloc
def _compute_soft_minimum(responses: ComplexArray, log2_exponent: int, weights: RealArray) -> float:
    """Return (Σ_k |y_k|^(−2p))^(−1/p), and write each term's fraction of the sum to `weights`."""
    minimum = math.inf
    for k in range(len(responses)):
        weights[k] = responses[k].real ** 2 + responses[k].imag ** 2 + 1e-300
        minimum = min(minimum, weights[k])
    for k in range(len(responses)):
        weights[k] = minimum / weights[k]
    for _ in range(log2_exponent):
        for k in range(len(responses)):
            weights[k] = weights[k] * weights[k] if weights[k] > 1e-10 else 0.0
    total = 0.0
    for k in range(len(responses)):
        total += weights[k]
    for k in range(len(responses)):
        weights[k] /= total
    return minimum * math.exp(-math.log(total) / (1 << log2_exponent))


@compile_no_alloc
def _compute_norm2(m: ComplexArray) -> float:
    total = 0.0
    for i in range(len(m)):
        total += m[i].real ** 2 + m[i].imag ** 2
    return total


@compile_kernel
def evaluate_objective(
    links: Links, variables: RealArray, log2_exponent: int, gradient: RealArray
) -> float:
    """Return the logarithm of the smooth bound, and write its gradient.

    `variables` are the real and imaginary parts of the B beams, then the L phases in radians.
    """
    direct, to_server, to_surface = links
    block_count, device_count, n = direct.shape
    offset, element_count = 2 * block_count * n, to_server.shape[2]
    reflection = np.empty(element_count, np.complex128)
    gains, adjoint = np.empty_like(reflection), np.empty_like(reflection)
    for element in range(element_count):
        phase = variables[offset + element]
        reflection[element] = complex(math.cos(phase), math.sin(phase))
    responses, weights = np.empty(device_count, np.complex128), np.empty(device_count)
    gradient.fill(0.0)
    total = 0.0
    for block in range(block_count):
        m = variables[2 * n * block : 2 * n * (block + 1)].view(np.complex128)
        grad_m = gradient[2 * n * block : 2 * n * (block + 1)].view(np.complex128)
        _compute_responses(links, block, m, reflection, gains, responses)
        norm2 = _compute_norm2(m)
        value = norm2 / _compute_soft_minimum(responses, log2_exponent, weights)
        total += value
        adjoint.fill(0.0)
        for k in range(device_count):
            if weights[k] > 0.0:
                power = responses[k].real ** 2 + responses[k].imag ** 2 + 1e-300
                coefficient = responses[k].conjugate() * (-2.0 * value * weights[k] / power)
                for i in range(n):
                    grad_m[i] += coefficient * direct[block, k, i]
                for element in range(element_count):
                    adjoint[element] += coefficient * to_surface[block, k, element]
        for element in range(element_count):
            gradient[offset + element] -= (gains[element] * adjoint[element]).imag
            adjoint[element] *= reflection[element]
        for i in range(n):
            partial = m[i] * (2.0 * value / norm2)
            for element in range(element_count):
                partial += to_server[block, i, element] * adjoint[element]
            grad_m[i] += partial
    for i in range(len(gradient)):
        gradient[i] /= total
    return math.log(total)


@compile_no_alloc
def _compute_weighted_dot(a: RealArray, b: RealArray, weights: RealArray) -> float:
    total = 0.0
    for i in range(len(a)):
        total += a[i] * b[i] * weights[i]
    return total


@compile_kernel
def run_lbfgs(
    links: Links, variables: RealArray, scales: RealArray, log2_exponent: int, max_steps: int
) -> tuple[float, int]:
    """Improve `variables` in place. Returns the objective and the number of evaluations.

    `scales` is the diagonal of the initial inverse Hessian, and 0 for a fixed variable. SciPy's
    L-BFGS would spend several times the cost of a step on calling back into Python.
    """
    size = len(variables)
    steps, changes = np.zeros((_HISTORY_SIZE, size)), np.zeros((_HISTORY_SIZE, size))
    curvatures, coefficients = np.ones(_HISTORY_SIZE), np.zeros(_HISTORY_SIZE)
    gradient, new_gradient = np.empty(size), np.empty(size)
    trial, direction, ones = np.empty(size), np.empty(size), np.ones(size)
    value = evaluate_objective(links, variables, log2_exponent, gradient)
    evaluation_count, pair_count, step_scale = 1, 0, 0.1 / (1 << log2_exponent)
    for _ in range(max_steps):
        for i in range(size):
            direction[i] = -gradient[i]
        oldest = max(pair_count - _HISTORY_SIZE, 0)
        for pair in range(pair_count - 1, oldest - 1, -1):
            j = pair % _HISTORY_SIZE
            coefficients[j] = _compute_weighted_dot(steps[j], direction, ones) / curvatures[j]
            for i in range(size):
                direction[i] -= coefficients[j] * changes[j, i]
        for i in range(size):
            direction[i] *= step_scale * scales[i]
        for pair in range(oldest, pair_count):
            j = pair % _HISTORY_SIZE
            excess = _compute_weighted_dot(changes[j], direction, ones) / curvatures[j]
            for i in range(size):
                direction[i] += (coefficients[j] - excess) * steps[j, i]

        slope, length = _compute_weighted_dot(gradient, direction, ones), 1.0
        while True:
            if not -slope * length > 1e-12:
                return value, evaluation_count
            for i in range(size):
                trial[i] = variables[i] + length * direction[i]
            new_value = evaluate_objective(links, trial, log2_exponent, new_gradient)
            evaluation_count += 1
            if new_value <= value + 1e-4 * length * slope:
                break
            length *= 0.3

        curvature = 0.0
        for i in range(size):
            gradient[i], new_gradient[i] = new_gradient[i], new_gradient[i] - gradient[i]
            curvature += length * direction[i] * new_gradient[i]
            variables[i] = trial[i]
        value = new_value
        if curvature > 0.0:
            j = pair_count % _HISTORY_SIZE
            for i in range(size):
                steps[j, i], changes[j, i] = length * direction[i], new_gradient[i]
            curvatures[j], pair_count = curvature, pair_count + 1
            step_scale = curvature / _compute_weighted_dot(changes[j], changes[j], scales)
        else:  # the objective is concave along the step, so the stored pairs are out of date
            pair_count, step_scale = 0, 4.0 * step_scale
    return value, evaluation_count


@compile_kernel
def sweep_phases(links: Links, variables: RealArray, spacing: float, log2_exponent: int) -> int:
    """Move each phase in turn by ±`spacing` radians if that helps, with the beams fixed.

    Returns the number of phases that moved.
    """
    block_count, device_count, n = links[0].shape
    phases, to_surface = variables[2 * block_count * n :], links[2]
    reflection = np.empty(len(phases), np.complex128)
    for element in range(len(phases)):
        reflection[element] = complex(math.cos(phases[element]), math.sin(phases[element]))
    gains = np.empty((block_count, len(phases)), np.complex128)
    responses = np.empty((block_count, device_count), np.complex128)
    trial, weights = np.empty(device_count, np.complex128), np.empty(device_count)
    norms2, value, move_count = np.empty(block_count), 0.0, 0
    for block in range(block_count):
        m = variables[2 * n * block : 2 * n * (block + 1)].view(np.complex128)
        _compute_responses(links, block, m, reflection, gains[block], responses[block])
        norms2[block] = _compute_norm2(m)
        value += norms2[block] / _compute_soft_minimum(responses[block], log2_exponent, weights)
    for element in range(len(phases)):
        for move in (spacing, -spacing):
            change, new_value = complex(math.cos(move) - 1.0, math.sin(move)), 0.0
            for block in range(block_count):
                gain = change * gains[block, element]
                for k in range(device_count):
                    trial[k] = responses[block, k] + gain * to_surface[block, k, element]
                new_value += norms2[block] / _compute_soft_minimum(trial, log2_exponent, weights)
            if new_value < value * (1 - 1e-12):
                for block in range(block_count):
                    gain = change * gains[block, element]
                    for k in range(device_count):
                        responses[block, k] += gain * to_surface[block, k, element]
                phases[element] += move
                value, move_count = new_value, move_count + 1
                break
    return move_count
