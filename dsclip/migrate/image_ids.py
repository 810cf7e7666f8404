"""Converts the image ids of old runs to digests of the images' bytes.

Up to checkpoint format 4 and run.json format 2, an image's id was a checksum of only a part of its bytes. Such ids are
in overlap.jsonl and in a saved queue. A digest cannot be computed from one, so the images are read again.

overlap.jsonl lists the evaluation images that a run met in training. The queue holds earlier steps' embeddings, as
extra negatives. Scored data is evaluation data.
"""

import itertools
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dsclip.config import DataConfig
from dsclip.data.find.dataset import Dataset
from dsclip.data.find.overlap import fingerprint, for_each_sample, source_digests
from dsclip.data.find.train_eval import TrainEvalData
from dsclip.dist.comm import Comm
from dsclip.migrate.secrets import redacted
from dsclip.storage import run_folder
from dsclip.storage.checkpoint import Checkpoint
from dsclip.utils.seeds import digest

LAST_FORMAT_WITH_OLD_IDS = 4
OLD_IDS_KEY = "queue_has_old_image_ids"
"""The key that marks a checkpoint whose manifest is in the current format, but whose queue has the old ids."""
MAX_FRUITLESS_ROUNDS = 3
"""The search for a queue's images gives up after this many rounds that find none of them."""


def _old_id(image_bytes: bytes) -> int:
    """Returns the id that old runs gave an image: a digest of its length, its CRC and 4 KB from its middle."""
    middle = len(image_bytes) // 2
    return digest(b"%d %d " % (len(image_bytes), zlib.crc32(image_bytes)) + image_bytes[middle : middle + 4096])


def _digests_by_old_id(
    dataset: Dataset, sample_ids: list[int] | range, config: DataConfig, comm: Comm
) -> dict[int, int]:
    """Reads these samples, and returns the digest of each one's image by its old id."""

    def both_ids(sample_id: int) -> tuple[int, int]:
        image_bytes = dataset.read(sample_id).image
        return _old_id(image_bytes), digest(image_bytes)

    return dict(for_each_sample(both_ids, sample_ids, [dataset], config, comm))


def overlap_rows(run: Path, scored: Dataset | None, config: DataConfig, comm: Comm) -> list[dict[str, Any]]:
    """Returns the rows of a run's overlap.jsonl in the current format.

    An old row is dropped unless its image is in `scored`, the evaluation data.
    """
    rows = list(run_folder.stream_rows(run / run_folder.OVERLAP))
    if all("format" in row for row in rows):  # old rows have no format
        return rows
    digests = _digests_by_old_id(scored, range(len(scored)), config, comm) if scored else {}
    convertible_rows = (row for row in rows if row["image"] in digests)
    return [
        redacted(row) | {"image": digests[row["image"]], "format": run_folder.OVERLAP_FORMAT}
        for row in convertible_rows
    ]


def as_signed_digests(digests: list[int]) -> list[int]:
    """Converts unsigned 64-bit digests, as old runs recorded those of their held-out images, to signed ones."""
    return [(value + 2**63) % 2**64 - 2**63 for value in digests]


def protected_sources_of_old_run(
    pinned_settings: dict[str, Any], datasets: TrainEvalData, trained_on: set[int], config: DataConfig, comm: Comm
) -> list[int]:
    """Returns, for each evaluation source of an old run, a hash of the images that the run did not train on.

    Such a run did not skip the copies of its evaluation images, but listed each one that it met in training.
    `trained_on` holds the digests of those. The result is empty unless the run's recorded `pinned_settings` show that
    it looked for copies of this same evaluation data. It is the value for `TrainingHistory.protected_fingerprints`.
    """
    scored = datasets.scored_dataset()
    if not scored or pinned_settings.get("watched") != scored.fingerprint():
        return []
    trained_digests = np.array(list(trained_on), np.int64)
    digests_by_source = (source_digests(source, config, comm) for source in scored.sources)
    return [fingerprint(np.setdiff1d(digests, trained_digests)) for digests in digests_by_source]


class _CheckpointWithNewIds(Checkpoint):
    """A checkpoint that converts its queue's image ids as they are read. An id without a digest stays as it is."""

    def __init__(self, checkpoint: Checkpoint, digests_by_old_id: dict[int, int]) -> None:
        super().__init__(checkpoint.folder)
        self._digests_by_old_id = digests_by_old_id

    def queue_slice(self, rank: int) -> dict[str, Tensor]:
        columns = super().queue_slice(rank)
        old_ids = columns["sample"].tolist()  # this column holds the images' ids
        new_ids = [self._digests_by_old_id.get(old_id, old_id) for old_id in old_ids]
        return columns | {"sample": torch.tensor(new_ids, dtype=torch.long)}


def _nth(values: Iterable[int], index: int) -> int:
    return next(itertools.islice(values, index, None))


def with_upgraded_queue(
    saved: Checkpoint, training: Dataset, seed: int, batch_size: int, config: DataConfig, comm: Comm
) -> Checkpoint:
    """Returns the checkpoint, with digests in place of any old image ids in its queue. Its files are not changed.

    Each entry of the queue records the step that drew it. So its image is among that step's samples, or among the
    substitutes for unreadable ones. Each position of a batch has a series of candidates: its own sample, and then the
    substitutes. Each round of the search reads the next candidate for every position of those steps.
    """
    has_old_ids = saved.format <= LAST_FORMAT_WITH_OLD_IDS or saved.manifest.get(OLD_IDS_KEY)
    if not (saved.has("queue") and has_old_ids):
        return saved
    missing_ids, steps = set(), set()
    for columns in map(saved.queue_slice, range(saved.manifest["world"])):
        is_filled = columns["step"] > 0  # steps count from 1, and an empty entry has 0
        missing_ids.update(columns["sample"][is_filled].tolist())
        steps.update(columns["step"][is_filled].tolist())

    order = training.order(seed)
    positions = [position for step in sorted(steps) for position in range((step - 1) * batch_size, step * batch_size)]
    digests: dict[int, int] = {}
    fruitless_rounds = 0
    for round_number in itertools.count():
        if not missing_ids or fruitless_rounds == MAX_FRUITLESS_ROUNDS:
            break
        sample_ids = [_nth(order.candidates(position), round_number) for position in positions]
        new_digests = _digests_by_old_id(training, sample_ids, config, comm)
        if missing_ids.isdisjoint(new_digests):
            fruitless_rounds += 1
        digests |= new_digests
        missing_ids -= new_digests.keys()
    return _CheckpointWithNewIds(saved, digests)
