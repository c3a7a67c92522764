"""Conversion of class labels and device labels to indices."""

from collections.abc import Iterable, Sequence
from enum import Enum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from netsim.config.base import suggest_nearest
from netsim.core.labels import sort_labels
from netsim.data.samples import MAX_CLASSES

LABEL_COLUMNS = ("label", "labels", "fine_label", "target", "targets", "class", "y")


class NaturalPartition(NamedTuple):
    """A data set's own assignment of its training samples to devices."""

    device_ids: NDArray[np.int64]  # (n,)
    device_count: int


def find_column(
    names: Iterable[Any], configured: str | None, defaults: Sequence[str], key: str
) -> Any:
    """Return the name `configured`, or else the first of `defaults` that is in `names`.

    Raises ValueError, naming `key`, if there is none.
    """
    by_text = {str(name): name for name in names}
    by_text = {text.lower(): name for text, name in by_text.items()} | by_text
    for candidate in [configured] if configured else defaults:
        if candidate in by_text:
            return by_text[candidate]
    available = ", ".join(dict.fromkeys(map(str, by_text.values())))[:300]
    if configured:
        hint = suggest_nearest(configured, by_text)
        raise ValueError(f"{key} is {configured!r}, but the columns are {available}.{hint}")
    raise ValueError(f"no column is named {defaults[0]!r}. Set {key} to one of: {available}")


def parse_label(label: Any) -> int | str:
    """Return an integer, a class name or a one-hot vector as an int or a str."""
    if isinstance(label, Enum):
        label = label.value if isinstance(label.value, int) else label.name
    try:
        array = np.squeeze(np.asarray(label))
    except TypeError, ValueError, RuntimeError:  # ragged, or a tensor that NumPy cannot read
        array = np.asarray(None)
    if array.ndim == 1 and array.dtype.kind in "biuf" and np.count_nonzero(array) == 1:
        if array.max() == 1:
            return int(array.argmax())
    elif array.ndim == 0:
        value = array.item()
        if isinstance(value, str | bytes):
            return value.decode() if isinstance(value, bytes) else value
        if isinstance(value, int | float) and value % 1 == 0:
            return int(value)
    raise ValueError(
        f"a label must be an integer, a class name or a one-hot vector, not {label!r:.100}"
    )


def encode_labels(labels: Sequence[int | str], train_count: int) -> NDArray[np.int64]:
    """Return class indices for `labels`, of which the first `train_count` are for training.

    Integers are kept, except that −1 and +1 become 0 and 1. Names are indexed in sorted order.
    """
    distinct = set(labels)
    names = sorted(label for label in distinct if isinstance(label, str))
    if distinct == {-1, 1} and set(labels[:train_count]) == distinct:
        return (np.array(labels) > 0).astype(np.int64)
    if not names:
        if invalid := [label for label in distinct if not 0 <= int(label) < MAX_CLASSES]:
            raise ValueError(f"labels must be from 0 to {MAX_CLASSES - 1}, but one is {invalid[0]}")
        return np.array(labels, np.int64)
    if len(names) < len(distinct):
        raise ValueError(f"the labels mix integers with class names such as {names[0]!r}")
    if unknown := sorted(set(names) - set(labels[:train_count])):
        raise ValueError(f"the training set has no samples of the test class {unknown[0]!r}")
    class_indices: dict[int | str, int] = {name: index for index, name in enumerate(names)}
    return np.array([class_indices[label] for label in labels], np.int64)


def encode_device_labels(labels: Sequence[Any]) -> NaturalPartition:
    """Index the devices of the training samples in the order of `sort_labels`."""
    values = [label.item() if hasattr(label, "item") else label for label in labels]
    for index, value in enumerate(values):
        if value is None or (isinstance(value, float) and np.isnan(value)):
            raise ValueError(f"data.device_column is empty for training sample {index}")
    device_ids = {value: index for index, value in enumerate(sort_labels(set(values)))}
    return NaturalPartition(np.array([device_ids[value] for value in values]), len(device_ids))
