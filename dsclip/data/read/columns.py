"""Which columns of a table hold the image, the captions and the split."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import NoneType
from typing import Any, NamedTuple

from dsclip.data.captions import as_captions, as_negatives
from dsclip.data.part import NotData, Options, Unsettled
from dsclip.data.read import split_columns, splits
from dsclip.data.read.cells import plain_cells, plain_name
from dsclip.data.read.reading import Reading
from dsclip.data.read.split_columns import SplitColumn
from dsclip.data.sample import IMAGE_EXTENSIONS, BadSample
from dsclip.errors import UserError, suggestion

EXAMPLE_ROWS = 100
WITHOUT_NEGATIVES = "To read a source without hard negatives, end it in ::negatives="
URL_ADVICE = "download the images first, with img2dataset for example"
# Names of a later rank count only where none of an earlier rank is present.
_NAMES = {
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
# Flickr8k writes a.jpg#0 for the first caption of a.jpg.
_IMAGE_NAME = re.compile(rf"(.*\.(?:{'|'.join(IMAGE_EXTENSIONS)}))(?:#\d+)?", re.IGNORECASE)


def is_image_name(value: Any) -> bool:
    """Whether a cell holds the name or path of an image file."""
    return isinstance(value, str) and "://" not in value and bool(_IMAGE_NAME.fullmatch(value.strip()))


class Row(NamedTuple):
    """One row of a table, whatever its format."""

    place: str
    """Where it is in the file."""
    image: Any = None
    """A path or bytes."""
    captions: Sequence[str] = ()
    split: str = ""
    fault: str = ""
    """Why it is a bad sample, if it is."""
    left_out: str = ""
    """Why it is no sample at all, if the table itself says so."""
    negatives: Sequence[str] = ()
    options: Options | None = None
    """Those of its `Columns`."""
    others: dict[str, Any] | None = None
    """Its other cells by their columns' names, if they are kept."""
    watched: dict[str, Any] | None = None
    """Its cells in the columns that may put the splits in doubt."""


@dataclass(frozen=True)
class Columns:
    """The positions of the columns that are read."""

    image: int
    captions: list[int]
    fields: Sequence[str] = ()
    """The fields to follow inside a caption's cell."""
    folder: int | None = None
    """A column that holds the image's folder, as Karpathy's filepath does."""
    split: SplitColumn = field(default_factory=SplitColumn)
    status: int | None = None
    """img2dataset's record of whether the download succeeded."""
    captions_optional: bool = False
    negatives: Sequence[int] = ()
    negatives_fields: Sequence[str] = ()
    options: Options | None = None
    """The options that name these columns."""
    others: dict[str, int] = field(default_factory=dict)
    """The other columns that are kept, by their names."""

    def used(self) -> list[int]:
        """All the positions."""
        folder = [] if self.folder is None else [self.folder]
        return sorted({self.image, *folder, *self.captions, *self.negatives, *self.others.values(), *self.placing()})

    def placing(self) -> list[int]:
        """The positions that `placed` reads."""
        positions = {self.split.position, self.status, *self.split.watched.values()}
        return sorted(position for position in positions if position is not None)

    def _placement(self, cells: Any) -> tuple[str, str, dict[str, Any] | None]:
        status = "" if self.status is None else str(cells[self.status])
        left_out = f"its status is {status}" if status.startswith("failed_to_") else ""
        return self.split.split_of(cells), left_out, self.split.watched_cells(cells)

    def placed(self, place: str, cells: Any) -> Row:
        """A row with only what decides whether it is read: its split, and whether it is left out."""
        split, left_out, watched = self._placement(cells)
        return Row(place, split=split, left_out=left_out, watched=watched)

    def row(self, place: str, cells: Any) -> Row:
        """A whole row, from its cells by position."""
        split, left_out, watched = self._placement(cells)
        image = cells[self.image]
        if isinstance(image, dict):  # as Hugging Face stores an image
            image = image.get("bytes") or image.get("path")
        if isinstance(image, str):
            if "#" in image and (numbered := _IMAGE_NAME.fullmatch(image.strip())):
                image = numbered[1]
            if self.folder is not None and cells[self.folder]:
                image = f"{cells[self.folder]}/{image.strip()}"
        values = [cells[position] for position in self.captions]
        others = plain_cells({name: cells[at] for name, at in self.others.items()}) if self.others else None
        try:
            captions = as_captions(values[0] if len(values) == 1 else values, self.fields)
        except BadSample as cause:
            fault = "" if self.captions_optional else str(cause)
            return self.placed(place, cells)._replace(image=image, fault=fault, others=others)
        negatives = [text for at in self.negatives for text in as_negatives(cells[at], self.negatives_fields)]
        return Row(place, image, captions, split, "", left_out, negatives, self.options, others, watched)


