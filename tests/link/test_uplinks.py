import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import netsim
from netsim.channel.placement import build_mobility
from netsim.config.device_arrays import get_device_array
from netsim.core.registry import get_builtin
from netsim.link import power
from netsim.link.allocation import allocate_ofdma, allocate_tdma
from netsim.link.beams import Beamformer
from netsim.link.blocks import build_interleaver, get_true_csi
from netsim.link.compression import count_payload_bits, quantize
from netsim.link.grid import Grid
from netsim.link.radio import Radio
from netsim.link.uplink import Request, Transmission

BLOCK_FADING = {
    "channel.fading": "block",
    "channel.coherence_slots": 4,
    "channel.coherence_rbs": 3,
    "uplink.resource_blocks": 5,
    "devices.speed_mps": 5,
}
ESTIMATED_CSI = {"channel.csi": "estimated", "channel.estimate_error_db": -15}


class Upload:
    """One upload of random updates, with unequal weights, means and variances."""

    def __init__(self, overrides=None, size=20_001, count=5, updates=None, correlation=0.0):
        overrides = {
            "devices.count": count,
            "server.antennas": 4,
            "channel.noise_dbm": -70,
            "uplink.power_control": "zero-forcing",
            **(overrides or {}),
        }
        self.scenario = netsim.load_scenario(None, overrides)
        rng = np.random.default_rng(0)
        if updates is None:
            common, independent = rng.normal(size=size), rng.normal(size=(count, size))
            unit = np.sqrt(correlation) * common + np.sqrt(1 - correlation) * independent
            updates = rng.normal(size=(count, 1)) + rng.uniform(1, 2, (count, 1)) * unit
        self.updates = updates.astype(np.float32)
        radio, motion = Radio(self.scenario), build_mobility(self.scenario).advance_to(0.0)
        power_w = 10 ** (get_device_array(self.scenario, "max_power_dbm") / 10 - 3)
        channels = radio.create_channels(1, 0.0, motion, power_w)
        moments = self.updates.mean(1, dtype=float), self.updates.std(1, dtype=float)
        weights = rng.dirichlet(np.full(count, 9))
        self.request = Request(
            *(radio, channels, Beamformer(self.scenario), 0, updates.shape[1], 0.0, 0.002),
            *(np.arange(count), weights, *moments, power_w),
            *(np.full(count, self.scenario.uplink.bits), np.full(count, np.nan), correlation),
        )
        self.uplink = get_builtin("uplink.scheme", self.scenario.uplink.scheme)()
        self.plan = self.uplink.plan(self.request)
        self.exact = (self.plan.weights @ self.updates).astype(np.float32)
        self.memory = {}

    def receive_sum(self):
        transmission = Transmission(self.updates, self.exact, np.random.default_rng(1), self.memory)
        return self.uplink.receive(self.request, self.plan, transmission)

    def measure_mse(self):
        return np.mean((self.receive_sum() - self.exact).astype(float) ** 2)

    def predict_mse(self):
        return self.uplink.predict(self.request, self.plan)

    def simulate_antennas(self):
        """Normalize, pack, send, add noise at each antenna, combine and unpack."""
        request, link, size = self.request, self.plan.transceiver, self.request.parameters
        z = (self.updates - request.mean[:, None]) / request.std[:, None]
        z = np.pad(z, ((0, 0), (0, size % 2)))
        symbols = (z[:, 0::2] + 1j * z[:, 1::2]) / np.sqrt(2)
        block = build_interleaver(self.scenario.seed, link.blocks.symbols)
        h = get_true_csi(request, self.plan, link.blocks)
        noise_w = request.grid.noise_w * self.uplink.grants(request).rb_count[0] / request.grid.rbs
        rng, combined = np.random.default_rng(2), 0
        for antenna in range(h.shape[2]):
            y = np.sqrt(noise_w / 2) * ([1, 1j] @ rng.normal(size=(2, len(block))))
            for k, device_symbols in enumerate(symbols):
                y += h[block, k, antenna] * link.transmit[block, k] * device_symbols
            combined += link.beam[block, antenna].conj() * y
        estimate = combined / np.sqrt(link.eta[block])
        return (
            np.column_stack([estimate.real, estimate.imag]).ravel()[:size]
            + self.plan.weights @ request.mean
        )


