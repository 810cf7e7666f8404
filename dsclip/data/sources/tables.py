"""Tables of images and captions: CSV, TSV, JSONL, Parquet and COCO's JSON.

A table is read once, into an SQLite file in the cache, which gives any row by number in little memory.
"""

import itertools
import json
import os
import sqlite3
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, TextIO

from dsclip.config import DataConfig
from dsclip.data.sample import (
    MAX_IMAGE_BYTES,
    BadSample,
    Part,
    Sample,
    as_captions,
    check_size,
    decode_stream,
    file_version,
    read_file,
    undecodable,
)
from dsclip.data.sources import columns, delimited
from dsclip.data.sources.cache import Cache
from dsclip.errors import UserError, first_line, import_extra, require

_LINES_ENDINGS = (".jsonl", ".ndjson")
TABLE_ENDINGS = (".csv", ".tsv", ".tab", ".txt", ".json", *_LINES_ENDINGS, ".parquet")
Row = tuple[str, Any, Any]
"""Its place in the file, its image's path or bytes, and its caption, captions or fault."""

# Rows that name the same image are one sample with several captions. Others have no path, and stay apart.
_SCHEMA = """
    PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF;
    CREATE TABLE samples (place TEXT, path BLOB UNIQUE, image BLOB, captions TEXT, fault TEXT);
"""
_INSERT = """
    INSERT INTO samples VALUES (?, ?, ?, ?, ?)
    ON CONFLICT (path) DO UPDATE SET captions = captions || ',' || excluded.captions
"""


def _stored(row: Row) -> tuple[Any, ...]:
    place, image, caption = row
    if isinstance(image, dict):  # as Hugging Face stores an image
        image = image.get("bytes") or image.get("path")
    try:
        if isinstance(caption, BadSample):
            raise caption
        captions = json.dumps(as_captions(caption))[1:-1]
        if isinstance(image, bytes):
            check_size(len(image), MAX_IMAGE_BYTES, "image")
            return place, None, image, captions, None
        if not isinstance(image, str) or not image.strip() or "\0" in image:
            raise BadSample("the row names no image")
        if "://" in image:
            raise BadSample("the image is a URL; download the images first, with img2dataset for example")
        path = os.path.normpath(image.strip().replace("\\", "/"))
        return place, os.fsencode(path), None, captions, None
    except (BadSample, UnicodeError) as fault:
        return place, None, None, None, str(fault)


