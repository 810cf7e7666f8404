"""A copy is the same picture, however alike the others look, and training skips exactly the copies."""

import itertools
import random

import numpy as np
import pytest
from PIL import Image
from support.loading import TOKENIZER
from support.samples import encoded, image, pairs, write_shard

from dsclip.config import DataConfig, EvalConfig
from dsclip.data.find.resolver import open_dataset
from dsclip.data.find.train_eval import count_copies, open_train_eval_data
from dsclip.data.load.copy_filter import CopyFilter
from dsclip.data.load.readers import TrainingReader
from dsclip.data.same_picture import Picture, is_same_picture
from dsclip.data.transform import Transform
from dsclip.dist.comm import Comm
from scripts.benchmarks.shared import lookalikes
from scripts.benchmarks.shared.lookalikes import ALTERATIONS, KINDS, altered


def shard(path, images):
    return str(write_shard(path, [(each, f"picture {n}") for n, each in enumerate(images)]))


def sides_of(train, val, **flags):
    config = DataConfig(train, val, workers=0, **flags)
    return open_train_eval_data(config, EvalConfig(), Comm()).with_scored_images(config, Comm())


def one_epoch(sides, side=16, augment=True):
    copies = CopyFilter.of(sides)
    reader = TrainingReader(sides.training, Transform(side, side), TOKENIZER, 0, augment, copies)
    return reader(range(len(sides.training)), None)


def assert_only_the_copies_are_skipped(folder, distinct, scored, copied):
    alterations = itertools.cycle(ALTERATIONS)
    copies = [scored[0], *(altered(each, next(alterations)) for each in scored[:copied])]
    sides = sides_of(shard(folder / "train.tar", distinct + copies), shard(folder / "val.tar", scored))
    assert len(sides.validation) == len(scored) and not sides.left_out
    # Training decodes a JPEG at a size that follows the model's, and the verdicts must not.
    for side, augment in ((16, True), (64, True), (64, False)):
        piece = one_epoch(sides, side, augment)
        assert set(piece.sample_ids) == set(range(len(distinct)))
        assert piece.skipped_copies == len(copies) and not piece.bad_samples


@pytest.mark.parametrize("kind", KINDS)
def test_among_images_that_look_alike_only_the_copies_are_skipped(tmp_path, kind):
    drawn = [KINDS[kind](number) for number in random.Random(0).sample(range(10_000), 28)]
    assert_only_the_copies_are_skipped(tmp_path, drawn[:12], drawn[12:], len(ALTERATIONS))


def test_among_real_photographs_only_the_copies_are_skipped(real_data, tmp_path):
    photographs = open_dataset(str(real_data / "flickr8k/train"), DataConfig(workers=0))
    originals = [photographs.read(number).image for number in range(300)]
    assert_only_the_copies_are_skipped(tmp_path, originals[:200], originals[200:], 40)


def test_lossless_frames_that_differ_faintly_are_no_copies(tmp_path):
    scene = np.asarray(image(0, (64, 64))) // 2
    frames = [encoded(Image.fromarray(scene + np.asarray(image(n, (64, 64), cells=8)) // 64)) for n in range(1, 31)]
    sides = sides_of(shard(tmp_path / "a.tar", frames[:20]), shard(tmp_path / "b.tar", frames[17:]))
    assert count_copies(sides, DataConfig(workers=0), Comm()) == 3


def test_one_changed_digit_makes_another_picture():
    first, second = (Picture.of(lookalikes.page(["Invoice 1000", f"3 x glue at 1{digit}.50"])) for digit in (2, 7))
    assert not is_same_picture(first, second) and is_same_picture(first, first)


def test_a_shard_of_nothing_but_copies_gets_substitutes_from_the_others(tmp_path):
    for number in range(3):
        write_shard(tmp_path / f"train/{number}.tar", pairs(20, 20 * number), 20 * number)
    sides = sides_of(str(tmp_path / "train"), str(tmp_path / "train/2.tar"), window=1)
    piece = one_epoch(sides)
    assert len(sides.validation) == piece.skipped_copies == 20 and set(piece.sample_ids) == set(range(40))


def test_beside_a_source_that_is_split_a_benchmark_stays_whole(tmp_path):
    both = str(write_shard(tmp_path / "both.tar", pairs(50)))
    benchmark = str(write_shard(tmp_path / "benchmark.tar", pairs(10, 45)))
    sides = sides_of(both, [both, benchmark])
    assert [len(source) for source in sides.validation.sources] == [10, 10] and len(sides.training) == 40
    trained = {sides.training.read(number).image for number in one_epoch(sides).sample_ids}
    assert trained.isdisjoint(sides.validation.read(number).image for number in range(20))


def test_groups_hold_an_image_with_its_copies_and_no_lookalike(tmp_path):
    pages = [lookalikes.form(number) for number in range(6)]
    sides = sides_of(None, shard(tmp_path / "a.tar", [*pages, pages[1], altered(pages[1], "x0.5"), pages[4]]))
    assert sides.scored_images.copy_finder.duplicate_groups() == [[1, 6, 7], [4, 8]]


def test_a_placeholder_is_no_reduced_copy_of_a_faint_picture(tmp_path):
    faint = [encoded(Image.fromarray(np.asarray(image(n, (64, 64))) // 8 + 100)) for n in range(4)]
    dot = encoded(Image.new("RGB", (1, 1), (116,) * 3))
    for train, val in ((faint, [dot]), ([dot, dot], faint)):
        sides = sides_of(shard(tmp_path / f"a{len(val)}.tar", train), shard(tmp_path / f"b{len(val)}.tar", val))
        assert count_copies(sides, DataConfig(workers=0), Comm()) == 0 and not sides.left_out
