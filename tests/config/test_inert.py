"""Inert keys: the declared conditions are tested against the simulator's tables."""

import json

import pytest
from pandas.testing import assert_frame_equal

import netsim
from netsim import InputError, load_scenario
from netsim.config import Scenario
from netsim.config.devices import GroupConfig
from netsim.config.inert import KEY_CONDITIONS, find_inert_keys, get_unmet_requirement
from netsim.config.keys import get_nested_section, iter_sections
from netsim.config.loading import get_bundled_directory
from netsim.config.sweep_file import load_study
from netsim.simulation.summary import format_summary, list_idealizations

# A non-default value for every key that has a condition.
CHANGED_VALUES = {
    "server.position_m": [30, 5, 10],
    "server.design_power_w": 3,
    "devices.radius_m": 7,
    "devices.speed_mps": 9,
    "devices.mobility": "gauss-markov",
    "devices.velocity_memory_s": 0.02,
    "devices.trace_columns": {"device": "taxi"},
    "devices.trace_start_time": 5,
    "devices.trace_origin_deg": [48, 11],
    "devices.offline_outside_trace": True,
    "devices.harvest_w": 0.2,
    "devices.bits": 2,
    "devices.attack": "gaussian",
    "aggregation.server_optimizer": "momentum",
    "aggregation.server_optimizer_options": {"momentum": 0.5},
    "devices.attack_options": {"scale": 2},
    "uplink.vote_step": 0.3,
    "aggregation.group_count": 2,
    "privacy.delta": 0.1,
    "devices.restart_fraction": 0.01,
    "devices.mean_offline_s": 0.5,
    "channel.carrier_ghz": 2.1,
    "channel.reference_gain_db": -20,
    "channel.path_loss_exponent": 2,
    "channel.rician_k": 0,
    "channel.shadowing_db": 4,
    "channel.indoor_fraction": 0.5,
    "channel.building_loss": "high",
    "channel.shadowing_distance_m": 2,
    "channel.coherence_rbs": 5,
    "channel.coherence_slots": 1,
    "channel.pilots_each_block": True,
    "channel.noise_dbm": -40,
    "channel.noise_figure_db": 30,
    "channel.csi": "estimated",
    "channel.estimate_error_db": 3,
    "channel.phase_error_deg": 20,
    "uplink.beamformer": "sca",
    "uplink.beamformer_options": {"unused": 1},
    "uplink.shared_spectrum": True,
    "uplink.gap": 1.0,
    "uplink.max_nodes": 1,
    "uplink.design_fixed_s": 0.5,
    "uplink.design_step_s": 0.1,
    "uplink.power_control": "threshold",
    "uplink.select_by_mse": True,
    "uplink.select_most_devices": True,
    "ris.position_m": [100, 0, 3],
    "ris.phase_bits": 1,
    "ris.design": "random",
    "ris.options": {"unused": 1},
    "ris.element_power_w": 1,
    "ris.reference_gain_db": -10,
    "ris.path_loss_exponent": 2,
    "ris.rician_k": 0,
    "uplink.update_correlation": 0.77,
    "uplink.truncation_gain_db": -90,
    "uplink.mse_target": 1e-3,
    "uplink.mse_target_db": -7,
    "uplink.bits": 3,
    "uplink.top_k_fraction": 0.1,
    "uplink.digital_power": "full",
    "uplink.allocation": "equal",
    "control.pilot_noise_dbm": -20,
    "scheduling.devices_per_round": 2,
    "scheduling.time_weight_w": 7,
    "aggregation.buffer_size": 1,
    "aggregation.period_s": 0.004,
    "aggregation.staleness_exponent": 4,
    "aggregation.damp_stale": not Scenario().aggregation.damp_stale,
    "aggregation.server_learning_rate": 0.3,
    "backhaul.routers": ["hub"],
    "data.path": "{directory}",
    "data.options": {"unused": 1},
    "data.resize_pixels": 5,
    "data.input_column": "pixels",
    "data.label_column": "digit",
    "data.device_subset": True,
    "data.partition": "shards",
    "data.shift_pixels": 1,
    "data.flip": True,
    "data.dirichlet_alpha": 0.05,
    "data.shards_per_device": 1,
    "data.size_sigma": 3,
    "data.input_shape": [1, 8, 8],  # training accepts only the data set's own
    "data.classes": 10,
    "model.initial": "{directory}/positions.csv",
    "model.time_steps": 7,
    "model.encoding": "signed-direct",
    "model.threshold": 0.4,
    "model.surrogate": "superspike",
    "model.surrogate_scale": 0.3,
    "model.neuron": "plif",
    "model.leak": 0.2,
    "model.reset": -0.5,
    "model.reset_gradient": False,
    "model.spike_rate": 0.6,
    "training.local_steps": 9,
    "training.learning_rate": 0.7,
    "training.weight_decay": 0.1,
    "training.warmup_rounds": 4,
    "training.precision": "bfloat16",
    "training.device": "cpu",
    "training.kernels": "plain",
    "training.threads": 2,
    "training.momentum": 0.8,
    "training.proximal_mu": 2,
    "training.schedule": "linear",
    "training.schedule_rounds": 2,
    "training.final_rate_fraction": 0.5,
    "evaluation.every_rounds": 2,
    "evaluation.max_samples": 9,
}
SCENARIO_KEYS = {
    ".".join((*path, name)).replace("devices.groups.NAME", "devices")
    for path, section in iter_sections(Scenario)
    for name, field in section.model_fields.items()
    if get_nested_section(field)[0] is None
}
DECLARED = [
    (f"{section}.{name}".lstrip("."), conditions)
    for section, rows in KEY_CONDITIONS.items()
    for names, conditions in rows.items()
    for name in names.split()
]
CONDITIONS = {key: conditions for key, conditions in DECLARED if key in SCENARIO_KEYS}

