"""The channel model protocol, its Rician implementation, and its validator."""

from dataclasses import replace
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from netsim.channel.paths import EXTRA_GAIN_SAMPLES, Paths
from netsim.core.records import Floats
from netsim.core.registry import Component
from netsim.core.rng import draw_uniform
from netsim.errors import InputError


class ChannelModel(Protocol):
    """Large-scale and small-scale fading of any (cell, device) link. It may be a function."""

    def __call__(self, paths: Paths) -> NDArray[np.complex128]:
        """Return the channels with their path gain: (T, n, N), or (n, N) for one time."""

    def gain_db(self, paths: Paths) -> Floats:
        """Return the mean gain (n,) of one antenna. Optional: netsim can measure it."""


class RicianChannel:
    """h = √gain (√(β/(1+β)) a + √(1/(1+β)) w), with `a` the direct path and `w` the scattered."""

    def __call__(self, paths: Paths) -> NDArray[np.complex128]:
        range_m = np.linalg.norm(paths.offset_m, axis=1)
        direction = paths.offset_m / np.where(range_m > 0, range_m, 1)[:, None]
        steering = self.compute_steering(direction, paths.antennas)
        cycles = paths.distance_m / paths.wavelength_m
        if not paths.in_time:
            # A phase that followed the position would differ between runs of different latency.
            phase = draw_uniform(paths.seed, "carrier phase", *paths.keys).T
            cycles += phase - range_m / paths.wavelength_m
        carrier = np.exp(-2j * np.pi * cycles)
        scattered = paths.sample_clarke_process() if paths.in_time else paths.gaussian()
        mixed = np.sqrt(paths.rician_k) * carrier[:, :, None] * steering + scattered
        return np.sqrt(paths.gain / (1 + paths.rician_k))[:, None] * mixed

    def gain_db(self, paths: Paths) -> Floats:
        return paths.path_gain_db

    def compute_steering(self, direction: Floats, element_count: int) -> NDArray[np.complex128]:
        """Return the response (n, N) of a half-wavelength array along y to unit vectors (n, 3)."""
        return np.exp(1j * np.pi * direction[:, 1:2] * np.arange(element_count))


class ValidatingChannelModel:
    """Calls the scenario's `ChannelModel`, and rejects invalid results."""

    def __init__(self, component: Component) -> None:
        self.component = component

    def sample(self, paths: Paths) -> NDArray[np.complex128]:
        """Return the channels, (T, n, N)."""
        h = self._call_model(paths)
        if h.ndim == 3:
            return h
        if not paths.in_time or paths.gain_sample is not None:
            return np.broadcast_to(h, (len(paths.time_s), *h.shape))
        # The model describes one instant, so block fading evaluates it at each time.
        instants = (replace(paths, time_s=time_s, evolves=True) for time_s in paths.time_s[:, None])
        return np.stack([self._call_model(instant).reshape(h.shape) for instant in instants])

    def compute_gain_db(self, paths: Paths) -> Floats:
        """Return the model's `gain_db(paths)`, (n,), or else the mean gain of its channels."""
        if (compute_gain_db := self.component.get_attribute("gain_db")) is None:
            count = paths.antennas + EXTRA_GAIN_SAMPLES
            samples = (self.sample(replace(paths, gain_sample=index))[0] for index in range(count))
            power = sum(np.mean(h.real**2 + h.imag**2, axis=1) for h in samples)
            with np.errstate(divide="ignore"):
                return 10 * np.log10(power / count)
        with self.component.wrap_errors():
            gain_db = np.asarray(compute_gain_db(paths), float)
        if gain_db.shape != paths.devices.shape or not (gain_db < np.inf).all():
            raise InputError(
                f"channel.model: gain_db() of {self.component.name} returned the shape "
                f"{gain_db.shape}; expected {paths.devices.shape}, with no NaN and no +inf"
            )
        return gain_db

    def _call_model(self, paths: Paths) -> NDArray[np.complex128]:
        with self.component.wrap_errors():
            h = np.asarray(self.component.instance(paths), np.complex128)
        name, shape = self.component.name, (len(paths.time_s), len(paths.devices), paths.antennas)
        if h.shape not in (shape, shape[1:]):
            raise InputError(
                f"channel.model: {name} returned the shape {h.shape}; expected "
                f"(devices, antennas) = {shape[1:]} or, with times first, {shape}"
            )
        if not np.isfinite(h).all():
            raise InputError(f"channel.model: {name} returned a non-finite channel")
        return h
