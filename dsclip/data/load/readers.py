"""The readers that a loader's workers run. Each reads, decodes and tokenizes the samples at a range of positions."""

import functools
import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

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
from dsclip.data.short_captions import shorten
from dsclip.data.transform import Transform
from dsclip.data.truncation import tokenize
from dsclip.errors import UserError
from dsclip.storage.embedding_store import UNREADABLE, EmbeddingStore
from dsclip.utils.seeds import derive_seed, digest

MAX_SUBSTITUTES = 200
SCORE_ON_OTHERS = "Score on other images, or hold some out with --data.val_fraction."


@dataclass
class Piece:
    """What a worker returns for a range of positions. The pixels are not here: they go straight into shared memory."""

    captions: list[str] = field(default_factory=list)
    sample_ids: list[int] = field(default_factory=list)
    """For each caption, the number of its sample in the data set."""
    image_ids: list[int] = field(default_factory=list)
    """For each caption, the digest of its image's bytes."""
    caption_ids: list[int] = field(default_factory=list)
    """For each caption, a digest of its tokens."""
    caption_numbers: list[int] = field(default_factory=list)
    """For each caption, its index among its sample's captions."""
    label_ids: list[int] = field(default_factory=list)
    """For each sample, a digest of its class name, or 0 if it has no class."""
    checksums: list[int] = field(default_factory=list)
    """For each position, its sample's checksum."""
    tokens: np.ndarray = field(default_factory=lambda: np.empty(0))
    bad_samples: list[dict[str, str]] = field(default_factory=list)
    """A row for bad_samples.jsonl for each position whose own sample was bad."""
    skipped_copies: int = 0
    """The number of positions whose own sample was a copy of a scored image."""
    thumbnails: list[np.ndarray] = field(default_factory=list)
    """A thumbnail for each readable sample, if the reader is asked to make them."""
    index_entries: list[Any] = field(default_factory=list)
    """For each position, its entry in a search index. Only the index's reader fills this."""
    truncated: int = 0
    """The number of captions and hard negatives that were too long for the context."""
    negatives: list[str] = field(default_factory=list)
    """The hard negative captions of all the positions."""
    negative_counts: list[int] = field(default_factory=list)
    """For each position, how many of the negatives belong to it."""
    negative_ids: list[int] = field(default_factory=list)
    """For each negative, a digest of its tokens."""
    negative_tokens: np.ndarray = field(default_factory=lambda: np.empty(0))


class FirstRead(NamedTuple):
    """Which samples a piece held when it was first read, so that the same images can be decoded again."""

    sample_numbers: list[int]
    checksums: list[int]


def _caption_ids(tokens: np.ndarray) -> list[int]:
    return [digest(row.tobytes()) for row in tokens]


