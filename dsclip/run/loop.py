"""The training loop: take a step, record its metrics, evaluate and save."""

import time
from collections.abc import Iterator
from contextlib import closing, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from dsclip.data.load.batch import Batch
from dsclip.data.load.loader import Loader
from dsclip.dist.supervisor import Supervisor
from dsclip.evaluate.scores import Scores, describe_gains
from dsclip.memory.retry import OutOfMemoryRetry
from dsclip.run.data_monitor import DataMonitor
from dsclip.run.health import HealthMonitor, can_embed
from dsclip.run.metrics_log import MetricsLog
from dsclip.run.model_writer import ModelWriter
from dsclip.run.profiling import Profile, peak_memory
from dsclip.run.progress import Progress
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
    """The components of one training run, which build.py creates, and the loop that drives them."""

    spec: RunSpec
    record: dict[str, Any]
    """The content of run.json."""
    steps_done: int
    folder: RunFolder
    supervisor: Supervisor
    loader: Loader
    data_monitor: DataMonitor
    step: Step
    memory_retry: OutOfMemoryRetry
    self_check: SelfCheck
    metrics_log: MetricsLog
    saver: Saver
    health: HealthMonitor
    scoring: Scoring
    model_writer: ModelWriter

    def loop(self) -> None:
        """Takes the remaining steps, unless --eval.patience stops the run early."""
        config, phase_seconds = self.spec.config, self.step.phase.seconds
        step_numbers = range(self.steps_done + 1, self.spec.steps + 1)
        self.supervisor.enable_save_on_stop(self.steps_done, self._save_on_stop)
        is_profiled = config.profile and step_numbers and self.step.comm.rank == 0
        profile = Profile(step_numbers, self.folder.path / run_folder.TRACE) if is_profiled else None
        self.scoring.evaluate_if_due(self.steps_done)
        with closing(Progress(self.spec, self.steps_done)) as progress:
            self.step.on_chunk = progress.on_chunk_encoded
            batches = self.loader.batches(map(self._sample_positions, step_numbers), progress.on_pairs_loaded)
            for step_number in step_numbers:
                if self.scoring.has_stalled():
                    say(f"Stopping early: {config.eval.patience} evaluations in a row brought no new best/.")
                    break
                phase_seconds.clear()
                progress.begin_step()
                with profile.step(step_number, phase_seconds) if profile else nullcontext():
                    row = self._take_step(batches, step_number)
                progress.end_step(step_number, row["loss"], row["pairs_per_second"])
                self.scoring.evaluate_if_due(step_number)
        self.data_monitor.report_truncated_captions(f"in steps {step_numbers.start:,} to {self.steps_done:,}")
        if profile:
            profile.report()

    def _sample_positions(self, step_number: int) -> range:
        """Returns the positions, in the run's order of samples, of this rank's local batch for a step."""
        settings = self.spec.settings
        first_position = (step_number - 1) * settings.batch + self.step.comm.rank * settings.local_batch
        return range(first_position, first_position + settings.local_batch)

    def _take_step(self, batches: Iterator[Batch], step_number: int) -> dict[str, Any]:
        """Loads the next batch, trains on it, and returns the step's row of metrics."""
        start_time = time.perf_counter()
        with self.step.phase("wait"):
            batch = next(batches)
        data_metrics = self.data_monitor.observe(batch, step_number)
        return self.memory_retry.step(lambda: self._train_on(batch, step_number, data_metrics, start_time))

    def _train_on(
        self, batch: Batch, step_number: int, data_metrics: dict[str, Any], start_time: float
    ) -> dict[str, Any]:
        """Computes and applies the gradient, then records, checks and saves. Returns the step's row of metrics.

        If memory runs out before the update, it is called again with smaller chunks.
        """
        pending_update = self.step.gradient(batch, step_number)
        self.self_check.after_gradient()
        self.memory_retry.reserve_for_update()
        with self.supervisor.updating():  # A stop signal waits until this block has ended.
            metrics = self.step.update(pending_update)
            speed_metrics, is_save_overdue = self._measure_speed_and_memory(start_time)
            row = self.metrics_log.add_step(step_number, metrics | speed_metrics | data_metrics)
            self.steps_done = step_number
            self.health.check_step(row)
            should_save = self.saver.is_due(step_number, is_save_overdue)
            may_write_model = step_number == self.spec.steps or self.scoring.is_due(step_number)
            self.self_check.after_step(writes_weights=should_save or may_write_model)
            if should_save:
                with self.step.phase("saving"):
                    self.saver.save(step_number)
        return row

    def _measure_speed_and_memory(self, start_time: float) -> tuple[dict[str, float], bool]:
        """Returns the step's speed and memory metrics, and whether any rank finds a checkpoint overdue."""
        local_wait_seconds = self.step.phase.seconds["wait"] + self.loader.seconds_waited
        local_values = [self.saver.is_overdue(), peak_memory(self.step.comm.device), local_wait_seconds]
        is_save_overdue, peak_bytes, wait_seconds = self.step.comm.max_numbers(local_values)
        if self.step.comm.device.type == "cuda":
            torch.cuda.synchronize()  # A stop signal may save the state from another stream.
        seconds = time.perf_counter() - start_time
        metrics = {
            "pairs_per_second": self.spec.settings.batch / seconds,
            "peak_memory_bytes": int(peak_bytes),
            "wait_share": min(1.0, wait_seconds / seconds),
        }
        return metrics, bool(is_save_overdue)

    def _save_on_stop(self) -> str:
        """Saves the last whole step after a stop signal, and returns a message for the user."""
        message = self.saver.save_on_stop(self.steps_done)
        self.metrics_log.close()
        return message

    def finish(self) -> None:
        """Writes model/, checks it, and marks the run as finished.

        A run that has failed still gets a model/ if its weights are finite.
        """
        is_usable = can_embed(self.step, self.spec.model)
        stopped_early = self.steps_done < self.spec.steps
        if is_usable:
            with self.step.phase("saving"):
                self.model_writer.write(run_folder.FINAL_MODEL)
        # A failed check may set checkpoints aside, and a stop signal must not save another one after that.
        with self.supervisor.updating():
            if stopped_early:
                self.saver.save(self.steps_done)
            self.health.check_end(is_usable)
        with self.step.phase("saving"):
            self.model_writer.check()
        finish_entries = {"finished": self.steps_done}
        if stopped_early:
            finish_entries["stopped_early"] = True
        self.folder.write(run_folder.SUMMARY, self.record | finish_entries)
        self.metrics_log.close(has_finished=True)
        say(f"Finished. {self.model_writer.how_to_load()}")
        if best_scores := self.scoring.best_scores():
            self._describe_best(best_scores)

    def _describe_best(self, best_scores: Scores) -> None:
        """Says which step best/ holds and, after a run on sentences, how it compares with the original model."""
        original_scores = self.record.get(run_folder.ORIGINAL_SCORES)
        best_step = f"step {best_scores['step']:,}"
        if best_scores["step"] == 0:
            first_model = "the new text tower with its fitted projection" if original_scores else "the untuned model"
            best_step += f", {first_model}: no later step scored better"
        say(f"{self.folder.path / run_folder.BEST} holds {best_step}.")
        if original_scores:
            say(f"From the original model to best/:\n{describe_gains(original_scores, best_scores)}")
            if not self.spec.datasets.validation:
                say("These scores are on sentences. To score image search, give --data.val a table of images.")
