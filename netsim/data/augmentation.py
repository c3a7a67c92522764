"""Random shifts and mirroring of training images."""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from netsim.config.learning import DataConfig


class Augmentation(NamedTuple):
    """The random parameters of one batch, each of shape (batch,), or None if disabled."""

    top: NDArray[np.int64] | None  # the crop's offset in the padded image
    left: NDArray[np.int64] | None
    mirrored: NDArray[np.bool_] | None


def draw_augmentation(
    batch_size: int, config: DataConfig, rng: np.random.Generator
) -> Augmentation:
    """Draw the crop offsets and the mirror mask of one batch."""
    top = left = None
    if config.shift_pixels:
        top, left = rng.integers(2 * config.shift_pixels + 1, size=(2, batch_size))
    return Augmentation(top, left, rng.random(batch_size) < 0.5 if config.flip else None)


def augment_images[T: np.generic](
    images: NDArray[T], config: DataConfig, rng: np.random.Generator
) -> NDArray[T]:
    """Shift and mirror each sample of `images` (batch, ..., height, width), padding with 0."""
    top, left, mirrored = draw_augmentation(len(images), config, rng)
    if top is not None and left is not None:
        padding = [(0, 0)] * (images.ndim - 2) + [(config.shift_pixels,) * 2] * 2
        windows = sliding_window_view(np.pad(images, padding), images.shape[-2:], axis=(-2, -1))
        images = windows[np.arange(len(images)), ..., top, left, :, :]
    if mirrored is not None:
        images = np.where(mirrored.reshape(-1, *[1] * (images.ndim - 1)), images[..., ::-1], images)
    return images
