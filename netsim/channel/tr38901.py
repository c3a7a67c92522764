"""The UMi, UMa and RMa models of 3GPP TR 38.901: Sionna's rays, summed at any time and band."""

import math
from collections.abc import Iterator
from importlib.util import find_spec
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from numpy.typing import NDArray

from netsim.channel.paths import Paths, compute_phasor
from netsim.channel.placement import build_mobility
from netsim.core.records import Floats
from netsim.core.rng import draw_uniform
from netsim.core.units import db_to_linear
from netsim.errors import InputError

if TYPE_CHECKING:
    from netsim.channel.sionna_links import Drop

LINKS_PER_BATCH = 256  # part of the random numbers' keys
MAX_SAMPLES_PER_STEP = 1024  # times × devices whose rays are in memory at once


class Tr38901Channel:
    """Vertically polarized isotropic antennas. A link keeps its random numbers for the run."""

    STATE = ()
    ENVIRONMENT: ClassVar[str]
    IDEALIZATIONS = (
        "isotropic antennas",
        "shadowing and clusters that are independent between devices, and follow a moving device",
    )

    def __init__(self) -> None:
        if find_spec("sionna") is None:
            raise InputError(
                f'channel.model = "{self.ENVIRONMENT.lower()}" requires Sionna. '
                "Install it with: pip install 'netsim[sionna]'"
            )
        self._origin_m: Floats | None = None  # (K, 3) at time 0

    def __call__(self, paths: Paths) -> NDArray[np.complex128]:
        from netsim.channel.sionna_links import compute_gain_db, compute_rays

        h = np.empty((len(paths.time_s), len(paths.devices), paths.antennas), np.complex128)
        wavelength_m, origin_m = paths.wavelength_m, self._get_origin_m(paths)
        start_m = paths.motion.position_m[paths.devices] - origin_m[paths.devices]
        drops = zip(self.iter_drops(paths), self.iter_drops(paths, origin_m), strict=True)
        for (indices, drop, link), (_, initial_drop, _) in drops:
            rays, keys = (
                compute_rays(drop),
                (paths.cell[indices, None], paths.devices[indices, None]),
            )
            ray_index = np.arange(rays.amplitude.shape[2])
            cycles = draw_uniform(paths.seed, "ray phase", paths.draw, *keys, ray_index)  # (n, R)
            # A scattered ray keeps its initial direction, or its phase would jump between rounds.
            direction = compute_rays(initial_drop).direction[link].astype(float) / wavelength_m
            direction[:, 0] = rays.direction[link][:, 0] / wavelength_m
            cycles += np.matvec(direction, start_m[indices])
            cycles -= paths.frequency_offset_hz * rays.delay_s[link].astype(float)
            doppler_hz = np.matvec(direction, paths.velocity_mps[indices])
            if paths.in_time:
                cycles[:, 0] = -np.linalg.norm(paths.offset_m[indices], axis=1) / wavelength_m
            amplitude = np.sqrt(db_to_linear(compute_gain_db(drop)[link]))[:, None]
            steering = compute_phasor(rays.array_sine[link][..., None] * np.arange(h.shape[2]) / 2)
            steering *= (amplitude * rays.amplitude[link])[..., None]  # (n, R, N)
            step = max(MAX_SAMPLES_PER_STEP // len(indices), 1)
            for first in range(0, len(h), step):
                elapsed_s = paths.time_s[first : first + step, None] - paths.start_s + paths.age_s
                phasors = compute_phasor(cycles[:, None] + doppler_hz[:, None] * elapsed_s)
                h[first : first + step, indices] = (phasors @ steering).swapaxes(0, 1)
        return h

    def gain_db(self, paths: Paths) -> Floats:
        from netsim.channel.sionna_links import compute_gain_db

        gain_db = np.empty(len(paths.devices))
        for indices, drop, link in self.iter_drops(paths):
            gain_db[indices] = compute_gain_db(drop)[link]
        return gain_db

    def iter_drops(
        self, paths: Paths, positions_m: Floats | None = None
    ) -> Iterator[tuple[NDArray, Drop, tuple[NDArray, NDArray]]]:
        """Yield each batch's indices into `paths`, its drop, and their (device, site) in that."""
        from netsim.channel.sionna_links import Drop

        positions_m = paths.motion.position_m if positions_m is None else positions_m
        config, size = paths.scenario.channel, math.ceil(LINKS_PER_BATCH / len(paths.sites_m))
        batch, row = np.divmod(paths.devices, size)
        sites_m = tuple(paths.scenario.sites.values())
        for batch_index in np.unique(batch).tolist():
            indices, first = np.flatnonzero(batch == batch_index), batch_index * size
            position_m = np.asarray(positions_m[first : first + size], float)
            draw = draw_uniform(paths.scenario.seed, "indoor", first + np.arange(len(position_m)))
            drop = Drop(
                environment=self.ENVIRONMENT,
                carrier_hz=config.carrier_ghz * 1e9,
                building_loss=config.building_loss,
                seed=paths.seed,
                batch_index=batch_index,
                batch_size=size,
                positions=position_m.tobytes(),
                indoor=(draw < config.indoor_fraction).tobytes(),
                sites_m=sites_m,
            )
            yield indices, drop, (row[indices], paths.cell[indices])

    def _get_origin_m(self, paths: Paths) -> Floats:
        """Return the positions (K, 3) at which the rays have their drawn phases."""
        if not paths.in_time:
            return paths.motion.position_m
        if self._origin_m is None:
            self._origin_m = build_mobility(paths.scenario).advance_to(0.0).position_m
        return self._origin_m


class UmiChannel(Tr38901Channel):
    ENVIRONMENT = "UMi"


class UmaChannel(Tr38901Channel):
    ENVIRONMENT = "UMa"


class RmaChannel(Tr38901Channel):
    ENVIRONMENT = "RMa"
