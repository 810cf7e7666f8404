"""Measures a run's speed without training: its step from a few chunks, and its loader for a few seconds."""

import dataclasses
import itertools
import math
import multiprocessing
import os
import random
import sys
import time
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from dsclip.config import TrainConfig
from dsclip.data.load.batch import Batch
from dsclip.data.load.buffer import BufferPlan
from dsclip.data.load.loader import Loader
from dsclip.data.load.readers import TrainingReader
from dsclip.data.transform import Transform
from dsclip.dist.comm import join_ranks
from dsclip.engine.json.settings import Settings
from dsclip.engine.optim.optimizers import UpdateRule
from dsclip.errors import UserError
from dsclip.memory.retry import catch_out_of_memory, release_memory
from dsclip.models.loading.starting_model import default_schedule, starting_model
from dsclip.models.model import Model
from dsclip.models.towers.pair import CannotCompile
from dsclip.models.towers.positions import Size
from dsclip.step.assemble import Precomputed, assemble
from dsclip.step.out_of_memory import OutOfMemory
from dsclip.step.passes.chunks import Chunking
from dsclip.step.passes.work import LossInputs
from dsclip.step.step import Step
from dsclip.step.workload import Workload
from dsclip.utils.console import notice, print_above_bars, stdout_redirected
from dsclip.utils.logs import quieten_libraries
from dsclip.utils.units import format_speed

LOADER_SECONDS = 8.0
PAIRS_PER_WORKER = 64
PROBE_SECONDS = 2.5
"""How long the towers work in one timed round."""
MAX_PROBE_PAIRS = 4096
STORED_PROBE_ROWS = 64
"""The most samples with which the locked towers are timed."""
MIN_ROUNDS, MAX_ROUNDS = 3, 15
"""How often the towers are timed. The median round counts."""
NOMINAL_RUN_STEPS = 10**6
"""The optimizer needs a schedule of some length, though nothing trains here."""
# The batch at which the loss is timed: enough for its tiles to be of full size.
# Its time grows with the square of the batch.
LOSS_PAIRS = {"cuda": 32768, "cpu": 4096}


@dataclass(frozen=True)
class LoaderTiming:
    pairs_per_second: float
    workers: int
    tokens: list[list[int]]
    """Tokenized captions from the data, whose lengths decide the text tower's work."""
    extra_captions: float
    """The mean number of hard negatives for each pair."""
    pairs_per_second_undecoded: float = math.inf
    """The speed without decoding, for a run whose image embeddings are precomputed."""


@dataclass(frozen=True)
class StepTiming:
    chunking: Chunking
    compiled: bool
    seconds: float
    """The time of one step on one rank, with its batch already loaded."""
    seconds_per_stored_sample: float
    """The time in which the locked towers precompute one sample's embeddings."""


@dataclass(frozen=True)
class TimingJob:
    """The chunkings to time under one layout, with all that the child process needs for it."""

    config: TrainConfig
    workload: Workload
    settings: Settings
    chunkings: list[Chunking]
    loader_timing: LoaderTiming
    seconds_to_beat: float
    """The fastest chunking is also timed compiled, if it takes fewer seconds than this."""


class _WithoutDecoding(Transform):
    """A transform that skips decoding, to time the rest of the loader."""

    def decode(self, data: bytes, rng: random.Random | None = None) -> Any:
        return None


@dataclass(frozen=True)
class _StandInStore:
    """Takes the place of a locked tower's stored embeddings."""

    width: int

    def look_up(self, side: str, samples: np.ndarray, caption_numbers: np.ndarray) -> np.ndarray:
        return np.ones((len(samples), self.width), np.float32)


def time_loader(reader: TrainingReader, workers: int, also_undecoded: bool) -> LoaderTiming:
    """Times the loader on the run's first samples, and with `also_undecoded` once more without decoding images."""
    pairs = PAIRS_PER_WORKER * max(1, workers)
    timing = _time_loading(reader, pairs, workers)
    if not also_undecoded:
        return timing
    reader = dataclasses.replace(reader, transform=_WithoutDecoding(**vars(reader.transform)))
    undecoded_timing = _time_loading(reader, pairs, workers, BufferPlan.without_pixels(pairs, workers))
    return dataclasses.replace(timing, pairs_per_second_undecoded=undecoded_timing.pairs_per_second)


def _time_loading(reader: TrainingReader, pairs: int, workers: int, buffer: BufferPlan | None = None) -> LoaderTiming:
    tokens: list[list[int]] = []
    with closing(Loader(reader, pairs, workers, buffer)) as loader:
        batches = loader.batches(range(first, first + pairs) for first in itertools.count(0, pairs))
        next(batches)  # not timed, since it opens files and may wait for a download
        start_time, pairs_loaded, captions = time.perf_counter(), 0, 0
        while time.perf_counter() - start_time < LOADER_SECONDS:
            batch = next(batches)
            tokens += batch.tokens[: MAX_PROBE_PAIRS - len(tokens)].tolist()
            captions += batch.caption_count
            pairs_loaded += pairs
        seconds = time.perf_counter() - start_time
        extra_captions = captions / pairs_loaded - 1
        return LoaderTiming(
            pairs_per_second=pairs_loaded / seconds, workers=workers, tokens=tokens, extra_captions=extra_captions
        )


