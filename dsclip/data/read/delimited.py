"""Reads CSV and TSV as people save them: any usual separator, a title above the header or no header, empty rows."""

import csv
import itertools
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TextIO

from dsclip.data.part import AmbiguousSource
from dsclip.data.read import columns, splits
from dsclip.data.read.layout import Layout, filled_width, find_image_layout, find_sentence_layout, split_cells
from dsclip.data.read.row import Columns, Row, is_image_name
from dsclip.data.read.settings import ReadSettings

_NAME_AND_REST = re.compile(r"([^\s,;|\"]+) +(.*)")
# An image's name without its extension, such as 2007_000032.
_IMAGE_ID = re.compile(r"[\w/-]*\d{4}[\w-]*")
# Data sets choose these separators so as not to have to quote their cells.
RARELY_QUOTED_SEPARATORS = "\t|"
HEADER_SEARCH_LINES = 100
MAX_CELL_CHARACTERS = 2**26


def _records(text: TextIO, layout: Layout, quoted: bool) -> Iterator[tuple[int, list[str], list[str]]]:
    """Yields each CSV record's first line number, its cells, and its raw lines, which last until the next record."""
    text.seek(0)
    lines: list[str] = []

    def recording_lines() -> Iterator[str]:
        for line in itertools.islice(text, layout.lines_before_rows, None):
            lines.append(line)
            yield line

    reader = csv.reader(
        recording_lines(),
        delimiter=layout.separator,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=layout.separator != "\t",
        strict=True,
    )
    line_number = layout.lines_before_rows + 1
    try:
        for cells in reader:
            yield line_number, cells, lines
            line_number += len(lines)
            lines.clear()
    except csv.Error as error:
        raise csv.Error(f"line {line_number}: {error}") from None


def _cells_are_quoted(text: TextIO, layout: Layout, name: str) -> bool:
    """Returns whether quotation marks wrap cells, as opposed to belonging to the captions.

    Spreadsheets quote a TSV's cells, and most data sets do not. Raises a `UserError` if both readings make sense.
    """
    separator = re.escape(layout.separator)
    cell_pattern = rf'(?:"(?:[^"]|"")*"|[^"{separator}]*)'
    well_quoted_record = re.compile(rf"{cell_pattern}(?:{separator}{cell_pattern})*")
    needs_quotes = re.compile(rf'["\n,{separator}]')
    first_quoted_line = None
    some_cell_needs_quotes, every_line_is_quoted = False, True
    try:
        for line_number, cells, lines in _records(text, layout, quoted=True):
            raw_record = "".join(lines).rstrip("\r\n")
            if '"' not in raw_record:
                every_line_is_quoted &= not raw_record.strip()
            elif not well_quoted_record.fullmatch(raw_record):
                return False
            elif len(lines) > 1 and all(line.count(layout.separator) == len(cells) - 1 for line in lines):
                raise _ambiguous_quotes_error(name, line_number)  # each of the record's lines could be a row of its own
            else:
                first_quoted_line = first_quoted_line or line_number
                quoted_cells = (value for value in cells if f'"{value[:1]}' in raw_record)
                some_cell_needs_quotes |= any(map(needs_quotes.search, quoted_cells))
    except csv.Error:
        return False
    if first_quoted_line and not (some_cell_needs_quotes or every_line_is_quoted):
        raise _ambiguous_quotes_error(name, first_quoted_line)
    return True


def _ambiguous_quotes_error(name: str, line: int) -> AmbiguousSource:
    return AmbiguousSource(
        f"In {name}, the quotation marks on line {line} may wrap the cell or belong to the caption.",
        [{"quotes": "quoted"}, {"quotes": "raw"}],
    )


