"""Models from snnTorch, SpikingJelly and plain PyTorch, and saved weights in common layouts."""

import argparse
import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from netsim.config import load_scenario
from netsim.errors import InputError
from netsim.training import LocalTask, build_learner
from netsim.training.saved_weights import load_model

STEPS, WIDTH, BATCH = 4, 24, 20
KEYS = {"model.time_steps": STEPS, "model.encoding": "direct", "training.device": "cpu"}
KEYS |= {"devices.count": 2, "data.samples_per_device": BATCH, "training.local_steps": 3}


def create_learner(model, **keys):
    keys = {name.replace("__", "."): value for name, value in keys.items()}
    return build_learner(load_scenario(None, KEYS | {"model.name": model} | keys))


def train_device(learner):
    return next(learner.train(learner.get_initial_state(), [LocalTask(0)], 1))


class Net(nn.Module):
    """Two linear layers around `neuron`, with the forward pass `run(self, x)`."""

    def __init__(self, neuron, run):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.neuron, self.last = nn.Linear(64, WIDTH), neuron, nn.Linear(WIDTH, 10)
        self.first.weight.data *= 5
        self.run = run

    def forward(self, x):
        return self.run(self, x)


def run_layers(net, x):
    return net.last(net.neuron(net.first(x.flatten(-3))))


def run_snntorch_loop(net, sequence):
    potential, outputs = net.neuron.reset_mem(), []
    for x in sequence:
        spikes, potential = net.neuron(net.first(x.flatten(1)), potential)
        outputs.append(net.last(spikes))
    return torch.stack(outputs), potential


def repeat_steps(x):
    return x.expand(STEPS, *x.shape)


class OwnNeuron(nn.Module):
    is_spiking_neuron = True
    potential = 0

    def forward(self, current):
        self.potential = self.potential + current
        surrogate = self.potential.sigmoid()
        return (self.potential > 1) + (surrogate - surrogate.detach())

    def reset(self):
        self.potential = 0


def create_case(name):
    """Return a model, and the time-averaged logits of a static input in plain PyTorch."""
    library, form = name.split("-")
    if library == "snntorch":
        neuron = pytest.importorskip("snntorch").Leaky(0.9, init_hidden=form == "step")
        run = {
            "step": run_layers,
            "sequence": run_snntorch_loop,
            "static": lambda net, x: run_snntorch_loop(net, repeat_steps(x))[0].mean(0),
        }[form]
    elif library == "spikingjelly":
        neurons = pytest.importorskip("spikingjelly.activation_based.neuron")
        neuron = neurons.LIFNode(decay_input=False, step_mode="s" if form == "step" else "m")
        run = (lambda net, x: run_layers(net, repeat_steps(x))) if form == "static" else run_layers
    else:
        neuron, run = OwnNeuron(), run_layers

    def compute_logits(net, x):
        net.neuron.reset_mem() if library == "snntorch" else net.neuron.reset()
        if form == "step":
            return torch.stack([net(x) for _ in range(STEPS)]).mean(0)
        output = net(repeat_steps(x) if form == "sequence" else x)
        output = output[0] if isinstance(output, tuple) else output
        return output.mean(0) if output.ndim == 3 else output

    return Net(neuron, run), compute_logits


@pytest.mark.parametrize(
    "name",
    [
        *(
            f"{lib}-{form}"
            for lib in ("snntorch", "spikingjelly")
            for form in ("step", "sequence", "static")
        ),
        "own-step",
    ],
)
def test_library_model_trains_as_in_plain_pytorch(name):
    model, compute_logits = create_case(name)
    learner = create_learner(copy.deepcopy(model))
    result, indices = train_device(learner), learner.device_indices[0]
    x = torch.from_numpy(learner.dataset.train.get_inputs(indices))
    labels, spike_counts = torch.from_numpy(learner.dataset.train.labels[indices]), []

    def record_spikes(module, args, output):
        spike_counts.append((output[0] if isinstance(output, tuple) else output).sum().item())

    model.neuron.register_forward_hook(record_spikes)
    start = nn.utils.parameters_to_vector(model.parameters()).detach()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        functional.cross_entropy(compute_logits(model, x), labels).backward()
        optimizer.step()
    expected = nn.utils.parameters_to_vector(model.parameters()).detach() - start
    np.testing.assert_allclose(result.update, expected, atol=1e-5)
    neuron_steps = 3 * BATCH * STEPS * WIDTH
    assert 0 < result.work.spike_rate == pytest.approx(sum(spike_counts) / neuron_steps)
    assert result.work.event_driven.accumulates == pytest.approx(2 * 10 * sum(spike_counts))
    assert result.work.dense.neuron_updates == 2 * neuron_steps
    assert learner.estimate_operations([0], 3)[0, 0, 0] == result.work.dense.macs
    assert learner.evaluate(learner.get_initial_state()).operation_counts[1][1] > 0
    assert np.array_equal(train_device(learner).update, result.update)


