"""Reads a file of class names: a list, a table of labels and names, JSON or YAML."""

import csv
import json
import re
from collections.abc import Iterator
from typing import NamedTuple

import yaml

from dsclip.errors import UserError, first_line, require

Names = list[str] | dict[str, str]
"""A list in the labels' order, or the name of each label."""
NAMES_FILE = "classnames.txt"
NO_LABEL = "-1"
"""What the datasets library writes where a label is withheld."""
_MISSING = ("NA", "N/A", "#N/A", "nan", "NaN", "null", "NULL")
_SEPARATORS = "\t;,|"
_NAME_HEADER = re.compile(r"(class|label|category|display)?[ _-]?names?", re.IGNORECASE)
_CLASS_HEADER = re.compile(r"class(es)?|labels?|category", re.IGNORECASE)
_LABEL_HEADER = re.compile(r"(class|label|category)?[ _-]?id|label|class", re.IGNORECASE)
_AS_PAIRS = "write each label before its name, as in 0,heron"


class _Table(NamedTuple):
    rows: list[list[str]]
    label_column: int
    labels_found: int


def canonical(label: str) -> str:
    """007, and the 7.0 that pandas may write, are 7."""
    if label in _MISSING:
        return NO_LABEL
    whole = label.removesuffix(".0")
    return str(int(whole)) if whole.isdecimal() else label


def names_in(lines: list[str], labels: list[str], file: str) -> Names:
    """The names in a file's lines. `labels` are those of the data, which show which column holds labels."""
    if file.lower().endswith((".json", ".yaml", ".yml")) or lines[0].startswith(("{", '["', "[{")):
        return _structured_names("\n".join(lines), file)
    tables = [
        _Table(rows, column, len({canonical(row[column]) for row in rows if len(row) > max(column, 1)} & {*labels}))
        for rows in _ways_to_split(lines, labels)
        for column in range(max(map(len, rows), default=0))
    ]
    most = max((table.labels_found for table in tables), default=0)
    if 2 * most <= len(labels):
        return _listed_names(lines, labels, file)
    best = [table for table in tables if table.labels_found == most]
    return _paired_names([table for table in best if table.rows is best[0].rows], labels, file)


def _has_letters(text: str) -> bool:
    return any(map(str.isalpha, text))


