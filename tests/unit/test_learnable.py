"""Data from which nothing can be learnt is named with its cause, and sound data never is."""

import open_clip
import pytest
from support.published import word_tokenizer
from support.samples import pairs, write_shard
from support.sources import delimited, lay_out

from dsclip.config import DataConfig
from dsclip.data.find.resolver import open_dataset
from dsclip.data.load.learnable import describe_unlearnable_data

CLIP = open_clip.SimpleTokenizer()
IMAGES = [png for png, _ in pairs(200)]
PREAMBLE = "This picture is part of a catalogue, and what follows describes it in detail. " * 6


@pytest.fixture(scope="module")
def english(tmp_path_factory):
    """A tokenizer that knows a few English words."""
    folder = tmp_path_factory.mktemp("tokenizer")
    word_tokenizer(is_clip=True).save_pretrained(folder)
    return open_clip.tokenizer.HFTokenizer(str(folder), context_length=16)


def verdict(source, tokenizer=CLIP, window=32, **options):
    return describe_unlearnable_data(
        open_dataset(str(source), DataConfig(workers=0, window=window)), tokenizer, **options
    )


def captioned(folder, caption_of, count=16):
    return write_shard(folder / "data.tar", [(png, caption_of(n)) for n, png in enumerate(IMAGES[:count])])


@pytest.mark.parametrize(
    ("caption_of", "cause"),
    [
        (lambda n: "a product photo", "no pair has a negative, since all have one caption"),
        (lambda n: f"{PREAMBLE}It shows item {n}.", "the same 77 tokens"),
        (lambda n: ("A dog", "a  dog")[n % 2], "the same 77 tokens"),
        (lambda n: f"street/{n}.jpg", "files' names"),
        (lambda n: f"C:\\My Own Photos\\IMG {n}.JPG", "files' names"),
        (lambda n: f"https://shop.invalid/{n}.webp?v=3", "files' names"),
        (lambda n: f"{n:05d}", "files' names"),
    ],
)
def test_captions_that_teach_nothing(tmp_path, caption_of, cause):
    assert cause in verdict(captioned(tmp_path, caption_of))


@pytest.mark.parametrize(
    "caption_of",
    [
        lambda n: f"IMG_{n}.jpg" if n % 3 == 0 else f"a dog number {n}",
        lambda n: f"Eiffel Tower at night {n}.jpg",
        lambda n: "a faulty part" if n == 77 else "a sound part",
        lambda n: f"item {n}. {PREAMBLE}",
        lambda n: f"第{n}只狗在草地上奔跑",
    ],
)
def test_captions_that_are_odd_but_sound(tmp_path, caption_of):
    assert verdict(captioned(tmp_path, caption_of, 200)) == ""


def test_a_tokenizer_must_know_most_captions(tmp_path, english):
    cause = verdict(captioned(tmp_path, lambda n: f"一只狗 在 草地上 奔跑 {n % 10}"), english)
    assert "cannot read the captions. 80%" in cause and "--model.text_tower sentence-transformers/" in cause
    assert verdict(captioned(tmp_path / "few", lambda n: f"red dog 狗 {n}" if n % 4 else "狗"), english) == ""


def test_classes_need_a_second_one_wherever_it_lies(tmp_path):
    rows = [(f"{n}.png", "dog" if n < 40 else "cat") for n in range(41)]
    lay_out(tmp_path, {name: png for (name, _), png in zip(rows, IMAGES, strict=False)})
    lay_out(tmp_path, {"two.csv": delimited(rows, ("image", "label"))})
    assert verdict(tmp_path / "two.csv") == ""
    for number in range(4):  # the first window has one caption, and the data has four
        write_shard(tmp_path / f"sorted/{number}.tar", [(png, f"kind {number}") for png in IMAGES[:40]])
    assert verdict(tmp_path / "sorted", window=1) == ""


def test_one_image_has_no_negative_and_a_teacher_needs_none(tmp_path):
    source = write_shard(tmp_path / "a.tar", [(IMAGES[0], f"a dog number {n}") for n in range(8)])
    assert "all have one image" in verdict(source)
    assert verdict(source, needs_negatives=False) == ""
