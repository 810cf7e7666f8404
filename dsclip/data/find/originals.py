"""Finds an image's originals among many, and decodes only those that may be one.

A thumbnail nominates, and same_picture.py decides. So a verdict depends on nothing but the two files' bytes.
"""

import functools
import mmap
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from PIL import Image

from dsclip.data import images, same_picture
from dsclip.data.find.dataset import Dataset
from dsclip.data.same_picture import SKETCH_SIDE, THUMBNAIL_SIDE, Picture
from dsclip.data.sample import BadSample, describe_fault
from dsclip.errors import UserError
from dsclip.utils.seeds import digest

PREVIEW_SIDE = 128
PREVIEW_SLACK = 1.5
"""A preview may come from a reduced decode, so it nominates a little beyond the limit for a copy's thumbnail."""
COARSE_SIDE = 4
MOST_REFUSED = 8
"""The nominees are compared nearest first, until so many have turned out to be other pictures."""
COMPARED_AT_ONCE = 64
_BLOCK = THUMBNAIL_SIDE // COARSE_SIDE
_STRIP_TO_BLOCKS = np.kron(np.eye(COARSE_SIDE).repeat(_BLOCK, axis=0), np.eye(3) / _BLOCK**2).astype(np.float32)
"""From the column sums of four rows of a thumbnail to the mean colours of their blocks. numpy's own mean is slower."""


@dataclass(frozen=True)
class Preview:
    """An image's thumbnail, with the width and height of what that was made from."""

    thumbnail: np.ndarray
    size: tuple[int, int]

    @classmethod
    def of(cls, decoded: Image.Image) -> "Preview":
        return cls(same_picture.thumbnail(decoded), decoded.size)

    @classmethod
    def of_file(cls, encoded: bytes) -> "Preview":
        """A JPEG is decoded at a reduced size."""
        return cls.of(images.decode(images.open_image(encoded), PREVIEW_SIDE))


def shared_zeros(rows: int, width: int = 1) -> np.ndarray:
    """Bytes that forked workers share. A page takes memory only once it is used."""
    return np.frombuffer(mmap.mmap(-1, max(1, rows) * width), np.uint8).reshape(-1, width)


def _coarse(thumbnails: np.ndarray) -> np.ndarray:
    """Thumbnails at 4 x 4 pixels, around zero. Averaging only shortens a distance, so these miss no nominee."""
    strips = thumbnails.reshape(-1, _BLOCK, 3 * THUMBNAIL_SIDE).sum(1, dtype=np.uint16)
    return (strips @ _STRIP_TO_BLOCKS).reshape(-1, 3 * COARSE_SIDE**2) - 128


def _coarse_limit(shorter_side: np.ndarray | int) -> np.ndarray:
    """For the sum of the squared differences."""
    return (3 * COARSE_SIDE**2 * (same_picture.thumbnail_limit(shorter_side) + PREVIEW_SLACK) ** 2).astype(np.float32)


@functools.lru_cache(1024)
def _one_coarse_limit(shorter_side: int) -> np.ndarray:
    return _coarse_limit(shorter_side)


