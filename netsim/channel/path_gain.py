"""Large-scale gain: path loss and shadowing."""

import numpy as np

from netsim.config import Scenario
from netsim.core.records import Floats
from netsim.core.rng import create_rng

SHADOWING_WAVE_COUNT = 128
CHUNK_SIZE = 1024


def sample_shadowing(seed: int, cell: int, position_m: Floats, distance_m: float) -> Floats:
    """Return (K,) values of a fixed unit-variance field with correlation exp(−r / distance_m).

    The field is a sum of plane waves, with wavenumbers drawn from that correlation's 2D spectrum.
    """
    rng, count = create_rng(seed, "shadowing", 0, cell), SHADOWING_WAVE_COUNT
    quantile = (np.arange(count) + 1 - rng.random(count)) / count
    wavenumber = np.sqrt(quantile**-2 - 1) / distance_m
    heading, phase = rng.uniform(0, 2 * np.pi, (2, count))
    wave_vectors = wavenumber * np.array([np.cos(heading), np.sin(heading)])  # (2, waves)
    field = np.empty(len(position_m))
    for start in range(0, len(field), CHUNK_SIZE):
        cycles = (position_m[start : start + CHUNK_SIZE, :2] @ wave_vectors + phase) / (2 * np.pi)
        # Within one cycle float32 is accurate enough, and its cosine is many times faster.
        angle = (2 * np.pi * (cycles - np.rint(cycles))).astype(np.float32)
        field[start : start + CHUNK_SIZE] = np.cos(angle).sum(axis=1)
    return field * np.sqrt(2 / count)


def compute_power_law_db(scenario: Scenario, squared_distance_m2: Floats) -> Floats:
    """Return the path gain without shadowing."""
    # The power law holds from the reference distance outward, and would amplify inside it.
    decades = np.log10(np.maximum(squared_distance_m2, 1.0)) / 2
    return scenario.channel.reference_gain_db - 10 * scenario.channel.path_loss_exponent * decades


def compute_path_gain_db(
    scenario: Scenario, cell: int, site_m: Floats, position_m: Floats
) -> Floats:
    """Return the gain (K,) from `position_m` (K, 3) to the cell at `site_m`, with shadowing."""
    config, offset_m = scenario.channel, position_m - site_m
    gain_db = compute_power_law_db(scenario, np.einsum("ki,ki->k", offset_m, offset_m))
    if config.shadowing_db:
        field = sample_shadowing(scenario.seed, cell, position_m, config.shadowing_distance_m)
        gain_db += config.shadowing_db * field
    return gain_db
