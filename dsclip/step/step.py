"""One training step: `gradient` computes the gradient of the loss, and `update` applies it.

The cutter cuts the batch into chunks, and the workload's mode, such as the gradient cache, computes their gradient.
A term is one summand of the loss.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

import torch

from dsclip.data.load.batch import Batch
from dsclip.engine.zero.gradients import AccumulatedGradients
from dsclip.engine.zero.runtime import Engine
from dsclip.models.towers.pair import Towers
from dsclip.objective import similarity
from dsclip.objective.temperature import Temperature
from dsclip.step.context import StepContext
from dsclip.step.cutting import Cutter, OnChunk
from dsclip.step.out_of_memory import OutOfMemory
from dsclip.step.passes.chunks import Chunking
from dsclip.step.passes.work import PendingUpdate
from dsclip.step.statistics import BatchNormStatistics
from dsclip.step.workload import Workload


@dataclass
class Step:
    """Takes training steps. One object serves a whole run."""

    workload: Workload
    cutter: Cutter
    context: StepContext
    chunking: Chunking
    towers: Towers
    engine: Engine
    temperature: Temperature
    on_chunk: OnChunk = lambda side, rows: None

    def __post_init__(self) -> None:
        self.terms, self.comm, self.phase = self.context.terms, self.context.comm, self.context.phase
        self.statistics = BatchNormStatistics(self.towers.batch_norm_buffers(), self.comm)
        self.gradients = AccumulatedGradients(self.engine)

    def set_chunking(self, chunking: Chunking) -> None:
        """Makes the following steps use these chunk sizes and this activation checkpointing."""
        self.chunking = chunking
        self.towers.set_checkpointing(chunking.image_checkpointing, chunking.text_checkpointing)

    def gradient(self, batch: Batch, step_number: int) -> PendingUpdate:
        """Computes the gradient of a step. Nothing that a checkpoint holds changes until `update`."""
        with self.phase("embed"):
            work = self.cutter.cut(batch, step_number, self.chunking, self.on_chunk)
        pending = self.workload.mode.gradient(self.context, work)
        return replace(pending, groups=work.groups, filter_similarities=work.filter_similarities)

    def update(self, pending: PendingUpdate) -> dict[str, float]:
        """Applies the gradient, unless it overflowed, and returns the step's metrics."""
        try:
            with self.phase("update"), self.gradients.undoable():
                return self._update(pending)
        except OutOfMemory as error:
            error.changed_nothing = not self.gradients.update_has_begun
            raise

    def _update(self, pending: PendingUpdate) -> dict[str, float]:
        """Steps the optimizer, commits or rolls back the rest of the state, and returns the step's metrics."""
        metrics = {"loss": float(pending.result.loss), "logit_scale": float(self.temperature.scale)}
        images, texts = pending.embeddings["image"], pending.embeddings["text"]
        cosine_statistics = similarity.measure(images, texts, self.comm, pending.groups)
        is_adaptive = self.temperature.mode == "adaptive"
        negative_deviation = similarity.negative_deviation(images, texts, self.comm) if is_adaptive else None

        self.temperature.set_gradients(pending.result)
        update = self.engine.step()
        if update.applied:
            self.temperature.after_update(negative_deviation, self._candidate_count())
            for term in self.terms:
                term.commit(pending, self.engine.updates)
            self.statistics.commit()
        else:
            self.statistics.roll_back()

        filtered_count = 0 if pending.relevant is None else int(self.comm.sum_((~pending.relevant).sum()))
        metrics |= {
            "lr": update.learning_rate,
            "grad_norm": update.gradient_norm,
            "skipped": not update.applied,
            "positive_similarity": cosine_statistics.positive,
            "negative_similarity": cosine_statistics.negative,
            "embedding_spread": cosine_statistics.spread,
            "filtered_pairs": filtered_count,
        }
        if pending.filter_similarities:
            filter_similarities = self.comm.gather(torch.cat(pending.filter_similarities))
            metrics["filter_median_similarity"] = float(filter_similarities.median())
            metrics["filter_highest_similarity"] = float(filter_similarities.max())
        if pending.groups is not None:
            metrics["positives_per_pair"] = cosine_statistics.positives_per_pair
        for term in self.terms:
            metrics |= term.metrics(pending)
        if self.engine.settings.precision == "fp16":
            metrics["loss_scale"] = self.engine.loss_scale
        return metrics

    def abandon(self) -> None:
        """Undoes a step that broke off: drops its gradient, and restores BatchNorm's statistics."""
        self.gradients.drop()
        self.statistics.roll_back()

    @contextmanager
    def rehearsing(self) -> Iterator[None]:
        """Sets up dry runs of the step, which measure its memory or its speed and train nothing.

        Within the block each term takes its peak memory. Call `gradients.rehearse_update` in place of `update`.
        """
        with ExitStack() as stack:
            stack.enter_context(self.gradients.rehearsing())
            for term in self.terms:
                stack.enter_context(term.at_peak_memory())
            yield
        self.statistics.roll_back()

    def _candidate_count(self) -> int:
        """Returns how many captions an image chooses among, in the batch and in the queue."""
        in_batch_count = self.workload.mode.candidates(self.engine.settings.batch, self.chunking)
        return in_batch_count + sum(term.extra_candidates() for term in self.terms)
