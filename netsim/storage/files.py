"""Atomic file writes, and locks on output directories."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from netsim.errors import InputError, RunError


def sync_file(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())


@contextmanager
def write_atomically(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` on exit. Raise RunError if a write fails.

    With `durable`, the contents are synchronized to disk before the rename.
    """
    temporary_path = path.with_name(f".{path.name}.tmp")  # Parquet readers skip a leading dot
    try:
        yield temporary_path
        if durable:
            sync_file(temporary_path)
        temporary_path.replace(path)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else f"{error} (is the disk full?)"
        raise RunError(f"cannot write {path}: {cause}") from error
    finally:
        temporary_path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Write `text` atomically, in UTF-8."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


@contextmanager
def lock_directory(
    directory: Path, lock_path: Path, writer_type: str, validate: Callable[[], None] = lambda: None
) -> Iterator[None]:
    """Call `validate`, then lock `directory`. The lock is released if the process is killed.

    Raise InputError if another `writer_type`, "run" or "sweep", holds the lock.
    """
    lock = FileLock(lock_path)
    try:
        validate()
        lock_existed = lock_path.exists()
        lock_path.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire(blocking=False)
    except Timeout:
        raise InputError(f"another {writer_type} is writing to {directory}") from None
    except OSError as error:
        raise InputError(f"--out {directory}: {error.strerror}") from None
    try:
        yield
    except InputError:
        if not lock_existed:  # a rejected command leaves no new file
            lock_path.unlink(missing_ok=True)
        raise
    finally:
        lock.release()
