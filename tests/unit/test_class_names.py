"""A file of class names gives the true names, or is refused with its cause."""

import json

import pytest
from support.layouts import CLASSES, TRAIN, images, lines, offers, prompted, samples
from support.sources import lay_out

from dsclip.errors import UserError

NAMES = "".join(f"{name}\n" for name in CLASSES)


def rows(line, header="", first=0):
    return header + "".join(line.format(*pair) + "\r\n" for pair in enumerate(CLASSES, first))


def with_names(folder, labels, content, file="names.csv"):
    lay_out(folder, images(lambda photo: f"set/{labels[photo.cls]}/{photo.n}.jpg", TRAIN) | {file: content})
    return samples(folder / "set", class_names=str(folder / file))


@pytest.mark.parametrize(
    ("labels", "content"),
    [
        *(("012", rows(line)) for line in ('"{0}","{1}"', "{0}.0,{1}", "{0};{1};", "{1}\t{0}", "{0}: {1}", '"{1}",')),
        ("012", rows("{0} | {1}")),
        ("012", rows("{0}, {1}", "id, species\n")),
        ("123", rows("{0}. {1}", first=1)),
        ("123", NAMES),
        ("012", "class_name\n" + NAMES),
        ("012", rows("{0},{1},400", "id,name,count\n")),
        ("012", rows("{0},thing,{1}", "id,supercategory,name\n")),
        ("012", rows("thing;{1};{0}", "Our classes;;\n;;\ncategory;name;id\n")),
        ("123", ",id,name\n" + "".join(f"{n},{n + 1},{name}\n" for n, name in enumerate([*CLASSES, "wren"]))),
        (CLASSES, rows("{1},{0}")),
        (("akiec", "bcc", "nv"), "nv: volcano\nbcc: orange\nakiec: goldfish\n"),
    ],
)
def test_class_names_as_people_save_them(tmp_path, labels, content):
    assert with_names(tmp_path, labels, content) == prompted(TRAIN)


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("a.json", json.dumps([{"id": n, "name": CLASSES[n]} for n in (2, 1, 0)])),
        ("a.json", json.dumps([*CLASSES, "wren"])),
        ("data.yaml", rows("  {0}: {1}", "train: ../train\nnames:\n")),
    ],
)
def test_class_names_as_other_programs_write_them(tmp_path, file, content):
    assert with_names(tmp_path, "012", content, file) == prompted(TRAIN)


@pytest.mark.parametrize(
    "content", ["0,a, b\n1,c\n2,d\n", '0,"a, b"\n1,c\n2,d\n', "a, b\nc\nd\n", "0 a, b\n1 c\n2 d", "a,\xa0b\nc\nd"]
)
def test_a_name_may_hold_a_comma(tmp_path, content):
    assert (TRAIN[0].png, "a photo of a a, b.") in with_names(tmp_path, "012", content)


@pytest.mark.parametrize(
    ("labels", "content", "message"),
    [
        ("012", "species\n" + NAMES, "If 'species' is a header"),
        ("123", "Birds\nspecies\n" + NAMES, "If 'Birds' is a header"),
        ("123", NAMES + "wren\n", "4 lines, for labels from 1 to 3"),
        (CLASSES, "species\n" + NAMES, "'species' is no label"),
        ("012", rows("{0},thing,{1}"), "several columns could hold the names"),
        ("012", rows("{0},thing,{1}", "id,family,species\n"), "several columns could hold the names"),
        ("012", "0,2,a\n1,0,b\n2,1,c\n", "several columns could hold the labels"),
        ("012", rows("{0},{1}", first=7), "none holds the data's labels"),
        ("012", rows("{0},{1}") + "1,wren\n", "calls the label 1 orange and wren"),
        ("012", "name\n", "no class names in words"),
        ("012", "0,\n1,\n2,\n", "no class names in words"),
        ("012", rows("{0},thing,", "id,supercategory,name\n"), "empty class name"),
        ("012", rows("{0},thing", "id,supercategory\n"), "calls every class thing"),
        ("134", "a\nb", "count from 0"),
        ("xyz", "a\nb", "3 labels and 2"),
        ("012", "0,a\nNaN,b\n2,c", "no name for the label 1"),
        ("012", '{"0": "a", "1": null, "2": "c"}', "no name for the label 1"),
        ("012", '{"0": "a",\n"1": "b",\n"2": "c",}', "not valid JSON"),
        ("abc", "b\nc\nd", "would pair"),
    ],
)
def test_class_names_that_may_be_misread_are_refused(tmp_path, labels, content, message):
    with pytest.raises(UserError, match=message):
        with_names(tmp_path, labels, content)


def test_a_benchmarks_own_file_may_name_more_classes_than_the_data_has(tmp_path):
    files = images(lambda photo: f"{photo.cls}/{photo.n}.jpg", TRAIN) | {"classnames.txt": NAMES + "wren\n"}
    assert samples(lay_out(tmp_path, files)) == prompted(TRAIN)


@pytest.mark.parametrize("label", [lambda photo: photo.cls, lambda photo: ("fish", "fruit", "hill")[photo.cls]])
def test_each_of_two_label_columns_is_offered(tmp_path, label):
    table = "image,class_name,label\n" + lines(lambda photo: f"{photo.n}.jpg,{photo.name},{label(photo)}", TRAIN)
    with pytest.raises(UserError, match=r"(?s)::label=class_name .*::label=label") as refusal:
        samples(lay_out(tmp_path, images(lambda photo: f"{photo.n}.jpg", TRAIN) | {"a.csv": table}))
    assert samples(offers(refusal.value)[0]) == prompted(TRAIN)
