"""Measures a run's speed without training: its step from a few chunks, and its loader for a few seconds.

A *locked* tower does not train, so its embeddings are precomputed. A step's *phases* are "embed" (the towers without
a graph), "contrast" (the loss), "replay" (the towers again, with the backward pass) and "update".
"""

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
"""The timed loader's batch has this many pairs for each worker."""
PROBE_SECONDS = 2.5
"""How long the towers work in one timed round."""
MAX_PROBE_PAIRS = 4096
"""The most pairs in one timed round."""
PRECOMPUTE_PROBE_ROWS = 64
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
    """The loader's measured speed, and what it showed of the data's captions."""

    pairs_per_second: float
    workers: int
    tokens: list[list[int]]
    """Tokenized captions from the data, whose lengths decide the text tower's work."""
    negatives_per_pair: float
    """The mean number of hard negatives for each pair."""
    pairs_per_second_undecoded: float = math.inf
    """The speed without decoding, for a run whose image embeddings are precomputed."""


@dataclass(frozen=True)
class StepTiming:
    """The measured speed of one chunking."""

    chunking: Chunking
    compiled: bool
    seconds: float
    """The time of one step on one rank, with its batch already loaded."""
    precompute_seconds_per_sample: float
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
        return None, None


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
    """Loads batches of `pairs` pairs for `LOADER_SECONDS`. Without a `buffer`, the loader chooses its own."""
    tokens: list[list[int]] = []
    with closing(Loader(reader, pairs, workers, buffer)) as loader:
        batches = loader.batches(range(first, first + pairs) for first in itertools.count(0, pairs))
        next(batches)  # not timed, since it opens files and may wait for a download
        start_time, pairs_loaded, captions_loaded = time.perf_counter(), 0, 0
        while time.perf_counter() - start_time < LOADER_SECONDS:
            batch = next(batches)
            tokens += batch.tokens[: MAX_PROBE_PAIRS - len(tokens)].tolist()
            captions_loaded += batch.caption_count
            pairs_loaded += pairs
        seconds = time.perf_counter() - start_time
        negatives_per_pair = captions_loaded / pairs_loaded - 1
        return LoaderTiming(
            pairs_per_second=pairs_loaded / seconds,
            workers=workers,
            tokens=tokens,
            negatives_per_pair=negatives_per_pair,
        )


