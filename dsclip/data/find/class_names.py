"""Reads a file of class names: a list, a table of labels and names, JSON or YAML."""

import csv
import json
import re
from collections.abc import Iterator
from typing import NamedTuple

import yaml

from dsclip.errors import UserError, first_line, require

Names = list[str] | dict[str, str]
"""Class names: either a list in the labels' order, or a mapping from each label to its name."""
NAMES_FILE = "classnames.txt"
NO_LABEL = "-1"
"""What the datasets library writes where a label is withheld."""
_MISSING_VALUES = ("NA", "N/A", "#N/A", "nan", "NaN", "null", "NULL")
_SEPARATORS = "\t;,|"
_NAME_HEADER = re.compile(r"(class|label|category|display)?[ _-]?names?", re.IGNORECASE)
_CLASS_HEADER = re.compile(r"class(es)?|labels?|category", re.IGNORECASE)
_LABEL_HEADER = re.compile(r"(class|label|category)?[ _-]?id|label|class", re.IGNORECASE)
# A tab, a separator with no space after it, or a number at the start.
_SEVERAL_CELLS = re.compile(r"\t|[,;|](?! )|^\d+[.:),;]? ")
_USE_PAIRS_ADVICE = "write each label before its name, as in 0,heron"


class _CandidateTable(NamedTuple):
    """One way to read a file as a table, with one of its columns taken for the labels."""

    rows: list[list[str]]
    label_column: int
    found_label_count: int
    """How many of the data's labels are in that column."""


def canonical_label(label: str) -> str:
    """Returns a label's standard spelling. 007 and pandas' 7.0 become 7, and a missing value becomes `NO_LABEL`."""
    if label in _MISSING_VALUES:
        return NO_LABEL
    digits = label.removesuffix(".0")
    return str(int(digits)) if digits.isdecimal() else label


def parse_class_names(lines: list[str], labels: list[str], file: str) -> Names:
    """Returns the class names in a file's lines. Raises `UserError` if they cannot be told for certain.

    `labels` are the data's labels. A file that has most of them in one column is a table, and any other is a list.
    """
    if file.lower().endswith((".json", ".yaml", ".yml")) or lines[0].startswith(("{", '["', "[{")):
        return _names_from_json_or_yaml("\n".join(lines), file)
    candidates = []
    for rows in _ways_to_split(lines, labels):
        for column in range(max(map(len, rows), default=0)):
            min_cells = max(column + 1, 2)  # a row needs this column, and both a label and a name
            values = {canonical_label(row[column]) for row in rows if len(row) >= min_cells}
            candidates.append(_CandidateTable(rows, column, found_label_count=len(values & set(labels))))
    most_found = max((candidate.found_label_count for candidate in candidates), default=0)
    if 2 * most_found <= len(labels):
        return _names_from_list(lines, labels, file)
    best_candidates = [candidate for candidate in candidates if candidate.found_label_count == most_found]
    rows = best_candidates[0].rows
    label_columns = [candidate.label_column for candidate in best_candidates if candidate.rows is rows]
    return _names_from_table(rows, label_columns, labels, file)


def _has_letters(text: str) -> bool:
    return any(map(str.isalpha, text))


