import copy
import re
from pathlib import Path

import numpy as np
import pytest

from netsim import InputError, load_scenario
from netsim.config.dotted import locate_value
from netsim.config.identity import compute_run_id, list_input_files
from netsim.config.loading import get_bundled_directory, parse_assignment, to_table, to_toml
from netsim.config.profiles import load_group_profiles


def test_extends_merges_and_resolves_paths_per_file(write, tmp_path):
    write("base/a.toml", 'seed = 3\n[devices]\ncount = 5\nbattery_j = 9\nhardware = "chip.toml"')
    child = write("b.toml", 'extends = "base/a.toml"\n[devices]\nbattery_j = "none"\nradius_m = 2')
    scenario = load_scenario(child, {"devices.count": np.int64(7)})
    devices = scenario.devices
    assert (scenario.seed, devices.count, devices.battery_j, devices.radius_m) == (3, 7, None, 2)
    assert devices.hardware == str(tmp_path / "base" / "chip.toml")


def test_groups_inherit_unset_keys():
    groups = {"a": {"count": 2, "battery_j": None}, "b": {"count": 3, "speed_mps": 4}}
    scenario = load_scenario("circle_120m", {"devices.groups": groups})
    changed = load_scenario(scenario, {"devices.battery_j": 7})
    actual = [
        (name, count, group.battery_j, group.speed_mps)
        for name, count, group in changed.devices.list_groups()
    ]
    assert actual == [("a", 2, None, 1), ("b", 3, 7, 4), ("default", 15, 7, 1)]
    assert load_scenario(None, {"devices.groups": groups}).devices.count == 5
    assert list(load_scenario(scenario, {"devices.groups.a": "none"}).devices.groups) == ["b"]


@pytest.mark.parametrize(
    "file", sorted(get_bundled_directory().glob("*.toml")), ids=lambda path: path.stem
)
def test_bundled_scenario_round_trips_through_toml(file, write):
    scenario = load_scenario(file.stem)
    assert load_scenario(write("resolved.toml", to_toml(scenario))) == scenario


def test_loader_accepts_bom_crlf_and_mixed_case(tmp_path):
    text = "\ufeff# café\r\n[devices]\r\ncount = 20.0\r\n\r\n"
    text += '[uplink]\r\nscheme = " AirComp"\r\nbeamformer = "SDR_SCA"'
    (path := tmp_path / "mon scénario.toml").write_bytes(text.encode())
    assert load_scenario(path) == load_scenario(None, {"uplink.beamformer": "sdr-sca"})


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("a=-80", -80),
        ("a = 1e3", 1000),
        ("a=sdr", "sdr"),
        ("a=[1, 2]", [1, 2]),
        ("a=f.py:g=", "f.py:g="),
    ],
)
def test_parse_assignment_accepts_toml_or_unquoted_string(text, value):
    assert parse_assignment(text) == ("a", value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[devices]\ncont = 3", "devices.cont is not a key. Did you mean 'devices.count'?"),
        ("[uplink]\nnoise_dbm = 3", "Did you mean 'channel.noise_dbm'?"),
        ("[scheduling]\ndeadline = 3", "Did you mean 'scheduling.deadline_s'?"),
        (
            "[devices.groups.a]\ncount = 1\nbatery_j = 3",
            "Did you mean 'devices.groups.a.battery_j'?",
        ),
        ("uplink.scheme = 'ofdm'", "Did you mean 'ofdma'?"),
        ("devices.count = 2.5", "devices.count = 2.5: it should be a valid integer"),
        ("devices.count = true", "devices.count: expected a number or a string, not a boolean"),
        ("channel.noise_dbm = nan", "channel.noise_dbm = nan: it should be a finite number"),
        ("devices.count = 2_000_000", "less than or equal to 1000000"),
        ("rounds = 0", "rounds = 0: it should be greater than or equal to 1"),
        ("devices.count = 1e6\nserver.antennas = 1024", "devices.count × server.antennas exceeds"),
        ("server.position_m = [1, 2]", "server.position_m has too few values"),
        ("uplink.resource_blocks = 52", "resource_blocks is 52, but uplink.bandwidth_mhz = 20"),
        ("devices.count = 2\ndevices.groups.a.count = 3", "hold 3 devices; devices.count is 2"),
        ("uplink.select_by_mse = true", "requires uplink.mse_target"),
        ("aggregation = {mode = 'buffered', buffer_size = 21}", "limit the concurrency to 20"),
        ("backhaul.links.a.between = ['main', 'clod']", "Did you mean 'cloud'?"),
        ("extends = 'bad.toml'", "extends has a cycle"),
        ("extends = 'circle_12m'", "Did you mean 'circle_120m'?"),
        ("uplink.beamformer_options.gap = 0.1", "see uplink.beamformer, uplink.gap"),
        ("channel.options.rician_k = 0", "channel.options requires a plug-in"),
        ("", "the file is empty"),
        ("scheduling.round_deadline_s = 1\naggregation.mode = 'periodic'", '= "synchronous"'),
        ("aggregation.transforms = ['clip']", "'clip' is not one of"),
        ("aggregation.transforms = [3]", "aggregation.transforms = 3"),
        (
            "[aggregation]\ntransforms = ['own:Clip']\ntransform_options.clip.norm = 1",
            "transform_options.clip matches none of aggregation.transforms, ['Clip']",
        ),
        ("seed = ", "not valid TOML"),
    ],
)
def test_error_names_file_key_and_cause(write, text, message):
    with pytest.raises(InputError, match=re.escape(message)) as caught:
        load_scenario(write("bad.toml", text))
    assert "bad.toml" in str(caught.value)


