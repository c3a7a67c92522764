"""The links through a reconfigurable intelligent surface."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from netsim.channel.fading import RicianChannel
from netsim.channel.path_gain import compute_power_law_db
from netsim.channel.paths import SINUSOID_COUNT, Paths
from netsim.config import Scenario
from netsim.core.records import Floats
from netsim.core.rng import create_rng, draw_complex_normal
from netsim.core.units import db_to_linear

MAX_ENTRIES_PER_STEP = 1 << 22


class PlanarRicianChannel(RicianChannel):
    """To a square half-wavelength array in the x–z plane."""

    def compute_steering(self, direction: Floats, element_count: int) -> NDArray[np.complex128]:
        row, column = np.divmod(np.arange(element_count), math.ceil(math.sqrt(element_count)))
        return np.exp(1j * np.pi * (direction[:, :1] * column + direction[:, 2:] * row))


class Surface:
    """L elements add G diag(r_k) θ to device k's channel. G is fixed, and r_k fades as h does."""

    def __init__(self, scenario: Scenario, band_count: int) -> None:
        config, antennas = scenario.ris, scenario.server.antennas
        self.position_m, self.model = np.array([config.position_m]), PlanarRicianChannel()
        # To the fading model, the surface is a server with L antennas and its own constants.
        constants = config.model_dump(
            include={"reference_gain_db", "path_loss_exponent", "rician_k"}
        )
        self.scenario = scenario.model_copy(
            update={
                "server": scenario.server.model_copy(update={"antennas": config.elements}),
                "channel": scenario.channel.model_copy(update=constants),
            }
        )
        offset_m = np.array(list(scenario.sites.values())) - self.position_m  # (1, 3)
        direction = offset_m / (np.linalg.norm(offset_m) or 1)
        at_server = RicianChannel().compute_steering(-direction, antennas)
        direct = at_server.T * self.model.compute_steering(direction, config.elements)
        keys = np.ix_(np.arange(band_count), np.arange(antennas), np.arange(config.elements))
        scattered = draw_complex_normal(scenario.seed, "surface to server", *keys)
        gain = db_to_linear(compute_power_law_db(self.scenario, np.sum(offset_m**2)))
        mixed = np.sqrt(config.rician_k) * direct + scattered
        self.to_server = np.sqrt(gain / (1 + config.rician_k)) * mixed  # (F, N, L) G

    def sample_links(self, paths: Paths) -> NDArray[np.complex128]:
        """Return r (T, n, L), from the devices of `paths` to the elements."""
        return np.concatenate(list(self._iter_links(paths)), axis=1)

    def reflect(self, paths: Paths, reflection: NDArray[np.complex128]) -> NDArray[np.complex128]:
        """Return G diag(r_k) θ (T, n, N), for θ = `reflection`."""
        cascade = (self.to_server[paths.band] * reflection).T
        return np.concatenate([links @ cascade for links in self._iter_links(paths)], axis=1)

    def compute_gain_db(self, paths: Paths) -> Floats:
        """Return the mean gain (n,) from each device to one element."""
        offset_m = paths.motion.position_m[paths.devices] - self.position_m
        return compute_power_law_db(self.scenario, np.sum(offset_m**2, axis=1))

    def _iter_links(self, paths: Paths) -> Iterator[NDArray[np.complex128]]:
        seed = int(create_rng(paths.seed, "surface").integers(2**63))
        entries = self.scenario.ris.elements * max(len(paths.time_s), SINUSOID_COUNT)
        step, gain_db = max(MAX_ENTRIES_PER_STEP // entries, 1), self.compute_gain_db(paths)
        paths = replace(paths, scenario=self.scenario, seed=seed, sites_m=self.position_m)
        for first in range(0, len(paths.devices), step):
            part = {
                name: getattr(paths, name)[first : first + step] for name in ("devices", "cell")
            }
            yield self.model(replace(paths, **part, path_gain_db=gain_db[first : first + step]))
