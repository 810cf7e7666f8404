"""Data sets in the layouts that they are published in. Every file and row is a sample, or is accounted for."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image
from support.samples import encoded, pairs, write_shard, write_tar
from support.sources import delimited, lay_out, parquet, read

from dsclip.config import DataConfig
from dsclip.data.find.resolver import Purpose, open_dataset
from dsclip.data.images import decode, open_image
from dsclip.errors import UserError

IMAGES = [png for png, _ in pairs(12)]
FIVE = [[f"{start} kite {number}, by day ." for start in ("a", "one", "the", "some", "no")] for number in range(12)]
WITH_ONE = [(png, captions[0]) for png, captions in zip(IMAGES, FIVE, strict=True)]
WITH_FIVE = [(png, *captions) for png, captions in zip(IMAGES, FIVE, strict=True)]
EACH_CAPTION = [(f"{n}.jpg", k, caption) for n, captions in enumerate(FIVE) for k, caption in enumerate(captions)]


def images(pattern, numbers=range(12)):
    return {pattern.format(number): IMAGES[number] for number in numbers}


def texts(pattern, numbers=range(12)):
    return {pattern.format(number): FIVE[number][0] for number in numbers}


def lines(pattern, header=""):
    return header + "".join(pattern.format(*row) + "\n" for row in EACH_CAPTION)


def left_out(*sources, **options):
    """The count for each unit and reason."""
    leftovers = open_dataset(list(map(str, sources)), DataConfig(workers=0, **options)).leftovers()
    return {(entry["unit"], entry["reason"]): entry["count"] for entry in leftovers.left_out}


def karpathy(split_of):
    entries = [
        {
            "filepath": "val2014",
            "filename": f"{n}.jpg",
            "split": split_of(n),
            "sentences": [{"raw": c} for c in FIVE[n]],
        }
        for n in range(12)
    ]
    return {"dataset_coco.json": json.dumps({"dataset": "coco", "images": entries})} | images("val2014/{}.jpg")


def conversation(number):
    turns = [{"from": "human", "value": "<image>\nWhat is shown?"}, {"from": "gpt", "value": FIVE[number][0]}]
    return {"id": number, "image": f"00000/{number}.jpg", "conversations": turns}


def coco(numbers):
    return json.dumps(
        {
            "images": [{"id": n, "file_name": f"{n}.jpg"} for n in numbers],
            "annotations": [{"image_id": n, "caption": caption} for n in numbers for caption in FIVE[n]],
        }
    )


# The table, if there is one, comes first.
LAYOUTS = {
    "Kaggle's Flickr8k": (
        {"captions.txt": delimited([(name, text) for name, _, text in EACH_CAPTION], ("image", "caption"))}
        | images("Images/{}.jpg"),
        WITH_FIVE,
    ),
    "Kaggle's Flickr30k": (
        {"results.csv": lines("{}| {}| {}", "image_name| comment_number| comment\n")}
        | images("flickr30k_images/{}.jpg"),
        WITH_FIVE,
    ),
    "Flickr8k's token file": (
        {"Flickr8k.token.txt": lines("{}#{}\t{}"), "results_20130124.token": lines("{}#{}\t{}")} | images("{}.jpg"),
        WITH_FIVE,
    ),
    "Karpathy's": (karpathy(lambda number: ("train", "restval")[number % 2]), WITH_FIVE),
    "COCO's": (
        {"annotations/captions_train2017.json": coco(range(12))}
        | {"annotations/instances_train2017.json": '{"images": [], "annotations": [{"image_id": 1}]}'}
        | images("train2017/{}.jpg"),
        WITH_FIVE,
    ),
    "five caption columns": (
        {
            "metadata.csv": delimited(
                [(f"{n}.jpg", "train", *FIVE[n]) for n in range(12)],
                ("file_name", "split", *(f"caption_{k}" for k in range(5))),
            )
        }
        | images("{}.jpg"),
        WITH_FIVE,
    ),
    "lists as pandas prints them": (
        {"a.csv": delimited([(f"{n}.jpg", FIVE[n]) for n in range(12)])} | images("{}.jpg"),
        WITH_FIVE,
    ),
    "images' names as keys": (
        {"a.json": json.dumps({f"{n}.jpg": FIVE[n] for n in range(12)})} | images("images/{}.jpg"),
        WITH_FIVE,
    ),
    "paths from the working folder": (
        {
            "cc_data/train.csv": delimited(
                [(FIVE[n][0], f"cc_data/train/{n}.jpg") for n in range(12)], ("title", "filepath"), delimiter="\t"
            )
        }
        | images("cc_data/train/{}.jpg"),
        WITH_ONE,
    ),
    "LLaVA's": ({"chat.json": json.dumps(list(map(conversation, range(12))))} | images("00000/{}.jpg"), WITH_ONE),
    "caption files": (images("10_thing/{}.png") | texts("10_thing/{}.caption"), WITH_ONE),
    "dotted names": (images("IMG.v1.{}.jpg") | texts("IMG.v1.{}.txt"), WITH_ONE),
    "captions named after the whole file": (images("{}.JPG") | texts("{}.jpg.txt"), WITH_ONE),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_published_layouts_read_as_they_come(tmp_path, name):
    files, expected = LAYOUTS[name]
    folder, first = lay_out(tmp_path / "set", files), next(iter(files))
    other_way = write_tar(tmp_path / "a.tar", files.items()) if isinstance(files[first], bytes) else folder / first
    assert sorted(read(folder)) == sorted(read(other_way)) == sorted(expected)


def test_a_bad_row_of_an_image_with_good_ones_is_counted_and_is_no_sample(tmp_path):
    table = lines("{}| {}| {}", "image_name| comment_number| comment\n3.jpg| 5   a dog runs\n")
    folder = lay_out(tmp_path, {"results.csv": table} | images("{}.jpg"))
    assert read(folder) == WITH_FIVE
    assert left_out(folder) == {("row", "its image has other captions, but the caption is empty"): 1}


def test_a_table_without_a_good_row_gets_the_true_cause(tmp_path):
    assert read(lay_out(tmp_path, {"a.csv": "file,caption\n0.jpg,", "Images/0.jpg": IMAGES[0]})) == [
        "the caption is empty"
    ]


def test_no_kind_of_source_hides_another(tmp_path, capsys):
    table = delimited([(f"listed/{n}.png", FIVE[n][0]) for n in (8, 9)])
    lay_out(tmp_path, images("{}.jpg", range(4)) | texts("{}.txt", range(4)) | images("listed/{}.png", (8, 9)))
    lay_out(tmp_path, {"metadata.csv": table, "README.md": "a set"})
    write_shard(tmp_path / "deep/down/backup.tar", WITH_ONE[4:8])
    parquet(tmp_path / "deep/more.parquet", image=IMAGES[10:], text=[caption for _, caption in WITH_ONE[10:]])
    assert sorted(read(tmp_path)) == sorted(WITH_ONE) and left_out(tmp_path) == {}
    assert "several kinds, and all are read" in capsys.readouterr().err
    assert sorted(read(tmp_path, tmp_path / "deep/down/backup.tar")) == sorted(WITH_ONE)


def test_what_is_left_out_is_counted_and_named_alike_in_a_folder_and_a_tar(tmp_path, capsys):
    files = images("{}.jpg", range(5)) | texts("{}.txt", range(1, 9)) | images("{}.heic", (6, 7, 8)) | {"a.zip": b"PK"}
    expected = {
        ("file", "the image has no caption"): 1,
        ("file", "it has a caption, but .heic images cannot be decoded"): 3,
        ("file", "it is no table, and no image that dsclip can decode has its name"): 4,
        ("file", "it is an archive that dsclip does not read; unpack it, and name the folder"): 1,
    }
    for source in (lay_out(tmp_path / "set", files), write_tar(tmp_path / "a.tar", files.items())):
        assert read(source) == WITH_ONE[1:5]
        assert "Left out 3 files, such as " in capsys.readouterr().err
        assert left_out(source) == expected


def opened(source, **options):
    dataset = open_dataset(str(source), DataConfig(workers=0), **options)
    return sorted(IMAGES.index(dataset.read(number).image) for number in range(len(dataset)))


def _parquet_splits(folder):
    (folder / "data").mkdir()
    for split, first in (("train", 0), ("validation", 4), ("test", 8)):
        cells = [{"bytes": png, "path": None} for png in IMAGES[first : first + 4]]
        parquet(folder / f"data/{split}-00000-of-00001.parquet", image=cells, caption=FIVE[first : first + 4])


def _shard_splits(folder):
    for split, first in (("train", 0), ("val", 4), ("test", 8)):
        write_shard(folder / split / "0.tar", WITH_ONE[first : first + 4])


def _in_split_folders():
    files = {}
    for split, numbers in (("Train", range(4)), ("valid", range(4, 8)), ("test_images", range(8, 12))):
        files |= images(split + "/{}.jpg", numbers) | texts(split + "/{}.txt", numbers)
    return files


def _split_lists(folder):
    lists = {
        f"Flickr_8k.{split}Images.txt": "\n".join(images("{}.jpg", range(first, first + 4)))
        for split, first in (("train", 0), ("dev", 4), ("test", 8))
    }
    lay_out(folder / "Flickr8k_text", lists | {"Flickr8k.token.txt": lines("{}#{}\t{}")})
    lay_out(folder, images("Flicker8k_Dataset/{}.jpg"))


SPLITS = {
    "Parquet files' names": _parquet_splits,
    "folders of shards": _shard_splits,
    "folders": lambda folder: lay_out(folder, _in_split_folders()),
    "folders in a tar": lambda folder: write_tar(folder / "a.tar", _in_split_folders().items()),
    "a field": lambda folder: lay_out(folder, karpathy(lambda number: ("train", "Val", "test2014")[number // 4])),
    "lists of images": _split_lists,
}


@pytest.mark.parametrize("kind", SPLITS)
def test_splits_are_respected(tmp_path, kind, capsys):
    SPLITS[kind](tmp_path)
    assert opened(tmp_path) == [0, 1, 2, 3]
    assert "its split is test" in capsys.readouterr().err
    assert opened(tmp_path, purpose=Purpose.VALIDATION) == [4, 5, 6, 7]
    assert opened(f"{tmp_path}::split=test") == [8, 9, 10, 11]
    assert opened(f"{tmp_path}::split=all") == list(range(12))


def test_an_unknown_split_is_not_trained_on_beside_known_ones(tmp_path):
    lay_out(tmp_path, karpathy(lambda number: ("train", "gallery")[number // 6]))
    assert opened(tmp_path) == list(range(6)) and opened(f"{tmp_path}::split=other") == list(range(6, 12))


def test_captions_about_trains_name_no_split(tmp_path):
    lay_out(tmp_path, {"a.tsv": "0.jpg\ta red train\n1.jpg\ta test of a train"} | images("{}.jpg", (0, 1)))
    assert read(tmp_path) == [(IMAGES[0], "a red train"), (IMAGES[1], "a test of a train")]


def test_an_empty_annotation_of_cocos_is_counted(tmp_path):
    lay_out(tmp_path, {"a.json": coco(range(2)).replace(FIVE[1][4], "")} | images("{}.jpg", (0, 1)))
    assert read(tmp_path) == [WITH_FIVE[0], WITH_FIVE[1][:-1]] and sum(left_out(tmp_path).values()) == 1


def test_a_source_without_the_wanted_split_says_which_it_has(tmp_path):
    _shard_splits(tmp_path)
    shutil.rmtree(tmp_path / "train")
    with pytest.raises(UserError, match="has no train split, only test, val"):
        read(tmp_path)


@pytest.mark.parametrize("form", ["files", "webdataset", "parquet"])
def test_each_output_of_img2dataset(tmp_path, form):
    downloaded = [*IMAGES, *[None] * 6]
    described = {
        "caption": [caption for _, caption in WITH_ONE] + ["gone"] * 6,
        "url": [f"http://host.invalid/{number}.jpg" for number in range(18)],
        "status": ["success" if png else "failed_to_download" for png in downloaded],
    }
    members = images("{:09d}.jpg") | texts("{:09d}.txt")
    members |= {f"{n:09d}.json": json.dumps({name: cells[n] for name, cells in described.items()}) for n in range(12)}
    parquet(tmp_path / "00000.parquet", **described | ({"jpg": downloaded} if form == "parquet" else {}))
    lay_out(tmp_path, {"00000_stats.json": '{"count": 18, "successes": 12}'})
    if form == "files":
        lay_out(tmp_path / "00000", members)
    elif form == "webdataset":
        write_tar(tmp_path / "00000.tar", members.items())
    assert read(tmp_path) == read(tmp_path / "*") == WITH_ONE
    assert left_out(tmp_path) == ({("row", "its status is failed_to_download"): 6} if form == "parquet" else {})


def test_the_lines_of_a_caption_file(tmp_path):
    members = images("s{:02d}.jpg") | {f"s{n:02d}.txt": "\n".join(FIVE[n]) for n in range(12)}
    shard = write_tar(tmp_path / "train/0.tar", members.items())
    with pytest.raises(UserError, match=r"(?s)caption_lines=separate.*5 captions.*caption_lines=joined.*1 caption"):
        read(shard)
    assert read(shard, caption_lines="joined")[0] == (IMAGES[0], "\n".join(FIVE[0]))
    assert read(shard, caption_lines="separate") == WITH_FIVE
    lay_out(tmp_path, {"dataset_type.txt": "retrieval\n", "train/nshards.txt": "1\n"})
    assert read(tmp_path) == read(shard) == WITH_FIVE and left_out(tmp_path) == {}


def test_images_that_could_be_in_two_places_need_a_flag(tmp_path):
    files = {"small/0.jpg": IMAGES[0], "large/0.jpg": IMAGES[1], "a.csv": "file,caption\n0.jpg,a dog"}
    table = lay_out(tmp_path, files) / "a.csv"
    with pytest.raises(UserError, match=r"(?s)could be .*large/0.jpg or .*small/0.jpg.*::image_root=.*large"):
        read(table)
    assert read(table, image_root=str(tmp_path / "large")) == [(IMAGES[1], "a dog")]
    assert read(f"{table}::image_root={tmp_path}/small") == [(IMAGES[0], "a dog")]


def test_each_source_can_have_its_own_columns(tmp_path):
    tables = {"a.csv": "Bild,Satz\n0.jpg,one", "b.csv": "file,caption,alt\n1.jpg,no,two"}
    lay_out(tmp_path, tables | images("{}.jpg", (0, 1)))
    found = read(f"{tmp_path}/a.csv::image=Bild::caption=Satz", f"{tmp_path}/b.csv::caption=alt")
    assert found == [(IMAGES[0], "one"), (IMAGES[1], "two")]
    with pytest.raises(UserError, match=r"unknown option captoin. Did you mean caption"):
        read(f"{tmp_path}/b.csv::captoin=alt")


@pytest.mark.parametrize(
    ("cell", "flag", "expected"),
    [
        ("['a dog', \"it's a cat\"]", None, ["a dog", "it's a cat"]),
        ("['a dog' 'a cat']", None, ["a dog", "a cat"]),
        ("[sic] a dog [left]", None, ["[sic] a dog [left]"]),
        ("['a'.upper()]", None, ["['a'.upper()]"]),
        ({"en": "a dog"}, None, ["a dog"]),
        ([{"raw": "a dog", "tokens": ["a"]}, {"raw": "a cat"}], None, ["a dog", "a cat"]),
        ({"en": "a dog", "de": "ein Hund"}, "caption.de", ["ein Hund"]),
        ({"en": "a dog", "de": "ein Hund"}, None, "the fields en, de; name one with --data.caption"),
        ([{"value": "<image>"}, {"from": "GPT", "value": "a\N{NO-BREAK SPACE}dog"}], None, ["a dog"]),
        (conversation(0)["conversations"] * 2, None, "several answers"),
    ],
)
def test_wrapped_captions_are_unwrapped_or_get_their_true_cause(tmp_path, cell, flag, expected):
    row = json.dumps({"file": "0.jpg", "caption": cell})
    table = lay_out(tmp_path, {"a.jsonl": row, "0.jpg": IMAGES[0]}) / "a.jsonl"
    shard = write_tar(tmp_path / "a.tar", [("0.jpg", IMAGES[0]), ("0.json", row)])
    for (found,) in (read(table, caption=flag), read(shard, caption=flag)):
        assert expected in found if isinstance(expected, str) else list(found[1:]) == expected


@pytest.mark.parametrize(
    ("values", "levels"),
    [
        (np.int32([0, 100, 255]), [0, 100, 255]),
        (np.int32([0, 100 * 257, 65535]), [0, 100, 255]),
        (np.float32([-0.01, 0.4, 1.02]), [0, 102, 255]),
        (np.float32([0, 100, 255]), [0, 100, 255]),
        (np.float32([-1, 0.2, 1]), [0, 153, 255]),
    ],
)
def test_tiffs_of_wide_numbers(values, levels):
    decoded = decode(open_image(encoded(Image.fromarray(values[None]), "TIFF")))
    assert np.asarray(decoded)[0, :, 0].tolist() == levels
