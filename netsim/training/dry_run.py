"""The learner of a run with `training.enabled = false`. It only estimates sizes and operations."""

from typing import Any, NoReturn

import numpy as np

from netsim.config import Scenario
from netsim.data.partitions import select_natural_devices
from netsim.data.samples import DatasetSpec
from netsim.training.architectures import ARCHITECTURES, summarize_architecture
from netsim.training.counts import SizeValidator
from netsim.training.interface import Learner


class DryRunLearner(Learner):
    """Neurons fire at `model.spike_rate`, and partitions are equal unless they are natural."""

    def __init__(
        self, scenario: Scenario, dataset_spec: DatasetSpec, validate_size: SizeValidator
    ) -> None:
        if scenario.model.name in ARCHITECTURES:
            summary = summarize_architecture(scenario.model, dataset_spec)
            validate_size(dataset_spec, summary)
        else:
            from netsim.training.network import Network

            summary = Network(scenario.model, dataset_spec, scenario.seed, validate_size).summary
        device_count = scenario.devices.count
        # At least one batch each: with more devices than samples, computing would cost nothing.
        sample_count = scenario.data.samples_per_device or max(
            dataset_spec.train_count // device_count, scenario.training.batch_size
        )
        sample_counts = np.full(device_count, sample_count)
        if natural_counts := dataset_spec.device_sample_counts:
            selected_ids = select_natural_devices(
                len(natural_counts), device_count, scenario.data, scenario.seed
            )
            sample_counts = np.array(natural_counts)[selected_ids]
        super().__init__(scenario, dataset_spec, summary, sample_counts)

    def get_initial_state(self) -> None:
        return None

    def _reject_call(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("training.enabled is false, so there is no model")

    train = evaluate = save = _reject_call
