"""Triton kernels for a layer of neurons over all time steps, with BatchNorm and a residual.

Activations are (batch, time steps, pixels, channels), and a row is one pixel of one sample.
`table`, `residual` and `leaks` (one learned leak per channel) may each be None.
"""

import triton
import triton.language as tl

from netsim.training.kernels.cuda.launch import locate_tile
from netsim.training.kernels.cuda.normalization_kernels import load_table


@triton.jit
def _locate_neurons(
    row_count: int,
    pixel_count: int,
    channel_count: int,
    TIME_STEPS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> tl.tuple:
    """Return the row block, the channels, the neurons' offsets at step 0, and their mask."""
    block, channels = locate_tile(channel_count, BLOCK_CHANNELS)
    rows = block * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    first_rows = (rows // pixel_count).to(tl.int64) * (TIME_STEPS - 1) * pixel_count + rows
    mask = (rows < row_count) & (channels < channel_count)
    return block, channels, first_rows * channel_count + channels, mask


@triton.jit
def _integrate_current(
    potential: tl.tensor,
    leak: tl.tensor,
    x: tl.tensor,
    residual: tl.tensor,
    offsets: tl.tensor,
    mask: tl.tensor,
    normalization: tl.tuple,
) -> tl.tuple:
    """Return the potential before the threshold, and x as stored."""
    value = tl.load(x + offsets, mask, 0.0)
    mean, gain, bias, _ = normalization
    current = tl.fma(value.to(tl.float32) - mean, gain, bias)
    if residual is not None:
        current += tl.load(residual + offsets, mask, 0.0).to(tl.float32)
    return leak * potential + current, value


@triton.jit
def _load_normalization(table: tl.tensor, channels: tl.tensor, channel_count: int) -> tl.tuple:
    zeros = tl.zeros(channels.shape, tl.float32)
    normalization = zeros, zeros + 1, zeros, zeros + 1
    if table is not None:
        normalization = load_table(table, channels, channel_count)
    return normalization


@triton.jit(do_not_specialize=["row_count", "pixel_count"])
def fire_kernel(
    x: tl.tensor,
    residual: tl.tensor,
    table: tl.tensor,
    leaks: tl.tensor,
    spikes: tl.tensor,
    spike_count: tl.tensor,
    row_count: int,
    pixel_count: int,
    channel_count: int,
    leak: tl.float32,
    threshold: tl.float32,
    reset: tl.float32,
    TIME_STEPS: tl.constexpr,
    CHUNK_STEPS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    """Write `spikes`, and add their number to `spike_count`."""
    _, channels, offsets, mask = _locate_neurons(
        row_count, pixel_count, channel_count, TIME_STEPS, BLOCK_ROWS, BLOCK_CHANNELS
    )
    normalization = _load_normalization(table, channels, channel_count)
    if leaks is not None:
        leak = tl.load(leaks + channels, channels < channel_count, 0.0)
    potential = tl.zeros([BLOCK_ROWS, BLOCK_CHANNELS], tl.float32)
    counts = tl.zeros([BLOCK_ROWS, BLOCK_CHANNELS], tl.int32)
    for _step in tl.range(TIME_STEPS, loop_unroll_factor=CHUNK_STEPS):
        potential, _value = _integrate_current(
            potential, leak, x, residual, offsets, mask, normalization
        )
        fired = potential > threshold
        tl.store(spikes + offsets, fired.to(tl.float32), mask)
        counts += (fired & mask).to(tl.int32)
        potential = tl.where(fired, reset, potential)
        offsets += pixel_count * channel_count
    tl.atomic_add(spike_count, tl.sum(counts).to(tl.int64), sem="relaxed")  # integers commute


@triton.jit
def _compute_surrogate(distance: tl.tensor, SURROGATE: tl.constexpr) -> tl.tensor:
    """Return the spike's derivative at `distance` thresholds from the threshold, with peak 1."""
    if SURROGATE == "triangle":
        slope = tl.where(distance > 1, 0.0, 1 - distance)  # keeps a NaN, unlike tl.maximum
    elif SURROGATE == "superspike":
        slope = 1 / ((1 + distance) * (1 + distance))
    else:
        tl.static_assert(SURROGATE == "arctan")
        slope = 1 / (1 + 9.869604401089358 * distance * distance)  # π²
    return slope


@triton.jit(do_not_specialize=["row_count", "pixel_count"])
def fire_backward_kernel(
    x: tl.tensor,
    residual: tl.tensor,
    table: tl.tensor,
    leaks: tl.tensor,
    grad_spikes: tl.tensor,
    grad_currents: tl.tensor,
    checkpoints: tl.tensor,
    partial_sums: tl.tensor,
    row_count: int,
    pixel_count: int,
    channel_count: int,
    leak: tl.float32,
    threshold: tl.float32,
    reset: tl.float32,
    surrogate_scale: tl.float32,
    SURROGATE: tl.constexpr,
    RESET_GRADIENT: tl.constexpr,
    TIME_STEPS: tl.constexpr,
    CHUNK_STEPS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    """Write `grad_currents`, and `partial_sums` (row blocks, 2 or 3, channels) for γ, β, `leaks`.

    Potentials are recomputed in registers, CHUNK_STEPS at a time. With several chunks,
    `checkpoints` (chunks, rows, channels) holds the potential at the start of each.
    """
    block, channels, offsets, mask = _locate_neurons(
        row_count, pixel_count, channel_count, TIME_STEPS, BLOCK_ROWS, BLOCK_CHANNELS
    )
    normalization = _load_normalization(table, channels, channel_count)
    if leaks is not None:
        leak = tl.load(leaks + channels, channels < channel_count, 0.0)
    chunk_count: tl.constexpr = (TIME_STEPS + CHUNK_STEPS - 1) // CHUNK_STEPS
    step_stride = tl.cast(pixel_count, tl.int64) * channel_count
    zeros = tl.zeros([BLOCK_ROWS, BLOCK_CHANNELS], tl.float32)
    if checkpoints is not None:
        rows = block.to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
        checkpoints += rows * channel_count + channels
        chunk_stride = tl.cast(row_count, tl.int64) * channel_count
        state = zeros
        for time in range((chunk_count - 1) * CHUNK_STEPS + 1):
            if time % CHUNK_STEPS == 0:
                tl.store(checkpoints + time // CHUNK_STEPS * chunk_stride, state, mask)
            state, _value = _integrate_current(
                state, leak, x, residual, offsets + time * step_stride, mask, normalization
            )
            state = tl.where(state > threshold, reset, state)
        tl.debug_barrier()  # another thread may read a checkpoint back

    grad_potential, grad_gain, grad_bias, grad_leak = zeros, zeros, zeros, zeros
    for chunks_done in range(chunk_count):
        chunk = chunk_count - 1 - chunks_done
        first_step, kept = tl.full([1, 1], chunk * CHUNK_STEPS, tl.int32), zeros
        if checkpoints is not None:
            kept = tl.load(checkpoints + chunk * chunk_stride, mask, 0.0)
        history: tl.tuple = ()
        for step in tl.static_range(CHUNK_STEPS):
            step_offsets = offsets + (first_step + step) * step_stride
            step_mask = mask & (first_step + step < TIME_STEPS)
            potential, value = _integrate_current(
                kept, leak, x, residual, step_offsets, step_mask, normalization
            )
            grad_spike = tl.load(grad_spikes + step_offsets, step_mask, 0.0)
            history = history + ((potential, value, grad_spike),)  # noqa: RUF005 (Triton's syntax)
            kept = tl.where(potential > threshold, reset, potential)
        for step in tl.static_range(CHUNK_STEPS - 1, -1, -1):
            potential, value, grad_spike = history[step]
            fired, grad_kept = potential > threshold, leak * grad_potential
            grad_leak += grad_potential * tl.where(fired, reset, potential)
            grad_fired = grad_spike.to(tl.float32)
            if RESET_GRADIENT:
                grad_fired += grad_kept * (reset - potential)
            slope = _compute_surrogate(tl.abs(potential - threshold) * (1 / threshold), SURROGATE)
            grad_potential = tl.where(fired, 0.0, grad_kept) + surrogate_scale * slope * grad_fired
            step_offsets = offsets + (first_step + step) * step_stride
            step_mask = mask & (first_step + step < TIME_STEPS)
            tl.store(grad_currents + step_offsets, grad_potential, step_mask)
            grad_gain += grad_potential * (value.to(tl.float32) - normalization[0])
            grad_bias += grad_potential

    if partial_sums is not None:
        channel_mask = channels < channel_count
        partial_sums += block * (2 if leaks is None else 3) * channel_count + channels
        tl.store(partial_sums, tl.sum(grad_gain, 0) * normalization[3], channel_mask)
        tl.store(partial_sums + channel_count, tl.sum(grad_bias, 0), channel_mask)
        if leaks is not None:
            tl.store(partial_sums + 2 * channel_count, tl.sum(grad_leak, 0), channel_mask)
