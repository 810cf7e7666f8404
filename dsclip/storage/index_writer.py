"""Writes the next state, or version, of a search index.

Its inputs are a listing of the collection's samples, and embeddings that are looked up by the ids in that listing.
"""

import json
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dsclip.errors import as_user_error
from dsclip.storage import index_folder
from dsclip.storage.embedding_store import FLOAT32, UNREADABLE, write_rows
from dsclip.storage.index_folder import IMAGE_IDS, SAMPLES
from dsclip.utils.files import atomic_write, remove, remove_unfinished_writes

NO_IMAGE = 0
"""Stands in for the image id of a sample that could not be read."""


class IndexEntry(NamedTuple):
    """One sample of the collection. An id is a digest of the image's bytes, or of a caption."""

    row: dict[str, Any]
    """The sample's line of samples.jsonl."""
    checksum: int = UNREADABLE
    image_id: int = NO_IMAGE
    caption_ids: Sequence[int] = ()


class KnownEmbeddings:
    """Looks up embeddings by their ids, in arrays and in files. There may be too many files to keep them open."""

    def __init__(self, width: int, arrays: Sequence[tuple[np.ndarray, np.ndarray]], files: Sequence[Path]) -> None:
        """Each of the `arrays` is a pair: some ids, and their embeddings."""
        zero_for_bad_samples = (np.array([NO_IMAGE]), np.zeros((1, width), np.float32))
        self._width, self._tables = width, [zero_for_bad_samples, *arrays, *files]
        ids_by_table = [np.array(ids) for ids, _ in map(self._open, range(len(self._tables)))]
        self._table_starts = np.cumsum([0, *map(len, ids_by_table)])
        # The sorted ids, and for each its row among the rows of all tables.
        self._sorted_ids, self._row_of_sorted_id = np.unique(np.concatenate(ids_by_table), return_index=True)

    def _open(self, table_index: int) -> Any:
        """Returns a table's ids and its embeddings."""
        table: Any = self._tables[table_index]
        if not isinstance(table, Path):
            return table
        with as_user_error(f"{table} is damaged, so delete it"):
            records = np.load(table, mmap_mode="r")
        return records["id"], records["embedding"]

    def __contains__(self, wanted_id: int) -> bool:
        return self._sorted_ids.take(self._sorted_ids.searchsorted(wanted_id), mode="clip") == wanted_id

    def look_up(self, ids: np.ndarray) -> np.ndarray:
        """Returns the embedding of each id. Raises if one is missing."""
        positions = self._sorted_ids.searchsorted(ids).clip(max=len(self._sorted_ids) - 1)
        if (self._sorted_ids[positions] != ids).any():
            raise OSError("Some embeddings that were just written cannot be found. Do all ranks share the folder?")
        rows = self._row_of_sorted_id[positions]
        table_indices = self._table_starts.searchsorted(rows, side="right") - 1
        embeddings = np.empty((len(ids), self._width), np.float32)
        for table_index in np.unique(table_indices):
            is_in_table = table_indices == table_index
            _, table_embeddings = self._open(table_index)
            embeddings[is_in_table] = table_embeddings[rows[is_in_table] - self._table_starts[table_index]]
        return embeddings


