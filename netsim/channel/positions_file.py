"""Device positions and paths from `devices.positions_file`."""

import csv
import logging
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from netsim.channel.mobility import RecordedMobility
from netsim.channel.positions_table import PositionsTable, read_positions_table
from netsim.channel.timestamps import parse_times
from netsim.config.devices import DevicesConfig
from netsim.core.labels import sort_labels
from netsim.errors import InputError

logger = logging.getLogger(__name__)

MAX_PROJECTED_DISTANCE_M = 500e3  # the tangent plane shortens distances there by 0.3%


def read_positions(config: DevicesConfig, height_m: NDArray[np.float64]) -> RecordedMobility:
    """Read the paths of all K devices. `height_m` (K,) is the default for a missing z_m column."""
    path = Path(str(config.positions_file))
    try:
        table = read_positions_table(path, dict(config.trace_columns.items()))
        return _build_paths(table, config, height_m)
    except (OSError, ValueError, OverflowError, csv.Error) as error:
        raise InputError(f"devices.positions_file: {path}: {str(error).strip()}") from None


def _build_paths(
    table: PositionsTable, config: DevicesConfig, height_m: NDArray[np.float64]
) -> RecordedMobility:
    if table.cells.empty:
        raise ValueError(f"the file lists 0 devices, but devices.count is {config.count}")
    has_time = _has_paths(table, config)
    points = pd.DataFrame(dict(zip(("x_m", "y_m"), _parse_coordinates(table, config), strict=True)))
    points["device"] = _index_devices(table, config.count, has_time)
    points["time_s"] = parse_times(table, config.trace_start_time) if has_time else 0.0
    has_height = "z_m" in table.cells
    points["z_m"] = table.parse_numbers("z_m") if has_height else height_m[points["device"]]
    points = points.drop_duplicates()
    if (conflict_mask := points.duplicated(["device", "time_s"])).any():
        label = table.cells["device"][conflict_mask.idxmax()] if "device" in table.cells else 0
        cause = (
            "at one time" if has_time else "and no time column. Map it with devices.trace_columns."
        )
        raise ValueError(
            f"{table.locate_first(conflict_mask)}: device {label} has two positions {cause}"
        )
    points = points.sort_values(["device", "time_s"])
    device_ids, time_s = points["device"].to_numpy(), points["time_s"].to_numpy()
    position_m = points[["x_m", "y_m", "z_m"]].to_numpy(copy=True)
    first_index = np.searchsorted(device_ids, np.arange(config.count + 1))
    segment_m = np.linalg.norm(np.diff(position_m, axis=0, prepend=position_m[:1]), axis=1)
    segment_m[first_index[:-1]] = 0
    traveled_m = pd.Series(segment_m).groupby(device_ids).cumsum().to_numpy()
    if config.offline_outside_trace and not has_time:
        raise ValueError("devices.offline_outside_trace requires paths with a time column")
    return RecordedMobility(first_index, time_s, position_m, traveled_m)


def _has_paths(table: PositionsTable, config: DevicesConfig) -> bool:
    """Return whether the file has times and more than one row for some device."""
    cells = table.cells
    if "time" not in cells:
        return False
    has_unique_labels = "device" not in cells or cells["device"].is_unique
    is_static = len(cells) == config.count and has_unique_labels
    return not is_static


def _index_devices(table: PositionsTable, device_count: int, has_time: bool) -> pd.Series:
    """Return each row's device index: the rank of its label, or else its row index."""
    cells = table.cells
    has_labels = "device" in cells
    if has_labels:
        numbers = table.convert_numbers("device")
        labels = cells["device"].astype(str)
        # Equal numbers are one label (1 and 1.0), unless they are too long for a float.
        if (numbers.abs() < 2**53).all() and (numbers % 1 == 0).all():
            labels = numbers
        elif (
            not has_time and len(cells) == device_count and table.source_names["device"] != "device"
        ):
            has_labels = False  # names of fixed positions, which keep the order of their rows
    if has_labels:
        table.reject_cells("device", cells["device"].isna(), "a label")
    elif has_time and device_count > 1:
        raise ValueError(
            f"the file has no column device, but devices.count is {device_count}. Map the column "
            "with devices.trace_columns, or set devices.count = 1 for a single path."
        )
    else:
        labels = pd.Series(0 if has_time else np.arange(len(cells)), cells.index)
    sorted_labels = sort_labels(labels.unique().tolist())
    if len(sorted_labels) != device_count:
        raise ValueError(
            f"the file lists {len(sorted_labels)} devices, but devices.count is {device_count}"
        )
    return pd.Series(pd.Index(sorted_labels).get_indexer(labels), cells.index)


