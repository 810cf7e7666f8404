"""Where a run goes on from: its newest checkpoint or, once it has diverged, its last healthy one."""

import dataclasses
import re
import sys
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import Any

from dsclip.errors import require
from dsclip.storage import run_folder
from dsclip.storage.checkpoint import Checkpoint, Damaged
from dsclip.storage.checkpoints import CheckpointFolder
from dsclip.storage.run_folder import RunFolder
from dsclip.training.identity import Identity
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


def _replay_metrics(run: Path, essential: dict[str, Any], until: int = sys.maxsize) -> Vitals:
    rows = takewhile(lambda row: row["step"] <= until, run_folder.stream_rows(run / run_folder.METRICS))
    return Vitals.replay(rows, candidates=essential["batch"] + essential["--queue.size"])


def _last_healthy_step(health: dict[str, Any], vitals: Vitals) -> int:
    """From the content of health.json. For a run that has none, only the metrics can tell."""
    # The weights that an unhealthy step began with are those after the step before it.
    unsuspected = vitals.first_unhealthy_step - 2 if vitals.unhealthy_steps else sys.maxsize
    return health.get("healthy_step", unsuspected)


def checkpoint_to_export(run: Path) -> Checkpoint | None:
    """A run's newest checkpoint or, if the run has diverged, its last healthy one. It changes nothing."""
    checkpoints = CheckpointFolder(run, Comm())
    newest = checkpoints.newest(set_aside=False)
    if newest is None or not (vitals := _replay_metrics(run, newest.manifest["identity"]["essential"])).trouble:
        return newest
    healthy_step = _last_healthy_step(run_folder.read_json(run / run_folder.HEALTH), vitals)
    healthy = checkpoints.newest(set_aside=False, at_most=healthy_step)
    diverged = f"The run diverged at step {vitals.first_unhealthy_step:,}"
    require(healthy, f"{diverged}, and has no healthy checkpoint. To export it anyway, name {newest.folder}.")
    notice(f"{diverged}, so its last healthy checkpoint is taken.")
    return healthy


class Resumption:
    """What an earlier process left in the run's folder."""

    def __init__(self, folder: RunFolder, identity: Identity, steps: int, comm: Comm) -> None:
        """Claims the folder, and refuses one that holds another run or somebody else's files."""
        folder.claim()
        self._folder, self._identity, self._comm = folder, identity, comm
        self.checkpoints = CheckpointFolder(folder.path, comm)
        record = folder.read(run_folder.SUMMARY)
        patience = "--eval.patience"
        if record.get("stopped_early") and record["identity"]["adjustable"][patience] == identity.adjustable[patience]:
            steps = record["finished"]
        saved_steps = comm.exchange("saved steps", self.checkpoints.steps())[0]
        if "identity" not in record and not saved_steps:
            folder.require_unused()
        self.vitals = self._read_vitals()
        """As they were after `step`."""
        healthy_step = _last_healthy_step(folder.read(run_folder.HEALTH), self.vitals)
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
            self.vitals = self._read_vitals(until=self.step)
        has_model = (folder.path / run_folder.LAST).is_dir()
        self.is_finished = has_model and not goes_back and record.get("finished", 0) >= max(steps, self.step)

    def _read_vitals(self, until: int = sys.maxsize) -> Vitals:
        """The first rank reads them for all."""
        fields = None
        if self._comm.rank == 0:
            fields = dataclasses.asdict(_replay_metrics(self._folder.path, self._identity.essential, until))
        return Vitals(**self._comm.exchange("vitals", fields)[0])

    def _has_to_go_back(self, record: dict[str, Any]) -> bool:
        """A finite loss may recover, so then only a remedy sends the run back, and being queued again does not."""
        if self.vitals.trouble is Trouble.NOT_FINITE:
            return True
        is_failing = self.vitals.collapsed_steps >= MIN_STEPS and not record.get("finished")
        adjusted = self._identity.adjusted_since(record.get("identity", {}).get("adjustable", {}))
        tries_a_remedy = any(map(_REMEDIES.match, adjusted))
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