class _StepTimer:
    """Takes real steps on a small batch, and scales each phase's time to the local batch."""

    def __init__(self, step: Step, settings: Settings, loader_timing: LoaderTiming) -> None:
        self._step, self._workload, self._settings = step, step.workload, settings
        self._tokens, self._negatives_per_pair = torch.tensor(loader_timing.tokens), loader_timing.negatives_per_pair
        self._full_image_size = step.workload.image_sizes[-1].size
        self._loss_seconds: float | None = None

    def _synthetic_batch(self, pairs: int, distinct_pixels: bool, size: Size) -> Batch:
        """Returns grey images with real captions. Without `distinct_pixels`, all are views of one image."""
        runs_image_tower = "image" not in self._workload.precomputed_sides
        allocated_images = pairs if distinct_pixels and runs_image_tower else 1
        pixels = torch.full((allocated_images, *size, 3), 128, dtype=torch.uint8)
        tokens = self._tokens[torch.arange(pairs) % len(self._tokens)]
        return Batch.dummy(pixels.expand(pairs, -1, -1, -1), tokens, self._negatives_per_pair)

    def _time_step(self, batch: Batch, max_chunks: int | None = None) -> dict[str, float]:
        """Takes one step, with at most `max_chunks` in each tower, and returns each phase's seconds."""
        step = self._step
        step.phase.seconds.clear()
        with step.phase("embed"):
            step_number = 1
            work = step.cutter.cut(batch, step_number, step.chunking)
        for tower_pass in work.passes.values():
            tower_pass.max_chunks = max_chunks
        self._workload.mode.gradient(step.context, work)
        with step.phase("update"):
            step.gradients.rehearse_update()
        return step.phase.seconds.copy()

    def _time_towers(
        self, chunking: Chunking, chunk_count: int, rounds: int, size: Size
    ) -> tuple[float, dict[str, float]]:
        """Times `rounds` steps of `chunk_count` chunks each, and takes the median step.

        Returns the towers' seconds, scaled up to the local batch, and that step's seconds by phase.
        """
        images_per_chunk = self._workload.images_per_chunk(size, chunking)
        pairs = min(chunk_count * images_per_chunk, self._settings.local_batch)
        fraction = pairs / self._settings.local_batch
        scaled_chunking = dataclasses.replace(
            chunking,
            kept_image_chunks=round(fraction * chunking.kept_chunks("image")),
            kept_text_chunks=round(fraction * chunking.kept_chunks("text")),
        )
        self._step.set_chunking(scaled_chunking)
        batch = self._synthetic_batch(pairs, distinct_pixels=True, size=size)
        round_timings = [self._time_step(batch) for _ in range(rounds)]
        round_timings.sort(key=lambda phase_seconds: sum(phase_seconds.values()))
        median_seconds = round_timings[rounds // 2]
        return (median_seconds["embed"] + median_seconds["replay"]) / fraction, median_seconds

    def _time_loss(self, chunking: Chunking) -> float:
        """Returns the seconds of the whole batch's loss, which do not depend on the chunking."""
        settings = self._settings
        pairs = min(settings.local_batch, LOSS_PAIRS[self._step.comm.device.type])
        step = self._step
        step.set_chunking(chunking)
        batch = self._synthetic_batch(pairs, distinct_pixels=False, size=self._full_image_size)
        seconds = self._time_step(batch, max_chunks=1)["contrast"]
        replays_only_text = self._workload.mode.replayed_sides == ("text",)
        if replays_only_text:  # that mode computes the loss chunk by chunk, and only one chunk has run
            embeddings = torch.zeros(pairs, self._workload.embed_dim, device=step.comm.device)
            with step.phase("whole loss"):
                list(step.context.loss_parts(LossInputs({"image": embeddings, "text": embeddings}, step.comm)))
            seconds = step.phase.seconds["whole loss"]
        queue_size = self._workload.queue.size
        # A rank scores all ranks' queries against its own keys and its slice of the queue.
        logit_count = settings.batch * (settings.local_batch + queue_size / settings.world)
        timed_logit_count = pairs * (pairs + queue_size)
        return seconds * logit_count / timed_logit_count

    @torch.no_grad()
    def precompute_seconds_per_sample(self, chunking: Chunking) -> float:
        """Returns the time in which the locked towers embed one image and one caption."""
        step, rows = self._step, min(chunking.image_chunk, PRECOMPUTE_PROBE_ROWS)
        batch = self._synthetic_batch(rows, distinct_pixels=True, size=self._full_image_size)
        max_length = int(step.towers.text.lengths(batch.tokens).max())
        inputs = {"image": batch.pixels.whole(), "text": batch.tokens[:, :max_length]}
        for _ in ("warm-up", "timed"):
            step.phase.seconds.clear()
            with step.phase("embed"):
                for side in self._workload.precomputed_sides:
                    step.engine.encode(side, inputs[side].to(step.comm.device))
        return step.phase.seconds["embed"] / rows if self._workload.precomputed_sides else 0.0

    def step_seconds(self, chunking: Chunking) -> float:
        """Returns the time of a whole step in these chunks, averaged over the run's image sizes."""
        return sum(
            image_size.fraction * self._step_seconds_at_size(chunking, image_size.size)
            for image_size in reversed(self._workload.image_sizes)
        )

    def _step_seconds_at_size(self, chunking: Chunking, size: Size) -> float:
        """Returns the time of a whole step on images of this size: the towers, the loss and the update."""
        chunks_per_step = self._settings.local_batch // chunking.image_chunk
        self._time_towers(chunking, chunk_count=1, rounds=1, size=size)  # warms up, and compiles
        rough_seconds, _ = self._time_towers(chunking, chunk_count=1, rounds=1, size=size)
        # Take as many chunks as fill `PROBE_SECONDS`. If there are not so many, time more rounds instead.
        wanted_chunks = round(PROBE_SECONDS * chunks_per_step / rough_seconds)
        chunk_count = max(1, min(wanted_chunks, chunks_per_step, MAX_PROBE_PAIRS // chunking.image_chunk))
        rounds = max(MIN_ROUNDS, min(MAX_ROUNDS, MIN_ROUNDS * wanted_chunks // chunk_count))
        tower_seconds, phase_seconds = self._time_towers(chunking, chunk_count, rounds, size)
        if self._loss_seconds is None:
            self._loss_seconds = self._time_loss(chunking)
        return tower_seconds + self._loss_seconds + phase_seconds["update"]


def _stand_in_stores(model: Model, workload: Workload) -> dict[str, Any]:
    """Returns a store for each locked tower. If its head trains, the store holds the features below that head."""
    stores = {}
    for side in workload.precomputed_sides:
        has_head = side in workload.trained_sides
        stored_model = model.without_head(side) if has_head else model
        stores[side] = _StandInStore(stored_model.embed_dim)
    return stores


def _time_chunkings(job: TimingJob, print_progress: Callable[[str], object]) -> list[StepTiming]:
    """Builds an engine on one rank and times each chunking that fits."""
    comm, settings = join_ranks(), job.settings
    config = dataclasses.replace(job.config, profile=True)  # so that phases wait for the GPU
    model = starting_model(config)
    # Nothing is learnt here, so the JSON's scheduler is left out. The plan has already printed its notices.
    user_json = settings.user_json | {"scheduler": None}
    one_rank_settings = dataclasses.replace(settings, world=1, batch=settings.local_batch, user_json=user_json)
    optim = dataclasses.replace(config.optim, lr=None)
    schedule = default_schedule(optim, model, settings.batch, NOMINAL_RUN_STEPS)
    rule = UpdateRule.read(one_rank_settings, schedule, optim)
    precomputed = Precomputed(_stand_in_stores(model, job.workload))
    step, _ = assemble(config, model, job.workload, one_rank_settings, job.chunkings[0], rule, comm, precomputed)
    timer = _StepTimer(step, settings, job.loader_timing)
    timings: list[StepTiming] = []

    def time_chunking(chunking: Chunking, compiled: bool) -> None:
        """Adds this chunking's timing to `timings`, unless it runs out of memory."""

        def measure() -> StepTiming:
            step_seconds = timer.step_seconds(chunking)
            return StepTiming(chunking, compiled, step_seconds, timer.precompute_seconds_per_sample(chunking))

        outcome = catch_out_of_memory(measure)
        if not isinstance(outcome, OutOfMemory):
            timings.append(outcome)
            speed = format_speed(settings.batch / outcome.seconds)
            print_progress(f"  {speed:>18} in {chunking.describe()}{', compiled' if compiled else ''}")
            return
        notice(f"Chunks of {chunking.image_chunk:,} images ran out of memory, so they are left out.")
        if not step.gradients.can_be_dropped:
            raise outcome
        step.abandon()
        release_memory()

    with step.rehearsing():
        for chunking in job.chunkings:
            time_chunking(chunking, compiled=config.step.compile)
        fastest = min(timings, key=lambda timing: timing.seconds, default=None)
        may_try_compiling = settings.stage < 3 and not config.step.compile
        if fastest and fastest.seconds < job.seconds_to_beat and may_try_compiling:
            print_progress("  compiling, which can take minutes")
            step.towers.compile_blocks()
            try:
                time_chunking(fastest.chunking, compiled=True)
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
