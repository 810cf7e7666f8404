"""Sizes the loader's buffer of decoded images. An image that does not fit is decoded again, to the same pixels.

A local batch is cut into pieces, each of which is one task for a worker. The buffer is divided into blocks, each of
which holds the pixels of one piece. A pass is one run of the batch's images through the image encoder.
"""

import math
from dataclasses import dataclass, replace

MAX_PIECE_SIZE = 64
MIN_STREAMED_IMAGES = 1024
"""Room for at least this many images that are decoded again keeps the workers busy while a large chunk computes."""
PRELOADED_FRACTION = 0.4
"""The fraction of the next batch to load before the last pass, which takes most of a step, begins to free blocks."""
SCAN_COST = 0.5
"""The cost of decoding an image only to learn whether it is bad, relative to decoding and resizing it."""


@dataclass(frozen=True)
class BufferPlan:
    """The sizes of a loader's buffer."""

    row_count: int
    """The number of samples in the local batch."""
    piece_size: int
    """The number of samples in a piece."""
    kept_pieces: int
    """How many of a batch's pieces stay in the buffer from when they are loaded until their last use."""
    preloaded_pieces: int
    """How many of the next batch's pieces are loaded before any of this batch's blocks is freed."""
    streamed_pieces: int
    """How many blocks are set aside for the pieces that are not kept, and so are decoded again for each pass."""

    @classmethod
    def for_capacity(cls, image_capacity: float, row_count: int, workers: int) -> "BufferPlan":
        """Returns the best plan for a buffer of this many images, or the smallest workable plan if that is larger."""
        piece_size = min(MAX_PIECE_SIZE, math.ceil(row_count / max(1, workers)))
        piece_count = math.ceil(row_count / piece_size)
        if workers:
            blocks_in_flight = 2 * workers + 1  # two for each worker, and the one that is being read
            streamed_pieces = min(piece_count, max(blocks_in_flight, MIN_STREAMED_IMAGES // piece_size))
            min_preloaded = streamed_pieces
            max_preloaded = max(min_preloaded, math.ceil(PRELOADED_FRACTION * piece_count))
        else:
            streamed_pieces, min_preloaded, max_preloaded = 1, 0, 0
        most_useful_blocks = 3 * piece_count  # a whole batch each kept, preloaded and streamed
        usable_blocks = int(min(image_capacity / piece_size, most_useful_blocks))
        spare_blocks = usable_blocks - streamed_pieces
        # The spare blocks go first to the least preloading, then to keeping pieces, and then to more preloading.
        kept_pieces = max(0, min(piece_count, spare_blocks - min_preloaded))
        preloaded_pieces = max(min_preloaded, min(max_preloaded, spare_blocks - kept_pieces))
        return cls(row_count, piece_size, kept_pieces, preloaded_pieces, streamed_pieces)

    @classmethod
    def for_whole_batches(cls, row_count: int, workers: int) -> "BufferPlan":
        """Returns a plan that holds all of this batch and, with workers, all of the next. It suits small batches."""
        unlimited = cls.for_capacity(math.inf, row_count, workers)
        whole_batch = unlimited.piece_count
        preloaded_pieces = whole_batch if workers else 0
        return replace(unlimited, kept_pieces=whole_batch, preloaded_pieces=preloaded_pieces, streamed_pieces=1)

    @classmethod
    def without_pixels(cls, row_count: int, workers: int) -> "BufferPlan":
        """Returns a plan that keeps no pixels, for batches whose images no tower will ask for."""
        return replace(cls.for_whole_batches(row_count, workers), kept_pieces=0)

    @property
    def piece_count(self) -> int:
        """The number of pieces in the local batch."""
        return math.ceil(self.row_count / self.piece_size)

    def keeps(self, index: int) -> bool:
        """Returns whether the piece with this index is kept. Kept pieces are spread evenly, to even out the work."""
        return self._kept_before(index + 1) > self._kept_before(index)

    def _kept_before(self, index: int) -> int:
        """Returns how many of a batch's first `index` pieces are kept."""
        return index * self.kept_pieces // self.piece_count

    @property
    def block_count(self) -> int:
        """How many pieces the buffer holds."""
        return self.streamed_pieces + self.kept_pieces + self._kept_before(self.preloaded_pieces)

    @property
    def image_count(self) -> int:
        """How many images the buffer holds."""
        return self.block_count * self.piece_size

    @property
    def kept_fraction(self) -> float:
        return self.kept_pieces / self.piece_count

    def decodes_per_image(self, passes: int) -> float:
        """Returns how often an image is decoded on average, if it goes through its tower `passes` times in a step."""
        # A kept image is decoded once. Any other is decoded to see whether it is bad, and then for each pass.
        return self.kept_fraction + (1 - self.kept_fraction) * (SCAN_COST + passes)
