"""A WebDataset shard, local or remote, plain or gzipped."""

import functools
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from dsclip.config import DataConfig
from dsclip.data.sample import (
    MAX_IMAGE_BYTES,
    MAX_TEXT_BYTES,
    BadSample,
    Part,
    Sample,
    as_captions,
    check_size,
    decode_text,
    file_version,
)
from dsclip.data.sources import remote, tarindex
from dsclip.data.sources.cache import Cache
from dsclip.errors import UserError, require

CAPTION_FIELDS = ("caption", "captions", "text", "txt")


def _sidecar(location: str, timeout: float) -> dict[str, Any]:
    """A JSON file beside the shards. It only saves time, so one that makes no sense is passed over."""
    if remote.is_remote(location):
        data = remote.read_if_present(location, timeout)
    else:
        data = Path(location).read_bytes() if Path(location).is_file() else None
    try:
        content = json.loads(data or "{}")
    except ValueError:
        return {}
    return content if isinstance(content, dict) else {}


class Counts:
    """The sample counts that sizes.json and img2dataset's _stats.json declare."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._sizes = functools.cache(lambda location: _sidecar(location, timeout))

    def of(self, shard: str) -> int | None:
        if shard.startswith(remote.PIPE) or "?" in shard:
            return None
        folder, slash, name = shard.rpartition("/")
        count = self._sizes(f"{folder}{slash}sizes.json").get(name)
        if count is None:
            count = _sidecar(f"{folder}{slash}{name.split('.')[0]}_stats.json", self._timeout).get("successes")
        return count if isinstance(count, int) and count >= 0 else None


class Shard(Part):
    def __init__(self, name: str, config: DataConfig, counts: Counts, labelled: bool, scope: str) -> None:
        self.name, self._config, self._counts, self._cache = name, config, counts, Cache(config)
        self._text_roles = ("cls",) if labelled else ("txt", "json")
        self._remote = remote.is_remote(name)
        self._place = name if self._remote else os.path.abspath(name)
        # Nothing tells whether a command's output has changed, so its copy serves one run only.
        self._scope = scope if name.startswith(remote.PIPE) else ""
        self._file: BinaryIO | None = None
        self._index: np.ndarray | None = None

    def needs_download_to_count(self) -> bool:
        return self._remote and self._counts.of(self.name) is None

    def survey(self) -> None:
        if not self._remote:
            self.version = file_version(Path(self.name))
            with open(self.name, "rb") as file:
                if not tarindex.is_gzipped(file):
                    tarindex.check_end(file, self.name)
        elif not self._scope:
            self.version = remote.version(self.name, self._config.timeout)
        declared = self._counts.of(self.name)
        self.count = len(self._load_index()) if declared is None else declared
        self.close()

    def _identity(self) -> tuple[str, ...]:
        return (self._place, self.version, self._scope)

    def _archive(self) -> BinaryIO:
        """The plain archive on a local disk."""
        if self._file is None and not self._remote:
            self._file = open(self.name, "rb", buffering=2**16)  # noqa: SIM115
            if tarindex.is_gzipped(self._file):
                self._file.close()
                self._file = None
        if self._file is None:
            self._file = self._cache.open(self._identity(), self._copy, lambda path: path.open("rb"), bulky=True)
        return self._file

    def _copy(self, target: Path) -> None:
        if self._remote:
            remote.download(self.name, target, self._config.timeout)
        with open(target if self._remote else self.name, "rb") as source:
            if tarindex.is_gzipped(source):
                target.unlink(missing_ok=True)  # a download stays readable through `source`
                with target.open("wb") as copy:
                    tarindex.gunzip(source, copy, self.name)
        with target.open("rb") as plain:
            tarindex.check_end(plain, self.name)

    def _load_index(self) -> np.ndarray:
        def make(target: Path) -> None:
            with target.open("wb") as file:
                np.save(file, tarindex.index_archive(self._archive(), self.name, self._text_roles))

        identity = (*self._identity(), self._text_roles)
        return self._cache.open(identity, make, lambda path: np.load(path, allow_pickle=False), bulky=False)

    def _row(self, index: int) -> Any:
        if self._index is None:
            try:
                unchanged = self._remote or file_version(Path(self.name)).split("-")[0] == self.version.split("-")[0]
                require(unchanged, f"The shard {self.name} was cut off or changed while the run was reading it.")
                self._archive()
            except OSError as error:
                raise UserError(f"The shard {self.name} can no longer be read: {error.strerror}") from error
            rows = self._load_index()
            require(
                len(rows) == self.count,
                f"The shard {self.name} holds {len(rows):,} samples, but its sizes.json or _stats.json says "
                f"{self.count:,}. Correct or remove that file.",
            )
            self._index = rows
        return self._index[index]

    def _member(self, row: Any, role: str, limit: int) -> bytes:
        offset, size = row[role].tolist()
        if offset == tarindex.ABSENT:
            raise BadSample(f"it has no {role if role == 'image' else '.' + role} member")
        check_size(size, limit, f"{role} member")
        try:
            data = os.pread(self._archive().fileno(), size, offset)
        except OSError as error:
            raise UserError(f"The shard {self.name} can no longer be read: {error.strerror}") from error
        require(len(data) == size, f"The shard {self.name} was cut off while the run was reading it.")
        return data

    def _text(self, row: Any, role: str) -> str:
        return decode_text(self._member(row, role, MAX_TEXT_BYTES), self._config.encoding)

    def _fields(self, row: Any) -> dict[str, Any]:
        try:
            fields = json.loads(self._text(row, "json"))
        except (ValueError, RecursionError):
            raise BadSample("its .json member is not valid JSON") from None
        return {name.lower(): value for name, value in fields.items()} if isinstance(fields, dict) else {}

    def _captions(self, row: Any) -> list[str]:
        role, field = self._text_roles[0], self._config.caption
        plain = not field and (row["txt"][0] != tarindex.ABSENT or row["json"][0] == tarindex.ABSENT)
        if role == "cls" or plain:
            return as_captions(self._text(row, role))
        fields, wanted = self._fields(row), [field.lower()] if field else CAPTION_FIELDS
        for name in wanted:
            if name in fields:
                return as_captions(fields[name])
        raise BadSample(
            f"its JSON has {', '.join(fields) or 'no fields'}, and not {' or '.join(wanted)}; "
            "name the caption's field with --data.caption"
        )

    def key(self, index: int) -> str:
        return self._row(index)["key"].decode(errors="replace")

    def read(self, index: int) -> Sample:
        row = self._row(index)
        return Sample(self._member(row, "image", MAX_IMAGE_BYTES), self._captions(row))

    def remarks(self) -> list[str]:
        row = self._row(0)
        if self._config.caption or "txt" not in self._text_roles or row["txt"][0] == tarindex.ABSENT:
            return []
        with suppress(BadSample):
            if isinstance(several := self._fields(row).get("captions"), list) and len(several) > 1:
                return [f"Captions come from .txt. To use the {len(several)} in .json, add --data.caption captions."]
        return []

    def close(self) -> None:
        if self._file:
            self._file.close()
        self._file = self._index = None
