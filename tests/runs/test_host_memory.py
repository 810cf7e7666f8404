"""However few images the host keeps, a step gets the same pixels."""

import math
import random
import tempfile
from contextlib import closing
from functools import partial
from pathlib import Path

import open_clip
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support import reference
from support.harness import on_ranks, simulate_gpu, words
from support.loading import awkward_shard
from support.many_runs import fit_all
from support.reference import assert_same_update
from support.samples import ds_config, encoded, image, pairs, rows, steps, write_model, write_shards

from dsclip.config import DataConfig
from dsclip.data.find.resolver import open_dataset
from dsclip.data.load.buffer import BufferPlan
from dsclip.data.load.loader import Loader
from dsclip.data.load.readers import TrainingReader
from dsclip.data.transform import Transform
from dsclip.errors import UserError
from dsclip.objective.tiles import spans

TOKENIZER = open_clip.SimpleTokenizer(context_length=16)
TRANSFORM = Transform(16, 16)


def reader_of(source):
    return TrainingReader(open_dataset(str(source), DataConfig(workers=0, window=2)), TRANSFORM, TOKENIZER, 0, True)


def plain_batches(source, size, count):
    with closing(Loader(reader_of(source), size, 0)) as loader:
        for batch in loader.batches(range(at, at + size) for at in range(0, count * size, size)):
            yield batch.pixels.whole(), batch.tokens, batch.sample_ids


@settings(max_examples=12)
@given(st.integers(1, 30), st.integers(1, 7), st.floats(0, 1), st.integers(0, 4), st.integers(1, 9), st.integers(0, 2))
@example(30, 4, 0.5, 2, 7, 2)
@example(30, 4, 1.0, 0, 7, 2)
def test_any_buffer_gives_the_same_pixels_also_after_a_pass_breaks_off(size, piece, kept, ahead, chunk, workers):
    pieces = math.ceil(size / piece)
    small = BufferPlan(size, piece, round(kept * pieces), min(ahead, pieces), streamed_pieces=2)
    with tempfile.TemporaryDirectory() as folder:
        shard, cuts = awkward_shard(Path(folder, "a.tar")), spans(size, chunk)
        with closing(Loader(reader_of(shard), size, workers, small)) as loader:
            batches = loader.batches(range(at, at + size) for at in range(0, 3 * size, size))
            for batch, (pixels, tokens, _) in zip(batches, list(plain_batches(shard, size, 3)), strict=True):
                assert torch.equal(batch.tokens, tokens) and torch.equal(batch.pixels.whole(), pixels)
                broken_off = batch.pixels.chunks(cuts, is_last_use=True)
                for _ in cuts[::2]:
                    next(broken_off)
                assert torch.equal(torch.cat(list(batch.pixels.chunks(cuts, is_last_use=True))), pixels)


@given(st.integers(0, 10**5), st.integers(1, 10**5), st.integers(0, 32))
def test_a_buffer_keeps_to_its_budget_and_never_holds_two_large_batches(images, size, workers):
    least, found = BufferPlan.for_capacity(0, size, workers), BufferPlan.for_capacity(images, size, workers)
    assert found.image_count <= max(images, least.image_count) and least.image_count <= max(1100, 65 * 64)
    assert found.kept_pieces == sum(map(found.keeps, range(found.piece_count)))
    assert BufferPlan.for_capacity(math.inf, size, workers).image_count <= 1.41 * (size + least.piece_size) + 2 * max(
        least.image_count, 64
    )


def test_the_next_batch_is_loaded_as_the_last_pass_frees_rows(tmp_path):
    write_shards(tmp_path, [40])
    with closing(
        Loader(reader_of(tmp_path), 20, 0, BufferPlan(20, 2, kept_pieces=10, preloaded_pieces=4, streamed_pieces=1))
    ) as loader:
        started, start = [], loader.start_reading
        loader.start_reading = lambda positions, *rest: started.append(positions.start) or start(positions, *rest)
        batch = next(loader.batches([range(20), range(20, 40)]))
        batch.pixels.whole()
        assert started == list(range(0, 28, 2))
        next(batch.pixels.chunks(spans(20, 6), is_last_use=True))
        assert started == list(range(0, 34, 2))


