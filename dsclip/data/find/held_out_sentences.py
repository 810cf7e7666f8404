"""Keeps the sentences that a run is scored on out of its training data, in every language at once.

In a table of sentences, the source sentence takes the place of the image, so `image_digests` hashes that sentence.
A sample's "number" is its index in the whole data set.
"""

import numpy as np

from dsclip.config import DataConfig
from dsclip.data.find.dataset import Dataset, SourceSpec
from dsclip.data.find.holdout import UNREADABLE, held_out_sources, image_digests, subset
from dsclip.dist.comm import Comm
from dsclip.errors import require
from dsclip.utils.console import notice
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


def without_scored_sentences(training: Dataset, scored: Dataset, config: DataConfig, comm: Comm) -> Dataset:
    """Returns the training data without the rows whose source sentence is scored. Every rank must call it."""
    scored_digests = np.setdiff1d(image_digests(scored, config, comm), [UNREADABLE])
    is_scored = np.isin(image_digests(training, config, comm), scored_digests)
    numbers = np.flatnonzero(is_scored).tolist()
    if not numbers:
        return training
    sources = subset(training, numbers, complement=True)
    for whole_source, source in zip(training.sources, sources, strict=True):
        require(
            2 * len(source) >= len(whole_source),
            f"Most of the sentences in {source.location} are given for scores too.\n"
            "Score on other sentences, or hold some out with --data.val_fraction.",
        )
    notice(f"Training leaves out {pluralize(len(numbers), 'row')}, whose source sentences are scored.")
    return Dataset(sources, training.window, training.cache_bytes)
