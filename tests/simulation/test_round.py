"""One synchronous round in one cell, against closed forms."""

import numpy as np
import pandas as pd
import pytest
import torch

import netsim
from netsim.training import LocalTask, build_learner

PHASES = ["downlink_s", "compute_s", "control_s", "design_s", "uplink_s", "backhaul_s"]
LINEAR = {"model.name": "mlp", "model.options.hidden": [], "model.spiking": False}  # d = 650


@pytest.fixture
def two_devices(write):
    """Two devices, one antenna, one resource block, and channels of power 4e-9 and 1e-9."""
    channel = write(
        "fixed.py",
        """
        import numpy as np
        def channel(paths):
            return np.sqrt(np.array([[4e-9], [1e-9]]))[paths.devices]
        """,
    )
    profile_path = write(
        "chip.toml",
        "nominal_ghz = 0.001\nmacs_per_cycle = 2\nmac_pj = 1e6\nstatic_power_w = 0.5\n"
        "voltage_curve = [[0, 0], [0.001, 1]]",
    )
    return LINEAR | {
        "rounds": 1,
        "devices": {
            **{"count": 2, "hardware": profile_path, "battery_j": 10, "max_power_dbm": 20},
            **{"amplifier_efficiency": 0.5, "circuit_power_w": 0.1},
            **{"rx_power_w": 0.2, "idle_power_w": 0.01},
            "groups": {"slow": {"count": 1, "frequency_ghz": 0.0005}},
        },
        "server": {
            "antennas": 1,
            "static_power_w": 2,
            "design_power_w": 7,
            "amplifier_efficiency": 0.25,
        },
        "channel": {"model": f"{channel}:channel", "noise_dbm": -70},
        "downlink": {"power_dbm": 30, "noise_dbm": 10 * np.log10(1e-6 / 15)},
        "control.noise_dbm": -70,
        "uplink": {
            **{"bandwidth_mhz": 0.2, "subcarrier_spacing_khz": 15, "snr_gap_db": 0},
            **{"design_fixed_s": 0.004, "design_step_s": 0},
        },
    }


def test_aircomp_round_matches_closed_form(simulate, two_devices):
    # A slot is 1 ms and carries 144 symbols.
    # Broadcast: SNR 15, 4 bits a symbol; 650 × 32 bits take 37 slots.
    # Compute: 160 samples × 640 × 2 MACs = 102,400 cycles: 204.8 ms and 102.4 ms. The MACs cost
    #   0.2048 J at the nominal clock, and a quarter of that at half of it.
    # Control: 1 slot of pilots; 128 bits at SNR 4 and 1 take a slot each; 1 slot of feedback.
    # Upload: 325 symbols take 3 slots. The weaker sends 0.1 W, and the stronger a quarter of it.
    trace = simulate(two_devices)
    row, devices = trace.rounds.iloc[0], trace.devices
    assert row[PHASES].tolist() == [0.037, 0.2048, 0.004, 0.004, 0.003, 0]
    assert row.latency_s == row.end_s == 0.2528
    expected = {
        "compute_j": [0.0512 + 0.5 * 0.2048, 0.2048 + 0.5 * 0.1024],
        "tx_j": [0.3 * 0.002 + 0.15 * 0.003, 0.3 * 0.002 + 0.3 * 0.003],
        "rx_j": [0.2 * 0.038] * 2,
        "idle_j": [0.01 * 0.005, 0.01 * (0.005 + 0.1024)],
    }
    spent_j = np.sum(list(expected.values()), axis=0)
    expected |= {"battery_j": 10 - spent_j, "tx_power_w": [0.025, 0.1], "macs": [204_800] * 2}
    for column, values in expected.items():
        assert devices[column].tolist() == pytest.approx(values, rel=1e-12), column
    assert row.energy_j == pytest.approx(spent_j.sum(), rel=1e-12)
    assert row.server_j == pytest.approx(2 * 0.2528 + 4 * 0.038 + 7 * 0.004, rel=1e-12)
    assert row.mse_predicted == pytest.approx(0.25 * 1e-10 / (0.1 * 1e-9))
    grant = trace.blocks.iloc[0]
    assert (grant.start_s, grant.rb_count, grant.slots, grant.device) == (0.2498, 1, 3, pd.NA)
    assert trace.events.kind.drop_duplicates().tolist() == [
        *("round-start", "select", "broadcast-start", "broadcast-end", "train-start", "train-end"),
        *(
            "report",
            "design-start",
            "design-end",
            "upload-start",
            "upload-end",
            "update",
            "round-end",
        ),
    ]


