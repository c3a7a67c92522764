"""The optimal allocators and the utility-based schedulers, inside the simulator."""

import numpy as np
import pytest

import netsim

SLOT_S = 5e-4
COUNT = 6
FLEET = {
    "training.enabled": False,
    "model.name": "mlp",
    "model.options.hidden": [400],
    "uplink.bandwidth_mhz": 5,
    "scheduling.probe": True,
    "devices": {"count": COUNT, "center_m": [500, 0, 0], "radius_m": 350, "hardware": "ideal-dvfs"},
    "devices.groups.phone": {"count": 2, "hardware": "mobile-cpu"},
    "devices.groups.chip": {"count": 1, "hardware": "neuromorphic"},
}
TWO_CELLS = {"cells": {"a": {"position_m": [0, 0, 20]}, "b": {"position_m": [1000, 0, 20]}}}
WEIGHTED_TDMA = {"uplink.scheme": "tdma", "scheduling.allocator": "weighted"}
CASES = [
    {"uplink.scheme": "aircomp", "uplink.mse_target_db": -10},
    {"uplink.scheme": "ofdma"},
    {"uplink.scheme": "ofdma", "uplink.resource_blocks": 3},
    {"uplink.scheme": "tdma"},
    {"uplink.scheme": "ofdma"} | TWO_CELLS,
    {"uplink.scheme": "tdma"} | TWO_CELLS,
]


def run_round(changes):
    with netsim.Simulation(FLEET | changes) as simulation:
        return simulation.step()


def sample_costs(changes, optimum):
    """Yield the costs of feasible allocations, near the `optimum` rows and far from them."""
    rng = np.random.default_rng(0)
    with netsim.Simulation(FLEET | changes) as simulation:
        view = simulation.get_view()
        for scale in [0, *np.geomspace(0.01, 1, 12)]:
            jitter = np.exp(scale * rng.normal(size=(3, COUNT)) * (rng.random((3, COUNT)) < 0.5))
            ghz = np.clip(
                optimum.frequency_ghz * jitter[0], view.min_frequency_ghz, view.max_frequency_ghz
            )
            dbm = np.minimum(optimum.max_power_dbm + 20 * np.log10(jitter[1]), 23)
            fractions = None
            if optimum.bandwidth_fraction.notna().all():
                fractions = optimum.bandwidth_fraction * jitter[2]
                fractions /= fractions.groupby(optimum.cell).transform("sum")
            cost = view.predict_cost(
                netsim.Allocation(range(COUNT), ghz, dbm, None, None, fractions)
            )
            if cost.uploaded.all() and (cost.mse or 0) <= 0.1 / COUNT * 1.001:
                yield cost


@pytest.mark.parametrize("time_weight_w", [0.05, 5])
@pytest.mark.parametrize("changes", CASES)
def test_no_allocation_beats_weighted(changes, time_weight_w):
    weighted = {"scheduling.allocator": "weighted", "scheduling.time_weight_w": time_weight_w}
    result = run_round(changes | weighted)
    row = result.rounds.iloc[0]
    assert row.participants == COUNT
    assert not row.mse_predicted > 0.1 / COUNT * 1.001
    best_j = min(
        c.energy_j + time_weight_w * c.latency_s for c in sample_costs(changes, result.devices)
    )
    rounding_j = 2 * SLOT_S * (time_weight_w + 0.7)
    assert row.energy_j + time_weight_w * row.latency_s <= best_j + rounding_j


@pytest.mark.parametrize("factor", [0.85, 2])
@pytest.mark.parametrize("changes", CASES)
def test_no_allocation_beats_min_energy(changes, factor):
    fastest_s = run_round(changes | {"scheduling.allocator": "min-latency"}).rounds.latency_s[0]
    deadline_s = max(factor * run_round(changes).rounds.latency_s[0], 1.03 * fastest_s)
    changes = changes | {"scheduling.round_deadline_s": deadline_s}
    result = run_round(changes | {"scheduling.allocator": "min-energy"})
    row = result.rounds.iloc[0]
    assert row.participants == COUNT
    assert row.latency_s <= deadline_s
    best_j = min(cost.energy_j for cost in sample_costs(changes, result.devices))
    rounding_j = SLOT_S * (result.devices.tx_power_w / 0.35 + 0.1).sum()
    if changes["uplink.scheme"] == "ofdma":  # each device has only about two resource blocks
        rounding_j += 0.01 * best_j
    assert row.energy_j <= best_j + rounding_j


@pytest.mark.parametrize("changes", CASES)
def test_no_allocation_beats_min_latency_under_the_batteries(changes):
    allocator = {"scheduling.allocator": "min-latency"}
    unlimited = run_round(changes | allocator)
    spent_j = unlimited.devices[["compute_j", "tx_j", "rx_j", "idle_j"]].sum(axis=1)
    changes = changes | {"devices.battery_j": 0.7 * spent_j.max()}
    result = run_round(changes | allocator)
    row = result.rounds.iloc[0]
    assert row.participants == COUNT
    assert row.latency_s > unlimited.rounds.latency_s[0]
    best_s = min(cost.latency_s for cost in sample_costs(changes, result.devices))
    assert row.latency_s <= best_s + 2 * SLOT_S


def test_devices_that_cannot_take_part_are_not_selected():
    slow = {"devices.groups.chip": {"count": 1, "hardware": "microcontroller"}}
    deadline = {"scheduling.allocator": "min-energy", "scheduling.round_deadline_s": 0.2}
    low_battery = {"scheduling.allocator": "min-latency", "devices.groups.chip.battery_j": 0.004}
    for changes in (slow | deadline, low_battery):
        assert (
            run_round(changes).devices.status.tolist()
            == ["uploaded"] * 2 + ["idle"] + ["uploaded"] * 3
        )


