"""Tells whether two image files show the same picture, though one was resized or encoded again.

Two images are compared at three resolutions, each finer than the one before: as 16 x 16 colour thumbnails, as
64 x 64 grey "sketches", and pixel by pixel. The limits are differences in values from 0 to 255, and were set with
scripts/benchmarks/data/copies.py.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from PIL import Image

from dsclip.data import images

THUMBNAIL_SIDE, SKETCH_SIDE = 16, 64
THUMBNAIL_BYTES = 3 * THUMBNAIL_SIDE**2
SMALLEST_SIDE = 12
"""A smaller image, such as a placeholder of one pixel, would pass for a reduced copy of too many others."""
COMPARED_SIDE = 1024
"""A larger image is reduced to this before its pixels are compared."""
DETAIL_SCALE, DETAIL_LIMIT = 2, 24
"""Brightness is compared at half size. There a copy has lost most of its codec's noise, and a changed word shows."""
EDGE_ALLOWANCE = 0.15
"""Resizing softens or sharpens an edge, so there a copy may also differ by this fraction of the edge's contrast."""
AREA_SCALE, AREA_LIMITS = 8, (10, 14, 14)
"""Averaged over a JPEG's block of 8 x 8 pixels, a copy's Y, Cb and Cr differ by no more than these limits."""
NOISE_SCALE, MAX_REMAINING_FRACTION, ROUNDING_ERROR = 4, 0.85, 0.5
"""Noise averages away. Two PNG files are different pictures if more of their difference remains at a quarter size."""


def thumbnail(image: Image.Image) -> np.ndarray:
    """Returns an RGB image resized to 16 x 16 pixels, whatever its aspect ratio, as a flat array."""
    size = (THUMBNAIL_SIDE, THUMBNAIL_SIDE)
    return np.asarray(image.resize(size, Image.Resampling.BILINEAR, reducing_gap=4)).ravel()


def thumbnail_distances(thumbnails: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Returns the root mean square difference between each of the `thumbnails` and `other`."""
    differences = thumbnails.astype(np.float32) - other
    sums_of_squares = np.einsum("...i,...i->...", differences, differences)
    return np.sqrt(sums_of_squares / THUMBNAIL_BYTES)


def thumbnail_limit(shorter_side: np.ndarray | int, is_resized: np.ndarray | bool = True) -> np.ndarray:
    """Returns the largest thumbnail distance that a copy may have, given the shorter side of the smaller image.

    The limit is higher for a small image, since its thumbnail averages away less noise.
    """
    noise_allowance = np.where(is_resized, 400, 220) / shorter_side
    return np.where(shorter_side < SMALLEST_SIDE, 0, 1.5 + noise_allowance)


def sketch_distances(sketches: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Returns the largest absolute difference between each of the `sketches` and `other`."""
    return (np.maximum(sketches, other) - np.minimum(sketches, other)).max(-1)  # uint8 has no negatives


def sketch_limit(shorter_side: np.ndarray | int) -> np.ndarray | float:
    """Returns the largest sketch distance that a copy may have, given the shorter side of the smaller image."""
    return 12 + 3000 / shorter_side


@dataclass
class Picture:
    """An image, decoded in a way that depends on nothing but its bytes."""

    image: Image.Image
    is_png: bool
    """Whether the file is a PNG without a palette, and so is lossless."""

    @classmethod
    def of(cls, encoded: bytes) -> "Picture":
        """Decodes an image file. Raises `BadSample` if the bytes do not decode."""
        opened = images.open_image(encoded)
        is_png = opened.format == "PNG" and opened.mode != "P"  # a palette may have lost colours
        return cls(images.decode(opened, COMPARED_SIDE), is_png)

    @cached_property
    def sketch(self) -> np.ndarray:
        """The image in grey at 64 x 64 pixels, as a flat array."""
        grey = self.image.convert("L")
        return np.asarray(grey.resize((SKETCH_SIDE, SKETCH_SIDE), Image.Resampling.BILINEAR)).ravel()

    def pixels(self, mode: str, size: np.ndarray) -> np.ndarray:
        """Returns the image's values in one of Pillow's modes, at the width and height that `size` rounds to."""
        width, height = np.maximum(1, size.round()).astype(int).tolist()
        return np.asarray(self.image.convert(mode).resize((width, height), Image.Resampling.BILINEAR), np.int16)


def _local_contrast(values: np.ndarray) -> np.ndarray:
    """Returns, for each pixel, the maximum minus the minimum of the 3 x 3 pixels around it."""
    padded = np.pad(values, 1, "edge")
    height, width = values.shape
    shifted = np.stack([padded[down : down + height, right : right + width] for down in range(3) for right in range(3)])
    return np.ptp(shifted, axis=0)


def _mean_difference(first: Picture, second: Picture, size: np.ndarray) -> float:
    """Returns the mean absolute difference between the two images' RGB values, at this width and height."""
    return abs(first.pixels("RGB", size) - second.pixels("RGB", size)).mean()


def is_same_picture(first: Picture, second: Picture) -> bool:
    """Returns whether the two images differ nowhere by more than resizing and encoding explain."""
    size = np.minimum(first.image.size, second.image.size)
    is_resized = first.image.size != second.image.size
    if is_resized and size.min() < SMALLEST_SIDE:
        return False
    if sketch_distances(first.sketch, second.sketch) > sketch_limit(size.min()):
        return False
    compared_size = size * min(1, COMPARED_SIDE / size.max())

    first_grey, second_grey = (picture.pixels("L", compared_size / DETAIL_SCALE) for picture in (first, second))
    contrast_of_mean_image = _local_contrast(first_grey + second_grey) / 2
    detail_limits = DETAIL_LIMIT + EDGE_ALLOWANCE * contrast_of_mean_image
    if (abs(first_grey - second_grey) > detail_limits).any():
        return False

    first_blocks, second_blocks = (picture.pixels("YCbCr", compared_size / AREA_SCALE) for picture in (first, second))
    if (abs(first_blocks - second_blocks) > AREA_LIMITS).any():
        return False

    if first.is_png and second.is_png and not is_resized:  # so neither file's own encoding explains a difference
        full_difference = _mean_difference(first, second, compared_size)
        reduced_difference = _mean_difference(first, second, compared_size / NOISE_SCALE)
        if reduced_difference > max(ROUNDING_ERROR, MAX_REMAINING_FRACTION * full_difference):
            return False

    distance = thumbnail_distances(thumbnail(first.image), thumbnail(second.image))
    return bool(distance <= thumbnail_limit(size.min(), is_resized))