TRAINED = {
    "training.enabled": True,
    "training.kernels": "plain",
    "training.local_steps": 2,
    "training.batch_size": 8,
    "model.time_steps": 2,
    "evaluation.max_samples": 50,
}
MOVING = {"devices.speed_mps": 20}
BUFFERED = {"aggregation.mode": "buffered", "aggregation.buffer_size": 2, "devices.slowdown": 1}
ESTIMATED = {"channel.csi": "estimated"}
NOISE_KEYS = ("channel.noise_dbm", "downlink.noise_dbm", "control.noise_dbm")
CONTEXTS = {
    "defaults": {},
    "moving": MOVING | {"devices.battery_j": 0.002, "uplink.power_control": "zero-forcing"},
    "ideal": MOVING
    | {"uplink.scheme": "ideal", "channel.fading": "block", "scheduling.policy": "best-channel"},
    "ofdma": ESTIMATED | BUFFERED | {"uplink.scheme": "ofdma", "devices.radius_m": 0},
    "tdma": MOVING
    | {"uplink.scheme": "tdma", "channel.fading": "block", "aggregation.mode": "periodic"},
    "stated-errors": ESTIMATED
    | dict.fromkeys((*NOISE_KEYS, "control.pilot_noise_dbm"), -95)
    | {"channel.estimate_error_db": -10, "uplink.power_control": "back-off"}
    | {"uplink.mse_target": 0.01},
    "aging": ESTIMATED | MOVING | {"uplink.power_control": "threshold"},
    "frozen": MOVING | {"channel.fading": "frozen", "uplink.power_control": "truncated"},
    "group-keys": {"uplink.scheme": "tdma", "devices.bits": 8, "devices.local_steps": 5},
    "cells": {"cells.a.position_m": [0, 0, 20], "cells.b.position_m": [240, 40, 20]},
    "positions-file": MOVING | {"devices.positions_file": "{directory}/positions.csv"},
    "tr38901": {"channel.model": "umi", "channel.indoor_fraction": 0.9},
    "named-data": {"data.dataset": "mnist", "training.local_epochs": 1, "model.spiking": False},
    "own-data": {"data.dataset": "images", "data.input_shape": [1, 6, 6], "data.classes": 3},
    "event-data": {"data.dataset": "n-mnist"},
    "trained": TRAINED | {"model.neuron": "if"},
    "trained-ann": TRAINED
    | BUFFERED
    | {"model.spiking": False, "aggregation.staleness_exponent": 0, "uplink.scheme": "tdma"}
    | {"training.optimizer": "adam"},
    "trained-one-step": TRAINED
    | {"model.time_steps": 1, "training.local_steps": 1, "uplink.scheme": "ideal"}
    | {"training.schedule": "cosine", "training.final_rate_fraction": 1},
}
SMALL = {
    "rounds": 3,
    "training.enabled": False,
    "devices.count": 4,
    "model.name": "mlp",
    "model.options.hidden": [12],
    "uplink.beamformer": "matched-filter",
    "uplink.bandwidth_mhz": 5,
}