def _named(names: Sequence[str], role: str, flag: str | None) -> list[int]:
    """The columns with the flag's name or, without a flag, with the usual names of the best rank."""
    for usual in [[plain_name(flag)]] if flag else map(str.split, _NAMES[role]):
        if found := [position for position, name in enumerate(names) if plain_name(name) in usual]:
            return [position for position in found if names[position] == flag] or found
    return []


def _numbered(names: Sequence[str], stems: Sequence[str]) -> list[int]:
    """Columns such as caption_0 to caption_4, in the order of their numbers."""
    matches = (re.fullmatch(r"(.*?)([0-9]+)", plain_name(name)) for name in names)
    numbers = {position: int(match[2]) for position, match in enumerate(matches) if match and match[1] in stems}
    return sorted(numbers, key=numbers.__getitem__)


def _holds_images(position: int, examples: Sequence[Sequence[Any]]) -> bool:
    values = [cells[position] for cells in examples if position < len(cells)]
    values = [value for value in values if not isinstance(value, str | NoneType) or value]
    values = [value.get("bytes") or value.get("path") if isinstance(value, dict) else value for value in values]
    return 2 * sum(isinstance(value, bytes) or is_image_name(value) for value in values) > len(values)


def _caption_columns(names: Sequence[str], reading: Reading) -> tuple[list[int], list[int], list[str]]:
    """The columns that could be the one caption column, its numbered siblings, and the fields to follow in it."""
    flag = reading.config.caption
    if reading.labelled:
        return _named(names, "label", reading.label_field), [], []
    found = _named(names, "caption", flag)
    if flag and found:
        return found, [], []
    if flag:
        column, *fields = flag.split(".")
        return _named(names, "caption", column), _numbered(names, [plain_name(column)]), fields
    for usual in map(str.split, _NAMES["caption"]):
        found, siblings = [at for at, name in enumerate(names) if plain_name(name) in usual], _numbered(names, usual)
        if found or siblings:
            return found, siblings, []
    return [at for at, name in enumerate(names) if splits.words(name)[-1:] in (["caption"], ["captions"])], [], []


def _negatives_columns(names: Sequence[str], table: str, flag: str | None) -> tuple[list[int], list[str]]:
    """The column of wrong captions with its numbered siblings, and the fields to follow in them."""
    if not flag:
        return [], []
    column, *fields = [flag] if _named(names, "", flag) else flag.split(".")
    found = _named(names, "", column) + _numbered(names, [plain_name(column)])
    if not found:
        raise UserError(f"{_refusal(names, [], table, 'negatives', flag)} {WITHOUT_NEGATIVES}")
    return found, fields


def recognised(names: Sequence[str], reading: Reading) -> int:
    """How many of the image's and the caption's column these names supply."""
    found, siblings, _ = _caption_columns(names, reading)
    return bool(_named(names, "image", reading.config.image)) + bool(found or siblings)


def _image_columns(
    names: Sequence[str], examples: Sequence[Sequence[Any]], flag: str | None
) -> tuple[list[int], int | None]:
    """The columns that could hold the image, and one that holds its folder. Values decide where names do not."""
    found = _named(names, "image", flag)
    if flag or len(found) == 1:
        return found, None
    with_images = [position for position in found or range(len(names)) if _holds_images(position, examples)]
    if len(with_images) != 1:
        return found or with_images, None
    folders = [at for at in found if at not in with_images and plain_name(names[at]).endswith("path")]
    return with_images, folders[0] if folders else None


def _id_columns(names: Sequence[str], examples: Sequence[Sequence[Any]]) -> list[int]:
    """A table may name its images without their endings. Only finding the files tells whether it does."""
    if any("://" in str(cell) for cells in examples for cell in cells):
        return []
    return _named(names, "id", None)[:1]


def _option_for(name: str, values: list[Any], role: str) -> Options | None:
    """The option under which a column with these first values might hold what is missing."""
    texts = [str(value) for value in values if value not in (None, "")]
    if not texts or any("://" in text for text in texts):
        return None
    if role == "image":
        return {"image": name}
    is_repeated = 2 * len(set(texts)) <= len(texts) and all(len(text.split()) <= 4 for text in texts)
    return {"label": name} if is_repeated else {"caption": name} if " " in "".join(texts) else None


