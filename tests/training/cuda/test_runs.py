"""Whole runs whose vectors are torch tensors."""

import numpy as np
import pytest
import torch

import netsim
from netsim.training import execution

HAS_GPU = torch.cuda.is_available()
KEYS = {
    "training.kernels": "graphs",
    "devices.count": 5,
    "training.momentum": 0.5,
    "training.schedule": "linear",  # a graph must follow the learning rate
    "training.schedule_rounds": 3,
}
if not HAS_GPU:  # the interpreter is slow
    KEYS |= {"model.spiking": False, "training.batch_size": 3, "evaluation.max_samples": 3}
VARIANTS = {
    "aircomp": {},
    "top-k": {"uplink.scheme": "ofdma", "uplink.top_k_fraction": 0.2, "uplink.bits": 4},
    "buffered": {"aggregation.mode": "buffered", "aggregation.buffer_size": 2},
    "private scaffold": {
        "training.algorithm": "scaffold",
        "training.momentum": 0.0,
        "privacy.clip_norm": 1,
        "privacy.noise_multiplier": 0.01,
    },
    "one-bit median": {
        "uplink.scheme": "one-bit",
        "aggregation.group_count": 3,
        "aggregation.rule": "median",
    },
}


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.usefixtures("emulated_graphs")
def test_resumed_run_has_identical_tables(train, same_tables, tmp_path, variant):
    keys = KEYS | VARIANTS[variant]
    train(keys | {"rounds": 3}, out=tmp_path / "whole")
    train(keys | {"rounds": 1}, out=tmp_path / "resumed")
    train(keys | {"rounds": 3}, out=tmp_path / "resumed", resume=True)
    same_tables(tmp_path / "whole", tmp_path / "resumed")


@pytest.mark.usefixtures("emulated_graphs")
def test_noise_free_run_matches_cpu(train, tmp_path):
    keys = KEYS | {"uplink.scheme": "ideal"}
    train(keys, out=tmp_path / "actual")
    train(keys | {"training.device": "cpu", "training.kernels": "plain"}, out=tmp_path / "expected")
    actual, expected = (netsim.load(tmp_path / name).rounds for name in ("actual", "expected"))
    for column in ("accuracy", "train_loss", "latency_s", "energy_j"):
        np.testing.assert_allclose(actual[column], expected[column], rtol=1e-4)


def test_graphs_without_triton_are_rejected(train, monkeypatch):
    monkeypatch.setattr(execution, "find_triton_error", lambda device: "No driver")
    with pytest.raises(netsim.InputError, match=r"graphs needs Triton on a GPU.*'cpu'.*No driver"):
        train(KEYS | {"training.device": "cpu"})