def test_tdma_round_matches_closed_form(simulate, two_devices):
    # 650 × 8 + 64 bits at log2(5) and 1 bits a symbol.
    trace = simulate(two_devices | {"uplink.scheme": "tdma", "uplink.digital_power": "full"})
    assert trace.blocks.slots.tolist() == [16, 37]
    assert trace.devices.tx_j.tolist() == pytest.approx([0.3 * 0.018, 0.3 * 0.039])
    assert (trace.rounds.uplink_s[0], trace.rounds.design_s[0]) == (0.053, 0)

    min_power = simulate(two_devices | {"uplink.scheme": "tdma"})
    assert min_power.blocks.equals(trace.blocks)
    snr = 2 ** (5264 / 144 / np.array([16, 37])) - 1
    assert min_power.devices.tx_power_w.tolist() == pytest.approx(snr * 1e-10 / [4e-9, 1e-9])


@pytest.mark.parametrize("fading", ["round", "block"])
def test_power_does_not_increase_beyond_rate_cap(simulate, fading):
    overrides = {"uplink.scheme": "ofdma", "channel.fading": fading, "rounds": 1}
    low, high = (simulate(overrides | {"devices.max_power_dbm": dbm}) for dbm in (13, 23))
    assert high.rounds.uplink_s.equals(low.rounds.uplink_s)
    assert high.devices.tx_power_w.tolist() == pytest.approx(low.devices.tx_power_w.tolist())


def test_admit_excludes_only_low_battery_device(simulate):
    far_device = {"devices.groups.far": {"count": 1, "center_m": [2500, 0, 0]}, "devices.count": 20}
    tdma = {"uplink.scheme": "tdma", "channel.noise_dbm": -50, "devices.battery_j": 3, "rounds": 1}
    assert (
        simulate(far_device | tdma).devices.status.tolist() == ["low-battery"] + ["uploaded"] * 19
    )


def test_unbounded_upload_is_excluded_or_raises(simulate):
    high_noise = {"uplink.scheme": "tdma", "channel.noise_dbm": 100}
    assert set(simulate(high_noise | {"devices.battery_j": 9}).devices.status) == {"low-battery"}
    with pytest.raises(netsim.RunError, match="over 50 years"):
        simulate(high_noise)


# The fast device's cumulative energy: 7.4 mJ at the broadcast's end (37 ms), 263.4 mJ at 139.4 ms,
# 264.424 mJ at its pilot's start (241.8 ms), and 265.034 mJ at the design's start (244.8 ms).
@pytest.mark.parametrize(
    ("battery_j", "death_s"),
    [(0.002, 0.01), (0.1074, 0.077), (0.2639, 0.1894), (0.264574, 0.2423), (0.265054, 0.2468)],
    ids=["broadcast", "training", "waiting", "pilots", "design"],
)
def test_device_dies_when_battery_reaches_zero(simulate, two_devices, battery_j, death_s):
    trace = simulate(two_devices | {"devices.groups.weak": {"count": 1, "battery_j": battery_j}})
    assert trace.events.query("kind == 'death'").time_s.tolist() == pytest.approx(
        [death_s], abs=2e-9
    )
    assert trace.devices.status.tolist() == ["uploaded", "dead"]
    assert trace.devices.weight[0] == 1
    assert trace.devices.battery_j[1] == 0
    assert trace.devices.loc[1, ["compute_j", "tx_j", "rx_j", "idle_j"]].sum() == pytest.approx(
        battery_j
    )


