"""Each batch holds each source in its fraction, and a run keeps the order that it began with."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.loading import TOKENIZER
from support.samples import pairs, write_shard
from support.sources import counted_source

from dsclip.cli.parsing import parse
from dsclip.config import DataConfig, EvalConfig
from dsclip.data.find.dataset import Dataset, SourceSpec
from dsclip.data.find.resolver import open_dataset
from dsclip.data.find.train_eval import open_train_eval_data
from dsclip.data.load.readers import TrainingReader
from dsclip.data.transform import Transform
from dsclip.dist.comm import Comm
from dsclip.errors import UserError


def drawn(dataset, positions, seed=0):
    order = dataset.order(seed)
    return np.array([next(order.candidates(position)) for position in positions])


@pytest.mark.parametrize("world", [1, 2, 8, 64])
def test_weights_hold_in_every_batch_on_any_number_of_ranks_and_after_a_resume(world):
    dataset = Dataset([counted_source([1000], 0.25), counted_source([10_000] * 100, 0.75)], window=2)
    local = 1024 // world
    for step in (0, 1, 3, 4, 26, 1302, 10**7):  # 1,302 is where the large source's second epoch begins
        # An order made anew for each step is what a resumed run has.
        batch = drawn(dataset, range(step * 1024, (step + 1) * 1024))
        assert (batch < 1000).sum() == 256
        assert all((own < 1000).sum() == local // 4 for own in batch.reshape(world, local))


def test_a_table_beside_many_shards_keeps_its_fraction_throughout():
    table, shards = counted_source([2000], kind="table"), counted_source([25] * 320)
    for sources in ([table, shards], [SourceSpec("both", table.parts + shards.parts)]):
        epoch = drawn(Dataset(sources, window=32), range(10_000))
        assert set((epoch < 2000).reshape(-1, 100).sum(1)) == {20} and sorted(epoch) == list(range(10_000))


@given(
    st.lists(st.tuples(st.lists(st.integers(1, 9), min_size=1, max_size=5), st.integers(1, 20)), min_size=1, max_size=5)
)
def test_each_source_goes_through_whole_epochs_at_its_own_pace(described):
    total = sum(weight for _, weight in described)
    dataset = Dataset([counted_source(counts, weight) for counts, weight in described], window=2)
    numbers = drawn(dataset, range(5 * total))
    for index, (_, weight) in enumerate(described):
        own, size = numbers[dataset.sources_of(numbers) == index], len(dataset.sources[index])
        assert len(own) == 5 * weight
        assert all(len(set(own[at : at + size])) == len(own[at : at + size]) for at in range(0, len(own), size))


def test_the_mixed_order_is_fixed_for_good():
    dataset = Dataset([counted_source([5], 1), counted_source([4] * 6, 2)], window=2)
    assert drawn(dataset, range(9)).tolist() == [6, 8, 1, 12, 11, 2, 9, 10, 4]


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("train --data.train a b --data.weights 1", "one number for each value of --data.train: 2, not 1"),
        ("train --data.train a b --data.weights 1 0", "must be above 0"),
        ("train --data.train a b --data.weights 1 nan", "weights"),
        ("train --data.train a b --data.weights 1 much", "weights"),
        ("pack a b --out c --data.weights 1 2", "reads each sample once"),
    ],
)
def test_weights_that_make_no_sense_are_refused(typed, message):
    command, *flags = typed.split()
    with pytest.raises(UserError, match=message):
        parse(command, flags)


def test_nothing_is_held_out_of_no_data():
    with pytest.raises(UserError, match=r"holds images out of --data\.train"):
        open_train_eval_data(DataConfig(val_fraction=0.1), EvalConfig(), Comm())


def test_values_that_a_shell_made_of_one_pattern_are_one_source(tmp_path):
    names = ["00000.tar", "00001.tar", "flickr8k.tar", "flickr30k.tar"]
    paths = [str(write_shard(tmp_path / name, pairs(2, 2 * number))) for number, name in enumerate(names)]
    assert list(map(len, open_dataset(paths, DataConfig(workers=0)).sources)) == [4, 2, 2]


def test_a_small_source_without_a_good_sample_borrows_its_substitutes(tmp_path):
    sources = [write_shard(tmp_path / "broken.tar", [(b"x", "a")] * 2), write_shard(tmp_path / "good.tar", pairs(30))]
    dataset = open_dataset(list(map(str, sources)), DataConfig(workers=0))
    piece = TrainingReader(dataset, Transform(4, 4), TOKENIZER, 0, True)(range(32), np.zeros((32, 4, 4, 3), np.uint8))
    assert len(piece.bad_samples) == 2 and Counter(piece.sample_ids).keys() == set(range(2, 32))
