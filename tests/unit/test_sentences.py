"""A table of sentences, in the many ways that people save one, gives the same pairs or a message with the cause."""

import csv
import gzip
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.samples import image

from dsclip import DataConfig, EvalConfig, UserError, load_recipe
from dsclip.cli.parsing import parse
from dsclip.data.find.resolver import open_dataset
from dsclip.data.find.train_eval import find_train_eval_data
from dsclip.dist.comm import Comm

PAIRS = [
    ("Go.", "Jdi."),
    ("A dog runs, and a cat sleeps.", "Pes běží a kočka spí."),
    ('A sign says "stop"; nobody does.', "Cedule říká „stůj“; nikdo nestojí."),
    ("photo.jpg is a file | not a picture", "photo.jpg je soubor, ne obrázek"),
    ("Two men on a train.", "两个人在火车上。"),
    *((f"Sentence number {number}.", f"Věta číslo {number}.") for number in range(20)),
]
ROWS = [{"en": english, "cs": czech} for english, czech in PAIRS]


def delimited(rows, separator=",", **options):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, **{"lineterminator": "\n"} | options).writerows(rows)
    return text.getvalue()


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def parquet(rows):
    file = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows), file)
    return file.getvalue()


def write(folder, name, content):
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return str(folder / name)


def pairs_in(dataset):
    samples = map(dataset.read, range(len(dataset)))
    return [(sample.image.decode(), caption) for sample in samples for caption in sample.captions]


def read(value, source_text="en", caption="cs"):
    return open_dataset(value, DataConfig(source_text=source_text, caption=caption, workers=0))


CSV, RAW_TSV = delimited([("en", "cs"), *PAIRS]), "".join(f"{english}\t{czech}\n" for english, czech in PAIRS)
BY_NAME, BY_NUMBER = ("en", "cs"), ("1", "2")
FORMS = {
    "plain.csv": (CSV, BY_NAME),
    "excel.csv": ("\ufeff" + delimited([("EN", " Cs"), *PAIRS], ";", lineterminator="\r\n"), BY_NAME),
    "utf16.txt": (delimited([("en", "cs"), *PAIRS], "\t").encode("utf-16"), BY_NAME),
    "all-quoted.csv": (delimited([("en", "cs"), *PAIRS], quoting=csv.QUOTE_ALL), BY_NAME),
    "title.csv": ("Our sentences, second draft\n\n" + CSV.replace("\nGo", "\n,\n\nGo") + ",\n", BY_NAME),
    "index.csv": (delimited([("", "id", "cs", "en"), *((n, n, b, a) for n, (a, b) in enumerate(PAIRS))]), BY_NAME),
    "pandas.csv": (delimited([(0, 1), *PAIRS]), ("0", "1")),
    "raw.tsv": ("en\tcs\n" + RAW_TSV, BY_NAME),
    "headerless.tsv": (RAW_TSV, BY_NUMBER),
    "headerless.csv": (delimited(PAIRS), BY_NUMBER),
    "headerless.TSV.gz": (gzip.compress(RAW_TSV.encode()), BY_NUMBER),
    "tatoeba.tsv": ("".join(f"{n}\t{a}\t{n + 7}\t{b}\n" for n, (a, b) in enumerate(PAIRS)), ("2", "4")),
    "lines.jsonl": (lines(ROWS), BY_NAME),
    "lines.jsonl.gz": (gzip.compress(lines(ROWS).encode()), BY_NAME),
    "list.json": (json.dumps(ROWS), BY_NAME),
    "pandas.json": (json.dumps({name: dict(enumerate(row[name] for row in ROWS)) for name in BY_NAME}), BY_NAME),
    "trailing-comma.csv": (delimited([BY_NAME, *((*pair, "") for pair in PAIRS)]), BY_NAME),
    "nested.jsonl": (lines({"id": "7", "translation": row} for row in ROWS), BY_NAME),
    "dotted.jsonl": (lines({"translation": row} for row in ROWS), ("translation.en", "translation.cs")),
    "flat.parquet": (parquet(ROWS), BY_NAME),
    "nested.parquet": (parquet([{"translation": row} for row in ROWS]), BY_NAME),
}


