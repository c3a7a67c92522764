"""Results of whole runs that users compare: pairing, equal error, CSI aging and plug-ins' costs."""

import numpy as np
import pytest
import torch
from scipy.special import j0

import netsim

FULL_POWER = {"uplink.power_control": "zero-forcing"}
PEDESTRIAN = FULL_POWER | {"devices.speed_mps": 1, "channel.csi": "estimated"}
PLUGINS = """
    from dataclasses import replace
    import numpy as np
    import netsim

    class HalfStep(netsim.Uplink):
        def receive(self, request, plan, sent):
            return 0.5 * super().receive(request, plan, sent)
    class Unchanged(netsim.Uplink):
        pass
    class ZeroPower(netsim.Uplink):
        def plan(self, request):
            return netsim.Plan(request.weights, 0 * request.max_power_w)
    class ReducedPower(netsim.Uplink):
        def plan(self, request):
            plan = super().plan(request)
            return replace(plan, power_w=plan.power_w / 10)
    class NoAirtime(netsim.Uplink):
        def grants(self, request):
            return netsim.Grants.one_for_all(len(request.devices), 0, 1)

    def sdr(h):
        return netsim.beamforming.solve(h, "sdr").m
    class Timed:
        def __call__(self, h):
            self.delay_s = 1e-6 * len(h)
            return h[0]

    def lossy(paths):
        return np.sqrt(paths.gain / 300)[:, None] * paths.gaussian()
    def blocked(paths):
        gain = paths.gain * (paths.cell == 1) * (paths.devices > 0)
        return np.sqrt(gain)[:, None] * paths.gaussian()
    class ExplicitGain:
        def __call__(self, paths):
            return 1e-5 * np.ones((len(paths.devices), paths.antennas))
        def gain_db(self, paths):
            return np.full(len(paths.devices), -101.0)

    class Weighted:
        def admit(self, view):
            return view.candidates, view.samples[view.candidates]
    """


@pytest.fixture
def plugins(write):
    return write("plugins.py", PLUGINS)


def test_staleness_discount_shortens_the_step(train, plugins):
    overrides = {
        "aggregation.mode": "buffered",
        "aggregation.buffer_size": 1,
        "uplink.scheme": "ideal",
    }

    def compute_second_step(extra_overrides):
        first, second = (
            train(overrides | extra_overrides | {"rounds": rounds}) for rounds in (1, 2)
        )
        assert second.devices.staleness.max() == 1
        before, after = (torch.load(trace.path / "model.pt") for trace in (first, second))
        return torch.cat([(after[name] - before[name]).ravel() for name in before]).norm().item()

    full_step = compute_second_step({"aggregation.staleness_exponent": 0})
    assert compute_second_step({}) == pytest.approx(full_step / np.sqrt(2), rel=1e-4)
    explicit_weights = {"scheduling.policy": f"{plugins}:Weighted"}
    assert compute_second_step(explicit_weights) == pytest.approx(full_step, rel=1e-4)


@pytest.mark.parametrize("fading", ["round", "frozen"])
def test_latency_does_not_change_the_fading(simulate, fading):
    overrides = FULL_POWER | {"devices.speed_mps": 1, "rounds": 12, "channel.fading": fading}
    fast, slow = (simulate(overrides | {"uplink.design_fixed_s": delay}) for delay in (0, 0.009))
    ratio_db = 10 * np.log10(fast.rounds.mse_predicted / slow.rounds.mse_predicted)
    assert ratio_db.abs().max() < 0.1


@pytest.mark.parametrize(
    "extra_overrides", [{}, {"uplink.allocation": "equal"}, {"channel.fading": "block"}]
)
@pytest.mark.parametrize("count", [26, 52, 77])
def test_ofdma_matches_tdma_at_the_rate_cap(simulate, count, extra_overrides):
    overrides = {"rounds": 1, "devices.count": count, "model.name": "mlp", "devices.speed_mps": 1}
    overrides |= {"model.options.hidden": [4000]} | extra_overrides
    ofdma, tdma = (simulate(overrides | {"uplink.scheme": name}) for name in ("ofdma", "tdma"))
    assert ofdma.rounds.uplink_s[0] == pytest.approx(tdma.rounds.uplink_s[0], rel=0.03)


