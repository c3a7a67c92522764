"""Iteration over the samples of the containers that a plug-in may return."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from torch.utils import data as torch_data

from netsim.config.learning import DataConfig
from netsim.data.labels import LABEL_COLUMNS, find_column, parse_label

INPUT_COLUMNS = (
    *("image", "img", "pixel_values", "input", "inputs", "input_ids", "features", "events"),
    *("frames", "data", "x"),
)
_INSPECTED_ITEM_COUNT = 100  # items that decide whether a container holds samples or data sets


class Sample(NamedTuple):
    """One sample, with its input as the plug-in gave it."""

    input: Any
    label: int | str
    device_label: Any  # None without `data.device_column`


def list_device_sources(source: Any, config: DataConfig) -> list[Any] | None:
    """Return the data sets in `source` if it is a list or dict of them, and otherwise None."""
    if isinstance(source, Mapping):
        return None if _has_label(source, config) else list(source.values())
    if isinstance(source, tuple | list) and not is_array_pair(source):
        items = islice(source, _INSPECTED_ITEM_COUNT)
        if any(is_source(item, config) for item in items):
            return list(source)
    return None


def is_source(item: Any, config: DataConfig) -> bool:
    """Return whether `item` is a collection of samples, as opposed to one sample or input."""
    if _is_sample(item, config):
        return False
    if isinstance(item, Mapping):
        return _has_label(item, config) or any(is_source(value, config) for value in item.values())
    if isinstance(item, tuple | list):
        if is_array_pair(item):  # unless it is one sample with a vector as its label
            inputs, labels = item
            shape = (len(inputs), 1) if isinstance(inputs, list) else inputs.shape
            return len(shape) > 1 and shape[0] == len(labels)
        return not item or _is_sample(item[0], config)
    is_container = isinstance(item, Iterable) or hasattr(item, "__getitem__")
    is_array = hasattr(item, "__array__") or hasattr(item, "toarray")
    return isinstance(item, pd.DataFrame) or (
        is_container and not is_array and not isinstance(item, str | bytes)
    )


def is_array_pair(source: Any) -> bool:
    """Return whether `source` is (inputs, labels), with one row of each for every sample."""
    if not isinstance(source, tuple | list) or len(source) != 2:
        return False
    inputs, labels = source
    if isinstance(labels, pd.DataFrame) and labels.shape[1] > 1:
        return False
    if not isinstance(labels, list) and not getattr(labels, "ndim", 0):
        return False
    if not isinstance(inputs, list) and not getattr(inputs, "ndim", 0):
        return False
    if isinstance(labels, list):  # it could also be a sample, or a list of samples
        return all(
            np.isscalar(label) or getattr(label, "ndim", 1) == 0 for label in labels[:2]
        ) and bool(labels)
    return True


def iter_samples(source: Any, config: DataConfig, device_column: str | None) -> Iterator[Sample]:
    """Yield each sample of a torch Dataset or DataLoader, (inputs, labels), table or iterable."""
    for record in _iter_records(source, config):
        if hasattr(record, "_asdict") and _has_label(record._asdict(), config):
            record = record._asdict()
        if isinstance(record, Mapping):
            label_key = find_column(record, config.label_column, LABEL_COLUMNS, "data.label_column")
            other_keys = [str(key) for key in record if key not in (label_key, device_column)]
            defaults: Sequence[str] = other_keys if len(other_keys) == 1 else INPUT_COLUMNS
        elif isinstance(record, tuple | list) and len(record) >= 2:
            record, defaults = dict(enumerate(record)), ("0",)
            label_key = find_column(record, config.label_column, ("1",), "data.label_column")
        else:
            raise ValueError(
                f"each sample must be a pair (input, label) or a dict, not {record!r:.100}"
            )
        input_key = find_column(record, config.input_column, defaults, "data.input_column")
        device_label = None
        if device_column:
            device_label = record[find_column(record, device_column, (), "data.device_column")]
        yield Sample(record[input_key], parse_label(record[label_key]), device_label)


def _iter_records(source: Any, config: DataConfig) -> Iterable[Any]:
    if isinstance(source, torch_data.DataLoader):
        return _iter_loader(source, config)
    if isinstance(source, pd.DataFrame):
        return _iter_rows(_get_dataframe_columns(source, config))
    if isinstance(source, Mapping) or is_array_pair(source):
        return _iter_rows(source)
    if hasattr(source, "__iter__"):  # first, since IterableDataset inherits a stub `__getitem__`
        return source
    return (source[index] for index in range(len(source)))


def _iter_rows(columns: Any) -> Iterable[Any]:
    """Transpose a tuple or dict of equally long columns into one tuple or dict per row."""
    arrays = columns.values() if isinstance(columns, Mapping) else columns
    arrays = [a.to_numpy() if isinstance(a, pd.DataFrame) else a for a in arrays]
    arrays = [a.toarray() if hasattr(a, "toarray") else a for a in arrays]
    if len(lengths := {len(array) for array in arrays}) > 1:
        raise ValueError(f"the inputs and the labels differ in length: {sorted(lengths)}")
    rows = zip(*arrays, strict=True)
    if isinstance(columns, Mapping):
        return (dict(zip(columns, row, strict=True)) for row in rows)
    return rows


def _get_dataframe_columns(table: pd.DataFrame, config: DataConfig) -> dict[Any, Any]:
    """Return the columns. Without `data.input_column`, all other columns are the features."""
    if config.input_column:
        return dict(table.items())
    names = [find_column(table, config.label_column, LABEL_COLUMNS, "data.label_column")]
    names += [name for name in table if name == config.device_column]
    features = table.drop(columns=names)
    if features.shape[1] == 1:
        return dict(table.items())
    if len(other_names := features.select_dtypes(exclude=["number", "bool"]).columns):
        raise ValueError(
            f"the column {other_names[0]!r} is not numeric. Drop it, or set data.input_column."
        )
    return {name: table[name] for name in names} | {"features": features.to_numpy(np.float32)}


def _iter_loader(loader: torch_data.DataLoader, config: DataConfig) -> Iterable[Any]:
    """Yield each sample that `loader` can draw once, whatever its batch size and shuffling."""
    if loader.batch_sampler is None:
        return loader
    if loader.collate_fn is not torch_data.default_collate:  # it may pad or transform the samples
        return chain.from_iterable(map(_iter_rows, loader))
    sampler = loader.sampler if loader.batch_size else chain.from_iterable(loader.batch_sampler)
    samples_everything = isinstance(
        sampler, torch_data.RandomSampler | torch_data.WeightedRandomSampler
    )
    if samples_everything or isinstance(loader.dataset, torch_data.IterableDataset):
        return _iter_records(loader.dataset, config)
    return (loader.dataset[index] for index in sorted({int(index) for index in sampler}))


def _has_label(record: Mapping, config: DataConfig) -> bool:
    names = {str(name).lower() for name in record}
    return not names.isdisjoint(
        [config.label_column.lower()] if config.label_column else LABEL_COLUMNS
    )


def _is_sample(item: Any, config: DataConfig) -> bool:
    if isinstance(item, Mapping):
        if not _has_label(item, config):
            return False
        label = item[find_column(item, config.label_column, LABEL_COLUMNS, "data.label_column")]
    elif isinstance(item, tuple | list) and len(item) >= 2:
        label = item[1]
    else:
        return False
    try:
        parse_label(label)
    except ValueError:
        return label is None or np.isscalar(label)  # an invalid label, which is reported later
    return True
