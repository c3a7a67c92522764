"""Models and local training. Torch is imported only for training, or for a plug-in model."""

from pathlib import Path
from typing import TYPE_CHECKING

from netsim.errors import InputError
from netsim.training.interface import Learner, LocalResult, LocalTask, ModelState

if TYPE_CHECKING:
    from netsim.config import Scenario
    from netsim.training.counts import SizeValidator

__all__ = ["Learner", "LocalResult", "LocalTask", "ModelState", "build_learner"]


def build_learner(scenario: Scenario, validate_size: SizeValidator = lambda *_: None) -> Learner:
    """Build the scenario's model, and load and partition its data if training is enabled.

    Parameters
    ----------
    scenario
        The validated scenario.
    validate_size
        Called with the data's and the model's sizes before the model is allocated.

    Raises
    ------
    InputError
        If a key, file or plug-in is invalid.
    """
    from netsim.data import datasets, partitions

    config, seed, time_steps = scenario.data, scenario.seed, scenario.model.time_steps
    if not scenario.training.enabled:
        from netsim.training.dry_run import DryRunLearner

        spec = datasets.get_dataset_spec(config, seed, time_steps)
        return DryRunLearner(scenario, spec, validate_size)

    if scenario.model.initial and not Path(scenario.model.initial).is_file():
        raise InputError(f"model.initial: the file {scenario.model.initial} does not exist")
    dataset = datasets.load_dataset(config, seed, time_steps)
    device_indices = partitions.assign_samples(dataset, scenario.devices.count, config, seed)
    if scenario.training.kernels == "graphs":
        from netsim.training.execution import resolve_device, resolve_kernels

        resolve_kernels(
            scenario.training, resolve_device(scenario.training)
        )  # raises without Triton
        from netsim.training.kernels.cuda.trainer import CudaTrainer

        return CudaTrainer(scenario, dataset, device_indices, validate_size)
    from netsim.training.trainer import Trainer

    return Trainer(scenario, dataset, device_indices, validate_size)