@dataclass
class TrainingReader:
    """Reads samples in the training order, choosing one caption and one crop for each.

    A bad sample, or a copy of a scored image, is replaced by a substitute.
    """

    dataset: Dataset
    transform: Transform
    tokenizer: Any
    seed: int
    augment: bool
    copies: CopyFilter | None = None
    stores: Sequence[EmbeddingStore] = ()
    """The stores that the step takes embeddings from. Each sample must be unchanged since they were filled."""
    max_negatives: int = 0
    size_at: Callable[[int], tuple[int, int]] | None = None
    """Returns the height and width of the image at a position, for runs in which the size varies."""
    short_captions: float = 0.0
    """The fraction of captions to shorten."""

    @classmethod
    def of(cls, config: TrainConfig, dataset: Dataset, preprocess: dict[str, Any], tokenizer: Any) -> "TrainingReader":
        """Returns the reader that the flags ask for, for a model with this preprocessing and tokenizer."""
        data = config.data
        transform = Transform.of(preprocess).with_augmentation(data, config.model)
        return cls(
            dataset,
            transform,
            tokenizer,
            config.seed,
            data.augment,
            max_negatives=data.negatives_per_pair,
            short_captions=data.short_captions,
        )

    def __post_init__(self) -> None:
        self._thumbnails = next((store.thumbnails for store in self.stores if store.thumbnails is not None), None)
        self._order = self.dataset.order(self.seed)
        self._prefetcher = Prefetcher(self.dataset, self._order)
        self._resized = functools.cache(lambda height, width: replace(self.transform, height=height, width=width))

    def transform_at(self, position: int) -> Transform:
        """Returns the transform for the image at this position."""
        return self._resized(*self.size_at(position)) if self.size_at else self.transform

    def __call__(self, positions: range, pixels: np.ndarray | None) -> Piece:
        """Reads the samples at these positions of the run, and writes their images to `pixels` if that is given."""
        self._prefetcher.advance(positions.start)
        piece = Piece()
        for row, position in enumerate(positions):
            self._read_position(position, None if pixels is None else pixels[row], piece)
        piece.tokens, piece.truncated = tokenize(self.tokenizer, piece.captions)
        piece.caption_ids = _caption_ids(piece.tokens)
        piece.negative_tokens = piece.tokens[:0]
        if piece.negatives:
            piece.negative_tokens, truncated_negatives = tokenize(self.tokenizer, piece.negatives)
            piece.truncated += truncated_negatives
        piece.negative_ids = _caption_ids(piece.negative_tokens)
        return piece

    def _rng(self, position: int) -> random.Random:
        return random.Random(derive_seed(self.seed, "sample", position))

    def _read_position(self, position: int, pixels: np.ndarray | None, piece: Piece) -> None:
        """Adds the position's own sample to the piece or, if that is bad or a copy, the first usable substitute.

        Only the position's own sample is counted as bad or skipped. A substitute that fails is not.
        """
        transform, first_fault = self.transform_at(position), None
        for attempt, number in enumerate(self._candidates(position)):
            is_substitute = attempt > 0
            rng = self._rng(position)
            try:
                usable = self._read_unless_copy(number, transform, rng, pixels)
            except BadSample as cause:
                fault = self.dataset.fault_record(number, cause)
                first_fault = first_fault or fault
                if not is_substitute:
                    piece.bad_samples.append(fault)
                continue
            if usable:
                sample, image_digest = usable
                self._add_to_piece(number, sample, image_digest, rng, piece)
                return
            if not is_substitute:
                piece.skipped_copies += 1
        if first_fault:
            raise UserError(f"Hardly any sample can be read. {describe_fault(first_fault)}")
        raise UserError(f"Nearly every training sample is a copy of an image that is scored. {SCORE_ON_OTHERS}")

    def _candidates(self, position: int) -> Iterator[int]:
        """Yields the number of the position's sample, and then of its substitutes.

        The last substitutes come from anywhere in the data set, in case a whole window holds nothing but copies.
        """
        yield from itertools.islice(self._order.candidates(position), MAX_SUBSTITUTES)
        if self.copies:
            for attempt in range(MAX_SUBSTITUTES):
                yield derive_seed(self.seed, "distant substitute", position, attempt) % len(self.dataset)

    def _read_unless_copy(
        self, number: int, transform: Transform, rng: random.Random, pixels: np.ndarray | None
    ) -> tuple[Sample, int] | None:
        """Returns a sample and its image's digest, and writes its image to `pixels` if that is given.

        Returns None for a copy of a scored image, and raises `BadSample` for a bad sample.
        """
        is_copy = self.copies.cached_verdict(number) if self.copies else False
        if is_copy:
            return None
        sample = self.dataset.read(number)
        image_digest = digest(sample.image)
        if not self.dataset.has_images:
            return sample, image_digest
        is_stored = not self.augment and any(store.has_image(number) for store in self.stores)
        image = None
        if pixels is not None or not is_stored:  # even where no pixels are wanted, decoding shows whether it is bad
            image, choices = transform.decode(sample.image, rng if self.augment else None)
        if self.copies and is_copy is None:
            preview = self._preview(number, sample, image)
            if self.copies.check(number, sample.image, preview, image_digest):
                return None
        if image is not None and pixels is not None:
            pixels[:] = transform.apply(image, choices)
        return sample, image_digest

    def _preview(self, number: int, sample: Sample, decoded: Image.Image | None) -> Preview:
        """Returns the image's preview. To save a decode, it uses `decoded` or a stored thumbnail where it can."""
        if decoded and min(decoded.size) >= SMALLEST_SIDE:  # a JPEG's reduced decode may be smaller
            return Preview.of(decoded)
        if self._thumbnails is not None:
            return Preview(self._thumbnails[number], open_image(sample.image).size)
        return Preview.of_file(sample.image)

    def _add_to_piece(self, number: int, sample: Sample, image_digest: int, rng: random.Random, piece: Piece) -> None:
        """Draws the sample's caption and hard negatives, and appends them to the piece with the sample's ids."""
        caption_number = int(rng.random() * len(sample.captions))
        piece.caption_numbers.append(caption_number)
        caption = sample.captions[caption_number]
        if self.short_captions and rng.random() < self.short_captions:
            caption = shorten(caption, rng)
        piece.captions.append(caption)
        negatives = [text for text in dict.fromkeys(sample.negatives) if text not in sample.captions]
        if caption not in sample.captions:
            negatives = []  # they are wrong versions of the whole caption, which its length alone would tell apart
        negative_count = min(len(negatives), self.max_negatives)
        piece.negative_counts.append(negative_count)
        piece.negatives += rng.sample(negatives, negative_count)
        piece.sample_ids.append(number)
        piece.image_ids.append(image_digest)
        piece.label_ids.append(digest(sample.label.casefold().encode()) if sample.label else 0)
        checksum = sample.checksum()
        piece.checksums.append(checksum)
        for store in self.stores:
            if store.checksums[number] != checksum:
                raise self._changed_sample_error(number, f"since its embeddings were stored. Delete {store.folder}")

    def decode_again(self, positions: range, pixels: np.ndarray, first_read: FirstRead) -> None:
        """Writes to `pixels` the same images as the first read of these positions. Raises if a sample has changed."""
        for row, position in enumerate(positions):
            number = first_read.sample_numbers[row]
            with suppress(BadSample):
                sample = self.dataset.read(number)
                if sample.checksum() == first_read.checksums[row]:
                    rng = self._rng(position) if self.augment else None
                    pixels[row] = self.transform_at(position)(sample.image, rng)
                    continue
            when = "in the middle of a step. Leave the data alone while the run goes on"
            raise self._changed_sample_error(number, when)

    def _changed_sample_error(self, number: int, when: str) -> UserError:
        return UserError(
            describe_fault(self.dataset.source_and_key(number) | {"cause": f"the sample has changed {when}"})
        )