@pytest.mark.parametrize(
    "run, keys, message",
    [
        (run_snntorch_loop, {"model__spiking": False}, "contains Leaky neurons"),
        (lambda net, x: run_snntorch_loop(net, x[:2]), {}, "runs 2 time steps, but model.time_st"),
        (lambda net, x: net.neuron(x.view(5))[0], {}, "accepts no supported input"),
    ],
)
def test_inconsistent_library_model_is_rejected(run, keys, message):
    with pytest.raises(InputError, match=message):
        create_learner(Net(pytest.importorskip("snntorch").Leaky(0.9), run), **keys)


def test_unmarked_spiking_model_is_not_costed_as_dense_silently(caplog):
    neuron = OwnNeuron()
    neuron.is_spiking_neuron = False
    create_learner(
        Net(neuron, lambda n, x: n.neuron.reset() or run_layers(n, x)), model__spiking=False
    )
    assert "costed as a dense network" in caplog.text
    caplog.clear()
    create_learner(Net(nn.ReLU(), run_layers), model__spiking=False)
    assert not caplog.text


def call_between_layers(activation):
    return lambda net, x: net.last(activation(net.first(x.flatten(1))))


def apply_in_place(x):
    x.relu_()
    return x


@pytest.mark.parametrize(
    "model",
    [
        Net(None, call_between_layers(functional.relu)),
        Net(None, call_between_layers(functional.relu6)),
        Net(None, call_between_layers(apply_in_place)),
        nn.Sequential(Net(None, call_between_layers(torch.relu))),
        Net(nn.ReLU6(), run_layers),
    ],
)
def test_functional_relu_trains_as_a_relu_layer(model):
    expected = train_device(create_learner(Net(nn.ReLU(), run_layers), model__neuron="plif"))
    actual = train_device(create_learner(model, model__neuron="plif"))
    np.testing.assert_array_equal(np.sort(actual.update), np.sort(expected.update))
    assert actual.work == expected.work and actual.work.spike_rate > 0


@pytest.mark.parametrize(
    "model, spiking, message",
    [
        (Net(nn.GELU(), run_layers), True, "uses gelu, which cannot be converted"),
        (Net(None, call_between_layers(torch.tanh)), True, "uses tanh"),
        (nn.Sequential(Net(nn.ReLU(), run_layers), nn.Softmax(1)), False, "must return logits"),
        (Net(nn.ReLU(), lambda net, x: run_layers(net, x).softmax(-1)), True, "ends in a softmax"),
        (Net(nn.ReLU(), lambda net, x: run_layers(net, x).sigmoid()), False, "ends in a sigmoid"),
    ],
)
def test_unsupported_activation_is_named(model, spiking, message):
    with pytest.raises(InputError, match=message):
        create_learner(model, model__spiking=spiking)


def add_prefix(prefix, state_dict):
    return {prefix + name: value for name, value in state_dict.items()}


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: nn.DataParallel(model).state_dict(),
        lambda model: add_prefix("module._orig_mod.", model.state_dict()),
        lambda model: {"state_dict": add_prefix("net.", model.state_dict()) | {"w": torch.ones(1)}},
        lambda model: {
            "model": model.state_dict(),
            "ema": {name: 0 * value for name, value in model.state_dict().items()},
            "optimizer": torch.optim.SGD(model.parameters()).state_dict(),
            "args": argparse.Namespace(lr=0.1),
            "accuracy": np.float64(0.9),
        },
        lambda model: {"weights": model.state_dict(), "loss": torch.tensor(0.1)},
    ],
)
def test_saved_weights_load_from_common_layouts(wrap, tmp_path):
    expected, actual = (nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4)) for _ in range(2))
    expected(torch.randn(5, 3))
    torch.save(wrap(copy.deepcopy(expected)), tmp_path / "weights.pt")
    load_model(actual, str(tmp_path / "weights.pt"))
    torch.testing.assert_close(actual.state_dict(), expected.state_dict())


@pytest.mark.parametrize(
    "wrap, message",
    [
        (lambda model: {"a": model.state_dict(), "b": model.state_dict()}, "several.*'a', 'b'"),
        (lambda model: model, r"torch\.save\(model\.state_dict\(\)"),
        (lambda model: {"epoch": 3}, "not a state dict"),
    ],
)
def test_unusable_weights_are_rejected(wrap, message, tmp_path):
    torch.save(wrap(model := nn.Linear(3, 4)), tmp_path / "weights.pt")
    with pytest.raises(InputError, match=message):
        load_model(model, str(tmp_path / "weights.pt"))
