"""The records that packages exchange."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Self

import numpy as np
from numpy.typing import NDArray

from netsim.core.vectors import Moments, Vector

type DeviceIds = NDArray[np.intp]
type Floats = NDArray[np.float64]
type Mask = NDArray[np.bool_]


class Status(IntEnum):
    """A device's state in a round. Checkpoints store the values, and tables the labels."""

    IDLE = 0
    UPLOADED = 1
    COMPUTING = 2
    WAITING = 3
    LATE = 4
    DEAD = 5
    LEFT = 6
    OFFLINE = 7
    UNREACHABLE = 8
    NO_DATA = 9
    DIVERGED = 10
    REJECTED = 11
    LOW_BATTERY = 12
    EXCLUDED = 13

    @property
    def label(self) -> str:
        return STATUS_LABELS[self]


STATUS_LABELS = (
    *("idle", "uploaded", "computing", "waiting", "late", "dead", "left", "offline"),
    *("unreachable", "no-data", "diverged", "rejected", "low-battery", "excluded"),
)


@dataclass(frozen=True)
class Operations:
    """Operation counts for one kind of processor, forward and backward together."""

    macs: float
    accumulates: float
    neuron_updates: float
    memory_bytes: float


@dataclass(frozen=True)
class Work:
    """One local training, as a dense and as an event-driven processor would execute it."""

    dense: Operations
    event_driven: Operations
    spike_rate: float | None  # spikes per neuron and time step; None for an ANN


@dataclass(frozen=True)
class ClientUpdate:
    """What one device has to send after local training.

    Attributes
    ----------
    device : int
    vectors : mapping of str to (d,) float32 array
        The payload, by the names in `ClientAlgorithm.upload_names`. FedAvg's is `"update"`.
    buffers : (b,) float32 array
        The model's floating-point buffers, which use the control link.
    loss : float or None
        The mean training loss.
    moments : Moments or None
        The mean, standard deviation and norm to report. None computes them from `vectors`.
    state : mapping of str to (d,) float32 array
        Device state, which is committed only if the upload succeeds.
    """

    device: int
    vectors: Mapping[str, Vector]
    buffers: Vector
    loss: float | None = None
    moments: Moments | None = None
    state: Mapping[str, Vector] = field(default_factory=dict)

    def map_vectors(self, function: Callable[[Vector], Vector]) -> Self:
        """Return a copy with `function` applied to each vector of the payload."""
        vectors = {name: function(vector) for name, vector in self.vectors.items()}
        return replace(self, vectors=vectors, moments=None)
