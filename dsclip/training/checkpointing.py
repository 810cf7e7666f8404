"""Where a run resumes from, and when it saves."""

import dataclasses
import time
from contextlib import suppress
from functools import partial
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
from dsclip.utils.comm import Comm
from dsclip.utils.console import notice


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
        self.checkpoints = CheckpointFolder(folder.path, comm)
        self.checkpoint = self.checkpoints.newest()
        record = comm.exchange("previous", run_folder.read_json(folder.path / run_folder.SUMMARY))[0]
        self.step = 0
        """The steps that are done."""
        if self.checkpoint:
            identity.compare_with_saved(self.checkpoint.manifest["identity"], folder.path)
            self.step = self.checkpoint.manifest["step"]
        elif "identity" not in record:
            folder.require_unused()
        elif record.get("finished"):
            identity.compare_with_saved(record["identity"], folder.path)
            self.step = record["finished"]
            require(self.step >= steps, f"{folder.path} kept no checkpoint to go on from. Choose another --out.")
        else:
            notice(f"The run in {folder.path} ended before its first checkpoint, so it starts again.")
        has_model = (folder.path / run_folder.LAST).is_dir()
        self.is_finished = has_model and record.get("finished", 0) >= max(steps, self.step)


class Saver:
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
            self._checkpoints.save(step, saved.tensors, manifest, describe, self._config.keep)
        self.saved, self._saved_at = step, time.monotonic()

    def save_on_stop(self, step: int, state: RunState) -> str:
        """Save from the supervisor's thread, and return what to tell the user."""
        if self._config.keep and step > self.saved:
            notice(f"Saving step {step:,} before stopping.")
        self.save(step, state)
        return f"Step {self.saved:,} is saved, and the same command resumes." if self.saved else "No step was saved."
