"""Reads CSV and TSV as people save them: any usual separator, a title above the header or no header, empty rows."""

import csv
import itertools
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TextIO

from dsclip.data.part import AmbiguousSource
from dsclip.data.read import columns, splits
from dsclip.data.read.columns import Row
from dsclip.data.read.settings import ReadSettings

SEPARATORS = "\t,;|"
_NAME_AND_REST = re.compile(r"([^\s,;|\"]+) +(.*)")
# An image's name without its extension, such as 2007_000032.
_IMAGE_ID = re.compile(r"[\w/-]*\d{4}[\w-]*")
# Data sets choose these separators so as not to have to quote their cells.
RARELY_QUOTED_SEPARATORS = "\t|"
HEADER_SEARCH_LINES = 100
MAX_CELL_CHARACTERS = 2**26


class _Layout(NamedTuple):
    """Where a table's rows begin, what separates their cells, and the columns' names if it has a header."""

    lines_before_rows: int
    separator: str
    header: list[str] | None


class _HeaderScore(NamedTuple):
    """How much a line looks like the header. Higher is better."""

    recognised_columns: int
    """How many of the image's and the caption's column it names."""
    has_several_cells: bool


def _split_cells(line: str, separator: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator), [])]


def _find_layout(lines: list[str], settings: ReadSettings) -> _Layout:
    """Returns the layout that a table's first lines suggest.

    The header is the line that names the most recognised columns or, failing that, the first with several cells.
    """

    def score(layout: _Layout) -> _HeaderScore:
        header = layout.header or []
        return _HeaderScore(columns.count_recognised(header, settings), sum(map(bool, header)) > 1)

    layouts = [
        _Layout(line_number, separator, _split_cells(line, separator))
        for line_number, line in enumerate(lines, 1)
        for separator in SEPARATORS
    ]
    best = max(layouts, key=score, default=_Layout(0, ",", []))
    if score(best).recognised_columns == 2:
        return best
    comma_last = sorted(SEPARATORS, key=lambda separator: separator == ",")  # captions are full of commas
    for lines_above, line in enumerate(lines):
        for separator in comma_last:
            cells = _split_cells(line, separator)
            if len(cells) > 1 and any(map(columns.is_image_name, cells)):
                # This is the first row. A header would stand above it, with several cells. The nearest wins a tie.
                headers = [
                    layout
                    for layout in layouts
                    if layout.lines_before_rows <= lines_above
                    and layout.separator == separator
                    and score(layout).has_several_cells
                ]
                return max(reversed(headers), key=score, default=_Layout(lines_above, separator, header=None))
    if settings.captions_optional and not score(best).recognised_columns:
        for lines_above, line in enumerate(lines):
            if columns.is_image_name(line):  # a bare list of images
                return _Layout(lines_above, "\t", header=None)
    return best


def _records(text: TextIO, layout: _Layout, quoted: bool) -> Iterator[tuple[int, list[str], list[str]]]:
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


def _cells_are_quoted(text: TextIO, layout: _Layout, name: str) -> bool:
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


def _choose_columns(text: TextIO, name: str, settings: ReadSettings) -> tuple[_Layout, columns.Columns, int]:
    """Returns the layout, the columns to read, and the number of cells that a row may fill."""
    lines = list(itertools.islice(text, HEADER_SEARCH_LINES + columns.EXAMPLE_ROWS))
    layout = _find_layout(lines[:HEADER_SEARCH_LINES], settings)
    examples = [_split_cells(line, layout.separator) for line in lines[layout.lines_before_rows :]]
    examples = [cells for cells in examples if any(cells)]
    if layout.header is None:
        widths = Counter(map(_filled_width, examples))
        # The narrowest row gives the width. A row of one cell counts only if all rows are like that.
        width = min(width for width, row_count in widths.items() if width > 1 or row_count == len(examples))
        return layout, columns.choose_without_header(examples, width, name, settings), width
    table_columns = columns.choose(layout.header, examples, name, settings)
    return layout, table_columns, max(_filled_width(layout.header), max(table_columns.used_positions()) + 1)


def _filled_width(cells: list[str]) -> int:
    """Returns the number of cells up to the last one that is not empty."""
    return max((position + 1 for position, cell in enumerate(cells) if cell), default=0)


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
    are_names = are_ids or all(columns.is_image_name(image) for image, _ in examples)
    if not examples or not are_names or any(text_cell[:1] in "|,;" for _, text_cell in examples):
        return None
    # With an extension added, a bare id is recognised as an image too.
    examples = [(f"{image}.jpg", text_cell) for image, text_cell in examples]
    table_columns = columns.choose_without_header(examples, 2, name, settings)
    return (
        table_columns.row(f"line {number}", split_line(line)) for number, line in enumerate(text, 1) if line.strip()
    )


def read_rows(text: TextIO, name: str, settings: ReadSettings) -> Iterator[Row]:
    """Yields the rows of a table whose cells are separated by one of `SEPARATORS`, or by a space."""
    if rows := _space_separated_rows(text, name, settings):
        yield from rows
        return
    csv.field_size_limit(MAX_CELL_CHARACTERS)
    layout, table_columns, width = _choose_columns(text, name, settings)
    separator, quotes = layout.separator, settings.config.quotes
    quoted = quotes != "raw"
    if quotes == "auto" and separator in RARELY_QUOTED_SEPARATORS:
        quoted = _cells_are_quoted(text, layout, name)
    too_many_cells = f"the row has more cells than the {'header' if layout.header else 'others'}"
    try:
        for line_number, cells, lines in _records(text, layout, quoted):
            cells = [cell.strip() for cell in cells]
            if not any(cells) or cells == layout.header:
                continue
            if quotes == "auto" and any(_looks_like_row(line, separator, table_columns.image) for line in lines[1:]):
                raise _ambiguous_quotes_error(name, line_number)
            row = table_columns.row(f"line {line_number}", cells + [""] * (width - len(cells)))
            if any(cells[width:]):
                row = row._replace(fault=f"{too_many_cells}; quote a caption that holds {separator!r}")
            yield row
    except csv.Error as error:
        raise AmbiguousSource(f"{name} has a stray quotation mark ({error}).", [{"quotes": "raw"}]) from None


def _looks_like_row(line: str, separator: str, image_column: int) -> bool:
    """Returns whether a line inside a quoted cell is really a row, which an unclosed quotation mark swallowed."""
    cells = line.split(separator)
    return len(cells) > max(1, image_column) and columns.is_image_name(cells[image_column])
