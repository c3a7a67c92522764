"""Work counts against hand counts and torch's FLOP counter."""

from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from netsim.config import load_scenario
from netsim.config.learning import ModelConfig
from netsim.core.records import Operations, Work
from netsim.data.datasets import BUILTIN_SPECS
from netsim.data.samples import DatasetSpec
from netsim.training import LocalTask, build_learner
from netsim.training.kernels.cpu.layers import CPU_CLASSES
from netsim.training.kernels.rewrite import build_fused_model
from netsim.training.network import Network
from netsim.training.neurons import LIF
from netsim.training.operation_counter import OperationCounter
from netsim.training.probe import summarize_plugin

PLUGIN_FILE = str(Path(__file__).with_name("plugin_models.py"))


def create_learner(keys):
    return build_learner(
        load_scenario(None, {"training.device": "cpu", "training.threads": 1} | keys)
    )


def measure_work(keys):
    learner = create_learner(keys)
    if (state := learner.get_initial_state()) is not None:
        return next(learner.train(state, [LocalTask(0)], 1)).work
    dense, event_driven = learner.estimate_operations([0], learner.default_step_counts[0])[0]
    return Work(Operations(*dense), Operations(*event_driven), learner.expected_spike_rate)


@pytest.mark.parametrize("fused", [False, True])
def test_small_network_matches_manual_count(fused):
    first, second = nn.Linear(4, 3, bias=False), nn.Linear(3, 2, bias=False)
    first.weight.data = torch.tensor([[2.0, 0, 0, 0], [0, 0.6, 0, 0], [0, 0, 0, 0]])
    model = nn.Sequential(first, LIF(ModelConfig(time_steps=2)), second)
    runner, counter = (
        build_fused_model(CPU_CLASSES, model) if fused else model,
        OperationCounter(spiking=True),
    )
    # Five input spikes. The first neuron fires twice, the second once, and the third never.
    with counter.hook_neurons(runner), counter:
        runner(torch.tensor([[1.0, 1, 0, 0], [1, 1, 0, -1]]))
    work = counter.totals.to_work(6 * (12 + 6))

    updates = 2 * 2 * 3  # passes × steps × neurons
    # The first layer has two passes, as its input needs no gradient. The second has three.
    values = 2 * (8 + 6) + 3 * (6 + 4) + 2 * updates + 6 * (12 + 6)
    assert work.dense == Operations(2 * 2 * 12 + 3 * 2 * 6, 0, updates, 4 * values)
    bits = 2 * 8 + 2 * 6
    assert work.event_driven == Operations(
        macs=2 * 6,
        accumulates=2 * (5 * 3 + 3 * 2),
        neuron_updates=updates,
        memory_bytes=4 * (values - bits) + bits / 8,
    )
    assert work.spike_rate == 3 / 6


@pytest.mark.parametrize(
    "name, spiking",
    [
        ("mlp", True),
        ("convnet", True),
        ("convnet", False),
        ("resnet18", True),
        (f"{PLUGIN_FILE}:stepwise", True),
        (f"{PLUGIN_FILE}:plain_sequential", True),
        (f"{PLUGIN_FILE}:whole_sequence", True),
        (f"{PLUGIN_FILE}:recurrent", True),
        (f"{PLUGIN_FILE}:Awkward", True),
    ],
)
def test_dense_macs_match_torch_flop_counter(name, spiking):
    keys = {"model.name": name, "model.spiking": spiking, "model.time_steps": 3}
    keys |= {"training.batch_size": 4, "training.local_steps": 2}
    plain = create_learner(keys | {"training.kernels": "plain"})
    with FlopCounterMode(display=False) as counter:
        for _ in range(2):
            inputs = np.full((4, 1, 8, 8), 0.5, np.float32)
            plain.network(inputs, np.random.default_rng(0)).sum().backward()
    trained, estimated = measure_work(keys), measure_work(keys | {"training.enabled": False})
    assert trained.dense.macs == pytest.approx(counter.get_total_flops() / 2, rel=1e-12)
    assert vars(estimated.dense) == pytest.approx(vars(trained.dense), rel=1e-12)


@pytest.mark.parametrize(
    "name, options, macs",
    [
        ("depthwise", {}, 2 * 64 * 16 * 9 + 3 * (64 * 16 * 9 + 64 * 16 * 2 * 4 + 1024 * 10)),
        ("ByRows", {"kind": "attention"}, 2 * 8**3 + 3 * (2 * 8**3 + 640)),
        # Four gates from the row and from the state. The first state needs no gradient.
        ("ByRows", {"kind": "lstm"}, 2 * 8**3 + 3 * (8 * 2 * 4 * 64 + 640) - 4 * 64),
    ],
)
@pytest.mark.filterwarnings("error")
def test_grouped_attention_and_lstm_layers_match_manual_count(name, options, macs):
    keys = {"model.name": f"{PLUGIN_FILE}:{name}", "model.options": options, "model.spiking": False}
    for enabled in (True, False):
        work = measure_work(keys | {"training.enabled": enabled})
        assert work.dense.macs == pytest.approx(5 * 32 * macs)


def test_host_precision_does_not_change_counts():
    assert measure_work({"training.precision": "bfloat16"}).dense == measure_work({}).dense


def test_ann_has_equal_dense_and_event_driven_counts():
    work = measure_work({"model.spiking": False})
    assert work.event_driven == work.dense and work.spike_rate is None
    assert work.dense.neuron_updates == 2 * 5 * 32 * (16 * 64 + 32 * 16)


