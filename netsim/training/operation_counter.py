"""Counting the operations of local training while it runs.

The counter intercepts each convolution and linear layer as the model calls it, before a fused
kernel takes any shortcut, and inspects its input to count the spikes.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from netsim.training.counts import OperationTotals
from netsim.training.functional_relu import RECTIFIERS
from netsim.training.neurons import LIF, find_cells, is_readout

type SpikeCounter = Callable[[Tensor], float | None]

# Functions of (input, weight, …) that compute one dot product of size weight[0] per output.
SYNAPSES: set[Callable[..., Any]] = {torch.conv1d, torch.conv2d, torch.conv3d, functional.linear}
# nn.ReLU6 calls hardtanh.
_COUNTED_ACTIVATIONS = {*RECTIFIERS, functional.hardtanh}


def count_spikes(values: Tensor) -> float | None:
    """Return the number of values equal to ±1, or None if any other value is nonzero."""
    magnitudes = values.detach().abs()
    spike_count = int((magnitudes == 1).sum())
    return spike_count if spike_count == int(magnitudes.count_nonzero()) else None


def count_events(values: Tensor) -> float | None:
    """Return the sum of `values` if all are non-negative integers, and otherwise None."""
    values = values.detach()
    is_integer = bool(values.min() >= 0) and torch.equal(values, values.floor())
    return float(values.sum(dtype=torch.float64)) if is_integer else None


def count_all_macs(function: Callable[[], object]) -> float:
    """Return the MACs of all matrix products and convolutions in a call of `function`. Slow."""
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.utils.flop_counter import FlopCounterMode

    formulas = {torch.ops.aten.convolution_backward: _count_convolution_backward_flops}
    with (
        # FlopCounterMode has no formulas for the CPU's fused LSTM and attention kernels.
        torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),
        sdpa_kernel(SDPBackend.MATH),
        FlopCounterMode(display=False, custom_mapping=formulas) as counter,
    ):
        function()
    return counter.get_total_flops() / 2


def _count_convolution_backward_flops(
    output: torch.Size, inputs: torch.Size, weight: torch.Size, *args: Any, **kwargs: Any
) -> int:
    """Charge one forward pass per gradient. Torch's own formula ignores `groups`."""
    *_, is_transposed, _, _, (has_input_gradient, has_weight_gradient, _) = args
    macs = (inputs if is_transposed else output).numel() * weight[1:].numel()
    return 2 * macs * (has_input_gradient + has_weight_gradient)


def _requires_grad(tensor: Tensor) -> bool:
    """Under `vmap`, as in a GPU cohort, only the wrapped tensor has the flag."""
    return torch.func.debug_unwrap(tensor).requires_grad


class OperationCounter(TorchFunctionMode):
    """Adds each forward pass inside `with counter:`, and its backward pass, to `totals`."""

    def __init__(self, spiking: bool, spike_counter: SpikeCounter = count_spikes) -> None:
        super().__init__()
        self.spiking, self.count_spikes = spiking, spike_counter
        self.totals = OperationTotals()
        self.rectifier_call_count = 0
        self.output_count = self.largest_output_count = 0  # of convolutions and linear layers

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        if func in SYNAPSES:
            arguments = dict(zip(("input", "weight"), args, strict=False)) | (kwargs or {})
            self._add_synapses(arguments["input"], arguments["weight"], output)
        elif func in _COUNTED_ACTIVATIONS:
            self.rectifier_call_count += func in RECTIFIERS
            self.totals.add_rectifiers(output.numel(), _requires_grad(output))
        return output

    @contextmanager
    def hook_neurons(self, model: nn.Module) -> Iterator[None]:
        """Also count the spiking neurons of `model` inside the block."""
        layers = [m for m in model.modules() if isinstance(m, LIF)] + find_cells(model)
        with ExitStack() as hooks:
            for layer in layers:
                hooks.enter_context(layer.register_forward_hook(self._add_neurons))
            yield

    def _add_synapses(self, inputs: Tensor, weight: Tensor, output: Tensor) -> None:
        self.totals.add_synapses(
            output.numel() * (weight.numel() // len(weight)),
            inputs.numel(),
            output.numel(),
            self.count_spikes(inputs) if self.spiking else None,
            has_weight_gradient=_requires_grad(weight) and _requires_grad(output),
            has_input_gradient=_requires_grad(inputs) and _requires_grad(output),
        )
        self.output_count += output.numel()
        self.largest_output_count = max(self.largest_output_count, output.numel())

    def _add_neurons(self, module: nn.Module, args: Any, output: Any) -> None:
        output = output[0] if isinstance(output, tuple) else output
        # A fused layer's output is already pooled, so the layer reports its own spike count.
        activity = getattr(module, "activity", None)
        spike_count, step_count = activity or (self.count_spikes(output), output.numel())
        if is_readout(module):
            spike_count = None
        self.totals.add_neurons(step_count, spike_count, _requires_grad(output))
