"""Plug-in models that a CUDA graph, a copy or a cohort could silently change."""

import random

import numpy as np
import torch
from torch import nn
from torchvision.models.resnet import BasicBlock


def create_dropout_model(input_shape, classes):
    return nn.Sequential(nn.Flatten(), nn.Dropout(0.5), nn.Linear(64, classes))


def create_event_frames():
    rng = np.random.default_rng(0)
    return [[(rng.poisson(0.8, (2, 6)), label % 3) for label in range(n)] for n in (30, 5)]


def create_residual_model(input_shape, classes):
    return nn.Sequential(
        nn.Conv2d(1, 2, 4, 4), BasicBlock(2, 2), nn.Flatten(), nn.Linear(8, classes)
    )


class LinearModel(nn.Module):
    def __init__(self, input_shape, classes):
        super().__init__()
        self.linear = nn.Linear(64, classes)

    def forward(self, x):
        return self.linear(x.flatten(1))


class ClosureModel(LinearModel):
    def forward(self, x):
        return super().forward(x) + self.get_bias() ** 2


def create_closure_model(input_shape, classes):
    model = ClosureModel(input_shape, classes)
    model.get_bias = lambda: model.linear.bias  # a copy's function returns the original's bias
    return model


def create_hooked_model(input_shape, classes):
    model = LinearModel(input_shape, classes)
    model.linear.register_forward_hook(lambda module, inputs, output: 2 * output)
    return model


class AliasedWeights(LinearModel):
    """`functional_call` does not replace the tensors in a list."""

    def __init__(self, input_shape, classes):
        super().__init__(input_shape, classes)
        self.aliases = [self.linear.bias]

    def forward(self, x):
        return super().forward(x) + self.aliases[0]


class FunctionalNeurons(LinearModel):
    def forward(self, x):
        return torch.relu(8 * super().forward(x))


class StaticInputModel(LinearModel):
    """Makes its own time steps, on SpikingJelly."""

    def __init__(self, input_shape, classes):
        from spikingjelly.activation_based.neuron import IFNode

        super().__init__(input_shape, classes)
        self.neuron = IFNode(0.2, step_mode="m")

    def forward(self, x):
        return self.neuron(self.linear(x.view(len(x), 64)).expand(2, -1, -1)).mean(0)


def create_snntorch_model(input_shape, classes):
    import snntorch

    neuron = snntorch.Leaky(0.9, threshold=0.2, init_hidden=True)
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 12), neuron, nn.Linear(12, classes))


class HostBranch(LinearModel):
    def forward(self, x):
        return super().forward(x) * (2 if x.mean() > 0.3 else 1)


class Synchronizing(LinearModel):
    """Torch's detector misses this wait, so the capture itself fails."""

    def forward(self, x):
        if x.is_cuda:
            torch.cuda.synchronize()
        return super().forward(x)


class HostState(LinearModel):
    """Draws on the host. Most sources leave the output alone, so no comparison reveals them."""

    def __init__(self, input_shape, classes, source):
        super().__init__(input_shape, classes)
        self.source, self.call_count, self.rng = source, 0, np.random.default_rng(0)

    def forward(self, x):
        self.call_count += self.source == "counter"
        draw = {
            "python": random.random,
            "numpy": np.random.rand,
            "generator": self.rng.random,
            "torch": lambda: torch.rand(()),
            "counter": lambda: 1 / self.call_count,
        }[self.source]()
        is_visible = self.training and self.source in ("python", "numpy")
        return super().forward(x) * (draw if is_visible else 1)
