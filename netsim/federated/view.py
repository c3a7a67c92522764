"""What a scheduler or allocator can know."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from netsim.core.records import DeviceIds, Floats, Mask

if TYPE_CHECKING:
    from netsim.federated.allocation import Allocation
    from netsim.federated.forecast import Predictor


@dataclass(frozen=True)
class Cost:
    """The predicted cost of a round. Arrays are (n,), in the order of `Allocation.devices`.

    Attributes
    ----------
    compute_s, compute_j : array
        Local training, with the mean slowdown.
    upload_s, upload_j : array
        The time for which the device sends its update, and the energy that it draws meanwhile.
    control_j : array
        Pilots, reports and feedback.
    total_j : array
        All that the device spends in the round, reception and idling included.
    uploaded : bool array
        False for a device that would be late, or run out of energy.
    latency_s, energy_j : float
        The round's duration, and the energy of all K devices.
    mse : float or None
        The predicted error of one parameter of the sum.
    """

    compute_s: Floats
    compute_j: Floats
    upload_s: Floats
    upload_j: Floats
    control_j: Floats
    total_j: Floats
    uploaded: Mask
    latency_s: float
    energy_j: float
    mse: float | None


@dataclass(frozen=True)
class View:
    """What the server knows. Arrays are read-only, (K,) and indexed by device, unless stated.

    Attributes
    ----------
    round : int
    time_s : float
    candidates : (n,) int array
        In `select`, the devices that are free and in coverage. In `admit`, those that reported.
    count : int
        `scheduling.devices_per_round`. In `select`, less the devices that are still busy.
    rng : numpy.random.Generator
        Keyed by the seed and the round.
    channels : (K, N) complex array
        The latest channel estimates. NaN before a device's first pilots.
    gain, bits_per_symbol, channel_age_s : array
        Their ‖h‖², Shannon rate and age. The age is inf before the first pilots.
    cell, position_m, gain_db : array
        The serving cell, the position (K, 3) and the mean gain, at the round's start.
    battery_j, energy_j : array
        The energy left, which is inf if unlimited, and that spent in earlier rounds.
    samples : int array
    update_norm, staleness, loss : array
        Of the latest report. The norm and the training loss are NaN before the first.
    participations, last_selected : int array
        The number of uploads, and the last round in which the device was selected, or 0.
    min_frequency_ghz, max_frequency_ghz, max_power_dbm : array
        The hardware's limits.
    frequency_ghz, local_steps, bits : array
        What a device uses unless it is allocated otherwise. A "deadline" clock is NaN.
    accuracy, test_loss : float or None
        Of the latest evaluation.
    deadline_s, round_deadline_s : float or None
        The scenario's deadlines for training and for the upload, from the round's start.
    payload_values : int
        The number of values that each device uploads.
    """

    round: int
    time_s: float
    candidates: DeviceIds
    count: int
    rng: np.random.Generator
    channels: NDArray[np.complex128]
    gain: Floats
    bits_per_symbol: Floats
    channel_age_s: Floats
    cell: NDArray[np.intp]
    position_m: Floats
    gain_db: Floats
    battery_j: Floats
    energy_j: Floats
    samples: NDArray[np.int64]
    update_norm: Floats
    staleness: NDArray[np.int64]
    loss: Floats
    participations: NDArray[np.int64]
    last_selected: NDArray[np.int64]
    min_frequency_ghz: Floats
    max_frequency_ghz: Floats
    max_power_dbm: Floats
    frequency_ghz: Floats
    local_steps: NDArray[np.int64]
    bits: NDArray[np.int64]
    accuracy: float | None
    test_loss: float | None
    deadline_s: float | None
    round_deadline_s: float | None
    payload_values: int
    predictor: Predictor = field(repr=False)  # for netsim's own policies

    def best(self, score: NDArray[Any]) -> DeviceIds:
        """Return the `count` candidates of highest `score` (K,). NaN is first; ties are random."""
        shuffled = self.rng.permutation(self.candidates)
        scores = np.asarray(score, float)[shuffled]
        order = np.argsort(np.where(np.isnan(scores), -np.inf, -scores), kind="stable")
        return shuffled[order[: self.count]]

    def predict_cost(self, allocation: Allocation | DeviceIds) -> Cost:
        """Simulate this round on a copy of the devices' state, without training. Changes nothing.

        It uses each channel estimate while that is valid, and else the mean gain. Spikes come at
        the expected rate. The scenario's allocator completes `allocation`, unless it is the caller.
        It is available until the selection.
        """
        return self.predictor.predict_cost(allocation)
