"""Local training and evaluation, through `build_learner`."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from netsim.config import load_scenario
from netsim.config.learning import ModelConfig, TrainingConfig
from netsim.data import datasets
from netsim.data.encoding import encode_inputs
from netsim.data.partitions import partition_dataset
from netsim.data.sampling import count_steps_and_samples, iter_batches
from netsim.errors import InputError
from netsim.training import LocalTask, ModelState, build_learner, execution, models
from netsim.training.learning_rate import compute_learning_rate

PLUGIN_FILE = str(Path(__file__).with_name("plugin_models.py"))


def create_scenario(**keys):
    dotted = {name.replace("__", "."): value for name, value in keys.items()}
    return load_scenario(None, {"devices.count": 4, "training.device": "cpu"} | dotted)


def create_learner(**keys):
    return build_learner(create_scenario(**keys))


def train_device(trainer, state=None, device=0, round_number=1):
    return next(
        trainer.train(state or trainer.get_initial_state(), [LocalTask(device)], round_number)
    )


def run_fedavg(trainer, rounds):
    state, weights = (
        trainer.get_initial_state(),
        trainer.sample_counts / trainer.sample_counts.sum(),
    )
    for number in range(1, rounds + 1):
        results = list(trainer.train(state, map(LocalTask, range(len(weights))), number))
        update = weights @ [result.update for result in results]
        buffers = weights @ [result.buffers for result in results]
        state = ModelState(state.parameters + update.astype("f4"), buffers.astype("f4"))
    return state


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"training__precision": "bfloat16"},
        {"model__spiking": False},
        {"model__name": "mlp", "model__encoding": "signed-poisson"},
        {"model__name": "mlp", "model__encoding": "direct", "training__kernels": "plain"},
        {"model__name": f"{PLUGIN_FILE}:stepwise", "training__learning_rate": 0.5},
        {"model__name": f"{PLUGIN_FILE}:OwnLoop", "training__learning_rate": 0.5},
    ],
)
def test_model_learns_digits(keys):
    trainer = create_learner(
        devices__count=2, training__momentum=0.8, training__local_steps=20, **keys
    )
    assert trainer.evaluate(trainer.get_initial_state())[0] < 0.3
    assert trainer.evaluate(run_fedavg(trainer, 3))[0] > 0.8


def test_local_training_is_sgd_on_the_proximal_objective(tmp_path):
    # One batch holds the whole share and the input is not random, so no draw matters.
    scenario = create_scenario(
        model__name="mlp",
        model__spiking=False,
        training__batch_size=1000,
        training__momentum=0.7,
        training__weight_decay=0.03,
        training__proximal_mu=2.0,
        training__schedule="linear",
        training__schedule_rounds=3,
        training__final_rate_fraction=0.5,
    )
    trainer, data = build_learner(scenario), datasets.load_dataset(scenario.data, 1)
    trainer.save(trainer.get_initial_state(), tmp_path / "model.pt")
    model = models.build_mlp((1, 8, 8), 10)
    model.load_state_dict(torch.load(tmp_path / "model.pt", weights_only=True))
    start = nn.utils.parameters_to_vector(model.parameters()).detach()
    rows = partition_dataset(data.train.labels, 4, scenario.data, scenario.seed)[2]
    x, y = torch.tensor(data.train.values[rows] / 16).float(), torch.tensor(data.train.labels[rows])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.075, momentum=0.7, weight_decay=0.03)
    for _ in range(5):
        optimizer.zero_grad()
        drift = nn.utils.parameters_to_vector(model.parameters()) - start
        (nn.functional.cross_entropy(model(x), y) + drift.square().sum()).backward()
        optimizer.step()

    result = train_device(trainer, device=2, round_number=2)
    expected = nn.utils.parameters_to_vector(model.parameters()).detach() - start
    np.testing.assert_allclose(result.update, expected, atol=1e-5)
    buffers = torch.cat([model[2].running_mean, model[2].running_var])
    np.testing.assert_allclose(result.buffers, buffers, atol=1e-5)

    state = ModelState(start.numpy() + result.update, result.buffers)
    with torch.no_grad():
        logits = model.eval()(torch.tensor(data.test.values / 16).float())
    labels = torch.tensor(data.test.labels)
    expected = (
        (logits.argmax(1) == labels).double().mean(),
        nn.functional.cross_entropy(logits, labels),
    )
    assert trainer.evaluate(state)[:2] == pytest.approx(
        [value.item() for value in expected], rel=1e-4
    )


def test_rebound_parameters_are_sent_and_reset():
    moved, in_place = (
        run_fedavg(
            create_learner(
                model__name=f"{PLUGIN_FILE}:MaxNorm", model__options={"in_place": choice}
            ),
            2,
        )
        for choice in (False, True)
    )
    np.testing.assert_array_equal(moved.parameters, in_place.parameters)


@pytest.mark.parametrize("name", ["convnet", f"{PLUGIN_FILE}:Awkward", f"{PLUGIN_FILE}:stepwise"])
def test_result_depends_only_on_arguments(name):
    keys = {"model__name": name, "training__momentum": 0.5, "data__shift_pixels": 1}
    first = create_learner(**keys)
    state = run_fedavg(first, 1)
    score, in_sequence = (
        first.evaluate(state),
        list(first.train(state, map(LocalTask, [0, 3, 2]), 7))[2],
    )
    torch.manual_seed(99)
    before, second = torch.get_rng_state(), create_learner(**keys)
    alone = train_device(second, state, device=2, round_number=7)
    assert np.array_equal(alone.update, in_sequence.update)
    assert np.array_equal(alone.buffers, in_sequence.buffers)
    assert (alone.work, alone.loss) == (in_sequence.work, in_sequence.loss)
    assert second.evaluate(state) == score
    assert torch.equal(torch.get_rng_state(), before)
    assert not np.array_equal(train_device(second, state, 2, 8).update, alone.update)
    assert np.array_equal(
        first.get_initial_state().parameters, create_learner(**keys).get_initial_state().parameters
    )


def test_kernels_and_threads_change_only_rounding():
    keys = {"training__local_steps": 1, "model__time_steps": 3, "training__batch_size": 8}
    plain = train_device(create_learner(training__kernels="plain", **keys))
    for threads in (1, 3):
        fused = train_device(create_learner(training__threads=threads, **keys))
        np.testing.assert_allclose(fused.update, plain.update, atol=1e-6)
        assert fused.work == plain.work


def test_frozen_layers_and_custom_buffers(tmp_path):
    trainer = create_learner(model__name=f"{PLUGIN_FILE}:Awkward")
    assert trainer.parameter_count == 2 * 20 + 20 * 10 + 3
    assert trainer.buffer_count == 1 + 2 * 20
    assert train_device(trainer).buffers[0] == 2 + (1 + 2 + 3 + 4 + 5)
    trainer.save(trainer.get_initial_state(), tmp_path / "before.pt")
    trainer.save(run_fedavg(trainer, 1), tmp_path / "after.pt")
    before, after = (
        torch.load(tmp_path / f"{n}.pt", weights_only=True) for n in ("before", "after")
    )
    same = {name for name in before if torch.equal(before[name], after[name])}
    assert same == {"frozen.weight", "frozen.bias", "unused", "calls", "norm.num_batches_tracked"}


@pytest.mark.parametrize("spiking", [True, False])
@pytest.mark.parametrize("epochs", ["none", 2])
def test_empty_and_small_partitions(spiking, epochs):
    trainer = create_learner(
        model__name="mlp",
        model__spiking=spiking,
        devices__count=400,
        data__partition="dirichlet",
        data__dirichlet_alpha=0.1,
        training__batch_size=4,
        training__local_epochs=epochs,
    )
    for size in (0, 1, 3, 5):  # five leaves a last batch of one
        result = train_device(trainer, device=int(np.flatnonzero(trainer.sample_counts == size)[0]))
        assert np.isfinite(result.update).all() and np.isfinite(result.buffers).all()
        assert result.update.any() == (result.work.dense.macs > 0) == (size > 0)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("spiking", [True, False])
def test_divergence_gives_a_non_finite_update_and_finite_work(spiking):
    trainer = create_learner(
        training__learning_rate=1e30, training__weight_decay=1.0, model__spiking=spiking
    )
    result = train_device(trainer)
    assert not np.isfinite(result.update).all()
    assert np.isfinite(
        [*vars(result.work.event_driven).values(), result.work.spike_rate or 0]
    ).all()


def test_silent_network_stays_finite():
    trainer = create_learner(model__threshold=1e9)
    result = train_device(trainer)
    assert result.work.spike_rate == 0 and np.isfinite(result.update).all()


def test_initial_state_loads_from_saved_model(tmp_path):
    trainer = create_learner()
    trainer.save(state := run_fedavg(trainer, 1), tmp_path / "model.pt")
    for keys in ({}, {"training__kernels": "plain"}, {"model__spiking": False}):
        again = create_learner(
            model__initial=str(tmp_path / "model.pt"), seed=5, **keys
        ).get_initial_state()
        assert np.array_equal(again.parameters, state.parameters)
        assert np.array_equal(again.buffers, state.buffers)
    with pytest.raises(InputError, match=r"model\.initial.*does not match"):
        create_learner(model__initial=str(tmp_path / "model.pt"), model__name="mlp")


def test_saved_model_keeps_layer_names_and_must_be_finite(tmp_path):
    keys, file = {"model__name": f"{PLUGIN_FILE}:plain_sequential"}, tmp_path / "model.pt"
    trainer = create_learner(**keys)
    trainer.save(trainer.get_initial_state(), file)
    saved = torch.load(file, weights_only=True)
    assert list(saved) == ["first.weight", "first.bias", "last.weight", "last.bias"]
    torch.save(saved | {"last.bias": torch.full((10,), 1e300, dtype=torch.float64)}, file)
    with pytest.raises(InputError, match=r"model\.initial: last\.bias .* not finite"):
        create_learner(model__initial=str(file), **keys)


def test_non_persistent_buffer_is_not_sent():
    trainer = create_learner(
        model__name=f"{PLUGIN_FILE}:masked", model__options={"persistent": False}
    )
    assert np.isfinite(train_device(trainer).buffers).all()


def test_loading_a_saved_model_executes_no_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"weight": Payload()}, tmp_path / "model.pt")
    with pytest.raises(InputError, match=r"model\.initial.*more than a state dict"):
        create_learner(model__initial=str(tmp_path / "model.pt"))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "keys, message",
    [
        (
            {"model__name": f"{PLUGIN_FILE}:wrong_width"},
            r"model\.name.*11\), where .*10\) was expected",
        ),
        ({"model__name": f"{PLUGIN_FILE}:wrong_input"}, r"model\.name.*RuntimeError"),
        ({"model__name": f"{PLUGIN_FILE}:no_neurons"}, r"model\.spiking.*no Norse, snnTorch"),
        ({"model__name": f"{PLUGIN_FILE}:all_frozen"}, "no trainable parameters"),
        ({"model__name": f"{PLUGIN_FILE}:not_a_model"}, "not a list"),
        ({"model__name": f"{PLUGIN_FILE}:stepwise", "model__spiking": False}, "no ANN baseline"),
        (
            {"model__name": f"{PLUGIN_FILE}:KeepsState"},
            "'cell' receives the previous batch's state",
        ),
        (
            {"model__name": f"{PLUGIN_FILE}:step_cell_on_a_sequence"},
            "'3' never receives a state",
        ),
        ({"model__name": f"{PLUGIN_FILE}:sequence_cell_on_a_step"}, "'cell' expects time"),
        (
            {"model__name": f"{PLUGIN_FILE}:ByRows", "model__options": {"kind": "rows"}},
            "first dimension is the batch",
        ),
        ({"model__name": f"{PLUGIN_FILE}:masked"}, "mask of .* is not finite"),
        ({"model__options": {"chanels": [8]}}, r"model\.options.*chanels"),
        ({"model__options": {"channels": [0]}}, r"model\.options\.channels"),
        ({"model__initial": "absent.pt"}, r"model\.initial.*absent\.pt"),
        ({"model__reset": 1.0}, r"model\.reset"),
        ({"training__threads": 0}, r"training\.threads"),
        ({"devices__count": 1438}, r"devices\.count.*1437"),
        ({"data__shift_pixels": 8}, r"data\.shift_pixels"),
        ({"data__classes": 3}, r"data\.classes"),
    ],
)
def test_invalid_input_error_names_the_key(keys, message):
    with pytest.raises(InputError, match=message):
        create_learner(**keys)


def test_auto_keys_resolve_by_model_size_and_hardware(monkeypatch):
    monkeypatch.setattr(execution, "count_cores", lambda: 4)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    for native, precision in ((True, "bfloat16"), (False, "float32")):
        monkeypatch.setattr(execution, "has_bfloat16", lambda device, native=native: native)
        assert execution.resolve_execution(
            TrainingConfig(), 1e11, False
        ) == execution.ExecutionConfig("cpu", precision, "fused", 4)
        assert execution.resolve_execution(
            TrainingConfig(), 1e8, False
        ) == execution.ExecutionConfig("cpu", "float32", "fused", 1)
    with pytest.raises(InputError, match=r"training\.device"):
        execution.resolve_execution(TrainingConfig(device="cuda"), 1e8, False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(execution, "find_triton_error", lambda device: None)
    assert execution.resolve_execution(TrainingConfig(), 1e8, False) == execution.ExecutionConfig(
        "cuda", "float32", "fused", 1
    )
    assert (
        execution.resolve_execution(TrainingConfig(kernels="fused"), 1e8, False).kernels == "fused"
    )
    monkeypatch.setattr(execution, "find_triton_error", lambda device: "No C compiler")
    assert execution.resolve_execution(TrainingConfig(), 1e8, False).kernels == "plain"
    with pytest.raises(InputError, match=r"training\.kernels.*No C compiler"):
        execution.resolve_execution(TrainingConfig(kernels="fused"), 1e8, False)


@pytest.mark.parametrize("size", [1, 2, 7, 8, 9, 10, 17])
@pytest.mark.parametrize("batch_size", [1, 8])
@pytest.mark.parametrize("epochs", [None, 3])
def test_batches_match_their_predicted_counts(size, batch_size, epochs):
    config, partition = (
        TrainingConfig(batch_size=batch_size, local_epochs=epochs),
        100 + np.arange(size),
    )
    drawn = list(iter_batches(partition, config, np.random.default_rng(0)))
    assert count_steps_and_samples(size, config) == (len(drawn), sum(map(len, drawn)))
    assert all(len(set(rows)) == len(rows) >= min(2, size, batch_size) for rows in drawn)
    if epochs:
        assert sorted(np.concatenate(drawn)) == sorted([*partition] * epochs)
    else:
        assert [len(rows) for rows in drawn] == [min(size, batch_size)] * 5


@pytest.mark.parametrize(
    "keys, rates",
    [
        ({"schedule": "constant"}, [1, 1, 1, 1, 1]),
        ({"schedule": "linear"}, [1, 0.79, 0.58, 0.16, 0.16]),
        ({"schedule": "cosine"}, [1, 0.877, 0.58, 0.16, 0.16]),
        ({"schedule": "exponential"}, [1, 0.6325, 0.4, 0.16, 0.16]),
        ({"warmup_rounds": 3}, [0.25, 0.5, 0.75, 1, 1]),
    ],
)
def test_learning_rate_schedules(keys, rates):
    config = TrainingConfig(learning_rate=1, schedule_rounds=5, final_rate_fraction=0.16, **keys)
    assert [compute_learning_rate(config, n) for n in (1, 2, 3, 5, 9)] == pytest.approx(
        rates, abs=1e-4
    )


@pytest.mark.parametrize("encoding", ["poisson", "signed-poisson", "direct", "signed-direct"])
def test_encoding_mean_equals_ann_input(encoding):
    pixels, rng = np.tile(np.float32([0, 0.1, 0.5, 0.8, 1]), (40, 1)), np.random.default_rng(0)
    mean = 2 * pixels[0] - 1 if "signed" in encoding else pixels[0]
    steps = encode_inputs(pixels, ModelConfig(encoding=encoding, time_steps=1000), rng)
    np.testing.assert_allclose(steps.mean((0, 1), dtype=float), mean, atol=0.01)
    assert (steps[..., 0] == mean[0]).all() and (steps[..., -1] == 1).all()
    if "poisson" in encoding:
        assert set(np.unique(steps)) <= {-1, 0, 1}
        assert abs(np.corrcoef(steps[:, 1:, 3].ravel(), steps[:, :-1, 3].ravel())[0, 1]) < 0.02
    assert (encode_inputs(pixels, ModelConfig(encoding=encoding, spiking=False), rng) == mean).all()


def test_missing_data_file_is_reported_before_importing_torch(tmp_path):
    program = """
import sys
from netsim.errors import InputError
from netsim.training import LocalTask, LocalTask, build_learner
from netsim.config import load_scenario
try:
    build_learner(load_scenario(None, {"data.dataset": "parquet", "data.path": "."}))
except InputError as error:
    print(error, "torch" in sys.modules)
"""
    output = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)
    assert output.strip().endswith("train.parquet False")


def test_plugin_model_may_have_unresolved_annotations(tmp_path):
    (file := tmp_path / "typed.py").write_text(
        "from torch import nn\n"
        "class Net(nn.Linear):\n"
        "    def __init__(self, shape, classes): super().__init__(64, classes)\n"
        "    def forward(self, x: Tensor) -> Tensor: return super().forward(x.flatten(1))\n"
    )
    assert train_device(
        create_learner(model__name=f"{file}:Net", model__spiking=False)
    ).update.any()
