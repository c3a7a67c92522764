"""Image data sets stored as one directory per class."""

import re
from pathlib import Path

from PIL import Image

from netsim.config.identity import list_visible_files
from netsim.data.images import decode_images
from netsim.data.inputs import create_splits, wrap_images
from netsim.data.samples import Splits
from netsim.errors import InputError


def read_image_directory(directory: Path, resize_pixels: int | None) -> Splits:
    """Read `train/CLASS/*` and `test/CLASS/*`, or `CLASS/*` as a training split alone."""
    train_root = _find_split_directory(directory, "train|training")
    test_roots = [
        root
        for pattern in ("test|testing", "val|valid|validation")
        if (root := _find_split_directory(directory, pattern))
    ]
    train_images = _list_images(train_root) if train_root else []
    if not train_images and not test_roots:  # a directory named train is then a class
        train_root, train_images = directory, _list_images(directory)
    if not train_images:
        expected = (train_root or directory / "train") / "CLASS"
        raise InputError(f"data.path: there are no images in {expected} directories")
    # A competition's test directory has no labels, and so no class directories.
    test_images = next(filter(None, map(_list_images, test_roots)), [])
    images = train_images + test_images
    values = decode_images(
        lambda: ((str(file), file) for file, _ in images), len(images), resize_pixels
    )
    return create_splits(wrap_images(values), [name for _, name in images], len(train_images), None)


def _find_split_directory(directory: Path, pattern: str) -> Path | None:
    """Return the subdirectory named as `pattern` in any case, also as in train_set or seg_train."""
    subdirectories = sorted(entry for entry in directory.iterdir() if entry.is_dir())
    for expression in (pattern, rf"(.*[_ -])?({pattern})([_ -].*|set)?"):
        matches = [path for path in subdirectories if re.fullmatch(expression, path.name.lower())]
        if expression != pattern:  # a class such as test_tube has no subdirectories
            matches = [path for path in matches if _list_images(path)]
        if len(matches) > 1:
            raise InputError(f"data.path: {matches[0]} and {matches[1]} name the same split")
        if matches:
            return matches[0]
    return None


def _list_images(root: Path) -> list[tuple[Path, str]]:
    """Return the file and the class name of each image in the subdirectories of `root`."""
    suffixes = {s for s, name in Image.registered_extensions().items() if name in Image.OPEN}
    suffixes |= {".avif", ".heic", ".heif", ".jxl"}  # rejected if unreadable, not skipped
    paths = [file.relative_to(root) for file in list_visible_files(root)]
    return [
        (root / path, path.parts[0])
        for path in paths
        if len(path.parts) > 1 and path.suffix.lower() in suffixes
    ]
