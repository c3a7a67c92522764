"""Device positions over time. Each trajectory is a function of the seed and time alone."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from netsim.core.records import DeviceIds, Floats, Mask
from netsim.core.rng import draw_complex_normal, draw_uniform
from netsim.core.state import Stateful

# Of an interval with more legs or steps than this, only the last ones are simulated.
MAX_CATCH_UP_STEPS = 10_000


@dataclass(frozen=True)
class Motion:
    """The kinematic state of all devices at one instant."""

    position_m: Floats  # (K, 3)
    velocity_mps: Floats  # (K, 3)
    traveled_m: Floats  # (K,) since time 0
    mobile_mask: Mask  # (K,) whether the device will ever be anywhere else


class Mobility(Stateful, ABC):
    @abstractmethod
    def advance_to(self, time_s: float) -> Motion:
        """Return the motion at `time_s`, which must not decrease between calls."""

    @property
    def span_s(self) -> Floats | None:
        """(2, K) The start and end time of each device's path, or None if paths are unbounded."""
        return None


@dataclass(frozen=True)
class Discs:
    """Each device's disc. Points in a disc are complex offsets from its center."""

    seed: int
    center_m: Floats  # (K, 3)
    radius_m: Floats  # (K,)
    speed_mps: Floats  # (K,)

    @property
    def mobile_mask(self) -> Mask:
        return (self.speed_mps > 0) & (self.radius_m > 0)

    def sample_point(self, device_ids: DeviceIds, index: ArrayLike) -> NDArray[np.complex128]:
        """Return each device's `index`-th point, uniform by area. Point 0 is its start."""
        area_fraction = draw_uniform(self.seed, "radius", device_ids, index)
        radius_m = self.radius_m[device_ids] * np.sqrt(area_fraction)
        angle = 2 * np.pi * draw_uniform(self.seed, "angle", device_ids, index)
        return np.asarray(radius_m * np.exp(1j * angle), np.complex128)

    def build_motion(self, offset_m: NDArray, velocity_mps: NDArray, traveled_m: Floats) -> Motion:
        position_m = self.center_m + _to_xyz(offset_m)
        return Motion(position_m, _to_xyz(velocity_mps), traveled_m, self.mobile_mask)


class RandomWaypointMobility(Mobility):
    """Move straight to a random point of the disc, then to the next, without pause."""

    STATE_KEYS: ClassVar = {
        "leg": "leg_index",
        "target_m": "target_m",
        "velocity_mps": "velocity_mps",
        "arrival_s": "arrival_s",
    }

    def __init__(self, discs: Discs) -> None:
        count = len(discs.radius_m)
        self.discs = discs
        self.leg_index = np.zeros(count, np.int64)
        self.target_m = discs.sample_point(np.arange(count), 0)
        self.velocity_mps = np.zeros(count, np.complex128)
        self.arrival_s = np.zeros(count)

    def advance_to(self, time_s: float) -> Motion:
        discs = self.discs
        arrived = np.flatnonzero(discs.mobile_mask & (self.arrival_s <= time_s))
        horizon_s = MAX_CATCH_UP_STEPS * discs.radius_m[arrived] / discs.speed_mps[arrived]
        self.arrival_s[arrived] = np.maximum(self.arrival_s[arrived], time_s - horizon_s)
        while len(arrived):
            self.leg_index[arrived] += 1
            target_m = discs.sample_point(arrived, self.leg_index[arrived])
            displacement_m = target_m - self.target_m[arrived]
            duration_s = np.abs(displacement_m) / discs.speed_mps[arrived]
            self.target_m[arrived] = target_m
            self.velocity_mps[arrived] = displacement_m / duration_s
            self.arrival_s[arrived] += np.maximum(duration_s, np.spacing(time_s))
            arrived = arrived[self.arrival_s[arrived] <= time_s]
        offset_m = self.target_m - self.velocity_mps * (self.arrival_s - time_s)
        traveled_m = discs.speed_mps * discs.mobile_mask * time_s
        return discs.build_motion(offset_m, self.velocity_mps, traveled_m)


