"""The embeddings that a run stores. docs/reference.md describes the format, which numpy alone can read.

They are written in pieces, in any order and by any process, and joined when all are there.
"""

import json
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from dsclip.errors import library_call, require
from dsclip.utils.files import drafted, locked, remove
from dsclip.utils.units import format_size

FORMAT = 3
MANIFEST = "embeddings.json"
PIECE = 512
"""Samples in a piece."""
UNREADABLE = -1
"""In place of a bad sample's checksum."""
_ARRAYS = {"image": "images", "text": "texts", "thumbnail": "thumbnails"}


def read_manifest(folder: Path) -> dict[str, Any]:
    """What a folder's embeddings were made from, and whether they are finished. Empty if it has none."""
    try:
        content = (folder / MANIFEST).read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return {}
    with library_call(f"{folder / MANIFEST} is damaged"):
        manifest = json.loads(content)
        is_known = manifest["format"] <= FORMAT
    require(is_known, f"{folder} is from a newer dsclip. Upgrade dsclip to read it.")
    return manifest


def write_manifest(folder: Path, content: dict[str, Any]) -> None:
    with drafted(folder / MANIFEST) as draft:
        draft.write_text(json.dumps(content | {"format": FORMAT}, indent=1))


class EmbeddingStore:
    """Finished embeddings, read by memory map."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.manifest = folder, read_manifest(folder)
        require(self.manifest.get("finished"), f"{folder} is not finished. Give the command that began it again.")
        self.checksums, self.caption_starts = self._open("checksums"), self._open("caption_starts")
        self.vectors = {side: self._open(_ARRAYS[side]) for side in self.manifest["sides"]}
        self.thumbnails = self._open("thumbnails") if self.manifest.get("thumbnail_bytes") else None
        self._text_rows = self._open("text_rows") if self.manifest.get("merges_captions") else None

    def _open(self, name: str) -> np.ndarray:
        with library_call(f"The embeddings in {self.folder} are damaged, so delete that folder"):
            return np.asarray(np.load(self.folder / f"{name}.npy", mmap_mode="r"))

    def has_image(self, sample: int) -> bool:
        """Whether this sample's image was decoded and embedded."""
        return "image" in self.vectors and self.checksums[sample] != UNREADABLE

    def look_up(self, side: str, samples: np.ndarray, caption_numbers: np.ndarray) -> np.ndarray:
        """The embeddings of these samples' images, or of one caption of each."""
        # A rehearsal makes its samples up, so they may lie beyond the end.
        rows = samples if side == "image" else self.caption_starts.take(samples, mode="clip") + caption_numbers
        if side == "text" and self._text_rows is not None:
            rows = self._text_rows.take(rows, mode="clip")
        return self.vectors[side].take(rows, axis=0, mode="clip")


def write_rows(path: Path, parts: Iterable[np.ndarray], kind: str, shape: tuple[int, int]) -> None:
    """Write an array that is too large to hold, part by part."""
    with drafted(path) as draft, draft.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": kind, "fortran_order": False, "shape": shape})
        file.writelines(part.astype(kind).tobytes() for part in parts)


