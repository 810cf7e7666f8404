"""Whatever the layout, a source gives its true samples, or a refusal whose advice does."""

import json
import random
from collections import Counter

import pytest
from support import layouts
from support.layouts import CLASSES, PHOTOS, SYNSETS, TEST, TRAIN, images, lines, outcome, prompted, samples
from support.samples import pairs
from support.sources import delimited, lay_out

from dsclip.config import DataConfig
from dsclip.data.find.resolver import Purpose, open_dataset
from dsclip.errors import UserError

SPLIT_NAMES = [
    ("train", "test"),
    ("Training", "Validation"),
    ("train2017", "val2017"),
    ("seg_train", "seg_test"),
    ("fruit-train", "fruit-valid"),
    ("TrainSet", "TestSet"),
    ("train_images", "dev_images"),
]
STRAYS = {
    "README.md": "# A data set",
    "LICENSE.txt": "Anyone may use it.",
    ".DS_Store": b"\0\0",
    "notes.txt": "collected in spring\nsorted by hand\n",
    "train.py": "import torch",
    "config.json": '{"lr": 0.1}',
    "preview.png": pairs(1, 90)[0][0],
    "docs/paper.pdf": b"%PDF",
}


def drawn_layout(rng):
    """The files of one way to lay out the photos. Their classes and splits are each told in one of several ways."""
    told_label, told_split = rng.choice(["folder", "folder", "table"]), rng.choice(["folder", "list", "table"])
    split_name = dict(zip(("train", "test"), rng.choice(SPLIT_NAMES), strict=True))
    naming = rng.choice(["words", "Words", "001.words", "synsets", "numbers", "from 1"])
    by_naming = {
        "words": CLASSES,
        "Words": CLASSES,
        "001.words": [f"{n:03}{rng.choice('._-')}{name}" for n, name in enumerate(CLASSES, 1)],
        "synsets": SYNSETS,
        "numbers": "012",
        "from 1": "123",
    }
    labels, files = by_naming[naming], {}
    if naming in ("numbers", "from 1"):
        named = list(zip(labels, CLASSES, strict=True))
        files |= rng.choice(
            [
                {"classes.txt": "\n".join(CLASSES)},
                {"id_to_name.json": json.dumps(dict(named))},
                {"meta/label_map.txt": "".join(f"{label} {name}\n" for label, name in named)},
                {"categories.txt": "".join(f"{name} {label}\n" for label, name in named)},
            ]
        )
    top, below = rng.choice(["", "images/", "data/raw/"]), rng.choice(["", "", "images/"])
    is_doubled, stem = rng.random() < 0.2, rng.choice(["{n}", "img_{n:05}", "{name}_{n}"])

    def path(photo):
        split = f"{split_name[photo.split]}/" * (1 + is_doubled) if told_split == "folder" else ""
        label = f"{labels[photo.cls]}/{below}" if told_label == "folder" else ""
        return f"{split}{label}{stem.format(n=photo.n, name=photo.name)}.jpg"

    files |= images(lambda photo: top + path(photo))
    prefix, ending = rng.choice(["", top]), rng.choice([".jpg", ".jpg", ""])

    def listed(photo):
        return prefix + path(photo).removesuffix(".jpg") + ending

    if told_split == "list":
        folder = rng.choice(["", "meta/", "splits/"])
        for split, photos in (("train", TRAIN), ("test", TEST)):
            files[f"{folder}{split_name[split]}.txt"] = lines(listed, photos)
    columns = {rng.choice(["image", "File Name", "path"]): listed}
    if told_label == "table":
        columns[rng.choice(["label", "Category", "species"])] = lambda photo: labels[photo.cls]
    if told_split == "table":
        columns[rng.choice(["split", "Split", "subset"])] = lambda photo: photo.split
    if len(columns) > 1:
        rows = [[cell(photo) for cell in columns.values()] for photo in rng.sample(PHOTOS, len(PHOTOS))]
        files |= rng.choice(
            [
                {"labels.csv": delimited(rows, list(columns), delimiter=rng.choice(",;"))},
                {"annotations/index.tsv": delimited(rows, list(columns), delimiter="\t")},
                {"metadata.jsonl": "".join(json.dumps(dict(zip(columns, row, strict=True))) + "\n" for row in rows)},
            ]
        )
    files |= dict(rng.sample(sorted(STRAYS.items()), rng.randrange(4)))
    wrapper = rng.choice(["", "", "archive/", "fruit/fruit/"])
    return {wrapper + name: content for name, content in files.items()}


def test_a_drawn_layout_gives_the_truth_or_advice_that_does(tmp_path):
    outcomes, faults = Counter(), []
    for seed in range(100):
        source = lay_out(tmp_path / f"set{seed}", drawn_layout(random.Random(seed)))
        result, given = outcome(source, prompted(TRAIN))
        outcomes[result] += 1
        if result not in ("right", "advised"):
            faults.append((seed, result, given))
            continue
        spelled = open_dataset(given, DataConfig(workers=0)).sources[0].as_flag_value()
        assert samples(spelled) == prompted(TRAIN), spelled
        if outcome(given, prompted(TEST), Purpose.VALIDATION)[0] != "right":
            faults.append((seed, "validation", given))
    print(outcomes)
    assert not faults, "\n".join(map(str, faults))
    assert outcomes["right"] > outcomes["advised"] > 0


