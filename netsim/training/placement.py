"""Where training runs. Torch is imported only to resolve "auto"."""

import os
import sys

from netsim.config import Scenario
from netsim.config.learning import TrainingConfig
from netsim.core.host import PROCESS_COUNT_VARIABLE, count_cores
from netsim.errors import InputError
from netsim.training.counts import ModelSummary

MAX_PROCESS_COUNT = 32
PROCESS_MEMORY_FRACTION = 0.25  # of storage.memory_limit_mb, for all training processes


def uses_gpu(config: TrainingConfig) -> bool:
    """Whether `training.device` resolves to a GPU on this machine."""
    if config.device != "auto":
        return config.device == "cuda"
    import torch

    return torch.cuda.is_available()


def estimate_process_bytes(scenario: Scenario, model: ModelSummary) -> float:
    """Return the memory that one forked training process does not share with its parent."""
    activation_count = scenario.training.batch_size * model.activation_count
    return 60e6 + 32 * model.parameter_count + 64 * activation_count


def count_processes(scenario: Scenario, model: ModelSummary) -> int:
    """Return how many devices train at once, if each trains on one CPU thread."""
    text = os.environ.get(PROCESS_COUNT_VARIABLE)
    if text and not (text.isdecimal() and int(text) > 0):
        raise InputError(f"{PROCESS_COUNT_VARIABLE} is {text!r}; expected a positive integer")
    if sys.platform != "linux":  # elsewhere, forking is unsafe or impossible
        return 1
    budget_bytes = PROCESS_MEMORY_FRACTION * scenario.storage.memory_limit_mb * 1e6
    memory_count = int(budget_bytes // estimate_process_bytes(scenario, model))
    requested_count = int(text) if text else min(count_cores(), MAX_PROCESS_COUNT)
    return max(1, min(requested_count, scenario.devices.count, memory_count))
