"""Attacks, robust rules and grouped sums."""

import numpy as np
import pytest
import torch
from scipy import optimize, stats

import netsim
from netsim import InputError
from netsim.core.registry import get_builtin
from netsim.federated.attacks import HonestUpdates

ROWS = np.arange(1, 10, dtype=np.float32).reshape(3, 3)  # the example in ByzFL's documentation
CONVERTERS = pytest.mark.parametrize("convert", [np.asarray, torch.tensor], ids=["numpy", "torch"])


def aggregate(name, rows, convert, **options):
    rule = get_builtin("aggregation.rule", name)(**options)
    return np.asarray(rule.aggregate(map(convert, rows), np.full(len(rows), 1 / len(rows))))


def get_step(simulation):
    """Run a round, and return the change of the global parameters and the round's rows."""
    before = simulation._parts.server.model.parameters
    result = simulation.step()
    return simulation._parts.server.model.parameters - before, result


@CONVERTERS
def test_attacks_and_median_match_published_example(convert):
    honest = HonestUpdates(list(map(convert, ROWS)), 3)
    for name, expected in [("sign-flip", [-4, -5, -6]), ("little-is-enough", [8.5, 9.5, 10.5])]:
        attack = get_builtin("devices.attack", name)()
        assert attack.craft_payload(None, honest, None).tolist() == expected
    assert aggregate("median", ROWS, convert).tolist() == [4, 5, 6]


@CONVERTERS
@pytest.mark.parametrize("count", [1, 2, 7, 8])
def test_coordinate_rules_match_numpy_and_scipy(count, convert):
    rows = np.random.default_rng(count).standard_normal((count, 70_000), np.float32)
    np.testing.assert_allclose(aggregate("median", rows, convert), np.median(rows, 0), atol=1e-6)
    actual = aggregate("trimmed-mean", rows, convert, fraction=0.3)
    np.testing.assert_allclose(actual, stats.trim_mean(rows, 0.3), atol=1e-6)


@CONVERTERS
@pytest.mark.parametrize("seed", range(3))
def test_distance_rules_match_literal_definitions(seed, convert):
    rows = np.random.default_rng(seed).standard_normal((9, 5), np.float32)
    rows[:2] = 1e4
    scores = [sum(sorted(np.sum((rows - row) ** 2, axis=1))[1:6]) for row in rows]
    assert (aggregate("krum", rows, convert, attacker_count=2) == rows[np.argmin(scores)]).all()

    def sum_unit_vectors(point):
        return np.sum((rows - point) / np.linalg.norm(rows - point, axis=1, keepdims=True), axis=0)

    expected = optimize.root(sum_unit_vectors, np.median(rows, 0) + 0.1).x
    np.testing.assert_allclose(aggregate("geometric-median", rows, convert), expected, atol=1e-4)


@pytest.mark.parametrize("scheme", ["ideal", "ofdma"])
def test_rule_receives_each_update_including_the_attack(create_simulation, scheme):
    honest = {}

    def record(update, rng):
        honest[update.device] = update.vectors["update"]
        return update

    overrides = {
        "devices.count": 5,
        "devices.groups.bad": {"count": 2, "attack": "sign-flip", "attack_options": {"scale": 9}},
        "aggregation": {"rule": "median", "transforms": [record]},
        "uplink": {"scheme": scheme, "bits": 32},
    }
    step, result = get_step(create_simulation(overrides))
    rows = [honest[device] for device in (2, 3, 4)]
    attack = -9 * np.mean(rows, axis=0)
    np.testing.assert_allclose(step, np.median([*rows, attack, attack], axis=0), atol=1e-7)
    assert result.devices.update_norm[0] == pytest.approx(np.linalg.norm(attack), rel=1e-5)


def test_label_flip_teaches_reversed_labels_and_function_is_an_attack(create_simulation, run_tiny):
    overrides = {"training.local_steps": 40, "training.learning_rate": 1, "rounds": 1}
    assert run_tiny(overrides).progress.accuracy > 0.7
    assert run_tiny(overrides | {"devices.attack": "label-flip"}).progress.accuracy < 0.05
    group = {"count": 4, "attack": lambda payload, honest, rng: 0 * payload + 0.5}
    step, _ = get_step(create_simulation({"devices.groups.bad": group}))
    np.testing.assert_allclose(step, 0.5, rtol=1e-6)


def test_aircomp_groups_are_designed_and_charged_separately(create_simulation):
    base = {"devices.count": 9, "uplink.scheme": "aircomp", "model.options.hidden": [200]}
    _, whole = get_step(create_simulation(base))
    expected, _ = get_step(create_simulation(base | {"uplink.scheme": "ideal"}))
    simulation = create_simulation(base | {"aggregation.group_count": 3})
    cost = simulation.get_view().predict_cost(range(9))
    step, grouped = get_step(simulation)
    row = grouped.rounds.iloc[0]
    assert row.uplink_s == pytest.approx(3 * whole.rounds.uplink_s[0])
    assert cost.latency_s == pytest.approx(row.latency_s, rel=0.02)
    assert grouped.designs.devices.tolist() == [3, 3, 3]
    assert grouped.blocks.start_s[1:].tolist() == pytest.approx(grouped.blocks.end_s[:2].tolist())
    assert row.mse_measured == pytest.approx(row.mse_predicted, rel=0.05)
    assert np.mean((step - expected) ** 2) == pytest.approx(row.mse_measured, rel=0.01)


@pytest.mark.parametrize("rule", ["median", "trimmed-mean", "krum", "geometric-median"])
def test_grouped_aircomp_tolerates_attack_that_dominates_the_mean(create_simulation, rule):
    base = {"devices.count": 10, "uplink.scheme": "aircomp", "aggregation.group_count": 5}
    base["devices.groups.bad"] = {"count": 1, "attack": "gaussian", "attack_options": {"scale": 50}}
    assert np.std(get_step(create_simulation(base))[0]) == pytest.approx(5, rel=0.1)
    assert np.std(get_step(create_simulation(base | {"aggregation.rule": rule}))[0]) < 0.03


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"uplink.scheme": "aircomp"}, "would deliver 1. Raise aggregation.group_count"),
        ({"aggregation.group_count": 2}, "at least 3 separate vectors"),
        ({"aggregation.rule": "trimmed-mean", "aggregation.group_count": 3}, "at least 4 separate"),
        (
            {"uplink.scheme": "tdma", "scheduling": {"policy": "random", "devices_per_round": 2}},
            "deliver 2. Raise scheduling.devices_per_round",
        ),
        (
            {"uplink.scheme": "tdma", "aggregation": {"mode": "buffered", "buffer_size": 2}},
            "deliver 2. Raise aggregation.buffer_size",
        ),
        ({"training.algorithm": "scaffold", "uplink.scheme": "tdma"}, "median does not compute it"),
        ({"aggregation.rule_options.fraction": 0.1}, "aggregation.rule_options"),
    ],
)
def test_invalid_combination_is_rejected(overrides, message):
    with pytest.raises(InputError, match=message):
        netsim.Simulation(
            {"training.enabled": False, "aggregation.rule": "median"}, None, overrides
        )
