"""A table of images and captions, or of sentences and their translations.

It is read once, into an SQLite file in the cache, which gives any row by number in little memory.
A table is one `Part` of a data set, and its `Survey` holds what was counted in it at the start.
"""

import errno
import json
import os
import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dsclip.data.part import NO_SPLIT, Leftovers, NotData, Survey
from dsclip.data.read import changes, pairing, roots, rows, splits
from dsclip.data.read.cache import Damaged
from dsclip.data.read.columns import URL_ADVICE
from dsclip.data.read.parquet import Parquet
from dsclip.data.read.row import Row
from dsclip.data.read.settings import ReadSettings
from dsclip.data.read.split_columns import SplitCheck
from dsclip.data.sample import IMAGE_EXTENSIONS, MAX_IMAGE_BYTES, BadSample, Sample, check_size, read_file
from dsclip.errors import UserError, require
from dsclip.utils.seeds import digest

PROBED_PATHS = 200
"""How many of a table's image paths are tried, to find the folder that they start from."""
# `_Record` describes the columns. Rows with the same `path` and split merge into one sample with several captions.
_SCHEMA = """
    PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF;
    CREATE TABLE samples (
        split TEXT, place TEXT, path BLOB, captions TEXT, fault TEXT, image, negatives TEXT, others TEXT,
        UNIQUE (path, split)
    );
    CREATE TABLE survey (json TEXT);
"""
_INSERT = """
    INSERT INTO samples VALUES (?, ?, ?, ?, ?, ?, ?, ?)
    ON CONFLICT (path, split) DO UPDATE SET
        captions = trim(captions || ',' || excluded.captions, ','),
        negatives = trim(negatives || ',' || excluded.negatives, ','),
        others = trim(others || ',' || excluded.others, ',')
"""
# A bad row is redundant if good rows give its image a caption. It is then left out, and not counted as a bad sample.
_IS_REDUNDANT = "fault IS NOT NULL AND coalesce(image IN (SELECT path FROM samples WHERE path IS NOT NULL), FALSE)"
_DROP_REDUNDANT_ROWS = f"""
    CREATE TABLE kept AS SELECT * FROM samples WHERE NOT ({_IS_REDUNDANT}) ORDER BY rowid;
    DROP TABLE samples; ALTER TABLE kept RENAME TO samples;
"""


class _Record(NamedTuple):
    """A row of the database's `samples` table, in the order of its columns."""

    split: str
    location: str
    """Where the row is in the table's file, such as "line 12"."""
    path: bytes | None = None
    """What rows are merged by: the image's path, or a digest of an embedded image. With None, the row stays apart."""
    captions: str | None = None
    """The items of a JSON list without its brackets, so that SQL can append to it."""
    fault: str | None = None
    """Why the row is a bad sample, if it is."""
    image: Any = None
    """An embedded image's bytes; or the image's path, in a bad row or one that must stay apart."""
    negatives: str | None = None
    other_cells: str | None = None
    """This and `negatives` are stored as `captions` is."""


def _image_path(image: Any) -> str:
    """Returns a cell as a normalised path. Raises `BadSample` if it names no local file."""
    if not isinstance(image, str) or not image.strip() or "\0" in image:
        raise BadSample("the row names no image")
    if "://" in image:
        raise BadSample(f"the image is a URL; {URL_ADVICE}")
    return os.path.normpath(image.strip().replace("\\", "/"))


def _to_record(row: Row, holds_images: bool, merges_images: bool) -> _Record:
    """Returns the database's record for a table's row.

    `holds_images` says whether the table embeds its images, and `merges_images` whether rows that embed equal images
    are one sample.
    """
    try:
        if row.fault:
            raise BadSample(row.fault)
        if isinstance(row.image, bytes):
            check_size(len(row.image), MAX_IMAGE_BYTES, "image")
            path = digest(row.image).to_bytes(8, signed=True) if merges_images else None
            image: bytes | str | None = row.image
        elif holds_images and not merges_images:  # the rows were counted without their images, so none may merge
            path, image = None, _image_path(row.image)
        else:
            path, image = os.fsencode(_image_path(row.image)), None
    except (BadSample, UnicodeError) as fault:
        image_path = None
        with suppress(BadSample, UnicodeError):
            image_path = os.fsencode(_image_path(row.image))
        return _Record(row.split, row.location, fault=str(fault), image=image_path)
    return _Record(
        row.split,
        row.location,
        path=path,
        captions=_join_items(row.captions),
        image=image,
        negatives=_join_items(row.negatives),
        other_cells=json.dumps(row.other_cells) if row.other_cells else "",
    )


