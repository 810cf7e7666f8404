"""Times a run without making it: its step from a few chunks, and its loader for a few seconds."""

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
from dsclip.dist.comm import join
from dsclip.engine.json.settings import Settings
from dsclip.engine.optim.optimizers import UpdateRule
from dsclip.errors import UserError
from dsclip.memory.fitting import attempt, release_memory
from dsclip.models.loading.starting_model import default_schedule, starting_model
from dsclip.models.model import Model
from dsclip.models.towers.pair import CannotCompile
from dsclip.models.towers.positions import Size
from dsclip.step.assemble import Precomputed, assemble
from dsclip.step.out_of_memory import OutOfMemory
from dsclip.step.passes.chunks import Chunking
from dsclip.step.passes.work import Pairs
from dsclip.step.step import Step
from dsclip.step.workload import Workload
from dsclip.utils.console import notice, print_above_bars, stdout_sent_to
from dsclip.utils.logs import quieten_libraries
from dsclip.utils.units import format_speed

LOADER_SECONDS = 8.0
PAIRS_PER_WORKER = 64
PROBE_SECONDS = 2.5
"""How long the towers work in one timed round."""
MAX_PROBE_PAIRS = 4096
STORED_PROBE_ROWS = 64
ROUNDS = 3
# Enough for the loss's tiles to be of full size. Its time grows with the square of the batch.
LOSS_PAIRS = {"cuda": 32768, "cpu": 4096}


@dataclass(frozen=True)
class LoaderTiming:
    pairs_per_second: float
    workers: int
    tokens: list[list[int]]
    """Captions of the data, whose lengths decide the text tower's work."""
    extra_captions: float
    """For each pair, as the mean."""
    pairs_per_second_undecoded: float = math.inf
    """Where the images' embeddings are stored, so that the steps decode none."""


@dataclass(frozen=True)
class StepTiming:
    chunking: Chunking
    compiled: bool
    seconds: float
    """Of one step on one rank, with its batch already loaded."""
    seconds_per_stored_sample: float
    """In the locked towers' one pass."""


@dataclass(frozen=True)
class Trial:
    """The steps to time."""

    config: TrainConfig
    workload: Workload
    settings: Settings
    chunkings: list[Chunking]
    loaded: LoaderTiming
    to_beat: float
    """The fastest chunking is also timed compiled, if it takes fewer seconds than this."""


class _WithoutDecoding(Transform):
    def decode(self, data: bytes, rng: random.Random | None = None) -> Any:
        return None


@dataclass(frozen=True)
class _StandInStore:
    """Takes the place of a locked tower's stored embeddings."""

    width: int

    def look_up(self, side: str, samples: np.ndarray, caption_numbers: np.ndarray) -> np.ndarray:
        return np.ones((len(samples), self.width), np.float32)


def time_loader(reader: TrainingReader, workers: int, also_undecoded: bool) -> LoaderTiming:
    """Load the run's first samples for a few seconds, as training would."""
    pairs = PAIRS_PER_WORKER * max(1, workers)
    timing = _time_loading(reader, pairs, workers)
    if not also_undecoded:
        return timing
    reader = dataclasses.replace(reader, transform=_WithoutDecoding(**vars(reader.transform)))
    undecoded = _time_loading(reader, pairs, workers, BufferPlan.without_pixels(pairs, workers))
    return dataclasses.replace(timing, pairs_per_second_undecoded=undecoded.pairs_per_second)


def _time_loading(reader: TrainingReader, pairs: int, workers: int, buffer: BufferPlan | None = None) -> LoaderTiming:
    tokens: list[list[int]] = []
    with closing(Loader(reader, pairs, workers, buffer)) as loader:
        batches = loader.batches(range(first, first + pairs) for first in itertools.count(0, pairs))
        next(batches)  # it opens files, and may wait for a download
        started, loaded, captions = time.perf_counter(), 0, 0
        while time.perf_counter() - started < LOADER_SECONDS:
            batch = next(batches)
            tokens += batch.tokens[: MAX_PROBE_PAIRS - len(tokens)].tolist()
            captions += batch.caption_count
            loaded += pairs
        return LoaderTiming(loaded / (time.perf_counter() - started), workers, tokens, captions / loaded - 1)


