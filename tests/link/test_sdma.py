"""SDMA against a literal zero-forcing receiver."""

import numpy as np
import pytest

import netsim
from netsim.link.combining import compute_gains

SDMA = {"uplink.scheme": "sdma", "rounds": 1, "training.enabled": False}
BLOCKS = {"channel.fading": "block", "channel.coherence_slots": 2, "channel.coherence_rbs": 17}


class RecordingSdma(netsim.Sdma):
    def plan_cells(self, requests):
        plans = super().plan_cells(requests)
        self.request, self.power_w = requests[0], plans[0].power_w
        return plans


def run_round(changes):
    scheme = RecordingSdma()
    with netsim.Simulation(
        None, overrides=SDMA | changes | {"uplink.scheme": scheme}
    ) as simulation:
        return simulation.step(), scheme.request, scheme.power_w


@pytest.mark.parametrize("noise_dbm", [-96, -75])
@pytest.mark.parametrize("fading", [{}, BLOCKS | {"devices.speed_mps": 10}])
def test_grants_carry_payload_through_literal_receiver(noise_dbm, fading):
    _, request, power_w = run_round(fading | {"channel.noise_dbm": noise_dbm})
    grants, grid = request.grants, request.grid
    assert np.bincount(grants.group).max() > 1
    payload_bits = 8 * request.parameters + 64 * -(-request.parameters // 1024)
    sent_bits = np.zeros(len(power_w))
    for slot in range(grants.end_slot):
        active = (grants.first_slot <= slot) & (slot < grants.first_slot + grants.slots)
        (group,) = set(grants.group[active])
        members = grants.group == group
        time_s = request.time_s + (slot // 2 * 2 + 1) * grid.slot_s
        bands = request.channels.true(request.devices[members], time_s)[0]
        for h, rb_count in zip(bands, request.radio.band_rbs, strict=True):
            noise_w = grid.noise_w * np.sum(np.abs(np.linalg.pinv(h.T)) ** 2, axis=1)
            rate = np.minimum(np.log2(1 + power_w[members] / noise_w / 10**0.3), 7.4)
            sent_bits[members] += active[members] * rate * 144 * rb_count
    assert (sent_bits >= payload_bits * (1 - 1e-9)).all()
    if not fading:
        assert sent_bits == pytest.approx(payload_bits)


def test_estimation_error_leaks_as_in_literal_receiver():
    changes = {"channel.csi": "estimated", "channel.estimate_error_db": -30, "channel.rician_k": 0}
    _, request, _ = run_round(changes)
    members, rng = np.arange(4), np.random.default_rng(0)
    h, power_w = request.channels.true(members, 0.0)[0, 0], request.max_power_w[0]
    std = np.sqrt(10 ** (request.channels.gain_db[members] / 10 - 3) / 2)[:, None]
    estimates = h + std * (rng.normal(size=(2000, 4, 8, 2)) @ [1, 1j])
    filters = np.linalg.pinv(estimates.mT)
    leaked_w = power_w * np.sum(np.abs(filters @ h.T * (1 - np.eye(4))) ** 2, axis=2)
    noise_w = request.grid.noise_w * np.sum(np.abs(filters) ** 2, axis=2)
    assert leaked_w.mean() > noise_w.mean()
    expected = request.grid.noise_w / (leaked_w + noise_w).mean(axis=0)
    assert compute_gains(request, members, 0.0, True)[0, 0] == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize(
    ("changes", "max_ratio"),
    [
        ({}, 0.26),
        ({"channel.noise_dbm": -50}, 1),
        ({"channel.rician_k": 1e30, "devices.radius_m": 0}, 1),
        ({"channel.csi": "estimated", "channel.estimate_error_db": 0}, 1),
    ],
)
def test_airtime_never_exceeds_tdma(simulate, changes, max_ratio):
    sdma, tdma = (simulate(SDMA | changes | {"uplink.scheme": name}) for name in ("sdma", "tdma"))
    assert sdma.rounds.uplink_s[0] <= max_ratio * tdma.rounds.uplink_s[0]


def test_one_antenna_equals_tdma(simulate):
    changes = SDMA | {"server.antennas": 1}
    sdma, tdma = (simulate(changes | {"uplink.scheme": name}) for name in ("sdma", "tdma"))
    assert sdma.rounds.uplink_s[0] == tdma.rounds.uplink_s[0]
    assert sdma.devices.tx_j.tolist() == pytest.approx(tdma.devices.tx_j.tolist())


def test_group_larger_than_antenna_count_is_rejected(simulate):
    class OneGroup(netsim.Sdma):
        def grants(self, request):
            zeros = np.zeros(len(request.devices), int)
            return netsim.Grants(zeros, zeros + 99, zeros, zeros + 51, group=zeros)

    with pytest.raises(netsim.InputError, match="at most 8 devices"):
        simulate({"uplink.scheme": OneGroup})
