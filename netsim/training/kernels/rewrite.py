"""Construction of a model's fused version, which shares all its parameters and buffers.

Only structure that is known for certain is rewritten: `nn.Sequential`, and torchvision's ResNet.
Tracing a user's `forward` would freeze its branches and side effects silently.
"""

from typing import Any, NamedTuple

from torch import Tensor, nn

from netsim.training.models import ResidualSum, SewBlock
from netsim.training.neurons import LIF, replace_layers


class FusedClasses(NamedTuple):
    """The fused layers of one kind of processor."""

    neuron: Any
    convolution: Any = None

    def fuse_neuron(self, layer: LIF, norm: Any = None, pool: Any = None) -> Any:
        """Return the fused form of `layer`, which stays in the model and owns the learned leak."""
        fused = self.neuron(layer.config, norm, pool)
        fused.get_leak = layer.get_leak
        return fused

    def replace_neuron(self, layer: LIF) -> Any:
        """Return a fused layer that takes the place of `layer`, and its learned leak."""
        fused = self.neuron(layer.config)
        fused.leak_logit = layer.leak_logit
        return fused


def build_fused_model(classes: FusedClasses, model: nn.Module) -> nn.Module:
    """Return the module to call in place of `model`. It accepts any memory layout."""
    return _fuse_layers(classes, _flatten_layers(model))


def _is_torchvision(module: nn.Module, name: str) -> bool:
    return (type(module).__module__, type(module).__name__) == ("torchvision.models.resnet", name)


def _flatten_layers(module: Any) -> list[nn.Module]:
    """Flatten `module` to a list of layers, where its structure is known to be sequential."""
    if has_hooks(module):
        return [module]
    if type(module) is nn.Sequential:
        chain = list(module)
    elif _is_torchvision(module, "ResNet"):
        stem = [module.conv1, module.bn1, module.relu, module.maxpool]
        stages = [module.layer1, module.layer2, module.layer3, module.layer4]
        chain = [*stem, *stages, module.avgpool, nn.Flatten(), module.fc]
    else:
        return [module]
    return [layer for child in chain for layer in _flatten_layers(child)]


def has_hooks(module: nn.Module) -> bool:
    """Hooks run only if the module itself is called. Pruning and spectral norm rely on them."""
    hooks = module._forward_hooks, module._forward_pre_hooks, module._backward_hooks
    return any(hooks) or "forward" in vars(module)


def is_standard_batch_norm(layer: Any) -> bool:
    """Whether `layer` is a BatchNorm with parameters and an exponential running average."""
    return (
        type(layer) in (nn.BatchNorm1d, nn.BatchNorm2d)
        and layer.affine
        and layer.track_running_stats
        and layer.momentum is not None
    )


def is_standard_max_pool(layer: Any) -> bool:
    """Whether `layer` is a MaxPool2d with a square window and no other options."""
    return (
        type(layer) is nn.MaxPool2d
        and all(type(n) is int for n in (layer.kernel_size, layer.stride, layer.padding))
        and layer.kernel_size != 1
        and (layer.dilation, layer.ceil_mode, layer.return_indices) == (1, False, False)
    )


def _fuse_layers(classes: FusedClasses, layers: list[Any]) -> nn.Sequential:
    fused: list[nn.Module] = []
    while layers:
        layer, *layers = layers
        if any(has_hooks(submodule) for submodule in layer.modules()):
            fused.append(_OpaqueModule(classes, layer))
        elif classes.neuron.can_fuse_norm(layer) and layers and type(layers[0]) is LIF:
            is_map = type(layer) is nn.BatchNorm2d and len(layers) > 1 and not has_hooks(layers[1])
            pool = layers[1] if is_map and classes.neuron.can_fuse_pool(layers[1]) else None
            fused.append(classes.fuse_neuron(layers[0], layer, pool))
            layers = layers[2 if pool else 1 :]
        elif type(layer) is LIF:
            fused.append(classes.fuse_neuron(layer))
        elif classes.convolution and classes.convolution.can_replace(layer):
            fused.append(classes.convolution(layer))
        elif _is_torchvision(layer, "BasicBlock"):
            fused.append(_FusedBasicBlock(classes, layer))
        elif isinstance(layer, SewBlock):
            fused.append(
                ResidualSum(
                    *(_fuse_layers(classes, list(part)) for part in (layer.branch, layer.shortcut))
                )
            )
        elif type(layer).__module__.startswith("torch.nn.") and not list(layer.children()):
            fused.append(layer)
        else:
            fused.append(_OpaqueModule(classes, layer))
    return nn.Sequential(*fused)


class _FusedBasicBlock(nn.Module):
    """Torchvision's BasicBlock, with its sum inside the second neuron's kernel."""

    def __init__(self, classes: FusedClasses, block: Any) -> None:
        super().__init__()
        is_fused = type(block.relu) is LIF and classes.neuron.can_fuse_norm(block.bn2)
        chain = [block.conv1, block.bn1, block.relu, block.conv2]
        self.branch = _fuse_layers(classes, chain if is_fused else [*chain, block.bn2])
        self.shortcut = _fuse_layers(
            classes, [] if block.downsample is None else _flatten_layers(block.downsample)
        )
        self.is_fused = is_fused
        self.last = (
            classes.fuse_neuron(block.relu, block.bn2)
            if is_fused
            else _fuse_layers(classes, [block.relu])
        )

    def forward(self, x: Tensor) -> Tensor:
        branch, shortcut = self.branch(x), self.shortcut(x)
        return self.last(branch, shortcut) if self.is_fused else self.last(branch + shortcut)


class _OpaqueModule(nn.Module):
    """A module of unknown structure. Only its neurons are fused, and its input is contiguous."""

    def __init__(self, classes: FusedClasses, module: nn.Module) -> None:
        super().__init__()
        self.module = module
        replace_layers(module, lambda layer: type(layer) is LIF, classes.replace_neuron)

    def forward(self, x: Any) -> Any:
        return self.module(x.contiguous() if isinstance(x, Tensor) else x)
