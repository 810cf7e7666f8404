"""Finds the two columns of a table of sentences: the source sentence, and its translation.

The source sentence takes the place of a sample's image, as UTF-8. So whatever goes by an image's bytes, such as merging
rows and holding samples out, goes by the source sentence, and treats all its translations alike.
"""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from dsclip.data.captions import EMPTY_CAPTION, as_captions
from dsclip.data.part import AmbiguousSource, NotData
from dsclip.data.read import split_columns
from dsclip.data.read.cells import columns_named, normalised_name
from dsclip.data.read.row import Columns, Row
from dsclip.data.read.settings import ReadSettings
from dsclip.data.sample import BadSample
from dsclip.errors import did_you_mean

SHOWN_COLUMNS, SHOWN_NAME_CHARACTERS = 20, 40
_SPREADSHEET_ERROR = re.compile(r"#N/A|#[A-Z/0]+[!?]")  # such as #VALUE!, where a formula could not translate


class _SentenceField(NamedTuple):
    """A column, or a field inside a column of objects, that may hold a sentence."""

    column: int
    nested_keys: list[str]
    """The path of nested keys that leads to the sentence inside the cell."""


def _sentences_in(cell: Any, nested_keys: Sequence[str]) -> list[str]:
    """Returns a cell's sentences. Raises `BadSample`, as for an empty cell, if it has something else in their place."""
    value = cell
    for key in nested_keys:
        if isinstance(value, dict):
            value = {str(name).lower(): field for name, field in value.items()}.get(key.lower())
    if value is None or isinstance(value, bool) or (isinstance(value, str) and _SPREADSHEET_ERROR.fullmatch(value)):
        raise BadSample(EMPTY_CAPTION)
    return as_captions(cell, nested_keys)


@dataclass(frozen=True)
class SentenceColumns(Columns):
    """The columns of a table of sentences. The source sentence stands in for the image, so it is in `image_column`."""

    source_keys: Sequence[str] = ()
    """The path of nested keys that leads to the source sentence inside its cell."""

    def parse_row(self, location: str, cells: Any) -> Row:
        """Returns a whole row. One that lacks a sentence is left out, since few tables translate every row."""
        row = self.parse_selection(location, cells)
        try:
            source, *other_sources = _sentences_in(cells[self.image_column], self.source_keys)
            translations = _sentences_in(cells[self.caption_columns[0]], self.caption_keys)
        except BadSample as cause:
            if cause.kind == EMPTY_CAPTION:
                return row._replace(left_out="it lacks the source sentence or its translation")
            return row._replace(fault=str(cause))
        if other_sources:
            return row._replace(fault="the source sentence is a list of several")
        source = unicodedata.normalize("NFC", " ".join(source.split()))
        return row._replace(image=source.encode(), captions=translations, options=self.options)


def _fields_by_name(names: Sequence[str], examples: Sequence[Sequence[Any]]) -> dict[str, _SentenceField]:
    """Returns every column by its name. A column of objects is given as its fields, such as translation.en."""
    fields_by_name: dict[str, _SentenceField] = {}
    for column, name in enumerate(names):
        objects = [cells[column] for cells in examples if column < len(cells) and isinstance(cells[column], dict)]
        keys = [str(key) for fields in objects for key in fields]
        if keys:
            fields_by_name |= {f"{name}.{key}": _SentenceField(column, [key]) for key in keys}
        else:
            fields_by_name[name] = _SentenceField(column, nested_keys=[])
    fields_by_name.pop("", None)  # a column without a name
    return fields_by_name


def _find_field(
    names: Sequence[str], fields_by_name: dict[str, _SentenceField], wanted_name: str, table_name: str, flag_name: str
) -> _SentenceField:
    """Returns the field that --data.`flag_name` names: `wanted_name` is a column, COLUMN.KEY, or a key alone."""
    column_name, *nested_keys = wanted_name.split(".")
    as_column = [_SentenceField(column, nested_keys=[]) for column in columns_named(names, wanted_name)]
    as_column_and_keys = [_SentenceField(column, nested_keys) for column in columns_named(names, column_name)]
    wanted_keys = [normalised_name(wanted_name)]
    all_fields = fields_by_name.values()
    as_key = [field for field in all_fields if list(map(normalised_name, field.nested_keys)) == wanted_keys]
    matches = as_column or as_column_and_keys or as_key
    if len(matches) > 1:
        raise AmbiguousSource(f"{table_name} has several columns called {wanted_name!r}. Give each its own name.")
    if not matches:
        shown_names = list(fields_by_name)[:SHOWN_COLUMNS]
        listed_names = ", ".join(repr(name[:SHOWN_NAME_CHARACTERS]) for name in shown_names) or "none"
        advice = f"{did_you_mean(wanted_name, fields_by_name)} Correct --data.{flag_name}.".strip()
        raise NotData.about(table_name, f"has no {wanted_name!r} column. Its columns are: {listed_names}", advice)
    return matches[0]


def choose(names: Sequence[str], examples: Sequence[Sequence[Any]], table_name: str, settings: ReadSettings) -> Columns:
    """Returns the columns that --data.source_text and --data.caption name. `examples` are the table's first rows."""
    source_name, caption_name = settings.config.source_text, settings.config.caption
    fields_by_name = _fields_by_name(names, examples)
    if not source_name:
        message = f"Name the column of {table_name} that is in the CLIP's language, with --data.source_text."
        raise AmbiguousSource(message)
    source = _find_field(names, fields_by_name, source_name, table_name, "source_text")
    if not caption_name and len(fields_by_name) > 1:
        message = f"Name the column of {table_name} that has the translations, with --data.caption."
        raise AmbiguousSource(message, [{"caption": name} for name in fields_by_name])
    caption_name = caption_name or source_name  # a table of one column pairs each sentence with itself
    translation = _find_field(names, fields_by_name, caption_name, table_name, "caption")
    return SentenceColumns(
        image_column=source.column,  # the source sentence stands in for the image
        source_keys=source.nested_keys,
        caption_columns=[translation.column],
        caption_keys=translation.nested_keys,
        split_column=split_columns.choose(names, examples, [source.column, translation.column], table_name, settings),
        options={"source_text": source_name, "caption": caption_name},
    )
