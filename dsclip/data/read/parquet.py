"""The rows of a Parquet file."""

import itertools
import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from dsclip.data.read import columns
from dsclip.data.read.row import Row
from dsclip.data.read.settings import ReadSettings
from dsclip.errors import UserError, first_line, import_extra

_BUFFER_BYTES = 2**20
EXAMPLE_ROWS = 32
"""How many of the first rows are read to choose the columns, and to see whether images repeat."""


def _as_python(column: Any) -> list[Any]:
    """Returns an Arrow column as a list. Times become text, since Python's have no nanoseconds and end in 9999."""
    is_time = str(column.type).startswith(("time", "date"))
    return (column.cast("string") if is_time else column).to_pylist()


class Parquet:
    """A Parquet file, of which only the columns that are needed are read."""

    def __init__(self, name: str, settings: ReadSettings) -> None:
        self._name = name
        try:
            self._file = import_extra("pyarrow.parquet", "parquet").ParquetFile(name, buffer_size=_BUFFER_BYTES)
        except (ValueError, OSError) as error:
            raise self._damaged_error(error) from error
        self._column_names = self._file.schema_arrow.names
        whole_rows = self._read_cells(range(len(self._column_names)), batch_rows=8)
        examples = [list(cells.values()) for cells in itertools.islice(whole_rows, EXAMPLE_ROWS)]
        self._columns = columns.choose(self._column_names, examples, name, settings)
        images = [cells[self._columns.image_column] for cells in examples]
        # The datasets library stores an image as {bytes, path}, and may leave the bytes empty.
        has_bare_paths = any(
            image.get("path") and not image.get("bytes") for image in images if isinstance(image, dict)
        )
        has_binary_type = "binary" in str(self._file.schema_arrow.field(self._columns.image_column).type)
        self.holds_images = has_binary_type and not has_bare_paths
        """Whether the images are in the file, and not beside it."""
        self.options = self._columns.options or {}
        """The options, such as ::caption=title, that name the columns which are read."""
        self._first_images = [image.get("bytes") if isinstance(image, dict) else image for image in images]
        self._labelled = settings.labelled

    def _damaged_error(self, error: Exception) -> UserError:
        return UserError(f"{self._name} is cut off, or is not Parquet: {first_line(error)}")

    def _read_cells(self, positions: Iterable[int], batch_rows: int) -> Iterator[dict[int, Any]]:
        """Yields each row's cells in these columns, by position, reading `batch_rows` rows at a time."""
        names = {position: self._column_names[position] for position in positions}
        try:
            for batch in self._file.iter_batches(batch_rows, columns=list(names.values()), use_threads=False):
                batch_columns = [_as_python(batch[name]) for name in names.values()]
                for cells in zip(*batch_columns, strict=True):
                    yield dict(zip(names.keys(), cells, strict=True))
        except (ValueError, OverflowError, OSError) as error:
            raise self._damaged_error(error) from error

    def repeats_images(self) -> bool:
        """Returns whether an image may fill several rows, going by the first images' bytes and by all images' paths."""
        column_name = self._column_names[self._columns.image_column]
        images_and_paths = list(filter(None, self._first_images))
        if "path" in str(self._file.schema_arrow.field(column_name).type):
            path_cells = self._file.read([f"{column_name}.path"]).column(0).to_pylist()
            images_and_paths += [cell["path"] for cell in path_cells if cell and cell["path"]]
        return len(set(images_and_paths)) < len(images_and_paths)

    def class_names(self) -> list[str]:
        """Returns the class names that the datasets library has recorded for the label's column, if any."""
        with suppress(KeyError, TypeError, ValueError):
            features = json.loads(self._file.schema_arrow.metadata[b"huggingface"])["info"]["features"]
            return features[self.options["label"]]["names"]
        return []

    def rows(self) -> Iterator[Row]:
        """Yields every row, whole."""
        for number, cells in enumerate(self._read_cells(self._columns.used_positions(), batch_rows=64), 1):
            yield self._columns.parse_row(f"row {number}", cells)

    def rows_without_images(self) -> Iterator[Row]:
        """Returns every row's split and label, and whether it is left out, without reading gigabytes of images."""
        table_columns = self._columns
        label_positions = table_columns.caption_columns if self._labelled else []
        positions = sorted({*table_columns.selection_positions(), *label_positions})
        if not positions:
            return itertools.repeat(Row(location=""), self._file.metadata.num_rows)
        make_row = table_columns.parse_row if label_positions else table_columns.parse_selection
        empty_cells = dict.fromkeys(table_columns.used_positions())
        numbered_cells = enumerate(self._read_cells(positions, batch_rows=4096), 1)
        return (make_row(f"row {number}", empty_cells | cells) for number, cells in numbered_cells)
