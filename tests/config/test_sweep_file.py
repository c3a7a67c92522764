"""Study files: their expansion into runs, and the rejection of invalid ones."""

import subprocess
import sys

import numpy as np
import pytest

from netsim import InputError, load_scenario
from netsim.cli import main
from netsim.config.identity import compute_run_id
from netsim.config.sweep_file import MAX_RUNS, load_study

GRID_STUDY = """base = "circle_120m"
seeds = [1, 2]
[grid]
"channel.noise_dbm" = [-90, "none"]
"uplink.beamformer" = ["bnb", "sca"]
"""


@pytest.fixture
def write_study(tmp_path):
    def write(text):
        path = tmp_path / "étude 1.toml"
        path.write_bytes(text.encode())
        return path

    return write


def test_each_run_equals_separately_loaded_scenario(write_study):
    expected = [
        {"channel.noise_dbm": noise, "uplink.beamformer": method, "seed": seed}
        for noise in (-90, None)
        for method in ("bnb", "sca")
        for seed in (1, 2)
    ]
    runs = load_study(write_study(GRID_STUDY)).runs
    assert [run.setting.values | {"seed": run.seed} for run in runs] == expected
    expected_scenarios = [load_scenario("circle_120m", keys) for keys in expected]
    assert [run.setting.build_scenario(run.seed) for run in runs] == expected_scenarios
    assert [run.id for run in runs] == [compute_run_id(scenario) for scenario in expected_scenarios]
    assert len({run.id for run in runs}) == 8


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + GRID_STUDY.replace("\n", "\r\n"),
        GRID_STUDY.replace('"channel.noise_dbm"', "channel.noise_dbm"),
        GRID_STUDY.replace('"uplink.beamformer"', "[grid.uplink]\nbeamformer"),
        GRID_STUDY.replace("[1, 2]", "[1.0, 2.0]").replace("-90", "-90.0").replace("sca", "SCA"),
        GRID_STUDY.replace("[grid]\n", ""),
        GRID_STUDY.replace('"none"', '"None"'),
    ],
)
def test_equivalent_spellings_give_same_runs(write_study, text):
    def describe_runs(path):
        return [(run.id, run.seed, run.setting.values) for run in load_study(path).runs]

    assert describe_runs(write_study(text)) == describe_runs(write_study(GRID_STUDY))


def test_case_extends_grid_or_replaces_axis(write_study):
    loaded = load_study(
        write_study(
            """rounds = 4
            server.position_m = [0, 0, 5]
            grid."channel.noise_dbm" = [-90, -70]
            [cases.ideal]
            uplink.scheme = "ideal"
            channel.noise_dbm = "none"
            seeds = [7, 8]
            [cases.digital]
            uplink.scheme = "ofdma"
            [cases.digital.grid]
            uplink.bits = [2, 4]"""
        )
    )
    assert loaded.keys == ["channel.noise_dbm", "uplink.scheme", "uplink.bits"]
    assert [(r.setting.case, r.seed, *r.setting.values.values()) for r in loaded.runs] == [
        ("ideal", 7, None, "ideal", 8),
        ("ideal", 8, None, "ideal", 8),
        *(("digital", 1, noise, "ofdma", bits) for noise in (-90, -70) for bits in (2, 4)),
    ]
    scenarios = [setting.build_scenario() for setting in loaded.settings]
    assert {(s.rounds, s.server.position_m) for s in scenarios} == {(4, (0, 0, 5))}


def test_group_key_column_has_inherited_value(write_study):
    text = """devices.battery_j = 5
    [cases.own]
    devices.groups.old = {count = 2, battery_j = [1, "none"]}
    [cases.inherited]
    devices.groups.old.count = 2
    [cases.no_group]"""
    settings = load_study(write_study(text)).settings
    assert [setting.values["devices.groups.old.battery_j"] for setting in settings] == [
        1,
        None,
        5,
        None,
    ]


def test_table_values_vary_several_keys_together(write_study):
    loaded = load_study(write_study("grid.stop = [{time_s = 1, energy_j = 2}, {time_s = 3}]"))
    stops = [setting.values["stop"] for setting in loaded.settings]
    assert [(stop["time_s"], stop["energy_j"]) for stop in stops] == [(1, 2), (3, "none")]


def test_overrides_replace_grids_and_cases(write_study):
    path = write_study(GRID_STUDY + '[cases.a]\nrounds = 9\n[cases.b]\n"devices.count" = 3')
    changes = {"seeds": range(5, 6), "rounds": 2, "uplink.beamformer": "sdr"}
    loaded = load_study(path, changes | {"channel.noise_dbm": np.array([-3, -2, -1])})
    scenarios = [run.setting.build_scenario(run.seed) for run in loaded.runs]
    assert {(s.seed, s.rounds, s.uplink.beamformer) for s in scenarios} == {(5, 2, "sdr")}
    assert [s.channel.noise_dbm for s in scenarios] == [-3, -2, -1] * 2


