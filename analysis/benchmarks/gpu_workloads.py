"""Plug-ins for `gpu.py`: the network of pfl-research's CIFAR-10 benchmark, and random images."""

import torch
from torch import nn
from torch.utils.data import TensorDataset


def create_pfl_network(input_shape: tuple[int, ...], classes: int) -> nn.Module:
    channels, height, width = input_shape
    return nn.Sequential(
        nn.Conv2d(channels, 32, 3),
        nn.ReLU(),
        nn.Conv2d(32, 64, 3),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Dropout(0.25),
        nn.Flatten(),
        nn.Linear(64 * ((height - 4) // 2) * ((width - 4) // 2), 128),
        nn.ReLU(),
        nn.Dropout(0.5),
        nn.Linear(128, classes),
    )


def create_random_images() -> tuple[TensorDataset, ...]:
    """Return training and test splits with CIFAR-10's sizes."""
    return tuple(
        TensorDataset(
            torch.randint(256, (count, 3, 32, 32), dtype=torch.uint8), torch.randint(10, (count,))
        )
        for count in (50_000, 10_000)
    )
