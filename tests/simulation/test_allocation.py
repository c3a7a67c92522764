"""Per-device decisions, cost predictions and the round's deadline."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import netsim

DRY = {"training.enabled": False, "devices.count": 6, "uplink.bandwidth_mhz": 3}
TWO_CELLS = {"cells": {"a": {"position_m": [0, 0, 20]}, "b": {"position_m": [240, 40, 20]}}}


def step_once(changes, **fields):
    with netsim.Simulation(DRY | changes) as simulation:
        return simulation.step(netsim.Allocation(**fields))


def test_allocation_equals_the_same_values_in_the_scenario():
    fields = {"frequency_ghz": 1.5, "max_power_dbm": 3, "local_steps": 2, "bits": 4}
    tdma = {"uplink.scheme": "tdma"}
    actual = step_once(tdma, devices=range(6), **fields)
    expected = step_once(tdma | {f"devices.{k}": v for k, v in fields.items()}, devices=range(6))
    assert actual.devices.equals(expected.devices)
    assert actual.devices[list(fields)].drop_duplicates().to_dict("records") == [fields]


def test_values_follow_the_order_of_the_devices():
    devices = step_once({}, devices=[4, 1], local_steps=[2, 6]).devices
    assert devices.local_steps.fillna(0).tolist() == [0, 6, 0, 0, 2, 0]
    assert devices.macs[1] == pytest.approx(3 * devices.macs[4])


def test_control_energy_is_pilots_reports_and_feedback():
    devices = step_once({"uplink.bandwidth_mhz": 20}, devices=[0], max_power_dbm=10).devices
    assert devices.control_j[0] == pytest.approx((2 * (0.01 / 0.35 + 0.1) + 0.15) * 5e-4)


def test_bandwidth_fractions_set_each_airtime():
    changes = {"uplink.scheme": "ofdma", "uplink.resource_blocks": 4}
    blocks = step_once(changes, devices=[0, 1], bandwidth_fraction=[0.25, 0.75]).blocks
    assert blocks.rb_count.tolist() == [1, 3]
    assert blocks.slots[0] == pytest.approx(3 * blocks.slots[1], abs=2)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"frequency_ghz": [1, 9]}, "frequency_ghz=9 for device 5; expected 0.1 to 3"),
        ({"max_power_dbm": 24}, "max_power_dbm=24 for device 2; expected -300 to 23"),
        ({"local_steps": 1.5}, "local_steps=1.5 for device 2; expected an integer"),
        ({"bits": [8, np.inf]}, "bits=inf for device 5"),
        ({"bits": [8, 8, 8]}, "one for each of the 2 devices"),
        ({"bandwidth_fraction": 0.6}, "add up to 1.2"),
    ],
)
def test_impossible_value_is_named_and_the_round_can_be_retried(fields, message):
    with netsim.Simulation(DRY | {"uplink.scheme": "ofdma"}) as simulation:
        with pytest.raises(netsim.InputError, match=message):
            simulation.step(netsim.Allocation([2, 5], **fields))
        assert simulation.step([2, 5]).rounds[["round", "participants"]].values.tolist() == [[1, 2]]


def test_field_that_the_uplink_ignores_is_rejected():
    with pytest.raises(netsim.InputError, match=r"bits, which this uplink.scheme does not use"):
        step_once({}, devices=[0], bits=4)


@settings(max_examples=25)
@given(st.integers(0, 10**6), st.sampled_from(["aircomp", "ofdma", "tdma"]), st.booleans())
def test_prediction_matches_the_round_with_known_channels(seed, scheme, has_cells):
    rng = np.random.default_rng(seed)
    changes = DRY | {"seed": seed, "uplink.scheme": scheme, "scheduling.probe": True}
    changes |= {
        "devices.radius_m": 110,
        "devices.groups.gpu": {"count": 2, "hardware": "accelerator"},
    }
    with netsim.Simulation(changes | (TWO_CELLS if has_cells else {})) as simulation:
        view = simulation.get_view()
        ids = rng.permutation(view.candidates)[:4]
        allocation = netsim.Allocation(
            ids, rng.uniform(0.2, 2, 4), rng.uniform(-10, 23, 4), rng.integers(1, 9, 4)
        )
        cost, result = view.predict_cost(allocation), simulation.step(allocation)
    rows, row = result.devices.loc[ids], result.rounds.iloc[0]
    assert (cost.latency_s, cost.energy_j) == pytest.approx((row.latency_s, row.energy_j), rel=1e-6)
    for name in ("compute_s", "compute_j", "control_j"):
        assert getattr(cost, name) == pytest.approx(rows[name].to_numpy(), rel=1e-6)
    drawn_w = rows.tx_power_w.to_numpy() / 0.35 + 0.1
    assert cost.upload_j == pytest.approx(drawn_w * cost.upload_s, rel=1e-6)


def test_prediction_matches_real_training_on_dense_hardware():
    changes = {"devices.count": 4, "model.name": "mlp", "data.partition": "unequal"}
    with netsim.Simulation(changes | {"channel.fading": "frozen"}) as simulation:
        simulation.step()
        allocation = netsim.Allocation([0, 1, 3], local_steps=[1, 7, 3])
        cost, result = simulation.get_view().predict_cost(allocation), simulation.step(allocation)
    assert cost.latency_s == pytest.approx(result.rounds.latency_s[0], rel=0.01)
    assert cost.energy_j == pytest.approx(result.rounds.energy_j[0], rel=0.01)


def test_prediction_does_not_reveal_fading_without_pilots():
    changes = DRY | {"uplink.scheme": "tdma", "channel.noise_dbm": -70, "server.antennas": 1}
    predicted_s, actual_s = set(), set()
    with netsim.Simulation(changes) as simulation:
        for _ in range(4):
            predicted_s.add(simulation.get_view().predict_cost([0]).upload_s[0])
            actual_s.add(simulation.step([0]).rounds.uplink_s[0])
    assert (len(predicted_s), len(actual_s)) == (1, 4)


@settings(max_examples=30)
@given(st.integers(0, 10**6), st.sampled_from(["aircomp", "ofdma", "tdma"]), st.floats(0.06, 0.2))
def test_no_upload_ends_after_the_round_deadline(seed, scheme, deadline_s):
    changes = DRY | {"seed": seed, "uplink.scheme": scheme, "devices.slowdown": 2, "rounds": 2}
    changes |= {"scheduling.round_deadline_s": deadline_s} | (TWO_CELLS if seed % 2 else {})
    with netsim.Simulation(changes) as simulation:
        result = simulation.step()
    assert result.rounds.latency_s[0] <= deadline_s + 1e-9
    assert set(result.devices.status) <= {"uploaded", "late"}
    assert (result.devices.compute_j > 0).all()


@pytest.mark.parametrize("scheme", ["aircomp", "ofdma", "tdma"])
def test_straggler_does_not_make_the_others_late(scheme):
    changes = {"uplink.scheme": scheme, "scheduling.probe": True}
    fast_s = step_once(changes, devices=range(5)).rounds.latency_s[0]
    changes["scheduling.round_deadline_s"] = fast_s + 0.002
    result = step_once(changes, devices=range(6), frequency_ghz=[1] * 5 + [0.1])
    assert result.devices.status.tolist() == ["uploaded"] * 5 + ["late"]
    assert 0 < result.devices.macs[5] < result.devices.macs[0]


def test_deadline_admits_as_many_digital_uploads_as_fit():
    changes = {"uplink.scheme": "tdma", "scheduling.probe": True}
    whole = step_once(changes, devices=range(6)).rounds.iloc[0]
    changes["scheduling.round_deadline_s"] = whole.latency_s - 0.3 * whole.uplink_s
    assert step_once(changes, devices=range(6)).rounds.participants[0] == 4


def test_round_deadline_reserves_airtime_for_admitted_updates_only():
    changes = DRY | {
        "rounds": 3,
        "uplink.scheme": "tdma",
        "devices": {"slowdown": 0.3, "speed_mps": 0},
        "scheduling": {"policy": "largest-update", "devices_per_round": 1},
    }
    expected = netsim.run(changes)
    deadline_s = 1.15 * expected.rounds.latency_s.max()
    actual = netsim.run(changes, overrides={"scheduling.round_deadline_s": deadline_s})
    assert actual.devices.status.tolist() == expected.devices.status.tolist()
