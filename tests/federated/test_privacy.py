"""Differential privacy: the closed forms, and what the server learns from neighboring data sets."""

import dataclasses
import math

import numpy as np
import pytest
import torch
from pandas.testing import assert_frame_equal
from scipy.stats import norm

import netsim
from netsim import InputError
from netsim.federated.privacy import compute_epsilon
from netsim.link.blocks import get_true_csi
from netsim.link.information import compute_analog_information
from netsim.link.schemes import IdealUplink

PRIVATE = {"privacy.clip_norm": 0.1, "privacy.noise_multiplier": 2}
DRY = {"training.enabled": False}
# The simulator's own measurements, and results of the released model.
UNOBSERVED_COLUMNS = ["mse_measured", "noise_norm", "accuracy", "loss", "spike_rate"]


def test_epsilon_matches_published_values_and_definition():
    assert compute_epsilon(1, 1e-5) == pytest.approx(4.3772, abs=1e-4)
    assert compute_epsilon(2, 1e-5) == pytest.approx(9.9973, abs=1e-4)
    for mu, delta in [(1e-3, 1e-9), (0.3, 0.01), (20, 1e-5), (20, 0.9)]:
        epsilon = compute_epsilon(mu, delta)
        tail = math.exp(epsilon) * norm.cdf(-mu / 2 - epsilon / mu)
        assert norm.cdf(mu / 2 - epsilon / mu) - tail == pytest.approx(delta, rel=1e-6)
    assert compute_epsilon(1e-7, 1e-5) == 0
    assert compute_epsilon(1e6, 1e-5) == pytest.approx(5e11, rel=1e-4)


@pytest.mark.parametrize(
    ("overrides", "mu_per_round"),
    [
        ({"uplink.scheme": "tdma"}, 1),
        ({"uplink.scheme": "one-bit"}, 1),
        ({"uplink.scheme": "ideal"}, 1 / math.sqrt(4)),
        ({"aggregation.rule": "median"}, 1),
        ({"devices.groups.bad": {"count": 1, "attack": "gaussian"}}, 1 / math.sqrt(3)),
    ],
)
def test_epsilon_counts_only_noise_in_what_the_server_receives(run_tiny, overrides, mu_per_round):
    trace = run_tiny(PRIVATE | DRY | overrides).get_trace()
    expected = [compute_epsilon(mu_per_round * math.sqrt(count), 1e-5) for count in (1, 2, 3)]
    assert trace.rounds.epsilon.tolist() == pytest.approx(expected)
    assert trace.info["epsilon"] == pytest.approx(expected[-1])


def test_epsilon_counts_each_devices_own_uploads(run_tiny):
    overrides = {"scheduling": {"policy": "round-robin", "devices_per_round": 2}}
    rounds = run_tiny(PRIVATE | DRY | overrides | {"uplink.scheme": "tdma"}).get_trace().rounds
    expected = [compute_epsilon(math.sqrt(count), 1e-5) for count in (1, 1, 2)]
    assert rounds.epsilon.tolist() == pytest.approx(expected)


@pytest.mark.parametrize("noise_multiplier", [0, 0.5])
def test_one_antenna_epsilon_matches_measured_noise(create_simulation, noise_multiplier):
    overrides = {
        "privacy": {"clip_norm": 1e-3, "noise_multiplier": noise_multiplier},
        "uplink": {"scheme": "aircomp", "mse_target": 1e-7},
        "server.antennas": 1,
        "data.samples_per_device": 8,
        "model.options.hidden": [300],
    }
    simulation = create_simulation(overrides)
    before = simulation._parts.server.model.parameters
    epsilon = simulation.step().rounds.epsilon[0]
    noise_std = np.std(simulation._parts.server.model.parameters - before)
    assert noise_std == pytest.approx(
        math.sqrt(1e-7 + (noise_multiplier * 1e-3) ** 2 / 4), rel=0.02
    )
    assert epsilon == pytest.approx(compute_epsilon(2 * 0.25 * 1e-3 / noise_std, 1e-5), rel=0.03)


