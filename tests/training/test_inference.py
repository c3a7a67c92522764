"""The cost of one test sample, and rebuilding a run's network."""

import numpy as np
import pytest
import torch

import netsim
from netsim.data.datasets import load_dataset
from netsim.errors import InputError

KEYS = {"model.encoding": "direct", "evaluation.max_samples": "none", "uplink.scheme": "ideal"}
KEYS |= {"devices.hardware": "neuromorphic", "evaluation.every_rounds": 2}


def load_test_set(trace):
    split = load_dataset(netsim.load_scenario(trace.path / "scenario.toml").data, 1, 3).test
    return split.get_inputs(np.arange(len(split))), split.labels


def test_inference_cost_matches_a_manual_count(train):
    trace = train(KEYS | {"devices.groups.cpu": {"count": 1, "hardware": "ideal-dvfs"}})
    network, (inputs, labels), spikes = netsim.load_network(trace.path), load_test_set(trace), []
    network.model[3].register_forward_hook(lambda module, args, output: spikes.append(output.sum()))
    assert (network(inputs).argmax(1).numpy() == labels).mean() == trace.rounds.accuracy[1]

    first_macs, last_macs, updates = 3 * 64 * 12, 3 * 12 * 10, 3 * 12
    accumulates = 10 * spikes[0].item() / len(labels)
    weight_count, value_count = 64 * 12 + 2 * 12 + 12 * 10 + 10, 3 * (64 + 12 + 10) + 2 * updates
    memory_bytes = 4 * (weight_count + value_count) + 3 * 12 / 8
    event_s = (first_macs + accumulates + updates) / 64e9
    event_pj = 4.6 * first_macs + 0.9 * accumulates + 5.5 * updates + 1.25 * memory_bytes
    dense_s = ((first_macs + last_macs) / 32 + updates / 8) / 1e9
    assert accumulates > 0 and trace.rounds.inference_s.isna().tolist() == [True, False]
    assert trace.rounds.inference_s[1] == pytest.approx((3 * event_s + dense_s) / 4, 1e-6, 0)
    expected_j = (3 * (event_pj * 1e-12 + 0.02 * event_s) + 0.4 * dense_s) / 4
    assert trace.rounds.inference_j[1] == pytest.approx(expected_j, 1e-6, 0)


def test_inference_counts_match_spikingjelly():
    op_counter = pytest.importorskip("spikingjelly.activation_based.op_counter")
    from spikingjelly.activation_based import neuron

    from netsim.training import build_learner

    torch.manual_seed(0)
    layers = torch.nn.Linear(64, 30, bias=False), torch.nn.Linear(30, 10, bias=False)
    model = torch.nn.Sequential(torch.nn.Flatten(), layers[0], neuron.IFNode(0.3), layers[1])
    keys = {"model.name": model, "model.encoding": "direct", "model.time_steps": 3}
    learner = build_learner(netsim.load_scenario(None, keys))
    macs, accumulates, *_ = learner.evaluate(learner.get_initial_state()).operation_counts[1]
    x = torch.from_numpy(learner.dataset.test.get_inputs(learner.test_indices))
    counters = [op_counter.MACCounter(), op_counter.SynOpCounter()]
    with torch.no_grad(), op_counter.DispatchCounterMode(counters):
        for _ in range(3):
            model.eval()(x)
    assert accumulates > 0
    assert [macs, accumulates] == pytest.approx([c.get_total() / len(x) for c in counters])


def test_load_network_rejects_invalid_input(train, simulate):
    with pytest.raises(InputError, match=r"model\.pt does not exist"):
        netsim.load_network(simulate({"uplink.scheme": "ideal"}).path)
    network = netsim.load_network(train({"uplink.scheme": "ideal", "rounds": 1}).path)
    with pytest.raises(InputError, match=r"expected \(batch, \*\(1, 8, 8\)\)"):
        network(np.zeros((2, 64)))
    with pytest.raises(InputError, match=r"expects values in \[0, 1\]"):
        network(np.full((2, 1, 8, 8), 16))
