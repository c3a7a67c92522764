"""Reused training gives the tables and the model of a run that trains every round."""

import shutil

import pytest
import torch
from pandas.testing import assert_frame_equal

import netsim
from netsim.cli import main
from netsim.storage.schemas import TABLES
from netsim.storage.training_record import RECORD_PATH
from netsim.training.trainer import Trainer

BASE = {"rounds": 4, "devices.count": 3, "uplink.beamformer": "matched-filter"}
HARDWARE = {"devices.hardware": "neuromorphic"}
TOP_K = {"uplink.scheme": "ofdma", "uplink.top_k_fraction": 0.1}
BUFFERED = {"aggregation.mode": "buffered", "aggregation.buffer_size": 2, "devices.slowdown": 2}
CELLS = {"cells.a.position_m": [100, 20, 20], "cells.b.position_m": [140, 20, 20]}
GROUPS = {"aggregation.rule": "median", "aggregation.group_count": 3}
NO_SNAPSHOTS = {"storage.reuse_budget_mb": 0}


@pytest.fixture
def trained_rounds(monkeypatch):
    """The rounds in which the trainer was called."""
    rounds, train = set(), Trainer.train

    def record_call(self, state, tasks, round_number):
        rounds.add(round_number)
        return train(self, state, tasks, round_number)

    monkeypatch.setattr(Trainer, "train", record_call)
    return rounds


def assert_same_results(actual, expected):
    for name in TABLES:
        assert_frame_equal(actual.table(name), expected.table(name), check_exact=True)
    models = (torch.load(trace.path / "model.pt") for trace in (actual, expected))
    torch.testing.assert_close(*models, rtol=0, atol=0)


def drop_device_from_round_3(view):
    return view.candidates[1:] if view.round >= 3 else view.candidates


CASES = {
    # Overrides of both runs, overrides of the second, and the rounds that must be trained.
    "hardware": ({}, HARDWARE, []),
    "estimated CSI": ({"channel.csi": "estimated", "channel.phase_error_deg": 5}, HARDWARE, []),
    "cells": (CELLS, HARDWARE, []),
    "top-k and radio": (TOP_K, {"uplink.scheme": "tdma", "devices.speed_mps": 30}, []),
    "asynchronous": (BUFFERED, {"devices.idle_power_w": 1}, []),
    "fewer rounds": (TOP_K | BUFFERED, {"rounds": 2}, []),
    "more rounds": (TOP_K | BUFFERED | NO_SNAPSHOTS, {"rounds": 6}, [5, 6]),
    "more evaluations": ({"evaluation.every_rounds": 4}, {"evaluation.every_rounds": 1}, []),
    "selection differs": (TOP_K, {"scheduling.policy": drop_device_from_round_3}, [3, 4]),
    "algorithm state": (
        {"training.algorithm": "scaffold", "aggregation.server_optimizer": "adam"},
        {"scheduling.policy": drop_device_from_round_3},
        [3, 4],
    ),
    "algorithm scale": (
        {"training.algorithm": "scaffold", "uplink.scheme": "ofdma", "rounds": 2},
        {"aggregation.mode": "buffered", "aggregation.buffer_size": 3},
        [1, 2],
    ),
    "groups": (GROUPS, HARDWARE, []),
    "group noise": (GROUPS, {"channel.noise_dbm": -40}, [1, 2, 3, 4]),
    "interference": (
        CELLS | {"uplink.shared_spectrum": True, "rounds": 2},
        HARDWARE,
        [],
    ),
    "surface replay": (
        NO_SNAPSHOTS | {"ris.elements": 4, "ris.design": "random", "channel.csi": "estimated"},
        {"rounds": 2},
        [1, 2],
    ),
    "replay": (
        NO_SNAPSHOTS | BUFFERED | {"channel.csi": "estimated", "devices.speed_mps": 30},
        {"rounds": 3},
        [1, 2, 3],
    ),
    "noise": ({"uplink.power_control": "zero-forcing"}, {"channel.noise_dbm": -60}, [1, 2, 3, 4]),
    "phase error": ({}, {"channel.phase_error_deg": 5}, [1, 2, 3, 4]),
    "bits": (TOP_K, {"uplink.bits": 3}, [1, 2, 3, 4]),
    "top-k fraction": (TOP_K, {"uplink.top_k_fraction": 0.2}, [1, 2, 3, 4]),
    "steps": ({}, {"devices.local_steps": 1}, [1, 2, 3, 4]),
    "server step": ({}, {"aggregation.server_learning_rate": 0.5}, [1, 2, 3, 4]),
    "broadcast bits": ({}, {"downlink.bits": 4}, [1, 2, 3, 4]),
}


