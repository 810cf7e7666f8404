"""The samples that `dsclip check` finds readable but worth a look: near-duplicates, and pairs that fit badly."""

import heapq
import itertools
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dsclip.cli.options import CheckConfig
from dsclip.data.find.dataset import Dataset
from dsclip.data.tools.inspection import MAX_COMPARED_SAMPLES, Findings
from dsclip.embeddings.pair_scores import pair_scores
from dsclip.models.model import Model
from dsclip.utils.console import say
from dsclip.utils.units import pluralize

SHOWN_GROUPS, SHOWN_PER_GROUP = 12, 3


@dataclass
class Suspects:
    """One kind of suspicious sample, as a section of the contact sheet and as records."""

    heading: str
    examples: list[tuple[int, str]]
    """The ids of the samples to draw, each with the text to write below it."""
    rows: list[dict[str, Any]]
    """The records to write as JSON."""


class _ScoredPair(NamedTuple):
    """Pairs sort by their scores."""

    score: float
    sample_id: int
    caption: str


def near_duplicates(dataset: Dataset, findings: Findings) -> tuple[int, Suspects]:
    """Prints the number of near-duplicates, and returns (that number, the groups of images that look alike).

    A near-duplicate looks like an earlier image, and has other bytes.
    """
    groups = findings.lookalike_groups(dataset)
    # Each distinct file of a group but the first is a near-duplicate.
    count = sum(len(np.unique(group["digest"])) - 1 for group in groups)
    sample_ids_by_group = [group["sample_id"].tolist() for group in groups]
    rows = [{"samples": list(map(dataset.source_and_key, sample_ids))} for sample_ids in sample_ids_by_group]
    limit_note = f", among the first {MAX_COMPARED_SAMPLES:,} samples" if len(dataset) > MAX_COMPARED_SAMPLES else ""
    say(
        f"  lookalikes  {pluralize(count, 'more image')} with other bytes{limit_note}; "
        f"{pluralize(len(groups), 'group')} in all"
    )
    examples = [
        (sample_id, f"group {group_number}, of {len(group):,}\n{dataset.source_and_key(sample_id)['key']}")
        for group_number, group in enumerate(groups[:SHOWN_GROUPS], 1)
        for sample_id in _distinct_files_first(group)[:SHOWN_PER_GROUP]
    ]
    return count, Suspects("Duplicates and near-duplicates", examples, rows)


def _distinct_files_first(group: np.ndarray) -> list[int]:
    """Returns the group's sample ids: first one for each distinct file, and then the byte-for-byte copies."""
    _, first_occurrences = np.unique(group["digest"], return_index=True)
    order = [*sorted(first_occurrences), *range(len(group))]
    sample_ids = group["sample_id"][order].tolist()
    return list(dict.fromkeys(sample_ids))  # each id keeps its first place


def worst_pairs(model: Model, dataset: Dataset, config: CheckConfig) -> Suspects:
    """Returns the --worst images with the lowest similarity to one of their captions, each with that caption."""
    lowest: list[_ScoredPair] = []
    for batch, scores in pair_scores(model, dataset, config.chunk, config.precision, config.data.workers):
        pairs = map(_ScoredPair._make, zip(scores.tolist(), batch.sample_ids.tolist(), batch.captions, strict=True))
        pairs_by_image = itertools.groupby(pairs, key=lambda pair: pair.sample_id)
        lowest_per_image = [min(image_pairs) for _, image_pairs in pairs_by_image]
        lowest = heapq.nsmallest(config.worst, lowest + lowest_per_image)
    rows = [dataset.source_and_key(pair.sample_id) | {"caption": pair.caption, "score": pair.score} for pair in lowest]
    say(f"  worst fit   {lowest[0].score:.3f}, of {rows[0]['key']} to {lowest[0].caption[:60]!r}")
    examples = [
        (pair.sample_id, f"{pair.score:.3f}  {row['key']}\n{pair.caption}")
        for pair, row in zip(lowest, rows, strict=True)
    ]
    return Suspects(f"The pairs that fit worst, by {model.name}", examples, rows)
