"""How an analog upload lies on the resource grid, and the channels of its coherence blocks."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from netsim.core.records import Floats
from netsim.core.rng import create_rng, draw_complex_normal
from netsim.errors import InputError
from netsim.link.uplink import Plan, Request

MAX_CHANNEL_ENTRIES = 100_000_000  # blocks × devices × antennas in one upload
AGING_INTERVALS = 16  # outside block fading, an aging estimate is sampled this often in an upload


@dataclass(frozen=True)
class Blocks:
    """An upload's T × F = B blocks, time first, and the D designs that serve them."""

    start_slot: NDArray[np.int64]  # (T,) where each one's data begins
    slots: NDArray[np.int64]  # (T,)
    rb_count: int
    pilot_slots: int  # before each but the first
    symbols: tuple[int, ...]  # (B,) how many of the update's symbols each carries
    fraction: Floats  # (B,) of the resource elements
    design_index: NDArray[np.intp]  # (B,) blocks that have one channel estimate share a design
    noise_w: float  # on `rb_count` resource blocks
    fits: bool  # whether the grants hold the update

    @property
    def end_slot(self) -> int:
        return int(self.start_slot[-1] + self.slots[-1])

    @property
    def band_count(self) -> int:
        return len(self.symbols) // len(self.slots)

    @property
    def design_count(self) -> int:
        return int(self.design_index[-1]) + 1


def lay_out_blocks(request: Request) -> Blocks:
    """Use the slots of `request.grants`, or the fewest, and the fewest resource blocks in them.

    Power that is spread over resource elements without data would be lost.
    """
    radio, grid, grants = request.radio, request.grid, request.grants
    channel, device_count = radio.scenario.channel, len(request.devices)
    renews = request.channels.in_time and channel.pilots_each_block
    pilots = grid.count_pilot_slots(max(device_count, request.pilot_count)) if renews else 0
    total, max_rbs, copies = grid.analog_slots(request.parameters), grid.rbs, 1
    if grants is not None:
        granted = int(grants.sum_by_device(grants.slots).min())
        total = granted - pilots * ((granted - 1) // (channel.coherence_slots + pilots))
        max_rbs = int(grants.rb_count.min()) if granted else 0
        copies = 1 if grants.shared else device_count  # the server adds separate receptions
    total, pairs = max(total, 1), math.ceil(request.parameters / 2)
    needed_rbs = math.ceil(pairs / (total * grid.symbols_per_rb))
    rb_count = min(needed_rbs, grid.rbs)
    band_rbs = np.bincount(radio.band_of_rb[:rb_count])

    # Cells that share the band need the same blocks.
    device_ids = slice(None) if request.pilot_count else request.devices
    if request.channels.in_time:
        length = channel.coherence_slots
    elif channel.csi == "estimated" and request.channels.motion.velocity_mps[device_ids].any():
        length = math.ceil(total / AGING_INTERVALS)
    else:
        length = total
    count = math.ceil(total / length) * len(band_rbs)
    link_count = max(device_count, request.pilot_count * len(radio.propagation.sites_m))
    if count * link_count * radio.scenario.server.antennas > MAX_CHANNEL_ENTRIES:
        raise InputError(
            f"channel.coherence_slots and coherence_rbs cut an upload into {count:,} blocks: "
            f"blocks × links × antennas is over the limit of {MAX_CHANNEL_ENTRIES:,}"
        )
    slots, symbols, fraction = _split_symbols(pairs, total, length, tuple(band_rbs.tolist()))
    design_count = count if renews or channel.csi == "perfect" else len(band_rbs)
    return Blocks(
        start_slot=np.arange(len(slots)) * (length + pilots),
        slots=slots,
        rb_count=rb_count,
        pilot_slots=pilots,
        symbols=symbols,
        fraction=fraction,
        design_index=np.arange(count) % design_count,
        noise_w=grid.noise_w * copies * rb_count / grid.rbs,
        fits=needed_rbs <= max_rbs,
    )


@lru_cache(maxsize=8)
def _split_symbols(
    symbol_count: int, slot_count: int, length: int, band_rbs: tuple[int, ...]
) -> tuple[NDArray[np.int64], tuple[int, ...], Floats]:
    """Return the slots (T,) of blocks of `length`, and each block's symbols and fraction (B,)."""
    slots = np.diff(np.append(np.arange(0, slot_count, length), slot_count))
    fraction = np.outer(slots / slot_count, np.array(band_rbs) / sum(band_rbs)).ravel()
    ends = np.rint(np.cumsum(fraction) * symbol_count).astype(int)
    slots.flags.writeable = fraction.flags.writeable = False
    return slots, tuple(np.diff(ends, prepend=0).tolist()), fraction


@lru_cache(maxsize=1)
def build_interleaver(seed: int, symbols: tuple[int, ...]) -> NDArray[np.int32]:
    """The block of each symbol: shuffled, so that every layer is spread over the whole grid."""
    blocks = np.repeat(np.arange(len(symbols), dtype=np.int32), symbols)
    create_rng(seed, "interleaver").shuffle(blocks)
    return blocks


def get_estimated_csi(
    request: Request, blocks: Blocks, cell: int | None = None
) -> NDArray[np.complex128]:
    """(D, n, N) The channels that the server designs for."""
    if request.scenario.channel.csi == "perfect":
        offset_slots = blocks.start_slot + blocks.slots / 2
    else:
        offset_slots = blocks.start_slot[: blocks.design_count // blocks.band_count].astype(float)
    times_s = request.pilot_s + offset_slots * request.grid.slot_s
    h = request.channels.estimate(request.devices, times_s, cell)[:, : blocks.band_count]
    return h.reshape(-1, *h.shape[2:])


def get_true_csi(
    request: Request, plan: Plan, blocks: Blocks, cell: int | None = None
) -> NDArray[np.complex128]:
    """(B, n, N) The channels that the signal goes through, with each device's phase error."""
    channels, scenario = request.channels, request.scenario
    elapsed_s = (blocks.start_slot + blocks.slots / 2) * request.grid.slot_s  # since the pilots
    if scenario.channel.csi == "estimated":
        elapsed_s = elapsed_s + _compute_csi_delay_s(request, plan, blocks)
    h = channels.evolve(request.devices, request.pilot_s, elapsed_s, cell)[:, : blocks.band_count]
    draw = draw_complex_normal(scenario.seed, "phase error", channels.round, request.devices)
    phase = math.radians(scenario.channel.phase_error_deg) * math.sqrt(2) * draw.real
    return h.reshape(-1, *h.shape[2:]) * np.exp(1j * phase)[:, None]


def _compute_csi_delay_s(request: Request, plan: Plan, blocks: Blocks) -> Floats:
    """(T,) or (1,) The time from a channel estimate's pilots to the first data that uses it."""
    first_s = request.time_s - request.pilot_s
    if not blocks.pilot_slots:
        return np.array([first_s])
    # Each block waits for its own design and feedback, although all are charged before the upload.
    delay_s = np.full(len(blocks.slots), request.feedback_s / len(blocks.slots))
    for design in plan.designs:
        delay_s[design.block // blocks.band_count] += design.delay_s * (
            design.used or request.pilot_count > 0
        )
    pilots_s = blocks.pilot_slots * request.grid.slot_s
    return np.append(first_s - delay_s[1:].sum(), delay_s[1:] + pilots_s)
