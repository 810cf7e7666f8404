"""The loop: step, record, evaluate, save. What each of these decides lies in an object of its own."""

import dataclasses
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch

from dsclip.config import TrainConfig
from dsclip.data.batch import Batch
from dsclip.data.loader import Loader
from dsclip.engine.optimizers import UpdateRule
from dsclip.engine.schedule import Schedule
from dsclip.engine.settings import read_json, resolve
from dsclip.planner.length import run_length
from dsclip.planner.training import plan_loading, plan_training
from dsclip.step.chunks import Chunking
from dsclip.step.terms.distill import Teacher
from dsclip.storage import run_folder
from dsclip.storage.repair import repair_run
from dsclip.training import summary
from dsclip.training.aligning import Aligning
from dsclip.training.build import assemble, choose_tf32
from dsclip.training.checkpointing import Saver
from dsclip.training.data import TrainingData, with_default_model
from dsclip.training.evaluation import Evaluation
from dsclip.training.fitting import Fitting
from dsclip.training.health import Health, can_embed
from dsclip.training.identity import Identity, with_its_own_queue
from dsclip.training.model_writer import ModelWriter
from dsclip.training.profiling import Profile, peak_memory
from dsclip.training.progress import Progress
from dsclip.training.records import Records
from dsclip.training.resumption import Resumption, stored_identity
from dsclip.training.self_check import SelfCheck
from dsclip.training.starting_model import model_identity, model_summary, starting_model
from dsclip.training.stored import StoredEmbeddings
from dsclip.training.supervisor import Supervisor
from dsclip.utils.comm import Comm
from dsclip.utils.console import counted, format_epochs, say


def train(config: TrainConfig, comm: Comm, supervisor: Supervisor) -> Path:
    """Run or resume training, and return the run's folder."""
    with ExitStack() as resources:
        run = Run(config, comm, supervisor, resources)
        if run.resumption.is_finished:
            say(f"The run in {run.folder.path} is finished: it has done {run.done:,} steps. Its model is in model/.")
        else:
            run.start()
            run.loop()
            run.finish()
        # After an error the command still saves, so it must hold the folder until it exits.
        run.folder.release()
    return run.folder.path


