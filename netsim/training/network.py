"""A model with its input encoding and time loop: from inputs to time-averaged logits."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from netsim.config.learning import ModelConfig
from netsim.core import plugins
from netsim.core.rng import create_rng
from netsim.core.torch_rng import seed_torch_rng
from netsim.data.encoding import encode_inputs
from netsim.data.samples import DatasetSpec
from netsim.errors import InputError
from netsim.training import models
from netsim.training.architectures import ARCHITECTURES, summarize_architecture
from netsim.training.counts import ModelSummary, SizeValidator
from netsim.training.execution import ExecutionConfig, keep_freed_memory
from netsim.training.kernels.rewrite import FusedClasses, build_fused_model
from netsim.training.library_neurons import InputForm, call_model, find_library_neurons
from netsim.training.neurons import find_cells, is_sequence_cell
from netsim.training.operation_counter import count_events, count_spikes
from netsim.training.probe import summarize_plugin


class Network:
    """The scenario's model with seeded initial parameters, validated against `dataset_spec`."""

    def __init__(
        self,
        config: ModelConfig,
        dataset_spec: DatasetSpec,
        seed: int,
        validate_size: SizeValidator,
    ) -> None:
        self.config, self.dataset_spec, self.execution = config, dataset_spec, ExecutionConfig()
        self.channels_last = is_built_in = config.name in ARCHITECTURES
        if is_built_in:
            self.summary = summarize_architecture(config, dataset_spec)
            validate_size(dataset_spec, self.summary)
        with seed_torch_rng(create_rng(seed, "weights")), self.execution.activate():
            with _validate_parameters(dataset_spec, validate_size):
                self.model = models.build_model(config, dataset_spec)
            self.cells = find_cells(self.model)
            self.input_form: InputForm | None = None  # the probe sets it for library neurons
            # A SEW block's output is a sum of spikes, and n spikes cost n accumulates.
            self.counts_integers = dataset_spec.input_kind == "count" or (
                config.name == "sew-resnet18" or bool(find_library_neurons(self.model))
            )
            self.compiled_model = self.model  # with fused layers; shares the parameters
            self._count_binary_spikes = count_spikes
            self.takes_integers = dataset_spec.input_kind == "integer" and not is_built_in
            self._takes_state = "state" in plugins.get_signature(self.model.forward).parameters
            if not is_built_in:
                self.summary = summarize_plugin(self)
                validate_size(dataset_spec, self.summary)

    def prepare(self, execution: ExecutionConfig) -> None:
        """Move the model to `execution.device`, and install the kernels that it selects."""
        self.execution = execution
        self.model.to(execution.device)
        if execution.kernels == "fused" and execution.device == "cuda":
            from netsim.training.kernels import triton_neurons as cuda

            cuda.accelerate(self.model)
        elif execution.kernels == "graphs":
            from netsim.training.kernels.cuda.neurons import CudaLIF

            self._fuse_layers(FusedClasses(CudaLIF))
        elif execution.kernels == "fused":
            from netsim.training.kernels.cpu import layers, neurons

            keep_freed_memory()
            self._count_binary_spikes = neurons.count_spikes
            self._fuse_layers(layers.CPU_CLASSES)

    def _fuse_layers(self, classes: FusedClasses) -> None:
        if not self.cells:
            self.compiled_model, self.channels_last = build_fused_model(classes, self.model), True

    def count_spikes(self, values: Tensor) -> float | None:
        """Return the spikes or input events in `values`, or None if they are real numbers."""
        spike_count = self._count_binary_spikes(values)
        if spike_count is None and self.counts_integers:
            return count_events(values)
        return spike_count

    def __call__(self, inputs: NDArray, rng: np.random.Generator) -> Tensor:
        """Return logits (batch, classes) for a batch of the data set. `rng` draws the spikes."""
        return self.compute_logits(self.encode_inputs(inputs, self.config, rng))

    def resolve_encoding(self, config: ModelConfig) -> ModelConfig:
        """Return `config`, or the ANN baseline's for a model that makes its own time steps."""
        is_static = self.input_form is InputForm.STATIC
        return config.model_copy(update={"spiking": False}) if is_static else config

    def encode_inputs(
        self, inputs: NDArray, config: ModelConfig, rng: np.random.Generator
    ) -> Tensor:
        """Encode a batch of the data set as (batch, steps, *shape), on the training device."""
        spec, config = self.dataset_spec, self.resolve_encoding(config)
        if len(spec.shape) == 3:  # draw in the order that the fused kernels read
            pixels = np.ascontiguousarray(np.moveaxis(inputs, -3, -1))
            steps = torch.from_numpy(encode_inputs(pixels, config, rng, spec)).movedim(-1, 2)
        else:
            steps = torch.from_numpy(encode_inputs(inputs, config, rng, spec))
        steps = steps.to(self.execution.device)
        if not (self.takes_integers and steps.dtype == torch.int64):
            steps = steps.to(self.execution.dtype)
        return steps if self.channels_last else steps.contiguous()

    def compute_logits(self, steps: Tensor) -> Tensor:
        """Return the logits (batch, classes) of encoded inputs (batch, steps, *shape)."""
        if self.execution.precision == "float32":
            return self._run_time_steps(steps)
        with torch.autocast(self.execution.device, torch.bfloat16):
            return self._run_time_steps(steps)

    def _run_time_steps(self, steps: Tensor) -> Tensor:
        """Run (batch, steps, *shape) through the model, in the way that the model expects."""
        batch_size, step_count = steps.shape[:2]
        classes = self.dataset_spec.classes
        if self.input_form:
            output = call_model(self.model, self.input_form, steps)
            output = output.mean(0) if output.ndim == 3 else output
            return self._validate_output(output, (batch_size, classes))
        if not self.cells:
            output = self._validate_output(
                self.compiled_model(steps.flatten(0, 1)), (batch_size * step_count, classes)
            )
            return output.unflatten(0, (batch_size, step_count)).mean(1)
        sequence = steps.transpose(0, 1).contiguous()
        if self._takes_state and not any(is_sequence_cell(cell) for cell in self.cells):
            state, outputs = None, []
            for step in sequence:
                output, state = self.compiled_model(step, state=state)
                outputs.append(self._validate_output(output, (batch_size, classes)))
            return torch.stack(outputs).mean(0)
        output = self._validate_output(
            self.compiled_model(sequence), (batch_size, classes), (step_count, batch_size, classes)
        )
        return output.mean(0) if output.ndim == 3 else output

    def _validate_output(self, output: Any, *expected_shapes: tuple[int, ...]) -> Tensor:
        output = output[0] if isinstance(output, tuple) else output
        actual = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
        if actual not in expected_shapes:
            raise InputError(
                f"model.name: {self.config.name} returned {actual}, where "
                f"{' or '.join(map(str, expected_shapes))} was expected for "
                f"{self.dataset_spec.classes} classes"
            )
        return output.to(torch.promote_types(output.dtype, torch.float32))

    def set_mode(self, training: bool, use_batch_statistics: bool = True) -> None:
        """Set training or evaluation mode. BatchNorm can be limited to its running statistics."""
        self.model.train(training)
        if not use_batch_statistics:
            for module in self.model.modules():
                if isinstance(module, nn.modules.batchnorm._BatchNorm):
                    module.eval()


@contextmanager
def _validate_parameters(dataset_spec: DatasetSpec, validate_size: SizeValidator) -> Iterator[None]:
    """Validate the running parameter count as layers register them, before they are initialized."""
    sizes: dict[tuple[int, str], int] = {}

    def add_parameter(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        if not nn.parameter.is_lazy(parameter):
            sizes[id(module), name] = parameter.numel()
            validate_size(dataset_spec, ModelSummary(0, frozen_count=sum(sizes.values())))

    with nn.modules.module.register_module_parameter_registration_hook(add_parameter):
        yield
