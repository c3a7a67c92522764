"""Local training and evaluation in eager mode. One model instance is reused for all devices."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import cross_entropy

from netsim.core import plugins
from netsim.core.rng import create_rng, seed_global_rngs
from netsim.core.torch_rng import seed_torch_rng
from netsim.data.augmentation import augment_images
from netsim.data.samples import Dataset
from netsim.data.sampling import TEST_BATCH_SIZE, iter_batches
from netsim.data.validation import validate_dataset
from netsim.training import execution
from netsim.training.counts import SizeValidator
from netsim.training.interface import (
    Evaluation,
    Learner,
    LocalResult,
    LocalTask,
    ModelState,
    Vector,
)
from netsim.training.learning_rate import compute_learning_rate
from netsim.training.network import Network
from netsim.training.operation_counter import OperationCounter
from netsim.training.optimizers import LocalOptimizer, compute_gradients
from netsim.training.parallel import TaskPool
from netsim.training.placement import count_processes
from netsim.training.saved_weights import load_model
from netsim.training.state import FlatState, as_tensor, save_model

if TYPE_CHECKING:
    from netsim.config import Scenario

_HEAP_TRIM_PARAMETER_COUNT = 10**6
_FIRST_RNG_PART = 1000  # lower parts of `seed_global_rngs` belong to the round's phases


class Trainer(Learner):
    """Trains the model with torch. `device_indices[k]` indexes device k's training samples."""

    def __init__(
        self,
        scenario: Scenario,
        dataset: Dataset,
        device_indices: Sequence[NDArray[np.int64]],
        validate_size: SizeValidator,
    ) -> None:
        validate_dataset(scenario, dataset)
        self.dataset, self.device_indices = dataset, device_indices
        self.network = network = Network(scenario.model, dataset.spec, scenario.seed, validate_size)
        sample_counts = np.array([len(indices) for indices in device_indices], np.int64)
        super().__init__(scenario, dataset.spec, network.summary, sample_counts)
        if scenario.model.initial:
            load_model(network.model, scenario.model.initial)
        step_macs = self.summary.per_sample.macs * scenario.training.batch_size
        config = execution.resolve_execution(scenario.training, step_macs, bool(network.cells))
        with config.activate():
            network.prepare(config)
            self.flat_state = FlatState(network.model)
        self.resolved = {f"training.{key}": value for key, value in asdict(config).items()}
        shuffled = create_rng(scenario.seed, "test subset").permutation(len(dataset.test))
        self.test_indices = np.sort(shuffled[: scenario.evaluation.max_samples])
        self._holds_initial_state = True
        is_serial = config.device == "cpu" and config.threads == 1
        self._task_pool = TaskPool(count_processes(scenario, self.summary) if is_serial else 1)

    def get_initial_state(self) -> ModelState:
        if self._holds_initial_state:
            return self.flat_state.read()
        # Rebuilt, since keeping a copy would cost the memory of one model.
        rebuilt = Trainer(self.scenario, self.dataset, self.device_indices, lambda *_: None)
        return rebuilt.get_initial_state()

    def train(
        self, state: ModelState, tasks: Iterable[LocalTask], round_number: int
    ) -> Iterator[LocalResult]:
        self._trim_heap()
        yield from self._task_pool.run_tasks(self._train_device, state, tasks, round_number)
        self._trim_heap()

    def close(self) -> None:
        self._task_pool.close()

    def evaluate(self, state: ModelState) -> Evaluation:
        split, rng = self.dataset.test, create_rng(self.scenario.seed, "evaluation")
        correct_count, total_loss, sample_count = 0, 0.0, len(self.test_indices)
        network = self.network
        counter = OperationCounter(network.config.spiking, network.count_spikes)
        with (
            self._load_state(state, rng),
            torch.no_grad(),
            counter.hook_neurons(network.compiled_model),
        ):
            network.set_mode(training=False)
            for start in range(0, sample_count, TEST_BATCH_SIZE):
                indices = self.test_indices[start : start + TEST_BATCH_SIZE]
                with counter:
                    logits = network(split.get_inputs(indices), rng).cpu()
                labels = torch.from_numpy(split.labels[indices])
                correct_count += int(
                    ((logits.argmax(1) == labels) & logits.isfinite().all(1)).sum()
                )
                total_loss += cross_entropy(logits.double(), labels, reduction="sum").item()
        counts = self.summary.count_inference_operations(counter.totals, sample_count)
        return Evaluation(correct_count / sample_count, total_loss / sample_count, counts)

    def estimate_buffers(self, state: ModelState) -> Vector:
        """Compute BatchNorm's statistics on one batch of test inputs, without their labels."""
        rng, modules = create_rng(self.scenario.seed, "buffers"), self.network.model.modules()
        indices = rng.permutation(len(self.dataset.test))[:TEST_BATCH_SIZE]
        momenta = {
            m: m.momentum for m in modules if isinstance(m, torch.nn.modules.batchnorm._NormBase)
        }
        with self._load_state(state, rng), torch.no_grad():
            self.network.set_mode(training=True, use_batch_statistics=len(indices) > 1)
            for module in momenta:
                module.momentum = 1.0
            try:
                self.network(self.dataset.test.get_inputs(indices), rng)
            finally:
                for module, momentum in momenta.items():
                    module.momentum = momentum
            return self.flat_state.get_buffers()

    def save(self, state: ModelState, path: Path) -> None:
        with self._load_state(state, create_rng(self.scenario.seed, "saving")):
            save_model(self.network.model, path)

    def iter_task_batches(
        self, task: LocalTask, rng: np.random.Generator
    ) -> Iterator[NDArray[np.int64]]:
        """Yield the training-set indices of each mini-batch of `task`."""
        config = self.scenario.training
        if task.step_count not in (None, self.default_step_counts[task.device]):
            config = config.model_copy(
                update={"local_steps": task.step_count, "local_epochs": None}
            )
        return iter_batches(self.device_indices[task.device], config, rng)

    def _train_device(self, state: ModelState, task: LocalTask, round_number: int) -> LocalResult:
        seed, device = self.scenario.seed, int(task.device)
        rng = create_rng(seed, "training", round_number, device)
        learning_rate = compute_learning_rate(self.scenario.training, round_number)
        with (
            self._seed_global_rngs(round_number, device),
            self._load_state(state, rng),
            torch.enable_grad(),
        ):
            return self._run_task(state, task, learning_rate, rng)

    def _seed_global_rngs(self, round_number: int, device: int) -> AbstractContextManager[None]:
        """Seed `random` and `np.random` inside the block, if a plug-in model may draw from them."""
        if not plugins.is_plugin(self.scenario.model.name):
            return nullcontext()
        return seed_global_rngs(self.scenario.seed, round_number, _FIRST_RNG_PART + device)

    def _run_task(
        self, state: ModelState, task: LocalTask, learning_rate: float, rng: np.random.Generator
    ) -> LocalResult:
        config, network, split = self.scenario.training, self.network, self.dataset.train
        optimizer = LocalOptimizer(self.flat_state.parameters, config, learning_rate)
        global_parameters = self._split_vector(state.parameters if config.proximal_mu else None)
        gradient_offsets = self._split_vector(task.gradient_offset)
        counter, losses = OperationCounter(network.config.spiking, network.count_spikes), []
        # BatchNorm cannot estimate a variance from one sample.
        batch_size = min(self.sample_counts[task.device], config.batch_size)
        network.set_mode(training=True, use_batch_statistics=batch_size > 1)
        with counter.hook_neurons(network.compiled_model):
            for indices in self.iter_task_batches(task, rng):
                inputs = augment_images(split.get_inputs(indices), self.scenario.data, rng)
                with counter:
                    logits = network(inputs, rng)
                counter.totals.macs += self.summary.other_macs * len(indices)
                loss = self._compute_loss(task, logits, split.labels[indices])
                gradients = compute_gradients(
                    loss,
                    self.flat_state.parameters,
                    config.proximal_mu,
                    global_parameters,
                    gradient_offsets,
                )
                optimizer.step(gradients)
                del gradients  # before the next forward pass
                losses.append(loss.item())
        with np.errstate(all="ignore"):  # the simulation reports a non-finite update as diverged
            update = self.flat_state.get_parameters() - state.parameters
        return LocalResult(
            work=counter.totals.to_work(len(losses) * self.summary.weight_accesses_per_step),
            update=update.astype(np.float32, copy=False),
            buffers=self.flat_state.get_buffers(),
            loss=sum(losses) / len(losses) if losses else None,
            step_count=len(losses),
            learning_rate=learning_rate,
        )

    def _compute_loss(self, task: LocalTask, logits: Tensor, labels: NDArray[np.int64]) -> Tensor:
        targets = torch.from_numpy(task.map_labels(labels)).to(logits.device)
        if task.loss_function is None:
            return cross_entropy(logits, targets)
        loss: Tensor = task.loss_function(logits, targets, self.network.model)
        return loss

    def _split_vector(self, vector: Vector | None) -> list[Tensor]:
        """Return `vector` (d,) as one tensor per parameter, or an empty list for None."""
        if vector is None:
            return []
        return self.flat_state.create_views(as_tensor(vector).to(self.network.execution.device))

    def _trim_heap(self) -> None:
        """Limit the heap fragmentation between activations and the server's large vectors."""
        if self.parameter_count > _HEAP_TRIM_PARAMETER_COUNT:
            execution.release_freed_memory()

    def _wrap_errors(self) -> AbstractContextManager[None]:
        name = self.scenario.model.name
        is_plugin = plugins.is_plugin(name)
        return plugins.wrap_plugin_errors("model.name", name) if is_plugin else nullcontext()

    @contextmanager
    def _load_state(self, state: ModelState, rng: np.random.Generator) -> Iterator[None]:
        """Load `state` and seed torch from `rng`, so that the block depends only on these two."""
        config = self.network.execution
        with (
            config.activate(),
            seed_torch_rng(rng, config.device),
            self._wrap_errors(),
        ):
            self._holds_initial_state = False
            self.flat_state.write(state)
            yield
