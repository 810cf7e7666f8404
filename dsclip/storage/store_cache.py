"""The folder in which runs keep their stores of embeddings. Stores that no run needs are evicted to bound its size."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from dsclip.errors import UserError
from dsclip.storage import run_folder
from dsclip.utils.files import remove
from dsclip.utils.keys import stable_hash

RUNS_FOLDER = ".runs"
"""A folder in each store, with a file for each run that has used it. The file holds the run's path.

A store without this folder is never removed.
"""


@dataclass(frozen=True)
class StoreCache:
    """A folder of embedding stores, from which the least recently used are evicted."""

    folder: Path
    limit_bytes: int
    """The size in bytes above which stores are evicted."""

    def record_use(self, store_folder: Path, run_path: Path) -> None:
        """Records that a run needs this store. Then evicts the least recently used stores that exceed the limit.

        A store stays as long as any run that has used it is unfinished.
        """
        if not os.access(store_folder, os.W_OK):
            return  # A finished store can be used from a read-only folder, where nothing can be removed either.
        (store_folder / RUNS_FOLDER).mkdir(exist_ok=True)
        path_hash = stable_hash(str(run_path.absolute()))
        (store_folder / RUNS_FOLDER / path_hash).write_bytes(bytes(run_path.absolute()))
        (store_folder / RUNS_FOLDER).touch()  # Its modification time says when the store was last used.
        total_bytes = 0
        with suppress(FileNotFoundError):  # another run is removing stores too
            newest_first = sorted(self.folder.glob(f"*/{RUNS_FOLDER}"), key=lambda path: -path.stat().st_mtime)
            for runs_folder in newest_first:
                total_bytes += sum(path.stat().st_size for path in runs_folder.parent.iterdir())
                if total_bytes > self.limit_bytes and not any(map(_is_unfinished, runs_folder.iterdir())):
                    remove(runs_folder.parent)


def _is_unfinished(run_entry: Path) -> bool:
    """Returns whether the run that this file names may still need its store.

    A run whose folder cannot be read counts as unfinished.
    """
    run_path = Path(os.fsdecode(run_entry.read_bytes()))
    with suppress(UserError, PermissionError):
        return run_path.is_dir() and not run_folder.read_json(run_path / run_folder.SUMMARY).get("finished")
    return True
