"""SDMA: groups of devices send at once on the whole band, and zero forcing separates them."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from netsim.config import Scenario
from netsim.core.records import Floats
from netsim.link.combining import compute_leakage, compute_mean_gains, get_whitened_channels
from netsim.link.digital import DigitalUplink
from netsim.link.fading_grants import schedule_sdma
from netsim.link.grid import MAX_SLOTS
from netsim.link.uplink import Grants, Request

CANDIDATE_COUNT = 32  # devices compared for each addition to a group, which keeps the cost linear


class Sdma(DigitalUplink):
    """Groups of up to N devices send one after another, and the server's antennas separate each."""

    allocation_fields = ("bits",)

    def allocate_grid(self, request: Request, bits: Floats, gain: Floats) -> Grants:
        grid = request.grid
        group = form_groups(request, bits, gain)
        received_w = request.max_power_w * compute_mean_gains(request, group)
        slots = grid.count_slots(bits, received_w, grid.rbs)
        lengths = np.zeros(group.max() + 1)
        np.maximum.at(lengths, group, slots)
        first_slot = np.minimum(np.cumsum(lengths) - lengths, MAX_SLOTS).astype(np.int64)[group]
        zeros = np.zeros_like(slots)
        grants = Grants(first_slot, slots, zeros, zeros + grid.rbs)
        if request.channels.in_time:
            grants = schedule_sdma(request, bits, grants, group)
        return replace(grants, group=group)

    def list_idealizations(self, scenario: Scenario) -> list[str]:
        nulls = "nulls on channel estimates that do not age"
        if scenario.channel.csi == "perfect":
            nulls = "perfect channel knowledge"
        return [*super().list_idealizations(scenario), nulls]


def form_groups(request: Request, bits: Floats, gain: Floats) -> NDArray[np.intp]:
    """Return each device's group (n,), by a greedy search for the least airtime.

    A group starts with the slowest remaining device. It takes the device that most increases its
    speed-up over TDMA, for as long as one does, so no group is slower than TDMA.
    """
    grid, band_weights = request.grid, request.radio.band_rbs / request.grid.rbs
    indices = np.arange(len(bits))
    h = get_whitened_channels(request, indices, request.pilot_s)[0]  # (F, n, N)
    power = np.maximum(np.sum(np.abs(h) ** 2, axis=-1), 1e-300)
    leakage = compute_leakage(request, indices)
    solo_slots = grid.count_slots(bits, request.max_power_w * gain, grid.rbs).astype(float)
    stack = np.argsort(solo_slots, kind="stable").tolist()
    group, group_count = np.empty_like(indices), 0
    while stack:
        members, speedup = [stack.pop()], 1.0
        # Row i is member i's zero-forcing filter: its response is 1 to i, and 0 to the others.
        filters = h[:, members].conj() / power[:, members, None]  # (F, g, N)
        while stack and len(members) < h.shape[2]:
            candidates = stack[: -CANDIDATE_COUNT - 1 : -1]
            response = h[:, candidates] @ filters.mT  # (F, C, g)
            residual = h[:, candidates] - response @ h[:, members]
            residual_power = np.sum(np.abs(residual) ** 2, axis=-1, keepdims=True)
            residual_power = np.maximum(residual_power, 1e-20 * power[:, candidates, None])
            enhancement = np.sum(np.abs(filters) ** 2, axis=-1)[:, None]
            enhancement = np.concatenate(
                [enhancement + np.abs(response) ** 2 / residual_power, 1 / residual_power], -1
            )
            trials = np.column_stack([np.tile(members, (len(candidates), 1)), candidates])
            noise = 1 + leakage[:, trials].sum(axis=-1, keepdims=True) - leakage[:, trials]
            trial_gain = np.tensordot(band_weights, 1 / (enhancement * noise), 1)  # (C, g + 1)
            slots = grid.count_slots(
                bits[trials], request.max_power_w[trials] * trial_gain, grid.rbs
            )
            speedups = solo_slots[trials].sum(axis=1) / slots.max(axis=1)
            # At the rate cap many candidates tie, and the least noise enhancement decides.
            best = np.lexsort((-(trial_gain / gain[trials]).min(axis=1), -speedups))[0]
            if speedups[best] <= speedup:
                break
            speedup, added = (
                speedups[best],
                residual[:, best, None].conj() / residual_power[:, best, None],
            )
            filters = np.concatenate([filters - response[:, best, :, None] * added, added], axis=1)
            members.append(stack.pop(-1 - best))
        group[members], group_count = group_count, group_count + 1
    return group