class _Probe:
    """Takes real steps on a small batch, and scales each phase's time to the local batch."""

    def __init__(self, step: Step, settings: Settings, loaded: LoaderTiming) -> None:
        self._step, self._workload, self._settings = step, step.workload, settings
        self._tokens, self._extra_captions = torch.tensor(loaded.tokens), loaded.extra_captions
        self._loss_seconds: float | None = None

    def _batch(self, pairs: int, own_pixels: bool, size: Size) -> Batch:
        shape = (pairs if own_pixels and "image" not in self._workload.stored_sides else 1, *size, 3)
        pixels = torch.full(shape, 128, dtype=torch.uint8)
        tokens = self._tokens[torch.arange(pairs) % len(self._tokens)]
        return Batch.made_up(pixels.expand(pairs, -1, -1, -1), tokens, self._extra_captions)

    def _seconds(self, batch: Batch, most_chunks: int | None = None) -> dict[str, float]:
        """Take one step, and return the time of each phase."""
        step = self._step
        step.phase.seconds.clear()
        with step.phase("embed"):
            work = step.cutter.cut(batch, 1, step.chunking)
        for tower in work.passes.values():
            tower.most_chunks = most_chunks
        self._workload.mode.gradient(step.ops, work)
        with step.phase("update"):
            step.gradients.rehearse_update()
        return step.phase.seconds.copy()

    def _tower_seconds(
        self, chunking: Chunking, chunks: int, rounds: int, size: Size
    ) -> tuple[float, dict[str, float]]:
        """The towers' time for the local batch, from so many image chunks, and that round's phases."""
        chunk = self._workload.images_per_chunk(size, chunking)
        pairs = min(chunks * chunk, self._settings.local_batch)
        fraction = pairs / self._settings.local_batch
        kept = {f"kept_{side}_chunks": round(fraction * chunking.kept_chunks(side)) for side in ("image", "text")}
        self._step.use(dataclasses.replace(chunking, **kept))
        batch = self._batch(pairs, own_pixels=True, size=size)
        timed = sorted((self._seconds(batch) for _ in range(rounds)), key=lambda phases: sum(phases.values()))
        median = timed[rounds // 2]
        return (median["embed"] + median["replay"]) / fraction, median

    def _time_loss(self, chunking: Chunking) -> float:
        """The loss of the whole batch, which no chunking changes."""
        settings = self._settings
        pairs = min(settings.local_batch, LOSS_PAIRS[self._step.comm.device.type])
        step = self._step
        step.use(chunking)
        batch = self._batch(pairs, own_pixels=False, size=self._workload.images[-1].size)
        seconds = self._seconds(batch, most_chunks=1)["contrast"]
        if self._workload.mode.cached_sides == (
            "text",
        ):  # the one-pass step scores within its chunks, and only one has run
            embeddings = torch.zeros(pairs, self._workload.embed_dim, device=step.comm.device)
            with step.phase("whole loss"):
                list(step.ops.contrast(Pairs({"image": embeddings, "text": embeddings}, step.comm)))
            seconds = step.phase.seconds["whole loss"]
        queue_size = self._workload.queue.size
        # A rank scores all ranks' queries against its own keys and its slice of the queue.
        logits = settings.batch * (settings.local_batch + queue_size / settings.world)
        return seconds * logits / (pairs * (pairs + queue_size))

    @torch.no_grad()
    def seconds_per_stored_sample(self, chunking: Chunking) -> float:
        """The time in which the locked towers embed one image and one caption."""
        step, rows = self._step, min(chunking.image_chunk, STORED_PROBE_ROWS)
        batch = self._batch(rows, own_pixels=True, size=self._workload.images[-1].size)
        longest = int(step.towers.text.lengths(batch.tokens).max())
        inputs = {"image": batch.pixels.whole(), "text": batch.tokens[:, :longest]}
        for _ in ("warm-up", "timed"):
            step.phase.seconds.clear()
            with step.phase("embed"):
                for side in self._workload.stored_sides:
                    step.engine.encode(side, inputs[side].to(step.comm.device))
        return step.phase.seconds["embed"] / rows if self._workload.stored_sides else 0.0

    def step_seconds(self, chunking: Chunking) -> float:
        """The time of a whole step in these chunks, as the mean over the run's image sizes."""
        return sum(each.fraction * self._seconds_at(chunking, each.size) for each in reversed(self._workload.images))

    def _seconds_at(self, chunking: Chunking, size: Size) -> float:
        all_chunks = self._settings.local_batch // chunking.image_chunk
        self._tower_seconds(chunking, chunks=1, rounds=1, size=size)  # warms up, and compiles
        rough, _ = self._tower_seconds(chunking, chunks=1, rounds=1, size=size)
        wanted = round(PROBE_SECONDS * all_chunks / rough)
        chunks = max(1, min(wanted, all_chunks, MAX_PROBE_PAIRS // chunking.image_chunk))
        rounds = max(ROUNDS, min(5 * ROUNDS, ROUNDS * wanted // chunks))
        towers, phases = self._tower_seconds(chunking, chunks, rounds, size)
        if self._loss_seconds is None:
            self._loss_seconds = self._time_loss(chunking)
        return towers + self._loss_seconds + phases["update"]


def _stand_in_stores(model: Model, workload: Workload) -> dict[str, Any]:
    stores = {}
    for side in workload.stored_sides:
        has_head = side in workload.trained_sides
        stores[side] = _StandInStore((model.before_head(side) if has_head else model).embed_dim)
    return stores


def _time_chunkings(trial: Trial, show: Callable[[str], object]) -> list[StepTiming]:
    comm, settings = join(), trial.settings
    config = dataclasses.replace(trial.config, profile=True)  # so that phases wait for the GPU
    model = starting_model(config)
    alone = dataclasses.replace(settings, world=1, batch=settings.local_batch)
    # Nothing is learnt here, so the JSON's scheduler is left out. The plan has given the notices.
    alone = dataclasses.replace(alone, written=alone.written | {"scheduler": None})
    optim = dataclasses.replace(config.optim, lr=None)
    rule = UpdateRule.read(alone, default_schedule(optim, model, settings.batch, 10**6), optim)
    stored = Precomputed(_stand_in_stores(model, trial.workload))
    step, _ = assemble(config, model, trial.workload, alone, trial.chunkings[0], rule, comm, stored)
    probe = _Probe(step, settings, trial.loaded)
    timings: list[StepTiming] = []

    def time_one(chunking: Chunking, compiled: bool) -> None:
        outcome = attempt(lambda: (probe.step_seconds(chunking), probe.seconds_per_stored_sample(chunking)))
        if not isinstance(outcome, OutOfMemory):
            timings.append(StepTiming(chunking, compiled, *outcome))
            speed = format_speed(settings.batch / timings[-1].seconds)
            show(f"  {speed:>18} in {chunking.describe()}{', compiled' if compiled else ''}")
            return
        notice(f"Chunks of {chunking.image_chunk:,} images ran out of memory, so they are left out.")
        if not step.gradients.can_be_dropped:
            raise outcome
        step.abandon()
        release_memory()

    with step.rehearsing():
        for chunking in trial.chunkings:
            time_one(chunking, config.step.compile)
        fastest = min(timings, key=lambda timing: timing.seconds, default=None)
        if fastest and fastest.seconds < trial.to_beat and settings.stage < 3 and not config.step.compile:
            show("  compiling, which can take minutes")
            step.towers.compile_blocks()
            try:
                time_one(fastest.chunking, compiled=True)
            except CannotCompile as error:
                notice(f"The model could not be compiled here: {error.cause}")
    return timings


def _in_child(trial: Trial) -> list[StepTiming]:
    """Each figure goes to the command's standard output as it comes, and what libraries print does not."""
    quieten_libraries()
    try:
        with open(os.dup(sys.stdout.fileno()), "w") as output, stdout_sent_to(sys.stderr.fileno()):
            return _time_chunkings(trial, lambda line: print_above_bars(line, output))
    except OutOfMemory:
        return []


def time_steps(trial: Trial) -> list[StepTiming]:
    """Time each chunking that fits, in a process of its own, since DeepSpeed never lets go of an engine's memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        try:
            return pool.submit(_in_child, trial).result()
        except BrokenExecutor:
            raise UserError("The process that times the step died, most often for lack of host memory.") from None
