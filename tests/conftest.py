import itertools
import os
import textwrap

import pandas as pd
import pytest
import torch
from hypothesis import HealthCheck, settings

import netsim

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import, which any test can cause

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture
def simulate(tmp_path):
    """Return a function that runs the default scenario with overrides: two rounds, no training."""
    numbers = itertools.count()

    def run(changes=None, **options):
        options.setdefault("out", tmp_path / f"run{next(numbers)}")
        overrides = {"rounds": 2, "training.enabled": False, **(changes or {})}
        return netsim.run(None, overrides=overrides, **options)

    return run


@pytest.fixture
def train(simulate):
    """Return a function like `simulate` that trains a tiny MLP on four devices."""
    small = {
        "training.enabled": True,
        "devices.count": 4,
        "model.name": "mlp",
        "model.options.hidden": [12],
        "model.time_steps": 3,
        "training.local_steps": 2,
        "training.batch_size": 8,
        "evaluation.max_samples": 50,
    }
    return lambda changes=None, **options: simulate(small | (changes or {}), **options)


@pytest.fixture
def write(tmp_path):
    """Return a function that writes dedented text below `tmp_path` and returns the path."""

    def write_file(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(textwrap.dedent(text), encoding="utf-8")
        return str(tmp_path / name)

    return write_file


@pytest.fixture
def same_tables():
    """Return a function that asserts that two run directories have identical tables."""

    def compare(first, second):
        for name in ("rounds", "devices", "blocks", "designs", "events"):
            left, right = (pd.read_parquet(path / f"{name}.parquet") for path in (first, second))
            pd.testing.assert_frame_equal(left, right, check_exact=True, obj=name)

    return compare