def resolve_paths(overrides, directory):
    return {
        key: value.format(directory=directory) if isinstance(value, str) else value
        for key, value in overrides.items()
    }


def test_every_scenario_key_is_classified_once():
    declared_keys = [key for key, _ in DECLARED]
    assert len(declared_keys) == len(set(declared_keys))
    assert SCENARIO_KEYS - set(declared_keys) == set()
    assert {key for key, conditions in CONDITIONS.items() if conditions} <= set(CHANGED_VALUES)


def test_contexts_violate_every_condition():
    scenarios = [load_scenario(None, SMALL | context) for context in CONTEXTS.values()]
    untested = [
        (key, condition.requirement)
        for key, conditions in CONDITIONS.items()
        for condition in conditions
        if all(condition.holds(scenario) for scenario in scenarios)
    ]
    assert untested == []


@pytest.mark.parametrize("context", CONTEXTS.values(), ids=CONTEXTS)
def test_changing_inert_keys_leaves_tables_identical(context, simulate, same_tables, tmp_path):
    rows = "".join(f"{device},{100 + device},5\n" for device in range(4))
    (tmp_path / "inputs").mkdir()
    (tmp_path / "inputs" / "positions.csv").write_text(f"device,x_m,y_m\n{rows}")
    baseline = resolve_paths(SMALL | context, tmp_path / "inputs")
    changed = dict(baseline)
    # Each step changes one key that is inert at that step, so the tables must never change.
    for key, value in reversed(resolve_paths(CHANGED_VALUES, tmp_path / "inputs").items()):
        if key in CONDITIONS and get_unmet_requirement(load_scenario(None, changed), key):
            try:
                load_scenario(None, changed | {key: value})
            except InputError:  # validation already rejects this key without its enabling key
                continue
            changed[key] = value
    assert sum(changed[key] != baseline.get(key) for key in changed) > 10
    # The carrier phase cancels only up to rounding, so that key has a test with a tolerance.
    changed.pop("channel.carrier_ghz", None)
    same_tables(simulate(baseline).path, simulate(changed).path)


@pytest.mark.parametrize("name", ["moving", "frozen", "stated-errors"])
def test_inert_carrier_frequency_changes_only_rounding(name, simulate):
    baseline = SMALL | CONTEXTS[name]
    changed = simulate(baseline | {"channel.carrier_ghz": CHANGED_VALUES["channel.carrier_ghz"]})
    assert "channel.carrier_ghz" in changed.info["inert_keys"]
    assert_frame_equal(simulate(baseline).devices, changed.devices, rtol=1e-9, atol=0)


def test_group_keys_use_the_values_of_their_group(simulate, same_tables):
    baseline = SMALL | {
        "devices.groups.mains": {"count": 2, "slowdown": 0.1},
        "devices.groups.solar": {"count": 2, "slowdown": 0.2, "battery_j": 1, "harvest_w": 0.1},
        "devices.groups.empty": {"count": 0},
    }
    inert = {
        "devices.slowdown": 5,
        "devices.harvest_w": 2,
        "devices.groups.mains.restart_fraction": 0.9,
        "devices.groups.empty.max_power_dbm": 0,
    }
    found = find_inert_keys(load_scenario(None, baseline | inert))
    assert found.keys() == inert.keys()
    assert found["devices.harvest_w"] == "devices.battery_j"
    assert found["devices.groups.empty.max_power_dbm"] == "devices.groups.empty.count > 0"
    same_tables(simulate(baseline).path, simulate(baseline | inert).path)
    scenario = load_scenario(None, baseline)
    assert get_unmet_requirement(scenario, "devices.restart_fraction") is None
    assert get_unmet_requirement(scenario, "devices.groups.empty.count") is None
    assert set(GroupConfig.model_fields) <= {key.removeprefix("devices.") for key in CONDITIONS}