def _cells(line: str, separator: str) -> list[str]:
    """Splits a line into cells, without the empty ones that a spreadsheet adds at its end."""
    has_space_after_separator = line.partition(separator)[2].startswith(" ")
    cells: list[str] = []
    for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=has_space_after_separator)):
        if separator == "," and cell.startswith(" ") and len(cells) > 1:  # a comma in a name: 0,tench, Tinca tinca
            cells[-1] += f",{cell}"
        else:
            cells.append(cell)
    cells = [cell.strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _ways_to_split(lines: list[str], labels: list[str]) -> Iterator[list[list[str]]]:
    """Yields the lines as rows of cells, once for each possible separator.

    A space is tried as a separator only if every label holds a digit, since names have spaces too.
    """
    for separator in _SEPARATORS:
        yield [_cells(line, separator) for line in lines]
    patterns = [r"(.+?)\s*[:=]\s*(.+)"]  # 0: heron
    if all(any(map(str.isdecimal, label)) for label in labels):
        patterns.append(r"(\S+?)[.)]?\s+(?:- )?(.+)")  # 0. heron, or 0 - heron
        patterns.append(r"(.+?)\s+(\d+)")  # heron 0
    for pattern in patterns:
        matches = filter(None, (re.fullmatch(pattern, line.strip(" ,")) for line in lines))
        yield [[cell.strip('"') for cell in match.groups()] for match in matches]


def _names_from_table(rows: list[list[str]], label_columns: list[int], labels: list[str], file: str) -> dict[str, str]:
    """Returns the name of each label, from a table. `label_columns` are all the columns that could hold the labels."""
    known_labels = set(labels)
    width = max(map(len, rows))
    rows = [row + [""] * (width - len(row)) for row in rows if any(row)]

    def has_label(row: list[str], columns: list[int]) -> bool:
        return any(canonical_label(row[column]) in known_labels for column in columns)

    body_start = next(number for number, row in enumerate(rows) if has_label(row, label_columns))
    header_rows = [row for row in rows[:body_start] if any(map(_is_header, row))]
    header = header_rows[0] if header_rows else [""] * width
    body = rows[body_start:]

    distinct_contents = {tuple(canonical_label(row[column]) for row in body) for column in label_columns}
    if len(distinct_contents) > 1:
        label_columns = [column for column in label_columns if _LABEL_HEADER.fullmatch(header[column])]
        message = f"In {file}, several columns could hold the labels. Call theirs id in a header."
        require(len(label_columns) == 1, message)
    label_column = label_columns[0]
    body = [row for row in body if has_label(row, [label_column])]

    other_columns = [column for column in range(width) if column not in label_columns]
    name_columns = [column for column in other_columns if _NAME_HEADER.fullmatch(header[column])]
    if not name_columns:
        name_columns = [column for column in other_columns if any(_has_letters(row[column]) for row in body)]
    if len(name_columns) > 1:
        name_columns = [column for column in name_columns if _CLASS_HEADER.fullmatch(header[column])]
        message = f"In {file}, several columns could hold the names. Call theirs name in a header."
        require(len(name_columns) == 1, message)
    require(name_columns or all(map(_has_letters, labels)), f"{file} holds no class names in words.")
    name_column = name_columns[0] if name_columns else label_column

    names: dict[str, str] = {}
    for row in body:
        label, name = canonical_label(row[label_column]), row[name_column]
        first_name = names.setdefault(label, name)
        require(first_name == name, f"{file} calls the label {label} {first_name} and {name}.")
    return names


def _is_header(cell: str) -> bool:
    return any(pattern.fullmatch(cell) for pattern in (_NAME_HEADER, _CLASS_HEADER, _LABEL_HEADER))


def _names_from_list(lines: list[str], labels: list[str], file: str) -> list[str]:
    """Returns the names in a file that has one on each line.

    Nothing marks a header in such a file, so it may have no more lines than the labels need.
    """
    stripped_lines = (line.strip(f" {_SEPARATORS}") for line in lines)
    names = [_unquoted(line) for line in stripped_lines if line.strip(f'"{_SEPARATORS}')]
    require(names, f"{file} is empty.")
    lines_with_cells = [name for name in names if _SEVERAL_CELLS.search(name)]
    require(
        2 * len(lines_with_cells) <= len(names),
        f"{file} has several columns, and none holds the data's labels, such as {', '.join(labels[:3])}.\n"
        "If each line is one name, give the names as a JSON list.",
    )
    are_numbers = bool(labels) and all(map(str.isdecimal, labels))
    first_label, last_label = (int(labels[0]), int(labels[-1])) if are_numbers else (0, len(labels) - 1)
    # `dsclip pack` writes this file without a header, even if its first class is called "label".
    if file == NAMES_FILE and len(names) <= last_label + 1:
        return names
    if _is_header(names[0]):
        names = names[1:]
    require(any(map(_has_letters, names)), f"{file} holds no class names in words.")
    # CLIP_benchmark's file counts from 0 and has no header, so it may name more classes than the data has.
    if are_numbers and file != NAMES_FILE:
        max_names = last_label + 1 if first_label == 0 else last_label
        require(
            len(names) <= max_names,
            f"{file} has {len(names):,} lines, for labels from {first_label} to {last_label}. "
            f"If {names[0]!r} is a header, delete that line. If the data lacks some classes, {_USE_PAIRS_ADVICE}.",
        )
    return names


def _unquoted(name: str) -> str:
    """Removes CSV's quotes from around a name, if it has them."""
    is_quoted = name.startswith('"') and name.endswith('"')
    return name[1:-1].replace('""', '"').strip() if is_quoted else name


def _names_from_json_or_yaml(text: str, file: str) -> Names:
    """Returns the names in a list, in a mapping between labels and names, or in a list of {id, name} objects."""
    is_yaml = file.lower().endswith((".yaml", ".yml"))
    try:
        content = yaml.safe_load(text) if is_yaml else json.loads(text)
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        raise UserError(f"{file} is not valid {'YAML' if is_yaml else 'JSON'}: {first_line(error)}") from None
    if isinstance(content, dict):  # YOLO's, COCO's and transformers' files hold the names under these keys
        content = next((content[key] for key in ("names", "categories", "id2label") if key in content), content)
    if isinstance(content, list) and all(isinstance(entry, dict) and "id" in entry for entry in content):
        content = {entry["id"]: entry.get("name") for entry in content}
    if isinstance(content, dict) and all(isinstance(value, int) for value in content.values()):
        content = {number: name for name, number in content.items()}
    if isinstance(content, dict):
        # ImageNet's class index gives a list of a synset and then a name.
        names = {label: value[-1] if isinstance(value, list) else value for label, value in content.items() if value}
        return {canonical_label(str(label)): name for label, name in names.items() if isinstance(name, str)}
    is_list = isinstance(content, list) and all(isinstance(name, str) for name in content)
    require(is_list, f"{file} must hold a list of names, or a name for each label.")
    return content
