"""Operation totals and model sizes, without torch."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from netsim.config.learning import ModelConfig
from netsim.core.records import Operations, Work
from netsim.data.encoding import get_encoding
from netsim.data.samples import DatasetSpec

VALUE_BYTES = 4  # devices are charged for float32, regardless of training.precision
SPIKE_BYTES = 1 / 8
# Neighboring neurons fire together as far as neighboring inputs correlate: at correlation ρ, a
# window of n acts as n ** (1 − 0.7 ρ) independent ones. docs/training.md has the fit.
CORRELATION_SLOPE = 0.7
DEFAULT_CORRELATION = 0.4  # for data that is described by its shape alone


@dataclass
class OperationTotals:
    """Counts that are proportional to the number of samples."""

    macs: float = 0.0  # on a dense processor
    spike_macs: float = 0.0  # the MACs whose input is binary
    accumulates: float = 0.0  # the spike_macs whose input is nonzero
    value_accesses: float = 0.0  # reads and writes of activations, gradients and potentials
    spike_accesses: float = 0.0  # the value_accesses to binary values
    neuron_updates: float = 0.0
    spike_count: float = 0.0
    neuron_step_count: float = 0.0  # spiking neurons × time steps

    def add_synapses(
        self,
        macs: float,
        input_size: int,
        output_size: int,
        input_spikes: float | None,
        has_weight_gradient: bool,
        has_input_gradient: bool,
    ) -> None:
        """Add a layer with `macs` in its forward pass. `input_spikes` is None for real inputs."""
        # The forward pass and the weight's gradient multiply by the input. Its own gradient
        # multiplies by real numbers for any input.
        input_passes = 1 + has_weight_gradient
        passes = input_passes + has_input_gradient
        self.macs += passes * macs
        self.value_accesses += passes * (input_size + output_size)
        if input_spikes is not None:
            self.spike_macs += input_passes * macs
            self.accumulates += input_passes * macs * input_spikes / input_size
            self.spike_accesses += input_passes * input_size

    def add_neurons(self, step_count: int, spikes: float | None, has_gradient: bool) -> None:
        """Add `step_count` neuron steps. `spikes` is None for neurons that cannot spike."""
        updates = step_count * (1 + has_gradient)
        self.neuron_updates += updates
        self.value_accesses += 2 * updates  # a potential, or its gradient, is read and written
        if spikes is not None:
            self.spike_count += spikes
            self.neuron_step_count += step_count

    def add_rectifiers(self, size: int, has_gradient: bool) -> None:
        self.neuron_updates += size * (1 + has_gradient)

    @property
    def spike_rate(self) -> float | None:
        """Spikes per neuron and time step, or None for an ANN."""
        return self.spike_count / self.neuron_step_count if self.neuron_step_count else None

    def scale(self, factor: Any) -> OperationTotals:
        """Return the totals times `factor`, which is a number or an array."""
        return OperationTotals(*(factor * value for value in vars(self).values()))

    def count_operations(self, weight_accesses: Any) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """Return the fields of `Operations` for a dense and for an event-driven processor."""
        dense_bytes = VALUE_BYTES * (self.value_accesses + weight_accesses)
        event_bytes = dense_bytes - (VALUE_BYTES - SPIKE_BYTES) * self.spike_accesses
        return (
            (self.macs, 0.0 * self.macs, self.neuron_updates, dense_bytes),
            (self.macs - self.spike_macs, self.accumulates, self.neuron_updates, event_bytes),
        )

    def to_work(self, weight_accesses: float) -> Work:
        """Return the `Work`, given the number of weight reads and writes."""
        dense, event_driven = self.count_operations(weight_accesses)
        return Work(Operations(*dense), Operations(*event_driven), self.spike_rate)


@dataclass(frozen=True)
class ModelSummary:
    """A model's sizes, and its work for one training sample at `model.spike_rate`."""

    parameter_count: int  # trainable
    frozen_count: int = 0
    buffer_count: int = 0
    per_sample: OperationTotals = field(default_factory=OperationTotals)
    other_macs: float = 0.0  # of per_sample.macs, those outside convolutions and linear layers
    activation_count: float = 0.0  # outputs of those layers, for one sample and all its steps
    largest_activation_count: float = 0.0  # those of the largest layer
    other_inference_macs: float = 0.0  # the forward part of other_macs
    optimizer_state_count: int = 0  # values per parameter that the optimizer reads and writes

    @property
    def weight_accesses_per_step(self) -> int:
        """Two reads per weight, and four more accesses per trainable weight for its update."""
        return (6 + 2 * self.optimizer_state_count) * self.parameter_count + 2 * self.frozen_count

    def count_inference_operations(
        self, totals: OperationTotals, sample_count: int
    ) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """Return one sample's counts from the `totals` of a test. It reads each weight once."""
        per_sample = totals.scale(1 / sample_count)
        per_sample.macs += self.other_inference_macs
        return per_sample.count_operations(self.parameter_count + self.frozen_count)


# Called before a model's memory is allocated. Raises InputError if the run would need too much.
type SizeValidator = Callable[[DatasetSpec, ModelSummary], None]


def estimate_pooled_rate(spike_rate: float, window_size: float, input_correlation: float) -> float:
    """Return the spike rate after max pooling over `window_size` neurons."""
    independent_count = window_size ** (1 - CORRELATION_SLOPE * input_correlation)
    return float(1 - (1 - spike_rate) ** independent_count)


def estimate_input_rate(config: ModelConfig, dataset_spec: DatasetSpec) -> float | None:
    """Return the spikes or events per input and step, or None if the input is real."""
    encoding = get_encoding(config, dataset_spec)
    if not config.spiking or encoding.endswith("direct"):
        return None
    if (moments := dataset_spec.input_moments) is None:
        return config.spike_rate
    return moments.signed_magnitude if encoding.startswith("signed") else moments.mean


def estimate_input_correlation(config: ModelConfig, dataset_spec: DatasetSpec) -> float:
    """Return the correlation of adjacent pixels after encoding, which may add Poisson noise."""
    if (moments := dataset_spec.input_moments) is None:
        return DEFAULT_CORRELATION
    variance = {
        "poisson": moments.mean * (1 - moments.mean),
        "signed-poisson": (moments.signed_magnitude - (2 * moments.mean - 1) ** 2) / 4,
    }.get(get_encoding(config, dataset_spec), moments.variance)
    return min(max(moments.neighbor_covariance / variance, 0.0), 1.0) if variance > 0 else 0.0
