"""Decides which columns of a table hold the image, the captions and the split."""

import itertools
import re
from collections.abc import Sequence
from types import NoneType
from typing import Any, NamedTuple

from dsclip.data.part import AmbiguousSource, NotData, Options
from dsclip.data.read import sentence_columns, split_columns, splits
from dsclip.data.read.cells import columns_among, columns_named, plain_name
from dsclip.data.read.row import Columns, is_image_name, unwrap_image
from dsclip.data.read.settings import ReadSettings
from dsclip.errors import UserError, did_you_mean

EXAMPLE_ROWS = 100
"""How many of a table's first rows are looked at to choose its columns."""
MAX_LABEL_WORDS = 4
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
_WEAK_CAPTION_NAMES = " ".join(_USUAL_NAMES["caption"][2:]).split()


def _column_values(examples: Sequence[Sequence[Any]], position: int) -> list[Any]:
    """Returns one column's cells in the example rows, some of which may be too short to have it."""
    return [cells[position] for cells in examples if position < len(cells)]


def _columns_for_role(names: Sequence[str], role: str, flag: str | None = None) -> list[int]:
    """Returns the columns that the role's flag names or, without a flag, those in the best tier of usual names."""
    if flag:
        return columns_named(names, flag)
    for tier in _USUAL_NAMES[role]:
        if matches := columns_among(names, tier.split()):
            return matches
    return []


def _numbered_columns(names: Sequence[str], stems: Sequence[str]) -> list[int]:
    """Returns the columns whose names are one of `stems` and a number, such as caption_0, in the numbers' order."""
    matches = (re.fullmatch(r"(.*?)([0-9]+)", plain_name(name)) for name in names)
    numbers = {position: int(match[2]) for position, match in enumerate(matches) if match and match[1] in stems}
    return sorted(numbers, key=numbers.__getitem__)


def _holds_images(position: int, examples: Sequence[Sequence[Any]]) -> bool:
    """Returns whether most of a column's non-empty cells are images' bytes or names."""
    cells = _column_values(examples, position)
    values = [unwrap_image(cell) for cell in cells if not isinstance(cell, str | NoneType) or cell]
    image_count = sum(isinstance(value, bytes) or is_image_name(value) for value in values)
    return 2 * image_count > len(values)


class _CaptionColumns(NamedTuple):
    """The columns whose names suggest captions or, in a labelled source, labels."""

    candidates: list[int]
    """The columns that could each be the one caption column."""
    numbered: list[int]
    """Columns such as caption_0 to caption_4, which are all read."""
    fields: list[str]
    """The path of nested keys that leads to the text inside a cell."""


def _caption_columns(names: Sequence[str], settings: ReadSettings) -> _CaptionColumns:
    if settings.labelled:
        return _CaptionColumns(_columns_for_role(names, "label", settings.label_field), [], [])
    if flag := settings.config.caption:
        if candidates := columns_named(names, flag):
            return _CaptionColumns(candidates, [], [])
        column, *fields = flag.split(".")
        candidates = _columns_for_role(names, "caption", column)
        return _CaptionColumns(candidates, _numbered_columns(names, [plain_name(column)]), fields)
    for tier in map(str.split, _USUAL_NAMES["caption"]):
        candidates, numbered = columns_among(names, tier), _numbered_columns(names, tier)
        if candidates or numbered:
            return _CaptionColumns(candidates, numbered, [])
    ending_in_caption = [
        position for position, name in enumerate(names) if splits.words(name)[-1:] in (["caption"], ["captions"])
    ]
    return _CaptionColumns(ending_in_caption, [], [])


def _negatives_columns(names: Sequence[str], table: str, flag: str | None) -> tuple[list[int], list[str]]:
    """Returns the hard negatives' column with any numbered ones, and the path of nested keys inside their cells."""
    if not flag:
        return [], []
    column, *fields = [flag] if columns_named(names, flag) else flag.split(".")
    positions = columns_named(names, column) + _numbered_columns(names, [plain_name(column)])
    if not positions:
        raise UserError(f"{_missing_column_error(names, [], table, 'negatives', flag)} {WITHOUT_NEGATIVES}")
    return positions, fields


def count_recognised(names: Sequence[str], settings: ReadSettings) -> int:
    """Returns how many of the two needed columns, the image and the caption, these names supply: 0, 1 or 2."""
    captions = _caption_columns(names, settings)
    has_image = bool(_columns_for_role(names, "image", settings.config.image))
    return has_image + bool(captions.candidates or captions.numbered)


def _image_columns(
    names: Sequence[str], examples: Sequence[Sequence[Any]], flag: str | None
) -> tuple[list[int], int | None]:
    """Returns the columns that could hold the image, and the column that holds its folder, if there is one.

    The cells' values decide where the columns' names do not.
    """
    by_name = _columns_for_role(names, "image", flag)
    if flag or len(by_name) == 1:
        return by_name, None
    by_value = [position for position in by_name or range(len(names)) if _holds_images(position, examples)]
    if len(by_value) != 1:
        return by_name or by_value, None
    folders = [
        position for position in by_name if position not in by_value and plain_name(names[position]).endswith("path")
    ]
    return by_value, folders[0] if folders else None


