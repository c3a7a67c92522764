"""The fused CPU kernels against Norse's cell, torch's convolution and the plain model."""

import copy
import warnings

import numpy as np
import pytest
import torch
from torch import nn

from netsim.config.learning import ModelConfig
from netsim.data.samples import DatasetSpec
from netsim.training import models
from netsim.training.execution import ExecutionConfig
from netsim.training.kernels.cpu.convolution import convolve
from netsim.training.kernels.cpu.layers import CPU_CLASSES
from netsim.training.kernels.cpu.neurons import FusedLIF, count_spikes
from netsim.training.kernels.cpu.runtime import run_partitions
from netsim.training.kernels.rewrite import build_fused_model
from netsim.training.neurons import LIF

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    from norse.torch import LIFBoxCell, LIFBoxParameters

STEPS = 6


@pytest.fixture(autouse=True)
def use_seed_and_one_thread():
    torch.manual_seed(0)
    with ExecutionConfig(threads=1).activate():
        yield


def run_norse_lif(currents, config):
    """LIFBoxCell, in units of the threshold, with its input scaling undone."""
    s = config
    parameters = LIFBoxParameters(
        tau_mem_inv=torch.tensor(1 - s.leak, dtype=torch.float64),
        v_reset=torch.tensor(s.reset / s.threshold, dtype=torch.float64),
        method={"triangle": "triangle", "superspike": "super"}[s.surrogate],
        alpha=s.surrogate_scale * s.threshold,
    )
    cell, state, spike_train = LIFBoxCell(parameters, dt=1.0), None, []
    for current in currents.unflatten(0, (-1, s.time_steps)).unbind(1):
        spikes, state = cell(current / s.threshold / (1 - s.leak), state)
        spike_train.append(spikes)
    return torch.stack(spike_train, 1).flatten(0, 1)


def compute_output_and_gradients(function, inputs, parameters=()):
    """Return the output, then the gradients of a fixed random projection of it."""
    inputs = [x.detach().clone().requires_grad_() for x in inputs]
    output = function(*inputs)
    probe = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).bfloat16()
    gradients = torch.autograd.grad(output, [*inputs, *parameters], probe.to(output.dtype))
    return [output.detach(), *gradients]


def assert_close(actual, expected, tolerance):
    for actual_tensor, expected_tensor in zip(actual, expected, strict=True):
        assert actual_tensor.shape == expected_tensor.shape
        assert expected_tensor.double().norm() > 0
        assert (
            actual_tensor.double() - expected_tensor.double()
        ).norm() <= tolerance * expected_tensor.double().norm()


def test_neuron_matches_hand_calculation():
    # u is 0.6, 0.9, 1.05 (spike), then from the reset 0.2: 0.7, 0.95, 1.075 (spike).
    config = ModelConfig(time_steps=6, leak=0.5, reset=0.2)
    for layer in (LIF(config), FusedLIF(config)):
        assert layer(torch.full((6, 1), 0.6)).flatten().tolist() == [0, 0, 1, 0, 0, 1]


@pytest.mark.parametrize("kind", [LIF, FusedLIF])
@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"leak": 0.6, "threshold": 0.7, "reset": -0.2, "surrogate_scale": 0.3},
        {"surrogate": "superspike", "reset": 0.25},
    ],
)
def test_spikes_and_gradients_match_norse(kind, keys):
    config = ModelConfig(time_steps=STEPS, **keys)
    currents = torch.randn(5 * STEPS, 7, 3) + 0.3  # 21 neurons do not fill the vectors
    expected = compute_output_and_gradients(lambda x: run_norse_lif(x, config), [currents.double()])
    actual = compute_output_and_gradients(kind(config), [currents])
    assert torch.equal(actual[0].double(), expected[0])
    assert_close(actual, expected, 1e-5)


