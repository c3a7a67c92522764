"""The joint power control, device selection and the reflecting surface, in the simulator."""

import itertools

import numpy as np
import pytest
from scipy.optimize import minimize

import netsim
from netsim.beamforming import solve

BASE = {"rounds": 1, "training.enabled": False, "uplink.power_control": "zero-forcing"}
BLOCKS = {
    "channel.fading": "block",
    "channel.coherence_rbs": 12,
    "channel.csi": "estimated",
    "devices.speed_mps": 1,
}
SURFACE = {"ris.elements": 16, "channel.path_loss_exponent": 3.8, "devices.count": 4}
MAX_POWER_W = 10**-0.7


def run_round(changes):
    """Return a round's rows, its request and its plan."""
    uploads = []

    class Recording(netsim.AirComp):
        def predict(self, request, plan):
            uploads.append((request, plan))
            return super().predict(request, plan)

    overrides = BASE | changes | {"uplink.scheme": Recording}
    with netsim.Simulation(None, overrides=overrides) as simulation:
        return simulation.step(), *uploads[0]


def get_mse(changes):
    return run_round(changes)[0].rounds.mse_predicted[0]


@pytest.mark.parametrize("correlation", [0, 0.6])
def test_min_mse_equals_direct_minimization_at_unit_total_weight(correlation):
    changes = {"devices.count": 3, "server.antennas": 2, "channel.rician_k": 0}
    changes |= {"channel.noise_dbm": -67, "uplink.update_correlation": correlation}
    result, request, plan = run_round(changes | {"uplink.power_control": "min-mse"})
    h, noise_w = request.channels.true(np.arange(3), 0.0)[0, 0], plan.transceiver.blocks.noise_w

    def compute_mse(x):
        beam = x[:2] + 1j * x[2:4]
        amplitude = np.abs(h @ beam.conj()) * np.sqrt(MAX_POWER_W) * np.abs(np.sin(x[4:]))
        excess = amplitude / amplitude.sum() - 1 / 3
        noise = noise_w * np.vdot(beam, beam).real / amplitude.sum() ** 2
        return noise + (1 - correlation) * excess @ excess + correlation * excess.sum() ** 2

    starts = np.random.default_rng(0).normal(size=(8, 7))
    expected = min(minimize(compute_mse, start).fun for start in starts)
    assert result.rounds.mse_predicted[0] == pytest.approx(expected, rel=1e-4)
    assert plan.transceiver.compute_amplitudes(h[None]).sum() == pytest.approx(1)
    assert result.designs.certified.all() and result.rounds.design_s[0] > 2e-4
    assert expected < 0.999 * get_mse(changes | {"uplink.power_control": "threshold"})


@pytest.mark.parametrize("noise_dbm", [-90, -70, -50])
def test_min_mse_is_never_worse_than_other_power_controls(noise_dbm):
    changes = {"devices.count": 8, "server.antennas": 4, "channel.rician_k": 0}
    changes["channel.noise_dbm"] = noise_dbm
    names = ("min-mse", "alternating", "threshold", "zero-forcing")
    best, *others = (get_mse(changes | {"uplink.power_control": name}) for name in names)
    assert best <= min(others) * (1 + 1e-4)


def test_selection_equals_enumeration():
    changes = {"devices.count": 7, "server.antennas": 3, "devices.radius_m": 100}
    changes |= {"uplink.select_most_devices": True, "uplink.mse_target": 8e-6}
    result, request, plan = run_round(changes)
    h, noise_w = request.channels.true(np.arange(7), 0.0)[0, 0], plan.transceiver.blocks.noise_w

    def compute_mse(subset):
        return noise_w * solve(h[list(subset)] * 7).value / MAX_POWER_W

    subsets = (s for size in range(7, 0, -1) for s in itertools.combinations(range(7), size))
    expected = len(next(subset for subset in subsets if compute_mse(subset) <= 8e-6))
    row = result.designs.query("method == 'selection'").iloc[0]
    assert 1 < result.rounds.participants[0] == row.devices == expected < 7
    assert row.certified and result.rounds.design_s[0] > row.delay_s > 0
    assert result.rounds.mse_predicted[0] * (expected / 7) ** 2 <= 8e-6
    assert (result.devices.status == "excluded").sum() == 7 - expected


def test_selection_in_several_blocks_claims_no_proof_for_a_subset():
    changes = {"seed": 5, "devices.count": 8, "server.antennas": 2, "channel.rician_k": 0}
    changes |= {"channel.fading": "block", "channel.coherence_rbs": 6}
    changes |= {"uplink.power_control": "zero-forcing"}
    target = 1.05 * run_round(changes)[2].mse_designed  # which all devices meet in the mean
    changes |= {"uplink.select_most_devices": True, "uplink.mse_target": target}
    row = run_round(changes)[0].designs.query("method == 'selection'").iloc[0]
    assert row.devices < 8
    assert not row.certified


def test_selection_can_be_empty(simulate):
    trace = simulate({"uplink.select_most_devices": True, "uplink.mse_target": 1e-30})
    assert set(trace.devices.status) == {"excluded"} and trace.designs.certified.all()


