"""The client algorithm protocol, whose base class is FedAvg. Nothing here imports torch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from netsim.config import Scenario
from netsim.core.records import Floats
from netsim.core.vectors import Vector


@dataclass
class Client:
    """One device during one local training. Vectors are (d,) float32 arrays, and read-only.

    Attributes
    ----------
    device, round, sample_count, step_count : int
    parameters : vector
        The global model, as the device received it.
    broadcast : mapping of str to vector
        The server's vectors of `ClientAlgorithm.broadcast_names`, as the device received them.
    state : dict of str to vector
        The device's vectors of `ClientAlgorithm.state_names`, which start at zero. An entry that
        is replaced is committed only if the upload succeeds.
    learning_rate : float
        The step size of this round. Set after training, for `build_payload`.
    """

    scenario: Scenario
    device: int
    round: int
    sample_count: int
    step_count: int
    parameters: Vector
    broadcast: Mapping[str, Vector]
    state: dict[str, Vector] = field(default_factory=dict)
    learning_rate: float = float("nan")


@dataclass(frozen=True)
class ServerRound:
    """What the server knows when it combines the payloads of n devices.

    Attributes
    ----------
    round : int
    weights : (n,) array
        Their weights in the sum, which add up to 1.
    step_counts : (n,) int array
    sample_fractions : (n,) array
        The fraction of all training samples that each holds.
    commit_fractions : (n,) array
        The fraction of its change of `Client.state` that each keeps: 1, unless you overwrite it.
    broadcast : dict of str to vector
        The vectors of `ClientAlgorithm.broadcast_names`, which start at zero. Replace an entry to
        change what the next round sends.
    """

    scenario: Scenario
    round: int
    weights: Floats
    step_counts: NDArray[np.int64]
    sample_fractions: Floats
    commit_fractions: Floats
    broadcast: dict[str, Vector]


class ClientAlgorithm:
    """FedAvg. Override what your algorithm does otherwise.

    Attributes
    ----------
    upload_names : tuple of str
        The model-sized vectors that each device uploads. Each costs airtime and meets the noise.
    broadcast_names : tuple of str
        The model-sized vectors that the server sends beside the parameters, at the same cost.
    state_names : tuple of str
        The model-sized vectors that each device keeps between rounds.
    needs_linear_sum : bool
        Rejects robust rules and one-bit AirComp.
    compute_loss : method `(logits, labels, model) -> tensor`, optional
        Replaces the cross-entropy.
    """

    upload_names: tuple[str, ...] = ("update",)
    broadcast_names: tuple[str, ...] = ()
    state_names: tuple[str, ...] = ()
    needs_linear_sum = False
    compute_loss: Callable[..., Any] | None = None

    def prepare(self, scenario: Scenario, step_counts: NDArray[np.int64]) -> None:
        """Set up before the first round, given each device's default number of steps, (K,)."""

    def compute_gradient_offset(self, client: Client) -> Vector | None:
        """Return a (d,) vector to add to the gradient of every local step, or None."""
        return None

    def build_payload(self, client: Client, update: Vector) -> Mapping[str, Vector]:
        """Return the vectors of `upload_names`. `update` is the change of the parameters, (d,).

        AirComp normalizes a payload as a whole, so give its vectors similar scales.
        """
        return {"update": update}

    def combine(self, server: ServerRound, sums: Mapping[str, Vector]) -> Vector:
        """Return the (d,) update for the server optimizer, from the aggregated payload."""
        return sums["update"]