class Originals:
    """Some of a data set's images, among which to look for those of which another image is a copy.

    Make it before any workers are forked, so that they share the sketches.
    """

    def __init__(
        self, dataset: Dataset, numbers: np.ndarray, digests: np.ndarray, sizes: np.ndarray, thumbnails: np.ndarray
    ) -> None:
        """The arrays have a row for each image: its sample's number, the digest of its bytes, and its `Preview`."""
        self.dataset, self.numbers = dataset, numbers
        self._digests, self._sizes, self._thumbnails = digests, sizes, thumbnails
        self._digest_set = set(digests.tolist())
        self._shorter_sides = sizes.min(1)
        self._coarse = _coarse(thumbnails)
        self._coarse_squares = np.square(self._coarse).sum(1)
        self._coarse_limits = _coarse_limit(self._shorter_sides)
        self._sketches = shared_zeros(len(numbers), SKETCH_SIDE**2)
        self._has_sketch = shared_zeros(len(numbers))[:, 0]

    def of(self, encoded: bytes, preview: Preview | None = None, image_digest: int | None = None) -> Iterator[int]:
        """The digests of the images of which this file is a copy. A caller gives what it has at hand of the file."""
        image_digest = digest(encoded) if image_digest is None else image_digest
        if image_digest in self._digest_set:
            yield image_digest
        preview = preview or Preview.of_file(encoded)
        (coarse,) = _coarse(preview.thumbnail)
        squares = self._coarse_squares - self._coarse @ (2 * coarse) + coarse @ coarse
        nominees = self._nominees(preview, squares)
        nominees = nominees[self._digests[nominees] != image_digest]
        if len(nominees):
            yield from self._digests_confirmed(Picture.of(encoded), nominees)

    def groups(self) -> list[list[int]]:
        """The rows of the images that show one picture. Each group is an image and its later copies."""
        is_free, groups = np.ones(len(self.numbers), bool), []
        for first in range(0, len(self.numbers), COMPARED_AT_ONCE):
            block = slice(first, first + COMPARED_AT_ONCE)
            squares = self._coarse_squares[first:] - (2 * self._coarse[block]) @ self._coarse[first:].T
            squares += self._coarse_squares[block, None]
            for row, own_squares in enumerate(squares, first):
                if not is_free[row]:
                    continue
                is_free[row] = False
                nominees = self._nominees(Preview(self._thumbnails[row], tuple(self._sizes[row])), own_squares, first)
                nominees = nominees[is_free[nominees]]
                same = [self._digests[row]]
                if len(others := nominees[self._digests[nominees] != same[0]]):
                    same += self._digests_confirmed(self._picture(row), others)
                if len(nominees) and len(copies := nominees[np.isin(self._digests[nominees], same)]):
                    is_free[copies] = False
                    groups.append([row, *copies.tolist()])
        return groups

    def _nominees(self, preview: Preview, coarse_squares: np.ndarray, first: int = 0) -> np.ndarray:
        """The rows whose thumbnails are near. `coarse_squares` has the coarse distances of the rows from `first` on."""
        side = min(preview.size)
        (rows,) = (coarse_squares <= np.maximum(self._coarse_limits[first:], _one_coarse_limit(side))).nonzero()
        if not len(rows):
            return rows
        rows += first
        is_resized = (self._sizes[rows] != preview.size).any(1)
        limits = same_picture.thumbnail_limit(np.minimum(self._shorter_sides[rows], side), is_resized) + PREVIEW_SLACK
        return rows[same_picture.thumbnail_distances(self._thumbnails[rows], preview.thumbnail) <= limits]

    def _digests_confirmed(self, picture: Picture, nominees: np.ndarray) -> Iterator[int]:
        """Where thousands look alike, their sketches rule nearly all out, and each of those is made only once."""
        for row in nominees[self._has_sketch[nominees] == 0]:
            self._sketches[row] = self._picture(row).sketch
            self._has_sketch[row] = 1
        distances = same_picture.sketch_distances(self._sketches[nominees], picture.sketch)
        shorter_sides = np.minimum(self._shorter_sides[nominees], min(picture.image.size))
        is_near = distances <= same_picture.sketch_limit(shorter_sides)
        nearest_first = nominees[is_near][distances[is_near].argsort(kind="stable")]

        refused, compared = 0, set()
        for row in nearest_first:
            if (image_digest := int(self._digests[row])) in compared:
                continue
            compared.add(image_digest)
            if same_picture.is_same_picture(picture, self._picture(row)):
                yield image_digest
            elif (refused := refused + 1) == MOST_REFUSED:
                return

    def _picture(self, row: int) -> Picture:
        number = int(self.numbers[row])
        try:
            return Picture.of(self.dataset.read(number).image)
        except BadSample as cause:
            fault = describe_fault(self.dataset.fault(number, cause))
            raise UserError(f"An image that could be read at the start cannot be read any more. {fault}") from None
