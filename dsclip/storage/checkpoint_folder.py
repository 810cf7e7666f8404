"""A run's checkpoints/ folder.

A checkpoint is written as a draft, under a hidden name, and gets its final name once every rank's part is on disk.
"""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from dsclip.dist.comm import Comm
from dsclip.errors import UserError, first_line
from dsclip.storage.checkpoint import Checkpoint, DamagedCheckpoint, checksum, write_manifest, write_pieces
from dsclip.utils.console import notice
from dsclip.utils.files import DRAFT_SUFFIX, publish_draft, remove
from dsclip.utils.state import Pieces

DIVERGED, DECAYED = "diverged-", "decayed-"
"""The prefixes of checkpoints that were set aside: after a divergence, or because the run was made longer."""


_STEP_PATTERN = "step-" + "[0-9]" * 9


def _discard(checkpoint: Path) -> None:
    """Removes a checkpoint. It is renamed first, so that a kill halfway leaves nothing that looks like a checkpoint."""
    remove(checkpoint.rename(checkpoint.with_name(f".{checkpoint.name}{DRAFT_SUFFIX}")))


class CheckpointFolder:
    """Finds, writes and removes checkpoints. Every rank calls the methods that change the folder."""

    def __init__(self, out: Path, comm: Comm) -> None:
        self.path, self._comm = out / "checkpoints", comm

    def steps(self) -> list[int]:
        """Returns the steps that have a checkpoint, in order.

        A shared file system may show other ranks an older list.
        """
        return sorted(int(folder.name.removeprefix("step-")) for folder in self.path.glob(_STEP_PATTERN))

    def _folder(self, step: int) -> Path:
        return self.path / f"step-{step:09d}"

    def newest(self, set_aside: bool = True, at_most: int = sys.maxsize) -> Checkpoint | None:
        """Returns the newest undamaged checkpoint up to step `at_most`, or None if there is no checkpoint.

        Damaged ones are reported, and with `set_aside` renamed. Raises if all are damaged.
        """
        steps = self._comm.exchange("resume", self.steps())[0]  # All ranks go by the first rank's list.
        names = [self._folder(step).name for step in steps if step <= at_most]
        damaged_folders: list[Path] = []
        for name in reversed(names):
            cause = None
            try:
                checkpoint = Checkpoint(self.path / name)
                checkpoint.verify(self._comm.rank, self._comm.world)
            except DamagedCheckpoint as error:
                cause = str(error)
            causes_by_rank = self._comm.exchange("resume", cause)
            cause = next(filter(None, causes_by_rank), None)
            if cause is None:
                if set_aside and self._comm.rank == 0:
                    for folder in damaged_folders:
                        publish_draft(folder, folder.with_name(f"damaged-{folder.name}"))
                return checkpoint
            notice(f"The checkpoint {self.path / name} cannot be used: {cause}.")
            damaged_folders.append(self.path / name)
        if damaged_folders:
            raise UserError(f"No checkpoint in {self.path} is whole. Restore one, or remove them to start again.")
        return None

    def prune(self, keep: int, healthy_step: int, protected_step: int | None = None) -> None:
        """Removes old checkpoints.

        The newest `keep` stay, and so do the newest one up to `healthy_step` and the one of `protected_step`.
        """
        if self._comm.rank == 0 and keep:
            steps = self.steps()
            healthy_steps = [step for step in steps if step <= healthy_step]
            spared_steps = {max(healthy_steps, default=None), protected_step}
            for step in set(steps[:-keep]) - spared_steps:
                _discard(self._folder(step))

    def set_aside_after(self, step: int, prefix: str = DIVERGED) -> None:
        """Adds the prefix to the names of the checkpoints after this step. Older ones with that prefix are removed."""
        later_folders = [self._folder(saved_step) for saved_step in self.steps() if saved_step > step]
        if self._comm.rank == 0 and later_folders:
            for folder in list(self.path.glob(prefix + _STEP_PATTERN)):
                _discard(folder)
            for folder in later_folders:
                publish_draft(folder, folder.with_name(prefix + folder.name))
        self._comm.exchange("set aside")

    def save(
        self, step: int, tensors: dict[str, Pieces], manifest: dict[str, Any], write_model_files: Callable[[Path], None]
    ) -> None:
        """Writes a checkpoint. It uses no collective, so it is safe to call while another thread is in one.

        `tensors` has this rank's pieces by kind, and `write_model_files` adds the model's config to the folder.
        """
        target = self._folder(step)
        draft, is_first_rank = self.path / f".{target.name}{DRAFT_SUFFIX}", self._comm.rank == 0

        def write_local_pieces() -> dict[str, int]:
            """Writes this rank's pieces, and returns the checksum of each file by its name."""
            draft.mkdir(parents=True, exist_ok=True)
            checksums: dict[str, int] = {}
            for kind, pieces in tensors.items():
                checksums |= write_pieces(draft, kind, self._comm.rank, pieces)
            return checksums

        def commit() -> None:
            """Adds the model's files and the manifest, and gives the draft its final name."""
            write_model_files(draft)
            checksums.update({path.name: checksum(path) for path in draft.iterdir() if path.name not in checksums})
            write_manifest(draft, manifest | {"step": step, "world": self._comm.world, "files": checksums})
            publish_draft(draft, target)

        checksums_by_rank = self._on_all_ranks(write_local_pieces, draft)
        checksums = {name: value for rank_checksums in checksums_by_rank for name, value in rank_checksums.items()}
        self._on_all_ranks(commit if is_first_rank else lambda: None, draft)

    def _on_all_ranks(self, action: Callable[[], Any], draft: Path) -> list[Any]:
        """Runs the action, and returns every rank's result. If it fails on any rank, all remove the draft and raise."""
        try:
            outcome = {"result": action()}
        except (OSError, SafetensorError) as error:
            outcome = {"failure": first_line(error)}
        outcomes = self._comm.exchange("save", outcome)
        if failures := [outcome["failure"] for outcome in outcomes if "failure" in outcome]:
            remove(draft)
            raise UserError(
                f"A checkpoint could not be written to {self.path}: {failures[0]}\n"
                "Earlier checkpoints are whole. Free some space, and the same command resumes."
            )
        return [outcome["result"] for outcome in outcomes]
