"""The handwritten digits that ship with scikit-learn."""

import importlib.util
from functools import lru_cache
from pathlib import Path

import numpy as np

from netsim.core.rng import create_rng
from netsim.data.samples import Dataset, Split


@lru_cache(maxsize=1)
def load_digits(train_count: int) -> Dataset:
    """Return the digits, split into `train_count` training samples and the rest for testing."""
    # Importing scikit-learn would take a tenth of the main scenario's time, so read its file.
    spec = importlib.util.find_spec("sklearn")
    file = Path(getattr(spec, "origin", "")).parent / "datasets" / "data" / "digits.csv.gz"
    if file.is_file():
        table = np.loadtxt(file, delimiter=",")
    else:
        import sklearn.datasets

        table = np.column_stack(sklearn.datasets.load_digits(return_X_y=True))
    values = table[:, :-1].astype(np.uint8).reshape(-1, 1, 8, 8)
    labels = table[:, -1].astype(np.int64)
    # The data set has no published split. This one is independent of the scenario's seed.
    split_indices = np.split(create_rng(0, "digits").permutation(len(labels)), [train_count])
    return Dataset(*(Split(values[indices], labels[indices], 16) for indices in split_indices))
