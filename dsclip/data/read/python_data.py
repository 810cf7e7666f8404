"""Samples that a program hands to `dsclip.fit`: a sequence of pairs or of rows, or a data set of `datasets`."""

import io
import numbers
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from PIL import Image

from dsclip.data import arrays, images
from dsclip.data.part import Part, Survey
from dsclip.data.read import changes, columns, splits
from dsclip.data.read.reading import Reading
from dsclip.data.read.split_columns import SplitCheck
from dsclip.data.sample import MAX_IMAGE_BYTES, BadSample, Sample, read_file
from dsclip.errors import require
from dsclip.utils.seeds import derive_seed, seeded_everywhere

PROBED_PATHS, PROBED_FOR_RANDOMNESS = 1000, 32


class PythonData(str):
    """The value of --data.train or --data.val that stands for them. It is their name wherever flags are recorded."""

    rows: Any

    @classmethod
    def of(cls, rows: Any, split: str) -> "PythonData":
        """Of a `DatasetDict`, it takes the split for training or for validation."""
        if isinstance(rows, Mapping):
            rows = rows[_key_for(split, list(rows))]
        if hasattr(rows, "iloc"):  # pandas indexes by column or by label
            rows = rows.to_dict("records") if rows.ndim == 2 else rows.tolist()
        is_sequence = hasattr(rows, "__len__") and hasattr(rows, "__getitem__") and not isinstance(rows, str)
        require(is_sequence and len(rows), f"{split}= takes samples with a length and an index, not this {type(rows)}.")
        if hasattr(rows, "features") and not _has_transform(rows):
            rows = _undecoded(rows)
        named = cls(f"Python's {split} data")
        named.rows = rows
        return named

    def require_no_random_transform(self) -> None:
        """For a run of several epochs. A sample is read under one seed, so each epoch would repeat the first."""
        for row in changes.evenly_spaced(len(self.rows), PROBED_FOR_RANDOMNESS):
            readings = []
            for seed in (row, row + 1):
                with seeded_everywhere(seed):
                    readings.append(_comparable(self.rows[row]))
            require(
                readings[0] == readings[1],
                f"Sample {row} of train= changes from one reading to the next, as under a random transform. dsclip "
                "reads each sample under one seed, so every epoch would repeat the first.\n"
                "Return the plain image, and give the transform to dsclip.fit as augment=. For a random caption, "
                "return the list of all of them.",
            )

    def __deepcopy__(self, _: object) -> "PythonData":
        return self


def _comparable(cell: Any) -> Any:
    """A sample's images and texts in a form that == compares."""
    if isinstance(cell, Mapping):
        return list(map(_comparable, cell.values()))
    if isinstance(cell, tuple | list):
        return list(map(_comparable, cell))
    if isinstance(cell, Image.Image) or arrays.is_array(cell):
        with suppress(BadSample):
            return _encoded(cell)
    return cell if isinstance(cell, str | bytes | os.PathLike) else None


def _has_transform(rows: Any) -> bool:
    """Whether a data set of `datasets` has one, which expects decoded images and whole rows."""
    return hasattr(rows, "features") and getattr(rows, "format", {}).get("type") == "custom"


def _key_for(split: str, keys: list[Any]) -> Any:
    """The one key of a `DatasetDict` that names the split for train= or val=."""
    names = {key: str(key) for key in keys}
    doubtful = splits.unconfirmed(names.values(), set()) if len(keys) > 1 else []
    for wanted in splits.HELD_OUT if split == "val" else ["train"]:
        exact = [key for key, name in names.items() if splits.named_by_word(name) == wanted]
        found = exact or [key for key, name in names.items() if splits.named_by_file(name) == wanted]
        if len(found) == 1 and names[found[0]] not in doubtful:
            return found[0]
        if found:
            break
    is_alone = len(keys) == 1 and (split == "val" or not splits.suggests_held_out(names[keys[0]]))
    require(
        is_alone,
        f"The data for {split}= has the keys {', '.join(list(names.values())[:10])}, and no one split for it among "
        f"them. Give the split that you mean, as in {split}=data[KEY].",
    )
    return keys[0]


def _undecoded(rows: Any) -> Any:
    """A data set of `datasets` that gives rows, with its images as they are stored. The loader decodes them once."""
    if rows.format["type"] not in (None, "numpy", "torch"):  # the others give tables
        rows = rows.with_format(None, columns=rows.format["columns"])
    for name, feature in rows.features.items():
        if type(feature).__name__ == "Image":
            paths = rows.data.column(name).flatten()[1].drop_null()[:PROBED_PATHS].to_pylist()
            if not any("://" in path for path in paths):  # only the library can open zip://a.jpg::photos.zip
                rows = rows.cast_column(name, type(feature)(decode=False))
    return rows


