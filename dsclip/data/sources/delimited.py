"""CSV and TSV as people save them: any usual separator, a title above the header, empty rows."""

import csv
import itertools
import re
from collections.abc import Iterator
from typing import TextIO

from dsclip.config import DataConfig
from dsclip.data.sample import IMAGE_EXTENSIONS, BadSample
from dsclip.data.sources import columns
from dsclip.errors import UserError

SEPARATORS = "\t,;|"
HEADER_SEARCH_LINES = 100
_IMAGE_ENDINGS = tuple(f".{extension}" for extension in IMAGE_EXTENSIONS)


def _find_header(text: TextIO, config: DataConfig, labelled: bool) -> tuple[int, str, list[str]]:
    """The line and separator that give the most recognised columns, and failing that the most columns."""
    readings = [
        (number, separator, [cell.strip() for cell in next(csv.reader([line], delimiter=separator), [])])
        for number, line in enumerate(itertools.islice(text, HEADER_SEARCH_LINES), 1)
        for separator in SEPARATORS
    ]

    def merit(reading: tuple[int, str, list[str]]) -> tuple[int, bool]:
        return columns.recognised(reading[2], config, labelled), sum(map(bool, reading[2])) > 1

    return max(readings, key=merit, default=(0, ",", []))


def _records(text: TextIO, after: int, separator: str, quoted: bool) -> Iterator[tuple[int, list[str], list[str]]]:
    """Each record's first line number, its cells, and the lines that it was written as."""
    text.seek(0)
    lines: list[str] = []

    def remembered() -> Iterator[str]:
        for line in itertools.islice(text, after, None):
            lines.append(line)
            yield line

    reader = csv.reader(
        remembered(),
        delimiter=separator,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=separator != "\t",
        strict=True,
    )
    number = after + 1
    try:
        for cells in reader:
            yield number, cells, lines
            number += len(lines)
            lines.clear()
    except csv.Error as error:
        raise csv.Error(f"line {number}: {error}") from None


def _tabs_are_quoted(text: TextIO, after: int, name: str) -> bool:
    """Spreadsheets quote a TSV's cells, and most data sets do not. Only one reading may make sense."""
    cell = r'(?:"(?:[^"]|"")*"|[^"\t]*)'
    as_a_writer_quotes = re.compile(rf"{cell}(?:\t{cell})*")
    doubtful, needed, always = None, False, True
    try:
        for number, cells, lines in _records(text, after, "\t", quoted=True):
            written = "".join(lines).rstrip("\r\n")
            if '"' not in written:
                always &= not written.strip()
            elif not as_a_writer_quotes.fullmatch(written):
                return False
            elif len(lines) > 1 and all(line.count("\t") == len(cells) - 1 for line in lines):
                raise _ambiguous(name, number)
            else:
                doubtful = doubtful or number
                needed |= any(re.search(r'["\t\n,]', value) for value in cells if f'"{value[:1]}' in written)
    except csv.Error:
        return False
    if doubtful and not (needed or always):
        raise _ambiguous(name, doubtful)
    return True


def _ambiguous(name: str, line: int) -> UserError:
    return UserError(
        f"In {name}, the quotation marks on line {line} may wrap the cell or belong to the caption.\n"
        "Say which, with --data.quotes quoted or --data.quotes raw."
    )


def read_rows(
    text: TextIO, name: str, config: DataConfig, labelled: bool
) -> Iterator[tuple[str, str, str | BadSample]]:
    """Each row's place, image path and caption."""
    csv.field_size_limit(2**26)
    after, separator, header = _find_header(text, config, labelled)
    image, caption = columns.choose(header, name, config, labelled)
    quoted = config.quotes != "raw"
    if config.quotes == "auto" and separator == "\t":
        quoted = _tabs_are_quoted(text, after, name)
    try:
        for number, cells, lines in _records(text, after, separator, quoted):
            filled = [cell.strip() for cell in cells]
            if not any(filled) or filled == header:
                continue
            if config.quotes == "auto" and any(_looks_like_row(line, separator, image) for line in lines[1:]):
                raise _ambiguous(name, number)
            filled += [""] * (len(header) - len(filled))
            surplus = BadSample(f"the row has more cells than the header; quote a caption that holds {separator!r}")
            overflows = any(filled[max(index for index, title in enumerate(header) if title) + 1 :])
            yield f"line {number}", filled[image], surplus if overflows else filled[caption]
    except csv.Error as error:
        raise UserError(
            f"{name} has a stray quotation mark ({error}).\n"
            "Mend it, or add --data.quotes raw if quotation marks belong to the captions."
        ) from None


def _looks_like_row(line: str, separator: str, image: int) -> bool:
    """Whether a line inside a quoted cell is rather a row that an unclosed quotation mark swallowed."""
    cells = line.split(separator)
    return len(cells) > max(1, image) and cells[image].strip().lower().endswith(_IMAGE_ENDINGS)
