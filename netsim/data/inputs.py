"""Conversion of users' inputs to compact arrays."""

import logging
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from netsim.data import events, images
from netsim.data.labels import NaturalPartition, encode_labels
from netsim.data.samples import InputKind, Split, Splits

logger = logging.getLogger(__name__)

_DARK_BYTE_LIMIT = 32  # uint8 data that stays below this is unlikely to be 8-bit pixels

# uint8: as given. level: floats that are multiples of 1/255, as after torchvision's `ToTensor`.
type Storage = Literal["uint8", "level", "float", "integer", "count", "image16", "events"]


class StoredInput(NamedTuple):
    """One sample's input, and how `content` represents it."""

    content: Any
    storage: Storage


class StackedInputs(NamedTuple):
    """The inputs of all splits, with the meaning of the fields of `Split`."""

    values: NDArray | events.EventFrames
    full_scale: float = 1
    input_kind: InputKind = "real"


def convert_input(value: Any, has_time_axis: bool, time_steps: int) -> StoredInput:
    """Copy a tensor, array, PIL image or event list to the smallest lossless representation."""
    if events.is_event_list(value):
        return StoredInput(events.bin_event_list(value, time_steps), "events")
    if isinstance(value, Image.Image):
        if images.is_16_bit(value):
            return StoredInput(np.asarray(value, np.uint16)[None], "image16")
        return StoredInput(images.convert_image(value), "uint8")
    if hasattr(value, "to_dense"):  # a torch tensor, possibly sparse, bfloat16 or on a GPU
        value = value.detach().cpu().to_dense()
        value = value.float() if value.is_floating_point() else value
    elif hasattr(value, "toarray"):  # a SciPy sparse array
        value = value.toarray()
    array = np.atleast_1d(np.asarray(value)).copy()  # a copy: a generator may reuse its buffer
    if array.dtype.kind not in "biufO" or array.size == 0:
        raise ValueError(
            "an input must be a numeric array, a PIL image or an event list with the fields "
            f"t, x and optionally y and p, not {value!r:.100}"
        )
    is_integer = array.dtype.kind in "iu"
    if not is_integer:
        array = array.astype(np.float32)
    if has_time_axis:
        if 0 <= array.min() <= array.max() < 2**24 and (is_integer or not (array % 1).any()):
            return StoredInput(array.astype(np.min_scalar_type(int(array.max()))), "count")
    elif is_integer:
        return StoredInput(array, "uint8" if array.dtype == np.uint8 else "integer")
    array = array.astype(np.float32, copy=False)
    levels = np.rint(np.nan_to_num(array).clip(0, 1) * 255)
    if np.array_equal(levels / np.float32(255), array):
        return StoredInput(levels.astype(np.uint8), "level")
    return StoredInput(array, "float")


def stack_inputs(inputs: list[StoredInput], frame_shape: tuple[int, ...] | None) -> StackedInputs:
    """Stack the inputs of all splits on one scale. `frame_shape` applies to event lists."""
    storages = {item.storage for item in inputs}
    if storages == {"events"}:
        frames = events.stack_event_lists([item.content for item in inputs], frame_shape)
        return StackedInputs(frames, input_kind="count")
    if "events" in storages:
        raise ValueError("some inputs are event lists, and others are arrays")
    if len(shapes := {item.content.shape for item in inputs}) > 1:
        raise ValueError(
            f"the inputs differ in shape: {sorted(shapes)[:3]}. Pad or resize them. An event "
            "list must be a structured array with the fields t, x and optionally y and p."
        )
    if "image16" in storages:
        max_value = max(int(item.content.max()) for item in inputs if item.storage == "image16")
        bit_shift = images.get_bit_shift(max_value)
        inputs = [
            StoredInput((item.content >> bit_shift).astype(np.uint8), "uint8")
            if item.storage == "image16"
            else item
            for item in inputs
        ]
        storages = {item.storage for item in inputs}
    arrays = [item.content for item in inputs]
    if storages == {"count"}:
        return StackedInputs(np.stack(arrays), input_kind="count")
    if storages == {"integer"}:
        return StackedInputs(np.stack(arrays), input_kind="integer")
    byte_arrays = [item.content for item in inputs if item.storage == "uint8"]
    max_byte = max((int(array.max()) for array in byte_arrays), default=255)
    scales = {"uint8": images.get_byte_full_scale(max_byte), "level": 255}
    if 1 < max_byte < _DARK_BYTE_LIMIT:
        logger.warning(
            "data.dataset: uint8 inputs are divided by 255, but the largest is only %d. "
            "If they are not pixels, return them as float32 or int64.",
            max_byte,
        )
    if storages <= scales.keys() and len(used_scales := {scales[s] for s in storages}) == 1:
        return StackedInputs(np.stack(arrays), used_scales.pop())
    values = np.empty((len(inputs), *shapes.pop()), np.float32)
    for row, item in zip(values, inputs, strict=True):
        row[:] = item.content / np.float32(scales.get(item.storage, 1))
    return StackedInputs(values)


def wrap_images(values: NDArray[np.uint8]) -> StackedInputs:
    """Return decoded images (n, channels, height, width) with their scale."""
    return StackedInputs(values, images.get_byte_full_scale(int(values.max(initial=0))))


def create_splits(
    inputs: StackedInputs,
    labels: list[int | str],
    train_count: int,
    partition: NaturalPartition | None,
) -> Splits:
    """Cut the samples of all splits after `train_count`, without copying their inputs."""
    values, class_indices = inputs.values, encode_labels(labels, train_count)

    def create_split(start: int, stop: int) -> Split:
        part = (
            values[start:stop]
            if isinstance(values, np.ndarray)
            else values.select(np.arange(start, stop))
        )
        return Split(part, class_indices[start:stop], inputs.full_scale, inputs.input_kind)

    train = create_split(0, train_count)
    if partition:
        train = replace(train, **partition._asdict())
    return train, create_split(train_count, len(labels)) if train_count < len(labels) else None
