"""The GPU's path against the CPU's plain one. Without a GPU, Triton interprets the kernels."""

from pathlib import Path

import numpy as np
import pytest
import torch

from netsim.config import load_scenario
from netsim.config.learning import ModelConfig
from netsim.training import LocalTask, build_learner
from netsim.training.neurons import LIF

PLUGIN_FILE = str(Path(__file__).with_name("plugin_models.py"))
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
needs_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="needs a CUDA device")
CudaLIF = pytest.importorskip(
    "netsim.training.kernels.triton_neurons", exc_type=ImportError
).CudaLIF

LAYOUTS = {
    "flat": lambda x: x.flatten(1),
    "maps": lambda x: x,
    "channels last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "with gaps": lambda x: x[:, ::2].transpose(1, 3),
    "one neuron": lambda x: x[:, :1, :1, :1],
}


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=needs_gpu)])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "keys",
    [
        {"time_steps": 6},
        {"time_steps": 1},
        {"time_steps": 3, "leak": 0.6, "threshold": 0.7, "reset": -0.2, "surrogate_scale": 0.3},
        {"time_steps": 4, "surrogate": "superspike", "reset": 0.25, "reset_gradient": False},
    ],
)
def test_kernels_match_plain_spikes_and_gradients(keys, layout, dtype):
    config, generator = ModelConfig(**keys), torch.Generator().manual_seed(0)
    currents = (torch.randn(36, 5, 7, 3, generator=generator) + 0.5).to(dtype)
    probe = torch.randn(LAYOUTS[layout](currents).shape, generator=generator).to(dtype)
    results = []
    for layer, device in ((LIF(config), "cpu"), (CudaLIF(config), DEVICE)):
        x = currents.to(device).detach().requires_grad_()
        spikes = layer(LAYOUTS[layout](x))
        results.append((spikes.cpu(), torch.autograd.grad(spikes, x, probe.to(device))[0].cpu()))
    (spikes, gradient), (found_spikes, found_gradient) = results
    assert spikes.any() and gradient.any()
    assert torch.equal(found_spikes, spikes)
    torch.testing.assert_close(found_gradient, gradient)


def first_result(keys):
    small = {"devices.count": 4, "training.batch_size": 8, "model.time_steps": 3}
    trainer = build_learner(load_scenario(None, small | keys))
    state = trainer.get_initial_state()
    return next(trainer.train(state, [LocalTask(1)], 1)), trainer.evaluate(state), trainer


@needs_gpu
@pytest.mark.parametrize("kernels", ["fused", "plain"])
@pytest.mark.parametrize(
    "keys",
    [
        {"model.name": "convnet", "training.proximal_mu": 0.1, "training.momentum": 0.5},
        {"model.name": "mlp", "model.encoding": "signed-poisson"},
        {"model.name": "convnet", "model.spiking": False},
        {"model.name": "convnet", "model.options.channels": [3, 5]},
        {"model.name": f"{PLUGIN_FILE}:stepwise"},
        {"model.name": f"{PLUGIN_FILE}:whole_sequence"},
        {"model.name": f"{PLUGIN_FILE}:recurrent"},
        {
            "model.name": f"{PLUGIN_FILE}:ByRows",
            "model.options.kind": "lstm",
            "model.spiking": False,
        },
    ],
)
def test_gpu_changes_only_rounding(keys, kernels):
    keys = keys | {"training.local_steps": 2}
    expected, score, _ = first_result(
        keys | {"training.device": "cpu", "training.kernels": "plain"}
    )
    found, found_score, trainer = first_result(keys | {"training.kernels": kernels})
    assert trainer.resolved["training.device"] == "cuda"
    assert found.work == expected.work
    assert found_score == pytest.approx(score, rel=1e-3)
    np.testing.assert_allclose(found.update, expected.update, atol=1e-5)
    np.testing.assert_allclose(found.buffers, expected.buffers, atol=1e-5)


@needs_gpu
@pytest.mark.parametrize("kernels", ["fused", "plain"])
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_gpu_repeats_resnet18_bit_for_bit(precision, kernels):
    keys = {"model.name": "resnet18", "training.precision": precision, "training.batch_size": 128}
    keys |= {"training.kernels": kernels}
    (first, score, _), (second, second_score, _) = first_result(keys), first_result(keys)
    assert first.update.any() and np.array_equal(first.update, second.update)
    assert (first.work, score) == (second.work, second_score)
