"""TR 38.901 against the standard's formulas, its calibration, and Sionna's own coefficients."""

import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import netsim
from netsim.channel import sionna_links, tr38901
from netsim.channel.placement import build_mobility
from netsim.link.radio import Radio

BLOCKS = {"channel.fading": "block", "channel.coherence_rbs": 17, "devices.speed_mps": 10}


def create_channels(changes):
    scenario = netsim.load_scenario(None, {"channel.model": "umi", **changes})
    motion = build_mobility(scenario).advance_to(0.0)
    return Radio(scenario).create_channels(1, 0.0, motion, np.ones(scenario.devices.count))


def get_drop(channels):
    paths = channels.build_paths(np.arange(len(channels.cell)), np.zeros(1))
    return next(channels.propagation.model.component.instance.iter_drops(paths))[1]


def compute_standard_loss_db(model, d, height):
    """Table 7.4.1-1 at 3.5 GHz, before the breakpoint: (loss, σ) with and without line of sight."""
    f, d = np.log10(3.5), np.hypot(d, height - 1.5)
    if model == "umi":
        return (32.4 + 21 * np.log10(d) + 20 * f, 4), (22.4 + 35.3 * np.log10(d) + 21.3 * f, 7.82)
    if model == "uma":
        return (28 + 22 * np.log10(d) + 20 * f, 4), (13.54 + 39.08 * np.log10(d) + 20 * f, 6)
    los = 20 * np.log10(40 * np.pi * d * 3.5 / 3) + 0.03 * 5**1.72 * np.log10(d)
    los += 0.002 * np.log10(5) * d - 0.044 * 5**1.72
    nlos = 161.04 - 7.1 * np.log10(20) + 7.5 * np.log10(5) + 20 * f
    nlos -= (24.37 - 3.7 * (5 / height) ** 2) * np.log10(height)
    nlos += (43.42 - 3.1 * np.log10(height)) * (np.log10(d) - 3)
    return (los, 4), (nlos - 3.2 * np.log10(11.75 * 1.5) ** 2 + 4.97, 8)


@pytest.mark.parametrize(
    ("model", "height_m", "distance_m", "los_probability"),
    [
        ("umi", 10, 50, 0.36 + 0.64 * np.exp(-50 / 36)),
        ("uma", 25, 90, 0.2 + 0.8 * np.exp(-90 / 63)),
        ("rma", 35, 700, np.exp(-0.69)),
    ],
)
def test_gain_follows_standard_formulas(model, height_m, distance_m, los_probability):
    changes = {"channel.model": model, "server.position_m": [0, 0, height_m], "devices.count": 256}
    channels = create_channels(
        changes | {"devices.center_m": [distance_m, 0, 0], "devices.radius_m": 0}
    )
    scenario, parameters = sionna_links.sample_large_scale(get_drop(channels))
    los_mask, shadowing_db = (
        scenario.los.numpy().ravel(),
        10 * parameters.sf.log10().numpy().ravel(),
    )
    assert los_mask.mean() == pytest.approx(los_probability, abs=0.1)
    expected = compute_standard_loss_db(model, distance_m, height_m)
    for mask, (loss_db, std_db) in zip((los_mask, ~los_mask), expected, strict=True):
        assert (shadowing_db - channels.gain_db)[mask] == pytest.approx(loss_db, abs=0.01)
        assert channels.gain_db[mask].std() == pytest.approx(std_db, rel=0.2)


def test_coupling_gain_matches_calibration():
    script = runpy.run_path(Path(__file__).parents[2] / "analysis" / "tr38901_calibration.py")
    actual = np.percentile(script["compute_coupling_gains_db"](500), script["PERCENTILES"])
    assert (np.abs(actual - script["PUBLISHED_DB"]) < [5, 2.5, 5]).all()  # sampling error at 500


