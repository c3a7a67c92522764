"""Architectures, neuron models and optimizers, against SpikingJelly and torch."""

import math
from dataclasses import asdict

import numpy as np
import pytest
import torch
from torch import nn

import netsim
from netsim.config import load_scenario
from netsim.config.learning import ModelConfig, TrainingConfig
from netsim.data.samples import DatasetSpec
from netsim.errors import InputError
from netsim.training import LocalTask, build_learner
from netsim.training.architectures import summarize_architecture
from netsim.training.kernels.cpu.layers import CPU_CLASSES
from netsim.training.models import SewBlock, build_model
from netsim.training.network import Network
from netsim.training.neurons import create_neuron
from netsim.training.optimizers import LocalOptimizer
from netsim.training.probe import summarize_plugin

STEPS = 4


@pytest.mark.parametrize("is_fused", [False, True])
@pytest.mark.parametrize("name", ["if", "plif"])
def test_neuron_with_arctan_surrogate_matches_spikingjelly(name, is_fused):
    neuron = pytest.importorskip("spikingjelly.activation_based.neuron")
    options = {"surrogate_function": neuron.base_node.surrogate.ATan(2.0), "step_mode": "m"}
    plif = neuron.ParametricLIFNode(5.0, decay_input=False, **options)  # keeps 1 − 1/τ
    reference = plif if name == "plif" else neuron.IFNode(**options)
    layer = create_neuron(ModelConfig(neuron=name, leak=0.8, surrogate="arctan", time_steps=STEPS))
    currents, weights = torch.randn(2, 3, STEPS, 20, generator=torch.manual_seed(0)) + 0.4
    currents.requires_grad_()
    expected = reference(currents.transpose(0, 1)).transpose(0, 1)
    module = CPU_CLASSES.fuse_neuron(layer) if is_fused else layer
    actual = module(currents.flatten(0, 1)).view_as(currents)
    assert torch.equal(actual, expected) and 0.1 < actual.mean() < 0.9
    gradients = torch.autograd.grad(actual, [currents, *layer.parameters()], weights)
    references = torch.autograd.grad(expected, [currents, *reference.parameters()], weights)
    torch.testing.assert_close(gradients[0], references[0], atol=1e-5, rtol=1e-4)
    if name == "plif":  # SpikingJelly learns the logit of 1 − λ
        torch.testing.assert_close(gradients[1], -references[1], atol=1e-5, rtol=1e-4)


def test_sew_resnet_matches_spikingjelly():
    sew_resnet = pytest.importorskip("spikingjelly.activation_based.model.sew_resnet")
    from spikingjelly.activation_based import functional, neuron

    config = ModelConfig(name="sew-resnet18", neuron="if", time_steps=2)
    model = build_model(config, DatasetSpec((3, 16, 16), 10, 0)).double()
    reference = sew_resnet.sew_resnet18(cnf="ADD", spiking_neuron=neuron.IFNode, num_classes=10)
    functional.set_step_mode(reference.double(), "m")
    with torch.no_grad():
        for target, source in zip(reference.parameters(), model.parameters(), strict=True):
            target.copy_(source)
        x = torch.rand(4, 2, 3, 16, 16, generator=torch.manual_seed(0)).double()
        expected = reference(x.transpose(0, 1)).transpose(0, 1).flatten(0, 1)
        torch.testing.assert_close(model(x.flatten(0, 1)), expected)
    assert expected.std(0).min() > 0


def test_sums_of_spikes_cost_accumulates():
    keys = {"model.name": "sew-resnet18", "model.time_steps": 2, "training.batch_size": 8}
    learner = build_learner(load_scenario(None, keys | {"training.threads": 1}))
    assert sum(isinstance(m, SewBlock) for m in learner.network.model.modules()) == 8
    work = next(learner.train(learner.get_initial_state(), [LocalTask(0, 1)], 1)).work
    keys |= {"training.enabled": False, "model.spike_rate": work.spike_rate}
    macs, accumulates, *_ = build_learner(load_scenario(None, keys)).estimate_operations([0], 1)[
        0, 1
    ]
    assert work.event_driven.macs == macs < 0.34 * work.dense.macs  # only the input gradients
    assert accumulates == pytest.approx(work.event_driven.accumulates, rel=0.25)


