"""A table of images and captions.

It is read once, into an SQLite file in the cache, which gives any row by number in little memory.
"""

import errno
import json
import os
import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import numpy as np

from dsclip.data.part import Leftovers, NotData, Survey
from dsclip.data.read import changes, pairing, roots, rows, splits
from dsclip.data.read.cache import Damaged
from dsclip.data.read.columns import URL_ADVICE, Row
from dsclip.data.read.reading import Reading
from dsclip.data.read.split_columns import SplitCheck
from dsclip.data.sample import IMAGE_EXTENSIONS, MAX_IMAGE_BYTES, BadSample, Sample, check_size, read_file
from dsclip.errors import UserError, require
from dsclip.utils.seeds import digest

PROBED_PATHS = 200
# Rows that name the same image file are one sample with several captions. Others have no path, and stay apart.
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
# A bad row keeps its image's path in `image`. Where other rows give that image a caption, it is no sample of its own.
_HAS_GOOD_ROW = "fault IS NOT NULL AND coalesce(image IN (SELECT path FROM samples WHERE path IS NOT NULL), FALSE)"
_WITHOUT_SPARE_ROWS = f"""
    CREATE TABLE kept AS SELECT * FROM samples WHERE NOT ({_HAS_GOOD_ROW}) ORDER BY rowid;
    DROP TABLE samples; ALTER TABLE kept RENAME TO samples;
"""


def _image_path(image: Any) -> str:
    if not isinstance(image, str) or not image.strip() or "\0" in image:
        raise BadSample("the row names no image")
    if "://" in image:
        raise BadSample(f"the image is a URL; {URL_ADVICE}")
    return os.path.normpath(image.strip().replace("\\", "/"))


def _stored(row: Row, holds_images: bool, joins: bool) -> tuple[Any, ...]:
    """A row of the database. Rows that hold equal images are one sample if it `joins` them."""
    try:
        if row.fault:
            raise BadSample(row.fault)
        captions, negatives = (json.dumps(texts)[1:-1] if texts else "" for texts in (row.captions, row.negatives))
        others = json.dumps(row.others) if row.others else ""
        if isinstance(row.image, bytes):
            check_size(len(row.image), MAX_IMAGE_BYTES, "image")
            same = digest(row.image).to_bytes(8, signed=True) if joins else None
            return row.split, row.place, same, captions, None, row.image, negatives, others
        path = _image_path(row.image)
        if holds_images and not joins:  # its rows were counted unread
            return row.split, row.place, None, captions, None, path, negatives, others
        return row.split, row.place, os.fsencode(path), captions, None, None, negatives, others
    except (BadSample, UnicodeError) as fault:
        named = None
        with suppress(BadSample, UnicodeError):
            named = os.fsencode(_image_path(row.image))
        return row.split, row.place, None, None, str(fault), named, None, None


def _connect(path: Path) -> sqlite3.Connection:
    # Without workers, the thread that stages pixels reads too.
    database = sqlite3.connect(f"{path.absolute().as_uri()}?immutable=1", uri=True, check_same_thread=False)
    try:
        pages, page_bytes = (database.execute(f"PRAGMA page_{name}").fetchone()[0] for name in ("count", "size"))
        database.execute("SELECT json FROM survey").fetchone()
        if pages * page_bytes != path.stat().st_size:
            raise sqlite3.DatabaseError("it is cut off")
    except sqlite3.DatabaseError as error:
        database.close()
        raise Damaged(error) from None
    return database


