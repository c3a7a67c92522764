"""Compile, for an H100 and without a GPU, every kernel that the product launches.

A test runs this in its own process, since Triton either interprets or compiles. It prints the
kernels' names. No kernel runs, so the tensors hold arbitrary values.
"""

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from netsim.config.learning import DataConfig, ModelConfig
from netsim.data.samples import Split
from netsim.training.kernels.cuda.counting import count_spikes
from netsim.training.kernels.cuda.neurons import fire_neurons
from netsim.training.kernels.cuda.pooling import pool_spikes
from netsim.training.kernels.cuda.splits import Batch, ResidentSplit


class OfflineDriver:
    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)


def compile_only(kernel, *arguments, grid, warmup, run=triton.JITFunction.run, **options):
    compiled = run(kernel, *arguments, grid=grid, warmup=True, **options)
    assert compiled.asm["cubin"] and ".target sm_90" in compiled.asm["ptx"]
    print(compiled.name)


def launch_neurons(config, dtype, norm=None, has_residual=False, leak=None):
    x = torch.ones(2 * config.time_steps, 64, 2, 2, dtype=dtype, requires_grad=True)
    spikes, _ = fire_neurons(x, x if has_residual else None, config, norm, leak)
    spikes.sum().backward()


def launch_encoding(values, config, dtype):
    indices = np.arange(2)
    split = ResidentSplit(Split(values, indices), config, DataConfig(), torch.device("cpu"), dtype)
    arguments = split.prepare_batches([Batch(indices, indices, np.random.default_rng(0))], 1)
    count_spikes(split.encode_batches(*arguments)[0])


if __name__ == "__main__":
    triton.runtime.driver.set_active(OfflineDriver())
    triton.JITFunction.run = compile_only
    launch_neurons(ModelConfig(time_steps=10), torch.bfloat16, torch.nn.BatchNorm2d(64), True)
    launch_neurons(ModelConfig(time_steps=1), torch.float32, torch.nn.BatchNorm2d(64).eval())
    config = ModelConfig(time_steps=13, surrogate="superspike", reset_gradient=False)
    launch_neurons(config, torch.float32, leak=torch.tensor(0.5, requires_grad=True))
    pool_spikes(torch.ones(1, 4, 4, 64, requires_grad=True).bfloat16(), 3, 2, 1).sum().backward()
    launch_encoding(np.zeros((2, 3, 8, 8), np.uint8), ModelConfig(), torch.bfloat16)
    launch_encoding(
        np.zeros((2, 1), np.float32), ModelConfig(encoding="signed-direct"), torch.float32
    )
