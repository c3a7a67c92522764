"""Channel matrices for use outside a simulation."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from netsim.channel.channels import Propagation
from netsim.channel.placement import build_mobility
from netsim.config import ScenarioLike, load_scenario
from netsim.errors import InputError


def draw_channels(
    scenario: ScenarioLike = None, draws: int = 500, overrides: Mapping[str, Any] | None = None
) -> NDArray[np.complex128]:
    """Draw channel matrices at the devices' starting positions, to compare methods on.

    Parameters
    ----------
    scenario : path, bundled name, dict or Scenario, optional
    draws : int
        Draw r has the fading of round r + 1, whatever `channel.fading` is.
    overrides : mapping, optional
        Values by dotted key.

    Returns
    -------
    (draws, K, N) complex array
        The channels, with their path gain.
    """
    config = load_scenario(scenario, {**(overrides or {}), "channel.fading": "round"})
    shape = (draws, config.devices.count, config.server.antennas)
    if not isinstance(draws, int | np.integer) or not 1 <= np.prod(shape, dtype=float) <= 1e9:
        raise InputError(f"draws = {draws!r}: expected an integer from 1, with draws × K × N ≤ 1e9")
    motion = build_mobility(config).advance_to(0.0)
    first = Propagation(config, np.ones(1, np.intp)).create_channels(1, 0.0, motion)
    h = np.empty(shape, np.complex128)
    for draw in range(draws):
        h[draw] = replace(first, round=draw + 1).true(np.arange(shape[1]), 0.0)[0, 0]
    return h
