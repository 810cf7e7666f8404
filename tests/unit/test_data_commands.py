"""check, pack and filter."""

import random

import pytest
from support.sources import counted_source

from dsclip.data.find.dataset import Dataset
from dsclip.data.load.bad_samples import BadSampleWatch, find_bad_cluster, too_many_bad


def stops_training(dataset, bad, batch, seed):
    """Whether two epochs meet too many of these bad samples."""
    order, watch = dataset.order(seed), BadSampleWatch(len(dataset), batch, 0.05)
    for first in range(0, 2 * len(dataset), batch):
        numbers = (next(order.candidates(position)) for position in range(first, first + batch))
        if watch.add_batch([{"source": "", "key": str(number)} for number in numbers if number in bad]):
            return True
    return False


SPREAD = random.Random(0).sample(range(4000), 4000)
BAD_SAMPLES = {
    "4%": ([counted_source([25] * 160)], SPREAD[:160], False),
    "exactly 5%": ([counted_source([4000])], SPREAD[:200], False),
    "just above 5%": ([counted_source([25] * 160)], SPREAD[:201], True),
    "nine of twelve": ([counted_source([12])], range(9), False),
    "4%, mostly in one shard": ([counted_source([500] * 8)], [*range(100), *range(500, 3500, 50)], False),
    "4%, all in one large shard": ([counted_source([12_000] * 4)], range(1920), True),
    "1%, all in a source with a high weight": ([counted_source([100], 1), counted_source([3900], 1)], range(40), True),
    "all of a small source": ([counted_source([40]), counted_source([3960])], range(40), False),
}


@pytest.mark.parametrize("case", BAD_SAMPLES)
def test_check_and_training_agree_on_bad_samples(case):
    sources, bad, is_too_many = BAD_SAMPLES[case]
    dataset = Dataset(sources, window=2)
    assert bool(too_many_bad(len(bad), len(dataset), 0.05) or find_bad_cluster(dataset, list(bad), 0.05)) == is_too_many
    # Where bad samples crowd together, the seed decides. Data that passes must never stop a run.
    assert any(stops_training(dataset, set(bad), 32, seed) for seed in range(8)) == is_too_many
