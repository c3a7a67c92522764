"""Python objects in place of plug-in names."""

import copy
import subprocess
import sys

import numpy as np
import pytest

import netsim
from netsim import InputError, load_scenario
from netsim.config.loading import to_table
from netsim.core.plugins import load_plugin
from netsim.core.registry import OPTIONS_KEYS

ROTATING_SOURCE = """
class Rotating:
    def __init__(self):
        self.offset = 0

    def select(self, view):
        self.offset += 3
        return view.candidates[self.offset : self.offset + 2]
"""


@pytest.fixture
def policy_class():
    namespace = {}
    exec(ROTATING_SOURCE, namespace)  # like a notebook's class, it has no file
    return namespace["Rotating"]


@pytest.mark.parametrize("key", OPTIONS_KEYS)
def test_object_survives_reloading_and_is_stored_as_name(key):
    def own_function():
        raise NotImplementedError

    section, name = key.split(".")
    is_list = key == "aggregation.transforms"
    scenario = load_scenario({section: {name: [own_function] if is_list else own_function}})
    reloaded = load_scenario(copy.deepcopy(scenario), {"rounds": 3})
    value, stored = getattr(getattr(reloaded, section), name), to_table(reloaded)[section][name]
    assert load_plugin(key, value[0] if is_list else value) is own_function
    assert stored == (["<object>:own_function"] if is_list else "<object>:own_function")


def test_class_and_instance_give_same_tables_as_file(simulate, same_tables, write, policy_class):
    expected = simulate({"scheduling.policy": f"{write('own.py', ROTATING_SOURCE)}:Rotating"})
    instance = policy_class()
    for policy in (policy_class, instance):
        same_tables(simulate({"scheduling.policy": policy}).path, expected.path)
    assert instance.offset == 6


def test_run_resumes_only_with_object_passed_again(simulate, same_tables, policy_class):
    path = simulate({"scheduling.policy": policy_class()}).path
    with pytest.raises(
        InputError, match=r"scheduling\.policy is '<object>:Rotating'.*Pass it again"
    ):
        netsim.run(path / "scenario.toml", path, {"rounds": 4}, resume=True)
    overrides = {"rounds": 4, "scheduling.policy": policy_class()}
    netsim.run(path / "scenario.toml", path, overrides, resume=True)
    same_tables(path, simulate({"rounds": 4, "scheduling.policy": policy_class}).path)


def test_error_in_object_names_key_and_line(simulate):
    def fail(view):
        raise KeyError("missing")

    line = fail.__code__.co_firstlineno + 1
    with pytest.raises(InputError, match=f"<object>:fail raised KeyError at line {line}"):
        simulate({"scheduling.policy": fail})


def test_lambda_from_main_is_accepted(tmp_path):
    code = (
        "import netsim\n"
        "scenario = {'rounds': 1, 'training.enabled': False, 'uplink.scheme': 'ideal'}\n"
        "scenario['scheduling.policy'] = lambda view: view.candidates[:3]\n"
        f"trace = netsim.run(scenario, {str(tmp_path / 'out')!r})\n"
        "assert trace.rounds.participants.tolist() == [3]"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_model_instance_and_dataset_pair_are_trained(train):
    import torch

    inputs = np.random.default_rng(0).random((80, 6), np.float32)
    labels = (inputs[:, 0] > 0.5).astype(np.int64)
    dataset = torch.utils.data.TensorDataset(torch.from_numpy(inputs), torch.from_numpy(labels))
    model = torch.nn.Sequential(torch.nn.Linear(6, 5), torch.nn.ReLU(), torch.nn.Linear(5, 2))
    initial_weight = model[0].weight.detach().clone()
    trace = train(
        {
            "model.name": model,
            "model.options": None,
            "data.dataset": (dataset, dataset),
            "training.kernels": "plain",
            "uplink.scheme": "ideal",
        }
    )
    assert trace.info["parameters"] == 6 * 5 + 5 + 5 * 2 + 2
    assert set(trace.devices.samples) == {20}
    assert not torch.equal(torch.load(trace.path / "model.pt")["0.weight"], initial_weight)
    assert torch.equal(model[0].weight, initial_weight)
    assert isinstance(model[1], torch.nn.ReLU)


def test_sweep_rejects_object(write, tmp_path, policy_class):
    study = write("study.toml", "seeds = [1]")
    with pytest.raises(InputError, match=r"scheduling\.policy is <object>:Rotating.*file\.py:name"):
        netsim.sweep(
            study, tmp_path / "out", overrides={"scheduling.policy": ["all", policy_class]}
        )
    assert not (tmp_path / "out").exists()


def test_object_for_other_key_is_rejected():
    with pytest.raises(InputError, match=r"scheduling\.options\.agent: a scenario cannot hold"):
        load_scenario({"scheduling.options.agent": object()})