@pytest.mark.parametrize(
    "keys",
    [{"reset_gradient": False}, {"leak": 1.0}, {"surrogate": "superspike", "surrogate_scale": 2}],
)
def test_options_without_norse_equivalent_match_plain_layer(keys):
    currents, config = torch.randn(4 * STEPS, 32) + 0.3, ModelConfig(time_steps=STEPS, **keys)
    actual = compute_output_and_gradients(FusedLIF(config), [currents])
    assert_close(actual, compute_output_and_gradients(LIF(config), [currents]), 1e-5)
    assert not torch.equal(
        actual[1], compute_output_and_gradients(LIF(ModelConfig(time_steps=STEPS)), [currents])[1]
    )


@pytest.mark.parametrize("dtype, tolerance", [(torch.float32, 1e-4), (torch.bfloat16, 6e-3)])
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("pool", [None, nn.MaxPool2d(2), nn.MaxPool2d(3, 2, 1)])
def test_fused_norm_residual_and_pooling_match_reference(dtype, tolerance, training, pool):
    config, norm = ModelConfig(time_steps=STEPS), nn.BatchNorm2d(32).train(training)
    with torch.no_grad():
        for values in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
            values += 0.3 * torch.rand(32)
    model_copy = copy.deepcopy(norm).double()
    x, residual = torch.randn(2, 3 * STEPS, 32, 5, 7).to(dtype)
    before_pooling = []

    def run_reference(x, residual):
        before_pooling.append(run_norse_lif(model_copy(x) + residual, config))
        return pool(before_pooling[0]) if pool else before_pooling[0]

    layer = FusedLIF(config, norm, pool)
    actual = compute_output_and_gradients(layer, [x, residual], norm.parameters())
    expected = compute_output_and_gradients(
        run_reference, [x.double(), residual.double()], model_copy.parameters()
    )
    assert torch.equal(actual[0].double(), expected[0])
    assert_close(actual, expected, tolerance)
    assert_close(
        [norm.running_mean, norm.running_var],
        [model_copy.running_mean, model_copy.running_var],
        1e-6,
    )
    assert norm.num_batches_tracked == model_copy.num_batches_tracked
    assert layer.activity == (before_pooling[0].sum(), x.numel())


def test_variance_is_accurate_with_large_mean():
    norm, x = nn.BatchNorm1d(16, momentum=1.0), 1e4 + torch.randn(100 * STEPS, 16)
    FusedLIF(ModelConfig(time_steps=STEPS), norm)(x)
    assert_close([norm.running_var], [x.double().var(0)], 1e-5)


@pytest.mark.parametrize("dtype, tolerance", [(torch.float32, 2e-5), (torch.bfloat16, 1e-2)])
@pytest.mark.parametrize(
    "shape, out_channels, window, stride, padding",
    [
        ((11, 64, 8, 8), 64, 3, 1, 1),  # Winograd, with a last chunk that is not full
        ((3, 16, 7, 10), 32, 3, 1, 1),  # partial tiles at the edge
        ((5, 48, 4, 5), 16, 3, 1, 1),
        ((5, 16, 2, 2), 24, 3, 1, 1),  # a product for each pixel
        ((5, 16, 4, 3), 24, 3, 2, 1),
        ((5, 16, 2, 2), 8, 1, 2, 0),
        ((5, 16, 1, 1), 16, 3, 1, 1),
        ((5, 6, 12, 11), 16, 5, 1, 0),  # direct, with an input gradient
        ((3, 3, 6, 7), 5, 3, 1, 1),
        ((4, 3, 9, 9), 10, 5, 2, 2),  # dispatched to torch
    ],
)
def test_convolutions_match_torch(dtype, tolerance, shape, out_channels, window, stride, padding):
    x = torch.randn(shape).to(dtype)
    weight, bias = torch.randn(out_channels, shape[1], window, window), torch.randn(out_channels)
    geometry = (stride, stride), (padding, padding)
    actual = compute_output_and_gradients(
        lambda *tensors: convolve(*tensors, *geometry), [x, weight, bias]
    )
    doubles = [x.double(), weight.double(), bias.double()]
    expected = compute_output_and_gradients(
        lambda *tensors: torch.conv2d(*tensors, *geometry), doubles
    )
    assert_close(actual, expected, tolerance)


