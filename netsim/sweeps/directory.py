"""A sweep's output directory: each run's own directory under runs/, and the joined tables.

A joined table has one part per finished run. The part's name includes a hash of its labels and
columns, so parts that an edited study or a newer netsim does not expect are identified by name.
"""

import hashlib
import json
from collections import defaultdict
from contextlib import AbstractContextManager
from functools import cached_property
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from netsim.config.sweep_file import Run, Study
from netsim.errors import InputError
from netsim.storage import integrity
from netsim.storage.files import lock_directory, write_atomically, write_text
from netsim.storage.migrations import upgrade_table
from netsim.storage.run_directory import remove_report
from netsim.storage.schemas import (
    RUN_RESULT_DTYPES,
    TABLES,
    build_schema,
    build_sweep_schema,
    check_version,
    get_format_version,
    get_schema,
)
from netsim.storage.writer import open_parquet_writer
from netsim.sweeps import migration
from netsim.sweeps.labels import build_labels
from netsim.sweeps.reuse import SourceIndex

INFO_COLUMNS = ("end_reason", "rounds", "accuracy", "simulated_s", "energy_j")  # from run.json


class SweepDirectory:
    """The files of one sweep. Construction writes nothing.

    Parameters
    ----------
    path
        The output directory, which need not exist.
    study
        The runs that the tables must hold.
    is_format_1
        Whether the sweep began in format 1, so that stored runs may have that format's ids.
    """

    def __init__(self, path: Path, study: Study, is_format_1: bool = False) -> None:
        self.path, self._runs, self._is_format_1 = path, study.runs, is_format_1
        self._lock_path = path / ".sweep.lock"
        self.format_1_ids = migration.find_format_1_ids(path, study) if is_format_1 else {}
        names = [self._get_stored_id(run) + run.name.removeprefix(run.id) for run in study.runs]
        label_dtypes, label_columns = build_labels(study, names)
        self._labels = pa.table(label_columns, build_schema(label_dtypes))
        self._schemas = {name: build_sweep_schema(name, label_dtypes) for name in (*TABLES, "runs")}
        self._schema_text = repr([label_dtypes, [list(columns) for columns in TABLES.values()]])
        # Runs with equal settings have one id and one directory, and a row each.
        self._rows_by_id: defaultdict[str, list[int]] = defaultdict(list)
        for row, run in enumerate(study.runs):
            self._rows_by_id[run.id].append(row)
        self.distinct_runs = [study.runs[rows[0]] for rows in self._rows_by_id.values()]
        self._results: dict[str, dict[str, Any]] = {}  # columns of runs.parquet, by run id

    def get_run_path(self, run: Run) -> Path:
        return self.path / "runs" / self._get_stored_id(run)

    def lock(self) -> AbstractContextManager[None]:
        """Lock the directory. Raise InputError if it is locked, or holds other files."""
        return lock_directory(self.path, self._lock_path, "sweep", self._validate_contents)

    def list_missing_runs(self) -> list[Run]:
        """Return the runs that have not finished, or whose own tables are damaged."""
        return [run for run in self.distinct_runs if run.id not in self._initial_infos]

    def index_training_sources(self) -> SourceIndex:
        """Index all stored runs, including those that the study no longer has."""
        index, run_by_id = SourceIndex(), {self._get_stored_id(run): run for run in self._runs}
        for path in sorted(self.path.glob("runs/[!.]*")):
            index.add_run(run_by_id.get(path.name), path)
        return index

    def count_reused_rounds(self) -> int:
        return sum(self._results.get(run.id, {}).get("reused_rounds", 0) for run in self._runs)

    def synchronize_tables(self) -> None:
        """Make the joined tables hold exactly the study's finished runs."""
        if self._is_format_1:
            write_text(self.path / migration.MARKER_NAME, "netsim 0.1.0 began this sweep.\n")
        expected_names = {integrity.EMPTY_SWEEP_PART} | {
            self._get_part_name(row) for key in self._initial_infos for row in self._rows_by_id[key]
        }
        parts = (part for name in TABLES for part in self.path.glob(f"{name}.parquet/*part-*"))
        stale_parts = [part for part in parts if part.name not in expected_names]
        if stale_parts or not (self.path / "runs.parquet").exists():
            # Mark all runs as pending first: a run that is listed as finished must have its parts.
            self.write_runs_table()
            remove_report(self.path)
        for part in stale_parts:
            part.unlink()
        for name in TABLES:
            (self.path / f"{name}.parquet").mkdir(exist_ok=True)
            self._write_table(
                self.path / f"{name}.parquet" / integrity.EMPTY_SWEEP_PART,
                self._schemas[name].empty_table(),
            )
        for run in self.distinct_runs:
            if run.id in self._initial_infos:
                self._join_run(run, self._initial_infos[run.id])
        self.write_runs_table()

    def record_result(self, run: Run, error: str | None) -> str | None:
        """Join the tables of a run that has ended. Return the cause if it failed."""
        if not error and (info := self._read_finished_info(run)):
            self._join_run(run, info)
        else:
            self._record_failure(run, error or "it ended without a finished trace")
        return self._results[run.id].get("error")

    def write_runs_table(self) -> None:
        rows = [
            {"status": "pending", "path": f"runs/{self._get_stored_id(run)}"}
            | self._results.get(run.id, {})
            for run in self._runs
        ]
        results = pa.Table.from_pylist(rows, build_schema(RUN_RESULT_DTYPES))
        table = pa.table([*self._labels.columns, *results.columns], schema=self._schemas["runs"])
        self._write_table(self.path / "runs.parquet", table)

    def _get_stored_id(self, run: Run) -> str:
        return self.format_1_ids.get(run.id, run.id)

    def _validate_contents(self) -> None:
        if self.path.is_file():
            raise InputError(f"--out {self.path} is a file; expected a directory")
        if not any(self.path.glob("[!.]*")):
            return
        try:
            version = get_format_version(pq.read_schema(self.path / "runs.parquet"))
        except OSError, pa.ArrowException:
            version = None
        if version is not None:
            check_version(version, self.path)
        elif not (self._lock_path.exists() or self._is_format_1):  # else runs.parquet is damaged
            raise InputError(
                f"{self.path} is not empty, and does not hold a sweep. Choose another --out."
            )

    @cached_property
    def _initial_infos(self) -> dict[str, dict[str, Any]]:
        """run.json by run id, of the runs that were finished and intact before this invocation."""
        infos = {run.id: self._read_finished_info(run) for run in self.distinct_runs}
        return {run_id: info for run_id, info in infos.items() if info}

    def _read_finished_info(self, run: Run) -> dict[str, Any] | None:
        """Return run.json if the run is finished and its tables can be joined."""
        run_path = self.get_run_path(run)
        try:
            info = integrity.read_run_info(run_path)
            # A run that was extended with --resume no longer has the study's settings.
            if (
                info.get("status") != "finished"
                or info["rounds"] > json.loads(run.setting.scenario_json)["rounds"]
            ):
                return None
            rows = self._rows_by_id[run.id]
            is_joined = all(self._is_joined(name, row) for name in TABLES for row in rows)
            integrity.check_run(run_path, info, decode=not is_joined)
        except InputError:
            return None
        return info

    def _is_joined(self, table_name: str, row: int) -> bool:
        """Return whether the joined part is readable, with as many rows as the run's own table."""
        sources = integrity.list_parts(self.get_run_path(self._runs[row]), table_name)
        try:
            joined_count = integrity.count_rows(self._get_part_path(table_name, row))
            return joined_count == sum(map(integrity.count_rows, sources))
        except InputError:
            return False

    def _join_run(self, run: Run, info: dict[str, Any]) -> None:
        try:
            for row in self._rows_by_id[run.id]:
                for name in reversed(TABLES):  # `rounds` last, as in a run
                    if not self._is_joined(name, row):
                        self._write_part(name, row)
        except InputError as error:
            self._record_failure(run, str(error))
        else:
            versions = [entry["netsim_version"] for entry in info.get("versions_by_round", [info])]
            self._results[run.id] = {name: info[name] for name in INFO_COLUMNS} | {
                "status": "finished",
                "reused_rounds": info.get("reused_rounds", 0),  # no column: it depends on --jobs
                "netsim_version": ", ".join(dict.fromkeys(versions)),
            }

    def _record_failure(self, run: Run, error: str) -> None:
        self._results[run.id] = {"status": "failed", "error": error}
        for row in self._rows_by_id[run.id]:
            for name in TABLES:
                self._get_part_path(name, row).unlink(missing_ok=True)

    def _write_part(self, table_name: str, row: int) -> None:
        remove_report(self.path)
        schema = self._schemas[table_name]
        dictionary_columns = [
            field.name
            for field in schema
            if field.type != pa.float64() or field.name in self._labels.column_names
        ]
        with (
            write_atomically(self._get_part_path(table_name, row)) as temporary_path,
            open_parquet_writer(
                temporary_path, schema, use_dictionary=dictionary_columns
            ) as writer,
        ):
            # One source part at a time, so that memory does not grow with the length of the run.
            for source in integrity.list_parts(self.get_run_path(self._runs[row]), table_name):
                with integrity.open_part(source) as file:
                    rows = upgrade_table(file.read(), get_schema(table_name))
                labels = [pa.repeat(column[row], len(rows)) for column in self._labels.columns]
                writer.write_table(pa.table([*labels, *rows.columns], schema=schema))

    def _get_part_path(self, table_name: str, row: int) -> Path:
        return self.path / f"{table_name}.parquet" / self._get_part_name(row)

    def _get_part_name(self, row: int) -> str:
        """The row number comes first, so that parts are read in the study's order."""
        text = self._schema_text + repr([column[row].as_py() for column in self._labels.columns])
        return f"part-{row + 1:06}-{hashlib.sha256(text.encode()).hexdigest()[:12]}.parquet"

    @staticmethod
    def _write_table(path: Path, table: pa.Table) -> None:
        with write_atomically(path) as temporary_path:
            pq.write_table(table, temporary_path, write_page_checksum=True)