@dataclass
class EvaluationReader:
    """Reads samples in their stored order, without augmentation, and with all their captions.

    A bad sample, or a position past the end of the data set, contributes no captions.
    """

    dataset: Dataset
    transform: Transform
    tokenizer: Any
    store: EmbeddingStore | None = None
    """The store of the images' features, if there is one. An image that it lacks is decoded, to find what is wrong."""
    makes_thumbnails: bool = False

    def transform_at(self, position: int) -> Transform:
        """Returns the transform, which is the same at every position."""
        return self.transform

    def __call__(self, positions: range, pixels: np.ndarray | None) -> Piece:
        """Reads the samples with these numbers, and writes their images to `pixels` if that is given."""
        piece = Piece()
        for row, number in enumerate(range(positions.start, min(positions.stop, len(self.dataset)))):
            try:
                sample = self.dataset.read(number)
                if pixels is not None or (self.store and not self.store.has_image(number)):
                    image, choices = self.transform.decode(sample.image)
                if pixels is not None:
                    pixels[row] = self.transform.apply(image, choices)
                if self.makes_thumbnails:
                    piece.thumbnails.append(thumbnail(image))
            except BadSample as cause:
                piece.bad_samples.append(self.dataset.fault_record(number, cause))
                piece.checksums.append(UNREADABLE)
                continue
            piece.captions += sample.captions
            piece.sample_ids += [number] * len(sample.captions)
            piece.image_ids += [digest(sample.image)] * len(sample.captions)
            piece.checksums.append(sample.checksum())
        piece.tokens, piece.truncated = tokenize(self.tokenizer, piece.captions)
        piece.caption_ids = _caption_ids(piece.tokens)
        return piece
