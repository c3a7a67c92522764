"""The interface between the simulation and local training. It does not import torch.

Shapes: K devices, d trainable parameters and b floating-point buffer values.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from netsim.core.records import Work
from netsim.data.sampling import count_steps_and_samples

if TYPE_CHECKING:
    from netsim.config import Scenario
    from netsim.data.samples import DatasetSpec
    from netsim.training.counts import ModelSummary

# A 1-D float32 array that follows the array API standard: NumPy on the CPU, or a CUDA tensor.
type Vector = Any
# (logits (batch, classes), labels (batch,), model) -> scalar tensor
type LossFunction = Callable[[Any, Any, Any], Any]


@dataclass(frozen=True)
class ModelState:
    """The mutable state of a model.

    Attributes
    ----------
    parameters : (d,)
        Trainable parameters, sent over the data uplink.
    buffers : (b,)
        Floating-point buffers, such as BatchNorm's running statistics, sent over the control link.
    """

    parameters: Vector
    buffers: Vector


@dataclass(frozen=True)
class LocalTask:
    """One device's local training in one round.

    Attributes
    ----------
    device
        The device's index.
    step_count
        Optimizer steps. None, or the device's default count, follows `training.local_steps` or
        `training.local_epochs`. Any other count takes that many full mini-batches.
    gradient_offset : (d,), optional
        Added to the gradient in every step.
    loss_function
        ``loss_function(logits, labels, model)`` returns a scalar tensor. Default: cross-entropy.
    label_map : (classes,), optional
        The label that replaces each training label.
    """

    device: int
    step_count: int | None = None
    gradient_offset: Vector | None = None
    loss_function: LossFunction | None = None
    label_map: NDArray[np.int64] | None = None

    def map_labels(self, labels: NDArray[np.int64]) -> NDArray[np.int64]:
        """Return the labels that the device trains on, given the data set's `labels`."""
        return labels if self.label_map is None else np.asarray(self.label_map, np.int64)[labels]


@dataclass(frozen=True)
class LocalResult:
    """The result of a `LocalTask`.

    Attributes
    ----------
    work
        The operations that the training performed.
    update : (d,)
        The trained parameters minus the received parameters.
    buffers : (b,)
        The buffers after training.
    loss
        The mean loss over the steps, or None if the device has no samples.
    step_count
        Optimizer steps taken.
    learning_rate
        The learning rate of those steps.
    moments
        The update's mean, standard deviation and norm, if the learner has already computed them.
    """

    work: Work
    update: Vector
    buffers: Vector
    loss: float | None
    step_count: int
    learning_rate: float
    moments: tuple[float, float, float] | None = None


class Evaluation(NamedTuple):
    """The accuracy (0 to 1) and mean cross-entropy on the test set, and one sample's mean work.

    `operation_counts` holds the fields of `Operations` for a dense and an event-driven processor.
    """

    accuracy: float
    loss: float
    operation_counts: tuple[tuple[float, ...], tuple[float, ...]]


class Learner(ABC):
    """A model and the devices' data. No result depends on an earlier call.

    Attributes
    ----------
    parameter_count, buffer_count
        d and b.
    sample_counts : (K,)
        Each device's number of training samples, which may be 0.
    default_step_counts : (K,)
        The optimizer steps that `[training]` gives each device.
    expected_spike_rate
        Spikes per neuron and time step in `estimate_operations`, or None for an ANN.
    resolved
        The value chosen for each key that may be "auto", by dotted key.
    gpu_bytes
        An estimate of the run's peak GPU memory, by which a sweep sizes its jobs. 0 if unknown.
    """

    gpu_bytes = 0.0

    def __init__(
        self,
        scenario: Scenario,
        dataset_spec: DatasetSpec,
        summary: ModelSummary,
        sample_counts: NDArray[np.int64],
    ) -> None:
        if scenario.training.optimizer != "sgd":
            summary = replace(summary, optimizer_state_count=2)
        self.scenario, self.dataset_spec, self.summary = scenario, dataset_spec, summary
        self.parameter_count, self.buffer_count = summary.parameter_count, summary.buffer_count
        self.sample_counts = sample_counts
        self.expected_spike_rate = summary.per_sample.spike_rate
        self.resolved: dict[str, Any] = {}
        sizes, size_indices = np.unique(sample_counts, return_inverse=True)
        counts = [
            count_steps_and_samples(n, scenario.training) if n else (0, 0) for n in sizes.tolist()
        ]
        self.default_step_counts, self._default_sample_totals = np.array(counts)[size_indices].T

    def estimate_operations(
        self, devices: ArrayLike, step_counts: ArrayLike
    ) -> NDArray[np.float64]:
        """Estimate the work of local training without running it.

        The dense counts are exact. The event-driven counts assume `expected_spike_rate`.

        Parameters
        ----------
        devices : (n,)
            Device indices.
        step_counts : (n,) or scalar
            As `LocalTask.step_count`.

        Returns
        -------
        (n, 2, 4)
            The fields of `Operations`, for a dense and for an event-driven processor.
        """
        steps, samples = self.count_steps_and_samples(devices, step_counts)
        totals = self.summary.per_sample.scale(samples.astype(float))
        weight_accesses = steps * float(self.summary.weight_accesses_per_step)
        return np.moveaxis(np.array(totals.count_operations(weight_accesses)), -1, 0)

    def count_steps_and_samples(
        self, devices: ArrayLike, step_counts: ArrayLike
    ) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Return the steps (n,) and the samples (n,) in them. See `estimate_operations`."""
        indices = np.asarray(devices, np.intp)
        batch_sizes = np.minimum(self.sample_counts[indices], self.scenario.training.batch_size)
        steps = np.where(batch_sizes > 0, step_counts, 0)
        is_default = steps == self.default_step_counts[indices]
        samples = np.where(is_default, self._default_sample_totals[indices], steps * batch_sizes)
        return steps, samples

    @abstractmethod
    def get_initial_state(self) -> ModelState | None:
        """Return the model before the first round, or None if training is disabled."""

    @abstractmethod
    def train(
        self, state: ModelState, tasks: Iterable[LocalTask], round_number: int
    ) -> Iterator[LocalResult]:
        """Run each of `tasks` from `state`, and yield the results lazily and in order."""

    @abstractmethod
    def evaluate(self, state: ModelState) -> Evaluation:
        """Run the test set through the model."""

    def estimate_buffers(self, state: ModelState) -> Vector:
        """Return buffers (b,) for `state.parameters` that depend on no device's data."""
        return state.buffers

    @abstractmethod
    def save(self, state: ModelState, path: Path) -> None:
        """Write `state` as a state dict that ``torch.load(weights_only=True)`` reads."""

    def close(self) -> None:  # noqa: B027
        """Stop any worker processes."""