def test_aircomp_uses_only_required_resource_blocks(simulate):
    narrow, wide = (simulate(FULL_POWER | {"uplink.bandwidth_mhz": mhz}) for mhz in (20, 100))
    assert set(narrow.blocks.rb_count) == set(wide.blocks.rb_count) == {22}
    assert wide.rounds.mse_predicted.tolist() == pytest.approx(narrow.rounds.mse_predicted.tolist())


def test_aircomp_backs_off_to_a_relative_error_by_default(simulate):
    default, full = simulate(), simulate(FULL_POWER)
    assert default.rounds.mse_predicted.tolist() == pytest.approx([10**-3.9 / 20] * 2)
    assert default.devices.tx_j.sum() < full.devices.tx_j.sum()


def test_bundled_comparison_is_at_equal_error(tmp_path):
    aircomp, tdma = (
        netsim.run("aircomp_vs_digital", tmp_path / name, {"uplink.scheme": name, "rounds": 2})
        for name in ("aircomp", "tdma")
    )
    ratio = aircomp.rounds.mse_measured.sum() / tdma.rounds.mse_measured.sum()
    assert abs(10 * np.log10(ratio)) < 1
    assert aircomp.devices.tx_j.sum() < tdma.devices.tx_j.sum()


def test_threshold_control_predicts_its_measured_error(train):
    overrides = {
        "devices.count": 12,
        "channel.noise_dbm": -45,
        "rounds": 4,
        "training.batch_size": 64,
    }
    threshold = train(overrides | {"uplink.power_control": "threshold"}).rounds
    zero_forcing = train(overrides | FULL_POWER).rounds
    assert threshold.mse_predicted.sum() == pytest.approx(threshold.mse_measured.sum(), rel=0.15)
    assert threshold.mse_measured.sum() < zero_forcing.mse_measured.sum()


def test_uplink_plugin_inherits_aircomp(train, plugins, same_tables):
    noisy = {"channel.noise_dbm": 0}
    builtin = train(noisy)
    same_tables(builtin.path, train(noisy | {"uplink.scheme": f"{plugins}:Unchanged"}).path)
    halved = train(noisy | {"uplink.scheme": f"{plugins}:HalfStep"})
    assert halved.rounds.mse_measured[0] == pytest.approx(
        builtin.rounds.mse_measured[0] / 4, rel=0.01
    )


def test_uplink_plugin_sends_at_its_planned_power(train, plugins):
    builtin = train(FULL_POWER | {"rounds": 1}).rounds
    reduced_power = train(
        FULL_POWER | {"rounds": 1, "uplink.scheme": f"{plugins}:ReducedPower"}
    ).rounds
    assert reduced_power.mse_measured[0] == pytest.approx(10 * builtin.mse_measured[0], rel=0.01)
    zero_power = train({"devices.count": 1, "rounds": 1, "uplink.scheme": f"{plugins}:ZeroPower"})
    assert zero_power.rounds.noise_norm[0] == pytest.approx(
        zero_power.devices.update_norm[0], rel=0.05
    )
    with pytest.raises(netsim.InputError, match="needs grants that hold 922 values"):
        train({"uplink.scheme": f"{plugins}:NoAirtime"})


