"""Reads CSV and TSV as people save them: any usual separator, a title above the header or no header, empty rows."""

import csv
import itertools
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TextIO

from dsclip.data.part import NO_SPLIT, AmbiguousSource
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


def _records(text: TextIO, layout: Layout, is_quoted: bool) -> Iterator[tuple[int, list[str], list[str]]]:
    """Yields (the first line's number, the cells, the raw lines) of each CSV record.

    The list of raw lines is reused, so it is valid only until the next record.
    """
    text.seek(0)
    lines: list[str] = []

    def recording_lines() -> Iterator[str]:
        for line in itertools.islice(text, layout.lines_before_rows, None):
            lines.append(line)
            yield line

    reader = csv.reader(
        recording_lines(),
        delimiter=layout.separator,
        quoting=csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE,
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


def _cells_are_quoted(text: TextIO, layout: Layout, table_name: str) -> bool:
    """Returns whether quotation marks wrap cells, as opposed to belonging to the captions.

    Spreadsheets quote a TSV's cells, and most data sets do not. Raises a `UserError` if both readings make sense.
    """
    separator = re.escape(layout.separator)
    # A cell is either wrapped in quotation marks, with those inside it doubled, or has none at all.
    cell_pattern = rf'(?:"(?:[^"]|"")*"|[^"{separator}]*)'
    well_quoted_record = re.compile(rf"{cell_pattern}(?:{separator}{cell_pattern})*")
    needs_quotes = re.compile(rf'["\n,{separator}]')
    first_quoted_line = None
    some_cell_needs_quotes, every_line_is_quoted = False, True
    try:
        for line_number, cells, lines in _records(text, layout, is_quoted=True):
            raw_record = "".join(lines).rstrip("\r\n")
            if '"' not in raw_record:
                if raw_record.strip():
                    every_line_is_quoted = False
            elif not well_quoted_record.fullmatch(raw_record):
                return False
            elif len(lines) > 1 and all(line.count(layout.separator) == len(cells) - 1 for line in lines):
                # Each of the record's lines could be a row of its own.
                raise _ambiguous_quotes_error(table_name, line_number)
            else:
                first_quoted_line = first_quoted_line or line_number
                # A cell is taken to be quoted if its first character follows a quotation mark in the record.
                quoted_cells = (value for value in cells if f'"{value[:1]}' in raw_record)
                some_cell_needs_quotes |= any(map(needs_quotes.search, quoted_cells))
    except csv.Error:
        return False
    # A program quotes the cells that need it, or some cell in every line. Other marks may be the caption's own.
    if first_quoted_line and not (some_cell_needs_quotes or every_line_is_quoted):
        raise _ambiguous_quotes_error(table_name, first_quoted_line)
    return True


def _ambiguous_quotes_error(table_name: str, line_number: int) -> AmbiguousSource:
    return AmbiguousSource(
        f"In {table_name}, the quotation marks on line {line_number} may wrap the cell or belong to the caption.",
        [{"quotes": "quoted"}, {"quotes": "raw"}],
    )


def _choose_columns(text: TextIO, table_name: str, settings: ReadSettings) -> tuple[Layout, Columns, int]:
    """Returns the layout, the columns to read, and the number of cells that a row may fill."""
    lines = list(itertools.islice(text, HEADER_SEARCH_LINES + columns.EXAMPLE_ROWS))
    if settings.reads_sentences:
        layout = find_sentence_layout(lines[:HEADER_SEARCH_LINES], table_name, settings)
    else:
        layout = find_image_layout(lines[:HEADER_SEARCH_LINES], settings)
    examples = [split_cells(line, layout.separator) for line in lines[layout.lines_before_rows :]]
    examples = [cells for cells in examples if any(cells)]
    if layout.header is None and settings.reads_sentences:
        rows_by_width = Counter(map(len, examples))
        width = max(rows_by_width, key=rows_by_width.__getitem__, default=1)  # the commonest
        numbers_as_names = [str(number) for number in range(1, width + 1)]
        return layout, columns.choose(numbers_as_names, examples, table_name, settings), width
    if layout.header is None:
        rows_by_width = Counter(map(filled_width, examples))
        # The narrowest row gives the width. A row of one cell counts only if all rows are like that.
        width = min(width for width, row_count in rows_by_width.items() if width > 1 or row_count == len(examples))
        return layout, columns.choose_without_header(examples, width, table_name, settings), width
    table_columns = columns.choose(layout.header, examples, table_name, settings)
    used_width = max(table_columns.used_positions()) + 1
    return layout, table_columns, max(filled_width(layout.header), used_width)


def _space_separated_rows(text: TextIO, table_name: str, settings: ReadSettings) -> Iterator[Row] | None:
    """Returns the rows of a file whose lines are an image's name, a space, and its label or caption.

    Returns None if the file is not of that form.
    """

    def split_line(line: str) -> Sequence[str]:
        match = _NAME_AND_REST.fullmatch(line.strip())
        return match.groups() if match else (line.strip(), "")

    examples = [split_line(line) for line in itertools.islice(text, columns.EXAMPLE_ROWS) if line.strip()]
    text.seek(0)
    # Bare ids count as images only in a file that is named for a split, such as train.txt.
    is_named_for_split = splits.from_file_name(os.path.basename(table_name)) != NO_SPLIT
    starts_with_ids = is_named_for_split and all(_IMAGE_ID.fullmatch(image) for image, _ in examples)
    starts_with_images = starts_with_ids or all(is_image_name(image) for image, _ in examples)
    # After the space, a line may have nothing, or another separator as in "a.jpg | a dog".
    some_line_lacks_text = any(text_cell[:1] in ("", "|", ",", ";") for _, text_cell in examples)
    if not examples or not starts_with_images or some_line_lacks_text:
        return None
    # With an extension added, a bare id is recognised as an image too.
    examples = [(f"{image}.jpg", text_cell) for image, text_cell in examples]
    table_columns = columns.choose_without_header(examples, width=2, table_name=table_name, settings=settings)
    numbered_lines = ((number, line) for number, line in enumerate(text, 1) if line.strip())
    return (table_columns.parse_row(f"line {number}", split_line(line)) for number, line in numbered_lines)


def read_rows(text: TextIO, table_name: str, settings: ReadSettings) -> Iterator[Row]:
    """Yields the rows of a table whose cells are separated by a tab, a comma, a semicolon, a bar or a space."""
    if not settings.reads_sentences and (rows := _space_separated_rows(text, table_name, settings)):
        yield from rows
        return
    csv.field_size_limit(MAX_CELL_CHARACTERS)
    layout, table_columns, width = _choose_columns(text, table_name, settings)
    separator, quotes_mode = layout.separator, settings.config.quotes
    is_quoted = quotes_mode != "raw"
    if quotes_mode == "auto" and separator in RARELY_QUOTED_SEPARATORS:
        is_quoted = _cells_are_quoted(text, layout, table_name)
    too_many_cells_fault = f"the row has more cells than the {'header' if layout.header else 'others'}"

    def joins_several_rows(lines: list[str]) -> bool:
        """Returns whether the lines of one record are really rows, which an unclosed quotation mark has joined."""
        if settings.reads_sentences:
            return all(line.count(separator) >= width - 1 for line in lines if line.strip())
        return any(_names_image(line, separator, table_columns.image_column) for line in lines[1:])

    try:
        for line_number, cells, lines in _records(text, layout, is_quoted):
            cells = [cell.strip() for cell in cells]
            if not any(cells) or cells == layout.header:
                continue
            if quotes_mode == "auto" and len(lines) > 1 and joins_several_rows(lines):
                raise _ambiguous_quotes_error(table_name, line_number)
            padded_cells = cells + [""] * (width - len(cells))
            row = table_columns.parse_row(f"line {line_number}", padded_cells)
            has_empty_extra_cells = settings.reads_sentences and len(cells) > max(width, len(layout.header or []))
            if any(cells[width:]) or (has_empty_extra_cells and _splits_a_sentence(lines, separator)):
                row = row._replace(fault=f"{too_many_cells_fault}; quote a caption that holds {separator!r}")
            yield row
    except csv.Error as error:
        raise AmbiguousSource(f"{table_name} has a stray quotation mark ({error}).", [{"quotes": "raw"}]) from None


def _splits_a_sentence(lines: list[str], separator: str) -> bool:
    """Returns whether a cell begins with a space, as after an unquoted comma.

    In `A dog, brown,Ein Hund,` nothing else shows that the last comma is not merely a trailing one.
    """
    cells = next(csv.reader(lines, delimiter=separator))
    return any(cell.startswith(" ") and cell.strip() for cell in cells)


def _names_image(line: str, separator: str, image_column: int) -> bool:
    """Returns whether a line has an image's name in the image column."""
    cells = line.split(separator)
    could_be_row = len(cells) > 1 and image_column < len(cells)
    return could_be_row and is_image_name(cells[image_column])
