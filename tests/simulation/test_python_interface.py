"""`Simulation`, and the protocols that a user's objects implement."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

import netsim
from netsim.simulation.recorder import RoundRecorder

TABLES = ("rounds", "devices", "blocks", "designs", "events")
DRY = {"rounds": 5, "training.enabled": False, "devices.count": 6, "devices.speed_mps": 3}
PROBING = {"scheduling.policy": "proportional-fair", "scheduling.devices_per_round": 3}
BUFFERED = {"aggregation.mode": "buffered", "aggregation.buffer_size": 2, "devices.slowdown": 1}
IDEAL = {"uplink.scheme": "ideal"}


def assert_equal_traces(actual, expected):
    for name in TABLES:
        pd.testing.assert_frame_equal(actual.table(name), expected.table(name), check_exact=True)


def load_parameters(trace):
    state = torch.load(trace.path / "model.pt")
    return torch.cat(
        [v.ravel() for k, v in state.items() if k.endswith(("weight", "bias"))]
    ).numpy()


@pytest.mark.parametrize("changes", [{}, PROBING, PROBING | BUFFERED])
def test_stepping_gives_the_tables_of_run_and_writes_no_file(
    changes, simulate, tmp_path, monkeypatch
):
    expected = simulate(DRY | changes)
    (empty := tmp_path / "empty").mkdir()
    monkeypatch.chdir(empty)
    with netsim.Simulation(DRY | changes) as simulation:
        while not simulation.finished:
            view = simulation.get_view()
            view.predict_cost(view.candidates)
            result = simulation.step()
            assert result.rounds["round"].item() == view.round == simulation.progress.rounds
    assert_equal_traces(simulation.get_trace(), expected)
    assert result.devices.equals(expected.devices.tail(6).reset_index(drop=True))
    assert not list(empty.iterdir())
    with pytest.raises(netsim.RunError, match="has ended"):
        simulation.step()


def test_simulation_closed_after_get_view_resumes_to_the_same_tables(simulate, tmp_path):
    changes = DRY | PROBING | {"devices.battery_j": 5}
    with netsim.Simulation(changes, tmp_path / "stepped") as simulation:
        simulation.step()
        simulation.step()
        simulation.get_view()
        assert len(simulation.get_trace().rounds) == 2
    assert netsim.load(tmp_path / "stepped").info["status"] == "interrupted"
    assert_equal_traces(netsim.run(changes, tmp_path / "stepped", resume=True), simulate(changes))


def test_decision_of_a_round_that_never_ran_is_made_again(simulate, tmp_path):
    changes = DRY | {"scheduling.policy": "round-robin", "scheduling.devices_per_round": 2}
    with netsim.Simulation(changes, tmp_path / "stepped") as simulation:
        simulation.step()
        simulation.ask_scheduler()
    assert_equal_traces(netsim.run(changes, tmp_path / "stepped", resume=True), simulate(changes))


def test_scheduler_and_uplink_share_their_file(simulate, write):
    file = write(
        "shared_state.py",
        """
        import netsim
        SELECTED = []
        def select(view):
            SELECTED.append(view.round)
            return view.candidates
        class Counting(netsim.Tdma):
            def predict(self, request, plan):
                return len(SELECTED)
        """,
    )
    trace = simulate({"scheduling.policy": f"{file}:select", "uplink.scheme": f"{file}:Counting"})
    assert trace.rounds.mse_predicted.tolist() == [1, 2]


@pytest.mark.parametrize("name", ["AirComp", "Ofdma", "Tdma"])
def test_unchanged_subclass_equals_the_builtin_uplink(name, train):
    subclass = type("Mine", (getattr(netsim, name),), {})
    assert_equal_traces(train({"uplink.scheme": subclass}), train({"uplink.scheme": name.lower()}))


def test_digital_subclass_cannot_send_below_the_required_power(simulate):
    class Silent(netsim.Ofdma):
        def plan(self, request):
            return netsim.Plan(request.weights, 0 * request.max_power_w)

    with pytest.raises(netsim.InputError, match="gives device 0 0 W; its grants need"):
        simulate({"uplink.scheme": Silent})


def test_channel_plugin_changes_under_block_fading(simulate):
    def rayleigh(paths):
        return np.sqrt(paths.gain)[:, None] * paths.gaussian()

    changes = {"channel.fading": "block", "channel.csi": "estimated", "devices.speed_mps": 5}
    builtin = simulate(changes | {"channel.rician_k": 0})
    plugin = simulate(changes | {"channel.model": rayleigh})
    assert plugin.rounds.mse_predicted[0] == pytest.approx(
        builtin.rounds.mse_predicted[0], rel=1e-3
    )
    assert plugin.devices.gain_db[:20].tolist() == pytest.approx(
        builtin.devices.gain_db[:20].tolist()
    )


class DoubleStep(netsim.ServerOptimizer):
    def compute_step(self, update, learning_rate):
        return 2 * learning_rate * update


@pytest.mark.parametrize(
    "changes",
    [
        {"aggregation.server_optimizer": DoubleStep},
        {
            "aggregation.rule": lambda vectors, weights: (
                2 * netsim.Aggregator().aggregate(vectors, weights)
            )
        },
        {"aggregation.transforms": [lambda update, rng: update.map_vectors(lambda v: 2 * v)]},
    ],
)
def test_each_stage_of_the_update_path_can_scale_the_step(changes, train):
    expected = train(IDEAL | {"aggregation.server_learning_rate": 2})
    assert load_parameters(train(IDEAL | changes)) == pytest.approx(load_parameters(expected))


class Echo(netsim.ClientAlgorithm):
    """FedAvg with a second vector each way, and a counter of each device's uploads."""

    upload_names = ("update", "count")
    broadcast_names = ("mean_count",)
    state_names = ("count",)

    def __init__(self):
        self.seen = []

    def build_payload(self, client, update):
        self.seen.append(
            (client.device, client.state["count"][0], client.broadcast["mean_count"][0])
        )
        client.state["count"] = client.state["count"] + 1
        return {"update": update, "count": client.state["count"]}

    def combine(self, server, sums):
        server.broadcast["mean_count"] = sums["count"]
        return sums["update"]


