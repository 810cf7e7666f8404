"""The order in which training draws samples, as a pure function of the seed and the position.

A position counts the samples drawn since the run began. A checkpoint stores only its position, so this code must
give the same order in every release.

A part is one shard, table or folder, and a sample's number is its index in the whole data set.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from dsclip.utils.seeds import derive_seed

CANDIDATES_FROM_SAME_STREAM = 20
"""After this many bad samples at one position, substitutes are taken from every stream."""


class Order:
    """The order of one stream's samples.

    Each epoch shuffles the parts, groups them into windows of a few parts, and shuffles the samples within each window.
    """

    def __init__(self, part_starts: np.ndarray, window_size: int, seed: int) -> None:
        """`part_starts` holds the number of each part's first sample, and then one past the last part's last sample.

        `window_size` is the largest number of parts in a window.
        """
        self._part_starts, self._seed = part_starts, seed
        self._sample_count = int(part_starts[-1] - part_starts[0])
        self._window_count = math.ceil((len(part_starts) - 1) / window_size)
        self._windows_of_epoch = functools.lru_cache(2)(self._shuffle_parts)
        self._samples_of_window = functools.lru_cache(2)(self._shuffle_samples)

    def _permutation(self, count: int, *seed_keys: object) -> np.ndarray:
        """Returns a permutation of `range(count)` that depends only on the seed and `seed_keys`."""
        # This sorts raw random bits, because numpy keeps those the same across releases, and not its shuffles.
        generator = np.random.PCG64(derive_seed(self._seed, *seed_keys))
        return generator.random_raw(count).argsort(kind="stable")

    def _shuffle_parts(self, epoch: int) -> tuple[list[np.ndarray], np.ndarray]:
        """Returns the parts in each of the epoch's windows, and the offset in the epoch at which each window begins."""
        counts = np.diff(self._part_starts)
        shuffled_parts = self._permutation(len(counts), epoch)
        # Sorted, so that within a window it does not matter how the samples are divided into files.
        windows = [np.sort(parts) for parts in np.array_split(shuffled_parts, self._window_count)]
        return windows, np.cumsum([0, *(counts[parts].sum() for parts in windows)])

    def _shuffle_samples(self, epoch: int, window: int) -> np.ndarray:
        """Returns the numbers of a window's samples, in the order in which they are drawn."""
        parts = self._parts_in_window(epoch, window)
        samples = np.concatenate([np.arange(self._part_starts[part], self._part_starts[part + 1]) for part in parts])
        return samples[self._permutation(len(samples), epoch, window)]

    def _parts_in_window(self, epoch: int, window: int) -> list[int]:
        return self.windows(epoch)[window].tolist()

    def _locate(self, position: int) -> tuple[int, int, int]:
        """Returns the position's epoch, its window in that epoch, and its offset in that window."""
        epoch, offset = divmod(position, self._sample_count)
        _, window_starts = self._windows_of_epoch(epoch)
        window = int(window_starts.searchsorted(offset, side="right")) - 1
        return epoch, window, int(offset - window_starts[window])

    def candidates(self, position: int) -> Iterator[int]:
        """Yields the number of the sample at this position, then endless substitutes for it from the same window."""
        epoch, window, offset = self._locate(position)
        samples = self._samples_of_window(epoch, window)
        yield int(samples[offset])
        for attempt in itertools.count():
            random_offset = derive_seed(self._seed, "substitute", position, attempt) % len(samples)
            yield int(samples[random_offset])

    def windows(self, epoch: int) -> list[np.ndarray]:
        """Returns the indices of the parts in each of an epoch's windows."""
        windows, _ = self._windows_of_epoch(epoch)
        return windows

    def windows_at(self, position: int) -> tuple[list[int], list[int]]:
        """Returns the indices of the parts in this position's window, and of the parts in the next window."""
        epoch, window, _ = self._locate(position)
        windows_before = epoch * self._window_count + window
        next_epoch, next_window = divmod(windows_before + 1, self._window_count)
        return self._parts_in_window(epoch, window), self._parts_in_window(next_epoch, next_window)


