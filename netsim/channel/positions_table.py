"""Reading of a position file into a table with standard column names."""

import csv
import difflib
import io
import re
from collections.abc import Iterable, Mapping
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

MAX_BYTES = 2_000_000_000
MAX_HEADER_LINE = 1000  # non-empty lines that are searched for the header
MAX_SURPLUS_FIELDS = 64  # empty fields that a row may have beyond its header
MAX_MAGNITUDE = 1e10

# The normalized names of each standard column, in order of preference.
COLUMN_NAMES = {
    "device": "device device_id vehicle_id person_id vehicle node node_id ue ue_id user user_id "
    "client client_id track_id track tracker id name label",
    "time": "time_s t_s time t timestep_time time_ms timestamp_ms timestamp_s timestamp time_stamp "
    "datetime date_time time_utc utc_time timestamp_utc utc gps_time unix_time epoch seconds "
    "time_sec date",
    "x_m": "x_m x vehicle_x person_x pos_x x_pos position_x easting",
    "y_m": "y_m y vehicle_y person_y pos_y y_pos position_y northing",
    "z_m": "z_m z vehicle_z person_z pos_z z_pos position_z height_m height",
    "latitude": "latitude lat latitude_deg lat_deg gps_lat gps_latitude",
    "longitude": "longitude lon lng long longitude_deg lon_deg gps_lon gps_longitude",
}
# With geographic coordinates these are heights above sea level, and are ignored.
ALTITUDE_NAMES = ("altitude_m", "altitude", "alt_m", "alt")
_COMMENT_LINE = re.compile(r"^(# |sep=).*", re.MULTILINE)


class PositionsTable(NamedTuple):
    """The recognized columns, still unparsed."""

    cells: pd.DataFrame  # by standard column name; indexed by line or row number
    source_names: dict[str, str]  # each column's normalized name in the file
    row_unit: str  # "line" or "row"
    has_decimal_comma: bool

    def locate_first(self, mask: pd.Series) -> str:
        """Return the location of the first true value of `mask`, such as "line 4"."""
        return f"{self.row_unit} {mask.idxmax()}"

    def reject_cells(self, column: str, invalid_mask: pd.Series, expected: str) -> None:
        """Raise ValueError for the first cell of `column` at which `invalid_mask` is true."""
        if invalid_mask.any():
            cell = self.cells[column][invalid_mask].tolist()[0]
            cause = "is empty" if pd.isna(cell) else f"is {cell!r:.80}; expected {expected}"
            raise ValueError(
                f"{self.locate_first(invalid_mask)}: {self.source_names[column]} {cause}"
            )

    def convert_numbers(self, column: str) -> pd.Series:
        """Return `column` as numbers, with NaN for every other cell."""
        cells = self.cells[column]
        if cells.dtype.kind in "mM":
            return pd.Series(np.nan, cells.index)
        if isinstance(cells.dtype, pd.StringDtype):
            mark, separator = (",", r"[.\s\xa0]") if self.has_decimal_comma else (".", r"[,\s\xa0]")
            cells = cells.str.replace("\N{MINUS SIGN}", "-")
            # Only a decimal mark after it identifies a thousands separator.
            is_grouped = cells.str.fullmatch(rf"[-+]?\d{{1,3}}({separator}\d{{3}})+[{mark}]\d+")
            cells = cells.mask(is_grouped, cells[is_grouped].str.replace(separator, "", regex=True))
            if self.has_decimal_comma:
                cells = cells.mask(cells.str.contains(".", regex=False)).str.replace(",", ".")
        return pd.to_numeric(cells, errors="coerce").astype(float)

    def parse_numbers(self, column: str, limit: float = MAX_MAGNITUDE) -> pd.Series:
        """Return `column` as numbers. Raises ValueError unless all are within ±`limit`."""
        numbers = self.convert_numbers(column)
        self.reject_cells(column, ~(numbers.abs() <= limit), f"a plain number within ±{limit:g}")
        return numbers


