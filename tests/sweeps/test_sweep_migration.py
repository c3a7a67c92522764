"""Continuing a sweep that netsim 0.1.0 stored, with two finished runs and an interrupted one."""

import shutil
from pathlib import Path

import pandas as pd
import pyarrow.parquet as pq
import pytest
from pandas.testing import assert_frame_equal

import netsim
from netsim.config.sweep_file import load_study
from netsim.storage.migrations import FORMAT_1_DEFAULTS
from netsim.storage.schemas import TABLES
from netsim.sweeps.migration import find_format_1_ids
from netsim.version import VERSION

STORED_SWEEP = Path(__file__).parents[1] / "storage" / "stored" / "0.1.0" / "sweep"


def test_stored_sweep_resumes_and_keeps_its_runs(tmp_path, caplog):
    directory = shutil.copytree(STORED_SWEEP, tmp_path / "sweep")
    stored_runs = pd.read_parquet(STORED_SWEEP / "runs.parquet")
    trace = netsim.sweep(directory / "study.toml", directory, jobs=1, overrides={"seeds": [1, 2]})
    assert "stored rounds of 3 of its 6 runs" in caplog.text
    assert trace.runs.status.tolist() == ["finished"] * 6
    assert trace.runs.run[::2].tolist() == stored_runs.run.tolist()
    assert trace.runs.netsim_version[[0, 1, 2]].tolist() == ["0.1.0", VERSION, "0.1.0"]
    assert trace.runs.netsim_version[4].endswith(VERSION)
    assert trace.rounds["round"].tolist() == [1, 2, 3] * 6
    assert len(list(directory.glob("runs/*"))) == 6
    new_run = netsim.load(directory / trace.runs.path[1])
    assert new_run.scenario["aggregation"]["damp_stale"] is False  # the default of 0.1.0

    for name in TABLES:
        joined = pd.read_parquet(directory / f"{name}.parquet")
        schemas = [pq.read_schema(part) for part in directory.glob(f"{name}.parquet/*")]
        assert schemas == [schemas[0]] * 7
        for run_id in stored_runs.run:
            expected = pd.read_parquet(STORED_SWEEP / "runs" / run_id / f"{name}.parquet")
            actual = joined.loc[joined.run == run_id, expected.columns].reset_index(drop=True)
            assert_frame_equal(actual[: len(expected)], expected, check_exact=True)

    # The sweep is still recognized when no run.json of format 1 is left.
    for run_id in stored_runs.run[:2]:
        shutil.rmtree(directory / "runs" / run_id)
    overrides = {"channel.noise_dbm": [-50]}
    subset = netsim.sweep(directory / "study.toml", directory, overrides=overrides)
    assert subset.runs.run.tolist() == [stored_runs.run[2]]


@pytest.mark.parametrize(
    ("overrides", "expected_count"),
    [
        ({}, 3),
        ({"channel.noise_dbm": [-90, -80]}, 1),
        ({"aggregation.damp_stale": True}, 0),  # today's default, set explicitly
        ({"uplink.update_correlation": 0.1}, 0),  # a key that 0.1.0 lacked
    ],
)
def test_only_runs_with_equal_settings_match(overrides, expected_count):
    study = load_study(STORED_SWEEP / "study.toml", overrides, defaults=FORMAT_1_DEFAULTS)
    assert len(find_format_1_ids(STORED_SWEEP, study)) == expected_count
