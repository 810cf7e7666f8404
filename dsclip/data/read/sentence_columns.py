"""Finds the two columns of a table of sentences: the source sentence, and its translation.

The source sentence takes the place of a sample's image, as UTF-8. So whatever goes by an image's bytes, such as merging
rows and holding samples out, goes by the source sentence, and treats all its translations alike.
"""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from dsclip.data.captions import EMPTY_CAPTION, as_captions
from dsclip.data.part import AmbiguousSource, NotData
from dsclip.data.read import split_columns
from dsclip.data.read.cells import columns_named, plain_name
from dsclip.data.read.row import Columns, Row
from dsclip.data.read.settings import ReadSettings
from dsclip.data.sample import BadSample
from dsclip.errors import did_you_mean

SHOWN_COLUMNS = 20


class _Place(NamedTuple):
    """Where in a row a sentence is."""

    column: int
    fields: list[str]
    """The path of nested keys that leads to the sentence inside the cell."""


@dataclass(frozen=True)
class SentenceColumns(Columns):
    """The columns of a table of sentences. `image` is the position of the source sentence."""

    source_fields: Sequence[str] = ()

    def row(self, location: str, cells: Any) -> Row:
        """Returns a whole row. One that lacks a sentence is left out, since few tables translate every row."""
        row = self.selection_row(location, cells)
        try:
            source, *other_sources = as_captions(cells[self.image], self.source_fields)
            translations = as_captions(cells[self.captions[0]], self.caption_fields)
        except BadSample as cause:
            if cause.kind == EMPTY_CAPTION:
                return row._replace(left_out="it lacks the source sentence or its translation")
            return row._replace(fault=str(cause))
        if other_sources:
            return row._replace(fault="the source sentence is a list of several")
        source = unicodedata.normalize("NFC", " ".join(source.split()))
        return row._replace(image=source.encode(), captions=translations, options=self.options)


def _places_by_name(names: Sequence[str], examples: Sequence[Sequence[Any]]) -> dict[str, _Place]:
    """Returns every column by its name. A column of objects is given as its fields, such as translation.en."""
    places: dict[str, _Place] = {}
    for column, name in enumerate(names):
        objects = [cells[column] for cells in examples if column < len(cells) and isinstance(cells[column], dict)]
        keys = [str(key) for fields in objects for key in fields]
        places |= {f"{name}.{key}": _Place(column, [key]) for key in keys} or {name: _Place(column, [])}
    places.pop("", None)
    return places


def _find(names: Sequence[str], places: dict[str, _Place], wanted: str, table: str, flag: str) -> _Place:
    """Returns the place that the option `flag` names as `wanted`: a column, COLUMN.FIELD, or a field alone."""
    column_name, *fields = wanted.split(".")
    matches = (
        [_Place(column, []) for column in columns_named(names, wanted)]
        or [_Place(column, fields) for column in columns_named(names, column_name)]
        or [place for place in places.values() if list(map(plain_name, place.fields)) == [plain_name(wanted)]]
    )
    if len(matches) > 1:
        raise AmbiguousSource(f"{table} has several columns called {wanted!r}. Give each its own name.")
    if not matches:
        listed_names = ", ".join(repr(name[:40]) for name in list(places)[:SHOWN_COLUMNS]) or "none"
        advice = f"{did_you_mean(wanted, places)} Correct --data.{flag}.".strip()
        raise NotData.about(table, f"has no {wanted!r} column. Its columns are: {listed_names}", advice)
    return matches[0]


def choose(names: Sequence[str], examples: Sequence[Sequence[Any]], table: str, settings: ReadSettings) -> Columns:
    """Returns the columns that --data.source_text and --data.caption name. `examples` are the table's first rows."""
    source_name, caption_name = settings.config.source_text, settings.config.caption
    places = _places_by_name(names, examples)
    if not source_name:
        raise AmbiguousSource(f"Name the column of {table} that is in the CLIP's language, with --data.source_text.")
    source = _find(names, places, source_name, table, "source_text")
    if not caption_name and len(places) > 1:
        message = f"Name the column of {table} that has the translations, with --data.caption."
        raise AmbiguousSource(message, [{"caption": name} for name in places])
    caption_name = caption_name or source_name
    translation = _find(names, places, caption_name, table, "caption")
    return SentenceColumns(
        image=source.column,
        source_fields=source.fields,
        captions=[translation.column],
        caption_fields=translation.fields,
        split=split_columns.choose(names, examples, [source.column, translation.column], table, settings),
        options={"source_text": source_name, "caption": caption_name},
    )
