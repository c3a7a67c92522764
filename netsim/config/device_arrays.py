"""The keys of [devices] and its groups, as one value per device."""

import numpy as np
from numpy.typing import NDArray

from netsim.config.scenario import Scenario


def get_device_array(scenario: Scenario, key: str, unset: float = np.nan) -> NDArray[np.float64]:
    """Return each device's value of `devices.<key>`, (K, …), with `unset` where it has none."""
    groups = scenario.devices.list_groups()
    values = [getattr(config, key) for _, _, config in groups]
    table = np.array([unset if value is None else value for value in values], float)
    return np.repeat(table, [count for _, count, _ in groups], axis=0)
