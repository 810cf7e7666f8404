"""Selects subsets of a data set, and holds images out for validation by the digests of their bytes.

A `Part` is one shard, table or folder of samples. A sample's "index" counts within its part, and its "number"
within the whole data set.
"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from dsclip.config import DataConfig
from dsclip.data.find.dataset import Dataset, SourceSpec
from dsclip.data.find.survey import map_across_ranks
from dsclip.data.part import Leftovers, Part, PartView
from dsclip.data.read.cache import Cache, Damaged
from dsclip.data.sample import BadSample
from dsclip.dist.comm import Comm
from dsclip.errors import require
from dsclip.utils.seeds import digest
from dsclip.utils.units import pluralize

UNREADABLE = 0
"""Takes the place of the digest of a sample that cannot be read."""
HELD_OUT_SUFFIX = "-held-out"
"""Appended to a source's name, for the samples that --data.val_fraction takes from it."""
SAMPLES_PER_TASK = 2048


class _PartSubset(PartView):
    """The samples of a part that have these ascending `indices` or, with `complement`, all its other samples."""

    def __init__(self, wrapped: Part, indices: np.ndarray, complement: bool) -> None:
        super().__init__(wrapped)
        self._indices, self._complement = indices, complement
        self._others_before = indices - np.arange(len(indices))
        """For each of the indices, how many samples of the complement come before it."""
        # Without the details, so that `initial_count` is this view's count and not the wrapped part's.
        self.survey_result = dataclasses.replace(wrapped.survey_result, details={})
        self.count = wrapped.count - len(indices) if complement else len(indices)

    def _wrapped_index(self, index: int) -> int:
        if self._complement:
            skipped_count = int(self._others_before.searchsorted(index, side="right"))
            return index + skipped_count
        return int(self._indices[index])

    def version(self) -> tuple[object, ...]:
        return super().version(), digest(self._indices.tobytes()), not self._complement


def _image_digest(part: Part, index: int) -> int:
    try:
        return digest(part.read(index).image)
    except BadSample:
        return UNREADABLE


def _cached_digests(part: Part, indices: range, config: DataConfig) -> np.ndarray:
    """Returns the digests of a range of a part's images, which are computed once and then kept in the cache."""

    def write_digests(target: Path) -> None:
        np.array([_image_digest(part, index) for index in indices], np.int64).tofile(target)

    def read_digests(path: Path) -> np.ndarray:
        digests = np.fromfile(path, np.int64)
        if len(digests) != len(indices):
            raise Damaged(f"{path} is cut off")
        return digests

    key = ("digests", part.version(), indices.start, indices.stop)
    digests = Cache(config).open(key, write_digests, read_digests, evictable=False)
    part.close()
    return digests


def map_sample_ranges(
    dataset: Dataset, process: Callable[[Part, range, int], list[int]], config: DataConfig, comm: Comm
) -> list[int]:
    """Calls `process` on each range of samples, and concatenates the results. The ranks share the work.

    `process` gets a part, a range of indices in it, and the number of the range's first sample.
    """
    tasks = [
        (part_index, range(start, min(start + SAMPLES_PER_TASK, part.count)))
        for part_index, part in enumerate(dataset.parts)
        for start in range(0, part.count, SAMPLES_PER_TASK)
    ]

    def run_task(task_index: int) -> list[int]:
        part_index, indices = tasks[task_index]
        first_number = int(dataset.part_starts[part_index]) + indices.start
        return process(dataset.parts[part_index], indices, first_number)

    dataset.close()
    results_of_tasks = map_across_ranks(run_task, len(tasks), "holding out", config, comm)
    return list(itertools.chain.from_iterable(results_of_tasks))


def image_digests(dataset: Dataset, config: DataConfig, comm: Comm) -> np.ndarray:
    """Returns the digest of each sample's image, or `UNREADABLE`. Each image is read once, and never decoded."""

    def digests_of_range(part: Part, indices: range, _first_number: int) -> list[int]:
        return _cached_digests(part, indices, config).tolist()

    return np.array(map_sample_ranges(dataset, digests_of_range, config, comm), np.int64)


def subset(dataset: Dataset, numbers: Sequence[int], complement: bool = False) -> list[SourceSpec]:
    """Returns the data set's sources with only the samples of these ascending numbers, or with `complement` the rest.

    A source may be left without parts.
    """
    first_in_part = np.searchsorted(numbers, dataset.part_starts)
    indices_in_part = {}
    for part_index, part in enumerate(dataset.parts):
        numbers_in_part = numbers[first_in_part[part_index] : first_in_part[part_index + 1]]
        indices_in_part[part] = np.array(numbers_in_part, np.int64) - dataset.part_starts[part_index]
    sources = []
    for source in dataset.sources:
        parts: list[Part] = [_PartSubset(part, indices_in_part[part], complement) for part in source.parts]
        sources.append(dataclasses.replace(source, parts=[part for part in parts if part.count]))
    return sources


def held_out_sources(dataset: Dataset, numbers: Sequence[int]) -> list[SourceSpec]:
    """Returns the samples of these ascending numbers as validation sources, each named after its training source."""
    return [
        dataclasses.replace(source, name=source.name + HELD_OUT_SUFFIX, weight=None, leftovers=Leftovers())
        for source in subset(dataset, numbers)
        if source.parts
    ]


def hold_out_fraction(dataset: Dataset, config: DataConfig, comm: Comm) -> tuple[Dataset, list[SourceSpec]]:
    """Divides a data set by --data.val_fraction. Returns the training data, and the sources for validation.

    Whether an image is held out depends only on its bytes. So its copies go with it, and added data moves no image.
    """

    def held_out_numbers(part: Part, indices: range, first_number: int) -> list[int]:
        digests = _cached_digests(part, indices, config)
        uniform_values = digests.view(np.uint64) / 2.0**64  # from 0 to 1
        is_held_out = (digests != UNREADABLE) & (uniform_values < config.val_fraction)
        return (first_number + np.flatnonzero(is_held_out)).tolist()

    held_out = map_sample_ranges(dataset, held_out_numbers, config, comm)
    training, validation = subset(dataset, held_out, complement=True), held_out_sources(dataset, held_out)
    flag = f"--data.val_fraction {config.val_fraction:g}"
    count_in_words = pluralize(len(dataset), "image" if dataset.has_images else "sentence")
    require(validation, f"{flag} holds out none of the {count_in_words}. Raise it.")
    for source in training:
        require(source.parts, f"{flag} holds out all of {source.name}. Lower it.")
    return Dataset(training, dataset.window, cache_bytes=dataset.cache_bytes), validation
