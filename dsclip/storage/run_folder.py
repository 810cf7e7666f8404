"""A run's folder: the names of its files, the lock that gives it one writer, and its JSON and JSONL records."""

import fcntl
import json
import math
import os
import time
import uuid
from collections.abc import Iterable, Iterator
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dsclip.errors import UserError, require
from dsclip.utils.files import atomic_write, explain_error, flush_to_disk, remove_unfinished_writes, try_lock

if TYPE_CHECKING:  # reading records needs no torch
    from dsclip.dist.comm import Comm

FINAL_MODEL, BEST = "model", "best"
"""The folders of the final model, and of the model with the best scores."""
METRICS, BAD_SAMPLES, NOTICES = _LOGS = "metrics.jsonl", "bad_samples.jsonl", "notices.jsonl"
OVERLAP, OVERLAP_FORMAT = "overlap.jsonl", 2
DISCARDED_METRICS = "discarded_metrics.jsonl"
"""Holds the metrics of the steps that a resumed run has undone."""
SUMMARY, EXAMPLES, TRACE = "run.json", "examples.json", "trace.json"
ORIGINAL_SCORES = "original_scores"
"""The key in `SUMMARY` under which a run on sentences records the scores of the original model."""
PROBE_FILE = "dsclip_probe.json"
"""A file in a model's folder with its embeddings of fixed inputs. In best/, it also holds the model's scores."""
CHUNKING, HEALTH, WANDB = "chunking.json", "health.json", "wandb.json"
FORMATS = {SUMMARY: 3}
"""The format version of each JSON record, where that is not 1."""
SHARED_WITHIN_SECONDS = 10
"""How long a rank waits to see a file that the first rank has made. NFS shows another node's new file late."""


def _rows_and_ends(path: Path) -> Iterator[tuple[dict[str, Any], int]]:
    """Yields each row of a JSONL file, with the offset at which it ends. It skips a line that a kill has cut off."""
    if not path.is_file():
        return
    with path.open("rb") as file:
        end_offset = 0
        for line in file:
            end_offset += len(line)
            try:
                row = json.loads(line)
            except ValueError:
                continue
            if isinstance(row, dict):
                yield row, end_offset


def stream_rows(path: Path) -> Iterator[dict[str, Any]]:
    """Yields the rows of a JSONL file one at a time, since a run may have millions. A missing file has none."""
    return (row for row, _ in _rows_and_ends(path))


def _truncate_after_step(path: Path, step: int) -> list[dict[str, Any]]:
    """Removes a JSONL file's rows after this step, and returns the evaluation rows that remain.

    Rows that are removed from metrics.jsonl are appended to discarded_metrics.jsonl.
    """
    evaluations, kept_bytes = [], 0
    for row, end_offset in _rows_and_ends(path):
        if row["step"] > step:
            break
        kept_bytes = end_offset
        if path.name == METRICS and "loss" not in row:  # Only a training step's row has a loss.
            evaluations.append(row)
    with path.open("r+b") as file:
        file.seek(kept_bytes)
        if path.name == METRICS and file.peek(1).strip():
            with path.with_name(DISCARDED_METRICS).open("ab") as discarded_file:
                discarded_file.writelines(line.rstrip(b"\n") + b"\n" for line in file)
            flush_to_disk(path.with_name(DISCARDED_METRICS))
        file.truncate(kept_bytes)
        file.seek(max(0, kept_bytes - 1))
        if file.read() not in (b"", b"\n"):  # a kill came between a row and its line's end
            file.write(b"\n")
    return evaluations


def with_json_safe_numbers(row: dict[str, Any]) -> dict[str, Any]:
    """Returns the row with None in place of each number that is not finite, since JSON has no NaN."""
    return {key: None if isinstance(value, float) and not math.isfinite(value) else value for key, value in row.items()}