def test_beamformer_plugin_is_charged_for_its_design(simulate, plugins):
    def get_delay_s(name, overrides=None):
        return simulate(
            {"rounds": 1, "uplink.beamformer": name} | (overrides or {})
        ).rounds.design_s[0]

    assert get_delay_s(f"{plugins}:sdr") == get_delay_s("sdr") == pytest.approx(8.712e-3)
    assert get_delay_s(f"{plugins}:Timed") == pytest.approx(20e-6)
    assert get_delay_s(
        f"{plugins}:sdr", {"uplink.design_fixed_s": 1e-3, "uplink.design_step_s": 0}
    ) == pytest.approx(1e-3)


def test_channel_plugin_sets_gain_coverage_and_cell(simulate, plugins):
    loss_db = (
        simulate().devices.gain_db - simulate({"channel.model": f"{plugins}:lossy"}).devices.gain_db
    )
    assert loss_db.tolist() == pytest.approx([10 * np.log10(300)] * 40)
    assert set(simulate({"channel.model": f"{plugins}:ExplicitGain"}).devices.gain_db) == {-101}
    cells = {"near": {"position_m": [100, 0, 20]}, "far": {"position_m": [0, 0, 20]}}
    devices = simulate({"channel.model": f"{plugins}:blocked", "cells": cells, "rounds": 1}).devices
    assert devices.status.tolist() == ["unreachable"] + ["uploaded"] * 19
    assert set(devices.cell[1:]) == {"far"}


@pytest.mark.parametrize("fading", ["round", "frozen", "block"])
def test_csi_aging_follows_clarke_model(simulate, fading):
    """One device on many antennas arrives with the amplitude J0(2π v τ / λ)."""
    overrides = PEDESTRIAN | {"channel.fading": fading, "channel.coherence_slots": 1, "rounds": 8}
    overrides |= {"devices.count": 1, "server.antennas": 1024, "channel.rician_k": 0}
    rounds = simulate(overrides | {"uplink.design_fixed_s": 0.025}).rounds
    age_s = (rounds.control_s + rounds.design_s + rounds.uplink_s / 2).mean()
    expected = (1 - j0(2 * np.pi * age_s * 3.5e9 / 299792458)) ** 2
    assert rounds.mse_predicted.mean() == pytest.approx(expected, rel=0.1)


def test_pilots_each_block_does_not_renew_the_first_block(simulate):
    overrides = PEDESTRIAN | {"channel.fading": "block"}
    once, renewed = simulate(overrides), simulate(overrides | {"channel.pilots_each_block": True})
    assert once.rounds.equals(renewed.rounds)


def test_blocks_with_one_estimate_share_one_design(simulate):
    overrides = PEDESTRIAN | {"channel.fading": "block", "channel.coherence_slots": 2, "rounds": 1}
    overrides |= {"uplink.resource_blocks": 2}
    once, renewed = simulate(overrides), simulate(overrides | {"channel.pilots_each_block": True})
    assert (len(once.designs), len(renewed.designs)) == (1, 6)
    assert renewed.rounds.control_s[0] - once.rounds.control_s[0] == pytest.approx(5 * 5e-4)
    assert renewed.rounds.mse_predicted[0] < once.rounds.mse_predicted[0]


@pytest.mark.parametrize(
    ("ghz", "mhz", "khz", "carriers", "expected"),
    [(3.5, 45, 15, 1, 242), (3.5, 100, 60, 1, 135), (28, 100, 60, 1, 132), (3.5, 100, 15, 2, 540)],
)
def test_band_follows_the_nr_tables(ghz, mhz, khz, carriers, expected):
    uplink = {"bandwidth_mhz": mhz, "subcarrier_spacing_khz": khz, "carrier_count": carriers}
    assert (
        netsim.load_scenario(None, {"uplink": uplink, "channel.carrier_ghz": ghz}).band_rbs
        == expected
    )


def test_carrier_over_275_blocks_is_rejected():
    with pytest.raises(netsim.InputError, match=r"540 resource blocks.*carrier_count = 2"):
        netsim.load_scenario(
            None, {"uplink.bandwidth_mhz": 100, "uplink.subcarrier_spacing_khz": 15}
        )
