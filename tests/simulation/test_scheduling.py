import numpy as np
import pytest
import torch

import netsim

THREE_OF_EIGHT = {"devices.count": 8, "scheduling.devices_per_round": 3, "uplink.scheme": "ideal"}


def get_uploaded_ids(trace):
    return trace.devices.query("status == 'uploaded'").groupby("round").device.agg(list).tolist()


def test_round_robin_cycles_through_devices(simulate):
    trace = simulate(THREE_OF_EIGHT | {"scheduling.policy": "round-robin", "rounds": 4})
    assert get_uploaded_ids(trace) == [[0, 1, 2], [3, 4, 5], [0, 6, 7], [1, 2, 3]]


def test_random_policy_is_uniform_and_unselected_devices_are_idle(simulate):
    devices = simulate(THREE_OF_EIGHT | {"scheduling.policy": "random", "rounds": 200}).devices
    fraction = (devices.status == "uploaded").groupby(devices.device).mean()
    assert fraction.tolist() == pytest.approx([3 / 8] * 8, abs=0.1)
    assert not devices.query("status == 'idle'")[["compute_j", "tx_j", "rx_j"]].any(axis=None)


def test_best_channel_selects_highest_gains_and_consumes_probe_energy(simulate):
    trace = simulate(THREE_OF_EIGHT | {"scheduling.policy": "best-channel", "rounds": 4})
    gain = np.linalg.norm(netsim.draw_channels(None, 4, THREE_OF_EIGHT), axis=2)
    assert get_uploaded_ids(trace) == np.sort(np.argsort(-gain)[:, :3]).tolist()
    idle = trace.devices.query("status == 'idle'")
    assert idle.tx_j.tolist() == pytest.approx([(10**-0.7 / 0.35 + 0.1) * 5e-4] * 20)


def test_proportional_fair_selects_far_devices_unlike_best_channel(simulate):
    overrides = THREE_OF_EIGHT | {
        "devices.groups.far": {"count": 4, "center_m": [900, 0, 0]},
        "rounds": 40,
    }
    upload_counts = {
        policy: simulate(overrides | {"scheduling.policy": policy})
        .devices.query("group == 'far'")
        .weight.count()
        for policy in ("best-channel", "proportional-fair")
    }
    assert upload_counts["best-channel"] == 0
    assert upload_counts["proportional-fair"] == pytest.approx(60, abs=10)


def test_most_battery_selects_highest_battery_levels(simulate):
    batteries = {"devices.battery_j": 5, "devices.groups.large": {"count": 3, "battery_j": 9}}
    assert (
        get_uploaded_ids(
            simulate(THREE_OF_EIGHT | batteries | {"scheduling.policy": "most-battery"})
        )
        == [[0, 1, 2]] * 2
    )


def test_largest_update_admits_highest_norms(train):
    trace = train(THREE_OF_EIGHT | {"scheduling.policy": "largest-update", "rounds": 1})
    assert get_uploaded_ids(trace) == [sorted(trace.devices.nlargest(3, "update_norm").device)]
    assert trace.devices.status.value_counts()["rejected"] == 5


def test_scheduler_plugin_selects_admits_and_sets_weights(simulate, write):
    path = write(
        "scheduler.py",
        """
        import numpy as np
        class EveryNth:
            def __init__(self, step):
                self.step = step
            def select(self, view):
                assert np.isnan(view.gain).sum() == (8 if view.round == 1 else 4)
                assert not view.battery_j.flags.writeable
                return view.candidates[:: self.step]
            def admit(self, view):
                assert (view.channel_age_s[view.candidates] < 0.01).all()
                assert view.participations[6] == view.round - 1
                return [6, 2], [3, 1]
        def select_first(view):
            return [0]
        """,
    )
    trace = simulate(
        THREE_OF_EIGHT | {"scheduling.policy": f"{path}:EveryNth", "scheduling.options.step": 2}
    )
    last = trace.devices.query("round == 2")
    assert last.status.tolist()[::2] == ["rejected", "uploaded", "rejected", "uploaded"]
    assert last.weight.dropna().tolist() == [0.25, 0.75]
    assert get_uploaded_ids(
        simulate(THREE_OF_EIGHT | {"scheduling.policy": f"{path}:select_first"})
    ) == [[0], [0]]


def test_availability_matches_exponential_sojourn_times(simulate):
    churn = {"devices.mean_online_s": 0.06, "devices.mean_offline_s": 0.02, "devices.count": 300}
    trace = simulate(churn | {"rounds": 20, "uplink.scheme": "ideal"})
    fraction = trace.devices.status.value_counts(normalize=True)
    assert fraction["offline"] == pytest.approx(0.25, abs=0.04)
    exposed_s = (trace.rounds.downlink_s + trace.rounds.compute_s).mean()
    assert fraction["uploaded"] / (1 - fraction["offline"]) == pytest.approx(
        np.exp(-exposed_s / 0.06), abs=0.03
    )


