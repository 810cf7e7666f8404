"""Tells whether two image files show the same picture, though one was resized or encoded again.

There are three views of an image, each finer than the one before: a thumbnail, a grey sketch, and the pixels.
The limits are in levels of 255, and were set with scripts/benchmarks/copies.py.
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
"""At half its size, a copy has lost most of its codec's noise, and a changed word still shows."""
EDGE_ALLOWANCE = 0.15
"""Resizing softens or sharpens an edge, so there a copy may also differ by this fraction of the edge's contrast."""
AREA_SCALE, AREA_LIMITS = 8, (10, 14, 14)
"""Over a JPEG's block, a copy keeps its brightness and its two colour differences within these."""
NOISE_SCALE, LASTING_FRACTION, ROUNDING = 4, 0.85, 0.5
"""Noise averages away. Two PNG files of one size differ if this much of their mean difference lasts at a quarter."""


def thumbnail(image: Image.Image) -> np.ndarray:
    """A decoded RGB image at 16 x 16 pixels, whatever its shape, as one row."""
    size = (THUMBNAIL_SIDE, THUMBNAIL_SIDE)
    return np.asarray(image.resize(size, Image.Resampling.BILINEAR, reducing_gap=4)).ravel()


def thumbnail_distances(thumbnails: np.ndarray, other: np.ndarray) -> np.ndarray:
    """The root mean square of each thumbnail's difference from the other one."""
    differences = thumbnails.astype(np.float32) - other
    return np.sqrt(np.einsum("...i,...i->...", differences, differences) / THUMBNAIL_BYTES)


def thumbnail_limit(shorter_side: np.ndarray | int, is_resized: np.ndarray | bool = True) -> np.ndarray:
    """How far a copy's thumbnail may lie. A thumbnail of a small image averages away less of its noise."""
    return np.where(shorter_side < SMALLEST_SIDE, 0, 1.5 + np.where(is_resized, 400, 220) / shorter_side)


def sketch_distances(sketches: np.ndarray, other: np.ndarray) -> np.ndarray:
    """The largest difference of each sketch from the other one."""
    return (np.maximum(sketches, other) - np.minimum(sketches, other)).max(-1)


def sketch_limit(shorter_side: np.ndarray | int) -> np.ndarray | float:
    """How far a copy's sketch may lie."""
    return 12 + 3000 / shorter_side


@dataclass(frozen=True)
class Picture:
    """An image, decoded in a way that depends on nothing but its bytes."""

    image: Image.Image
    is_png: bool

    @classmethod
    def of(cls, encoded: bytes) -> "Picture":
        """Raises `BadSample` if the bytes do not decode."""
        opened = images.open_image(encoded)
        is_png = opened.format == "PNG" and opened.mode != "P"  # a palette may have lost colours
        return cls(images.decode(opened, COMPARED_SIDE), is_png)

    @cached_property
    def sketch(self) -> np.ndarray:
        """Its brightness at 64 x 64 pixels, as one row."""
        grey = self.image.convert("L")
        return np.asarray(grey.resize((SKETCH_SIDE, SKETCH_SIDE), Image.Resampling.BILINEAR)).ravel()

    def pixels(self, mode: str, size: np.ndarray) -> np.ndarray:
        """Its values in one of Pillow's modes, at about this width and height."""
        width, height = np.maximum(1, size.round()).astype(int).tolist()
        return np.asarray(self.image.convert(mode).resize((width, height), Image.Resampling.BILINEAR), np.int16)


def _local_contrast(values: np.ndarray) -> np.ndarray:
    """For each pixel, the range of the 3 x 3 pixels around it."""
    padded = np.pad(values, 1, "edge")
    height, width = values.shape
    shifted = np.stack([padded[down : down + height, right : right + width] for down in range(3) for right in range(3)])
    return np.ptp(shifted, axis=0)


def is_same_picture(first: Picture, second: Picture) -> bool:
    """Whether the two differ by no more than resizing and encoding explain, anywhere in the picture."""
    size = np.minimum(first.image.size, second.image.size)
    is_resized = first.image.size != second.image.size
    if is_resized and size.min() < SMALLEST_SIDE:
        return False
    if sketch_distances(first.sketch, second.sketch) > sketch_limit(size.min()):
        return False
    size_compared = size * min(1, COMPARED_SIDE / size.max())

    one, other = (picture.pixels("L", size_compared / DETAIL_SCALE) for picture in (first, second))
    if (abs(one - other) > DETAIL_LIMIT + EDGE_ALLOWANCE * _local_contrast(one + other) / 2).any():
        return False

    one, other = (picture.pixels("YCbCr", size_compared / AREA_SCALE) for picture in (first, second))
    if (abs(one - other) > AREA_LIMITS).any():
        return False

    if first.is_png and second.is_png and not is_resized:  # so neither file's own encoding explains a difference
        fine, averaged = (
            abs(first.pixels("RGB", each) - second.pixels("RGB", each)).mean()
            for each in (size_compared, size_compared / NOISE_SCALE)
        )
        if averaged > max(ROUNDING, LASTING_FRACTION * fine):
            return False

    distance = thumbnail_distances(thumbnail(first.image), thumbnail(second.image))
    return bool(distance <= thumbnail_limit(size.min(), is_resized))
