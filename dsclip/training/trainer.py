"""The loop: step, report, evaluate, save."""

import dataclasses
import resource
import time
from contextlib import ExitStack, closing, nullcontext
from itertools import takewhile
from pathlib import Path
from typing import Any

import torch

from dsclip.config import TrainConfig
from dsclip.data.dataset import Dataset
from dsclip.data.images import Transform
from dsclip.data.loader import Batch, Loader
from dsclip.data.readers import TrainingReader
from dsclip.data.sources.synthetic import Synthetic
from dsclip.engine.optimizers import UpdateRule
from dsclip.engine.schedule import Schedule
from dsclip.engine.settings import read_json, resolve
from dsclip.engine.startup import open_monitor
from dsclip.errors import require
from dsclip.evaluate import Evaluator, describe_scores, overall_score
from dsclip.models.formats import open_clip_folder
from dsclip.planner.training import plan_training
from dsclip.storage import run_folder
from dsclip.storage.checkpoints import CheckpointFolder
from dsclip.training.build import assemble, starting_model, training_data
from dsclip.training.health import Health
from dsclip.training.identity import Identity
from dsclip.training.profiling import Profile
from dsclip.training.supervisor import Supervisor
from dsclip.utils.comm import Comm
from dsclip.utils.console import counted, notice, progress_bar, say

TRIAL_STEPS = 10
_BAR = "step {n:.2f}/{total_fmt} |{bar}| {elapsed}<{remaining}{postfix}"


def train(config: TrainConfig, comm: Comm, supervisor: Supervisor) -> Path:
    with ExitStack() as resources:
        run = Run(config, comm, supervisor, resources)
        if run.is_finished():
            say(f"The run in {run.folder.path} is finished: it has done {run.done:,} steps. Its model is in model/.")
        else:
            run.start()
            run.loop()
            run.finish()
        # After an error the command still saves, so it must hold the folder until it exits.
        run.folder.release()
    return run.folder.path


