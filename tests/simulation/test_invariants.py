"""Invariants of every run, and the stop conditions."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from netsim.core.registry import get_choice_names
from netsim.storage.schemas import EVENT_KINDS

ENERGIES = ["compute_j", "tx_j", "rx_j", "idle_j"]
PHASES = ["downlink_s", "compute_s", "control_s", "design_s", "uplink_s", "backhaul_s"]
OPTIONS = {
    "devices.count": [2, 5, 13],
    "devices.radius_m": [0, 20, 6000],
    "devices.speed_mps": [0, 30],
    "devices.mobility": ["random-waypoint", "gauss-markov"],
    "devices.battery_j": [1e-4, 0.011, 0.03, 0.1, 5],
    "devices.harvest_w": [0, 0, 0.005, 0.3],
    "devices.idle_power_w": [0, 0.01, 0.5],
    "devices.slowdown": [0, 3],
    "devices.mean_online_s": [None, 0.05],
    "devices.mean_offline_s": [0.02, 5],
    "channel.fading": ["round", "block"],
    "channel.coherence_rbs": [None, 2],
    "channel.csi": ["perfect", "estimated"],
    "channel.shadowing_db": [0, 8],
    "uplink.scheme": ["aircomp", "ideal", "ofdma", "tdma"],
    "uplink.power_control": ["zero-forcing", "truncated", "threshold"],
    "uplink.resource_blocks": [1, 3, 4],
    "uplink.design_fixed_s": [0, 0.02],
    "scheduling.policy": get_choice_names("scheduling.policy"),
    "scheduling.devices_per_round": [2, 6],
    "scheduling.deadline_s": [None, None, 1e-4, 0.02],
    "aggregation.mode": ["synchronous", "buffered", "periodic"],
    "aggregation.period_s": [0.001, 0.03],
    "cells": [{}, {"a": {"position_m": [0, 0, 20]}, "b": {"position_m": [240, 40, 20]}}],
}


def assert_invariants(trace, capacity_j, rb_count):
    rounds, devices, events = trace.rounds, trace.devices, trace.events
    spent_j = devices[ENERGIES].sum(axis=1)
    assert (devices[[*ENERGIES, "battery_j", "harvest_j"]] >= 0).all(axis=None)
    assert (devices.battery_j <= capacity_j).all()
    drained_j = (spent_j - devices.harvest_j).groupby(devices.device).cumsum()
    assert (capacity_j - devices.battery_j).tolist() == pytest.approx(drained_j.tolist(), abs=1e-9)
    assert spent_j.groupby(devices["round"]).sum().tolist() == pytest.approx(
        rounds.energy_j.tolist()
    )

    assert rounds.start_s.tolist() == [0, *rounds.end_s[:-1]]
    assert (rounds.latency_s > 0).all()
    assert rounds[PHASES].sum(axis=1).tolist() == pytest.approx(rounds.latency_s.tolist())
    assert (
        devices.compute_s <= devices["round"].map(rounds.set_index("round").latency_s) + 1e-12
    ).all()
    assert events.time_s.is_monotonic_increasing
    assert set(events.kind) <= set(EVENT_KINDS)

    assert (devices.weight.notna() == (devices.status == "uploaded")).all()
    weight_sums = devices.groupby("round").weight.sum()
    assert weight_sums.tolist() == pytest.approx((rounds.participants > 0).astype(float).tolist())
    for _, grants in trace.blocks.groupby("cell"):
        start, end, low = (grants[name].to_numpy() for name in ("start_s", "end_s", "first_rb"))
        high = low + grants.rb_count.to_numpy()
        overlaps = (start < end[:, None]) & (low < high[:, None])
        assert np.count_nonzero(overlaps & overlaps.T) == len(grants)
        assert high.max() <= rb_count


@settings(max_examples=100)
@given(seed=st.integers(0, 10**9))
def test_random_scenarios_satisfy_invariants(simulate, seed):
    rng = np.random.default_rng(seed)
    overrides = {name: values[rng.integers(len(values))] for name, values in OPTIONS.items()}
    trace = simulate(
        overrides | {"seed": seed, "rounds": 8, "aggregation.buffer_size": 2, "server.antennas": 2}
    )
    assert_invariants(trace, overrides["devices.battery_j"], overrides["uplink.resource_blocks"])
    assert trace.info["rounds"] == len(trace.rounds)


@pytest.mark.parametrize(
    ("overrides", "reason", "status"),
    [
        ({"scheduling.deadline_s": 1e-6}, "rounds", "late"),
        ({"devices.battery_j": 1e-6}, "batteries", "dead"),
        ({"devices.center_m": [1e5, 0, 0]}, "unreachable", "unreachable"),
        ({"devices.center_m": [1e5, 0, 0], "devices.speed_mps": 1}, "unreachable", "unreachable"),
        ({"devices.radius_m": 1e6, "devices.speed_mps": 1}, "rounds", "unreachable"),
    ],
)
def test_run_without_uploads_terminates_with_unchanged_model(train, overrides, reason, status):
    trace = train(overrides | {"rounds": 3})
    assert trace.info["end_reason"] == reason
    assert len(trace.rounds) == (3 if reason == "rounds" else 1) == trace.info["empty_rounds"]
    assert set(trace.devices.status) == {status}
    assert trace.rounds.loss.nunique() == 1
    assert trace.rounds.mse_predicted.isna().all()
    assert trace.blocks.empty and "slots" in trace.blocks


@pytest.mark.parametrize("mode", ["synchronous", "buffered", "periodic"])
def test_zero_compute_time_satisfies_invariants(simulate, write, mode):
    profile_path = write("chip.toml", "nominal_ghz = 1\nmacs_per_cycle = 1e30\nmac_pj = 1")
    trace = simulate(
        {"devices.hardware": profile_path, "aggregation.mode": mode, "devices.battery_j": 9}
    )
    assert_invariants(trace, 9, 51)
    first = trace.devices.iloc[0]
    assert first.compute_j == pytest.approx(1e-12 * (first.macs + first.neuron_updates))
    assert first.compute_s <= 1e-9


@pytest.mark.parametrize(
    ("key", "limit", "column"), [("time_s", 0.05, "latency_s"), ("energy_j", 0.1, "energy_j")]
)
def test_run_stops_after_first_round_over_limit(simulate, key, limit, column):
    trace = simulate({f"stop.{key}": limit, "rounds": 99, "devices.count": 3})
    assert trace.rounds[column][:-1].sum() < limit <= trace.rounds[column].sum()
    assert trace.info["end_reason"] == key.partition("_")[0]


def test_run_stops_at_target_accuracy(train):
    trace = train({"stop.accuracy": 0.4, "rounds": 99})
    assert (trace.rounds.accuracy >= 0.4).tolist() == [False] * (len(trace.rounds) - 1) + [True]
    assert trace.info["end_reason"] == "accuracy"


def test_harvesting_restarts_depleted_device(simulate):
    overrides = {"devices.count": 1, "devices.battery_j": 0.02, "devices.restart_fraction": 1}
    trace = simulate(overrides | {"devices.harvest_w": 0.001, "rounds": 9})
    death_s, wake_s = (
        trace.events.query(f"kind == '{kind}'").time_s.iloc[0] for kind in ("death", "wake")
    )
    assert wake_s - death_s == pytest.approx(20)
    assert trace.info["end_reason"] == "rounds"
    assert trace.rounds.participants[trace.rounds.start_s >= wake_s].iloc[0] == 1


def test_device_with_empty_partition_is_not_selected(train):
    trace = train(
        {"data.partition": "dirichlet", "data.dirichlet_alpha": 0.001, "devices.count": 20}
    )
    assert (trace.devices.samples == 0).any()
    assert ((trace.devices.status == "no-data") == (trace.devices.samples == 0)).all()


@pytest.mark.parametrize(
    "overrides",
    [
        {"channel.noise_dbm": 60},
        {"channel.noise_dbm": 300},
        {"training.learning_rate": 1e30, "model.spiking": False},
        {"training.learning_rate": 1e30, "uplink.scheme": "tdma"},
        {"model.threshold": 1e9},
    ],
)
def test_extreme_parameters_give_finite_results(train, overrides):
    trace = train(overrides | {"rounds": 5})
    assert all(tensor.isfinite().all() for tensor in torch.load(trace.path / "model.pt").values())
    for table in (trace.rounds, trace.devices, trace.designs):
        assert not np.isinf(table.select_dtypes(float)).any(axis=None)
    assert trace.rounds.accuracy.between(0, 1).all()
    assert trace.info["diverged_updates"] == (trace.devices.status == "diverged").sum()
