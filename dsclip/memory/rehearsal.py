"""The *rehearsal*: a dry run that reaches a run's memory peaks before its first step.

It takes only a few chunks' time, and changes no weight.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from dsclip.data.load.batch import Batch
from dsclip.models.model import Model
from dsclip.models.towers.positions import Size
from dsclip.step.out_of_memory import OutOfMemory
from dsclip.step.passes.work import PendingUpdate
from dsclip.step.step import Step
from dsclip.step.workload import Workload


@dataclass(frozen=True)
class Peaks:
    """The GPU memory, in bytes, that the rehearsal measured."""

    step_bytes: int
    """The most that is allocated at any time."""
    first_update_bytes: int
    """What the first update allocates beyond what is held when it begins. This includes the optimizer's state."""
    later_update_bytes: int
    """The same for each later update."""


def _blank_batch(workload: Workload, pair_count: int, tokens: Tensor, size: Size) -> Batch:
    """Returns a batch of black images that all have this caption. It takes only one image's memory."""
    pixels = torch.zeros(1, *size, 3, dtype=torch.uint8).expand(pair_count, -1, -1, -1)
    return Batch.dummy(pixels, tokens.expand(pair_count, -1), workload.hard_negatives_per_pair)


def _with_zero_output(encode: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """Wraps `encode` so that it does all its work, but its gradient is zero and cannot overflow or move a weight."""
    return lambda inputs: encode(inputs) * 0


def _rehearse_gradient(step: Step, batch: Batch) -> PendingUpdate:
    """Computes a gradient with the whole batch's loss, but runs only enough chunks to reach the peak.

    Those are the chunks whose graphs a tower keeps until the backward pass, and two more.
    """
    with step.phase("embed"):
        late_step_number = sys.maxsize  # so that the relevance filter, which is off in the first steps, runs too
        work = step.cutter.cut(batch, late_step_number, step.chunking)
    max_chunks = max(tower_pass.graphs_to_keep for tower_pass in work.trained_passes.values()) + 2
    for tower_pass in work.passes.values():
        tower_pass.encode, tower_pass.max_chunks = _with_zero_output(tower_pass.encode), max_chunks
    return step.workload.mode.gradient(step.context, work)


def _rehearse_evaluation(step: Step, batch: Batch) -> None:
    """Runs one chunk through each tower in evaluation mode."""
    with step.phase("evaluation"), step.towers.evaluating():
        step_number = 0  # no step is being taken
        work = step.cutter.cut(batch, step_number, step.chunking)
        for tower_pass in work.passes.values():
            tower_pass.max_chunks = 1
            tower_pass.embed()


def _rehearse_update(step: Step) -> int:
    """Runs an update, and returns the most bytes that it allocated beyond those held when it began."""
    device = step.comm.device
    torch.cuda.reset_peak_memory_stats(device)
    bytes_before = torch.cuda.memory_allocated(device)
    try:
        with step.phase("update"):
            step.gradients.rehearse_update()
    except OutOfMemory as error:
        error.changed_nothing = False  # DeepSpeed may be halfway, and smaller chunks would not help
        raise
    return torch.cuda.max_memory_allocated(device) - bytes_before


def rehearse(step: Step, model: Model) -> Peaks:
    """Runs the worst chunks of each tower, the loss, the update and an evaluation chunk. Every rank must call it.

    It resets the optimizer's state, so a checkpoint must be loaded after it.
    """
    workload, device, pair_count = step.workload, step.comm.device, step.engine.settings.local_batch
    # Long captions fill a chunk with tokens, and short ones fill it with rows.
    short_tokens, long_tokens = model.tokenizer(["a"]), model.tokenizer(["a " * model.context_length])
    batch_per_size = [_blank_batch(workload, pair_count, short_tokens, each.size) for each in workload.image_sizes]
    *small_image_batches, short_caption_batch = batch_per_size  # the full size comes last
    long_caption_batch = _blank_batch(workload, pair_count, long_tokens, model.image_size)
    peak_bytes, update_bytes = 0, []
    with step.rehearsing():
        # The first batch runs again at the end, because the optimizer's state exists only from the first update on.
        for batch in (short_caption_batch, long_caption_batch, *small_image_batches, short_caption_batch):
            pending_update = _rehearse_gradient(step, batch)
            peak_bytes = max(peak_bytes, torch.cuda.max_memory_allocated(device))
            update_bytes.append(_rehearse_update(step))
            del pending_update  # held until here, as in a real step
        _rehearse_evaluation(step, long_caption_batch)
    peak_bytes = max(peak_bytes, torch.cuda.max_memory_allocated(device))
    torch.cuda.reset_peak_memory_stats(device)
    return Peaks(step_bytes=peak_bytes, first_update_bytes=update_bytes[0], later_update_bytes=update_bytes[-1])
