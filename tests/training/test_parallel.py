"""Training in forked processes gives the results of training in one process."""

import multiprocessing.connection
import os
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

import netsim
from netsim.errors import InputError, RunError

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or torch.accelerator.is_available(), reason="training does not fork"
)
KEYS = {"rounds": 2, "devices.count": 5, "uplink.scheme": "ideal", "model.time_steps": 2}
KEYS |= {"training.local_steps": 2, "evaluation.max_samples": 20, "model.name": "mlp"}


@pytest.fixture(autouse=True)
def fork_immediately(monkeypatch):
    monkeypatch.setattr("netsim.training.parallel.MIN_TOTAL_S", 0)
    monkeypatch.setattr("netsim.training.parallel.MIN_TASK_S", 0)
    monkeypatch.setenv("NETSIM_TRAINING_PROCESSES", "3")


def create_model(on_forward):
    def build(input_shape, classes):
        model = nn.Sequential(nn.Flatten(), nn.Dropout(0.2), nn.Linear(64, classes))
        model.register_forward_hook(lambda module, inputs, output: on_forward(output))
        return model

    return {"model.name": build, "model.spiking": False}


@pytest.mark.filterwarnings("error:.*fork")
@pytest.mark.parametrize(
    "keys", [{}, create_model(lambda output: output * np.random.rand())], ids=["mlp", "random"]
)
def test_tables_are_identical_for_any_process_count(keys, monkeypatch):
    traces, other_children = [], set(multiprocessing.active_children())
    for count in (3, 1):
        monkeypatch.setenv("NETSIM_TRAINING_PROCESSES", str(count))
        with netsim.Simulation(None, overrides=KEYS | keys) as simulation:
            simulation.step()
            workers = set(multiprocessing.active_children()) - other_children
            assert len(workers) == (count if count > 1 else 0)
            simulation.step()
        other_children |= workers
        assert all(multiprocessing.connection.wait([w.sentinel], 30) for w in workers)
        traces.append(simulation.get_trace())
    assert traces[0].rounds.equals(traces[1].rounds)
    assert traces[0].devices.equals(traces[1].devices)


@pytest.mark.parametrize(
    "fail, error, message",
    [
        (lambda: 1 / 0, InputError, r"model\.name.*ZeroDivisionError"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), RunError, "training process was killed"),
    ],
)
def test_worker_failure_is_reported(fail, error, message):
    parent_id = os.getpid()
    keys = create_model(lambda output: output if os.getpid() == parent_id else fail())
    with pytest.raises(error, match=message), netsim.Simulation(None, overrides=KEYS | keys) as run:
        run.step()


def test_invalid_process_count_is_rejected(monkeypatch):
    monkeypatch.setenv("NETSIM_TRAINING_PROCESSES", "all")
    with pytest.raises(InputError, match="NETSIM_TRAINING_PROCESSES is 'all'"):
        netsim.Simulation(None, overrides=KEYS)


def test_workers_exit_when_the_parent_is_killed():
    program = f"""
import multiprocessing, os, netsim, netsim.training.parallel as parallel
parallel.MIN_TOTAL_S = parallel.MIN_TASK_S = 0
simulation = netsim.Simulation(None, overrides={KEYS | {"model.spiking": False}})
simulation.step()
print(len(multiprocessing.active_children()), flush=True)
os.kill(os.getpid(), 9)
"""
    # The output pipe reaches its end only after the workers, which inherit it, have exited.
    result = subprocess.run([sys.executable, "-c", program], stdout=subprocess.PIPE, timeout=120)
    assert (result.stdout, result.returncode) == (b"3\n", -9)
