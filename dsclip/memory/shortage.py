"""What a process that had to end for lack of memory leaves to later starts, in chunking.json.

Its `chunking` serves the next start alone, since the shortage may have passed. But what failed in the rehearsal would
fail at every start, so those chunks are `lasting`: they hold until a start finds more of the GPU free.
"""

import dataclasses
from pathlib import Path
from typing import Any

import torch

from dsclip.dist.comm import Comm
from dsclip.step.passes.chunks import Chunking
from dsclip.storage.run_folder import read_json, write_json

MORE_ROOM_BYTES = 2**26
"""Less than this may differ between two starts by chance."""


def _room(device: torch.device) -> int:
    """The bytes of the GPU that other programs leave to this process."""
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) if device.type == "cuda" else 0


class Shortage:
    def __init__(self, file: Path, settings: str, comm: Comm) -> None:
        """A record holds only for the `settings` that it was made with. Every rank must call it."""
        self.file, self._settings, self._comm = file, settings, comm
        self._rooms = comm.exchange("room", _room(comm.device))
        stored = comm.exchange("chunking", read_json(file))[0]
        self._is_spent = not stored
        if stored.get("settings") != settings or self._has_more_room(stored.get("lasting")):
            stored = {}
        self._lasting = stored.get("lasting")
        self.chunking = Chunking(**stored["chunking"]) if stored else None
        """What this start uses in place of the plan."""

    def _has_more_room(self, lasting: dict[str, Any] | None) -> bool:
        return lasting is not None and self._rooms[lasting["rank"]] > lasting["room"] + MORE_ROOM_BYTES

    def record(self, leaner: Chunking, in_rehearsal: bool) -> None:
        """The rank that ran out calls it, since the first may know nothing of the failure."""
        chunking, rank = dataclasses.asdict(leaner), self._comm.rank
        if in_rehearsal:
            self._lasting = {"chunking": chunking, "rank": rank, "room": self._rooms[rank]}
        self._write(chunking)

    def _write(self, chunking: dict[str, Any]) -> None:
        write_json(self.file, {"settings": self._settings, "chunking": chunking, "lasting": self._lasting})

    def after_step(self) -> None:
        """Once a step has worked, keep only what lasts. Every rank must call it."""
        if self._is_spent:
            return
        self._is_spent = True
        if self._comm.rank == 0 and self._lasting:
            self._write(self._lasting["chunking"])
        elif self._comm.rank == 0:
            self.file.unlink(missing_ok=True)
        self._comm.exchange("chunking")  # before any rank can write it anew
