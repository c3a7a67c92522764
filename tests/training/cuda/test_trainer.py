"""`CudaTrainer` against the CPU's plain trainer, which draws the same batches and spikes."""

import logging
from dataclasses import astuple
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from netsim.config import load_scenario
from netsim.training import LocalTask, build_learner
from netsim.training.kernels.cuda import pool, trainer
from netsim.training.kernels.cuda.splits import HostSplit

HAS_GPU = torch.cuda.is_available()
requires_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a CUDA device")
MODELS = Path(__file__).parents[1] / "plugin_models.py"
GPU_MODELS = Path(__file__).with_name("graph_models.py")
SMALL = {
    "devices.count": 6,
    "training.batch_size": 4,
    "training.local_steps": 3 if HAS_GPU else 2,  # the third step replays a graph
    "model.time_steps": 2,
    "evaluation.max_samples": 360 if HAS_GPU else 5,
}
ANN = {"model.spiking": False}


def build_trainers(keys):
    """Return a `CudaTrainer` and the reference."""
    keys = SMALL | keys
    reference_keys = keys | {"training.device": "cpu", "training.kernels": "plain"}
    reference = build_learner(load_scenario(None, reference_keys))
    return build_learner(load_scenario(None, keys | {"training.kernels": "graphs"})), reference


def train_tasks(learner, tasks):
    return list(learner.train(learner.get_initial_state(), tasks, 1))


def assert_trainers_match(learner, reference, tasks):
    results = zip(train_tasks(learner, tasks), train_tasks(reference, tasks), strict=True)
    for actual, expected in results:
        assert expected.update.any() or expected.step_count == 0
        np.testing.assert_allclose(actual.update.cpu(), expected.update, atol=2e-5)
        np.testing.assert_allclose(actual.buffers, expected.buffers, atol=2e-5)
        assert (actual.step_count, actual.learning_rate) == astuple(expected)[4:6]
        assert actual.loss == pytest.approx(expected.loss, rel=1e-4)
        np.testing.assert_allclose(astuple(actual.work)[:2], astuple(expected.work)[:2], 1e-12)
        assert actual.work.spike_rate == expected.work.spike_rate
        update = actual.update.cpu().double().numpy()
        assert actual.moments == pytest.approx(
            (update.mean(), update.std(), np.linalg.norm(update))
        )
    actual, expected = (t.evaluate(reference.get_initial_state()) for t in (learner, reference))
    assert actual[:2] == pytest.approx(expected[:2], rel=1e-3)
    np.testing.assert_allclose(actual.operation_counts, expected.operation_counts, rtol=1e-3)


def create_tasks(count):
    return [LocalTask(device) for device in range(count)]


def create_gpu_case(*values):
    return pytest.param(*values, marks=requires_gpu)


@pytest.mark.parametrize(
    "keys",
    [
        {"model.options.channels": [3], "data.flip": True, "data.shift_pixels": 1},
        {"model.name": "mlp", "model.options.hidden": [12], "model.encoding": "signed-poisson"},
        {"model.name": "mlp", "model.options.hidden": [8], "model.neuron": "plif"}
        | {"model.surrogate": "arctan"},
        # The decay keeps gradients away from 0, where Adam amplifies rounding errors.
        ANN
        | {
            "model.name": "mlp",
            "model.options.hidden": [8],
            "training.optimizer": "adam",
            "training.weight_decay": 1,
        },
        ANN | {"training.proximal_mu": 0.1, "training.momentum": 0.5, "training.weight_decay": 0.1},
        ANN | {"training.batch_size": 1, "model.name": "mlp"},
        create_gpu_case({}),
    ],
)
@pytest.mark.usefixtures("emulated_graphs")
def test_cohort_and_replica_match_cpu(keys, monkeypatch):
    monkeypatch.setattr(pool, "MAX_COHORT_SIZE", 4)
    learner, reference = build_trainers(keys)
    workers = [worker for worker, _ in learner.pool.assign_groups([range(5)])]
    assert [worker.member_count for worker in workers] == [4, 1]
    assert_trainers_match(learner, reference, create_tasks(5))


