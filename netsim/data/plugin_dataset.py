"""Data sets returned by a user's function."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from netsim.config.learning import DataConfig
from netsim.core import plugins
from netsim.core.rng import create_rng, seed_global_rngs
from netsim.core.torch_rng import seed_torch_rng
from netsim.data import sources
from netsim.data.inputs import StoredInput, convert_input, create_splits, stack_inputs
from netsim.data.labels import NaturalPartition, encode_device_labels
from netsim.data.samples import TEST_SPLIT_NAMES, Splits
from netsim.errors import InputError

_RNG_PURPOSE = "data set"  # part of the seed: changing it changes results


def load_plugin_splits(config: DataConfig, seed: int, time_steps: int) -> Splits:
    """Call the plug-in `config.dataset`, and read every sample of the splits that it returns."""
    name = config.dataset
    factory = plugins.load_plugin("data.dataset", name)
    path_argument = {"path": Path(config.path)} if config.path else {}
    # Seeding makes a plug-in's `random_split` or random transform reproducible.
    with (
        plugins.wrap_plugin_errors("data.dataset", name),
        seed_global_rngs(seed, 0),
        seed_torch_rng(create_rng(seed, _RNG_PURPOSE)),
    ):
        train, test = _unpack_splits(factory(**path_argument, **config.options), config)
        return _read_splits(train, test, config, time_steps)


def _unpack_splits(result: Any, config: DataConfig) -> tuple[Any, Any]:
    """Return the training source, and the test source or None."""
    if isinstance(result, Mapping) and "train" in result:
        test_names = [name for name in TEST_SPLIT_NAMES if name in result]
        return result["train"], result[test_names[0]] if test_names else None
    # A list of three could be three devices, and is not taken for (train, validation, test).
    is_tuple = isinstance(result, tuple) and len(result) in (2, 3)
    is_pair = isinstance(result, list) and len(result) == 2 and not config.test_fraction
    if (is_tuple or is_pair) and not sources.is_array_pair(result):
        return result[0], result[-1]
    if config.test_fraction and result is not None:
        return result, None
    raise InputError(
        f"data.dataset: {config.dataset} must return (train, test), not a "
        f"{type(result).__name__}. If it has no test split, set data.test_fraction."
    )


def _read_splits(train: Any, test: Any, config: DataConfig, time_steps: int) -> Splits:
    inputs: list[StoredInput] = []
    labels: list[int | str] = []
    device_labels: list[Any] = []

    def read_source(source: Any, device_column: str | None = None) -> int:
        """Append the samples of `source`, and return their number."""
        previous_count = len(labels)
        for sample in sources.iter_samples(source, config, device_column):
            inputs.append(convert_input(sample.input, config.time_axis, time_steps))
            labels.append(sample.label)
            if device_column:
                device_labels.append(sample.device_label)
        return len(labels) - previous_count

    device_sources = sources.list_device_sources(train, config)
    sample_counts = [read_source(part, config.device_column) for part in device_sources or [train]]
    if not labels:
        raise ValueError("the training set is empty")
    partition = None
    if config.device_column:
        partition = encode_device_labels(device_labels)
    elif device_sources:
        device_ids = np.arange(len(sample_counts)).repeat(sample_counts)
        partition = NaturalPartition(device_ids, len(sample_counts))
    if test is not None:
        for source in sources.list_device_sources(test, config) or [test]:
            read_source(source)
        if len(labels) == sum(sample_counts):
            raise ValueError("the test set is empty")
    stacked = stack_inputs(inputs, config.input_shape)
    return create_splits(stacked, labels, sum(sample_counts), partition)
