"""The checkpoint format. It names no ZeRO stage and no number of ranks, so any layout reads any other.

A checkpoint is a folder. Each rank writes the pieces that it holds to KIND.RANK.safetensors, under the
key NAME@START: elements of the flattened tensor NAME, from START on. manifest.json lists the files
with their checksums, and holds everything that is not a tensor.

The weights that a manifest calls frozen are left out, and read from start/ beside the checkpoint.
"""

import json
import math
import zlib
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from dsclip.errors import require
from dsclip.utils.files import drafted, flush_to_disk, with_usual_mode
from dsclip.utils.state import Pieces, Reader

FORMAT = 5
MANIFEST = "manifest.json"
START = "start"
START_WEIGHTS = f"{START}/open_clip_model.safetensors"


class Damaged(Exception):
    """A checkpoint cannot be used. The message says why."""


def checksum(path: Path) -> int:
    """The CRC-32 of a file."""
    value = 0
    with path.open("rb") as file:
        while block := file.read(2**22):
            value = zlib.crc32(block, value)
    return value


def write_pieces(folder: Path, kind: str, rank: int, pieces: Pieces) -> dict[str, int]:
    """Write one rank's pieces of one kind, and return the file's name and checksum."""
    path = folder / f"{kind}.{rank}.safetensors"
    with with_usual_mode(path):
        save_file({f"{name}@{start}": piece.to("cpu", copy=True) for (name, start), piece in pieces.items()}, path)
    flush_to_disk(path)
    return {path.name: checksum(path)}


def write_manifest(folder: Path, content: dict[str, Any], version: int = FORMAT) -> None:
    """Write the manifest, with the format's version and a checksum of its own."""
    sealed = {"format": version, "checksum": zlib.crc32(json.dumps(content).encode()), "content": content}
    with drafted(folder / MANIFEST) as draft:
        draft.write_text(json.dumps(sealed, indent=1))


class Checkpoint:
    """A checkpoint's folder, for reading. Opening it reads only the manifest."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            sealed = json.loads((folder / MANIFEST).read_bytes())
            require(
                sealed["format"] <= FORMAT,
                f"{folder} has format {sealed['format']}, from a newer dsclip. Upgrade dsclip to use it.",
            )
            if sealed["checksum"] != zlib.crc32(json.dumps(sealed["content"]).encode()):
                raise ValueError
        except (OSError, ValueError, KeyError, TypeError):
            raise Damaged(f"{MANIFEST} is missing or damaged") from None
        self.manifest: dict[str, Any] = sealed["content"]
        self.format: int = sealed["format"]

    def verify(self, rank: int = 0, world: int = 1) -> None:
        """Check this rank's part of the files, and raise `Damaged` if the checkpoint cannot be used."""
        for name, expected in list(self.manifest["files"].items())[rank::world]:
            if not (self.folder / name).is_file() or checksum(self.folder / name) != expected:
                raise Damaged(f"{name} is missing or damaged")
        if "start_checksum" in self.manifest and rank == 0:
            start = self.folder.absolute().parent / START_WEIGHTS
            if not start.is_file() or checksum(start) != self.manifest["start_checksum"]:
                raise Damaged(f"its frozen weights, {start}, are missing or damaged")

    def _files(self, kind: str) -> list[Path]:
        return [self.folder / name for name in self.manifest["files"] if name.startswith(f"{kind}.")]

    def pieces(self, kind: str) -> Iterator[tuple[str, int, int, Any]]:
        """Each stored piece's name, start and rank, with a slice that reads it on demand."""
        for path in self._files(kind):
            file, rank = safe_open(path, "pt"), int(path.name.split(".")[-2])
            for key in file.keys():  # noqa: SIM118
                name, _, start = key.rpartition("@")
                yield name, int(start), rank, file.get_slice(key)

    def has(self, kind: str) -> bool:
        """Whether it holds tensors of this kind, such as "momentum" or "queue"."""
        return bool(self._files(kind))

    def reader(self, kind: str) -> Reader:
        """Reads only the elements asked for. State that a parameter never had reads as zeros."""
        held = defaultdict(list)
        for name, start, _, piece in self.pieces(kind):
            held[name].append((start, piece))

        def read(name: str, start: int, size: int) -> Tensor:
            parts = []
            for first, piece in sorted(held[name], key=lambda entry: entry[0]):
                low, high = max(start - first, 0), min(start + size - first, piece.get_shape()[0])
                if low < high:
                    parts.append(piece[low:high])
            return torch.cat(parts) if parts else torch.zeros(size)

        return read

    def tensors(self, kind: str) -> dict[str, Tensor]:
        """The model's whole state dict, from `kind` as far as that goes, and otherwise from the weights."""
        of_kind, rest = self.reader(kind), self.reader("weights")
        held = {name for name, *_ in self.pieces(kind)}
        frozen = set(self.manifest.get("frozen", ()))
        start = load_file(self.folder.absolute().parent / START_WEIGHTS) if frozen else {}
        return {name: start[name] for name in frozen} | {
            name: (of_kind if name in held else rest)(name, 0, math.prod(shape)).view(shape)
            for name, shape in self.manifest["shapes"].items()
            if name not in frozen
        }

    def queue_slice(self, rank: int) -> dict[str, Tensor]:
        """The queue's columns as that rank held them."""
        stored = load_file(self.folder / f"queue.{rank}.safetensors")
        return {key.rpartition("@")[0]: values for key, values in stored.items()}