@pytest.mark.parametrize(
    "name, options, expected",
    [
        ("resnet18", {"stem": "cifar"}, 11_173_962),  # the usual CIFAR-10 ResNet-18
        ("sew-resnet18", {}, 11_181_642),  # as torchvision's
        ("vgg9", {}, 9 * 192_704 + 2 * (1152 + 1024) + 4096 * 1024 + 10_250),
    ],
)
def test_parameter_counts_on_cifar10(name, options, expected):
    config, spec = ModelConfig(name=name, options=options), DatasetSpec((3, 32, 32), 10, 0)
    assert summarize_architecture(config, spec).parameter_count == expected


@pytest.mark.parametrize(
    "name, options",
    [
        ("resnet18", {"stem": "cifar", "norm": "group"}),
        ("sew-resnet18", {}),
        ("vgg9", {}),
        ("mlp", {"norm": "group"}),
    ],
)
def test_summary_matches_a_pass_through_the_model(name, options):
    config = ModelConfig(name=name, options=options, neuron="plif", time_steps=1)
    network = Network(config, DatasetSpec((2, 9, 6), 7, 0), 1, lambda *_: None)
    expected, actual = asdict(summarize_plugin(network)), asdict(network.summary)
    for summary in (expected, actual):
        del summary["per_sample"]["accumulates"]  # only built-in models have per-layer rates
    assert actual.pop("per_sample") == pytest.approx(expected.pop("per_sample"))
    assert actual == pytest.approx(expected)


@pytest.mark.parametrize("name, reference", [("adam", "Adam"), ("adamw", "AdamW")])
def test_adam_matches_torch(name, reference):
    actual, expected = (nn.Parameter(torch.ones(5)) for _ in range(2))
    config = TrainingConfig(optimizer=name, weight_decay=0.3)
    optimizer = LocalOptimizer([actual], config, config.learning_rate)
    torch_optimizer = getattr(torch.optim, reference)([expected], weight_decay=0.3)
    for expected.grad in torch.randn(4, 5):
        optimizer.step([expected.grad])
        torch_optimizer.step()
    assert torch.equal(actual, expected)


def test_plif_and_adam_learn_the_leak_and_resume_identically(train, same_tables):
    keys = {"model.neuron": "plif", "training.optimizer": "adam", "uplink.scheme": "ideal"}
    keys["model.options.norm"] = "group"
    whole, first = train(keys), train(keys | {"rounds": 1})
    train(keys, out=first.path, resume=True)
    same_tables(whole.path, first.path)
    leak_logit = netsim.load_network(whole.path).model[3].leak_logit.item()
    assert 0 < abs(leak_logit - math.log(0.95 / 0.05)) < 0.01
    assert np.isfinite(whole.rounds.loss).all()


@pytest.mark.parametrize(
    "keys, message",
    [
        ({"model.neuron": "plif", "model.leak": 1}, "needs 0 < leak < 1"),
        ({"model.options.norm": "layer"}, r"model\.options\.norm is 'layer'"),
        ({"model.name": "resnet18", "model.options.stem": "x"}, r"model\.options\.stem is 'x'"),
        ({"model.name": "resnet18", "model.options.sew": True}, r"model\.options.*sew"),
    ],
)
def test_invalid_option_is_rejected(keys, message):
    with pytest.raises(InputError, match=message):
        build_learner(load_scenario(None, keys))


@pytest.mark.parametrize("algorithm", ["scaffold", "fednova"])
def test_drift_correction_rejects_adam(algorithm, simulate):
    with pytest.raises(InputError, match=r'requires training\.optimizer = "sgd"'):
        simulate({"training.algorithm": algorithm, "training.optimizer": "adam"})
