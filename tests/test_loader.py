"""Images, the order of samples, and what becomes of bad ones."""

import io
import os
import random
import resource
import struct
import tempfile
import zlib
from collections import Counter
from contextlib import closing
from pathlib import Path

import numpy as np
import open_clip
import psutil
import pytest
import torch
from harness import on_ranks, start
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image
from samples import ds_config, encoded, image, pairs, rows, steps, write_shard, write_shards, write_tar

from dsclip.config import DataConfig
from dsclip.data.images import decode, open_image
from dsclip.data.loader import Loader
from dsclip.data.readers import TrainingReader
from dsclip.data.sample import BadSample
from dsclip.data.sources.discovery import open_dataset
from dsclip.data.transform import Transform

TOKENIZER = open_clip.SimpleTokenizer(context_length=16)


def loader(source, share, workers=0, seed=0, **options):
    dataset = open_dataset(str(source), DataConfig(**{"workers": 0, "window": 2} | options))
    return closing(Loader(TrainingReader(dataset, Transform(8, 8), TOKENIZER, seed, True), share, workers))


def stream(source, batch, count, world=1, workers=0, **options):
    """For each step, the sample, caption and pixels of each pair, rank after rank."""
    share, found = batch // world, [[] for _ in range(count)]
    for rank in range(world):
        with loader(source, share, workers, **options) as own:
            firsts = range(rank * share, count * batch, batch)
            for step, got in zip(found, own.batches(range(at, at + share) for at in firsts), strict=True):
                step += zip(
                    got.sample_ids.tolist(),
                    got.captions,
                    (p.numpy().tobytes() for p in got.pixels.whole()),
                    strict=True,
                )
    return found