CASES = {
    "zero forcing": {},
    "blocks": BLOCK_FADING,
    "estimates": ESTIMATED_CSI,
    "aging in a round": ESTIMATED_CSI | {"devices.speed_mps": 5},
    "aging across blocks": BLOCK_FADING | ESTIMATED_CSI,
    "pilots in each block": BLOCK_FADING | ESTIMATED_CSI | {"channel.pilots_each_block": True},
    "phase error": {"channel.phase_error_deg": 20},
    "threshold": {"uplink.power_control": "threshold"},
    "truncated": BLOCK_FADING
    | {"uplink.power_control": "truncated", "uplink.truncation_gain_db": -93},
    "unequal powers": {"devices.groups.weak": {"count": 2, "max_power_dbm": 13}},
}


@pytest.mark.parametrize("case", CASES)
def test_signal_matches_antenna_simulation(case):
    upload = Upload(CASES[case] | {"channel.noise_dbm": -250})
    assert upload.receive_sum() == pytest.approx(upload.simulate_antennas(), abs=2e-5)


@pytest.mark.parametrize("correlation", [0, 0.7])
@pytest.mark.parametrize("case", CASES)
def test_mse_matches_antenna_simulation_and_prediction(case, correlation):
    upload = Upload(CASES[case], correlation=correlation)
    expected = np.mean((upload.simulate_antennas() - upload.exact) ** 2)
    assert upload.measure_mse() == pytest.approx(expected, rel=0.05)
    assert upload.predict_mse() == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize("case", CASES)
def test_power_is_within_limit_and_weakest_device_reaches_it(case):
    upload = Upload(CASES[case])
    power_fraction = np.abs(upload.plan.transceiver.transmit) ** 2 / upload.request.max_power_w
    assert power_fraction.max(axis=1)[power_fraction.any(axis=1)] == pytest.approx(1, rel=1e-12)
    assert (upload.plan.power_w <= upload.request.max_power_w).all()
    if case != "pilots in each block":
        assert upload.plan.power_w / upload.request.max_power_w == pytest.approx(
            upload.plan.transceiver.blocks.fraction @ power_fraction
        )


def test_single_device_has_matched_filter_mse():
    upload = Upload(count=1)
    h = upload.request.channels.true(np.arange(1), 0.0).ravel()
    snr = 10**-0.7 * np.vdot(h, h).real / (1e-10 * 35 / 51)  # 10,001 symbols need 35 blocks
    assert upload.predict_mse() == pytest.approx(upload.request.std[0] ** 2 / snr)


def test_csi_ages_with_speed_unless_pilots_are_repeated():
    low_noise = BLOCK_FADING | {"channel.csi": "estimated", "channel.noise_dbm": -100}
    stationary, moving, renewed = (
        Upload(low_noise | overrides)
        for overrides in ({"devices.speed_mps": 0}, {}, {"channel.pilots_each_block": True})
    )
    assert stationary.predict_mse() == pytest.approx(stationary.plan.mse_designed, rel=0.05)
    assert moving.predict_mse() > 2 * renewed.predict_mse() > 20 * stationary.predict_mse()
    assert moving.predict_mse() > 100 * moving.plan.mse_designed
    slots = [upload.uplink.grants(upload.request).slots[0] for upload in (moving, renewed)]
    assert slots == [14, 14 + 3]


def test_interleaver_spreads_contiguous_values_over_all_blocks():
    blocks = build_interleaver(1, (2500,) * 4)
    assert np.bincount(blocks).tolist() == [2500] * 4
    assert np.bincount(blocks[:1000]) == pytest.approx([250] * 4, rel=0.2)


def test_constant_updates_need_no_power_and_have_no_error():
    upload = Upload(updates=np.ones((5, 11)) * np.arange(5)[:, None])
    assert not upload.plan.power_w.any()
    assert (upload.plan.designs, upload.predict_mse(), upload.measure_mse()) == ((), 0, 0)


def test_back_off_meets_mse_target_with_less_power():
    full = Upload()
    target = 4 * full.predict_mse()
    reduced, infeasible = (
        Upload({"uplink.power_control": "back-off", "uplink.mse_target": mse})
        for mse in (target, target / 99)
    )
    assert reduced.predict_mse() == pytest.approx(target)
    assert reduced.plan.power_w == pytest.approx(full.plan.power_w / 4)
    assert infeasible.plan.power_w == pytest.approx(full.plan.power_w)


