"""NumPy's PCG64 on the GPU, so that a seed gives the same input spikes as on the CPU.

The state follows s ← a·s + c modulo 2¹²⁸. After n draws it is s + G(n)·δ, where δ is the first
increment and G(n) = 1 + a + … + aⁿ⁻¹, so every thread jumps directly to its own draw.
"""

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from netsim.training.kernels.cuda.launch import launch_kernel

KEY_LENGTH = 4  # s and δ, as 64-bit words, low word first
_MULTIPLIER = 0x2360ED051FC65DA44385DF649FCCF645
_MODULUS = 2**128
_BLOCK = 512


def reserve_words(rng: np.random.Generator, word_count: int) -> NDArray[np.int64]:
    """Advance `rng` as `random_raw(word_count)` would, and return the key to those words."""
    generator = rng.bit_generator
    before = generator.state
    state, increment = before["state"]["state"], before["state"]["inc"]
    generator.advance(word_count)  # type: ignore[attr-defined]
    if before["has_uint32"]:  # `advance` discards a buffered half word, and `random_raw` does not
        generator.state = {**before, "state": generator.state["state"]}
    return _split_words([state, (_MULTIPLIER - 1) * state + increment])


def _split_words(values: list[int]) -> NDArray[np.int64]:
    words = b"".join((value % _MODULUS).to_bytes(16, "little") for value in values)
    return np.frombuffer(words, np.int64)


class WordGenerator:
    """Generates the `word_count` 64-bit words of each key from `reserve_words`."""

    def __init__(self, word_count: int, device: torch.device) -> None:
        self._block_count = triton.cdiv(word_count, _BLOCK)
        lane_sums = [1]  # G(1) … G(_BLOCK)
        while len(lane_sums) < _BLOCK:
            lane_sums.append((lane_sums[-1] * _MULTIPLIER + 1) % _MODULUS)
        block_power = pow(_MULTIPLIER, _BLOCK, _MODULUS)
        jumps, total, power = [], 0, 1  # G(n) and aⁿ at the start of each block
        for _ in range(self._block_count):
            jumps += [total, power]
            total, power = (
                (total + power * lane_sums[-1]) % _MODULUS,
                power * block_power % _MODULUS,
            )
        self._lane_sums = torch.tensor(_split_words(lane_sums), device=device)
        self._jumps = torch.tensor(_split_words(jumps), device=device)

    def generate_words(self, keys: Tensor) -> Tensor:
        """Return int64 (members, ≥ word_count) for rows of `keys` that each start with a key."""
        words = keys.new_empty(len(keys), self._block_count * _BLOCK)
        launch_kernel(
            generate_words_kernel,
            (self._block_count, len(keys)),
            keys,
            self._lane_sums,
            self._jumps,
            words,
            keys.stride(0),
            _BLOCK,
        )
        return words


@triton.jit
def _load_uint128(pointer: tl.tensor) -> tl.tuple:
    return tl.load(pointer).to(tl.uint64), tl.load(pointer + 1).to(tl.uint64)


@triton.jit
def _multiply_uint128(x: tl.tuple, y: tl.tuple) -> tl.tuple:
    return x[0] * y[0], tl.umulhi(x[0], y[0]) + x[0] * y[1] + x[1] * y[0]


@triton.jit
def _add_uint128(x: tl.tuple, y: tl.tuple) -> tl.tuple:
    low = x[0] + y[0]
    return low, x[1] + y[1] + (low < x[0]).to(tl.uint64)


@triton.jit(do_not_specialize=["key_stride"])
def generate_words_kernel(
    keys: tl.tensor,
    lane_sums: tl.tensor,
    jumps: tl.tensor,
    words: tl.tensor,
    key_stride: int,
    BLOCK: tl.constexpr,
) -> None:
    block, member, lanes = tl.program_id(0), tl.program_id(1), tl.arange(0, BLOCK)
    key, jump = keys + member * key_stride, jumps + 4 * block
    delta = _load_uint128(key + 2)
    state = _add_uint128(_load_uint128(key), _multiply_uint128(_load_uint128(jump), delta))
    delta = _multiply_uint128(_load_uint128(jump + 2), delta)
    low, high = _add_uint128(_multiply_uint128(_load_uint128(lane_sums + 2 * lanes), delta), state)
    mixed, rotation = low ^ high, high >> 58  # the XSL-RR output function
    word = (mixed >> rotation) | (mixed << ((64 - rotation) & 63))
    start = (member.to(tl.int64) * tl.num_programs(0) + block) * BLOCK
    tl.store(words + start + lanes, word.to(tl.int64))
