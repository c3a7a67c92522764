"""The input of a channel model: link geometry, and keyed random draws."""

from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
from numpy.typing import NDArray

from netsim.channel.mobility import Motion
from netsim.config import Scenario
from netsim.config.radio import SUBCARRIERS_PER_RB
from netsim.core.records import DeviceIds, Floats
from netsim.core.rng import create_rng, draw_complex_normal, draw_uniform
from netsim.core.units import db_to_linear

SPEED_OF_LIGHT_MPS = 299_792_458.0
SINUSOID_COUNT = 64
EXTRA_GAIN_SAMPLES = 24  # N + this many draws average a model's fading


@dataclass(frozen=True)
class Paths:
    """The radio paths from n devices to their servers, at T times and in one frequency band.

    Attributes
    ----------
    scenario : Scenario
    seed, round : int
    devices, cell : (n,) int array
        The two ends of each path.
    path_gain_db : (n,) array
        netsim's power law with shadowing. `gain` is its linear value.
    time_s : (T,) array
    band : int
        The coherence block's index in frequency.
    """

    scenario: Scenario
    seed: int
    round: int
    devices: DeviceIds
    cell: NDArray[np.intp]
    path_gain_db: Floats
    time_s: Floats
    sites_m: Floats  # (cells, 3)
    motion: Motion  # of all devices, at `start_s`
    start_s: float  # of the round
    band: int = 0
    evolves: bool = False  # whether `gaussian` follows the distance moved until `time_s[0]`
    age_s: float = 0.0  # outside block fading, how long the round's draw has already evolved
    gain_sample: int | None = None  # set while netsim measures the model's mean gain

    @property
    def in_time(self) -> bool:
        """Whether `channel.fading` is "block"."""
        return self.scenario.channel.fading == "block"

    @property
    def draw(self) -> int:
        """The round if `channel.fading` is "round", and otherwise 0."""
        return self.round if self.scenario.channel.fading == "round" else 0

    @property
    def antennas(self) -> int:
        """N."""
        return self.scenario.server.antennas

    @property
    def wavelength_m(self) -> float:
        """The carrier's wavelength."""
        return SPEED_OF_LIGHT_MPS / (self.scenario.channel.carrier_ghz * 1e9)

    @property
    def frequency_offset_hz(self) -> float:
        """From the carrier to the center of the band."""
        scenario = self.scenario
        rb_count = scenario.uplink.resource_blocks or scenario.band_rbs
        width = (self.in_time and scenario.channel.coherence_rbs) or rb_count
        center = (self.band * width + min((self.band + 1) * width, rb_count) - rb_count) / 2
        return center * SUBCARRIERS_PER_RB * scenario.uplink.subcarrier_spacing_khz * 1e3

    @property
    def rician_k(self) -> float:
        """Direct over scattered power, linear."""
        return self.scenario.channel.rician_k

    @property
    def keys(self) -> tuple[int, int, NDArray[np.intp], DeviceIds]:
        """The integers that key a random draw for each path."""
        return self.draw, self.band, self.cell[:, None], self.devices[:, None]

    @cached_property
    def gain(self) -> Floats:
        """(n,) Linear path gain, with shadowing."""
        return db_to_linear(self.path_gain_db)

    @cached_property
    def offset_m(self) -> Floats:
        """(n, 3) From the server to the device, at the round's start."""
        return self.motion.position_m[self.devices] - self.sites_m[self.cell]

    @cached_property
    def velocity_mps(self) -> Floats:
        """(n, 3) At the round's start."""
        return self.motion.velocity_mps[self.devices]

    @cached_property
    def distance_m(self) -> Floats:
        """(T, n) From the server to the device."""
        elapsed_s = (self.time_s - self.start_s + self.age_s)[:, None, None]
        return np.linalg.norm(self.offset_m + self.velocity_mps * elapsed_s, axis=2)

    @cached_property
    def moved_m(self) -> Floats:
        """(T, n) Distance moved since the round's start."""
        return np.linalg.norm(self.velocity_mps, axis=1) * (self.time_s - self.start_s)[:, None]

    @cached_property
    def travelled_m(self) -> Floats:
        """(T, n) Distance moved since the run began."""
        return self.motion.traveled_m[self.devices] + self.moved_m

    def gaussian(self, purpose: str = "fading") -> NDArray[np.complex128]:
        """Return (n, N) CN(0, 1) draws, which do not depend on which other devices are drawn.

        Under block fading, and while a channel estimate ages, they decorrelate as J0(2π s / λ)
        over the distance s that a device moves. Draws of different `purpose` are independent.
        """
        if self.gain_sample is not None:
            sample = _draw_white_samples(purpose, self.antennas)[self.gain_sample]
            return np.tile(sample, (len(self.devices), 1))
        if self.evolves and self.in_time:
            return self.sample_clarke_process("" if purpose == "fading" else purpose)[0]
        antenna = np.arange(self.antennas)
        draw = draw_complex_normal(self.seed, purpose, *self.keys, antenna)
        if self.age_s:
            moved_m = np.linalg.norm(self.velocity_mps, axis=1) * self.age_s
            draw = self._decorrelate(draw, moved_m, f"aged {purpose}")
        return self._decorrelate(draw, self.moved_m[0], purpose) if self.evolves else draw

    def _decorrelate(
        self, draw: NDArray[np.complex128], moved_m: Floats, purpose: str
    ) -> NDArray[np.complex128]:
        from scipy.special import j0

        rho, antenna = (
            j0(2 * np.pi * moved_m / self.wavelength_m)[:, None],
            np.arange(self.antennas),
        )
        innovation = draw_complex_normal(self.seed, purpose, *self.keys, antenna, self.round)
        return rho * draw + np.sqrt(1 - rho**2) * innovation

    def sample_clarke_process(self, purpose: str = "") -> NDArray[np.complex128]:
        """Return (T, n, N) unit-power scattering with the autocorrelation J0(2π f_D Δt)."""
        if self.gain_sample is not None:
            return self.gaussian(f"clarke{purpose}")[None]
        count, wave = SINUSOID_COUNT, np.arange(SINUSOID_COUNT)
        jitter = draw_uniform(self.seed, f"arrival{purpose}", *self.keys, wave)
        angle = np.pi * (wave + jitter) / count  # (n, M)
        element = np.arange(count * self.antennas)
        phase = draw_uniform(self.seed, f"scatterer{purpose}", *self.keys, element)
        cycles = self.travelled_m.T[:, :, None] / self.wavelength_m * np.cos(angle)[:, None, :]
        scattered = compute_phasor(cycles) @ compute_phasor(phase.reshape(len(angle), count, -1))
        return scattered.transpose(1, 0, 2) / np.sqrt(count)


@lru_cache(maxsize=16)
def _draw_white_samples(purpose: str, antennas: int) -> NDArray[np.complex128]:
    """Return (M, N) Gaussian samples whose mean is exactly 0 and whose covariance is exactly I.

    Over them, the mean power of a channel that is affine in its draws has no sampling error.
    """
    count = antennas + EXTRA_GAIN_SAMPLES
    samples = create_rng(0, purpose).standard_normal((count, antennas, 2)) @ [1, 1j]
    return np.linalg.qr(samples - samples.mean(axis=0))[0] * np.sqrt(count)


def compute_phasor(cycles: Floats) -> NDArray[np.complex128]:
    """Return exp(j 2π cycles). Within one cycle float32 is accurate enough, and much faster."""
    angle = (2 * np.pi * (cycles - np.rint(cycles))).astype(np.float32)
    result = np.empty(cycles.shape, np.complex128)
    result.real, result.imag = np.cos(angle), np.sin(angle)
    return result
