"""Validation and operation counts of a plug-in model, from a trial pass over a few time steps."""

import logging
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import astuple, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from netsim.config.learning import ModelConfig
from netsim.core import plugins
from netsim.core.rng import create_rng
from netsim.data.encoding import create_example_inputs
from netsim.data.samples import DatasetSpec, suggest_time_axis
from netsim.errors import InputError
from netsim.training.counts import (
    ModelSummary,
    OperationTotals,
    estimate_input_correlation,
    estimate_input_rate,
    estimate_pooled_rate,
)
from netsim.training.functional_relu import convert_functional_relus
from netsim.training.library_neurons import (
    TRIAL_BATCH_SIZE,
    detect_input_form,
    find_library_neurons,
)
from netsim.training.neurons import LIF, is_readout
from netsim.training.operation_counter import (
    OperationCounter,
    count_all_macs,
    count_events,
    count_spikes,
)
from netsim.training.state import get_buffer_shapes
from netsim.training.validation import (
    TimeAxisValidator,
    validate_has_neurons,
    validate_logits,
    validate_tensors,
)

if TYPE_CHECKING:
    from netsim.training.network import Network

logger = logging.getLogger(__name__)

SAMPLE_COUNT = 3
MAX_INPUT_VALUES = 50_000  # of one sample over the probed time steps; the rest is extrapolated
MARKER_DENSITY = 0.125


class MarkerSpikes:
    """Replaces the neurons' output with random spikes of a known density.

    No input then counts as binary merely because it is all zero, and a higher density at a later
    layer's input gives the size of the max pooling window in between.
    """

    def __init__(
        self, config: ModelConfig, dataset_spec: DatasetSpec, counts_integers: bool
    ) -> None:
        self.spike_rate, self.counts_integers = config.spike_rate, counts_integers
        self.input_rate = estimate_input_rate(config, dataset_spec)
        self.input_correlation = estimate_input_correlation(config, dataset_spec)
        self.has_fired = False

    def draw_spikes(self, currents: Tensor) -> Tensor:
        self.has_fired = True
        ranks = torch.randperm(currents.numel(), dtype=torch.int32).view(currents.shape)
        return currents * 0 + (ranks < MARKER_DENSITY * currents.numel())

    def estimate_spike_count(self, values: Tensor) -> float | None:
        """Return the expected spikes in `values` at the stated rates, or None for real values."""
        if (marker_count := count_spikes(values)) is None:  # real values, or sums of spikes
            sum_count = count_events(values) if self.counts_integers and self.has_fired else None
            return sum_count and sum_count * self.spike_rate / MARKER_DENSITY
        # A model with its own time loop reads its input again after neurons have fired.
        is_input = not self.has_fired or (self.counts_integers and not values.requires_grad)
        if is_input and self.input_rate is not None:
            return self.input_rate * values.numel()
        empty_fraction = max(values.numel() - marker_count, 0.5) / values.numel()
        window_size = max(1, round(math.log(empty_fraction) / math.log(1 - MARKER_DENSITY)))
        rate = estimate_pooled_rate(self.spike_rate, window_size, self.input_correlation)
        return rate * values.numel()

    @contextmanager
    def patch_neurons(self, model: nn.Module, cells: list[nn.Module]) -> Iterator[None]:
        def reset(module: nn.Module, args: Any) -> None:
            self.has_fired = False

        def replace_output(cell: nn.Module, args: Any, output: Any) -> Any:
            spikes = output[0] if isinstance(output, tuple) else output
            if count_spikes(spikes) is None:
                return output
            markers = self.draw_spikes(spikes)
            return (markers, *output[1:]) if isinstance(output, tuple) else markers

        with ExitStack() as stack:
            stack.enter_context(model.register_forward_pre_hook(reset))
            for layer in model.modules():
                if isinstance(layer, LIF):
                    layer.forward = self.draw_spikes  # type: ignore[method-assign]
                    stack.callback(delattr, layer, "forward")
                elif layer in cells and not is_readout(layer):
                    stack.enter_context(layer.register_forward_hook(replace_output))
            yield


def summarize_plugin(network: Network) -> ModelSummary:
    """Return the summary of a plug-in model. Raises InputError if it cannot be trained."""
    config, spec = network.config, network.dataset_spec
    try:
        with plugins.wrap_plugin_errors("model.name", config.name):
            layers = network.model.modules()
            has_embedding = any(isinstance(m, nn.Embedding | nn.EmbeddingBag) for m in layers)
            if network.takes_integers and not has_embedding:
                with suppress(RuntimeError, TypeError, ValueError):
                    return _summarize_probe(network)
                network.takes_integers = False  # such as a linear layer on integer features
            return _summarize_probe(network)
    except InputError as error:
        if hint := "" if spec.has_time_axis else suggest_time_axis(spec.shape):
            raise InputError(f"{str(error).rstrip('.')}.{hint}") from error.__cause__
        raise


