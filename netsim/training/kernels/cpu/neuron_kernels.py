"""BatchNorm, a residual, LIF neurons and max pooling in one pass, forward and backward.

Activations are flat (batch, steps, height, width, channels), with the channels a multiple of
LANES. One sample's potentials stay in the cache, and the backward pass recomputes them.
"""

from typing import NamedTuple

import numpy as np

from netsim.core.simd import fabs, fma, maximum, store
from netsim.training.kernels.cpu.jit import LANES, broadcast, compile_kernel, load

Array = np.ndarray
SURROGATES = ("triangle", "superspike", "arctan")
TRIANGLE, SUPERSPIKE = 0, 1


class Layout(NamedTuple):
    """A layer's sizes. Without pooling, the window and the stride are 1."""

    steps: int
    height: int
    width: int
    channels: int
    window: int
    stride: int
    padding: int
    out_height: int
    out_width: int


class NeuronParameters(NamedTuple):
    """The [model] keys that parameterize a neuron."""

    leak: float
    threshold: float
    reset: float
    reset_gradient: float  # 1 or 0
    surrogate_scale: float
    surrogate: int  # an index of SURROGATES
    learns_leak: bool


# Rows of a (4, channels) table. A neuron's current is (x − mean) · gain + bias.
MEAN, GAIN, BIAS, INVERSE_STD = range(4)  # INVERSE_STD is 1 / √(variance + ε)


@compile_kernel
def accumulate_moments(x: Array, channels: int, start: int, stop: int, sums: Array) -> None:
    """Add Σ d and Σ d² over pixels `start` to `stop` to sums (2, channels).

    d is x minus the batch's first pixel, to avoid cancellation when the mean is large.
    """
    for block in range(start, stop, 32):  # short sums in float32, and the long one in float64
        for c in range(0, channels, LANES):
            origin = load(x, c)
            first = second = broadcast(x, 0)
            for pixel in range(block, min(block + 32, stop)):
                d = load(x, pixel * channels + c) - origin
                first, second = first + d, fma(d, d, second)
            store(sums, c, load(sums, c) + first)
            store(sums, channels + c, load(sums, channels + c) + second)


@compile_kernel
def finalize_moments(x: Array, sums: Array, count: int, moments: Array) -> None:
    """Reduce `sums` (partitions, 2, channels) to the mean and variance in `moments`."""
    channels = sums.shape[2]
    for c in range(0, channels, LANES):
        first = _sum_partitions(sums, c) / count
        second = _sum_partitions(sums, channels + c) / count
        store(moments, c, load(x, c) + first)
        store(moments, channels + c, maximum(0, second - first * first))


