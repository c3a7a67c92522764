import errno
import itertools
import json
import multiprocessing
import os
import signal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import netsim
from netsim.simulation import output

TABLES = ("rounds", "devices", "blocks", "designs", "events")
STATEFUL_OVERRIDES = {
    "devices": {"count": 6, "slowdown": 3, "speed_mps": 20, "mobility": "gauss-markov"},
    "devices.battery_j": 0.01,
    "devices.harvest_w": 0.05,
    "devices.mean_online_s": 0.3,
    "devices.mean_offline_s": 0.02,
    "cells": {"a": {"position_m": [0, 0, 20]}, "b": {"position_m": [240, 40, 20]}},
    "scheduling": {"policy": "proportional-fair", "devices_per_round": 4},
    "aggregation": {"mode": "buffered", "buffer_size": 2},
    "evaluation.every_rounds": 4,
}
TOP_K = {"uplink": {"scheme": "ofdma", "top_k_fraction": 0.1}, "storage.update_budget_mb": 0.01}
BLOCK_FADING = {"channel.fading": "block", "channel.coherence_rbs": 20, "channel.csi": "estimated"}

KILLED_RUN = """
import os, signal, threading
from netsim.simulation import output, runner
output.FLUSH_INTERVAL_S, output.MAX_CHECKPOINT_FRACTION = 0.01, 0.2
def schedule_kill(progress, history=[]):
    history.append(progress.rounds)
    if len(history) == 2:
        threading.Timer(delay_s, os.kill, (os.getpid(), signal.SIGKILL)).start()
runner.run(scenario, out, resume=True, watch=schedule_kill)
"""


def interrupt_after(rounds):
    def raise_interrupt(progress):
        if progress.rounds == rounds:
            raise KeyboardInterrupt

    return raise_interrupt


@pytest.fixture
def checkpoint_every_round(monkeypatch):
    monkeypatch.setattr(output, "FLUSH_INTERVAL_S", 0)
    monkeypatch.setattr(output, "MAX_CHECKPOINT_INTERVAL_S", 0)


def assert_tables_are_prefixes(directory, reference):
    """Assert that pandas reads each table as a prefix of the reference run's table."""
    round_count = len(pd.read_parquet(directory / "rounds.parquet"))
    for name in reversed(TABLES):
        actual, expected = pd.read_parquet(directory / f"{name}.parquet"), getattr(reference, name)
        pd.testing.assert_frame_equal(actual, expected[: len(actual)])
        assert len(actual) >= (expected["round"] <= round_count).sum()


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
@pytest.mark.parametrize("link", [TOP_K, BLOCK_FADING], ids=["top-k", "aircomp"])
def test_sigkill_at_random_times_does_not_change_the_results(train, same_tables, tmp_path, link):
    reference, out = train(STATEFUL_OVERRIDES | link | {"rounds": 70}), tmp_path / "killed"
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["netsim.simulation.runner", "netsim.training.trainer"])
    exit_codes = []
    for delay_s in np.random.default_rng(0).uniform(0, 0.1, 4):
        script_globals = {
            "scenario": reference.path / "scenario.toml",
            "out": out,
            "delay_s": delay_s,
        }
        process = context.Process(target=exec, args=(KILLED_RUN, script_globals))
        process.start()
        process.join()
        exit_codes.append(process.exitcode)
        assert_tables_are_prefixes(out, reference)
    assert -signal.SIGKILL in exit_codes and set(exit_codes) <= {-signal.SIGKILL, 0}
    netsim.run(out / "scenario.toml", out, resume=True)
    same_tables(reference.path, out)
    torch.testing.assert_close(
        torch.load(out / "model.pt"), torch.load(reference.path / "model.pt"), rtol=0, atol=0
    )


