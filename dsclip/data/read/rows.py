"""The rows of a table file: CSV and its like, JSON, JSON Lines or Parquet."""

import itertools
import json
import posixpath
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from dsclip.data.part import NotData
from dsclip.data.read import columns, delimited
from dsclip.data.read.cells import plain_name
from dsclip.data.read.columns import Row
from dsclip.data.read.reading import Reading
from dsclip.data.sample import decode_stream, undecodable
from dsclip.errors import UserError, first_line, import_extra

_LINES_ENDINGS = (".jsonl", ".ndjson")
TABLE_ENDINGS = (".csv", ".tsv", ".tab", ".txt", ".token", ".json", *_LINES_ENDINGS, ".parquet")
_BLOCK_BYTES = 2**20
MOST_FIELDS = 1000
COMPARED_IMAGES = 32


def open_file(name: str) -> BinaryIO:
    """Open a table, with a short error if that fails."""
    try:
        return open(name, "rb")
    except OSError as error:
        raise UserError(f"{name} cannot be read: {error.strerror}") from error


def text_rows(name: str, reading: Reading, scratch: Path | None = None) -> Iterator[Row]:
    """The rows of any table but Parquet. It is first decoded into a temporary file in the folder `scratch`."""
    encoding, ending = reading.config.encoding, posixpath.splitext(name)[1].lower()
    not_text = NotData(f"In {name}, {undecodable(encoding)}.", reason=undecodable(encoding))
    with (
        open_file(name) as raw,
        tempfile.TemporaryFile("w+", encoding="utf-8", errors="surrogateescape", newline="", dir=scratch) as text,
    ):
        try:
            text.writelines(decode_stream(iter(lambda: raw.read(_BLOCK_BYTES), b""), encoding))
        except UnicodeError:
            raise not_text from None
        text.seek(0)
        start = text.read(100)
        if not start:
            raise NotData.about(name, "is empty")
        if 10 * start.count("\0") > len(start):  # as UTF-16 without a byte-order mark has
            raise not_text
        text.seek(0)
        if ending == ".json" or (ending in _LINES_ENDINGS and start.lstrip().startswith("[")):
            yield from _object_rows(_json_objects(text, name), name, reading)
        elif ending in _LINES_ENDINGS:
            yield from _object_rows(_json_lines(text), name, reading)
        else:
            yield from delimited.read_rows(text, name, reading)


def _object_rows(objects: Iterable[tuple[str, Any]], name: str, reading: Reading) -> Iterator[Row]:
    objects = iter(objects)
    first = list(itertools.islice(objects, columns.EXAMPLE_ROWS))
    examples = [fields for _, fields in first if isinstance(fields, dict)]
    names = dict.fromkeys(key for fields in examples for key in fields)
    if examples and isinstance(examples[0], _Pair):
        reading = reading.with_options(
            {"image": "", "caption": "", "label": "caption" if reading.labelled else ""}
        )  # the names are ours

    def choose(has_ended: bool = False) -> columns.Columns:
        # The field that the user names for the splits may first appear late.
        is_to_come = reading.split_column and plain_name(reading.split_column) not in map(plain_name, names)
        so_far = replace(reading, split_column="") if is_to_come and not has_ended else reading
        return columns.choose(list(names), [list(map(fields.get, names)) for fields in examples], name, so_far)

    chosen = choose()
    for place, fields in itertools.chain(first, objects):
        if not isinstance(fields, dict):
            yield Row(place, fault="it is not a JSON object")
            continue
        if not fields.keys() <= names.keys() and len(names) < MOST_FIELDS:  # such as a split that only some rows name
            names |= dict.fromkeys(fields)
            chosen = choose()
        row = chosen.row(place, list(map(fields.get, names)))
        yield row._replace(options=None) if isinstance(fields, _Pair) else row
    choose(has_ended=True)


class _Pair(dict):
    """A row that was put together from a JSON file that has no rows of its own."""


def _json_lines(text: TextIO) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(text, 1):
        if line.strip():
            try:
                yield f"line {number}", json.loads(line)
            except (ValueError, RecursionError):
                yield f"line {number}", None


def _json_objects(text: TextIO, name: str) -> Iterable[tuple[str, Any]]:
    """Each row's place and fields, from a list of rows, COCO's two lists, or an object with a key for each row."""
    try:
        content = json.load(text)
    except (ValueError, RecursionError) as error:
        if "Extra data" not in str(error):
            raise NotData.about(name, f"is not valid JSON: {error}") from None
        text.seek(0)
        return _json_lines(text)
    if isinstance(content, dict) and any(map(columns.is_image_name, itertools.islice(content, 1))):
        return [
            (key, {"image": key} | value if isinstance(value, dict) else _Pair(image=key, caption=value))
            for key, value in content.items()
        ]
    if isinstance(content, dict) and content and all(isinstance(value, dict) for value in content.values()):
        return [(f"entry {key}", value) for key, value in content.items()]  # as SugarCrepe numbers its rows
    if isinstance(content, dict):
        lists = [
            value for value in content.values() if value and isinstance(value, list) and isinstance(value[0], dict)
        ]
        is_coco = "images" in content and "annotations" in content
        if len(lists) == 1 and not is_coco:  # as Karpathy's is
            content = lists[0]
    if isinstance(content, list):
        return ((f"entry {number}", entry) for number, entry in enumerate(content, 1))
    try:
        return _coco_objects(content)
    except (KeyError, TypeError, AttributeError) as error:
        raise NotData.about(
            name, f"is neither a list of rows nor COCO's captions file: {error} is missing or wrong"
        ) from None


