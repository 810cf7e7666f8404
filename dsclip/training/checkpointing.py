"""Where a run resumes from, when it saves, and how it goes back after diverging.

A checkpoint counts as healthy once the step after it has been. health.json names the newest such step. Its
checkpoint is kept whatever --save.keep says, and is the one that a diverged run goes back to.
"""

import dataclasses
import re
import sys
import time
from contextlib import suppress
from functools import partial
from itertools import takewhile
from typing import Any

from dsclip.config import SaveConfig
from dsclip.errors import require
from dsclip.models.formats import open_clip_folder
from dsclip.models.model import Model
from dsclip.storage import run_folder
from dsclip.storage.checkpoint import Checkpoint, Damaged
from dsclip.storage.checkpoints import CheckpointFolder
from dsclip.storage.run_folder import RunFolder
from dsclip.training.identity import Identity
from dsclip.training.state import RunState
from dsclip.training.vitals import MIN_STEPS, Trouble, Vitals
from dsclip.utils.comm import Comm
from dsclip.utils.console import notice

# The settings that a user changes to cure a divergence.
_REMEDIES = re.compile(r"--(optim|queue|temperature|filter)\.|ds_config\.(optimizer|scheduler|gradient_clip|bf16|fp16)")


def stored_identity(folder: RunFolder, comm: Comm) -> dict[str, Any] | None:
    """The identity of the run that will be resumed from this folder, if there is one. It changes nothing."""
    record = run_folder.read_json(folder.path / run_folder.SUMMARY)
    found = record.get("identity") if record.get("finished") else None
    for path in sorted(folder.path.glob("checkpoints/step-*")):
        with suppress(Damaged):
            found = Checkpoint(path).manifest["identity"]
    return comm.exchange("stored identity", found)[0]


class Resumption:
    """What an earlier process left in the run's folder."""

    def __init__(self, folder: RunFolder, identity: Identity, steps: int, comm: Comm) -> None:
        """Claims the folder, and refuses one that holds another run or somebody else's files."""
        folder.claim()
        self._folder, self._identity, self._comm = folder, identity, comm
        self.checkpoints = CheckpointFolder(folder.path, comm)
        record = folder.read(run_folder.SUMMARY)
        saved_steps = comm.exchange("saved steps", self.checkpoints.steps())[0]
        if "identity" not in record and not saved_steps:
            folder.require_unused()
        self.vitals = self._replay_metrics()
        """As they were after `step`."""
        # Without health.json, only the metrics can tell. The weights before the first unhealthy step caused it.
        unsuspected = self.vitals.first_unhealthy_step - 2 if self.vitals.unhealthy_steps else sys.maxsize
        healthy_step = folder.read(run_folder.HEALTH).get("healthy_step", unsuspected)
        goes_back = self._has_to_go_back(record)

        self.checkpoint = self.checkpoints.newest(at_most=healthy_step if goes_back else sys.maxsize)
        self.step = 0
        """The steps that are done."""
        if self.checkpoint:
            identity.compare_with_saved(self.checkpoint.manifest["identity"], folder.path)
            self.step = self.checkpoint.manifest["step"]
        if goes_back:
            self._go_back()
        elif not self.checkpoint and "identity" in record:
            self._resume_without_checkpoint(record, steps)
        self.healthy_step = max((step for step in saved_steps if step <= min(healthy_step, self.step)), default=0)
        """That of the last healthy checkpoint, or 0."""
        if self.vitals.last_step > self.step:
            self.vitals = self._replay_metrics(until=self.step)
        has_model = (folder.path / run_folder.LAST).is_dir()
        self.is_finished = has_model and not goes_back and record.get("finished", 0) >= max(steps, self.step)

    def _replay_metrics(self, until: int = sys.maxsize) -> Vitals:
        rows = run_folder.stream_rows(self._folder.path / run_folder.METRICS) if self._comm.rank == 0 else []
        candidates = self._identity.essential["batch"] + self._identity.essential["--queue.size"]
        vitals = Vitals.replay(takewhile(lambda row: row["step"] <= until, rows), candidates)
        return Vitals(**self._comm.exchange("vitals", dataclasses.asdict(vitals))[0])

    def _has_to_go_back(self, record: dict[str, Any]) -> bool:
        """A finite loss may recover, so then only a remedy sends the run back, and being queued again does not."""
        if self.vitals.trouble is Trouble.NOT_FINITE:
            return True
        is_failing = self.vitals.collapsed_steps >= MIN_STEPS and not record.get("finished")
        old, new = record.get("identity", {}).get("adjustable", {}), self._identity.adjustable
        tries_a_remedy = any(old.get(key) != new.get(key) for key in old | new if _REMEDIES.match(key))
        return bool(self.vitals.trouble or is_failing) and tries_a_remedy

    def _go_back(self) -> None:
        self.checkpoints.set_aside_after(self.step)
        where = f"goes back to step {self.step:,}, its last healthy checkpoint"
        notice(
            f"The run diverged at step {self.vitals.first_unhealthy_step:,}, so it "
            f"{where if self.step else 'starts again: it has no healthy checkpoint'}."
        )

    def _resume_without_checkpoint(self, record: dict[str, Any], steps: int) -> None:
        path = self._folder.path
        if record.get("finished"):
            self._identity.compare_with_saved(record["identity"], path)
            self.step = record["finished"]
            require(self.step >= steps, f"{path} kept no checkpoint to go on from. Choose another --out.")
        else:
            notice(f"The run in {path} has no checkpoint to go on from, so it starts again.")


