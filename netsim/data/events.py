"""Event recordings, binned into frames and stored sparsely."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

MAX_FRAME_SIZE = 2**24  # inputs per frame; a 1280 × 720 camera has 1.8 million
POLARITY_FIELDS = ("p", "polarity", "pol", "on")


class BinnedEvents(NamedTuple):
    """One recording's events, ordered by time step."""

    coordinates: NDArray  # (axes, events) the index of each event in a frame
    step_counts: NDArray[np.int64]  # (time_steps,) events in each step


@dataclass(frozen=True)
class EventFrames:
    """A read-only array (n, time_steps, *frame_shape) of event counts, stored as event lists.

    An event takes two bytes if a frame has at most 65,536 inputs, whatever `time_steps` is.
    """

    flat_indices: list[NDArray]  # for each recording, each event's index in the flattened frame
    step_counts: NDArray[np.int64]  # (n, time_steps)
    frame_shape: tuple[int, ...]
    dtype = np.dtype(np.int64)

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.step_counts.shape, *self.frame_shape)

    @property
    def nbytes(self) -> int:
        return sum(indices.nbytes for indices in self.flat_indices) + self.step_counts.nbytes

    def __len__(self) -> int:
        return len(self.step_counts)

    def __getitem__(self, indices: NDArray[np.int64]) -> NDArray[np.int32]:
        """Return the dense frames of the recordings at `indices`."""
        frame_size, time_steps = math.prod(self.frame_shape), self.step_counts.shape[1]
        frames = np.empty((len(indices), time_steps * frame_size), np.int32)
        frame_offsets = np.arange(time_steps) * frame_size
        for row, index in zip(frames, indices, strict=True):
            offsets = frame_offsets.repeat(self.step_counts[index])
            row[:] = np.bincount(offsets + self.flat_indices[index], minlength=len(row))
        return frames.reshape(len(indices), *self.shape[1:])

    def select(self, indices: NDArray[np.int64]) -> EventFrames:
        """Return the recordings at `indices`, without copying their events."""
        flat_indices = [self.flat_indices[index] for index in indices]
        return replace(self, flat_indices=flat_indices, step_counts=self.step_counts[indices])


def bin_events(times: NDArray, coordinates: Iterable[NDArray], time_steps: int) -> BinnedEvents:
    """Divide the interval from a recording's first to its last event into equal time steps.

    Parameters
    ----------
    times : ndarray, shape (events,)
        Timestamps in any unit and order.
    coordinates : iterable of ndarray, each of shape (events,)
        Non-negative integer indices, one array for each axis of a frame.
    time_steps : int
        Number of frames. The last one includes the last event.
    """
    times, indices = np.asarray(times), np.stack(list(coordinates))
    if times.shape != indices.shape[1:] or not np.isfinite(times).all():
        raise ValueError("each event needs one finite timestamp")
    if not len(times):
        return BinnedEvents(indices.astype(np.uint8), np.zeros(time_steps, np.int64))
    if not 0 <= indices.min() <= indices.max() < MAX_FRAME_SIZE or (
        indices.dtype.kind == "f" and (indices % 1).any()
    ):
        raise ValueError(f"event coordinates must be integers from 0 to {MAX_FRAME_SIZE - 1}")
    # Integer timestamps are subtracted first: float64 would round nanoseconds since 1970.
    times = times.astype(np.float64 if times.dtype.kind == "f" else np.int64)
    elapsed = (times - times.min()).astype(np.float64)
    steps = np.minimum(elapsed * time_steps / (elapsed.max() or 1), time_steps - 1).astype(np.intp)
    ordered = indices[:, np.argsort(steps, kind="stable")]
    compact = ordered.astype(np.min_scalar_type(int(ordered.max())))
    return BinnedEvents(compact, np.bincount(steps, minlength=time_steps))


def is_event_list(value: Any) -> bool:
    """Return whether `value` is a structured array, DataFrame or mapping with fields t and x."""
    return {"t", "x"} <= set(_get_field_names(value))


def bin_event_list(events: Any, time_steps: int) -> BinnedEvents:
    """Bin an event list. Its frames have the axes (polarity, y, x), or (polarity, x) without y."""
    names = _get_field_names(events)
    polarity_name = next((name for name in POLARITY_FIELDS if name in names), None)
    polarity = np.asarray(events[polarity_name] if polarity_name else np.zeros(len(events["t"])))
    if polarity.max(initial=0) > 1:
        raise ValueError(f"an event has the polarity {polarity.max()}; expected −1, 0 or 1")
    position = [np.asarray(events[name]) for name in ("y", "x") if name in names]
    return bin_events(np.asarray(events["t"]), [polarity > 0, *position], time_steps)


def _get_field_names(value: Any) -> list[Any]:
    if isinstance(value, Mapping) or hasattr(value, "columns"):
        return list(value)
    return list(getattr(getattr(value, "dtype", None), "names", None) or ())


def stack_event_lists(
    recordings: list[BinnedEvents], frame_shape: tuple[int, ...] | None
) -> EventFrames:
    """Combine results of `bin_event_list`. By default the largest coordinates set the shape."""
    if len({len(recording.coordinates) for recording in recordings}) > 1:
        raise ValueError("some event lists have a field y, and others do not")
    upper = np.max([recording.coordinates.max(axis=1, initial=0) for recording in recordings], 0)
    inferred_shape = tuple(int(coordinate) + 1 for coordinate in upper)
    if len(inferred_shape) == 2 and len(frame_shape or ()) != 2:
        polarities = {int(p) for r in recordings for p in np.unique(r.coordinates[0])}
        if len(polarities) < 2:  # an audio sensor's constant polarity is not an axis
            recordings = [r._replace(coordinates=r.coordinates[1:]) for r in recordings]
            inferred_shape = inferred_shape[1:]
    return stack_recordings(recordings, frame_shape or inferred_shape)


def stack_recordings(
    recordings: Iterable[BinnedEvents], frame_shape: tuple[int, ...]
) -> EventFrames:
    """Combine binned recordings. Raises ValueError if an event lies outside `frame_shape`."""
    if (frame_size := math.prod(frame_shape)) > MAX_FRAME_SIZE:
        raise ValueError(f"frames of shape {frame_shape} exceed {MAX_FRAME_SIZE:,} inputs")
    flat_indices, step_counts = [], []
    for index, (coordinates, counts) in enumerate(recordings):
        upper = coordinates.max(axis=1, initial=0)
        if len(upper) != len(frame_shape) or (upper >= frame_shape).any():
            raise ValueError(
                f"recording {index} has event coordinates up to {tuple(upper.tolist())}, "
                f"outside frames of shape {frame_shape}"
            )
        flat = np.ravel_multi_index(tuple(coordinates), frame_shape)
        flat_indices.append(np.asarray(flat, np.min_scalar_type(frame_size - 1)))
        step_counts.append(counts)
    return EventFrames(flat_indices, np.array(step_counts, np.int64), frame_shape)