@pytest.mark.parametrize("name", FORMS)
def test_each_form_gives_the_same_pairs(tmp_path, name):
    content, columns = FORMS[name]
    for value in (write(tmp_path, name, content), str(tmp_path), f"{tmp_path}/*"):
        dataset = read(value, *columns)
        assert pairs_in(dataset) == PAIRS and not dataset.leftovers().left_out


@pytest.mark.parametrize(
    ("name", "content", "column"),
    [
        ("lines.txt", "".join(f"{english}\n\n" for english, _ in PAIRS), "1"),
        ("column.csv", delimited([["en"], *([english] for english, _ in PAIRS)]), "en"),
        ("column.csv", delimited([[english] for english, _ in PAIRS]), "1"),
    ],
)
def test_one_column_is_its_own_translation(tmp_path, name, content, column):
    assert pairs_in(read(write(tmp_path, name, content), column, None)) == [(english, english) for english, _ in PAIRS]


def test_gaps_are_counted_and_a_sentence_keeps_all_its_translations(tmp_path):
    table = write(tmp_path, "a.csv", "en,cs\nA dog.,Pes.\nA cat.,\n,Kočka.\nA  dog. ,Hafan.\nA cow, a calf.,Kráva.\n")
    dataset = read(table)
    assert dataset.read(0).captions == ["Pes.", "Hafan."] and dataset.leftovers().totals() == "2 rows"
    with pytest.raises(Exception, match="more cells than the header"):
        dataset.read(1)


@pytest.mark.parametrize("gap", [{"cs": "#N/A"}, {"cs": "#VALUE!"}, {"cs": False}, {"cs": None}, {}])
def test_what_stands_for_a_missing_translation_is_counted_as_one(tmp_path, gap):
    rows = [*ROWS, {"en": "A cat."} | gap]
    for name, objects in (("flat.jsonl", rows), ("nested.jsonl", [{"translation": row} for row in rows])):
        dataset = read(write(tmp_path, name, lines(objects)))
        assert pairs_in(dataset) == PAIRS and dataset.leftovers().totals() == "1 row"


def test_an_unquoted_comma_before_an_empty_cell_shifts_no_language(tmp_path):
    dataset = read(write(tmp_path, "a.csv", "en,de,cs\nA cat,Eine Katze,Kočka\nA dog, brown,Ein Hund,\n"))
    with pytest.raises(Exception, match="more cells than the header"):
        dataset.read(1)


@pytest.mark.parametrize(
    ("name", "content", "columns", "message"),
    [
        ("a.csv", CSV, ("english", "cs"), "has no 'english' column. Its columns are: 'en', 'cs'"),
        ("a.csv", CSV, ("en", None), r"with --data.caption[\s\S]*a.csv::caption=cs"),
        ("a.csv", CSV, BY_NUMBER, "seems to have a header, 'en', 'cs'"),
        ("a.csv", "0,1,2\nA dog.,Pes.,Ein Hund.\n", BY_NUMBER, "not clear which column 1 is"),
        ("a.csv", "en,cs,CS \na,b,c\n", ("en", "Cs"), "several columns called 'Cs'"),
        ("a.tsv", RAW_TSV, BY_NAME, "give their numbers if it has no header"),
        ("a.tsv", RAW_TSV, ("1", "3"), "has no '3' column"),
        ("a.csv", "a b,c d;e f\n" * 3, BY_NUMBER, "separator is not clear"),
        ("a.csv", 'en,cs\n"Stop,Stůj\nNow",Teď\n', BY_NAME, "quotation marks on line 2"),
        ("a.jsonl.gz", gzip.compress(lines(ROWS).encode())[:-20], BY_NAME, "is cut off"),
        ("corpus.en", "A dog.\n", BY_NAME, "is not a table of sentences[\\s\\S]*paste"),
        ("test.csv", CSV, BY_NAME, "would be trained on"),
    ],
)
def test_a_doubt_is_named(tmp_path, name, content, columns, message):
    with pytest.raises(UserError, match=message):
        read(write(tmp_path, name, content), *columns)


