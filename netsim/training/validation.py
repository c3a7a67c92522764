"""Validation of models and data that would run without an exception but give wrong results."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from netsim.config.learning import ModelConfig
from netsim.errors import InputError
from netsim.training.neurons import LIF, find_norse_cells, is_sequence_cell
from netsim.training.state import find_non_finite_tensor

# Autograd nodes that only rearrange or average their first input.
_TRANSPARENT_NODES = (
    *("Clone", "Mean", "Permute", "Reshape", "Squeeze", "Stack", "ToCopy", "Transpose"),
    *("UnsafeView", "View"),
)


class TimeAxisValidator:
    """Checks that each neuron integrates over the time steps of one sample, and no other axis."""

    def __init__(self, model: nn.Module, config: ModelConfig, batch_size: int) -> None:
        self._model, self._config, self._batch_size = model, config, batch_size
        self._cells_started_from_none: set[str] = set()

    @contextmanager
    def validate_batch(self) -> Iterator[None]:
        """Validate the one batch that runs inside the block. Raises InputError."""
        cells = find_norse_cells(self._model)
        received_state: dict[str, list[bool]] = defaultdict(list)  # by cell path, for each call
        with ExitStack() as hooks:
            for path, layer in self._model.named_modules():
                if isinstance(layer, LIF):
                    hook = partial(self._validate_lif_input, path)
                    hooks.enter_context(layer.register_forward_pre_hook(hook))
                elif layer in cells:
                    hook = partial(self._record_cell_call, path, received_state)
                    hooks.enter_context(layer.register_forward_pre_hook(hook, with_kwargs=True))
            yield
        for path, calls in received_state.items():
            is_stepwise = not is_sequence_cell(self._model.get_submodule(path))
            if is_stepwise and self._config.time_steps > 1 and not any(calls):
                raise self._create_error(
                    path,
                    "never receives a state. Call it once per time step, with its previous state.",
                )
            if not calls[0]:
                self._cells_started_from_none.add(path)
            elif path in self._cells_started_from_none:
                raise self._create_error(
                    path, "receives the previous batch's state. Start each batch from None."
                )

    def _validate_lif_input(self, path: str, layer: nn.Module, args: Any) -> None:
        row_count = self._batch_size * self._config.time_steps
        if args[0].shape[:1] != (row_count,):
            raise self._create_error(
                path,
                f"received shape {tuple(args[0].shape)} for a batch of {row_count}. A ReLU can "
                "become a LIF neuron only if its input's first dimension is the batch.",
            )

    def _record_cell_call(
        self,
        path: str,
        received_state: dict[str, list[bool]],
        cell: nn.Module,
        args: Any,
        kwargs: Any,
    ) -> None:
        arguments = dict(zip(("input_tensor", "state"), args, strict=False)) | kwargs
        received_state[path].append(arguments.get("state") is not None)
        step_count = self._config.time_steps
        if (
            is_sequence_cell(cell)
            and len(arguments["input_tensor"]) == self._batch_size != step_count
        ):
            raise self._create_error(
                path, "expects time as its input's first dimension, but received the batch."
            )

    def _create_error(self, path: str, cause: str) -> InputError:
        return InputError(f"model.name: in {self._config.name}, the layer {path!r} {cause}")


def validate_tensors(model: nn.Module, name: str) -> None:
    """Raise InputError unless the parameters and buffers of `model` can be trained and averaged."""
    if not any(p.requires_grad for p in model.parameters()):
        raise InputError(f"model.name: {name} has no trainable parameters")
    if any(p.dtype != torch.float32 for p in model.parameters()):
        raise InputError(f"model.name: the parameters of {name} must be float32")
    if path := find_non_finite_tensor(model):
        raise InputError(
            f"model.name: {path} of {name} is not finite, so every update would count as diverged. "
            "Register a constant, such as a mask, with persistent=False."
        )


def validate_has_neurons(model: nn.Module, name: str, activation_names: set[str]) -> None:
    """Raise InputError unless a ReLU of `model`, which calls `activation_names`, was converted."""
    if not any(isinstance(module, LIF) for module in model.modules()):
        found = f" It uses {', '.join(sorted(activation_names))}, which cannot be converted."
        raise InputError(
            f"model.spiking: {name} has no Norse, snnTorch or SpikingJelly neurons, and no ReLU or "
            f"ReLU6 to convert into neurons.{found if activation_names else ''} Add some, mark "
            "your own neuron class with is_spiking_neuron = True, or set model.spiking = false."
        )


def validate_logits(logits: Tensor, name: str) -> None:
    """Raise InputError if the model's last operation is a softmax or a sigmoid."""
    node = logits.grad_fn
    while node is not None and node.name().startswith(_TRANSPARENT_NODES):
        node = node.next_functions[0][0]
    if node is not None and node.name() in ("SoftmaxBackward0", "SigmoidBackward0"):
        function = node.name().removesuffix("Backward0").lower()
        raise InputError(
            f"model.name: {name} ends in a {function}, but must return logits, since the loss "
            f"applies a softmax itself. Remove the {function}."
        )
