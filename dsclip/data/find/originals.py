"""Finds, among many images, those of which a given image is a copy. Only the likely candidates are decoded.

Thumbnails select the candidates, and same_picture.py decides. So a verdict depends on nothing but the two files' bytes.
A "sketch" is a grey 64 x 64 version of an image, which is compared after the thumbnails and before the pixels.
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
"""A preview may come from a reduced decode, so a candidate may lie this far beyond the limit for a copy's thumbnail."""
COARSE_SIDE = 4
"""The first comparison is between "coarse" thumbnails of 4 x 4 pixels, which takes one matrix product."""
MAX_REJECTED_CANDIDATES = 8
"""Candidates are compared nearest first, until this many have turned out to be other pictures."""
ROWS_PER_PRODUCT = 64
_BLOCK_SIDE = THUMBNAIL_SIDE // COARSE_SIDE
_BLOCK_OF_COLUMN = np.eye(COARSE_SIDE).repeat(_BLOCK_SIDE, axis=0)
_STRIP_TO_BLOCKS = np.kron(_BLOCK_OF_COLUMN, np.eye(3) / _BLOCK_SIDE**2).astype(np.float32)
"""Maps the column sums of four rows of a thumbnail to the mean colours of their blocks. numpy's own mean is slower."""


@dataclass(frozen=True)
class Preview:
    """An image's thumbnail, with the width and height of the decoded image that it was made from."""

    thumbnail: np.ndarray
    size: tuple[int, int]

    @classmethod
    def of(cls, decoded: Image.Image) -> "Preview":
        return cls(same_picture.thumbnail(decoded), decoded.size)

    @classmethod
    def of_file(cls, encoded: bytes) -> "Preview":
        """Returns the preview of an image file. A JPEG is decoded at a reduced size."""
        return cls.of(images.decode(images.open_image(encoded), PREVIEW_SIDE))


def shared_zeros(row_count: int, width: int = 1) -> np.ndarray:
    """Returns a uint8 array of zeros that forked workers share. A page takes memory only once it is used."""
    memory = mmap.mmap(-1, max(1, row_count) * width)  # anonymous, and it cannot be empty
    return np.frombuffer(memory, np.uint8).reshape(-1, width)


def _make_coarse(thumbnails: np.ndarray) -> np.ndarray:
    """Returns the thumbnails averaged down to 4 x 4 pixels and centred on zero, one in each row.

    Averaging can only shorten a distance, so comparing these first misses no candidate.
    """
    strips = thumbnails.reshape(-1, _BLOCK_SIDE, 3 * THUMBNAIL_SIDE).sum(1, dtype=np.uint16)
    return (strips @ _STRIP_TO_BLOCKS).reshape(-1, 3 * COARSE_SIDE**2) - 128


def _coarse_limit(shorter_side: np.ndarray | int) -> np.ndarray:
    """Returns the largest squared distance that a candidate's coarse thumbnail may have."""
    limit_per_value = same_picture.thumbnail_limit(shorter_side) + PREVIEW_SLACK
    return (3 * COARSE_SIDE**2 * limit_per_value**2).astype(np.float32)


_cached_coarse_limit = functools.lru_cache(1024)(_coarse_limit)


