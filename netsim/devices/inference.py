"""The time and energy of classifying one sample on the devices' hardware."""

from collections.abc import Sequence

import numpy as np

from netsim.config import Scenario
from netsim.config.devices import HardwareProfile
from netsim.devices import processor


def estimate_inference_cost(
    scenario: Scenario,
    profiles: Sequence[HardwareProfile],
    operation_counts: Sequence[Sequence[float]],
) -> tuple[float, float]:
    """Return the mean seconds and joules over the devices, whose groups have `profiles`.

    Each runs at its group's clock, or at its nominal one if that is not a number, without slowdown.
    `operation_counts` (2, 4) is that of `Evaluation`.
    """
    costs, device_counts = [], []
    for (_, count, group), profile in zip(scenario.devices.list_groups(), profiles, strict=True):
        counts = operation_counts[profile.kind == "event-driven"]
        demand = processor.compute_demand(profile, counts)
        clock = group.frequency_ghz
        clock_ghz = clock if isinstance(clock, float) else profile.nominal_ghz
        time_s = processor.compute_duration_s(demand, clock_ghz)
        costs.append((time_s, processor.compute_energy_j(profile, demand, clock_ghz)))
        device_counts.append(count)
    mean_s, mean_j = np.average(costs, axis=0, weights=device_counts)
    return float(mean_s), float(mean_j)
