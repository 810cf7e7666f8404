"""Takes images out of a data set by their content."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from dsclip.config import DataConfig
from dsclip.data.find.dataset import Dataset, SourceSpec
from dsclip.data.find.survey import shared_among_ranks
from dsclip.data.part import Leftovers, Part, View
from dsclip.data.read.cache import Cache, Damaged
from dsclip.data.sample import BadSample
from dsclip.dist.comm import Comm
from dsclip.errors import require
from dsclip.utils.seeds import digest
from dsclip.utils.units import counted

UNREADABLE = 0
"""Stands for the digest of a sample that has none."""
HELD_OUT = "-held-out"
"""Ends the name of what --data.val_fraction takes from a source."""
PIECE = 2048


def _digest_of(part: Part, index: int) -> int:
    try:
        return digest(part.read(index).image)
    except BadSample:
        return UNREADABLE


class _Side(View):
    """The samples of a part that are held out, or those that are not."""

    def __init__(self, whole: Part, held_out: np.ndarray, is_validation: bool) -> None:
        super().__init__(whole)
        self._is_validation = is_validation
        self._held_out = held_out
        self._kept_before = self._held_out - np.arange(len(held_out))
        """For each held-out sample, how many training samples come before it."""
        self.surveyed = dataclasses.replace(whole.surveyed, details={})  # its count is its own
        self.count = len(held_out) if is_validation else whole.count - len(held_out)

    def _in_whole(self, index: int) -> int:
        if self._is_validation:
            return int(self._held_out[index])
        return index + int(self._kept_before.searchsorted(index, side="right"))

    def version(self) -> tuple[object, ...]:
        return super().version(), digest(self._held_out.tobytes()), self._is_validation


def _digests_in(part: Part, indices: range, config: DataConfig) -> np.ndarray:
    def make(target: Path) -> None:
        np.array([_digest_of(part, index) for index in indices], np.int64).tofile(target)

    def load(path: Path) -> np.ndarray:
        digests = np.fromfile(path, np.int64)
        if len(digests) != len(indices):
            raise Damaged(f"{path} is cut off")
        return digests

    digests = Cache(config).open(("digests", part.version(), indices.start, indices.stop), make, load, bulky=False)
    part.close()
    return digests


def _by_piece(
    dataset: Dataset, of_piece: Callable[[int, np.ndarray], np.ndarray], config: DataConfig, comm: Comm
) -> list[int]:
    """Join what `of_piece` makes of each piece's first number and its images' digests. The ranks share the work."""
    tasks = [
        (which, range(first, min(first + PIECE, part.count)))
        for which, part in enumerate(dataset.parts)
        for first in range(0, part.count, PIECE)
    ]

    def find(task: int) -> list[int]:
        which, indices = tasks[task]
        first = int(dataset.starts[which]) + indices.start
        return of_piece(first, _digests_in(dataset.parts[which], indices, config)).tolist()

    dataset.close()
    return list(itertools.chain.from_iterable(shared_among_ranks(find, len(tasks), "holding out", config, comm)))


def image_digests(dataset: Dataset, config: DataConfig, comm: Comm) -> np.ndarray:
    """The `digest` of each sample's image. Each is read once for this, and never decoded."""
    return np.array(_by_piece(dataset, lambda _, digests: digests, config, comm), np.int64)


def sources_apart(dataset: Dataset, numbers: Sequence[int], only_these: bool) -> list[SourceSpec]:
    """Its sources with only the samples of these ascending numbers, or without them. A source may be left empty."""
    ends = np.searchsorted(numbers, dataset.starts)
    own = {
        part: np.array(numbers[ends[at] : ends[at + 1]], np.int64) - dataset.starts[at]
        for at, part in enumerate(dataset.parts)
    }
    sources = []
    for source in dataset.sources:
        parts: list[Part] = [_Side(part, own[part], only_these) for part in source.parts]
        sources.append(dataclasses.replace(source, parts=[part for part in parts if part.count]))
    return sources


def hold_out_fraction(dataset: Dataset, config: DataConfig, comm: Comm) -> tuple[Dataset, list[SourceSpec]]:
    """Divide a data set into training and validation, by --data.val_fraction.

    An image's side depends on nothing but its bytes, so its copies go with it, and added data moves no image.
    """

    def lowest(first: int, digests: np.ndarray) -> np.ndarray:
        fractions = digests.view(np.uint64) / 2.0**64
        return first + np.flatnonzero((digests != UNREADABLE) & (fractions < config.val_fraction))

    held_out = _by_piece(dataset, lowest, config, comm)
    training = sources_apart(dataset, held_out, only_these=False)
    validation = [
        dataclasses.replace(source, name=source.name + HELD_OUT, weight=None, leftovers=Leftovers())
        for source in sources_apart(dataset, held_out, only_these=True)
        if source.parts
    ]
    flag = f"--data.val_fraction {config.val_fraction:g}"
    require(validation, f"{flag} holds out none of the {counted(len(dataset), 'image')}. Raise it.")
    for source in training:
        require(source.parts, f"{flag} holds out all of {source.name}. Lower it.")
    return Dataset(training, dataset.window, cache_bytes=dataset.cache_bytes), validation
