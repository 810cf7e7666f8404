"""Detects data that has changed: between two starts by digests of its content, and in mid-run by files' times.

A `Part` is a shard, a table or a folder of samples. Its `Survey` holds what was counted in it at the start.
"""

import hashlib
import os
import time
from abc import abstractmethod
from contextlib import suppress
from typing import BinaryIO, NamedTuple

import numpy as np

from dsclip.data.part import Part, Survey
from dsclip.data.read.settings import ReadSettings
from dsclip.data.sample import Sample
from dsclip.errors import UserError
from dsclip.utils.seeds import derive_seed, digest

WHOLE_FILE_BYTES = 2**20
"""`sampled_digest` reads all of a file up to this size."""
SAMPLED_BLOCKS, BLOCK_BYTES = 16, 4096
"""Of a larger file, `sampled_digest` reads this many blocks of this size."""
END_BYTES = 2**14
"""How much of each end `digest_of_ends` reads. It exceeds the 10 KiB of zeros in which a tar archive may end."""
SPOT_CHECKS = 64
"""How many samples have their files' digests recorded at the start."""
READS_PER_SPOT_CHECK = 128
MAX_STAT_SAMPLES = 20_000
"""How many samples have their files' sizes and times recorded at the start."""


def changed_error(subject: str, can_accept: bool = True) -> UserError:
    """Returns the error to raise for data that changed in mid-run.

    `can_accept` says whether --data.accept_changes would let the run continue.
    """
    advice = "Restore it to go on with the same data."
    if can_accept:
        advice += " To go on with the new data, add --data.accept_changes."
    return UserError(f"{subject} changed while the run was reading it.\n{advice}")


def evenly_spaced(count: int, limit: int) -> list[int]:
    """Returns up to `limit` evenly spaced indices of `range(count)`, including the first and the last."""
    return np.linspace(0, count - 1, min(count, limit)).round().astype(int).tolist()


def sampled_digest(file: BinaryIO) -> int:
    """Returns a digest of all of a small file, or of evenly spaced blocks of a large one."""
    size = os.fstat(file.fileno()).st_size
    if size <= WHOLE_FILE_BYTES:
        return digest(os.pread(file.fileno(), size, 0))
    last_offset = size - BLOCK_BYTES
    offsets = evenly_spaced(last_offset + 1, SAMPLED_BLOCKS)
    return digest(b"".join(os.pread(file.fileno(), BLOCK_BYTES, offset) for offset in offsets))


def digest_of_ends(file: BinaryIO) -> int:
    """Returns a digest of a file's start and end. A shard is checked there anyway, so this costs no further seek."""
    size = os.fstat(file.fileno()).st_size
    head = os.pread(file.fileno(), END_BYTES, 0)
    tail = os.pread(file.fileno(), END_BYTES, max(0, size - END_BYTES))
    return digest(head + tail)


def whole_digest(file: BinaryIO) -> int:
    """Returns a digest of every byte of a file."""
    return digest(hashlib.file_digest(file, "blake2b").digest())  # type: ignore[call-overload]


class FileStamp(NamedTuple):
    """What shows cheaply that a file has been rewritten."""

    size: int
    modified_ns: int

    @property
    def modified(self) -> float:
        """The modification time in seconds."""
        return self.modified_ns / 1e9


def file_stamp(path: str) -> FileStamp:
    """Returns a local file's size and modification time. Each rank calls it, since each node may have its own copy."""
    try:
        status = os.stat(path)
    except OSError as error:
        raise UserError(f"{path} can no longer be read: {error.strerror}") from error
    return FileStamp(status.st_size, status.st_mtime_ns)


class LooseFiles(Part):
    """A part whose images are separate files, any of which may be replaced in mid-run.

    A file that was written after the start is detected by its times. Files that were moved into place keep their old
    times, so a few samples are also spot-checked: their digests are taken at the start, and again now and then.
    """

    def __init__(self, name: str, settings: ReadSettings) -> None:
        self.name, self.settings = name, settings
        self._start_time = time.time()
        self._read_count = 0

    def version(self) -> tuple[object, ...]:
        return super().version(), self.settings.choices()

    def close(self) -> None:
        # Round up to the next multiple, so that the next read makes a spot check.
        self._read_count += -self._read_count % READS_PER_SPOT_CHECK

    @abstractmethod
    def _files(self, row: int) -> list[str]:
        """Returns the paths of the files that a row's sample is read from."""

    @abstractmethod
    def _read_row(self, row: int) -> Sample:
        """Reads the sample in a row. Rows are numbered over all splits, unlike the indices that `read` takes."""

    def _digest_of_files(self, row: int) -> int | None:
        """Returns a digest of a sample's files, or None if one is missing."""
        files, digests = self._files(row), []
        with suppress(OSError):
            for path in filter(os.path.isfile, files):
                with open(path, "rb") as file:
                    digests.append(sampled_digest(file))
        if len(digests) < len(files):
            return None
        return derive_seed(digests)  # a hash of them all

    def _add_files_to_survey(self, survey: Survey, row_count: int) -> None:
        """Adds the sizes and times of the samples' files, and the spot checks' digests, to a survey."""
        sizes, newest_ctime = [], 0.0
        for row in evenly_spaced(row_count, MAX_STAT_SAMPLES):
            for path in self._files(row):
                with suppress(OSError):
                    status = os.stat(path)
                    sizes.append(status.st_size)
                    survey.modified = max(survey.modified, status.st_mtime)
                    newest_ctime = max(newest_ctime, status.st_ctime)
        spot_checks = [(row, self._digest_of_files(row)) for row in evenly_spaced(row_count, SPOT_CHECKS)]
        survey.content = derive_seed(survey.content, sizes, spot_checks)  # one hash of all three
        survey.details |= {"spot_checks": spot_checks, "newest_change": newest_ctime}

    def _read_checking_for_changes(self, row: int) -> Sample:
        """Reads a sample. Raises `UserError` if its files, or those of a spot check, have changed since the start."""
        if self.settings.config.accept_changes:
            return self._read_row(row)
        check_number, reads_since_check = divmod(self._read_count, READS_PER_SPOT_CHECK)
        self._read_count += 1
        if not reads_since_check:
            spot_checks = self.survey_result.details["spot_checks"]
            checked_row, expected_digest = spot_checks[check_number % len(spot_checks)]
            if self._digest_of_files(checked_row) not in (expected_digest, None):  # a missing file is only a bad sample
                raise changed_error(" or ".join(self._files(checked_row)))
        try:
            return self._read_row(row)
        finally:
            self._require_unmodified(row)

    def _require_unmodified(self, row: int) -> None:
        """Raises `UserError` if one of a row's files was written after the run started."""
        # The file server's clock may be ahead of ours.
        start_time = max(self._start_time, self.survey_result.details["newest_change"])
        for path in self._files(row):
            with suppress(OSError):
                status = os.stat(path)
                # Both times must be new: a camera may set mtime in the future, and chmod updates ctime.
                if min(status.st_mtime, status.st_ctime) > start_time:
                    raise changed_error(path)
