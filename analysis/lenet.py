"""LeNet for 28×28 images, as a model plug-in."""

from torch import nn


def build_lenet(input_shape: tuple[int, ...], classes: int) -> nn.Module:
    """Build 5×5 convolutions to 6 and 16 channels, then linear layers of 120 and 84 units."""
    return nn.Sequential(
        *(nn.Conv2d(input_shape[0], 6, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Linear(16 * 4 * 4, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU()),
        nn.Linear(84, classes),
    )
