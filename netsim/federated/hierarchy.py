"""Hierarchical rounds (HierFAVG): each cell has its own model between two cloud rounds."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from netsim.core.vectors import Vector, convert_like, is_finite
from netsim.federated.aggregators import Aggregator
from netsim.federated.server import Server
from netsim.training.algorithms import ServerRound
from netsim.training.interface import ModelState

STATE_KEY = "edge_models"


class HierarchicalServer(Server):
    """`model` is the cloud's. A cell adds its sums to its own copy, without the server optimizer.

    After every `aggregation.edge_rounds` rounds, the cloud averages the cells' changes, weighted
    by the samples that went into them, and gives that to the server optimizer.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        # By cell: the change from the cloud's parameters, the buffers, and the weight.
        self.edge_models: dict[int, tuple[Vector, Vector, float]] = {}

    def get_model(self, cell: int) -> ModelState:
        if cell not in self.edge_models:
            return self.model
        change, buffers, _ = self.edge_models[cell]
        return ModelState(self.model.parameters + change, buffers)

    def split_cells(self, count: int) -> list[slice]:
        return [slice(index, index + 1) for index in range(count)]

    def update_model(
        self,
        cell: int,
        sums: Mapping[str, Vector],
        buffers: Vector,
        server_round: ServerRound,
        damping: float,
    ) -> bool:
        change, _, weight = self.edge_models.get(cell, (0, None, 0.0))
        change = change + damping * self.combine_sums(server_round, sums)
        if is_valid := is_finite(change):
            self.edge_models[cell] = (
                change,
                buffers,
                weight + float(server_round.sample_fractions.sum()),
            )
        return is_valid

    def finish_round(self, round_number: int) -> bool:
        if round_number % self.scenario.aggregation.edge_rounds or not self.edge_models:
            return True
        models = [self.edge_models.pop(cell) for cell in sorted(self.edge_models)]
        changes, buffers, totals = zip(*models, strict=True)
        weights, mean = np.array(totals) / sum(totals), Aggregator()
        return self.take_step(mean.aggregate(changes, weights), mean.aggregate(buffers, weights), 1)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {STATE_KEY: dict(self.edge_models)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        like = self.model.parameters
        self.edge_models = {
            cell: (convert_like(change, like), convert_like(buffers, like), weight)
            for cell, (change, buffers, weight) in state[STATE_KEY].items()
        }
