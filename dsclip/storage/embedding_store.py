"""A folder of precomputed embeddings. docs/reference.md describes the format, which numpy alone can read.

The embeddings are written in pieces, in any order and by any process, and are joined once all pieces are there.
"""

import json
import math
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from dsclip.errors import as_user_error, require
from dsclip.utils.files import atomic_write, file_lock, remove
from dsclip.utils.units import format_size

FORMAT = 3
MANIFEST = "embeddings.json"
PIECE = 512
"""The number of samples in a piece."""
UNREADABLE = -1
"""Stands in for the checksum of a sample that could not be read."""
FLOAT32, UINT8 = "<f4", "|u1"
"""These dtypes, as the header of a .npy file names them."""
_ARRAY_NAMES = {"image": "images", "text": "texts", "thumbnail": "thumbnails"}


def read_manifest(folder: Path) -> dict[str, Any]:
    """Returns the folder's manifest, which says what was embedded and whether it is finished, or {} if it has none."""
    try:
        content = (folder / MANIFEST).read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return {}
    with as_user_error(f"{folder / MANIFEST} is damaged"):
        manifest = json.loads(content)
        is_supported = manifest["format"] <= FORMAT
    require(is_supported, f"{folder} is from a newer dsclip. Upgrade dsclip to read it.")
    return manifest


def write_manifest(folder: Path, content: dict[str, Any]) -> None:
    with atomic_write(folder / MANIFEST) as temporary_file:
        temporary_file.write_text(json.dumps(content | {"format": FORMAT}, indent=1))


class StoredRows(Protocol):
    """Anything from which a step can read embeddings that were computed before."""

    def look_up(self, side: str, sample_ids: np.ndarray, caption_numbers: np.ndarray, /) -> np.ndarray:
        """Returns one embedding for each of these samples."""


class EmbeddingStore:
    """Reads a folder of finished embeddings through memory maps."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.manifest = folder, read_manifest(folder)
        require(self.manifest.get("finished"), f"{folder} is not finished. Give the command that began it again.")
        self.checksums, self.caption_starts = self._open("checksums"), self._open("caption_starts")
        """Sample i's captions are those from `caption_starts[i]` up to `caption_starts[i + 1]`."""
        self.vectors = {side: self._open(_ARRAY_NAMES[side]) for side in self.manifest["sides"]}
        self.thumbnails = self._open("thumbnails") if self.manifest.get("thumbnail_bytes") else None
        self._text_rows = self._open("text_rows") if self.manifest.get("merges_captions") else None
        """If equal captions are stored only once: for each caption, its row of the text embeddings."""

    def _open(self, name: str) -> np.ndarray:
        with as_user_error(f"The embeddings in {self.folder} are damaged, so delete that folder"):
            return np.asarray(np.load(self.folder / f"{name}.npy", mmap_mode="r"))

    def has_image(self, sample_id: int) -> bool:
        """Returns whether this sample's image was decoded and embedded."""
        return "image" in self.vectors and self.checksums[sample_id] != UNREADABLE

    def look_up(self, side: str, sample_ids: np.ndarray, caption_numbers: np.ndarray) -> np.ndarray:
        """Returns the embeddings of these samples' images, or of each sample's caption with the given number."""
        # Indices are clipped, because a dry run makes up sample numbers, which may lie beyond the end.
        rows = sample_ids if side == "image" else self.caption_starts.take(sample_ids, mode="clip") + caption_numbers
        if side == "text" and self._text_rows is not None:
            rows = self._text_rows.take(rows, mode="clip")
        return self.vectors[side].take(rows, axis=0, mode="clip")


