"""Finds an image's copies: exact ones by an id, and resized or re-encoded ones by a thumbnail of 16 x 16 pixels."""

import numpy as np
from PIL import Image

SIDE, COARSE_SIDE = 16, 4
THUMBNAIL_BYTES = 3 * SIDE**2
# Two thumbnails' distance is the root mean square of their difference, over the contrast of the first. Copies of
# photographs lie within 0.2, and different ones beyond 0.4. Products on one background lie much nearer together.
LEAST_REACH, MOST_REACH = 0.05, 0.3
NEAR_PERCENTILE, OF_NEAR_DISTANCE = 2, 0.3
GAUGED_IMAGES, COMPARED_AT_ONCE = 256, 64
LEAST_CONTRAST = 4
ROUNDING = 0.05
"""More than fp32 loses of a squared distance that is taken from inner products."""


def thumbnail(image: Image.Image) -> np.ndarray:
    """Of a decoded RGB image, whatever its shape."""
    return np.asarray(image.resize((SIDE, SIDE), Image.Resampling.BILINEAR, reducing_gap=4)).ravel()


def _coarse(thumbnails: np.ndarray) -> np.ndarray:
    block = SIDE // COARSE_SIDE
    blocks = thumbnails.reshape(-1, COARSE_SIDE, block, COARSE_SIDE, block, 3)
    return blocks.mean((2, 4), dtype=np.float32).reshape(len(blocks), -1) - 128


def _contrasts(thumbnails: np.ndarray) -> np.ndarray:
    return thumbnails.reshape(len(thumbnails), -1, 3).std(1, dtype=np.float32).mean(1).clip(LEAST_CONTRAST)


def _squared_distances(thumbnails: np.ndarray, other: np.ndarray) -> np.ndarray:
    return np.square(thumbnails.astype(np.float32) - other).mean(1)


def _reach(thumbnails: np.ndarray) -> float:
    """How far a copy may lie from its original: well below what parts these images from each other."""
    some = thumbnails[:: -(-len(thumbnails) // GAUGED_IMAGES)]
    distances = np.stack([np.sqrt(_squared_distances(some, each)) for each in some]) / _contrasts(some)
    if not distances.any():
        return MOST_REACH
    # From a fixed camera, different images lie nearer together than a photograph and its copy.
    least = min(LEAST_REACH, np.median(distances[distances > 0]) / 4)
    near = np.percentile(distances[distances > 2 * least], NEAR_PERCENTILE)
    return float(np.clip(OF_NEAR_DISTANCE * near, least, MOST_REACH))


class Lookalikes:
    """Some images, by their thumbnails, among which to look for the copies of others."""

    def __init__(self, thumbnails: np.ndarray) -> None:
        self._thumbnails, self._coarse = thumbnails, _coarse(thumbnails)
        self._coarse_squares = np.square(self._coarse).sum(1)
        self._limits = np.square(_reach(thumbnails) * _contrasts(thumbnails))

    def groups(self) -> list[list[int]]:
        """The places of those that look alike among themselves. Each group is an image and its later copies."""
        coarse, squares, width = self._coarse, self._coarse_squares, self._coarse.shape[1]
        is_free, groups = np.ones(len(coarse), bool), []
        for first in range(0, len(coarse), COMPARED_AT_ONCE):
            block = slice(first, first + COMPARED_AT_ONCE)
            room = width * (self._limits[block] + ROUNDING) - squares[block]
            may_be_near = squares[first:] - (2 * coarse[block]) @ coarse[first:].T <= room[:, None]
            for place, candidates in enumerate(may_be_near, first):
                if not is_free[place]:
                    continue
                is_free[place] = False
                near = first + np.flatnonzero(candidates & is_free[first:])
                near = near[_squared_distances(self._thumbnails[near], self._thumbnails[place]) <= self._limits[place]]
                is_free[near] = False
                if len(near):
                    groups.append([place, *near.tolist()])
        return groups
