"""The learner whose data, models, updates and operation counts stay on the GPU."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import batched, chain
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from netsim.config.learning import DataConfig
from netsim.core import plugins
from netsim.core.rng import create_rng
from netsim.core.torch_rng import draw_torch_seed
from netsim.data.samples import Split
from netsim.data.sampling import TEST_BATCH_SIZE
from netsim.training.counts import OperationTotals
from netsim.training.interface import Evaluation, LocalResult, LocalTask, ModelState
from netsim.training.kernels.cuda.pool import WorkerPool, estimate_member_bytes, get_memory_budget
from netsim.training.kernels.cuda.splits import Batch, HostSplit, ResidentSplit
from netsim.training.kernels.cuda.trial import restrict_pool
from netsim.training.kernels.cuda.workers import (
    SCORE_COUNT,
    SharedInputs,
    TrainingJob,
    Worker,
    run_programs,
)
from netsim.training.learning_rate import compute_learning_rate
from netsim.training.state import as_tensor
from netsim.training.trainer import Trainer

_UPDATE_MEMORY_FRACTION = 0.25  # of the memory budget, for the updates of one chunk of tasks
_MAX_CHUNK_SIZE = 1024
_SERVER_VECTOR_COUNT = 24  # the model, sums, noise, optimizer state and float64 temporaries
_STORED_VECTOR_COUNT = 6  # per device: a payload of two, its error feedback, and algorithm state


class CudaTrainer(Trainer):
    """Trains several devices at once, and waits for the GPU once for each chunk of tasks.

    It draws the batches and spikes that `Trainer` draws. Models and updates are torch tensors.
    A result's buffers are small and are averaged on the host, so they are NumPy arrays.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        scenario, dataset, state = self.scenario, self.dataset, self.flat_state.get_tensors()
        self._device = state.parameters.device
        budget = _UPDATE_MEMORY_FRACTION * get_memory_budget(self._device)
        self._chunk_size = int(np.clip(budget // (4 * self.parameter_count), 1, _MAX_CHUNK_SIZE))
        self._initial_state = ModelState(state.parameters.clone(), state.buffers)
        self._shared = SharedInputs(
            scenario.training,
            self._create_split(dataset.train, scenario.data),
            self._create_split(dataset.test, DataConfig()),
            self.get_initial_state(),
            torch.tensor(scenario.training.learning_rate, dtype=torch.float32, device=self._device),
        )
        self.pool = WorkerPool(self.network, self.flat_state, self._shared)
        if isinstance(self._shared.train_split, HostSplit):
            self.pool.cohort_limit = 0
        self.gpu_bytes = self._estimate_gpu_bytes()
        if plugins.is_plugin(scenario.model.name):
            train_indices = max(self.device_indices, key=len)[: scenario.training.batch_size]
            test_indices = self.test_indices[:TEST_BATCH_SIZE]
            with self._share_state(self._initial_state):
                restrict_pool(
                    self.pool,
                    (train_indices, dataset.train.labels[train_indices]),
                    (test_indices, dataset.test.labels[test_indices]),
                )

    def _estimate_gpu_bytes(self) -> float:
        """Return an upper estimate of the run's GPU memory, without the CUDA context."""
        device_count, vector_bytes = len(self.device_indices), 4 * self.parameter_count
        test_bytes = estimate_member_bytes(
            self.summary, TEST_BATCH_SIZE, self.network.execution.dtype
        )
        update_bytes = vector_bytes * (min(device_count, self._chunk_size) + _SERVER_VECTOR_COUNT)
        stored_bytes = min(
            1e6 * self.scenario.storage.update_budget_mb,
            vector_bytes * device_count * _STORED_VECTOR_COUNT,
        )
        data_bytes = 0
        if isinstance(self._shared.train_split, ResidentSplit):
            data_bytes = self.dataset.train.values.nbytes + self.dataset.test.values.nbytes
        worker_bytes = self.pool.estimate_bytes(device_count)
        return worker_bytes + test_bytes + update_bytes + stored_bytes + data_bytes

    def _create_split(self, split: Split, augmentation: DataConfig) -> ResidentSplit | HostSplit:
        spec, splits = self.dataset_spec, (self.dataset.train, self.dataset.test)
        is_real = spec.input_kind == "real" and not spec.has_time_axis
        if is_real and sum(s.values.nbytes for s in splits) <= get_memory_budget(self._device):
            config = self.network.resolve_encoding(self.scenario.model)
            dtype = self.network.execution.dtype
            return ResidentSplit(split, config, augmentation, self._device, dtype)
        return HostSplit(split, self.network, augmentation)

    def get_initial_state(self) -> ModelState:
        state = self._initial_state
        return ModelState(state.parameters.clone(), state.buffers.clone())

    def train(
        self, state: ModelState, tasks: Iterable[LocalTask], round_number: int
    ) -> Iterator[LocalResult]:
        for chunk in batched(tasks, self._chunk_size, strict=False):
            with self._share_state(state):
                results = self._train_chunk(chunk, round_number)
            yield from results  # outside the block, so that the caller's torch settings apply

    def evaluate(self, state: ModelState) -> Evaluation:
        rng, labels = create_rng(self.scenario.seed, "evaluation"), self.dataset.test.labels
        starts = range(TEST_BATCH_SIZE, len(self.test_indices), TEST_BATCH_SIZE)
        batches = [Batch(part, labels[part], rng) for part in np.split(self.test_indices, starts)]
        scores = torch.empty(SCORE_COUNT, dtype=torch.float64, device=self._device)
        with self._share_state(state):
            replica = self.pool.get_replica(0)
            run_programs({replica: replica.evaluate_batches(draw_torch_seed(rng), batches, scores)})
        correct_count, total_loss, *totals = scores.tolist()
        sample_count = len(self.test_indices)
        counts = self.summary.count_inference_operations(OperationTotals(*totals), sample_count)
        return Evaluation(correct_count / sample_count, total_loss / sample_count, counts)

    @contextmanager
    def _share_state(self, state: ModelState) -> Iterator[None]:
        """Make `state` the workers' global model, and restore torch's settings after the block."""
        self._shared.global_state.parameters.copy_(as_tensor(state.parameters))
        self._shared.global_state.buffers.copy_(as_tensor(state.buffers))
        with self.network.execution.activate(), torch.random.fork_rng([]), self._wrap_errors():
            yield

    def _train_chunk(self, tasks: Sequence[LocalTask], round_number: int) -> list[LocalResult]:
        learning_rate = compute_learning_rate(self.scenario.training, round_number)
        self._shared.learning_rate.fill_(learning_rate)
        devices = [task.device for task in tasks]
        requested = [
            self.default_step_counts[task.device] if task.step_count is None else task.step_count
            for task in tasks
        ]
        step_counts, sample_totals = self.count_steps_and_samples(devices, requested)
        # Tasks in one group have the same sequence of batch sizes.
        groups: dict[tuple[Any, ...], list[int]] = defaultdict(list)
        assignments: list[tuple[Worker, Sequence[int]]] = []
        for index, task in enumerate(tasks):
            if task.loss_function is None:
                batch_size = min(self.sample_counts[task.device], self._shared.config.batch_size)
                sizes = step_counts[index], sample_totals[index], batch_size
                groups[*sizes, task.gradient_offset is not None].append(index)
            else:  # arbitrary Python, which a graph would freeze
                assignments.append((self.pool.eager_replica, [index]))
        # In order of length, so that the replicas receive similar loads.
        assignments += self.pool.assign_groups([groups[key] for key in sorted(groups)])

        jobs, steps = [], defaultdict(list)
        for worker, indices in assignments:
            jobs.append(self._create_job([tasks[index] for index in indices], round_number))
            program = worker.train_devices(jobs[-1])
            if worker is self.pool.eager_replica:  # no other worker draws on the host
                program = self._seed_program(program, round_number, int(devices[indices[0]]))
            steps[worker].append(program)
        run_programs({worker: chain.from_iterable(parts) for worker, parts in steps.items()})
        statistics = iter(torch.cat([job.statistics for job in jobs]).tolist())  # the only wait
        buffers = iter(torch.cat([job.buffers for job in jobs]).numpy(force=True))

        results = {}
        for (_, indices), job in zip(assignments, jobs, strict=True):
            for index, update in zip(indices, job.updates, strict=True):
                results[index] = self._create_result(
                    update, next(buffers), next(statistics), int(step_counts[index]), learning_rate
                )
        return [results[index] for index in range(len(tasks))]

    def _seed_program(
        self, program: Iterator[None], round_number: int, device: int
    ) -> Iterator[None]:
        with self._seed_global_rngs(round_number, device):
            yield from program

    def _create_job(self, tasks: Sequence[LocalTask], round_number: int) -> TrainingJob:
        rngs = [
            create_rng(self.scenario.seed, "training", round_number, int(t.device)) for t in tasks
        ]
        seeds = [draw_torch_seed(rng) for rng in rngs]
        return TrainingJob(
            self._shared.global_state,
            seeds[0],
            [self._iter_labeled_batches(*pair) for pair in zip(tasks, rngs, strict=True)],
            [task.gradient_offset for task in tasks if task.gradient_offset is not None],
            tasks[0].loss_function,
        )

    def _iter_labeled_batches(self, task: LocalTask, rng: np.random.Generator) -> Iterator[Batch]:
        for indices in self.iter_task_batches(task, rng):
            yield Batch(indices, task.map_labels(self.dataset.train.labels[indices]), rng)

    def _create_result(
        self,
        update: Tensor,
        buffers: NDArray[np.float32],
        statistics: list[float],
        step_count: int,
        learning_rate: float,
    ) -> LocalResult:
        mean, variance, total_loss, *totals = statistics
        norm = math.sqrt(self.parameter_count * (variance + mean * mean))
        return LocalResult(
            OperationTotals(*totals).to_work(step_count * self.summary.weight_accesses_per_step),
            update,
            buffers,
            total_loss / step_count if step_count else None,
            step_count,
            learning_rate,
            (mean, math.sqrt(variance), norm),
        )
