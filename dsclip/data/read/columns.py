"""Decides which columns of a table hold the image, the captions and the split.

A column is given by its position in `names`, the table's header. `examples` are the table's first rows. A column's
role is what it is read as, such as "image" or "caption", and `flag_value` is the name that the user gave for that
role, as with --data.image.
"""

import itertools
import re
from collections.abc import Sequence
from types import NoneType
from typing import Any, NamedTuple

from dsclip.data.part import AmbiguousSource, NotData, Options
from dsclip.data.read import sentence_columns, split_columns, splits
from dsclip.data.read.cells import columns_among, columns_named, normalised_name
from dsclip.data.read.row import Columns, is_image_name, unwrap_image
from dsclip.data.read.settings import ReadSettings
from dsclip.errors import UserError, did_you_mean

EXAMPLE_ROWS = 100
"""How many of a table's first rows are looked at to choose its columns."""
MAX_LABEL_WORDS = 4
"""A column of repeated texts is suggested as the label if none has more words than this."""
SHOWN_COLUMNS, SHOWN_NAME_CHARACTERS = 20, 40
WITHOUT_NEGATIVES = "To read a source without hard negatives, end it in ::negatives="
URL_ADVICE = "download the images first, with img2dataset for example"
# The usual names of each role's column, in tiers. A later tier counts only if no name of an earlier one is present.
_USUAL_NAMES = {
    "image": (
        "image img picture photo jpg png webp",
        "filepath imagepath imgpath path imagefile file filename imagename imagefilename pixelvalues",
    ),
    "caption": (
        "caption captions",
        "text txt sentence sentences",
        "title description alt alttext comment prompt response",
        "conversations messages",
    ),
    "label": ("label labels class classname classid category",),
    "id": ("imageid imgid photoid", "id"),
}
# A column with a name of the last two tiers may well hold something other than a caption.
_WEAK_CAPTION_NAMES = " ".join(_USUAL_NAMES["caption"][-2:]).split()


def _column_values(examples: Sequence[Sequence[Any]], position: int) -> list[Any]:
    """Returns one column's cells in the example rows, some of which may be too short to have it."""
    return [cells[position] for cells in examples if position < len(cells)]


def _columns_for_role(names: Sequence[str], role: str, flag_value: str | None = None) -> list[int]:
    """Returns the columns that the role's flag names or, without a flag, those in the best tier of usual names."""
    if flag_value:
        return columns_named(names, flag_value)
    for tier in _USUAL_NAMES[role]:
        if matches := columns_among(names, tier.split()):
            return matches
    return []


def _numbered_columns(names: Sequence[str], stems: Sequence[str]) -> list[int]:
    """Returns the columns whose names are one of `stems` and a number, such as caption_0, in the numbers' order."""
    number_by_column = {}
    for position, name in enumerate(names):
        match = re.fullmatch(r"(?P<stem>.*?)(?P<number>[0-9]+)", normalised_name(name))
        if match and match["stem"] in stems:
            number_by_column[position] = int(match["number"])
    return sorted(number_by_column, key=number_by_column.__getitem__)


def _holds_images(position: int, examples: Sequence[Sequence[Any]]) -> bool:
    """Returns whether most of a column's non-empty cells are images' bytes or names."""
    cells = _column_values(examples, position)
    # Only None and the empty string count as empty, and the number 0 does not.
    values = [unwrap_image(cell) for cell in cells if not isinstance(cell, str | NoneType) or cell]
    image_count = sum(isinstance(value, bytes) or is_image_name(value) for value in values)
    return 2 * image_count > len(values)


class _CaptionColumns(NamedTuple):
    """The columns whose names suggest captions or, in a labelled source, labels."""

    candidates: list[int]
    """The columns that could each be the one caption column."""
    numbered: list[int]
    """Columns such as caption_0 to caption_4, which are all read."""
    nested_keys: list[str]
    """The path of nested keys that leads to the text inside a cell."""


def _caption_columns(names: Sequence[str], settings: ReadSettings) -> _CaptionColumns:
    """Returns the label's or the caption's columns: those that the flag names or, without it, those of usual names."""
    if settings.labelled:
        return _CaptionColumns(_columns_for_role(names, "label", settings.label_field), numbered=[], nested_keys=[])
    if flag_value := settings.config.caption:
        if candidates := columns_named(names, flag_value):
            return _CaptionColumns(candidates, numbered=[], nested_keys=[])
        column_name, *nested_keys = flag_value.split(".")
        candidates = _columns_for_role(names, "caption", column_name)
        return _CaptionColumns(candidates, _numbered_columns(names, [normalised_name(column_name)]), nested_keys)
    for tier in map(str.split, _USUAL_NAMES["caption"]):
        candidates, numbered = columns_among(names, tier), _numbered_columns(names, tier)
        if candidates or numbered:
            return _CaptionColumns(candidates, numbered, nested_keys=[])
    last_words = [words[-1] if words else None for words in map(splits.words, names)]
    ending_in_caption = [position for position, word in enumerate(last_words) if word in ("caption", "captions")]
    return _CaptionColumns(ending_in_caption, numbered=[], nested_keys=[])