@given(st.integers(0, 10**6), st.sampled_from([0, 0.3, 1]))
def test_threshold_level_minimizes_normalized_error(seed, correlation):
    rng = np.random.default_rng(seed)
    q, noise = rng.lognormal(0, 2, 6), rng.lognormal(-3, 3)
    weights, std = rng.dirichlet(np.ones(6)), rng.uniform(0.3, 3, 6)
    covariance = np.outer(std, std) * (correlation + (1 - correlation) * np.eye(6))

    def compute_mse(level):
        arriving = weights * np.sqrt(np.minimum(q, level))
        excess = arriving / arriving.sum() - weights
        return excess @ covariance @ excess + noise / 2 / arriving.sum() ** 2

    silent_q, silent_weights = np.append(q, np.inf)[None], np.append(weights, 0)[None]
    with np.errstate(divide="ignore", invalid="ignore"):
        level = power.compute_threshold_level(
            silent_q, np.array([noise]), silent_weights, np.append(std, 1), correlation
        )
    expected = min(map(compute_mse, np.geomspace(q.min(), q.max(), 500)))
    assert compute_mse(level[0]) <= expected * (1 + 1e-9)


def test_threshold_control_keeps_the_total_weight():
    update = np.random.default_rng(0).normal(size=20_000)
    overrides = {"uplink.power_control": "threshold", "channel.noise_dbm": -62}
    upload = Upload(overrides, updates=np.tile(update, (5, 1)))
    assert upload.receive_sum() @ update / (update @ update) == pytest.approx(1, abs=0.03)


def test_truncation_excludes_far_device_and_renormalizes():
    far_group = {"devices.groups.far": {"count": 1, "center_m": [900, 0, 0]}}
    baseline, truncated = (
        Upload(far_group),
        Upload(far_group | {"uplink.power_control": "truncated"}),
    )
    assert (truncated.plan.weights[0], truncated.plan.power_w[0]) == (0, 0)
    assert truncated.plan.weights.sum() == pytest.approx(1)
    assert truncated.predict_mse() < baseline.predict_mse() / 20


@pytest.mark.parametrize("target", [1e-9, 0.3, 3, 1e9])
def test_select_by_mse_matches_exhaustive_search(target):
    far_group = {"devices.groups.far": {"count": 3, "center_m": [700, 0, 0], "radius_m": 400}}
    baseline = Upload(far_group, size=100, count=6)
    sizes = [
        sum(mask)
        for mask in itertools.product([False, True], repeat=6)
        if any(mask)
        and baseline.uplink.plan(baseline.request.only(np.array(mask))).mse_designed <= target
    ]
    plan = Upload(
        far_group | {"uplink.select_by_mse": True, "uplink.mse_target": target}, 100, 6
    ).plan
    assert np.count_nonzero(plan.weights) == max(sizes, default=0)
    assert (plan.mse_designed or 0) <= target
    assert sum(design.used for design in plan.designs) == bool(sizes)


@pytest.mark.parametrize("bits", [1, 2, 8])
def test_quantization_is_unbiased_and_uses_its_levels(bits):
    rng = np.random.default_rng(0)
    values = rng.normal(size=1500).astype(np.float32)
    draws = np.array([quantize(values, bits, rng) for _ in range(2000)])
    step = np.ptp(values) / (2**bits - 1)
    assert np.abs(draws.mean(axis=0, dtype=float) - values).max() < 0.05 * step
    assert np.abs(draws - values).max() <= step
    assert len(np.unique(draws[:, :1024])) <= 2**bits


def test_payload_includes_range_and_index_bits():
    assert count_payload_bits(3000, 32) == 96_000
    assert count_payload_bits(3000, 4) == 12_000 + 3 * 64
    assert count_payload_bits(3000, 32, 0.01) == 30 * (32 + 12)
    assert count_payload_bits(3000, 32, 0.5) == 1500 * 32 + 3000


def test_top_k_sends_largest_values_and_keeps_residual():
    overrides = {"uplink.scheme": "tdma", "uplink.bits": 32, "uplink.top_k_fraction": 0.25}
    upload = Upload(overrides, count=1, updates=np.array([[1, -5, 3, 0.5]]))
    actual = [upload.receive_sum().tolist() for _ in range(3)]
    assert actual == [[0, -5, 0, 0], [0, 0, 6, 0], [0, -10, 0, 0]]
    assert upload.memory[0].tolist() == [3, 0, 3, 1.5]


@pytest.mark.parametrize(
    "overrides",
    [
        CASES["aging across blocks"] | {"channel.noise_dbm": -250},
        {"uplink.scheme": "tdma", "uplink.bits": 32, "uplink.top_k_fraction": 0.1},
    ],
)
def test_torch_and_numpy_give_equal_results(overrides):
    upload = Upload(overrides)
    updates, exact = torch.from_numpy(upload.updates), torch.from_numpy(upload.exact)
    transmission = Transmission(updates, exact, np.random.default_rng(1), {})
    actual = upload.uplink.receive(upload.request, upload.plan, transmission)
    assert actual.numpy() == pytest.approx(upload.receive_sum(), abs=1e-5)


