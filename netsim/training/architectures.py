"""Sizes and operation counts of the built-in models, from their layer shapes alone.

Nothing is allocated and torch is not imported. Tests compare the counts with the real models'.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from netsim.config.learning import ModelConfig
from netsim.core import plugins
from netsim.data.samples import DatasetSpec, get_image_shape
from netsim.errors import InputError
from netsim.training.counts import (
    ModelSummary,
    OperationTotals,
    estimate_input_correlation,
    estimate_input_rate,
    estimate_pooled_rate,
)

MAX_WIDTH = 16_384
DEFAULT_HIDDEN = (128,)
DEFAULT_CHANNELS = (16, 32)
VGG9_STAGES = ((64, 64), (128, 128), (256, 256, 256))
VGG9_HIDDEN = (1024,)
# Spike rates of the two neuron layers of a ResNet block, relative to the stem's, as measured on
# digits and CIFAR-10. The second layer also receives the shortcut, which is densest in stage 1.
FIRST_STAGE_RATES = ((1.15, 2.1), (1.0, 1.55))
LATER_STAGE_RATES = ((0.68, 0.93), (0.68, 0.93))


@dataclass(frozen=True)
class Activation:
    """One sample's tensor between two layers, at one time step."""

    shape: tuple[int, ...]
    spike_rate: float | None = None  # None if its values are not spikes
    has_gradient: bool = True

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass
class LayerCounter:
    """Propagates shapes and spike rates through layers, and sums one time step's work."""

    spike_rate: float | None  # of a layer with relative rate 1; None for an ANN
    input_correlation: float
    has_batch_norm: bool  # otherwise GroupNorm
    learns_leak: bool
    totals: OperationTotals = field(default_factory=OperationTotals)
    parameter_count: int = 0
    buffer_count: int = 0
    output_sizes: list[int] = field(default_factory=list)

    def add_linear(self, inputs: Activation, width: int, has_bias: bool = False) -> Activation:
        self.parameter_count += width * has_bias
        return self._add_synapses(inputs, (width,), inputs.size)

    def add_convolution(
        self, inputs: Activation, channels: int, kernel: int, stride: int = 1
    ) -> Activation:
        """Add a convolution without bias, padded by `kernel // 2`."""
        sides = [math.ceil(side / stride) for side in inputs.shape[1:]]
        return self._add_synapses(inputs, (channels, *sides), inputs.shape[0] * kernel**2)

    def add_norm(self, inputs: Activation) -> Activation:
        self.parameter_count += 2 * inputs.shape[0]
        self.buffer_count += 2 * inputs.shape[0] * self.has_batch_norm
        return inputs

    def add_neurons(
        self, inputs: Activation, relative_rate: float = 1.0, is_new_layer: bool = True
    ) -> Activation:
        if self.spike_rate is None:
            self.totals.add_rectifiers(inputs.size, has_gradient=True)
            return inputs
        self.parameter_count += self.learns_leak and is_new_layer
        rate = min(self.spike_rate * relative_rate, 1.0)
        self.totals.add_neurons(inputs.size, rate * inputs.size, has_gradient=True)
        return replace(inputs, spike_rate=rate)

    def add_max_pool(self, inputs: Activation, kernel: int, padding: int = 0) -> Activation:
        """Return the result of max pooling at stride 2."""
        sides, window_size = [], 1.0
        for side in inputs.shape[1:]:
            count = (side + 2 * padding - kernel) // 2 + 1
            overhang = max(0, 2 * (count - 1) + kernel - padding - side)
            window_size *= kernel - (padding + overhang) / count  # padding holds no neurons
            sides.append(count)
        rate = inputs.spike_rate and estimate_pooled_rate(
            inputs.spike_rate, window_size, self.input_correlation
        )
        return Activation((inputs.shape[0], *sides), rate)

    def _add_synapses(self, inputs: Activation, shape: tuple[int, ...], fan_in: int) -> Activation:
        output = Activation(shape)
        spikes = None if inputs.spike_rate is None else inputs.spike_rate * inputs.size
        self.totals.add_synapses(
            output.size * fan_in, inputs.size, output.size, spikes, True, inputs.has_gradient
        )
        self.parameter_count += shape[0] * fan_in
        self.output_sizes.append(output.size)
        return output


def count_mlp(
    counter: LayerCounter, x: Activation, classes: int, /, hidden: Sequence[int] = DEFAULT_HIDDEN
) -> None:
    for width in parse_widths("hidden", hidden):
        x = counter.add_neurons(counter.add_norm(counter.add_linear(x, width)))
    counter.add_linear(x, classes, has_bias=True)


def count_convnet(
    counter: LayerCounter,
    x: Activation,
    classes: int,
    /,
    channels: Sequence[int] = DEFAULT_CHANNELS,
) -> None:
    get_image_shape(x.shape, "model.name: convnet")
    x = _count_stages(counter, x, [[width] for width in parse_widths("channels", channels)])
    count_mlp(counter, x, classes, ())


def count_vgg9(counter: LayerCounter, x: Activation, classes: int, /) -> None:
    get_image_shape(x.shape, "model.name: vgg9")
    count_mlp(counter, _count_stages(counter, x, VGG9_STAGES), classes, VGG9_HIDDEN)


