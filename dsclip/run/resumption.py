"""Finds the checkpoint that a run resumes from: its newest one or, after a divergence, its last healthy one.

A run's identity is the record of its settings. A checkpoint that is set aside is renamed, so that no run resumes
from it.
"""

import dataclasses
import math
import sys
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any

from dsclip.dist.comm import Comm
from dsclip.errors import require
from dsclip.migrate.runs import upgraded_identity
from dsclip.run.before_decay import restore_best
from dsclip.run.custom_parts import CUSTOM_LOSS
from dsclip.run.health_state import MIN_STEPS, Divergence, HealthState
from dsclip.run.identity import Identity
from dsclip.run.same_model import require_same_model
from dsclip.run.spec import RunSpec
from dsclip.storage import run_folder
from dsclip.storage.checkpoint import Checkpoint, DamagedCheckpoint
from dsclip.storage.checkpoint_folder import DECAYED, CheckpointFolder
from dsclip.storage.run_folder import RunFolder
from dsclip.utils.console import notice

# The groups of flags, and the blocks of the JSON, that a user changes to cure a divergence.
_REMEDY_GROUPS = {"--optim", "--queue", "--temperature", "--filter"}
_REMEDY_GROUPS |= {"optimizer", "scheduler", "gradient_clipping", "bf16", "fp16"}
_NO_STEP_LIMIT = sys.maxsize


@dataclass(frozen=True)
class Resumption:
    """The point from which a run continues. For a new run, that is step 0 without a checkpoint."""

    checkpoint: Checkpoint | None
    steps_done: int
    healthy_step: int
    """The step of the last healthy checkpoint, or 0 if there is none."""
    health_state: HealthState
    """The run's health after `steps_done` steps."""
    is_finished: bool
    is_unchanged: bool
    """Whether the folder's run.json records the same settings as this command, and the run has not diverged."""

    def resumed_spec(self, spec: RunSpec) -> RunSpec:
        """Returns the spec with a learning-rate schedule that continues the checkpoint's."""
        if not self.checkpoint:
            return spec
        manifest = self.checkpoint.manifest
        saved_identity = Identity(adjustable=manifest["identity"]["adjustable"])
        return spec.with_continued_schedule(saved_identity, manifest["updates"])


def earlier_identity(folder: RunFolder) -> dict[str, Any]:
    """Returns the stored identity of the run that would be resumed from this folder, or {} if there is none."""
    for path in sorted(folder.path.glob("checkpoints/step-*"), reverse=True):
        with suppress(DamagedCheckpoint):
            return upgraded_identity(Checkpoint(path).manifest["identity"], path)
    record = run_folder.read_json(folder.path / run_folder.SUMMARY)
    return _recorded_identity(record, folder) if record.get("finished") else {}


def _recorded_identity(record: dict[str, Any], folder: RunFolder) -> dict[str, Any]:
    """Returns the identity in the content of run.json, in today's format, or {} if dsclip did not write that file."""
    is_run_record = "identity" in record and "format" in record
    return upgraded_identity(record["identity"], folder.path / run_folder.FINAL_MODEL) if is_run_record else {}


