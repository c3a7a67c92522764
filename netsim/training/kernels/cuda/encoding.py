"""The Triton kernel that gathers, augments and encodes a batch."""

import triton
import triton.language as tl

FIELD_COUNT = 5  # of each sample: its index, top, left, mirror flag and label


@triton.jit(do_not_specialize=["field_stride", "batch_size", "shift"])
def encode_kernel(
    values: tl.tensor,
    fields: tl.tensor,
    draws: tl.tensor,
    inputs: tl.tensor,
    field_stride: int,
    draw_stride: int,
    batch_size: int,
    shift: int,
    full_scale: tl.float32,
    TIME_STEPS: tl.constexpr,
    CHANNELS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    IS_SIGNED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Write BLOCK values of a sample to `inputs` (members, batch, steps, height, width, channels).

    `values` is (samples, channels, height, width), and `fields` (members, FIELD_COUNT, batch).
    `draws` has 16 random bits for each value of `inputs`, or is None for direct encoding.
    """
    size: tl.constexpr = CHANNELS * HEIGHT * WIDTH
    member, sample = tl.program_id(1).to(tl.int64), (tl.program_id(0) % batch_size).to(tl.int64)
    block = tl.program_id(0) // batch_size
    offsets = block * BLOCK + tl.arange(0, BLOCK)
    mask = offsets < size
    fields += member * field_stride + sample
    index = tl.load(fields)

    x = offsets // CHANNELS % WIDTH
    x = tl.where(tl.load(fields + 3 * batch_size) != 0, WIDTH - 1 - x, x)
    x += tl.load(fields + 2 * batch_size).to(tl.int32) - shift
    y = offsets // (CHANNELS * WIDTH) + tl.load(fields + batch_size).to(tl.int32) - shift
    is_inside = mask & (x >= 0) & (x < WIDTH) & (y >= 0) & (y < HEIGHT)
    source = values + index * size + (offsets % CHANNELS * HEIGHT + y) * WIDTH + x
    value = tl.div_rn(tl.load(source, is_inside, 0).to(tl.float32), tl.cast(full_scale, tl.float32))
    if IS_SIGNED:
        value = 2 * value - 1
    level = (tl.abs(value) * 65536 + 8388608.0) - 8388608.0  # adding 2²³ rounds half to even
    for step in range(TIME_STEPS):
        frame = (sample * TIME_STEPS + step) * size + offsets
        encoded = value
        if draws is not None:
            draw = tl.load(draws + member * draw_stride + frame, mask, 0).to(tl.int32) & 0xFFFF
            encoded = tl.where(draw < level, tl.where(value < 0, -1.0, 1.0), 0.0)
        tl.store(inputs + member * batch_size * TIME_STEPS * size + frame, encoded, mask)
