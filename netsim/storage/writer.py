"""Append rows to a table: a directory of Parquet parts, each of which is replaced atomically."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from netsim.errors import InputError
from netsim.storage.files import write_atomically
from netsim.storage.integrity import check_row_count, get_part_path, open_part
from netsim.storage.migrations import is_current_schema, upgrade_table
from netsim.storage.schemas import get_schema

# Each flush rewrites the last part until it has this many rows, which bounds the file count.
PART_ROWS = 16_384


def open_parquet_writer(path: Path, schema: pa.Schema, **options: object) -> pq.ParquetWriter:
    """Open a writer with page checksums, and dictionary encoding for all but float columns."""
    options.setdefault("use_dictionary", [f.name for f in schema if f.type != pa.float64()])
    return pq.ParquetWriter(path, schema, write_page_checksum=True, **options)


class TableWriter:
    """Appends to one table of a run. Construction verifies the stored parts and writes nothing.

    Parameters
    ----------
    run_directory, table_name
        The table to append to.
    part_rows
        The row count of each part that the checkpoint lists.

    Raises
    ------
    InputError
        If a listed part is missing, damaged or short.
    """

    def __init__(self, run_directory: Path, table_name: str, part_rows: list[int]) -> None:
        self.run_directory, self.table_name = run_directory, table_name
        self.directory = run_directory / f"{table_name}.parquet"
        self.schema = get_schema(table_name)
        self.part_rows = list(part_rows) or [0]
        self.pending_batches: list[pa.RecordBatch] = []
        self.last_part = self.schema.empty_table()
        if self.directory.exists() and not self.directory.is_dir():
            raise InputError(f"{self.directory} is a file; expected a directory of table parts")
        last_index = len(self.part_rows) - 1
        try:
            for index, row_count in enumerate(self.part_rows):
                if row_count:
                    path = self._get_path(index)
                    check_row_count(path, row_count, exact=index < last_index, decode=True)
            if self.part_rows[-1]:
                self.last_part = self._read_part(last_index)
        except InputError as error:
            raise InputError(f"{self.directory} does not match its checkpoint: {error}") from None

    def roll_back(self) -> None:
        """Remove the rows written after the checkpoint, and upgrade parts of an older schema."""
        self.directory.mkdir(exist_ok=True)
        listed_paths = [self._get_path(index) for index in range(len(self.part_rows))]
        unlisted_paths = set(self.directory.glob("part-*.parquet")) - set(listed_paths)
        for path in [*sorted(unlisted_paths, reverse=True), *self.directory.glob(".part-*.tmp")]:
            path.unlink()
        for index, path in enumerate(listed_paths[:-1]):
            if not is_current_schema(pq.read_schema(path), self.schema):
                self._write_part(index, self._read_part(index))
        self._write_part(len(listed_paths) - 1, self.last_part)

    def clear_last_row(self, *columns: str) -> None:
        """Set `columns` to null in the last flushed row. The next write stores the change."""
        last_index = len(self.last_part) - 1
        row = self.last_part.slice(last_index).to_pylist()[0] | dict.fromkeys(columns)
        self.last_part = pa.concat_tables(
            [self.last_part.slice(0, last_index), pa.Table.from_pylist([row], self.schema)]
        )

    def flush(self) -> None:
        """Write `pending_batches`."""
        batches, self.pending_batches = self.pending_batches, []
        if not any(map(len, batches)):
            return
        if len(self.last_part) >= PART_ROWS:
            self.part_rows.append(0)
            self.last_part = self.schema.empty_table()
        self.last_part = pa.concat_tables([self.last_part, pa.Table.from_batches(batches)])
        if len(self.last_part) < max(len(batches) * 1000, PART_ROWS):
            self.last_part = self.last_part.combine_chunks()  # many short batches encode slowly
        self._write_part(len(self.part_rows) - 1, self.last_part)

    def _read_part(self, index: int) -> pa.Table:
        with open_part(self._get_path(index)) as file:
            return upgrade_table(file.read().slice(0, self.part_rows[index]), self.schema)

    def _write_part(self, index: int, rows: pa.Table) -> None:
        with (
            write_atomically(self._get_path(index)) as temporary_path,
            open_parquet_writer(temporary_path, self.schema, write_statistics=["round"]) as writer,
        ):
            writer.write_table(rows)
        self.part_rows[index] = len(rows)

    def _get_path(self, index: int) -> Path:
        return get_part_path(self.run_directory, self.table_name, index)
