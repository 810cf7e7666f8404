"""Images, the order of samples, and what becomes of bad ones."""

import io
import random
from collections import Counter

import numpy as np
import open_clip
import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support.loading import loader, stream
from support.samples import encoded, image, pairs, write_shards, write_tar

from dsclip.data.images import decode, open_image
from dsclip.data.transform import Transform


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


def test_a_phones_largest_jpeg_decodes_under_pillows_own_limit():
    assert Image.MAX_IMAGE_PIXELS == 1024**3 // 4 // 3  # as Pillow sets it
    jpeg = encoded(Image.new("L", (16320, 12240), 100), "JPEG")
    assert (Transform(8, 8)(jpeg, random.Random(0)) == 100).all()


@pytest.mark.parametrize("resample", [Image.Resampling.BICUBIC, Image.Resampling.BILINEAR])
@pytest.mark.parametrize("size", [(256, 256), (500, 375), (40, 30)])
def test_a_crop_is_within_two_levels_of_pillows(size, resample):
    picture, box = image(0, size, cells=20), (3, 2, size[0] - 1, size[1] - 4)
    expected = np.asarray(picture.crop(box).resize((224, 224), resample), int)
    difference = np.abs(Transform(224, 224, resample)._cropped(picture, box) - expected)
    assert difference.max() <= 2 and difference.mean() < 0.05
