"""The shipped studies: each script at its quick size, and each study file at its full size."""

import importlib
import re
import runpy
import sys
from pathlib import Path

import pandas as pd
import pytest

import netsim
from netsim.config.sweep_file import load_study

ROOT = Path(__file__).parents[1]
ANALYSIS = ROOT / "analysis"


@pytest.fixture
def run_script(tmp_path, monkeypatch, capsys):
    """Return a function that runs a script with --quick, checks its figure and returns stdout."""
    monkeypatch.syspath_prepend(ANALYSIS)

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, "--quick", "--out", str(tmp_path), *arguments])
        runpy.run_path(str(ANALYSIS / name), run_name="__main__")
        output = capsys.readouterr().out
        assert Path(output.splitlines()[-1].removeprefix("Figure: ")).stat().st_size > 10_000
        return output

    return run


def test_optimal_allocation_beats_every_fixed_one(run_script, tmp_path):
    run_script("allocation_front.py", "--jobs", "1", "--set", "scheduling.probe=true")
    rounds = netsim.load(tmp_path / "allocation_front-quick").rounds
    cost_j = rounds.energy_j + rounds.latency_s
    lowest_j = cost_j.groupby([rounds["uplink.scheme"], rounds.case]).min().unstack()
    assert (lowest_j.optimal < lowest_j.fixed).all()


def test_bounds_converge_to_optimum(run_script, tmp_path):
    output = run_script("bounds.py")
    table = pd.read_parquet(tmp_path / "bounds-quick.parquet")
    draws = table.groupby(["size", "draw"])
    assert draws.lower.diff().min() > -1e-9
    assert draws.upper.diff().max() < 1e-9
    assert draws[["lower", "upper"]].last().to_numpy() == pytest.approx(1, rel=3e-5)
    assert run_script("bounds.py", "--plot-only") == output


def test_noise_norm_matches_simulator_and_bnb_is_optimal(run_script, tmp_path):
    run_script("noise_norm.py")
    table = pd.read_parquet(tmp_path / "noise_norm-quick.parquet")
    values = table.pivot(index=["K", "N", "draw"], columns="method", values="value")
    assert (values.div(values["bnb"], axis=0) > 1 - 1e-5).all().all()

    overrides = {"rounds": 1, "seed": 2, "devices.count": 5, "channel.noise_dbm": -55}
    overrides |= {"training.enabled": False, "model.name": "resnet18", "data.dataset": "cifar10"}
    trace = netsim.run("circle_120m", tmp_path / "run", overrides | {"devices.battery_j": None})
    same_draw = table.query("K == 5 and draw == 1 and method == 'bnb'")
    norm = importlib.import_module("noise_norm").add_noise_norm(same_draw, -55).norm.item()
    expected = trace.info["parameters"] * trace.rounds.mse_predicted.item()
    assert norm**2 == pytest.approx(expected, rel=1e-4)


def test_accuracy_study_scales_mse_with_noise(run_script, tmp_path):
    run_script("accuracy.py", "digits", "--jobs", "1")
    rounds = netsim.load(tmp_path / "accuracy_digits-quick").rounds
    error = rounds.query("round == 1").groupby("channel.noise_dbm").mse_predicted.mean()
    assert error[-10] / error[-40] == pytest.approx(1000)

    runs = tmp_path / "accuracy_digits-quick" / "runs.parquet"
    pd.read_parquet(runs).assign(status="pending").to_parquet(runs)
    with pytest.raises(SystemExit, match="have not finished"):
        run_script("accuracy.py", "digits", "--plot-only")


def test_event_driven_hardware_saves_energy_only_for_spiking_model(run_script, tmp_path):
    run_script("spiking_vs_ann.py", "--jobs", "1")
    devices = netsim.load(tmp_path / "spiking_vs_ann-quick").devices
    energy = devices.groupby(["case", "devices.hardware"]).compute_j.sum()
    assert energy["ann", "neuromorphic"] == pytest.approx(energy["ann", "accelerator"])
    assert energy["spiking", "neuromorphic"] < energy["spiking", "accelerator"]


def test_front_study_finds_front_in_both_regimes(run_script):
    computing, radio = run_script("front.py", "--jobs", "1").split("The radio dominates")
    assert "True" in computing
    assert "True" in radio


def test_algorithm_study_reports_epsilon_only_with_privacy(run_script):
    output = run_script("algorithms.py", "--jobs", "1")
    rows = {line.split()[0]: line.split() for line in output.splitlines() if line.strip()}
    assert rows["fedavg"][-1] == rows["attacked-grouped"][-1] == "NaN"
    assert float(rows["device-noise"][-1]) > 0


def test_bundled_training_scenarios_run(run_script, tmp_path):
    run_script("training_curves.py")
    tuned = netsim.load(tmp_path / "cifar10_tuned-quick")
    assert tuned.info["parameters"] > 11e6 and tuned.designs.certified.all()
    assert tuned.devices.spike_rate.between(0.01, 0.5).all()


@pytest.mark.parametrize(
    ("command", "expected_row"),
    [
        ("sweep.py", r"\| \d+\.\d\d× \|$"),
        ("small_ann.py", r"\| netsim \| .* \d+\.\d\d× \|$"),
        ("scale.py", r"\| 100 \| 5 \| .* MB \|$"),
        ("beamforming.py", r"Rician 8, 20 \| 1 of 1 (?s:.*)Rician 4, 8 \| 1 \|.* 1 solved"),
        ("beamforming_joint.py", r"25 dB \| 1 of 1 (?s:.*)\| 0 of 1 (?s:.*)\| 4 \| continuous"),
    ],
)
def test_benchmark_prints_table(monkeypatch, capsys, command, expected_row):
    monkeypatch.syspath_prepend(ANALYSIS / "benchmarks")
    monkeypatch.setattr(sys, "argv", [command, "--quick"])
    runpy.run_path(str(ANALYSIS / "benchmarks" / command), run_name="__main__")
    assert re.search(expected_row, capsys.readouterr().out)


@pytest.mark.parametrize("path", sorted(ANALYSIS.glob("*.toml")), ids=lambda path: path.stem)
def test_study_files_are_valid_at_full_size(path):
    assert len(load_study(path).settings) > 1


def test_documented_sweep_has_stated_run_count(tmp_path):
    page = (ROOT / "docs" / "sweeps.md").read_text("utf-8")
    (tmp_path / "noise.toml").write_text(re.search(r"```toml\n(.*?)```", page, re.DOTALL)[1])
    (tmp_path / "my_ideas.py").write_text("def strongest(h): return h[0]")
    assert f"= {len(load_study(tmp_path / 'noise.toml').runs)} runs" in page
