"""What a program hands to `dsclip.fit` gives the samples that its files would."""

import io
import zipfile

import datasets
import numpy as np
import pandas
import pytest
from PIL import Image
from support.layouts import PHOTOS, TEST, TRAIN
from support.samples import encoded, image

from dsclip.config import DataConfig
from dsclip.data.find.resolver import Purpose, open_dataset
from dsclip.data.images import decode, open_image
from dsclip.data.read.python_data import PythonData
from dsclip.errors import UserError


def pixels(data):
    return np.asarray(decode(open_image(data))).tolist()


def read(rows, split="train"):
    purpose = Purpose.TRAINING if split == "train" else Purpose.VALIDATION
    dataset = open_dataset(PythonData.of(rows, split), DataConfig(workers=0), purpose)
    return [(pixels(sample.image), *sample.captions) for sample in map(dataset.read, range(len(dataset)))]


def pairs_of(photos):
    return [(photo.png, f"photo number {photo.n}") for photo in photos]


def expected(photos):
    return [(pixels(png), caption) for png, caption in pairs_of(photos)]


@pytest.mark.parametrize("keys", [("train_2024", "test_2024"), ("train", "validation"), ("cars_train", "cars_test")])
def test_a_dict_of_splits_gives_each_side_its_own(keys):
    data = {keys[0]: pairs_of(TRAIN), keys[1]: pairs_of(TEST), "unlabeled": pairs_of(PHOTOS)}
    assert (read(data), read(data, "val")) == (expected(TRAIN), expected(TEST))


@pytest.mark.parametrize(
    "keys",
    [("test",), ("a", "b"), ("train_a", "train_b", "test"), ("toy_train", "castle"), ("image", "caption"), (0, 1)],
)
def test_a_dict_without_one_training_split_is_refused(keys):
    with pytest.raises(UserError, match=r"as in train=data\[KEY\]"):
        read(dict.fromkeys(keys, pairs_of(TRAIN)))


def test_only_a_column_that_is_called_a_split_is_one():
    def rows(name, of_test):
        return [
            {"image": png, "caption": caption, name: "train" if photo in TRAIN else of_test}
            for photo, (png, caption) in zip(PHOTOS, pairs_of(PHOTOS), strict=True)
        ]

    assert read(rows("subset", "test")) == expected(TRAIN)
    assert read(rows("vehicle", "tram")) == expected(PHOTOS)
    with pytest.raises(UserError, match=r"(?s)'fold' holds only splits' names.*Give only the rows"):
        read(rows("fold", "test"))


def _with_exif(**tags):
    exif = Image.Exif()
    exif.update({int(tag[1:]): value for tag, value in tags.items()})
    return encoded(image(0), "JPEG", exif=exif)


FILES = {
    "EXIF with a width and a length": _with_exif(_256=18, _257=30),
    "EXIF that turns it": _with_exif(_256=18, _257=30, _274=6),
    "damaged EXIF": encoded(image(0), "PNG", exif=b"Exif\0\0" + bytes(16)),
    "a transparent palette entry": encoded(image(0).quantize(4), "PNG", transparency=1),
    "a transparent colour": encoded(image(0), "PNG", transparency=image(0).getpixel((0, 0))),
    "a GIF": encoded(image(0).quantize(4), "GIF", transparency=1),
    "a lossy TIFF": encoded(image(0), "TIFF", compression="jpeg"),
    "CMYK": encoded(image(0).convert("CMYK"), "JPEG"),
}


@pytest.mark.parametrize("kind", FILES)
def test_a_pillow_image_gives_the_pixels_of_its_file(kind):
    opened = Image.open(io.BytesIO(FILES[kind]))
    assert read([(opened, "a dog"), (opened, "a cat")]) == [(pixels(FILES[kind]), text) for text in ("a dog", "a cat")]


def test_images_inside_an_archive_are_read_by_the_datasets_library(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for photo in TRAIN:
            archive.writestr(f"{photo.n}.png", photo.png)
    paths = [f"zip://{photo.n}.png::{tmp_path}/a.zip" for photo in TRAIN]
    rows = datasets.Dataset.from_dict({"image": paths, "caption": [caption for _, caption in pairs_of(TRAIN)]})
    assert read(rows.cast_column("image", datasets.Image())) == expected(TRAIN)


@pytest.mark.parametrize("form", [None, "numpy", "pandas", "arrow", "tuples", "DataFrame", "Series"])
def test_several_captions_in_any_container(form):
    black = encoded(Image.new("RGB", (4, 4)), "BMP")  # it ends in zeros, which numpy strips from its bytes
    columns = {"image": [black, TRAIN[1].png], "caption": [["a dog", "a cat"], ["a boat", "the sea"]]}
    as_pairs = [(png, tuple(captions)) for png, captions in zip(*columns.values(), strict=True)]
    if form == "tuples":
        rows = as_pairs
    elif form in ("DataFrame", "Series"):
        rows = getattr(pandas, form)(columns if form == "DataFrame" else as_pairs, index=[7, 3])
    else:
        rows = datasets.Dataset.from_dict(columns).cast_column("image", datasets.Image()).with_format(form)
    assert read(rows) == [(pixels(png), *captions) for png, captions in as_pairs]