def write_rows(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    """Writes a whole JSONL file."""
    with atomic_write(path) as temporary_file, temporary_file.open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def write_json(path: Path, content: dict[str, Any]) -> None:
    """Writes a JSON record, together with its format version."""
    with atomic_write(path) as temporary_file:
        temporary_file.write_text(json.dumps({"format": FORMATS.get(path.name, 1)} | content, indent=1))


def read_json(path: Path) -> dict[str, Any]:
    """Reads a JSON record, or returns {} if the file is missing. Raises if it is damaged or of a newer format."""
    if not path.is_file():
        return {}
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is damaged: {error}") from None
    require(isinstance(content, dict), f"{path} was not written by dsclip.")
    is_supported = content.get("format", 1) <= FORMATS.get(path.name, 1)
    require(is_supported, f"{path} is from a newer dsclip. Upgrade dsclip to read it.")
    return content


class RunFolder:
    """The folder of one run. Every rank has this object, but only the first rank writes through it.

    The ranks also go by what the first one sees in it: `comm.exchange(...)[0]` is that rank's value.
    """

    def __init__(self, out: str | None, comm: "Comm") -> None:
        default_out = f"runs/{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"
        self.path = Path(out or comm.exchange("out", default_out)[0]).expanduser()
        self._comm, self._is_writer = comm, comm.rank == 0
        self._lock_descriptor: int | None = None
        self.resume_command_phrase = "the same command" if out else f"the same command with --out {self.path}"
        """How messages refer to the command that resumes this run."""

    def holds_a_run(self) -> bool:
        """Returns whether an earlier process has left a run.json or a checkpoint here. Every rank must call it."""
        has_run = (self.path / SUMMARY).exists() or any(self.path.glob("checkpoints/step-*"))
        return self._comm.exchange("run", has_run)[0]

    def claim(self) -> None:
        """Creates and locks the folder. Raises if another live run holds it, or if the ranks do not share it."""
        marker_name = uuid.uuid4().hex
        if self._is_writer:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                self._lock_descriptor = os.open(self.path / ".lock", os.O_RDWR | os.O_CREAT, 0o666)
            except OSError as error:
                raise UserError(f"The run's folder cannot be written to. {explain_error(error)}") from None
            # Forked workers do not inherit this kind of lock.
            has_lock = try_lock(self._lock_descriptor, self.path, fcntl.lockf)
            require(has_lock, f"Another live run is using {self.path}. Stop it, or use another folder.")
            for folder in (self.path, self.path / "checkpoints"):
                remove_unfinished_writes(folder)  # the temporary files of a killed process
            (self.path / f".{marker_name}").touch()
        marker_name = self._comm.exchange("claim", marker_name)[0]
        deadline = time.monotonic() + SHARED_WITHIN_SECONDS
        # The first rank has left a file with a random name. A rank that finds it shares the folder.
        # The wildcard makes `glob` list the folder, where a plain name would only be looked up.
        while not (is_visible := any(self.path.glob(f".{marker_name[:-1]}?"))) and time.monotonic() < deadline:
            time.sleep(0.2)
        is_visible_by_rank = self._comm.exchange("claim", is_visible)
        ranks_without_access = [rank for rank, can_see in enumerate(is_visible_by_rank) if not can_see]
        if self._is_writer:
            (self.path / f".{marker_name}").unlink()
        require(
            not ranks_without_access,
            f"Ranks {ranks_without_access} do not see rank 0's {self.path}. Put --out on a file system that all share.",
        )

    def require_unused(self) -> None:
        """Raises if the folder, which holds no run, has files that a run would overwrite."""
        names = (FINAL_MODEL, BEST, *_LOGS, OVERLAP, SUMMARY, EXAMPLES, TRACE, CHUNKING, HEALTH, WANDB)
        taken_names = self._comm.exchange("unused", [name for name in names if (self.path / name).exists()])[0]
        require(
            not taken_names,
            f"{self.path} is not a run's folder, and a run would write over its {', '.join(taken_names)}. "
            "Choose another --out.",
        )

    def set_aside(self, name: str, suffix: str) -> Path:
        """Renames a model's folder, if it exists, to NAME-SUFFIX, and returns the new path.

        If that name is taken, a number is appended.
        """
        names = (f"{name}-{suffix}-{attempt}" if attempt > 1 else f"{name}-{suffix}" for attempt in count(1))
        new_path = next(path for path in map(self.path.joinpath, names) if not path.exists())
        if self._is_writer and (self.path / name).is_dir():
            (self.path / name).rename(new_path)
        return new_path

    def release(self) -> None:
        """Unlocks the folder, so that another process can claim it."""
        if self._lock_descriptor is not None:
            os.close(self._lock_descriptor)
            self._lock_descriptor = None

    def rewind(self, step: int) -> list[dict[str, Any]]:
        """Removes the rows after this step from the run's logs. Returns the evaluation rows that remain."""
        evaluations = []
        step = step or -1  # At step 0 nothing stays, since an earlier start may have scored another model.
        for name in _LOGS:
            if self._is_writer and (self.path / name).exists():
                evaluations += _truncate_after_step(self.path / name, step)
        return self._comm.exchange("rewind", evaluations)[0]

    def append(self, name: str, rows: list[dict[str, Any]]) -> None:
        """Adds rows to one of the run's JSONL files."""
        if self._is_writer and rows:
            with (self.path / name).open("a") as file:
                file.writelines(json.dumps(with_json_safe_numbers(row)) + "\n" for row in rows)

    def flush(self) -> None:
        """Flushes the logs to disk, so that no checkpoint can survive a crash without the rows of its steps."""
        for name in _LOGS:
            if self._is_writer and (self.path / name).exists():
                flush_to_disk(self.path / name)

    def read(self, name: str) -> dict[str, Any]:
        """Returns one of the run's JSON records, as the first rank sees it. Every rank must call it."""
        return self._comm.on_first_rank("read", lambda: read_json(self.path / name))

    def write(self, name: str, content: dict[str, Any]) -> None:
        """Replaces one of the run's JSON records."""
        if self._is_writer:
            write_json(self.path / name, content)
