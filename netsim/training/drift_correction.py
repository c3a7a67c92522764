"""Client algorithms that correct for unequal data and unequal work: SCAFFOLD and FedNova."""

from collections.abc import Mapping
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from netsim.config import Scenario
from netsim.core.vectors import Vector
from netsim.errors import InputError
from netsim.training.algorithms import Client, ClientAlgorithm, ServerRound
from netsim.training.learning_rate import compute_learning_rate


@lru_cache(maxsize=4096)
def count_effective_steps(step_count: int, momentum: float, proximal_rate: float) -> float:
    """Return the distance that SGD moves under a constant gradient, in plain SGD steps.

    This is FedNova's ‖a‖₁. `proximal_rate` is FedProx's μ times the learning rate.
    """
    # One step on the state (distance, velocity, gradient).
    velocity = [-proximal_rate, momentum, 1]
    transition = np.array([np.add(velocity, [1, 0, 0]), velocity, [0, 0, 1]], float)
    return float(np.linalg.matrix_power(transition, step_count)[0, 2])


def _count_round_steps(scenario: Scenario, step_count: int, round_number: int) -> float:
    config = scenario.training
    proximal_rate = config.proximal_mu * compute_learning_rate(config, round_number)
    return count_effective_steps(step_count, config.momentum, proximal_rate)


class FedNova(ClientAlgorithm):
    """Averages the updates per effective step, so that a device with more steps gains no weight."""

    def build_payload(self, client: Client, update: Vector) -> Mapping[str, Vector]:
        # Scaled by the typical step count, so that a clip norm or an error target keeps its size.
        steps = _count_round_steps(client.scenario, client.step_count, client.round)
        return {"update": update * (self.typical_step_count / steps)}

    def combine(self, server: ServerRound, sums: Mapping[str, Vector]) -> Vector:
        step_counts = server.step_counts.tolist()
        steps = [_count_round_steps(server.scenario, count, server.round) for count in step_counts]
        return sums["update"] * float(server.weights @ steps / self.typical_step_count)

    def prepare(self, scenario: Scenario, step_counts: NDArray[np.int64]) -> None:
        self.typical_step_count = _count_typical_steps(scenario, step_counts)


class Scaffold(ClientAlgorithm):
    """Adds c − c_k to each local gradient, where c_k is device k's latest mean gradient.

    The server's control variate c is the mean of all c_k, weighted by their sample counts.
    """

    upload_names = ("update", "control")
    broadcast_names = ("control",)
    state_names = ("control",)
    needs_linear_sum = True

    def prepare(self, scenario: Scenario, step_counts: NDArray[np.int64]) -> None:
        self.typical_step_count = _count_typical_steps(scenario, step_counts)

    def compute_gradient_offset(self, client: Client) -> Vector:
        return client.broadcast["control"] - client.state["control"]

    def build_payload(self, client: Client, update: Vector) -> Mapping[str, Vector]:
        steps = _count_round_steps(client.scenario, client.step_count, client.round)
        change = update * (-1 / (client.learning_rate * steps)) - client.broadcast["control"]
        client.state["control"] = client.state["control"] + change
        scale = self._get_control_scale(client.scenario, client.round)
        return {"update": update, "control": change * scale}

    def combine(self, server: ServerRound, sums: Mapping[str, Vector]) -> Vector:
        # Staleness, or a scheduler, can make the weights differ from the sample fractions. A
        # device then keeps only the part of its change that c received, so c stays their mean.
        ratios = server.weights / server.sample_fractions
        server.commit_fractions[:] = ratios / ratios.max()
        scale = float(ratios.max()) * self._get_control_scale(server.scenario, server.round)
        server.broadcast["control"] = server.broadcast["control"] + sums["control"] / scale
        return sums["update"]

    def _get_control_scale(self, scenario: Scenario, round_number: int) -> float:
        """Return the factor that gives a change of c_k the size of an update, for the uplink."""
        config = scenario.training
        if scenario.aggregation.mode != "synchronous":  # a sum mixes several rounds' updates
            return config.learning_rate * self.typical_step_count
        return compute_learning_rate(config, round_number) * self.typical_step_count


def _count_typical_steps(scenario: Scenario, step_counts: NDArray[np.int64]) -> float:
    if (config := scenario.training).optimizer != "sgd":
        raise InputError(
            f"training.algorithm = {config.algorithm} derives gradients from SGD's steps, so it "
            f'requires training.optimizer = "sgd", not {config.optimizer!r}'
        )
    median = int(np.median(step_counts[step_counts > 0]))
    return _count_round_steps(scenario, median, 1)