def _summarize_probe(network: Network) -> ModelSummary:
    config, model = network.config, network.model
    step_count = config.time_steps if config.spiking else 1
    probed_count = min(
        step_count, max(2, MAX_INPUT_VALUES // math.prod(network.dataset_spec.shape))
    )
    if find_library_neurons(model):
        _detect_form(network)
        probed_count = step_count  # such a model may have its own loop over a fixed count
    totals = _probe_steps(network, probed_count)
    if probed_count < step_count and network.cells:  # a recurrent cell's first step does less
        increment = _probe_steps(network, probed_count + 1) - totals
        totals += increment * (step_count - probed_count)
    elif probed_count < step_count:
        totals = totals * step_count / probed_count
    *fields, other_macs, other_inference_macs, activation_count, largest_count = (
        totals * (1 / SAMPLE_COUNT)
    ).tolist()
    return ModelSummary(
        parameter_count=sum(p.numel() for p in model.parameters() if p.requires_grad),
        frozen_count=sum(p.numel() for p in model.parameters() if not p.requires_grad),
        buffer_count=sum(shape.numel() for shape in get_buffer_shapes(model).values()),
        per_sample=OperationTotals(*fields),
        other_macs=other_macs,
        other_inference_macs=other_inference_macs,
        activation_count=activation_count,
        largest_activation_count=largest_count,
    )


def _warn_if_spikes(name: str, warned: set[str], values: Tensor) -> None:
    """Warn once if a hidden layer's output is binary in a model that is costed as an ANN."""
    if name not in warned and values.requires_grad and values.min() == 0 and count_spikes(values):
        warned.add(name)
        logger.warning(
            "model.name: %s has binary activations, but is costed as a dense network since "
            "model.spiking is false. To count its spikes, set is_spiking_neuron = True on its "
            "neuron class, and model.spiking = true.",
            name,
        )


def _detect_form(network: Network) -> None:
    config, spec, rng = network.config, network.dataset_spec, create_rng(0, "probe")
    inputs = create_example_inputs(spec, TRIAL_BATCH_SIZE, config.time_steps, rng)
    network.input_form = None
    steps = network.encode_inputs(inputs, config, rng)
    network.set_mode(training=False)
    network.input_form = detect_input_form(
        network.model, config.name, steps, spec.classes, spec.has_time_axis
    )


def _probe_steps(network: Network, step_count: int) -> np.ndarray:
    """Return the fields of `OperationTotals`, two counts of other MACs, and two of outputs."""
    config, model = network.config, network.model
    rng = create_rng(0, "probe")
    spec = network.dataset_spec
    if spec.input_kind == "integer" and not network.takes_integers:
        spec = replace(spec, input_kind="real")
    inputs = create_example_inputs(spec, SAMPLE_COUNT, step_count, rng)
    shortened = config.model_copy(update={"time_steps": step_count})
    validator = TimeAxisValidator(model, shortened, SAMPLE_COUNT)
    markers = MarkerSpikes(config, network.dataset_spec, network.counts_integers)

    def run_forward() -> Tensor:
        with markers.patch_neurons(model, network.cells), validator.validate_batch():
            return network.compute_logits(network.encode_inputs(inputs, shortened, rng))

    network.set_mode(training=False)
    with torch.no_grad():
        if config.spiking and not network.cells:
            other_activations = convert_functional_relus(model, config, run_forward)
            validate_has_neurons(model, config.name, other_activations)
        run_forward()  # lazy layers infer their shapes in a first pass
        with OperationCounter(spiking=False) as forward_counter:
            forward_macs = count_all_macs(run_forward)
    validate_tensors(model, config.name)

    buffers = {key: buffer.clone() for key, buffer in model.named_buffers()}
    counter = OperationCounter(config.spiking, markers.estimate_spike_count)
    if not config.spiking:
        counter = OperationCounter(True, partial(_warn_if_spikes, config.name, set()))

    def run_step() -> None:
        with counter.hook_neurons(model), counter:
            logits = run_forward()
        validate_logits(logits, config.name)
        logits.sum().backward()

    network.set_mode(training=True)
    with torch.enable_grad():  # both counters in one pass: a model may skip layers at random
        other_macs = max(0.0, count_all_macs(run_step) - counter.totals.macs)
    model.zero_grad()
    if config.spiking and not network.cells and counter.rectifier_call_count:
        raise InputError(
            f"model.name: {config.name} calls relu as a function only in training mode or in a "
            "subclass of nn.Sequential, where it cannot become a neuron. Use torch.nn.ReLU layers."
        )
    for key, buffer in model.named_buffers():
        buffer.detach().copy_(buffers[key])
    totals = replace(counter.totals, macs=counter.totals.macs + other_macs)
    totals.spike_count = config.spike_rate * totals.neuron_step_count
    return np.array(
        [
            *astuple(totals),
            other_macs,
            max(0.0, forward_macs - forward_counter.totals.macs),
            counter.output_count,
            counter.largest_output_count,
        ]
    )