def test_allocator_keeps_what_the_scheduler_sets():
    def select(view):
        return netsim.Allocation([4, 1], frequency_ghz=[0.7, np.nan], local_steps=[3, 1])

    devices = run_round({"scheduling.policy": select, "scheduling.allocator": "weighted"}).devices
    assert (devices.frequency_ghz[4], devices.local_steps[4], devices.local_steps[1]) == (0.7, 3, 1)
    assert devices.frequency_ghz[1] > 1


def test_one_power_limit_leaves_the_others_to_the_allocator():
    with netsim.Simulation(FLEET | WEIGHTED_TDMA) as simulation:
        with pytest.raises(netsim.InputError, match="bandwidth and power together"):
            simulation.step(netsim.Allocation(range(COUNT), bandwidth_fraction=0.1))
        limits_dbm = [20] + [np.nan] * (COUNT - 1)
        actual = simulation.step(netsim.Allocation(range(COUNT), max_power_dbm=limits_dbm)).devices
    expected = run_round(WEIGHTED_TDMA).devices
    assert actual.max_power_dbm[0] == pytest.approx(20)
    assert expected.max_power_dbm[1:].min() < 20
    assert actual.max_power_dbm[1:].tolist() == pytest.approx(expected.max_power_dbm[1:], abs=1)


def test_unreachable_error_target_still_lowers_the_stronger_devices_limits():
    changes = {"uplink.mse_target_db": -150}
    fixed, optimal = run_round(changes), run_round(changes | {"scheduling.allocator": "weighted"})
    assert optimal.totals["mse_predicted"] == pytest.approx(fixed.totals["mse_predicted"], rel=0.01)
    assert optimal.devices.control_j.sum() < fixed.devices.control_j.sum()


def test_prediction_includes_the_allocator():
    with netsim.Simulation(FLEET | WEIGHTED_TDMA) as simulation:
        cost = simulation.get_view().predict_cost([0, 2, 3])
        totals = simulation.step([0, 2, 3]).totals
    assert (cost.latency_s, cost.energy_j) == pytest.approx(
        (totals["latency_s"], totals["energy_j"])
    )


def test_allocator_rejects_a_scheduler_that_admits_a_subset():
    with pytest.raises(netsim.InputError, match="admits only some"):
        run_round(WEIGHTED_TDMA | {"scheduling.policy": "largest-update"})


def test_min_energy_meets_its_deadline_in_rounds_without_backhaul():
    changes = {
        "rounds": 3,
        "training.enabled": False,
        "uplink.scheme": "tdma",
        "devices.hardware": "ideal-dvfs",
        "aggregation.edge_rounds": 3,
        "scheduling": {"allocator": "min-energy", "round_deadline_s": 0.05},
    }
    rounds = netsim.run("several_cells", overrides=changes).rounds
    assert (rounds.selected > 0).all()
    assert rounds.participants.tolist() == rounds.selected.tolist()


def test_min_energy_meets_its_deadline_with_real_training():
    changes = {"model.name": "mlp", "devices.count": 4, "data.partition": "unequal", "rounds": 3}
    changes |= {"scheduling.allocator": "min-energy", "scheduling.round_deadline_s": 0.03}
    changes |= {
        "devices.hardware": "ideal-dvfs",
        "devices.groups.a": {"count": 1, "hardware": "neuromorphic"},
    }
    with netsim.Simulation(changes) as simulation:
        while not simulation.finished:
            row = simulation.step().rounds.iloc[0]
            assert (row.participants, row.latency_s <= 0.03) == (4, True)


def run_policy(changes, rounds):
    overrides = {"scheduling.devices_per_round": 2, "scheduling.probe": False, "rounds": rounds}
    with netsim.Simulation(
        FLEET
        | overrides
        | {"uplink.scheme": "ideal", "devices.rx_power_w": 0, "devices.idle_power_w": 0}
        | changes
    ) as simulation:
        while not simulation.finished:
            simulation.step()
    return simulation.get_trace().devices


def test_oort_tries_every_device_and_then_avoids_stragglers():
    slow = {"scheduling.policy": "oort", "devices.groups.phone.frequency_ghz": 0.1}
    devices = run_policy(slow, 25)
    counts = (devices.status == "uploaded").groupby(devices.device).sum()
    assert counts.tolist()[:2] == [1, 1]
    assert counts.min() >= 1
    assert counts.sum() == 50


def test_lyapunov_keeps_each_device_within_its_budget():
    options = {"budget_j": 0.001, "tradeoff": 2}
    devices = run_policy({"scheduling.policy": "lyapunov", "scheduling.options": options}, 60)
    mean_j = (
        devices[["compute_j", "tx_j", "rx_j", "idle_j"]].sum(axis=1).groupby(devices.device).mean()
    )
    random = run_policy({"scheduling.policy": "random"}, 15)
    assert random[["compute_j", "tx_j"]].sum(axis=1).groupby(random.device).mean().max() > 0.0015
    assert mean_j.max() < 0.0011
    assert mean_j[0] > 0.0008


@pytest.mark.parametrize("policy", ["oort", "lyapunov"])
def test_policy_resumes_to_the_same_tables(policy, simulate, same_tables):
    changes = FLEET | {"scheduling.policy": policy, "scheduling.devices_per_round": 2}
    resumed = simulate(changes | {"rounds": 5}, out=simulate(changes).path, resume=True)
    same_tables(resumed.path, simulate(changes | {"rounds": 5}).path)
