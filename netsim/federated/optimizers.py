"""The server optimizer protocol, whose base class is SGD, and the built-in optimizers."""

import math
from collections.abc import Mapping
from typing import Any

from array_api_compat import array_namespace

from netsim.core.state import validate_state_keys
from netsim.core.vectors import Vector, convert_like, create_zeros, to_numpy


class ServerOptimizer:
    """Plain SGD. A function `f(update, learning_rate)` is also accepted."""

    def compute_step(self, update: Vector, learning_rate: float) -> Vector:
        """Return the (d,) vector to add to the global parameters.

        Parameters
        ----------
        update : (d,) float32 array
            The aggregated update, which is a descent direction.
        learning_rate : float
            `aggregation.server_learning_rate`, times the discount for staleness.
        """
        return update * learning_rate


class _StatefulOptimizer(ServerOptimizer):
    """Keeps moments on the device of the updates, and copies them to the host for checkpoints."""

    def __init__(self) -> None:
        self.moments: dict[str, Vector] = {}
        self.step_count = 0

    def get_moment(self, name: str, like: Vector) -> Vector:
        moment = self.moments.get(name)
        return create_zeros(len(like), like) if moment is None else convert_like(moment, like)

    def state_dict(self) -> dict[str, Any]:
        moments = {name: to_numpy(moment) for name, moment in self.moments.items()}
        return {"moments": moments, "step_count": self.step_count}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        validate_state_keys("the server optimizer", state, self.state_dict())
        self.moments, self.step_count = dict(state["moments"]), state["step_count"]


class MomentumOptimizer(_StatefulOptimizer):
    """FedAvgM: m ← momentum · m + update, and the step is learning_rate · m."""

    def __init__(self, momentum: float = 0.9) -> None:
        super().__init__()
        self.momentum = _validate_decay("momentum", momentum)

    def compute_step(self, update: Vector, learning_rate: float) -> Vector:
        self.moments["first"] = self.momentum * self.get_moment("first", update) + update
        return learning_rate * self.moments["first"]


class AdamOptimizer(_StatefulOptimizer):
    """FedAdam: the step is learning_rate · m / (√v + tau).

    With `bias_correction`, step t = 1, 2, … is also multiplied by √(1 − β₂^(t+1)) / (1 − β₁^(t+1)),
    as in Flower. Without it, this is the algorithm of Reddi et al., from m = v = 0.
    """

    def __init__(
        self,
        beta_1: float = 0.9,
        beta_2: float = 0.99,
        tau: float = 1e-3,
        bias_correction: bool = True,
    ) -> None:
        super().__init__()
        self.beta_1, self.beta_2 = (
            _validate_decay("beta_1", beta_1),
            _validate_decay("beta_2", beta_2),
        )
        if not tau > 0:
            raise ValueError(f"tau = {tau}; expected a positive number")
        self.tau, self.bias_correction = tau, bias_correction

    def update_second_moment(self, moment: Vector, squared_update: Vector) -> Vector:
        return self.beta_2 * moment + (1 - self.beta_2) * squared_update

    def compute_step(self, update: Vector, learning_rate: float) -> Vector:
        first = self.beta_1 * self.get_moment("first", update) + (1 - self.beta_1) * update
        second = self.update_second_moment(self.get_moment("second", update), update * update)
        self.moments, self.step_count = {"first": first, "second": second}, self.step_count + 1
        if self.bias_correction:
            exponent = self.step_count + 1
            learning_rate *= math.sqrt(1 - self.beta_2**exponent) / (1 - self.beta_1**exponent)
        return learning_rate * first / (array_namespace(second).sqrt(second) + self.tau)


class YogiOptimizer(AdamOptimizer):
    """FedYogi: v moves toward update² by (1 − β₂) · update². It has no bias correction."""

    def __init__(self, beta_1: float = 0.9, beta_2: float = 0.99, tau: float = 1e-3) -> None:
        super().__init__(beta_1, beta_2, tau, bias_correction=False)

    def update_second_moment(self, moment: Vector, squared_update: Vector) -> Vector:
        direction = array_namespace(moment).sign(moment - squared_update)
        return moment - (1 - self.beta_2) * squared_update * direction


def _validate_decay(name: str, value: float) -> float:
    if not 0 <= value < 1:
        raise ValueError(f"{name} = {value}; expected 0 <= {name} < 1")
    return value
