"""Decides the split of each row of a source's tables, from the row itself, a list of images, or its image's folder."""

import os
from typing import NamedTuple

from dsclip.data.part import ALSO_TRAINED_ON, NO_SPLIT
from dsclip.data.read import splits
from dsclip.data.read.tables import Table

NO_PATH = ""
"""The image path of a table's row that names no file."""


class _TableRow(NamedTuple):
    image_path: str
    split: str
    """`NO_SPLIT` if only the table's own path gives the row a split."""


def resplit(tables: list[Table], listed_splits: dict[str, str], is_labelled: bool) -> None:
    """Gives each table row its final split. A held-out row whose image is also trained on is held out no longer.

    `listed_splits` has the split of each image that a list such as val.txt names.
    """
    rows_of_table = {table: _rows_with_splits(table, listed_splits, is_labelled) for table in tables}
    trained_images: set[str] = set()
    for table, table_rows in rows_of_table.items():
        trained_images.update(row.image_path for row in table_rows if (row.split or table.split) == "train")
    trained_images.discard(NO_PATH)
    for table in tables:
        row_splits = []
        for row in rows_of_table[table]:
            is_held_out = (row.split or table.split) in splits.HELD_OUT
            row_splits.append(ALSO_TRAINED_ON if is_held_out and row.image_path in trained_images else row.split)
        table.resplit(row_splits)


def _rows_with_splits(table: Table, listed_splits: dict[str, str], is_labelled: bool) -> list[_TableRow]:
    """Returns each row's image and split. The split comes from the row, else a list, else the image's folder."""
    table_rows = []
    for path, row_split in table.image_files():
        table_rows.append(_TableRow(path, row_split or listed_splits.get(path, NO_SPLIT)))
    if not table.has_split_folders or any(row.split for row in table_rows):
        return table_rows
    image_folders = {os.path.dirname(row.image_path) for row in table_rows} - {NO_PATH}
    common_root = os.path.commonpath(image_folders)
    relative_path = {folder: folder.removeprefix(common_root).lstrip("/") for folder in image_folders}
    relative_path[NO_PATH] = ""  # the root itself, which names no split
    split_of_folder = splits.by_folder(relative_path.values())
    if is_labelled and "train" not in split_of_folder.values():  # a class may be called dev
        return table_rows
    split_of_image_folder = {folder: split_of_folder[relative] for folder, relative in relative_path.items()}
    return [_TableRow(path, split_of_image_folder[os.path.dirname(path)]) for path, _ in table_rows]
