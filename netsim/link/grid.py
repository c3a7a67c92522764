"""The NR resource grid, its noise, and the rate of a digital link."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from netsim.config import Scenario
from netsim.config.radio import SUBCARRIERS_PER_RB
from netsim.core.records import Floats
from netsim.core.units import MAX_TICK, db_to_linear, dbm_to_watts, seconds_to_ticks
from netsim.errors import RunError

SYMBOLS_PER_SLOT = 14
THERMAL_DBM_PER_HZ = -174.0
MAX_SLOTS = 2 * 10**13  # beyond the clock's range at any spacing, so longer transfers saturate


@dataclass(frozen=True)
class Grid:
    """The resource blocks of one link.

    Attributes
    ----------
    rbs : int
        The number of resource blocks.
    noise_w : float
        The noise power over all of them.
    """

    rbs: int
    spacing_khz: int
    data_symbols: int  # per slot
    noise_w: float
    snr_gap: float  # linear
    max_bits_per_symbol: float

    @classmethod
    def from_scenario(
        cls, scenario: Scenario, noise_dbm: float | None, *, whole_band: bool = False
    ) -> Self:
        """Return the uplink's grid, or the whole band's, with `noise_dbm` or else thermal noise."""
        config = scenario.uplink
        rbs = scenario.band_rbs if whole_band else config.resource_blocks or scenario.band_rbs
        if noise_dbm is None:
            width_hz = rbs * SUBCARRIERS_PER_RB * config.subcarrier_spacing_khz * 1e3
            width_db = 10 * math.log10(width_hz)
            noise_dbm = THERMAL_DBM_PER_HZ + width_db + scenario.channel.noise_figure_db
        return cls(
            rbs,
            config.subcarrier_spacing_khz,
            SYMBOLS_PER_SLOT - config.overhead_symbols,
            dbm_to_watts(noise_dbm),
            db_to_linear(config.snr_gap_db),
            config.max_bits_per_symbol,
        )

    @property
    def slot_s(self) -> float:
        """The duration of a slot."""
        return 15e-3 / self.spacing_khz

    @cached_property
    def slot_ticks(self) -> int:
        return seconds_to_ticks(self.slot_s)

    @property
    def symbols_per_rb(self) -> int:
        """The data symbols that one resource block carries in one slot."""
        return SUBCARRIERS_PER_RB * self.data_symbols

    def analog_slots(self, parameters: int) -> int:
        """Return the slots that hold `parameters` real values, at two per symbol."""
        return math.ceil(math.ceil(parameters / 2) / (self.rbs * self.symbols_per_rb))

    def count_pilot_slots(self, device_count: int) -> int:
        """Return the slots in which `device_count` devices send orthogonal pilot sequences."""
        return math.ceil(device_count / self.symbols_per_rb)

    def slots_to_ticks(self, slots: Any) -> Any:
        """Convert an integer or an array. Raise RunError beyond the clock's range."""
        slot_ticks = self.slot_ticks
        if int(slots.max(initial=0) if isinstance(slots, np.ndarray) else slots) > (
            MAX_TICK // slot_ticks
        ):
            raise RunError(
                "a digital transfer would take over 50 years: its SNR is too low. Check the keys "
                "noise_dbm, devices.max_power_dbm and control.min_snr_db."
            )
        return slots * slot_ticks

    def compute_bits_per_symbol(self, received_w: ArrayLike, rbs: ArrayLike) -> Floats:
        """Return the spectral efficiency of `received_w`, spread over `rbs` resource blocks."""
        snr = np.asarray(received_w) / (self.noise_w * np.asarray(rbs) / self.rbs)
        return np.minimum(np.log1p(snr / self.snr_gap) / math.log(2), self.max_bits_per_symbol)

    def compute_bits_per_slot(self, received_w: ArrayLike, rbs: ArrayLike) -> Floats:
        """Return the throughput of `received_w`, spread over `rbs` resource blocks."""
        return self.compute_bits_per_symbol(received_w, rbs) * np.asarray(rbs) * self.symbols_per_rb

    def compute_received_w(self, bits_per_symbol: NDArray, rbs: NDArray) -> Floats:
        """Return the least received power that gives this rate on `rbs` resource blocks."""
        snr = np.expm1(bits_per_symbol * math.log(2)) * self.snr_gap
        return snr * self.noise_w * rbs / self.rbs

    def count_slots(self, bits: ArrayLike, received_w: ArrayLike, rbs: ArrayLike) -> NDArray:
        """Return the whole slots that carry `bits` on `rbs` resource blocks."""
        with np.errstate(divide="ignore"):
            return ceil_slots(np.asarray(bits) / self.compute_bits_per_slot(received_w, rbs))


def ceil_slots(slots: ArrayLike) -> NDArray[np.int64]:
    """Round up, but not past an integer that floating-point error has just exceeded."""
    return np.ceil(np.minimum(slots, MAX_SLOTS) * (1 - 1e-14)).astype(np.int64)