def _coco_objects(content: Any) -> list[tuple[str, Any]]:
    """A row for each caption, so that an empty one is counted."""
    files = {image["id"]: image["file_name"] for image in content["images"]}
    captions: dict[Any, list[Any]] = {image: [] for image in files}
    for annotation in content["annotations"]:
        captions.setdefault(annotation["image_id"], []).append(annotation["caption"])
    return [
        (f"image {image}", _Pair(image=files.get(image), caption=caption))
        for image, texts in captions.items()
        for caption in texts or [[]]
    ]


def _as_python(column: Any) -> list[Any]:
    """Times become text, since Python's own have no nanoseconds and end with the year 9999."""
    is_time = str(column.type).startswith(("time", "date"))
    return (column.cast("string") if is_time else column).to_pylist()


class Parquet:
    """A Parquet file, of which only the columns that are needed are read."""

    def __init__(self, name: str, reading: Reading) -> None:
        self._name = name
        try:
            self._file = import_extra("pyarrow.parquet", "parquet").ParquetFile(name, buffer_size=_BLOCK_BYTES)
        except (ValueError, OSError) as error:
            raise self._damaged(error) from error
        self._names = self._file.schema_arrow.names
        every = range(len(self._names))
        examples = [list(cells.values()) for cells in itertools.islice(self._cells(every, 8), COMPARED_IMAGES)]
        self._columns = columns.choose(self._names, examples, name, reading)
        images = [cells[self._columns.image] for cells in examples]
        only_paths = any(isinstance(image, dict) and image.get("path") and not image.get("bytes") for image in images)
        has_bytes = "binary" in str(self._file.schema_arrow.field(self._columns.image).type)
        self.holds_images = has_bytes and not only_paths
        """Whether the images are in the file, and not beside it."""
        self.options = self._columns.options or {}
        self._first_images = [image["bytes"] if isinstance(image, dict) else image for image in images]
        self._labelled = reading.labelled

    def _damaged(self, error: Exception) -> UserError:
        return UserError(f"{self._name} is cut off, or is not Parquet: {first_line(error)}")

    def _cells(self, positions: Iterable[int], at_once: int) -> Iterator[dict[int, Any]]:
        names = {position: self._names[position] for position in positions}
        try:
            for batch in self._file.iter_batches(at_once, columns=list(names.values()), use_threads=False):
                cells = [_as_python(batch[name]) for name in names.values()]
                for row in zip(*cells, strict=True):
                    yield dict(zip(names, row, strict=True))
        except (ValueError, OverflowError, OSError) as error:
            raise self._damaged(error) from error

    def repeats_images(self) -> bool:
        """Whether an image that it holds may fill several rows, going by the first images and by all their names."""
        column, found = self._names[self._columns.image], list(filter(None, self._first_images))
        if "path" in str(self._file.schema_arrow.field(column).type):
            paths = self._file.read([f"{column}.path"]).column(0).to_pylist()
            found += filter(None, (cell and cell["path"] for cell in paths))
        return len(set(found)) < len(found)

    def class_names(self) -> list[str]:
        """Those that the datasets library has recorded for the label's column."""
        with suppress(KeyError, TypeError, ValueError):
            features = json.loads(self._file.schema_arrow.metadata[b"huggingface"])["info"]["features"]
            return features[self.options["label"]]["names"]
        return []

    def rows(self) -> Iterator[Row]:
        """Every row, whole."""
        for number, cells in enumerate(self._cells(self._columns.used(), 64), 1):
            yield self._columns.row(f"row {number}", cells)

    def places(self) -> Iterator[Row]:
        """Every row's split and label, and whether it is left out, without reading gigabytes of images."""
        chosen = self._columns
        labels = chosen.captions if self._labelled else []
        deciding = sorted({*chosen.placing(), *labels})
        if not deciding:
            return itertools.repeat(Row(""), self._file.metadata.num_rows)
        numbered = enumerate(self._cells(deciding, 4096), 1)
        read, unread = chosen.row if labels else chosen.placed, dict.fromkeys(chosen.used())
        return (read(f"row {number}", unread | cells) for number, cells in numbered)
