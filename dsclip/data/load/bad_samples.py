"""When there are too many bad samples. Training and `dsclip check` both go by these rules, so that they agree.

The limit is on the fraction of the whole data set. Training sees only some of it at a time, so it stops when it has
found too many for the whole set, or when its recent samples are further above the limit than chance explains.
"""

import math
from collections import deque
from collections.abc import Sequence

import numpy as np

from dsclip.data.find.dataset import Dataset, SourceSpec
from dsclip.data.order import Order
from dsclip.errors import require

MIN_BAD_SAMPLES = 10
RECENT_SAMPLES = 20_000
# A long run looks at its recent samples a million times, so chance must hardly ever pass this.
STANDARD_DEVIATIONS = 6
EARLY_MARGIN = 0.2
"""A run's first few samples come from a few shards, so they must be this far above the limit to stop it."""
MOST_REMEMBERED = 1_000_000
FORESEEN_EPOCHS = 8


def too_many_bad(bad: int, samples: int, limit: float) -> bool:
    """Whether this many different bad samples are too many for a data set of this size."""
    return bad >= MIN_BAD_SAMPLES and bad > limit * samples


def require_scorable(source: SourceSpec, bad: int, limit: float) -> None:
    """Refuse to score on a source with so many bad samples, since a smaller pool gives higher scores."""
    require(bad < len(source), f"None of the {source.describe()} can be read. `dsclip check` says why.")
    require(
        not too_many_bad(bad, len(source), limit),
        f"{bad:,} of the {source.describe()} are bad, above --data.max_bad_share {limit:g}, so they get no score.\n"
        "`dsclip check` lists them. Repair or remove them, or raise the limit to score on the rest.",
    )


def _margin(drawn: float, limit: float) -> float:
    """How far above the limit the bad fraction of so many consecutive samples may be."""
    chance = STANDARD_DEVIATIONS * math.sqrt(limit * max(0.0, 1 - limit) / min(drawn, RECENT_SAMPLES))
    return chance if drawn >= RECENT_SAMPLES else max(chance, EARLY_MARGIN)


class BadSampleWatch:
    """Training's side of the rules."""

    def __init__(self, samples: int, global_batch: int, limit: float) -> None:
        self._samples, self._global_batch, self._limit = samples, global_batch, limit
        self._recent: deque[int] = deque(maxlen=math.ceil(RECENT_SAMPLES / global_batch))
        self._different: set[int] = set()

    @property
    def is_quiet(self) -> bool:
        """Whether none of the recent samples was bad."""
        return not any(self._recent)

    def add_batch(self, faults: Sequence[dict[str, str]]) -> str:
        """Count a global batch's bad samples. If there have been too many, say how many."""
        self._recent.append(len(faults))
        if len(self._different) < MOST_REMEMBERED:
            self._different.update(hash((fault["source"], fault["key"])) for fault in faults)
        if not faults or len(self._different) < MIN_BAD_SAMPLES:
            return ""
        bad, drawn = sum(self._recent), len(self._recent) * self._global_batch
        has_found_too_many = too_many_bad(len(self._different), self._samples, self._limit)
        if bad / drawn > self._limit + (0 if has_found_too_many else _margin(drawn, self._limit)):
            return f"{bad:,} of the last {drawn:,} samples were bad"
        if has_found_too_many:
            return f"At least {len(self._different):,} of the {self._samples:,} samples are bad"
        return ""


def _might_stop(usual: float, met: float, lasts_for: float, limit: float) -> bool:
    """Whether training might stop where its bad fraction goes from `usual` to `met` for so many samples."""
    among_recent = usual + (met - usual) * min(1, lasts_for / RECENT_SAMPLES)
    # Half of training's margins, since chance moves what training sees in both directions.
    return met > limit + _margin(lasts_for, limit) / 2 or among_recent > limit + _margin(RECENT_SAMPLES, limit) / 2


def crowding(dataset: Dataset, bad_numbers: Sequence[int], limit: float) -> tuple[float, str] | None:
    """Where bad samples might stop training although the whole set keeps to the limit: their fraction, and a part.

    That happens where they crowd into a few large shards, or into a source with a high weight.
    """
    counts = np.diff(dataset.starts)
    bad = np.bincount(dataset.starts.searchsorted(bad_numbers, side="right") - 1, minlength=len(counts))
    usual = [float(stream.fraction) * bad[stream.parts].sum() / stream.samples for stream in dataset.streams]
    for stream, own_usual in zip(dataset.streams, usual, strict=True):
        first, fraction = stream.parts.start, float(stream.fraction)
        order = Order(dataset.starts[first : stream.parts.stop + 1], dataset.window, seed=0)
        for windows in map(order.windows, range(FORESEEN_EPOCHS)):
            for parts in (first + window for window in windows):
                samples = counts[parts].sum()
                met = sum(usual) - own_usual + fraction * bad[parts].sum() / samples
                lasts_for = math.inf if len(windows) == 1 else samples / fraction
                has_no_substitute = met == 1
                is_too_many = len(bad_numbers) >= MIN_BAD_SAMPLES and _might_stop(sum(usual), met, lasts_for, limit)
                if is_too_many or has_no_substitute:
                    return float(met), dataset.parts[parts[bad[parts].argmax()]].name
    return None
