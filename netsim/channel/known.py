"""Channels as the server can know them in advance, for predicting a round's cost."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike, NDArray

from netsim.channel.channels import Channels
from netsim.channel.paths import Paths
from netsim.core.records import DeviceIds, Floats, Mask
from netsim.core.units import db_to_linear


@dataclass(frozen=True)
class KnownChannels(Channels):
    """Each device's latest estimate while that is valid, and else a draw at its mean gain.

    The draw is independent of the true fading, so a prediction reveals nothing without pilots.
    """

    estimates: NDArray[np.complex128]  # (K, N) in the first band
    estimated_gain: Floats  # (K,) ‖h‖², averaged over the bands
    valid_mask: Mask  # (K,)

    @classmethod
    def from_estimates(
        cls, channels: Channels, estimates: NDArray, gain: Floats, pilot_time_s: Floats
    ) -> KnownChannels:
        """`pilot_time_s` (K,) is when each estimate was made, or -inf."""
        valid_mask = pilot_time_s >= channels.start_s
        if channels.propagation.scenario.channel.fading != "round":
            valid_mask |= np.isfinite(pilot_time_s) & ~channels.motion.velocity_mps.any(axis=1)
        return cls(
            *(channels.propagation, channels.round, channels.start_s, channels.motion),
            *(channels.cell, channels.gain_db, channels.path_gain_db, channels.pilots),
            *(estimates, gain, valid_mask),
        )

    def true(
        self, devices: DeviceIds, time_s: ArrayLike, cell: int | None = None
    ) -> NDArray[np.complex128]:
        h, gain = self.estimates[devices], self.estimated_gain[devices]
        unknown = ~self.valid_mask[devices] | (cell is not None)
        if unknown.any():
            model = self.propagation.model
            paths = self.build_paths(devices[unknown], np.array([self.start_s]), cell)
            h[unknown] = model.sample(replace(paths, seed=paths.seed ^ 1))[0]
            gain_db = self.gain_db[paths.devices] if cell is None else model.compute_gain_db(paths)
            gain[unknown] = paths.antennas * db_to_linear(gain_db)
        h *= np.sqrt(gain / np.maximum(np.sum(np.abs(h) ** 2, axis=1), 1e-300))[:, None]
        if self.reflection is not None:
            h = self.add_reflection(h, self.build_paths(devices, np.array([self.start_s])))
        return np.broadcast_to(h, (np.size(time_s), len(self.propagation.band_rbs), *h.shape[-2:]))

    def estimate_surface_links(self, devices: DeviceIds, time_s: float) -> NDArray[np.complex128]:
        return super().estimate_surface_links(devices, self.start_s)

    def _split_surface_paths(self, paths: Paths) -> list[Paths]:
        return super()._split_surface_paths(replace(paths, seed=paths.seed ^ 1))

    def estimate(
        self, devices: DeviceIds, time_s: ArrayLike, cell: int | None = None
    ) -> NDArray[np.complex128]:
        return self.true(devices, time_s, cell)

    def evolve(
        self, devices: DeviceIds, pilot_s: float, elapsed_s: Floats, cell: int | None = None
    ) -> NDArray[np.complex128]:
        return self.true(devices, elapsed_s, cell)
