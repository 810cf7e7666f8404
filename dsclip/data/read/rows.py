"""Reads the rows of a table that is text: CSV and its like, JSON or JSON Lines.

A row's location, such as "line 12", tells the user where to find it.
"""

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
from dsclip.data.read.cells import normalised_name
from dsclip.data.read.row import Columns, Row, is_image_name
from dsclip.data.read.settings import NO_SPLIT_COLUMN, ReadSettings
from dsclip.data.sample import decode_stream, undecodable_reason
from dsclip.errors import UserError

_JSON_LINES_ENDINGS = (".jsonl", ".ndjson")
TABLE_ENDINGS = (".csv", ".tsv", ".tab", ".txt", ".token", ".json", *_JSON_LINES_ENDINGS, ".parquet")
_BLOCK_BYTES = 2**20
MAX_FIELDS = 1000
"""Fields that first appear in later rows become columns only up to this number."""
_SNIFFED_CHARACTERS = 100


def table_ending(table_name: str) -> str:
    """Returns which of `TABLE_ENDINGS` a file has, before any .gz, or the empty string."""
    ending = posixpath.splitext(table_name.lower().removesuffix(".gz"))[1]
    return ending if ending in TABLE_ENDINGS else ""


def open_file(table_name: str) -> BinaryIO:
    """Opens a table for reading bytes. Raises a short `UserError` if that fails."""
    try:
        return open(table_name, "rb")
    except OSError as error:
        raise UserError(f"{table_name} cannot be read: {error.strerror}") from error


def text_rows(table_name: str, settings: ReadSettings, scratch_folder: Path | None = None) -> Iterator[Row]:
    """Yields the rows of any table but Parquet.

    The text is first decoded into a temporary file in `scratch_folder`, or by default in the system's folder for those.
    """
    encoding, extension = settings.config.encoding, table_ending(table_name)
    not_text_error = NotData(f"In {table_name}, {undecodable_reason(encoding)}.", reason=undecodable_reason(encoding))
    with (
        open_file(table_name) as raw,
        tempfile.TemporaryFile(
            "w+", encoding="utf-8", errors="surrogateescape", newline="", dir=scratch_folder
        ) as text,
    ):
        file = gzip.GzipFile(fileobj=raw) if table_name.lower().endswith(".gz") else raw
        try:
            blocks = iter(lambda: file.read(_BLOCK_BYTES), b"")
            text.writelines(decode_stream(blocks, encoding))
        except UnicodeError:
            raise not_text_error from None
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise UserError(f"{table_name} is cut off, or is not a gzip file: {error}") from None
        text.seek(0)
        first_characters = text.read(_SNIFFED_CHARACTERS)
        if not first_characters:
            raise NotData.about(table_name, "is empty")
        # UTF-16 without a byte-order mark is full of zeros.
        if first_characters.count("\0") > len(first_characters) / 10:
            raise not_text_error
        text.seek(0)
        is_misnamed_json = extension in _JSON_LINES_ENDINGS and first_characters.lstrip().startswith("[")
        if extension == ".json" or is_misnamed_json:
            yield from _object_rows(_json_objects(text, table_name), table_name, settings)
        elif extension in _JSON_LINES_ENDINGS:
            yield from _object_rows(_json_lines(text), table_name, settings)
        else:
            yield from delimited.read_rows(text, table_name, settings)


