"""The continuous allocation problem of one round, for n devices. Arrays are (n,)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from netsim.config.devices import HardwareProfile
from netsim.core.records import Floats
from netsim.devices.processor import ComputeDemand


@dataclass(frozen=True)
class ComputeProblem:
    """Local training, which all devices end by one common time."""

    profiles: Sequence[HardwareProfile]
    profile_index: NDArray[np.intp]
    demand: ComputeDemand
    start_s: Floats  # when each device starts, after the earliest
    idle_w: Floats  # which a device does not draw while it computes
    fixed_ghz: Floats  # NaN where the clock is free


class LinkProblem(NamedTuple):
    """The digital uploads of one cell.

    A device that sends x nats per symbol draws `unit_w` · (eˣ − 1) on each channel that it uses,
    and needs `size_s` / x channel-seconds. Under OFDMA a channel is a resource block. Under TDMA
    the band is one channel.
    """

    size_s: Floats
    unit_w: Floats
    circuit_w: Floats  # drawn on top while sending, less the idle power
    max_w: Floats  # the amplifier's draw at the power limit
    min_rate: Floats  # bounds on x
    max_rate: Floats
    signaling_s: float  # for which a device also draws its upload power, in pilots and reports
    channel_count: float
    time_shared: (
        bool  # whether devices take turns on a channel, as they must if they outnumber them
    )


@dataclass(frozen=True)
class LinkSolution:
    """The uploads of one cell."""

    rate: Floats  # nats per symbol
    width: Floats  # the channels offered to each device, averaged over the upload
    energy_j: Floats


@dataclass(frozen=True)
class Solution:
    compute_s: float
    upload_s: float
    frequency_ghz: Floats
    links: list[LinkSolution]  # by cell