class Run:
    def __init__(self, config: TrainConfig, comm: Comm, supervisor: Supervisor, resources: ExitStack) -> None:
        """Check everything that can be checked before the model goes to the device."""
        self.comm, self.supervisor, self.resources = comm, supervisor, resources
        self.settings = settings = resolve(read_json(config.ds_config), comm.world, comm.device, config.step.batch)
        self.folder = run_folder.RunFolder(config.out, comm)
        began_as = stored_identity(self.folder, comm)
        config = with_its_own_queue(config, began_as)
        self.data = TrainingData(config, settings.batch, comm, str(self.folder.path.absolute()), began_as)
        self.config, self.model = starting_model(with_default_model(config), began_as)
        self.steps = run_length(config, len(self.data), settings.batch)
        schedule = Schedule.choose(config.optim, settings.batch, self.steps, self.model.origin, bool(self.model.lora))
        self.rule = UpdateRule.read(settings, schedule, config.optim)
        self.identity = self._identity(began_as)
        self.identity.agree(comm)
        self.resumption = Resumption(self.folder, self.identity, self.steps, comm)
        self.done = self.resumption.step
        repair_run(self.folder.path, comm)

    def _identity(self, began_as: dict[str, Any] | None) -> Identity:
        essential = model_identity(self.config, self.model) | self.data.identity()
        essential |= {"batch": self.settings.batch, "optimizer": self.rule.kind.__name__}
        adjustable = {
            "ds_config": self.settings.written,
            "schedule": dataclasses.asdict(self.rule.schedule),
            "ranks": self.comm.world,
        }
        return Identity.of(self.config, essential, adjustable | self.data.contents(), began_as)

    def start(self) -> None:
        """Build the loader and the step, and load the checkpoint if there is one."""
        config, comm, model, settings = self.config, self.comm, self.model, self.settings
        checkpoint = self.resumption.checkpoint
        chunking = plan_training(config, model, settings, self.rule, comm)
        if checkpoint:
            model.load_state_dict(checkpoint.tensors("weights"))
        self._open_loader(chunking)
        self.evaluation = Evaluation(config, model, self.data, self.steps, comm)
        self.resources.callback(self.evaluation.close)
        self.saver = Saver(config.save, self.folder, self.resumption, self.identity, model, settings.batch, comm)

        stores = self.stored.stores
        self.step, self.state = assemble(config, model, settings, chunking, self.rule, comm, stores, self.teacher)
        self.fitting = Fitting(self.step, model, self.folder)
        self.summary = self._summarise()
        summary.show(self.summary)
        self._write_run_json()
        self.fitting.rehearse()
        if checkpoint:
            with self.step.phase("start-up"):
                self.state.load_state_dict(checkpoint)
        self.self_check = SelfCheck(self.step)
        self.self_check.at_start()

        self.models = ModelWriter(model, self.step, self.state, self.folder.path)
        self.records = Records(self.folder, settings, self.done, comm)
        self.resources.callback(self.records.close)
        self.health = Health(config, settings, self.resumption.vitals, self.saver)
        self.supervisor.protect(self.done, self._save_on_stop)

    def _open_loader(self, chunking: Chunking) -> None:
        """Store what is computed only once. Then fork the workers, before the engine's memory is there to inherit."""
        config, comm, model, settings = self.config, self.comm, self.model, self.settings
        self.stored = StoredEmbeddings(config, self.data.dataset, settings, self.folder.path, comm)
        locked = self.stored.locked_side(model, self.steps)
        self.host = plan_loading(config, model, settings, self.rule, chunking, comm.device, locked != "image")
        choose_tf32(config, settings)
        if locked:
            self.stored.store_locked_tower(model, locked, chunking.image_chunk)
        self.teacher = self._teacher(chunking.image_chunk) if config.distill.teacher else None
        reader = self.data.reader(model, self.stored.all(), config.small_images.steps(self.steps))
        self.loader = Loader(reader, settings.local_batch, config.data.workers, self.host.room)
        self.resources.callback(self.loader.close)

    def _teacher(self, chunk: int) -> Teacher:
        store = self.stored.store_teacher(chunk)
        aligning = Aligning(self.config, self.model, self.data.dataset, store, chunk, self.comm)
        return Teacher(store, aligning.alignment(self.resumption.checkpoint))

    def _save_on_stop(self) -> str:
        outcome = self.saver.save_on_stop(self.done, self.state)
        self.records.close()
        return outcome

    def _summarise(self) -> dict[str, str]:
        epochs = self.steps * self.settings.batch / len(self.data)
        resuming = f", resuming after step {self.done:,}" if self.done else ""
        workers = f"{counted(self.loader.workers, 'worker')} a rank"
        return {
            **model_summary(self.config, self.model, summary.trained_parameters(self.step)),
            **summary.step_summary(self.step, self.rule),
            **summary.teaching_summary(self.config, self.model, self.steps),
            **self.data.summary(self.steps),
            "loader": "; ".join(filter(None, [workers, self.host.describe_loading()])),
            **self.stored.summary(),
            "length": f"{counted(self.steps, 'step')}, {format_epochs(epochs)}",
            "out": f"{self.folder.path}{resuming}",
        }

    def _write_run_json(self, **more: Any) -> None:
        record = {"summary": self.summary, "identity": dataclasses.asdict(self.identity)}
        self.folder.write(run_folder.SUMMARY, record | more)

    def _positions(self, numbers: range) -> Iterator[range]:
        """For each step, where this rank's local batch lies in the order of samples."""
        global_batch, local_batch = self.settings.batch, self.settings.local_batch
        for number in numbers:
            first = (number - 1) * global_batch + self.comm.rank * local_batch
            yield range(first, first + local_batch)

    def loop(self) -> None:
        """Take the steps that remain."""
        numbers, phase = range(self.done + 1, self.steps + 1), self.step.phase
        is_profiled = self.config.profile and numbers and self.comm.rank == 0
        profile = Profile(numbers, self.folder.path / run_folder.TRACE) if is_profiled else None
        self._evaluate_if_due()
        with closing(Progress(self.step, self.done, self.steps)) as progress:
            self.step.on_chunk = progress.encoded
            batches = self.loader.batches(self._positions(numbers), progress.loaded)
            for number in numbers:
                if self.evaluation.has_stalled(self.records):
                    say(f"Stopping early: {self.config.eval.patience} evaluations in a row brought no new best/.")
                    break
                phase.seconds.clear()
                progress.begin_step()
                with profile.step(number, phase.seconds) if profile else nullcontext():
                    row = self._take_step(batches, number)
                progress.end_step(number, row["loss"], row["pairs_per_second"])
                self._evaluate_if_due()
        if profile:
            profile.report()

    def _take_step(self, batches: Iterator[Batch], number: int) -> dict[str, Any]:
        started = time.perf_counter()
        with self.step.phase("wait"):
            batch = next(batches)
        data_metrics = self.data.account_for(batch, number, self.folder)
        return self.fitting.step(lambda: self._train_on(batch, number, data_metrics, started))

    def _train_on(self, batch: Batch, number: int, data_metrics: dict[str, Any], started: float) -> dict[str, Any]:
        pending = self.step.gradient(batch, number)
        self.fitting.reserve_for_update()
        with self.supervisor.updating():
            metrics = self.step.update(pending)
            speed, overdue = self._measure(started)
            row = self.records.add_step(number, metrics | speed | data_metrics)
            self.done = number
            self.health.check_step(row)
            saves = self.saver.is_due(number, self.steps, overdue)
            may_write_model = number == self.steps or self.evaluation.is_due(number, self.records)
            self.self_check.after_step(writes_weights=saves or may_write_model)
            if saves:
                with self.step.phase("saving"):
                    self.saver.save(number, self.state)
        return row

    def _measure(self, started: float) -> tuple[dict[str, float], bool]:
        """The step's speed and memory, and whether any rank finds a checkpoint overdue."""
        own_wait = self.step.phase.seconds["wait"] + self.loader.seconds_waited
        local = [self.saver.is_overdue(), peak_memory(self.comm.device), own_wait]
        overdue, memory, waited = self.comm.largest(local)
        if self.comm.device.type == "cuda":
            torch.cuda.synchronize()  # a stop may copy the state from another stream
        seconds = time.perf_counter() - started
        metrics = {
            "pairs_per_second": self.settings.batch / seconds,
            "peak_memory_bytes": int(memory),
            "wait_share": min(1.0, waited / seconds),
        }
        return metrics, bool(overdue)

    def _evaluate_if_due(self) -> None:
        if self.evaluation.is_due(self.done, self.records):
            scored = self.fitting.evaluation(partial(self.evaluation.score, self.step.towers, self.step.temperature))
            with self.step.phase("saving"):
                self.evaluation.record(self.done, scored, self.records, self.models.write)

    def finish(self) -> None:
        """Write model/, check it, and mark the run as finished."""
        is_usable = can_embed(self.step, self.model)
        with self.supervisor.updating():  # a failure may set checkpoints aside, and no stop may save after it
            if self.done < self.steps:
                self.saver.save(self.done, self.state)
            self.health.check_end(is_usable)
        with self.step.phase("saving"):
            self.models.write(run_folder.LAST)
            self.models.check()
        self._write_run_json(finished=self.done, **({"stopped_early": True} if self.done < self.steps else {}))
        self.records.close(has_finished=True)
        path = self.folder.path / run_folder.LAST
        also = f", and transformers as {path}" * ("transformers" in self.models.libraries)
        say(f"Finished. open_clip loads the model as local-dir:{path}{also}")