def _parse_coordinates(table: PositionsTable, config: DevicesConfig) -> tuple[pd.Series, pd.Series]:
    """Return x and y in meters."""
    if "latitude" in table.cells:
        return _project_coordinates(table, config.trace_origin_deg)
    if config.trace_origin_deg:
        raise ValueError("devices.trace_origin_deg requires the columns latitude and longitude")
    x_m, y_m = table.parse_numbers("x_m"), table.parse_numbers("y_m")
    x_name, y_name = table.source_names["x_m"], table.source_names["y_m"]
    has_unit = x_name == "x_m" or "x_m" in config.trace_columns
    if not has_unit and _resembles_degrees(np.column_stack([x_m, y_m])):
        raise ValueError(
            f"{x_name} and {y_name} are ambiguous: values such as ({x_m.iloc[0]}, {y_m.iloc[0]}) "
            "look like degrees. Name the columns longitude and latitude if they are, or x_m and "
            "y_m if they are meters. devices.trace_columns does so without editing the file."
        )
    return x_m, y_m


def _resembles_degrees(points: NDArray[np.float64]) -> bool:
    """Return whether `points` (P, 2) are a cluster that is too small and precise to be meters."""
    smaller, larger = np.sort(np.abs(points).max(axis=0))
    extent = np.ptp(points, axis=0).max()
    has_many_decimals = not np.allclose(points, points.round(2), rtol=0, atol=1e-5)
    is_small = extent < 2 if has_many_decimals else 0 < extent < 0.5
    return bool(smaller <= 90 and 5 * extent < larger <= 180 and is_small)


def _project_coordinates(
    table: PositionsTable, origin_deg: tuple[float, float] | None
) -> tuple[pd.Series, pd.Series]:
    """Return the east and north offsets in meters, on the WGS 84 tangent plane at the origin."""
    import pymap3d

    latitude, longitude = table.parse_numbers("latitude", 90), table.parse_numbers("longitude", 360)
    has_no_fix = (latitude == 0) & (longitude == 0) & (latitude.abs() + longitude.abs() > 1).any()
    table.reject_cells("latitude", has_no_fix, "a position, but 0, 0 marks a missing GPS fix")
    if origin_deg is None:
        unwrapped = longitude.iloc[0] + (longitude - longitude.iloc[0] + 180) % 360 - 180
        center = [(values.min() + values.max()) / 2 for values in (latitude, unwrapped)]
        origin_deg = round(center[0], 7), round((center[1] + 180) % 360 - 180, 7)
        logger.warning(
            "devices.trace_origin_deg is unset: x = y = 0 is the trace's center, [%s, %s].",
            *origin_deg,
        )
    offset_m = pymap3d.geodetic2enu(latitude.to_numpy(), longitude.to_numpy(), 0, *origin_deg, 0)
    distance_m = pd.Series(np.linalg.norm(offset_m, axis=0), latitude.index)
    if distance_m.max() > MAX_PROJECTED_DISTANCE_M:
        raise ValueError(
            f"{table.locate_first(distance_m == distance_m.max())} is {distance_m.max() / 1e3:.0f} "
            f"km from the origin at latitude {origin_deg[0]} and longitude {origin_deg[1]}; the "
            f"limit is {MAX_PROJECTED_DISTANCE_M / 1e3:.0f} km"
        )
    return pd.Series(offset_m[0], latitude.index), pd.Series(offset_m[1], latitude.index)
