"""Time and energy of local training. All functions broadcast over arrays of devices and clocks."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from netsim.config.devices import HardwareProfile
from netsim.core.records import Operations, Work

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class ComputeDemand:
    """The clock-independent cost of local training. The arrays broadcast against each other."""

    cycles: Floats  # including the stall cycles of a slowdown
    switching_j: Floats  # energy of the arithmetic at the nominal clock's voltage
    memory_j: Floats  # memory has its own supply, so this does not scale with the core's voltage


def select_operations(profile: HardwareProfile, work: Work) -> Operations:
    """Return the operation counts that apply to `profile.kind`."""
    return work.event_driven if profile.kind == "event-driven" else work.dense


def compute_demand(
    profile: HardwareProfile, operation_counts: ArrayLike, slowdown_factor: ArrayLike = 1.0
) -> ComputeDemand:
    """Convert `operation_counts` (…, 4), in the field order of `Operations`, to a demand (…)."""
    macs, accumulates, updates, memory_bytes = np.moveaxis(np.asarray(operation_counts), -1, 0)
    cycles = (
        macs / profile.macs_per_cycle
        + accumulates / (profile.accumulates_per_cycle or profile.macs_per_cycle)
        + updates / (profile.neuron_updates_per_cycle or profile.macs_per_cycle)
    )
    accumulate_pj, update_pj = (
        profile.mac_pj if energy_pj is None else energy_pj
        for energy_pj in (profile.accumulate_pj, profile.neuron_update_pj)
    )
    return ComputeDemand(
        cycles=np.asarray(slowdown_factor) * cycles,
        switching_j=1e-12
        * (macs * profile.mac_pj + accumulates * accumulate_pj + updates * update_pj),
        memory_j=1e-12 * memory_bytes * profile.memory_pj_per_byte,
    )


def compute_voltage_ratio(profile: HardwareProfile, frequency_ghz: ArrayLike) -> Floats:
    """Return the core's voltage at `frequency_ghz`, divided by that at the nominal clock."""
    clocks_ghz, voltages_v = np.transpose(profile.operating_points)
    nominal_v = np.interp(profile.nominal_ghz, clocks_ghz, voltages_v)
    return np.interp(np.asarray(frequency_ghz, float), clocks_ghz, voltages_v) / nominal_v


def compute_duration_s(demand: ComputeDemand, frequency_ghz: ArrayLike) -> Floats:
    """Return the time that `demand` takes at `frequency_ghz`."""
    return demand.cycles / (np.asarray(frequency_ghz, float) * 1e9)


def compute_energy_j(
    profile: HardwareProfile, demand: ComputeDemand, frequency_ghz: ArrayLike
) -> Floats:
    """Return the switching, memory and static energy of `demand` at `frequency_ghz`."""
    return (
        demand.switching_j * compute_voltage_ratio(profile, frequency_ghz) ** 2
        + demand.memory_j
        + profile.static_power_w * compute_duration_s(demand, frequency_ghz)
    )


def find_least_energy_clock(
    profile: HardwareProfile,
    demand: ComputeDemand,
    time_limit_s: ArrayLike = np.inf,
    idle_w: ArrayLike = 0.0,
) -> Floats:
    """Return the clock in GHz of least energy among those that finish within `time_limit_s`.

    The device draws `idle_w` for the rest of that time.
    Ties go to the higher clock. If no clock meets the limit, the result is the profile's highest.
    """
    min_ghz, max_ghz = profile.range_ghz
    gigacycles, switching_j, limit_s = np.broadcast_arrays(
        demand.cycles / 1e9, demand.switching_j, np.asarray(time_limit_s, float)
    )
    required_ghz = np.divide(
        gigacycles, limit_s, out=np.full(limit_s.shape, max_ghz), where=limit_s > 0
    )
    required_ghz = np.clip(required_ghz, min_ghz, max_ghz)

    # Energy is convex on each linear segment of the voltage curve, but not across segments.
    # The first axis below indexes the segments, from the highest clock down.
    knots_ghz = [clock for clock, _ in profile.operating_points if min_ghz < clock < max_ghz]
    edges_ghz = np.reshape([max_ghz, *knots_ghz[::-1], min_ghz], (-1, *[1] * limit_s.ndim))
    widths_ghz = np.diff(edges_ghz, axis=0)
    rises = np.diff(compute_voltage_ratio(profile, edges_ghz), axis=0)
    slope = np.divide(rises, widths_ghz, out=np.zeros_like(rises), where=widths_ghz != 0)
    lower_ghz = np.maximum(edges_ghz[1:], required_ghz)
    clock_ghz = np.maximum(edges_ghz[:-1], required_ghz)
    while True:
        # f² dE/df is convex and increasing, so Newton's method descends to its root monotonically.
        ratio, scale = compute_voltage_ratio(profile, clock_ghz), 2 * switching_j * slope
        residual = (
            scale * ratio * clock_ghz**2
            - (profile.static_power_w - np.asarray(idle_w)) * gigacycles
        )
        derivative = scale * clock_ghz * (2 * ratio + slope * clock_ghz)
        step_ghz = np.maximum(residual, 0) / np.maximum(derivative, 1e-200)
        previous_ghz, clock_ghz = clock_ghz, np.maximum(clock_ghz - step_ghz, lower_ghz)
        if not (clock_ghz < previous_ghz).any():
            break
    saved_idle_j = np.asarray(idle_w) * compute_duration_s(demand, clock_ghz)
    energy_j = compute_energy_j(profile, demand, clock_ghz) - saved_idle_j
    best = np.argmin(energy_j, axis=0, keepdims=True)
    return np.take_along_axis(clock_ghz, best, axis=0)[0]
