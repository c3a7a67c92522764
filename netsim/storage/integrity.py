"""Detect missing, truncated and short table parts. Each check raises InputError naming the file."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from netsim.errors import InputError
from netsim.storage import checkpoint
from netsim.storage.schemas import TABLES

PartRows = Mapping[str, Sequence[int]]  # table name -> row count of each part
EMPTY_SWEEP_PART = "part-000000.parquet"  # holds a joined table's schema before any run finishes
_SWEEP_PART_PATTERN = re.compile(r"part-(\d{6})-\w+\.parquet")


def get_part_path(run_directory: Path, table: str, index: int) -> Path:
    return run_directory / f"{table}.parquet" / f"part-{index:07}.parquet"


def is_sweep_directory(directory: Path) -> bool:
    markers = ("runs.parquet", f"rounds.parquet/{EMPTY_SWEEP_PART}")
    return any((directory / marker).exists() for marker in markers)


def list_parts(directory: Path, table: str) -> list[Path]:
    """Return the files that a Parquet reader takes as parts of `table`, in reading order."""
    return sorted((directory / f"{table}.parquet").glob("[!._]*"))


@contextmanager
def open_part(path: Path) -> Iterator[pq.ParquetFile]:
    """Open a Parquet file, and convert any error in reading it to InputError."""
    try:
        with pq.ParquetFile(path, page_checksum_verification=True) as file:
            yield file
    except FileNotFoundError:
        raise InputError(f"{path} is missing") from None
    except (OSError, ValueError, pa.ArrowException) as error:
        raise InputError(f"{path} is damaged: {error}") from None


def count_rows(path: Path, decode: bool = False) -> int:
    """Read the row count from the footer or, with `decode`, by decoding every page."""
    with open_part(path) as file:
        return sum(map(len, file.iter_batches())) if decode else file.metadata.num_rows


def check_row_count(path: Path, expected_count: int, *, exact: bool, decode: bool = False) -> None:
    row_count = count_rows(path, decode)
    if row_count < expected_count or (exact and row_count != expected_count):
        raise InputError(f"{path} has {row_count} rows; expected {expected_count}")


def read_run_info(run_directory: Path) -> dict[str, Any]:
    """Parse run.json. Return an empty dict if it does not exist."""
    path = run_directory / "run.json"
    try:
        info = json.loads(path.read_text(encoding="utf-8-sig"))
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        raise InputError(f"{path} is damaged: {error}") from None
    if not isinstance(info, dict):
        raise InputError(f"{path} is damaged: expected a JSON object")
    return info


def read_part_rows(run_directory: Path, info: Mapping[str, Any]) -> PartRows | None:
    """Return the recorded row counts. Version 0.1.0 recorded them only in the checkpoint."""
    if "part_rows" in info:
        return info["part_rows"]
    with suppress(InputError):  # the tables stay readable without a checkpoint
        return checkpoint.load_state(run_directory / "checkpoint" / "state.npz", ["parts"])["parts"]
    return None


def check_run(run_directory: Path, info: Mapping[str, Any], decode: bool = False) -> None:
    """Check a run's tables. Those of an unfinished run may be ahead of its recorded counts."""
    part_rows = read_part_rows(run_directory, info)
    exact = "part_rows" in info and info.get("status") == "finished"
    parts = {table: list_parts(run_directory, table) for table in TABLES}
    for table, paths in parts.items():
        expected_counts = part_rows[table] if part_rows else []
        for index, expected_count in enumerate(expected_counts):
            path = get_part_path(run_directory, table, index)
            check_row_count(path, expected_count, exact=exact, decode=decode)
        if not paths:
            raise InputError(f"{get_part_path(run_directory, table, 0)} is missing")
        expected_paths = [get_part_path(run_directory, table, i) for i in range(len(paths))]
        for path in sorted(set(paths) - set(expected_paths[: len(expected_counts)])):
            if exact:
                raise InputError(f"{path} is not a part of this run: run.json does not list it")
            count_rows(path, decode)
        if "format_version" in info and (absent := set(expected_paths) - set(paths)):
            raise InputError(f"{min(absent)} is missing")
    if part_rows is None and "format_version" in info:
        shortfall = _find_short_table(parts, info["rounds"], info["designs"])
        if shortfall:
            next_path = get_part_path(run_directory, shortfall, len(parts[shortfall]))
            raise InputError(
                f"{next_path} is missing, or {parts[shortfall][-1]} has lost rows: "
                f"the table does not cover the run's {info['rounds']} rounds"
            )


def check_sweep(sweep_directory: Path) -> None:
    """Check that each joined table holds all rows of each run that runs.parquet calls finished."""
    with open_part(sweep_directory / "runs.parquet") as file:
        runs = file.read(["status", "rounds", "path"]).to_pylist()
    names_by_number: defaultdict[int, set[str]] = defaultdict(set)
    for table in TABLES:
        count_rows(sweep_directory / f"{table}.parquet" / EMPTY_SWEEP_PART)
        for path in list_parts(sweep_directory, table):
            if match := _SWEEP_PART_PATTERN.fullmatch(path.name):
                names_by_number[int(match[1])].add(path.name)
    for number, run in enumerate(runs, 1):
        if run["status"] != "finished":
            continue
        # A run's part has the same name in all five tables.
        name = min(names_by_number[number], default=f"part-{number:06}-*.parquet")
        parts = {table: sweep_directory / f"{table}.parquet" / name for table in TABLES}
        info: dict[str, Any] = {}
        with suppress(InputError):  # the joined tables stay readable without runs/
            info = read_run_info(sweep_directory / run["path"])
        part_rows = None
        if info.get("status") == "finished" and info.get("rounds") == run["rounds"]:
            part_rows = read_part_rows(sweep_directory / run["path"], info)
        if part_rows:
            for table, path in parts.items():
                check_row_count(path, sum(part_rows[table]), exact=True)
        elif shortfall := _find_short_table({t: [p] for t, p in parts.items()}, run["rounds"]):
            raise InputError(
                f"{parts[shortfall]} has lost rows: it does not cover {run['rounds']} rounds"
            )


def _find_short_table(
    parts: Mapping[str, Iterable[Path]], round_count: int, design_count: int = 0
) -> str | None:
    """Cross-check the tables of one run whose row counts are not recorded."""

    def count_by_round(table: str, kind: str | None = None) -> Counter[int]:
        counts: Counter[int] = Counter()
        for path in parts[table]:
            with open_part(path) as file:
                rows = file.read(["round", "kind"] if kind else ["round"])
            rows = rows.filter(pc.field("kind") == kind) if kind else rows
            for item in pc.value_counts(rows["round"]).to_pylist():
                if item["values"] <= round_count:
                    counts[item["values"]] += item["counts"]
        return counts

    device_counts, design_counts = count_by_round("devices"), count_by_round("designs")
    is_complete = {
        "rounds": len(count_by_round("rounds")) == round_count,
        "devices": len(device_counts) == round_count and len(set(device_counts.values())) <= 1,
        "events": len(count_by_round("events", "round-end")) == round_count,
        "blocks": count_by_round("blocks") >= count_by_round("events", "upload-start"),
        "designs": design_counts.total() >= design_count
        and design_counts.keys() >= count_by_round("events", "design-start").keys(),
    }
    return next((table for table, complete in is_complete.items() if not complete), None)