@pytest.mark.parametrize(("margin_j", "expected_used"), [(0.0008, [True]), (0.001, [False, True])])
def test_device_without_energy_for_upload_is_excluded(
    simulate, two_devices, margin_j, expected_used
):
    # The upload costs 0.9 mJ at full power, and with the design and feedback 1.14 mJ.
    trace = simulate(
        two_devices | {"devices.groups.weak": {"count": 1, "battery_j": 0.265034 + margin_j}}
    )
    assert trace.devices.status.tolist() == ["uploaded", "low-battery"]
    assert trace.designs.used.tolist() == expected_used
    assert trace.rounds.design_s[0] == 0.004 * len(expected_used)


def test_late_device_is_dropped_and_consumes_partial_energy(simulate, two_devices):
    trace = simulate(two_devices | {"scheduling.deadline_s": 0.037 + 0.1536})
    assert trace.devices.status.tolist() == ["late", "uploaded"]
    assert trace.devices.compute_j[0] == pytest.approx(0.75 * 0.1536)
    assert trace.devices.macs[0] == pytest.approx(0.75 * 204_800)
    assert (trace.rounds.compute_s[0], trace.devices.weight[1]) == (0.1536, 1)


def test_deadline_clock_finishes_at_deadline(simulate):
    overrides = {"scheduling.deadline_s": 0.04, "devices.slowdown": 0.3}
    overrides["devices.hardware"] = "ideal-dvfs"
    fixed, scaled = simulate(overrides), simulate(overrides | {"devices.frequency_ghz": "deadline"})
    assert (scaled.devices.status == "uploaded").all()
    assert (scaled.rounds.downlink_s + scaled.rounds.compute_s).tolist() == pytest.approx(
        [0.04] * 2
    )
    assert (scaled.devices.frequency_ghz < 1).all()
    assert scaled.devices.compute_j.sum() < fixed.devices.compute_j.sum()


def test_slowdown_factor_has_configured_mean(simulate):
    overrides = {"devices.count": 2000, "rounds": 1, "uplink.scheme": "ideal"}
    slowdown_factor = (
        simulate(overrides | {"devices.slowdown": 0.5}).devices.compute_s
        / simulate(overrides).devices.compute_s
    )
    assert slowdown_factor.min() >= 1
    assert (slowdown_factor.mean(), slowdown_factor.std()) == pytest.approx((1.5, 0.5), rel=0.08)


def test_airtime_scales_with_device_count_and_bandwidth(simulate):
    def get_airtime_s(scheme, count, rb_count=50):
        large_model = {
            "model.name": "mlp",
            "model.options.hidden": [1870],
            "rounds": 1,
        }  # d = 142,130
        overrides = {
            "uplink.scheme": scheme,
            "devices.count": count,
            "uplink.resource_blocks": rb_count,
        }
        return simulate(large_model | overrides).rounds.uplink_s[0]

    assert get_airtime_s("aircomp", 2) == get_airtime_s("aircomp", 30) == 10 * 5e-4
    assert get_airtime_s("aircomp", 2, 25) == 20 * 5e-4
    assert get_airtime_s("tdma", 30) == pytest.approx(15 * get_airtime_s("tdma", 2))


def test_data_noise_changes_only_mse(simulate):
    full_power = {"uplink.power_control": "zero-forcing"}
    low_noise, high_noise = (
        simulate(full_power | {"channel.noise_dbm": dbm}).rounds for dbm in (-90, -20)
    )
    assert high_noise[[*PHASES, "energy_j"]].to_numpy() == pytest.approx(
        low_noise[[*PHASES, "energy_j"]].to_numpy()
    )
    assert (high_noise.mse_predicted / low_noise.mse_predicted).tolist() == pytest.approx([1e7] * 2)