class CopyFinder:
    """Holds the thumbnails of some of a data set's images, and finds those of which another image is a copy.

    Create it before any workers are forked, so that they share the sketches that it makes on demand.
    """

    def __init__(
        self, dataset: Dataset, numbers: np.ndarray, digests: np.ndarray, sizes: np.ndarray, thumbnails: np.ndarray
    ) -> None:
        """The arrays have a row for each image: its sample's number, the digest of its bytes, and its `Preview`."""
        self.dataset, self.numbers = dataset, numbers
        self._digests, self._image_sizes, self._thumbnails = digests, sizes, thumbnails
        self._digest_set = set(digests.tolist())
        self._shorter_sides = sizes.min(1)
        self._coarse_thumbnails = _make_coarse(thumbnails)
        self._squared_norms = np.square(self._coarse_thumbnails).sum(1)
        self._coarse_limits = _coarse_limit(self._shorter_sides)
        self._sketches = shared_zeros(len(numbers), SKETCH_SIDE**2)
        self._has_sketch = shared_zeros(len(numbers))[:, 0]

    def find_originals(
        self, encoded: bytes, preview: Preview | None = None, image_digest: int | None = None
    ) -> Iterator[int]:
        """Yields the digests of the images of which this image file is a copy.

        A caller that already has the file's `preview` or `image_digest` may pass them, to save computing them again.
        """
        image_digest = digest(encoded) if image_digest is None else image_digest
        if image_digest in self._digest_set:
            yield image_digest
        preview = preview or Preview.of_file(encoded)
        (coarse,) = _make_coarse(preview.thumbnail)
        # |a - b|^2 = |a|^2 - 2 a.b + |b|^2, which needs only one matrix product.
        squared_distances = self._squared_norms - self._coarse_thumbnails @ (2 * coarse) + coarse @ coarse
        candidates = self._candidate_rows(preview, squared_distances)
        candidates = candidates[self._digests[candidates] != image_digest]
        if len(candidates):
            yield from self._confirm_candidates(Picture.of(encoded), candidates)

    def duplicate_groups(self) -> list[list[int]]:
        """Returns groups of rows that show the same picture. Each group is an image followed by its later copies."""
        is_ungrouped, groups = np.ones(len(self.numbers), bool), []
        for first_row in range(0, len(self.numbers), ROWS_PER_PRODUCT):
            # The squared distances from each of these rows to every row from `first_row` on.
            rows = slice(first_row, first_row + ROWS_PER_PRODUCT)
            twice_products = (2 * self._coarse_thumbnails[rows]) @ self._coarse_thumbnails[first_row:].T
            squared_distances = self._squared_norms[first_row:] - twice_products
            squared_distances += self._squared_norms[rows, None]
            for row, row_distances in enumerate(squared_distances, first_row):
                if not is_ungrouped[row]:
                    continue
                is_ungrouped[row] = False
                preview = Preview(self._thumbnails[row], tuple(self._image_sizes[row]))
                candidates = self._candidate_rows(preview, row_distances, first_row)
                candidates = candidates[is_ungrouped[candidates]]
                if copies := self._copies_among(row, candidates):
                    is_ungrouped[copies] = False
                    groups.append([row, *copies])
        return groups

    def _copies_among(self, row: int, candidates: np.ndarray) -> list[int]:
        """Returns the candidate rows that have the same bytes as `row`, or show the same picture."""
        if not len(candidates):
            return []
        copy_digests = [self._digests[row]]
        with_other_bytes = candidates[self._digests[candidates] != self._digests[row]]
        if len(with_other_bytes):
            copy_digests += self._confirm_candidates(self._read_picture(row), with_other_bytes)
        return candidates[np.isin(self._digests[candidates], copy_digests)].tolist()

    def _candidate_rows(self, preview: Preview, squared_distances: np.ndarray, first_row: int = 0) -> np.ndarray:
        """Returns the rows whose thumbnails are near enough to the preview's for one image to be a copy of the other.

        `squared_distances` are those between the coarse thumbnails, for the rows from `first_row` on.
        """
        shorter_side = min(preview.size)
        coarse_limits = np.maximum(self._coarse_limits[first_row:], _cached_coarse_limit(shorter_side))
        (rows,) = (squared_distances <= coarse_limits).nonzero()
        if not len(rows):
            return rows
        rows += first_row
        is_resized = (self._image_sizes[rows] != preview.size).any(1)
        shorter_sides = np.minimum(self._shorter_sides[rows], shorter_side)
        limits = same_picture.thumbnail_limit(shorter_sides, is_resized) + PREVIEW_SLACK
        distances = same_picture.thumbnail_distances(self._thumbnails[rows], preview.thumbnail)
        return rows[distances <= limits]

    def _confirm_candidates(self, picture: Picture, candidates: np.ndarray) -> Iterator[int]:
        """Yields the digests of the candidate rows that show the same picture.

        Sketches are compared before pixels. Where thousands of images look alike, that rules out nearly all of them,
        and each sketch is made only once.
        """
        for row in candidates[self._has_sketch[candidates] == 0]:
            self._sketches[row] = self._read_picture(row).sketch
            self._has_sketch[row] = 1
        distances = same_picture.sketch_distances(self._sketches[candidates], picture.sketch)
        shorter_sides = np.minimum(self._shorter_sides[candidates], min(picture.image.size))
        is_near = distances <= same_picture.sketch_limit(shorter_sides)
        near_candidates, near_distances = candidates[is_near], distances[is_near]
        nearest_first = near_candidates[near_distances.argsort(kind="stable")]

        rejected_count, compared_digests = 0, set()
        for row in nearest_first:
            if (image_digest := int(self._digests[row])) in compared_digests:
                continue
            compared_digests.add(image_digest)
            if same_picture.is_same_picture(picture, self._read_picture(row)):
                yield image_digest
                continue
            rejected_count += 1
            if rejected_count == MAX_REJECTED_CANDIDATES:
                return

    def _read_picture(self, row: int) -> Picture:
        """Reads and decodes the image in this row."""
        number = int(self.numbers[row])
        try:
            return Picture.of(self.dataset.read(number).image)
        except BadSample as cause:
            fault = describe_fault(self.dataset.fault_record(number, cause))
            raise UserError(f"An image that could be read at the start cannot be read any more. {fault}") from None
