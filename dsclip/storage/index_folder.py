"""Reads a search index's folder, which docs/reference.md describes, and replaces its state with a new one.

A state is one version of the index's files. A new state becomes the valid one once it is complete in `.next/`. Its
files then move up into the folder one by one, and a reader looks in both places. So this needs nothing but renaming
from the file system, and a kill at any point leaves either the old state or the new one.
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

from dsclip.errors import UserError, as_user_error, require
from dsclip.storage import embedding_store
from dsclip.storage.embedding_store import MANIFEST
from dsclip.utils.files import atomic_write, flush_to_disk

SAMPLES, IMAGE_IDS = "samples.jsonl", "image_ids.npy"
_NEXT_FOLDER = ".next"
_SCAN_BLOCK_BYTES = 2**20
Opened = TypeVar("Opened")


def read_manifest(folder: Path) -> dict[str, Any]:
    """Returns the manifest of the index's valid state, or {} if the folder holds no index."""
    return embedding_store.read_manifest(folder / _NEXT_FOLDER) or embedding_store.read_manifest(folder)


def _memory_map(path: Path) -> mmap.mmap:
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


class IndexFolder:
    """Reads one state of a finished index through memory maps, which stay valid while a later state replaces it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        while True:  # If a writer replaces the state while its files are being opened, the new state is opened.
            self.manifest = read_manifest(folder)
            require(self.manifest, f"{folder} holds no embeddings. `dsclip embed` makes them.")
            require("model" in self.manifest, f"{folder} was stored by a training run, and not by `dsclip embed`.")
            require(self.manifest["finished"], f"{folder} is not finished. Give the command that began it again.")
            try:
                self.images, self.texts, self.checksums = map(self.array, ("images.npy", "texts.npy", "checksums.npy"))
                self._samples_file = self._open(SAMPLES, _memory_map)
            except UserError:
                if self.is_current():
                    raise
            else:
                if self.is_current():
                    return

    def __len__(self) -> int:
        return len(self.checksums)

    def is_current(self) -> bool:
        """Returns whether no later state has replaced this one."""
        return read_manifest(self.folder) == self.manifest

    def array(self, name: str) -> np.ndarray:
        """Returns the named .npy file as a memory-mapped array."""
        return np.asarray(self._open(name, partial(np.load, mmap_mode="r")))

    def _open(self, name: str, opener: Callable[[Path], Opened]) -> Opened:
        """Opens a file from `.next/` if it is still there, and otherwise from the folder itself."""
        with as_user_error(f"The embeddings in {self.folder} are damaged, so delete that folder"):
            try:
                return opener(self.folder / _NEXT_FOLDER / name)
            except FileNotFoundError:
                return opener(self.folder / name)

    @cached_property
    def _line_starts(self) -> np.ndarray:
        """The offset of each line of samples.jsonl, followed by the offset of its end."""
        file_bytes = np.frombuffer(self._samples_file, np.uint8)
        starts_by_block = []
        for block_start in range(0, len(file_bytes), _SCAN_BLOCK_BYTES):
            block = file_bytes[block_start : block_start + _SCAN_BLOCK_BYTES]
            newline_offsets = block_start + np.flatnonzero(block == ord("\n"))
            starts_by_block.append(newline_offsets + 1)
        starts = np.concatenate([[0], *starts_by_block])
        require(len(starts) > len(self), f"{self.folder / SAMPLES} is cut off. Delete the folder, and embed again.")
        return starts

    @cached_property
    def bad_rows(self) -> np.ndarray:
        """The rows of the samples that could not be read."""
        return np.flatnonzero(self.checksums == embedding_store.UNREADABLE)

    def row(self, sample: int) -> dict[str, Any]:
        """Returns a sample's line of samples.jsonl."""
        return json.loads(self._samples_file[self._line_starts[sample] : self._line_starts[sample + 1]])

    def rows(self) -> Iterator[dict[str, Any]]:
        return map(self.row, range(len(self)))


@contextmanager
def next_state(folder: Path, manifest: dict[str, Any]) -> Iterator[Path]:
    """Yields a folder in which to write all files but the manifest. They become the index if the block succeeds."""
    with atomic_write(folder / _NEXT_FOLDER) as temporary_folder:
        temporary_folder.mkdir()
        yield temporary_folder
        embedding_store.write_manifest(temporary_folder, manifest | {"finished": True, "state": uuid.uuid4().hex})
    install_next_state(folder)


def install_next_state(folder: Path) -> None:
    """Moves the files of a new state that are still in `.next/` up into the folder. Only the one writer may call it."""
    next_folder = folder / _NEXT_FOLDER
    if not next_folder.is_dir():
        return
    # The old samples.jsonl is removed first, and the new one arrives after the arrays. So no program can pair it with
    # another state's embeddings. The manifest moves last of all.
    if (next_folder / SAMPLES).exists():
        (folder / SAMPLES).unlink(missing_ok=True)
    for path in sorted(next_folder.iterdir(), key=lambda path: (path.name == MANIFEST, path.name == SAMPLES)):
        path.replace(folder / path.name)
    flush_to_disk(folder)
    next_folder.rmdir()
