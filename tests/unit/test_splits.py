"""A split is stated: by a column that is called one, by a file's or a folder's name, or by a list."""

import json

import pytest
from support.layouts import PHOTOS, TEST, TRAIN, images, lines, offers, prompted, samples
from support.samples import write_shard, write_tar
from support.sources import delimited, lay_out, parquet

from dsclip.config import DataConfig
from dsclip.data.find.resolver import Purpose, Resolver
from dsclip.errors import UserError

FLAT = images(lambda photo: f"{photo.n}.jpg")


def caption(photo):
    return f"a photo of a {photo.name}."


def captioned(folder, photos):
    texts = {f"{folder}{photo.n}.txt": caption(photo) for photo in photos}
    return images(lambda photo: f"{folder}{photo.n}.jpg", photos) | texts


def table(photos, folder=""):
    return delimited([(f"{folder}{photo.n}.jpg", caption(photo)) for photo in photos])


def readings(source, message):
    """The samples of each reading that the refusal offers."""
    with pytest.raises(UserError, match=message) as refusal:
        samples(source)
    return [samples(offer) for offer in offers(refusal.value)]


def with_column(folder, container, name, value):
    """A table of the photos with one more column. Its first hundred rows and more are all of training photos."""
    photos = TRAIN * 10 + TEST
    rows = [{"image": f"{photo.n}.jpg", "caption": caption(photo), name: value(photo)} for photo in photos]
    lay_out(folder, FLAT)
    if container == "parquet":
        return parquet(folder / "a.parquet", **{key: [row[key] for row in rows] for key in rows[0]})
    if container == "jsonl":
        text = "".join(json.dumps({key: cell for key, cell in row.items() if cell}) + "\n" for row in rows)
    else:
        text = delimited([row.values() for row in rows], list(rows[0]))
    return lay_out(folder, {f"a.{container}": text}) / f"a.{container}"


def pictures(found):
    return {sample[0] for sample in found}


EVERY, TRAINED, HELD_OUT = (pictures(prompted(photos)) for photos in (PHOTOS, TRAIN, TEST))
CONTAINERS = pytest.mark.parametrize("container", ["csv", "jsonl", "parquet"])


@pytest.mark.parametrize("name", ["split", "Subset", "set", "partition"])
def test_a_column_that_is_called_a_split_is_one(tmp_path, name):
    source = with_column(tmp_path, "csv", name, lambda photo: photo.split)
    assert (pictures(samples(source)), pictures(samples(source, Purpose.VALIDATION))) == (TRAINED, HELD_OUT)


@CONTAINERS
def test_a_column_of_vehicles_is_no_split(tmp_path, container):
    source = with_column(tmp_path, container, "vehicle", lambda photo: "train" if photo in TRAIN else "tram")
    assert pictures(samples(source)) == EVERY


@CONTAINERS
@pytest.mark.parametrize("of_training", ["train", ""])
def test_another_column_of_splits_names_stops_the_command(tmp_path, container, of_training):
    source = with_column(tmp_path, container, "fold", lambda photo: of_training if photo in TRAIN else "test")
    assert list(map(pictures, readings(source, "'fold' holds only splits' names"))) == [TRAINED, EVERY]
    assert pictures(samples(f"{source}::split_column=Fold", Purpose.VALIDATION)) == HELD_OUT
    assert pictures(samples(source, Purpose.INDEX)) == pictures(samples(f"{source}::split=all")) == EVERY


def test_the_split_column_of_a_table_that_holds_its_images_or_has_no_header(tmp_path):
    columns = {"image": [p.png for p in PHOTOS], "caption": list(map(caption, PHOTOS))}
    held = parquet(tmp_path / "a.parquet", **columns, fold=[photo.split for photo in PHOTOS])
    lay_out(tmp_path, FLAT | {"a.tsv": lines(lambda photo: f"{photo.n}.jpg\t{caption(photo)}\t{photo.split}")})
    for source in (held, tmp_path / "a.tsv"):
        assert readings(source, "holds only splits' names") == [prompted(TRAIN), prompted(PHOTOS)]
    with pytest.raises(UserError, match=r"no column 'flod'. Did you mean fold"):
        samples(f"{held}::split_column=flod")


@pytest.mark.parametrize("other", ["Castle", "Test Pilot"])
def test_a_toy_shops_sets_lose_no_sample_unasked(tmp_path, other):
    source = with_column(tmp_path, "csv", "set", lambda photo: "Cargo Train" if photo in TRAIN else other)
    assert list(map(pictures, readings(source, "holds other values too"))) == [TRAINED, EVERY]


@pytest.mark.parametrize("kind", ["tables", "shards", "a list"])
def test_a_word_inside_a_longer_name_leaves_nothing_out_unasked(tmp_path, kind):
    if kind == "shards":
        for name, photos in (("shoes-0", TRAIN), ("test_tubes-0", TEST)):
            write_shard(tmp_path / f"{name}.tar", [(photo.png, caption(photo)) for photo in photos])
    elif kind == "tables":
        lay_out(tmp_path, FLAT | {"shoes.csv": table(TRAIN), "test_tubes.csv": table(TEST)})
    else:
        lay_out(tmp_path, captioned("", PHOTOS) | {"test_tubes.txt": lines(lambda photo: f"{photo.n}.jpg", TEST)})
    assert readings(tmp_path, "nothing beside it names another") == [prompted(PHOTOS), prompted(TRAIN)]