def _choose_columns(text: TextIO, name: str, settings: ReadSettings) -> tuple[Layout, Columns, int]:
    """Returns the layout, the columns to read, and the number of cells that a row may fill."""
    lines = list(itertools.islice(text, HEADER_SEARCH_LINES + columns.EXAMPLE_ROWS))
    if settings.reads_sentences:
        layout = find_sentence_layout(lines[:HEADER_SEARCH_LINES], name, settings)
    else:
        layout = find_image_layout(lines[:HEADER_SEARCH_LINES], settings)
    examples = [split_cells(line, layout.separator) for line in lines[layout.lines_before_rows :]]
    examples = [cells for cells in examples if any(cells)]
    if layout.header is None and settings.reads_sentences:
        width = max(Counter(map(len, examples)).items(), key=lambda item: item[1], default=(1, 0))[0]
        numbers = [str(number) for number in range(1, width + 1)]
        return layout, columns.choose(numbers, examples, name, settings), width
    if layout.header is None:
        widths = Counter(map(filled_width, examples))
        # The narrowest row gives the width. A row of one cell counts only if all rows are like that.
        width = min(width for width, row_count in widths.items() if width > 1 or row_count == len(examples))
        return layout, columns.choose_without_header(examples, width, name, settings), width
    table_columns = columns.choose(layout.header, examples, name, settings)
    return layout, table_columns, max(filled_width(layout.header), max(table_columns.used_positions()) + 1)


def _space_separated_rows(text: TextIO, name: str, settings: ReadSettings) -> Iterator[Row] | None:
    """Returns the rows of a file whose lines are an image's name, a space, and its label or caption.

    Returns None if the file is not of that form.
    """

    def split_line(line: str) -> Sequence[str]:
        match = _NAME_AND_REST.fullmatch(line.strip())
        return match.groups() if match else (line.strip(), "")

    examples = [split_line(line) for line in itertools.islice(text, columns.EXAMPLE_ROWS) if line.strip()]
    text.seek(0)
    are_ids = splits.from_file_name(os.path.basename(name)) and all(_IMAGE_ID.fullmatch(image) for image, _ in examples)
    are_names = are_ids or all(is_image_name(image) for image, _ in examples)
    if not examples or not are_names or any(text_cell[:1] in "|,;" for _, text_cell in examples):
        return None
    # With an extension added, a bare id is recognised as an image too.
    examples = [(f"{image}.jpg", text_cell) for image, text_cell in examples]
    table_columns = columns.choose_without_header(examples, 2, name, settings)
    return (
        table_columns.row(f"line {number}", split_line(line)) for number, line in enumerate(text, 1) if line.strip()
    )


def read_rows(text: TextIO, name: str, settings: ReadSettings) -> Iterator[Row]:
    """Yields the rows of a table whose cells are separated by a tab, a comma, a semicolon, a bar or a space."""
    if not settings.reads_sentences and (rows := _space_separated_rows(text, name, settings)):
        yield from rows
        return
    csv.field_size_limit(MAX_CELL_CHARACTERS)
    layout, table_columns, width = _choose_columns(text, name, settings)
    separator, quotes = layout.separator, settings.config.quotes
    quoted = quotes != "raw"
    if quotes == "auto" and separator in RARELY_QUOTED_SEPARATORS:
        quoted = _cells_are_quoted(text, layout, name)
    too_many_cells = f"the row has more cells than the {'header' if layout.header else 'others'}"

    def swallows_rows(lines: list[str]) -> bool:
        """Returns whether the lines of one record are really rows, which an unclosed quotation mark has joined."""
        if settings.reads_sentences:
            return all(line.count(separator) >= width - 1 for line in lines if line.strip())
        return any(_names_image(line, separator, table_columns.image) for line in lines[1:])

    try:
        for line_number, cells, lines in _records(text, layout, quoted):
            cells = [cell.strip() for cell in cells]
            if not any(cells) or cells == layout.header:
                continue
            if quotes == "auto" and len(lines) > 1 and swallows_rows(lines):
                raise _ambiguous_quotes_error(name, line_number)
            row = table_columns.row(f"line {line_number}", cells + [""] * (width - len(cells)))
            if any(cells[width:]):
                row = row._replace(fault=f"{too_many_cells}; quote a caption that holds {separator!r}")
            yield row
    except csv.Error as error:
        raise AmbiguousSource(f"{name} has a stray quotation mark ({error}).", [{"quotes": "raw"}]) from None


def _names_image(line: str, separator: str, image_column: int) -> bool:
    """Returns whether a line has an image's name in the image column."""
    cells = line.split(separator)
    return len(cells) > max(1, image_column) and is_image_name(cells[image_column])