def _encoded(image: Any) -> bytes:
    if isinstance(image, str | os.PathLike):
        if "://" in os.fspath(image):
            raise BadSample(f"the image is a URL; {columns.URL_ADVICE}")
        return read_file(os.fspath(image), MAX_IMAGE_BYTES, "image")
    if isinstance(image, bytes):
        return image
    picture = arrays.as_image(image) if arrays.is_array(image) else image
    if not isinstance(picture, Image.Image):
        raise BadSample("the image is not a path, bytes, a Pillow image or an array of height x width x RGB")
    return _as_tiff(picture)


def _as_tiff(image: Image.Image) -> bytes:
    """The upright pixels, uncompressed, which costs only a copy. EXIF stays out: its tags would be the file's own."""
    image, file = images.upright(image), io.BytesIO()
    if image.has_transparency_data and image.mode not in ("RGBA", "LA") and not images.is_deep(image):
        image = image.convert("RGBA")  # a TIFF has no transparent colour
    try:
        image.save(file, "TIFF", compression="raw")
    except OSError:
        raise BadSample(f"the image has the mode {image.mode}; convert it to RGB") from None
    return file.getvalue()


def _plain(cell: Any) -> Any:
    """Python's own number, text or list in place of numpy's or torch's. An image stays an array."""
    if isinstance(cell, dict):
        return {name: _plain(value) for name, value in cell.items()}
    if isinstance(cell, np.generic) or (arrays.is_array(cell) and cell.ndim < 2):
        return cell.tolist()
    return cell


def _as_example(cell: Any) -> Any:
    """Columns are chosen as a table's are, where an image is bytes."""
    if arrays.is_array(cell):
        return b"image" if cell.ndim > 1 else None
    return b"image" if isinstance(cell, Image.Image) else cell


class PythonRows(Part):
    kind = "python"

    def __init__(self, data: PythonData, reading: Reading) -> None:
        self.name, self.reading, self._rows = str(data), reading, data.rows
        first = self._row(0)
        is_pair = isinstance(first, tuple | list) and len(first) == 2
        require(is_pair or isinstance(first, Mapping), f"A sample of {data} must be (image, caption), or a dict.")
        is_label = is_pair and (reading.labelled or isinstance(_plain(first[1]), numbers.Integral))
        self._names = ["image", (reading.label_field or "label") if is_label else "caption"] if is_pair else list(first)
        require(all(isinstance(name, str) for name in self._names), f"The columns of {data} must have names.")
        examples = [list(map(_as_example, self._cells(row))) for row in range(min(len(self._rows), 8))]
        self._columns = columns.choose(self._names, examples, self.name, reading)

    def _row(self, row: int) -> Any:
        with seeded_everywhere(row):  # so that a random transform gives the same sample each time
            return self._rows[row]

    def _cells(self, row: int) -> list[Any]:
        cells = self._row(row)
        return list(map(_plain, map(cells.get, self._names) if isinstance(cells, Mapping) else cells))

    def _column(self, position: int) -> Iterable[Any]:
        if hasattr(self._rows, "features") and not _has_transform(self._rows):
            return map(_plain, self._rows[self._names[position]])
        return (self._cells(row)[position] for row in range(len(self._rows)))

    def survey(self) -> Survey:
        count, chosen = len(self._rows), self._columns
        self.surveyed = survey = Survey({"": count}, options=chosen.options or {})
        survey.content = derive_seed(list(map(self._checksum, changes.evenly_spaced(count, changes.SPOT_CHECKS))))
        check = SplitCheck(self.name)
        for name, position in chosen.split.watched.items():
            for cell in self._column(position):
                check.add({name: cell})
        check.finish()
        if (stated := chosen.split.position) is not None:
            self.resplit([chosen.split.split_of({stated: cell}) for cell in self._column(stated)])
        if self.reading.labelled:
            survey.labels = sorted({str(label).strip() for label in self._column(chosen.captions[0])} - {"None", ""})
            feature = getattr(self._rows, "features", {}).get(self._names[chosen.captions[0]])
            survey.details["class_names"] = list(getattr(feature, "names", None) or getattr(self._rows, "classes", []))
        return survey

    def _checksum(self, row: int) -> int | None:
        with suppress(BadSample):
            return self._sample(row).checksum()
        return None

    def _sample(self, row: int) -> Sample:
        read = self._columns.row("", self._cells(row))
        if read.fault:
            raise BadSample(read.fault)
        return Sample(_encoded(read.image), list(read.captions), negatives=read.negatives)

    def key(self, index: int) -> str:
        return f"sample {self._row_of(index)}"

    def read(self, index: int) -> Sample:
        return self._sample(self._row_of(index))

    def version(self) -> tuple[object, ...]:
        return super().version(), self.reading.choices()