def _count_stages(
    counter: LayerCounter, x: Activation, stages: Sequence[Sequence[int]]
) -> Activation:
    for stage in stages:
        for channels in stage:
            x = counter.add_neurons(counter.add_norm(counter.add_convolution(x, channels, 3)))
        if min(x.shape[1:]) >= 2:
            x = counter.add_max_pool(x, 2)
    return x


def count_resnet18(
    count_block: Callable[..., Activation],
    counter: LayerCounter,
    x: Activation,
    classes: int,
    /,
    stem: str = "imagenet",
) -> None:
    get_image_shape(x.shape, "model.name: a ResNet")
    is_cifar = parse_choice("stem", stem, ("imagenet", "cifar")) == "cifar"
    x = counter.add_convolution(x, 64, *((3, 1) if is_cifar else (7, 2)))
    x = counter.add_neurons(counter.add_norm(x))
    x = x if is_cifar else counter.add_max_pool(x, 3, padding=1)
    for channels in (64, 128, 256, 512):
        for rates in FIRST_STAGE_RATES if channels == 64 else LATER_STAGE_RATES:
            x = count_block(counter, x, channels, 1 if channels == x.shape[0] else 2, rates)
    # The mean over a 1×1 map is still a spike.
    pooled_rate = x.spike_rate if x.shape[1:] == (1, 1) else None
    counter.add_linear(Activation(x.shape[:1], pooled_rate), classes, has_bias=True)


def _count_basic_block(
    counter: LayerCounter, x: Activation, channels: int, stride: int, rates: tuple[float, float]
) -> Activation:
    if stride == 2:
        counter.add_norm(counter.add_convolution(x, channels, 1, stride))
    x = counter.add_norm(counter.add_convolution(x, channels, 3, stride))
    x = counter.add_norm(counter.add_convolution(counter.add_neurons(x, rates[0]), channels, 3))
    return counter.add_neurons(x, rates[1], is_new_layer=False)  # the block reuses its one ReLU


def _count_sew_block(
    counter: LayerCounter, x: Activation, channels: int, stride: int, rates: tuple[float, float]
) -> Activation:
    def add_unit(inputs: Activation, kernel: int, unit_stride: int) -> Activation:
        currents = counter.add_norm(counter.add_convolution(inputs, channels, kernel, unit_stride))
        return counter.add_neurons(currents, rates[0])  # no neuron receives a shortcut

    branch = add_unit(add_unit(x, 3, stride), 3, 1)
    shortcut = add_unit(x, 1, stride) if stride == 2 else x
    if branch.spike_rate is None or shortcut.spike_rate is None:
        return branch
    return replace(branch, spike_rate=branch.spike_rate + shortcut.spike_rate)


ARCHITECTURES: dict[str, Callable[..., None]] = {
    "mlp": count_mlp,
    "convnet": count_convnet,
    "vgg9": count_vgg9,
    "resnet18": partial(count_resnet18, _count_basic_block),
    "sew-resnet18": partial(count_resnet18, _count_sew_block),
}


def parse_choice(option: str, value: Any, choices: tuple[str, ...]) -> str:
    """Return `model.options.<option>`. Raises InputError unless it is one of `choices`."""
    if value not in choices:
        raise InputError(f"model.options.{option} is {value!r}; expected one of {choices}")
    return str(value)


def parse_widths(option: str, widths: Any) -> list[int]:
    """Return `model.options.<option>` as a list of layer widths. Raises InputError."""
    widths = widths if isinstance(widths, list | tuple) else [widths]
    if not all(type(w) in (int, float) and 1 <= w <= MAX_WIDTH and w == int(w) for w in widths):
        raise InputError(f"model.options.{option} must be integers from 1 to {MAX_WIDTH}")
    return [int(width) for width in widths]


def summarize_architecture(config: ModelConfig, dataset_spec: DatasetSpec) -> ModelSummary:
    """Return the summary of the built-in model `config.name`. Raises InputError."""
    inputs = Activation(
        dataset_spec.shape, estimate_input_rate(config, dataset_spec), has_gradient=False
    )

    options = dict(config.options)
    has_batch_norm = (
        parse_choice("norm", options.pop("norm", "batch"), ("batch", "group")) == "batch"
    )

    def count_layers(spike_rate: float | None) -> LayerCounter:
        counter = LayerCounter(
            spike_rate,
            estimate_input_correlation(config, dataset_spec),
            has_batch_norm,
            config.neuron == "plif",
        )
        with plugins.wrap_plugin_errors("model.options", config.name):
            ARCHITECTURES[config.name](counter, inputs, dataset_spec.classes, **options)
        return counter

    counter = count_layers(config.spike_rate if config.spiking else None)
    if config.spiking and not counter.totals.neuron_step_count:
        raise InputError(
            f"model.spiking: {config.name} has no hidden layer to turn into LIF neurons. "
            "Add one in model.options, or set model.spiking = false."
        )
    if counter.totals.spike_count:  # normalize the relative rates, so that their mean is spike_rate
        mean_rate = counter.totals.spike_count / counter.totals.neuron_step_count
        counter = count_layers(config.spike_rate * config.spike_rate / mean_rate)
        counter.totals.spike_count = config.spike_rate * counter.totals.neuron_step_count
    step_count = config.time_steps if config.spiking else 1
    return ModelSummary(
        parameter_count=counter.parameter_count,
        buffer_count=counter.buffer_count,
        per_sample=counter.totals.scale(step_count),
        activation_count=step_count * sum(counter.output_sizes),
        largest_activation_count=step_count * max(counter.output_sizes),
    )
