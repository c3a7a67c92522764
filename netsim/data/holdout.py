"""Held-out test and validation splits."""

import numpy as np

from netsim.config.learning import DataConfig
from netsim.core.rng import create_rng
from netsim.data.samples import Split
from netsim.errors import InputError


def select_evaluation_split(
    train: Split, test: Split | None, config: DataConfig
) -> tuple[Split, Split]:
    """Apply `test_fraction` and then `validation_fraction`. Return (training, evaluation)."""
    if test is None and not config.test_fraction:
        raise InputError(
            f"data.test_fraction: {config.path or config.dataset} has no labeled test split. Add "
            "one, or set this key, for example to 0.2, to hold out part of the training samples."
        )
    if test is not None and config.test_fraction:
        raise InputError(
            f"data.test_fraction: {config.path or config.dataset} has its own test split. Unset "
            "this key. To evaluate on held-out training samples, set data.validation_fraction."
        )
    for key in ("test_fraction", "validation_fraction"):
        if fraction := getattr(config, key):
            train, test = hold_out_samples(train, fraction, key)
    assert test is not None
    return train, test


def hold_out_samples(split: Split, fraction: float, key: str) -> tuple[Split, Split]:
    """Return (remaining, held out), stratified by class and independent of the scenario's seed."""
    held_out_count = round(fraction * len(split))
    if not 0 < held_out_count < len(split):
        raise InputError(
            f"data.{key}: {fraction:g} of {len(split)} samples is {held_out_count}; "
            f"expected 1 to {len(split) - 1}"
        )
    # Evenly spaced picks from the label-sorted samples keep each class's fraction to within one.
    shuffled = create_rng(0, key).permutation(len(split))
    by_label = shuffled[np.argsort(split.labels[shuffled], kind="stable")]
    positions = (2 * np.arange(held_out_count) + 1) * len(split) // (2 * held_out_count)
    held_out_mask = np.zeros(len(split), bool)
    held_out_mask[by_label[positions]] = True
    remaining, held_out = np.flatnonzero(~held_out_mask), np.flatnonzero(held_out_mask)
    return split.select_samples(remaining), split.select_samples(held_out)
