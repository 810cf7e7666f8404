"""Makes an index's next state from a listing of the collection, and from every embedding that is known by its id."""

import json
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dsclip.errors import library_call
from dsclip.storage import index_folder
from dsclip.storage.embedding_store import UNREADABLE, write_rows
from dsclip.storage.index_folder import IMAGE_IDS, SAMPLES
from dsclip.utils.files import drafted, remove, remove_drafts

NO_IMAGE = 0
"""In place of a bad sample's id."""


class Entry(NamedTuple):
    """One sample of the collection. An id is a digest of the image's bytes, or of a caption."""

    row: dict[str, Any]
    """Its line of samples.jsonl."""
    checksum: int = UNREADABLE
    image_id: int = NO_IMAGE
    caption_ids: Sequence[int] = ()


class Known:
    """Embeddings by their ids. They lie in arrays and in files, of which there may be too many to keep open."""

    def __init__(self, width: int, arrays: Sequence[tuple[np.ndarray, np.ndarray]], files: Sequence[Path]) -> None:
        """Each of the `arrays` is some ids with their embeddings."""
        nothing = (np.array([NO_IMAGE]), np.zeros((1, width), np.float32))
        self._width, self._holders = width, [nothing, *arrays, *files]
        ids = [np.array(self._open(holder)[0]) for holder in range(len(self._holders))]
        self._starts = np.cumsum([0, *map(len, ids)])
        self._ids, self._places = np.unique(np.concatenate(ids), return_index=True)

    def _open(self, holder: int) -> Any:
        found: Any = self._holders[holder]
        if not isinstance(found, Path):
            return found
        with library_call(f"{found} is damaged, so delete it"):
            table = np.load(found, mmap_mode="r")
        return table["id"], table["embedding"]

    def __contains__(self, wanted: int) -> bool:
        return self._ids.take(self._ids.searchsorted(wanted), mode="clip") == wanted

    def look_up(self, ids: np.ndarray) -> np.ndarray:
        found = self._ids.searchsorted(ids).clip(max=len(self._ids) - 1)
        if (self._ids[found] != ids).any():
            raise OSError("Some embeddings that were just written cannot be found. Do all ranks share the folder?")
        places = self._places[found]
        holders = self._starts.searchsorted(places, side="right") - 1
        embeddings = np.empty((len(ids), self._width), np.float32)
        for holder in np.unique(holders):
            embeddings[holders == holder] = self._open(holder)[1][places[holders == holder] - self._starts[holder]]
        return embeddings


class IndexWriter:
    """Any process may add a piece. What is encoded outlives a kill, and the listing is made anew each time."""

    def __init__(
        self, folder: Path, model_key: str, width: int, pieces: int, stored: Sequence[tuple[np.ndarray, np.ndarray]]
    ) -> None:
        """`stored` has the present state's ids and embeddings."""
        self._folder, self._width, self._stored = folder, width, stored
        self._model_key = model_key  # the hidden work of another model outlives an `rm index/*`
        self._work = folder / ".work"
        self._listings = [self._work / "listing" / f"{index}.npz" for index in range(pieces)]

    def begin(self) -> None:
        """Clear what a killed process left that is of no use."""
        remove(self._work / "listing")
        for folder in (self._folder, self._work):
            remove_drafts(folder)
        (self._work / "listing").mkdir(parents=True)

    def known(self) -> Known:
        return Known(self._width, self._stored, sorted(self._work.glob(f"{self._model_key}-*.npy")))

    def add_embeddings(self, ids: Sequence[int], embeddings: np.ndarray) -> None:
        table = np.empty(len(ids), [("id", "<i8"), ("embedding", "<f4", (self._width,))])
        table["id"], table["embedding"] = ids, embeddings
        with drafted(self._work / f"{self._model_key}-{uuid.uuid4().hex}.npy") as draft, draft.open("wb") as file:
            np.save(file, table)

    def add_listing(self, index: int, entries: Sequence[Entry]) -> None:
        np.savez(
            self._listings[index],
            lines=np.frombuffer("".join(json.dumps(entry.row) + "\n" for entry in entries).encode(), np.uint8),
            checksums=np.array([entry.checksum for entry in entries], np.int64),
            image_ids=np.array([entry.image_id for entry in entries], np.int64),
            caption_counts=np.array([len(entry.caption_ids) for entry in entries], np.int64),
            caption_ids=np.array([each for entry in entries for each in entry.caption_ids], np.int64),
        )

    def _parts(self, name: str) -> Iterator[np.ndarray]:
        for path in self._listings:
            with np.load(path) as listing:
                yield listing[name]

    def image_ids(self) -> np.ndarray:
        """Those of all the samples that are listed."""
        return np.concatenate(list(self._parts("image_ids")))

    def rows(self) -> Iterator[dict[str, Any]]:
        """The line of samples.jsonl of each sample that is listed."""
        return (json.loads(line) for lines in self._parts("lines") for line in lines.tobytes().splitlines())

    def first_fault(self) -> dict[str, str] | None:
        """The row of the first bad sample that is listed."""
        for ids, lines in zip(self._parts("image_ids"), self._parts("lines"), strict=True):
            if NO_IMAGE in ids:
                return json.loads(lines.tobytes().splitlines()[ids.tolist().index(NO_IMAGE)])
        return None

    def finish(self, manifest: dict[str, Any]) -> None:
        """Once every piece is listed, replace the present state."""
        ids, known = self.image_ids(), self.known()
        caption_starts = np.cumsum(np.concatenate([[0], *self._parts("caption_counts")]))
        counts = {"samples": len(ids), "captions": int(caption_starts[-1]), "bad_samples": int((ids == NO_IMAGE).sum())}
        with index_folder.next_state(self._folder, manifest | counts) as draft:
            np.save(draft / IMAGE_IDS, ids)
            np.save(draft / "caption_starts.npy", caption_starts)
            np.save(draft / "checksums.npy", np.concatenate(list(self._parts("checksums"))))
            for name, key, rows in (("images", "image_ids", len(ids)), ("texts", "caption_ids", counts["captions"])):
                write_rows(draft / f"{name}.npy", map(known.look_up, self._parts(key)), "<f4", (rows, self._width))
            with (draft / SAMPLES).open("wb") as file:
                file.writelines(part.tobytes() for part in self._parts("lines"))
        remove(self._work)
