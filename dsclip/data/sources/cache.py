"""Files that dsclip derives from the data. Processes on a node share them, and make each once."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from filelock import FileLock

from dsclip.config import DataConfig
from dsclip.errors import UserError
from dsclip.utils.console import parse_size
from dsclip.utils.files import PARTIAL, drafted
from dsclip.utils.seeds import derive_seed

Opened = TypeVar("Opened")
FORMAT = 2


class Cache:
    def __init__(self, config: DataConfig) -> None:
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        self.folder = Path(config.cache_dir).expanduser() if config.cache_dir else home / "dsclip"
        self.limit = parse_size(config.cache_size, "--data.cache_size")

    def open(
        self, identity: object, make: Callable[[Path], None], opener: Callable[[Path], Opened], bulky: bool
    ) -> Opened:
        """Open the file for `identity`, making it first if need be. Only bulky files are ever evicted."""
        path = self.folder / ("copies" if bulky else "indexes") / f"{derive_seed(FORMAT, identity):016x}"
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(self.folder / "locks" / path.name):
                if not path.exists():
                    for leftover in path.parent.glob(f".{path.name}.*{PARTIAL}"):
                        leftover.unlink()
                    with drafted(path) as draft:
                        make(draft)
                    self._evict(sparing=path)
                os.utime(path)
                return opener(path)
        except OSError as error:
            raise UserError(f"The data cache failed: {error}\nChoose another --data.cache_dir.") from error

    def _evict(self, sparing: Path) -> None:
        """Remove the least recently opened copies until the rest fit."""
        copies = []
        for path in self.folder.glob("copies/[!.]*"):
            with suppress(FileNotFoundError):
                copies.append((path.stat().st_mtime, path.stat().st_size, path))
        excess = sum(size for _, size, _ in copies) - self.limit
        for _, size, path in sorted(copies):
            if excess > 0 and path != sparing:
                # A copy whose lock is held is just being opened.
                with suppress(TimeoutError), FileLock(self.folder / "locks" / path.name, timeout=0):
                    path.unlink(missing_ok=True)
                    excess -= size
