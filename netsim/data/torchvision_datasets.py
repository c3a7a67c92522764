"""MNIST, Fashion-MNIST and CIFAR-10, read and downloaded through torchvision."""

import os
import socket
import tempfile
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from netsim.data.samples import Dataset, Split
from netsim.errors import InputError

DOWNLOAD_TIMEOUT_S = 30  # a firewall that drops packets must not block the run
_CLASS_NAMES = {"cifar10": "CIFAR10", "mnist": "MNIST", "fashion-mnist": "FashionMNIST"}
_NAME_BY_FIRST_LABELS = {
    (5, 0, 4, 1, 9, 2, 1, 3): "mnist",
    (9, 0, 0, 3, 0, 2, 7, 2): "fashion-mnist",
}


class _Source(NamedTuple):
    dataset_class: Any
    subdirectory: Path  # where torchvision expects the archives, relative to its root
    archive_names: list[str]
    url: str


def load_from_cache(name: str, cache: str | None) -> Dataset:
    """Read data set `name` from the directory `cache`, and download it first if necessary."""
    cache_home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    directory = Path(cache) if cache else Path(cache_home) / "netsim"
    dataset = _read_or_download(name, directory)
    _validate_identity(name, dataset, f"data.cache: {directory}")
    return dataset


def load_from_directory(name: str, directory: Path) -> Dataset:
    """Read data set `name` from its published files in `directory`, which may be read-only."""
    dataset = _read_archives(name, directory)
    _validate_identity(name, dataset, f"data.path: {directory}")
    return dataset


def _validate_identity(name: str, dataset: Dataset, location: str) -> None:
    """Distinguish MNIST from Fashion-MNIST, whose files have the same names and shapes."""
    actual = _NAME_BY_FIRST_LABELS.get(tuple(dataset.train.labels[:8].tolist()), name)
    if actual != name:
        raise InputError(f"{location} contains the files of {actual}; expected those of {name}")


def _get_source(name: str) -> _Source:
    import torchvision

    dataset_class = getattr(torchvision.datasets, _CLASS_NAMES[name])
    if name == "cifar10":
        return _Source(dataset_class, Path(), [dataset_class.filename], dataset_class.url)
    archive_names = [archive_name for archive_name, _ in dataset_class.resources]
    subdirectory = Path(dataset_class.__name__, "raw")
    return _Source(dataset_class, subdirectory, archive_names, dataset_class.mirrors[0])


def _read_splits(source: _Source, root: Path, download: bool = False) -> Dataset:
    splits = []
    for is_train in (True, False):
        split = source.dataset_class(root, train=is_train, download=download)
        values = np.asarray(split.data)
        values = values[:, None] if values.ndim == 3 else values.transpose(0, 3, 1, 2)
        splits.append(Split(values, np.asarray(split.targets, dtype=np.int64)))
    return Dataset(*splits)


@lru_cache(maxsize=1)
def _read_or_download(name: str, cache_directory: Path) -> Dataset:
    from filelock import FileLock

    source = _get_source(name)
    with suppress(Exception):  # torchvision has no single exception for missing or corrupt files
        return _read_splits(source, cache_directory)
    archive_directory = cache_directory / source.subdirectory
    if all((archive_directory / archive_name).is_file() for archive_name in source.archive_names):
        # torchvision would download again if the checksums differ, as those of Debian's files do.
        with suppress(ValueError):
            return _read_archives(name, archive_directory)
    previous_timeout_s = socket.getdefaulttimeout()
    socket.setdefaulttimeout(DOWNLOAD_TIMEOUT_S)
    try:
        cache_directory.mkdir(parents=True, exist_ok=True)
        with FileLock(cache_directory / f"{name}.lock"):  # a sweep's workers start concurrently
            return _read_splits(source, cache_directory, download=True)
    except Exception as error:
        raise InputError(
            f"data.dataset: {name} could be neither read from {cache_directory} nor downloaded "
            f"({' '.join(str(error).split())}). Download {', '.join(source.archive_names)} from "
            f"{source.url} into {archive_directory}, replacing any existing files, or set "
            "data.path to their directory."
        ) from error
    finally:
        socket.setdefaulttimeout(previous_timeout_s)


def _read_archives(name: str, directory: Path) -> Dataset:
    """Extract or copy the files to a temporary directory in torchvision's layout, and read them."""
    from torchvision.datasets.utils import extract_archive

    source = _get_source(name)
    with tempfile.TemporaryDirectory() as root:
        target = Path(root, source.subdirectory)
        target.mkdir(parents=True, exist_ok=True)
        try:
            for archive_name in source.archive_names:
                extracted_name = getattr(
                    source.dataset_class, "base_folder", archive_name.removesuffix(".gz")
                )
                if (directory / archive_name).is_file():
                    extract_archive(directory / archive_name, target)
                elif (directory / extracted_name).exists():
                    (directory / extracted_name).copy(target / extracted_name)
                else:
                    hint = " For Parquet files, set data.dataset = parquet."
                    raise InputError(
                        f"data.path: there is no file {directory / archive_name}. Download it "
                        f"from {source.url}." + hint * (directory / "train.parquet").exists()
                    )
            return _read_splits(source, Path(root))
        except InputError:
            raise
        except Exception as error:
            raise ValueError(f"the files of {name} are corrupt ({error})") from error
