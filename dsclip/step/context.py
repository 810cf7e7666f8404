"""The operations from which a mode builds a step.

A mode is one way to compute a step's gradient (see modes.py). It sees nothing else: no flags, chunk sizes or update.
A term is one summand of the loss, and the relevance filter drops the pairs whose image and caption match least.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dsclip.config import FilterConfig
from dsclip.dist.comm import Comm
from dsclip.engine.zero.runtime import Engine
from dsclip.models.towers.pair import SIDES, Towers
from dsclip.objective.relevance import filter_by_similarity
from dsclip.objective.tiles import LossAndGradients, sum_losses
from dsclip.step.out_of_memory import sync_out_of_memory
from dsclip.step.passes.gradcache import TowerPass, replay, restoring_buffers
from dsclip.step.passes.work import LossInputs, StepWork
from dsclip.step.phases import Phases
from dsclip.step.terms.term import Term
from dsclip.storage.embedding_store import EmbeddingStore


@dataclass(frozen=True)
class StepContext:
    """Runs the towers, the relevance filter and the terms of the loss on behalf of a mode."""

    terms: list[Term]
    comm: Comm
    phase: Phases
    engine: Engine
    towers: Towers
    filter_config: FilterConfig
    filter_store: EmbeddingStore | None
    """The teacher's embeddings, if the relevance filter judges pairs by them and not by the model's own."""

    def prepare(self, work: StepWork) -> None:
        """Embeds the sides that take no gradient, and prepares each term. Call it before any graph is built."""
        frozen_passes = {side: tower_pass for side, tower_pass in work.passes.items() if not tower_pass.trains}
        work.frozen_embeddings = {side: tower_pass.embed() for side, tower_pass in frozen_passes.items()}
        for term in self.terms:
            term.prepare(work)

    def set_text_embeddings(self, work: StepWork) -> None:
        """Tells each term that the captions' embeddings are in `work.keys`, and that the images will come in chunks."""
        for term in self.terms:
            term.set_text_embeddings(work)

    def relevance_mask(self, work: StepWork, pairs: LossInputs) -> Tensor | None:
        """Returns a mask of the pairs that pass the relevance filter, or None while the filter is off."""
        if self.filter_store:
            sample_ids = work.batch.sample_ids[pairs.rows].numpy()
            caption_numbers = work.batch.caption_numbers[pairs.rows].numpy()
            teacher_embeddings = (self.filter_store.look_up(side, sample_ids, caption_numbers) for side in SIDES)
            cosines = np.einsum("ij,ij->i", *teacher_embeddings)  # of each image with its caption
            similarity = torch.from_numpy(cosines).to(pairs.comm.device)
        elif self.filter_config.is_on and work.step_number > self.filter_config.after:
            similarity = (pairs.embeddings["image"].detach() * pairs.embeddings["text"].detach()).sum(1)
        else:
            return None
        work.filter_similarities.append(similarity)
        first_row = (pairs.rows.start or 0) if isinstance(pairs.rows, slice) else 0
        return filter_by_similarity(similarity, self.filter_config, pairs.comm, first_row)

    def loss_parts(self, pairs: LossInputs) -> Iterator[LossAndGradients]:
        """Yields the parts of these pairs' loss, each with its gradients, term after term."""
        for term in self.terms:
            yield from term.compute_loss(pairs)

    def replay(self, gradients: Sequence[tuple[TowerPass, Tensor]]) -> None:
        """Takes each pass's cached gradient backward through its tower, chunk by chunk."""
        # The first pass has already moved BatchNorm's statistics.
        with self.sync_after_backward(), restoring_buffers(self.towers.batch_norm_buffers()):
            replay(gradients, self.engine.backward)

    def score_and_backward(self, pairs: LossInputs) -> LossAndGradients:
        """Computes the loss of embeddings that have a graph, and takes its gradient backward at once.

        The result keeps only the scalars, since the embeddings' gradients have been used.
        """
        result = sum_losses(self.loss_parts(pairs))
        gradients, result.gradients = result.gradients, {}
        embeddings_and_gradients = [
            (embeddings, gradients[side]) for side, embeddings in pairs.embeddings.items() if embeddings.requires_grad
        ]
        with restoring_buffers(self.towers.batch_norm_buffers()):  # Checkpointed blocks run forward again.
            self.engine.backward(embeddings_and_gradients)
        return result

    def sync_after_backward(self) -> AbstractContextManager[None]:
        """Returns a context for backward passes, in which all ranks run out of memory if one does.

        From ZeRO 2 on that is impossible, since a backward pass contains collectives, and the context does nothing.
        """
        return sync_out_of_memory(self.comm) if self.engine.settings.stage < 2 else nullcontext()