def test_another_source_column_is_not_served_from_the_cache(tmp_path):
    table = write(tmp_path, "a.csv", CSV)
    assert [pairs_in(read(table, column))[0] for column in BY_NAME] == [("Go.", "Jdi."), ("Jdi.", "Jdi.")]


def open_all(train, **flags):
    return find_train_eval_data(DataConfig(train, source_text="en", workers=0, **flags), EvalConfig(), Comm())


@pytest.mark.parametrize("flags", [{}, {"val_fraction": 0.2}, {"val": "dev.csv::caption=cs"}])
def test_no_scored_sentence_is_trained_on_in_any_language(tmp_path, monkeypatch, flags):
    monkeypatch.chdir(tmp_path)
    write(tmp_path, "dev.csv", delimited([BY_NAME, *PAIRS[:3], ("New.", "Nová.")]))
    german = write(tmp_path, "de.csv", delimited([("en", "de"), *((english, "Satz") for english, _ in PAIRS[:-4])]))
    data = open_all([write(tmp_path, "all.csv", CSV) + "::caption=cs", f"{german}::caption=de"], **flags)
    trained, scored = ({english for english, _ in pairs_in(each)} for each in (data.training, data.sentences))
    assert scored and not trained & scored and (trained | scored) - {"New."} == set(dict(PAIRS))
    assert [source.name for source in data.training.sources] == ["cs", "de"] and not data.validation


@pytest.mark.parametrize("language", BY_NAME)
def test_no_caption_of_a_scored_image_is_trained_on_in_any_language(tmp_path, language):
    for number in range(len(ROWS)):
        image(number).save(tmp_path / f"{number}.png")
    captioned = [{"image": f"{number}.png", language: row[language].upper()} for number, row in enumerate(ROWS)]
    few, everything = write(tmp_path, "few.jsonl", lines(captioned[:3])), write(tmp_path, "x.jsonl", lines(captioned))
    german = write(tmp_path, "de.csv", delimited([("en", "de"), *((english, "Satz") for english, _ in PAIRS)]))
    train = [write(tmp_path, "all.csv", CSV) + "::caption=cs", f"{german}::caption=de"]
    data = open_all(train, val=f"{few}::caption={language}")
    assert len(data.validation) == 3
    assert [english for english, _ in pairs_in(data.training)] == [english for english, _ in PAIRS[3:]] * 2
    with pytest.raises(UserError, match="given for scores too"):
        open_all(train, val=f"{everything}::caption={language}")


def test_splits_are_read_as_stated_and_one_table_cannot_serve_both_sides(tmp_path):
    write(tmp_path, "set/train.jsonl", lines(ROWS[5:]))
    write(tmp_path, "set/validation.jsonl", lines(ROWS[:5]))
    data = open_all(str(tmp_path / "set"), val=str(tmp_path / "set"), caption="cs")
    assert (pairs_in(data.training), pairs_in(data.sentences)) == (PAIRS[5:], PAIRS[:5])
    with pytest.raises(UserError, match="given for scores too"):
        open_all(write(tmp_path, "a.csv", CSV), val=str(tmp_path / "a.csv"), caption="cs")


def test_the_recipes_clip_and_text_tower_are_chosen_independently():
    recipe = load_recipe("language")
    other_clip = load_recipe("language", {"model.name": "ViT-B-32", "model.pretrained": "openai"})
    assert other_clip.model.text_tower == recipe.model.text_tower
    other_tower = load_recipe("language", {"model.text_tower": "FacebookAI/xlm-roberta-base"})
    assert other_tower.model.name == recipe.model.name


@pytest.mark.parametrize(
    ("command", "flags", "message"),
    [
        ("train", "--data.source_text en", "Name a multilingual encoder"),
        ("train", "--config language --queue.size 8", "Remove --queue.size"),
        ("train", "--config language --data.flip true", "Remove --data.flip"),
        ("train", "--config language --model.image_size 64", "Remove --model.image_size"),
        ("train", "--config language --model.name ViT-B-32", "alone has random weights"),
        ("verify", "--config language", "needs images"),
        ("embed", "a.csv::source_text=en --out index", "needs images"),
    ],
)
def test_flags_that_cannot_work_are_refused(command, flags, message):
    with pytest.raises(UserError, match=message):
        parse(command, flags.split())
