"""In-memory containers for a decoded data set, and its specification."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from netsim.data.events import EventFrames
from netsim.errors import InputError

MAX_CLASSES = 100_000
TEST_SPLIT_NAMES = ("test", "validation", "valid", "val")  # in order of preference
_MOMENT_VALUE_COUNT = 2_000_000  # input values from which the moments are estimated

type InputKind = Literal["real", "count", "integer"]


@dataclass(frozen=True)
class Split:
    """The training or the test samples.

    Attributes
    ----------
    values : ndarray or EventFrames, shape (n, *shape) or (n, time_steps, *shape)
        Stored inputs. An image is (channels, height, width).
    labels : ndarray of int64, shape (n,)
        Class indices.
    full_scale : float
        The stored value that maps to an input of 1.
    input_kind : {"real", "count", "integer"}
        As in `DatasetSpec`.
    device_ids : ndarray of int64, shape (n,), optional
        The device of each sample, from 0 to `device_count` − 1, in a natural partition.
    device_count : int
        Number of devices in the natural partition, including any without samples.
    """

    values: NDArray | EventFrames
    labels: NDArray[np.int64]
    full_scale: float = 255.0
    input_kind: InputKind = "real"
    device_ids: NDArray[np.int64] | None = None
    device_count: int = 0

    def __len__(self) -> int:
        return len(self.labels)

    def get_inputs(self, indices: NDArray[np.int64]) -> NDArray:
        """Return the inputs of the samples at `indices`: int64 if integer, else scaled float32."""
        if self.input_kind == "integer":
            return self.values[indices].astype(np.int64)
        return self.values[indices].astype(np.float32) / np.float32(self.full_scale)

    def select_samples(self, indices: NDArray[np.int64]) -> Split:
        """Return the split that consists of the samples at `indices`."""
        values = self.values
        return replace(
            self,
            values=values.select(indices) if isinstance(values, EventFrames) else values[indices],
            labels=self.labels[indices],
            device_ids=None if self.device_ids is None else self.device_ids[indices],
        )


# What a reader returns: the training split, and the test split if the source has one.
type Splits = tuple[Split, Split | None]


class InputMoments(NamedTuple):
    """Moments of the input values x, from which a run without training estimates spike rates."""

    mean: float
    signed_magnitude: float  # the mean of |2x − 1|
    variance: float
    neighbor_covariance: float  # of adjacent pixels; 0 unless the samples are images


def compute_input_moments(inputs: NDArray[np.float32]) -> InputMoments:
    """Return the moments of `inputs`, shape (n, *shape)."""
    mean = inputs.mean(dtype=float)
    centered = inputs - mean
    maps = (centered, centered.swapaxes(2, 3)) if inputs.ndim == 4 else ()
    covariances = [np.mean(x[..., 1:] * x[..., :-1]) for x in maps if x.shape[-1] > 1]
    magnitude = np.abs(2 * inputs.clip(0, 1) - 1).mean(dtype=float)
    return InputMoments(*map(float, (mean, magnitude, centered.var(), np.mean(covariances or 0))))


@dataclass(frozen=True)
class DatasetSpec:
    """The properties of a data set that determine a model's size and operation counts.

    Attributes
    ----------
    shape : tuple of int
        Shape of the model's input in one time step.
    classes : int
        Number of classes.
    train_count : int
        Number of training samples, or 0 if unknown.
    input_moments : InputMoments or None
        Moments of the input values, if known.
    has_time_axis : bool
        Whether a sample is a sequence of frames, shape (time_steps, *shape).
    input_kind : {"real", "count", "integer"}
        Real values, event counts per frame, or integers such as token indices.
    device_sample_counts : tuple of int or None
        Training samples of each of the data set's own devices, if it has a natural partition.
    size_bytes : int
        Memory of the stored inputs, or 0 if unknown.
    """

    shape: tuple[int, ...]
    classes: int
    train_count: int
    input_moments: InputMoments | None = None
    has_time_axis: bool = False
    input_kind: InputKind = "real"
    device_sample_counts: tuple[int, ...] | None = None
    size_bytes: int = field(default=0, compare=False)


def suggest_time_axis(shape: tuple[int, ...]) -> str:
    """Return a hint if a sample of `shape` could be a sequence of vectors or images, else ""."""
    hint = f" If the first axis of a sample {shape} is time, set data.time_axis = true."
    return hint if len(shape) in (2, 4) else ""


def get_image_shape(shape: tuple[int, ...], required_by: str) -> tuple[int, ...]:
    """Return `shape`. Raise InputError naming `required_by` unless it is channels-first 3-D."""
    has_channels_last = len(shape) == 3 and (
        (shape[0] > 4 and shape[2] == 3) or (shape[0] == shape[1] > 4 and shape[2] in (1, 4))
    )
    if len(shape) != 3 or has_channels_last:
        raise InputError(
            f"{required_by} needs samples of shape (channels, height, width), not {shape}."
            + suggest_time_axis(shape) * (len(shape) == 4)
        )
    return shape


@dataclass(frozen=True)
class Dataset:
    """A training split and a test split. Raises ValueError if they are invalid or inconsistent."""

    train: Split
    test: Split
    has_time_axis: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        for name, split in (("training", self.train), ("test", self.test)):
            if len(split) == 0:
                raise ValueError(f"the {name} set is empty")
            if len(split.values) != len(split):
                raise ValueError(
                    f"the {name} set has {len(split.values)} inputs but {len(split)} labels"
                )
            if split.labels.min() < 0 or split.labels.max() >= MAX_CLASSES:
                raise ValueError(
                    f"labels must be from 0 to {MAX_CLASSES - 1}, but the {name} set has "
                    f"min={split.labels.min()} and max={split.labels.max()}"
                )
            if split.values.dtype.kind == "f" and not np.isfinite(np.asarray(split.values)).all():
                raise ValueError(f"the {name} set contains values that are not finite")
        if self.train.values.shape[1:] != self.test.values.shape[1:]:
            raise ValueError(
                f"training samples have shape {self.train.values.shape[1:]}, "
                f"but test samples have shape {self.test.values.shape[1:]}"
            )
        if self.has_time_axis and len(self.train.values.shape) < 3:
            raise ValueError(
                "with data.time_axis, a sample needs the shape (time steps, features, ...), "
                f"not {self.train.values.shape[1:]}"
            )
        if self.spec.classes < 2:
            raise ValueError("every label is 0; expected at least 2 classes")

    @cached_property
    def spec(self) -> DatasetSpec:
        """The specification, with moments estimated from evenly spaced training samples."""
        train, test = self.train, self.test
        class_count = int(max(train.labels.max(), test.labels.max())) + 1
        sample_count = max(1, _MOMENT_VALUE_COUNT // math.prod(train.values.shape[1:]))
        indices = np.linspace(0, len(train) - 1, min(len(train), sample_count)).astype(np.int64)
        shape = train.values.shape[1 + self.has_time_axis :]
        frames = train.get_inputs(indices).astype(np.float32, copy=False).reshape(-1, *shape)
        sample_counts = None
        if train.device_ids is not None:
            sample_counts = np.bincount(train.device_ids, minlength=train.device_count)
        return DatasetSpec(
            shape,
            class_count,
            len(train),
            compute_input_moments(frames),
            self.has_time_axis,
            train.input_kind,
            None if sample_counts is None else tuple(sample_counts.tolist()),
            train.values.nbytes + test.values.nbytes,
        )

    @cached_property
    def in_unit_range(self) -> bool:
        """Whether the inputs are a dense array with every value in [0, 1]."""
        return all(
            isinstance(split.values, np.ndarray)
            and split.values.min() >= 0
            and split.values.max() <= split.full_scale
            for split in (self.train, self.test)
        )
