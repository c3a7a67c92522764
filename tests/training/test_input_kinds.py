"""How frames, event counts and integers reach a model, and what they cost."""

from dataclasses import astuple

import numpy as np
import pytest
import torch
from torch import nn

from netsim import InputError, load_scenario
from netsim.training import LocalTask, build_learner

LABELS = np.arange(8) % 2


def create_learner(inputs, overrides):
    defaults = {
        "data.dataset": lambda: [(inputs, LABELS)] * 2,
        "devices.count": 1,
        "model.time_steps": 3,
        "training.local_steps": 1,
        "training.device": "cpu",
    }
    return build_learner(load_scenario(None, defaults | overrides))


def train_once(learner):
    return next(learner.train(learner.get_initial_state(), [LocalTask(0)], 1))


class RecordingModel(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers = layers

    def forward(self, inputs):
        self.last_inputs = inputs
        return self.layers(inputs)


@pytest.mark.parametrize("shape", [(5,), (4, 5), (2, 5, 6)])
def test_frame_t_is_the_input_of_step_t(shape):
    frames = np.random.default_rng(0).poisson(1, (8, 3, *shape))
    layers = nn.Sequential(nn.Flatten(), nn.Linear(np.prod(shape), 4), nn.ReLU(), nn.Linear(4, 2))
    overrides = {"model.name": RecordingModel(layers), "data.time_axis": True}
    learner = create_learner(frames, overrides | {"training.kernels": "plain"})
    learner.evaluate(learner.get_initial_state())
    actual = learner.network.model.last_inputs.unflatten(0, (8, 3))
    np.testing.assert_array_equal(actual, frames)


@pytest.mark.parametrize("kernels", ["plain", "fused"])
def test_n_events_cost_n_accumulates_per_synapse(kernels):
    frames = np.random.default_rng(0).poisson(2, (8, 3, 16))
    overrides = {
        "model": {"name": "mlp", "options": {"hidden": [7]}, "threshold": 1e9},
        "data.time_axis": True,
        "training.kernels": kernels,
    }
    work = train_once(create_learner(frames, overrides)).work
    # No hidden neuron fires. The forward pass and the weight gradient each read every event.
    expected = 2 * 7 * frames.sum()
    assert work.event_driven.accumulates == pytest.approx(expected)
    assert work.event_driven.macs == 8 * 3 * 7 * 2  # the gradient of the last layer's input
    dry_run = create_learner(
        frames,
        overrides | {"training.enabled": False, "model.spike_rate": 0, "training.batch_size": 8},
    )
    assert dry_run.estimate_operations([0], 1)[0, 1, 1] == pytest.approx(expected)


def test_fused_convolutions_match_plain_on_event_counts():
    frames = np.random.default_rng(0).poisson(1, (8, 3, 2, 10, 10))
    plain, fused = (
        train_once(create_learner(frames, {"data.time_axis": True, "training.kernels": kernels}))
        for kernels in ("plain", "fused")
    )
    np.testing.assert_allclose(fused.update, plain.update, atol=1e-4)
    assert astuple(fused.work.event_driven) == pytest.approx(astuple(plain.work.event_driven), 1e-3)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("spiking", [False, True])
def test_tokens_reach_an_embedding_exactly(precision, spiking):
    tokens = np.arange(1001, 1017, dtype=np.int16).reshape(8, 2)
    layers = nn.Sequential(nn.Embedding(1017, 4), nn.Flatten(), nn.ReLU(), nn.Linear(8, 2))
    model = {"name": RecordingModel(layers), "spiking": spiking, "encoding": "direct"}
    overrides = {"model": model, "training.precision": precision, "training.kernels": "plain"}
    learner = create_learner(tokens, overrides)
    assert train_once(learner).update.any()
    actual = learner.network.model.last_inputs
    assert actual.dtype == torch.int64 and actual.unique().tolist() == tokens.ravel().tolist()


@pytest.mark.parametrize("name", ["mlp", lambda shape, classes: nn.Linear(2, classes)])
def test_integer_features_train_as_their_floats(name):
    features, overrides = np.arange(16).reshape(8, 2), {"model.name": name, "model.spiking": False}
    expected = train_once(create_learner(features.astype(np.float32), overrides)).update
    np.testing.assert_array_equal(train_once(create_learner(features, overrides)).update, expected)


def test_missing_time_axis_is_suggested(caplog):
    frames = np.ones((8, 3, 5), np.float32)
    model = nn.Sequential(nn.Linear(5, 4), nn.ReLU(), nn.Linear(4, 2))
    with pytest.raises(InputError, match=r"data\.time_axis = true"):
        create_learner(frames, {"model.name": model})
    caplog.clear()
    create_learner(frames, {"model.name": "mlp", "training.kernels": "plain"})
    assert "data.time_axis = true" in caplog.text
