"""When a run saves, and which of its checkpoints it keeps.

A checkpoint counts as healthy once the step after it has been. health.json names the newest such step. Its
checkpoint is kept whatever --save.keep says, and is the one that a diverged run goes back to.
"""

import dataclasses
import time
from functools import partial

from dsclip.dist.comm import Comm
from dsclip.models.formats import open_clip_folder, own_folder
from dsclip.models.own.model import OwnModel
from dsclip.run.resumption import Resumption
from dsclip.run.spec import RunSpec
from dsclip.step.snapshot import Snapshot
from dsclip.storage import run_folder
from dsclip.storage.checkpoint import START, START_WEIGHTS, checksum
from dsclip.storage.history import CheckpointFolder
from dsclip.storage.run_folder import RunFolder
from dsclip.utils.console import notice


def save_start(spec: RunSpec, folder: RunFolder, comm: Comm) -> None:
    """Keep a new run's pretrained weights, before the engine rounds them. --blend and checkpoints read them."""
    is_exportable = not isinstance(spec.model, OwnModel)
    if spec.model.is_pretrained and is_exportable and spec.config.save.keep and comm.rank == 0:
        start = CheckpointFolder(folder.path, comm).path / START
        open_clip_folder.write(start, spec.model, spec.model.state_dict())


class Saver:
    """Writes a run's checkpoints and removes old ones. Every rank must call its methods."""

    def __init__(
        self, spec: RunSpec, snapshot: Snapshot, folder: RunFolder, resumption: Resumption, comm: Comm
    ) -> None:
        self._spec, self._config, self._snapshot = spec, spec.config.save, snapshot
        self._folder, self._checkpoints = folder, CheckpointFolder(folder.path, comm)
        self.saved, self._saved_at = resumption.step, time.monotonic()
        self._healthy_step = resumption.healthy_step
        self._last_held_step = spec.rule.schedule.last_held_step
        """A longer run goes on from its checkpoint."""
        reads_start = spec.model.is_mostly_frozen and self._config.keep and comm.rank == 0
        self._start = {"start_checksum": checksum(self._checkpoints.path / START_WEIGHTS)} if reads_start else {}

    def is_overdue(self) -> bool:
        """Whether --save.minutes have passed by this rank's clock."""
        return self._config.minutes > 0 and time.monotonic() - self._saved_at > 60 * self._config.minutes

    def is_due(self, step: int, overdue: bool) -> bool:
        """Whether to save after this step. `overdue` must be the same on all ranks."""
        by_count = self._config.every > 0 and step % self._config.every == 0
        relevance = self._spec.config.filter
        # A threshold may turn out to drop every pair. The run then goes back to here.
        is_last_unfiltered = relevance.threshold is not None and not relevance.teacher and step == relevance.after
        is_milestone = is_last_unfiltered or step in (self._spec.steps, self._last_held_step)
        return self._config.keep > 0 and (overdue or by_count or is_milestone)

    def save(self, step: int) -> None:
        """Write a checkpoint of the state after this step, unless there is one."""
        if not self._config.keep or step <= self.saved:
            return
        self._folder.flush()
        with self._snapshot.copying():
            saved = self._snapshot.state_dict()
            manifest = saved.values | self._start | {"samples": step * self._spec.settings.batch}
            manifest["identity"] = dataclasses.asdict(self._spec.identity)
            kind = own_folder if isinstance(self._spec.model, OwnModel) else open_clip_folder
            describe = partial(kind.describe, model=self._spec.model)
            self._checkpoints.save(step, saved.tensors, manifest, describe)
        self.saved, self._saved_at = step, time.monotonic()
        self._checkpoints.prune(self._config.keep, self._healthy_step, self._last_held_step)

    def save_on_stop(self, step: int) -> str:
        """Save from the supervisor's thread, and return what to tell the user."""
        if self._config.keep and step > self.saved:
            notice(f"Saving step {step:,} before stopping.")
        self.save(step)
        if not self.saved:
            return "No step was saved."
        return f"Step {self.saved:,} is saved, and {self._folder.same_command} resumes."

    def judge(self, step: int, is_healthy: bool) -> None:
        """Told how the weights after this step have turned out. It matters if they are a checkpoint's."""
        if step == self.saved:
            self._healthy_step = step if is_healthy else self._healthy_step
            self._folder.write(run_folder.HEALTH, {"healthy_step": self._healthy_step})
            self._checkpoints.prune(self._config.keep, self._healthy_step, self._last_held_step)

    def finish(self) -> None:
        """No step follows a run's last checkpoint. It is taken on trust, unless a healthy one is kept beside it."""
        if self._config.keep == 1 or not self._healthy_step:
            self.judge(self.saved, is_healthy=True)

    def way_back(self) -> str:
        """A sentence on where the run goes on from, once the user has followed some advice."""
        command = self._folder.same_command
        if not self._healthy_step:
            return f"Then {command} starts again, since there is no healthy checkpoint."
        return f"Then {command} goes on from step {self._healthy_step:,}, the last healthy checkpoint."

    def go_back(self, to_start: bool = False) -> str:
        """Set aside the checkpoints after the healthy one, so that nothing uses them. Returns `way_back`."""
        if to_start:
            self._healthy_step = 0
        self._checkpoints.set_aside_after(self._healthy_step)
        return self.way_back()
