"""Partitioning of the training set into disjoint subsets, one per device."""

import numpy as np
from numpy.typing import NDArray

from netsim.config.learning import DataConfig
from netsim.core.rng import create_rng
from netsim.data.samples import Dataset
from netsim.errors import InputError

type Indices = NDArray[np.int64]


def assign_samples(
    dataset: Dataset, device_count: int, config: DataConfig, seed: int
) -> list[Indices]:
    """Return each device's sample indices: the natural partition if any, else a random one."""
    train = dataset.train
    if train.device_ids is None:
        return partition_dataset(train.labels, device_count, config, seed)
    partitions = _group_by_device(np.arange(len(train)), train.device_ids, train.device_count)
    selected_ids = select_natural_devices(train.device_count, device_count, config, seed)
    return [partitions[device_id] for device_id in selected_ids]


def select_natural_devices(
    natural_count: int, device_count: int, config: DataConfig, seed: int
) -> Indices:
    """Return which of the data set's `natural_count` devices each simulated device represents."""
    if config.partition != "iid" or config.samples_per_device:
        key = "samples_per_device" if config.samples_per_device else "partition"
        raise InputError(
            f"data.{key}: {config.dataset} already assigns its samples to {natural_count} "
            "devices. Unset this key, or load the training set without its devices."
        )
    if device_count > natural_count or (device_count < natural_count and not config.device_subset):
        hint = ", or data.device_subset = true to use a random subset of them"
        raise InputError(
            f"devices.count is {device_count}, but the data set has {natural_count} devices. "
            f"Set devices.count = {natural_count}{hint * (device_count < natural_count)}."
        )
    return np.sort(create_rng(seed, "device subset").permutation(natural_count)[:device_count])


def partition_dataset(
    labels: NDArray[np.int64], device_count: int, config: DataConfig, seed: int
) -> list[Indices]:
    """Assign training samples to devices at random, as `config.partition` specifies.

    Parameters
    ----------
    labels : ndarray of int64, shape (n,)
        Class index of each training sample.
    device_count : int
        Number of devices K.
    config : DataConfig
        The scenario's [data] section.
    seed : int
        The scenario's seed.

    Returns
    -------
    list of K ndarrays of int64
        Disjoint sample indices. Only a Dirichlet partition can be empty.
    """
    if device_count > len(labels):
        raise InputError(
            f"devices.count: {device_count} devices cannot share {len(labels)} training samples. "
            "Use fewer devices, a larger data set, or training.enabled = false."
        )
    rng = create_rng(seed, "partition")
    indices = rng.permutation(len(labels))
    if config.samples_per_device:
        if device_count * config.samples_per_device > len(indices):
            raise InputError(
                f"data.samples_per_device: {device_count} devices with {config.samples_per_device} "
                f"each need more than the {len(indices)} training samples"
            )
        indices = indices[: device_count * config.samples_per_device]
    match config.partition:
        case "dirichlet":
            return _partition_dirichlet(indices, labels, device_count, config.dirichlet_alpha, rng)
        case "shards":
            return _partition_shards(indices, labels, device_count, config.shards_per_device, rng)
        case "unequal":
            weights = rng.lognormal(sigma=config.size_sigma, size=device_count)
            sizes = 1 + rng.multinomial(len(indices) - device_count, weights / weights.sum())
            return np.split(indices, np.cumsum(sizes)[:-1])
    return np.array_split(indices, device_count)


def _partition_dirichlet(
    indices: Indices,
    labels: NDArray[np.int64],
    device_count: int,
    alpha: float,
    rng: np.random.Generator,
) -> list[Indices]:
    """Divide each class among the devices in proportions drawn from Dirichlet(`alpha`)."""
    device_ids = np.empty(len(indices), np.int64)
    labels = labels[indices]
    for label in np.unique(labels):
        class_mask = labels == label
        proportions = rng.dirichlet(np.full(device_count, alpha))
        device_ids[class_mask] = rng.choice(device_count, class_mask.sum(), p=proportions)
    return _group_by_device(indices, device_ids, device_count)


def _group_by_device(indices: Indices, device_ids: Indices, device_count: int) -> list[Indices]:
    sizes = np.bincount(device_ids, minlength=device_count)
    return np.split(indices[np.argsort(device_ids, kind="stable")], np.cumsum(sizes)[:-1])


def _partition_shards(
    indices: Indices,
    labels: NDArray[np.int64],
    device_count: int,
    shards_per_device: int,
    rng: np.random.Generator,
) -> list[Indices]:
    """Sort by label, split into equal shards, and assign the shards uniformly at random."""
    shard_count = device_count * shards_per_device
    if shard_count > len(indices):
        raise InputError(
            f"data.shards_per_device: {len(indices)} samples are too few for "
            f"{device_count} × {shards_per_device} shards"
        )
    shards = np.array_split(indices[np.argsort(labels[indices], kind="stable")], shard_count)
    assignment = rng.permutation(shard_count).reshape(device_count, shards_per_device)
    return [np.concatenate([shards[index] for index in shard_ids]) for shard_ids in assignment]