@settings(max_examples=6)
@given(st.lists(st.integers(1, 20), min_size=1, max_size=12))
@example([10, 37, 100])
def test_batches_do_not_depend_on_ranks_or_workers_and_each_epoch_is_whole(sizes):
    with tempfile.TemporaryDirectory() as folder:
        total = sum(sizes)
        write_shards(Path(folder), sizes)
        plain = stream(folder, 12, total // 6 + 1)
        for world, workers in ((2, 1), (3, 0), (1, 4)):
            assert stream(folder, 12, len(plain), world, workers) == plain
    numbers = [number for batch in plain for number, *_ in batch]
    assert sorted(numbers[:total]) == sorted(numbers[total : 2 * total]) == list(range(total))


def test_the_order_differs_by_epoch_and_seed_and_is_fixed_for_good(tmp_path):
    write_shards(tmp_path, [4] * 12)
    first, other = ([[pair[0] for pair in batch] for batch in stream(tmp_path, 48, 3, seed=seed)] for seed in (0, 1))
    assert len({tuple(epoch) for epoch in first + other}) == 6
    # A checkpoint stores only a count, so another order would break every resumed run.
    assert first[0][:6] == [29, 30, 47, 44, 46, 28]


def test_one_of_several_captions_is_drawn_by_the_seed(tmp_path):
    write_tar(tmp_path / "a.tar", [("0.png", pairs(1)[0][0]), ("0.json", '{"captions": ["a", "b", "c"]}')])
    (batch,) = stream(tmp_path, 90, 1)
    counts = Counter(caption for _, caption, _ in batch)
    assert counts.keys() == set("abc") and min(counts.values()) > 15 and len({pixels for *_, pixels in batch}) > 3


def test_the_remainder_carries_into_the_next_epoch(job):
    job.use(pairs(65))
    assert [row["samples"] for row in steps(job.train(steps=None, epochs=3))] == [32, 64, 96, 128, 160, 192]


def test_one_shard_feeds_two_ranks_of_four_workers(job):
    many, none = (steps(job.train(world=2, steps=2, data__workers=workers)) for workers in (4, 0))
    assert [row["loss"] for row in many] == [row["loss"] for row in none]


def test_bad_samples_are_replaced_counted_and_listed(job):
    samples = [(encoded(image(number, (64, 64)), "JPEG"), f"image {number}") for number in range(100)]
    samples[7] = (samples[7][0][: len(samples[7][0]) * 3 // 4], "cut")
    samples[8], samples[9] = (samples[8][0], "café".encode("latin-1")), (samples[9][0], " \n")
    samples[10] = (samples[10][0], "long " * 30)
    job.use(samples)
    out = job.train(ds_config(100, 25), world=2, data__workers=1)
    faults = {fault["key"]: fault for fault in rows(out, "bad_samples.jsonl")}
    for key, cause in (("00007", "does not decode"), ("00008", "--data.encoding"), ("00009", "empty")):
        assert cause in faults[key]["cause"] and faults[key]["source"] == str(job.shard)
    assert (steps(out)[0]["bad_samples"], len(faults), steps(out)[0]["truncated_captions"]) == (3, 3, 1)


def test_too_many_bad_samples_stop_every_rank(job):
    job.use([(png if number % 2 else b"not an image", text) for number, (png, text) in enumerate(job.pairs)])
    start("train", job.flags(), world=2).refused("16 of the last 32 samples were bad", "--data.max_bad_share")


def test_a_shard_that_goes_missing_ends_every_rank_with_its_name(job):
    folder = write_shards(job.folder / "shards", [32] * 3)
    ranks = start("train", job.flags(data__train=folder, data__window=1, steps=5000, data__workers=1), world=2)
    ranks.wait_for("length")
    (folder / "00001.tar").unlink()
    ranks.refused("00001.tar")


def test_memory_and_open_files_level_off(tmp_path):
    write_shards(tmp_path, [25] * 8)
    with loader(tmp_path, 30, workers=2) as own:
        used, family = [], [psutil.Process(), *psutil.Process().children()]
        for _ in own.batches(range(at, at + 30) for at in range(0, 30 * 200, 200)):
            used.append((sum(p.num_fds() for p in family), sum(p.memory_info().rss for p in family)))
    assert used[-1][0] <= used[5][0] + 4 and used[-1][1] < used[5][1] + 2**24


GREY = Image.new("L", (6, 4), 100)
MODES = {
    "grey": (encoded(GREY), 100),
    "palette": (encoded(GREY.convert("RGB").quantize(), "GIF"), 100),
    "bilevel": (encoded(Image.new("1", (6, 4), 1)), 255),
    "transparent": (encoded(Image.new("RGBA", (6, 4), (0, 0, 0, 0))), 255),
    "half-transparent grey": (encoded(Image.new("LA", (6, 4), (0, 128))), 127),
    "cmyk": (encoded(GREY.convert("CMYK"), "JPEG"), 100),
    "16-bit": (encoded(Image.new("I;16", (6, 4), 100 * 257)), 100),
    "float": (encoded(Image.new("F", (6, 4), 100 / 255), "TIFF"), 100),
    "webp": (encoded(GREY, "WEBP", lossless=True), 100),
}


@pytest.mark.parametrize("mode", MODES)
def test_images_in_every_mode(mode):
    data, level = MODES[mode]
    for rng in (None, random.Random(0)):
        pixels = Transform(4, 4)(data, rng)
        assert pixels.shape == (4, 4, 3) and pixels.dtype == np.uint8 and abs(pixels.astype(int) - level).max() <= 1


def test_a_phones_rotation_is_undone():
    exif = Image.Exif()
    exif[0x0112] = 6
    stored = encoded(image(0).transpose(Image.Transpose.ROTATE_90), exif=exif)
    assert decode(open_image(stored)).tobytes() == image(0).tobytes()


@given(st.integers(5, 90), st.integers(5, 90), st.sampled_from(["shortest", "longest", "squash"]))
def test_the_evaluation_transform_is_open_clips(width, height, mode):
    stock = open_clip.image_transform(16, is_train=False, mean=(0,) * 3, std=(1,) * 3, resize_mode=mode)
    expected = (stock(image(0, (width, height))) * 255).round().byte().permute(1, 2, 0)
    assert torch.equal(torch.tensor(Transform(16, 16, resize_mode=mode)(encoded(image(0, (width, height))))), expected)


def test_reduced_size_decoding_gives_nearly_the_full_sizes_crop():
    jpeg = encoded(image(0, (1600, 1200)), "JPEG")
    reduced, full = (
        Transform(64, 64)(data, random.Random(1)) for data in (jpeg, encoded(Image.open(io.BytesIO(jpeg))))
    )
    assert decode(open_image(jpeg), 64).size == (200, 150) and abs(reduced.astype(int) - full).mean() < 1.5


@pytest.mark.quick
def test_a_phones_largest_jpeg_decodes_under_pillows_own_limit():
    assert Image.MAX_IMAGE_PIXELS == 1024**3 // 4 // 3  # as Pillow sets it
    jpeg = encoded(Image.new("L", (16320, 12240), 100), "JPEG")
    assert (Transform(8, 8)(jpeg, random.Random(0)) == 100).all()


def _open_oversized(shard):
    used = psutil.Process().memory_info().vms
    resource.setrlimit(resource.RLIMIT_AS, (used + 2**28,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (int(sum(os.times()[:2])) + 20,) * 2)
    dataset, causes = open_dataset(str(shard), DataConfig(workers=0)), []
    for number in range(len(dataset)):
        with pytest.raises(BadSample) as refusal:
            Transform(224, 224)(dataset.read(number).image)
        causes.append(str(refusal.value))
    return causes


def test_oversized_images_and_members_are_refused_under_a_cap(tmp_path):
    def claiming(side):
        png = encoded(GREY)
        header = b"IHDR" + struct.pack(">II", side, side) + png[24:29]
        return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]

    samples = [(claiming(12_000), "a"), (claiming(100_000), "b"), (encoded(GREY), "c" * 2**23)]
    (causes,) = on_ranks(1, _open_oversized, write_shard(tmp_path / "a.tar", samples))
    assert len(causes) == 3 and all("limit" in cause for cause in causes)
