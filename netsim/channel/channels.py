"""The channels of a round: cell association, true CSI and the server's estimates."""

from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import ArrayLike, NDArray

from netsim.channel.fading import ValidatingChannelModel
from netsim.channel.mobility import Motion
from netsim.channel.path_gain import compute_path_gain_db
from netsim.channel.paths import Paths
from netsim.channel.surface import Surface
from netsim.config import Scenario
from netsim.config.radio import SUBCARRIERS_PER_RB
from netsim.core.records import DeviceIds, Floats
from netsim.core.registry import Component
from netsim.core.rng import draw_complex_normal
from netsim.core.units import db_to_linear


@dataclass(frozen=True)
class Pilots:
    """What sets the error of a least-squares channel estimate."""

    noise_w: float
    symbols_per_rb: int
    power_w: Floats  # (K,) each device's current power limit


class Propagation:
    """The channel model and the sites, which are fixed for a run."""

    def __init__(self, scenario: Scenario, band_rbs: NDArray[np.intp]) -> None:
        """`band_rbs` (F,) is the width of each band that fades independently."""
        config = scenario.channel
        self.scenario, self.band_rbs = scenario, band_rbs
        self.sites_m = np.array(list(scenario.sites.values()))  # (cells, 3)
        self.model = ValidatingChannelModel(
            Component("channel.model", config.model, config.options)
        )
        self.surface = Surface(scenario, len(band_rbs)) if scenario.ris.elements else None

    def create_channels(
        self, round_number: int, start_s: float, motion: Motion, pilots: Pilots | None = None
    ) -> Channels:
        """Attach each device to its strongest cell, for the round that starts at `start_s`."""
        device_ids = np.arange(len(motion.position_m))
        cell, (gain_db, path_gain_db) = np.zeros_like(device_ids), np.empty((2, len(device_ids)))
        channels = Channels(
            self, round_number, start_s, motion, cell, gain_db, path_gain_db, pilots
        )
        for index in range(len(self.sites_m)):
            paths = channels.build_paths(device_ids, np.array([start_s]), index)
            mean_db = self.model.compute_gain_db(paths)
            stronger = mean_db > gain_db if index else slice(None)
            cell[stronger], gain_db[stronger] = index, mean_db[stronger]
            path_gain_db[stronger] = paths.path_gain_db[stronger]
        return channels


