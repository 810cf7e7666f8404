"""Up to checkpoint 4 and run.json 2, a run knew an image by a sampled checksum, and not by the digest of its bytes.

Such ids are in overlap.jsonl and in a saved queue. One cannot be made into the other, so the images are read again.
"""

import itertools
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dsclip.config import DataConfig
from dsclip.data.find.dataset import Dataset
from dsclip.data.find.overlap import digests_of, fingerprint, for_each_sample
from dsclip.data.find.sides import Sides
from dsclip.dist.comm import Comm
from dsclip.migrate.secrets import redacted
from dsclip.storage import run_folder
from dsclip.storage.checkpoint import Checkpoint
from dsclip.utils.seeds import digest

LAST_FORMAT_WITH_OLD_IDS = 4
HAS_OLD_IDS = "queue_has_old_image_ids"
"""Marks a checkpoint whose manifest is in today's format, and whose queue is not."""
MOST_FRUITLESS_ROUNDS = 3


def _old_id(encoded: bytes) -> int:
    middle = len(encoded) // 2
    return digest(b"%d %d " % (len(encoded), zlib.crc32(encoded)) + encoded[middle : middle + 4096])


def _digests_by_old_id(dataset: Dataset, numbers: list[int] | range, config: DataConfig, comm: Comm) -> dict[int, int]:
    def both_ids(number: int) -> tuple[int, int]:
        encoded = dataset.read(number).image
        return _old_id(encoded), digest(encoded)

    return dict(for_each_sample(both_ids, numbers, [dataset], config, comm))


def overlap_rows(run: Path, scored: Dataset | None, config: DataConfig, comm: Comm) -> list[dict[str, Any]]:
    """The rows of a run's overlap.jsonl in today's format. An old row is kept if `scored` has its image."""
    rows = list(run_folder.stream_rows(run / run_folder.OVERLAP))
    if all("format" in row for row in rows):
        return rows
    digests = _digests_by_old_id(scored, range(len(scored)), config, comm) if scored else {}
    known = (row for row in rows if row["image"] in digests)
    return [redacted(row) | {"image": digests[row["image"]], "format": run_folder.OVERLAP_FORMAT} for row in known]


def signed(digests: list[int]) -> list[int]:
    """The digests of the images that a run held out were recorded without a sign."""
    return [(each + 2**63) % 2**64 - 2**63 for each in digests]


def protected_by_watching(
    kept: dict[str, Any], sides: Sides, trained_on: set[int], config: DataConfig, comm: Comm
) -> list[int]:
    """`History.protected` for a run that listed the copies as it met them: it has trained on no others."""
    scored = sides.scored()
    if not scored or kept.get("watched") != scored.fingerprint():
        return []
    listed = np.array(list(trained_on), np.int64)
    return [fingerprint(np.setdiff1d(digests_of(source, config, comm), listed)) for source in scored.sources]


class _WithNewIds(Checkpoint):
    def __init__(self, old: Checkpoint, digests: dict[int, int]) -> None:
        super().__init__(old.folder)
        self._digests = digests

    def queue_slice(self, rank: int) -> dict[str, Tensor]:
        columns = super().queue_slice(rank)
        ids = [self._digests.get(old, old) for old in columns["sample"].tolist()]
        return columns | {"sample": torch.tensor(ids, dtype=torch.long)}


def with_upgraded_queue(
    saved: Checkpoint, training: Dataset, seed: int, batch: int, config: DataConfig, comm: Comm
) -> Checkpoint:
    """A checkpoint whose queue knows its images by their digests. Its files stay as they are.

    Each entry has the step that drew it, so its image is among that step's samples or their substitutes.
    """
    if not saved.has("queue") or not (saved.format <= LAST_FORMAT_WITH_OLD_IDS or saved.manifest.get(HAS_OLD_IDS)):
        return saved
    wanted, steps = set(), set()
    for columns in map(saved.queue_slice, range(saved.manifest["world"])):
        is_filled = columns["step"] > 0
        wanted.update(columns["sample"][is_filled].tolist())
        steps.update(columns["step"][is_filled].tolist())

    order = training.order(seed)
    positions = [position for step in sorted(steps) for position in range((step - 1) * batch, step * batch)]
    digests: dict[int, int] = {}
    fruitless_rounds = 0
    for attempt in itertools.count():
        if not wanted or fruitless_rounds == MOST_FRUITLESS_ROUNDS:
            break
        numbers = [next(itertools.islice(order.candidates(position), attempt, None)) for position in positions]
        found = _digests_by_old_id(training, numbers, config, comm)
        fruitless_rounds += wanted.isdisjoint(found)
        digests |= found
        wanted -= found.keys()
    return _WithNewIds(saved, digests)
