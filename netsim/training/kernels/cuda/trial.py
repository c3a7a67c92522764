"""Deciding by a trial whether graphs and cohorts reproduce a user's model.

A graph replays kernels, not Python. It would silently freeze a model that draws random numbers
on the host or counts its calls, and a copy of a model may still refer to the original.
"""

import inspect
import logging
import pickle
import random
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from netsim.core.rng import create_rng
from netsim.training import functional_relu
from netsim.training.kernels.cuda.pool import WorkerPool
from netsim.training.kernels.cuda.splits import Batch, HostSplit
from netsim.training.kernels.cuda.workers import (
    SCORE_COUNT,
    Replica,
    TrainingJob,
    Worker,
    run_programs,
)
from netsim.training.kernels.rewrite import has_hooks

logger = logging.getLogger(__name__)

_SEED = 0
_STEP_COUNT = 3  # one eager step, one capture, and one further replay
_VALUE_TYPES = (int, float, str, random.Random, np.random.Generator, np.random.RandomState)
_COHORT_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 1e-1}  # relative to the result's norm

type Samples = tuple[NDArray[np.int64], NDArray[np.int64]]  # indices and labels


class TrialError(Exception):
    """Graphs or cohorts would not reproduce the model."""


def restrict_pool(pool: WorkerPool, train_samples: Samples, test_samples: Samples) -> None:
    """Disable the workers of `pool` that differ from eager execution on the given batches."""
    if pool.replica_limit and not _passes_trial(
        "CUDA graphs", partial(_verify_graphs, pool, train_samples, test_samples)
    ):
        pool.disable_graphs()
    if pool.cohort_limit and not _passes_trial(
        "cohorts", partial(_verify_cohort, pool, train_samples)
    ):
        pool.cohort_limit = 0


def _passes_trial(feature: str, verify: Callable[[], None]) -> bool:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the synchronization detector warns that it is new
            warnings.filterwarnings("error", "There is a performance drop")  # vmap's slow loop
            verify()
    except Exception as error:  # the model, torch and the driver raise many exception types
        logger.info("The model trains without %s. %s: %s", feature, type(error).__name__, error)
        return False
    return True


def _has_user_hooks(module: nn.Module) -> bool:
    """A hook may have any side effect, unless it is one that converts functional ReLUs."""
    hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
    is_converted = bool(hooks) and all(inspect.getmodule(hook) is functional_relu for hook in hooks)
    return has_hooks(module) and not is_converted


def _verify_graphs(pool: WorkerPool, train_samples: Samples, test_samples: Samples) -> None:
    eager = pool.eager_replica
    if any(_has_user_hooks(module) for module in eager.network.model.modules()):
        raise TrialError("a module has a hook or a replaced forward method")
    for start, samples in ((_start_training, train_samples), (_start_evaluation, test_samples)):
        _run_steps(eager, *start(pool, eager, samples, 1))  # a first call may initialize the model
        program, expected = start(pool, eager, samples, _STEP_COUNT)
        with _reject_waits(pool):
            _run_steps(eager, _reject_host_changes(eager, program), expected)
        replica = pool.get_replica(0)
        actual = _run_steps(replica, *start(pool, replica, samples, _STEP_COUNT))
        if not all(torch.equal(*pair) for pair in zip(actual, expected, strict=True)):
            raise TrialError("a graph of a copy of the model differs from eager execution")


def _verify_cohort(pool: WorkerPool, samples: Samples) -> None:
    eager = pool.eager_replica
    if any(parameter._backward_hooks for parameter in eager.network.model.parameters()):
        raise TrialError("a parameter has a hook")
    with _disable_dropout(eager.network.model):
        cohort = pool.create_cohort(2)
        expected = _run_steps(eager, *_start_training(pool, eager, samples, 1))
    tolerance = _COHORT_TOLERANCE[eager.network.execution.dtype]
    for _ in range(2):  # eagerly, then as a graph
        results = _run_steps(cohort, *_start_training(pool, cohort, samples, 1))
        for actual, reference in zip(results, expected, strict=True):
            if not (actual - reference).norm() <= tolerance * reference.norm():
                raise TrialError("a cohort differs from a single model")


def _start_training(
    pool: WorkerPool, worker: Worker, samples: Samples, step_count: int
) -> tuple[Iterator[None], list[Tensor]]:
    """Return a program, and the tensors to which it will write its results."""
    batches = [Batch(*samples, create_rng(_SEED, "trial"))] * step_count
    job = TrainingJob(pool.shared.global_state, _SEED, [batches])
    return worker.train_devices(job), [job.updates, job.buffers, job.statistics]


def _start_evaluation(
    pool: WorkerPool, worker: Replica, samples: Samples, step_count: int
) -> tuple[Iterator[None], list[Tensor]]:
    batches = [Batch(*samples, create_rng(_SEED, "trial"))] * step_count
    scores = torch.empty(SCORE_COUNT, dtype=torch.float64, device=worker.stream.device)
    return worker.evaluate_batches(_SEED, batches, scores), [scores]


def _run_steps(worker: Worker, program: Iterator[None], results: list[Tensor]) -> list[Tensor]:
    run_programs({worker: program})
    return results


def _describe_host_state(model: nn.Module) -> list[object]:
    """Return what a step may change on the host, and a graph would not."""
    state: list[object] = [random.getstate(), pickle.dumps(np.random.get_state())]
    state += [value.data_ptr() for value in model.state_dict().values() if torch.is_tensor(value)]
    for module in model.modules():
        for value in vars(module).values():
            if isinstance(value, _VALUE_TYPES):
                state.append(pickle.dumps(value))
            elif isinstance(value, list | dict):
                state.append(len(value))
    return state


def _reject_host_changes(worker: Worker, program: Iterator[None]) -> Iterator[None]:
    """Advance `program`, and raise after a step that changes the host's state."""
    initial_state = _describe_host_state(worker.network.model)
    unused_generator = torch.Generator().manual_seed(_SEED).get_state()
    for _ in program:
        if _describe_host_state(worker.network.model) != initial_state:
            raise TrialError("a step draws random numbers on the host, or changes an attribute")
        if worker.stream.device.type == "cuda" and not torch.get_rng_state().equal(
            unused_generator
        ):
            raise TrialError("a step draws from torch's CPU generator")
        yield


@contextmanager
def _reject_waits(pool: WorkerPool) -> Iterator[None]:
    """Make torch raise where the block waits for the GPU, as in `Tensor.item`."""
    # A `HostSplit` waits for its own copies. Then only the capture detects a wait in the model.
    if pool.eager_replica.stream.device.type != "cuda" or isinstance(
        pool.shared.train_split, HostSplit
    ):
        yield
        return
    previous_mode = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous_mode)


@contextmanager
def _disable_dropout(model: nn.Module) -> Iterator[None]:
    """A cohort draws other masks than a replica, so the two are compared without any."""
    layers = {m: m.p for m in model.modules() if isinstance(m, nn.modules.dropout._DropoutNd)}
    for layer in layers:
        layer.p = 0.0
    try:
        yield
    finally:
        for layer, probability in layers.items():
            layer.p = probability
