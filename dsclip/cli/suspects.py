"""The samples that `dsclip check` finds readable but worth a look: near-duplicates, and pairs that fit badly."""

import heapq
import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np

from dsclip.cli.options import CheckConfig
from dsclip.data.find.dataset import Dataset
from dsclip.data.tools.inspection import MOST_COMPARED, Findings
from dsclip.embeddings.pair_scores import pair_scores
from dsclip.models.model import Model
from dsclip.utils.console import say
from dsclip.utils.units import counted

SHOWN_GROUPS, SHOWN_OF_A_GROUP = 12, 3


@dataclass
class Suspects:
    heading: str
    shown: list[tuple[int, str]]
    """Samples' numbers for the contact sheet, each with what to write below it."""
    rows: list[dict[str, Any]]


def near_duplicates(dataset: Dataset, found: Findings) -> tuple[int, Suspects]:
    """How many images look like an earlier one and have other bytes, and the groups of all that look alike."""
    groups = found.lookalike_groups(dataset)
    count = sum(len(np.unique(group["digest"])) - 1 for group in groups)
    rows = [{"samples": [dataset.name(number) for number in group["number"].tolist()]} for group in groups]
    among = f", among the first {MOST_COMPARED:,} samples" if len(dataset) > MOST_COMPARED else ""
    say(f"  lookalikes  {counted(count, 'more image')} with other bytes{among}; {counted(len(groups), 'group')} in all")
    shown = [
        (number, f"group {place}, of {len(group):,}\n{dataset.name(number)['key']}")
        for place, group in enumerate(groups[:SHOWN_GROUPS], 1)
        for number in _unlike_first(group)[:SHOWN_OF_A_GROUP]
    ]
    return count, Suspects("Duplicates and near-duplicates", shown, rows)


def _unlike_first(group: np.ndarray) -> list[int]:
    """The group's numbers, with one of each file's copies before the others."""
    _, firsts = np.unique(group["digest"], return_index=True)
    return list(dict.fromkeys(group["number"][[*sorted(firsts), *range(len(group))]].tolist()))


def worst_pairs(model: Model, dataset: Dataset, config: CheckConfig) -> Suspects:
    """The images whose caption fits them least, each with its worst one."""
    worst: list[tuple[float, int, str]] = []
    for batch, scores in pair_scores(model, dataset, config.chunk, config.precision, config.data.workers):
        pairs = zip(scores.tolist(), batch.sample_ids.tolist(), batch.captions, strict=True)
        of_each_image = [min(own) for _, own in itertools.groupby(pairs, lambda pair: pair[1])]
        worst = heapq.nsmallest(config.worst, worst + of_each_image)
    rows = [dataset.name(number) | {"caption": caption, "score": score} for score, number, caption in worst]
    least, _, its_caption = worst[0]
    say(f"  worst fit   {least:.3f}, of {rows[0]['key']} to {its_caption[:60]!r}")
    shown = [(pair[1], "{score:.3f}  {key}\n{caption}".format_map(row)) for pair, row in zip(worst, rows, strict=True)]
    return Suspects(f"The pairs that fit worst, by {model.name}", shown, rows)
