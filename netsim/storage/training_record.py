"""A run's record of training results and model snapshots, which later runs can reuse.

It is an SQLite table of values by hash. Since it is only a cache, a missing or damaged entry is a
cache miss, and a failed write stops the recording and not the run.
"""

import io
import logging
import sqlite3
from contextlib import closing, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from netsim.errors import InputError
from netsim.storage import checkpoint
from netsim.storage.vector_store import VectorStore

logger = logging.getLogger(__name__)

RECORD_PATH = Path("checkpoint", "training.sqlite")  # relative to the run's directory
CHECKPOINT_KEY = "training_hash"  # the checkpoint's entry that identifies its model


class TrainingRecordWriter:
    """Adds entries to the record of the run in `run_directory`. The first entry creates it."""

    def __init__(self, run_directory: Path) -> None:
        self._path = run_directory / RECORD_PATH
        self._connection: sqlite3.Connection | None = None
        self._has_failed = False

    def put(self, key: str, value: Any) -> None:
        """Store plain data. Other processes can read it after `commit`."""
        buffer = io.BytesIO()
        checkpoint.write_state(buffer, {"key": key, "value": value})
        self._execute("INSERT OR REPLACE INTO entries VALUES (?, ?)", key, buffer.getbuffer())

    def commit(self) -> None:
        if self._connection and self._connection.in_transaction:
            self._execute("COMMIT")

    def close(self) -> None:
        """Discard the entries since the last `commit`."""
        if self._connection:
            self._connection.close()
        self._connection = None

    def _execute(self, statement: str, *parameters: Any) -> None:
        if self._has_failed:
            return
        try:
            if self._connection is None:
                # A Simulation may be stepped from different threads, one at a time.
                self._connection = sqlite3.connect(self._path, check_same_thread=False)
                self._connection.execute(
                    "CREATE TABLE IF NOT EXISTS entries (key TEXT PRIMARY KEY, value BLOB)"
                )
            self._connection.execute(statement, parameters)
        except sqlite3.Error as error:
            logger.info("Training is no longer recorded for reuse: %s: %s", self._path, error)
            self._has_failed = True
            self.close()


class TrainingRecordReader:
    """Reads the record and the checkpoint of the run in `run_directory`, and writes nothing."""

    def __init__(self, run_directory: Path) -> None:
        self._run_directory = run_directory.absolute()
        self._state_path = self._run_directory / "checkpoint" / "state.npz"

    def get(self, key: str) -> Any:
        """Return the value for `key`, or None. No lock or file is held between calls."""
        path = self._run_directory / RECORD_PATH
        with (
            suppress(sqlite3.Error, InputError),
            closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", timeout=0.2, uri=True)) as database,
        ):
            for (value,) in database.execute("SELECT value FROM entries WHERE key = ?", [key]):
                entry = checkpoint.read_state(partial(io.BytesIO, value), path)
                return entry["value"] if entry["key"] == key else None
        return None

    def read_checkpoint(self, training_hash: str) -> tuple[dict[str, Any], VectorStore] | None:
        """Return the checkpoint's state and verified vectors if it has this `training_hash`."""
        if training_hash != self._checkpoint_hash:
            return None
        with suppress(InputError, KeyError):
            stored = checkpoint.load_state(self._state_path)
            if stored[CHECKPOINT_KEY] == training_hash:  # the run may have advanced meanwhile
                store = VectorStore(self._state_path.parent, 0)
                store.verify_files(stored["vectors"], stored["vector_checksums"], {})
                store.on_disk = stored["vectors"]
                return stored["state"], store
        return None

    @cached_property
    def _checkpoint_hash(self) -> str | None:
        with suppress(InputError):
            return checkpoint.load_state(self._state_path, [CHECKPOINT_KEY])[CHECKPOINT_KEY]
        return None