def test_server_waits_until_device_is_online(simulate):
    overrides = {"devices.mean_online_s": 50, "devices.mean_offline_s": 1e6, "devices.count": 2}
    assert simulate(overrides).rounds.participants.tolist() == [0, 1]


TWO_SPEEDS = {
    "devices.count": 4,
    "devices.groups.slow": {"count": 2, "frequency_ghz": 0.1},
    "aggregation.mode": "buffered",
    "aggregation.buffer_size": 2,
    "rounds": 14,
}


@pytest.mark.parametrize("scheme", ["aircomp", "ofdma", "tdma"])
def test_buffered_rounds_aggregate_while_slow_devices_compute(simulate, scheme):
    trace = simulate(TWO_SPEEDS | {"uplink.scheme": scheme})
    assert (trace.rounds.participants == 2).all()
    slow = trace.devices.query("device == 0").set_index("round")
    arrival_round = slow.index[slow.status == "uploaded"][0]
    assert arrival_round > 3
    assert slow.staleness[arrival_round] == arrival_round - 1
    assert slow.compute_s[2] == pytest.approx(trace.rounds.latency_s[1])
    synchronous = simulate(
        TWO_SPEEDS | {"aggregation.mode": "synchronous", "rounds": 1}
    ).devices.iloc[0]
    for column in ("compute_j", "compute_s", "macs"):
        assert slow.loc[:arrival_round, column].sum() == pytest.approx(synchronous[column])


def test_periodic_rounds_follow_period_and_weight_by_staleness(simulate):
    overrides = {
        "aggregation.mode": "periodic",
        "aggregation.period_s": 0.03,
        "aggregation.staleness_exponent": 2,
    }
    trace = simulate(TWO_SPEEDS | overrides)
    rounds = trace.rounds
    assert (rounds.start_s + rounds.downlink_s + rounds.compute_s).tolist() == pytest.approx(
        0.03 * np.arange(1, 15)
    )
    mixed = trace.devices[
        trace.devices["round"] == rounds["round"][rounds.participants == 4].iloc[0]
    ]
    expected = 1 / (1 + mixed.staleness.to_numpy(float)) ** 2
    assert expected.min() < 0.2
    assert mixed.weight.tolist() == pytest.approx(expected / expected.sum())


def test_buffer_of_all_devices_equals_synchronous_round(train, same_tables):
    buffered = {"aggregation.mode": "buffered", "aggregation.buffer_size": 4}
    same_tables(train({"devices.slowdown": 1}).path, train(buffered | {"devices.slowdown": 1}).path)


def test_asynchronous_selection_keeps_concurrency_constant(simulate):
    overrides = {
        "aggregation.mode": "buffered",
        "aggregation.buffer_size": 1,
        "devices.slowdown": 2,
    }
    trace = simulate(THREE_OF_EIGHT | overrides | {"scheduling.policy": "random", "rounds": 8})
    assert trace.rounds.selected.tolist() == [3] + [1] * 7


def test_short_period_causes_no_empty_rounds_or_staleness(simulate):
    trace = simulate({"aggregation.mode": "periodic", "aggregation.period_s": 1e-4, "rounds": 5})
    assert (trace.rounds.participants == 20).all()
    assert (trace.devices.staleness == 0).all()


def test_damping_scales_stale_step_by_discount(train):
    def train_weights(rounds, damp):
        overrides = {"aggregation": {"mode": "buffered", "buffer_size": 1, "damp_stale": damp}}
        trace = train(overrides | {"rounds": rounds, "uplink.scheme": "ideal"})
        return torch.load(trace.path / "model.pt")["1.weight"]

    before = train_weights(1, False)  # the second update to arrive has a staleness of 1
    torch.testing.assert_close(
        train_weights(2, True) - before, (train_weights(2, False) - before) / 2**0.5
    )


def test_proportional_fair_selects_above_average_gains(simulate):
    overrides = THREE_OF_EIGHT | {"channel.rician_k": 0, "server.antennas": 1, "rounds": 60}
    gain = np.abs(netsim.draw_channels(None, 60, overrides)[:, :, 0]) ** 2
    selected_ids = np.array(
        get_uploaded_ids(simulate(overrides | {"scheduling.policy": "proportional-fair"}))
    )
    assert np.take_along_axis(gain / gain.mean(axis=0), selected_ids, axis=1).mean() > 1.3