PUBLISHED = {
    layouts.places: "right",
    layouts.tiny_imagenet: "advised",
    layouts.describable_textures: "advised",
    layouts.aircraft: "advised",
    layouts.textcaps: "advised",
    layouts.skin_lesions: "advised",
    layouts.traffic_signs: "with --data.class_names",
    layouts.paddle_lists: "with --data.class_names",
    layouts.cub: "train_test_split.txt",
    layouts.oxford_pets: "given as a table",
}


@pytest.mark.parametrize("layout", PUBLISHED, ids=lambda layout: layout.__name__)
def test_a_published_layout_is_read_or_refused_for_a_named_reason(tmp_path, layout):
    source, expected = lay_out(tmp_path / "set", layout()), PUBLISHED[layout]
    result, given = outcome(source, prompted(TRAIN))
    assert expected == result or (result == "refused" and expected in given)
    if "class_names" in expected:
        lay_out(tmp_path, {"names.txt": "\n".join(CLASSES)})
        result, given = outcome(f"{source}::class_names={tmp_path}/names.txt", prompted(TRAIN))
        assert result == "right"
    if result != "refused" and layout is not layouts.skin_lesions:
        assert outcome(given, prompted(TEST), Purpose.VALIDATION)[0] in ("right", "advised")


def in_classes(folder, photos=TRAIN, labels=CLASSES):
    return images(lambda photo: f"{folder}{labels[photo.cls]}/{photo.n}.jpg", photos)


LISTED = in_classes("images/", PHOTOS) | {
    f"meta/{split}.txt": lines(lambda photo: f"{photo.name}/{photo.n}", photos)
    for split, photos in (("train", TRAIN), ("test", TEST))
}


@pytest.mark.parametrize(
    ("files", "named"),
    [
        (in_classes("seg_train/seg_train/") | in_classes("seg_test/seg_test/", TEST), ""),
        (in_classes("train/") | in_classes("valid/", TEST), ""),
        (LISTED, ""),
        (LISTED, "images"),
    ],
)
def test_class_folders_keep_their_splits_apart(tmp_path, files, named):
    source = lay_out(tmp_path, files) / named
    assert samples(source) == prompted(TRAIN)
    assert samples(source, Purpose.VALIDATION) == prompted(TEST)
    assert samples(source, Purpose.CLASSIFICATION) == {(photo.png, str(photo.cls)) for photo in TEST}
    assert samples(source, Purpose.INDEX) == {(photo.png,) for photo in PHOTOS}


def test_captioned_folders_that_differ_only_in_a_splits_name_are_splits(tmp_path):
    files = {f"cars_{photo.split}/{photo.n}.txt": f"a photo of a {photo.name}." for photo in PHOTOS}
    source = lay_out(tmp_path, files | images(lambda photo: f"cars_{photo.split}/{photo.n}.jpg"))
    assert (samples(source), samples(source, Purpose.VALIDATION)) == (prompted(TRAIN), prompted(TEST))


@pytest.mark.parametrize(
    "files",
    [
        in_classes("train/", labels=("1", "2", "10"))
        | {"cat_to_name.json": json.dumps(dict(zip(("1", "2", "10"), CLASSES, strict=True)))},
        in_classes("", labels=SYNSETS),
        in_classes("", labels=("001.goldfish", "002.orange", "003.volcano")),
    ],
)
def test_a_class_is_named_in_words(tmp_path, files):
    assert samples(lay_out(tmp_path, files)) == prompted(TRAIN)


@pytest.mark.parametrize("labels", [("0", "1", "2"), ("class_1", "class_2", "class_3"), ("n00000001", "n02", "n03")])
def test_a_label_that_is_not_words_never_makes_a_prompt(tmp_path, labels):
    with pytest.raises(UserError, match="no class name in words"):
        samples(lay_out(tmp_path, in_classes("", labels=labels)))


@pytest.mark.parametrize(
    "names", [("bumper", "license_plate", "readme"), ("bus", "car", "train"), ("7_up", "cola", "tonic")]
)
def test_a_class_may_be_named_like_something_else(tmp_path, names):
    source = lay_out(tmp_path, images(lambda p: f"{names[p.cls]}/{names[p.cls]}_{p.n}.jpg", TRAIN))
    assert samples(source) == {(p.png, f"a photo of a {names[p.cls].replace('_', ' ')}.") for p in TRAIN}


