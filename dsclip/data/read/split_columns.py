"""Which column of a table gives the splits: one that is called so or that the user names, and never another."""

import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from dsclip.data.part import Options, Unsettled
from dsclip.data.read import splits
from dsclip.data.read.cells import plain_name
from dsclip.data.read.reading import Reading
from dsclip.errors import require, suggestion

_OTHER_NAMES = ("subset", "set", "partition")
_MAY_MARK_A_SPLIT = re.compile(
    r"(data|eval)?(split|partition)|(sub)?set|(is)?(train|val|valid|test)(ing|ation)?(image|set)?"
)


def _text(cell: Any) -> str:
    """A cell in lower case, with a truth value as 1 or 0. An empty one gives the empty string."""
    if cell is None or (isinstance(cell, float) and math.isnan(cell)):
        return ""
    if not isinstance(cell, str | int | float):
        return type(cell).__name__  # such as an image, which is no split's name
    text = unicodedata.normalize("NFKC", str(cell)).strip().lower().removesuffix(".0")
    return {"true": "1", "false": "0"}.get(text, text)


@dataclass(frozen=True)
class SplitColumn:
    """Where a table's rows state their splits, if they do."""

    position: int | None = None
    held_out: str | None = None
    """The values, with + between them, that mark a row for validation, where the column holds no names."""
    watched: dict[str, int] = field(default_factory=dict)
    """The columns, by name, whose values over all the rows may yet put the splits in doubt."""

    def split_of(self, cells: Any) -> str:
        """A row's split, from its cells by position. The empty string stands for none."""
        if self.position is None:
            return ""
        if self.held_out is not None:
            return "val" if _text(cells[self.position]) in self.held_out.split("+") else "train"
        return splits.named_by_field(cells[self.position])

    def watched_cells(self, cells: Any) -> dict[str, Any] | None:
        """A row's cells for `SplitCheck.add`."""
        return {name: cells[position] for name, position in self.watched.items()} if self.watched else None


def choose(
    names: Sequence[str], examples: Sequence[Sequence[Any]], taken: Sequence[int], table: str, reading: Reading
) -> SplitColumn:
    """Find the column by its name. `examples` are the first rows, and the `taken` columns hold something else."""
    if reading.held_out:
        name, _, value = reading.held_out.rpartition(":")
        return SplitColumn(_position(names, name, table, " Write held_out=COLUMN:VALUE."), held_out=value)
    if reading.split_column == "":
        return SplitColumn()

    free = [position for position in range(len(names)) if position not in taken]
    if reading.split_column:
        free = stated = [_position(names, reading.split_column, table, suggestion(reading.split_column, names))]
    else:
        stated = [position for position in free if plain_name(names[position]) == "split"][:1]
        stated = stated or [position for position in free if plain_name(names[position]) in _OTHER_NAMES]
    if reading.reads_every_split:
        return SplitColumn(stated[0] if stated else None)

    values = {at: {_text(cells[at]) for cells in examples if at < len(cells)} - {""} for at in free}
    for position in free if reading.held_out is None else []:
        if reading.split_column or _MAY_MARK_A_SPLIT.fullmatch(plain_name(names[position])):
            _require_no_marks(names[position], values[position], table)
    if len(stated) > 1:
        rivals = [names[position] for position in stated]
        raise Unsettled(f"In {table}, {' and '.join(map(repr, rivals))} could each give the splits.", _tries(rivals))
    if stated:
        is_certain = reading.split_column or plain_name(names[stated[0]]) == "split"
        return SplitColumn(stated[0], watched={} if is_certain else {names[stated[0]]: stated[0]})
    alike = [position for position in free if names[position] and all(map(splits.named_by_word, values[position]))]
    return SplitColumn(watched={names[position]: position for position in alike})


def _position(names: Sequence[str], wanted: str, table: str, advice: str) -> int:
    plain = list(map(plain_name, names))
    require(plain_name(wanted) in plain, f"{table} has no column {wanted!r}.{advice}")
    return names.index(wanted) if wanted in names else plain.index(plain_name(wanted))


def _require_no_marks(name: str, values: set[str], table: str) -> None:
    """Stop for a column of numbers or truth values, which does not say which of them is the training split."""
    if values and values <= {"0", "1", "2"}:
        tries = [{"held_out": f"{name}:{value}"} for value in ("1+2" if "2" in values else "1", "0")]
        message = f"In {table}, the column {name!r} may mark a split, and does not say which rows are held out."
        raise Unsettled(message, [*tries, {"held_out": ""}])


def _tries(names: Sequence[str]) -> list[Options]:
    """The reading with each of these columns as the split, and the reading with none."""
    return [{"split_column": name} for name in [*names, ""]]


class SplitCheck:
    """Goes through all the rows of the watched columns, since a sorted table's first rows say little."""

    def __init__(self, table: str) -> None:
        self._table = table
        self._splits: defaultdict[str, set[str]] = defaultdict(set)
        """For each column, the splits that its cells would give."""
        self._with_other_values: set[str] = set()

    def add(self, cells: Mapping[str, Any]) -> None:
        for name, cell in cells.items():
            self._splits[name].add(splits.named_by_field(cell))
            # In a column that is named like a split, train2017 is as plain as train.
            names_a_split = splits.named_by_folders if plain_name(name) in _OTHER_NAMES else splits.named_by_word
            if (text := _text(cell)) and not names_a_split(text):
                self._with_other_values.add(name)

    def finish(self) -> None:
        """Stop if a column's name and its values disagree about whether it gives the splits."""
        for name, found in self._splits.items():
            if plain_name(name) not in _OTHER_NAMES:
                is_doubtful = found != {""} and name not in self._with_other_values
                fault = "holds only splits' names, but is not called split"
            else:  # a toy shop's sets may be "Cargo Train" and "Castle"
                is_doubtful = name in self._with_other_values and len(found) > 1
                fault = "is named like a split, but holds other values too"
            if is_doubtful:
                raise Unsettled(f"In {self._table}, the column {name!r} {fault}.", _tries([name]))
