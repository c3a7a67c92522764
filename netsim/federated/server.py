"""The global model, and its update from the aggregated payload."""

import logging
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from netsim.config import Scenario
from netsim.core.records import Floats
from netsim.core.registry import Component
from netsim.core.rng import create_rng
from netsim.core.state import validate_state_keys
from netsim.core.vectors import Vector, convert_like, create_zeros, is_finite, make_read_only
from netsim.errors import InputError
from netsim.federated.robust_rules import RobustAggregator
from netsim.federated.validation import call_component, validate_vector
from netsim.link.compression import quantize
from netsim.training.algorithms import ServerRound
from netsim.training.interface import ModelState

logger = logging.getLogger(__name__)


class Server:
    """Exists only in a run with training."""

    def __init__(
        self,
        scenario: Scenario,
        model: ModelState,
        algorithm: Component,
        aggregator: Component,
        estimate_buffers: Callable[[ModelState], Vector] | None,
    ) -> None:
        """With `estimate_buffers`, the devices send no buffers, and the server computes its own."""
        config = scenario.aggregation
        self.scenario, self.model, self.algorithm = scenario, model, algorithm
        self.aggregator, self.estimate_buffers = aggregator, estimate_buffers
        self.optimizer = Component(
            "aggregation.server_optimizer", config.server_optimizer, config.server_optimizer_options
        )
        zeros = create_zeros(len(model.parameters), model.parameters)
        self.broadcast_vectors = dict.fromkeys(algorithm.instance.broadcast_names, zeros)

    def get_model(self, cell: int) -> ModelState:
        """Return the model that the devices of `cell` train."""
        return self.model

    def split_cells(self, count: int) -> list[slice]:
        """Return which of the `count` cells' sums go into each call of `update_model`."""
        return [slice(0, count)]

    def encode_broadcast(
        self, round_number: int, cell: int
    ) -> tuple[ModelState, dict[str, Vector]]:
        """Return the model and the algorithm's vectors as the devices decode them."""
        rng, bits = (
            create_rng(self.scenario.seed, "broadcast", round_number),
            self.scenario.downlink.bits,
        )
        model = self.get_model(cell)
        model = ModelState(quantize(model.parameters, bits, rng), model.buffers)
        vectors = self.broadcast_vectors.items()
        return model, {name: make_read_only(quantize(v, bits, rng)) for name, v in vectors}

    def aggregate(self, sums: Iterable[Vector], weights: Floats, size: int) -> Vector:
        rule = self.aggregator.instance
        if isinstance(rule, RobustAggregator) and len(weights) < rule.min_vector_count:
            logger.warning(
                "aggregation.rule = %s received fewer than %d vectors from a cell, too few to "
                "reject an attacker",
                *(self.aggregator.name, rule.min_vector_count),
            )
        payload = call_component(self.aggregator, "aggregate", sums, weights)
        return validate_vector(self.aggregator, "aggregate", payload, self.model.parameters, size)

    def update_model(
        self,
        cell: int,
        sums: Mapping[str, Vector],
        buffers: Vector,
        server_round: ServerRound,
        damping: float,
    ) -> bool:
        """Apply `sums` to the model of `cell`. Return False, and keep it, if that is not finite."""
        if not self.take_step(self.combine_sums(server_round, sums), buffers, damping):
            return False
        vectors, like = server_round.broadcast, self.model.parameters
        self.broadcast_vectors = {
            name: validate_vector(self.algorithm, "combine", vectors.get(name), like)
            for name in self.broadcast_vectors
        }
        return True

    def finish_round(self, round_number: int) -> bool:
        """Do what is due after each round, with or without uploads. Return as `update_model`."""
        return True

    def combine_sums(self, server_round: ServerRound, sums: Mapping[str, Vector]) -> Vector:
        update = call_component(self.algorithm, "combine", server_round, sums)
        return validate_vector(self.algorithm, "combine", update, self.model.parameters)

    def take_step(self, update: Vector, buffers: Vector, damping: float) -> bool:
        parameters = self.model.parameters
        learning_rate = self.scenario.aggregation.server_learning_rate * damping
        step = call_component(self.optimizer, "compute_step", update, learning_rate)
        parameters = parameters + validate_vector(self.optimizer, "compute_step", step, parameters)
        if not is_finite(parameters):
            return False
        if self.estimate_buffers and len(buffers):
            buffers = convert_like(self.estimate_buffers(ModelState(parameters, buffers)), buffers)
        self.model = ModelState(parameters, buffers)
        return True

    def state_dict(self) -> dict[str, Any]:
        state = {"parameters": self.model.parameters, "buffers": self.model.buffers}
        return state | {f"broadcast:{name}": v for name, v in self.broadcast_vectors.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        validate_state_keys("the server", state, self.state_dict())
        current = Server.state_dict(self)  # without a subclass's keys
        for key, like in current.items():
            if (shape := np.shape(state[key])) != tuple(like.shape):
                raise InputError(f"the server's {key} has shape {shape}; expected {like.shape}")
        loaded = {key: convert_like(state[key], like) for key, like in current.items()}
        self.model = ModelState(loaded["parameters"], loaded["buffers"])
        self.broadcast_vectors = {n: loaded[f"broadcast:{n}"] for n in self.broadcast_vectors}