class StoreWriter:
    """Fills a folder, or goes on where an earlier process stopped."""

    def __init__(self, folder: Path, description: dict[str, Any]) -> None:
        """`description` has the `key` of what is embedded, the `sides`, the number of `samples`, and any more."""
        self.folder, self._description = folder, description
        self._merges_captions = description.get("merges_captions")
        self._pieces = folder / "pieces"
        self._paths = [self._pieces / f"{index:07d}.npz" for index in range(-(-description["samples"] // PIECE))]

    def begin(self) -> list[int]:
        """Claim the folder, and return the pieces that it lacks."""
        manifest = read_manifest(self.folder)
        if not manifest:
            require(not any(self.folder.glob("[!.]*")), f"{self.folder} is not empty. Choose another folder.")
            write_manifest(self.folder, self._description | {"finished": False})
        require(
            not manifest or manifest["key"] == self._description["key"],
            f"{self.folder} holds the embeddings of another model or other data. Delete it, or choose another folder.",
        )
        if manifest.get("finished"):
            return []
        if manifest and any(
            manifest.get(key) != self._description.get(key) for key in ("merges_captions", "thumbnail_bytes")
        ):
            remove(self._pieces)
            write_manifest(self.folder, self._description | {"finished": False})
        return [index for index, path in enumerate(self._paths) if not path.is_file()]

    def write_piece(
        self,
        index: int,
        vectors: dict[str, np.ndarray],
        checksums: np.ndarray,
        caption_counts: np.ndarray,
        caption_ids: np.ndarray,
    ) -> None:
        """`caption_ids` are equal for equal captions."""
        arrays: dict[str, Any] = {_ARRAYS[side]: values for side, values in vectors.items()}
        if self._merges_captions:
            arrays["distinct_ids"], firsts = np.unique(caption_ids, return_index=True)
            arrays |= {"texts": arrays["texts"][firsts], "caption_ids": caption_ids}
        with drafted(self._paths[index]) as draft, draft.open("wb") as file:
            np.savez(file, checksums=checksums, caption_counts=caption_counts, **arrays)

    def finish(self) -> None:
        """Join the pieces. Another run that fills the same folder may have done so."""
        with locked(self.folder / ".lock"):
            if not read_manifest(self.folder)["finished"]:
                self._join()
            remove(self._pieces)

    def _parts(self, name: str) -> Any:
        for path in self._paths:
            with library_call(f"{path} is damaged, so delete it"), np.load(path) as piece:
                part = piece[name]
            yield part

    def _distinct_texts(self) -> tuple[np.ndarray, Iterator[np.ndarray]]:
        """Each caption's row among the distinct ones, and the embeddings of those, piece by piece."""
        of_pieces = list(self._parts("distinct_ids"))
        ids = np.concatenate(of_pieces)
        distinct, firsts = np.unique(ids, return_index=True)
        is_first = np.zeros(len(ids), bool)
        is_first[firsts] = True
        row_of = (is_first.cumsum() - 1)[firsts]
        rows = np.concatenate([row_of[distinct.searchsorted(part)] for part in self._parts("caption_ids")])
        masks = np.split(is_first, np.cumsum(list(map(len, of_pieces)))[:-1])
        return rows, (part[mask] for part, mask in zip(self._parts("texts"), masks, strict=True))

    def _join(self) -> None:
        checksums = np.concatenate(list(self._parts("checksums")))
        caption_starts = np.cumsum(np.concatenate([[0], *self._parts("caption_counts")]))
        rows = {"image": len(checksums), "text": int(caption_starts[-1])}
        tables = {"checksums": checksums, "caption_starts": caption_starts}
        vectors = {side: self._parts(_ARRAYS[side]) for side in self._description["sides"]}
        if self._merges_captions:
            tables["text_rows"], vectors["text"] = self._distinct_texts()
            rows["text"] = int(tables["text_rows"].max(initial=-1)) + 1
        for name, values in tables.items():
            with drafted(self.folder / f"{name}.npy") as draft, draft.open("wb") as file:
                np.save(file, values)
        for side, parts in vectors.items():
            write_rows(self.folder / f"{_ARRAYS[side]}.npy", parts, "<f4", (rows[side], self._description["width"]))
        if width := self._description.get("thumbnail_bytes"):
            write_rows(self.folder / "thumbnails.npy", self._parts("thumbnails"), "|u1", (rows["image"], width))
        counts = {"captions": int(caption_starts[-1]), "bad_samples": int((checksums == UNREADABLE).sum())}
        write_manifest(self.folder, self._description | {"finished": True} | counts)

    def require_disk_space(self, pieces: int) -> None:
        """Refuse now what would fill the disk hours from now. Joining takes the room of all pieces once more."""
        piece_bytes = 4 * self._description["width"] * len(self._description["sides"]) * PIECE
        require_disk_space(self.folder, (pieces + len(self._paths)) * piece_bytes)


def require_disk_space(folder: Path, needed: int) -> None:
    free = shutil.disk_usage(folder).free
    require(
        needed <= free,
        f"The embeddings need at least {format_size(needed)} in {folder}, which has {format_size(free)}. "
        "Make room, or choose another folder: in training, with --data.embeddings_dir.",
    )
