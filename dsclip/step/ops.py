"""What a mode is made of. It sees nothing else of the step: no flags, no chunk sizes and no update."""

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
from dsclip.objective.relevance import most_similar
from dsclip.objective.tiles import Contrast, total
from dsclip.step.out_of_memory import agreement
from dsclip.step.passes.gradcache import TowerPass, replay, unchanged
from dsclip.step.passes.work import Pairs, Work
from dsclip.step.phases import Phases
from dsclip.step.terms.term import Term
from dsclip.storage.embedding_store import EmbeddingStore


@dataclass(frozen=True)
class Ops:
    terms: list[Term]
    comm: Comm
    phase: Phases
    _engine: Engine
    _towers: Towers
    _filter: FilterConfig
    _judge: EmbeddingStore | None
    """Stored embeddings, if the relevance filter goes by them."""

    def prepare(self, work: Work) -> None:
        """Do all that comes before the first graph: embed what takes no gradient, and let the terms begin."""
        work.constants = {side: tower.embed() for side, tower in work.passes.items() if not tower.trains}
        for term in self.terms:
            term.prepare(work)

    def begin_scoring(self, work: Work) -> None:
        """Tell each term that the captions' embeddings are in `work.keys`, and that the images come chunk by chunk."""
        for term in self.terms:
            term.begin_scoring(work)

    def relevant(self, work: Work, pairs: Pairs) -> Tensor | None:
        """Which of these pairs the relevance filter lets through. None while it is off."""
        if self._judge:
            samples, captions = work.batch.sample_ids[pairs.rows], work.batch.caption_numbers[pairs.rows]
            stored = (self._judge.look_up(side, samples.numpy(), captions.numpy()) for side in SIDES)
            similarity = torch.from_numpy(np.einsum("ij,ij->i", *stored)).to(pairs.comm.device)
        elif self._filter.is_on and work.number > self._filter.after:
            similarity = (pairs.embeddings["image"].detach() * pairs.embeddings["text"].detach()).sum(1)
        else:
            return None
        work.filter_similarities.append(similarity)
        first_row = pairs.rows.start if isinstance(pairs.rows, slice) else None
        return most_similar(similarity, self._filter, pairs.comm, first_row or 0)

    def contrast(self, pairs: Pairs) -> Iterator[Contrast]:
        """The parts of the loss of these pairs, term after term."""
        for term in self.terms:
            yield from term.contrast(pairs)

    def replay(self, gradients: Sequence[tuple[TowerPass, Tensor]]) -> None:
        """Take cached gradients backward, chunk by chunk."""
        # The first pass has already moved BatchNorm's statistics.
        with self.around_backward(), unchanged(self._towers.statistics()):
            replay(gradients, self._engine.backward)

    def backward(self, pairs: Pairs) -> Contrast:
        """Score embeddings that have a graph, and take them backward at once. Returns only the scalars."""
        contrast = total(self.contrast(pairs))
        gradients, contrast.gradients = contrast.gradients, {}
        chunk = [(rows, gradients[side]) for side, rows in pairs.embeddings.items() if rows.requires_grad]
        with unchanged(self._towers.statistics()):  # checkpointed blocks run forward again
            self._engine.backward(chunk)
        return contrast

    def around_backward(self) -> AbstractContextManager[None]:
        """Below ZeRO 2 a backward pass has no collective, so ranks can agree afterwards that memory ran out."""
        return agreement(self.comm) if self._engine.settings.stage < 2 else nullcontext()
