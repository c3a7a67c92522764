"""SCAFFOLD and FedNova, against literal implementations with full-batch gradients."""

import numpy as np
import pytest
import torch

from netsim import InputError
from netsim.training.drift_correction import count_effective_steps

FULL_BATCH = {
    "data.samples_per_device": 8,
    "data.partition": "shards",
    "training.learning_rate": 0.3,
    "devices.groups.slow": {"count": 2, "local_steps": 5},
}
STEP_COUNTS = [5, 5, 2, 2]


def compute_gradient(learner, device, parameters):
    indices, split = learner.device_indices[device], learner.dataset.train
    inputs = torch.tensor(split.get_inputs(indices), dtype=torch.float64).flatten(1)
    vector = torch.tensor(parameters, requires_grad=True)
    logits = inputs @ vector[:640].view(10, 64).T + vector[640:]
    torch.nn.functional.cross_entropy(logits, torch.tensor(split.labels[indices])).backward()
    return vector.grad.numpy()


def train_locally(learner, device, start, offset=0):
    parameters = start
    for _ in range(STEP_COUNTS[device]):
        parameters = parameters - 0.3 * (compute_gradient(learner, device, parameters) + offset)
    return parameters - start


def test_scaffold_matches_published_algorithm_with_partial_participation(create_simulation):
    simulation = create_simulation(FULL_BATCH | {"training.algorithm": "scaffold", "rounds": 4})
    learner, server = simulation._parts.learner, simulation._parts.server
    expected, control, controls = server.model.parameters.astype(float), 0, np.zeros((4, 650))
    for devices in ([0, 1, 2, 3], [0, 2], [1, 2, 3], [0, 3]):
        simulation.step(devices)
        updates = [train_locally(learner, k, expected, control - controls[k]) for k in devices]
        changes = -control - np.array(updates) / (0.3 * np.take(STEP_COUNTS, devices)[:, None])
        controls[devices] += changes
        expected, control = expected + np.mean(updates, 0), control + changes.sum(0) / 4
    np.testing.assert_allclose(server.model.parameters, expected, atol=2e-6)


def test_fednova_matches_published_algorithm(create_simulation):
    simulation = create_simulation(FULL_BATCH | {"training.algorithm": "fednova"})
    learner, server = simulation._parts.learner, simulation._parts.server
    expected = server.model.parameters.astype(float)
    for _ in range(3):
        simulation.step()
        normalized = [train_locally(learner, k, expected) / STEP_COUNTS[k] for k in range(4)]
        expected = expected + np.mean(STEP_COUNTS) * np.mean(normalized, 0)
    np.testing.assert_allclose(server.model.parameters, expected, atol=2e-6)


def test_effective_steps_match_fednova_closed_forms():
    assert count_effective_steps(7, 0, 0) == 7
    assert count_effective_steps(7, 0.9, 0) == pytest.approx((7 - 0.9 * (1 - 0.9**7) / 0.1) / 0.1)
    assert count_effective_steps(7, 0, 0.2) == pytest.approx((1 - 0.8**7) / 0.2)


def test_scaffold_control_stays_the_mean_of_device_controls_with_stale_updates(run_tiny):
    overrides = {
        "training.algorithm": "scaffold",
        "rounds": 10,
        "data.partition": "unequal",
        "aggregation": {"mode": "buffered", "buffer_size": 2, "staleness_exponent": 2},
        "devices.groups.slow": {"count": 1, "frequency_ghz": 0.4},
        "training.local_steps": 20,
        "storage.update_budget_mb": 0,
    }
    simulation = run_tiny(overrides)
    parts = simulation._parts
    assert simulation.get_trace().devices.staleness.max() > 0
    controls = [parts.store.state["control"][device] for device in range(4)]
    expected = np.average(controls, axis=0, weights=parts.learner.sample_counts)
    np.testing.assert_allclose(parts.server.broadcast_vectors["control"], expected, atol=1e-6)


def test_scaffold_is_charged_for_two_vectors_each_way(run_tiny):
    overrides = {"training.enabled": False, "model.options.hidden": [4000], "uplink.scheme": "tdma"}
    fedavg, scaffold = (
        run_tiny(overrides | {"training.algorithm": name, "rounds": 1}).get_trace().rounds.iloc[0]
        for name in ("fedavg", "scaffold")
    )
    assert scaffold.uplink_s / fedavg.uplink_s == pytest.approx(2, rel=0.02)
    assert scaffold.downlink_s / fedavg.downlink_s == pytest.approx(2, rel=0.04)


def test_scaffold_with_local_adam_is_rejected(create_simulation):
    overrides = {"training.algorithm": "scaffold", "training.optimizer": "adam"}
    with pytest.raises(InputError, match=r"requires training\.optimizer = .sgd"):
        create_simulation(overrides | {"training.enabled": False})
