"""The folder in which runs keep their stores of embeddings. Stores that no run needs are evicted to bound its size."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from dsclip.errors import UserError
from dsclip.storage import run_folder
from dsclip.utils.files import remove
from dsclip.utils.keys import stored_key

RUNS_FOLDER = ".runs"
"""A folder in each store, with a file for each run that has used it. The file holds the run's path.

A store without this folder is never removed.
"""


@dataclass(frozen=True)
class StoreCache:
    """A folder of embedding stores, from which the least recently used are evicted."""

    folder: Path
    limit: int
    """The size in bytes above which stores are evicted."""

    def record_use(self, store: Path, run: Path) -> None:
        """Records that a run needs this store. Then evicts the least recently used stores that exceed the limit.

        A store stays as long as any run that has used it is unfinished.
        """
        if not os.access(store, os.W_OK):
            return  # A finished store can be used from a read-only folder, where nothing can be removed either.
        (store / RUNS_FOLDER).mkdir(exist_ok=True)
        (store / RUNS_FOLDER / stored_key(str(run.absolute()))).write_bytes(bytes(run.absolute()))
        (store / RUNS_FOLDER).touch()
        total_bytes = 0
        with suppress(FileNotFoundError):  # another run is removing stores too
            for runs_folder in sorted(self.folder.glob(f"*/{RUNS_FOLDER}"), key=lambda path: -path.stat().st_mtime):
                total_bytes += sum(path.stat().st_size for path in runs_folder.parent.iterdir())
                if total_bytes > self.limit and not any(map(_is_unfinished, runs_folder.iterdir())):
                    remove(runs_folder.parent)


def _is_unfinished(run_entry: Path) -> bool:
    """Returns whether the run that this file names may still need its store.

    A run that cannot be read counts as such.
    """
    run = Path(os.fsdecode(run_entry.read_bytes()))
    with suppress(UserError, PermissionError):
        return run.is_dir() and not run_folder.read_json(run / run_folder.SUMMARY).get("finished")
    return True
