"""A run's output directory, with a write order that is safe if the process is killed.

Table parts are written first, with `rounds` last. An atomic checkpoint then lists their row
counts, and resuming removes whatever it does not list.
"""

import json
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import pyarrow as pa

from netsim.errors import InputError
from netsim.storage import checkpoint
from netsim.storage.files import lock_directory, write_text
from netsim.storage.integrity import is_sweep_directory
from netsim.storage.migrations import upgrade_scenario
from netsim.storage.schemas import TABLES
from netsim.storage.training_record import RECORD_PATH
from netsim.storage.vector_store import VectorStore
from netsim.storage.writer import TableWriter

REPORT_MARK = b'<meta name="generator" content="netsim'
OUTPUT_FILES = ("scenario.toml", "run.json", "model.pt")
OUTPUT_NAMES = (*OUTPUT_FILES, "checkpoint", *(f"{table}.parquet" for table in TABLES))
CHECKPOINT_KEYS = ("scenario", "inputs", "resolved", "state", "parts", "vectors")


def remove_report(directory: Path) -> None:
    """Delete report.html if netsim wrote it. Call this before the tables change."""
    path = directory / "report.html"
    if path.is_file() and REPORT_MARK in path.read_bytes()[:1000]:
        path.unlink()


class RunDirectory:
    """The files of one run. Construction writes nothing.

    Parameters
    ----------
    path
        The output directory, which need not exist.
    budget_bytes
        The memory budget of `store`.
    """

    def __init__(self, path: Path, budget_bytes: float) -> None:
        self.path = path
        self.state_path = path / "checkpoint" / "state.npz"
        self.lock_path = path / "checkpoint" / "netsim.lock"
        self.model_path = path / "model.pt"
        self.store = VectorStore(path / "checkpoint", budget_bytes)
        self.writers: dict[str, TableWriter] = {}

    def check_writable(self, resume: bool, overwrite: bool, input_files: Iterable[Path]) -> None:
        """Raise InputError if a run here would replace files that the options do not cover."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"--out {self.path} is a file; expected a directory")
        names = {child.name for child in self.path.iterdir()} if self.path.exists() else set()
        has_run = self.state_path.exists() or any(self.path.glob("rounds.parquet/part-*"))
        if names == {"checkpoint"} and not has_run:  # killed before the first checkpoint
            names = {child.name for child in self.lock_path.parent.iterdir()}
            names -= {self.lock_path.name, f".{self.state_path.name}.tmp"}
        if not names:
            return
        if is_sweep_directory(self.path):
            raise InputError(f"{self.path} holds a sweep. Choose another --out.")
        if not (resume or overwrite):
            raise InputError(
                f"{self.path} already exists. Continue it with --resume, replace it with "
                "--overwrite, or choose another --out."
            )
        if resume and not self.state_path.exists():
            raise InputError(f"{self.path} has no checkpoint to resume from")
        if not has_run and (conflicts := names & set(OUTPUT_NAMES)):
            raise InputError(
                f"{self.path / min(conflicts)} is not from a netsim run. Choose another --out."
            )
        for file in input_files if overwrite else ():
            if any(file.is_relative_to((self.path / name).resolve()) for name in OUTPUT_NAMES):
                raise InputError(f"--overwrite would remove {file}, which the scenario reads")

    def lock(self) -> AbstractContextManager[None]:
        """Lock the directory. Raise InputError if another run holds the lock."""
        return lock_directory(self.path, self.lock_path, "run")

    def load_checkpoint(self) -> dict[str, Any] | None:
        """Return the checkpoint with its scenario upgraded, or None if there is none."""
        if not self.state_path.exists():
            return None
        stored = checkpoint.load_state(self.state_path)
        if missing_keys := [key for key in CHECKPOINT_KEYS if key not in stored]:
            raise InputError(f"{self.state_path} is damaged: it has no {missing_keys[0]!r}")
        return stored | {"scenario": upgrade_scenario(stored["scenario"], stored["format_version"])}

    def verify_checkpoint(self, stored: Mapping[str, Any], vector_sizes: Mapping[str, int]) -> None:
        """Raise InputError unless every file that the checkpoint lists is intact. Write nothing.

        `vector_sizes` is the expected vector length by namespace.
        """
        self.writers = {
            name: TableWriter(self.path, name, stored["parts"][name]) for name in TABLES
        }
        self.store.verify_files(stored["vectors"], stored.get("vector_checksums", {}), vector_sizes)
        for name in OUTPUT_FILES:
            if (self.path / name).is_dir():
                raise InputError(f"{self.path / name} is a directory; expected a file")

    def get_part_rows(self) -> dict[str, list[int]]:
        """Return the row count of each flushed part, by table."""
        return {name: list(writer.part_rows) for name, writer in self.writers.items()}

    def initialize(self, state: dict[str, Any]) -> None:
        """Start a run at `state`. Its first checkpoint is the commit point of an overwrite."""
        manifest: dict[str, Any] = {"parts": {name: [] for name in TABLES}, "vectors": {}}
        self.verify_checkpoint(manifest, {})
        checkpoint.save_state(self.state_path, state | manifest)
        for path in (self.path / RECORD_PATH).parent.glob(
            f"{RECORD_PATH.name}*"
        ):  # and its journal
            path.unlink()
        self.roll_back(manifest)

    def roll_back(self, stored: Mapping[str, Any], null_columns: tuple[str, ...] = ()) -> None:
        """Roll back to the verified checkpoint, with `null_columns` cleared in the last round."""
        if null_columns:
            self.writers["rounds"].clear_last_row(*null_columns)
        for stale_path in (self.path / "run.json", self.model_path):
            stale_path.unlink(missing_ok=True)
        remove_report(self.path)
        for writer in self.writers.values():
            writer.roll_back()
        self.store.apply_manifest(stored["vectors"])

    def append_rows(self, rows: Mapping[str, pa.RecordBatch]) -> None:
        """Buffer one round's rows, by table, until `flush`."""
        for name, batch in rows.items():
            self.writers[name].pending_batches.append(batch)

    def flush(self) -> None:
        """Write the buffered rows, with `rounds` last."""
        for writer in reversed(self.writers.values()):
            writer.flush()

    def save_checkpoint(self, state: dict[str, Any]) -> None:
        """Save a checkpoint of `state`, the flushed rows and the stored vectors."""
        vectors = self.store.persist_vectors()
        manifest = {
            "parts": self.get_part_rows(),
            "vectors": vectors,
            "vector_checksums": {key: self.store.checksums[key] for key in vectors.values()},
        }
        checkpoint.save_state(self.state_path, state | manifest)
        self.store.apply_manifest(vectors)

    def write_info(self, info: Mapping[str, Any]) -> None:
        """Write `info` to run.json."""
        write_text(self.path / "run.json", json.dumps(info, indent=2, ensure_ascii=False) + "\n")
