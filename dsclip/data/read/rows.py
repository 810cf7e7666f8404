"""Reads the rows of a table that is text: CSV and its like, JSON or JSON Lines."""

import gzip
import itertools
import json
import posixpath
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from dsclip.data.part import NotData
from dsclip.data.read import columns, delimited
from dsclip.data.read.cells import plain_name
from dsclip.data.read.row import Columns, Row, is_image_name
from dsclip.data.read.settings import ReadSettings
from dsclip.data.sample import decode_stream, undecodable_reason
from dsclip.errors import UserError

_JSON_LINES_ENDINGS = (".jsonl", ".ndjson")
TABLE_ENDINGS = (".csv", ".tsv", ".tab", ".txt", ".token", ".json", *_JSON_LINES_ENDINGS, ".parquet")
_BLOCK_BYTES = 2**20
MAX_FIELDS = 1000
"""Fields that first appear in later rows become columns only up to this number."""
_SNIFFED_CHARACTERS = 100


def table_ending(name: str) -> str:
    """Returns which of `TABLE_ENDINGS` a file has, before any .gz, or the empty string."""
    ending = posixpath.splitext(name.lower().removesuffix(".gz"))[1]
    return ending if ending in TABLE_ENDINGS else ""


def open_file(name: str) -> BinaryIO:
    """Opens a table for reading bytes. Raises a short `UserError` if that fails."""
    try:
        return open(name, "rb")
    except OSError as error:
        raise UserError(f"{name} cannot be read: {error.strerror}") from error


def text_rows(name: str, settings: ReadSettings, scratch: Path | None = None) -> Iterator[Row]:
    """Yields the rows of any table but Parquet. The text is first decoded into a temporary file in `scratch`."""
    encoding, extension = settings.config.encoding, table_ending(name)
    not_text_error = NotData(f"In {name}, {undecodable_reason(encoding)}.", reason=undecodable_reason(encoding))
    with (
        open_file(name) as raw,
        tempfile.TemporaryFile("w+", encoding="utf-8", errors="surrogateescape", newline="", dir=scratch) as text,
    ):
        file = gzip.GzipFile(fileobj=raw) if name.lower().endswith(".gz") else raw
        try:
            text.writelines(decode_stream(iter(lambda: file.read(_BLOCK_BYTES), b""), encoding))
        except UnicodeError:
            raise not_text_error from None
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise UserError(f"{name} is cut off, or is not a gzip file: {error}") from None
        text.seek(0)
        start = text.read(_SNIFFED_CHARACTERS)
        if not start:
            raise NotData.about(name, "is empty")
        if start.count("\0") > len(start) / 10:  # UTF-16 without a byte-order mark is full of zeros
            raise not_text_error
        text.seek(0)
        if extension == ".json" or (extension in _JSON_LINES_ENDINGS and start.lstrip().startswith("[")):
            yield from _object_rows(_json_objects(text, name), name, settings)
        elif extension in _JSON_LINES_ENDINGS:
            yield from _object_rows(_json_lines(text), name, settings)
        else:
            yield from delimited.read_rows(text, name, settings)


def _object_rows(objects: Iterable[tuple[str, Any]], name: str, settings: ReadSettings) -> Iterator[Row]:
    """Yields a row for each pair of a location and a JSON object. The objects' fields are the columns."""
    objects = iter(objects)
    first_objects = list(itertools.islice(objects, columns.EXAMPLE_ROWS))
    examples = [fields for _, fields in first_objects if isinstance(fields, dict)]
    names = dict.fromkeys(key for fields in examples for key in fields)
    if examples and isinstance(examples[0], _AssembledRow):
        # dsclip chose these rows' field names, so the user's column flags do not apply.
        settings = settings.with_options({"image": "", "caption": "", "label": "caption" if settings.labelled else ""})

    def choose_columns(has_ended: bool = False) -> Columns:
        # The split field that the user names may first appear in a late row, so it is required only at the end.
        split_field_unseen = settings.split_column and plain_name(settings.split_column) not in map(plain_name, names)
        current = replace(settings, split_column="") if split_field_unseen and not has_ended else settings
        return columns.choose(list(names), [list(map(fields.get, names)) for fields in examples], name, current)

    table_columns = choose_columns()
    for location, fields in itertools.chain(first_objects, objects):
        if not isinstance(fields, dict):
            yield Row(location, fault="it is not a JSON object")
            continue
        if not fields.keys() <= names.keys() and len(names) < MAX_FIELDS:  # such as a split that only some rows name
            names |= dict.fromkeys(fields)
            table_columns = choose_columns()
        row = table_columns.row(location, list(map(fields.get, names)))
        yield row._replace(options=None) if isinstance(fields, _AssembledRow) else row
    choose_columns(has_ended=True)  # raises if the split field never appeared


class _AssembledRow(dict):
    """The fields `image` and `caption` of a row that dsclip put together from a JSON file without rows of its own."""


def _json_lines(text: TextIO) -> Iterator[tuple[str, Any]]:
    """Yields each line's location and its JSON value, which is None where the line is not valid JSON."""
    for line_number, line in enumerate(text, 1):
        if line.strip():
            try:
                yield f"line {line_number}", json.loads(line)
            except (ValueError, RecursionError):
                yield f"line {line_number}", None


def _json_objects(text: TextIO, name: str) -> Iterable[tuple[str, Any]]:
    """Returns each row's location and fields, from a list of rows, COCO's two lists, or an object of rows."""
    try:
        content = json.load(text)
    except (ValueError, RecursionError) as error:
        if "Extra data" not in str(error):
            raise NotData.about(name, f"is not valid JSON: {error}") from None
        text.seek(0)
        return _json_lines(text)  # JSON Lines under the extension .json
    # An object whose keys are images' names.
    if isinstance(content, dict) and any(map(is_image_name, itertools.islice(content, 1))):
        return [
            (key, {"image": key} | value if isinstance(value, dict) else _AssembledRow(image=key, caption=value))
            for key, value in content.items()
        ]
    if isinstance(content, dict) and content and all(isinstance(value, dict) for value in content.values()):
        return [(f"entry {key}", value) for key, value in content.items()]  # as SugarCrepe numbers its rows
    if isinstance(content, dict):
        row_lists = [
            value for value in content.values() if value and isinstance(value, list) and isinstance(value[0], dict)
        ]
        is_coco = "images" in content and "annotations" in content
        if len(row_lists) == 1 and not is_coco:  # Karpathy's files wrap their rows like this
            content = row_lists[0]
    if isinstance(content, list):
        return ((f"entry {number}", entry) for number, entry in enumerate(content, 1))
    try:
        return _coco_objects(content)
    except (KeyError, TypeError, AttributeError) as error:
        raise NotData.about(
            name, f"is neither a list of rows nor COCO's captions file: {error} is missing or wrong"
        ) from None


def _coco_objects(content: Any) -> list[tuple[str, Any]]:
    """Returns a row for each of COCO's captions, so that an empty one is counted, and one for an image with none."""
    file_names = {image["id"]: image["file_name"] for image in content["images"]}
    captions: dict[Any, list[Any]] = {image_id: [] for image_id in file_names}
    for annotation in content["annotations"]:
        captions.setdefault(annotation["image_id"], []).append(annotation["caption"])
    return [
        (f"image {image_id}", _AssembledRow(image=file_names.get(image_id), caption=caption))
        for image_id, texts in captions.items()
        for caption in texts or [[]]
    ]
