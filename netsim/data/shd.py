"""Spiking Heidelberg Digits (Cramer, Stradmann, Schemmel and Zenke): spikes of a cochlea model."""

import gzip
import io
import zipfile
import zlib
from pathlib import Path

import h5py
import numpy as np

from netsim.data.events import bin_events, stack_recordings
from netsim.data.labels import encode_device_labels
from netsim.data.samples import Split, Splits
from netsim.errors import InputError

FRAME_SHAPE = (700,)


def read_shd(directory: Path, time_steps: int, device_column: str | None) -> Splits:
    """Read `shd_train.h5` and `shd_test.h5`, each of which may be in a .gz or .zip archive."""
    train = _read_split(directory / "shd_train.h5", time_steps, device_column)
    if train is None:
        raise InputError(f"data.path: there is no file {directory / 'shd_train.h5'}, .gz or .zip")
    return train, _read_split(directory / "shd_test.h5", time_steps, None)


def _read_split(path: Path, time_steps: int, device_column: str | None) -> Split | None:
    candidates = [Path(f"{path}{suffix}") for suffix in ("", ".gz", ".zip")]
    if (file := next((file for file in candidates if file.is_file()), None)) is None:
        return None
    try:
        with h5py.File(_decompress(file), "r") as content:
            events = zip(content["spikes/times"], content["spikes/units"], strict=True)
            recordings = (bin_events(times, [units], time_steps) for times, units in events)
            frames = stack_recordings(recordings, FRAME_SHAPE)
            labels = np.asarray(content["labels"], np.int64)
            if device_column is None:
                return Split(frames, labels, 1, "count")
            speakers = content[f"extra/{device_column}"][:].tolist()
            if len(speakers) != len(labels):
                raise ValueError(f"it has {len(speakers)} speakers for {len(labels)} labels")
            return Split(frames, labels, 1, "count", *encode_device_labels(speakers))
    except (OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"data.path: {file} is not a readable SHD file ({error})") from error


def _decompress(file: Path) -> Path | io.BytesIO:
    match file.suffix:
        case ".gz":
            return io.BytesIO(gzip.decompress(file.read_bytes()))
        case ".zip":
            with zipfile.ZipFile(file) as archive:
                return io.BytesIO(archive.read(file.stem))
    return file