def _length(config: TrainConfig, samples: int, batch: int) -> int:
    if config.steps or not (config.epochs or config.data.train):
        return config.steps or TRIAL_STEPS
    return max(1, int((config.epochs or 1) * samples) // batch)


def peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


class Run:
    def __init__(self, config: TrainConfig, comm: Comm, supervisor: Supervisor, resources: ExitStack) -> None:
        """Everything that can be checked before the model goes to the device."""
        self.comm, self.supervisor, self.resources = comm, supervisor, resources
        self.settings = settings = resolve(read_json(config.ds_config), comm.world, comm.device, config.step.batch)
        self.folder = run_folder.RunFolder(config.out, comm)
        self.config, self.dataset = training_data(config, comm, scope=str(self.folder.path.absolute()))
        self.model = model = starting_model(self.config)
        self.steps = _length(config, len(self.dataset), settings.batch)
        schedule = Schedule.choose(config.optim, settings.batch, self.steps, model.origin)
        self.rule = UpdateRule.read(settings, schedule, config.optim)
        essential = {"model": model.architecture, "batch": settings.batch, "data": self.dataset.fingerprint()}
        essential |= {"optimizer": self.rule.kind.__name__, "--model.pretrained": config.model.pretrained}
        adjustable = {"ds_config": settings.written, "schedule": dataclasses.asdict(self.rule.schedule)}
        self.identity = Identity.of(self.config, essential, adjustable | {"ranks": comm.world})
        self.identity.agree(comm)

        self.folder.claim()
        self.checkpoints = CheckpointFolder(self.folder.path, comm)
        self.checkpoint = self.checkpoints.newest()
        self.previous = comm.exchange("previous", run_folder.read_json(self.folder.path / run_folder.SUMMARY))[0]
        self.done = self.saved = self.checkpoint.manifest["step"] if self.checkpoint else 0
        if self.checkpoint:
            self.identity.compare_with_saved(self.checkpoint.manifest["identity"], self.folder.path)
        elif "identity" not in self.previous:
            self.folder.require_unused()
        elif self.previous.get("finished"):
            self.identity.compare_with_saved(self.previous["identity"], self.folder.path)
            self.done = self.previous["finished"]
            require(
                self.done >= self.steps, f"{self.folder.path} kept no checkpoint to go on from. Choose another --out."
            )
        else:
            notice(f"The run in {self.folder.path} ended before its first checkpoint, so it starts again.")

    def is_finished(self) -> bool:
        has_model = (self.folder.path / run_folder.LAST).is_dir()
        return has_model and self.previous.get("finished", 0) >= max(self.steps, self.done)

    def start(self) -> None:
        config, comm, model = self.config, self.comm, self.model
        chunking = plan_training(config, model, self.settings, self.rule, comm)
        # Workers are forked before the engine exists, so they inherit none of its memory.
        reader = TrainingReader(
            self.dataset, Transform.of(model.preprocess), model.tokenizer, config.seed, config.data.augment
        )
        self.loader = self.resources.enter_context(closing(Loader(reader, self.settings.share, config.data.workers)))
        drawn = None if config.data.train or config.data.val else Dataset([Synthetic(validation=True)])
        evaluator = Evaluator(model, config.data, config.eval, chunking, comm, drawn, str(self.folder.path.absolute()))
        self.evaluator = self.resources.enter_context(closing(evaluator))
        if model.origin != "scratch" and config.save.keep and not self.checkpoint and comm.rank == 0:
            open_clip_folder.write(self.checkpoints.path / "start", model, model.state_dict())
        self.step, self.state = assemble(config, model, self.settings, chunking, self.rule, comm, self.checkpoint)
        if comm.device.type == "cuda":
            self.loader.pin()
        self.monitor = open_monitor(self.settings)
        self.health = Health(config, self.settings.batch, self.settings.precision)
        self.evaluations = self.folder.rewind(self.done)
        self.summary = self._summarise()
        self.folder.write(run_folder.SUMMARY, {"summary": self.summary, "identity": dataclasses.asdict(self.identity)})
        self.saved_at = time.monotonic()
        self.supervisor.protect(self.done, self._save_on_stop)

    def _summarise(self) -> dict[str, str]:
        settings, chunking, queue = self.settings, self.step.chunking, self.config.queue
        micro, samples = settings.micro or chunking.image_chunk, len(self.dataset)
        trained = sum(map(torch.Size.numel, map(torch.Size, self.step.engine.masters.shapes.values())))
        meets = "the whole batch" if self.config.step.cache else "the batch's keys" if queue.size else "its micro batch"
        summary = {
            "model": f"{self.model.name}, {trained / 1e6:,.1f}M trained parameters, "
            + ("from scratch" if self.model.origin == "scratch" else "pretrained"),
            "batch": f"{settings.batch:,} = {micro:,} micro batch x {settings.share // micro:,} accumulation steps "
            f"x {counted(settings.world, 'rank')} on {self.comm.device.type}",
            "contrast": f"each pair meets {meets}" + (f" and a queue of {queue.size:,}" if queue.size else ""),
            "precision": settings.describe() + ", activation checkpointing" * (chunking.image_checkpointing > 0),
            "optimizer": self.rule.describe(),
            "data": f"{self.dataset.describe()}, {counted(self.loader.workers, 'worker')} a rank",
            "length": f"{self.steps:,} steps, {self.steps * settings.batch / samples:,.3g} epochs",
            "out": str(self.folder.path) + (f", resuming after step {self.done:,}" if self.done else ""),
        }
        say("\n".join(f"{name:10} {text}" for name, text in summary.items()))
        if settings.batch > samples:
            notice(f"The batch is larger than the {samples:,} samples, so each pair meets copies of itself.")
        return summary

    def loop(self) -> None:
        numbers = range(self.done + 1, self.steps + 1)
        batch, share, phase = self.settings.batch, self.settings.share, self.step.phase
        firsts = ((number - 1) * batch + self.comm.rank * share for number in numbers)
        batches = self.loader.batches(range(first, first + share) for first in firsts)
        profiled = self.config.profile and numbers and self.comm.rank == 0
        profile = Profile(numbers, self.folder.path / run_folder.TRACE) if profiled else None
        self._evaluate_if_due()
        with progress_bar(self.steps, "", initial=min(self.done, self.steps), bar_format=_BAR, smoothing=0) as bar:
            rows_a_step = share * self.step.forward_passes()
            self.step.on_chunk = lambda rows: bar.update(min(rows / rows_a_step, self.done + 0.99 - bar.n))
            for number in numbers:
                phase.seconds.clear()
                with profile.step(number, phase.seconds) if profile else nullcontext():
                    started = time.perf_counter()
                    with phase("wait"):
                        pairs = next(batches)
                    row = self._train_on(pairs, number, started)
                bar.set_postfix_str(f"loss {row['loss']:.3f}, {row['pairs_per_second']:,.0f} pairs/s", refresh=False)
                bar.update(number - bar.n)
                self.health.check_step(row)
                self._evaluate_if_due()
        if profile:
            profile.report()

    def _train_on(self, batch: Batch, number: int, started: float) -> dict[str, Any]:
        comm, save = self.comm, self.config.save
        bad, truncated = comm.sum_(torch.tensor([len(batch.bad), batch.truncated], device=comm.device)).tolist()
        faults = [fault for found in comm.exchange("bad", batch.bad) for fault in found] if bad else []
        self.folder.append(run_folder.BAD_SAMPLES, [{"step": number} | fault for fault in faults])
        self.health.check_data(faults, self.folder.path / run_folder.BAD_SAMPLES)

        pending = self.step.gradient(batch, number)
        with self.supervisor.updating():
            row: dict[str, Any] = {"step": number, "samples": number * self.settings.batch} | self.step.update(pending)
            overdue = bool(save.minutes) and time.monotonic() - self.saved_at > 60 * save.minutes
            local = [overdue, peak_memory(comm.device), self.step.phase.seconds["wait"]]
            overdue, memory, waited = comm.max(torch.tensor(local, dtype=torch.float64)).tolist()
            if comm.device.type == "cuda":
                torch.cuda.synchronize()  # a stop may copy the state from another stream
            seconds = time.perf_counter() - started
            row |= {"pairs_per_second": self.settings.batch / seconds, "peak_memory_bytes": int(memory)}
            row |= {"wait_share": min(1.0, waited / seconds), "bad_samples": bad, "truncated_captions": truncated}
            self._record(row, "Train")
            self.done = number
            if overdue or (save.every and number % save.every == 0) or number == self.steps:
                self._save()
        return row

    def _record(self, row: dict[str, Any], section: str) -> None:
        self.folder.append(run_folder.METRICS, [row])
        if self.monitor:
            figures = {name: value for name, value in row.items() if name not in ("step", "samples", "scored_on")}
            self.monitor.write_events([(f"{section}/{n}", float(v), row["samples"]) for n, v in figures.items()])

    def _save(self) -> None:
        if self.config.save.keep and self.done > self.saved:
            self.folder.flush()
            with self.state.copying():
                tensors, manifest = self.state.capture()
                manifest |= {"samples": self.done * self.settings.batch, "identity": dataclasses.asdict(self.identity)}
                describe = lambda folder: open_clip_folder.describe(folder, self.model)  # noqa: E731
                self.checkpoints.save(self.done, tensors, manifest, describe, self.config.save.keep)
            self.saved, self.saved_at = self.done, time.monotonic()

    def _save_on_stop(self) -> str:
        self._save()
        return f"Step {self.saved:,} is saved, and the same command resumes." if self.saved else "No step was saved."

    def _evaluate_if_due(self) -> None:
        step, every = self.done, self.config.eval.every
        first = self.model.origin != "scratch" or not self.config.data.train
        due = step >= self.steps or (bool(every) and step % every == 0) if step else first
        if not self.evaluator.has_data or not due or any(row["step"] == step for row in self.evaluations):
            return
        with self.step.phase("evaluation"):
            scores, examples = self.evaluator(self.step.towers, self.step.engine.encode)
        say(f"step {step:,}: {describe_scores(scores)}")
        self._keep_if_best(scores)
        self.folder.write(run_folder.EXAMPLES, {"step": step, "examples": examples})
        place = {"step": step, "samples": step * self.settings.batch, "scored_on": self.evaluator.fingerprint}
        self.evaluations.append(place | scores)
        self._record(self.evaluations[-1], "Eval")

    def _keep_if_best(self, scores: dict[str, float]) -> None:
        now = self.evaluator.fingerprint
        rivals = list(takewhile(lambda row: row.get("scored_on", now) == now, reversed(self.evaluations)))
        if self.evaluations and not rivals:
            kept = self.folder.set_best_aside(self.evaluations[-1]["step"])
            notice(f"The evaluation data has changed, so best/ starts again. The best on the old data is in {kept}.")
        if all(overall_score(scores) > overall_score(row) for row in rivals):
            self._write_model(run_folder.BEST)

    def _write_model(self, name: str) -> None:
        weights = self.state.model_weights()
        if self.comm.rank == 0:
            open_clip_folder.write(self.folder.path / name, self.model, weights)

    def finish(self) -> None:
        self._write_model(run_folder.LAST)
        record = {"summary": self.summary, "identity": dataclasses.asdict(self.identity), "finished": self.done}
        self.folder.write(run_folder.SUMMARY, record)
        say(f"Finished. open_clip loads the model as local-dir:{self.folder.path / run_folder.LAST}")