@pytest.mark.usefixtures("emulated_graphs")
def test_mixed_tasks_match_cpu():
    keys = {"devices.count": 17, "training.momentum": 0.5, "model.name": "mlp"}
    learner, reference = build_trainers(ANN | keys)
    offsets = np.random.default_rng(0).normal(0, 0.1, (10, learner.parameter_count))
    tasks = [
        *(LocalTask(k, gradient_offset=offsets[k].astype(np.float32)) for k in range(9)),  # padded
        LocalTask(9, 4, offsets[9].astype(np.float32)),
        LocalTask(10, loss_function=lambda logits, labels, model: logits.square().mean()),
        LocalTask(11, label_map=np.arange(10)[::-1]),
        *(LocalTask(k) for k in range(12, 16)),
        LocalTask(16, step_count=1),
    ]
    assert_trainers_match(learner, reference, tasks[::2] + tasks[1::2])


@pytest.mark.usefixtures("emulated_graphs")
def test_unequal_epochs_in_chunks_match_cpu(monkeypatch):
    monkeypatch.setattr(trainer, "_MAX_CHUNK_SIZE", 7)
    keys = {"devices.count": 12, "data.partition": "unequal", "data.samples_per_device": 6}
    keys |= {"training.local_epochs": 2, "model.name": "mlp", "training.learning_rate": 0.01}
    learner, reference = build_trainers(ANN | keys)
    assert len(set(learner.default_step_counts)) > 2
    assert_trainers_match(learner, reference, create_tasks(12))


@pytest.mark.usefixtures("emulated_graphs")
def test_event_counts_match_cpu():
    keys = {"data.dataset": f"{GPU_MODELS}:create_event_frames", "data.time_axis": True}
    learner, reference = build_trainers(keys | {"model.name": "mlp", "model.options.hidden": [8]})
    assert learner.network.counts_integers
    assert_trainers_match(learner, reference, create_tasks(2))


def test_data_and_model_over_memory_budget_match_cpu(monkeypatch):
    monkeypatch.setattr(pool, "get_memory_budget", lambda device: 1)
    monkeypatch.setattr(trainer, "get_memory_budget", lambda device: 1)
    learner, reference = build_trainers({"model.options.channels": [2], "data.flip": True})
    assert isinstance(learner.pool.shared.train_split, HostSplit)
    assert learner.pool.replica_limit == learner.pool.cohort_limit == 0
    assert_trainers_match(learner, reference, create_tasks(2))


@pytest.mark.parametrize(
    ("name", "keys", "has_graphs", "has_cohorts"),
    [
        (f"{MODELS}:depthwise", ANN, True, True),
        (f"{GPU_MODELS}:create_residual_model", {"training.local_steps": 1}, True, True),
        (f"{MODELS}:recurrent", {"model.time_steps": 6}, True, False),
        (f"{MODELS}:MaxNorm", ANN | {"model.options.in_place": True}, True, False),
        (f"{MODELS}:MaxNorm", ANN | {"model.options.in_place": False}, False, False),
        (f"{GPU_MODELS}:create_closure_model", ANN, False, False),
        (f"{GPU_MODELS}:create_hooked_model", ANN, False, False),
        (f"{GPU_MODELS}:AliasedWeights", ANN, True, False),
        create_gpu_case(f"{GPU_MODELS}:Synchronizing", ANN, False, False),
        create_gpu_case(f"{MODELS}:stepwise", {}, True, False),
        create_gpu_case(f"{MODELS}:whole_sequence", {}, True, False),
        create_gpu_case(f"{MODELS}:ByRows", ANN | {"model.options.kind": "lstm"}, None, False),
    ],
    ids=lambda value: value.rpartition(":")[2] if isinstance(value, str) else "",
)
def test_plugin_model_matches_cpu(name, keys, has_graphs, has_cohorts, caplog):
    caplog.set_level(logging.INFO, "netsim")
    learner, reference = build_trainers({"model.name": name} | keys)
    assert_trainers_match(learner, reference, create_tasks(4 if HAS_GPU or has_cohorts else 1))
    assert has_graphs in (None, learner.pool.replica_limit > 0)
    assert (learner.pool.cohort_limit > 0) == has_cohorts
    assert ("trains without" in caplog.text) != has_cohorts


