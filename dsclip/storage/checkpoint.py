"""The checkpoint format. It names no ZeRO stage and no number of ranks, so any layout reads any other.

A checkpoint is a folder. Each rank writes the pieces that it holds to KIND.RANK.safetensors, under the
key NAME@START: elements of the flattened tensor NAME, from START on. manifest.json lists the files
with their checksums, and holds everything that is not a tensor.
"""

import json
import math
import zlib
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from dsclip.engine.masters import Reader
from dsclip.errors import require
from dsclip.utils.files import flush_to_disk

FORMAT = 1
MANIFEST = "manifest.json"
Pieces = dict[tuple[str, int], Tensor]


class Damaged(Exception):
    pass


def checksum(path: Path) -> int:
    value = 0
    with path.open("rb") as file:
        while block := file.read(2**22):
            value = zlib.crc32(block, value)
    return value


def write_pieces(folder: Path, kind: str, rank: int, pieces: Pieces) -> dict[str, int]:
    """Returns the file's name and checksum."""
    path = folder / f"{kind}.{rank}.safetensors"
    save_file({f"{name}@{start}": piece.to("cpu", copy=True) for (name, start), piece in pieces.items()}, path)
    flush_to_disk(path)
    return {path.name: checksum(path)}


def write_manifest(folder: Path, content: dict[str, Any]) -> None:
    sealed = {"format": FORMAT, "checksum": zlib.crc32(json.dumps(content).encode()), "content": content}
    (folder / MANIFEST).write_text(json.dumps(sealed, indent=1))


class Checkpoint:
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

    def verify(self, rank: int = 0, world: int = 1) -> None:
        """Check this rank's share of the files."""
        for name, expected in list(self.manifest["files"].items())[rank::world]:
            if not (self.folder / name).is_file() or checksum(self.folder / name) != expected:
                raise Damaged(f"{name} is missing or damaged")

    def _files(self, kind: str) -> list[Path]:
        return [self.folder / name for name in self.manifest["files"] if name.startswith(f"{kind}.")]

    def has(self, kind: str) -> bool:
        return bool(self._files(kind))

    def reader(self, kind: str) -> Reader:
        """Reads only the elements asked for. State that a parameter never had reads as zeros."""
        held = defaultdict(list)
        for path in self._files(kind):
            file = safe_open(path, "pt")
            for key in file.keys():  # noqa: SIM118
                name, _, start = key.rpartition("@")
                held[name].append((int(start), file.get_slice(key)))

        def read(name: str, start: int, size: int) -> Tensor:
            parts = []
            for first, piece in sorted(held[name], key=lambda entry: entry[0]):
                low, high = max(start - first, 0), min(start + size - first, piece.get_shape()[0])
                if low < high:
                    parts.append(piece[low:high])
            return torch.cat(parts) if parts else torch.zeros(size)

        return read

    def tensors(self, kind: str) -> dict[str, Tensor]:
        """The model's whole state dict, with its trained parameters taken from `kind`."""
        trained, rest = self.reader(kind), self.reader("weights")
        return {
            name: (trained if name in self.manifest["trained"] else rest)(name, 0, math.prod(shape)).view(shape)
            for name, shape in self.manifest["shapes"].items()
        }

    def queue_slice(self, rank: int) -> dict[str, Tensor]:
        stored = load_file(self.folder / f"queue.{rank}.safetensors")
        return {key.rpartition("@")[0]: values for key, values in stored.items()}
