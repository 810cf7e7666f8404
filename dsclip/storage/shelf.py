"""The folder in which runs keep their stores of embeddings. It stays within a bound, as far as the runs allow."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from dsclip.errors import UserError
from dsclip.storage import run_folder
from dsclip.utils.files import remove
from dsclip.utils.keys import stored_key

USERS = ".runs"
"""In a store: a file for each run that has used it, with the run's path. A store without it is never removed."""


@dataclass(frozen=True)
class Shelf:
    folder: Path
    limit: int
    """In bytes."""

    def use(self, store: Path, run: Path) -> None:
        """Note that a run needs this store, and remove the least recently used that no run needs any more."""
        if not os.access(store, os.W_OK):
            return  # a finished store serves from a read-only folder, where nothing can be removed either
        (store / USERS).mkdir(exist_ok=True)
        (store / USERS / stored_key(str(run.absolute()))).write_bytes(bytes(run.absolute()))
        (store / USERS).touch()
        total = 0
        with suppress(FileNotFoundError):  # another run is removing stores too
            for users in sorted(self.folder.glob(f"*/{USERS}"), key=lambda path: -path.stat().st_mtime):
                total += sum(path.stat().st_size for path in users.parent.iterdir())
                if total > self.limit and not any(map(_is_unfinished, users.iterdir())):
                    remove(users.parent)


def _is_unfinished(user: Path) -> bool:
    run = Path(os.fsdecode(user.read_bytes()))
    with suppress(UserError, PermissionError):
        return run.is_dir() and not run_folder.read_json(run / run_folder.SUMMARY).get("finished")
    return True
