"""Decoding of image files to arrays."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from netsim.errors import InputError

BIT_DEPTHS = (8, 10, 12, 14, 16)  # of the sensors whose output is saved in 16-bit files

type ImageSources = Iterable[tuple[str, Path | IO[bytes]]]  # (description, file) pairs


def get_bit_shift(max_value: int) -> int:
    """Return the right shift that maps 16-bit images with this largest value to 8 bits."""
    return next(depth for depth in BIT_DEPTHS if max_value < 2**depth) - 8


def get_byte_full_scale(max_value: int) -> int:
    """Return the uint8 value that maps to an input of 1: binary data is not divided by 255."""
    return 1 if max_value <= 1 else 255


def is_16_bit(image: Image.Image) -> bool:
    """Return whether `image` has 16 bits per pixel."""
    return image.mode.startswith("I;16")


def convert_image(
    image: Image.Image, resize_pixels: int | None = None, bit_shift: int = 8
) -> NDArray[np.uint8]:
    """Return `image` as (1 or 3, height, width), scaled and cropped to `resize_pixels` if set."""
    if is_16_bit(image):  # Pillow's conversion clips these instead of scaling them
        image = Image.fromarray((np.asarray(image) >> bit_shift).astype(np.uint8))
    image = _convert_to_gray_or_rgb(image)
    if resize_pixels:  # after the conversion: Pillow does not interpolate palette or 1-bit images
        image = ImageOps.fit(image, (resize_pixels, resize_pixels))
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)


def _convert_to_gray_or_rgb(image: Image.Image) -> Image.Image:
    if image.mode in ("I", "F"):
        raise ValueError("32-bit images have no fixed range; save them with 8 or 16 bits")
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.mode in ("LA", "P", "PA", "RGBA") or "transparency" in image.info:
        # A gray background keeps both black and white foregrounds distinguishable.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "gray"), image.convert("RGBA"))
    return image.convert(mode)


def decode_images(
    iter_sources: Callable[[], ImageSources], image_count: int, resize_pixels: int | None
) -> NDArray[np.uint8]:
    """Decode the images of all splits into one array (image_count, channels, height, width)."""
    values, max_value = _decode_shifted(iter_sources(), image_count, resize_pixels, 8)
    if max_value and (bit_shift := get_bit_shift(max_value)) < 8:
        # The bit depth is known only after one pass. Full-size images would not fit in memory.
        values, _ = _decode_shifted(iter_sources(), image_count, resize_pixels, bit_shift)
    return values


def _decode_shifted(
    sources: ImageSources, image_count: int, resize_pixels: int | None, bit_shift: int
) -> tuple[NDArray[np.uint8], int]:
    """Return the images, and the largest pixel value of those with 16 bits."""
    values, max_value = np.empty((0, 1, 0, 0), np.uint8), 0
    for index, (description, source) in enumerate(sources):
        try:
            with Image.open(source) as image:
                ImageOps.exif_transpose(image, in_place=True)
                pixels = convert_image(image, resize_pixels, bit_shift)
                if is_16_bit(image):
                    max_value = max(max_value, int(np.asarray(image).max()))
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            cause = "" if isinstance(error, Image.UnidentifiedImageError) else f" ({error})"
            raise InputError(f"data.path: {description} is not a readable image{cause}") from error
        if index == 0:
            values = np.empty((image_count, *pixels.shape), np.uint8)
        if pixels.shape[1:] != values.shape[2:]:
            raise InputError(
                f"data.path: {description} has {pixels.shape[1:]} pixels, but the preceding "
                f"images have {values.shape[2:]}. Set data.resize_pixels."
            )
        if len(pixels) > values.shape[1]:  # the first color image after grayscale images
            values = values.repeat(3, axis=1)
        values[index] = pixels
    return values, max_value
