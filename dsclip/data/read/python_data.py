"""Samples that a program hands to `dsclip.fit`: a sequence of pairs or of rows, or a data set of `datasets`.

A `datasets.Dataset` is recognised by its attribute `features`, so that the library need not be installed.
"""

import io
import numbers
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from PIL import Image

from dsclip.data import arrays, images
from dsclip.data.part import NO_SPLIT, Part, Survey
from dsclip.data.read import changes, columns, splits
from dsclip.data.read.settings import ReadSettings
from dsclip.data.read.split_columns import SplitCheck
from dsclip.data.sample import MAX_IMAGE_BYTES, BadSample, Sample, read_file
from dsclip.errors import require
from dsclip.utils.seeds import derive_seed, seeded_host_generators

PROBED_PATHS = 1000
"""How many of an image column's paths are checked for URLs."""
RANDOMNESS_PROBE_SAMPLES = 32
"""How many samples are read twice, to detect a random transform."""
EXAMPLE_ROWS = 8
"""How many of the first rows are read to choose the columns."""


class PythonData(str):
    """A value of --data.train or --data.val that carries a program's samples in `rows`.

    It is a string so that it passes through the config, and that string names the data wherever flags are recorded.
    """

    rows: Any

    @classmethod
    def of(cls, rows: Any, split: str) -> "PythonData":
        """Wraps the samples given as train= or val=, which `split` names. Of a `DatasetDict`, it takes that split."""
        if isinstance(rows, Mapping):
            rows = rows[_split_key(split, list(rows))]
        if hasattr(rows, "iloc"):  # pandas indexes by column or by label
            rows = rows.to_dict("records") if rows.ndim == 2 else rows.tolist()
        is_sequence = hasattr(rows, "__len__") and hasattr(rows, "__getitem__") and not isinstance(rows, str)
        require(is_sequence and len(rows), f"{split}= takes samples with a length and an index, not this {type(rows)}.")
        if hasattr(rows, "features") and not _has_transform(rows):
            rows = _without_image_decoding(rows)
        data = cls(f"Python's {split} data")
        data.rows = rows
        return data

    def require_no_random_transform(self) -> None:
        """Refuses samples that change from one read to the next. Runs of several epochs call this.

        dsclip reads each sample under a fixed seed, so a random transform would make each epoch repeat the first.
        """
        for row in changes.evenly_spaced(len(self.rows), RANDOMNESS_PROBE_SAMPLES):
            readings = []
            for seed in (row, row + 1):
                with seeded_host_generators(seed):
                    readings.append(_comparable(self.rows[row]))
            require(
                readings[0] == readings[1],
                f"Sample {row} of train= changes from one reading to the next, as under a random transform. dsclip "
                "reads each sample under one seed, so every epoch would repeat the first.\n"
                "Return the plain image, and give the transform to dsclip.fit as augment=. For a random caption, "
                "return the list of all of them.",
            )

    def __deepcopy__(self, _: object) -> "PythonData":
        return self  # copying a config must not copy the samples


def _comparable(cell: Any) -> Any:
    """Returns a sample's images and texts in a form that == can compare."""
    if isinstance(cell, Mapping):
        return list(map(_comparable, cell.values()))
    if isinstance(cell, tuple | list):
        return list(map(_comparable, cell))
    if isinstance(cell, Image.Image) or arrays.is_array(cell):
        with suppress(BadSample):
            return _image_bytes(cell)
    return cell if isinstance(cell, str | bytes | os.PathLike) else None


def _has_transform(rows: Any) -> bool:
    """Returns whether `rows` is a `datasets.Dataset` with a transform, which expects decoded images and whole rows."""
    return hasattr(rows, "features") and getattr(rows, "format", {}).get("type") == "custom"