def _negatives_columns(names: Sequence[str], table_name: str, flag_value: str | None) -> tuple[list[int], list[str]]:
    """Returns the hard negatives' column with any numbered ones, and the path of nested keys inside their cells."""
    if not flag_value:
        return [], []
    column_name, *nested_keys = [flag_value] if columns_named(names, flag_value) else flag_value.split(".")
    positions = columns_named(names, column_name) + _numbered_columns(names, [normalised_name(column_name)])
    if not positions:
        error = _missing_column_error(names, [], table_name, "negatives", flag_value)
        raise UserError(f"{error} {WITHOUT_NEGATIVES}")
    return positions, nested_keys


def count_recognised(names: Sequence[str], settings: ReadSettings) -> int:
    """Returns how many of the two needed columns, the image and the caption, these names supply: 0, 1 or 2."""
    captions = _caption_columns(names, settings)
    has_image = bool(_columns_for_role(names, "image", settings.config.image))
    has_caption = bool(captions.candidates or captions.numbered)
    return has_image + has_caption


def _image_columns(
    names: Sequence[str], examples: Sequence[Sequence[Any]], flag_value: str | None
) -> tuple[list[int], int | None]:
    """Returns the columns that could hold the image, and the column that holds its folder, if there is one.

    The cells' values decide where the columns' names do not.
    """
    by_name = _columns_for_role(names, "image", flag_value)
    if flag_value or len(by_name) == 1:
        return by_name, None
    by_value = [position for position in by_name or range(len(names)) if _holds_images(position, examples)]
    if len(by_value) != 1:
        return by_name or by_value, None
    # In Karpathy's files, filename holds the image and filepath holds its folder.
    without_images = [position for position in by_name if position not in by_value]
    folder_columns = [position for position in without_images if normalised_name(names[position]).endswith("path")]
    return by_value, folder_columns[0] if folder_columns else None


def _id_columns(names: Sequence[str], examples: Sequence[Sequence[Any]]) -> list[int]:
    """Returns the first column of ids, if any, which may be images' names without their extensions.

    Only finding the files tells whether they are. A table with URLs has none, since its images are not on the disk.
    """
    if any("://" in str(cell) for cells in examples for cell in cells):
        return []
    return _columns_for_role(names, "id")[:1]


def _suggested_option(name: str, values: list[Any], role: str) -> Options | None:
    """Returns a source option that reads this column in the missing `role`, or None if its values do not suit that."""
    texts = [str(value) for value in values if value not in (None, "")]
    if not texts or any("://" in text for text in texts):
        return None
    if role == "image":
        return {"image": name}
    values_repeat = 2 * len(set(texts)) <= len(texts)  # twice each, on average
    if values_repeat and all(len(text.split()) <= MAX_LABEL_WORDS for text in texts):
        return {"label": name}
    return {"caption": name} if any(" " in text for text in texts) else None


def _missing_column_error(
    names: Sequence[str], examples: Sequence[Sequence[Any]], table_name: str, role: str, flag_value: str | None
) -> NotData:
    """Returns the error for a table that has no column for `role`, with options that name its likely columns."""
    listed_names = ", ".join(repr(name[:SHOWN_NAME_CHARACTERS]) for name in names[:SHOWN_COLUMNS]) or "none"
    values = [_column_values(examples, position) for position in range(len(names))]
    if role == "image" and not flag_value:
        names_and_cells = itertools.chain(names, *values)
        if any("://" in str(cell) for cell in names_and_cells):
            return NotData.about(table_name, f"lists its images as URLs; {URL_ADVICE}")
    suggestions = []
    for position, name in enumerate(names):
        could_have_role = role == "image" or not _holds_images(position, examples)
        if could_have_role and (option := _suggested_option(name, values[position], role)):
            suggestions.append(option)
    advice = f"{did_you_mean(flag_value, names)} Correct --data.{role}.".strip() if flag_value else ""
    fault = f"has no {repr(flag_value) if flag_value else role} column. Its columns are: {listed_names}"
    return NotData.about(table_name, fault, advice, suggestions)