class GaussMarkovMobility(Mobility):
    """A velocity that is an autoregressive Gaussian process, and reverses at the disc's edge."""

    STATE_KEYS: ClassVar = {
        "step": "step_index",
        "offset_m": "offset_m",
        "velocity_mps": "velocity_mps",
        "travelled_m": "traveled_m",
    }

    def __init__(self, discs: Discs, memory_s: float) -> None:
        count, mobile_mask = len(discs.radius_m), discs.mobile_mask
        crossing_s = discs.radius_m[mobile_mask] / discs.speed_mps[mobile_mask]
        self.discs = discs
        self.step_s = max(float(crossing_s.min(initial=memory_s)) / 10, 1e-4)
        self.correlation = float(np.exp(-self.step_s / memory_s))
        self.step_index = 0
        self.offset_m = discs.sample_point(np.arange(count), 0)
        self.velocity_mps = self._sample_velocity()
        self.traveled_m = np.zeros(count)

    def advance_to(self, time_s: float) -> Motion:
        last_index = int(time_s / self.step_s)
        self.step_index = max(self.step_index, last_index - MAX_CATCH_UP_STEPS)
        while self.step_index < last_index:
            inside_mask = self._stays_inside()
            self.offset_m = self.offset_m + inside_mask * self.velocity_mps * self.step_s
            self.traveled_m = self.traveled_m + np.abs(self.velocity_mps) * self.step_s
            self.step_index += 1
            # Spending the step on the reversal keeps the devices uniform by area.
            self.velocity_mps = (
                self.correlation * np.where(inside_mask, self.velocity_mps, -self.velocity_mps)
                + np.sqrt(1 - self.correlation**2) * self._sample_velocity()
            )
        remainder_s = time_s - self.step_index * self.step_s
        return self.discs.build_motion(
            self.offset_m + self._stays_inside() * self.velocity_mps * remainder_s,
            self.velocity_mps,
            self.traveled_m + np.abs(self.velocity_mps) * remainder_s,
        )

    def _stays_inside(self) -> Mask:
        return np.abs(self.offset_m + self.velocity_mps * self.step_s) <= self.discs.radius_m

    def _sample_velocity(self) -> NDArray[np.complex128]:
        discs, device_ids = self.discs, np.arange(len(self.discs.radius_m))
        draw = draw_complex_normal(discs.seed, "velocity", self.step_index, device_ids)
        return draw * discs.speed_mps * discs.mobile_mask * 2 / np.sqrt(np.pi)  # E|draw| = √π / 2


@dataclass(frozen=True)
class RecordedMobility(Mobility):
    """Linear interpolation of P points. A device rests before its first and after its last."""

    first_index: NDArray[np.intp]  # (K + 1,) where each device's points begin
    time_s: Floats  # (P,) increasing for each device
    position_m: Floats  # (P, 3)
    traveled_m: Floats  # (P,) along the device's path

    @property
    def span_s(self) -> Floats:
        """(2, K) The times of each device's first and last point."""
        return self.time_s[np.stack([self.first_index[:-1], self.first_index[1:] - 1])]

    def advance_to(self, time_s: float) -> Motion:
        first, last = self.first_index[:-1], self.first_index[1:] - 1
        passed_count = np.add.reduceat((self.time_s <= time_s).astype(np.intp), first)
        before = np.maximum(first + passed_count - 1, first)
        after = np.minimum(first + passed_count, last)
        span_s = np.where(after > before, self.time_s[after] - self.time_s[before], np.inf)
        velocity_mps = (self.position_m[after] - self.position_m[before]) / span_s[:, None]
        elapsed_s = time_s - self.time_s[before]
        return Motion(
            self.position_m[before] + velocity_mps * elapsed_s[:, None],
            velocity_mps,
            self.traveled_m[before] + np.linalg.norm(velocity_mps, axis=1) * elapsed_s,
            self.traveled_m[before] < self.traveled_m[last],
        )


def _to_xyz(values: NDArray[np.complex128]) -> Floats:
    return np.stack([values.real, values.imag, np.zeros(len(values))], axis=1)
