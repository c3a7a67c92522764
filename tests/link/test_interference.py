"""Cells that share a band, against literal simulations of every antenna."""

from dataclasses import replace

import numpy as np
import pytest

import netsim
from netsim.link.blocks import build_interleaver
from netsim.link.coordination import compute_error_covariance

CELLS = {
    "rounds": 1,
    "training.enabled": False,
    "server.antennas": 4,
    "devices.count": 9,
    "devices.center_m": [0, 0, 0],
    "devices.radius_m": 150,
    "cells.a.position_m": [0, 100, 20],
    "cells.b.position_m": [-90, -50, 20],
    "cells.c.position_m": [90, -50, 20],
    "uplink.shared_spectrum": True,
    "uplink.power_control": "zero-forcing",
    "uplink.resource_blocks": 6,
}
BLOCKS = {"channel.fading": "block", "channel.coherence_slots": 4, "channel.coherence_rbs": 3}
CASES = {
    "zero-forcing": {},
    "back-off": {"uplink.power_control": "back-off", "uplink.mse_target_db": 3},
    "threshold": {"uplink.power_control": "threshold"},
    "moving": BLOCKS | {"devices.speed_mps": 5},
    "estimated": BLOCKS | {"channel.csi": "estimated", "channel.estimate_error_db": -15},
}


def run_round(changes, base=netsim.AirComp):
    """Return a round's rows, and each cell's request and plan."""
    uploads = []

    class Recording(base):
        def predict(self, request, plan):
            uploads.append((request, plan))
            return super().predict(request, plan)

    overrides = CELLS | changes | {"uplink.scheme": Recording}
    with netsim.Simulation(None, overrides=overrides) as simulation:
        return simulation.step(), uploads


def receive_by_antenna(uploads, request, plan, updates, rng):
    """Return one cell's estimate: every cell's symbols, and noise if `rng`, at each antenna."""
    link, size = plan.transceiver, updates.shape[1]
    block = build_interleaver(request.scenario.seed, link.blocks.symbols)
    times_s = request.pilot_s + (link.blocks.start_slot + link.blocks.slots / 2) * 5e-4
    y = np.zeros((len(block), 4), complex)
    for other, other_plan in uploads:
        h = request.channels.true(other.devices, times_s, request.cell).reshape(
            len(link.eta), -1, 4
        )
        for k, device in enumerate(other.devices):
            z = np.pad(updates[device], (0, size % 2))
            symbols = (z[0::2] + 1j * z[1::2]) / np.sqrt(2)
            y += h[block, k] * (other_plan.transceiver.transmit[block, k] * symbols)[:, None]
    if rng:
        y += np.sqrt(link.blocks.noise_w / 2) * (rng.normal(size=(*y.shape, 2)) @ [1, 1j])
    estimate = np.sum(link.beam[block].conj() * y, axis=1) / np.sqrt(link.eta[block])
    return estimate.view(float)[:size]


@pytest.mark.parametrize("case", CASES)
def test_aircomp_matches_literal_simulation(case):
    result, uploads = run_round(CASES[case] | {"uplink.update_correlation": 0.6})
    assert len(uploads) == 3
    rng, size = np.random.default_rng(0), uploads[0][0].parameters
    updates = np.sqrt(0.6) * rng.normal(size=size) + np.sqrt(0.4) * rng.normal(size=(9, size))
    updates, total_error = updates.astype(np.float32), 0
    cell_weights = np.array([result.devices.weight[r.devices].sum() for r, _ in uploads])
    for (request, plan), weight in zip(uploads, cell_weights, strict=True):
        exact = (plan.weights @ updates[request.devices]).astype(np.float32)
        others = updates[plan.interferers.devices]
        sent = netsim.Transmission(updates[request.devices], exact, rng, {}, others)
        link = replace(plan.transceiver, noise_variance=0 * plan.transceiver.eta)
        actual = netsim.AirComp().receive(request, replace(plan, transceiver=link), sent)
        expected = receive_by_antenna(uploads, request, plan, updates, None)
        assert actual == pytest.approx(expected, abs=1e-4)
        error = receive_by_antenna(uploads, request, plan, updates, rng) - exact
        assert netsim.AirComp().predict(request, plan) == pytest.approx(np.mean(error**2), rel=0.05)
        total_error += weight * error
    assert result.rounds.mse_predicted[0] == pytest.approx(np.mean(total_error**2), rel=0.04)
    assert compute_error_covariance(*zip(*uploads, strict=True), cell_weights, False) != 0