class Table(changes.LooseFiles):
    """Its images are files that its rows name or, in Parquet, may be in the rows themselves."""

    def __init__(self, name: str, reading: Reading, split: str = "") -> None:
        super().__init__(name, reading)
        self.split = split
        self._stamp = changes.stamp(name)
        self._is_parquet = name.lower().endswith(".parquet")
        self._database: sqlite3.Connection | None = None
        self._last_read: tuple[int, Any] = (-1, None)

    @property
    def holds_images(self) -> bool:
        """Whether the images are inside the file. Known after the survey."""
        return bool(self.surveyed.details.get("holds_images"))

    @property
    def kind(self) -> str:  # type: ignore[override]
        return "parquet" if self.holds_images else "table"

    @property
    def roots(self) -> list[str]:
        """The folders that the images' paths start from; none if no image was found. Known after the survey."""
        return self.surveyed.details.get("roots", [])

    @property
    def has_split_folders(self) -> bool:
        """Whether the folders of its images may be all that tells its splits. Known after the survey."""
        by_root = len(self.roots) > 1 and any(map(splits.suggests_held_out, self.roots))
        return self.splits() == {""} and (by_root or "held_out_folders" in self.surveyed.details)

    def survey(self) -> Survey:
        try:
            survey = self._survey_rows()
        except NotData as refusal:
            survey = Survey(refusal=refusal.args)
        survey.size, survey.modified = self._stamp[0], self._stamp[1] / 1e9
        self.surveyed = survey
        count = sum(survey.samples.values())
        if count and not self.holds_images:
            survey.details["roots"] = self._find_roots(count)
            self._record_files(survey, count)
        return survey

    def _survey_rows(self) -> Survey:
        parquet = rows.Parquet(self.name, self.reading) if self._is_parquet else None
        details: dict[str, Any] = {"class_names": parquet.class_names()} if parquet else {}
        if parquet and parquet.holds_images:
            details |= {"holds_images": True, "joins": parquet.repeats_images()}
        self.surveyed = survey = Survey(details=details)
        if parquet and self.holds_images and not details["joins"]:
            survey.samples = dict(Counter(row.split for row in self._kept(parquet.places(), survey)))
            survey.options = parquet.options
        else:
            survey = Survey.from_json(json.loads(self._open().execute("SELECT json FROM survey").fetchone()[0]))
            survey.details |= details
        if self.holds_images:
            with rows.open_file(self.name) as file:
                survey.cached_bytes, survey.content = self._stamp[0], changes.sampled_digest(file)
        return survey

    def _kept(self, all_rows: Iterable[Row], survey: Survey) -> Iterator[Row]:
        """The rows that are samples. The survey gets their labels and columns, and the other rows."""
        labels: set[str] = set()
        check = SplitCheck(self.name)
        for row in all_rows:
            if row.watched:
                check.add(row.watched)
            if row.left_out:
                survey.leftovers.leave_out(1, "row", row.left_out, f"{row.place} in {self.name}")
                continue
            if self.reading.labelled:
                labels.update(row.captions)
            if isinstance(row.image, str) and splits.suggests_held_out(row.image.rpartition("/")[0]):
                survey.details["held_out_folders"] = True
            survey.options = row.options or survey.options
            yield row
        check.finish()
        survey.labels = sorted(labels)

    def _find_roots(self, count: int) -> list[str]:
        given = self.reading.config.image_root
        if given:
            root = os.path.expanduser(given)
            require(os.path.isdir(root), f"--data.image_root {given} is not a folder.")
            return [root]
        records = map(self._record, changes.evenly_spaced(count, PROBED_PATHS))
        paths = (path or path_of_bad_row for _, path, _, _, path_of_bad_row, *_ in records)
        return roots.find(self.name, [os.fsdecode(path) for path in paths if path])

    def _fill(self, database: sqlite3.Connection, scratch: Path) -> Survey:
        survey = Survey()
        joins = self.surveyed.details.get("joins", False)
        if self._is_parquet:
            all_rows = rows.Parquet(self.name, self.reading).rows()
        else:
            all_rows = rows.text_rows(self.name, self.reading, scratch)
        kept = self._kept(all_rows, survey)
        try:
            database.executemany(_INSERT, (_stored(row, self.holds_images, joins) for row in kept))
        except NotData as refusal:  # stored too, so that a large file of another kind is read only once
            return Survey(refusal=refusal.args)
        if not self.holds_images:
            self._drop_spare_rows(database, survey.leftovers)
            with rows.open_file(self.name) as file:
                survey.content = changes.whole_digest(file)
        survey.samples = dict(database.execute("SELECT split, count(*) FROM samples GROUP BY split"))
        return survey

    def _drop_spare_rows(self, database: sqlite3.Connection, leftovers: Leftovers) -> None:
        spare = database.execute(f"SELECT place, fault FROM samples WHERE {_HAS_GOOD_ROW}").fetchall()
        for place, fault in spare:
            reason = f"its image has other captions, but {fault}"
            leftovers.leave_out(1, "row", reason, f"{place} in {self.name}")
        if spare:
            database.executescript(_WITHOUT_SPARE_ROWS)

    def _make_database(self, target: Path) -> None:
        try:
            with closing(sqlite3.connect(target)) as database, database:
                database.executescript(_SCHEMA)
                survey = self._fill(database, target.parent)
                database.execute("INSERT INTO survey VALUES (?)", [json.dumps(survey.as_json())])
        except sqlite3.OperationalError as error:
            is_full = error.sqlite_errorcode == sqlite3.SQLITE_FULL
            raise OSError(errno.ENOSPC if is_full else errno.EIO, str(error)) from error
        self._require_same_file()

    def _connect(self, wait: bool = True) -> sqlite3.Connection:
        reading = self.reading
        identity = (
            os.path.abspath(self.name),
            self._stamp,
            reading.choices(),
            reading.negatives,
            reading.keeps_columns,
        )
        return reading.cache.open(identity, self._make_database, _connect, self.holds_images, wait)

    def prepare(self) -> None:
        if self.holds_images:
            self._connect(wait=False).close()

    def _open(self) -> sqlite3.Connection:
        if self._database is None:
            self._database = self._connect()
        return self._database

    def _require_same_file(self) -> None:
        if changes.stamp(self.name) != self._stamp:
            raise changes.changed(f"The table {self.name}")

    def _splits_of_rows(self) -> np.ndarray:
        if self._row_splits is not None:
            return self._row_splits
        # Without the order, SQLite would answer from its index, which is sorted by the splits.
        in_order = self._open().execute("SELECT split FROM samples ORDER BY rowid")
        return np.fromiter((split for (split,) in in_order), "U5")

    def _record(self, row: int) -> Any:
        """The place, path, captions, fault, image, negatives and other cells of a row."""
        if self._last_read[0] != row:
            query = "SELECT place, path, captions, fault, image, negatives, others FROM samples WHERE rowid = ?"
            try:
                self._last_read = (row, self._open().execute(query, (row + 1,)).fetchone())
            except sqlite3.DatabaseError as error:
                raise UserError(
                    f"The cache's copy of {self.name} is damaged ({error}). Empty {self.reading.cache.folder}."
                ) from None
        require(self._last_read[1], f"{self.name} has fewer samples than when it was counted.")
        return self._last_read[1]

    def _located(self, path: bytes | str) -> str:
        places = [roots.within(root, os.fsdecode(path)) for root in self.roots or [os.path.dirname(self.name)]]
        is_certain = len(places) == 1 and pairing.extension(places[0]) in IMAGE_EXTENSIONS
        return places[0] if is_certain else next(filter(None, map(roots.existing, places)), places[0])

    def _files(self, row: int) -> list[str]:
        path = self._record(row)[1]
        return [self._located(path)] if path else []

    def image_files(self) -> Iterator[tuple[str, str]]:
        """For each row of any split: the absolute path of its image file, or the empty string, and its own split."""
        if not self.holds_images:
            with closing(self._connect()) as database:
                for path, split in database.execute("SELECT coalesce(path, image), split FROM samples ORDER BY rowid"):
                    yield os.path.abspath(self._located(path)) if path else "", split

    def key(self, index: int) -> str:
        place, path, *_ = self._record(self._row_of(index))
        return path.decode(errors="replace") if path and not self.holds_images else place

    def _read_row(self, row: int) -> Sample:
        _, path, captions, fault, image, *lists = self._record(row)
        if fault:
            raise BadSample(fault)
        if not isinstance(image, bytes):
            image = read_file(self._located(path or image), MAX_IMAGE_BYTES, "image")
        negatives, others = (json.loads(f"[{entries}]") if entries else () for entries in lists)
        return Sample(image, json.loads(f"[{captions}]"), negatives=negatives, columns=others)

    def read(self, index: int) -> Sample:
        if not self.reading.config.accept_changes:
            self._require_same_file()
        row = self._row_of(index)
        return self._read_row(row) if self.holds_images else self._read_watched(row)

    def close(self) -> None:
        super().close()
        if self._database:
            self._database.close()
        self._database = None
        self._last_read = (-1, None)
