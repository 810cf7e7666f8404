"""Work that a step leaves out: the image replay under the sigmoid loss, locked towers, and equal captions."""

import json
import shutil
from collections import Counter

import numpy as np
import pytest
from support import reference
from support.harness import on_ranks, simulate_gpu, start, words
from support.loading import awkward_shard
from support.many_runs import fit_all
from support.reference import assert_same_update
from support.samples import ds_config, pairs, steps, weights, write_model
from support.stores import small_pieces


def _count_work(runs, on_gpu=False):
    """For each run, the rows that went through each tower, and the images that were decoded."""
    if on_gpu:
        simulate_gpu()
    from dsclip.data import transform
    from dsclip.memory.retry import OutOfMemoryRetry
    from dsclip.models.towers.pair import Towers
    from dsclip.run.loop import Run

    counts, forward, decode, take_step = [], Towers.forward, transform.decode, Run._take_step
    current = Counter()

    def counting(run, batches, number):
        current.clear()
        row = take_step(run, batches, number)
        counts[-1] += current
        return row

    Towers.forward = lambda towers, side, inputs: current.update({side: len(inputs)}) or forward(towers, side, inputs)
    transform.decode = lambda *given, **named: current.update(["decoded"]) or decode(*given, **named)
    Run._take_step = counting
    if not on_gpu:
        OutOfMemoryRetry.rehearse = lambda fitting: None
    for flags in runs:
        counts.append(Counter())
        fit_all([words(flags)])
    return counts


@pytest.mark.cuda
def test_the_sigmoid_step_runs_each_image_once_unless_it_must_filter(job):
    job.model = write_model(job.folder / "siglip", init_logit_bias=-5.0)
    changes = [{}, {"step__shortcuts": False}, {"filter__share": 0.25, "filter__after": 0}, {"model__lock_text": True}]
    runs = [job.flags(ds_config(lr=0.05), **change) for change in changes]
    (counts,) = on_ranks(1, _count_work, runs)
    assert [count["image"] for count in counts] == [32, 56, 56, 32] and counts[0]["decoded"] == 32
    for flags, options in zip(runs, [{}, {}, {"drop": 0.25}, {"locked": reference.TEXT}], strict=True):
        assert_same_update(job, flags["out"], reference.train(job, lr=0.05, sigmoid=True, **options)[0])


@pytest.mark.parametrize(("world", "on_gpu"), [(1, True), (3, False)])
def test_the_one_pass_step_on_a_gpu_and_on_three_ranks(job, world, on_gpu):
    job.model = write_model(job.folder / "siglip", init_logit_bias=-5.0)
    flags = job.flags(ds_config(12, 2, 1, lr=0.05))
    on_ranks(world, _count_work, [flags], on_gpu)
    assert_same_update(job, flags["out"], reference.train(job, 12, lr=0.05, sigmoid=True)[0])


@pytest.mark.parametrize(("world", "stage", "on_gpu"), [(1, 1, True), (2, 3, False)])
def test_a_locked_tower_runs_once_a_run(job, world, stage, on_gpu):
    job.use(pairs(12))
    store = job.folder / "embeddings"
    options = {"config": ds_config(8, 4, stage), "steps": 3, "data__embeddings_dir": store}
    runs = [job.flags(**options, model__lock_image=True), job.flags(**options, model__lock_text=True)]
    image_locked, text_locked = on_ranks(world, _count_work, runs, on_gpu)[0]
    assert image_locked.keys() == {"text"} and text_locked.keys() == {"image", "decoded"}
    for flags, locked in zip(runs, ("visual.", reference.TEXT), strict=True):
        assert_same_update(job, flags["out"], reference.train(job, 8, 3, locked=locked)[0])
    assert len(list(store.glob("*/embeddings.json"))) == 2


@pytest.mark.cuda
def test_stored_embeddings_serve_bad_samples_several_captions_a_queue_and_plain_accumulation(job):
    job.shard = awkward_shard(job.folder / "awkward.tar", 20)
    changes = [{"model__lock_image": True, "queue__size": 8}, {"model__lock_text": True, "step__cache": False}]
    changes[1]["data__augment"] = True
    options = {"config": ds_config(16, 4), "steps": 2}
    runs = [job.flags(**options, **change, step__shortcuts=on) for change in changes for on in (True, False)]
    job.train_many(runs)
    for stored, plain in zip(runs[::2], runs[1::2], strict=True):
        assert "stored" in json.loads((stored["out"] / "run.json").read_text())["summary"]
        assert_same_update(job, stored["out"], weights(plain["out"] / "model"))
        assert [row["bad_samples"] for row in steps(stored["out"])] == [r["bad_samples"] for r in steps(plain["out"])]


def test_the_store_resumes_is_reused_and_is_never_trusted_against_the_data(job):
    from functools import partial

    store = job.folder / "embeddings"
    options = {"steps": 2, "model__lock_image": True, "data__embeddings_dir": store}
    start("train", job.flags(**options), before=partial(small_pieces, 2)).refused("The disk was pulled")
    out = job.train(before=small_pieces, **options)
    assert "piece 1" not in job.last.text and "piece 2\npiece 3" in job.last.text
    assert_same_update(job, out, reference.train(job, steps=2, locked="visual.")[0])

    (folder,) = store.iterdir()
    checksums = np.load(folder / "checksums.npy")
    checksums[7] += 1
    np.save(folder / "checksums.npy", checksums)
    start("train", job.flags(**options)).refused("00007: the sample has changed", f"Delete {folder}")
    shutil.rmtree(store)
    job.train(**options, data__augment=True)
    assert "With --data.augment false it runs once" in job.last.text and not store.exists()


@pytest.mark.parametrize(("world", "stage"), [(1, 0), (2, 2)])
@pytest.mark.cuda
def test_equal_captions_are_encoded_once(job, world, stage):
    job.use([(png, "a dog " * (n % 3 + 1) if n > 2 else text) for n, (png, text) in enumerate(job.pairs)])
    runs = [job.flags(ds_config(32, 2, stage), step__shortcuts=on, queue__size=8) for on in (True, False)]
    merged, plain = on_ranks(world, _count_work, runs)[0]
    assert merged["text"] <= 3 * 6 and plain["text"] == 3 * 32 // world
    assert_same_update(job, runs[0]["out"], reference.train(job, queue=8)[0])
