"""The on-disk cache of files that dsclip derives from the data. A node's processes share it, and make each once."""

import errno
import math
import os
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

from dsclip.config import DataConfig
from dsclip.errors import UserError
from dsclip.utils.files import DRAFT_SUFFIX, LockHeld, file_lock, publish_draft
from dsclip.utils.keys import stable_hash
from dsclip.utils.units import parse_size

Opened = TypeVar("Opened")
FORMAT = 6
"""Part of every file's key, so that raising it makes all cached files again."""
DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# A full cache is evicted down to this fraction of its limit, so that its folder is not listed again for each new copy.
RETAINED_FRACTION = 0.9


class Damaged(Exception):
    """A file in the cache is truncated or corrupt, and must be made again."""


class Busy(UserError):
    """Another process is making the file."""


class _CachedCopy(NamedTuple):
    """A file in the cache that may be evicted. These sort by the time at which they were last opened."""

    last_opened_time: float
    size_bytes: int
    path: Path


class Cache:
    """Holds indexes, which are small and never evicted, and copies of shards, which are large and are evicted.

    A file's `key` is any JSON value that determines its content. `stable_hash` hashes it into the file's name.
    """

    def __init__(self, config: DataConfig) -> None:
        cache_home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        self.folder = Path(config.cache_dir).expanduser() if config.cache_dir else cache_home / "dsclip"
        self.limit_bytes = parse_size(config.cache_size, "--data.cache_size")
        self.retained_bytes = int(RETAINED_FRACTION * self.limit_bytes)
        """After an eviction, the most recently opened copies remain, up to this many bytes."""

    def path(self, key: object, evictable: bool) -> Path:
        """Returns the path of the file for `key`, which need not exist."""
        return self.folder / ("copies" if evictable else "indexes") / stable_hash(FORMAT, key)

    def mark(self, key: object) -> None:
        """Leaves an empty file that is named by the hash of `key`, so that later runs find that hash in `marks`."""
        marks_folder, key_hash = self.folder / "marks", stable_hash(key)
        marks_folder.mkdir(parents=True, exist_ok=True)
        (marks_folder / key_hash).touch()

    def marks(self) -> set[str]:
        """Returns the hash, as `stable_hash` gives it, of every key that `mark` has recorded."""
        return {path.name for path in self.folder.glob("marks/[0-9a-f]*")}

    def forget(self, key: object, evictable: bool) -> None:
        """Removes the file for `key`, so that the next `open` makes it again."""
        with suppress(OSError):  # the next `open` reports a cache that cannot be written to
            self.path(key, evictable).unlink()

    def open(
        self,
        key: object,
        write_file: Callable[[Path], None],
        open_file: Callable[[Path], Opened],
        evictable: bool,
        wait: bool = True,
    ) -> Opened:
        """Returns `open_file(path)` of the file for `key`, making the file first if it is absent or `Damaged`.

        `write_file` makes the file at the path that it is given. If another process is making it, this waits or,
        without `wait`, raises `Busy`.
        """
        path = self.path(key, evictable)
        try:
            with suppress(FileNotFoundError, Damaged):
                return self._open_existing(path, open_file)
            with self._lock(path.name, wait):
                with suppress(FileNotFoundError, Damaged):  # the process that held the lock may have made it
                    return self._open_existing(path, open_file)
                self._make(path, write_file)
                if evictable:
                    self._add_to_total(path)
                return self._open_existing(path, open_file)
        except LockHeld:
            raise Busy(f"Another process is writing {path}.") from None
        except (OSError, Damaged) as error:
            raise UserError(
                f"The data cache in {self.folder} failed: {getattr(error, 'strerror', None) or error}.\n"
                "It needs a folder that can be written to and has room. Choose one with --data.cache_dir."
            ) from error

    def _lock(self, name: str, wait: bool = True) -> AbstractContextManager[None]:
        """Returns the lock for the cached file of this name. Without `wait`, a lock that is held raises `LockHeld`."""
        wait_seconds = math.inf if wait else 0
        return file_lock(self.folder / "locks" / name, wait_seconds, folder_flag="--data.cache_dir")

    @staticmethod
    def _open_existing(path: Path, open_file: Callable[[Path], Opened]) -> Opened:
        """Opens a cached file, and marks it as recently used."""
        path.stat()  # raises FileNotFoundError, which `open_file` may not
        with suppress(OSError):  # a read-only cache serves what it holds
            os.utime(path)  # eviction goes by this time
        return open_file(path)

    def _make(self, path: Path, write_file: Callable[[Path], None]) -> None:
        """Writes a cached file atomically. If the disk is full, it evicts half of the copies and tries again."""
        path.parent.mkdir(parents=True, exist_ok=True)
        # The file is written under a hidden name, as a draft, and renamed when it is whole. Only the lock's holder
        # writes it, so a fixed name is safe, and replaces the draft that a killed process left.
        draft = path.with_name(f".{path.name}{DRAFT_SUFFIX}")
        while True:
            try:
                draft.unlink(missing_ok=True)
                write_file(draft)
                return publish_draft(draft, path)
            except OSError as error:
                draft.unlink(missing_ok=True)
                used_bytes = self._used_bytes()
                if error.errno not in DISK_FULL_ERRNOS:
                    raise
                # The disk may be smaller than --data.cache_size.
                remaining_bytes = self._evict(target_bytes=used_bytes // 2)
                if remaining_bytes >= used_bytes:  # nothing could be evicted
                    raise
            finally:
                draft.unlink(missing_ok=True)

    def _add_to_total(self, copy: Path) -> None:
        """Adds a new copy's size to the running total, and evicts other copies if the total passes the limit."""
        total_file = self.folder / "copies.bytes"
        with self._lock(total_file.name):
            try:
                used_bytes = int(total_file.read_text()) + copy.stat().st_size
            except (FileNotFoundError, ValueError):
                used_bytes = self._used_bytes()
            if used_bytes > self.limit_bytes:
                used_bytes = self._evict(target_bytes=self.retained_bytes)
            total_file.write_text(str(used_bytes))

    def _copies(self) -> list[_CachedCopy]:
        """Returns the files that may be evicted, least recently opened first."""
        copies = []
        for path in self.folder.glob("copies/*"):
            with suppress(FileNotFoundError):
                status = path.stat()
                copies.append(_CachedCopy(status.st_mtime, status.st_size, path))
        return sorted(copies)

    def _used_bytes(self) -> int:
        return sum(copy.size_bytes for copy in self._copies())

    def _evict(self, target_bytes: int) -> int:
        """Removes the least recently opened copies until at most `target_bytes` remain, and returns the bytes left."""
        copies = self._copies()
        used_bytes = sum(copy.size_bytes for copy in copies)
        for copy in copies:
            if used_bytes <= target_bytes:
                break
            # A copy whose lock is held is still being made. Its draft shares the lock of the finished file.
            lock_name = copy.path.name.removesuffix(DRAFT_SUFFIX).lstrip(".")
            with suppress(LockHeld), self._lock(lock_name, wait=False):
                copy.path.unlink(missing_ok=True)
                used_bytes -= copy.size_bytes
        return used_bytes