@pytest.mark.parametrize("overrides", [{}, {"uplink.scheme": "tdma", "uplink.bits": 3}])
def test_torch_and_numpy_give_equal_mse(overrides):
    upload = Upload(overrides)
    updates, exact = torch.from_numpy(upload.updates), torch.from_numpy(upload.exact)
    transmission = Transmission(updates, exact, np.random.default_rng(1), {})
    error = upload.uplink.receive(upload.request, upload.plan, transmission) - exact
    assert error.square().mean().item() == pytest.approx(upload.measure_mse(), rel=0.05)


def test_quantization_mse_scales_with_step_squared():
    errors = [
        Upload({"uplink.scheme": "ofdma", "uplink.bits": bits}).measure_mse() for bits in (4, 8)
    ]
    assert errors[0] / errors[1] == pytest.approx((255 / 15) ** 2, rel=0.1)


def count_carried_bits(grid, grants, received_w):
    """Fill the grid cell by cell, and add up each device's bits slot by slot."""
    cells = np.full((grid.rbs, grants.end_slot), -1)
    for index, owner in enumerate(grants.owners):
        rows = slice(grants.first_rb[index], grants.first_rb[index] + grants.rb_count[index])
        columns = slice(grants.first_slot[index], grants.first_slot[index] + grants.slots[index])
        assert rows.stop <= grid.rbs and (cells[rows, columns] == -1).all()
        cells[rows, columns] = owner
    widths = np.array([(cells == k).sum(axis=0) for k in range(len(received_w))])
    snr = received_w[:, None] * grid.rbs / np.maximum(widths, 1)
    return (144 * widths * np.minimum(np.log2(1 + snr / 2), 7.4)).sum(axis=1)


@given(st.lists(st.floats(-1, 3), min_size=1, max_size=7), st.integers(1, 6), st.booleans())
def test_ofdma_carries_the_payload_in_the_fewest_slots(exponents, rbs, equal):
    grid, received_w = Grid(rbs, 30, 12, 1.0, 2.0, 7.4), 10 ** np.array(exponents)
    grants = allocate_ofdma(grid, 5000, received_w, equal)
    assert (count_carried_bits(grid, grants, received_w) >= 5000 * (1 - 1e-9)).all()
    assert grants.end_slot <= allocate_tdma(grid, 5000, received_w).end_slot or equal

    # With one slot fewer, the payload does not fit even in each device's highest-rate cells.
    length, widths = grants.end_slot - 1, np.arange(1, rbs + 1)
    cell_counts = []
    for power_w in received_w:
        per_slot = 144 * widths * np.minimum(np.log2(1 + power_w * rbs / widths / 2), 7.4)
        gains = np.sort(np.repeat(np.diff(per_slot, prepend=0), length))[::-1]
        cell_counts.append(1 + np.searchsorted(np.cumsum(gains), 5000))
    assert (max(cell_counts) * len(cell_counts) if equal else sum(cell_counts)) > rbs * length


@pytest.mark.parametrize("count", [3, 7, 30])
@pytest.mark.parametrize("scheme", ["ofdma", "tdma"])
def test_digital_grant_ends_when_payload_is_sent_under_block_fading(scheme, count):
    overrides = BLOCK_FADING | {
        "uplink.scheme": scheme,
        "channel.rician_k": 0,
        "channel.noise_dbm": -80,
    }
    upload = Upload(overrides, size=3000, count=count)
    request, grants = upload.request, upload.uplink.grants(upload.request)
    for k in range(count):
        carried = []
        for index in sorted(np.flatnonzero(grants.owners == k), key=grants.first_slot.__getitem__):
            slot = grants.first_slot[index] + np.arange(grants.slots[index])
            h = request.channels.true(np.array([k]), 0.002 + (slot // 4 + 0.5) * 4 * 5e-4)[:, :, 0]
            band = (grants.first_rb[index] + np.arange(grants.rb_count[index])) // 3
            snr = 10**-0.7 / len(band) * np.sum(np.abs(h[:, band]) ** 2, axis=2) / (1e-11 / 5)
            carried += (144 * np.minimum(np.log2(1 + snr / 10**0.3), 7.4).sum(axis=1)).tolist()
        assert sum(carried[:-1]) < 3000 * 8 + 3 * 64 <= sum(carried)
