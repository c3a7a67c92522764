"""Launching Triton kernels over tiles of activations whose channels are last in memory."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

_TILE_SIZE = 1024  # eight values per thread, or one 16-byte load of bfloat16
_MAX_TILE_CHANNELS = 64


def launch_kernel(kernel: Any, grid: tuple[int, ...], *arguments: Any, warp_count: int = 4) -> None:
    """Run `kernel` on the current stream, with no contraction into fused multiply-adds.

    Potentials then round alike in the plain layer, the forward kernel and the backward kernel.
    """
    kernel[grid](*arguments, num_warps=warp_count, enable_fp_fusion=False)


class Tile:
    """The rows and channels of one program, and the number of programs across the channels."""

    def __init__(self, channel_count: int) -> None:
        self.channels = min(triton.next_power_of_2(channel_count), _MAX_TILE_CHANNELS)
        self.rows = _TILE_SIZE // self.channels
        self.column_count = triton.cdiv(channel_count, self.channels)


@triton.jit
def locate_tile(channel_count: int, BLOCK_CHANNELS: tl.constexpr) -> tl.tuple:
    """Return this program's row block and channels. The grid is flat, as axis 1 ends at 65,535."""
    column_count = tl.cdiv(channel_count, BLOCK_CHANNELS)
    first_channel = tl.program_id(0) % column_count * BLOCK_CHANNELS
    return tl.program_id(0) // column_count, first_channel + tl.arange(0, BLOCK_CHANNELS)


def fold_members(tensor: Tensor, member_dim: int | None, member_count: int) -> Tensor:
    """Merge a `vmap` dimension into the channels, in the order of a grouped convolution."""
    if member_dim is None:
        tensor, member_dim = tensor.expand(member_count, *tensor.shape), 0
    return tensor.movedim(member_dim, -2).flatten(-2)
