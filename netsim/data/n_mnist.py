"""N-MNIST (Orchard, Jayawant, Cohen and Thakor): MNIST, recorded by a moving event camera."""

import zipfile
import zlib
from contextlib import ExitStack
from pathlib import Path, PurePosixPath

import numpy as np
from numpy.typing import NDArray

from netsim.config.identity import list_visible_files
from netsim.data.events import BinnedEvents, bin_events, stack_recordings
from netsim.data.samples import Split, Splits
from netsim.errors import InputError

FRAME_SHAPE = (2, 34, 34)  # polarity, y, x
EVENT_BYTES = 5
OVERFLOW_MARKER_Y = 240  # not an event: later timestamps are larger by OVERFLOW_US
OVERFLOW_US = 2**13


def read_n_mnist(directory: Path, time_steps: int) -> Splits:
    """Read `Train.zip` and `Test.zip`, or the directories extracted from them."""
    train = _read_split(directory, "Train", time_steps)
    if train is None:
        raise InputError(f"data.path: {directory} contains neither Train.zip nor a directory Train")
    return train, _read_split(directory, "Test", time_steps)


def decode_events(content: bytes) -> tuple[NDArray[np.int64], NDArray[np.uint8]]:
    """Return the timestamps in µs (events,) and the (polarity, y, x) indices (3, events).

    An event is x, y, one bit of polarity and a big-endian timestamp of 23 bits.
    """
    if not content or len(content) % EVENT_BYTES:
        raise ValueError(f"its {len(content)} bytes are not a positive multiple of {EVENT_BYTES}")
    x, y, high, middle, low = np.frombuffer(content, np.uint8).reshape(-1, EVENT_BYTES).T
    time_us = (high.astype(np.int64) & 0x7F) << 16 | middle.astype(np.int64) << 8 | low
    is_marker = y == OVERFLOW_MARKER_Y
    time_us += OVERFLOW_US * np.cumsum(is_marker)
    coordinates = np.stack([high >> 7, y, x])[:, ~is_marker]
    if coordinates.max(initial=0) >= FRAME_SHAPE[1]:
        raise ValueError(f"it has the pixel coordinate {coordinates.max()}; expected 0 to 33")
    return time_us[~is_marker], coordinates


def _read_split(directory: Path, name: str, time_steps: int) -> Split | None:
    entries = {entry.name.lower(): entry for entry in directory.iterdir()}
    source = entries.get(f"{name.lower()}.zip") or entries.get(name.lower())
    if source is None:
        return None
    with ExitStack() as stack:
        archive = None
        if source.is_dir():
            members = [file.relative_to(source).as_posix() for file in list_visible_files(source)]
        else:
            try:
                archive = stack.enter_context(zipfile.ZipFile(source))
            except (OSError, zipfile.BadZipFile) as error:
                raise InputError(f"data.path: {source} is not a ZIP archive ({error})") from error
            members = archive.namelist()
        paths = [PurePosixPath(member) for member in members]
        paths = [path for path in paths if path.suffix == ".bin" and path.name[0] != "."]
        paths.sort(key=lambda path: (path.name, path))
        if not paths or not all(path.parent.name in tuple("0123456789") for path in paths):
            raise InputError(f"data.path: {source} must contain recordings as DIGIT/NAME.bin")

        def read_recording(path: PurePosixPath) -> BinnedEvents:
            try:
                content = archive.read(str(path)) if archive else (source / path).read_bytes()
                return bin_events(*decode_events(content), time_steps)
            except (OSError, ValueError, zipfile.BadZipFile, zlib.error) as error:
                raise InputError(f"data.path: {path} in {source} is corrupt: {error}") from error

        frames = stack_recordings(map(read_recording, paths), FRAME_SHAPE)
    return Split(frames, np.array([int(path.parent.name) for path in paths], np.int64), 1, "count")