@pytest.mark.parametrize(
    "source", ["python", "numpy", "generator", "counter", create_gpu_case("torch")]
)
def test_host_state_disables_graphs(source):
    keys = {"model.name": f"{GPU_MODELS}:HostState", "model.options.source": source}
    learner, reference = build_trainers(ANN | keys)
    assert learner.pool.replica_limit == 0
    if source in ("python", "numpy"):  # each device's draws are seeded as on the CPU
        assert_trainers_match(learner, reference, create_tasks(2))


@pytest.mark.usefixtures("emulated_graphs")
@pytest.mark.parametrize(
    ("name", "package"),
    [
        ("FunctionalNeurons", "torch"),
        ("StaticInputModel", "spikingjelly"),
        ("create_snntorch_model", "snntorch"),
    ],
)
def test_user_neurons_match_cpu(name, package):
    pytest.importorskip(package)
    learner, reference = build_trainers({"model.name": f"{GPU_MODELS}:{name}"})
    assert_trainers_match(learner, reference, create_tasks(4))
    assert learner.pool.replica_limit


@pytest.mark.usefixtures("emulated_graphs")
def test_failed_capture_falls_back_to_eager_steps():
    assert build_trainers(ANN | {"model.name": f"{GPU_MODELS}:LinearModel"})[0].pool.replica_limit
    learner, reference = build_trainers(ANN | {"model.name": f"{GPU_MODELS}:HostBranch"})
    assert learner.pool.replica_limit == 0
    assert_trainers_match(learner, reference, create_tasks(2))


@pytest.mark.parametrize("device_count", [3, 4])
@pytest.mark.usefixtures("emulated_graphs")
def test_dropout_repeats_and_differs_between_rounds(device_count):
    """Each device has one sample, so only the masks differ. Graphs must draw as eager steps do."""
    keys = {"model.name": f"{GPU_MODELS}:create_dropout_model", "data.samples_per_device": 1}
    learner, _ = build_trainers(ANN | keys)
    assert learner.pool.cohort_limit
    state, tasks = learner.get_initial_state(), create_tasks(device_count)
    first, other, repeated = (
        torch.stack([result.update for result in learner.train(state, tasks, round_number)])
        for round_number in (1, 2, 1)
    )
    assert torch.equal(first, repeated)
    assert (first != other).any(1).all()


@requires_gpu
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_resnet18_is_bit_identical_on_any_replica(precision):
    reserved_bytes = torch.cuda.memory_reserved()
    keys = {"model.name": "resnet18", "training.precision": precision, "training.batch_size": 128}
    learner, _ = build_trainers(keys | {"training.momentum": 0.9, "model.time_steps": 10})
    tasks = create_tasks(6)
    first, reordered = train_tasks(learner, tasks), train_tasks(learner, tasks[::-1])[::-1]
    assert torch.cuda.memory_reserved() - reserved_bytes < learner.gpu_bytes
    learner.pool.disable_graphs()
    for results in (reordered, train_tasks(learner, tasks)):
        for actual, expected in zip(results, first, strict=True):
            assert expected.update.any() and torch.equal(actual.update, expected.update)
            assert (actual.work, actual.loss) == (expected.work, expected.loss)


@given(st.integers(1, 64))
def test_cohort_padding_is_under_one_fifth(device_count):
    size = pool.round_cohort_size(device_count)
    assert 0.8 * size < device_count <= size <= 64
