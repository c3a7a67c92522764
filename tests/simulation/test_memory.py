"""Large runs either need little memory or are rejected, and the estimate bounds the real peak."""

import json
import re
import subprocess
import sys

import pytest

import netsim
from netsim.config import load_scenario
from netsim.errors import InputError
from netsim.simulation.check import check_scenario

WIDE_MLP = {"model.name": "mlp", "model.options.hidden": [16_384] * 8}
LARGE_IMAGES = {"model.name": "resnet18", "data.input_shape": [3, 224, 224]}
MANY_CHANNELS = {"devices.count": 1_000_000, "server.antennas": 64, "training.enabled": False}
SUBPROCESS_SOURCE = """
import json, re, sys, netsim
netsim.run(None, sys.argv[1], json.loads(sys.argv[2]))
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""
needs_procfs = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc/self/status")


def measure_peak_gb(directory, overrides):
    command = [sys.executable, "-c", SUBPROCESS_SOURCE, str(directory), json.dumps(overrides)]
    return int(subprocess.check_output(command)) * 1024 / 1e9


def get_estimate_gb(scenario, overrides):
    return float(
        re.search(r"about ([\d.]+) GB", check_scenario(load_scenario(scenario, overrides)))[1]
    )


@pytest.mark.parametrize(
    "overrides, cause",
    [
        (MANY_CHANNELS | {"scheduling.policy": "best-channel"}, "server.antennas"),
        (MANY_CHANNELS | {"devices.count": 100_000, "channel.fading": "block"}, "channel.fading"),
        ({"model.time_steps": 1000, "training.batch_size": 1024}, "model.time_steps"),
        (WIDE_MLP, "model.options"),
    ],
)
def test_oversized_run_is_rejected_with_estimate_and_keys(tmp_path, overrides, cause):
    overrides = overrides | {"training.device": "cpu"}
    with pytest.raises(InputError, match=rf"estimated [\d.,]+ GB.*{cause}"):
        netsim.run(None, tmp_path / "run", overrides)
    assert not (tmp_path / "run").exists()
    with pytest.raises(InputError, match=cause):
        check_scenario(load_scenario(None, overrides))


def test_oversized_plugin_model_is_rejected_during_construction(simulate, write):
    source = """
        from torch import nn
        def build(input_shape, classes):
            nn.Linear(2**15, 2**15)
            raise AssertionError("4 GB were initialized")
        """
    with pytest.raises(InputError, match=r"estimated [\d.]+ GB.*model.name"):
        simulate({"model.name": f"{write('wide.py', source)}:build"})


def test_limit_is_the_lower_of_the_key_and_physical_memory(simulate, monkeypatch):
    with pytest.raises(InputError, match=r"exceeds storage\.memory_limit_mb = 100"):
        simulate({"storage.memory_limit_mb": 100})
    overrides = {"model.time_steps": 1000, "training.batch_size": 1024, "training.device": "cpu"}
    overrides["storage.memory_limit_mb"] = 1e6
    monkeypatch.setattr("netsim.simulation.memory.get_physical_bytes", lambda: 1e12)
    assert get_estimate_gb(None, overrides) > 7
    monkeypatch.setattr("netsim.simulation.memory.get_physical_bytes", lambda: 4e9)
    with pytest.raises(InputError, match=r"exceeds this machine's 4\.0 GB"):
        get_estimate_gb(None, overrides)


@pytest.mark.parametrize(
    "scenario, overrides",
    [
        ("paper_cifar10", {"devices.count": 200, "uplink.scheme": "ideal"}),
        ("circle_120m", {"devices.count": 100_000, "scheduling.policy": "random", "rounds": 200}),
    ],
)
def test_benchmark_sizes_are_within_the_default_limit(scenario, overrides):
    assert get_estimate_gb(scenario, overrides) < 6


@needs_procfs
@pytest.mark.parametrize("overrides", [WIDE_MLP, LARGE_IMAGES | {"model.time_steps": 1000}])
def test_dry_run_allocates_no_weights_or_activations(tmp_path, overrides):
    overrides = overrides | {"training.enabled": False, "rounds": 1, "uplink.scheme": "tdma"}
    assert measure_peak_gb(tmp_path, overrides) < 0.6


@needs_procfs
@pytest.mark.parametrize(
    "overrides",
    [
        MANY_CHANNELS | {"devices.count": 100_000, "scheduling.policy": "best-channel"},
        {"devices.count": 1, "model.time_steps": 100, "training.batch_size": 256},
    ],
)
def test_estimate_bounds_the_measured_peak(tmp_path, overrides):
    overrides = overrides | {"rounds": 1, "uplink.scheme": "tdma"}
    overrides |= {"training.local_steps": 2, "training.device": "cpu"}
    peak_gb = measure_peak_gb(tmp_path, overrides)
    assert 0.9 * peak_gb <= get_estimate_gb(None, overrides) <= 2 * peak_gb
