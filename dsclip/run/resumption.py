"""Where a run goes on from: its newest checkpoint or, once it has diverged, its last healthy one."""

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
from dsclip.run.identity import Identity
from dsclip.run.own_parts import OWN_LOSS
from dsclip.run.same_model import require_same_model
from dsclip.run.spec import RunSpec
from dsclip.run.vitals import MIN_STEPS, Trouble, Vitals
from dsclip.storage import run_folder
from dsclip.storage.checkpoint import Checkpoint, Damaged
from dsclip.storage.history import DECAYED, CheckpointFolder
from dsclip.storage.run_folder import RunFolder
from dsclip.utils.console import notice

# The groups of flags, and the blocks of the JSON, that a user changes to cure a divergence.
_REMEDIES = {"--optim", "--queue", "--temperature", "--filter"}
_REMEDIES |= {"optimizer", "scheduler", "gradient_clipping", "bf16", "fp16"}


@dataclass(frozen=True)
class Resumption:
    checkpoint: Checkpoint | None
    step: int
    """The steps that are done."""
    healthy_step: int
    """That of the last healthy checkpoint, or 0."""
    vitals: Vitals
    """As they were after `step`."""
    is_finished: bool
    is_unchanged: bool
    """Whether the folder's record is of this same command, and the run has not diverged."""

    def continued(self, spec: RunSpec) -> RunSpec:
        """The spec, as it goes on from the checkpoint."""
        if not self.checkpoint:
            return spec
        manifest = self.checkpoint.manifest
        return spec.going_on_from(Identity(adjustable=manifest["identity"]["adjustable"]), manifest["updates"])


def earlier_identity(folder: RunFolder) -> dict[str, Any]:
    """The recorded identity of the run that will be resumed from this folder. Empty if there is none."""
    for path in sorted(folder.path.glob("checkpoints/step-*"), reverse=True):
        with suppress(Damaged):
            return upgraded_identity(Checkpoint(path).manifest["identity"], path)
    record = run_folder.read_json(folder.path / run_folder.SUMMARY)
    return _recorded_identity(record, folder) if record.get("finished") else {}


def _recorded_identity(record: dict[str, Any], folder: RunFolder) -> dict[str, Any]:
    is_a_runs = "identity" in record and "format" in record
    return upgraded_identity(record["identity"], folder.path / run_folder.LAST) if is_a_runs else {}


def find_resumption(spec: RunSpec, folder: RunFolder, comm: Comm) -> Resumption:
    """Refuses a folder that holds another run, or somebody else's files. Every rank must call it."""
    checkpoints, record = CheckpointFolder(folder.path, comm), folder.read(run_folder.SUMMARY)
    recorded = Identity(**_recorded_identity(record, folder))
    saved_steps = comm.exchange("steps", checkpoints.steps())[0]
    if not recorded.essential and not saved_steps:
        folder.require_unused()
    adjusted = spec.identity.adjusted_since(recorded)
    # A finished run goes on only if a flag asks for more.
    lengthening = {"--eval.patience"} if record.get("stopped_early") else {"--steps", "--epochs"}
    steps = record["finished"] if record.get("finished") and lengthening.isdisjoint(adjusted) else spec.steps

    def vitals_after(step: int) -> Vitals:
        replay = partial(_replay_metrics, folder.path, dataclasses.asdict(spec.identity), step)
        return Vitals(**comm.on_first_rank("vitals", lambda: dataclasses.asdict(replay())))

    vitals = vitals_after(sys.maxsize)
    healthy_step = _last_healthy_step(folder.read(run_folder.HEALTH), vitals)
    goes_back = _has_to_go_back(vitals, bool(record.get("finished")), adjusted)
    checkpoint, step = checkpoints.newest(at_most=healthy_step if goes_back else sys.maxsize), 0
    if checkpoint:
        saved = Identity(**upgraded_identity(checkpoint.manifest["identity"], checkpoint.folder))
        _require_same_run(spec, saved, folder.path, comm)
        step, held = checkpoint.manifest["step"], saved.schedule().last_held_step
        is_extended = spec.rule.schedule.shape == "wsd" and steps > saved.schedule().steps
        if is_extended and held and held < step and held in saved_steps and not goes_back:
            checkpoint, step = checkpoints.newest(at_most=held), held
            require(checkpoint and checkpoint.manifest["step"] == held, f"The checkpoint of step {held:,} is damaged.")
            comm.on_first_rank("best", partial(restore_best, folder, held))
            checkpoints.set_aside_after(held, DECAYED)
            notice(f"The run is now longer, so it goes on from step {held:,}, the last before its decay.")
    elif record.get("finished") and not goes_back:
        _require_same_run(spec, recorded, folder.path, comm)
        step = record["finished"]
        require(step >= steps, f"{folder.path} kept no checkpoint to go on from. Choose another --out.")
    elif recorded.essential and not goes_back:
        notice(
            f"The run in {folder.path} has no checkpoint to go on from, so it starts again. "
            f"Any metrics that it has move to {run_folder.DISCARDED_METRICS}."
        )
    if goes_back:
        checkpoints.set_aside_after(step)
        where = f"goes back to step {step:,}, its last healthy checkpoint"
        where = where if step else "starts again: it has no healthy checkpoint"
        notice(f"The run diverged at step {vitals.first_unhealthy_step:,}, so it {where}.")

    has_model = (folder.path / run_folder.LAST).is_dir()
    return Resumption(
        checkpoint,
        step,
        healthy_step=max((each for each in saved_steps if each <= min(healthy_step, step)), default=0),
        vitals=vitals_after(step) if vitals.last_step > step else vitals,
        is_finished=has_model and not goes_back and record.get("finished", 0) >= max(steps, step),
        is_unchanged=recorded.essential == spec.identity.essential and not adjusted and not goes_back,
    )