@pytest.mark.parametrize(
    "in_channels, out_channels, stride, padding",
    [(1, 16, (1, 1), (1, 1)), (3, 32, (2, 1), (0, 1)), (1, 6, (1, 1), (0, 0))],
)
def test_direct_convolution_matches_torch(in_channels, out_channels, stride, padding):
    x, weight = torch.randn(5, in_channels, 7, 9), torch.randn(out_channels, in_channels, 3, 3)
    actual = compute_output_and_gradients(lambda w: convolve(x, w, None, stride, padding), [weight])
    expected = compute_output_and_gradients(
        lambda w: torch.conv2d(x, w, None, stride, padding), [weight]
    )
    assert_close(actual, expected, 1e-5)


@pytest.mark.parametrize(
    "name, shape, spiking, threads",
    [
        ("resnet18", (3, 32, 32), True, 2),
        ("resnet18", (1, 28, 28), False, 1),
        ("convnet", (1, 14, 14), True, 1),
        ("sew-resnet18", (1, 8, 8), True, 1),
        ("mlp", (1, 8, 8), True, 1),
    ],
)
def test_fused_model_matches_plain_model(name, shape, spiking, threads):
    # In float64, because in float32 a rounding flips a spike somewhere, and BatchNorm spreads it.
    config = ModelConfig(name=name, time_steps=3, spiking=spiking)
    plain = models.build_model(config, DatasetSpec(shape, 10, 0)).double()
    for layer in plain.modules():
        if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
            layer.momentum = 1.0  # so that the network spikes in evaluation
    model_copy = copy.deepcopy(plain)
    fused, x = (
        build_fused_model(CPU_CLASSES, model_copy),
        torch.rand(4 * 3, *shape).round().double(),
    )
    with ExecutionConfig(threads=threads).activate():
        for training in (True, False):
            plain.train(training), model_copy.train(training)
            actual = compute_output_and_gradients(lambda: fused(x), [], model_copy.parameters())
            assert_close(
                actual, compute_output_and_gradients(lambda: plain(x), [], plain.parameters()), 1e-8
            )
            assert_close(model_copy.buffers(), plain.buffers(), 1e-8)


def test_custom_and_hooked_layers_keep_their_behavior():
    class Viewing(nn.Module):
        def __init__(self):
            super().__init__()
            self.relu, self.out = LIF(ModelConfig(time_steps=2)), nn.Linear(16 * 16, 3)

        def forward(self, x):
            return self.out(self.relu(x).view(len(x), -1))

    hooked = nn.Conv2d(16, 16, 3, padding=1)
    hooked.register_forward_hook(lambda layer, inputs, output: 3 * output)
    inplace = nn.LeakyReLU(inplace=True)
    plain = nn.Sequential(nn.Conv2d(1, 16, 3, padding=1, bias=False), inplace, hooked, Viewing())
    model_copy, x = copy.deepcopy(plain), torch.rand(6, 1, 4, 4)
    actual = compute_output_and_gradients(
        lambda: build_fused_model(CPU_CLASSES, model_copy)(x), [], model_copy.parameters()
    )
    assert_close(
        actual, compute_output_and_gradients(lambda: plain(x), [], plain.parameters()), 1e-5
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("size", [64, 50])
def test_count_spikes_returns_count_or_none(dtype, size):
    values = torch.zeros(size, dtype=dtype)
    values[[3, 20, 49]] = torch.tensor([1, -1, 1], dtype=dtype)
    assert count_spikes(values) == 3
    for non_spike in (0.5, 2, np.nan, np.inf):
        values[7] = non_spike
        assert count_spikes(values) is None


def test_partitions_cover_each_item_once_and_propagate_errors():
    visit_counts = np.zeros(11)

    def count_visits(index, start, stop):
        visit_counts[start:stop] += 1

    with ExecutionConfig(threads=3).activate():
        run_partitions(len(visit_counts), count_visits)
        with pytest.raises(ZeroDivisionError):
            run_partitions(5, lambda index, start, stop: 1 / (index - 2))
    assert (visit_counts == 1).all()
