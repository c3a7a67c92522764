"""Digital grants under block fading, which last until the channel has carried the bits."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from netsim.core.records import Floats
from netsim.link.allocation import allocate_ofdma, allocate_tdma, trim_grants
from netsim.link.combining import compute_gains, split_groups
from netsim.link.grid import MAX_SLOTS
from netsim.link.uplink import Grants, Request

# A longer interval is sampled at a stride of several coherence blocks.
MAX_TIME_SAMPLES = 4096
MAX_CHANNEL_SAMPLES = 65_536  # times × devices
_COLUMNS = ("first_slot", "slots", "first_rb", "rb_count", "owner", "min_gain")


def schedule_tdma(request: Request, bits: Floats, expected: Grants) -> Grants:
    """Serve the devices in turn, on the resource blocks of the `expected` grants."""
    return schedule_sdma(request, bits, expected, np.arange(len(bits)))


def schedule_sdma(request: Request, bits: Floats, expected: Grants, group: NDArray) -> Grants:
    """Serve each `group` (n,) of devices in turn, on the resource blocks of `expected`."""
    start, parts = 0, []
    for members in split_groups(group):
        length, zeros = int(expected.slots[members].max()), np.zeros(len(members), np.int64)
        while True:
            length = min(2 * length, MAX_SLOTS)
            rb_count = expected.rb_count[members]
            trial = Grants(zeros + start, zeros + length, zeros, rb_count, owner=members)
            grants, remaining, _ = _follow_channel(request, trial, bits, nulls_others=True)
            if not remaining[members].any() or length == MAX_SLOTS:
                break
        parts.append(grants)
        start = min(grants.end_slot, MAX_SLOTS)
    grants = _concatenate(parts)
    order = np.argsort(grants.owners)
    return replace(grants, **{name: getattr(grants, name)[order] for name in _COLUMNS})


def schedule_ofdma(request: Request, bits: Floats, gain: NDArray, policy: bool | Floats) -> Grants:
    """Allocate for the bits that remain, follow half of that plan, and allocate again."""
    grid, coherence_slots = request.grid, request.scenario.channel.coherence_slots
    start, parts, gain = 0, [], gain.copy()
    while len(active := np.flatnonzero(bits)):
        active_policy = policy[active] if isinstance(policy, np.ndarray) else policy
        received_w = (request.max_power_w * gain)[active]
        plan = allocate_ofdma(grid, bits[active], received_w, active_policy)
        if start + plan.end_slot >= MAX_SLOTS:  # the caller reports the overlong transfer
            return allocate_tdma(grid, MAX_SLOTS * 1e9, gain)
        # With many devices, a frame is short enough to serve only a few on each resource block.
        fraction = min(0.5, 4 * grid.rbs / len(active))
        length = max(int(plan.end_slot * fraction), coherence_slots - start % coherence_slots)
        used = plan.first_slot < length
        frame = Grants(
            start + plan.first_slot[used],
            np.minimum(plan.slots, length - plan.first_slot)[used],
            plan.first_rb[used],
            plan.rb_count[used],
            owner=active[plan.owners[used]],
        )
        grants, bits, gain[frame.owners] = _follow_channel(request, frame, bits)
        parts.append(grants)
        start = grants.end_slot
    return _concatenate(parts)


def _follow_channel(
    request: Request, grants: Grants, bits: Floats, nulls_others: bool = False
) -> tuple[Grants, Floats, Floats]:
    """Return the trimmed grants, the bits (n,) left, and the gain (P,) at the end of `grants`."""
    grid, radio = request.grid, request.radio
    length = radio.scenario.channel.coherence_slots
    owners = np.unique(grants.owners)
    first, last = int(grants.first_slot.min()) // length, -(-grants.end_slot // length)
    sample_count = max(min(MAX_TIME_SAMPLES, MAX_CHANNEL_SAMPLES // len(owners)), 1)
    stride = -(-(last - first) // sample_count)
    edges = np.arange(first, last + stride, stride) * length
    middle_s = request.time_s + (edges[:-1] + length / 2) * grid.slot_s
    gain = compute_gains(request, owners, middle_s, nulls_others)  # (T, F, owners)

    def select_gains(part: Grants) -> tuple[NDArray, NDArray]:
        """Each rectangle's gains (T, F, P), and its resource blocks (F, P) in each band."""
        band_end = np.cumsum(radio.band_rbs)[:, None]
        low = np.maximum(band_end - radio.band_rbs[:, None], part.first_rb)
        widths = np.maximum(np.minimum(band_end, part.first_rb + part.rb_count) - low, 0)
        return gain[:, :, np.searchsorted(owners, part.owners)], widths

    gains, widths = select_gains(grants)
    per_symbol = grid.compute_bits_per_symbol(
        request.max_power_w[grants.owners] * gains, grants.rb_count
    )
    rate = grid.symbols_per_rb * np.sum(per_symbol * widths, axis=1)
    last_gain = radio.band_rbs @ gains[-1] / grid.rbs
    trimmed, remaining = trim_grants(grants, bits, rate, edges)
    gains, widths = select_gains(trimmed)
    used = (trimmed.compute_overlap(edges) > 0)[:, None] & (widths > 0)
    min_gain = np.where(used, gains, np.inf).min(axis=(0, 1))
    return replace(trimmed, min_gain=min_gain), remaining, last_gain


def _concatenate(parts: list[Grants]) -> Grants:
    columns: dict[str, Any] = {
        name: np.concatenate([getattr(part, name) for part in parts]) for name in _COLUMNS
    }
    return Grants(**columns)
