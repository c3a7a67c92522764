"""Read the tables of a run or a sweep as DataFrames."""

import itertools
import os
import tomllib
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq

from netsim.errors import InputError
from netsim.storage import integrity
from netsim.storage.migrations import upgrade_table
from netsim.storage.schemas import (
    TABLES,
    build_sweep_schema,
    check_version,
    get_format_version,
    get_schema,
)

_PARQUET_FORMAT = ds.ParquetFileFormat(page_checksum_verification=True)


class Trace:
    """The results of a run or a sweep. Each table is read on first access.

    The tables of an unfinished run are cut to the rounds in `rounds`. A column that did not exist
    when the trace was stored is null.

    Parameters
    ----------
    path
        The directory of a run or a sweep.

    Attributes
    ----------
    path : Path
        The absolute directory. For an in-memory trace, a unique placeholder.
    is_stored : bool
        False for an in-memory trace.
    is_sweep : bool
        Whether the tables join the runs of a sweep.

    Raises
    ------
    InputError
        If `path` is neither a run nor a sweep, or a table part is missing, truncated or short.
    """

    is_stored = True

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()
        if not any((self.path / f"{name}.parquet").exists() for name in (*TABLES, "runs")):
            cause = "it has no rounds.parquet" if self.path.is_dir() else "no such directory"
            raise InputError(f"{path} is not a netsim run or sweep: {cause}")
        for first_part in integrity.list_parts(self.path, "rounds")[:1]:
            with integrity.open_part(first_part) as file:
                check_version(get_format_version(file.schema_arrow) or 1, self.path)
        self.is_sweep = integrity.is_sweep_directory(self.path)
        if self.is_sweep:
            try:
                integrity.check_sweep(self.path)
            except InputError as error:
                raise InputError(f"{error}. Run the sweep again to rebuild it.") from None
        else:
            integrity.check_run(self.path, integrity.read_run_info(self.path))

    @staticmethod
    def from_tables(
        tables: Mapping[str, pa.Table], info: dict[str, Any], scenario: dict[str, Any]
    ) -> Trace:
        """Build the trace of one run in memory.

        Parameters
        ----------
        tables
            Rows by table name. An omitted table is empty.
        info, scenario
            The contents of run.json and scenario.toml.
        """
        return _MemoryTrace(tables, info, scenario)

    def __repr__(self) -> str:
        return f"Trace({str(self.path)!r})"

    def get_dataset(self, name: str) -> ds.Dataset:
        """Return the table `name` as an Arrow dataset, to scan it in batches.

        Unlike `table`, it may hold rounds that `rounds` of an unfinished run does not hold yet.
        """
        path = self.path / f"{name}.parquet"
        if self.is_sweep:
            schema_path = path if name == "runs" else path / integrity.EMPTY_SWEEP_PART
            dtypes = pq.read_schema(schema_path).empty_table().to_pandas().dtypes
            schema = build_sweep_schema(name, dtypes.map(str).to_dict())
        else:
            schema = get_schema(name)
        return ds.dataset(path, schema, _PARQUET_FORMAT)

    def table(
        self, name: str, columns: list[str] | None = None, filters: list[Any] | None = None
    ) -> pd.DataFrame:
        """Read a table, or a subset of it. The result is not cached.

        Parameters
        ----------
        name
            "rounds", "devices", "blocks", "designs", "events" or, for a sweep, "runs".
        columns, filters
            As for `pandas.read_parquet`.
        """
        names = [*TABLES, "runs"] if self.is_sweep else list(TABLES)
        if name not in names:
            raise InputError(f"{self.path} has no table {name!r}; expected {', '.join(names)}")
        condition = pq.filters_to_expression(filters) if filters else ds.scalar(True)
        if name != "rounds" and not self.is_sweep and self.info.get("status") != "finished":
            condition &= ds.field("round") <= len(self.rounds)
        try:
            return self.get_dataset(name).to_table(columns, filter=condition).to_pandas()
        except (OSError, pa.ArrowException) as error:
            for part in integrity.list_parts(self.path, name):  # Arrow does not name the part
                integrity.count_rows(part, decode=True)
            raise InputError(f"cannot read {self.path / name}.parquet: {error}") from None

    @cached_property
    def info(self) -> dict[str, Any]:
        """The contents of run.json. Empty if there is none, as for a sweep."""
        return integrity.read_run_info(self.path)

    @cached_property
    def scenario(self) -> dict[str, Any]:
        """The resolved scenario, as nested dicts. Empty for a sweep."""
        path = self.path / "scenario.toml"
        try:
            return tomllib.loads(path.read_text(encoding="utf-8-sig")) if path.exists() else {}
        except ValueError as error:
            raise InputError(f"{path} is damaged: {error}") from None

    @cached_property
    def rounds(self) -> pd.DataFrame:
        """One row per round."""
        return self.table("rounds")

    @cached_property
    def devices(self) -> pd.DataFrame:
        """One row per round and device."""
        return self.table("devices")

    @cached_property
    def blocks(self) -> pd.DataFrame:
        """One row per grant of uplink resource blocks."""
        return self.table("blocks")

    @cached_property
    def designs(self) -> pd.DataFrame:
        """One row per beam design."""
        return self.table("designs")

    @cached_property
    def events(self) -> pd.DataFrame:
        """One row per event, in time order."""
        return self.table("events")

    @cached_property
    def runs(self) -> pd.DataFrame:
        """One row per run of a sweep."""
        if not self.is_sweep:
            raise InputError(f"{self.path} is one run, and only a sweep has a table of runs")
        return self.table("runs")


class _MemoryTrace(Trace):
    is_stored = False
    _serials = itertools.count(1)

    def __init__(
        self, tables: Mapping[str, pa.Table], info: dict[str, Any], scenario: dict[str, Any]
    ) -> None:
        self.path, self.is_sweep = Path(f"<memory-{next(self._serials)}>"), False
        self.info, self.scenario, self._tables = info, scenario, dict(tables)

    def get_dataset(self, name: str) -> ds.Dataset:
        schema = get_schema(name)
        return ds.dataset(upgrade_table(self._tables.get(name, schema.empty_table()), schema))


def load(path: str | os.PathLike[str]) -> Trace:
    """Open the results of a run or a sweep.

    Parameters
    ----------
    path
        The output directory.

    Raises
    ------
    InputError
        If `path` is neither a run nor a sweep, or a table part is missing, truncated or short.
    """
    return Trace(path)
