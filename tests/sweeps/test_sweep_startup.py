"""The work that a sweep does before its first run, measured in calls."""

import itertools

import pytest

import netsim
from netsim.config import loading
from netsim.config.identity import compute_run_id
from netsim.config.sweep_file import load_study
from netsim.sweeps.messages import JobResult
from netsim.sweeps.pool import LocalExecutor
from netsim.sweeps.preflight import select_preflight_runs


@pytest.fixture
def write_grid(write):
    def write_study(axes, header=""):
        lines = "".join(f'"{key}" = {list(values)}\n' for key, values in axes.items())
        return write("study.toml", f'base = "circle_120m"\n{header}\n[grid]\n{lines}')

    return write_study


def get_preflight_values(path):
    runs = select_preflight_runs(load_study(path).runs)
    return [tuple(run.setting.values.values()) for run in runs]


def test_first_run_follows_constant_setup_work(write_grid, tmp_path, monkeypatch):
    path = write_grid({"channel.noise_dbm": range(-90, -60), "devices.count": range(1, 31)})
    file_reads, checked_runs = [], []
    read_toml = loading.read_toml

    def record_read(file):
        file_reads.append(file)
        return read_toml(file)

    def execute_runs(self, runs, setup_only=False):
        if not setup_only:
            raise KeyboardInterrupt
        checked_runs.extend(runs)
        return [(run, JobResult(status="finished")) for run in runs]

    monkeypatch.setattr(loading, "read_toml", record_read)
    monkeypatch.setattr(LocalExecutor, "execute_runs", execute_runs)
    with pytest.raises(KeyboardInterrupt):
        netsim.sweep(path, tmp_path / "out")
    assert sum(file.stem == "circle_120m" for file in file_reads) == 1
    assert 2 <= len(checked_runs) <= 4


def test_planning_shows_progress_before_it_finds_a_late_fault(write_grid, capsys):
    path = write_grid({"uplink.bandwidth_mhz": [20, 5], "uplink.resource_blocks": [1, 40]})
    with pytest.raises(netsim.InputError, match="resource_blocks is 40"):
        netsim.sweep(path, progress=True)
    assert "planning" in capsys.readouterr().err


def test_preflight_combines_integer_extremes_with_every_choice(write_grid):
    axes = {
        "devices.count": [5, 90, 2, 40],
        "data.samples_per_device": [10, 30, 20],
        "model.name": ["mlp", "convnet"],
    }
    actual = get_preflight_values(write_grid(axes, "seeds = [1, 2]"))
    assert set(actual) >= set(itertools.product([2, 90], [10, 30], ["mlp", "convnet"]))
    assert len(actual) <= 12


def test_preflight_has_every_combination_of_options_in_a_section(write_grid):
    axes = {"model.options.a": range(4), "model.options.b": [0.1, 0.2, 0.3]}
    path = write_grid(axes | {"channel.noise_dbm": range(-90, -80)})
    actual = get_preflight_values(path)
    assert {values[:2] for values in actual} == set(itertools.product(*axes.values()))
    assert len(actual) <= 14


def test_fault_in_one_corner_is_found_before_any_run(write_grid, tmp_path):
    axes = {"devices.count": [2, 40, 3], "data.samples_per_device": [2, 100, 3]}
    with pytest.raises(netsim.InputError, match="40 devices with 100"):
        netsim.sweep(write_grid(axes), tmp_path / "out", jobs=1)
    assert not (tmp_path / "out" / "runs").exists()


def test_cached_sections_give_the_scenarios_and_ids_of_separate_loads(write, write_grid):
    plugin = write("own.py", "def pick(h): return h[0]")
    fixed = {"devices.groups.a.count": 2, "cells.b.position_m": [1, 2, 3], "data.cache": "/cache"}
    header = "".join(f"{key} = {value!r}\n" for key, value in fixed.items()) + "seeds = [3, 4]"
    axes = {
        "devices.groups.a.battery_j": [1, "none"],
        "uplink.beamformer": ["sca", f"{plugin}:pick"],
        "devices.count": [3, 4],
        "rounds": [1, 2],
    }
    expected = [
        netsim.load_scenario("circle_120m", fixed | dict(zip([*axes, "seed"], point, strict=True)))
        for point in itertools.product(*axes.values(), [3, 4])
    ]
    runs = load_study(write_grid(axes, header)).runs
    assert [run.setting.build_scenario(run.seed) for run in runs] == expected
    assert [run.id for run in runs] == [compute_run_id(scenario) for scenario in expected]
