"""Format versions, column types and the checkpoint file."""

import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import torch

import netsim
from netsim.core.serialization import is_plain
from netsim.simulation import output
from netsim.storage import checkpoint, schemas
from netsim.storage.migrations import upgrade_scenario

STORED_RUN = Path(__file__).parent / "stored" / "format-1"


def test_format_1_run_loads_resumes_and_provides_an_initial_model(tmp_path):
    trace = netsim.load(STORED_RUN)
    assert trace.rounds.participants.tolist() == [2, 2, 2]
    assert trace.rounds.energy_j.sum() == pytest.approx(trace.info["energy_j"])
    assert trace.devices.status.value_counts()["uploaded"] == 6
    assert (len(trace.blocks), len(trace.designs)) == (6, 0)
    assert trace.events.kind.iloc[-1] == "round-end"

    directory = shutil.copytree(STORED_RUN, tmp_path / "copy")
    extended = netsim.run(directory / "scenario.toml", directory, {"rounds": 8}, resume=True)
    pd.testing.assert_frame_equal(extended.devices[:12], trace.devices)
    assert extended.rounds.start_s[3] == trace.rounds.end_s[2]
    assert extended.devices.query("round == 4").staleness.min() >= 1  # from before the checkpoint
    restarted = netsim.run(
        directory / "scenario.toml", tmp_path / "b", {"model.initial": STORED_RUN / "model.pt"}
    )
    assert restarted.rounds.loss[0] < trace.rounds.loss[0]


def test_columns_that_format_1_lacks_are_null():
    devices = netsim.load(STORED_RUN).table("devices", ["bits", "control_j"], [("round", "=", 2)])
    assert devices.shape == (4, 2) and devices.isna().all(axis=None)
    assert devices.dtypes.tolist() == ["Int64", "float64"]


def test_resume_upgrades_every_part_to_one_schema(simulate, monkeypatch):
    monkeypatch.setattr(output, "FLUSH_INTERVAL_S", 0)
    monkeypatch.setattr("netsim.storage.writer.PART_ROWS", 1)
    directory = simulate({"rounds": 3}).path
    for part in directory.glob("devices.parquet/part-*"):
        pq.write_table(pq.read_table(part).drop_columns(["bits", "control_j"]), part)
    expected = netsim.load(directory).devices

    simulate({"rounds": 4}, out=directory, resume=True)
    stored_schemas = list(map(pq.read_schema, directory.glob("devices.parquet/part-*")))
    assert stored_schemas == [schemas.get_schema("devices")] * 4
    pd.testing.assert_frame_equal(pd.read_parquet(directory / "devices.parquet")[:60], expected)


@pytest.mark.parametrize(("bandwidth_mhz", "expected_count"), [(20, 1), (100, 1), (400, 4)])
def test_format_1_band_is_split_into_carriers(bandwidth_mhz, expected_count):
    table = netsim.load(STORED_RUN).scenario
    table["uplink"]["bandwidth_mhz"] = bandwidth_mhz
    assert upgrade_scenario(table, 1)["uplink"]["carrier_count"] == expected_count


def test_newer_format_is_rejected(simulate, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(checkpoint, "FORMAT_VERSION", 99)
        directory = simulate().path
    with pytest.raises(netsim.InputError, match="format version 99"):
        simulate(out=directory, resume=True)
    monkeypatch.setattr(schemas, "FORMAT_VERSION", 1)
    with pytest.raises(netsim.InputError, match=r"format version 2.*Upgrade netsim"):
        netsim.load(directory)


def test_checkpoint_never_unpickles(tmp_path):
    class CreatesFileOnLoad:
        def __reduce__(self):
            return Path.touch, (tmp_path / "marker",)

    np.savez(tmp_path / "state.npz", json=np.array([CreatesFileOnLoad()]))
    with pytest.raises(netsim.InputError, match="damaged"):
        checkpoint.load_state(tmp_path / "state.npz")
    assert not (tmp_path / "marker").exists()


def test_checkpoint_stores_tensors_as_numpy(tmp_path):
    state = {"model": {"parameters": torch.arange(3.0)}}
    checkpoint.save_state(tmp_path / "state.npz", state)
    actual = checkpoint.load_state(tmp_path / "state.npz")
    assert actual["format_version"] == schemas.FORMAT_VERSION
    np.testing.assert_array_equal(actual["model"]["parameters"], np.float32([0, 1, 2]), strict=True)
    assert not is_plain(state)  # a plug-in's tensor would be restored with another type


def test_pandas_reads_the_dtypes_and_load_imports_no_torch(simulate):
    path = str(simulate({"uplink.scheme": "ideal"}).path)
    code = f"""
import sys, pandas as pd
events, designs = (pd.read_parquet({path!r} + f"/{{t}}.parquet") for t in ("events", "designs"))
assert events.device.dtype == "Int64" and designs.empty and designs.certified.dtype == bool
import netsim
assert netsim.load({path!r}).rounds.accuracy.isna().all()
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_in_memory_trace_equals_the_stored_trace():
    stored = netsim.load(STORED_RUN)
    names = ("rounds", "devices", "blocks", "events")  # `designs` is empty
    tables = {name: pq.read_table(STORED_RUN / f"{name}.parquet") for name in names}
    in_memory = netsim.Trace.from_tables(tables, stored.info, stored.scenario)
    for name in schemas.TABLES:
        pd.testing.assert_frame_equal(in_memory.table(name), stored.table(name))
    compute_j = netsim.metrics.energy_by_kind([in_memory, stored])["compute_j"]
    assert len(compute_j) == 2 and compute_j[0] == compute_j[1] > 0
    assert netsim.plots.timeline(in_memory).axes


def test_memory_does_not_grow_with_the_round_count(simulate, monkeypatch):
    monkeypatch.setattr(output, "FLUSH_INTERVAL_S", 0.2)
    traced_bytes = {}

    def record_memory(progress):
        if progress.rounds == 50:
            tracemalloc.start()
        traced_bytes[progress.rounds] = tracemalloc.get_traced_memory()[0]

    overrides = {"rounds": 450, "devices.count": 200, "scheduling.policy": "random"}
    try:
        simulate(overrides, watch=record_memory)
    finally:
        tracemalloc.stop()
    # Retaining each round's rows would add 10 MB between these two minima.
    early_bytes = min(traced_bytes[number] for number in range(100, 200))
    late_bytes = min(traced_bytes[number] for number in range(350, 451))
    assert late_bytes - early_bytes < 1e6