@dataclass(frozen=True)
class SentenceTargets:
    """Gives the stored embedding of each sample's source sentence."""

    store: EmbeddingStore
    sentence_of_sample: np.ndarray
    """For each sample, the number of its source sentence in the store. That of a bad sample means nothing."""

    def __getitem__(self, sample_ids: np.ndarray) -> np.ndarray:
        # Indices are clipped, because a dry run makes up sample numbers, which may lie beyond the end.
        sentence_numbers = self.sentence_of_sample.take(sample_ids, mode="clip")
        return self.store.look_up("text", sentence_numbers, caption_numbers=np.zeros_like(sentence_numbers))

    def look_up(self, side: str, sample_ids: np.ndarray, caption_numbers: np.ndarray) -> np.ndarray:
        """Returns the samples' targets, which are the same for all their translations."""
        return self[sample_ids]


def write_rows(path: Path, parts: Iterable[np.ndarray], dtype: str, shape: tuple[int, int]) -> None:
    """Writes a .npy file that is too large to hold in memory, from consecutive blocks of its rows."""
    with atomic_write(path) as temporary_file, temporary_file.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": dtype, "fortran_order": False, "shape": shape})
        file.writelines(part.astype(dtype).tobytes() for part in parts)


class StoreWriter:
    """Fills a folder with embeddings, or continues where an earlier process stopped."""

    def __init__(self, folder: Path, description: dict[str, Any]) -> None:
        """`description` becomes the manifest.

        It needs "key", a hash of the model and the data, "sides", the towers that are run, "samples", the number of
        samples, and "width", that of an embedding.
        """
        self.folder, self._description = folder, description
        self._merges_captions = description.get("merges_captions")
        self._pieces_folder = folder / "pieces"
        piece_count = math.ceil(description["samples"] / PIECE)
        self._piece_paths = [self._pieces_folder / f"{index:07d}.npz" for index in range(piece_count)]

    def begin(self) -> list[int]:
        """Claims the folder, and returns the indices of the pieces that are still missing."""
        manifest = read_manifest(self.folder)
        if not manifest:
            has_visible_files = any(self.folder.glob("[!.]*"))
            require(not has_visible_files, f"{self.folder} is not empty. Choose another folder.")
            write_manifest(self.folder, self._description | {"finished": False})
        require(
            not manifest or manifest["key"] == self._description["key"],
            f"{self.folder} holds the embeddings of another model or other data. Delete it, or choose another folder.",
        )
        if manifest.get("finished"):
            return []
        layout_keys = ("merges_captions", "thumbnail_bytes")  # Pieces with another layout cannot be joined to new ones.
        if manifest and any(manifest.get(key) != self._description.get(key) for key in layout_keys):
            remove(self._pieces_folder)
            write_manifest(self.folder, self._description | {"finished": False})
        return [index for index, path in enumerate(self._piece_paths) if not path.is_file()]

    def write_piece(
        self,
        index: int,
        vectors: dict[str, np.ndarray],
        checksums: np.ndarray,
        caption_counts: np.ndarray,
        caption_ids: np.ndarray,
        truncated_captions: int = 0,
    ) -> None:
        """Writes one piece. `vectors` holds the embeddings by side, and equal captions have equal `caption_ids`."""
        arrays: dict[str, Any] = {_ARRAY_NAMES[side]: values for side, values in vectors.items()}
        if self._merges_captions:
            arrays["distinct_ids"], first_indices = np.unique(caption_ids, return_index=True)
            arrays |= {"texts": arrays["texts"][first_indices], "caption_ids": caption_ids}
        if truncated_captions:
            arrays["truncated"] = truncated_captions
        with atomic_write(self._piece_paths[index]) as temporary_file, temporary_file.open("wb") as file:
            np.savez(file, checksums=checksums, caption_counts=caption_counts, **arrays)

    def finish(self) -> None:
        """Joins the pieces into whole arrays, unless another run that fills the same folder has done so."""
        with file_lock(self.folder / ".lock"):
            if not read_manifest(self.folder)["finished"]:
                self._join()
            remove(self._pieces_folder)

    def _from_each_piece(self, name: str) -> Any:
        """Yields the named array of each piece, in order."""
        for path in self._piece_paths:
            with as_user_error(f"{path} is damaged, so delete it"), np.load(path) as piece:
                part = piece[name]
            yield part

    def _distinct_texts(self) -> tuple[np.ndarray, Iterator[np.ndarray]]:
        """Returns each caption's row among the distinct captions, and their embeddings, one array for each piece."""
        ids_by_piece = list(self._from_each_piece("distinct_ids"))
        ids = np.concatenate(ids_by_piece)
        distinct_ids, first_indices = np.unique(ids, return_index=True)
        is_first = np.zeros(len(ids), bool)
        is_first[first_indices] = True
        # Only a caption's first occurrence is stored, so its row is the number of first occurrences before it.
        row_of_distinct = (is_first.cumsum() - 1)[first_indices]
        caption_ids_by_piece = self._from_each_piece("caption_ids")
        rows_by_piece = [row_of_distinct[distinct_ids.searchsorted(piece_ids)] for piece_ids in caption_ids_by_piece]
        piece_ends = np.cumsum([len(piece_ids) for piece_ids in ids_by_piece])
        is_first_by_piece = np.split(is_first, piece_ends[:-1])
        texts_and_masks = zip(self._from_each_piece("texts"), is_first_by_piece, strict=True)
        return np.concatenate(rows_by_piece), (texts[mask] for texts, mask in texts_and_masks)

    def _count_truncated_captions(self) -> int:
        """Returns how many captions were cut to the context length. A piece has a count only if it cut any."""
        total = 0
        for path in self._piece_paths:
            with np.load(path) as piece:
                total += int(piece.get("truncated", 0))
        return total

    def _join(self) -> None:
        """Concatenates the pieces into the store's .npy files, and marks the manifest as finished."""
        checksums = np.concatenate(list(self._from_each_piece("checksums")))
        caption_starts = np.cumsum(np.concatenate([[0], *self._from_each_piece("caption_counts")]))
        row_counts = {"image": len(checksums), "text": int(caption_starts[-1])}
        lookup_arrays = {"checksums": checksums, "caption_starts": caption_starts}
        vectors = {side: self._from_each_piece(_ARRAY_NAMES[side]) for side in self._description["sides"]}
        if self._merges_captions:
            lookup_arrays["text_rows"], vectors["text"] = self._distinct_texts()
            row_counts["text"] = int(lookup_arrays["text_rows"].max(initial=-1)) + 1
        for name, values in lookup_arrays.items():
            with atomic_write(self.folder / f"{name}.npy") as temporary_file, temporary_file.open("wb") as file:
                np.save(file, values)
        for side, parts in vectors.items():
            shape = (row_counts[side], self._description["width"])
            write_rows(self.folder / f"{_ARRAY_NAMES[side]}.npy", parts, FLOAT32, shape)
        if thumbnail_bytes := self._description.get("thumbnail_bytes"):
            shape = (row_counts["image"], thumbnail_bytes)
            write_rows(self.folder / "thumbnails.npy", self._from_each_piece("thumbnails"), UINT8, shape)
        counts = {"captions": int(caption_starts[-1]), "bad_samples": int((checksums == UNREADABLE).sum())}
        if "text" in self._description["sides"]:
            counts["truncated_captions"] = self._count_truncated_captions()
        write_manifest(self.folder, self._description | {"finished": True} | counts)

    def require_disk_space(self, missing_piece_count: int) -> None:
        """Raises if the disk cannot hold this many more pieces, so that the job fails now and not hours from now.

        Joining copies all pieces, which takes as much room again.
        """
        vector_bytes = np.dtype(np.float32).itemsize * self._description["width"]
        piece_bytes = vector_bytes * len(self._description["sides"]) * PIECE
        require_disk_space(self.folder, (missing_piece_count + len(self._piece_paths)) * piece_bytes)


def require_disk_space(folder: Path, needed_bytes: int) -> None:
    """Raises unless the folder's disk has this many bytes free."""
    free_bytes = shutil.disk_usage(folder).free
    require(
        needed_bytes <= free_bytes,
        f"The embeddings need at least {format_size(needed_bytes)} in {folder}, which has {format_size(free_bytes)}. "
        "Make room, or choose another folder: in training, with --data.embeddings_dir.",
    )
