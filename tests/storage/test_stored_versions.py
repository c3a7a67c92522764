"""Runs and a sweep written by netsim 0.1.0. The files under stored/ are never regenerated."""

import shutil
from pathlib import Path

import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

import netsim
from netsim.config import load_scenario
from netsim.storage.migrations import get_format_1_defaults, upgrade_scenario
from netsim.storage.schemas import TABLES

STORED_DIRECTORY = Path(__file__).parent / "stored" / "0.1.0"
# Row counts of rounds, devices, blocks, designs and events, as 0.1.0 read them.
ROW_COUNTS = {
    "asynchronous": [3, 12, 3, 3, 57],
    "interrupted": [2, 8, 2, 2, 50],
    "multi-cell": [3, 12, 6, 6, 87],
    "scheduler-plugin": [3, 12, 3, 3, 51],
    "top-k": [3, 9, 9, 0, 69],
    "sweep": [6, 18, 6, 6, 126],
}


def copy_stored(name, tmp_path):
    return shutil.copytree(STORED_DIRECTORY / name, tmp_path / name)


@pytest.mark.parametrize("name", ROW_COUNTS)
def test_stored_directory_loads_and_reports(name, tmp_path):
    trace = netsim.load(STORED_DIRECTORY / name)
    assert [len(trace.table(table)) for table in TABLES] == ROW_COUNTS[name]
    page = netsim.report(trace, tmp_path / "report.html").read_text(encoding="utf-8")
    assert "data:image/svg+xml" in page


@pytest.mark.parametrize("name", [name for name in ROW_COUNTS if name != "sweep"])
def test_stored_run_resumes_and_keeps_its_rows(name, tmp_path):
    directory = copy_stored(name, tmp_path)
    resumed = netsim.run(directory / "scenario.toml", directory, {"rounds": 6}, resume=True)
    round_count = ROW_COUNTS[name][0]
    assert resumed.rounds["round"].tolist() == [1, 2, 3, 4, 5, 6]
    assert resumed.rounds.start_s[round_count] == resumed.rounds.end_s[round_count - 1]
    assert resumed.info["energy_j"] == pytest.approx(resumed.rounds.energy_j.sum())
    for table in TABLES:
        expected = pd.read_parquet(STORED_DIRECTORY / name / f"{table}.parquet")
        if (name, table) == ("asynchronous", "rounds"):  # round 3 was evaluated only as the last
            expected.loc[2, ["accuracy", "loss"]] = None
        actual = resumed.table(table).query("round <= @round_count")
        assert_frame_equal(actual[expected.columns], expected, check_exact=True)
    if name == "asynchronous":  # an update that was in flight at the checkpoint arrives
        assert resumed.devices.query("round == 4").staleness.max() >= 1
    if name == "scheduler-plugin":  # call_count continues from 3
        uploads = resumed.devices.query("status == 'uploaded'")
        assert uploads[uploads.device == uploads["round"] % 4]["round"].tolist() == [*range(1, 7)]


@pytest.mark.parametrize(("positions_file", "expected"), [("paths.csv", 0), ("none", None)])
def test_format_1_trace_keeps_its_time_origin(positions_file, expected):
    stored = {"devices": {"positions_file": positions_file}, "uplink": {}}
    upgraded = upgrade_scenario(stored | {"channel": {"carrier_ghz": 3.5}}, 1)
    defaults = get_format_1_defaults(positions_file != "none")
    assert upgraded["devices"].get("trace_start_time") == expected
    assert load_scenario(None, defaults=defaults).devices.trace_start_time == expected