def choose(names: Sequence[str], examples: Sequence[Sequence[Any]], table_name: str, settings: ReadSettings) -> Columns:
    """Chooses a table's columns by their `names` and by `examples`, which are its first rows.

    Raises a `UserError` if a column is missing or several could serve.
    """
    if settings.reads_sentences:
        return sentence_columns.choose(names, examples, table_name, settings)
    config = settings.config
    image_candidates, folder_column = _image_columns(names, examples, config.image)
    if not image_candidates and not config.image:
        image_candidates = _id_columns(names, examples)
    # The negatives' column is hidden here, so that neg_caption is not taken for the caption.
    negatives_name = normalised_name(settings.negatives_field or "")
    names_without_negatives = ["" if normalised_name(name) == negatives_name else name for name in names]
    caption_candidates, numbered_columns, caption_keys = _caption_columns(names_without_negatives, settings)
    if not image_candidates:
        raise _missing_column_error(names, examples, table_name, "image", config.image)
    role, flag_value = ("label", settings.label_field) if settings.labelled else ("caption", config.caption)
    caption_columns = caption_candidates + numbered_columns
    needs_caption_column = flag_value or not settings.captions_optional
    if needs_caption_column and not caption_columns:
        raise _missing_column_error(names, examples, table_name, role, flag_value)
    negative_columns, negative_keys = _negatives_columns(names, table_name, settings.negatives_field)
    _require_unambiguous(names, image_candidates, table_name, "image")
    _require_unambiguous(names, caption_candidates, table_name, role)

    image_column = image_candidates[0]
    options = {"image": names[image_column]}
    if caption_candidates and not numbered_columns:
        options[role] = ".".join([names[caption_candidates[0]], *caption_keys])
    # A column such as `comment` is only guessed to be the caption. It is stored among the other columns too. A
    # page of search results takes that as the sign of a guess, and shows it only if the user names the column.
    has_weak_name = any(normalised_name(names[position]) in _WEAK_CAPTION_NAMES for position in caption_columns)
    is_guess = role == "caption" and not flag_value and not numbered_columns and has_weak_name
    taken_columns = [image_column] if is_guess else [image_column, *caption_columns]
    return Columns(
        image_column=image_column,
        caption_columns=caption_columns,
        caption_keys=caption_keys,
        folder_column=folder_column,
        split_column=split_columns.choose(names, examples, [image_column, *caption_columns], table_name, settings),
        download_status_column=next(iter(columns_named(names, "status")), None),
        captions_optional=settings.captions_optional,
        negative_columns=negative_columns,
        negative_keys=negative_keys,
        options=options,
        other_columns=_other_columns(names, taken_columns) if settings.keeps_columns else {},
    )


def _require_unambiguous(names: Sequence[str], candidates: list[int], table_name: str, role: str) -> None:
    """Raises an error that offers each of the candidates, if more than one column could have this role."""
    if len(candidates) > 1:
        listed_names = " and ".join(repr(names[position]) for position in candidates)
        suggestions = [{role: names[position]} for position in candidates]
        raise AmbiguousSource(f"In {table_name}, {listed_names} could each hold the {role}.", suggestions)


def _other_columns(names: Sequence[str], taken_columns: list[int]) -> dict[str, int]:
    """Returns the position of each named column that is not taken. A repeated name gets its column's number."""
    return {
        f"{name} ({position + 1})" if name in names[:position] else name: position
        for position, name in enumerate(names)
        if name and position not in taken_columns
    }


def choose_without_header(
    examples: Sequence[Sequence[str]], width: int, table_name: str, settings: ReadSettings
) -> Columns:
    """Chooses the columns of a table with no header: one must hold images' names, and one other must hold text."""
    values = [_column_values(examples, position) for position in range(width)]
    image_columns = [position for position in range(width) if _holds_images(position, examples)]
    split_name_columns = [position for position in range(width) if all(map(splits.from_word, values[position]))]
    text_columns = [position for position in range(width) if position not in image_columns + split_name_columns]
    may_be_numeric_labels = settings.labelled and len(text_columns) <= 1
    if not may_be_numeric_labels:  # columns without a letter are then ids or sizes
        text_columns = [position for position in text_columns if any(map(str.isalpha, "".join(values[position])))]
    allowed_text_counts = (0, 1) if settings.captions_optional else (1,)
    if len(image_columns) != 1 or len(text_columns) not in allowed_text_counts:
        fault = "has no header row, and its columns are not just images and captions. Add a header row"
        raise NotData.about(table_name, fault)
    names = [str(position + 1) for position in range(width)]
    return Columns(
        image_column=image_columns[0],
        caption_columns=text_columns,
        split_column=split_columns.choose(names, examples, image_columns + text_columns, table_name, settings),
        captions_optional=settings.captions_optional,
    )