class _StepTimer:
    """Takes real steps on a small batch, and scales each phase's time to the local batch."""

    def __init__(self, step: Step, settings: Settings, loader_timing: LoaderTiming) -> None:
        self._step, self._workload, self._settings = step, step.workload, settings
        self._tokens, self._extra_captions = torch.tensor(loader_timing.tokens), loader_timing.extra_captions
        self._loss_seconds: float | None = None

    def _synthetic_batch(self, pairs: int, distinct_pixels: bool, size: Size) -> Batch:
        """Returns grey images with real captions. Without `distinct_pixels`, all images share one's memory."""
        runs_image_tower = "image" not in self._workload.precomputed_sides
        allocated_images = pairs if distinct_pixels and runs_image_tower else 1
        pixels = torch.full((allocated_images, *size, 3), 128, dtype=torch.uint8)
        tokens = self._tokens[torch.arange(pairs) % len(self._tokens)]
        return Batch.dummy(pixels.expand(pairs, -1, -1, -1), tokens, self._extra_captions)

    def _time_step(self, batch: Batch, max_chunks: int | None = None) -> dict[str, float]:
        """Takes one step, with at most `max_chunks` in each tower, and returns each phase's seconds."""
        step = self._step
        step.phase.seconds.clear()
        with step.phase("embed"):
            work = step.cutter.cut(batch, 1, step.chunking)
        for tower in work.passes.values():
            tower.max_chunks = max_chunks
        self._workload.mode.gradient(step.context, work)
        with step.phase("update"):
            step.gradients.rehearse_update()
        return step.phase.seconds.copy()

    def _time_towers(self, chunking: Chunking, chunks: int, rounds: int, size: Size) -> tuple[float, dict[str, float]]:
        """Returns the towers' seconds for the local batch, scaled up from `chunks`, and the median round's phases."""
        chunk = self._workload.images_per_chunk(size, chunking)
        pairs = min(chunks * chunk, self._settings.local_batch)
        fraction = pairs / self._settings.local_batch
        kept_counts = {
            f"kept_{side}_chunks": round(fraction * chunking.kept_chunks(side)) for side in ("image", "text")
        }
        self._step.set_chunking(dataclasses.replace(chunking, **kept_counts))
        batch = self._synthetic_batch(pairs, distinct_pixels=True, size=size)
        round_timings = sorted((self._time_step(batch) for _ in range(rounds)), key=lambda phases: sum(phases.values()))
        median = round_timings[rounds // 2]
        return (median["embed"] + median["replay"]) / fraction, median

    def _time_loss(self, chunking: Chunking) -> float:
        """Returns the seconds of the whole batch's loss, which do not depend on the chunking."""
        settings = self._settings
        pairs = min(settings.local_batch, LOSS_PAIRS[self._step.comm.device.type])
        step = self._step
        step.set_chunking(chunking)
        batch = self._synthetic_batch(pairs, distinct_pixels=False, size=self._workload.image_sizes[-1].size)
        seconds = self._time_step(batch, max_chunks=1)["contrast"]
        is_one_pass = self._workload.mode.replayed_sides == ("text",)
        if is_one_pass:  # that mode computes the loss chunk by chunk, and only one chunk has run
            embeddings = torch.zeros(pairs, self._workload.embed_dim, device=step.comm.device)
            with step.phase("whole loss"):
                list(step.context.loss_parts(LossInputs({"image": embeddings, "text": embeddings}, step.comm)))
            seconds = step.phase.seconds["whole loss"]
        queue_size = self._workload.queue.size
        # A rank scores all ranks' queries against its own keys and its slice of the queue.
        logit_count = settings.batch * (settings.local_batch + queue_size / settings.world)
        return seconds * logit_count / (pairs * (pairs + queue_size))

    @torch.no_grad()
    def seconds_per_stored_sample(self, chunking: Chunking) -> float:
        """Returns the time in which the locked towers embed one image and one caption."""
        step, rows = self._step, min(chunking.image_chunk, STORED_PROBE_ROWS)
        batch = self._synthetic_batch(rows, distinct_pixels=True, size=self._workload.image_sizes[-1].size)
        longest = int(step.towers.text.lengths(batch.tokens).max())
        inputs = {"image": batch.pixels.whole(), "text": batch.tokens[:, :longest]}
        for _ in ("warm-up", "timed"):
            step.phase.seconds.clear()
            with step.phase("embed"):
                for side in self._workload.precomputed_sides:
                    step.engine.encode(side, inputs[side].to(step.comm.device))
        return step.phase.seconds["embed"] / rows if self._workload.precomputed_sides else 0.0

    def step_seconds(self, chunking: Chunking) -> float:
        """Returns the time of a whole step in these chunks, averaged over the run's image sizes."""
        return sum(
            each.fraction * self._step_seconds_at_size(chunking, each.size)
            for each in reversed(self._workload.image_sizes)
        )

    def _step_seconds_at_size(self, chunking: Chunking, size: Size) -> float:
        all_chunks = self._settings.local_batch // chunking.image_chunk
        self._time_towers(chunking, chunks=1, rounds=1, size=size)  # warms up, and compiles
        rough_seconds, _ = self._time_towers(chunking, chunks=1, rounds=1, size=size)
        wanted_chunks = round(PROBE_SECONDS * all_chunks / rough_seconds)
        chunks = max(1, min(wanted_chunks, all_chunks, MAX_PROBE_PAIRS // chunking.image_chunk))
        rounds = max(MIN_ROUNDS, min(MAX_ROUNDS, MIN_ROUNDS * wanted_chunks // chunks))
        tower_seconds, phases = self._time_towers(chunking, chunks, rounds, size)
        if self._loss_seconds is None:
            self._loss_seconds = self._time_loss(chunking)
        return tower_seconds + self._loss_seconds + phases["update"]


def _stand_in_stores(model: Model, workload: Workload) -> dict[str, Any]:
    stores = {}
    for side in workload.precomputed_sides:
        has_head = side in workload.trained_sides
        stores[side] = _StandInStore((model.without_head(side) if has_head else model).embed_dim)
    return stores


def _time_chunkings(job: TimingJob, show: Callable[[str], object]) -> list[StepTiming]:
    """Builds an engine on one rank and times each chunking that fits. `show` prints a line of progress."""
    comm, settings = join_ranks(), job.settings
    config = dataclasses.replace(job.config, profile=True)  # so that phases wait for the GPU
    model = starting_model(config)
    one_rank_settings = dataclasses.replace(settings, world=1, batch=settings.local_batch)
    # Nothing is learnt here, so the JSON's scheduler is left out. The plan has already printed its notices.
    one_rank_settings = dataclasses.replace(
        one_rank_settings, user_json=one_rank_settings.user_json | {"scheduler": None}
    )
    optim = dataclasses.replace(config.optim, lr=None)
    rule = UpdateRule.read(one_rank_settings, default_schedule(optim, model, settings.batch, NOMINAL_RUN_STEPS), optim)
    stored = Precomputed(_stand_in_stores(model, job.workload))
    step, _ = assemble(config, model, job.workload, one_rank_settings, job.chunkings[0], rule, comm, stored)
    timer = _StepTimer(step, settings, job.loader_timing)
    timings: list[StepTiming] = []

    def time_one(chunking: Chunking, compiled: bool) -> None:
        outcome = catch_out_of_memory(lambda: (timer.step_seconds(chunking), timer.seconds_per_stored_sample(chunking)))
        if not isinstance(outcome, OutOfMemory):
            step_seconds, seconds_per_stored_sample = outcome
            timings.append(StepTiming(chunking, compiled, step_seconds, seconds_per_stored_sample))
            speed = format_speed(settings.batch / step_seconds)
            show(f"  {speed:>18} in {chunking.describe()}{', compiled' if compiled else ''}")
            return
        notice(f"Chunks of {chunking.image_chunk:,} images ran out of memory, so they are left out.")
        if not step.gradients.can_be_dropped:
            raise outcome
        step.abandon()
        release_memory()

    with step.rehearsing():
        for chunking in job.chunkings:
            time_one(chunking, config.step.compile)
        fastest = min(timings, key=lambda timing: timing.seconds, default=None)
        may_try_compiling = settings.stage < 3 and not config.step.compile
        if fastest and fastest.seconds < job.seconds_to_beat and may_try_compiling:
            show("  compiling, which can take minutes")
            step.towers.compile_blocks()
            try:
                time_one(fastest.chunking, compiled=True)
            except CannotCompile as error:
                notice(f"The model could not be compiled here: {error.cause}")
    return timings


def _time_in_child_process(job: TimingJob) -> list[StepTiming]:
    """Times the job. Each figure goes to standard output at once, and what libraries print to standard error."""
    quieten_libraries()
    try:
        with open(os.dup(sys.stdout.fileno()), "w") as output, stdout_redirected(sys.stderr.fileno()):
            return _time_chunkings(job, lambda line: print_above_bars(line, output))
    except OutOfMemory:
        return []


def time_steps(job: TimingJob) -> list[StepTiming]:
    """Times each chunking that fits. It uses a child process, since DeepSpeed never frees an engine's memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        try:
            return pool.submit(_time_in_child_process, job).result()
        except BrokenExecutor:
            raise UserError("The process that times the step died, most often for lack of host memory.") from None
