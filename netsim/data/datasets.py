"""Dispatch from the [data] section to the reader of its data set."""

from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from netsim.config.identity import list_visible_files
from netsim.config.learning import EVENT_DATASETS, DataConfig
from netsim.core import plugins
from netsim.data import torchvision_datasets
from netsim.data.digits import load_digits
from netsim.data.events import EventFrames
from netsim.data.holdout import select_evaluation_split
from netsim.data.samples import Dataset, DatasetSpec, InputMoments, Splits
from netsim.errors import InputError

BUILTIN_SPECS = {
    "digits": DatasetSpec((1, 8, 8), 10, 1437, InputMoments(0.305, 0.790, 0.142, 0.079)),
    "cifar10": DatasetSpec((3, 32, 32), 10, 50_000, InputMoments(0.473, 0.422, 0.063, 0.059)),
    "mnist": DatasetSpec((1, 28, 28), 10, 60_000, InputMoments(0.131, 0.945, 0.095, 0.079)),
    "fashion-mnist": DatasetSpec((1, 28, 28), 10, 60_000, InputMoments(0.286, 0.767, 0.125, 0.110)),
    "n-mnist": DatasetSpec((2, 34, 34), 10, 60_000, None, True, "count"),
    "shd": DatasetSpec((700,), 20, 8156, None, True, "count"),
}
# The keys that determine what is read from `data.path`.
_READER_KEYS = (
    *("dataset", "path", "resize_pixels", "time_axis", "input_shape"),
    *("input_column", "label_column", "device_column", "test_fraction", "validation_fraction"),
)


def get_dataset_spec(config: DataConfig, seed: int = 0, time_steps: int = 1) -> DatasetSpec:
    """Return the data set's specification for a run without training.

    Files are read only if they determine the model's size, the input's event rate or the
    devices' sample counts.
    """
    has_event_files = config.dataset in EVENT_DATASETS and config.path
    if config.dataset in BUILTIN_SPECS and not (has_event_files or config.device_column):
        spec = BUILTIN_SPECS[config.dataset]
        train_count = spec.train_count
        for fraction in (config.test_fraction, config.validation_fraction):
            train_count -= round((fraction or 0) * train_count)
        spec = replace(spec, train_count=train_count)
    elif config.input_shape and config.classes and not (has_event_files or config.device_column):
        spec = DatasetSpec(config.input_shape, config.classes, 0, has_time_axis=config.time_axis)
    elif config.path or config.device_column or plugins.is_plugin(config.dataset):
        spec = load_dataset(config, seed, time_steps).spec
    else:
        raise InputError(
            f"data.dataset: {config.dataset} needs data.path, or data.input_shape and data.classes"
        )
    return replace(
        spec, shape=config.input_shape or spec.shape, classes=config.classes or spec.classes
    )


def load_dataset(config: DataConfig, seed: int, time_steps: int = 1) -> Dataset:
    """Read and decode a data set.

    Parameters
    ----------
    config : DataConfig
        The scenario's [data] section.
    seed : int
        Seeds the global generators while a plug-in runs.
    time_steps : int
        Number of frames into which event lists are binned.

    Returns
    -------
    Dataset
        With `config.validation_fraction`, its test split is the validation split.

    Raises
    ------
    InputError
        If the files are missing or corrupt, or the plug-in fails.
    """
    name = config.dataset
    if plugins.is_plugin(name):
        from netsim.data.plugin_dataset import load_plugin_splits

        splits = load_plugin_splits(config, seed, time_steps)
        with plugins.wrap_plugin_errors("data.dataset", name):
            return _create_dataset(splits, config)
    if config.path is not None:
        directory = Path(config.path)
        if not directory.is_dir():
            raise InputError(f"data.path: there is no directory {directory}")
        stats = [(file, file.stat()) for file in list_visible_files(directory) if file.is_file()]
        fingerprint = hash(tuple((file, stat.st_size, stat.st_mtime_ns) for file, stat in stats))
        keys = {key: getattr(config, key) for key in _READER_KEYS}
        may_have_events = name in (*EVENT_DATASETS, "parquet")
        return _load_directory(fingerprint, time_steps if may_have_events else 1, **keys)
    if name == "digits":
        dataset = load_digits(BUILTIN_SPECS[name].train_count)
    elif name in BUILTIN_SPECS and name not in EVENT_DATASETS:
        dataset = torchvision_datasets.load_from_cache(name, config.cache)
    else:
        raise InputError(f"data.path: data.dataset = {name} needs the directory of its files")
    if config.test_fraction or config.validation_fraction:
        return _create_dataset((dataset.train, dataset.test), config)
    return dataset


@lru_cache(maxsize=1)  # a sweep decodes once; `fingerprint` invalidates the entry after an edit
def _load_directory(fingerprint: int, time_steps: int, **keys: Any) -> Dataset:
    config = DataConfig.model_construct(**keys)
    try:
        return _create_dataset(_read_splits(Path(keys["path"]), config, time_steps), config)
    except InputError:
        raise
    except (ValueError, TypeError) as error:
        raise InputError(f"data.path: {config.path}: {error}") from error


def _read_splits(directory: Path, config: DataConfig, time_steps: int) -> Splits:
    """Call the reader of `config.dataset`. Each is imported lazily, with its libraries."""
    match config.dataset:
        case "parquet":
            from netsim.data.parquet import read_parquet_directory

            return read_parquet_directory(directory, config, time_steps)
        case "images":
            from netsim.data.image_directory import read_image_directory

            return read_image_directory(directory, config.resize_pixels)
        case "n-mnist":
            from netsim.data.n_mnist import read_n_mnist

            return read_n_mnist(directory, time_steps)
        case "shd":
            from netsim.data.shd import read_shd

            return read_shd(directory, time_steps, config.device_column)
    dataset = torchvision_datasets.load_from_directory(config.dataset, directory)
    return dataset.train, dataset.test


def _create_dataset(splits: Splits, config: DataConfig) -> Dataset:
    train, test = select_evaluation_split(*splits, config)
    has_time_axis = config.time_axis or isinstance(train.values, EventFrames)
    return Dataset(train, test, has_time_axis=has_time_axis)