def test_full_disk_at_any_write_is_reported_and_resumable(
    train, same_tables, tmp_path, monkeypatch, checkpoint_every_round
):
    overrides = STATEFUL_OVERRIDES | TOP_K | {"rounds": 2, "devices.count": 3}
    monkeypatch.setattr("netsim.storage.writer.PART_ROWS", 3)
    reference, replace = train(overrides), Path.replace
    for write_limit in itertools.count():
        write_counter, out = itertools.count(), tmp_path / f"full{write_limit}"

        def replace_until_full(path, target, write_counter=write_counter, write_limit=write_limit):
            if next(write_counter) >= write_limit:
                raise OSError(errno.ENOSPC, "full")
            return replace(path, target)

        with monkeypatch.context() as patch:
            patch.setattr(Path, "replace", replace_until_full)
            try:
                train(overrides, out=out)
                break
            except netsim.RunError as error:
                assert f"cannot write {out}" in str(error) and "No space left" in str(error)
        assert not list(out.rglob(".*.tmp"))
        same_tables(reference.path, train(overrides, out=out, resume=True).path)
    assert write_limit > 20


def test_tables_are_readable_during_a_run(simulate, tmp_path, checkpoint_every_round):
    history = []

    def record_progress(progress):
        trace = netsim.load(tmp_path / "live")
        history.append((len(trace.rounds), len(trace.devices), trace.info["status"]))

    simulate(out=tmp_path / "live", watch=record_progress)
    assert history == [(0, 0, "running"), (1, 20, "running"), (2, 40, "running")]


def test_extended_run_equals_the_uninterrupted_run(train, same_tables):
    overrides = STATEFUL_OVERRIDES | TOP_K
    short = train(overrides | {"rounds": 6})
    assert short.rounds.accuracy.notna().tolist() == [False, False, False, True, False, True]
    same_tables(short.path, train(overrides | {"rounds": 6}, out=short.path, resume=True).path)
    extended = train(overrides | {"rounds": 9}, out=short.path, resume=True)
    same_tables(extended.path, train(overrides | {"rounds": 9}).path)
    assert (extended.scenario["rounds"], extended.info["rounds"]) == (9, 9)


def test_interrupted_run_records_its_status(simulate, tmp_path, checkpoint_every_round):
    with pytest.raises(KeyboardInterrupt):
        simulate({"rounds": 9}, out=tmp_path / "a", watch=interrupt_after(3))
    info = netsim.load(tmp_path / "a").info
    assert (info["status"], info["rounds"], info["end_reason"]) == ("interrupted", 3, None)


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"channel.noise_dbm": -70}, "channel.noise_dbm was 'none' and is -70"),
        ({"seed": 2}, "seed was 1 and is 2"),
        ({"devices.groups.new.count": 1}, "devices.groups.new.count was 'unset'"),
        ({"rounds": 1}, "rounds is 1, and 2 are already done"),
    ],
)
def test_resume_rejects_a_changed_setting(simulate, overrides, expected_message):
    out = simulate().path
    with pytest.raises(netsim.InputError, match=expected_message):
        simulate(overrides, out=out, resume=True)
    assert netsim.load(out).info["status"] == "finished"


def test_resume_compares_file_contents_and_not_paths(simulate, write):
    code = "from limit import N\ndef pick(view): return view.candidates[:N]"
    write("a/limit.py", "N = 2"), write("b/limit.py", "N = 2")
    original, moved = ({"scheduling.policy": write(f"{at}/pick.py", code) + ":pick"} for at in "ab")
    out = simulate(original).path
    assert len(simulate(moved | {"rounds": 3}, out=out, resume=True).rounds) == 3
    write("b/limit.py", "N = 3")
    with pytest.raises(netsim.InputError, match=r"the file behind scheduling\.policy has changed"):
        simulate(moved | {"rounds": 4}, out=out, resume=True)


