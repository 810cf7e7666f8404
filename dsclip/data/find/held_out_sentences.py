"""Keeps the sentences that a run is scored on out of its training data, in every language at once.

In a table of sentences, the source sentence takes the place of the image, so `image_digests` hashes that sentence.
A sample's "number" is its index in the whole data set.
"""

import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress

import numpy as np

from dsclip.config import DataConfig
from dsclip.data.find.dataset import Dataset, SourceSpec
from dsclip.data.find.holdout import UNREADABLE, held_out_sources, image_digests, map_sample_ranges, subset
from dsclip.data.part import Part
from dsclip.data.sample import BadSample, Sample
from dsclip.dist.comm import Comm
from dsclip.errors import require
from dsclip.utils.console import notice
from dsclip.utils.seeds import digest
from dsclip.utils.units import pluralize

DEFAULT_FRACTION, MAX_DEFAULT_SENTENCES = 0.1, 1_000
"""How many of each source's sentences are held out, where a run is given nothing to score on."""


def default_held_out_sentences(training: Dataset, config: DataConfig, comm: Comm) -> list[SourceSpec]:
    """Returns some of each source's sentences to score on: those with the lowest digests. Every rank must call it."""
    digests = image_digests(training, config, comm)
    chosen_numbers = []
    for start, end in zip(training.source_starts, training.source_starts[1:], strict=False):
        source_digests = digests[start:end]
        distinct_digests = np.setdiff1d(source_digests, [UNREADABLE])  # sorted
        count = min(MAX_DEFAULT_SENTENCES, int(DEFAULT_FRACTION * len(distinct_digests)))
        is_chosen = np.isin(source_digests, distinct_digests[:count])
        chosen_numbers += (start + np.flatnonzero(is_chosen)).tolist()
    return held_out_sources(training, chosen_numbers)


def _text_digest(text: str) -> int:
    """Returns a digest that ignores letter case and spacing."""
    return digest(unicodedata.normalize("NFC", " ".join(text.casefold().split())).encode())


def _readable_samples(part: Part, indices: range) -> Iterator[Sample]:
    with closing(part):
        for index in indices:
            with suppress(BadSample):
                yield part.read(index)


def _sentences_among_captions(training: Dataset, images: Dataset, config: DataConfig, comm: Comm) -> list[int]:
    """Returns the digests of the source sentences that, as they are or translated, are captions of these images."""

    def caption_digests(part: Part, indices: range, _first_number: int) -> list[int]:
        return [_text_digest(caption) for sample in _readable_samples(part, indices) for caption in sample.captions]

    captions = set(map_sample_ranges(images, caption_digests, config, comm))

    def matching_sentences(part: Part, indices: range, _first_number: int) -> list[int]:
        return [
            digest(sample.image)
            for sample in _readable_samples(part, indices)
            if not captions.isdisjoint(map(_text_digest, [sample.image.decode(), *sample.captions]))
        ]

    return map_sample_ranges(training, matching_sentences, config, comm)


def without_scored_sentences(
    training: Dataset,
    scored_sources: Sequence[SourceSpec],
    held_out_before: Sequence[int] | None,
    config: DataConfig,
    comm: Comm,
) -> tuple[Dataset, list[int]]:
    """Returns the training data without the sentences that are scored, and the digests of those that it took out.

    A sentence is scored if it is in a scored table of sentences, or is a caption of a scored image.

    A resumed run passes the digests that it took out at first as `held_out_before`. Its training data then stays as it
    was, and it may not score any of that. Every rank must call it.
    """
    training_digests = image_digests(training, config, comm)
    training_sentences = np.setdiff1d(training_digests, [UNREADABLE])
    scored_digests: list[int] = []
    if tables := [source for source in scored_sources if not source.has_images]:
        scored_digests += image_digests(Dataset(tables), config, comm).tolist()
    if images := [source for source in scored_sources if source.has_images]:
        scored_digests += _sentences_among_captions(training, Dataset(images), config, comm)
    held_out = np.intersect1d(training_sentences, np.array(scored_digests, np.int64)).tolist()
    if held_out_before is not None:
        trained_count = len(set(held_out) - set(held_out_before))
        require(
            not trained_count,
            f"This run has trained on {pluralize(trained_count, 'sentence')} that it would now be scored on.\n"
            "Give it the --data.val that it began with, or other data, or start again in another --out.",
        )
        held_out = list(held_out_before)

    numbers = np.flatnonzero(np.isin(training_digests, held_out)).tolist()
    if not numbers:
        return training, held_out
    sources = subset(training, numbers, complement=True)
    for whole_source, source in zip(training.sources, sources, strict=True):
        require(
            2 * len(source) >= len(whole_source),
            f"Most of the sentences in {source.location} are given for scores too.\n"
            "Give --data.val other rows. Or leave it out, and some sentences are held out for you.",
        )
    notice(f"Training leaves out {pluralize(len(numbers), 'row')}, whose sentences are scored.")
    return Dataset(sources, training.window, training.cache_bytes), held_out
