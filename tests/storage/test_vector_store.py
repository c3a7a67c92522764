"""Spilling, manifests and temporary files of the vector store."""

import numpy as np
import pytest
import torch

from netsim.storage.vector_store import VectorStore


def test_store_spills_past_its_budget_and_keeps_checkpointed_files(tmp_path):
    store = VectorStore(tmp_path, 100)
    for device in range(4):
        store.put(("update", device), np.full(10, device, np.float32))
    assert (len(store.in_memory), len(list(tmp_path.iterdir()))) == (2, 2)
    store.apply_manifest(manifest := store.persist_vectors())
    store.remove(("update", 0))
    store.put(("update", 3), np.zeros(10, np.float32))

    resumed = VectorStore(tmp_path, 100)
    resumed.apply_manifest(manifest)
    assert [vector[0] for vector in resumed.get_namespace("update").values()] == [0, 1, 2, 3]
    resumed.apply_manifest({})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("device", ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def test_store_without_a_directory_spills_tensors_to_temporary_files(tmp_path, monkeypatch, device):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    store, tensor = VectorStore(None, 12), torch.arange(3.0, device=device)
    store.put(("update", 0), tensor)
    assert store.get(("update", 0)) is tensor and not list(tmp_path.iterdir())
    store.put(("update", 1), tensor + 1)
    np.testing.assert_array_equal(store.get(("update", 1)), np.float32([1, 2, 3]), strict=True)
    assert len(list(tmp_path.glob("*/vector-*"))) == 1
    del store
    assert not list(tmp_path.iterdir())