def test_paths_resolve_from_study_or_working_directory(write_study, tmp_path, monkeypatch):
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    (tmp_path / "base.toml").write_text("rounds = 3")
    (tmp_path / "mine.py").write_text("def f(h): return h[0]")
    (tmp_path / "elsewhere" / "mine.py").write_text("def f(h): return h[1]")
    path = write_study('base = "base.toml"\ngrid."uplink.beamformer" = ["mine.py:f"]')
    (run,) = load_study(path).runs
    assert run.setting.values == {"uplink.beamformer": "mine.py:f"}
    assert run.setting.build_scenario().rounds == 3
    (other,) = load_study(path, {"uplink.beamformer": "mine.py:f"}).runs
    assert other.setting.values == {"uplink.beamformer": "elsewhere/mine.py:f"}
    assert other.id != run.id


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ('grid."channel.noise" = [1]', "Did you mean 'channel.noise_dbm'"),
        ('grid."chanel.noise_dbm" = [1]', "chanel is not a key"),
        ('grid."uplink.scheme" = ["ofdma", "tmda"]', "Did you mean 'tdma'"),
        ('grid."channel.noise_dbm" = [-90, nan]', "channel.noise_dbm = nan"),
        ('grid."channel.noise_dbm" = []', "grid.channel.noise_dbm has no values"),
        ('grid."channel.noise_dbm" = [-90, -90.0]', "same value twice: -90 and -90.0"),
        ('grid."uplink.beamformer" = ["bnb", "BNB"]', "same value twice"),
        ('[grid]\n"model.leak" = [0.5]\nmodel.leak = [0.6]', "grid.model.leak is given twice"),
        ("rounds = 3\ngrid.rounds = [4]", "grid.rounds is given twice"),
        ("grid = [1]", "grid must be a table"),
        ("grid.seed = [1, 2]", "write seeds = "),
        ("[grid]\nrounds = [1]\nseeds = [1, 2]", "above the first table"),
        ("[cases.a]\nseed = 2", "cases.a.seed"),
        ("seeds = [1]\nseed = 2", "seed and seeds"),
        ("seeds = [1, 2, 1]", "seeds has 1 twice"),
        ("seeds = []", "seeds must have"),
        ("seeds = 5", "seeds must be a list"),
        ("seeds = [-1]", "seed = -1"),
        ("seeds = [1]\n[gird]\nrounds = [1]", "Did you mean 'grid'"),
        ('seeds = [1]\nextends = "circle_120m"', "base"),
        ('base = "circle_12"', "base: "),
        ("base = 3", "base must be"),
        ("[[cases]]\nrounds = 1", "cases must be named tables"),
        ("[cases.a]\nround = 1", "cases.a.round is not a key"),
        ("rounds = 3", "not a study"),
        ("", "not a study"),
        ("seeds = [1", "not valid TOML"),
        ('grid."uplink.beamformer" = ["gone.py:f"]', "uplink.beamformer: there is no file"),
        ('grid."devices.frequency_ghz" = [1, 50]', "devices.frequency_ghz is 50"),
        (
            "[grid]\nuplink.bandwidth_mhz = [20, 5]\nuplink.resource_blocks = [1, 40]",
            "(with uplink.bandwidth_mhz = 5, uplink.resource_blocks = 40)",
        ),
        (
            "[grid]\n" + "".join(f"model.options.k{n} = {list(range(100))}\n" for n in range(9)),
            f"{100**9:,} runs, and the limit is {MAX_RUNS:,}",
        ),
    ],
)
def test_invalid_study_exits_2_and_writes_nothing(write_study, capsys, text, expected_message):
    path = write_study(text)
    assert main(["sweep", str(path), "--out", str(path.parent / "out")]) == 2
    message = capsys.readouterr().err
    assert str(path) in message
    assert expected_message in message
    assert not (path.parent / "out").exists()


def test_missing_study_error_names_file(tmp_path):
    with pytest.raises(InputError, match=r"gone\.toml"):
        load_study(tmp_path / "gone.toml")


@pytest.mark.parametrize("jobs", ["0", "-1", "5000"])
def test_invalid_job_count_is_rejected(write_study, capsys, jobs):
    assert main(["sweep", str(write_study(GRID_STUDY)), f"--jobs={jobs}"]) == 2
    assert "--jobs must be" in capsys.readouterr().err


def test_invalid_study_is_rejected_without_heavy_imports(write_study):
    path = write_study('grid."uplink.bits" = [8, 99]')
    code = (
        f"import sys, netsim.cli; assert netsim.cli.main(['sweep', {str(path)!r}]) == 2;"
        "assert not {'torch', 'pandas', 'numba', 'distributed'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