def test_given_names_serve_training_and_scoring_alike(tmp_path):
    table = "image,dx\n" + lines(lambda photo: f"{photo.n}.jpg,{('akiec', 'bcc', 'nv')[photo.cls]}", TRAIN)
    lay_out(tmp_path, images(lambda p: f"{p.n}.jpg", TRAIN) | {"labels.csv": table, "names.txt": "\n".join(CLASSES)})
    config = DataConfig(workers=0, label="dx", class_names=str(tmp_path / "names.txt"))
    for purpose in (Purpose.TRAINING, Purpose.CLASSIFICATION):
        dataset = open_dataset(str(tmp_path), config, purpose)
        assert [dataset.read(photo.n).label for photo in TRAIN] == [photo.name for photo in TRAIN]


def test_imagenets_names_and_templates_are_built_in(tmp_path):
    source = lay_out(tmp_path, in_classes("", labels="012"))
    classes = open_dataset(str(source), DataConfig(workers=0, class_names="ImageNet")).sources[0].classes
    assert (classes.names[1], len(classes.names), len(classes.templates)) == ("goldfish", 1000, 80)


def test_a_class_name_stays_text_in_its_prompt(tmp_path):
    lay_out(tmp_path, in_classes("set/", labels=(r"\1 {c}", "b", "c")) | {"templates.txt": "a {c}, or {}"})
    assert (TRAIN[0].png, r"a \1 {c}, or \1 {c}") in samples(
        tmp_path / "set", templates=str(tmp_path / "templates.txt")
    )


def test_a_file_that_names_the_images_is_used_or_stops_the_command(tmp_path):
    ratings = "<all>" + lines(lambda photo: f'<photo file="{photo.n}.jpg" stars="{photo.n % 5}"/>', TRAIN)
    source = lay_out(tmp_path, in_classes("") | {"ratings.xml": ratings})
    assert outcome(source, prompted(TRAIN)) == ("advised", f"{source}::ignore=ratings.xml")


def test_an_image_that_is_listed_on_both_sides_is_only_trained_on(tmp_path):
    rows = lines(lambda photo: f"{photo.n}.jpg,{photo.name},{photo.split}") + "0.jpg,goldfish,test\n"
    source = lay_out(tmp_path, images(lambda photo: f"{photo.n}.jpg") | {"all.csv": "image,label,split\n" + rows})
    assert (samples(source), samples(source, Purpose.VALIDATION)) == (prompted(TRAIN), prompted(TEST))


def table(header, line, photos=PHOTOS):
    return f"{header}\n{lines(line, photos)}"


FLAT = images(lambda photo: f"{photo.n}.jpg")
DOUBTFUL = {
    "a sample submission": images(lambda p: f"{p.split}_images/{p.n}.jpg")
    | {
        "train.csv": table("image_id,label", lambda p: f"{p.n}.jpg,{p.name}", TRAIN),
        "sample_submission.csv": table("image_id,label", lambda p: f"{p.n}.jpg,orange", TEST),
    },
    "a test folder of another name": {
        f"{'train' if p.split == 'train' else 'evaluation'}/{p.n}.{ending}": content
        for p in PHOTOS
        for ending, content in (("jpg", p.png), ("txt", f"a photo of a {p.name}."))
    },
    "a truth value": FLAT | {"a.csv": table("image,label,is_valid", lambda p: f"{p.n}.jpg,{p.name},{p.n >= 12}")},
    "numbered splits": FLAT | {"a.csv": table("image,label,split", lambda p: f"{p.n}.jpg,{p.name},{int(p.n < 12)}")},
    "a prompt and a response": images(lambda p: f"{p.n}.jpg", TRAIN)
    | {"a.csv": table("image,prompt,response", lambda p: f"{p.n}.jpg,Describe this.,a photo of a {p.name}.", TRAIN)},
    "masks": images(lambda p: f"{p.name}/images/{p.n}.jpg", TRAIN)
    | {f"{p.name}/masks/{p.n}.png": TEST[p.n % 6].png for p in TRAIN},
    "boxes": in_classes("") | {f"{p.name}/{p.n}.txt": f"Car 0.00 0 -1.5 1e-05 {p.n} 3 4" for p in TRAIN},
}


@pytest.mark.parametrize("case", DOUBTFUL)
def test_of_two_readings_neither_is_taken_and_the_right_one_is_offered(tmp_path, case):
    assert outcome(lay_out(tmp_path, DOUBTFUL[case]), prompted(TRAIN))[0] == "advised"


def test_a_list_beside_a_named_table_is_used(tmp_path):
    files = {"all.csv": table("path,label", lambda p: f"/content/drive/set/photos/{p.n}.jpg,{p.name}")}
    files |= images(lambda p: f"photos/{p.n}.jpg") | {"test.csv": table("image", lambda p: f"{p.n}.jpg", TEST)}
    assert samples(lay_out(tmp_path, files) / "all.csv") == prompted(TRAIN)


@pytest.mark.parametrize("labels", ["012", ("True", "False", "True"), ("cat", "dog", "cat|dog")])
def test_a_tables_label_that_is_not_words_never_makes_a_prompt(tmp_path, labels):
    files = FLAT | {"labels.csv": table(",image,label", lambda p: f"{p.n},{p.n}.jpg,{labels[p.cls]}")}
    with pytest.raises(UserError, match="no class name in words"):
        samples(lay_out(tmp_path, files) / "labels.csv")
