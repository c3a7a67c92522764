"""The options of `LocalTask`, and `Learner.estimate_operations`."""

import subprocess
import sys
from dataclasses import astuple

import numpy as np
import pytest
from torch.nn.functional import cross_entropy

from netsim.config import load_scenario
from netsim.training import LocalTask, build_learner

KEYS = {"model.name": "mlp", "model.spiking": False, "devices.count": 4, "training.device": "cpu"}


def run_tasks(keys, *tasks):
    learner = build_learner(load_scenario(None, KEYS | keys))
    return learner, list(learner.train(learner.get_initial_state(), iter(tasks), 1))


def test_step_count_overrides_steps_and_epochs():
    _, (expected,) = run_tasks({"training.local_steps": 3}, LocalTask(1))
    for keys in ({}, {"training.local_epochs": 2}):
        _, (actual,) = run_tasks(keys, LocalTask(1, step_count=3))
        np.testing.assert_array_equal(actual.update, expected.update)
        assert (actual.step_count, actual.learning_rate) == (3, 0.1)


def test_default_step_count_follows_the_epochs():
    tasks = LocalTask(1), LocalTask(1, step_count=12)
    learner, (expected, actual) = run_tasks({"training.local_epochs": 1}, *tasks)
    assert learner.default_step_counts[1] == 12
    np.testing.assert_array_equal(actual.update, expected.update)


def test_gradient_offset_moves_the_update_by_the_learning_rate():
    learner, (plain,) = run_tasks({}, LocalTask(0, 1))
    offset = np.random.default_rng(0).normal(size=learner.parameter_count).astype(np.float32)
    _, (actual,) = run_tasks({}, LocalTask(0, 1, gradient_offset=offset))
    np.testing.assert_allclose(actual.update, plain.update - 0.1 * offset, atol=1e-6)


def test_loss_function_receives_the_model():
    def compute_loss(logits, labels, model):
        penalty = sum(parameter.square().sum() for parameter in model.parameters())
        return cross_entropy(logits, labels) + 0.25 * penalty

    _, (expected,) = run_tasks({"training.weight_decay": 0.5}, LocalTask(0))
    _, (actual,) = run_tasks({}, LocalTask(0, loss_function=compute_loss))
    np.testing.assert_allclose(actual.update, expected.update, atol=1e-5)


def test_label_map_replaces_the_labels():
    _, (expected, actual) = run_tasks(
        {},
        LocalTask(0, loss_function=lambda logits, labels, model: cross_entropy(logits, 9 - labels)),
        LocalTask(0, label_map=np.arange(10)[::-1]),
    )
    np.testing.assert_array_equal(actual.update, expected.update)


@pytest.mark.parametrize("epochs", ["none", 2])
@pytest.mark.parametrize("step_count", [None, 3])
def test_dense_estimate_equals_the_measured_counts(epochs, step_count):
    keys = {"devices.count": 100, "data.partition": "dirichlet", "data.dirichlet_alpha": 0.05}
    keys |= {"training.batch_size": 8, "training.local_epochs": epochs}
    learner, results = run_tasks(keys, *(LocalTask(device, step_count) for device in range(30)))
    assert learner.sample_counts[:30].min() == 0 and learner.sample_counts[:30].max() > 8
    actual = learner.estimate_operations(range(30), step_count or learner.default_step_counts[:30])
    np.testing.assert_array_equal(actual[:, 0], [astuple(result.work.dense) for result in results])


def test_dry_run_of_a_built_in_model_does_not_import_torch(tmp_path):
    program = """
import sys, netsim
keys = {"training.enabled": False, "rounds": 1, "uplink.scheme": "tdma", "model.name": "resnet18"}
netsim.run(None, sys.argv[1], keys)
print("torch" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", program, tmp_path]).strip() == b"False"
