"""The fused layer against torch's BatchNorm and the plain neurons."""

import copy
import math
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from netsim.config.learning import ModelConfig
from netsim.training.kernels import cuda
from netsim.training.kernels.cuda.counting import count_spikes
from netsim.training.kernels.cuda.neurons import CudaLIF, fire_neurons
from netsim.training.kernels.cuda.pooling import pool_spikes
from netsim.training.neurons import LIF

requires_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
DTYPES = [torch.float32, pytest.param(torch.bfloat16, marks=requires_gpu)]
LAYOUTS = {
    "flat": lambda x: x.flatten(1),
    "channels first": lambda x: x,
    "channels last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "strided": lambda x: x[:, ::2].transpose(1, 3),
    "one neuron": lambda x: x[:, :1, :1, :1],
}
NEURONS = [
    {"time_steps": 6},
    {"time_steps": 1},
    {"time_steps": 13, "leak": 1.0},
    {"time_steps": 3, "leak": 0.6, "threshold": 0.7, "reset": -0.2, "surrogate_scale": 0.3},
    {"time_steps": 4, "surrogate": "superspike", "reset": 0.25, "reset_gradient": False},
]


def draw_normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def compute_outputs(function, tensors, device, parameters=()):
    """Return the spikes, and the gradients of `tensors` and `parameters`, on the CPU."""
    inputs = [tensor.to(device).detach().requires_grad_() for tensor in tensors]
    spikes = function(*inputs)
    grad_spikes = draw_normal(*spikes.shape, seed=9).to(tensors[0].dtype).to(spikes)
    gradients = torch.autograd.grad(spikes, [*inputs, *parameters], grad_spikes)
    return spikes.detach().float().cpu(), [gradient.cpu() for gradient in gradients]


def assert_outputs_match(actual, expected, tolerance=2e-5):
    assert expected[0].any() and torch.equal(actual[0], expected[0])
    for gradient, reference in zip(actual[1], expected[1], strict=True):
        assert (gradient - reference).float().norm() < tolerance * reference.float().norm()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("keys", "layout"), list(zip(NEURONS, LAYOUTS, strict=True)))
def test_neurons_match_plain_layer(device, keys, layout, dtype):
    config = ModelConfig(**keys)
    currents = (draw_normal(5 * config.time_steps, 5, 7, 3) + 0.5).to(dtype)
    actual, expected = (
        compute_outputs(lambda x, layer=layer: layer(LAYOUTS[layout](x)), [currents], target)
        for layer, target in ((CudaLIF(config), device), (LIF(config), "cpu"))
    )
    assert_outputs_match(actual, expected, 2e-5 if dtype == torch.float32 else 1e-2)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("shape", "has_residual", "is_training", "offset"),
    [
        ((70, 3, 2), True, True, 0),
        ((5, 9, 9), False, True, 30),
        ((6,), False, True, 0),
        ((3, 4), True, False, 0),
    ],
)
def test_fused_batch_norm_matches_torch(device, shape, has_residual, is_training, offset, dtype):
    config = ModelConfig(time_steps=3)
    norm = (nn.BatchNorm2d if len(shape) == 3 else nn.BatchNorm1d)(shape[0], 1e-3, 0.3)
    for seed, tensor in enumerate([norm.weight, norm.bias, norm.running_mean, norm.running_var]):
        tensor.data = 1 + 0.2 * draw_normal(shape[0], seed=seed)
    fused = CudaLIF(config, copy.deepcopy(norm.train(is_training)).to(device))
    tensors = [draw_normal(12, *shape) + offset, draw_normal(12, *shape, seed=1)]
    tensors = [tensor.to(dtype) for tensor in tensors[: 1 + has_residual]]

    def apply_plain_layers(x, residual=0):
        return LIF(config)(norm(x.float()) + residual)

    expected = compute_outputs(apply_plain_layers, tensors, "cpu", norm.parameters())
    actual = compute_outputs(fused, tensors, device, fused.norm.parameters())
    assert_outputs_match(actual, expected, 2e-5 if dtype == torch.float32 else 1e-2)
    torch.testing.assert_close(fused.norm.cpu().state_dict(), norm.state_dict())
    assert fused.activity[0].tolist() == [expected[0].sum(), 0, 0]


@pytest.mark.parametrize("geometry", [(2, 2, 0), (3, 2, 1), (3, 1, 1), (2, 3, 0)])
def test_pooling_matches_torch_on_ties(device, geometry):
    spikes = (draw_normal(3, 5, 7, 6) > 0.7).float()
    actual = compute_outputs(
        lambda x: pool_spikes(x.movedim(1, -1), *geometry).movedim(-1, 1), [spikes], device
    )
    assert_outputs_match(actual, compute_outputs(nn.MaxPool2d(*geometry), [spikes], "cpu"))


def test_learned_leak_and_arctan_match_autograd(device):
    config = ModelConfig(time_steps=14, reset=0.1).model_copy(update={"surrogate": "arctan"})

    def simulate_neurons(currents, leak):
        potential, spikes = 0, []
        for current in currents.unflatten(0, (-1, 14)).unbind(1):
            potential = leak * potential + current
            smooth = torch.atan(math.pi * (potential - 1)) / math.pi
            spikes.append((potential > 1) + (smooth - smooth.detach()))
            potential = potential * (1 - spikes[-1]) + 0.1 * spikes[-1]
        return torch.stack(spikes, 1).flatten(0, 1)

    tensors = [draw_normal(42, 9) + 0.3, torch.tensor(0.7)]
    actual = compute_outputs(
        lambda x, leak: fire_neurons(x, None, config, leak=leak)[0], tensors, device
    )
    assert_outputs_match(actual, compute_outputs(simulate_neurons, tensors, "cpu"))


@pytest.mark.parametrize("member_dim", [0, 1, 2])
def test_spikes_are_counted_by_member(device, member_dim):
    values = draw_normal(3, 4, 500).round().clamp(-1, 2).to(device)
    values[1, 2, 5], values[2, 3, 7] = 0.5, math.nan
    for tensor in (values[:, :, :9], values.transpose(0, 1)) if member_dim < 2 else [values.mT]:
        expected = []
        for member in tensor.unbind(member_dim):
            integers = [value for value in member.flatten().tolist() if value.is_integer()]
            valid_counts = sum(abs(v) <= 1 for v in integers), sum(v >= 0 for v in integers)
            expected.append([sum(map(abs, integers)), *(member.numel() - n for n in valid_counts)])
        assert torch.func.vmap(count_spikes, member_dim)(tensor).tolist() == expected
        assert count_spikes(tensor).tolist() == torch.tensor(expected).sum(0).tolist()


def test_every_kernel_compiles_for_sm_90():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, Path(__file__).with_name("compile_kernels.py")]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    source = "".join(path.read_text() for path in Path(cuda.__file__).parent.glob("*.py"))
    kernel_names = re.findall(r"@triton\.jit.*\ndef (\w+_kernel)\(", source)
    assert kernel_names and set(result.stdout.split()) == set(kernel_names)