@pytest.mark.parametrize(("common", "changes", "expected_rounds"), CASES.values(), ids=CASES)
def test_reuse_trains_only_where_inputs_differ(
    train, trained_rounds, common, changes, expected_rounds
):
    source, expected = train(BASE | common), train(BASE | common | changes)
    trained_rounds.clear()
    actual = train(BASE | common | changes, reuse_training=source.path)
    assert_same_results(actual, expected)
    assert sorted(trained_rounds) == expected_rounds
    assert actual.info["reused_rounds"] == len(actual.rounds) - len(expected_rounds)


def test_damaged_source_is_a_cache_miss(train, tmp_path):
    overrides = BASE | TOP_K | NO_SNAPSHOTS
    source, expected = train(overrides), train(overrides | HARDWARE)
    vector = min(source.path.glob("checkpoint/vector-*")).relative_to(source.path)
    for index, name in enumerate([RECORD_PATH, "checkpoint/state.npz", vector]):
        path = shutil.copytree(source.path, tmp_path / f"damaged{index}") / name
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
        actual = train(overrides | HARDWARE, reuse_training=tmp_path / f"damaged{index}")
        assert_same_results(actual, expected)
        assert actual.info["reused_rounds"] == 0


@pytest.mark.parametrize("budget_mb", [0, 100])
def test_run_that_reuses_training_resumes(train, tmp_path, budget_mb):
    def interrupt(progress):
        if progress.rounds == 2:
            raise KeyboardInterrupt

    overrides = BASE | TOP_K | {"storage.reuse_budget_mb": budget_mb}
    source, expected = train(overrides), train(overrides | HARDWARE)
    options = {"out": tmp_path / "interrupted", "reuse_training": source.path}
    with pytest.raises(KeyboardInterrupt):
        train(overrides | HARDWARE, watch=interrupt, **options)
    resumed = train(overrides | HARDWARE, resume=True, **options)
    assert_same_results(resumed, expected)
    assert resumed.info["reused_rounds"] == 4

    scenario, out = expected.path / "scenario.toml", tmp_path / "closed"
    with netsim.Simulation(scenario, out, reuse_training=source.path) as simulation:
        simulation.step()
        simulation.step()
    assert netsim.load(out).info["rounds"] == 2
    assert_same_results(netsim.run(scenario, out, resume=True), expected)


class ScaledUplink(netsim.AirComp):
    def receive(self, request, plan, sent):
        return sent.exact / 2


@pytest.mark.parametrize(
    "plugin", [{"uplink.scheme": ScaledUplink}, {"aggregation.server_optimizer": lambda u, lr: u}]
)
def test_plugins_in_the_update_path_disable_reuse(train, plugin, caplog):
    caplog.set_level("INFO", "netsim")
    overrides = BASE | {"rounds": 1}
    sources = [train(overrides).path, train(overrides | plugin).path]
    assert train(overrides | plugin, reuse_training=sources).info["reused_rounds"] == 0
    assert f"not reused, since {next(iter(plugin))}" in caplog.text


def test_snapshots_stay_within_their_budget(train):
    def measure_record_bytes(budget_mb):
        overrides = {"rounds": 8, "model.options.hidden": [200], "uplink.scheme": "ideal"}
        trace = train(BASE | overrides | {"storage.reuse_budget_mb": budget_mb})
        return (trace.path / RECORD_PATH).stat().st_size

    assert 60e3 < measure_record_bytes(0.2) - measure_record_bytes(0) <= 0.2e6


def test_command_line_reports_reuse_and_rejects_other_directories(train, tmp_path, capsys):
    source = train(BASE).path
    arguments = [f"{source}/scenario.toml", "--out", str(tmp_path / "new"), "--reuse-training"]
    assert main([*arguments, str(tmp_path / "absent")]) == 2
    assert main([*arguments, str(source), "--set", "devices.hardware=accelerator"]) == 0
    output = capsys.readouterr()
    assert "expected the directory of a run" in output.err
    assert "the local training of 4 of 4 rounds" in output.out


def test_sweep_trains_once_per_seed(train, write, tmp_path, capsys):
    base = train(BASE).path / "scenario.toml"
    text = f'base = "{base.as_posix()}"\nseeds = [1, 2]\ngrid.devices.frequency_ghz = [0.5, 0.7, 1]'
    out = tmp_path / "sweep"
    assert main(["sweep", write("study.toml", text), "--out", str(out), "--jobs", "1"]) == 0
    assert "the local training of 16 of 24 rounds" in capsys.readouterr().out
    expected = train(BASE | {"seed": 2, "devices.frequency_ghz": 1})
    assert_same_results(netsim.load(out / netsim.load(out).runs.path[5]), expected)
