"""A row of a table, and the columns from which it is read."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dsclip.data.captions import as_captions, as_negatives
from dsclip.data.part import Options
from dsclip.data.read.cells import plain_cells
from dsclip.data.read.split_columns import SplitColumn
from dsclip.data.sample import IMAGE_EXTENSIONS, BadSample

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
    """A path or bytes. In a table of sentences, the source sentence as UTF-8."""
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
        image = unwrap_image(cells[self.image])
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


def unwrap_image(cell: Any) -> Any:
    """Returns the bytes or the path in a cell where Hugging Face stores an image as a dictionary, else the cell."""
    return cell.get("bytes") or cell.get("path") if isinstance(cell, dict) else cell
