"""What a loader worker does with a run of positions: read, decode, tokenise."""

import functools
import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from PIL import Image

from dsclip.config import TrainConfig
from dsclip.data.find.dataset import Dataset
from dsclip.data.find.originals import Preview
from dsclip.data.images import open_image
from dsclip.data.load.copy_filter import CopyFilter
from dsclip.data.load.prefetch import Prefetcher
from dsclip.data.same_picture import SMALLEST_SIDE, thumbnail
from dsclip.data.sample import BadSample, Sample, describe_fault
from dsclip.data.transform import Transform
from dsclip.errors import UserError
from dsclip.storage.embedding_store import UNREADABLE, EmbeddingStore
from dsclip.utils.seeds import derive_seed, digest

MAX_SUBSTITUTES = 200
SCORE_ON_OTHERS = "Score on other images, or hold some out with --data.val_fraction."


@dataclass
class Piece:
    """All but the pixels, which go straight into the batch's shared memory."""

    captions: list[str] = field(default_factory=list)
    sample_ids: list[int] = field(default_factory=list)
    """One for each caption."""
    image_ids: list[int] = field(default_factory=list)
    """One for each caption: the digest of its image's bytes."""
    caption_ids: list[int] = field(default_factory=list)
    """Equal for captions with equal tokens."""
    caption_numbers: list[int] = field(default_factory=list)
    """Which of its sample's captions each one is."""
    label_ids: list[int] = field(default_factory=list)
    """Equal for samples of one class, and 0 for a sample that has none."""
    checksums: list[int] = field(default_factory=list)
    """One for each position."""
    tokens: np.ndarray = field(default_factory=lambda: np.empty(0))
    bad: list[dict[str, str]] = field(default_factory=list)
    skipped_copies: int = 0
    """The positions whose own sample was a copy of a scored image."""
    thumbnails: list[np.ndarray] = field(default_factory=list)
    """If they are asked for, one for each sample that can be read."""
    rows: list[Any] = field(default_factory=list)
    """What an index keeps of each position."""
    truncated: int = 0
    negatives: list[str] = field(default_factory=list)
    negative_counts: list[int] = field(default_factory=list)
    """How many of the negatives are each position's."""
    negative_ids: list[int] = field(default_factory=list)
    """As `caption_ids`."""
    negative_tokens: np.ndarray = field(default_factory=lambda: np.empty(0))


def tokenize(tokenizer: Any, captions: list[str]) -> tuple[np.ndarray, int]:
    """The tokens, and how many captions were too long for the context."""
    with_empty = tokenizer(["", *captions]).numpy()
    padding, tokens = int(with_empty[0, -1]), with_empty[1:]
    # Where the end token is also the padding, as in transformers' CLIP, the position before it tells.
    telling = -2 if getattr(tokenizer, "eot_token_id", None) == padding and tokens.shape[1] > 1 else -1
    filling = [caption for caption, last in zip(captions, tokens[:, telling], strict=True) if last != padding]
    if not filling:
        return tokens, 0
    # A caption that fills the context was cut if it also fills a longer one.
    one_longer = tokenizer(filling, context_length=tokens.shape[1] + 1)
    return tokens, int((one_longer[:, telling] != padding).sum())


