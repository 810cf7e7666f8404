"""A run's folder: who may write to it, and its records."""

import fcntl
import json
import math
import os
import time
import uuid
from collections.abc import Iterable, Iterator
from itertools import count, takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dsclip.errors import UserError, require
from dsclip.utils.files import drafted, explained, flush_to_disk, remove_drafts, try_lock

if TYPE_CHECKING:  # reading records needs no torch
    from dsclip.dist.comm import Comm

LAST, BEST = "model", "best"
METRICS, BAD_SAMPLES, NOTICES = _LOGS = "metrics.jsonl", "bad_samples.jsonl", "notices.jsonl"
OVERLAP, OVERLAP_FORMAT = "overlap.jsonl", 2
DISCARDED_METRICS = "discarded_metrics.jsonl"
"""The rows of the steps that a run went back from."""
SUMMARY, EXAMPLES, TRACE = "run.json", "examples.json", "trace.json"
PROBE_FILE = "dsclip_probe.json"
"""In a model's folder. That of best/ holds its scores."""
CHUNKING, HEALTH, WANDB = "chunking.json", "health.json", "wandb.json"
FORMATS = {SUMMARY: 3}
"""The version of each JSON record that is past its first."""
SHARED_WITHIN_SECONDS = 10  # NFS shows another node's new file late


def _rows_and_ends(path: Path) -> Iterator[tuple[dict[str, Any], int]]:
    """Each row of a JSONL file with the offset at which it ends, without a line that a kill has torn."""
    if not path.is_file():
        return
    with path.open("rb") as file:
        end = 0
        for line in file:
            end += len(line)
            try:
                row = json.loads(line)
            except ValueError:
                continue
            if isinstance(row, dict):
                yield row, end


def stream_rows(path: Path) -> Iterator[dict[str, Any]]:
    """The rows of a JSONL file, one at a time, since a run may have millions. A missing file has none."""
    return (row for row, _ in _rows_and_ends(path))


def _cut_after(path: Path, step: int) -> list[dict[str, Any]]:
    """Drop a JSONL file's rows after this step. Metrics move to another file. Returns the remaining evaluations."""
    evaluations, length = [], 0
    for row, end in takewhile(lambda found: found[0]["step"] <= step, _rows_and_ends(path)):
        length = end
        if path.name == METRICS and "loss" not in row:
            evaluations.append(row)
    with path.open("r+b") as file:
        file.seek(length)
        if path.name == METRICS and file.peek(1).strip():
            with path.with_name(DISCARDED_METRICS).open("ab") as discarded:
                discarded.writelines(line.rstrip(b"\n") + b"\n" for line in file)
            flush_to_disk(path.with_name(DISCARDED_METRICS))
        file.truncate(length)
        file.seek(max(0, length - 1))
        if file.read() not in (b"", b"\n"):  # a kill came between a row and its line's end
            file.write(b"\n")
    return evaluations


def as_written(row: dict[str, Any]) -> dict[str, Any]:
    """JSON has no NaN, so what is not finite becomes null."""
    return {key: None if isinstance(value, float) and not math.isfinite(value) else value for key, value in row.items()}