@dataclass(frozen=True)
class Stream:
    """One source's parts of one kind, such as its shards. Each stream has its own order and its own epochs."""

    source_index: int
    """The index of the source in the data set."""
    part_indices: range
    """The indices of the parts in the data set."""
    sample_count: int
    """The number of samples in those parts."""
    fraction: Fraction
    """The stream's share of all the samples that training draws."""


class Mix:
    """Interleaves streams evenly, so that any range of positions holds each stream's share, to within a few samples.

    The first stream takes evenly spaced positions, the second takes evenly spaced ones of those that are left,
    and so on. The arithmetic is exact: without weights, an epoch holds every sample once.
    """

    def __init__(self, part_starts: np.ndarray, streams: Sequence[Stream], window_size: int, seed: int) -> None:
        self._streams = streams
        self._orders = []
        self._shares_of_rest = []
        """Each stream's share of the positions that the streams before it leave, as a numerator and a denominator."""
        unassigned_fraction = Fraction(1)
        for index, stream in enumerate(streams):
            stream_starts = part_starts[stream.part_indices.start : stream.part_indices.stop + 1]
            stream_seed = derive_seed(seed, "stream", index) if index else seed
            self._orders.append(Order(stream_starts, window_size, stream_seed))
            self._shares_of_rest.append((stream.fraction / unassigned_fraction).as_integer_ratio())
            unassigned_fraction -= stream.fraction

    def drawn_before(self, position: int) -> list[int]:
        """Returns how many samples have been drawn from each stream before this position."""
        counts = []
        for numerator, denominator in self._shares_of_rest:
            counts.append(position * numerator // denominator)
            position -= counts[-1]  # the next stream counts only the positions that this one leaves
        return counts

    def candidates(self, position: int) -> Iterator[int]:
        """Yields the number of the sample at this position, then endless substitutes for it.

        The first substitutes come from the same stream and window, and the later ones from every stream.
        """
        same_stream = self._candidates_from_same_stream(position)
        if len(self._orders) == 1:
            return same_stream
        first_candidates = itertools.islice(same_stream, CANDIDATES_FROM_SAME_STREAM)
        return itertools.chain(first_candidates, self._substitutes_from_every_stream(position))

    def _substitutes_from_every_stream(self, position: int) -> Iterator[int]:
        """Yields a substitute from each stream in turn, so that a small stream of bad samples cannot end a run."""
        streams = zip(self._orders, self.drawn_before(position), strict=True)
        # A stream's first candidate is its own next sample, and so is skipped.
        substitutes = [itertools.islice(order.candidates(drawn_count), 1, None) for order, drawn_count in streams]
        yield from itertools.chain.from_iterable(zip(*substitutes, strict=True))

    def _candidates_from_same_stream(self, position: int) -> Iterator[int]:
        """Finds the stream to which this position belongs, and returns that stream's candidates for it."""
        for order, (numerator, denominator) in zip(self._orders, self._shares_of_rest, strict=True):
            drawn_before = position * numerator // denominator
            drawn_after = (position + 1) * numerator // denominator
            if drawn_after > drawn_before:
                return order.candidates(drawn_before)
            position -= drawn_before
        raise AssertionError("The last stream takes every position that is left.")

    def windows_at(self, position: int) -> tuple[list[int], list[int]]:
        """Returns the indices of the parts in every stream's current window, and of those in its next window."""
        current, following = [], []
        for stream, order, drawn_count in zip(self._streams, self._orders, self.drawn_before(position), strict=True):
            stream_current, stream_following = order.windows_at(drawn_count)
            current += [stream.part_indices[part] for part in stream_current]
            following += [stream.part_indices[part] for part in stream_following]
        return current, following
