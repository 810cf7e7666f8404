"""Which sample stands at each position of a run: a pure function of the seed and the position."""

import functools
import itertools
from collections.abc import Iterator

import numpy as np

from dsclip.utils.seeds import derive_seed


class Order:
    """Each epoch shuffles the parts, cuts them into windows, and shuffles the samples within each window."""

    def __init__(self, starts: np.ndarray, window: int, seed: int) -> None:
        self._starts, self._seed = starts, seed
        self._windows = -(-(len(starts) - 1) // window)
        self._epoch = functools.lru_cache(2)(self._deal_parts)
        self._window = functools.lru_cache(2)(self._deal_samples)

    def _shuffled(self, count: int, *place: object) -> np.ndarray:
        # Sorted raw bits, because numpy keeps those the same across releases, and not its shuffles.
        return np.random.PCG64(derive_seed(self._seed, *place)).random_raw(count).argsort(kind="stable")

    def _deal_parts(self, epoch: int) -> tuple[list[np.ndarray], np.ndarray]:
        counts = np.diff(self._starts)
        # Sorted, so that within a window it does not matter how the samples are divided into files.
        windows = [np.sort(parts) for parts in np.array_split(self._shuffled(len(counts), epoch), self._windows)]
        return windows, np.cumsum([0, *(counts[parts].sum() for parts in windows)])

    def _deal_samples(self, epoch: int, window: int) -> np.ndarray:
        parts = self._epoch(epoch)[0][window]
        samples = np.concatenate([np.arange(self._starts[part], self._starts[part + 1]) for part in parts])
        return samples[self._shuffled(len(samples), epoch, window)]

    def candidates(self, position: int) -> Iterator[int]:
        """The sample at this position, then endless substitutes for it from the same window."""
        epoch, place = divmod(position, int(self._starts[-1]))
        bounds = self._epoch(epoch)[1]
        window = int(bounds.searchsorted(place, side="right")) - 1
        samples = self._window(epoch, window)
        yield int(samples[place - bounds[window]])
        for attempt in itertools.count():
            yield int(samples[derive_seed(self._seed, "substitute", position, attempt) % len(samples)])
