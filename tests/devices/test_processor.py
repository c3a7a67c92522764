"""The processor's cost model against closed forms, grid search and published figures."""

from dataclasses import astuple

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from netsim.config.devices import PROFILES, HardwareProfile
from netsim.config.profiles import load_profile
from netsim.core.records import Operations, Work
from netsim.devices.processor import (
    compute_demand,
    compute_duration_s,
    compute_energy_j,
    find_least_energy_clock,
    select_operations,
)
from netsim.errors import InputError

COUNTS = (8e9, 0, 1e8, 1e9)
MINIMAL_PROFILE = "nominal_ghz = 2\nmacs_per_cycle = 1\nmac_pj = 1\n"


def test_ideal_dvfs_follows_the_kappa_law_at_every_clock():
    profile, clocks_ghz = load_profile("ideal-dvfs"), np.linspace(0.1, 3, 30)
    demand, cycles = compute_demand(profile, COUNTS), 8e9 / 32 + 1e8 / 8
    assert compute_duration_s(demand, clocks_ghz) == pytest.approx(cycles / clocks_ghz / 1e9)
    expected_j = 4e-28 * cycles * (clocks_ghz * 1e9) ** 2
    assert compute_energy_j(profile, demand, clocks_ghz) == pytest.approx(expected_j)


def test_event_driven_profile_uses_event_driven_counts():
    profile = load_profile("neuromorphic")
    work = Work(Operations(*COUNTS), Operations(2e9, 1e9, 1e8, 5e8), 0.2)
    demand = compute_demand(profile, astuple(select_operations(profile, work)))
    assert compute_duration_s(demand, 1) == pytest.approx(3.1e9 / 64e9)
    expected_j = 9.2e-3 + 0.9e-3 + 0.55e-3 + 0.625e-3 + 0.02 * 3.1 / 64
    assert compute_energy_j(profile, demand, 1) == pytest.approx(expected_j)


@pytest.mark.parametrize(
    "clock_ghz, voltage_v", [(0.408, 0.675), (1, 0.675), (1.2, 0.675), (2.016, 0.925), (2.4, 1)]
)
def test_mobile_cpu_matches_linux_power_model(clock_ghz, voltage_v):
    profile = load_profile("mobile-cpu")
    demand = compute_demand(profile, (32 * clock_ghz * 1e9, 0, 0, 0))  # one second on four cores
    expected_w = 4 * 416e-6 * (clock_ghz * 1e3) * voltage_v**2 + profile.static_power_w
    assert compute_energy_j(profile, demand, clock_ghz) == pytest.approx(expected_w, rel=1e-3)


def test_mobile_gpu_matches_published_epoch_time(simulate):
    overrides = {"devices.hardware": "mobile-gpu", "devices.count": 1, "rounds": 1}
    overrides |= {
        "model.name": "resnet18",
        "model.spiking": False,
        "data.input_shape": [3, 224, 224],
    }
    overrides |= {
        "data.samples_per_device": 5000,
        "training.local_epochs": 1,
        "training.batch_size": 8,
    }
    (device,) = simulate(overrides).devices.itertuples()
    assert 7 * 60 < device.compute_s < 8 * 60
    assert device.compute_j / device.compute_s < 10


@pytest.mark.parametrize("name", PROFILES)
def test_memory_energy_is_independent_of_clock(name):
    profile = load_profile(name)
    energy_j = compute_energy_j(
        profile, compute_demand(profile, (0, 0, 0, 1e12)), profile.range_ghz
    )
    assert energy_j == pytest.approx([profile.memory_pj_per_byte] * 2)
    assert profile.source and profile.voltage_curve


def test_profile_without_curve_has_a_minimum_voltage(write):
    profile = load_profile(write("chip.toml", MINIMAL_PROFILE))
    energy_j = compute_energy_j(profile, compute_demand(profile, (1e12, 0, 0, 0)), [0.2, 1, 2])
    assert energy_j == pytest.approx([0.675**2, 0.675**2, 1])


@pytest.mark.parametrize(
    "curve, message",
    [
        ("[[2, 1], [1, 1]]", "increasing clocks"),
        ("[[1, 1], [2, 0.9]]", "non-decreasing voltages"),
        ("[[1, 1]]", "below max_ghz = 2"),
        ("[[2, 0]]", "0 V"),
        ("[[2, -1]]", "voltage_curve"),
        ("[[2, true]]", "voltage_curve"),
        ("[2, 1]", "voltage_curve"),
        ("[]", "voltage_curve"),
    ],
)
def test_invalid_voltage_curve_is_rejected(write, curve, message):
    with pytest.raises(InputError, match=message):
        load_profile(write("chip.toml", f"{MINIMAL_PROFILE}voltage_curve = {curve}"))


@given(
    st.lists(st.tuples(st.floats(0.05, 1), st.floats(0, 0.5)), min_size=1, max_size=5),
    st.floats(0, 2),
    st.sampled_from([0, 1, 10, 100]),
)
def test_least_energy_clock_matches_grid_search(increments, static_power_w, mac_pj):
    curve = np.cumsum(increments, axis=0) + np.array([0.1, 0.5])
    max_ghz = curve[-1, 0]
    profile = HardwareProfile(
        nominal_ghz=max_ghz,
        voltage_curve=curve.tolist(),
        macs_per_cycle=8,
        mac_pj=mac_pj,
        static_power_w=static_power_w,
    )
    limits_s = np.array([np.inf, 10, 3, 1.5, 1.01]) / max_ghz
    demand = compute_demand(profile, (8e9, 0, 0, 0))
    actual_ghz = find_least_energy_clock(profile, demand, limits_s)
    assert (compute_duration_s(demand, actual_ghz) <= limits_s * (1 + 1e-12)).all()
    grid_ghz = np.linspace(np.maximum(1 / limits_s, max_ghz / 10), max_ghz, 2000)
    expected_j = compute_energy_j(profile, demand, grid_ghz).min(axis=0)
    assert (compute_energy_j(profile, demand, actual_ghz) <= expected_j + 1e-12).all()


def test_least_energy_clock_stays_in_range():
    profile = load_profile("ideal-dvfs")
    demand = compute_demand(profile, (32e9, 0, 0, 0), slowdown_factor=1.5)
    actual_ghz = find_least_energy_clock(profile, demand, [1e3, 3, 1e-3, 0, -1])
    assert actual_ghz == pytest.approx([0.1, 0.5, 3, 3, 3])


def test_deadline_clock_stops_at_minimum_voltage(simulate):
    overrides = {"scheduling.deadline_s": 10, "rounds": 1}
    deadline, slow = (
        simulate(overrides | {"devices.frequency_ghz": clock}).devices
        for clock in ("deadline", 0.4)
    )
    assert (deadline.frequency_ghz == 1.2).all()
    assert (deadline.compute_j < slow.compute_j).all()
