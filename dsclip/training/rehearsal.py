"""Meets a run's memory peaks before its first step, in a few chunks' time and without changing anything."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from dsclip.data.batch import Batch
from dsclip.models.model import Model
from dsclip.step.memory import OutOfMemory
from dsclip.step.step import Step
from dsclip.step.work import Pending


@dataclass(frozen=True)
class Peaks:
    """In bytes."""

    step: int
    first_update: int
    """Beyond what is allocated when the update begins. The first one also makes the optimizer's state."""
    later_update: int


def blank_batch(model: Model, pairs: int, caption: str, negatives_per_pair: int = 0, side: int | None = None) -> Batch:
    """Black images, of the model's size unless a `side` is given, under one caption. They take one image's memory."""
    size = (side, side) if side else model.image_size
    pixels = torch.zeros(1, *size, 3, dtype=torch.uint8).expand(pairs, -1, -1, -1)
    return Batch.made_up(pixels, model.tokenizer([caption]).expand(pairs, -1), negatives_per_pair)


def _times_zero(encode: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """All the work of `encode`, for a gradient of zero, which neither overflows nor moves a weight."""
    return lambda inputs: encode(inputs) * 0


def _gradient(step: Step, batch: Batch) -> Pending:
    """The real step with the whole batch's loss, but of each tower only the kept chunks and two more."""
    with step.phase("embed"):
        work = step.work(batch, number=sys.maxsize)  # late enough for the relevance filter to be on
    most_chunks = max(map(step.chunking.kept_chunks, work.trained)) + 2
    for tower in (work.trained | work.locked).values():
        tower.encode, tower.most_chunks = _times_zero(tower.encode), most_chunks
    return step.mode.gradient(step, work)


def _evaluation_chunk(step: Step, batch: Batch) -> None:
    with step.phase("evaluation"), step.towers.evaluating():
        work = step.work(batch, number=0)
        for tower in (work.trained | work.locked).values():
            tower.most_chunks = 1
            tower.embed()


def _update(step: Step) -> int:
    """Returns the bytes that it took beyond those that were allocated."""
    device = step.comm.device
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    try:
        with step.phase("update"):
            step.gradients.rehearse_update()
    except OutOfMemory as error:
        error.changed_nothing = False  # DeepSpeed may be halfway, and smaller chunks would not help
        raise
    return torch.cuda.max_memory_allocated(device) - before


def rehearse(step: Step, model: Model) -> Peaks:
    """Run the worst chunks of each tower, the loss, the update and an evaluation chunk. Every rank must call it.

    It leaves the optimizer as new, so a checkpoint's state is loaded afterwards.
    """
    device, pairs = step.comm.device, step.engine.settings.local_batch
    # Long captions fill a chunk with tokens, and short ones fill it with rows.
    blank = partial(blank_batch, model, pairs, negatives_per_pair=step.config.data.negatives_per_pair)
    short, long = blank("a"), blank("a " * model.context_length)
    small = [blank("a", side=side)] if (side := step.config.small_images.size) else []
    peak, updates = 0, []
    with step.rehearsing():
        # The optimizer's state exists only from the first update on.
        for batch in (short, long, *small, short):
            pending = _gradient(step, batch)
            peak = max(peak, torch.cuda.max_memory_allocated(device))
            updates.append(_update(step))
            del pending
        _evaluation_chunk(step, long)
    peak = max(peak, torch.cuda.max_memory_allocated(device))
    torch.cuda.reset_peak_memory_stats(device)
    return Peaks(peak, first_update=updates[0], later_update=updates[-1])