def test_uplink_plugin_keeps_uplink_keys_and_aircomp_idealizations():
    scenario = load_scenario(None, {"uplink.scheme": "own:Scheme", "uplink.mse_target": 1})
    scenario = load_scenario(scenario, CONTEXTS["cells"])
    uplink_keys = [key for key in CONDITIONS if key.startswith("uplink.")]
    assert [key for key in uplink_keys if get_unmet_requirement(scenario, key)] == []
    peak_power = "a limit on mean transmit power, not on its peaks"
    assert peak_power in list_idealizations(scenario, netsim.Uplink())
    assert peak_power not in list_idealizations(scenario, netsim.Tdma())


def test_run_lists_only_inert_keys_that_differ_from_defaults(simulate):
    trace = simulate(SMALL | {"uplink.bits": 4, "uplink.allocation": "min-max"})
    expected = {"uplink.bits": 'uplink.scheme = "ofdma" or "tdma" or "sdma" or a plug-in'}
    assert json.loads((trace.path / "run.json").read_text())["inert_keys"] == expected
    assert find_inert_keys(load_scenario(trace.path / "scenario.toml")) == expected
    assert "No effect  uplink.bits (requires uplink.scheme" in format_summary(trace.info, "")
    assert "No effect" not in format_summary(simulate(SMALL).info, "")


def test_summary_advises_on_silent_network(simulate):
    info = simulate(SMALL).info
    assert "Silent" not in format_summary(info, "")
    assert "model.threshold" in format_summary(info | {"silent_rounds": 3}, "")


@pytest.mark.parametrize(
    ("text", "key", "enabling_key"),
    [
        ("grid.data.dirichlet_alpha = [0.1, 10]", "data.dirichlet_alpha", "data.partition"),
        ("[cases.a]\n[cases.b]\ndata.size_sigma = 2", "data.size_sigma", "data.partition"),
        ("grid.uplink = [{bits = 2}, {bits = 4}]", "uplink.bits", "uplink.scheme"),
        (
            'uplink.scheme = "tdma"\ngrid.uplink.beamformer_options.draws = [1, 2]',
            "uplink.beamformer_options.draws",
            "uplink.scheme",
        ),
        (
            "devices.groups.a.count = 2\ngrid.devices.groups.a.harvest_w = [1, 2]",
            "devices.groups.a.harvest_w",
            "devices.battery_j",
        ),
    ],
)
def test_study_rejects_key_that_is_inert_in_every_run(write, text, key, enabling_key):
    with pytest.raises(InputError, match=f"{key} is swept.* requires {enabling_key}"):
        load_study(write("study.toml", text))


@pytest.mark.parametrize(
    "text",
    [
        '[grid]\ndata.dirichlet_alpha = [0.1, 10]\ndata.partition = ["iid", "dirichlet"]',
        '[cases.a]\n[cases.b]\nuplink.scheme = "ideal"\nchannel.noise_dbm = -30',
        "[cases.a]\nuplink.bits = 4\n[cases.b]\nuplink.bits = 4\nrounds = 2",
        "[cases.a]\n[cases.b]\ndevices.groups.old = {count = 2, harvest_w = 1}",
        "uplink.bits = 4\ngrid.rounds = [1, 2]",
    ],
)
def test_study_accepts_key_that_is_constant_or_effective_in_some_run(write, text):
    assert len(load_study(write("study.toml", text)).runs) > 1


@pytest.mark.parametrize(
    "path",
    sorted((get_bundled_directory().parent / "analysis").glob("*.toml")),
    ids=lambda p: p.stem,
)
def test_shipped_study_sweeps_no_inert_key(path):
    assert load_study(path).runs
