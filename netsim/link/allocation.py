"""Resource allocation for digital links: TDMA and OFDMA grants on the resource grid."""

from bisect import bisect_left

import numpy as np
from numpy.typing import ArrayLike, NDArray

from netsim.core.records import Floats
from netsim.link.grid import MAX_SLOTS, Grid, ceil_slots
from netsim.link.uplink import Grants


def allocate_tdma(
    grid: Grid, bits: ArrayLike, received_w: Floats, rb_count: NDArray[np.int64] | None = None
) -> Grants:
    """Serve one device after another, on `rb_count` (n,) or on all resource blocks."""
    rb_count = np.full(len(received_w), grid.rbs) if rb_count is None else rb_count
    slots = grid.count_slots(bits, received_w, rb_count)
    first_slot = np.minimum(np.cumsum(slots, dtype=float) - slots, MAX_SLOTS).astype(np.int64)
    return Grants(first_slot, slots, np.zeros_like(slots), rb_count)


def allocate_ofdma(
    grid: Grid, bits: ArrayLike, received_w: Floats, policy: bool | Floats = False
) -> Grants:
    """Serve all devices in parallel, in the fewest slots that whole resource blocks allow.

    A device's rate is concave in its width, so it does best on q or q + 1 blocks in every slot.
    `policy` is False for any split of the (block, slot) cells, True for an equal split, or each
    device's fraction (n,) of them.
    """
    bits = np.broadcast_to(np.asarray(bits, float), received_w.shape)
    narrow_slots = grid.count_slots(bits, received_w, 1)
    if narrow_slots.sum(dtype=float) >= MAX_SLOTS * grid.rbs or narrow_slots.max() >= MAX_SLOTS:
        return allocate_tdma(grid, bits, received_w)  # the caller reports the overlong transfer
    if isinstance(policy, np.ndarray) and (narrow_slots / policy).max() >= MAX_SLOTS:
        return allocate_tdma(grid, bits, 0 * received_w)
    area, length = _find_min_length(grid, bits, received_w, narrow_slots, policy)
    if not isinstance(policy, np.ndarray):
        # Spare cells lower the power that a device needs, or let it finish sooner.
        area += (area / area.sum() * (grid.rbs * length - area.sum())).astype(np.int64)
    if length == 1:  # as most reports are
        zeros = np.zeros_like(area)
        return Grants(zeros, zeros + 1, np.cumsum(area) - area, area)
    grants = _wrap_around(area, length)
    rate = grid.compute_bits_per_slot(received_w[grants.owners], grants.rb_count)
    return trim_grants(grants, bits, rate[None], np.array([0, length]))[0]


def trim_grants(
    grants: Grants, bits: Floats, rate: Floats, edges: NDArray[np.int64]
) -> tuple[Grants, Floats]:
    """End each device's P rectangles once its `bits` (n,) are sent. Also returns the bits left.

    `rate` (T, P) is the bits per slot of each rectangle between the T + 1 slot indices `edges`.
    """
    overlap = grants.compute_overlap(edges)
    carried = rate * overlap
    carried_before = np.cumsum(carried, axis=0) - carried
    remaining, slots = bits.copy(), np.zeros_like(grants.slots)
    for index in grants.split_by_order():
        owners = grants.owners[index]
        needed = (remaining[owners] - carried_before[:, index]) / np.maximum(rate[:, index], 1e-200)
        slots[index] = ceil_slots(np.clip(needed, 0, overlap[:, index]).sum(axis=0))
        left = remaining[owners] - carried[:, index].sum(axis=0)
        remaining[owners] = np.where(left > 1e-12 * bits[owners], left, 0)
    used = slots > 0
    columns = (grants.first_slot, slots, grants.first_rb, grants.rb_count)
    first_slot, slots, first_rb, rb_count = (column[used] for column in columns)
    return Grants(first_slot, slots, first_rb, rb_count, owner=grants.owners[used]), remaining


def _find_min_length(
    grid: Grid,
    bits: NDArray,
    received_w: NDArray,
    narrow_slots: NDArray[np.int64],
    policy: bool | Floats,
) -> tuple[NDArray[np.int64], int]:
    """The cells (n,) that each device needs, and the least number of slots in which they fit."""
    if isinstance(policy, np.ndarray):
        lower = int(np.ceil((narrow_slots / (policy * grid.rbs)).max() * (1 - 1e-15)))
    else:
        total = int(narrow_slots.max()) * len(bits) if policy else int(narrow_slots.sum())
        lower = -(-total // grid.rbs)
    wide = np.flatnonzero(narrow_slots > lower)  # fewer than grid.rbs devices need a second block
    if policy is False and not len(wide):
        return narrow_slots.copy(), lower
    widths = np.arange(1, grid.rbs + 1)[:, None]
    rate = np.vstack([np.zeros(len(wide)), grid.compute_bits_per_slot(received_w[wide], widths)])
    columns = np.arange(len(wide))

    def compute_area(length: int) -> NDArray[np.int64] | None:
        width = np.count_nonzero(rate[1:] * length < bits[wide] * (1 - 1e-14), axis=0)
        if (width == grid.rbs).any():
            return None
        low, high = rate[width, columns], rate[width + 1, columns]
        extra = ceil_slots((bits[wide] - low * length) / np.maximum(high - low, 1e-200))
        area = narrow_slots.copy()
        area[wide] = width * length + np.clip(extra, 0, length)
        if isinstance(policy, np.ndarray):
            offered = (policy * (grid.rbs * length) * (1 + 1e-14)).astype(np.int64)
            return offered if (area <= offered).all() else None
        if policy:
            area[:] = area.max()
        return area if area.sum() <= grid.rbs * length else None

    if (area := compute_area(lower)) is not None:
        return area, lower
    lengths = range(lower, max(int(narrow_slots.max()), lower) + 2)
    length = lengths[bisect_left(lengths, True, key=lambda x: compute_area(x) is not None)]
    area = compute_area(length)
    assert area is not None
    return area, length


def _wrap_around(area: NDArray[np.int64], length: int) -> Grants:
    """McNaughton's rule: fill one resource block after another, for `length` slots each.

    A device's cells then form at most three rectangles, which do not overlap in time.
    """
    end = np.cumsum(area)[:, None]
    start = end - area[:, None]
    zero = np.zeros_like(end)
    edges = np.sort(np.hstack([zero, start % length, end % length, zero + length]), axis=1)
    first_slot, slots = edges[:, :-1], np.diff(edges, axis=1)
    first_rb = -((first_slot - start) // length)
    rb_count = -((first_slot - end) // length) - first_rb
    used = (slots > 0) & (rb_count > 0)
    owner = np.nonzero(used)[0]
    return Grants(first_slot[used], slots[used], first_rb[used], rb_count[used], owner=owner)