def test_channel_equals_sionna_coefficients_in_time_and_frequency():
    from sionna.phy.channel import tr38901 as peer

    changes = {"devices.count": 12, "server.antennas": 2, "devices.center_m": [50, 0, 0]}
    channels = create_channels(BLOCKS | changes)
    drop, devices = get_drop(channels), np.arange(12)
    scenario, parameters = sionna_links.sample_large_scale(drop)
    generator = peer.RaysGenerator(scenario)
    generator.topology_updated_callback()
    rays, shape = generator(parameters), (256, 1, 1, -1, 20, 1)
    assert 0 < scenario.los[:12].sum() < 12
    ray_index = 1 + np.arange(rays.aoa[0].numel())
    phase = tr38901.draw_uniform(1, "ray phase", 0, 0, np.arange(256)[:, None], ray_index)
    rays.phases = torch.tensor(2 * np.pi * phase).reshape(shape).expand(-1, -1, -1, -1, -1, 4)
    velocity = torch.tensor(np.resize(channels.motion.velocity_mps, (256, 1, 3)))
    angles = [getattr(scenario, f"los_{name}").deg2rad() for name in ("aoa", "aod", "zoa", "zod")]
    distance_m = np.linalg.norm(channels.motion.position_m - [0, 0, 20], axis=1)
    distance_m = torch.tensor(np.resize(distance_m, (256, 1, 1)))
    topology = peer.Topology(
        velocity, "rx", *angles, scenario.los, distance_m, 0 * velocity, 0 * velocity
    )
    array = peer.AntennaArray(1, 2, "single", "V", "omni", 3.5e9, **sionna_links.ON_CPU)
    array.ant_pos[:] = torch.tensor([[0, 0, 0], [0, 299_792_458 / 7e9, 0]], dtype=torch.float64)
    sampler = peer.ChannelCoefficientsGenerator(
        3.5e9, array, scenario.ut_array, True, **sionna_links.ON_CPU
    )
    spread_s = 1e-9 * scenario.get_param("cDS")
    taps, delay_s = sampler(2, 250.0, parameters.k_factor, rays, topology, spread_s)
    taps, delay_s = taps.numpy()[:12, 0, 0, :, 0], delay_s.numpy()[:12, 0, 0]
    rotation = np.exp(-2j * np.pi * np.array([-17, 0, 17])[:, None, None] * 360e3 * delay_s)
    expected = np.einsum("fkc,kcnt->tfkn", rotation, taps)
    actual = channels.true(devices, [0, 0.004]) / 10 ** (channels.gain_db[:, None] / 20)
    assert actual == pytest.approx(expected, abs=1e-3)
    assert min(np.abs(np.diff(actual, axis=axis)).mean() for axis in (0, 1)) > 0.3


def test_draws_are_keyed_by_seed_and_device():
    devices, torch_state = np.array([7, 2]), torch.get_rng_state()
    channels = create_channels({})
    h = channels.true(np.arange(20), 0.0)[:, :, devices]
    assert create_channels({"devices.count": 9}).true(devices, 0.0) == pytest.approx(h, rel=1e-9)
    assert not np.allclose(create_channels({"seed": 2}).true(devices, 0.0), h, atol=0)
    assert torch.equal(torch_state, torch.get_rng_state())
    draws = [replace(channels, round=index).true(devices, 0.0) for index in range(200)]
    actual_db = 10 * np.log10(np.mean(np.abs(draws) ** 2, axis=(0, 1, 2, 4)))
    assert actual_db == pytest.approx(channels.gain_db[devices], abs=0.6)


def test_channel_is_continuous_between_rounds():
    first, devices = create_channels(BLOCKS), np.arange(20)
    motion = build_mobility(first.propagation.scenario).advance_to(0.01)
    second = first.propagation.create_channels(2, 0.01, motion)
    before, after = (channels.true(devices, 0.01) for channels in (first, second))
    assert (
        np.median(np.abs(after / before - 1))
        < 0.05
        < np.median(np.abs(after / first.true(devices, 0.0) - 1))
    )


def test_resumed_run_has_identical_tables(simulate, same_tables):
    changes = BLOCKS | {"channel.model": "uma", "channel.csi": "estimated", "devices.count": 3}
    partial = simulate(changes | {"rounds": 1})
    sionna_links.compute_rays.cache_clear()
    same_tables(simulate(changes, out=partial.path, resume=True).path, simulate(changes).path)


def test_invalid_settings_and_missing_extra_are_rejected(simulate, monkeypatch):
    with pytest.raises(netsim.InputError, match=r"from 0\.5 to 30 GHz"):
        simulate({"channel.model": "rma", "channel.carrier_ghz": 60})
    with pytest.raises(netsim.InputError, match="at least 2 m"):
        simulate({"channel.model": "umi", "server.position_m": [0, 0, 0]})
    monkeypatch.setattr(tr38901, "find_spec", lambda name: None)
    with pytest.raises(netsim.InputError, match=r"pip install 'netsim\[sionna\]'"):
        simulate({"channel.model": "umi"})


def test_channel_is_continuous_between_rounds_far_from_the_start():
    changes = {"channel.model": "umi", "channel.fading": "block", "devices.radius_m": 90}
    scenario = netsim.load_scenario(None, changes | {"devices.speed_mps": 1})
    mobility, radio, device_ids = build_mobility(scenario), Radio(scenario), np.arange(20)
    first, second = (
        radio.create_channels(number, start_s, mobility.advance_to(start_s), np.ones(20)).true(
            device_ids, 90.01
        )[0]
        for number, start_s in ((2, 90.0), (3, 90.01))
    )
    errors = np.linalg.norm(first - second, axis=-1) / np.linalg.norm(first, axis=-1)
    assert np.median(errors) < 0.02


@pytest.mark.parametrize(
    ("changes", "key"),
    [({}, "ris.reference_gain_db"), ({"channel.indoor_fraction": 0.5}, "channel.indoor_fraction")],
)
def test_surface_with_inconsistent_path_loss_is_rejected(changes, key):
    with pytest.raises(netsim.InputError, match=key):
        netsim.load_scenario(None, {"channel.model": "umi", "ris.elements": 4} | changes)
