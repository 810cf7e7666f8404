"""Decides which columns of a table hold the image, the captions and the split, and reads rows by that choice."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import NoneType
from typing import Any, NamedTuple

from dsclip.data.captions import as_captions, as_negatives
from dsclip.data.part import AmbiguousSource, NotData, Options
from dsclip.data.read import split_columns, splits
from dsclip.data.read.cells import plain_cells, plain_name
from dsclip.data.read.settings import ReadSettings
from dsclip.data.read.split_columns import SplitColumn
from dsclip.data.sample import IMAGE_EXTENSIONS, BadSample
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
# Flickr8k writes a.jpg#0 for the first caption of a.jpg.
_IMAGE_NAME = re.compile(rf"(.*\.(?:{'|'.join(IMAGE_EXTENSIONS)}))(?:#\d+)?", re.IGNORECASE)


def is_image_name(value: Any) -> bool:
    """Returns whether a cell holds the name or the path of a local image file."""
    return isinstance(value, str) and "://" not in value and bool(_IMAGE_NAME.fullmatch(value.strip()))


class Row(NamedTuple):
    """One row of a table, whatever its format."""

    location: str
    """Where the row is in the file, such as "line 12"."""
    image: Any = None
    """A path or bytes."""
    captions: Sequence[str] = ()
    split: str = ""
    fault: str = ""
    """Why the row is a bad sample, or the empty string."""
    left_out: str = ""
    """Why the row is no sample at all, if the table itself says so, as for a failed download."""
    negatives: Sequence[str] = ()
    options: Options | None = None
    """The source options that name the columns from which the row was read."""
    other_columns: dict[str, Any] | None = None
    """The cells of the other columns by name, where an index stores those."""
    split_candidates: dict[str, Any] | None = None
    """The cells of the columns that may turn out to give splits, for `SplitCheck`."""


@dataclass(frozen=True)
class Columns:
    """The positions of the columns that are read."""

    image: int
    captions: list[int]
    caption_fields: Sequence[str] = ()
    """The path of nested keys that leads to the text inside a caption's cell, as from --data.caption a.b."""
    folder: int | None = None
    """A column that holds the image's folder, as Karpathy's filepath does."""
    split: SplitColumn = field(default_factory=SplitColumn)
    status: int | None = None
    """img2dataset's record of whether the download succeeded."""
    captions_optional: bool = False
    negatives: Sequence[int] = ()
    negatives_fields: Sequence[str] = ()
    options: Options | None = None
    """The source options that name these columns explicitly."""
    other_columns: dict[str, int] = field(default_factory=dict)
    """The positions of the other columns by name, where an index stores those."""

    def used_positions(self) -> list[int]:
        """Returns the positions of all the columns that are read."""
        folder = [] if self.folder is None else [self.folder]
        return sorted(
            {
                self.image,
                *folder,
                *self.captions,
                *self.negatives,
                *self.other_columns.values(),
                *self.selection_positions(),
            }
        )

    def selection_positions(self) -> list[int]:
        """Returns the positions of the columns that decide a row's split, and whether it is left out."""
        positions = {self.split.position, self.status, *self.split.candidates.values()}
        return sorted(position for position in positions if position is not None)

    def _why_left_out(self, cells: Any) -> str:
        status = "" if self.status is None else str(cells[self.status])
        return f"its status is {status}" if status.startswith("failed_to_") else ""

    def selection_row(self, location: str, cells: Any) -> Row:
        """Returns a row with only what decides whether it is read: its split, and whether it is left out."""
        return Row(
            location,
            split=self.split.split_of(cells),
            left_out=self._why_left_out(cells),
            split_candidates=self.split.candidate_cells(cells),
        )

    def _image(self, cells: Any) -> Any:
        """Returns a row's image, as its bytes or its path."""
        image = _unwrap_image(cells[self.image])
        if isinstance(image, str):
            if "#" in image and (numbered_name := _IMAGE_NAME.fullmatch(image.strip())):
                image = numbered_name[1]
            if self.folder is not None and cells[self.folder]:
                image = f"{cells[self.folder]}/{image.strip()}"
        return image

    def row(self, location: str, cells: Any) -> Row:
        """Returns a whole row. `cells` is a list or a dictionary that gives each cell by its column's position."""
        image = self._image(cells)
        caption_cells = [cells[position] for position in self.captions]
        other_columns = (
            plain_cells({name: cells[position] for name, position in self.other_columns.items()})
            if self.other_columns
            else None
        )
        try:
            captions = as_captions(caption_cells[0] if len(caption_cells) == 1 else caption_cells, self.caption_fields)
        except BadSample as cause:
            fault = "" if self.captions_optional else str(cause)
            return self.selection_row(location, cells)._replace(image=image, fault=fault, other_columns=other_columns)
        negatives = [
            text for position in self.negatives for text in as_negatives(cells[position], self.negatives_fields)
        ]
        return Row(
            location,
            image=image,
            captions=captions,
            split=self.split.split_of(cells),
            left_out=self._why_left_out(cells),
            negatives=negatives,
            options=self.options,
            other_columns=other_columns,
            split_candidates=self.split.candidate_cells(cells),
        )


def _unwrap_image(cell: Any) -> Any:
    """Returns the bytes or the path in a cell where Hugging Face stores an image as a dictionary, else the cell."""
    return cell.get("bytes") or cell.get("path") if isinstance(cell, dict) else cell


def _column_values(examples: Sequence[Sequence[Any]], position: int) -> list[Any]:
    """Returns one column's cells in the example rows, some of which may be too short to have it."""
    return [cells[position] for cells in examples if position < len(cells)]


def _columns_named(names: Sequence[str], wanted: str) -> list[int]:
    """Returns the columns with exactly this name or, failing that, those whose names differ only in spelling."""
    matches = _columns_among(names, [plain_name(wanted)])
    return [position for position in matches if names[position] == wanted] or matches


def _columns_among(names: Sequence[str], plain_names: Sequence[str]) -> list[int]:
    """Returns the columns whose `plain_name` is one of these."""
    return [position for position, name in enumerate(names) if plain_name(name) in plain_names]


def _columns_for_role(names: Sequence[str], role: str, flag: str | None = None) -> list[int]:
    """Returns the columns that the role's flag names or, without a flag, those in the best tier of usual names."""
    if flag:
        return _columns_named(names, flag)
    for tier in _USUAL_NAMES[role]:
        if matches := _columns_among(names, tier.split()):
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
    values = [_unwrap_image(cell) for cell in cells if not isinstance(cell, str | NoneType) or cell]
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
        if candidates := _columns_named(names, flag):
            return _CaptionColumns(candidates, [], [])
        column, *fields = flag.split(".")
        candidates = _columns_for_role(names, "caption", column)
        return _CaptionColumns(candidates, _numbered_columns(names, [plain_name(column)]), fields)
    for tier in map(str.split, _USUAL_NAMES["caption"]):
        candidates, numbered = _columns_among(names, tier), _numbered_columns(names, tier)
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
    column, *fields = [flag] if _columns_named(names, flag) else flag.split(".")
    positions = _columns_named(names, column) + _numbered_columns(names, [plain_name(column)])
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
        status=next(iter(_columns_named(names, "status")), None),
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
