"""The built-in models. Each is defined as an ANN, and made spiking by replacing its ReLUs."""

import math
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from netsim.config.learning import ModelConfig
from netsim.core import plugins
from netsim.data.samples import DatasetSpec, get_image_shape
from netsim.errors import InputError
from netsim.training.architectures import (
    DEFAULT_CHANNELS,
    DEFAULT_HIDDEN,
    VGG9_HIDDEN,
    VGG9_STAGES,
    parse_widths,
)
from netsim.training.library_neurons import find_library_neurons
from netsim.training.neurons import create_neuron, find_norse_cells, replace_layers

Shape = tuple[int, ...]


def create_norm(
    norm: str, channels: int, batch_norm: type[nn.Module] = nn.BatchNorm2d
) -> nn.Module:
    """Return the normalization layer for `model.options.norm`."""
    if norm == "batch":
        return batch_norm(channels)
    return nn.GroupNorm(2 if channels % 2 == 0 and channels >= 8 else 1, channels)


def build_mlp(
    input_shape: Shape, classes: int, hidden: Sequence[int] = DEFAULT_HIDDEN, norm: str = "batch"
) -> nn.Sequential:
    """Build fully connected layers with the widths `hidden`."""
    layers: list[nn.Module] = [nn.Flatten()]
    in_features = math.prod(input_shape)
    for width in parse_widths("hidden", hidden):
        linear = nn.Linear(in_features, width, bias=False)
        layers += [linear, create_norm(norm, width, nn.BatchNorm1d), nn.ReLU()]
        in_features = width
    return nn.Sequential(*layers, nn.Linear(in_features, classes))


def build_convnet(
    input_shape: Shape,
    classes: int,
    channels: Sequence[int] = DEFAULT_CHANNELS,
    norm: str = "batch",
) -> nn.Module:
    """Build a 3×3 convolution and 2×2 max pooling per entry of `channels`, and a linear layer."""
    stages = [[width] for width in parse_widths("channels", channels)]
    return _build_stages(
        get_image_shape(input_shape, "model.name: convnet"), classes, stages, (), norm
    )


def build_vgg9(input_shape: Shape, classes: int, norm: str = "batch") -> nn.Module:
    """Build seven 3×3 convolutions in three pooled stages, and two linear layers."""
    shape = get_image_shape(input_shape, "model.name: vgg9")
    return _build_stages(shape, classes, VGG9_STAGES, VGG9_HIDDEN, norm)


def _build_stages(
    shape: Shape, classes: int, stages: Sequence[Sequence[int]], hidden: Sequence[int], norm: str
) -> nn.Module:
    layers: list[nn.Module] = []
    in_channels, height, width = shape
    for stage in stages:
        for out_channels in stage:
            layers += _create_unit(in_channels, out_channels, partial(create_norm, norm))
            in_channels = out_channels
        if min(height, width) >= 2:
            layers.append(nn.MaxPool2d(2))
            height, width = height // 2, width // 2
    return nn.Sequential(*layers, *build_mlp((in_channels, height, width), classes, hidden, norm))


def _create_unit(
    in_channels: int, out_channels: int, norm_layer: Callable[[int], nn.Module], stride: int = 1
) -> list[nn.Module]:
    convolution = nn.Conv2d(in_channels, out_channels, 3, stride, padding=1, bias=False)
    return [convolution, norm_layer(out_channels), nn.ReLU()]


class ResidualSum(nn.Module):
    """`branch(x) + shortcut(x)`."""

    def __init__(self, branch: nn.Sequential, shortcut: nn.Sequential) -> None:
        super().__init__()
        self.branch, self.shortcut = branch, shortcut

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.branch(x) + self.shortcut(x)
        return output


class SewBlock(ResidualSum):
    """The spike-element-wise block of Fang et al., which adds the shortcut after the last neurons.

    It takes the arguments of torchvision's BasicBlock.
    """

    expansion = 1

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        stride: int = 1,
        downsample: nn.Sequential | None = None,
        groups: int = 1,
        base_width: int = 64,
        dilation: int = 1,
        norm_layer: Callable[[int], nn.Module] = nn.BatchNorm2d,
    ) -> None:
        first = _create_unit(in_channels, out_channels, norm_layer, stride)
        branch = nn.Sequential(*first, *_create_unit(out_channels, out_channels, norm_layer))
        shortcut = [] if downsample is None else [*downsample, nn.ReLU()]
        super().__init__(branch, nn.Sequential(*shortcut))


def build_resnet18(
    input_shape: Shape,
    classes: int,
    stem: str = "imagenet",
    norm: str = "batch",
    *,
    sew: bool = False,
) -> nn.Module:
    """Build torchvision's ResNet-18, with the input channel count of `input_shape`."""
    channels = get_image_shape(input_shape, "model.name: resnet18")[0]
    from torchvision.models.resnet import BasicBlock, ResNet

    block, norm_layer = SewBlock if sew else BasicBlock, partial(create_norm, norm)
    model: Any = ResNet(block, [2, 2, 2, 2], classes, norm_layer=norm_layer)
    if stem == "cifar" or channels != 3:
        kernel, stride = (3, 1) if stem == "cifar" else (7, 2)
        model.conv1 = nn.Conv2d(channels, 64, kernel, stride, padding=kernel // 2, bias=False)
        nn.init.kaiming_normal_(model.conv1.weight, mode="fan_out", nonlinearity="relu")
    if stem == "cifar":
        model.maxpool = nn.Identity()
    return model


# `summarize_architecture` validates their options.
MODEL_BUILDERS: dict[str, Callable[..., nn.Module]] = {
    "mlp": build_mlp,
    "convnet": build_convnet,
    "vgg9": build_vgg9,
    "resnet18": build_resnet18,
    "sew-resnet18": partial(build_resnet18, sew=True),
}


def build_model(config: ModelConfig, dataset_spec: DatasetSpec) -> nn.Module:
    """Build the model `config.name`, initialized from torch's global generator."""
    name, is_built_in = config.name, config.name in MODEL_BUILDERS
    with warnings.catch_warnings():  # a user's file may import Norse, which warns
        warnings.filterwarnings("ignore", module=r"(norse|nirtorch|torch)\b")
        factory = MODEL_BUILDERS.get(name) or plugins.load_plugin("model.name", name)
    with plugins.wrap_plugin_errors("model.options" if is_built_in else "model.name", name):
        model = factory(dataset_spec.shape, dataset_spec.classes, **config.options)
    if not isinstance(model, nn.Module):
        raise InputError(
            f"model.name: {name} must return a torch.nn.Module, not a {type(model).__name__}"
        )
    if is_built_in:  # faster, but it would break `Tensor.view` in a plug-in model
        model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    norse_cells = find_norse_cells(model)
    if cells := norse_cells or find_library_neurons(model):
        if not config.spiking:
            raise InputError(
                f"model.spiking: {name} contains {type(cells[0]).__name__} neurons, so it has no "
                "ANN baseline. Set model.spiking = true."
            )
        # A plain Sequential would pass each cell's state to the next layer.
        if norse_cells and type(model) is nn.Sequential:
            from norse.torch import SequentialState

            stateful = SequentialState(*model)
            stateful._modules = model._modules  # a saved model keeps the user's names
            return stateful
    elif config.spiking:
        replace_layers(
            model,
            lambda layer: isinstance(layer, nn.ReLU | nn.ReLU6),
            lambda _: create_neuron(config),
        )
    return model