@compile_kernel
def _sum_partitions(sums: Array, index: int) -> Array:
    total = broadcast(sums, 0)
    for offset in range(0, sums.size, sums.size // len(sums)):
        total += load(sums, offset + index)
    return total


@compile_kernel
def update_running_statistic(
    running: Array, batch: Array, correction: float, momentum: float
) -> None:
    """Move one of BatchNorm's running statistics towards the batch's."""
    for c in range(len(running)):
        running[c] += momentum * (correction * batch[c] - running[c])


@compile_kernel
def fill_norm_table(
    mean: Array, variance: Array, epsilon: float, weight: Array, bias: Array, table: Array
) -> None:
    for c in range(len(mean)):
        inverse_std = 1 / np.sqrt(variance[c] + epsilon)
        table[MEAN, c], table[INVERSE_STD, c] = mean[c], inverse_std
        table[GAIN, c], table[BIAS, c] = weight[c] * inverse_std, bias[c]


@compile_kernel
def _integrate_sample(
    x: Array,
    residual: Array,
    table: Array,
    sample: int,
    layout: Layout,
    neuron: NeuronParameters,
    u: Array,
) -> Array:
    """Fill u (steps, size) with a sample's potentials before any reset. Returns spikes by lane."""
    channels, size = layout.channels, layout.height * layout.width * layout.channels
    origin = sample * layout.steps * size
    count = broadcast(x, 0)
    for pixel in range(0, layout.steps * size, channels):
        for c in range(0, channels, LANES):
            i = pixel + c
            centered = load(x, origin + i) - load(table, MEAN * channels + c)
            potential = fma(
                centered, load(table, GAIN * channels + c), load(table, BIAS * channels + c)
            )
            if len(residual):
                potential += load(residual, origin + i)
            if pixel >= size:
                previous = load(u, i - size)
                spiked = previous > neuron.threshold
                potential += neuron.leak * fma(1 - spiked, previous, spiked * neuron.reset)
            store(u, i, potential)
            count += potential > neuron.threshold
    return count


@compile_kernel
def _get_window(layout: Layout, row: int, column: int) -> tuple[int, int, int, int]:
    """Return the input's row and column ranges under one pooled pixel."""
    top, left = row * layout.stride - layout.padding, column * layout.stride - layout.padding
    return (
        max(top, 0),
        min(top + layout.window, layout.height),
        max(left, 0),
        min(left + layout.window, layout.width),
    )


@compile_kernel
def forward_neurons(
    x: Array,
    residual: Array,
    table: Array,
    layout: Layout,
    neuron: NeuronParameters,
    start: int,
    stop: int,
    u: Array,
    spikes: Array,
    counts: Array,
) -> None:
    """Write the pooled spikes of samples `start` to `stop`. Adds all spikes to counts (LANES,)."""
    channels, size = layout.channels, layout.height * layout.width * layout.channels
    for sample in range(start, stop):
        store(
            counts,
            0,
            load(counts, 0) + _integrate_sample(x, residual, table, sample, layout, neuron, u),
        )
        out = sample * layout.steps * layout.out_height * layout.out_width * channels
        if layout.window == 1:
            for i in range(0, layout.steps * size, LANES):
                store(spikes, out + i, load(u, i) > neuron.threshold)
            continue
        for step in range(layout.steps):
            for row in range(layout.out_height):
                for column in range(layout.out_width):
                    top, bottom, left, right = _get_window(layout, row, column)
                    for c in range(step * size, step * size + channels, LANES):
                        window_max = broadcast(x, -np.inf)
                        for y in range(top, bottom):
                            for pixel in range(y * layout.width + left, y * layout.width + right):
                                window_max = maximum(load(u, pixel * channels + c), window_max)
                        store(spikes, out, window_max > neuron.threshold)
                        out += LANES


@compile_kernel
def _unpool(
    pooled: Array, frame: int, layout: Layout, threshold: float, u: Array, out: Array
) -> None:
    """Fill out (size,) with the gradient of one step's spikes, given that step's potentials.

    As in torch, a window's gradient goes to its first maximum: its first spike, or else its corner.
    """
    channels, size = layout.channels, layout.height * layout.width * layout.channels
    source = frame * layout.out_height * layout.out_width * channels
    if layout.window == 1:
        for i in range(0, size, LANES):
            store(out, i, load(pooled, source + i))
        return
    for i in range(0, size, LANES):
        store(out, i, broadcast(out, 0))
    for row in range(layout.out_height):
        for column in range(layout.out_width):
            top, bottom, left, right = _get_window(layout, row, column)
            for c in range(0, channels, LANES):
                remaining = load(pooled, source)
                source += LANES
                for y in range(top, bottom):
                    for pixel in range(y * layout.width + left, y * layout.width + right):
                        i = pixel * channels + c
                        routed = remaining * (load(u, i) > threshold)
                        store(out, i, load(out, i) + routed)
                        remaining -= routed
                corner = (top * layout.width + left) * channels + c
                store(out, corner, load(out, corner) + remaining)


@compile_kernel
def backward_neurons(
    x: Array,
    residual: Array,
    table: Array,
    layout: Layout,
    neuron: NeuronParameters,
    start: int,
    stop: int,
    workspace: Array,
    grad_spikes: Array,
    grad_current: Array,
    sums: Array,
) -> None:
    """Backpropagate through time, from the pooled spikes to the currents.

    Adds Σ grad_current, Σ grad_current (x − mean) and the leak's gradient to sums (3, channels).
    `workspace` has space for steps + 2 feature maps.
    """
    channels, size = layout.channels, layout.height * layout.width * layout.channels
    grad_out, grad_next = workspace[layout.steps * size :], workspace[(layout.steps + 1) * size :]
    for sample in range(start, stop):
        _integrate_sample(x, residual, table, sample, layout, neuron, workspace)
        for step in range(layout.steps - 1, -1, -1):
            u, frame = workspace[step * size :], sample * layout.steps + step
            _unpool(grad_spikes, frame, layout, neuron.threshold, u, grad_out)
            for c in range(0, channels, LANES):
                mean = load(table, MEAN * channels + c)
                first = second = grad_leak = broadcast(x, 0)
                for i in range(c, size, channels):
                    potential = load(u, i)
                    distance = fabs(potential - neuron.threshold) * (1 / neuron.threshold)
                    if neuron.surrogate == TRIANGLE:
                        slope = neuron.surrogate_scale * maximum(0, 1 - distance)
                    elif neuron.surrogate == SUPERSPIKE:
                        slope = neuron.surrogate_scale / ((1 + distance) * (1 + distance))
                    else:
                        slope = neuron.surrogate_scale / (1 + np.pi**2 * distance * distance)
                    d = load(grad_out, i) * slope
                    if step < layout.steps - 1:
                        carry = 1 - (potential > neuron.threshold)
                        carry = fma(neuron.reset - potential, slope * neuron.reset_gradient, carry)
                        d = fma(neuron.leak * load(grad_next, i), carry, d)
                        if neuron.learns_leak:
                            spiked = potential > neuron.threshold
                            retained = fma(1 - spiked, potential, spiked * neuron.reset)
                            grad_leak = fma(load(grad_next, i), retained, grad_leak)
                    store(grad_next, i, d)
                    store(grad_current, frame * size + i, d)
                    first, second = first + d, fma(d, load(x, frame * size + i) - mean, second)
                store(sums, c, load(sums, c) + first)
                store(sums, channels + c, load(sums, channels + c) + second)
                store(sums, 2 * channels + c, load(sums, 2 * channels + c) + grad_leak)


@compile_kernel
def finalize_backward(sums: Array, table: Array, pixel_weight: float, out: Array) -> None:
    """Reduce `sums` (partitions, 3, channels) to `out` (4, channels).

    Its rows are the two `terms` of `backward_batch_norm`, then the gradients of BatchNorm's
    weight and bias. `pixel_weight` is 1 / pixel count, or 0 with running statistics.
    """
    channels = sums.shape[2]
    for c in range(0, channels, LANES):
        inverse_std = load(table, INVERSE_STD * channels + c)
        grad_bias = _sum_partitions(sums, c)
        grad_weight = _sum_partitions(sums, channels + c) * inverse_std
        store(out, c, grad_bias * -pixel_weight)
        store(out, channels + c, grad_weight * inverse_std * -pixel_weight)
        store(out, 2 * channels + c, grad_weight)
        store(out, 3 * channels + c, grad_bias)


@compile_kernel
def backward_batch_norm(
    x: Array,
    table: Array,
    terms: Array,
    channels: int,
    start: int,
    stop: int,
    d: Array,
    grad_x: Array,
) -> None:
    """grad_x = gain · (d + terms[0] + terms[1] · (x − mean)), for pixels `start` to `stop`."""
    for pixel in range(start * channels, stop * channels, channels):
        for c in range(0, channels, LANES):
            centered = load(x, pixel + c) - load(table, MEAN * channels + c)
            total = fma(centered, load(terms, channels + c), load(d, pixel + c) + load(terms, c))
            store(grad_x, pixel + c, total * load(table, GAIN * channels + c))


@compile_kernel
def accumulate_spike_counts(x: Array, start: int, stop: int, sums: Array) -> None:
    """Add Σ |x| to sums[0], and to sums[1] something positive if any x is neither 0 nor ±1."""
    for block in range(start, stop, 2**20):  # float32 counts exactly to 2²⁴
        count = non_spike = broadcast(x, 0)
        for i in range(block, min(block + 2**20, stop), LANES):
            size = fabs(load(x, i))
            count, non_spike = count + size, non_spike + fabs(size * (1 - size))
        store(sums, 0, load(sums, 0) + count)
        store(sums, LANES, load(sums, LANES) + non_spike)