def _join_items(texts: Sequence[str]) -> str:
    """Returns the texts as a JSON list without its brackets."""
    return json.dumps(texts)[1:-1] if texts else ""


def _parse_items(items: str | None) -> list[Any]:
    """Returns the list whose JSON, without its brackets, is `items`."""
    return json.loads(f"[{items}]") if items else []


def _open_database(path: Path) -> sqlite3.Connection:
    """Opens a cached database for reading. Raises `Damaged` if it is truncated or corrupt."""
    # Without loader workers, samples are also read from the thread that copies images to the GPU.
    database = sqlite3.connect(f"{path.absolute().as_uri()}?immutable=1", uri=True, check_same_thread=False)
    try:
        (page_count,) = database.execute("PRAGMA page_count").fetchone()
        (page_bytes,) = database.execute("PRAGMA page_size").fetchone()
        database.execute("SELECT json FROM survey").fetchone()  # raises if the table is missing or corrupt
        if page_count * page_bytes != path.stat().st_size:
            raise sqlite3.DatabaseError("it is cut off")
    except sqlite3.DatabaseError as error:
        database.close()
        raise Damaged(error) from None
    return database


class Table(changes.LooseFiles):
    """A part whose images are files that its rows name or, in Parquet, may be embedded in the rows."""

    def __init__(self, name: str, settings: ReadSettings, split: str = NO_SPLIT) -> None:
        super().__init__(name, settings)
        self.split = split
        self._stamp = changes.file_stamp(name)
        """The file's size and modification time at the start."""
        self._is_parquet = name.lower().endswith(".parquet")
        self._database: sqlite3.Connection | None = None
        self._last_read: tuple[int, _Record] | None = None
        """The row that was last asked for, and its record."""

    @property
    def holds_images(self) -> bool:
        """Whether the images, or the source sentences in their place, are inside the file. Known after the survey."""
        return bool(self.survey_result.details.get("holds_images"))

    @property
    def kind(self) -> str:  # type: ignore[override]
        if self.settings.reads_sentences:
            return "sentences"
        return "parquet" if self.holds_images else "table"

    @property
    def roots(self) -> list[str]:
        """The folders that the images' paths start from; none if no image was found. Known after the survey."""
        return self.survey_result.details.get("roots", [])

    @property
    def has_split_folders(self) -> bool:
        """Whether its rows name no split, but its images lie in folders such as val/. Known after the survey."""
        roots_name_splits = len(self.roots) > 1 and any(map(splits.suggests_held_out, self.roots))
        paths_name_splits = "held_out_folders" in self.survey_result.details
        return self.splits() == {NO_SPLIT} and (roots_name_splits or paths_name_splits)

    def survey(self) -> Survey:
        try:
            survey = self._survey_rows()
        except NotData as refusal:
            survey = Survey(refusal=refusal.args)
        survey.size, survey.modified = self._stamp.size, self._stamp.modified
        self.survey_result = survey
        count = sum(survey.samples.values())
        if count and not self.holds_images:
            survey.details["roots"] = self._find_roots(count)
            self._add_files_to_survey(survey, count)
        return survey

    def _survey_rows(self) -> Survey:
        """Counts the rows. A Parquet file whose rows are each one sample is counted without building the database."""
        parquet = Parquet(self.name, self.settings) if self._is_parquet else None
        survey = Survey()
        details = survey.details
        if parquet:
            details["class_names"] = parquet.class_names()
        # "joins" says whether rows with equal images, or equal source sentences, are merged into one sample.
        if self.settings.reads_sentences:
            details["holds_images"] = details["joins"] = True
        elif parquet and parquet.holds_images:
            details["holds_images"] = True
            details["joins"] = parquet.repeats_images()
        self.survey_result = survey
        if parquet and self.holds_images and not details["joins"]:
            sample_rows = self._filter_and_survey_rows(parquet.rows_without_images(), survey)
            survey.samples = dict(Counter(row.split for row in sample_rows))
            survey.options = parquet.options
        else:
            (survey_json,) = self._shared_connection().execute("SELECT json FROM survey").fetchone()
            survey = Survey.from_json(json.loads(survey_json))
            survey.details.update(details)
        if self.kind == "parquet":
            with rows.open_file(self.name) as file:
                survey.cached_bytes, survey.content = self._stamp.size, changes.sampled_digest(file)
        return survey

    def _filter_and_survey_rows(self, all_rows: Iterable[Row], survey: Survey) -> Iterator[Row]:
        """Yields the rows that are samples, and notes in `survey` their labels, their columns and the rows left out."""
        labels: set[str] = set()
        split_check = SplitCheck(self.name)
        for row in all_rows:
            if row.split_candidates:
                split_check.add(row.split_candidates)
            if row.left_out:
                survey.leftovers.leave_out(1, "row", row.left_out, f"{row.location} in {self.name}")
                continue
            if self.settings.labelled:
                labels.update(row.captions)
            if isinstance(row.image, str) and splits.suggests_held_out(row.image.rpartition("/")[0]):
                survey.details["held_out_folders"] = True
            survey.options = row.options or survey.options
            yield row
        split_check.finish()
        survey.labels = sorted(labels)

    def _find_roots(self, count: int) -> list[str]:
        """Returns the folders that the images' paths start from: --data.image_root, or those found near the table."""
        image_root = self.settings.config.image_root
        if image_root:
            root = os.path.expanduser(image_root)
            require(os.path.isdir(root), f"--data.image_root {image_root} is not a folder.")
            return [root]
        records = map(self._read_record, changes.evenly_spaced(count, PROBED_PATHS))
        paths = (record.path or record.image for record in records)  # a bad row has its path in `image`
        return roots.find(self.name, [os.fsdecode(path) for path in paths if path])

    def _fill_database(self, database: sqlite3.Connection, scratch_folder: Path) -> Survey:
        """Reads the table into an empty database, and returns its survey. Temporary files go into `scratch_folder`."""
        survey = Survey()
        merges_images = self.survey_result.details.get("joins", False)
        if self._is_parquet:
            all_rows = Parquet(self.name, self.settings).rows()
        else:
            all_rows = rows.text_rows(self.name, self.settings, scratch_folder)
        sample_rows = self._filter_and_survey_rows(all_rows, survey)
        try:
            database.executemany(_INSERT, (_to_record(row, self.holds_images, merges_images) for row in sample_rows))
        except NotData as refusal:  # stored too, so that a large file of another kind is read only once
            return Survey(refusal=refusal.args)
        if not self.holds_images:
            self._drop_redundant_rows(database, survey.leftovers)
        if self.kind != "parquet":
            with rows.open_file(self.name) as file:
                survey.content = changes.whole_digest(file)
        survey.samples = dict(database.execute("SELECT split, count(*) FROM samples GROUP BY split"))
        return survey

    def _drop_redundant_rows(self, database: sqlite3.Connection, leftovers: Leftovers) -> None:
        """Removes the bad rows whose images also have good rows, and counts them as left out."""
        redundant_rows = database.execute(f"SELECT place, fault FROM samples WHERE {_IS_REDUNDANT}").fetchall()
        for location, fault in redundant_rows:
            reason = f"its image has other captions, but {fault}"
            leftovers.leave_out(1, "row", reason, f"{location} in {self.name}")
        if redundant_rows:
            database.executescript(_DROP_REDUNDANT_ROWS)

    def _make_database(self, target: Path) -> None:
        """Writes the table's database, with its survey, to `target`."""
        try:
            with closing(sqlite3.connect(target)) as database, database:
                database.executescript(_SCHEMA)
                survey = self._fill_database(database, target.parent)
                database.execute("INSERT INTO survey VALUES (?)", [json.dumps(survey.as_json())])
        except sqlite3.OperationalError as error:
            is_full = error.sqlite_errorcode == sqlite3.SQLITE_FULL
            raise OSError(errno.ENOSPC if is_full else errno.EIO, str(error)) from error
        self._require_same_file()

    def _connect(self, wait: bool = True) -> sqlite3.Connection:
        """Returns a new connection to the table's database in the cache, which is built first if necessary."""
        settings = self.settings
        cache_key = (
            os.path.abspath(self.name),
            self._stamp,
            settings.choices(),
            settings.negatives_field,
            settings.keeps_columns,
        )
        is_large = self.kind == "parquet"  # the database then holds the images
        return settings.cache.open(cache_key, self._make_database, _open_database, evictable=is_large, wait=wait)

    def prepare(self) -> None:
        if self.kind == "parquet":
            self._connect(wait=False).close()

    def _shared_connection(self) -> sqlite3.Connection:
        """Returns the connection that reads share, until `close`."""
        if self._database is None:
            self._database = self._connect()
        return self._database

    def _require_same_file(self) -> None:
        if changes.file_stamp(self.name) != self._stamp:
            raise changes.changed_error(f"The table {self.name}")

    def _splits_of_rows(self) -> np.ndarray:
        if self._row_splits is not None:
            return self._row_splits
        # Without the order, SQLite would answer from its index, which is sorted by the splits.
        splits_in_order = self._shared_connection().execute("SELECT split FROM samples ORDER BY rowid")
        return np.fromiter((split for (split,) in splits_in_order), f"U{splits.MAX_NAME_LENGTH}")

    def _read_record(self, row: int) -> _Record:
        """Returns a row's record. The last one is remembered, since reading a sample asks for it several times."""
        if self._last_read is not None:
            last_row, last_record = self._last_read
            if last_row == row:
                return last_record
        rowid = row + 1  # SQLite counts from 1
        try:
            values = self._shared_connection().execute("SELECT * FROM samples WHERE rowid = ?", (rowid,)).fetchone()
        except sqlite3.DatabaseError as error:
            message = f"The cache's copy of {self.name} is damaged ({error}). Empty {self.settings.cache.folder}."
            raise UserError(message) from None
        require(values, f"{self.name} has fewer samples than when it was counted.")
        record = _Record._make(values)
        self._last_read = (row, record)
        return record

    def _image_file(self, path: bytes | str) -> str:
        """Returns the file that a row's path names: the first that exists under a root, or else the first guess."""
        image_roots = self.roots or [os.path.dirname(self.name)]
        candidates = [roots.resolve_path(root, os.fsdecode(path)) for root in image_roots]
        if len(candidates) == 1 and pairing.extension(candidates[0]) in IMAGE_EXTENSIONS:
            return candidates[0]  # there is no choice to make, so the disk is not asked
        return next(filter(None, map(roots.existing_image, candidates)), candidates[0])

    def _files(self, row: int) -> list[str]:
        path = self._read_record(row).path
        return [self._image_file(path)] if path else []

    def image_files(self) -> Iterator[tuple[str, str]]:
        """Yields (the image's absolute path, the split) for every row. The path is empty if the row names no image."""
        if not self.holds_images:
            with closing(self._connect()) as database:
                for path, split in database.execute("SELECT coalesce(path, image), split FROM samples ORDER BY rowid"):
                    yield os.path.abspath(self._image_file(path)) if path else "", split

    def key(self, index: int) -> str:
        record = self._read_record(self._row_of(index))
        return record.path.decode(errors="replace") if record.path and not self.holds_images else record.location

    def _read_row(self, row: int) -> Sample:
        record = self._read_record(row)
        if record.fault:
            raise BadSample(record.fault)
        image = record.image
        if not isinstance(image, bytes):
            image = read_file(self._image_file(record.path or image), MAX_IMAGE_BYTES, "image")
        return Sample(
            image,
            _parse_items(record.captions),
            negatives=_parse_items(record.negatives) or (),
            columns=_parse_items(record.other_cells) or (),
        )

    def read(self, index: int) -> Sample:
        if not self.settings.config.accept_changes:
            self._require_same_file()
        row = self._row_of(index)
        return self._read_row(row) if self.holds_images else self._read_checking_for_changes(row)

    def close(self) -> None:
        super().close()
        if self._database:
            self._database.close()
        self._database = None
        self._last_read = None
