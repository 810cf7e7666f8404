"""The loop: step, record, evaluate, save. What each of these decides lies in an object of its own."""

import time
from collections.abc import Iterator
from contextlib import closing, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from dsclip.data.load.batch import Batch
from dsclip.data.load.loader import Loader
from dsclip.dist.supervisor import Supervisor
from dsclip.memory.fitting import Fitting
from dsclip.run.data_watch import DataWatch
from dsclip.run.health import Health, can_embed
from dsclip.run.model_writer import ModelWriter
from dsclip.run.profiling import Profile, peak_memory
from dsclip.run.progress import Progress
from dsclip.run.records import Records
from dsclip.run.saving import Saver
from dsclip.run.scoring import Scoring
from dsclip.run.spec import RunSpec
from dsclip.step.step import Step
from dsclip.storage import run_folder
from dsclip.storage.run_folder import RunFolder
from dsclip.utils.console import say
from dsclip.verify.self_check import SelfCheck


@dataclass
class Run:
    """build.py makes it."""

    spec: RunSpec
    record: dict[str, Any]
    """The content of run.json."""
    done: int
    """The steps so far."""
    folder: RunFolder
    supervisor: Supervisor
    loader: Loader
    data: DataWatch
    step: Step
    fitting: Fitting
    self_check: SelfCheck
    records: Records
    saver: Saver
    health: Health
    scoring: Scoring
    models: ModelWriter

    def loop(self) -> None:
        """Take the steps that remain."""
        config, numbers, phase = self.spec.config, range(self.done + 1, self.spec.steps + 1), self.step.phase
        self.supervisor.protect(self.done, self._save_on_stop)
        is_profiled = config.profile and numbers and self.step.comm.rank == 0
        profile = Profile(numbers, self.folder.path / run_folder.TRACE) if is_profiled else None
        self.scoring.score_if_due(self.done)
        with closing(Progress(self.spec, self.done)) as progress:
            self.step.on_chunk = progress.encoded
            batches = self.loader.batches(map(self._positions, numbers), progress.loaded)
            for number in numbers:
                if self.scoring.has_stalled():
                    say(f"Stopping early: {config.eval.patience} evaluations in a row brought no new best/.")
                    break
                phase.seconds.clear()
                progress.begin_step()
                with profile.step(number, phase.seconds) if profile else nullcontext():
                    row = self._take_step(batches, number)
                progress.end_step(number, row["loss"], row["pairs_per_second"])
                self.scoring.score_if_due(number)
        if profile:
            profile.report()

    def _positions(self, number: int) -> range:
        """Where this rank's local batch of a step lies in the order of samples."""
        settings = self.spec.settings
        first = (number - 1) * settings.batch + self.step.comm.rank * settings.local_batch
        return range(first, first + settings.local_batch)

    def _take_step(self, batches: Iterator[Batch], number: int) -> dict[str, Any]:
        started = time.perf_counter()
        with self.step.phase("wait"):
            batch = next(batches)
        data_metrics = self.data.observe(batch, number)
        return self.fitting.step(lambda: self._train_on(batch, number, data_metrics, started))

    def _train_on(self, batch: Batch, number: int, data_metrics: dict[str, Any], started: float) -> dict[str, Any]:
        pending = self.step.gradient(batch, number)
        self.self_check.after_gradient()
        self.fitting.reserve_for_update()
        with self.supervisor.updating():
            metrics = self.step.update(pending)
            speed, overdue = self._measure(started)
            row = self.records.add_step(number, metrics | speed | data_metrics)
            self.done = number
            self.health.check_step(row)
            saves = self.saver.is_due(number, overdue)
            may_write_model = number == self.spec.steps or self.scoring.is_due(number)
            self.self_check.after_step(writes_weights=saves or may_write_model)
            if saves:
                with self.step.phase("saving"):
                    self.saver.save(number)
        return row

    def _measure(self, started: float) -> tuple[dict[str, float], bool]:
        """The step's speed and memory, and whether any rank finds a checkpoint overdue."""
        own_wait = self.step.phase.seconds["wait"] + self.loader.seconds_waited
        local = [self.saver.is_overdue(), peak_memory(self.step.comm.device), own_wait]
        overdue, memory, waited = self.step.comm.largest(local)
        if self.step.comm.device.type == "cuda":
            torch.cuda.synchronize()  # a stop may copy the state from another stream
        seconds = time.perf_counter() - started
        metrics = {
            "pairs_per_second": self.spec.settings.batch / seconds,
            "peak_memory_bytes": int(memory),
            "wait_share": min(1.0, waited / seconds),
        }
        return metrics, bool(overdue)

    def _save_on_stop(self) -> str:
        outcome = self.saver.save_on_stop(self.done)
        self.records.close()
        return outcome

    def finish(self) -> None:
        """Write model/, check it, and mark the run as finished. A run that has failed still gets its finite weights."""
        is_usable, is_early = can_embed(self.step, self.spec.model), self.done < self.spec.steps
        if is_usable:
            with self.step.phase("saving"):
                self.models.write(run_folder.LAST)
        with self.supervisor.updating():  # a failure may set checkpoints aside, and no stop may save after it
            if is_early:
                self.saver.save(self.done)
            self.health.check_end(is_usable)
        with self.step.phase("saving"):
            self.models.check()
        ending = {"finished": self.done} | ({"stopped_early": True} if is_early else {})
        self.folder.write(run_folder.SUMMARY, self.record | ending)
        self.records.close(has_finished=True)
        say(f"Finished. {self.models.how_to_load()}")
        if best := self.scoring.best():
            which = (
                f"step {best['step']:,}" if best["step"] else "step 0, the untuned model: no later step scored better"
            )
            say(f"{self.folder.path / run_folder.BEST} holds {which}.")