def _split_key(split: str, keys: list[Any]) -> Any:
    """Returns the one key of a `DatasetDict` that names the split for train= or val=. Raises `UserError` otherwise."""
    names = {key: str(key) for key in keys}
    ambiguous_names = splits.ambiguous_files(names.values(), stated_splits=set()) if len(keys) > 1 else []
    preferred_splits = splits.HELD_OUT if split == "val" else ["train"]
    for wanted_split in preferred_splits:
        exact_matches = [key for key, name in names.items() if splits.from_word(name) == wanted_split]
        matches = exact_matches or [key for key, name in names.items() if splits.from_file_name(name) == wanted_split]
        if len(matches) == 1 and names[matches[0]] not in ambiguous_names:
            return matches[0]
        if matches:
            break
    # A lone key of any name serves, except that held-out data is not trained on.
    only_key_serves = len(keys) == 1 and (split == "val" or not splits.suggests_held_out(names[keys[0]]))
    require(
        only_key_serves,
        f"The data for {split}= has the keys {', '.join(list(names.values())[:10])}, and no one split for it among "
        f"them. Give the split that you mean, as in {split}=data[KEY].",
    )
    return keys[0]


def _without_image_decoding(rows: Any) -> Any:
    """Returns a `datasets.Dataset` whose rows hold their images still encoded, so that only dsclip decodes them."""
    if rows.format["type"] not in (None, "numpy", "torch"):  # the others give tables
        rows = rows.with_format(None, columns=rows.format["columns"])
    for name, feature in rows.features.items():
        if type(feature).__name__ == "Image":
            _bytes_column, path_column = rows.data.column(name).flatten()[:2]
            paths = path_column.drop_null()[:PROBED_PATHS].to_pylist()
            if not any("://" in path for path in paths):  # only the library can open zip://a.jpg::photos.zip
                rows = rows.cast_column(name, type(feature)(decode=False))
    return rows


def _image_bytes(image: Any) -> bytes:
    """Returns an image file's bytes for a path, bytes, a Pillow image or an array. Raises `BadSample` otherwise."""
    if isinstance(image, str | os.PathLike):
        if "://" in os.fspath(image):
            raise BadSample(f"the image is a URL; {columns.URL_ADVICE}")
        return read_file(os.fspath(image), MAX_IMAGE_BYTES, "image")
    if isinstance(image, bytes):
        return image
    pillow_image = arrays.as_image(image) if arrays.is_array(image) else image
    if not isinstance(pillow_image, Image.Image):
        raise BadSample("the image is not a path, bytes, a Pillow image or an array of height x width x RGB")
    return _as_tiff(pillow_image)


def _as_tiff(image: Image.Image) -> bytes:
    """Returns the upright pixels as an uncompressed TIFF, which costs only a copy.

    The EXIF data is left out, since a TIFF would take its tags for the file's own.
    """
    image, file = images.upright(image), io.BytesIO()
    if image.has_transparency_data and image.mode not in ("RGBA", "LA") and not images.is_deep(image):
        image = image.convert("RGBA")  # a TIFF has no transparent colour
    try:
        image.save(file, "TIFF", compression="raw")
    except OSError:
        raise BadSample(f"the image has the mode {image.mode}; convert it to RGB") from None
    return file.getvalue()


def _to_python(cell: Any) -> Any:
    """Returns a cell with numpy's or torch's scalars and vectors as Python's values. An image stays an array."""
    if isinstance(cell, dict):
        return {name: _to_python(value) for name, value in cell.items()}
    if isinstance(cell, np.generic) or (arrays.is_array(cell) and cell.ndim < 2):
        return cell.tolist()
    return cell


def _as_example(cell: Any) -> Any:
    """Returns a cell as `columns.choose` expects it, which recognises an image by its being bytes."""
    if arrays.is_array(cell):
        return b"image" if cell.ndim > 1 else None
    return b"image" if isinstance(cell, Image.Image) else cell


