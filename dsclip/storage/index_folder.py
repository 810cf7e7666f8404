"""An index's folder, which docs/reference.md describes, and how a new state of it replaces the old.

A new state counts once it is whole in `.next/`. From there its files move up one by one, and a reader looks in both
places. So this needs no more of a file system than renaming, and a kill at any point leaves one state or the other.
"""

import json
import mmap
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from dsclip.errors import UserError, library_call, require
from dsclip.storage import embedding_store
from dsclip.storage.embedding_store import MANIFEST
from dsclip.utils.files import drafted, flush_to_disk

SAMPLES, IMAGE_IDS = "samples.jsonl", "image_ids.npy"
_NEXT = ".next"
_SCANNED_AT_ONCE = 2**20
Opened = TypeVar("Opened")


def read_manifest(folder: Path) -> dict[str, Any]:
    """That of the state which counts. Empty if the folder holds no index."""
    return embedding_store.read_manifest(folder / _NEXT) or embedding_store.read_manifest(folder)


def _mapped(path: Path) -> mmap.mmap:
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


class IndexFolder:
    """One state of a finished index, by memory map. It stays whole while a later state replaces it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        while True:
            self.manifest = read_manifest(folder)
            require(self.manifest, f"{folder} holds no embeddings. `dsclip embed` makes them.")
            require("model" in self.manifest, f"{folder} was stored by a training run, and not by `dsclip embed`.")
            require(self.manifest["finished"], f"{folder} is not finished. Give the command that began it again.")
            try:
                self.images, self.texts, self.checksums = map(self.array, ("images.npy", "texts.npy", "checksums.npy"))
                self._lines = self._open(SAMPLES, _mapped)
            except UserError:
                if self.is_current():
                    raise
            else:
                if self.is_current():
                    return

    def __len__(self) -> int:
        return len(self.checksums)

    def is_current(self) -> bool:
        """Whether no later state has replaced this one."""
        return read_manifest(self.folder) == self.manifest

    def array(self, name: str) -> np.ndarray:
        return np.asarray(self._open(name, partial(np.load, mmap_mode="r")))

    def _open(self, name: str, opener: Callable[[Path], Opened]) -> Opened:
        with library_call(f"The embeddings in {self.folder} are damaged, so delete that folder"):
            try:
                return opener(self.folder / _NEXT / name)
            except FileNotFoundError:
                return opener(self.folder / name)

    @cached_property
    def _line_starts(self) -> np.ndarray:
        text = np.frombuffer(self._lines, np.uint8)
        blocks = range(0, len(text), _SCANNED_AT_ONCE)
        ends = [first + np.flatnonzero(text[first : first + _SCANNED_AT_ONCE] == ord("\n")) for first in blocks]
        starts = np.concatenate([[-1], *ends]) + 1
        require(len(starts) > len(self), f"{self.folder / SAMPLES} is cut off. Delete the folder, and embed again.")
        return starts

    @cached_property
    def bad_rows(self) -> np.ndarray:
        """The rows of the samples that could not be read."""
        return np.flatnonzero(self.checksums == embedding_store.UNREADABLE)

    def row(self, number: int) -> dict[str, Any]:
        """A sample's line of samples.jsonl."""
        return json.loads(self._lines[self._line_starts[number] : self._line_starts[number + 1]])

    def rows(self) -> Iterator[dict[str, Any]]:
        return map(self.row, range(len(self)))


@contextmanager
def next_state(folder: Path, manifest: dict[str, Any]) -> Iterator[Path]:
    """Yield a folder to write the other files in. They become the index if the block succeeds."""
    with drafted(folder / _NEXT) as draft:
        draft.mkdir()
        yield draft
        embedding_store.write_manifest(draft, manifest | {"finished": True, "state": uuid.uuid4().hex})
    settle(folder)


def settle(folder: Path) -> None:
    """Move up what is left of a new state. Only the folder's one writer may."""
    waiting = folder / _NEXT
    if not waiting.is_dir():
        return
    # The names go first and come back last, so that no program pairs them with another state's embeddings.
    if (waiting / SAMPLES).exists():
        (folder / SAMPLES).unlink(missing_ok=True)
    for path in sorted(waiting.iterdir(), key=lambda path: (path.name == MANIFEST, path.name == SAMPLES)):
        path.replace(folder / path.name)
    flush_to_disk(folder)
    waiting.rmdir()
