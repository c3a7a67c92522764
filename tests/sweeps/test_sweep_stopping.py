"""Sweeps that are stopped or killed, and then run again."""

import json
import random
import shlex
import signal
import subprocess
import sys
import time

import pandas as pd
import psutil
import pytest
from pandas.testing import assert_frame_equal

import netsim
from netsim.storage.schemas import TABLES

STUDY = """base = "circle_120m"
seeds = [1, 2, 3]
rounds = 12
devices.count = 4
training.enabled = false
uplink.beamformer = "slow.py:first"
grid.aggregation.mode = ["synchronous", "periodic"]
"""
# It logs its calls. While the file "slow" exists, a run lasts long enough to be checkpointed.
PLUGIN_SOURCE = """
import pathlib, time
DIRECTORY = pathlib.Path(__file__).parent

def first(h):
    with (DIRECTORY / "calls").open("a") as log:
        log.write(".")
    if (DIRECTORY / "slow").exists():
        time.sleep(float((DIRECTORY / "slow").read_text()))
    return h[0]
"""


def write_inputs(directory, pause_s=None):
    (directory / "slow.py").write_text(PLUGIN_SOURCE)
    (directory / "study.toml").write_text(STUDY)
    (directory / "calls").write_text("")
    if pause_s:
        (directory / "slow").write_text(str(pause_s))
    return directory / "study.toml"


def count_calls(directory):
    return (directory / "calls").stat().st_size


def wait_until(condition, process):
    deadline = time.monotonic() + 300
    while not condition():
        assert process.poll() is None, process.communicate()[1]
        assert time.monotonic() < deadline
        time.sleep(0.005)


def assert_exited(workers):
    assert workers
    for worker in psutil.wait_procs(workers, timeout=0)[1]:
        for _ in range(1200):
            try:
                if worker.status() == psutil.STATUS_ZOMBIE:  # a container may not reap orphans
                    break
            except psutil.NoSuchProcess:
                break
            time.sleep(0.05)
        else:
            worker.kill()
            pytest.fail("a worker outlived its sweep")


def assert_same_tables(out, expected):
    for name in (*TABLES, "runs"):
        assert_frame_equal(netsim.load(out).table(name), expected.table(name), check_exact=True)


@pytest.fixture
def start_sweep(tmp_path):
    processes = []

    def start_sweep(jobs):
        command = [sys.executable, "-m", "netsim", "sweep", "study.toml", "--jobs", str(jobs)]
        processes.append(subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True))
        return processes[-1]

    yield start_sweep
    for process in processes:
        with process:
            process.kill()


@pytest.fixture(scope="module")
def reference_sweep(tmp_path_factory):
    directory = tmp_path_factory.mktemp("reference_sweep")
    return netsim.sweep(write_inputs(directory), directory / "out", jobs=1)


def test_sigkill_at_random_times_does_not_change_the_tables(tmp_path, start_sweep, reference_sweep):
    study, out = write_inputs(tmp_path, 0.02), tmp_path / "runs" / "study"
    rng = random.Random(1)
    for jobs in (2, 1):
        target_count = count_calls(tmp_path) + rng.randint(14, 28)
        process = start_sweep(jobs)
        wait_until(lambda target_count=target_count: count_calls(tmp_path) >= target_count, process)
        time.sleep(rng.uniform(0, 0.05))
        workers = psutil.Process(process.pid).children(recursive=True)
        process.kill()
        assert_exited(workers)
        runs, rounds = (pd.read_parquet(out / f"{name}.parquet") for name in ("runs", "rounds"))
        assert set(runs.run[runs.status == "finished"]) <= set(rounds.run)
        expected = reference_sweep.rounds[reference_sweep.rounds.run.isin(rounds.run)]
        assert_frame_equal(rounds, expected.reset_index(drop=True))
    netsim.sweep(study, out, jobs=1)
    assert_same_tables(out, reference_sweep)


@pytest.mark.parametrize(("signal_number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 1)])
def test_signal_stops_the_sweep_and_the_printed_command_resumes_it(
    tmp_path, start_sweep, reference_sweep, signal_number, status
):
    study, out = write_inputs(tmp_path, 0.6), tmp_path / "runs" / "study"
    process = start_sweep(1)
    wait_until(lambda: count_calls(tmp_path) >= 5, process)
    with pytest.raises(netsim.InputError, match="another sweep is writing"):
        netsim.sweep(study, out)
    workers = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(signal_number)
    message = process.communicate()[1]
    assert process.returncode == status
    assert "Traceback" not in message
    assert_exited(workers)
    (info,) = (json.loads(file.read_text()) for file in out.glob("runs/*/run.json"))
    assert info["status"] == "interrupted"
    assert info["rounds"] > 0
    assert message.endswith("sweep study.toml --jobs 1\n")
    if signal_number == signal.SIGTERM:
        return  # the remaining steps do not depend on the signal

    (tmp_path / "slow").unlink()
    previous_count = count_calls(tmp_path)
    subprocess.run(shlex.split(message.splitlines()[-1]), cwd=tmp_path, check=True)
    assert count_calls(tmp_path) - previous_count == len(reference_sweep.designs) - info["rounds"]
    assert_same_tables(out, reference_sweep)


def test_plugin_edited_during_a_sweep_fails_the_remaining_runs(tmp_path, start_sweep):
    write_inputs(tmp_path, 0.1)
    process = start_sweep(1)
    wait_until(lambda: count_calls(tmp_path) >= 1, process)
    (tmp_path / "slow.py").write_text("def first(h): return h[-1]")
    assert "changed after the sweep began" in process.communicate()[1]
    assert process.returncode == 1
    assert len(netsim.load(tmp_path / "runs" / "study").designs) == count_calls(tmp_path)
