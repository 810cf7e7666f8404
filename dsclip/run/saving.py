"""Decides when a run saves a checkpoint, and which checkpoints it keeps.

A checkpoint counts as healthy once the step after it has been healthy. health.json names the newest such checkpoint. It
is kept whatever --save.keep says, because a diverged run goes back to it.
"""

import time
from functools import partial

from dsclip.dist.comm import Comm
from dsclip.models.custom.model import CustomModel
from dsclip.models.formats import custom_folder, open_clip_folder
from dsclip.run.resumption import Resumption
from dsclip.run.spec import RunSpec
from dsclip.step.snapshot import Snapshot
from dsclip.storage import run_folder
from dsclip.storage.checkpoint import START, START_WEIGHTS, checksum
from dsclip.storage.checkpoint_folder import CheckpointFolder
from dsclip.storage.run_folder import RunFolder
from dsclip.utils.console import notice


def save_start(spec: RunSpec, folder: RunFolder, comm: Comm) -> None:
    """Saves a new run's pretrained weights to checkpoints/start/, before the engine rounds them.

    --blend reads them, and so do checkpoints that leave out their frozen weights.
    """
    is_exportable = not isinstance(spec.model, CustomModel)
    if spec.model.is_pretrained and is_exportable and spec.config.save.keep and comm.rank == 0:
        start_folder = CheckpointFolder(folder.path, comm).path / START
        open_clip_folder.write(start_folder, spec.model, spec.model.state_dict())


class Saver:
    """Writes a run's checkpoints and removes old ones. Every rank must call its methods."""

    def __init__(
        self, spec: RunSpec, snapshot: Snapshot, folder: RunFolder, resumption: Resumption, comm: Comm
    ) -> None:
        self._spec, self._save_config, self._snapshot = spec, spec.config.save, snapshot
        self._folder, self._checkpoints = folder, CheckpointFolder(folder.path, comm)
        self._saved_step, self._last_save_time = resumption.steps_done, time.monotonic()
        self._healthy_step = resumption.healthy_step
        """The step of the last healthy checkpoint, or 0 if there is none."""
        self._last_step_before_decay = spec.rule.schedule.last_stable_step
        """This step's checkpoint is always kept, because a run that is made longer continues from it."""
        self._start_checksum_entry: dict[str, int] = {}
        """For the manifests of checkpoints that leave their frozen weights to checkpoints/start/: its checksum."""
        if spec.model.is_mostly_frozen and self._save_config.keep and comm.rank == 0:
            self._start_checksum_entry["start_checksum"] = checksum(self._checkpoints.path / START_WEIGHTS)

    def is_overdue(self) -> bool:
        """Returns whether --save.minutes have passed since the last save, by this rank's clock."""
        interval_seconds = 60 * self._save_config.minutes
        return interval_seconds > 0 and time.monotonic() - self._last_save_time > interval_seconds

    def is_due(self, step_number: int, is_overdue: bool) -> bool:
        """Returns whether to save after this step. `is_overdue` must be the same on all ranks."""
        is_periodic = self._save_config.every > 0 and step_number % self._save_config.every == 0
        filter_config = self._spec.config.filter
        # The filter's threshold may turn out to drop every pair. The run then needs a checkpoint from before it.
        filters_by_own_threshold = filter_config.threshold is not None and not filter_config.teacher
        is_last_unfiltered = filters_by_own_threshold and step_number == filter_config.after
        is_milestone = is_last_unfiltered or step_number in (self._spec.steps, self._last_step_before_decay)
        return self._save_config.keep > 0 and (is_overdue or is_periodic or is_milestone)

    def save(self, step_number: int) -> None:
        """Writes a checkpoint of the state after this step, unless there is one already."""
        if not self._save_config.keep or step_number <= self._saved_step:
            return
        self._folder.flush()
        with self._snapshot.copying():
            state = self._snapshot.state_dict()
            manifest = state.values | self._start_checksum_entry
            manifest["samples"] = step_number * self._spec.settings.batch
            manifest["identity"] = self._spec.identity.as_record()
            folder_format = custom_folder if isinstance(self._spec.model, CustomModel) else open_clip_folder
            write_model_files = partial(folder_format.write_description, model=self._spec.model)
            self._checkpoints.save(step_number, state.tensors, manifest, write_model_files)
        self._saved_step, self._last_save_time = step_number, time.monotonic()
        self._checkpoints.prune(self._save_config.keep, self._healthy_step, self._last_step_before_decay)

    def save_on_stop(self, step_number: int) -> str:
        """Saves from the supervisor's thread after a stop signal, and returns a message for the user."""
        if self._save_config.keep and step_number > self._saved_step:
            notice(f"Saving step {step_number:,} before stopping.")
        self.save(step_number)
        if not self._saved_step:
            return "No step was saved."
        return f"Step {self._saved_step:,} is saved, and {self._folder.resume_command_phrase} resumes."

    def record_health(self, step_number: int, is_healthy: bool) -> None:
        """Records whether the checkpoint of this step proved healthy. Only the newest checkpoint is judged."""
        if step_number == self._saved_step:
            if is_healthy:
                self._healthy_step = step_number
            self._folder.write(run_folder.HEALTH, {"healthy_step": self._healthy_step})
            self._checkpoints.prune(self._save_config.keep, self._healthy_step, self._last_step_before_decay)

    def finish(self) -> None:
        """Marks the final checkpoint as healthy, unless an earlier healthy one is kept beside it.

        No step follows the final checkpoint, so nothing else can prove it healthy.
        """
        if self._save_config.keep == 1 or not self._healthy_step:
            self.record_health(self._saved_step, is_healthy=True)

    def describe_resumption(self) -> str:
        """Returns a sentence that says where the run would resume. It is meant to follow a piece of advice."""
        command = self._folder.resume_command_phrase
        if not self._healthy_step:
            return f"Then {command} starts again, since there is no healthy checkpoint."
        return f"Then {command} goes on from step {self._healthy_step:,}, the last healthy checkpoint."

    def roll_back(self, to_start: bool = False) -> str:
        """Sets aside the checkpoints after the last healthy one, or all with `to_start`.

        Returns the sentence of `describe_resumption`.
        """
        if to_start:
            self._healthy_step = 0
        self._checkpoints.set_aside_after(self._healthy_step)
        return self.describe_resumption()