@pytest.mark.parametrize("names", [("cars_train", "cars_test"), ("train", "cars_test"), ("shoes", "test_captions")])
def test_a_plain_name_or_a_sibling_states_a_split(tmp_path, names):
    source = lay_out(tmp_path, FLAT | {f"{names[0]}.csv": table(TRAIN), f"{names[1]}.csv": table(TEST)})
    assert (samples(source), samples(source, Purpose.VALIDATION)) == (prompted(TRAIN), prompted(TEST))


def test_a_toy_train_and_test_tubes_are_no_siblings(tmp_path):
    lay_out(tmp_path, FLAT | {"toy_train.csv": table(TRAIN), "test_tubes.csv": table(TEST)})
    assert readings(tmp_path, "nothing beside it names another") == [prompted(PHOTOS), prompted(TRAIN)]


@pytest.mark.parametrize(("folder", "is_there"), [("val/", True), ("val/", False), ("", True)])
def test_a_list_of_other_files_with_the_same_base_names_takes_nothing(tmp_path, folder, is_there):
    files = images(lambda photo: f"train/{photo.n}.jpg", TRAIN)
    files |= images(lambda photo: f"val/{photo.n - 12}.jpg", TEST if is_there else [])
    files["train.txt"] = lines(lambda photo: f"train/{photo.n}.jpg\t{caption(photo)}", TRAIN)
    files["val.txt"] = lines(lambda photo: f"{folder}{photo.n - 12}.jpg\t{caption(photo)}", TEST)
    assert samples(lay_out(tmp_path, files) / "train.txt") == prompted(TRAIN)


def test_a_listed_class_that_was_deleted_moves_no_other_image(tmp_path):
    files = images(lambda photo: f"images/{photo.name}/{photo.n}.jpg")
    files["train.txt"] = lines(lambda p: f"{p.name}/{p.n}.jpg", TRAIN) + lines(lambda p: f"wren/{p.n}.jpg", TEST)
    files["test.txt"] = lines(lambda photo: f"{photo.name}/{photo.n}.jpg", TEST)
    assert samples(lay_out(tmp_path, files)) == prompted(TRAIN)


def test_a_list_of_base_names_that_fit_several_files_stops_the_command(tmp_path):
    files = images(lambda photo: f"images/{photo.name}/{photo.n // 3}.jpg") | {"test.txt": "4.jpg\n5.jpg\n"}
    assert readings(lay_out(tmp_path, files) / "images", "names that fit several files") == [prompted(PHOTOS)]


@pytest.mark.parametrize(
    "source", ["test", "cars_val", "only", "test.csv", "shards/val/*.tar", "shards/val/{0..0}.tar", "rows.csv"]
)
def test_a_test_split_is_trained_on_only_if_the_user_says_so(tmp_path, source):
    for folder in ("test/", "cars_val/", "cars_train/", "only/test/", ""):
        lay_out(tmp_path, captioned(folder, TEST))
    for split in ("train", "val"):
        write_shard(tmp_path / f"shards/{split}/0.tar", [(photo.png, caption(photo)) for photo in TEST])
    rows = delimited([(f"{photo.n}.jpg", caption(photo), "test") for photo in TEST], ("image", "caption", "split"))
    lay_out(tmp_path, {"test.csv": table(TEST), "rows.csv": rows})
    assert readings(tmp_path / source, "would be trained on") == [prompted(TEST)]
    assert samples(tmp_path / source, Purpose.VALIDATION) == prompted(TEST)
    assert len(Resolver(DataConfig(workers=0), allow_held_out=True).dataset(str(tmp_path / source))) == len(TEST)


def test_a_project_may_lie_in_a_folder_called_dev(tmp_path):
    assert samples(lay_out(tmp_path / "dev", FLAT | {"a.csv": table(PHOTOS)}) / "a.csv") == prompted(PHOTOS)


def test_a_folder_that_may_be_a_test_split_is_not_trained_on_unasked(tmp_path):
    lay_out(tmp_path, captioned("photos/", TRAIN) | captioned("photos_test/", TEST))
    assert readings(tmp_path, "photos_test/ may be") == [prompted(TRAIN), prompted(PHOTOS)]


def test_a_small_folder_beside_the_training_split_is_not_trained_on_unasked(tmp_path):
    lay_out(tmp_path, captioned("train/a/", TRAIN) | captioned("train/b/", TRAIN) | captioned("final/", TEST[:1]))
    assert readings(tmp_path, "1 sample in no split")[0] == prompted(TRAIN) | {"repeats"}


def test_a_tables_images_in_a_test_folder_are_held_out(tmp_path):
    files = images(lambda p: f"photos/{p.n}.jpg", TRAIN) | images(lambda p: f"test/{p.n}.jpg", TEST)
    files["a.csv"] = table(TRAIN, "photos/") + table(TEST, "test/").partition("\n")[2]
    assert samples(lay_out(tmp_path, files) / "a.csv") == prompted(TRAIN)


def test_test_folders_inside_several_shards_are_not_trained_on_unasked(tmp_path):
    for half in (0, 1):
        write_tar(
            tmp_path / f"{half}.tar", (captioned("train/", TRAIN[half::2]) | captioned("test/", TEST[half::2])).items()
        )
    assert readings(tmp_path, "has a folder such as val/ or test/") == [prompted(TRAIN), prompted(PHOTOS)]