def test_ideal_round_equals_weighted_fedavg(train):
    unequal = {"data.partition": "unequal", "uplink.scheme": "ideal", "rounds": 1}
    trace = train(unequal)
    learner = build_learner(netsim.load_scenario(trace.path / "scenario.toml"))
    start, sizes = learner.get_initial_state(), trace.devices.samples.to_numpy()
    assert sizes.max() > 2 * sizes.min()
    results = list(learner.train(start, map(LocalTask, range(4)), 1))
    parameters = sum(
        n * (start.parameters + result.update) for n, result in zip(sizes, results, strict=True)
    )
    buffers = sum(n * result.buffers for n, result in zip(sizes, results, strict=True))
    mean = type(start)(np.float32(parameters / sizes.sum()), np.float32(buffers / sizes.sum()))
    learner.save(mean, trace.path / "expected.pt")
    torch.testing.assert_close(
        torch.load(trace.path / "model.pt"), torch.load(trace.path / "expected.pt")
    )
    assert trace.rounds.mse_measured[0] == 0
    assert trace.devices.update_norm.tolist() == pytest.approx(
        [np.linalg.norm(result.update) for result in results]
    )


def test_measured_mse_matches_prediction(train):
    rounds = train({"rounds": 12, "channel.noise_dbm": -60}).rounds
    assert (rounds.mse_measured / rounds.mse_predicted).mean() == pytest.approx(1, rel=0.05)
    assert (rounds.noise_norm**2).tolist() == pytest.approx((922 * rounds.mse_measured).tolist())


def test_quantized_broadcast_is_shorter_and_changes_updates(train):
    narrow = {"uplink.bandwidth_mhz": 1, "rounds": 1}
    exact, quantized = train(narrow), train(narrow | {"downlink.bits": 2})
    assert quantized.rounds.downlink_s[0] < exact.rounds.downlink_s[0] / 5
    assert not np.allclose(quantized.devices.update_norm, exact.devices.update_norm, rtol=1e-3)


def test_seed_and_resolved_scenario_reproduce_tables(train, same_tables, tmp_path):
    overrides = {"devices.speed_mps": 2, "devices.slowdown": 1, "devices.battery_j": 9}
    first = train(overrides)
    same_tables(first.path, train(overrides | {"storage.update_budget_mb": 0}).path)
    same_tables(first.path, netsim.run(first.path / "scenario.toml", tmp_path / "again").path)
    assert not train(overrides | {"seed": 2}).rounds.loss.equals(first.rounds.loss)
    other = train(overrides | {"uplink.scheme": "tdma"}).devices
    shared = ["x_m", "gain_db", "update_norm", "compute_s"]
    assert other[shared][:4].equals(first.devices[shared][:4])


def test_designs_at_node_limit_are_counted(simulate):
    trace = simulate({"channel.rician_k": 0, "uplink.max_nodes": 3})
    assert trace.info["designs_at_limit"] == 2 == trace.designs.hit_limit.sum()
    assert (trace.designs.lower_bound < trace.designs.value).all()
    assert not trace.designs.certified.any()


def test_block_fading_adds_one_design_delay_per_block(simulate):
    overrides = {
        "channel.fading": "block",
        "channel.coherence_slots": 2,
        "channel.coherence_rbs": 3,
    }
    trace = simulate(overrides | {"uplink.resource_blocks": 4, "rounds": 1, "devices.speed_mps": 3})
    assert trace.designs.block.tolist() == list(range(3 * 2))
    assert trace.designs.value.is_unique
    assert trace.rounds.design_s[0] == pytest.approx(trace.designs.delay_s.sum())


@pytest.mark.parametrize(("devices", "expected_ms"), [(4, 4.664), (20, 8.712)])
def test_sdr_delay_depends_on_problem_size(simulate, devices, expected_ms):
    overrides = {"uplink.beamformer": "sdr", "server.antennas": 8, "devices.count": devices}
    assert 1e3 * simulate(overrides).designs.delay_s.to_numpy() == pytest.approx(expected_ms)
