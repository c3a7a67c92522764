"""Sweeps on a real Dask scheduler and two worker processes, all on loopback."""

import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest
from pandas.testing import assert_frame_equal

import netsim
from netsim.cli import main
from netsim.storage.schemas import TABLES

distributed = pytest.importorskip("distributed")

STUDY = """base = "circle_120m"
seeds = [1, 2, 3]
rounds = 8
training.enabled = false
devices.count = 3
devices.positions_file = "positions.csv"
scheduling.policy = "policies:SelectAll"
grid.uplink.beamformer = ["plugins.py:pick", "plugins.py:raises"]
"""
# Each call logs its process, its file and its channel, and is slow while the file "slow" exists.
PLUGIN_SOURCE = """
import os, pathlib, time
from helper import ROW
LOG_DIRECTORY = pathlib.Path({log_directory!r})

def pick(h):
    with (LOG_DIRECTORY / "calls").open("a") as log:
        print(os.getppid(), __file__, hash(h[0, 0].real), file=log)
    time.sleep(0.4 * (LOG_DIRECTORY / "slow").exists())
    return h[ROW]

def raises(h):
    raise ValueError("injected failure")
"""
POLICY_SOURCE = """
class SelectAll:
    def select(self, view):
        return view.candidates
"""


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture
def cluster(tmp_path, workers):
    """The scheduler's address, and the processes: the scheduler, then the workers."""
    processes = []

    def start_process(*arguments):
        # Even without a dashboard, each serves its health on the dashboard's address.
        local = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        command = [sys.executable, "-m", "dask", *arguments, *local]
        environment = os.environ | {"DASK_TEMPORARY_DIRECTORY": str(cluster_directory)}
        processes.append(subprocess.Popen(command, cwd=cluster_directory, env=environment))

    (cluster_directory := tmp_path / "cluster").mkdir()
    try:
        start_process("scheduler", "--port", "0", "--scheduler-file", "scheduler.json")
        file = cluster_directory / "scheduler.json"
        wait_until(lambda: file.exists() and file.read_text().endswith("}"))
        address = json.loads(file.read_text())["address"]
        for _ in range(workers):
            start_process("worker", address, "--nthreads", "1", "--no-nanny")
        with distributed.Client(address, set_as_default=False) as client:
            client.wait_for_workers(workers, timeout=300)
        yield address, processes
    finally:
        for process in processes:
            process.kill()
            process.wait()


@pytest.fixture
def study(tmp_path, monkeypatch):
    (input_directory := tmp_path / "input_directory").mkdir()
    monkeypatch.syspath_prepend(input_directory)
    (input_directory / "plugins.py").write_text(PLUGIN_SOURCE.format(log_directory=str(tmp_path)))
    (input_directory / "helper.py").write_text("ROW = 1")
    (input_directory / "policies.py").write_text(POLICY_SOURCE)
    # Blank rows make it too large to be sent with each task.
    (input_directory / "positions.csv").write_text(
        "x_m,y_m\n100,0\n110,10\n120,-5\n" + "\n" * 150_000
    )
    (input_directory / "study.toml").write_text(STUDY)
    (tmp_path / "calls").touch()
    return input_directory / "study.toml"


@pytest.mark.parametrize("workers", [2])
def test_cluster_that_loses_a_worker_gives_the_local_tables(tmp_path, cluster, study, monkeypatch):
    def read_calls():
        return [line.split() for line in (tmp_path / "calls").read_text().splitlines()]

    address, processes = cluster
    monkeypatch.setattr(
        "netsim.sweeps.cluster.TIME_SLICE_S", 0.0
    )  # a time slice ends at its first checkpoint
    (tmp_path / "slow").touch()
    killed_worker = processes[1]
    with ThreadPoolExecutor(1) as thread, pytest.warns(RuntimeWarning, match="3 of 6 runs failed"):
        future = thread.submit(netsim.sweep, study, tmp_path / "remote", scheduler=address)
        wait_until(
            lambda: future.done() or any(int(c[0]) == killed_worker.pid for c in read_calls())
        )
        process_tree = [psutil.Process(), *psutil.Process().children(recursive=True)]
        listening = set()
        for process in process_tree:
            with suppress(psutil.NoSuchProcess):
                sockets = process.net_connections()
                listening |= {s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN}
        killed_worker.kill()
        remote = future.result()
    assert listening == {"127.0.0.1"}
    assert {int(call[0]) for call in read_calls()} == {process.pid for process in processes[1:]}
    assert all(call[1].startswith(str(tmp_path / "cluster")) for call in read_calls())
    assert len({call[2] for call in read_calls()}) == 24
    assert 24 < len(read_calls()) <= 24 + 5  # only the killed time slice is done twice
    wait_until(lambda: not psutil.Process(processes[2].pid).children())

    (tmp_path / "slow").unlink()
    with pytest.warns(RuntimeWarning, match="3 of 6 runs failed"):
        local = netsim.sweep(study, tmp_path / "local", jobs=1)
    for name in TABLES:
        assert_frame_equal(remote.table(name), local.table(name), check_exact=True)
    assert_frame_equal(remote.runs.drop(columns="error"), local.runs.drop(columns="error"))
    assert remote.runs.error[3:].str.contains("injected failure").all()
    for path in local.runs.path[:3]:
        assert netsim.load(remote.path / path).scenario == netsim.load(local.path / path).scenario


@pytest.mark.parametrize("workers", [1])
def test_lost_scheduler_exits_1_without_a_traceback(tmp_path, cluster, study):
    address, processes = cluster
    (tmp_path / "slow").touch()
    command = [sys.executable, "-m", "netsim", "sweep", study, "--out", tmp_path / "out"]
    with subprocess.Popen(
        [*command, "--scheduler", address], cwd=study.parent, stderr=subprocess.PIPE, text=True
    ) as sweep:
        wait_until(lambda: sweep.poll() is not None or (tmp_path / "calls").stat().st_size)
        processes[0].kill()
        stderr = sweep.communicate(timeout=300)[1]
    assert sweep.returncode == 1 and "error: lost the Dask scheduler" in stderr
    assert "Traceback" not in stderr
    assert "pending" in set(netsim.load(tmp_path / "out").runs.status)


@pytest.mark.parametrize("address", ["", "nonsense://127.0.0.1:1"])
def test_invalid_address_exits_2(tmp_path, study, capsys, address):
    assert main(["sweep", str(study), "--out", str(tmp_path / "out"), "--scheduler", address]) == 2
    assert "--scheduler" in capsys.readouterr().err
