"""Triton kernels for BatchNorm over activations of shape (rows, channels).

Sums go through per-program partial sums in a fixed order, so that they repeat bit for bit.
`table` is float32 (4, channels): the mean, the gain γ/σ, the bias β and the inverse deviation 1/σ.
"""

import triton
import triton.language as tl

from netsim.training.kernels.cuda.launch import locate_tile


@triton.jit
def load_table(table: tl.tensor, channels: tl.tensor, channel_count: int) -> tl.tuple:
    mask = channels < channel_count
    return (
        tl.load(table + channels, mask, 0.0),
        tl.load(table + channel_count + channels, mask, 0.0),
        tl.load(table + 2 * channel_count + channels, mask, 0.0),
        tl.load(table + 3 * channel_count + channels, mask, 0.0),
    )


@triton.jit(do_not_specialize=["row_count", "rows_per_program"])
def sum_moments_kernel(
    x: tl.tensor,
    partial_sums: tl.tensor,
    row_count: int,
    rows_per_program: int,
    channel_count: int,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    """Sum x − x[0] and its square into (row blocks, 2, channels). The shift avoids cancellation."""
    block, channels = locate_tile(channel_count, BLOCK_CHANNELS)
    channel_mask = channels < channel_count
    shift = tl.load(x + channels, channel_mask, 0.0).to(tl.float32)
    total = tl.zeros([BLOCK_ROWS, BLOCK_CHANNELS], tl.float32)
    squares = tl.zeros([BLOCK_ROWS, BLOCK_CHANNELS], tl.float32)
    for start in range(0, rows_per_program, BLOCK_ROWS):
        rows = block.to(tl.int64) * rows_per_program + start + tl.arange(0, BLOCK_ROWS)[:, None]
        mask = (rows < row_count) & channel_mask
        value = tl.load(x + rows * channel_count + channels, mask, 0.0).to(tl.float32)
        value = tl.where(mask, value - shift, 0.0)
        total += value
        squares += value * value
    partial_sums += block * 2 * channel_count + channels
    tl.store(partial_sums, tl.sum(total, 0), channel_mask)
    tl.store(partial_sums + channel_count, tl.sum(squares, 0), channel_mask)


@triton.jit
def _sum_rows(
    columns: tl.tensor, mask: tl.tensor, row_count: int, stride: int, BLOCK_ROWS: tl.constexpr
) -> tl.tensor:
    total = tl.zeros([BLOCK_ROWS, columns.shape[0]], tl.float64)
    for start in range(0, row_count, BLOCK_ROWS):
        rows = start + tl.arange(0, BLOCK_ROWS)[:, None]
        total += tl.load(columns + rows * stride, (rows < row_count) & mask, 0.0).to(tl.float64)
    return tl.sum(total, 0)


@triton.jit(do_not_specialize=["block_count"])
def sum_partials_kernel(
    partial_sums: tl.tensor,
    sums: tl.tensor,
    block_count: int,
    column_count: int,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    """Reduce `partial_sums` (block_count, column_count) to `sums` (column_count,)."""
    columns = tl.program_id(0) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)
    mask = columns < column_count
    total = _sum_rows(partial_sums + columns, mask, block_count, column_count, BLOCK_ROWS)
    tl.store(sums + columns, total.to(tl.float32), mask)


@triton.jit(do_not_specialize=["block_count", "row_count"])
def build_table_kernel(
    x: tl.tensor,
    partial_sums: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    running_mean: tl.tensor,
    running_variance: tl.tensor,
    table: tl.tensor,
    block_count: int,
    row_count: int,
    channel_count: int,
    momentum: tl.float32,
    epsilon: tl.float32,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    """Fill `table` from the running statistics, or from `partial_sums`, which also update them."""
    channels = tl.program_id(0) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)
    mask = channels < channel_count
    mean = tl.load(running_mean + channels, mask, 0.0)
    variance = tl.load(running_variance + channels, mask, 1.0)
    if partial_sums is not None:
        columns, stride = partial_sums + channels, 2 * channel_count
        offset = _sum_rows(columns, mask, block_count, stride, BLOCK_ROWS) / row_count
        squares = _sum_rows(columns + channel_count, mask, block_count, stride, BLOCK_ROWS)
        batch_mean = (tl.load(x + channels, mask, 0.0).to(tl.float32) + offset).to(tl.float32)
        batch_variance = (squares / row_count - offset * offset).to(tl.float32)
        batch_variance = tl.where(batch_variance < 0, 0.0, batch_variance)
        unbiased = batch_variance * row_count / (row_count - 1)
        tl.store(running_mean + channels, mean + momentum * (batch_mean - mean), mask)
        tl.store(running_variance + channels, variance + momentum * (unbiased - variance), mask)
        mean, variance = batch_mean, batch_variance
    inverse_std = 1 / tl.sqrt_rn(variance + epsilon)
    table += channels
    tl.store(table, mean, mask)
    tl.store(table + channel_count, tl.load(weight + channels, mask, 0.0) * inverse_std, mask)
    tl.store(table + 2 * channel_count, tl.load(bias + channels, mask, 0.0), mask)
    tl.store(table + 3 * channel_count, inverse_std, mask)


@triton.jit(do_not_specialize=["row_count"])
def normalize_backward_kernel(
    x: tl.tensor,
    grad_currents: tl.tensor,
    table: tl.tensor,
    sums: tl.tensor,
    grad_x: tl.tensor,
    row_count: int,
    channel_count: int,
    sample_weight: tl.float32,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    """`sums` starts with the gradients of γ and β. `sample_weight` is a row's weight in the
    statistics: 1 / row_count, or 0 with running statistics."""
    block, channels = locate_tile(channel_count, BLOCK_CHANNELS)
    rows = block.to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    channel_mask = channels < channel_count
    offsets, mask = rows * channel_count + channels, (rows < row_count) & channel_mask
    mean, gain, _, inverse_std = load_table(table, channels, channel_count)
    slope = tl.load(sums + channels, channel_mask, 0.0) * inverse_std * sample_weight
    intercept = tl.load(sums + channel_count + channels, channel_mask, 0.0) * sample_weight
    centered = tl.load(x + offsets, mask, 0.0).to(tl.float32) - mean
    gradient = tl.load(grad_currents + offsets, mask, 0.0).to(tl.float32)
    tl.store(grad_x + offsets, gain * (gradient - intercept - slope * centered), mask)
