"""Finds the images that are both in the training data and in the data to score on.

"Scored" data is that for validation or zero-shot accuracy. An image's digest is a hash of its bytes, and a sample's
number is its index in the whole data set. A `Part` is one shard, table or folder of samples.
"""

import base64
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dsclip.config import DataConfig
from dsclip.data.find.dataset import Dataset, SourceSpec
from dsclip.data.find.holdout import UNREADABLE, image_digests
from dsclip.data.find.originals import CopyFinder, Preview
from dsclip.data.find.requests import absolute_if_local
from dsclip.data.find.survey import map_across_ranks
from dsclip.data.read import splits
from dsclip.data.read.changes import evenly_spaced
from dsclip.data.read.python_data import PythonRows
from dsclip.data.same_picture import THUMBNAIL_BYTES
from dsclip.data.sample import BadSample
from dsclip.dist.comm import Comm
from dsclip.errors import require
from dsclip.utils.seeds import digest

MAX_COMPARED_BY_BYTES = 1_000_000
"""The most training samples whose digests are compared with those of the scored images."""
SAMPLES_PER_TASK = 256

Copies = dict[int, set[int]]
"""Maps the digest of each scored image that has copies in the training data to the numbers of those samples."""


def shares_files_with(source: SourceSpec, training: Dataset) -> bool:
    """Returns whether training reads one of this scored source's files, and may read the same split of it."""
    training_files = set()
    for training_source in training.sources:
        if not _read_different_splits(source, training_source):
            training_files |= {absolute_if_local(part.address) for part in training_source.parts}
    return any(absolute_if_local(part.address) in training_files for part in source.parts)


def _read_different_splits(scored_source: SourceSpec, training_source: SourceSpec) -> bool:
    """Returns whether `scored_source` reads a held-out split that `training_source` does not read."""
    split = scored_source.options.get("split")
    return split in splits.HELD_OUT and training_source.options.get("split") not in (splits.ALL, split)


def for_each_sample(
    job: Callable[[int], Any], numbers: Sequence[int], read_from: Sequence[Dataset], config: DataConfig, comm: Comm
) -> list[Any]:
    """Calls `job` with each of these sample numbers, and returns the results, which must be JSON values.

    A result of None is dropped, and so is a sample for which the job raises `BadSample`. The ranks and their workers
    share the work. `read_from` has the data sets that the job reads.
    """

    def run_task(task_index: int) -> list[Any]:
        results = []
        for number in numbers[task_index * SAMPLES_PER_TASK : (task_index + 1) * SAMPLES_PER_TASK]:
            with suppress(BadSample):
                results.append(job(number))
        return [result for result in results if result is not None]

    def close_all() -> None:
        for dataset in read_from:
            dataset.close()  # a database handle must not cross a fork

    close_all()
    task_count = math.ceil(len(numbers) / SAMPLES_PER_TASK)
    results_of_tasks = map_across_ranks(run_task, task_count, "comparing images", config, comm)
    close_all()
    return [result for results in results_of_tasks for result in results]


def spread_sample_numbers(dataset: Dataset, count: int, max_parts: int) -> list[int]:
    """Returns the numbers of about `count` evenly spaced samples, from at most `max_parts` parts to limit downloads."""
    part_indices = evenly_spaced(len(dataset.parts), max_parts)
    total_size = sum(dataset.parts[part_index].count for part_index in part_indices)
    numbers = []
    for part_index in part_indices:
        size, first_number = dataset.parts[part_index].count, int(dataset.part_starts[part_index])
        count_from_part = math.ceil(count * size / total_size)
        numbers += [first_number + index for index in evenly_spaced(size, count_from_part)]
    return numbers


def fingerprint(digests: np.ndarray) -> int:
    """Returns one digest for a set of images, which ignores their order, their repeats and unreadable samples."""
    sorted_distinct_digests = np.setdiff1d(digests, [UNREADABLE])
    return digest(sorted_distinct_digests.astype("<i8").tobytes())


class _ScannedSample(NamedTuple):
    """What a worker reports about one scored sample. The last two fields are None if its image does not decode."""

    number: int
    image_digest: int
    checksum: int
    size: tuple[int, int] | None = None
    thumbnail_base64: str | None = None


