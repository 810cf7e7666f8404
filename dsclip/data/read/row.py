"""A row of a table, and the columns from which it is read."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dsclip.data.captions import as_captions, as_negatives
from dsclip.data.part import NO_SPLIT, Options
from dsclip.data.read.cells import json_safe_cells
from dsclip.data.read.split_columns import SplitColumn
from dsclip.data.sample import IMAGE_EXTENSIONS, BadSample

# Flickr8k writes a.jpg#0 for the first caption of a.jpg.
_IMAGE_NAME = re.compile(rf"(?P<path>.*\.(?:{'|'.join(IMAGE_EXTENSIONS)}))(?:#\d+)?", re.IGNORECASE)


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
    split: str = NO_SPLIT
    fault: str = ""
    """Why the row is a bad sample, or the empty string."""
    left_out: str = ""
    """Why the row is no sample at all, if the table itself says so, as for a failed download."""
    negatives: Sequence[str] = ()
    options: Options | None = None
    """The options, such as ::caption=title, that name the columns from which the row was read."""
    other_cells: dict[str, Any] | None = None
    """The cells of the other columns by name, if they are wanted, as by `dsclip embed`."""
    split_candidates: dict[str, Any] | None = None
    """The cells of the columns that may turn out to give splits, for `SplitCheck`."""


@dataclass(frozen=True)
class Columns:
    """The columns of a table that are read, each given by its position, and how to turn their cells into a `Row`."""

    image_column: int
    caption_columns: list[int]
    """In a labelled source, these hold the label."""
    caption_keys: Sequence[str] = ()
    """The path of nested keys that leads to the text inside a caption's cell, as from --data.caption a.b."""
    folder_column: int | None = None
    """A column that holds the image's folder, as Karpathy's filepath does."""
    split_column: SplitColumn = field(default_factory=SplitColumn)
    download_status_column: int | None = None
    """img2dataset's record of whether the download succeeded."""
    captions_optional: bool = False
    negative_columns: Sequence[int] = ()
    negative_keys: Sequence[str] = ()
    """The path of nested keys that leads to the text inside a hard negative's cell."""
    options: Options | None = None
    """The options, such as ::caption=title, that name these columns explicitly."""
    other_columns: dict[str, int] = field(default_factory=dict)
    """The positions of the other columns by name, if they are wanted, as by `dsclip embed`."""

    def used_positions(self) -> list[int]:
        """Returns the positions of all the columns that are read."""
        positions = {self.image_column, *self.caption_columns, *self.negative_columns}
        positions.update(self.other_columns.values(), self.selection_positions())
        if self.folder_column is not None:
            positions.add(self.folder_column)
        return sorted(positions)

    def selection_positions(self) -> list[int]:
        """Returns the positions of the columns that decide a row's split, and whether it is left out."""
        positions = {self.split_column.position, self.download_status_column, *self.split_column.candidates.values()}
        return sorted(position for position in positions if position is not None)

    def _why_left_out(self, cells: Any) -> str:
        """Returns the reason to leave out a row whose download failed, or the empty string for any other row."""
        status = "" if self.download_status_column is None else str(cells[self.download_status_column])
        return f"its status is {status}" if status.startswith("failed_to_") else ""

    def parse_selection(self, location: str, cells: Any) -> Row:
        """Returns a row with only what decides whether it is read: its split, and whether it is left out."""
        return Row(
            location,
            split=self.split_column.split_of(cells),
            left_out=self._why_left_out(cells),
            split_candidates=self.split_column.candidate_cells(cells),
        )

    def _parse_image(self, cells: Any) -> Any:
        """Returns a row's image, as its bytes or its path."""
        image = unwrap_image(cells[self.image_column])
        if isinstance(image, str):
            if "#" in image and (match := _IMAGE_NAME.fullmatch(image.strip())):
                image = match["path"]  # a.jpg for a.jpg#0, where the 0 numbers the caption
            if self.folder_column is not None and cells[self.folder_column]:
                image = f"{cells[self.folder_column]}/{image.strip()}"
        return image

    def parse_row(self, location: str, cells: Any) -> Row:
        """Returns a whole row. `cells` is a list or a dictionary that gives each cell by its column's position."""
        image = self._parse_image(cells)
        caption_cells = [cells[position] for position in self.caption_columns]
        other_cells = None
        if self.other_columns:
            other_cells = json_safe_cells({name: cells[position] for name, position in self.other_columns.items()})
        try:
            captions = as_captions(caption_cells[0] if len(caption_cells) == 1 else caption_cells, self.caption_keys)
        except BadSample as cause:
            fault = "" if self.captions_optional else str(cause)
            return self.parse_selection(location, cells)._replace(image=image, fault=fault, other_cells=other_cells)
        negatives: list[str] = []
        for position in self.negative_columns:
            negatives += as_negatives(cells[position], self.negative_keys)
        return Row(
            location,
            image=image,
            captions=captions,
            split=self.split_column.split_of(cells),
            left_out=self._why_left_out(cells),
            negatives=negatives,
            options=self.options,
            other_cells=other_cells,
            split_candidates=self.split_column.candidate_cells(cells),
        )


def unwrap_image(cell: Any) -> Any:
    """Returns the bytes or the path in a cell where Hugging Face stores an image as a dictionary, else the cell."""
    if isinstance(cell, dict):
        return cell.get("bytes") or cell.get("path")
    return cell
