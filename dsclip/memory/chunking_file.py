"""chunking.json, in which a process that ran out of memory leaves leaner chunks for later starts of its run.

The file's "chunking" applies to the next start only, since the shortage may have been temporary. But chunks that
failed in the rehearsal, the dry run before the first step, would fail at every start. Their replacement is also
stored under "lasting", and applies until a start finds more of the GPU free.
"""

import dataclasses
from pathlib import Path
from typing import Any

import torch

from dsclip.dist.comm import Comm
from dsclip.step.passes.chunks import Chunking
from dsclip.storage.run_folder import read_json, write_json

MIN_GAIN_BYTES = 2**26
"""How much more of the GPU must be free for a lasting record to be dropped. Smaller differences arise by chance."""


def _available_bytes(device: torch.device) -> int:
    """Returns the bytes of the GPU that other programs leave to this process, or 0 on a CPU."""
    if device.type != "cuda":
        return 0
    free_bytes, _ = torch.cuda.mem_get_info(device)
    return free_bytes + torch.cuda.memory_reserved(device)


class ChunkingFile:
    """Reads and writes chunking.json."""

    def __init__(self, path: Path, settings_key: str, comm: Comm) -> None:
        """Reads the file, and ignores a record made under another `settings_key`. Every rank must call it."""
        self.path, self._settings_key, self._comm = path, settings_key, comm
        self._available_bytes_by_rank = comm.exchange("room", _available_bytes(comm.device))
        record = comm.exchange("chunking", read_json(path))[0]  # all ranks follow what rank 0 read
        self._needs_clearing = bool(record)
        """Whether the file holds a record that `after_step` has yet to clear."""
        if record.get("settings") != settings_key or self._has_more_memory(record.get("lasting")):
            record = {}
        self._lasting_record = record.get("lasting")
        self.chunking = Chunking(**record["chunking"]) if record else None
        """The chunking that this start uses instead of the planned one, if any."""

    def _has_more_memory(self, lasting_record: dict[str, Any] | None) -> bool:
        """Returns whether the rank that ran out has clearly more GPU memory now than it had then."""
        if lasting_record is None:
            return False
        bytes_now, bytes_at_failure = self._available_bytes_by_rank[lasting_record["rank"]], lasting_record["room"]
        return bytes_now > bytes_at_failure + MIN_GAIN_BYTES

    def record(self, leaner_chunking: Chunking, in_rehearsal: bool) -> None:
        """Saves leaner chunks. The rank that ran out calls it, since rank 0 may know nothing of the failure."""
        chunking, rank = dataclasses.asdict(leaner_chunking), self._comm.rank
        if in_rehearsal:
            self._lasting_record = {"chunking": chunking, "rank": rank, "room": self._available_bytes_by_rank[rank]}
        self._write(chunking)

    def _write(self, chunking: dict[str, Any]) -> None:
        write_json(self.path, {"settings": self._settings_key, "chunking": chunking, "lasting": self._lasting_record})

    def after_step(self) -> None:
        """Once a step has worked, removes all but the lasting record from the file. Every rank must call it."""
        if not self._needs_clearing:
            return
        self._needs_clearing = False
        if self._comm.rank == 0 and self._lasting_record:
            self._write(self._lasting_record["chunking"])
        elif self._comm.rank == 0:
            self.path.unlink(missing_ok=True)
        self._comm.exchange("chunking")  # a barrier, so that no rank writes a new record before that is done