def read_positions_table(path: Path, column_map: Mapping[str, str]) -> PositionsTable:
    """Read a CSV or Parquet file. `column_map` gives the file's name for standard columns."""
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"the file exceeds the limit of {MAX_BYTES:,} bytes")
    if path.suffix.lower() in (".xml", ".gpx", ".kml", ".xls", ".xlsx", ".ods"):
        raise ValueError(f"expected CSV or Parquet, not {path.suffix}. Export the file as CSV.")
    column_map = {column: _normalize_name(name) for column, name in column_map.items()}
    if path.suffix.lower() in (".parquet", ".pq"):
        cells, row_unit, delimiter = pd.read_parquet(path), "row", ""
        cells = cells.reset_index(drop=cells.index.names == [None])
        cells.index += 1
    else:
        (cells, delimiter), row_unit = _read_csv(path, column_map), "line"
    names = [_normalize_name(name) for name in cells.columns]
    cells.columns = pd.Index(names)
    source_names = _match_columns(names, column_map)
    _validate_header(names, source_names)
    if "date" in names and source_names.get("time", "date") != "date":
        source_names["date"] = "date"
    # SUMO writes pedestrians in columns of their own.
    for name in source_names.values():
        if name.startswith("vehicle_") and (other := name.replace("vehicle", "person")) in names:
            fallback = "person " + cells[other] if name == "vehicle_id" else cells[other]
            cells[name] = cells[name].fillna(fallback)
    selected = pd.DataFrame({column: cells[name] for column, name in source_names.items()})
    if "time" in selected:  # SUMO writes a row for a time step without vehicles
        selected = selected.dropna(how="all", subset=selected.columns.difference(["time", "date"]))
    return PositionsTable(selected, source_names, row_unit, _has_decimal_comma(selected, delimiter))


def _has_decimal_comma(cells: pd.DataFrame, delimiter: str) -> bool:
    """Return whether some number has a decimal comma. Without semicolons, 1,200 is ambiguous."""
    for column in cells.select_dtypes("str").columns.difference(["device", "date"]):
        values = cells[column][
            cells[column].str.fullmatch(r"[-+−]?[\d.\s\xa0]*,\d+([eE][-+]?\d+)?")
        ]
        if len(values) and (
            delimiter == ";" or not values.str.fullmatch(r"[-+−]?[1-9]\d{0,2},\d{3}").all()
        ):
            return True
    return False


def _normalize_name(name: object) -> str:
    """Map "X (m)" and "x [m]" to "x_m"."""
    return re.sub(r"[\W_]+", "_", str(name).lower()).strip("_")


def _match_columns(names: Iterable[str], column_map: Mapping[str, str]) -> dict[str, str]:
    """Return the file's name for each standard column, with only one kind of coordinates."""
    available = set(names) - set(column_map.values())
    matches = {}
    for column, candidates in COLUMN_NAMES.items():
        if name := next((name for name in candidates.split() if name in available), None):
            matches[column] = name
    matches |= column_map
    has_cartesian = {"x_m", "y_m"} <= matches.keys() and "latitude" not in column_map
    is_geographic = not has_cartesian and {"latitude", "longitude"} & matches.keys()
    for column in ("x_m", "y_m") if is_geographic else ("latitude", "longitude"):
        matches.pop(column, None)
    if is_geographic and matches.get("z_m") == "height" and "z_m" not in column_map:
        del matches["z_m"]  # a GPS logger's height is above sea level
    if not is_geographic and (altitudes := [n for n in ALTITUDE_NAMES if n in available]):
        matches.setdefault("z_m", altitudes[0])
    return matches


