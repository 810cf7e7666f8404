"""Files that dsclip derives from the data. Processes on a node share them, and make each once."""

import errno
import math
import os
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import TypeVar

from dsclip.config import DataConfig
from dsclip.errors import UserError
from dsclip.utils.files import PARTIAL, Locked, locked, publish
from dsclip.utils.keys import stored_key
from dsclip.utils.units import parse_size

Opened = TypeVar("Opened")
FORMAT = 6
DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# A full cache is emptied to this fraction, so that its folder is not listed again for each new copy.
KEPT_FRACTION = 0.9


class Damaged(Exception):
    """A file in the cache is cut off or spoilt, and must be made again."""


class Busy(UserError):
    """Another process is making the file."""


class Cache:
    """Holds indexes, which are small and stay, and copies of shards, which are bulky and are evicted."""

    def __init__(self, config: DataConfig) -> None:
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        self.folder = Path(config.cache_dir).expanduser() if config.cache_dir else home / "dsclip"
        self.limit = parse_size(config.cache_size, "--data.cache_size")
        self.kept_bytes = int(KEPT_FRACTION * self.limit)
        """The most recently opened copies stay, up to this many bytes."""

    def path(self, identity: object, bulky: bool) -> Path:
        """Where the file for `identity` is kept."""
        return self.folder / ("copies" if bulky else "indexes") / stored_key(FORMAT, identity)

    def mark(self, identity: object) -> None:
        """Remember a fact for later starts."""
        (self.folder / "marks").mkdir(parents=True, exist_ok=True)
        (self.folder / "marks" / stored_key(identity)).touch()

    def marks(self) -> set[str]:
        """The `stored_key` of every identity that has been marked."""
        return {path.name for path in self.folder.glob("marks/[0-9a-f]*")}

    def forget(self, identity: object, bulky: bool) -> None:
        """Remove the file for `identity`, so that the next `open` makes it again."""
        with suppress(OSError):  # which that `open` reports
            self.path(identity, bulky).unlink()

    def open(
        self,
        identity: object,
        make: Callable[[Path], None],
        opener: Callable[[Path], Opened],
        bulky: bool,
        wait: bool = True,
    ) -> Opened:
        """Open the file for `identity`, making it first if it is absent or `opener` raises `Damaged`."""
        path = self.path(identity, bulky)
        try:
            with suppress(FileNotFoundError, Damaged):
                return self._opened(path, opener)
            with self._lock(path.name, wait):
                with suppress(FileNotFoundError, Damaged):  # the process that held the lock may have made it
                    return self._opened(path, opener)
                self._make(path, make)
                if bulky:
                    self._count_in(path)
                return self._opened(path, opener)
        except Locked:
            raise Busy(f"Another process is writing {path}.") from None
        except (OSError, Damaged) as error:
            raise UserError(
                f"The data cache in {self.folder} failed: {getattr(error, 'strerror', None) or error}.\n"
                "It needs a folder that can be written to and has room. Choose one with --data.cache_dir."
            ) from error

    def _lock(self, name: str, wait: bool = True) -> AbstractContextManager[None]:
        return locked(self.folder / "locks" / name, math.inf if wait else 0, elsewhere="--data.cache_dir")

    @staticmethod
    def _opened(path: Path, opener: Callable[[Path], Opened]) -> Opened:
        path.stat()  # raises FileNotFoundError, which not every opener does
        with suppress(OSError):  # a read-only cache serves what it holds
            os.utime(path)  # eviction goes by this time
        return opener(path)

    def _make(self, path: Path, make: Callable[[Path], None]) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        # Only the lock's holder writes here, so a fixed name also replaces what a killed process left.
        draft = path.with_name(f".{path.name}{PARTIAL}")
        while True:
            try:
                draft.unlink(missing_ok=True)
                make(draft)
                return publish(draft, path)
            except OSError as error:
                draft.unlink(missing_ok=True)
                # The disk may be smaller than --data.cache_size.
                used = sum(size for _, size, _ in self._copies())
                if error.errno not in DISK_FULL or self._evict(down_to=used // 2) >= used:
                    raise
            finally:
                draft.unlink(missing_ok=True)

    def _count_in(self, copy: Path) -> None:
        """Add a new copy to the running total, and evict others if that passes the limit."""
        tally = self.folder / "copies.bytes"
        with self._lock(tally.name):
            try:
                used = int(tally.read_text()) + copy.stat().st_size
            except (FileNotFoundError, ValueError):
                used = sum(size for _, size, _ in self._copies())
            if used > self.limit:
                used = self._evict(down_to=self.kept_bytes)
            tally.write_text(str(used))

    def _copies(self) -> list[tuple[float, int, Path]]:
        """Each copy's time, size and path, least recently opened first."""
        copies = []
        for path in self.folder.glob("copies/*"):
            with suppress(FileNotFoundError):
                status = path.stat()
                copies.append((status.st_mtime, status.st_size, path))
        return sorted(copies)

    def _evict(self, down_to: int) -> int:
        """Remove the least recently opened copies, and return the bytes that remain."""
        copies = self._copies()
        used = sum(size for _, size, _ in copies)
        for _, size, path in copies:
            if used <= down_to:
                break
            # A copy whose lock is held is just being made.
            with suppress(Locked), self._lock(path.name.removesuffix(PARTIAL).lstrip("."), wait=False):
                path.unlink(missing_ok=True)
                used -= size
        return used