class Saver:
    """Writes a run's checkpoints and removes old ones. Every rank must call its methods."""

    def __init__(
        self,
        config: SaveConfig,
        folder: RunFolder,
        resumption: Resumption,
        identity: Identity,
        model: Model,
        global_batch: int,
        comm: Comm,
    ) -> None:
        """Call it before the model goes to the engine: it keeps pretrained weights for `dsclip export --blend`."""
        self._config, self._folder, self._checkpoints = config, folder, resumption.checkpoints
        self._identity, self._model, self._global_batch = identity, model, global_batch
        self.saved, self._saved_at = resumption.step, time.monotonic()
        self._healthy_step = resumption.healthy_step
        if model.origin != "scratch" and config.keep and not resumption.checkpoint and comm.rank == 0:
            open_clip_folder.write(self._checkpoints.path / "start", model, model.state_dict())

    def is_overdue(self) -> bool:
        """Whether --save.minutes have passed by this rank's clock."""
        return self._config.minutes > 0 and time.monotonic() - self._saved_at > 60 * self._config.minutes

    def is_due(self, step: int, steps: int, overdue: bool) -> bool:
        """Whether to save after this step. `overdue` must be the same on all ranks."""
        by_count = self._config.every > 0 and step % self._config.every == 0
        return self._config.keep > 0 and (overdue or by_count or step == steps)

    def save(self, step: int, state: RunState) -> None:
        """Write a checkpoint of the state after this step, unless there is one."""
        if not self._config.keep or step <= self.saved:
            return
        self._folder.flush()
        with state.copying():
            saved = state.state_dict()
            manifest = saved.values | {"samples": step * self._global_batch}
            manifest["identity"] = dataclasses.asdict(self._identity)
            describe = partial(open_clip_folder.describe, model=self._model)
            self._checkpoints.save(step, saved.tensors, manifest, describe)
        self.saved, self._saved_at = step, time.monotonic()
        self._checkpoints.prune(self._config.keep, self._healthy_step)

    def save_on_stop(self, step: int, state: RunState) -> str:
        """Save from the supervisor's thread, and return what to tell the user."""
        if self._config.keep and step > self.saved:
            notice(f"Saving step {step:,} before stopping.")
        self.save(step, state)
        if not self.saved:
            return "No step was saved."
        return f"Step {self.saved:,} is saved, and {self._folder.same_command} resumes."

    def judge(self, step: int, is_healthy: bool) -> None:
        """Told how the weights after this step have turned out. It matters if they are a checkpoint's."""
        if step == self.saved:
            self._healthy_step = step if is_healthy else self._healthy_step
            self._folder.write(run_folder.HEALTH, {"healthy_step": self._healthy_step})
            self._checkpoints.prune(self._config.keep, self._healthy_step)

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
