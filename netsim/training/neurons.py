"""The leaky integrate-and-fire neuron, and functions that find and replace neuron layers."""

import math
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from netsim.config.learning import ModelConfig
from netsim.training.library_neurons import find_library_neurons


class LIF(nn.Module):
    """`u(s) = λ u(s−1) + i(s)` and `o(s) = 1[u(s) > v]`; after a spike, u is the reset value.

    Time is folded into the batch, as (batch · steps, …) with a sample's steps adjacent, so
    every other layer runs once for all steps. The potential starts at 0 in every call.

    This is the reference implementation, on Norse and autograd, for the fused kernels.
    """

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.leak_logit: nn.Parameter | None = None  # PLIF's w

    def get_leak(self) -> Tensor | None:
        """Return PLIF's learned leak, sigmoid(w), or None if the leak is `config.leak`."""
        return None if self.leak_logit is None else self.leak_logit.sigmoid()

    def forward(self, currents: Tensor) -> Tensor:
        import_norse()
        from norse.torch.functional.reset import reset_value

        config = self.config
        leak = config.leak if (learned_leak := self.get_leak()) is None else learned_leak
        # The surrogates have unit width and height, so both are set here.
        height = config.surrogate_scale * config.threshold
        steps = currents.unflatten(0, (-1, config.time_steps))
        steps = steps.to(torch.promote_types(steps.dtype, torch.float32))
        potential, outputs = steps.new_zeros(()), []
        for current in steps.unbind(1):
            potential = leak * potential + current
            spikes = _fire((potential - config.threshold) / config.threshold, config.surrogate)
            if height != 1:
                spikes = spikes.detach() + height * (spikes - spikes.detach())
            reset_mask = spikes if config.reset_gradient else spikes.detach()
            potential = reset_value(reset_mask, potential, config.reset, config.threshold)
            outputs.append(spikes)
        return torch.stack(outputs, 1).flatten(0, 1).to(currents.dtype)


def _fire(excess: Tensor, surrogate: str) -> Tensor:
    """Return 1 where `excess` > 0, with the gradient of `surrogate`."""
    if surrogate == "arctan":  # Norse has none
        primitive = torch.atan(math.pi * excess) / math.pi
        return (excess > 0) + (primitive - primitive.detach())
    from norse.torch.functional.threshold import threshold

    spikes: Tensor = threshold(excess, "super" if surrogate == "superspike" else surrogate, 1.0)
    return spikes


def create_neuron(config: ModelConfig) -> LIF:
    """Return a layer of `config.neuron`. IF is LIF with λ = 1, and PLIF learns λ."""
    layer = LIF(config.model_copy(update={"leak": 1.0}) if config.neuron == "if" else config)
    if config.neuron == "plif":
        layer.leak_logit = nn.Parameter(torch.tensor(math.log(config.leak / (1 - config.leak))))
    return layer


def replace_layers(
    model: nn.Module,
    predicate: Callable[[nn.Module], bool],
    create_replacement: Callable[[Any], nn.Module],
) -> None:
    """Replace in place each submodule that satisfies `predicate`, at every path that reaches it."""
    for path, layer in list(model.named_modules(remove_duplicate=False)):
        if path and predicate(layer):
            model.set_submodule(path, create_replacement(layer))


def import_norse() -> None:
    """Import Norse, and suppress its import-time warnings."""
    if "norse.torch" not in sys.modules:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            import norse.torch  # noqa: F401


def find_norse_cells(model: nn.Module) -> list[nn.Module]:
    """Return the Norse neuron layers of `model`, both stepwise and sequence layers."""
    snn = sys.modules.get("norse.torch.module.snn")  # absent unless a model imported Norse
    if snn is None:
        return []
    readout = sys.modules["norse.torch"].LILinearCell
    cell_types = (snn.SNNCell, snn.SNNRecurrentCell, snn.SNN, snn.SNNRecurrent, readout)
    return [module for module in model.modules() if isinstance(module, cell_types)]


def find_cells(model: nn.Module) -> list[nn.Module]:
    """Return the neuron layers that `model` brings itself, from any library."""
    return find_norse_cells(model) + find_library_neurons(model)


def is_readout(neuron: nn.Module) -> bool:
    """Whether a neuron layer is a leaky integrator, which never spikes."""
    return "leaky_integrator" in type(neuron).__module__ or "NonSpiking" in type(neuron).__name__


def is_sequence_cell(cell: nn.Module) -> bool:
    """Whether a Norse layer takes a whole sequence per call."""
    snn = sys.modules["norse.torch.module.snn"]
    return isinstance(cell, snn.SNN | snn.SNNRecurrent)
