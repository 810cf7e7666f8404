"""What the loader gives a step."""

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

    size: tuple[int, int]
    """Height and width."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def chunks(self, spans: Sequence[slice], is_last_use: bool = False, pinned: bool = False) -> Iterator[Tensor]:
        """The images in each of these ascending spans. After their last use, their room goes to the next batch."""

    def whole(self) -> Tensor:
        """All the images."""
        (images,) = self.chunks([slice(0, len(self))])
        return images


class HeldPixels(Pixels):
    """Images that are in one tensor."""

    def __init__(self, images: Tensor) -> None:
        self._images, self.size = images, (images.shape[1], images.shape[2])

    def __len__(self) -> int:
        return len(self._images)

    def chunks(self, spans: Sequence[slice], is_last_use: bool = False, pinned: bool = False) -> Iterator[Tensor]:
        for span in spans:
            images = self._images[span]
            if pinned:  # as the loader does it, so that a timing with these images holds for a run
                chunk = torch.empty(images.shape, dtype=images.dtype, pin_memory=True)
                chunk.numpy()[:] = images.numpy()
            yield chunk if pinned else images


@dataclass(frozen=True)
class Negatives:
    """The wrong captions that come with a local batch's pairs."""

    tokens: Tensor
    caption_ids: Tensor
    owners: Tensor
    """The row of the pair that each came with."""

    @classmethod
    def of(cls, pieces: Sequence[Piece]) -> "Negatives | None":
        """Join what the workers have read, if they have read any."""
        ids = [caption_id for piece in pieces for caption_id in piece.negative_ids]
        if not ids:
            return None
        counts = torch.tensor([count for piece in pieces for count in piece.negative_counts])
        tokens = torch.from_numpy(np.concatenate([piece.negative_tokens for piece in pieces]))
        return cls(tokens, torch.tensor(ids), torch.repeat_interleave(counts))


@dataclass
class Batch:
    """One rank's local batch. `Piece` explains the fields. The pixels last until the next batch is asked for."""

    pixels: Pixels
    tokens: Tensor
    sample_ids: Tensor
    image_ids: Tensor
    caption_ids: Tensor
    caption_numbers: Tensor
    label_ids: Tensor
    checksums: Tensor
    captions: list[str] = field(default_factory=list)
    bad: list[dict[str, str]] = field(default_factory=list)
    truncated: int = 0
    negatives: Negatives | None = None
    skipped_copies: int = 0
    thumbnails: list[np.ndarray] = field(default_factory=list)
    rows: list[Any] = field(default_factory=list)

    @property
    def caption_count(self) -> int:
        """With the hard negatives."""
        return len(self.tokens) + (len(self.negatives.tokens) if self.negatives else 0)

    @property
    def meaning_ids(self) -> Tensor:
        """Equal for pairs whose captions say the same: they have one class, or are equal."""
        return self.label_ids.where(self.label_ids != 0, self.caption_ids)

    @classmethod
    def of(cls, pixels: Pixels, pieces: Sequence[Piece]) -> "Batch":
        """Join what the workers have read."""

        def joined(name: str) -> list:
            return list(itertools.chain.from_iterable(getattr(piece, name) for piece in pieces))

        numbers = ("sample_ids", "image_ids", "caption_ids", "caption_numbers", "label_ids", "checksums")
        return cls(
            pixels,
            tokens=torch.from_numpy(np.concatenate([piece.tokens for piece in pieces])),
            captions=joined("captions"),
            bad=joined("bad"),
            skipped_copies=sum(piece.skipped_copies for piece in pieces),
            thumbnails=joined("thumbnails"),
            rows=joined("rows"),
            truncated=sum(piece.truncated for piece in pieces),
            negatives=Negatives.of(pieces),
            **{name: torch.tensor(joined(name), dtype=torch.long) for name in numbers},
        )

    @classmethod
    def made_up(cls, images: Tensor, tokens: Tensor, extra_captions: float = 0) -> "Batch":
        """A batch that stands in for a real one. Its pairs count as all different."""
        ids, zeros = torch.arange(len(tokens)), torch.zeros(len(tokens), dtype=torch.long)
        owners = torch.arange(round(extra_captions * len(tokens))) % len(tokens)
        return cls(
            HeldPixels(images),
            tokens,
            sample_ids=ids,
            image_ids=ids + 1,
            caption_ids=ids,
            caption_numbers=zeros,
            label_ids=zeros,
            checksums=zeros,
            negatives=Negatives(tokens[owners], owners + len(tokens), owners) if len(owners) else None,
        )
