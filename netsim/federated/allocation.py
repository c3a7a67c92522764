"""Per-device decisions for a round, their validation, and the allocator protocol."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from netsim.core.records import DeviceIds, Floats
from netsim.devices.table import DeviceTable
from netsim.errors import InputError
from netsim.federated.view import View

MIN_POWER_DBM = -300
MAX_LOCAL_STEPS = 1_000_000
UPLINK_FIELDS = ("bits", "bandwidth_fraction")


@dataclass(frozen=True)
class Allocation:
    """The devices of a round, and their resources.

    Each field but `devices` is a scalar, or one value for each of `devices`, in their order. None
    or NaN leaves the decision to the allocator, or else to the scenario.

    Attributes
    ----------
    devices : sequence of int
        A subset of `view.candidates`.
    frequency_ghz
        The clock, within the hardware's range.
    max_power_dbm
        The power limit of pilots, the report and the upload, up to `devices.max_power_dbm`.
    local_steps
        The number of SGD steps.
    bits
        Digital uplinks: bits per value, 1 to 32.
    bandwidth_fraction
        Digital uplinks: the fraction of the cell's resource blocks. Under OFDMA, the fractions of
        a cell add up to at most 1.
    """

    devices: ArrayLike
    frequency_ghz: ArrayLike | None = None
    max_power_dbm: ArrayLike | None = None
    local_steps: ArrayLike | None = None
    bits: ArrayLike | None = None
    bandwidth_fraction: ArrayLike | None = None


class Allocator:
    """Keeps the scenario's values. A function `f(view, allocation)` is also accepted."""

    def allocate(self, view: View, allocation: Allocation) -> Allocation:
        """Return `allocation`, whose `devices` are an (n,) array, with more of its fields set."""
        return allocation


@dataclass(frozen=True)
class Selection:
    """A validated allocation, with a value for every field."""

    device_ids: DeviceIds  # (n,) in the allocation's order
    settings: NDArray[np.void]  # (n,) of SETTINGS_DTYPE


def take_devices(allocation: Allocation, index: NDArray[np.intp]) -> Allocation:
    """Return `allocation` for the devices at `index`. A field that is all NaN becomes None."""
    device_ids, fields = np.asarray(allocation.devices), {}
    for name, value in vars(allocation).items():
        if name != "devices" and value is not None:
            values = np.broadcast_to(np.asarray(value, float), device_ids.shape)[index]
            fields[name] = None if np.isnan(values).all() else values
    return Allocation(device_ids[index], **fields)


def validate_device_ids(value: Any, candidates: DeviceIds, source: str) -> DeviceIds:
    """Return `value` as distinct members of `candidates`, or raise InputError naming `source`."""
    if value is candidates:
        return candidates
    try:
        device_ids = np.asarray(sorted(value) if isinstance(value, set) else value)
    except ValueError, TypeError:
        device_ids = np.empty(())
    if device_ids.ndim != 1 or (len(device_ids) and device_ids.dtype.kind not in "iu"):
        problem = f"{value!r:.100}, which is not a list of device numbers"
    elif invalid_ids := (distinct_ids := set(device_ids.tolist())).difference(candidates.tolist()):
        problem = f"device {min(invalid_ids)}, which is not among view.candidates"
    elif len(distinct_ids) < len(device_ids):
        problem = "a device twice"
    else:
        return device_ids.astype(np.intp)
    raise InputError(f"{source} {problem}")


def resolve_allocation(
    allocation: Allocation,
    device_ids: DeviceIds,
    devices: DeviceTable,
    uplink_fields: Collection[str],
    shares_band: bool,
    source: str,
) -> Selection:
    """Validate the fields of `allocation` for its `device_ids`, and fill in the defaults.

    `uplink_fields` are those that the uplink applies. With `shares_band`, the devices of a cell
    send at the same time. Raises InputError, naming `source`, the device and the limit.
    """
    settings = devices.default_settings[device_ids]
    min_ghz, max_ghz = devices.frequency_range_ghz[device_ids].T
    limits: dict[str, tuple[Any, Any]] = {
        "frequency_ghz": (min_ghz, max_ghz),
        "max_power_dbm": (MIN_POWER_DBM, settings["max_power_dbm"].copy()),
        "local_steps": (1, MAX_LOCAL_STEPS),
        "bits": (1, 32),
        "bandwidth_fraction": (1e-9, 1),
    }
    for name, (lower, upper) in limits.items():
        if (value := getattr(allocation, name)) is None:
            continue
        values = _broadcast_field(value, len(device_ids), f"{source} {name}")
        set_mask = ~np.isnan(values)
        if name in UPLINK_FIELDS and name not in uplink_fields and set_mask.any():
            raise InputError(f"{source} {name}, which this uplink.scheme does not use")
        is_integer = settings.dtype[name].kind == "i"
        clipped = np.minimum(np.maximum(np.rint(values) if is_integer else values, lower), upper)
        for index in np.flatnonzero(np.abs(values - clipped) > 1e-7 * np.abs(clipped)):
            low, high = (np.broadcast_to(limit, values.shape)[index] for limit in (lower, upper))
            raise InputError(
                f"{source} {name}={values[index]:g} for device {device_ids[index]}; expected "
                f"{'an integer from ' * is_integer}{low:g} to {high:g}"
            )
        settings[name][set_mask] = clipped[set_mask]
    if shares_band and allocation.bandwidth_fraction is not None:
        _complete_fractions(settings["bandwidth_fraction"], device_ids, devices.cell, source)
    return Selection(device_ids, settings)


def _broadcast_field(value: Any, count: int, source: str) -> Floats:
    try:
        return np.broadcast_to(np.asarray(value, float), (count,))
    except ValueError, TypeError:
        raise InputError(
            f"{source}={value!r:.100}; expected a number, or one for each of the {count} devices"
        ) from None


def _complete_fractions(
    fractions: Floats, device_ids: DeviceIds, cell: NDArray[np.intp], source: str
) -> None:
    """Check each cell's total, and split what is left among its devices without a fraction."""
    cells, unset_mask = cell[device_ids], np.isnan(fractions)
    total, unset_count = (
        np.bincount(cells, np.nan_to_num(fractions)),
        np.bincount(cells, unset_mask),
    )
    for index in np.flatnonzero(total > np.where(unset_count, 1 - 1e-6, 1 + 1e-6)):
        raise InputError(
            f"{source} bandwidth_fraction values that add up to {total[index]:g} in the cell of "
            f"device {device_ids[cells == index][0]}; expected at most 1 for all its devices"
        )
    if not unset_mask.all():
        fractions[unset_mask] = (1 - total[cells[unset_mask]]) / unset_count[cells[unset_mask]]