@pytest.mark.parametrize("encoding", ["poisson", "direct"])
def test_dry_run_accumulates_follow_spike_rate(encoding):
    keys = {"training.enabled": False, "model.spike_rate": 0.25, "model.encoding": encoding}
    work = measure_work(keys)
    frames = 5 * 32 * 10
    first, others = frames * 64 * 9 * 16, frames * (16 * 144 * 32 + 128 * 10)
    spiking = others + first * (encoding == "poisson")
    assert work.dense.macs == pytest.approx(2 * first + 3 * others)
    mean, _, variance, covariance = BUILTIN_SPECS["digits"].input_moments
    correlation = covariance / (mean * (1 - mean) if encoding == "poisson" else variance)
    pooled_rate = 1 - 0.75 ** (4 ** (1 - 0.7 * correlation))
    expected = others * pooled_rate + 0.305 * first * (encoding == "poisson")
    assert work.event_driven.accumulates == pytest.approx(2 * expected)
    assert work.event_driven.macs == pytest.approx(work.dense.macs - 2 * spiking)
    assert work.spike_rate == pytest.approx(0.25)


@pytest.mark.parametrize(
    "keys",
    [
        {"model.name": "convnet"},
        {"model.name": "convnet", "model.threshold": 2.0},
        {"model.name": "convnet", "model.encoding": "signed-poisson"},
        {"model.name": "convnet", "model.encoding": "direct"},
        {"model.name": "mlp"},
        {"model.name": "resnet18", "training.batch_size": 16, "training.local_steps": 1},
        {"model.name": f"{PLUGIN_FILE}:pooled"},
        {"model.name": f"{PLUGIN_FILE}:stepwise"},
    ],
    ids=lambda keys: "-".join(Path(str(value)).name for value in keys.values()),
)
def test_dry_run_accumulates_match_training_at_the_measured_rate(keys):
    expected = measure_work(keys)
    actual = measure_work(
        keys | {"training.enabled": False, "model.spike_rate": expected.spike_rate}
    )
    assert vars(actual.event_driven) == pytest.approx(vars(expected.event_driven), rel=0.15)
    assert actual.spike_rate == pytest.approx(expected.spike_rate)


def test_dry_run_accounts_for_correlated_pixels(write):
    source = """
        import numpy as np
        def load():
            blocks = np.random.default_rng(0).random((640, 1, 4, 4)) ** 3
            images = blocks.repeat(6, axis=2).repeat(6, axis=3).astype(np.float32)
            return [(image, index % 2) for index, image in enumerate(images)], [(images[0], 0)]
        """
    keys = {"data.dataset": f"{write('blocks.py', source)}:load", "training.local_steps": 1}
    keys["model.encoding"] = "signed-direct"
    expected = measure_work(keys)
    actual = measure_work(
        keys | {"training.enabled": False, "model.spike_rate": expected.spike_rate}
    )
    ratio = actual.event_driven.accumulates / expected.event_driven.accumulates
    assert ratio == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("name", ["mlp", "convnet", "resnet18"])
@pytest.mark.parametrize(
    "shape, spiking", [((3, 37, 50), True), ((2, 1, 9), True), ((1, 8, 8), False)]
)
def test_built_in_summary_matches_a_pass_through_the_model(name, shape, spiking):
    config = ModelConfig(name=name, spiking=spiking, time_steps=2)
    network = Network(config, DatasetSpec(shape, 7, 0), 1, lambda *_: None)
    expected, actual = asdict(summarize_plugin(network)), asdict(network.summary)
    for summary in (expected, actual):
        del summary["per_sample"]["accumulates"]  # only learner-in models have per-layer rates
    assert actual.pop("per_sample") == pytest.approx(expected.pop("per_sample"))
    assert actual == pytest.approx(expected)


@pytest.mark.parametrize("name", ["pooled", "stepwise", "recurrent", "whole_sequence"])
def test_counts_extrapolated_over_time_steps_match_a_full_pass(name, monkeypatch):
    keys = {"training.enabled": False, "model.name": f"{PLUGIN_FILE}:{name}"}
    expected = measure_work(keys)
    monkeypatch.setattr("netsim.training.probe.MAX_INPUT_VALUES", 1)
    actual = measure_work(keys)
    assert vars(actual.dense) == pytest.approx(vars(expected.dense))
    assert vars(actual.event_driven) == pytest.approx(vars(expected.event_driven), rel=0.05)


def test_dry_run_reads_no_file_and_gives_each_device_a_batch(tmp_path):
    keys = {"training.enabled": False, "model.name": "resnet18", "data.dataset": "cifar10"}
    learner = create_learner(keys | {"devices.count": 100_000, "data.cache": str(tmp_path)})
    assert (learner.parameter_count, learner.buffer_count) == (11_181_642, 9600)
    assert learner.get_initial_state() is None and (learner.sample_counts == 32).all()
    assert learner.estimate_operations(range(100_000), 5).shape == (100_000, 2, 4)
    assert not any(tmp_path.iterdir())


def test_epoch_work_is_proportional_to_sample_count():
    keys = {"training.enabled": False, "training.local_epochs": 2}
    small, large = (measure_work(keys | {"data.samples_per_device": n}) for n in (100, 300))
    assert large.dense.macs == pytest.approx(3 * small.dense.macs)
