"""The rules for when a data set has too many bad samples. Training and `dsclip check` share them, so that they agree.

The limit, --data.max_bad_share, is a fraction of the whole data set. Training sees only some of that at a time, so it
stops when it has found too many for the whole set, or when its recent samples are further above the limit than chance
explains.

A "fault" is the record of one bad sample. A part is one shard, table or folder, a stream is one source's parts of one
kind, and a window is the few parts of a stream that training shuffles together.
"""

import math
from collections import deque
from collections.abc import Sequence

import numpy as np

from dsclip.data.find.dataset import Dataset, SourceSpec
from dsclip.data.order import Order
from dsclip.errors import require

MIN_BAD_SAMPLES = 10
"""Fewer bad samples than this are never too many, however small the data set is."""
RECENT_SAMPLES = 20_000
# A long run looks at its recent samples a million times, so chance must hardly ever pass this.
STANDARD_DEVIATIONS = 6
EARLY_MARGIN = 0.2
"""A run's first few samples come from a few shards, so they must be this far above the limit to stop it."""
MAX_REMEMBERED_SAMPLES = 1_000_000
SIMULATED_EPOCHS = 8


def too_many_bad(bad_count: int, sample_count: int, limit: float) -> bool:
    """Returns whether `bad_count` distinct bad samples are too many for a data set of `sample_count` samples."""
    return bad_count >= MIN_BAD_SAMPLES and bad_count > limit * sample_count


def require_scorable(source: SourceSpec, bad_count: int, limit: float) -> None:
    """Raises `UserError` if a source has too many bad samples to be scored: fewer candidates give higher scores."""
    require(bad_count < len(source), f"None of the {source.describe()} can be read. `dsclip check` says why.")
    require(
        not too_many_bad(bad_count, len(source), limit),
        f"{bad_count:,} of the {source.describe()} are bad, above --data.max_bad_share {limit:g}, "
        "so they get no score.\n"
        "`dsclip check` lists them. Repair or remove them, or raise the limit to score on the rest.",
    )


def _margin(sample_count: float, limit: float) -> float:
    """Returns how far above the limit the bad fraction of `sample_count` consecutive samples may lie by chance."""
    # The standard deviation of a binomial fraction, if the true fraction is just at the limit.
    deviation = math.sqrt(limit * max(0.0, 1 - limit) / min(sample_count, RECENT_SAMPLES))
    margin = STANDARD_DEVIATIONS * deviation
    return margin if sample_count >= RECENT_SAMPLES else max(margin, EARLY_MARGIN)


class BadSampleWatch:
    """Counts the bad samples that training meets, and reports when they are too many."""

    def __init__(self, sample_count: int, global_batch: int, limit: float) -> None:
        """`sample_count` is the size of the data set, and `limit` is --data.max_bad_share."""
        self._sample_count, self._global_batch, self._limit = sample_count, global_batch, limit
        self._recent_bad_counts: deque[int] = deque(maxlen=math.ceil(RECENT_SAMPLES / global_batch))
        """The number of bad samples in each recent batch."""
        self._bad_sample_hashes: set[int] = set()

    @property
    def has_no_recent_faults(self) -> bool:
        """Whether none of the recent samples was bad."""
        return not any(self._recent_bad_counts)

    def add_batch(self, faults: Sequence[dict[str, str]]) -> str:
        """Counts a global batch's bad samples. Returns a message if they are now too many, else the empty string."""
        self._recent_bad_counts.append(len(faults))
        if len(self._bad_sample_hashes) < MAX_REMEMBERED_SAMPLES:
            self._bad_sample_hashes.update(hash((fault["source"], fault["key"])) for fault in faults)
        distinct_bad_count = len(self._bad_sample_hashes)
        if not faults or distinct_bad_count < MIN_BAD_SAMPLES:
            return ""
        recent_bad_count = sum(self._recent_bad_counts)
        recent_sample_count = len(self._recent_bad_counts) * self._global_batch
        has_found_too_many = too_many_bad(distinct_bad_count, self._sample_count, self._limit)
        margin = 0 if has_found_too_many else _margin(recent_sample_count, self._limit)
        if recent_bad_count / recent_sample_count > self._limit + margin:
            return f"{recent_bad_count:,} of the last {recent_sample_count:,} samples were bad"
        if has_found_too_many:
            return f"At least {distinct_bad_count:,} of the {self._sample_count:,} samples are bad"
        return ""


def _might_stop(usual_fraction: float, window_fraction: float, duration_in_samples: float, limit: float) -> bool:
    """Returns whether training might stop if its bad fraction goes to `window_fraction` for this many samples."""
    window_share_of_recent = min(1, duration_in_samples / RECENT_SAMPLES)
    recent_fraction = usual_fraction + (window_fraction - usual_fraction) * window_share_of_recent
    # Half of training's margins, since chance moves what training sees in both directions.
    stops_at_start = window_fraction > limit + _margin(duration_in_samples, limit) / 2
    stops_later = recent_fraction > limit + _margin(RECENT_SAMPLES, limit) / 2
    return stops_at_start or stops_later


def find_bad_cluster(dataset: Dataset, bad_numbers: Sequence[int], limit: float) -> tuple[float, str] | None:
    """Looks for a window whose bad samples might stop training, even though the whole data set is within the limit.

    That happens where they cluster in a few large shards, or in a source with a high weight. Returns the bad fraction
    that training would see in such a window and the name of the window's worst part, or None if there is none.
    """
    part_sizes = np.diff(dataset.part_starts)
    part_of_bad_sample = dataset.part_starts.searchsorted(bad_numbers, side="right") - 1
    bad_counts = np.bincount(part_of_bad_sample, minlength=len(part_sizes))
    # What each stream contributes to the bad fraction of the samples that training draws.
    contributions = []
    for stream in dataset.streams:
        stream_bad_count = bad_counts[stream.part_indices].sum()
        contributions.append(float(stream.fraction) * stream_bad_count / stream.sample_count)
    usual_fraction = sum(contributions)
    has_enough_to_stop = len(bad_numbers) >= MIN_BAD_SAMPLES
    for stream, contribution in zip(dataset.streams, contributions, strict=True):
        first_part, stream_share = stream.part_indices.start, float(stream.fraction)
        part_starts = dataset.part_starts[first_part : stream.part_indices.stop + 1]
        order = Order(part_starts, dataset.window, seed=0)
        for windows in map(order.windows, range(SIMULATED_EPOCHS)):
            for parts in (first_part + window for window in windows):
                window_samples = part_sizes[parts].sum()
                # During this window, its bad samples take the place of the stream's average ones.
                window_contribution = stream_share * bad_counts[parts].sum() / window_samples
                window_fraction = usual_fraction - contribution + window_contribution
                duration_in_samples = math.inf if len(windows) == 1 else window_samples / stream_share
                has_no_substitute = window_fraction == 1
                might_stop = _might_stop(usual_fraction, window_fraction, duration_in_samples, limit)
                if (has_enough_to_stop and might_stop) or has_no_substitute:
                    worst_part = parts[bad_counts[parts].argmax()]
                    return float(window_fraction), dataset.parts[worst_part].name
    return None