def _refusal(
    names: Sequence[str], examples: Sequence[Sequence[Any]], table: str, role: str, flag: str | None
) -> NotData:
    shown = ", ".join(repr(name[:40]) for name in names[:20]) or "none"
    values = [[cells[at] for cells in examples if at < len(cells)] for at in range(len(names))]
    if role == "image" and not flag and any("://" in str(cell) for cell in [*names, *itertools.chain(*values)]):
        return NotData.about(table, f"lists its images as URLs; {URL_ADVICE}")
    others = [at for at in range(len(names)) if role == "image" or not _holds_images(at, examples)]
    tries = list(filter(None, (_option_for(names[at], values[at], role) for at in others)))
    advice = f"{suggestion(flag, names)} Correct --data.{role}.".strip() if flag else ""
    return NotData.about(
        table, f"has no {repr(flag) if flag else role} column. Its columns are: {shown}", advice, tries
    )


def choose(names: Sequence[str], examples: Sequence[Sequence[Any]], table: str, reading: Reading) -> Columns:
    """Choose among a table's columns by their names and their first rows, or say why that cannot be done."""
    config = reading.config
    images, folder = _image_columns(names, examples, config.image)
    images = images if images or config.image else _id_columns(names, examples)
    negatives_name = plain_name(reading.negatives or "")
    others = ["" if plain_name(name) == negatives_name else name for name in names]  # neg_caption is not the caption
    captions, siblings, fields = _caption_columns(others, reading)
    if not images:
        raise _refusal(names, examples, table, "image", config.image)
    role, flag = ("label", reading.label_field) if reading.labelled else ("caption", config.caption)
    if not captions and not siblings and (flag or not reading.captions_optional):
        raise _refusal(names, examples, table, role, flag)
    negatives, negatives_fields = _negatives_columns(names, table, reading.negatives)
    options = {}
    for option, found in (("image", images), (role, captions)):
        if len(found) > 1:
            rivals = " and ".join(repr(names[position]) for position in found)
            tries = [{option: names[position]} for position in found]
            raise Unsettled(f"In {table}, {rivals} could each hold the {option}.", tries)
        if found and (option == "image" or not siblings):
            options[option] = ".".join([names[found[0]], *(fields if option == role else [])])
    captions += siblings
    status = next(iter(_named(names, "", "status")), None)
    # A column such as `comment` was only guessed to be the caption, so it stays one that a page shows only by name.
    is_guess = (
        role == "caption" and not flag and not siblings and any(_is_no_caption_name(names[at]) for at in captions)
    )
    kept = _other_columns(names, [images[0], *([] if is_guess else captions)]) if reading.keeps_columns else {}
    return Columns(
        image=images[0],
        captions=captions,
        fields=fields,
        folder=folder,
        split=split_columns.choose(names, examples, [images[0], *captions], table, reading),
        status=status,
        captions_optional=reading.captions_optional,
        negatives=negatives,
        negatives_fields=negatives_fields,
        options=options,
        others=kept,
    )


def _is_no_caption_name(name: str) -> bool:
    return plain_name(name) in " ".join(_NAMES["caption"][2:]).split()


def _other_columns(names: Sequence[str], taken: list[int]) -> dict[str, int]:
    """Those that have a name. One that repeats a name gets its column's number too."""
    return {
        f"{name} ({at + 1})" if name in names[:at] else name: at
        for at, name in enumerate(names)
        if name and at not in taken
    }


def without_header(examples: Sequence[Sequence[str]], width: int, table: str, reading: Reading) -> Columns:
    """Choose where a table has no header: one column must hold images' names, and one other must hold text."""

    def values(position: int) -> list[str]:
        return [cells[position] for cells in examples if position < len(cells)]

    images = [position for position in range(width) if _holds_images(position, examples)]
    like_splits = [position for position in range(width) if all(map(splits.named_by_word, values(position)))]
    texts = [position for position in range(width) if position not in images + like_splits]
    if len(texts) > 1 or not reading.labelled:
        texts = [position for position in texts if any(map(str.isalpha, "".join(values(position))))]
    if len(images) != 1 or len(texts) not in (1, int(not reading.captions_optional)):
        raise NotData.about(
            table, "has no header row, and its columns are not just images and captions. Add a header row"
        )
    numbers = [str(position + 1) for position in range(width)]  # which stand for the columns' names
    split = split_columns.choose(numbers, examples, images + texts, table, reading)
    return Columns(images[0], texts, split=split, captions_optional=reading.captions_optional)
