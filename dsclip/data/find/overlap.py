"""Finds the images that are both in the training data and in the data to score on."""

import base64
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from dsclip.config import DataConfig
from dsclip.data.find.dataset import Dataset, SourceSpec
from dsclip.data.find.holdout import UNREADABLE, image_digests
from dsclip.data.find.originals import Originals, Preview
from dsclip.data.find.requests import absolute
from dsclip.data.find.survey import shared_among_ranks
from dsclip.data.read import splits
from dsclip.data.read.changes import evenly_spaced
from dsclip.data.read.python_data import PythonRows
from dsclip.data.same_picture import THUMBNAIL_BYTES
from dsclip.data.sample import BadSample
from dsclip.dist.comm import Comm
from dsclip.errors import require
from dsclip.utils.seeds import digest

MOST_COMPARED_BY_BYTES = 1_000_000
PIECE = 256

Copies = dict[int, set[int]]
"""For the digest of each scored image that training has too, the numbers of its copies there."""


def is_read_from(source: SourceSpec, training: Dataset) -> bool:
    """Whether training seems to read the same samples, going by their files' names and the splits that are read."""
    same_split = (each for each in training.sources if not _reads_other_splits(source, each))
    addresses = {absolute(part.address) for each in same_split for part in each.parts}
    return any(absolute(part.address) in addresses for part in source.parts)


def _reads_other_splits(scored: SourceSpec, trained: SourceSpec) -> bool:
    split = scored.options.get("split")
    return split in ("val", "test") and trained.options.get("split") not in (splits.ALL, split)


def for_each_sample(
    job: Callable[[int], Any], numbers: Sequence[int], read_from: Sequence[Dataset], config: DataConfig, comm: Comm
) -> list[Any]:
    """The JSON results of `job` for these samples' numbers, without None and without the samples that are bad.

    The ranks and their workers share the work. `read_from` has the data sets that the job reads.
    """

    def do_piece(piece: int) -> list[Any]:
        results = []
        for number in numbers[piece * PIECE : (piece + 1) * PIECE]:
            with suppress(BadSample):
                results.append(job(number))
        return [result for result in results if result is not None]

    def close_all() -> None:
        for dataset in read_from:
            dataset.close()  # a database handle must not cross a fork

    close_all()
    pieces = shared_among_ranks(do_piece, math.ceil(len(numbers) / PIECE), "comparing images", config, comm)
    close_all()
    return [result for piece in pieces for result in piece]


def spread_over(dataset: Dataset, count: int, most_parts: int) -> list[int]:
    """The numbers of up to `count` samples from all over a data set, in so few parts that little is fetched."""
    parts = evenly_spaced(len(dataset.parts), most_parts)
    total = sum(dataset.parts[part].count for part in parts)
    numbers = []
    for part in parts:
        size, first = dataset.parts[part].count, int(dataset.starts[part])
        numbers += [first + index for index in evenly_spaced(size, math.ceil(count * size / total))]
    return numbers


def fingerprint(digests: np.ndarray) -> int:
    """Stands for a set of images, in whatever order and however often each is there."""
    return digest(np.setdiff1d(digests, [UNREADABLE]).astype("<i8").tobytes())


@dataclass(frozen=True)
class ScoredImages:
    """What one pass over the data to score on has found."""

    dataset: Dataset
    digests: np.ndarray
    """Of each sample's image, or `UNREADABLE`."""
    originals: Originals
    """The images that decode."""
    checksum: int
    """Changes with any image or caption."""

    @classmethod
    def of(cls, dataset: Dataset, config: DataConfig, comm: Comm) -> "ScoredImages":
        """Read and decode each image, a JPEG at a reduced size. Every rank must call it."""

        def look_at(number: int) -> list[Any]:
            sample = dataset.read(number)
            row: list[Any] = [number, digest(sample.image), sample.checksum()]
            with suppress(BadSample):
                preview = Preview.of_file(sample.image)
                row += [preview.size, base64.b64encode(preview.thumbnail.data).decode()]
            return row

        rows = for_each_sample(look_at, range(len(dataset)), [dataset], config, comm)
        digests = np.full(len(dataset), UNREADABLE, np.int64)
        digests[[row[0] for row in rows]] = [row[1] for row in rows]
        checksum = digest(np.array([row[2] for row in rows], "<i8").tobytes())

        decoded = [row for row in rows if len(row) > 3]
        numbers = np.array([row[0] for row in decoded], np.int64)
        sizes = np.array([row[3] for row in decoded], np.int32).reshape(-1, 2)
        thumbnails = np.frombuffer(b"".join(base64.b64decode(row[4]) for row in decoded), np.uint8)
        originals = Originals(dataset, numbers, digests[numbers], sizes, thumbnails.reshape(-1, THUMBNAIL_BYTES))
        return cls(dataset, digests, originals, checksum)

    def fingerprints(self) -> list[int]:
        """That of each source's images."""
        return list(map(fingerprint, np.split(self.digests, self.dataset.source_starts[1:-1])))

    def bad_counts(self) -> list[int]:
        """For each source, the samples that cannot be read or decoded."""
        good = np.bincount(self.dataset.sources_of(self.originals.numbers), minlength=len(self.dataset.sources))
        return (np.diff(self.dataset.source_starts) - good).tolist()

    def copies_in(
        self, training: Dataset, config: DataConfig, comm: Comm, numbers: Sequence[int] | None = None
    ) -> Copies:
        """Search these training samples, or all, for copies of any kind. Every rank must call it."""

        def search(number: int) -> tuple[int, list[int]] | None:
            found = list(self.originals.of(training.read(number).image))
            return (number, found) if found else None

        searched = range(len(training)) if numbers is None else numbers
        copies = defaultdict(set)
        for number, found in for_each_sample(search, searched, [training, self.dataset], config, comm):
            for image in found:
                copies[image].add(number)
        return dict(copies)


def digests_of(source: SourceSpec, config: DataConfig, comm: Comm) -> np.ndarray:
    """Those of a source's images, from the cache where it has them. Every rank must call it."""
    with closing(Dataset([source])) as dataset:
        if source.parts[0].kind != PythonRows.kind:
            return image_digests(dataset, config, comm)
        # A program's samples have no time of change, so an edit could hide behind the cache.
        numbers = range(len(dataset))
        found = dict(for_each_sample(lambda at: (at, digest(dataset.read(at).image)), numbers, [dataset], config, comm))
        return np.array([found.get(number, UNREADABLE) for number in numbers], np.int64)


def exact_copies(source: SourceSpec, training: Dataset, config: DataConfig, comm: Comm) -> Copies:
    """The copies that have the same bytes. Nothing is decoded. Every rank must call it."""
    require(
        len(training) <= MOST_COMPARED_BY_BYTES,
        f"{source.location} is given for training and for scores, and has too many images to split.\n"
        "Score on another source, or hold images out with --data.val_fraction.",
    )
    scored = set(digests_of(source, config, comm).tolist()) - {UNREADABLE}
    copies = defaultdict(set)
    for number, image in enumerate(image_digests(training, config, comm).tolist()):
        if image in scored:
            copies[image].add(number)
    return dict(copies)
