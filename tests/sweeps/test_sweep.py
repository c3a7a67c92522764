"""Local sweeps: joined tables, reuse of finished runs, and isolation of failures."""

import shutil
import subprocess
import sys

import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

import netsim
from netsim.cli import main
from netsim.storage.schemas import TABLES

SMALL_STUDY = """base = "circle_120m"
rounds = 2
devices.count = 3
training.enabled = false
"""
PLUGIN_SOURCE = """
import os, pathlib, signal, sys
DIRECTORY = pathlib.Path(__file__).parent

def first(h):
    print("a plug-in may print")
    return h[0]

def raises(h):
    if not (DIRECTORY / "fixed").exists():
        raise ValueError("injected failure")
    return h[0]

def killed(h):
    if not (DIRECTORY / "fixed").exists():
        os.kill(os.getpid(), signal.SIGKILL)
    return h[0]

def exits(h):
    return h[0] if (DIRECTORY / "fixed").exists() else sys.exit(0)
"""


def write_file(directory, text, name="study.toml"):
    (directory / name).write_text(text)
    return directory / name


def get_modification_times(out):
    return {file.parent.name: file.stat().st_mtime_ns for file in out.glob("runs/*/run.json")}


@pytest.fixture(scope="module")
def trained_sweep(tmp_path_factory):
    directory = tmp_path_factory.mktemp("trained")
    study = write_file(
        directory,
        """base = "circle_120m"
        seeds = [1, 2]
        rounds = 2
        devices.count = 3
        training.local_steps = 1
        evaluation.max_samples = 50
        [cases.air]
        grid."channel.noise_dbm" = [-30, "none"]
        [cases.digital]
        uplink.scheme = "ofdma"
        uplink.top_k_fraction = 0.1
        rounds = 3""",
    )
    return study, netsim.sweep(study, directory / "out", jobs=2)


def test_swept_run_equals_the_single_run(trained_sweep, tmp_path):
    _, trace = trained_sweep
    runs = trace.runs
    labels = ["run", "case", "seed", "channel.noise_dbm", "uplink.scheme"]
    labels += ["uplink.top_k_fraction", "scenario.rounds"]
    assert list(runs)[: len(labels)] == labels
    assert list(runs.status) == ["finished"] * 6
    for row in (1, 2, 5):
        run = runs.iloc[row]
        keys = {k.removeprefix("scenario."): run[k] for k in labels[2:] if pd.notna(run[k])}
        keys |= {"devices.count": 3, "training.local_steps": 1, "evaluation.max_samples": 50}
        single_run = netsim.run("circle_120m", tmp_path / run.run, keys)
        for name in TABLES:
            joined = pd.read_parquet(trace.path / f"{name}.parquet")
            actual = joined[joined.run == run.run].reset_index(drop=True)
            assert_frame_equal(
                actual.drop(columns=labels), single_run.table(name), check_exact=True
            )
            if len(actual):
                expected = runs.loc[[row], labels].reset_index(drop=True)
                assert_frame_equal(actual[labels].drop_duplicates(), expected)
        last = single_run.rounds.iloc[-1]
        assert (run.rounds, run.accuracy, run.simulated_s) == (
            last["round"],
            last.accuracy,
            last.end_s,
        )
        assert run.energy_j == pytest.approx(single_run.rounds.energy_j.sum())
        assert_frame_equal(netsim.load(trace.path / run.path).rounds, single_run.rounds)


def test_serial_sweep_without_a_main_guard_equals_the_parallel_sweep(trained_sweep, tmp_path):
    study, parallel = trained_sweep
    script = write_file(
        tmp_path, f"import netsim\nnetsim.sweep({str(study)!r}, jobs=1)", "script.py"
    )
    process = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert (process.returncode, process.stdout, process.stderr) == (0, "", "")
    serial = netsim.load(tmp_path / "runs" / "study")
    for name in (*TABLES, "runs"):
        assert_frame_equal(serial.table(name), parallel.table(name), check_exact=True)


def test_deleted_tables_are_rebuilt_from_stored_runs(trained_sweep, tmp_path):
    study, trace = trained_sweep
    out = shutil.copytree(trace.path, tmp_path / "moved")
    previous_times = get_modification_times(out)
    shutil.rmtree(out / "devices.parquet")
    (out / "runs.parquet").write_bytes(b"damaged")
    rebuilt = netsim.sweep(study, out)
    assert get_modification_times(out) == previous_times
    for name in (*TABLES, "runs"):
        assert_frame_equal(rebuilt.table(name), trace.table(name))


def test_failed_runs_are_isolated_reported_and_retried(tmp_path, capfd):
    write_file(tmp_path, PLUGIN_SOURCE, "plugins.py")
    methods = [f"plugins.py:{name}" for name in ("raises", "exits", "killed", "first")]
    study = write_file(tmp_path, SMALL_STUDY + f"grid.uplink.beamformer = {methods}")
    command = ["sweep", str(study), "--out", str(out := tmp_path / "out"), "--jobs", "1"]
    assert main(command) == 1
    assert "3 of 4 runs failed" in capfd.readouterr().err
    trace = netsim.load(out)
    assert list(trace.runs.status) == ["failed"] * 3 + ["finished"]
    for error, expected_message in zip(
        trace.runs.error, ("injected failure", "SystemExit", "memory"), strict=False
    ):
        assert expected_message in error
    assert trace.runs.energy_j.notna().tolist() == [False] * 3 + [True]
    assert set(trace.rounds["uplink.beamformer"]) == {"plugins.py:first"}

    finished, previous_times = trace.runs.run[3], get_modification_times(out)
    (tmp_path / "fixed").touch()
    assert main(command) == 0
    trace = netsim.load(out)
    assert get_modification_times(out)[finished] == previous_times[finished]
    assert trace.runs.error.isna().all()
    assert list(trace.rounds["uplink.beamformer"].unique()) == methods