def test_surface_aligns_all_paths_of_one_device():
    changes = SURFACE | {"devices.count": 1, "server.antennas": 1}
    result, request, plan = run_round(changes)
    channels, device = request.channels, np.arange(1)
    direct = channels.propagation.create_channels(1, 0.0, channels.motion).true(device, 0.0).item()
    to_server = channels.propagation.surface.to_server.ravel()
    to_surface = channels.estimate_surface_links(device, 0.0).ravel()
    amplitude = abs(direct) + np.abs(to_server) @ np.abs(to_surface)
    expected = plan.transceiver.blocks.noise_w / (MAX_POWER_W * amplitude**2)
    assert result.rounds.mse_predicted[0] == pytest.approx(expected, rel=1e-4)
    ends_m = ([0, 0, 20], channels.motion.position_m[0])
    for links, end_m in zip((to_server, to_surface), ends_m, strict=True):
        gain = 1e-3 * np.linalg.norm(np.subtract(end_m, [120, 45, 5])) ** -2.2
        assert np.mean(np.abs(links) ** 2) == pytest.approx(gain, rel=0.3)


@pytest.mark.parametrize("bits", ["none", 1])
def test_surface_beats_random_phases_and_no_surface(bits):
    changes = SURFACE | {"ris.phase_bits": bits}
    others = (get_mse(changes | other) for other in ({"ris.design": "random"}, {"ris.elements": 0}))
    assert get_mse(changes) < 0.95 * min(others)


@pytest.mark.parametrize("fading", ["round", "block"])
def test_phases_age_during_their_design(fading):
    changes = SURFACE | {"devices.count": 1, "server.antennas": 1, "ris.reference_gain_db": -10}
    changes |= {"channel.fading": fading, "channel.csi": "estimated", "ris.rician_k": 0}
    changes |= {"devices.speed_mps": 1, "uplink.design_step_s": 0, "ris.elements": 64}
    gains = []
    for delay_s in (0, 0.033):  # the first zero of J0
        _, request, _ = run_round(changes | {"uplink.design_fixed_s": delay_s})
        gains.append(abs(request.channels.true(request.devices, request.pilot_s).item()) ** 2)
    assert gains[1] < gains[0] / 8


def test_surface_costs_pilots_design_time_and_power():
    changes = SURFACE | {"devices.count": 13, "ris.elements": 25, "server.static_power_w": 0}
    changes |= {"server.design_power_w": 0, "uplink.beamformer": "matched-filter"}
    none, random, optimized = (
        run_round(changes | other)[0]
        for other in ({"ris.elements": 0}, {"ris.design": "random"}, {})
    )
    slot_j = 5e-4 * (MAX_POWER_W / 0.35 + 0.1)
    for result, slots, device_slots in ((random, 1, 1), (optimized, 1 + 2 * 3, 1 + 3)):
        rounds = result.rounds.iloc[0]
        assert rounds.control_s - none.rounds.control_s[0] == pytest.approx(slots * 5e-4)
        extra_j = result.devices.control_j - none.devices.control_j
        assert extra_j.tolist() == pytest.approx([device_slots * slot_j] * 13)
        assert rounds.server_j - none.rounds.server_j[0] == pytest.approx(0.125 * rounds.latency_s)
        assert rounds.design_s == pytest.approx(result.designs.delay_s.sum(), abs=1e-8)
    assert optimized.designs.method.tolist() == ["ris:optimized", "matched-filter"]


def test_plugin_sets_phases_and_beam():
    def design(direct, surface_to_server, device_to_surface, **options):
        return -np.ones(16), np.eye(8)[2]

    design.delay_s = 0.25
    result, request, plan = run_round(SURFACE | {"ris.design": design, "ris.phase_bits": 1})
    assert request.channels.reflection.tolist() == [-1] * 16
    assert plan.transceiver.beam.tolist() == [np.eye(8)[2].tolist()]
    assert result.rounds.design_s[0] == 0.25


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"ris.design": lambda *_, **__: np.ones(3)}, r"expected \(16,\)"),
        ({"ris.design": lambda *_, **__: np.full(16, 2)}, "magnitude 2"),
        ({"ris.design": lambda *_, **__: np.full(16, 1j), "ris.phase_bits": 1}, "phase_bits = 1"),
        ({"ris.design": lambda *_, **__: (np.ones(16), np.zeros(8))}, "orthogonal"),
        ({"uplink.scheme": "tdma"}, 'ris.design = "random"'),
        ({"cells.a": {}, "cells.b": {}}, "requires one cell"),
        ({"uplink.power_control": "min-mse", "uplink.beamformer": "sca"}, "must be bnb"),
    ],
)
def test_invalid_design_is_rejected(simulate, changes, message):
    with pytest.raises(netsim.InputError, match=message):
        simulate(SURFACE | changes)


@pytest.mark.parametrize(
    "changes",
    [
        SURFACE | {"uplink.power_control": "min-mse", "ris.phase_bits": 2},
        SURFACE | {"uplink.scheme": "sdma", "ris.design": "random"},
        {"uplink.select_most_devices": True, "uplink.mse_target_db": -33},
        {"uplink.shared_spectrum": True, "uplink.power_control": "min-mse"}
        | {"cells.a.position_m": [0, 0, 20], "cells.b.position_m": [240, 40, 20]},
    ],
)
def test_resume_and_prediction_with_estimated_block_fading(simulate, same_tables, changes):
    changes = BLOCKS | {"devices.count": 5} | changes
    expected, partial = simulate(changes), simulate(changes | {"rounds": 1})
    same_tables(simulate(changes, out=partial.path, resume=True).path, expected.path)
    with netsim.Simulation(None, overrides={"training.enabled": False} | changes) as simulation:
        view = simulation.get_view()
        cost = view.predict_cost(netsim.Allocation(view.candidates))
        latency_s = simulation.step().rounds.latency_s[0]
    assert latency_s == expected.rounds.latency_s[0] == pytest.approx(cost.latency_s, rel=0.3)
