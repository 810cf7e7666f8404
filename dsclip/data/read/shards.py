"""A WebDataset shard, local or remote, plain or gzipped.

A shard is one `Part` of a data set, and its `Survey` holds what was counted in it at the start. Its index gives the
offset of each sample's members. A count file, such as sizes.json, states how many samples it has.
"""

import os
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from dsclip.data.part import NO_SPLIT, Part, Survey
from dsclip.data.read import caption_files, changes, pairing, remote, splits, tarindex
from dsclip.data.read.cache import Damaged
from dsclip.data.read.settings import ReadSettings
from dsclip.data.sample import MAX_IMAGE_BYTES, MAX_TEXT_BYTES, BadSample, Sample, check_size
from dsclip.errors import UserError
from dsclip.utils.keys import stable_hash
from dsclip.utils.redaction import PIPE, is_remote, public_name
from dsclip.utils.seeds import derive_seed

SHARD_ENDINGS = (".tar", ".tgz", ".tar.gz")
_BUFFER_BYTES = 2**16


class Shard(Part):
    """A part whose samples are read at their offsets in a plain local tar: the shard, or its copy in the cache."""

    kind = "shard"

    def __init__(self, address: str, settings: ReadSettings, split: str = NO_SPLIT) -> None:
        self._address = address
        self.name = public_name(address)  # with any credential hidden
        self.settings, self.split = settings, split
        self.is_remote = is_remote(address)
        self._stamp = None if self.is_remote else changes.file_stamp(address)
        """A local shard's size and modification time at the start."""
        self._caption_lines_mode = settings.caption_lines(address)
        self._file: BinaryIO | None = None
        self._index_rows: np.ndarray | None = None
        """While the shard is open, the index's rows for the splits that are read."""
        # Every attribute is set here, so that Python shares one table of attribute names among a million shards.
        self.trusts_count_file = True
        """Whether to take the count in a count file on trust, and index the shard only when it is first read."""
        self.was_miscounted = False
        """Whether an earlier run found more samples in the shard than its count file gives."""
        self.has_split_folders = False
        """Whether folders inside the archive, such as train/ and val/, are splits."""
        self.is_spot_checked = True
        """Whether to look closely for changes at the start. In a large set, only some shards are."""
        self.count, self.survey_result, self._selected_splits = 0, Part.survey_result, None

    @property
    def address(self) -> str:
        return self._address

    def declared_count(self) -> int | None:
        """Returns the number of samples that a count file, such as sizes.json, gives for this shard."""
        return self.settings.declared_count(self.address)

    def survey(self) -> Survey:
        self.survey_result = survey = self._survey_file()
        declared_count = self.declared_count()
        # A count of 0 is never trusted: the shard would not be opened, so a wrong count would go unnoticed.
        needs_index = not declared_count or not self.trusts_count_file or self.was_miscounted
        survey.details["declared"] = declared_count
        survey.details["indexed"] = needs_index
        if not needs_index:
            survey.samples = {NO_SPLIT: int(declared_count or 0)}
            return survey
        index = self._load_index(with_rows=False)
        survey.leftovers, survey.refusal, survey.labels = index.leftovers, index.refusal, index.labels
        if self.was_miscounted:
            survey.details["first_count"] = declared_count
        survey.samples = index.samples if self.has_split_folders else {NO_SPLIT: sum(index.samples.values())}
        is_unsplit = not self.has_split_folders and self.split == NO_SPLIT
        has_held_out_folders = not index.samples.keys().isdisjoint(splits.HELD_OUT)
        if is_unsplit and has_held_out_folders:
            survey.details["held_out_folders"] = True
        if self.name.startswith(PIPE):
            survey.content, survey.cached_bytes = index.content, index.size
        return survey

    def _survey_file(self) -> Survey:
        """Returns what can be learnt without indexing: the size, a digest, and whether it needs a copy in the cache."""
        if self.name.startswith(PIPE):
            if self.is_spot_checked:  # only running the command again shows whether its output has changed
                self.settings.cache.forget(self._copy_key(), evictable=True)
                self.settings.cache.forget(self._index_key(), evictable=False)
            return Survey(details={"copied": True})
        if self.is_remote:
            size, tag = remote.size_and_tag(self.address, self.settings.config.timeout)
            tag_digest = derive_seed(tag)
            return Survey(size=size, content=tag_digest, cached_bytes=size or 0, details={"copied": True, "tag": tag})
        stamp = changes.file_stamp(self.name)
        with self._open_source() as file:
            is_gzipped = tarindex.is_gzipped(file)
            if not is_gzipped:
                tarindex.require_complete(file, self.name)
            content = changes.sampled_digest(file) if self.is_spot_checked else changes.digest_of_ends(file)
        survey = Survey(size=stamp.size, content=content, modified=stamp.modified)
        survey.details["copied"] = is_gzipped
        survey.cached_bytes = stamp.size if is_gzipped else 0  # images hardly compress
        return survey

    def version(self) -> tuple[object, ...]:
        version = (super().version(), self.settings.choices())
        if self.name == self.address:
            return version
        # URLs that differ only in their queries have one public name, and may be different files.
        address_hash = stable_hash(self.address)
        return *version, address_hash

    def miscount_key(self) -> tuple[object, ...]:
        """Returns the key that is marked in the cache once this shard's declared count has turned out too low."""
        location = self.name if self.is_remote else os.path.abspath(self.name)
        return location, self.declared_count()

    def _copy_key(self) -> tuple[object, ...]:
        """Returns the cache key of the shard's copy, which changes when the shard does."""
        if self.name.startswith(PIPE):
            # Nothing tells whether a command's output has changed, so its copy serves one run only.
            return self.address, self.settings.pipe_cache_id
        if self.is_remote:
            return self.address, self.survey_result.size, self.survey_result.details["tag"]
        return os.path.abspath(self.name), self._stamp

    def _index_key(self) -> tuple[object, ...]:
        """Returns the cache key of the shard's index, which also depends on the settings that pair its members."""
        settings = self.settings
        caption_extension = settings.config.caption if settings.config.caption in pairing.TEXT_EXTENSIONS else None
        label_settings = (settings.config.label, settings.config.encoding) if settings.labelled else False
        return "index", self._copy_key(), label_settings, settings.captions_optional, caption_extension

    def _open_source(self) -> BinaryIO:
        try:
            return open(self.name, "rb", buffering=_BUFFER_BYTES)
        except OSError as error:
            raise UserError(f"The shard {self.name} cannot be read: {error.strerror}") from error

    def _open_archive(self, wait: bool = True) -> BinaryIO:
        """Opens the shard as a plain local tar, first fetching or unpacking it into the cache if necessary."""
        if not self.survey_result.details["copied"]:
            return self._open_source()
        # A shard that has been counted was there at the start, so a failure to fetch it now is an outage.
        waiting_since = time.monotonic() if self.count else None
        write_copy = partial(self._write_copy, waiting_since=waiting_since)
        return self.settings.cache.open(self._copy_key(), write_copy, _open_copy, evictable=True, wait=wait)

    def _write_copy(self, target: Path, waiting_since: float | None) -> None:
        """Writes the shard to `target` as a plain tar, downloading and unpacking it as needed."""
        if self.is_remote:
            remote.download(self.address, target, self.settings.config.timeout, waiting_since)
            self._require_same_remote_file(waiting_since)
        with target.open("rb") if self.is_remote else self._open_source() as source:
            if tarindex.is_gzipped(source):
                target.unlink(missing_ok=True)  # a download stays readable through `source`
                with target.open("wb") as copy:
                    tarindex.gunzip(source, copy, self.name)
        with target.open("rb") as plain:
            tarindex.require_complete(plain, self.name)
        self._require_same_local_file()

    def _require_same_remote_file(self, waiting_since: float | None) -> None:
        """Raises `UserError` if the server's file is no longer the one that was counted."""
        if not self.count or self.name.startswith(PIPE):
            return
        config = self.settings.config
        size, tag = remote.size_and_tag(self.address, config.timeout, waiting_since)
        if size != self.survey_result.size:
            raise changes.changed_error(f"The shard {self.name}", can_accept=False)
        if tag != self.survey_result.details["tag"] and not config.accept_changes:
            raise changes.changed_error(f"The shard {self.name}")

    def _require_same_local_file(self) -> None:
        """Raises `UserError` if a local shard has been rewritten since the start."""
        if self._stamp and (stamp := changes.file_stamp(self.name)) != self._stamp:
            same_size = stamp.size == self._stamp.size
            raise changes.changed_error(f"The shard {self.name}", can_accept=same_size)

    def _load_index(self, wait: bool = True, with_rows: bool = True) -> tarindex.Index:
        """Returns the shard's index from the cache, building it first if necessary."""

        def write_index(target: Path) -> None:
            with self._open_archive(wait) as archive:
                index = tarindex.index_archive(archive, self.name, self.settings)
            self._require_same_local_file()
            index.save(target)

        load = partial(tarindex.Index.load, with_rows=with_rows)
        return self.settings.cache.open(self._index_key(), write_index, load, evictable=False, wait=wait)

    def prepare(self) -> None:
        if self.survey_result.details["copied"]:
            self._open_archive(wait=False).close()
        if not self.settings.cache.path(self._index_key(), evictable=False).exists():
            self._load_index(wait=False, with_rows=False)

    def _open(self) -> np.ndarray:
        """Opens the shard for reading, and returns the index's rows for the splits that are read."""
        self._require_same_local_file()
        if self._stamp and self._stamp.size != self.survey_result.size:
            raise UserError(f"The shard {self.name} differs between the nodes. All need the same data.")
        with ExitStack() as close_on_failure:
            archive = close_on_failure.enter_context(self._open_archive())
            index = self._load_index()
            if self.is_remote and changes.sampled_digest(archive) != index.content:
                # It was fetched again after an eviction. The next start must index what there is now.
                self.settings.cache.forget(self._index_key(), evictable=False)
                raise changes.changed_error(f"The shard {self.name}")
            close_on_failure.pop_all()
        rows = index.rows
        if self._selected_splits is not None:
            rows = rows[np.isin(rows["split"].astype(str), list(self._selected_splits))]
        if len(rows) > self.count:
            archive.close()
            self.settings.cache.mark(self.miscount_key())
            raise UserError(
                f"The shard {self.name} holds {len(rows):,} samples, but its count file says {self.count:,}.\n"
                "The same command goes on with the true count, in another order from here on."
            )
        self._file, self._index_rows = archive, rows
        return rows

    def _index_row(self, index: int) -> Any:
        """Returns a sample's row of the index, opening the shard if necessary."""
        rows = self._open() if self._index_rows is None else self._index_rows
        if index >= len(rows):
            raise BadSample("the shard has fewer samples than its count file says", f"{len(rows):,} of {self.count:,}")
        return rows[index]

    def _read_member(self, row: Any, role: str) -> bytes:
        """Returns the bytes of a sample's image, txt, json or cls. Raises `BadSample` if it is missing or too large."""
        offset, size = row[role].tolist()
        if offset == tarindex.ABSENT:
            raise BadSample("it has no image member" if role == "image" else f"it has no .{role} member")
        check_size(size, MAX_IMAGE_BYTES if role == "image" else MAX_TEXT_BYTES, f"{role} member")
        assert self._file
        try:
            return os.pread(self._file.fileno(), size, offset)
        except OSError as error:
            raise UserError(f"The shard {self.name} can no longer be read: {error.strerror}") from error

    def key(self, index: int) -> str:
        try:
            return self._index_row(index)["key"].decode(errors="replace")
        except BadSample:
            return f"sample {index + 1}"

    def read(self, index: int) -> Sample:
        row = self._index_row(index)
        read_role = partial(self._read_member, row)
        # The index holds (offset, size) for each role.
        roles = [role for role in ("txt", "json") if row[role].item(0) != tarindex.ABSENT]
        try:
            image = read_role("image")
            return caption_files.read_sample(image, roles, read_role, self._caption_lines_mode, self.settings)
        finally:
            # Checked after the read, so that bytes read from a new file at the old offsets are never used.
            self._require_same_local_file()

    def text(self, index: int, role: str) -> bytes:
        return self._read_member(self._index_row(index), role)

    def close(self) -> None:
        if self._file:
            self._file.close()
        self._file = self._index_rows = None


def _open_copy(path: Path) -> BinaryIO:
    """Opens a shard's copy in the cache. Raises `Damaged` if it is truncated."""
    copy = path.open("rb", buffering=_BUFFER_BYTES)
    if not tarindex.is_complete(copy):
        copy.close()
        raise Damaged(f"{path} is cut off")
    return copy
