"""Models whose neurons come from snnTorch, SpikingJelly or the user's own code.

These neurons keep their state in the module. Neither library is imported here.
"""

import logging
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from enum import Enum
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from netsim.errors import InputError

logger = logging.getLogger(__name__)

TRIAL_BATCH_SIZE = 7  # unlikely to equal the size of another axis
_NEURON_PACKAGES = ("snntorch._neurons.", "spikingjelly.activation_based.neuron")
_SNNTORCH_SEQUENCE_CLASSES = {"AssociativeLeaky", "LeakyKernel", "LeakyParallel", "StateLeaky"}


class InputForm(Enum):
    """How the model's `forward` takes its input. The value is for messages."""

    STEP = "one time step (batch, …)"
    SEQUENCE = "a sequence (steps, batch, …)"
    BATCH_FIRST = "a sequence (batch, steps, …)"
    STATIC = "one unencoded sample (batch, …), which it presents for several time steps"


def is_library_neuron(module: nn.Module) -> bool:
    """Whether `module` is a neuron layer of either library, or sets `is_spiking_neuron`."""
    packages = (base.__module__ for base in type(module).__mro__)
    is_flagged = bool(getattr(module, "is_spiking_neuron", False))
    return is_flagged or any(package.startswith(_NEURON_PACKAGES) for package in packages)


def find_library_neurons(model: nn.Module) -> list[nn.Module]:
    """Return the outermost submodules of `model` that satisfy `is_library_neuron`."""
    if is_library_neuron(model):
        return [model]
    nested = (neuron for child in model.children() for neuron in find_library_neurons(child))
    return list(dict.fromkeys(nested))


def reset_neurons(model: nn.Module) -> None:
    """Reset the neurons, and SpikingJelly's other stateful layers, such as its dropout."""
    for module in model.modules():
        if hasattr(module, "reset_mem") and is_library_neuron(module):
            module.reset_mem()  # type: ignore[operator]
            for name in module._non_persistent_buffers_set:  # they keep the last batch's shape
                if (buffer := getattr(module, name)) is not None:
                    setattr(module, name, buffer.new_zeros(0))
        elif callable(reset := getattr(module, "reset", None)) and (
            hasattr(module, "register_memory") or is_library_neuron(module)
        ):
            reset()


def call_model(model: nn.Module, form: InputForm, steps: Tensor) -> Any:
    """Run (batch, steps, *shape) through `model` from a reset state. Return its first output."""
    with _reset_around(model):
        if form is InputForm.STEP:
            sequence = steps.transpose(0, 1).contiguous()
            return torch.stack([_get_first_output(model(step)) for step in sequence])
        if form is InputForm.SEQUENCE:
            return _get_first_output(model(steps.transpose(0, 1).contiguous()))
        if form is InputForm.STATIC:
            return _get_first_output(model(steps[:, 0]))
        output = _get_first_output(model(steps))
        is_batch_first = isinstance(output, Tensor) and output.shape[:-1] == steps.shape[:2]
        return output.transpose(0, 1) if is_batch_first else output


def detect_input_form(
    model: nn.Module, name: str, steps: Tensor, classes: int, has_time_axis: bool
) -> InputForm:
    """Return the first form in which each neuron layer receives the batch on its batch axis.

    `steps` is an example input (TRIAL_BATCH_SIZE, steps, *shape). Raises InputError.
    """
    step_count, failures = steps.shape[1], []
    for form in (InputForm.STATIC, InputForm.SEQUENCE, InputForm.BATCH_FIRST):
        try:
            model_steps = _count_model_steps(
                model, classes, partial(call_model, model, form, steps)
            )
        except Exception as error:  # the model's own reaction to the wrong form
            label = InputForm.STEP if form is InputForm.STATIC else form
            failures.append(f"With {label.value}: {type(error).__name__}: {str(error)[:200]}")
            continue
        if form is InputForm.STATIC and model_steps == 1:
            return InputForm.STEP
        if form is InputForm.STATIC and has_time_axis:
            failures.append(f"It takes {form.value}, but data.time_axis is true")
            continue
        if model_steps != step_count:
            message = (
                f"model.name: {name} runs {model_steps} time steps, "
                f"but model.time_steps is {step_count}"
            )
            if form is not InputForm.STATIC:
                raise InputError(message)
            logger.warning("%s. The model's own count applies.", message)
        return form
    raise InputError(f"model.name: {name} accepts no supported input. {'. '.join(failures)}")


def _count_model_steps(model: nn.Module, classes: int, run_model: Callable[[], Any]) -> int:
    """Return the time steps of the busiest neuron layer. Raise ValueError for a wrong shape."""
    step_counts: Counter[nn.Module] = Counter()

    def record_call(neuron: nn.Module, args: Any, output: Any) -> None:
        shape = _get_first_output(output).shape
        class_names = {base.__name__ for base in type(neuron).__mro__}
        is_sequence = getattr(neuron, "step_mode", "s") == "m"
        batch_axis = int(is_sequence or bool(class_names & _SNNTORCH_SEQUENCE_CLASSES))
        if shape[batch_axis : batch_axis + 1] != (TRIAL_BATCH_SIZE,):
            raise ValueError(
                f"axis {batch_axis} of a neuron layer's {tuple(shape)} is not the batch"
            )
        step_counts[neuron] += shape[0] if batch_axis else 1

    with ExitStack() as hooks, torch.no_grad():
        for neuron in find_library_neurons(model):
            hooks.enter_context(neuron.register_forward_hook(record_call))
        output = run_model()
    if output.ndim > 3 or output.shape[-2:] != (TRIAL_BATCH_SIZE, classes):
        raise ValueError(f"it returned {tuple(output.shape)}, not ([steps,] batch, {classes})")
    return max(step_counts.values(), default=1)


def _get_first_output(output: Any) -> Any:
    """Return the first of a tuple's outputs, with a list of time steps stacked."""
    output = output[0] if isinstance(output, tuple) else output
    return torch.stack(output) if isinstance(output, list) else output


@contextmanager
def _reset_around(model: nn.Module) -> Iterator[None]:
    """Resetting afterwards too releases the autograd graph that the state refers to."""
    reset_neurons(model)
    try:
        yield
    finally:
        reset_neurons(model)
