"""Data sets stored as Parquet files in Hugging Face's layout."""

import io
import re
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from netsim.config.identity import list_visible_files
from netsim.config.learning import DataConfig
from netsim.data.images import ImageSources, decode_images
from netsim.data.inputs import convert_input, create_splits, stack_inputs, wrap_images
from netsim.data.labels import LABEL_COLUMNS, encode_device_labels, find_column, parse_label
from netsim.data.samples import TEST_SPLIT_NAMES, Splits
from netsim.errors import InputError


class _Part(NamedTuple):
    """The columns of one file."""

    file: Path
    inputs: pa.ChunkedArray
    labels: list[int | str]
    device_labels: list[Any]


def read_parquet_directory(directory: Path, config: DataConfig, time_steps: int) -> Splits:
    """Read `train.parquet` and `test.parquet`, or parts such as `train-00000-of-00002.parquet`."""
    splits = _read_splits(directory, config, time_steps)
    pa.default_memory_pool().release_unused()
    return splits


def _read_splits(directory: Path, config: DataConfig, time_steps: int) -> Splits:
    train_files, test_files = _find_files(directory)
    train_parts = [_read_part(file, config, config.device_column) for file in train_files]
    parts = train_parts + [_read_part(file, config, None) for file in test_files]
    labels = [label for part in parts for label in part.labels]
    if not (train_count := sum(len(part.labels) for part in train_parts)):
        raise ValueError("the training set is empty")

    def iter_images() -> ImageSources:
        for part in parts:
            for row_index, cell in enumerate(part.inputs):
                value = cell.as_py()
                content = value.get("bytes") if isinstance(value, dict) else value
                description = f"row {row_index} of {part.file}"
                yield description, io.BytesIO(content if isinstance(content, bytes) else b"")

    if _is_image_type(parts[0].inputs.type):
        inputs = wrap_images(decode_images(iter_images, len(labels), config.resize_pixels))
    elif config.resize_pixels:
        raise ValueError("data.resize_pixels needs a column of encoded images")
    else:
        cells = (cell.as_py() for part in parts for cell in part.inputs)
        stored = [convert_input(cell, config.time_axis, time_steps) for cell in cells]
        inputs = stack_inputs(stored, config.input_shape)
    device_labels = [label for part in train_parts for label in part.device_labels]
    partition = encode_device_labels(device_labels) if config.device_column else None
    return create_splits(inputs, labels, train_count, partition)


def _find_files(directory: Path) -> tuple[list[Path], list[Path]]:
    """Return the training and the test files. A repository keeps them in a subdirectory."""
    if not _list_split_files(directory, "train"):
        files = [file for file in list_visible_files(directory) if file.suffix == ".parquet"]
        roots = {
            file.parent.parent if file.parent.name == "train" else file.parent for file in files
        }
        roots = {root for root in roots if root.is_relative_to(directory)}
        roots = {root for root in roots if _list_split_files(root, "train")}
        if len(roots) > 1:
            names = ", ".join(sorted(str(root.relative_to(directory)) for root in roots))
            raise InputError(f"data.path: {directory} has several data sets. Choose from {names}")
        if not roots and len(files) == 1 and not files[0].name.startswith(TEST_SPLIT_NAMES):
            return files, []
        if not roots:
            raise InputError(f"data.path: there is no file {directory / 'train.parquet'}")
        directory = roots.pop()
    test_files = (_list_split_files(directory, name) for name in TEST_SPLIT_NAMES)
    return _list_split_files(directory, "train"), next(filter(None, test_files), [])


def _list_split_files(directory: Path, split: str) -> list[Path]:
    patterns = (f"{split}.parquet", f"{split}-*.parquet", f"{split}/[!.]*.parquet")
    files = next(filter(None, (sorted(directory.glob(pattern)) for pattern in patterns)), [])
    for file in files:
        if (match := re.search(r"-\d+-of-(\d+)", file.name)) and int(match[1]) != len(files):
            raise InputError(
                f"data.path: {file} is one of {int(match[1])} parts, but there are {len(files)}"
            )
    return files


def _read_part(file: Path, config: DataConfig, device_column: str | None) -> _Part:
    try:
        table = pq.ParquetFile(file).read(use_threads=False)
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"data.path: {file} is not readable Parquet ({error})") from error
    names = table.column_names
    try:
        label_name = find_column(names, config.label_column, LABEL_COLUMNS, "data.label_column")
        fields = [field for field in table.schema if field.name != label_name]
        candidates = [field.name for field in fields if _is_image_type(field.type)][:1]
        candidates = candidates or [f.name for f in fields if pa.types.is_nested(f.type)]
        if not config.input_column and len(candidates) != 1:
            raise ValueError(
                "expected a column of images, as {bytes, path}, or one column of arrays. "
                f"Set data.input_column to one of: {', '.join(names)}"
            )
        input_name = find_column(names, config.input_column, candidates, "data.input_column")
        device_labels = []
        if device_column:
            device_name = find_column(names, device_column, (), "data.device_column")
            device_labels = table[device_name].to_pylist()
        labels = [parse_label(label) for label in table[label_name].to_pylist()]
    except ValueError as error:
        raise InputError(f"data.path: {file}: {error}") from error
    return _Part(file, table[input_name], labels, device_labels)


def _is_image_type(data_type: pa.DataType) -> bool:
    is_struct = pa.types.is_struct(data_type) and data_type.get_field_index("bytes") >= 0
    return bool(is_struct or pa.types.is_binary(data_type) or pa.types.is_large_binary(data_type))