def find_resumption(spec: RunSpec, folder: RunFolder, comm: Comm) -> Resumption:
    """Decides where the run continues, and sets aside the checkpoints after that point. Every rank must call it.

    Raises if the folder holds a different run, or files that are not dsclip's.
    """
    checkpoints, record = CheckpointFolder(folder.path, comm), folder.read(run_folder.SUMMARY)
    recorded_identity = Identity.from_record(_recorded_identity(record, folder))
    saved_steps = comm.exchange("steps", checkpoints.steps())[0]  # All ranks go by the first rank's list.
    if recorded_identity.is_empty and not saved_steps:
        folder.require_unused()
    changed_settings = spec.identity.adjusted_since(recorded_identity)
    # A finished run continues only if a flag asks for more.
    finished_step = record.get("finished", 0)  # It is 0 if the run has not finished.
    length_flags = {"--eval.patience"} if record.get("stopped_early") else {"--steps", "--epochs"}
    stays_finished = finished_step and length_flags.isdisjoint(changed_settings)
    target_steps = finished_step if stays_finished else spec.steps

    def health_after(step: int) -> HealthState:
        """Replays the metrics up to this step on the first rank, and gives all ranks the result."""
        replay = partial(_replay_metrics, folder.path, spec.identity.as_record(), step)
        return HealthState(**comm.on_first_rank("vitals", lambda: dataclasses.asdict(replay())))

    health_state = health_after(_NO_STEP_LIMIT)
    healthy_step = _last_healthy_step(folder.read(run_folder.HEALTH), health_state)
    rolls_back = _must_roll_back(health_state, bool(finished_step), changed_settings)
    checkpoint = checkpoints.newest(at_most=healthy_step if rolls_back else _NO_STEP_LIMIT)
    step = 0
    if checkpoint:
        saved_identity = Identity.from_record(upgraded_identity(checkpoint.manifest["identity"], checkpoint.folder))
        _require_same_run(spec, saved_identity, folder.path, comm)
        step, step_before_decay = checkpoint.manifest["step"], saved_identity.schedule().last_stable_step
        # A warmup-stable-decay ("wsd") run that is made longer goes back to where its learning rate began to decay.
        is_extended = spec.rule.schedule.shape == "wsd" and target_steps > saved_identity.schedule().steps
        can_undo_decay = step_before_decay in saved_steps and not rolls_back
        if is_extended and can_undo_decay and step_before_decay and step_before_decay < step:
            checkpoint, step = _undo_decay(step_before_decay, checkpoints, folder, comm), step_before_decay
    elif finished_step and not rolls_back:
        _require_same_run(spec, recorded_identity, folder.path, comm)
        step = finished_step
        require(step >= target_steps, f"{folder.path} kept no checkpoint to go on from. Choose another --out.")
    elif not recorded_identity.is_empty and not rolls_back:
        notice(
            f"The run in {folder.path} has no checkpoint to go on from, so it starts again. "
            f"Any metrics that it has move to {run_folder.DISCARDED_METRICS}."
        )
    if rolls_back:
        checkpoints.set_aside_after(step)
        if step:
            outcome = f"goes back to step {step:,}, its last healthy checkpoint"
        else:
            outcome = "starts again: it has no healthy checkpoint"
        notice(f"The run diverged at step {health_state.first_unhealthy_step:,}, so it {outcome}.")

    has_model = (folder.path / run_folder.FINAL_MODEL).is_dir()
    healthy_saved_steps = [saved_step for saved_step in saved_steps if saved_step <= min(healthy_step, step)]
    has_same_settings = recorded_identity.essential == spec.identity.essential and not changed_settings
    return Resumption(
        checkpoint=checkpoint,
        steps_done=step,
        healthy_step=max(healthy_saved_steps, default=0),
        health_state=health_after(step) if health_state.last_step > step else health_state,
        is_finished=has_model and not rolls_back and finished_step >= max(target_steps, step),
        is_unchanged=has_same_settings and not rolls_back,
    )


def _undo_decay(step: int, checkpoints: CheckpointFolder, folder: RunFolder, comm: Comm) -> Checkpoint | None:
    """Sets aside what was saved after `step`, the last before the learning rate decayed. Returns its checkpoint."""
    checkpoint = checkpoints.newest(at_most=step)
    require(checkpoint and checkpoint.manifest["step"] == step, f"The checkpoint of step {step:,} is damaged.")
    comm.on_first_rank("best", partial(restore_best, folder, step))
    checkpoints.set_aside_after(step, DECAYED)
    notice(f"The run is now longer, so it goes on from step {step:,}, the last before its decay.")
    return checkpoint


def _require_same_run(spec: RunSpec, saved_identity: Identity, out: Path, comm: Comm) -> None:
    """Raises unless the saved run has the spec's starting model, essential settings and data."""

    def check_model() -> dict[str, Any]:
        return require_same_model(saved_identity, spec.identity, spec.model, out).as_record()

    comparable_identity = Identity.from_record(comm.on_first_rank("start", check_model))
    spec.identity.compare_with_saved(comparable_identity, spec.training, out)


