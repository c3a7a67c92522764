"""Conversion of ReLUs that a model calls as functions, such as `F.relu`, into neuron layers."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from netsim.config.learning import ModelConfig
from netsim.training.neurons import create_neuron

IN_PLACE_RECTIFIERS = {torch.relu_, Tensor.relu_}
RECTIFIERS = {functional.relu, functional.relu6, torch.relu, Tensor.relu, *IN_PLACE_RECTIFIERS}
_OTHER_ACTIVATIONS = {
    *("celu", "elu", "gelu", "glu", "hardsigmoid", "hardswish", "hardtanh", "leaky_relu", "mish"),
    *("prelu", "rrelu", "selu", "sigmoid", "silu", "softplus", "softsign", "tanh"),
}


class _ActivationRecorder(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.rectifier_count = 0
        self.other_names: set[str] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.rectifier_count += func in RECTIFIERS
        self.other_names |= {getattr(func, "__name__", "").rstrip("_")} & _OTHER_ACTIVATIONS
        return func(*args, **(kwargs or {}))


class _NeuronDispatcher(TorchFunctionMode):
    """Sends the n-th ReLU call to the n-th of `neurons`."""

    def __init__(self, neurons: nn.ModuleList) -> None:
        super().__init__()
        self.neurons, self.call_count = neurons, 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in RECTIFIERS:
            return func(*args, **kwargs)
        neuron = self.neurons[self.call_count % len(self.neurons)]
        self.call_count += 1
        currents = args[0] if args else kwargs["input"]
        if func in IN_PLACE_RECTIFIERS or kwargs.get("inplace"):
            return currents.copy_(neuron(currents.clone()))
        return neuron(currents)


def convert_functional_relus(
    model: nn.Module, config: ModelConfig, run_forward: Callable[[], object]
) -> set[str]:
    """Give each ReLU call in `run_forward` a neuron layer. Return the other activations' names.

    The calls are intercepted at run time, since tracing would freeze the model's branches.
    """
    recorder, call_counts = _ActivationRecorder(), dict.fromkeys(_iter_opaque_modules(model), 0)

    def record_calls(module: nn.Module, args: Any, output: Any) -> None:
        call_counts[module] = max(call_counts[module], recorder.rectifier_count)
        recorder.rectifier_count = 0

    with ExitStack() as stack:
        for module in call_counts:
            stack.enter_context(module.register_forward_hook(record_calls))
        stack.enter_context(recorder)
        run_forward()
    for module, count in call_counts.items():
        if count and not hasattr(module, "functional_neurons"):
            module.functional_neurons = nn.ModuleList(create_neuron(config) for _ in range(count))
            module.register_forward_pre_hook(_enter_dispatcher)
            module.register_forward_hook(_exit_dispatcher, always_call=True)
    return recorder.other_names


def _iter_opaque_modules(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the outermost modules that are not a Sequential, which would call a new submodule."""
    if isinstance(module, nn.Sequential):
        for child in module:
            yield from _iter_opaque_modules(child)
    else:
        yield module


def _enter_dispatcher(module: Any, args: Any) -> None:
    module.relu_dispatcher = _NeuronDispatcher(module.functional_neurons).__enter__()


def _exit_dispatcher(module: Any, args: Any, output: Any) -> None:
    if dispatcher := vars(module).pop("relu_dispatcher", None):  # None if an earlier hook raised
        dispatcher.__exit__(None, None, None)
