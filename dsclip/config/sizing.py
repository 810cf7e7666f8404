"""The default batch size, length and evaluation interval of a run from pretrained weights.

docs/benchmarks.md has the measurements behind these rules.
"""

import math

MIN_BATCH, MAX_BATCH = 16, 32768
DEFAULT_EPOCHS, MAX_EPOCHS = 4, 10
TARGET_STEPS = 50
"""A small data set gets extra epochs, up to `MAX_EPOCHS`, to reach this many steps."""
MIN_STEPS = 16
"""A tiny data set gets as many epochs as this many steps take."""
HEAD_STEPS_PER_EPOCH = 4
MAX_PAIRS_SEEN = 200_000
"""A large data set gets fewer epochs, but at least one, so that the run sees no more pairs than this."""
EVALUATIONS_PER_RUN = 4
MAX_STEPS_BETWEEN_EVALUATIONS = 1000


def default_batch(samples: int, ranks: int, only_heads: bool = False) -> int:
    """Returns the default global batch: a power of two near sqrt(samples), rounded to a multiple of `ranks`.

    A run that trains only heads gets a larger one, since its steps are cheap and it gains from many negatives.
    """
    target = samples / HEAD_STEPS_PER_EPOCH if only_heads else math.sqrt(samples)
    power_of_two = 2 ** int(math.log2(target))
    batch = min(max(power_of_two, MIN_BATCH), MAX_BATCH, samples)
    return max(2, batch // ranks * ranks, ranks)


def default_steps(samples: int, batch: int) -> int:
    """Returns the default number of steps for a data set of `samples` and a global batch of `batch`."""
    pairs_seen = min(DEFAULT_EPOCHS * samples, MAX_PAIRS_SEEN)
    pairs_seen = max(pairs_seen, samples)  # at least one epoch
    steps_for_small_set = min(TARGET_STEPS, MAX_EPOCHS * samples // batch)
    return max(pairs_seen // batch, steps_for_small_set, MIN_STEPS)


def steps_between_evaluations(steps: int) -> int:
    """Returns the default --eval.every for a run of `steps`."""
    return min(MAX_STEPS_BETWEEN_EVALUATIONS, math.ceil(steps / EVALUATIONS_PER_RUN))