def _validate_header(names: list[str], source_names: dict[str, str]) -> None:
    header = f"the header, {', '.join(filter(None, names))[:120]!r},"
    for column, name in source_names.items():
        if name not in names:
            raise ValueError(f"{header} has no column {name}, which trace_columns.{column} names")
        if names.count(name) > 1:
            raise ValueError(f"the column {name} is duplicated")
    is_geographic = {"latitude", "longitude"} & source_names.keys()
    for column in ("latitude", "longitude") if is_geographic else ("x_m", "y_m"):
        if column not in source_names:
            raise ValueError(
                f"{header} has no column {column}. Name the columns x_m and y_m, or latitude and "
                "longitude, or map them with devices.trace_columns."
            )
    # A misspelled optional column would otherwise be ignored like any extra column.
    for name in sorted(set(names) - set(source_names.values())):
        for column, expected in (("z_m", "z_m"), ("device", "device"), ("time", "time_s")):
            has_other_unit = column == "z_m" and re.fullmatch("z_(ft|[ckm]m)", name)
            is_similar = has_other_unit or difflib.get_close_matches(name, [expected], cutoff=0.8)
            if is_similar and column not in source_names:
                raise ValueError(f"the column {name!r} is unknown. Did you mean {expected!r}?")


def _read_csv(path: Path, column_map: Mapping[str, str]) -> tuple[pd.DataFrame, str]:
    """Return the cells as strings, indexed by line number, and the delimiter."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise ValueError('the file is not UTF-8. Save it as UTF-8 (in Excel, as "CSV UTF-8").')
    header_index, delimiter, names = _find_header(text, column_map)
    body = _COMMENT_LINE.sub("", "".join(text.split("\n", header_index + 1)[header_index + 1 :]))
    surplus_count = max(line.count(delimiter) + 1 for line in body.split("\n")) - len(names)
    names += [""] * min(max(surplus_count, 0) + 1, MAX_SURPLUS_FIELDS)
    try:
        cells = pd.read_csv(
            io.StringIO(body),
            sep=r"\s+" if delimiter == " " else delimiter,
            names=range(len(names)),
            index_col=False,
            dtype=str,
            keep_default_na=False,
            skip_blank_lines=False,
            skipinitialspace=True,
        )
    except pd.errors.ParserError as error:
        raise ValueError(f"a quote is not closed, or a row has too many fields ({error})") from None
    line_counts = np.ones(len(cells), np.int64)
    if '"' in body:
        line_counts += sum(cells[column].str.count("\n").fillna(0).astype(int) for column in cells)
    cells.index = pd.Index(header_index + 2 + line_counts.cumsum() - line_counts)
    cells = cells.apply(lambda column: column.str.strip().replace("", None)).dropna(how="all")
    # An unnamed first column is an index, as pandas writes it.
    unnamed = [index for index, name in enumerate(names) if index and not name.strip()]
    if (has_surplus := cells[unnamed].notna().any(axis=1)).any():
        raise ValueError(
            f"line {has_surplus.idxmax()} has a value under no column name. "
            "Is a decimal comma unquoted?"
        )
    return cells.set_axis(names, axis=1), delimiter


def _find_header(text: str, column_map: Mapping[str, str]) -> tuple[int, str, list[str]]:
    """Return the line index, delimiter and names of the first line that names the coordinates.

    If none does, return the line that names the most columns, for the error message.
    """
    lines = (
        (index, line) for index, line in enumerate(io.StringIO(text)) if line.strip(' \t\n,;"')
    )
    candidates = []
    for index, line in islice(lines, MAX_HEADER_LINE):
        delimiter = max(",;\t|", key=line.count)
        delimiter = delimiter if delimiter in line else " "
        fields = line.removeprefix("# ").strip("\n ")[:100_000]
        names = next(csv.reader([fields], delimiter=delimiter, skipinitialspace=True), [])
        normalized = [_normalize_name(name) for name in names]
        matches = _match_columns(normalized, column_map)
        columns = {column for column, name in matches.items() if name in normalized}
        is_complete = {"x_m", "y_m"} <= columns or {"latitude", "longitude"} <= columns
        # A comment or a sentence may mention x and y, so these are headers only as a last resort.
        is_plain = not _COMMENT_LINE.match(line)
        rank = is_complete, is_plain, delimiter != " ", len(columns), -index
        candidates.append((rank, (index, delimiter, names)))
    if not candidates:
        raise ValueError("the file is empty")
    return max(candidates)[1]
