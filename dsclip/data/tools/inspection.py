"""Reads and decodes every sample of a data set, for `dsclip check`."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from dsclip.data.find.dataset import Dataset
from dsclip.data.find.originals import PREVIEW_SIDE, Originals, Preview
from dsclip.data.images import decode, open_image
from dsclip.data.same_picture import THUMBNAIL_BYTES
from dsclip.data.sample import BadSample
from dsclip.data.workers import Workers
from dsclip.utils.console import progress_bar
from dsclip.utils.seeds import digest

PIECE = 256
MOST_COMPARED = 100_000
"""Only the first so many samples are searched for near-duplicates, since the work grows with the square."""
_IMAGE = np.dtype([("number", "i8"), ("digest", "i8"), ("shorter_side", "i4"), ("negatives", "i4")])
_CAPTION = np.dtype([("digest", "i8"), ("tokens", "i4")])


@dataclass
class Findings:
    """A row for each readable image and for each of their captions, and the bad samples by their numbers."""

    images: np.ndarray
    captions: np.ndarray
    bad: dict[int, dict[str, str]]
    thumbnails: np.ndarray
    """Those of the first readable images."""
    sizes: np.ndarray
    """The width and the height of each of those."""

    def lookalike_groups(self, dataset: Dataset) -> list[np.ndarray]:
        """The rows of `images` that show one picture, the largest group first."""
        first = self.images[: len(self.thumbnails)]
        groups = Originals(dataset, first["number"], first["digest"], self.sizes, self.thumbnails).groups()
        return [self.images[group] for group in sorted(groups, key=len, reverse=True)]


def token_counts(tokenizer: Any, captions: list[str], context_length: int | None = None) -> np.ndarray:
    """How many tokens each caption has before it is cut to the model's context."""
    with_empty = tokenizer(["", *captions], context_length=context_length).numpy()
    padding, tokens = with_empty[0, -1], with_empty[1:]
    room = tokens.shape[1]
    counts = room - (tokens != padding)[:, ::-1].argmax(1)
    # The second condition ends the search for a caption that has nothing but the padding token.
    (filling,) = ((counts == room) & (tokens != padding).any(1)).nonzero()
    if len(filling):
        counts[filling] = token_counts(tokenizer, [captions[row] for row in filling], 4 * room)
    return counts


def _inspect_piece(dataset: Dataset, numbers: range, tokenizer: Any, side: int) -> Findings:
    images, captions, bad, previews = [], [], {}, []
    for number in numbers:
        try:
            sample = dataset.read(number)
            image = open_image(sample.image)
            shorter_side = min(image.size)
            decoded = decode(image, max(side, PREVIEW_SIDE))
        except BadSample as cause:
            bad[number] = dataset.fault(number, cause)
            continue
        images.append((number, digest(sample.image), shorter_side, len(sample.negatives)))
        captions += sample.captions
        if number < MOST_COMPARED:
            previews.append(Preview.of(decoded))
    digests = (digest(caption.encode()) for caption in captions)
    caption_rows = list(zip(digests, token_counts(tokenizer, captions), strict=True))
    thumbnails = np.array([preview.thumbnail for preview in previews], np.uint8).reshape(-1, THUMBNAIL_BYTES)
    sizes = np.array([preview.size for preview in previews], np.int64).reshape(-1, 2)
    return Findings(np.array(images, _IMAGE), np.array(caption_rows, _CAPTION), bad, thumbnails, sizes)


def inspect(dataset: Dataset, tokenizer: Any, side: int, workers: int) -> Findings:
    """Try every sample, decoding its image at no less than `side` pixels."""
    everything, pieces = range(len(dataset)), []
    dataset.close()  # a database handle must not cross a fork
    with (
        Workers(lambda numbers: _inspect_piece(dataset, numbers, tokenizer, side), workers) as pool,
        progress_bar(len(dataset), "checking", unit="sample") as bar,
    ):
        for piece in pool.map(everything[first : first + PIECE] for first in everything[::PIECE]):
            pieces.append(piece)
            bar.update(len(piece.images) + len(piece.bad))
    return Findings(
        np.concatenate([piece.images for piece in pieces]),
        np.concatenate([piece.captions for piece in pieces]),
        {number: fault for piece in pieces for number, fault in piece.bad.items()},
        np.concatenate([piece.thumbnails for piece in pieces]),
        np.concatenate([piece.sizes for piece in pieces]),
    )