def test_resume_restores_scheduler_state_or_is_rejected(simulate, write, same_tables):
    file = write(
        "memory.py",
        """
        import collections, threading
        import numpy as np
        class StatefulPolicy:
            def __init__(self):
                self.rng, self.counts = np.random.default_rng(5), collections.defaultdict(int)
            def select(self, view):
                self.counts[self.rng.integers(20)] += 1
                return list(self.counts)
        class UnserializablePolicy(StatefulPolicy):
            def __init__(self):
                super().__init__()
                self.lock = threading.Lock()
        class DeclaredStatePolicy(UnserializablePolicy):
            STATE = ("rng", "counts")
        """,
    )

    def run_with_resume(name):
        policy = {"scheduling.policy": f"{file}:{name}"}
        return simulate(policy | {"rounds": 6}, out=simulate(policy).path, resume=True).path

    reference = simulate({"scheduling.policy": f"{file}:StatefulPolicy", "rounds": 6})
    same_tables(reference.path, run_with_resume("StatefulPolicy"))
    same_tables(reference.path, run_with_resume("DeclaredStatePolicy"))
    with pytest.raises(netsim.InputError, match=r"'lock' of scheduling\.policy is not plain data"):
        run_with_resume("UnserializablePolicy")


def test_existing_directory_is_rejected_and_overwrite_removes_only_outputs(simulate, train):
    out = train({"rounds": 3}).path
    (out / "notes.txt").write_text("mine"), (out / "report.html").write_text("mine")
    with pytest.raises(netsim.InputError, match="already exists"):
        simulate(out=out)
    with pytest.raises(netsim.InputError, match=r"data\.path"):
        train({"data.dataset": "parquet", "data.path": out / "absent"}, out=out, overwrite=True)
    with pytest.raises(netsim.InputError, match=r"would remove .*model\.pt"):
        train({"model.initial": out / "model.pt"}, out=out, overwrite=True)
    assert len(netsim.load(out).rounds) == 3
    assert len(simulate(out=out, overwrite=True).rounds) == 2
    assert (out / "notes.txt").read_text() == (out / "report.html").read_text() == "mine"
    assert not (out / "model.pt").exists()


@pytest.mark.parametrize("option", ["overwrite", "resume"])
def test_user_file_with_an_output_name_is_not_replaced(simulate, write, option):
    user_file = Path(write("project/scenario.toml", "seed = 7"))
    with pytest.raises(netsim.InputError, match=r"not from a netsim run|no checkpoint"):
        simulate(out=user_file.parent, **{option: True})
    assert [path.read_text() for path in user_file.parent.iterdir()] == ["seed = 7"]


@pytest.mark.parametrize("option", ["overwrite", "resume"])
def test_second_run_in_a_locked_directory_is_rejected(simulate, tmp_path, option):
    def start_second_run(progress):
        with pytest.raises(netsim.InputError, match="another run is writing"):
            simulate(out=tmp_path / "one", **{option: True})

    assert len(simulate(out=tmp_path / "one", watch=start_second_run).rounds) == 2


def test_resume_rejects_a_damaged_directory(simulate):
    out = simulate().path
    (out / "devices.parquet" / "part-0000000.parquet").unlink()
    with pytest.raises(netsim.InputError, match=r"devices\.parquet does not match its checkpoint"):
        simulate({"rounds": 3}, out=out, resume=True)
    (out / "checkpoint" / "state.npz").write_bytes(b"PK junk")
    with pytest.raises(netsim.InputError, match=r"state\.npz is damaged"):
        simulate({"rounds": 3}, out=out, resume=True)
    assert json.loads((out / "run.json").read_text())["status"] == "finished"


def test_resume_rejects_a_round_limit_that_is_already_reached(simulate, checkpoint_every_round):
    out = simulate().path
    with pytest.raises(KeyboardInterrupt):
        simulate({"rounds": 9}, out=out, resume=True, watch=interrupt_after(2))
    with pytest.raises(netsim.InputError, match="2 are already done"):
        simulate(out=out, resume=True)
