"""Decides which column of a table gives the splits: one that is called so or that the user names, never another."""

import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from dsclip.data.part import NO_SPLIT, AmbiguousSource, Options
from dsclip.data.read import splits
from dsclip.data.read.cells import normalised_name
from dsclip.data.read.settings import IGNORE_SPLIT_CODES, NO_SPLIT_COLUMN, ReadSettings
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
    # pandas writes the code 1 as 1.0 in a column that has empty cells.
    text = unicodedata.normalize("NFKC", str(cell)).strip().lower().removesuffix(".0")
    return {"true": "1", "false": "0"}.get(text, text)


@dataclass(frozen=True)
class SplitColumn:
    """The column in which a table's rows state their splits, if there is one."""

    position: int | None = None
    held_out_codes: str | None = None
    """For a column of codes and not of splits' names: the values that mark a validation row, joined by +."""
    candidates: dict[str, int] = field(default_factory=dict)
    """The positions, by name, of the columns that may or may not give splits. `SplitCheck` goes through their rows."""

    def split_of(self, cells: Any) -> str:
        """Returns a row's split, from its cells by position, or `NO_SPLIT`."""
        if self.position is None:
            return NO_SPLIT
        if self.held_out_codes is not None:
            return "val" if _cell_text(cells[self.position]) in self.held_out_codes.split("+") else "train"
        return splits.from_cell(cells[self.position])

    def candidate_cells(self, cells: Any) -> dict[str, Any] | None:
        """Returns a row's cells in the candidate columns, for `SplitCheck.add`, or None if there are no candidates."""
        return {name: cells[position] for name, position in self.candidates.items()} if self.candidates else None


def choose(
    names: Sequence[str],
    examples: Sequence[Sequence[Any]],
    taken_columns: Sequence[int],
    table_name: str,
    settings: ReadSettings,
) -> SplitColumn:
    """Chooses the split column by its name. `examples` are the first rows, and `taken_columns` have other roles."""
    if settings.held_out_rule:
        name, _, codes = settings.held_out_rule.rpartition(":")
        position = _require_column(names, name, table_name, " Write held_out=COLUMN:VALUE.")
        return SplitColumn(position, held_out_codes=codes)
    if settings.split_column_name == NO_SPLIT_COLUMN:
        return SplitColumn()

    if settings.split_column_name:
        advice = did_you_mean(settings.split_column_name, names)
        eligible_columns = matches = [_require_column(names, settings.split_column_name, table_name, advice)]
    else:
        eligible_columns = [position for position in range(len(names)) if position not in taken_columns]
        called_split = [position for position in eligible_columns if normalised_name(names[position]) == "split"]
        synonyms = [position for position in eligible_columns if normalised_name(names[position]) in _SPLIT_SYNONYMS]
        matches = called_split[:1] or synonyms
    if settings.reads_every_split:
        return SplitColumn(matches[0] if matches else None)

    distinct_values = {position: _distinct_texts(examples, position) for position in eligible_columns}
    if settings.held_out_rule != IGNORE_SPLIT_CODES:
        for position in eligible_columns:
            if settings.split_column_name or _SPLIT_LIKE_NAME.fullmatch(normalised_name(names[position])):
                _refuse_split_codes(names[position], distinct_values[position], table_name)
    if len(matches) > 1:
        match_names = [names[position] for position in matches]
        message = f"In {table_name}, {' and '.join(map(repr, match_names))} could each give the splits."
        raise AmbiguousSource(message, _split_column_options(match_names))
    if matches:
        (position,) = matches
        is_certain = settings.split_column_name or normalised_name(names[position]) == "split"
        return SplitColumn(position, candidates={} if is_certain else {names[position]: position})
    with_only_split_names = {
        names[position]: position
        for position in eligible_columns
        if names[position] and all(map(splits.from_word, distinct_values[position]))
    }
    return SplitColumn(candidates=with_only_split_names)


def _distinct_texts(examples: Sequence[Sequence[Any]], position: int) -> set[str]:
    """Returns the distinct non-empty values of one column in the example rows."""
    return {_cell_text(cells[position]) for cells in examples if position < len(cells)} - {""}


def _require_column(names: Sequence[str], wanted_name: str, table_name: str, advice: str) -> int:
    """Returns the position of the column `wanted_name`. Raises `UserError`, with `advice`, if there is none."""
    normalised_names = list(map(normalised_name, names))
    require(normalised_name(wanted_name) in normalised_names, f"{table_name} has no column {wanted_name!r}.{advice}")
    return names.index(wanted_name) if wanted_name in names else normalised_names.index(normalised_name(wanted_name))


def _refuse_split_codes(name: str, distinct_values: set[str], table_name: str) -> None:
    """Refuses a column of 0, 1 and 2 or of booleans, since it does not say which value is the training split."""
    if distinct_values and distinct_values <= {"0", "1", "2"}:
        nonzero_codes = "1+2" if "2" in distinct_values else "1"
        suggestions = [{"held_out": f"{name}:{codes}"} for codes in (nonzero_codes, "0")]
        message = f"In {table_name}, the column {name!r} may mark a split, and does not say which rows are held out."
        raise AmbiguousSource(message, [*suggestions, {"held_out": IGNORE_SPLIT_CODES}])


def _split_column_options(names: Sequence[str]) -> list[Options]:
    """Returns the options to suggest: each of these columns as the split column, and no split column."""
    return [{"split_column": name} for name in [*names, NO_SPLIT_COLUMN]]


class SplitCheck:
    """Checks the candidate split columns over all rows, since a sorted table's first rows say little."""

    def __init__(self, table_name: str) -> None:
        self._table_name = table_name
        self._splits_by_column: defaultdict[str, set[str]] = defaultdict(set)
        """For each column, the splits that its cells would give."""
        self._columns_with_other_values: set[str] = set()
        """The columns that have a cell which is no split's name."""

    def add(self, cells: Mapping[str, Any]) -> None:
        """Takes one row's cells in the candidate columns, by the columns' names."""
        for name, cell in cells.items():
            self._splits_by_column[name].add(splits.from_cell(cell))
            # In a column that is named like a split, train2017 counts as a split's name too.
            parse_split = splits.from_folders if normalised_name(name) in _SPLIT_SYNONYMS else splits.from_word
            if (text := _cell_text(cell)) and not parse_split(text):
                self._columns_with_other_values.add(name)

    def finish(self) -> None:
        """Raises a `UserError` if a column's name and its values disagree about whether it gives the splits."""
        for name, column_splits in self._splits_by_column.items():
            if normalised_name(name) not in _SPLIT_SYNONYMS:
                is_doubtful = column_splits != {NO_SPLIT} and name not in self._columns_with_other_values
                fault = "holds only splits' names, but is not called split"
            else:  # a toy shop's sets may be "Cargo Train" and "Castle"
                is_doubtful = name in self._columns_with_other_values and len(column_splits) > 1
                fault = "is named like a split, but holds other values too"
            if is_doubtful:
                message = f"In {self._table_name}, the column {name!r} {fault}."
                raise AmbiguousSource(message, _split_column_options([name]))
