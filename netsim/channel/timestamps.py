"""Conversion of a position file's timestamps to simulated seconds."""

import re
import warnings

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from netsim.channel.positions_table import PositionsTable

SIMULATED_TIME_NAMES = ("time_s", "t_s")
MAX_SIMULATED_START_S = 3600.0  # a time_s column that starts later is a clock reading
UNIX_TIME_UNITS = ((1e17, 1e9), (1e14, 1e6), (1e11, 1e3))  # (magnitude, units per second)
SPREADSHEET_DAY_RANGE = (30_000, 70_000)  # day numbers of the years 1982 to 2091
_TIME_OF_DAY = r"\d{1,2}:\d\d:\d\d([.,]\d+)?"
_EPOCH = pd.Timestamp(0, tz="UTC")


def parse_times(table: PositionsTable, start_time: float | str | None) -> pd.Series:
    """Return each row's simulated time in seconds.

    Parameters
    ----------
    table : PositionsTable
        Its time column holds numbers, dates with times, times of day or durations.
    start_time : float, str or None
        The timestamp that maps to 0, in seconds or in ISO 8601. By default the first timestamp,
        or 0 for a `time_s` column that starts within `MAX_SIMULATED_START_S`.
    """
    is_numeric = table.convert_numbers("time").notna().mean() >= 0.5
    if is_numeric and not isinstance(start_time, str):
        time_s = _parse_seconds(table)
        is_simulated = table.source_names["time"] in SIMULATED_TIME_NAMES
        if start_time is None and is_simulated and abs(time_s.min()) < MAX_SIMULATED_START_S:
            return time_s
        return time_s - (time_s.min() if start_time is None else start_time)
    offsets = (
        pd.to_timedelta(_parse_seconds(table), unit="s") if is_numeric else _parse_clock(table)
    )
    start = offsets.min() if start_time is None else _parse_start_time(start_time, offsets.min())
    return (offsets - start).dt.total_seconds()


def _parse_seconds(table: PositionsTable) -> pd.Series:
    numbers, name = table.parse_numbers("time", 1e19), table.source_names["time"]
    if name.endswith("_ms"):
        return numbers / 1e3
    low, high = SPREADSHEET_DAY_RANGE
    if name not in SIMULATED_TIME_NAMES and numbers.between(low, high).all():
        steps = np.diff(np.unique(numbers))
        if len(steps) and np.median(steps) < 9e-4:
            raise ValueError(
                f"{name} starts at {numbers.min()}, which looks like a spreadsheet's day number. "
                "Format the column as a date and time, or name it time_s if it is in seconds."
            )
    return numbers / next((unit for limit, unit in UNIX_TIME_UNITS if numbers.min() >= limit), 1)


def _parse_clock(table: PositionsTable) -> pd.Series:
    """Return timedeltas: since 1970 for dates, and since midnight for times of day."""
    cells = table.cells["time"]
    table.reject_cells("time", cells.isna(), "a timestamp")
    if cells.dtype.kind == "m":
        return cells
    if cells.dtype.kind == "M":
        return pd.to_datetime(cells, utc=True) - _EPOCH
    text = cells.astype(str).str.replace(r"(:\d\d),(\d)", r"\1.\2", regex=True)
    if "date" in table.cells and text.str.match(r"\d{1,2}:").all():
        table.reject_cells("date", table.cells["date"].isna(), "a date")
        text = table.cells["date"].astype(str) + " " + text
    elif (is_time_of_day := text.str.fullmatch(_TIME_OF_DAY)).iloc[0]:
        table.reject_cells("time", ~is_time_of_day, "a time as hh:mm:ss")
        offsets = pd.to_timedelta(text)
        if (np.diff(np.unique(offsets)) > pd.Timedelta(hours=12)).any():
            raise ValueError("the times of day may cross midnight. Add their dates.")
        return offsets
    return _parse_dates(table, text) - _EPOCH


def _parse_dates(table: PositionsTable, text: pd.Series) -> pd.Series:
    """Parse ISO 8601, or a local format if only one order of day and month makes sense."""
    first = text.iloc[0]
    # pandas recognizes a 12-hour format only from a time before noon.
    example = re.sub(r"\d+(:\d\d.*?)[AP]M", r"10\1AM", first, flags=re.IGNORECASE)
    formats = ["ISO8601"]
    with warnings.catch_warnings(action="ignore"):  # pandas warns when it overrides `dayfirst`
        for is_day_first in (False,) if first[:4].isdigit() else (False, True):
            formats.append(guess_datetime_format(example, dayfirst=is_day_first))
    if re.match(r"\d{1,2}\.", first):
        formats = formats[-1:]  # dates with periods have the day first
    results = [
        pd.to_datetime(text, format=f or "ISO8601", utc=True, errors="coerce") for f in formats
    ]
    valid = [dates for dates in results if dates.notna().all()]
    if not valid:
        closest = min(results, key=lambda dates: dates.isna().sum())
        expected = "seconds, or a date and time such as 2024-05-31 08:00:00"
        table.reject_cells("time", closest.isna(), expected)
    if not ((valid[0] - valid[0].min()) == (valid[-1] - valid[-1].min())).all():
        raise ValueError(
            f"the order of day and month in {first!r} is ambiguous. Write dates as 2024-05-31."
        )
    return valid[0]


def _parse_start_time(start_time: float | str, first_offset: pd.Timedelta) -> pd.Timedelta:
    """Return `start_time` on the scale of `_parse_clock`. A time of day is on the first day."""
    if not isinstance(start_time, str):
        return pd.Timedelta(seconds=start_time)
    try:
        if re.fullmatch(_TIME_OF_DAY, start_time):
            return first_offset.floor("D") + pd.Timedelta(start_time)
        return pd.to_datetime(start_time, format="ISO8601", utc=True) - _EPOCH
    except ValueError:
        raise ValueError(
            f"devices.trace_start_time is {start_time!r}; expected seconds, hh:mm:ss or ISO 8601"
        ) from None