@pytest.mark.parametrize("is_paired", [True, False])
def test_information_matches_least_squares_receiver_over_all_antennas(run_tiny, is_paired):
    uploads = []

    class Recording(netsim.AirComp):
        def predict(self, request, plan):
            uploads.append((request, plan))

    overrides = {"uplink.scheme": Recording, "server.antennas": 3, "uplink.mse_target_db": -10}
    rounds = run_tiny(PRIVATE | DRY | overrides | {"rounds": 1}).get_trace().rounds
    ((request, plan),), rng, count = uploads, np.random.default_rng(0), 200_000
    link = plan.transceiver
    gains = get_true_csi(request, plan, link.blocks)[0] * link.transmit[0, :, None]
    values = 0.2 * rng.standard_normal((count, 4, 2)) @ [1, 1j * is_paired]
    noise = rng.standard_normal((count, 3, 2)) @ [1, 1j] * math.sqrt(link.blocks.noise_w / 2)
    received = values / (math.sqrt(2) * request.std) @ gains + noise
    observed = np.hstack([received.real, received.imag])
    # A Gaussian value of variance σ² has information I where its best estimate explains σ⁴ I.
    explained = np.var(observed @ np.linalg.lstsq(observed, values.real)[0], axis=0)
    request = dataclasses.replace(request, parameters=request.parameters + (not is_paired))
    information = compute_analog_information(request, plan, np.full(4, 0.2))
    np.testing.assert_allclose(information, explained / 0.2**4, rtol=0.03)
    if not is_paired:
        return
    assert rounds.epsilon[0] == pytest.approx(compute_epsilon(0.2 * information.max() ** 0.5, 1e-5))
    assert rounds.epsilon[0] > compute_epsilon(1 / math.sqrt(4), 1e-5)  # that of the sum alone


@pytest.mark.parametrize("scheme", ["aircomp", "tdma"])
def test_neighboring_data_sets_differ_only_within_the_sensitivity(create_simulation, scheme):
    def run_round(inputs, labels, privacy=PRIVATE):
        train_set = torch.utils.data.TensorDataset(torch.tensor(inputs), torch.tensor(labels))
        overrides = {"data.dataset": (train_set, test_set), "model.options.hidden": [6]}
        overrides |= {"uplink.scheme": scheme, "uplink.bits": 32}
        simulation = create_simulation(overrides | privacy)
        return simulation, simulation.step(), simulation._parts.server.model

    inputs, labels = np.random.default_rng(0).random((40, 5), np.float32), np.arange(40) % 2
    test_set = torch.utils.data.TensorDataset(torch.tensor(inputs), torch.tensor(labels))
    first, first_result, first_model = run_round(inputs, labels)
    indices = first._parts.learner.device_indices[0]
    for replacement in (50 * inputs[indices], 1e30):  # the second makes local training diverge
        other_inputs, other_labels = inputs.copy(), labels.copy()
        other_inputs[indices], other_labels[indices] = replacement, 1 - labels[indices]
        second, second_result, second_model = run_round(other_inputs, other_labels)
        for name in ("rounds", "devices", "blocks", "designs", "events"):
            frames = (getattr(result, name) for result in (first_result, second_result))
            assert_frame_equal(
                *(frame.drop(columns=UNOBSERVED_COLUMNS, errors="ignore") for frame in frames),
                check_exact=True,
            )
        views = first.get_view(), second.get_view()
        for field in dataclasses.fields(views[0]):
            if isinstance(value := getattr(views[0], field.name), np.ndarray):
                np.testing.assert_array_equal(value, getattr(views[1], field.name))
        assert first._parts.scheduler_state.correlation == second._parts.scheduler_state.correlation
        assert 0 < np.linalg.norm(first_model.parameters - second_model.parameters) <= 2 * 0.1 / 4
        # The buffers follow from the released parameters alone.
        released = dataclasses.replace(first_model, parameters=second_model.parameters)
        expected = first._parts.learner.estimate_buffers(released)
        np.testing.assert_array_equal(second_model.buffers, expected)
    public = [run_round(inputs, each, {})[1].devices.update_norm for each in (labels, other_labels)]
    assert not public[0].equals(public[1])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"privacy.clip_norm": None}, "requires privacy.clip_norm"),
        ({"privacy.noise_multiplier": 0, "uplink.scheme": "ofdma"}, "ε would be infinite"),
        ({"privacy.noise_multiplier": 0, "uplink.scheme": "one-bit"}, "ε would be infinite"),
        ({"model.spiking": True, "devices.hardware": "neuromorphic"}, "spike count"),
        ({"scheduling.policy": "largest-update"}, "keeps from the server"),
        ({"devices.groups.bad": {"count": 1, "attack": "sign-flip"}}, "honest devices' updates"),
    ],
)
def test_configuration_with_false_epsilon_is_rejected(create_simulation, overrides, message):
    with pytest.raises(InputError, match=message):
        create_simulation(PRIVATE | DRY | {"model.options.hidden": [4]} | overrides)


def test_ideal_uplink_that_reads_single_updates_gets_no_credit_for_the_sum(run_tiny):
    class FirstUpdate(IdealUplink):
        def receive(self, request, plan, sent):
            return next(iter(sent.updates))

    actual, expected = (
        run_tiny(PRIVATE | DRY | {"uplink.scheme": scheme}).get_trace().rounds.epsilon.tolist()
        for scheme in (FirstUpdate, "tdma")
    )
    assert actual == pytest.approx(expected)
