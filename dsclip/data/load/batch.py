"""`Batch`, which the loader gives to a step, with its images and its hard negatives.

A `Piece` is a run of a batch's samples, which one worker has read.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dsclip.data.load.readers import Piece


class Pixels(ABC):
    """A batch's images as uint8: pairs x height x width x RGB."""

    image_size: tuple[int, int]
    """Height and width."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def chunks(self, row_slices: Sequence[slice], is_last_use: bool = False, pinned: bool = False) -> Iterator[Tensor]:
        """Yields the images in each of these ascending slices of rows, in pinned memory if `pinned`.

        With `is_last_use`, the loader may reuse each slice's memory for the next batch once it has been yielded.
        """

    def whole(self) -> Tensor:
        """Returns all the images as one tensor."""
        (images,) = self.chunks([slice(0, len(self))])
        return images


class TensorPixels(Pixels):
    """Images that are already in one tensor, as opposed to the loader's buffer."""

    def __init__(self, images: Tensor) -> None:
        self._images, self.image_size = images, (images.shape[1], images.shape[2])

    def __len__(self) -> int:
        return len(self._images)

    def chunks(self, row_slices: Sequence[slice], is_last_use: bool = False, pinned: bool = False) -> Iterator[Tensor]:
        for rows in row_slices:
            images = self._images[rows]
            if pinned:  # as the loader does it, so that a timing with these images holds for a run
                chunk = torch.empty(images.shape, dtype=images.dtype, pin_memory=True)
                chunk.numpy()[:] = images.numpy()
            yield chunk if pinned else images


@dataclass(frozen=True)
class Negatives:
    """A local batch's hard negatives: wrong captions that come with its pairs."""

    tokens: Tensor
    caption_ids: Tensor
    """For each negative, a digest of its tokens."""
    pair_rows: Tensor
    """For each negative, the batch row of the pair that it came with."""

    @classmethod
    def of(cls, pieces: Sequence[Piece]) -> "Negatives | None":
        """Concatenates the pieces' hard negatives. Returns None if they have none."""
        ids = [caption_id for piece in pieces for caption_id in piece.negative_ids]
        if not ids:
            return None
        counts = torch.tensor([count for piece in pieces for count in piece.negative_counts])
        tokens = torch.from_numpy(np.concatenate([piece.negative_tokens for piece in pieces]))
        return cls(tokens, torch.tensor(ids), torch.repeat_interleave(counts))


@dataclass
class Batch:
    """One rank's local batch. `Piece` documents the fields. The pixels are valid until the next batch is asked for."""

    pixels: Pixels
    tokens: Tensor
    sample_ids: Tensor
    image_ids: Tensor
    caption_ids: Tensor
    caption_numbers: Tensor
    label_ids: Tensor
    checksums: Tensor
    captions: list[str] = field(default_factory=list)
    bad_samples: list[dict[str, str]] = field(default_factory=list)
    truncated: int = 0
    """The number of captions and hard negatives that were too long for the context."""
    negatives: Negatives | None = None
    skipped_copies: int = 0
    thumbnails: list[np.ndarray] = field(default_factory=list)
    index_entries: list[Any] = field(default_factory=list)

    @property
    def caption_count(self) -> int:
        """The number of captions, including the hard negatives."""
        return len(self.tokens) + (len(self.negatives.tokens) if self.negatives else 0)

    @property
    def class_or_caption_ids(self) -> Tensor:
        """Each pair's class id or, if it has no class, its caption's id. Equal ids mean equivalent captions."""
        has_class = self.label_ids != 0
        return self.label_ids.where(has_class, self.caption_ids)

    @classmethod
    def of(cls, pixels: Pixels, pieces: Sequence[Piece]) -> "Batch":
        """Concatenates the pieces that the workers have read into one batch."""

        def concatenate_field(name: str) -> list:
            return list(itertools.chain.from_iterable(getattr(piece, name) for piece in pieces))

        integer_fields = ("sample_ids", "image_ids", "caption_ids", "caption_numbers", "label_ids", "checksums")
        return cls(
            pixels,
            tokens=torch.from_numpy(np.concatenate([piece.tokens for piece in pieces])),
            captions=concatenate_field("captions"),
            bad_samples=concatenate_field("bad_samples"),
            skipped_copies=sum(piece.skipped_copies for piece in pieces),
            thumbnails=concatenate_field("thumbnails"),
            index_entries=concatenate_field("index_entries"),
            truncated=sum(piece.truncated for piece in pieces),
            negatives=Negatives.of(pieces),
            **{name: torch.tensor(concatenate_field(name), dtype=torch.long) for name in integer_fields},
        )

    @classmethod
    def dummy(cls, images: Tensor, tokens: Tensor, negatives_per_pair: float = 0) -> "Batch":
        """Returns a batch of these images and tokens, for timing or rehearsing a step. All its pairs count as distinct.

        `negatives_per_pair` counts hard negatives, and may be a fraction.
        """
        ids, zeros = torch.arange(len(tokens)), torch.zeros(len(tokens), dtype=torch.long)
        negative_count = round(negatives_per_pair * len(tokens))
        pair_rows = torch.arange(negative_count) % len(tokens)
        negatives = Negatives(tokens[pair_rows], caption_ids=pair_rows + len(tokens), pair_rows=pair_rows)
        return cls(
            TensorPixels(images),
            tokens,
            sample_ids=ids,
            image_ids=ids + 1,
            caption_ids=ids,
            caption_numbers=zeros,
            label_ids=zeros,
            checksums=zeros,
            negatives=negatives if negative_count else None,
        )
