"""Hierarchical rounds, and resuming with each algorithm's state."""

import numpy as np
import pytest

import netsim
from netsim import InputError
from netsim.training.interface import LocalTask, ModelState

TWO_CELLS = {
    "devices.count": 6,
    "devices.groups.east": {"count": 2, "center_m": [500, 0, 0]},
    "cells": {"west": {"position_m": [50, 0, 20]}, "east": {"position_m": [550, 0, 20]}},
    "backhaul.links": {
        name: {"between": [name, "cloud"], "delay_s": 0.1, "energy_j_per_bit": 1e-6}
        for name in ("west", "east")
    },
}


def test_cloud_model_matches_literal_hierarchical_averaging(create_simulation):
    overrides = {"rounds": 4, "aggregation": {"edge_rounds": 2, "server_learning_rate": 0.7}}
    simulation = create_simulation(TWO_CELLS | overrides | {"data.partition": "unequal"})
    learner, server = simulation._parts.learner, simulation._parts.server
    cloud, cells, counts = server.model.parameters, ([0, 1], [2, 3, 4, 5]), learner.sample_counts
    for first_round in (1, 3):
        edges = [cloud, cloud]
        for round_number in (first_round, first_round + 1):
            np.testing.assert_allclose(server.model.parameters, cloud, atol=1e-6)
            simulation.step()
            for index, devices in enumerate(cells):
                state = ModelState(np.float32(edges[index]), server.model.buffers)
                updates = [
                    r.update for r in learner.train(state, map(LocalTask, devices), round_number)
                ]
                edges[index] = edges[index] + np.average(updates, 0, counts[devices])
        mean = np.average(edges, 0, [counts[devices].sum() for devices in cells])
        cloud = cloud + 0.7 * (mean - cloud)
    np.testing.assert_allclose(server.model.parameters, cloud, atol=1e-6)


def test_backhaul_cost_falls_by_the_edge_round_count(run_tiny):
    overrides = TWO_CELLS | {"rounds": 6, "training.enabled": False}
    flat, hierarchical = (
        run_tiny(overrides | {"aggregation.edge_rounds": count}).get_trace().rounds
        for count in (1, 3)
    )
    assert (hierarchical.backhaul_j > 0).tolist() == [True, False, True] * 2
    for column in ("backhaul_j", "backhaul_s"):
        assert flat[column].sum() == pytest.approx(3 * hierarchical[column].sum())


def test_scaffold_is_rejected(create_simulation):
    with pytest.raises(InputError, match="do not reach the cloud"):
        create_simulation({"training.algorithm": "scaffold", "aggregation.edge_rounds": 2})


BUFFERED = {"aggregation.mode": "buffered", "aggregation.buffer_size": 4, "devices.slowdown": 30}
PRIVATE = {"privacy.clip_norm": 0.1, "privacy.noise_multiplier": 0.01}
COMBINATIONS = {
    "scaffold": BUFFERED
    | PRIVATE
    | {"training.algorithm": "scaffold", "aggregation.server_optimizer": "adam"}
    | {"uplink.scheme": "aircomp", "storage.update_budget_mb": 0},
    "robust": BUFFERED
    | {"training.algorithm": "fednova", "aggregation.server_optimizer": "momentum"}
    | {"uplink.scheme": "tdma", "uplink.top_k_fraction": 0.2, "aggregation.rule": "krum"}
    | {"devices.groups.east.attack": "little-is-enough", "aggregation.edge_rounds": 2},
    "one-bit": PRIVATE
    | {"uplink.scheme": "one-bit", "aggregation.group_count": 2, "aggregation.edge_rounds": 2}
    | {"channel.fading": "block", "channel.csi": "estimated", "devices.speed_mps": 5},
}


@pytest.mark.parametrize("overrides", COMBINATIONS.values(), ids=COMBINATIONS)
def test_resumed_run_has_identical_tables(
    create_simulation, run_tiny, same_tables, tmp_path, overrides
):
    overrides = TWO_CELLS | {"rounds": 5, "model.options.hidden": [6]} | overrides
    with create_simulation(overrides, tmp_path / "resumed") as simulation:
        for _ in range(3):
            simulation.step()
    run_tiny(overrides, tmp_path / "resumed", resume=True)
    assert run_tiny(overrides, tmp_path / "whole").get_trace().rounds.loss.nunique() > 2
    same_tables(tmp_path / "resumed", tmp_path / "whole")


def test_allocator_meets_deadline_in_edge_and_cloud_rounds(run_tiny):
    overrides = {"rounds": 3, "training.enabled": False, "aggregation.edge_rounds": 3}
    overrides |= {"scheduling.allocator": "min-energy", "scheduling.round_deadline_s": 0.25}
    overrides |= {"uplink.scheme": "tdma", "model.options.hidden": [1000]}
    assert run_tiny(TWO_CELLS | overrides).get_trace().rounds.participants.tolist() == [6] * 3


def test_run_that_ends_before_the_first_cloud_round_is_rejected(create_simulation):
    with pytest.raises(netsim.InputError, match="rounds = 3 is below"):
        create_simulation({"aggregation.edge_rounds": 5})