def _cells(line: str, separator: str) -> list[str]:
    """A line's cells, without the empty ones that a spreadsheet adds at its end."""
    is_spaced = line.partition(separator)[2].startswith(" ")
    cells: list[str] = []
    for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=is_spaced)):
        if separator == "," and cell.startswith(" ") and len(cells) > 1:  # as in 0,tench, Tinca tinca
            cells[-1] += f",{cell}"
        else:
            cells.append(cell)
    cells = [cell.strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _ways_to_split(lines: list[str], labels: list[str]) -> Iterator[list[list[str]]]:
    """The lines as rows of cells, by each separator in turn. A space separates only labels that hold a number."""
    for separator in _SEPARATORS:
        yield [_cells(line, separator) for line in lines]
    patterns = [r"(.+?)\s*[:=]\s*(.+)"]
    if all(any(map(str.isdecimal, label)) for label in labels):
        patterns += [r"(\S+?)[.)]?\s+(?:- )?(.+)", r"(.+?)\s+(\d+)"]
    for pattern in patterns:
        matches = filter(None, (re.fullmatch(pattern, line.strip(" ,")) for line in lines))
        yield [[cell.strip('"') for cell in match.groups()] for match in matches]


def _paired_names(choices: list[_Table], labels: list[str], file: str) -> dict[str, str]:
    """The name of each label, from one table. `choices` has each of its columns that could hold the labels."""
    known, rows = set(labels), choices[0].rows
    columns = [table.label_column for table in choices]
    width = max(map(len, rows))
    rows = [row + [""] * (width - len(row)) for row in rows if any(row)]
    first = next(number for number, row in enumerate(rows) if any(canonical(row[at]) in known for at in columns))
    header = next((row for row in rows[:first] if any(map(_is_header, row))), [""] * width)

    if len({tuple(canonical(row[column]) for row in rows[first:]) for column in columns}) > 1:
        columns = [column for column in columns if _LABEL_HEADER.fullmatch(header[column])]
        require(len(columns) == 1, f"In {file}, several columns could hold the labels. Call theirs id in a header.")
    rows = [row for row in rows[first:] if canonical(row[columns[0]]) in known]

    texts = [at for at in range(width) if at not in columns and any(_has_letters(row[at]) for row in rows)]
    if called_name := [at for at in range(width) if at not in columns and _NAME_HEADER.fullmatch(header[at])]:
        texts = called_name
    if len(texts) > 1:
        texts = [at for at in texts if _CLASS_HEADER.fullmatch(header[at])]
        require(len(texts) == 1, f"In {file}, several columns could hold the names. Call theirs name in a header.")
    require(texts or all(map(_has_letters, labels)), f"{file} holds no class names in words.")

    names: dict[str, str] = {}
    for row in rows:
        label, name = canonical(row[columns[0]]), row[(texts or columns)[0]]
        require(names.setdefault(label, name) == name, f"{file} calls the label {label} {names[label]} and {name}.")
    return names


def _is_header(cell: str) -> bool:
    return any(usual.fullmatch(cell) for usual in (_NAME_HEADER, _CLASS_HEADER, _LABEL_HEADER))


def _listed_names(lines: list[str], labels: list[str], file: str) -> list[str]:
    """One name a line. Nothing marks a header there, so the lines must be just as many as the labels need."""
    names = [_unquoted(name) for line in lines if (name := line.strip(f" {_SEPARATORS}")).strip(f'"{_SEPARATORS}')]
    require(names, f"{file} is empty.")
    with_cells = [name for name in names if re.search(r"\t|[,;|](?! )|^\d+[.:),;]? ", name)]
    require(
        2 * len(with_cells) <= len(names),
        f"{file} has several columns, and none holds the data's labels, such as {', '.join(labels[:3])}.\n"
        "If each line is one name, give the names as a JSON list.",
    )
    are_numbers = bool(labels) and all(map(str.isdecimal, labels))
    first, last = (int(labels[0]), int(labels[-1])) if are_numbers else (0, len(labels) - 1)
    if file == NAMES_FILE and len(names) <= last + 1:  # as `dsclip pack` writes it, whatever the first class is called
        return names
    if _is_header(names[0]):
        names = names[1:]
    require(any(map(_has_letters, names)), f"{file} holds no class names in words.")
    # CLIP_benchmark's file counts from 0 and has no header, so it may name more classes than the data has.
    if are_numbers and file != NAMES_FILE:
        require(
            len(names) <= last + (first == 0),
            f"{file} has {len(names):,} lines, for labels from {first} to {last}. If {names[0]!r} is a header, "
            f"delete that line. If the data lacks some classes, {_AS_PAIRS}.",
        )
    return names


def _unquoted(name: str) -> str:
    is_quoted = name.startswith('"') and name.endswith('"')
    return name[1:-1].replace('""', '"').strip() if is_quoted else name


def _structured_names(text: str, file: str) -> Names:
    is_yaml = file.lower().endswith((".yaml", ".yml"))
    try:
        content = yaml.safe_load(text) if is_yaml else json.loads(text)
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        raise UserError(f"{file} is not valid {'YAML' if is_yaml else 'JSON'}: {first_line(error)}") from None
    if isinstance(content, dict):  # as YOLO's, COCO's and transformers' files hold them
        content = next((content[key] for key in ("names", "categories", "id2label") if key in content), content)
    if isinstance(content, list) and all(isinstance(each, dict) and "id" in each for each in content):
        content = {each["id"]: each.get("name") for each in content}
    if isinstance(content, dict) and all(isinstance(value, int) for value in content.values()):
        content = {number: name for name, number in content.items()}
    if isinstance(content, dict):  # ImageNet's class index gives a synset and then a name
        last = {key: name[-1] if isinstance(name, list) else name for key, name in content.items() if name}
        return {canonical(str(key)): name for key, name in last.items() if isinstance(name, str)}
    is_list = isinstance(content, list) and all(isinstance(name, str) for name in content)
    require(is_list, f"{file} must hold a list of names, or a name for each label.")
    return content
