"""The records that an uplink scheme receives and returns."""

import math
from collections.abc import Iterable, MutableMapping
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from netsim.channel.channels import Channels
from netsim.config import Scenario
from netsim.core.records import DeviceIds, Floats, Mask
from netsim.core.vectors import Vector
from netsim.link.grid import Grid
from netsim.link.radio import Radio


class BeamDesigner(Protocol):
    def design(
        self,
        effective: NDArray[np.complex128],
        sending: Mask,
        seed: int,
        budget_s: float,
        targets: Floats | None = None,
    ) -> tuple[NDArray[np.complex128], list[Design]]:
        """Return a beam (B, N) for each block's channels (B, n, N) that are `sending` (B, n)."""

    def select(
        self, effective: NDArray[np.complex128], max_value: float, budget_s: float
    ) -> tuple[Mask, Design]:
        """Return the most devices (n,) that have a beam of ‖m‖² ≤ `max_value` in every block."""


@dataclass(frozen=True)
class Request:
    """The upload of n devices in one cell.

    Attributes
    ----------
    channels : Channels
        `estimate(devices, time_s)` and `true(devices, time_s)` return (T, F, n, N) arrays.
    cell : int
    parameters : int
        The number of values that each device sends: d for each vector of the payload.
    pilot_s, time_s : float
        When the pilots were sent, and now.
    devices : (n,) int array
    weights : (n,) array
        Positive, with a sum of 1.
    mean, std : (n,) array
        μ and ν of each update.
    max_power_w, bits, bandwidth_fraction : (n,) array
        Each device's allocation. The fraction is NaN where the scheme decides.
    correlation : float
        Between two updates. In `plan`, it is that of the previous round.
    grants : Grants or None
        Set from `plan` on.
    feedback_s : float
        The duration of the server's feedback. Set from `predict` on.
    design_budget_s : float
        The time that `scheduling.round_deadline_s` leaves for designs.
    covariance : complex array, optional
        With `uplink.shared_spectrum`, that of noise plus interference over the noise power: an
        (N, N) matrix for each band of a digital link, or for each design of AirComp.
    pilot_count : int
        With `uplink.shared_spectrum`, the devices of all cells, whose pilots are orthogonal.
    """

    radio: Radio
    channels: Channels
    beamformer: BeamDesigner
    cell: int
    parameters: int
    pilot_s: float
    time_s: float
    devices: DeviceIds
    weights: Floats
    mean: Floats
    std: Floats
    max_power_w: Floats
    bits: NDArray[np.int64]
    bandwidth_fraction: Floats
    correlation: float = 0.0
    grants: Grants | None = None
    feedback_s: float = 0.0
    design_budget_s: float = math.inf
    covariance: NDArray[np.complex128] | None = None
    pilot_count: int = 0

    @property
    def grid(self) -> Grid:
        """The uplink's resource blocks and noise."""
        return self.radio.data_grid

    @property
    def scenario(self) -> Scenario:
        """The run's configuration."""
        return self.radio.scenario

    def only(self, keep: Mask | NDArray[np.intp]) -> Self:
        """Return the upload of `keep`, a mask (n,) or indices, with renormalized weights."""
        names = ("devices", "weights", "mean", "std", "max_power_w", "bits", "bandwidth_fraction")
        arrays = {name: getattr(self, name)[keep] for name in names}
        if len(arrays["weights"]):
            arrays["weights"] = arrays["weights"] / arrays["weights"].sum()
        return replace(self, **arrays, grants=None)