@dataclass(frozen=True)
class ScoredImages:
    """The digests and thumbnails of the images to score on, from one pass over them."""

    dataset: Dataset
    digests: np.ndarray
    """The digest of each sample's image, or `UNREADABLE`."""
    copy_finder: CopyFinder
    """Finds copies of those of the images that decode."""
    checksum: int
    """A digest of all the samples, which changes with any image or caption."""

    @classmethod
    def of(cls, dataset: Dataset, config: DataConfig, comm: Comm) -> "ScoredImages":
        """Reads and decodes each image of the data set, a JPEG at a reduced size. Every rank must call it."""

        def scan(number: int) -> _ScannedSample:
            sample = dataset.read(number)
            scanned = _ScannedSample(number, digest(sample.image), sample.checksum())
            try:
                preview = Preview.of_file(sample.image)
            except BadSample:
                return scanned
            thumbnail_base64 = base64.b64encode(preview.thumbnail.data).decode()
            return scanned._replace(size=preview.size, thumbnail_base64=thumbnail_base64)

        results = for_each_sample(scan, range(len(dataset)), [dataset], config, comm)
        samples = [_ScannedSample(*result) for result in results]  # between ranks, they travel as plain lists
        digests = np.full(len(dataset), UNREADABLE, np.int64)
        digests[[sample.number for sample in samples]] = [sample.image_digest for sample in samples]
        checksum = digest(np.array([sample.checksum for sample in samples], "<i8").tobytes())

        numbers = np.array([sample.number for sample in samples if sample.size], np.int64)
        sizes = np.array([sample.size for sample in samples if sample.size], np.int32).reshape(-1, 2)
        thumbnail_bytes = b"".join(base64.b64decode(sample.thumbnail_base64 or "") for sample in samples)
        thumbnails = np.frombuffer(thumbnail_bytes, np.uint8).reshape(-1, THUMBNAIL_BYTES)
        return cls(dataset, digests, CopyFinder(dataset, numbers, digests[numbers], sizes, thumbnails), checksum)

    def fingerprints(self) -> list[int]:
        """Returns the `fingerprint` of each source's images."""
        digests_of_sources = np.split(self.digests, self.dataset.source_starts[1:-1])
        return list(map(fingerprint, digests_of_sources))

    def bad_counts(self) -> list[int]:
        """Returns, for each source, how many of its samples cannot be read or decoded."""
        source_of_good_sample = self.dataset.sources_of(self.copy_finder.numbers)
        good_counts = np.bincount(source_of_good_sample, minlength=len(self.dataset.sources))
        source_sizes = np.diff(self.dataset.source_starts)
        return (source_sizes - good_counts).tolist()

    def copies_in(
        self, training: Dataset, config: DataConfig, comm: Comm, numbers: Sequence[int] | None = None
    ) -> Copies:
        """Searches these training samples, or all, for copies, even resized or re-encoded. Every rank must call it."""

        def search(number: int) -> tuple[int, list[int]] | None:
            original_digests = list(self.copy_finder.find_originals(training.read(number).image))
            return (number, original_digests) if original_digests else None

        numbers = range(len(training)) if numbers is None else numbers
        copies = defaultdict(set)
        for number, original_digests in for_each_sample(search, numbers, [training, self.dataset], config, comm):
            for image_digest in original_digests:
                copies[image_digest].add(number)
        return dict(copies)


def source_digests(source: SourceSpec, config: DataConfig, comm: Comm) -> np.ndarray:
    """Returns the digest of each of a source's images, from the cache if possible. Every rank must call it."""
    with closing(Dataset([source])) as dataset:
        if source.parts[0].kind != PythonRows.kind:
            return image_digests(dataset, config, comm)

        # Samples from a Python object have no modification time, so the cache could hide an edit.
        def number_and_digest(number: int) -> tuple[int, int]:
            return number, digest(dataset.read(number).image)

        numbers = range(len(dataset))
        digest_of_number = dict(for_each_sample(number_and_digest, numbers, [dataset], config, comm))
        return np.array([digest_of_number.get(number, UNREADABLE) for number in numbers], np.int64)


def exact_copies(source: SourceSpec, training: Dataset, config: DataConfig, comm: Comm) -> Copies:
    """Finds the training samples that have the same bytes as an image of `source`. Every rank must call it."""
    require(
        len(training) <= MAX_COMPARED_BY_BYTES,
        f"{source.location} is given for training and for scores, and has too many images to split.\n"
        "Score on another source, or hold images out with --data.val_fraction.",
    )
    scored_digests = set(source_digests(source, config, comm).tolist()) - {UNREADABLE}
    copies = defaultdict(set)
    for number, image_digest in enumerate(image_digests(training, config, comm).tolist()):
        if image_digest in scored_digests:
            copies[image_digest].add(number)
    return dict(copies)