def test_error_in_inherited_file_names_that_file(write):
    write("parent.toml", "devices.count = -1")
    with pytest.raises(InputError, match=r"parent\.toml: devices\.count"):
        load_scenario(write("child.toml", 'extends = "parent.toml"\ndevices.radius_m = 3'))


def test_invalid_hardware_profile_is_rejected(write):
    chip = write("chip.toml", "nominal_ghz = 1\nmacs_per_cycle = 1\nmac_j = 1")
    with pytest.raises(InputError, match=r"chip\.toml: mac_j is not a key. Did you mean 'mac_pj'"):
        load_group_profiles(load_scenario(None, {"devices.hardware": chip}).devices)
    slow = {"devices.hardware": "microcontroller", "devices.frequency_ghz": 1}
    with pytest.raises(InputError, match=r"frequency_ghz is 1, but microcontroller runs at"):
        load_group_profiles(load_scenario(None, slow).devices)


def test_run_id_depends_on_config_and_file_contents(write):
    def compute_id(name, text, seed=1):
        return compute_run_id(
            load_scenario(None, {"devices.positions_file": Path(write(name, text)), "seed": seed})
        )

    assert compute_id("a.csv", "1") == compute_id("b.csv", "1")
    assert (
        len({compute_id("a.csv", "1"), compute_id("a.csv", "22"), compute_id("a.csv", "1", 2)}) == 3
    )


def test_dict_scenario_equals_file_with_same_contents(write, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = 'extends = "stragglers"\n"channel.noise_dbm" = -70\n'
    text += '[devices]\nbattery_j = "none"\npositions_file = "positions.csv"'
    source = {
        "extends": "stragglers",
        "channel.noise_dbm": np.float64(-70),
        "devices": {"battery_j": None, "positions_file": Path("positions.csv")},
    }
    original = copy.deepcopy(source)
    assert load_scenario(source) == load_scenario(write("same.toml", text))
    assert source == original
    assert load_scenario({}) == load_scenario()


def test_defaults_are_the_lowest_layer():
    defaults = {"rounds": 7, "seed": 9, "uplink.power_control": "threshold", "downlink.bits": 4}
    scenario = load_scenario({"rounds": 3}, {"downlink.bits": 8}, defaults=defaults)
    assert (scenario.rounds, scenario.seed, scenario.downlink.bits) == (3, 9, 8)
    assert scenario.uplink.power_control == "threshold"


def test_transform_files_are_resolved_and_hashed(write, tmp_path):
    def load_with_transform(directory, source):
        write(f"{directory}/own.py", source)
        text = '[aggregation]\ntransforms = ["own.py:Clip"]\ntransform_options.Clip.norm = 2'
        return load_scenario(write(f"{directory}/scenario.toml", text))

    scenario = load_with_transform("a", "Clip = 1")
    (name,) = scenario.aggregation.transforms
    assert name == f"{tmp_path / 'a' / 'own.py'}:Clip"
    assert scenario.aggregation.get_transform_options(name) == {"norm": 2}
    (key,) = list_input_files(scenario)
    container, index = locate_value(to_table(scenario), key)
    assert container[index] == name
    assert compute_run_id(scenario) == compute_run_id(load_with_transform("b", "Clip = 1"))
    assert compute_run_id(scenario) != compute_run_id(load_with_transform("c", "Clip = 2"))