@dataclass(frozen=True)
class Grants:
    """P rectangles of the resource grid: by default, one for each device.

    Attributes
    ----------
    first_slot, slots : (P,) int array
        Counted from the start of the upload.
    first_rb, rb_count : (P,) int array
    shared : bool
        Whether all devices send on the same rectangle.
    owner : (P,) int array, optional
        Indices into `request.devices`. A device's rectangles must not overlap in time.
    group : (n,) int array, optional
        With one rectangle for each device: those of a group start together on the same resource
        blocks, and zero forcing separates them.
    """

    first_slot: NDArray[np.int64]
    slots: NDArray[np.int64]
    first_rb: NDArray[np.int64]
    rb_count: NDArray[np.int64]
    shared: bool = False
    owner: NDArray[np.intp] | None = None
    min_gain: Floats | None = None  # (P,) block fading: the lowest ‖h‖² inside each rectangle
    group: NDArray[np.intp] | None = None

    @classmethod
    def one_for_all(cls, devices: int, slots: int, rbs: int) -> Self:
        """Return a shared rectangle of `slots` by `rbs`, for this number of `devices`."""
        zeros = np.zeros(devices, np.int64)
        return cls(zeros, zeros + slots, zeros, zeros + rbs, shared=True)

    @property
    def owners(self) -> NDArray[np.intp]:
        return np.arange(len(self.slots)) if self.owner is None else self.owner

    @property
    def end_slot(self) -> int:
        return int((self.first_slot + self.slots).max())

    def sum_by_device(self, values: NDArray) -> Floats:
        """Return the sum (n,) of `values` (P,) over each device's rectangles."""
        return np.bincount(self.owners, values).astype(float, copy=False)

    def compute_end_slots(self) -> NDArray[np.int64]:
        """Return the end (n,) of each device's last rectangle."""
        if self.owner is None:
            return self.first_slot + self.slots
        end_slots = np.zeros(self.owner.max() + 1, np.int64)
        np.maximum.at(end_slots, self.owner, self.first_slot + self.slots)
        return end_slots

    def compute_overlap(self, edges: NDArray[np.int64]) -> NDArray[np.int64]:
        """Return the slots (T, P) of each rectangle between the T + 1 slot indices `edges`."""
        return np.diff(np.clip(edges[:, None] - self.first_slot, 0, self.slots), axis=0)

    def split_by_order(self) -> list[NDArray[np.intp]]:
        """Return the indices of every device's first rectangle, then of every second, and so on."""
        if self.owner is None:
            return [self.owners]
        order = np.lexsort((self.first_slot, self.owner))
        rank = np.arange(len(order)) - np.searchsorted(self.owner[order], self.owner[order])
        return [order[rank == index] for index in range(rank.max() + 1)]


@dataclass(frozen=True)
class Design:
    """One solved beam problem, which becomes a row of the `designs` table."""

    block: int
    method: str
    devices: int
    value: float
    lower_bound: float
    certified: bool
    nodes: int
    hit_limit: bool
    delay_s: float
    used: bool = True  # false for a trial that was repeated


@dataclass(frozen=True)
class Plan:
    """The server's decision, made before anything is sent.

    Attributes
    ----------
    weights : (n,) array
        With a sum of 1. A weight of 0 excludes the device.
    power_w : (n,) array
        The mean radiated power over each device's grants.
    designs : tuple of Design
        Their delays are charged.
    mse_designed : float, optional
        The error of one parameter, if the channel estimates were exact.
    feedback_values : int
        The 32-bit values for each device in a feedback message.
    detail : any
        Passed on to `predict` and `receive`.
    feedback_messages : int
    """

    weights: Floats
    power_w: Floats
    designs: tuple[Design, ...] = ()
    mse_designed: float | None = None
    feedback_values: int = 2
    detail: Any = None
    feedback_messages: int = 1
    transceiver: Any = None  # AirComp's beams and transmit coefficients, which netsim fills in
    interferers: Any = None  # what all cells send on AirComp's symbols, which netsim fills in
    groups: tuple[GroupPlan, ...] = ()  # the separate sums for a robust rule, which netsim fills in


@dataclass(frozen=True)
class GroupPlan:
    """One of the separate sums of a cell's upload."""

    indices: NDArray[np.intp]  # into the devices of the cell's request
    weight: float  # its fraction of the cell's weight
    request: Request
    plan: Plan
    start_s: float = 0.0  # from the start of the upload

    def update_request(self, cell_request: Request) -> Request:
        """Return `request`, with what `cell_request` has gained since the plan was made."""
        return replace(
            self.request,
            time_s=cell_request.time_s + self.start_s,
            feedback_s=cell_request.feedback_s,
            correlation=cell_request.correlation,
        )


@dataclass(frozen=True)
class Transmission:
    """What the devices of a request send. A plug-in's vectors are NumPy arrays.

    Attributes
    ----------
    updates : iterable of n read-only vectors
        Loaded one at a time, and as often as needed.
    exact : vector
        Their sum under the plan's weights.
    rng : numpy.random.Generator
        Keyed by the round and the cell.
    memory : mutable mapping of device to vector
        Kept between rounds.
    interfering_updates : iterable of read-only vectors
        With `uplink.shared_spectrum`, those of `plan.interferers.devices`.
    """

    updates: Iterable[Vector]
    exact: Vector
    rng: np.random.Generator
    memory: MutableMapping[int, Vector]
    interfering_updates: Iterable[Vector] = ()
