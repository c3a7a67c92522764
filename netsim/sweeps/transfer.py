"""Archives of input files and run directories, for Dask workers without a shared file system."""

import io
import shutil
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple


class InputArchive(NamedTuple):
    """The files behind one scenario key."""

    key: str
    root: str  # the directory on the client that the archive's paths are relative to
    digest: str
    contents: Any  # bytes, or on the client a Dask future of them


def create_archive(root: Path, files: Iterable[Path]) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", strict_timestamps=False) as archive:
        for file in files:
            archive.write(file, file.relative_to(root))
    return buffer.getvalue()


def archive_directory(directory: Path) -> bytes | None:
    """Return an archive of `directory`, or None if it does not exist."""
    return create_archive(directory, directory.rglob("*")) if directory.is_dir() else None


def replace_directory(directory: Path, archive: bytes) -> None:
    """Extract `archive` and rename it to `directory`, which is never partly written."""
    new_path, old_path = (directory.with_name(f".{directory.name}.{end}") for end in ("new", "old"))
    for path in (new_path, old_path):
        shutil.rmtree(path, ignore_errors=True)
    zipfile.ZipFile(io.BytesIO(archive)).extractall(new_path)
    if directory.exists():
        directory.rename(old_path)
    new_path.rename(directory)
    shutil.rmtree(old_path, ignore_errors=True)