class Table(Part):
    def __init__(self, name: str, config: DataConfig, labelled: bool) -> None:
        self.name, self._config, self._labelled = name, config, labelled
        self._path = Path(name)
        self._database: sqlite3.Connection | None = None
        self._is_parquet = self._path.suffix.lower() == ".parquet"
        self._folders = [self._path.parent]
        if self._path.suffix.lower() == ".json":
            # COCO keeps annotations/captions_val2017.json beside val2017/.
            split, root = self._path.stem.rpartition("_")[2], self._path.absolute().parent
            self._folders += [up / down for up in (root, root.parent) for down in (split, "images", f"images/{split}")]

    def survey(self) -> None:
        self.version = file_version(self._path)
        if self._is_parquet and self._holds_images():
            self.count = self._parquet()[0].metadata.num_rows  # without reading gigabytes of images
        else:
            self.count = self._open().execute("SELECT coalesce(max(rowid), 0) FROM samples").fetchone()[0]
        self.close()

    def _parquet(self) -> tuple[Any, list[str]]:
        try:
            file = import_extra("pyarrow.parquet", "parquet").ParquetFile(self._path, buffer_size=2**20)
        except (ValueError, OSError) as error:
            raise UserError(f"{self.name} is cut off, or is not Parquet: {first_line(error)}") from error
        names = file.schema_arrow.names
        return file, [names[index] for index in columns.choose(names, self.name, self._config, self._labelled)]

    def _holds_images(self) -> bool:
        file, (image, _) = self._parquet()
        return "binary" in str(file.schema_arrow.field(image).type)

    def _parquet_rows(self) -> Iterator[Row]:
        file, (image, caption) = self._parquet()
        rows = (row for rows in file.iter_batches(64, columns=[image, caption]) for row in rows.to_pylist())
        return ((f"row {number}", row[image], row[caption]) for number, row in enumerate(rows, 1))

    def _object_rows(self, objects: Iterable[tuple[str, Any]]) -> Iterator[Row]:
        objects = iter(objects)
        first = list(itertools.islice(objects, 100))
        names = list({name: None for _, fields in first if isinstance(fields, dict) for name in fields})
        image, caption = (names[index] for index in columns.choose(names, self.name, self._config, self._labelled))
        for place, fields in itertools.chain(first, objects):
            if isinstance(fields, dict):
                yield place, fields.get(image), fields.get(caption)
            else:
                yield place, None, BadSample("it is not a JSON object")

    def _json_rows(self, text: TextIO) -> Iterator[Row]:
        try:
            content = json.load(text)
        except ValueError as error:
            require("Extra data" in str(error), f"{self.name} is not valid JSON: {error}")
            text.seek(0)
            return self._object_rows(_json_lines(text))
        if isinstance(content, list):
            return self._object_rows((f"entry {number}", entry) for number, entry in enumerate(content, 1))
        try:
            return iter(_coco_rows(content))
        except (KeyError, TypeError, AttributeError) as error:
            raise UserError(
                f"{self.name} is neither a list of rows nor COCO's captions file: {error} is missing or wrong."
            ) from None

    def _rows(self) -> Iterator[Row]:
        if self._is_parquet:
            yield from self._parquet_rows()
            return
        with (
            self._path.open("rb") as raw,
            tempfile.TemporaryFile("w+", encoding="utf-8", errors="surrogateescape", newline="") as text,
        ):
            try:
                text.writelines(decode_stream(iter(lambda: raw.read(2**20), b""), self._config.encoding))
            except UnicodeError:
                raise UserError(f"In {self.name}, {undecodable(self._config.encoding)}.") from None
            text.seek(0)
            start, ending = text.read(100), self._path.suffix.lower()
            require(start, f"{self.name} is empty.")
            require("\0" not in start, f"In {self.name}, {undecodable(self._config.encoding)}.")
            text.seek(0)
            if ending == ".json" or (ending in _LINES_ENDINGS and start.lstrip().startswith("[")):
                yield from self._json_rows(text)
            elif ending in _LINES_ENDINGS:
                yield from self._object_rows(_json_lines(text))
            else:
                yield from delimited.read_rows(text, self.name, self._config, self._labelled)

    def _open(self) -> sqlite3.Connection:
        def make(target: Path) -> None:
            with closing(sqlite3.connect(target)) as database, database:
                database.executescript(_SCHEMA)
                database.executemany(_INSERT, map(_stored, self._rows()))

        def connect(path: Path) -> sqlite3.Connection:
            return sqlite3.connect(f"{path.absolute().as_uri()}?immutable=1", uri=True)

        if self._database is None:
            options = [getattr(self._config, name) for name in ("image_column", "caption", "encoding", "quotes")]
            identity = (os.path.abspath(self.name), self.version, self._labelled, options)
            bulky = self._is_parquet and self._holds_images()
            self._database = Cache(self._config).open(identity, make, connect, bulky)
        return self._database

    def _sample(self, index: int) -> Any:
        row = self._open().execute("SELECT * FROM samples WHERE rowid = ?", (index + 1,)).fetchone()
        require(row, f"{self.name} has fewer samples than when it was counted.")
        return row

    def key(self, index: int) -> str:
        place, path, *_ = self._sample(index)
        return path.decode(errors="replace") if path else place

    def read(self, index: int) -> Sample:
        _, path, image, captions, fault = self._sample(index)
        if fault:
            raise BadSample(fault)
        if path:
            places = [folder / os.fsdecode(path) for folder in self._folders]
            image = read_file(next(filter(os.path.isfile, places), places[0]), MAX_IMAGE_BYTES, "image")
        return Sample(image, json.loads(f"[{captions}]"))

    def remarks(self) -> list[str]:
        several = "SELECT count(*) FROM samples WHERE json_array_length('[' || captions || ']') > 1 AND rowid <= 1000"
        if not self._open().execute(several).fetchone()[0]:
            return []
        return [f"{self.name} gives some images several captions. Each image is one sample."]

    def close(self) -> None:
        if self._database:
            self._database.close()
        self._database = None


def _json_lines(text: TextIO) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(text, 1):
        if line.strip():
            try:
                yield f"line {number}", json.loads(line)
            except (ValueError, RecursionError):
                yield f"line {number}", None


def _coco_rows(content: Any) -> list[Row]:
    files = {image["id"]: image["file_name"] for image in content["images"]}
    captions: dict[Any, list[Any]] = {image: [] for image in files}
    for annotation in content["annotations"]:
        captions.setdefault(annotation["image_id"], []).append(annotation["caption"])
    return [(f"image {image}", files.get(image), texts) for image, texts in captions.items()]