def test_design_beats_beams_that_ignore_interference_and_is_charged():
    class Uncoordinated(netsim.AirComp):
        def plan_cells(self, requests):
            return [self.plan(request) for request in requests]

    changes = {"server.antennas": 8}
    joint, alone = run_round(changes)[0], run_round(changes, Uncoordinated)[0]
    separate = run_round(changes | {"uplink.shared_spectrum": False})[0]
    assert separate.rounds.mse_predicted[0] < joint.rounds.mse_predicted[0]
    assert joint.rounds.mse_predicted[0] < alone.rounds.mse_predicted[0] / 10
    assert joint.designs.used.sum() == 3 < len(joint.designs)
    slowest_s = joint.designs.groupby("cell").delay_s.sum().max()
    assert joint.rounds.design_s[0] == pytest.approx(slowest_s, abs=1e-8)
    assert joint.rounds.downlink_s[0] > 2 * separate.rounds.downlink_s[0]


def test_back_off_meets_reachable_target_with_interference():
    changes = {"server.antennas": 16, "uplink.power_control": "back-off", "uplink.mse_target": 1e-3}
    for request, plan in run_round(changes)[1]:
        assert netsim.AirComp().predict(request, plan) == pytest.approx(1e-3, rel=1e-4)


@pytest.mark.parametrize("base", [netsim.Tdma, netsim.Ofdma, netsim.Sdma])
def test_digital_grants_carry_payload_at_literal_sinr(base):
    _, uploads = run_round({}, base)
    rng, count = np.random.default_rng(0), 20_000
    request, plan = uploads[0]
    grants, grid = request.grants, request.grid

    def draw_symbols(*shape):
        return rng.normal(size=(*shape, 2)) @ [1, 1j] / np.sqrt(2)

    # Noise, and whichever device of each other cell holds a random resource element.
    disturbance = np.sqrt(grid.noise_w / grid.rbs) * draw_symbols(count, 4)
    for other, other_plan in uploads[1:]:
        h, held = request.channels.true(other.devices, 0, request.cell)[0, 0], other.grants
        slot = rng.integers(max(held.end_slot, grants.end_slot), size=count)
        rb = rng.integers(grid.rbs, size=count)
        for index, owner in enumerate(held.owners):
            slot_offset, rb_offset = slot - held.first_slot[index], rb - held.first_rb[index]
            mask = (slot_offset >= 0) & (slot_offset < held.slots[index])
            mask &= (rb_offset >= 0) & (rb_offset < held.rb_count[index])
            amplitude = np.sqrt(other_plan.power_w[owner] / held.rb_count[index])
            disturbance += np.outer(mask * amplitude * draw_symbols(count), h[owner])
    inverse = np.linalg.inv(disturbance.T @ disturbance.conj() / count)
    h, sent_bits = request.channels.true(request.devices, 0)[0, 0], np.zeros(len(plan.power_w))
    group = np.arange(len(h)) if grants.group is None else grants.group
    for index, owner in enumerate(grants.owners):
        members = np.flatnonzero(group == group[owner])
        filters = np.linalg.solve(h[members].conj() @ inverse @ h[members].T, h[members].conj())
        output = disturbance @ (filters @ inverse)[members.tolist().index(owner)]
        sinr = plan.power_w[owner] / grants.rb_count[index] / np.mean(np.abs(output) ** 2)
        symbols = 144 * grants.rb_count[index] * grants.slots[index]
        sent_bits[owner] += symbols * np.log2(1 + sinr / 10**0.3)
    payload_bits = 8 * request.parameters + 64 * -(-request.parameters // 1024)
    assert sent_bits == pytest.approx(payload_bits, rel=0.04)
    separate = run_round({"uplink.shared_spectrum": False}, base)[1][0][0]
    assert grants.end_slot > separate.grants.end_slot


def test_training_measures_predicted_interference(train):
    changes = {key: value for key, value in CELLS.items() if key != "training.enabled"}
    shared, separate = (
        train(changes | {"uplink.shared_spectrum": value}).rounds for value in (True, False)
    )
    assert shared.mse_measured[0] == pytest.approx(shared.mse_predicted[0], rel=0.35)
    assert shared.mse_measured[0] > 100 * separate.mse_measured[0]


@pytest.mark.parametrize("scheme", ["aircomp", "tdma"])
@pytest.mark.parametrize(
    "limit", [{"devices.battery_j": 0.05}, {"scheduling.round_deadline_s": 0.3}]
)
def test_limits_hold_and_prediction_changes_nothing(scheme, limit):
    overrides = CELLS | CASES["estimated"] | limit | {"uplink.scheme": scheme, "rounds": 3}
    tables = []
    for predicts in (False, True):
        with netsim.Simulation(None, overrides=overrides) as simulation:
            if predicts:
                view = simulation.get_view()
                assert view.predict_cost(netsim.Allocation(view.candidates)).latency_s > 0
            while not simulation.finished:
                simulation.step()
            tables.append(simulation.get_trace().rounds)
    assert tables[0].equals(tables[1])
    assert tables[0].participants.sum() > 0
    assert tables[0].latency_s.max() <= limit.get("scheduling.round_deadline_s", np.inf)
