"""Finds the separator and the header of a CSV or TSV file from its first lines."""

import csv
import re
from collections import Counter
from typing import NamedTuple

from dsclip.data.part import NotData
from dsclip.data.read import columns
from dsclip.data.read.cells import columns_named
from dsclip.data.read.row import is_image_name
from dsclip.data.read.settings import ReadSettings

SEPARATORS = "\t,;|"
USUAL_ROW_FRACTION = 0.9
"""What holds for this fraction of a table's first rows is taken to hold for the table."""
# A short word such as en_text, or an empty cell.
_COLUMN_NAME = re.compile(r"[A-Za-z0-9_.-]{0,30}[A-Za-z0-9]|")


class Layout(NamedTuple):
    """Where a table's rows begin, what separates their cells, and the columns' names if it has a header."""

    lines_before_rows: int
    separator: str
    header: list[str] | None


_EMPTY_FILE_LAYOUT = Layout(lines_before_rows=0, separator=",", header=[])


class _HeaderScore(NamedTuple):
    """How much a line looks like the header. Higher is better."""

    recognised_columns: int
    """How many of the two needed columns, the image and the caption, it names."""
    has_several_cells: bool


def split_cells(line: str, separator: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator), [])]


def find_image_layout(lines: list[str], settings: ReadSettings) -> Layout:
    """Returns the layout that the first lines of a table of images suggest.

    The header is the line that names the most recognised columns or, failing that, the first with several cells.
    """

    def score(layout: Layout) -> _HeaderScore:
        header = layout.header or []
        filled_count = sum(map(bool, header))
        return _HeaderScore(columns.count_recognised(header, settings), has_several_cells=filled_count > 1)

    layouts = [
        Layout(line_number, separator, split_cells(line, separator))
        for line_number, line in enumerate(lines, 1)
        for separator in SEPARATORS
    ]
    best = max(layouts, key=score, default=_EMPTY_FILE_LAYOUT)
    if score(best).recognised_columns == 2:  # both the image and the caption
        return best
    comma_last = sorted(SEPARATORS, key=lambda separator: separator == ",")  # captions are full of commas
    for lines_above, line in enumerate(lines):
        for separator in comma_last:
            cells = split_cells(line, separator)
            if len(cells) > 1 and any(map(is_image_name, cells)):
                # This is the first row. A header would stand above it, with several cells. The nearest wins a tie.
                headers = [
                    layout
                    for layout in layouts
                    if layout.lines_before_rows <= lines_above
                    and layout.separator == separator
                    and score(layout).has_several_cells
                ]
                return max(reversed(headers), key=score, default=Layout(lines_above, separator, header=None))
    if settings.captions_optional and not score(best).recognised_columns:
        for lines_above, line in enumerate(lines):
            if is_image_name(line):  # a bare list of images
                return Layout(lines_above, "\t", header=None)
    return best


def filled_width(cells: list[str]) -> int:
    """Returns the number of cells up to the last one that is not empty."""
    return max((position + 1 for position, cell in enumerate(cells) if cell), default=0)


def find_sentence_layout(lines: list[str], table_name: str, settings: ReadSettings) -> Layout:
    """Returns the layout of a table of sentences. Its header is the first line that names both of the columns.

    If there is none, and the columns are given by their numbers, the table has no header.
    """
    wanted_names = [name for name in (settings.config.source_text, settings.config.caption) if name]

    def count_named(header: list[str]) -> int:
        """Returns how many of the wanted columns a header names. translation.en may be in the column translation."""
        return sum(any(columns_named(header, form) for form in (name, name.split(".")[0])) for name in wanted_names)

    layouts = [
        Layout(line_number, separator, split_cells(line, separator))
        for line_number, line in enumerate(lines, 1)
        for separator in SEPARATORS
        if line.strip()
    ]
    are_numbers = bool(wanted_names) and all(name.isdecimal() for name in wanted_names)
    first_line_layouts = layouts[: len(SEPARATORS)]
    first_lines = (layout.header or [] for layout in first_line_layouts)
    header_of_numbers = next((cells for cells in first_lines if count_named(cells) == len(wanted_names)), None)
    if are_numbers and not header_of_numbers:
        filled_lines = [line for line in lines if line.strip()]
        return _layout_without_header(filled_lines, list(map(int, wanted_names)), table_name)
    if are_numbers and header_of_numbers:
        _require_numbers_unambiguous(header_of_numbers, wanted_names, table_name)

    def score(layout: Layout) -> tuple[int, int, int]:
        """Prefers the header that names the most wanted columns, then the earliest, then the widest."""
        header = layout.header or []
        return count_named(header), -layout.lines_before_rows, len(header)

    return max(layouts, key=score, default=_EMPTY_FILE_LAYOUT)


def _require_numbers_unambiguous(header: list[str], numbers: list[str], table_name: str) -> None:
    """Raises if the numbers mean other columns as names in the header than as positions, as with pandas' 0,1,2."""
    can_be_positions = "0" not in numbers
    if can_be_positions and any(columns_named(header, number) != [int(number) - 1] for number in numbers):
        fault = f"has numbers for a header, so it is not clear which column {numbers[0]} is. Give its columns names"
        raise NotData.about(table_name, fault)


def _layout_without_header(lines: list[str], column_numbers: list[int], table_name: str) -> Layout:
    """Returns the layout with the one separator that gives the rows equally many cells. A tab always separates."""

    def is_usual(row_count: int) -> bool:
        return row_count >= USUAL_ROW_FRACTION * len(lines)

    def gives_equal_rows(separator: str) -> bool:
        widths = Counter(len(split_cells(line, separator)) for line in lines)
        return any(width > 1 and is_usual(row_count) for width, row_count in widths.items())

    most_lines_have_tabs = 2 * sum("\t" in line for line in lines) > len(lines)
    reads_only_first_column = max(column_numbers) == 1
    separators = list(filter(gives_equal_rows, SEPARATORS))
    is_text_file = ".txt" in table_name.lower()[-len(".txt.gz") :]
    has_one_sentence_per_line = reads_only_first_column and (is_text_file or not separators)
    if most_lines_have_tabs or has_one_sentence_per_line:
        separators = ["\t"]  # without tabs, each whole line is then one sentence
    if len(separators) != 1:
        raise NotData.about(table_name, "has no header row, and its separator is not clear. Add a header row")

    rows = [split_cells(line, separators[0]) for line in lines]
    has_only_names = [all(map(_COLUMN_NAME.fullmatch, cells)) for cells in rows]
    # A header is a first row of bare names above rows of sentences.
    rows_that_fit_a_header = 1 + has_only_names.count(False)
    if len(rows) > 1 and has_only_names[0] and is_usual(rows_that_fit_a_header):
        listed_names = ", ".join(map(repr, rows[0]))
        fault = f"seems to have a header, {listed_names}. Give its columns by name, not by number"
        raise NotData.about(table_name, fault)
    return Layout(lines_before_rows=0, separator=separators[0], header=None)