def test_edited_study_drops_stale_rows_and_keeps_stored_runs(tmp_path):
    def sweep(row, grid):
        write_file(tmp_path, f"ROW = {row}", "helper.py")
        return netsim.sweep(write_file(tmp_path, SMALL_STUDY + grid), tmp_path / "out", jobs=1)

    write_file(tmp_path, "from helper import ROW\ndef pick(h): return h[ROW]", "plugins.py")
    grid = 'grid.uplink.beamformer = ["matched-filter", "plugins.py:pick"]\n'
    first = sweep(0, grid)
    tables, old_ids, previous_times = (
        first.designs,
        first.runs.run,
        get_modification_times(first.path),
    )

    edited = sweep(1, grid + "grid.server.antennas = [8, 2]")
    assert edited.runs.run[0] == old_ids[0]
    assert old_ids[1] not in set(edited.runs.run)
    for name in TABLES:
        assert list(edited.table(name).run.unique()) == list(edited.runs.run)
    values = edited.designs[edited.designs.run == edited.runs.run[2]].value
    assert list(values) != list(tables[tables.run == old_ids[1]].value)

    assert_frame_equal(sweep(0, grid).designs, tables)
    assert get_modification_times(first.path).items() >= previous_times.items()


def test_interrupted_rebuild_marks_runs_without_rows_as_pending(
    trained_sweep, tmp_path, monkeypatch
):
    def raise_interrupt(*arguments):
        raise KeyboardInterrupt

    study, trace = trained_sweep
    out = shutil.copytree(trace.path, tmp_path / "out")
    monkeypatch.setattr("netsim.sweeps.directory.SweepDirectory._join_run", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        netsim.sweep(study, out, overrides={"seeds": [2]})
    assert netsim.load(out).rounds.empty
    assert list(netsim.load(out).runs.status) == ["pending"] * 3


@pytest.fixture(scope="module")
def mixed_sweep(tmp_path_factory):
    """One sweep for several tests, since starting its worker takes most of the time."""
    directory = tmp_path_factory.mktemp("mixed_sweep")
    write_file(directory, PLUGIN_SOURCE, "plugins.py")
    write_file(directory, "import itertools\nROWS = itertools.cycle([0, 1, 2])", "swept_rows.py")
    write_file(
        directory, "from swept_rows import ROWS\ndef pick(h): return h[next(ROWS)]", "swept.py"
    )
    text = """scheduling.deadline_s = 1
    [cases.a]
    [cases.same]
    [cases.b]
    devices.frequency_ghz = ["deadline", 0.5]
    uplink.resource_blocks = 10
    server.position_m = [0, 0, 5]
    model.spiking = false
    [cases.broken]
    uplink.beamformer = "plugins.py:raises"
    [cases.stateful]
    seeds = [1, 2]
    uplink.beamformer = ["swept.py:pick", "swept:pick"]
    """
    expects_warning = pytest.warns(RuntimeWarning, match="case broken, seed 1: .*injected failure")
    with expects_warning, pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(directory)
        return netsim.sweep(write_file(directory, SMALL_STUDY + text), directory / "out", jobs=1)


def test_module_globals_are_reset_between_runs(mixed_sweep):
    values = (
        mixed_sweep.designs.query("case == 'stateful'").groupby("uplink.beamformer").value.agg(list)
    )
    assert values["swept:pick"] == values["swept.py:pick"]


def test_label_dtypes_for_mixed_values(mixed_sweep):
    rows = mixed_sweep.rounds.query("round == 1 and case != 'stateful'")
    assert list(rows.case) == ["a", "same", "b", "b"]
    assert list(rows["devices.frequency_ghz"]) == ["none", "none", "deadline", "0.5"]
    assert list(rows["uplink.resource_blocks"].fillna(-1)) == [-1, -1, 10, 10]
    assert rows["uplink.resource_blocks"].dtype == "Int64"
    assert list(rows["model.spiking"]) == [True, True, False, False]
    assert rows["server.position_m"].iloc[-1] == "[0.0, 0.0, 5.0]"


def test_equal_cases_share_one_run(mixed_sweep):
    assert mixed_sweep.runs.run.is_unique
    assert mixed_sweep.runs.path[0] == mixed_sweep.runs.path[1]
    assert len(get_modification_times(mixed_sweep.path)) == len(mixed_sweep.runs) - 1


@pytest.mark.parametrize(
    ("grid", "expected_message"),
    [
        ('grid.uplink.beamformer = ["bnb", "plugins.py:f"]', "No module named 'not_installed'"),
        ("grid.devices.count = [2, 2000]", "2000 devices cannot share"),
    ],
)
def test_setup_error_is_raised_before_any_run(tmp_path, capsys, grid, expected_message):
    write_file(tmp_path, "import not_installed", "plugins.py")
    study = write_file(tmp_path, f"rounds = 1\n{grid}")
    assert main(["sweep", str(study), "--out", str(tmp_path / "out"), "--jobs", "1"]) == 2
    assert expected_message in capsys.readouterr().err
    assert not list((tmp_path / "out").glob("[!.]*"))


def test_unrelated_directory_is_rejected_and_unchanged(tmp_path):
    study = write_file(tmp_path, SMALL_STUDY)
    with pytest.raises(netsim.InputError, match="is a file"):
        netsim.sweep(study, study)
    pd.DataFrame({"mine": [1]}).to_parquet(tmp_path / "runs.parquet")
    with pytest.raises(netsim.InputError, match="does not hold a sweep"):
        netsim.sweep(study, tmp_path)
    assert {file.name for file in tmp_path.iterdir()} == {"study.toml", "runs.parquet"}
