"""Which columns of a table hold the image and the caption."""

import re
from collections.abc import Sequence

from dsclip.config import DataConfig
from dsclip.errors import UserError, suggestion

# Names of a later rank count only where none of an earlier rank is present.
_NAMES = {
    "image": (
        "image img picture photo jpg png webp",
        "filepath imagepath imgpath path imagefile file filename imagename imagefilename",
    ),
    "caption": ("caption captions", "text txt sentence sentences comment", "title description alt alttext prompt"),
    "label": ("label class classname category",),
}


def _plain(name: str) -> str:
    return re.sub(r"[\s_\-]", "", name).lower()


def _candidates(columns: Sequence[str], role: str, flag: str | None) -> list[int]:
    for names in [[_plain(flag)]] if flag else map(str.split, _NAMES[role]):
        if found := [index for index, column in enumerate(columns) if _plain(column) in names]:
            return [index for index in found if columns[index] == flag] or found
    return []


def _wanted(config: DataConfig, labelled: bool) -> list[tuple[str, str, str | None]]:
    text = ("label", "caption", None) if labelled else ("caption", "caption", config.caption)
    return [("image", "image", config.image_column), text]


def recognised(columns: Sequence[str], config: DataConfig, labelled: bool) -> int:
    """How many of the two columns these names supply."""
    return sum(bool(_candidates(columns, role, flag)) for role, _, flag in _wanted(config, labelled))


def choose(columns: Sequence[str], table: str, config: DataConfig, labelled: bool) -> list[int]:
    """The positions of the image's and the caption's column."""
    chosen = []
    for role, option, flag in _wanted(config, labelled):
        found = _candidates(columns, role, flag)
        if len(found) > 1:
            rivals = " and ".join(repr(columns[index]) for index in found)
            raise UserError(f"In {table}, {rivals} could each hold the {role}. Name one with --data.{option}.")
        if not found:
            shown = ", ".join(repr(column[:40]) for column in columns[:20]) or "none"
            hint = (
                "Add a header row if it has none, or name it with"
                if not flag
                else f"{suggestion(flag, columns).strip()} Correct".strip()
            )
            raise UserError(
                f"{table} has no {repr(flag) if flag else role} column. Its columns are: {shown}.\n"
                + (f"{hint} --data.{option}." if role != "label" else "Call it label.")
            )
        chosen.append(found[0])
    return chosen