def test_an_image_that_changes_between_two_passes_is_an_error(tmp_path):
    for number, (png, caption) in enumerate(pairs(4)):
        (tmp_path / f"{number}.png").write_bytes(png)
        (tmp_path / f"{number}.txt").write_text(caption)
    dataset = open_dataset(str(tmp_path), DataConfig(workers=0, accept_changes=True))
    reader = TrainingReader(dataset, TRANSFORM, TOKENIZER, 0, True)
    with closing(Loader(reader, 4, 0, BufferPlan(4, 2, 0, 0, 1))) as loader:
        batch = next(loader.batches([range(4)]))
        (tmp_path / "2.png").write_bytes(pairs(1, 9)[0][0])
        with pytest.raises(UserError, match=r"2\.png: the sample has changed in the middle of a step"):
            batch.pixels.whole()


def test_a_scan_draws_what_a_decode_draws():
    jpeg, scanned, decoded = encoded(image(0, (300, 90)), "JPEG"), random.Random(0), random.Random(0)
    TRANSFORM.decode(jpeg, scanned)
    TRANSFORM(jpeg, decoded)
    assert scanned.random() == decoded.random() != random.Random(0).random()


def _fit_keeping(runs, on_gpu=False):
    """Each run keeps this fraction of its pixels. A real budget cannot be so fine, beside the process itself."""
    if on_gpu:
        simulate_gpu()
    for kept, flags in runs:
        BufferPlan.for_capacity = lambda _, size, workers, kept=kept: BufferPlan(
            size, 3, round(kept * math.ceil(size / 3)), 1, 2
        )
        fit_all([flags])


@pytest.mark.parametrize("world", [1, 2])
def test_sgd_steps_equal_the_reference_with_all_some_or_none_of_the_pixels_kept(job, world):
    """With augmentation, bad samples, both losses, every stage, and a resume after the first step."""
    job.model = write_model(job.folder / "biased", init_logit_bias=-5.0)
    job.shard = awkward_shard(job.folder / "awkward.tar", 12)
    batches = list(plain_batches(job.shard, 12, 2))
    runs, outs = [], {}
    for stage in range(4):
        for turn, kind in enumerate(("softmax", "sigmoid")):
            kept = (1, 0.5, 0)[(stage + turn + world) % 3]
            config = ds_config(12, 2 if world == 2 else 4, stage, lr=0.05, scheduler=reference.CONSTANT)
            flags = job.flags(config, loss__kind=kind, data__augment=True, data__workers=stage % 2)
            runs += [(kept, words(flags)), (1 - kept, words(flags | {"steps": 2}))]
            outs[flags["out"]] = kind
    on_ranks(world, _fit_keeping, runs)
    for kind in ("softmax", "sigmoid"):
        expected, losses = reference.train(job, 12, 2, 0.05, sigmoid=kind == "sigmoid", batches=batches, decay=False)
        for out in (out for out in outs if outs[out] == kind):
            assert_same_update(job, out, expected)
            assert [row["loss"] for row in steps(out)] == pytest.approx(losses, rel=1e-5)
            assert len(rows(out, "bad_samples.jsonl")) == 2


def test_decoding_again_on_the_gpu_with_a_queue(job):
    flags = job.flags(ds_config(8, 2, 1), queue__size=8, steps=2)
    on_ranks(1, partial(_fit_keeping, on_gpu=True), [(0.4, words(flags))])
    assert_same_update(job, flags["out"], reference.train(job, 8, 2, queue=8)[0])


def test_a_batch_beyond_the_budget_is_decoded_again_and_the_summary_says_so(job):
    job.model = write_model(job.folder / "wide", vision_cfg={"image_size": 1024, "patch_size": 128, "width": 16})
    out = job.train(ds_config(16, 2), host_memory="1.8GiB")
    assert "the rest are decoded again" in job.last.text
    assert_same_update(job, out, reference.train(job, 16)[0])
