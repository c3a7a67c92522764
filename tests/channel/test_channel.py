import numpy as np
import pytest
from scipy import special, stats

import netsim
from netsim.channel.path_gain import sample_shadowing
from netsim.channel.placement import build_mobility
from netsim.config.radio import UplinkConfig
from netsim.core.rng import draw_uniform
from netsim.link.grid import Grid
from netsim.link.radio import Radio


def create_channels(overrides, time_s=0.0, round_number=1):
    scenario = netsim.load_scenario(None, overrides)
    motion, power_w = (
        build_mobility(scenario).advance_to(time_s),
        np.full(scenario.devices.count, 10**-0.7),
    )
    return Radio(scenario).create_channels(round_number, time_s, motion, power_w)


def test_gain_at_center_follows_power_law():
    gain_db = create_channels({"devices.radius_m": 0}).gain_db
    assert gain_db == pytest.approx(-30 - 15 * np.log10(120**2 + 20**2 + 20**2))
    assert gain_db[0] == pytest.approx(-92.7, abs=0.05)


def test_gain_is_capped_at_zero_distance():
    channels = create_channels({"devices.radius_m": 0, "devices.center_m": [0, 0, 20]})
    assert (channels.gain_db == -30).all()
    assert np.isfinite(channels.true(np.arange(3), 0.0)).all()


@pytest.mark.parametrize("fading", ["round", "block"])
@pytest.mark.parametrize("beta", [0, 3, 10])
def test_fading_follows_rice_distribution(fading, beta):
    overrides = {"devices.count": 4000, "channel.rician_k": beta, "channel.fading": fading}
    channels = create_channels(overrides | {"server.antennas": 2})
    amplitude = np.abs(channels.true(np.arange(4000), 0.0)[0, 0, :, 1]) / 10 ** (
        channels.gain_db / 20
    )
    rice = stats.rice(np.sqrt(2 * beta), scale=np.sqrt(0.5 / (1 + beta)))
    other_rice = stats.rice(np.sqrt(4 * beta + 4), scale=np.sqrt(0.5 / (3 + 2 * beta)))
    assert stats.kstest(amplitude, rice.cdf).pvalue > 0.01
    assert stats.kstest(amplitude, other_rice.cdf).pvalue < 0.05


def test_antenna_covariance_matches_steering_vector():
    h = netsim.draw_channels(None, 3000, {"devices.count": 1, "devices.radius_m": 0})[:, 0]
    distance_m = np.sqrt(120**2 + 20**2 + 20**2)
    steering = np.exp(1j * np.pi * np.arange(8) * 20 / distance_m)
    covariance = np.mean(h[:, 1:] * h[:, :1].conj(), axis=0) / (1e-3 * distance_m**-3)
    assert covariance == pytest.approx(0.75 * steering[1:], abs=0.04)


def test_fading_is_independent_of_device_count():
    small_population, large_population = (
        create_channels({"devices.count": count}, round_number=7) for count in (5, 50)
    )
    assert np.array_equal(
        small_population.true(np.array([3]), 0.0)[0, 0, 0],
        large_population.true(np.arange(50), 0.0)[0, 0, 3],
    )


def test_draw_channels_matches_rounds_and_frozen_fading_is_constant():
    device_ids = np.arange(20)
    draws = netsim.draw_channels(None, 3)
    assert draws.shape == (3, 20, 8)
    assert np.array_equal(draws[2], create_channels({}, round_number=3).true(device_ids, 0.0)[0, 0])
    assert not np.allclose(draws[1] / draws[2], 1)
    frozen = [
        create_channels({"channel.fading": "frozen"}, 5.0 * n, n).true(device_ids, 9.0)
        for n in (1, 2)
    ]
    assert np.array_equal(*frozen)


def test_block_fading_has_bessel_autocorrelation():
    overrides = {"devices.count": 600, "devices.speed_mps": 3, "channel.rician_k": 0}
    channels = create_channels(overrides | {"channel.fading": "block", "channel.coherence_rbs": 26})
    lags_s = np.linspace(0, 0.06, 13)
    h = channels.true(np.arange(600), lags_s) / 10 ** (channels.gain_db[:, None] / 20)
    correlation = np.mean(h[:, 0] * h[0, 0].conj(), axis=(1, 2))
    assert correlation == pytest.approx(
        special.j0(2 * np.pi * 3 * 3.5e9 / 299792458 * lags_s), abs=0.05
    )
    assert abs(np.mean(h[0, 0] * h[0, 1].conj())) < 0.05