def write_rows(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    """Write a whole JSONL file."""
    with drafted(path) as draft, draft.open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def write_json(path: Path, content: dict[str, Any]) -> None:
    """Write a JSON record with the format's version."""
    with drafted(path) as draft:
        draft.write_text(json.dumps({"format": FORMATS.get(path.name, 1)} | content, indent=1))


def read_json(path: Path) -> dict[str, Any]:
    """Read a JSON record, and refuse one of a newer format. A missing file gives an empty one."""
    if not path.is_file():
        return {}
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is damaged: {error}") from None
    require(isinstance(content, dict), f"{path} was not written by dsclip.")
    is_known = content.get("format", 1) <= FORMATS.get(path.name, 1)
    require(is_known, f"{path} is from a newer dsclip. Upgrade dsclip to read it.")
    return content


class RunFolder:
    """Only the first rank writes records."""

    def __init__(self, out: str | None, comm: "Comm") -> None:
        fresh = f"runs/{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"
        self.path = Path(out or comm.exchange("out", fresh)[0]).expanduser()
        self._comm, self._writes = comm, comm.rank == 0
        self._lock: int | None = None
        self.same_command = "the same command" if out else f"the same command with --out {self.path}"
        """For messages: what resumes this run."""

    def holds_a_run(self) -> bool:
        """Whether an earlier process has left its record or a checkpoint here. Every rank must call it."""
        return self._comm.exchange("run", (self.path / SUMMARY).exists() or any(self.path.glob("checkpoints/step-*")))[
            0
        ]

    def claim(self) -> None:
        """Refuse a folder that another live run holds, or that the ranks do not share."""
        token = uuid.uuid4().hex
        if self._writes:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                self._lock = os.open(self.path / ".lock", os.O_RDWR | os.O_CREAT, 0o666)
            except OSError as error:
                raise UserError(f"The run's folder cannot be written to. {explained(error)}") from None
            require(
                try_lock(self._lock, self.path, fcntl.lockf),  # forked workers do not inherit this kind of lock
                f"Another live run is using {self.path}. Stop it, or use another folder.",
            )
            for folder in (self.path, self.path / "checkpoints"):
                remove_drafts(folder)
            (self.path / f".{token}").touch()
        token = self._comm.exchange("claim", token)[0]
        deadline = time.monotonic() + SHARED_WITHIN_SECONDS
        while not (seen := any(self.path.glob(f".{token[:-1]}?"))) and time.monotonic() < deadline:
            time.sleep(0.2)
        blind = [rank for rank, sees in enumerate(self._comm.exchange("claim", seen)) if not sees]
        if self._writes:
            (self.path / f".{token}").unlink()
        require(not blind, f"Ranks {blind} do not see rank 0's {self.path}. Put --out on a file system that all share.")

    def require_unused(self) -> None:
        """For a folder with no run in it: what has one of a run's names there is somebody else's."""
        names = (LAST, BEST, *_LOGS, OVERLAP, SUMMARY, EXAMPLES, TRACE, CHUNKING, HEALTH, WANDB)
        taken = self._comm.exchange("unused", [name for name in names if (self.path / name).exists()])[0]
        require(
            not taken,
            f"{self.path} is not a run's folder, and a run would write over its {', '.join(taken)}. "
            "Choose another --out.",
        )

    def set_aside(self, name: str, ending: str) -> Path:
        """Rename a model's folder, if it is there, to NAME-ENDING, and return the new path."""
        names = (f"{name}-{ending}" + f"-{turn}" * (turn > 1) for turn in count(1))
        kept = next(path for path in map(self.path.joinpath, names) if not path.exists())
        if self._writes and (self.path / name).is_dir():
            (self.path / name).rename(kept)
        return kept

    def release(self) -> None:
        """Let another process claim the folder."""
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def rewind(self, step: int) -> list[dict[str, Any]]:
        """Forget what was recorded after this step. Returns the evaluation rows that remain."""
        evaluations = []
        step = step or -1  # an earlier start's score at step 0 may be another model's
        for name in _LOGS:
            if self._writes and (self.path / name).exists():
                evaluations += _cut_after(self.path / name, step)
        return self._comm.exchange("rewind", evaluations)[0]

    def append(self, name: str, rows: list[dict[str, Any]]) -> None:
        """Add rows to one of the run's JSONL files."""
        if self._writes and rows:
            with (self.path / name).open("a") as file:
                file.writelines(json.dumps(as_written(row)) + "\n" for row in rows)

    def flush(self) -> None:
        """Put the rows on disk, so that a checkpoint never outlives the rows of its steps."""
        for name in _LOGS:
            if self._writes and (self.path / name).exists():
                flush_to_disk(self.path / name)

    def read(self, name: str) -> dict[str, Any]:
        """One of the run's JSON records, as the first rank sees it. Every rank must call it."""
        return self._comm.on_first_rank("read", lambda: read_json(self.path / name))

    def write(self, name: str, content: dict[str, Any]) -> None:
        """Replace one of the run's JSON records."""
        if self._writes:
            write_json(self.path / name, content)