@dataclass(frozen=True)
class Channels:
    """One round's channels, computed lazily. Positions and mean gains are those of its start.

    Attributes
    ----------
    round : int
    cell : (K,) int array
        The cell that each device is attached to.
    gain_db : (K,) array
        The mean gain to that cell, for one antenna.
    """

    propagation: Propagation
    round: int
    start_s: float
    motion: Motion
    cell: NDArray[np.intp]
    gain_db: Floats
    path_gain_db: Floats  # (K,) netsim's power law, from which a channel model may depart
    pilots: Pilots | None
    reflection: NDArray[np.complex128] | None = field(default=None, kw_only=True)  # (L,) θ
    age_s: float = field(default=0.0, kw_only=True)  # see `Paths.age_s`
    # The broadcast, pilots, reports, design and feedback of a round need the same channels.
    _cache: dict[bytes, NDArray[np.complex128]] = field(
        default_factory=dict, init=False, repr=False
    )

    @property
    def in_time(self) -> bool:
        """Whether `channel.fading` is "block"."""
        return self.propagation.scenario.channel.fading == "block"

    def true(
        self, devices: DeviceIds, time_s: ArrayLike, cell: int | None = None
    ) -> NDArray[np.complex128]:
        """Return the read-only channels (T, F, n, N) at T times, in each of F bands.

        They lead to `cell`, or by default to the cell that each device is attached to.
        """
        devices, times_s = np.asarray(devices, np.intp), np.atleast_1d(time_s).astype(float)
        if not self.in_time:
            times_s = np.full_like(times_s, self.start_s)
        key = devices.tobytes() + f"{len(devices)} {cell}".encode() + times_s.tobytes()
        if key not in self._cache:
            self._cache.clear()
            self._cache[key] = self.sample(self.build_paths(devices, times_s, cell))
            self._cache[key].flags.writeable = False
        return self._cache[key]

    def estimate(
        self, devices: DeviceIds, time_s: ArrayLike, cell: int | None = None
    ) -> NDArray[np.complex128]:
        """Return least-squares estimates (T, F, n, N) from pilots sent at T times."""
        h, scenario = self.true(devices, time_s, cell), self.propagation.scenario
        if scenario.channel.csi == "perfect":
            return h
        time, band, _, antenna = np.ix_(*map(np.arange, h.shape))
        keys = (self.round, time, band, devices[:, None], antenna)
        purpose = "pilot noise" if cell is None else f"pilot noise in cell {cell}"
        purpose += "" if self.reflection is None else " with the surface"
        error = draw_complex_normal(scenario.seed, purpose, *keys)
        return h + np.sqrt(self.compute_error_variance(devices, cell))[..., None] * error

    def compute_error_variance(self, devices: DeviceIds, cell: int | None = None) -> Floats:
        """Return the variance (F, n) of an estimate's error at one antenna."""
        propagation, pilots = self.propagation, self.pilots
        config, band_rbs = propagation.scenario.channel, propagation.band_rbs
        if config.csi == "perfect" or pilots is None:
            return np.zeros((len(band_rbs), len(devices)))
        if config.estimate_error_db is None:
            symbols = band_rbs[:, None] * pilots.symbols_per_rb
            return pilots.noise_w / (pilots.power_w[devices] * symbols)
        gain_db = self.gain_db[devices]
        if cell is not None:
            paths = self.build_paths(devices, np.array([self.start_s]), cell)
            gain_db = propagation.model.compute_gain_db(paths)
        variance = db_to_linear(gain_db) * db_to_linear(config.estimate_error_db)
        return np.tile(variance, (len(band_rbs), 1))

    def estimate_surface_links(self, devices: DeviceIds, time_s: float) -> NDArray[np.complex128]:
        """Return least-squares estimates of r (F, n, L), from one pilot symbol for each element."""
        surface, scenario, pilots = self.propagation.surface, self.propagation.scenario, self.pilots
        assert surface
        paths = self.build_paths(devices, np.array([time_s if self.in_time else self.start_s]))
        r = np.stack([surface.sample_links(band)[0] for band in self._split_surface_paths(paths)])
        if scenario.channel.csi == "perfect" or pilots is None:
            return r
        if (error_db := scenario.channel.estimate_error_db) is None:
            symbols = SUBCARRIERS_PER_RB * r.shape[2] * self.propagation.band_rbs[:, None, None]
            gain = np.sum(np.abs(surface.to_server) ** 2, axis=1, keepdims=True)  # (F, 1, L)
            variance = pilots.noise_w / (pilots.power_w[devices, None] * symbols * gain)
        else:
            variance = db_to_linear(surface.compute_gain_db(paths) + error_db)[:, None]
        keys = np.ix_(np.arange(len(r)), devices, np.arange(r.shape[2]))
        error = draw_complex_normal(scenario.seed, "surface pilot noise", self.round, *keys)
        return r + np.sqrt(variance) * error

    def evolve(
        self, devices: DeviceIds, pilot_s: float, elapsed_s: Floats, cell: int | None = None
    ) -> NDArray[np.complex128]:
        """Return the channels (T, F, n, N) at T times after the pilots at `pilot_s`.

        Outside block fading, the round's draw is the channel at the pilots. It evolves from there
        only against an estimate: perfect CSI is that of the upload itself.
        """
        is_estimated = self.propagation.scenario.channel.csi == "estimated"
        if self.in_time or not (is_estimated and self.motion.velocity_mps[devices].any()):
            return self.true(devices, pilot_s + elapsed_s, cell)
        times_s = self.start_s + elapsed_s[:, None]
        instants = (self.build_paths(devices, time_s, cell) for time_s in times_s)
        return np.concatenate([self.sample(replace(paths, evolves=True)) for paths in instants])

    def power_gain(self, h: NDArray[np.complex128]) -> Floats:
        """Return ‖h‖² (n,) of channels (F, n, N), averaged over the resource blocks."""
        band_rbs = self.propagation.band_rbs
        return band_rbs @ np.sum(np.abs(h) ** 2, axis=-1) / band_rbs.sum()

    def sample(self, paths: Paths) -> NDArray[np.complex128]:
        """Evaluate the channel model in every band, (T, F, n, N)."""
        band_count, model = len(self.propagation.band_rbs), self.propagation.model
        bands = (replace(paths, band=band) if band else paths for band in range(band_count))
        return self.add_reflection(np.stack([model.sample(band) for band in bands], axis=1), paths)

    def add_reflection(self, h: NDArray[np.complex128], paths: Paths) -> NDArray[np.complex128]:
        """Return the direct channels `h` (T, F, n, N) of `paths`, plus what the surface adds."""
        surface, reflection = self.propagation.surface, self.reflection
        if surface is None or reflection is None:
            return h
        bands = self._split_surface_paths(paths)
        return h + np.stack([surface.reflect(band, reflection) for band in bands], axis=1)

    def _split_surface_paths(self, paths: Paths) -> list[Paths]:
        return [replace(paths, band=band) for band in range(len(self.propagation.band_rbs))]

    def build_paths(self, devices: DeviceIds, times_s: Floats, cell: int | None = None) -> Paths:
        """Return the paths from `devices` to `cell`, or to their serving cells."""
        scenario, sites_m = self.propagation.scenario, self.propagation.sites_m
        if cell is None:
            cells, gain_db = self.cell[devices], self.path_gain_db[devices]
        else:
            cells, position_m = np.full(len(devices), cell), self.motion.position_m[devices]
            gain_db = compute_path_gain_db(scenario, cell, sites_m[cell], position_m)
        return Paths(
            *(scenario, scenario.seed, self.round, devices, cells, gain_db, times_s),
            *(sites_m, self.motion, self.start_s),
            age_s=self.age_s,
        )