def _object_rows(objects: Iterable[tuple[str, Any]], table_name: str, settings: ReadSettings) -> Iterator[Row]:
    """Yields a row for each pair of a location and a JSON object. The objects' fields are the columns."""
    objects = iter(objects)
    first_objects = list(itertools.islice(objects, columns.EXAMPLE_ROWS))
    examples = [fields for _, fields in first_objects if isinstance(fields, dict)]
    names = dict.fromkeys(key for fields in examples for key in fields)
    if examples and isinstance(examples[0], _AssembledRow):
        # dsclip chose these rows' field names, so the user's column flags are unset by empty values.
        settings = settings.with_options({"image": "", "caption": "", "label": "caption" if settings.labelled else ""})

    def choose_columns(has_ended: bool = False) -> Columns:
        # The split field that the user names may first appear in a late row, so it is required only at the end.
        split_field = settings.split_column_name
        is_split_field_unseen = split_field and normalised_name(split_field) not in map(normalised_name, names)
        current_settings = settings
        if is_split_field_unseen and not has_ended:
            current_settings = replace(settings, split_column_name=NO_SPLIT_COLUMN)
        example_rows = [list(map(fields.get, names)) for fields in examples]
        return columns.choose(list(names), example_rows, table_name, current_settings)

    table_columns = choose_columns()
    for location, fields in itertools.chain(first_objects, objects):
        if not isinstance(fields, dict):
            yield Row(location, fault="it is not a JSON object")
            continue
        has_new_fields = not fields.keys() <= names.keys()  # such as a split that only some rows name
        if has_new_fields and len(names) < MAX_FIELDS:
            names |= dict.fromkeys(fields)
            table_columns = choose_columns()
        row = table_columns.parse_row(location, list(map(fields.get, names)))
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


def _json_objects(text: TextIO, table_name: str) -> Iterable[tuple[str, Any]]:
    """Returns each row's location and fields, from a list of rows, COCO's lists, or an object of rows or columns."""
    try:
        content = json.load(text)
    except (ValueError, RecursionError) as error:
        if "Extra data" not in str(error):
            raise NotData.about(table_name, f"is not valid JSON: {error}") from None
        text.seek(0)
        return _json_lines(text)  # JSON Lines under the extension .json
    is_keyed_by_image = isinstance(content, dict) and is_image_name(next(iter(content), None))
    if is_keyed_by_image:  # each value is a row's other fields, or its caption
        return [
            (key, {"image": key} | value if isinstance(value, dict) else _AssembledRow(image=key, caption=value))
            for key, value in content.items()
        ]
    if rows_of_columns := _rows_of_columns(content):
        return rows_of_columns
    if isinstance(content, dict) and content and all(isinstance(value, dict) for value in content.values()):
        return [(f"entry {key}", value) for key, value in content.items()]  # as SugarCrepe numbers its rows
    if isinstance(content, dict):
        filled_lists = [value for value in content.values() if value and isinstance(value, list)]
        row_lists = [entries for entries in filled_lists if isinstance(entries[0], dict)]
        is_coco = "images" in content and "annotations" in content
        if len(row_lists) == 1 and not is_coco:  # Karpathy's files wrap their rows like this
            content = row_lists[0]
    if isinstance(content, list):
        return ((f"entry {number}", entry) for number, entry in enumerate(content, 1))
    try:
        return _coco_objects(content)
    except (KeyError, TypeError, AttributeError) as error:
        fault = f"is neither a list of rows nor COCO's captions file: {error} is missing or wrong"
        raise NotData.about(table_name, fault) from None


def _rows_of_columns(content: Any) -> list[tuple[str, Any]]:
    """Returns the rows of an object of columns, as pandas' `to_json` writes it. Empty for any other content."""
    if not isinstance(content, dict) or not all(isinstance(column, dict) for column in content.values()):
        return []
    row_numbers = dict.fromkeys(key for column in content.values() for key in column)
    if not all(map(str.isdecimal, row_numbers)) or all(map(str.isdecimal, content)):
        return []
    return [(f"row {row}", {name: column.get(row) for name, column in content.items()}) for row in row_numbers]


def _coco_objects(content: Any) -> list[tuple[str, Any]]:
    """Returns a row for each of COCO's captions, so that an empty one is counted, and one for an image with none."""
    file_names = {image["id"]: image["file_name"] for image in content["images"]}
    captions: dict[Any, list[Any]] = {image_id: [] for image_id in file_names}
    for annotation in content["annotations"]:
        captions.setdefault(annotation["image_id"], []).append(annotation["caption"])
    no_captions: list[str] = []
    return [
        (f"image {image_id}", _AssembledRow(image=file_names.get(image_id), caption=caption))
        for image_id, texts in captions.items()
        for caption in texts or [no_captions]
    ]