class PythonRows(Part):
    """Reads a program's samples as the rows of a table. Like a shard or a folder, it is one `Part` of a data set."""

    kind = "python"

    def __init__(self, data: PythonData, settings: ReadSettings) -> None:
        self.name, self.settings, self._rows = str(data), settings, data.rows
        first_row = self._fetch_row(0)
        is_pair = isinstance(first_row, tuple | list) and len(first_row) == 2
        require(is_pair or isinstance(first_row, Mapping), f"A sample of {data} must be (image, caption), or a dict.")
        if not is_pair:
            self._column_names = list(first_row)
        elif settings.labelled or isinstance(_to_python(first_row[1]), numbers.Integral):  # (image, class number)
            self._column_names = ["image", settings.label_field or "label"]
        else:
            self._column_names = ["image", "caption"]
        require(all(isinstance(name, str) for name in self._column_names), f"The columns of {data} must have names.")
        examples = [list(map(_as_example, self._cells(row))) for row in range(min(len(self._rows), EXAMPLE_ROWS))]
        self._columns = columns.choose(self._column_names, examples, self.name, settings)

    def _fetch_row(self, row: int) -> Any:
        with seeded_host_generators(row):  # so that a random transform gives the same sample each time
            return self._rows[row]

    def _cells(self, row: int) -> list[Any]:
        """Returns a row's cells in the order of the columns."""
        cells = self._fetch_row(row)
        if isinstance(cells, Mapping):
            cells = map(cells.get, self._column_names)
        return list(map(_to_python, cells))

    def _column_cells(self, position: int) -> Iterable[Any]:
        """Returns one column's cells, without reading whole rows where the data set allows that."""
        if hasattr(self._rows, "features") and not _has_transform(self._rows):
            return map(_to_python, self._rows[self._column_names[position]])
        return (self._cells(row)[position] for row in range(len(self._rows)))

    def survey(self) -> Survey:
        count, table_columns = len(self._rows), self._columns
        self.survey_result = survey = Survey({NO_SPLIT: count}, options=table_columns.options or {})
        checksums = [self._checksum(row) for row in changes.evenly_spaced(count, changes.SPOT_CHECKS)]
        survey.content = derive_seed(checksums)  # a hash of them all
        split_column, split_check = table_columns.split_column, SplitCheck(self.name)
        for name, position in split_column.candidates.items():
            for cell in self._column_cells(position):
                split_check.add({name: cell})
        split_check.finish()
        if split_column.position is not None:
            split_cells = self._column_cells(split_column.position)
            self.resplit([split_column.split_of({split_column.position: cell}) for cell in split_cells])
        if self.settings.labelled:
            label_column = table_columns.caption_columns[0]
            labels = {str(label).strip() for label in self._column_cells(label_column)}
            survey.labels = sorted(labels - {"None", ""})  # those two come from empty cells
            # The datasets library has the classes' names in the column's feature, and torchvision in `classes`.
            feature = getattr(self._rows, "features", {}).get(self._column_names[label_column])
            survey.details["class_names"] = list(getattr(feature, "names", None) or getattr(self._rows, "classes", []))
        return survey

    def _checksum(self, row: int) -> int | None:
        """Returns the checksum of a row's sample, or None if it is a bad sample."""
        with suppress(BadSample):
            return self._sample(row).checksum()
        return None

    def _sample(self, row: int) -> Sample:
        parsed_row = self._columns.parse_row(location="", cells=self._cells(row))
        if parsed_row.fault or (parsed_row.left_out and not parsed_row.captions):
            raise BadSample(parsed_row.fault or parsed_row.left_out)
        return Sample(_image_bytes(parsed_row.image), list(parsed_row.captions), negatives=parsed_row.negatives)

    def key(self, index: int) -> str:
        return f"sample {self._row_of(index)}"

    def read(self, index: int) -> Sample:
        return self._sample(self._row_of(index))

    def version(self) -> tuple[object, ...]:
        return super().version(), self.settings.choices()
