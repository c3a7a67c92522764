"""Mini-batch sampling."""

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from netsim.config.learning import TrainingConfig

TEST_BATCH_SIZE = 128  # constant, because the test set's spikes are drawn batch by batch


def iter_batches(
    partition: NDArray[np.int64], config: TrainingConfig, rng: np.random.Generator
) -> Iterator[NDArray[np.int64]]:
    """Yield the sample indices of each mini-batch of one round, without repeats in a batch."""
    batch_size = min(config.batch_size, len(partition))
    if batch_size == 0:
        return
    if config.local_epochs:
        # A final batch of size 1 has no batch statistics, so it is merged into the previous one.
        starts = range(batch_size, len(partition) - (batch_size > 1), batch_size)
        for _ in range(config.local_epochs):
            yield from np.split(rng.permutation(partition), starts)
        return
    remaining = partition[:0]
    for _ in range(config.local_steps):
        if len(remaining) < batch_size:
            remaining = rng.permutation(partition)
        yield remaining[:batch_size]
        remaining = remaining[batch_size:]


def count_steps_and_samples(partition_size: int, config: TrainingConfig) -> tuple[int, int]:
    """Return the number and total size of the batches of a non-empty partition."""
    batch_size = min(config.batch_size, partition_size)
    if epoch_count := config.local_epochs:
        steps_per_epoch = math.ceil((partition_size - (batch_size > 1)) / batch_size)
        return epoch_count * steps_per_epoch, epoch_count * partition_size
    return config.local_steps, config.local_steps * batch_size