class IndexWriter:
    """Collects new embeddings and a listing of the samples, piece by piece and from any process, and then joins them.

    The embeddings survive a kill, so they are not computed twice. The listing is made anew each time.
    """

    def __init__(
        self,
        folder: Path,
        model_key: str,
        width: int,
        piece_count: int,
        stored_embeddings: Sequence[tuple[np.ndarray, np.ndarray]],
    ) -> None:
        """`stored_embeddings` has the current state's embeddings, as pairs of some ids and their embeddings."""
        self._folder, self._width, self._stored_embeddings = folder, width, stored_embeddings
        # The work files' names hold the model's hash, because another model's hidden files survive an `rm index/*`.
        self._model_key = model_key
        self._work_folder = folder / ".work"
        self._listing_paths = [self._work_folder / "listing" / f"{index}.npz" for index in range(piece_count)]

    def begin(self) -> None:
        """Removes the listing and the half-written files that a killed process left."""
        remove(self._work_folder / "listing")
        for folder in (self._folder, self._work_folder):
            remove_unfinished_writes(folder)
        (self._work_folder / "listing").mkdir(parents=True)

    def known(self) -> KnownEmbeddings:
        """Returns the embeddings that exist so far: those of the current state, and those that have been added."""
        work_files = sorted(self._work_folder.glob(f"{self._model_key}-*.npy"))
        return KnownEmbeddings(self._width, self._stored_embeddings, work_files)

    def add_embeddings(self, ids: Sequence[int], embeddings: np.ndarray) -> None:
        """Writes newly computed embeddings to a work file."""
        table = np.empty(len(ids), [("id", "<i8"), ("embedding", "<f4", (self._width,))])
        table["id"], table["embedding"] = ids, embeddings
        path = self._work_folder / f"{self._model_key}-{uuid.uuid4().hex}.npy"
        with atomic_write(path) as temporary_file, temporary_file.open("wb") as file:
            np.save(file, table)

    def add_listing(self, index: int, entries: Sequence[IndexEntry]) -> None:
        """Writes piece number `index` of the listing, which names the samples of the updated index."""
        json_lines = "".join(json.dumps(entry.row) + "\n" for entry in entries)
        np.savez(
            self._listing_paths[index],
            lines=np.frombuffer(json_lines.encode(), np.uint8),
            checksums=np.array([entry.checksum for entry in entries], np.int64),
            image_ids=np.array([entry.image_id for entry in entries], np.int64),
            caption_counts=np.array([len(entry.caption_ids) for entry in entries], np.int64),
            caption_ids=np.array([caption_id for entry in entries for caption_id in entry.caption_ids], np.int64),
        )

    def _from_each_listing(self, name: str) -> Iterator[np.ndarray]:
        """Yields the named array of each piece of the listing, in order."""
        for path in self._listing_paths:
            with np.load(path) as listing:
                yield listing[name]

    def image_ids(self) -> np.ndarray:
        """Returns the image ids of all listed samples."""
        return np.concatenate(list(self._from_each_listing("image_ids")))

    def rows(self) -> Iterator[dict[str, Any]]:
        """Yields each listed sample's line of samples.jsonl."""
        return (json.loads(line) for lines in self._from_each_listing("lines") for line in lines.tobytes().splitlines())

    def first_fault(self) -> dict[str, str] | None:
        """Returns the line of the first listed sample that could not be read, or None if there is none."""
        for ids, lines in zip(self._from_each_listing("image_ids"), self._from_each_listing("lines"), strict=True):
            if NO_IMAGE in ids:
                line_number = ids.tolist().index(NO_IMAGE)
                return json.loads(lines.tobytes().splitlines()[line_number])
        return None

    def finish(self, manifest: dict[str, Any]) -> None:
        """Replaces the index's current state with the new one. Every piece of the listing must have been added."""
        ids, known = self.image_ids(), self.known()
        caption_starts = np.cumsum(np.concatenate([[0], *self._from_each_listing("caption_counts")]))
        counts = {"samples": len(ids), "captions": int(caption_starts[-1]), "bad_samples": int((ids == NO_IMAGE).sum())}
        with index_folder.next_state(self._folder, manifest | counts) as state_folder:
            np.save(state_folder / IMAGE_IDS, ids)
            np.save(state_folder / "caption_starts.npy", caption_starts)
            np.save(state_folder / "checksums.npy", np.concatenate(list(self._from_each_listing("checksums"))))
            image_blocks = map(known.look_up, self._from_each_listing("image_ids"))
            write_rows(state_folder / "images.npy", image_blocks, FLOAT32, (counts["samples"], self._width))
            text_blocks = map(known.look_up, self._from_each_listing("caption_ids"))
            write_rows(state_folder / "texts.npy", text_blocks, FLOAT32, (counts["captions"], self._width))
            with (state_folder / SAMPLES).open("wb") as file:
                file.writelines(part.tobytes() for part in self._from_each_listing("lines"))
        remove(self._work_folder)
