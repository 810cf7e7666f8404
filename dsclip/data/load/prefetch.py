"""Downloads, unpacks and indexes the next window's shards while this window trains.

A `Part` is one shard, table or folder, and a window is the few parts whose samples are shuffled together.
"""

import threading
from collections.abc import Callable
from contextlib import suppress

from dsclip.data.find.dataset import Dataset
from dsclip.data.order import Mix
from dsclip.data.part import Part
from dsclip.errors import UserError


class Prefetcher:
    """Fills the cache with upcoming parts, in a background thread.

    Each loader worker has a prefetcher. They share the work through the cache's locks, and so download in parallel.
    """

    def __init__(self, dataset: Dataset, order: Mix) -> None:
        self._dataset, self._order = dataset, order
        self._windows: tuple[list[int], list[int]] | None = None
        self._thread: threading.Thread | None = None

    def advance(self, position: int) -> None:
        """Starts to prepare the parts of this position's window and of the next window, unless that has begun."""
        windows = self._order.windows_at(position)
        if windows == self._windows:
            return
        self._windows = windows
        current, following = windows
        parts = [self._dataset.parts[index] for index in dict.fromkeys(current + following)]
        times_closed = self._dataset.times_closed

        def is_wanted() -> bool:
            return windows is self._windows and times_closed == self._dataset.times_closed

        self._thread = threading.Thread(target=self._prepare, args=(parts, is_wanted, self._thread), daemon=True)
        self._thread.start()

    def _prepare(
        self, parts: list[Part], is_wanted: Callable[[], bool], previous_thread: threading.Thread | None
    ) -> None:
        """Prepares the parts in order, after `previous_thread` has ended, for as long as `is_wanted()`."""
        if previous_thread:
            previous_thread.join()
        total_bytes = 0
        for part in parts:
            total_bytes += part.survey_result.cached_bytes
            # Fetching more than the cache holds would push out the shards that are being read.
            if not is_wanted() or total_bytes > self._dataset.cache_bytes:
                return
            with suppress(UserError):  # the read that needs this part tries again, and reports what is wrong
                part.prepare()


def cache_bytes_needed(dataset: Dataset) -> int:
    """Estimates the bytes that the cache needs for copies of the shards in the current window and the next."""
    total_bytes = 0
    for stream in dataset.streams:
        sizes = [dataset.parts[index].survey_result.cached_bytes for index in stream.part_indices]
        parts_in_two_windows = min(len(sizes), 2 * dataset.window)
        total_bytes += sum(sizes) * parts_in_two_windows // len(sizes)  # each of the mean size
    return total_bytes
