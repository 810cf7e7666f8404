"""Decides which column of a table gives the splits: one that is called so or that the user names, never another."""

import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from dsclip.data.part import AmbiguousSource, Options
from dsclip.data.read import splits
from dsclip.data.read.cells import plain_name
from dsclip.data.read.settings import ReadSettings
from dsclip.errors import did_you_mean, require

_SPLIT_SYNONYMS = ("subset", "set", "partition")
"""A column with one of these names gives the splits too, unless its values say otherwise."""
_SPLIT_LIKE_NAME = re.compile(
    r"(data|eval)?(split|partition)|(sub)?set|(is)?(train|val|valid|test)(ing|ation)?(image|set)?"
)


def _cell_text(cell: Any) -> str:
    """Returns a cell as lower-case text, with a boolean as 1 or 0, and an empty cell as the empty string."""
    if cell is None or (isinstance(cell, float) and math.isnan(cell)):
        return ""
    if not isinstance(cell, str | int | float):
        return type(cell).__name__  # such as an image, which is no split's name
    text = unicodedata.normalize("NFKC", str(cell)).strip().lower().removesuffix(".0")
    return {"true": "1", "false": "0"}.get(text, text)


@dataclass(frozen=True)
class SplitColumn:
    """The column in which a table's rows state their splits, if there is one."""

    position: int | None = None
    held_out: str | None = None
    """For a column of codes and not of splits' names: the values that mark a validation row, joined by +."""
    candidates: dict[str, int] = field(default_factory=dict)
    """The positions, by name, of the columns that may or may not give splits. `SplitCheck` goes through their rows."""

    def split_of(self, cells: Any) -> str:
        """Returns a row's split, from its cells by position, or the empty string if it has none."""
        if self.position is None:
            return ""
        if self.held_out is not None:
            return "val" if _cell_text(cells[self.position]) in self.held_out.split("+") else "train"
        return splits.from_cell(cells[self.position])

    def candidate_cells(self, cells: Any) -> dict[str, Any] | None:
        """Returns a row's cells in the candidate columns, for `SplitCheck.add`, or None if there are no candidates."""
        return {name: cells[position] for name, position in self.candidates.items()} if self.candidates else None


def choose(
    names: Sequence[str], examples: Sequence[Sequence[Any]], taken: Sequence[int], table: str, settings: ReadSettings
) -> SplitColumn:
    """Chooses the split column by its name. `examples` are the first rows, and the `taken` columns have other roles."""
    if settings.held_out:
        name, _, value = settings.held_out.rpartition(":")
        return SplitColumn(_position(names, name, table, " Write held_out=COLUMN:VALUE."), held_out=value)
    if settings.split_column == "":
        return SplitColumn()

    if settings.split_column:
        advice = did_you_mean(settings.split_column, names)
        eligible = matches = [_position(names, settings.split_column, table, advice)]
    else:
        eligible = [position for position in range(len(names)) if position not in taken]
        called_split = [position for position in eligible if plain_name(names[position]) == "split"]
        synonyms = [position for position in eligible if plain_name(names[position]) in _SPLIT_SYNONYMS]
        matches = called_split[:1] or synonyms
    if settings.reads_every_split:
        return SplitColumn(matches[0] if matches else None)

    values = {position: _distinct_texts(examples, position) for position in eligible}
    if settings.held_out is None:  # an empty ::held_out= says to ignore columns of codes
        for position in eligible:
            if settings.split_column or _SPLIT_LIKE_NAME.fullmatch(plain_name(names[position])):
                _refuse_split_codes(names[position], values[position], table)
    if len(matches) > 1:
        match_names = [names[position] for position in matches]
        message = f"In {table}, {' and '.join(map(repr, match_names))} could each give the splits."
        raise AmbiguousSource(message, _split_column_options(match_names))
    if matches:
        (position,) = matches
        is_certain = settings.split_column or plain_name(names[position]) == "split"
        return SplitColumn(position, candidates={} if is_certain else {names[position]: position})
    with_only_split_names = {
        names[position]: position
        for position in eligible
        if names[position] and all(map(splits.from_word, values[position]))
    }
    return SplitColumn(candidates=with_only_split_names)


def _distinct_texts(examples: Sequence[Sequence[Any]], position: int) -> set[str]:
    """Returns the distinct non-empty values of one column in the example rows."""
    return {_cell_text(cells[position]) for cells in examples if position < len(cells)} - {""}


def _position(names: Sequence[str], wanted: str, table: str, advice: str) -> int:
    """Returns the position of the column `wanted`. Raises `UserError`, with `advice`, if there is none."""
    plain_names = list(map(plain_name, names))
    require(plain_name(wanted) in plain_names, f"{table} has no column {wanted!r}.{advice}")
    return names.index(wanted) if wanted in names else plain_names.index(plain_name(wanted))


def _refuse_split_codes(name: str, values: set[str], table: str) -> None:
    """Refuses a column of 0, 1 and 2 or of booleans, since it does not say which value is the training split."""
    if values and values <= {"0", "1", "2"}:
        nonzero_codes = "1+2" if "2" in values else "1"
        suggestions = [{"held_out": f"{name}:{codes}"} for codes in (nonzero_codes, "0")]
        message = f"In {table}, the column {name!r} may mark a split, and does not say which rows are held out."
        raise AmbiguousSource(message, [*suggestions, {"held_out": ""}])


def _split_column_options(names: Sequence[str]) -> list[Options]:
    """Returns the options to suggest: each of these columns as the split column, and no split column."""
    return [{"split_column": name} for name in [*names, ""]]


class SplitCheck:
    """Checks the candidate split columns over all rows, since a sorted table's first rows say little."""

    def __init__(self, table: str) -> None:
        self._table = table
        self._splits: defaultdict[str, set[str]] = defaultdict(set)
        """For each column, the splits that its cells would give."""
        self._with_other_values: set[str] = set()
        """The columns that have a cell which is no split's name."""

    def add(self, cells: Mapping[str, Any]) -> None:
        """Takes one row's cells in the candidate columns, by the columns' names."""
        for name, cell in cells.items():
            self._splits[name].add(splits.from_cell(cell))
            # In a column that is named like a split, train2017 counts as a split's name too.
            parse_split = splits.from_folders if plain_name(name) in _SPLIT_SYNONYMS else splits.from_word
            if (text := _cell_text(cell)) and not parse_split(text):
                self._with_other_values.add(name)

    def finish(self) -> None:
        """Raises a `UserError` if a column's name and its values disagree about whether it gives the splits."""
        for name, column_splits in self._splits.items():
            if plain_name(name) not in _SPLIT_SYNONYMS:
                is_doubtful = column_splits != {""} and name not in self._with_other_values
                fault = "holds only splits' names, but is not called split"
            else:  # a toy shop's sets may be "Cargo Train" and "Castle"
                is_doubtful = name in self._with_other_values and len(column_splits) > 1
                fault = "is named like a split, but holds other values too"
            if is_doubtful:
                raise AmbiguousSource(f"In {self._table}, the column {name!r} {fault}.", _split_column_options([name]))
