"""The checkpoint format. It depends on no ZeRO stage and no number of ranks, so any layout can read any other's.

A checkpoint is a folder. Each rank writes the pieces that it holds to KIND.RANK.safetensors, where KIND is, for
example, "weights" or "queue". The key NAME@START holds the elements of the flattened tensor NAME from START on.
manifest.json lists the files with their checksums, and holds everything that is not a tensor.

The weights that the manifest lists as frozen are left out, and are read from start/ beside the checkpoint.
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
from dsclip.utils.files import atomic_write, flush_to_disk, umask_permissions
from dsclip.utils.state import Pieces, SliceReader

FORMAT = 5
_CHECKSUM_BLOCK_BYTES = 2**22
MANIFEST = "manifest.json"
START = "start"
"""The folder, beside the checkpoints, that holds the pretrained model from which the run began."""
START_WEIGHTS = f"{START}/open_clip_model.safetensors"


class DamagedCheckpoint(Exception):
    """A checkpoint cannot be used. The message says why."""


def checksum(path: Path) -> int:
    """Returns the CRC-32 of a file."""
    value = 0
    with path.open("rb") as file:
        while block := file.read(_CHECKSUM_BLOCK_BYTES):
            value = zlib.crc32(block, value)
    return value


def write_pieces(folder: Path, kind: str, rank: int, pieces: Pieces) -> dict[str, int]:
    """Writes one rank's pieces of one kind, and returns {the file's name: its checksum}."""
    path = folder / f"{kind}.{rank}.safetensors"
    with umask_permissions(path):
        tensors = {f"{name}@{start}": piece.to("cpu", copy=True) for (name, start), piece in pieces.items()}
        save_file(tensors, path)
    flush_to_disk(path)
    return {path.name: checksum(path)}


def write_manifest(folder: Path, content: dict[str, Any], version: int = FORMAT) -> None:
    """Writes the manifest, together with the format's version and a checksum of the content."""
    envelope = {"format": version, "checksum": zlib.crc32(json.dumps(content).encode()), "content": content}
    with atomic_write(folder / MANIFEST) as temporary_file:
        temporary_file.write_text(json.dumps(envelope, indent=1))


class Checkpoint:
    """Reads a checkpoint's folder.

    Opening it reads only the manifest, and raises `DamagedCheckpoint` if that is unusable.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            envelope = json.loads((folder / MANIFEST).read_bytes())
            require(
                envelope["format"] <= FORMAT,
                f"{folder} has format {envelope['format']}, from a newer dsclip. Upgrade dsclip to use it.",
            )
            if envelope["checksum"] != zlib.crc32(json.dumps(envelope["content"]).encode()):
                raise ValueError
        except (OSError, ValueError, KeyError, TypeError):
            raise DamagedCheckpoint(f"{MANIFEST} is missing or damaged") from None
        self.manifest: dict[str, Any] = envelope["content"]
        self.format: int = envelope["format"]

    def verify(self, rank: int = 0, world: int = 1) -> None:
        """Checks this rank's share of the files against their checksums. Raises `DamagedCheckpoint` if one differs."""
        for name, expected_checksum in list(self.manifest["files"].items())[rank::world]:
            if not (self.folder / name).is_file() or checksum(self.folder / name) != expected_checksum:
                raise DamagedCheckpoint(f"{name} is missing or damaged")
        if "start_checksum" in self.manifest and rank == 0:
            start_file = self.folder.absolute().parent / START_WEIGHTS
            if not start_file.is_file() or checksum(start_file) != self.manifest["start_checksum"]:
                raise DamagedCheckpoint(f"its frozen weights, {start_file}, are missing or damaged")

    def _files(self, kind: str) -> list[Path]:
        return [self.folder / name for name in self.manifest["files"] if name.startswith(f"{kind}.")]

    def pieces(self, kind: str) -> Iterator[tuple[str, int, int, Any]]:
        """Yields each stored piece's tensor name, start and rank, and a safetensors slice that reads it on demand."""
        for path in self._files(kind):
            *_, rank, _extension = path.name.split(".")
            file = safe_open(path, "pt")
            for key in file.keys():  # noqa: SIM118
                name, _, start = key.rpartition("@")
                yield name, int(start), int(rank), file.get_slice(key)

    def has(self, kind: str) -> bool:
        """Returns whether the checkpoint holds tensors of this kind, such as "momentum" or "queue"."""
        return bool(self._files(kind))

    def reader(self, kind: str) -> SliceReader:
        """Returns a function (name, start, size) that reads those elements of a flattened tensor of this kind.

        It reads nothing else from disk. State that a parameter never had reads as zeros.
        """
        pieces_by_name = defaultdict(list)
        for name, start, _, piece in self.pieces(kind):
            pieces_by_name[name].append((start, piece))

        def read(name: str, start: int, size: int) -> Tensor:
            parts = []
            for piece_start, piece in sorted(pieces_by_name[name], key=lambda entry: entry[0]):
                # The wanted elements that this piece holds, counted from its own start.
                low, high = max(start - piece_start, 0), min(start + size - piece_start, piece.get_shape()[0])
                if low < high:
                    parts.append(piece[low:high])
            return torch.cat(parts) if parts else torch.zeros(size)

        return read

    def tensors(self, kind: str) -> dict[str, Tensor]:
        """Returns the model's whole state dict from the tensors of one kind, such as "weights" or "momentum".

        A tensor that this kind lacks is taken from the weights.
        """
        read_kind, read_weights = self.reader(kind), self.reader("weights")
        names_of_kind = {name for name, *_ in self.pieces(kind)}
        frozen_names = set(self.manifest.get("frozen", ()))
        start_weights = load_file(self.folder.absolute().parent / START_WEIGHTS) if frozen_names else {}
        state = {name: start_weights[name] for name in frozen_names}
        for name, shape in self.manifest["shapes"].items():
            if name not in frozen_names:
                read = read_kind if name in names_of_kind else read_weights
                state[name] = read(name, 0, math.prod(shape)).view(shape)
        return state

    def queue_slice(self, rank: int) -> dict[str, Tensor]:
        """Returns the queue's columns as the given rank of the saved run held them."""
        tensors = load_file(self.folder / f"queue.{rank}.safetensors")
        return {key.rpartition("@")[0]: values for key, values in tensors.items()}