def test_algorithm_is_charged_for_each_vector(simulate):
    changes = {"uplink.scheme": "tdma", "uplink.bandwidth_mhz": 1, "model.name": "mlp", "rounds": 1}
    one, two = simulate(changes).rounds, simulate(changes | {"training.algorithm": Echo}).rounds
    assert two.uplink_s[0] == pytest.approx(2 * one.uplink_s[0], rel=0.03)
    assert two.downlink_s[0] == pytest.approx(2 * one.downlink_s[0], rel=0.03)


def test_device_state_is_committed_only_after_an_upload_and_resumes(train):
    class AdmitEven:
        def admit(self, view):
            return [0]

    changes = IDEAL | {"scheduling.policy": AdmitEven, "devices.count": 2}
    changes |= {"storage.update_budget_mb": 0}
    first = train(changes | {"training.algorithm": Echo()})
    algorithm = Echo()
    train(changes | {"training.algorithm": algorithm, "rounds": 3}, out=first.path, resume=True)
    assert algorithm.seen == [(0, 0, 0), (1, 0, 0), (0, 1, 1), (1, 0, 1), (0, 2, 2), (1, 0, 2)]


def test_gradient_offset_and_loss_reach_local_training(train):
    class Constant(netsim.ClientAlgorithm):
        def compute_loss(self, logits, labels, model):
            return 0 * logits.sum()

        def compute_gradient_offset(self, client):
            return np.ones_like(client.parameters)

    devices = train(IDEAL | {"training.algorithm": Constant}).devices
    assert devices.update_norm.tolist() == pytest.approx([2 * 0.1 * 922**0.5] * 8, rel=1e-5)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("aggregation.server_optimizer", lambda update, rate: update[1:], r"shape \(921,\)"),
        ("aggregation.rule", lambda vectors, weights: None, "returned a NoneType"),
        ("aggregation.transforms", [lambda update, rng: None], "must return a ClientUpdate"),
        ("aggregation.transforms", [lambda u, rng: replace(u, vectors={})], "upload_names"),
        ("training.algorithm", DoubleStep, "must subclass netsim.ClientAlgorithm"),
    ],
)
def test_invalid_result_names_the_key(key, value, message, train):
    with pytest.raises(netsim.InputError, match=f"^{key}: .*{message}"):
        train({key: value})


def test_misspelled_column_is_an_error():
    with pytest.raises(KeyError, match="mse_predictd"):
        RoundRecorder(1, 2).record(mse_predictd=1.0)


@pytest.mark.parametrize("damage", ["missing", "extra", "shape"])
def test_checkpoint_with_other_keys_is_rejected(damage, simulate):
    from netsim.storage import checkpoint

    path = simulate().path
    stored = checkpoint.load_state(path / "checkpoint" / "state.npz")
    energy = stored["state"]["energy"]
    if damage == "missing":
        del energy["level_j"]
    else:
        energy["level_j" if damage == "shape" else "charge_j"] = np.zeros(3)
    checkpoint.save_state(path / "checkpoint" / "state.npz", stored)
    with pytest.raises(netsim.InputError, match=r"does not match.*(level|charge)_j"):
        simulate({"rounds": 3}, out=path, resume=True)