def _must_roll_back(health_state: HealthState, has_finished: bool, changed_settings: list[str]) -> bool:
    """Returns whether the run must go back to its last healthy checkpoint.

    A loss that is not finite always sends it back. A finite loss may recover, so the run then goes back only if the
    user has changed a setting that could cure it, and not when a scheduler merely restarts the job.
    """
    if health_state.divergence is Divergence.NOT_FINITE:
        return True
    is_failing = health_state.divergence or (health_state.collapsed_steps >= MIN_STEPS and not has_finished)
    # The group of "--optim.lr" is "--optim", and that of "ds_config.fp16.enabled" is "fp16".
    changed_groups = {key.removeprefix("ds_config.").partition(".")[0] for key in changed_settings}
    return bool(is_failing and changed_groups & _REMEDY_GROUPS)


def _replay_metrics(run_path: Path, identity_record: dict[str, Any], last_step: int = _NO_STEP_LIMIT) -> HealthState:
    """Returns the run's health after step `last_step`, computed from its metrics.jsonl."""
    rows = takewhile(lambda row: row["step"] <= last_step, run_folder.stream_rows(run_path / run_folder.METRICS))
    identity = Identity.from_record(identity_record)
    if CUSTOM_LOSS in identity.pinned_settings:
        candidates = math.inf  # A custom loss's value at chance is unknown, so no value counts as too high.
    else:
        candidates = identity.essential["batch"] + identity.essential["--queue.size"]
    is_sigmoid_loss = identity.essential["--loss.kind"] == "sigmoid"
    return HealthState.replay(rows, candidates, sums_positives=is_sigmoid_loss)


def _last_healthy_step(health_record: dict[str, Any], health_state: HealthState) -> int:
    """Returns the last step that left healthy weights: from health.json or, if that is missing, from the metrics."""
    # If step N is the first unhealthy one, then the weights after step N - 1, which it began with, are suspect too.
    step_from_metrics = health_state.first_unhealthy_step - 2 if health_state.unhealthy_steps else _NO_STEP_LIMIT
    return health_record.get("healthy_step", step_from_metrics)


def _has_finite_weights(checkpoint: Checkpoint) -> bool:
    return all(tensor.isfinite().all() for tensor in checkpoint.tensors("weights").values())


def newest_healthy(run_path: Path, needs_checkpoint: bool) -> Checkpoint | Path | None:
    """Returns a run's newest weights that are finite and from before any divergence. It changes no file.

    The result is a checkpoint, a model folder, or None if the run has neither. With `needs_checkpoint`, the newest
    checkpoint is preferred even to a later model/.
    """
    checkpoints = CheckpointFolder(run_path, Comm())
    finished_step = run_folder.read_json(run_path / run_folder.SUMMARY).get("finished") or 0
    final_folder, best_folder = run_path / run_folder.FINAL_MODEL, run_path / run_folder.BEST
    checkpoint = newest = checkpoints.newest(set_aside=False)
    if newest is None:
        # A run that failed has a model/ too, so that comes first only if the run finished.
        model_folders = (final_folder, best_folder) if finished_step else (best_folder, final_folder)
        return next((model_folder for model_folder in model_folders if model_folder.is_dir()), None)
    if not needs_checkpoint and finished_step > newest.manifest["step"]:
        return final_folder if final_folder.is_dir() else newest
    health_state = _replay_metrics(run_path, newest.manifest["identity"])
    # Under a loss that is not finite, the weights are ruined or about to be, however few the steps.
    if health_state.divergence or health_state.not_finite_steps:
        healthy_step = _last_healthy_step(run_folder.read_json(run_path / run_folder.HEALTH), health_state)
        checkpoint = checkpoints.newest(set_aside=False, at_most=healthy_step)
    while checkpoint and not _has_finite_weights(checkpoint):
        checkpoint = checkpoints.newest(set_aside=False, at_most=checkpoint.manifest["step"] - 1)
    if not checkpoint or checkpoint.folder != newest.folder:
        diagnosis = f"The run diverged at step {health_state.first_unhealthy_step:,}"
        require(
            checkpoint or best_folder.is_dir(),
            f"{diagnosis}, and has no healthy checkpoint. To export it anyway, name {newest.folder}.",
        )
        notice(f"{diagnosis}, so its {'last healthy checkpoint' if checkpoint else 'best/'} is taken.")
    return checkpoint or best_folder