def test_block_fading_is_continuous_across_rounds():
    overrides = {"devices.speed_mps": 1, "channel.fading": "block", "channel.rician_k": 0}
    early, late = create_channels(overrides, 0.0, 1), create_channels(overrides, 0.7, 9)
    fading = [
        channels.true(np.arange(20), 1.0) / 10 ** (channels.gain_db[:, None] / 20)
        for channels in (early, late)
    ]
    assert fading[0] == pytest.approx(fading[1])


def test_estimation_error_matches_pilot_snr():
    overrides = {"devices.count": 500, "channel.csi": "estimated", "control.pilot_noise_dbm": -50}
    channels, device_ids = create_channels(overrides), np.arange(500)
    error = channels.estimate(device_ids, 0.0) - channels.true(device_ids, 0.0)
    assert np.mean(np.abs(error) ** 2) / (1e-8 / (10**-0.7 * 51 * 144)) == pytest.approx(
        1, rel=0.05
    )
    channels = create_channels(overrides | {"channel.estimate_error_db": -10})
    error = channels.estimate(device_ids, 0.0) - channels.true(device_ids, 0.0)
    assert np.mean(np.abs(error) ** 2 / 10 ** (channels.gain_db[:, None] / 10)) == pytest.approx(
        0.1, rel=0.05
    )


def test_shadowing_is_normal_with_exponential_correlation():
    points_m = np.array([[0, 0, 0], [5, 0, 0], [0, 20, 0], [36, 48, 0]]) + 1000.0
    fields = np.array([sample_shadowing(seed, 0, points_m, 20.0) for seed in range(3000)])
    assert stats.kstest(fields[:, 0], "norm").pvalue > 0.01
    assert fields[:, 0] @ fields / 3000 == pytest.approx(
        np.exp(-np.array([0, 5, 20, 60]) / 20), abs=0.06
    )


def test_shadowing_has_configured_standard_deviation():
    overrides = {"devices.count": 3000, "devices.radius_m": 5000}
    shadow_db = (
        create_channels(overrides | {"channel.shadowing_db": 8}).gain_db
        - create_channels(overrides).gain_db
    )
    assert shadow_db.std() == pytest.approx(8, rel=0.08)


@pytest.mark.parametrize(
    ("mhz", "khz", "expected_rb_count"),
    [(20, 15, 106), (45, 15, 242), (20, 30, 51), (100, 30, 273), (1, 15, 5)],
)
def test_bandwidth_determines_resource_block_count(mhz, khz, expected_rb_count):
    scenario = netsim.load_scenario(
        None, {"uplink.bandwidth_mhz": mhz, "uplink.subcarrier_spacing_khz": khz}
    )
    grid = Grid.from_scenario(scenario, None)
    assert (grid.rbs, grid.slot_s) == (expected_rb_count, {15: 1e-3, 30: 5e-4}[khz])
    assert grid.noise_w / (10**-19.9 * expected_rb_count * 12 * khz * 1e3) == pytest.approx(1)


def test_keyed_draws_are_uniform_and_independent():
    draws = draw_uniform(1, "test", np.arange(200)[:, None], np.arange(200))
    assert stats.kstest(draws.ravel(), "uniform").pvalue > 0.01
    others = (draws.T, np.roll(draws, 1, 0), np.roll(draws, 1, 1))
    assert all(abs(np.corrcoef(draws.ravel(), other.ravel())[0, 1]) < 0.025 for other in others)
    assert draw_uniform(1, "test", 2, 3) != draw_uniform(1, "test", 2, 3, 0)


@pytest.mark.parametrize("khz", [15, 30, 60, 120])
def test_resource_block_count_is_monotonic_in_bandwidth(khz):
    bandwidths_mhz = np.arange(2, 420, 0.5)
    rb_counts = [
        UplinkConfig(bandwidth_mhz=mhz, subcarrier_spacing_khz=khz).count_resource_blocks(3.5)
        for mhz in bandwidths_mhz
    ]
    assert rb_counts == sorted(rb_counts)
    assert (np.array(rb_counts) * 12 * khz < bandwidths_mhz * 1e3).all()
