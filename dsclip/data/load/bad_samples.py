"""The rules for when a data set has too many bad samples. Training and `dsclip check` share them, so that they agree.

The limit, --data.max_bad_share, is a fraction of the whole data set. Training sees only some of that at a time, so it
stops when it has found too many for the whole set, or when its recent samples are further above the limit than chance
explains.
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
    deviation = math.sqrt(limit * max(0.0, 1 - limit) / min(sample_count, RECENT_SAMPLES))
    margin = STANDARD_DEVIATIONS * deviation
    return margin if sample_count >= RECENT_SAMPLES else max(margin, EARLY_MARGIN)


class BadSampleWatch:
    """Counts the bad samples that training meets, and reports when they are too many."""

    def __init__(self, samples: int, global_batch: int, limit: float) -> None:
        """`samples` is the size of the data set, and `limit` is --data.max_bad_share."""
        self._sample_count, self._global_batch, self._limit = samples, global_batch, limit
        self._recent_counts: deque[int] = deque(maxlen=math.ceil(RECENT_SAMPLES / global_batch))
        """The number of bad samples in each recent batch."""
        self._bad_sample_hashes: set[int] = set()

    @property
    def has_no_recent_faults(self) -> bool:
        """Whether none of the recent samples was bad."""
        return not any(self._recent_counts)

    def add_batch(self, faults: Sequence[dict[str, str]]) -> str:
        """Counts a global batch's bad samples. Returns a message if they are now too many, else the empty string."""
        self._recent_counts.append(len(faults))
        if len(self._bad_sample_hashes) < MAX_REMEMBERED_SAMPLES:
            self._bad_sample_hashes.update(hash((fault["source"], fault["key"])) for fault in faults)
        distinct_bad = len(self._bad_sample_hashes)
        if not faults or distinct_bad < MIN_BAD_SAMPLES:
            return ""
        recent_bad = sum(self._recent_counts)
        recent_samples = len(self._recent_counts) * self._global_batch
        has_found_too_many = too_many_bad(distinct_bad, self._sample_count, self._limit)
        margin = 0 if has_found_too_many else _margin(recent_samples, self._limit)
        if recent_bad / recent_samples > self._limit + margin:
            return f"{recent_bad:,} of the last {recent_samples:,} samples were bad"
        if has_found_too_many:
            return f"At least {distinct_bad:,} of the {self._sample_count:,} samples are bad"
        return ""


def _might_stop(usual_fraction: float, window_fraction: float, duration: float, limit: float) -> bool:
    """Returns whether training might stop if its bad fraction goes to `window_fraction` for `duration` samples."""
    recent_fraction = usual_fraction + (window_fraction - usual_fraction) * min(1, duration / RECENT_SAMPLES)
    # Half of training's margins, since chance moves what training sees in both directions.
    stops_at_start = window_fraction > limit + _margin(duration, limit) / 2
    stops_later = recent_fraction > limit + _margin(RECENT_SAMPLES, limit) / 2
    return stops_at_start or stops_later


def find_bad_cluster(dataset: Dataset, bad_numbers: Sequence[int], limit: float) -> tuple[float, str] | None:
    """Looks for a window whose bad samples might stop training, even though the whole data set is within the limit.

    That happens where they cluster in a few large shards, or in a source with a high weight. Returns the bad fraction
    that training would see in such a window and the name of the window's worst part, or None if there is none.
    """
    part_sizes = np.diff(dataset.starts)
    part_of_bad_sample = dataset.starts.searchsorted(bad_numbers, side="right") - 1
    bad_counts = np.bincount(part_of_bad_sample, minlength=len(part_sizes))
    # What each stream contributes to the bad fraction of the samples that training draws.
    contributions = [
        float(stream.fraction) * bad_counts[stream.parts].sum() / stream.samples for stream in dataset.streams
    ]
    usual_fraction = sum(contributions)
    has_enough_to_stop = len(bad_numbers) >= MIN_BAD_SAMPLES
    for stream, contribution in zip(dataset.streams, contributions, strict=True):
        first_part, stream_share = stream.parts.start, float(stream.fraction)
        order = Order(dataset.starts[first_part : stream.parts.stop + 1], dataset.window, seed=0)
        for windows in map(order.windows, range(SIMULATED_EPOCHS)):
            for parts in (first_part + window for window in windows):
                window_size = part_sizes[parts].sum()
                window_fraction = usual_fraction - contribution + stream_share * bad_counts[parts].sum() / window_size
                duration = math.inf if len(windows) == 1 else window_size / stream_share
                has_no_substitute = window_fraction == 1
                is_too_many = has_enough_to_stop and _might_stop(usual_fraction, window_fraction, duration, limit)
                if is_too_many or has_no_substitute:
                    worst_part = parts[bad_counts[parts].argmax()]
                    return float(window_fraction), dataset.parts[worst_part].name
    return None