def _require_same_run(spec: RunSpec, saved: Identity, out: Path, comm: Comm) -> None:
    upgrade = partial(require_same_model, saved, spec.identity, spec.model, out)
    comparable = Identity(**comm.on_first_rank("start", lambda: dataclasses.asdict(upgrade())))
    spec.identity.compare_with_saved(comparable, spec.training, out)


def _has_to_go_back(vitals: Vitals, has_finished: bool, adjusted: list[str]) -> bool:
    """A finite loss may recover, so then only a remedy sends the run back, and being queued again does not."""
    if vitals.trouble is Trouble.NOT_FINITE:
        return True
    is_failing = vitals.trouble or (vitals.collapsed_steps >= MIN_STEPS and not has_finished)
    groups = {key.removeprefix("ds_config.").partition(".")[0] for key in adjusted}
    return bool(is_failing and groups & _REMEDIES)


def _replay_metrics(run: Path, identity: dict[str, Any], until: int = sys.maxsize) -> Vitals:
    rows = takewhile(lambda row: row["step"] <= until, run_folder.stream_rows(run / run_folder.METRICS))
    essential = identity["essential"]
    # Nobody knows what a user's own loss is at chance, so no value of it counts as too high.
    candidates = math.inf if OWN_LOSS in identity.get("kept", {}) else essential["batch"] + essential["--queue.size"]
    return Vitals.replay(rows, candidates, essential["--loss.kind"] == "sigmoid")


def _last_healthy_step(health: dict[str, Any], vitals: Vitals) -> int:
    """From the content of health.json or, if that is missing, from the metrics."""
    # The weights that an unhealthy step began with are those after the step before it.
    unsuspected = vitals.first_unhealthy_step - 2 if vitals.unhealthy_steps else sys.maxsize
    return health.get("healthy_step", unsuspected)


def newest_healthy(run: Path, needs_checkpoint: bool) -> Checkpoint | Path | None:
    """A run's newest weights that are finite and from before any divergence. It changes nothing."""
    checkpoints, finished = (
        CheckpointFolder(run, Comm()),
        run_folder.read_json(run / run_folder.SUMMARY).get("finished"),
    )
    last, best = run / run_folder.LAST, run / run_folder.BEST
    found = newest = checkpoints.newest(set_aside=False)
    if newest is None or (not needs_checkpoint and (finished or 0) > newest.manifest["step"]):
        # A run that failed has a model/ too.
        preferred = (last, newest, best) if finished else (best, last)
        return next((each for each in preferred if isinstance(each, Checkpoint) or (each and each.is_dir())), None)
    vitals = _replay_metrics(run, newest.manifest["identity"])
    # Under a loss that is not finite, the weights are ruined or about to be, however few the steps.
    if vitals.trouble or vitals.not_finite_steps:
        healthy_step = _last_healthy_step(run_folder.read_json(run / run_folder.HEALTH), vitals)
        found = checkpoints.newest(set_aside=False, at_most=healthy_step)
    while found and not all(tensor.isfinite().all() for tensor in found.tensors("weights").values()):
        found = checkpoints.newest(set_aside=False, at_most=found.manifest["step"] - 1)
    if not found or found.folder != newest.folder:
        diverged = f"The run diverged at step {vitals.first_unhealthy_step:,}"
        require(
            found or best.is_dir(),
            f"{diverged}, and has no healthy checkpoint. To export it anyway, name {newest.folder}.",
        )
        notice(f"{diverged}, so its {'last healthy checkpoint' if found else 'best/'} is taken.")
    return found or best