def _id_columns(names: Sequence[str], examples: Sequence[Sequence[Any]]) -> list[int]:
    """Returns the first column of ids, if any, which may be images' names without their extensions.

    Only finding the files tells whether they are.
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
    values_repeat = 2 * len(set(texts)) <= len(texts)
    if values_repeat and all(len(text.split()) <= MAX_LABEL_WORDS for text in texts):
        return {"label": name}
    return {"caption": name} if any(" " in text for text in texts) else None


def _missing_column_error(
    names: Sequence[str], examples: Sequence[Sequence[Any]], table: str, role: str, flag: str | None
) -> NotData:
    """Returns the error for a table that has no column for `role`, with options that name its likely columns."""
    listed_names = ", ".join(repr(name[:40]) for name in names[:20]) or "none"
    values = [_column_values(examples, position) for position in range(len(names))]
    if role == "image" and not flag and any("://" in str(cell) for cell in [*names, *itertools.chain(*values)]):
        return NotData.about(table, f"lists its images as URLs; {URL_ADVICE}")
    candidates = [
        position for position in range(len(names)) if role == "image" or not _holds_images(position, examples)
    ]
    suggestions = list(
        filter(None, (_suggested_option(names[position], values[position], role) for position in candidates))
    )
    advice = f"{did_you_mean(flag, names)} Correct --data.{role}.".strip() if flag else ""
    return NotData.about(
        table, f"has no {repr(flag) if flag else role} column. Its columns are: {listed_names}", advice, suggestions
    )


def choose(names: Sequence[str], examples: Sequence[Sequence[Any]], table: str, settings: ReadSettings) -> Columns:
    """Chooses a table's columns by their `names` and by `examples`, which are its first rows.

    Raises a `UserError` if a column is missing or several could serve. `table` is the file's name, for messages.
    """
    if settings.reads_sentences:
        return sentence_columns.choose(names, examples, table, settings)
    config = settings.config
    images, folder = _image_columns(names, examples, config.image)
    if not images and not config.image:
        images = _id_columns(names, examples)
    # The negatives' column is hidden here, so that neg_caption is not taken for the caption.
    negatives_name = plain_name(settings.negatives or "")
    names_without_negatives = ["" if plain_name(name) == negatives_name else name for name in names]
    candidates, numbered, caption_fields = _caption_columns(names_without_negatives, settings)
    if not images:
        raise _missing_column_error(names, examples, table, "image", config.image)
    role, flag = ("label", settings.label_field) if settings.labelled else ("caption", config.caption)
    if not candidates and not numbered and (flag or not settings.captions_optional):
        raise _missing_column_error(names, examples, table, role, flag)
    negatives, negatives_fields = _negatives_columns(names, table, settings.negatives)
    _require_unambiguous(names, images, table, "image")
    _require_unambiguous(names, candidates, table, role)

    image, captions = images[0], candidates + numbered
    options = {"image": names[image]}
    if candidates and not numbered:
        options[role] = ".".join([names[candidates[0]], *caption_fields])
    # A column such as `comment` is only guessed to be the caption. It is stored among the other columns too, so
    # that a page of search results shows it only when it is asked for by name.
    has_weak_name = any(plain_name(names[position]) in _WEAK_CAPTION_NAMES for position in captions)
    is_guess = role == "caption" and not flag and not numbered and has_weak_name
    taken = [image] if is_guess else [image, *captions]
    return Columns(
        image=image,
        captions=captions,
        caption_fields=caption_fields,
        folder=folder,
        split=split_columns.choose(names, examples, [image, *captions], table, settings),
        status=next(iter(columns_named(names, "status")), None),
        captions_optional=settings.captions_optional,
        negatives=negatives,
        negatives_fields=negatives_fields,
        options=options,
        other_columns=_other_columns(names, taken) if settings.keeps_columns else {},
    )


def _require_unambiguous(names: Sequence[str], candidates: list[int], table: str, role: str) -> None:
    """Raises an error that offers each of the candidates, if more than one column could have this role."""
    if len(candidates) > 1:
        listed_names = " and ".join(repr(names[position]) for position in candidates)
        suggestions = [{role: names[position]} for position in candidates]
        raise AmbiguousSource(f"In {table}, {listed_names} could each hold the {role}.", suggestions)


def _other_columns(names: Sequence[str], taken: list[int]) -> dict[str, int]:
    """Returns the positions of the named columns that are not `taken`. A repeated name gets its column's number."""
    return {
        f"{name} ({position + 1})" if name in names[:position] else name: position
        for position, name in enumerate(names)
        if name and position not in taken
    }


def choose_without_header(examples: Sequence[Sequence[str]], width: int, table: str, settings: ReadSettings) -> Columns:
    """Chooses the columns of a table with no header: one must hold images' names, and one other must hold text."""
    values = [_column_values(examples, position) for position in range(width)]
    images = [position for position in range(width) if _holds_images(position, examples)]
    with_split_names = [position for position in range(width) if all(map(splits.from_word, values[position]))]
    texts = [position for position in range(width) if position not in images + with_split_names]
    if len(texts) > 1 or not settings.labelled:  # a lone column of numbers may be labels
        texts = [position for position in texts if any(map(str.isalpha, "".join(values[position])))]
    allowed_text_columns = (0, 1) if settings.captions_optional else (1,)
    if len(images) != 1 or len(texts) not in allowed_text_columns:
        raise NotData.about(
            table, "has no header row, and its columns are not just images and captions. Add a header row"
        )
    names = [str(position + 1) for position in range(width)]
    split = split_columns.choose(names, examples, images + texts, table, settings)
    return Columns(image=images[0], captions=texts, split=split, captions_optional=settings.captions_optional)