@dataclass
class TrainingReader:
    """Samples in training's order, each with one caption and one crop.

    A substitute takes the place of a bad sample, and of a copy of a scored image.
    """

    dataset: Dataset
    transform: Transform
    tokenizer: Any
    seed: int
    augment: bool
    copies: CopyFilter | None = None
    stores: Sequence[EmbeddingStore] = ()
    """The step takes embeddings from these, so each sample must be what it was when they were made."""
    max_negatives: int = 0
    size_at: Callable[[int], tuple[int, int]] | None = None
    """The height and width of the image at a position, where that is not always the transform's."""

    @classmethod
    def of(cls, config: TrainConfig, dataset: Dataset, preprocess: dict[str, Any], tokenizer: Any) -> "TrainingReader":
        """The reader that the flags ask for, for a model with this preprocessing and tokenizer."""
        data, transform = config.data, Transform.of(preprocess).augmenting(config.data, config.model)
        return cls(dataset, transform, tokenizer, config.seed, data.augment, max_negatives=data.negatives_per_pair)

    def __post_init__(self) -> None:
        self._thumbnails = next((store.thumbnails for store in self.stores if store.thumbnails is not None), None)
        self._order = self.dataset.order(self.seed)
        self._prefetcher = Prefetcher(self.dataset, self._order)
        self._resized = functools.cache(lambda height, width: replace(self.transform, height=height, width=width))

    def transform_at(self, position: int) -> Transform:
        """What makes the pixels at this position."""
        return self._resized(*self.size_at(position)) if self.size_at else self.transform

    def __call__(self, positions: range, pixels: np.ndarray | None) -> Piece:
        """Read the samples at these positions of the run. Their pixels go into `pixels`, if that is given."""
        self._prefetcher.advance(positions.start)
        piece = Piece()
        for row, position in enumerate(positions):
            self._fill(position, None if pixels is None else pixels[row], piece)
        piece.tokens, piece.truncated = tokenize(self.tokenizer, piece.captions)
        piece.caption_ids = [digest(row.tobytes()) for row in piece.tokens]
        piece.negative_tokens = self.tokenizer(piece.negatives).numpy() if piece.negatives else piece.tokens[:0]
        piece.negative_ids = [digest(row.tobytes()) for row in piece.negative_tokens]
        return piece

    def _rng(self, position: int) -> random.Random:
        return random.Random(derive_seed(self.seed, "sample", position))

    def _fill(self, position: int, pixels: np.ndarray | None, piece: Piece) -> None:
        """Add the position's own sample or else its first usable substitute. Only its own is counted if it fails."""
        transform, first_fault = self.transform_at(position), None
        for attempt, number in enumerate(self._candidates(position)):
            rng = self._rng(position)
            try:
                usable = self._read(number, transform, rng, pixels)
            except BadSample as cause:
                fault = self.dataset.fault(number, cause)
                first_fault = first_fault or fault
                piece.bad += [] if attempt else [fault]
                continue
            if usable:
                self._add(number, *usable, rng, piece)
                return
            piece.skipped_copies += not attempt
        if first_fault:
            raise UserError(f"Hardly any sample can be read. {describe_fault(first_fault)}")
        raise UserError(f"Nearly every training sample is a copy of an image that is scored. {SCORE_ON_OTHERS}")

    def _candidates(self, position: int) -> Iterator[int]:
        """The position's sample and its substitutes. The last are from anywhere, in case a window has only copies."""
        yield from itertools.islice(self._order.candidates(position), MAX_SUBSTITUTES)
        for attempt in range(MAX_SUBSTITUTES if self.copies else 0):
            yield derive_seed(self.seed, "distant substitute", position, attempt) % len(self.dataset)

    def _read(
        self, number: int, transform: Transform, rng: random.Random, pixels: np.ndarray | None
    ) -> tuple[Sample, int] | None:
        """A sample and its image's digest, with its pixels put into `pixels`. None for a copy of a scored image."""
        is_copy = self.copies.verdict(number) if self.copies else False
        if is_copy:
            return None
        sample = self.dataset.read(number)
        image_digest = digest(sample.image)
        is_stored = not self.augment and any(store.has_image(number) for store in self.stores)
        decoded = None
        if pixels is not None or not is_stored:
            decoded = transform.decode(sample.image, rng if self.augment else None)
        if self.copies and is_copy is None:
            preview = self._preview(number, sample, decoded[0] if decoded else None)
            if self.copies.judge(number, sample.image, preview, image_digest):
                return None
        if decoded and pixels is not None:
            pixels[:] = transform.apply(*decoded)
        return sample, image_digest

    def _preview(self, number: int, sample: Sample, decoded: Image.Image | None) -> Preview:
        """From what is at hand, so that an image is decoded for this alone only if nothing is."""
        if decoded and min(decoded.size) >= SMALLEST_SIDE:  # a JPEG's reduced decode may be smaller
            return Preview.of(decoded)
        if self._thumbnails is not None:
            return Preview(self._thumbnails[number], open_image(sample.image).size)
        return Preview.of_file(sample.image)

    def _add(self, number: int, sample: Sample, image_digest: int, rng: random.Random, piece: Piece) -> None:
        piece.caption_numbers.append(int(rng.random() * len(sample.captions)))
        piece.captions.append(sample.captions[piece.caption_numbers[-1]])
        wrong = [text for text in dict.fromkeys(sample.negatives) if text not in sample.captions]
        piece.negative_counts.append(min(len(wrong), self.max_negatives))
        piece.negatives += rng.sample(wrong, piece.negative_counts[-1])
        piece.sample_ids.append(number)
        piece.image_ids.append(image_digest)
        piece.label_ids.append(digest(sample.label.casefold().encode()) if sample.label else 0)
        piece.checksums.append(sample.checksum())
        for store in self.stores:
            if store.checksums[number] != piece.checksums[-1]:
                raise self._changed(number, f"since its embeddings were stored. Delete {store.folder}")

    def decode_again(self, positions: range, pixels: np.ndarray, numbers: list[int], checksums: list[int]) -> None:
        """Put into `pixels` what the call gave that found these samples at these positions."""
        for row, position in enumerate(positions):
            with suppress(BadSample):
                sample = self.dataset.read(numbers[row])
                if sample.checksum() == checksums[row]:
                    rng = self._rng(position) if self.augment else None
                    pixels[row] = self.transform_at(position)(sample.image, rng)
                    continue
            raise self._changed(numbers[row], "in the middle of a step. Leave the data alone while the run goes on")

    def _changed(self, number: int, when: str) -> UserError:
        return UserError(describe_fault(self.dataset.name(number) | {"cause": f"the sample has changed {when}"}))


@dataclass
class EvaluationReader:
    """Samples in their stored order, with all their captions. A bad one, or one past the end, has none."""

    dataset: Dataset
    transform: Transform
    tokenizer: Any
    store: EmbeddingStore | None = None
    """Where the images' features come from, so that only an image which that lacks is decoded."""
    makes_thumbnails: bool = False

    def transform_at(self, position: int) -> Transform:
        """What makes the pixels at this position."""
        return self.transform

    def __call__(self, positions: range, pixels: np.ndarray | None) -> Piece:
        """Without `pixels`, no image is decoded."""
        piece = Piece()
        for row, number in enumerate(range(positions.start, min(positions.stop, len(self.dataset)))):
            try:
                sample = self.dataset.read(number)
                if pixels is not None or (self.store and not self.store.has_image(number)):
                    decoded = self.transform.decode(sample.image)
                if pixels is not None:
                    pixels[row] = self.transform.apply(*decoded)
                if self.makes_thumbnails:
                    piece.thumbnails.append(thumbnail(decoded[0]))
            except BadSample as cause:
                piece.bad.append(self.dataset.fault(number, cause))
                piece.checksums.append(UNREADABLE)
                continue
            piece.captions += sample.captions
            piece.sample_ids += [number] * len(sample.captions)
            piece.image_ids += [digest(sample.image)] * len(sample.captions)
            piece.checksums.append(sample.checksum())
        piece.tokens, piece.truncated = tokenize(self.tokenizer, piece.captions)
        piece.caption_ids = [digest(row.tobytes()) for row in piece.tokens]
        return piece
