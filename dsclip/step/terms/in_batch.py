"""The terms in which the other pairs of the batch are the negatives.

Pairs in one group share an image, a class or a caption, and are positives for each other.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, cast

import torch

from dsclip.dist.comm import Comm
from dsclip.objective.infonce import infonce
from dsclip.objective.sigmoid import SigmoidLoss
from dsclip.objective.temperature import Temperature
from dsclip.objective.tiles import HardNegatives, LossAndGradients
from dsclip.step.passes.work import NEGATIVES, LossInputs, StepWork
from dsclip.step.terms.term import Term


@dataclass
class InBatchTerm(Term):
    """The base of the in-batch losses.

    It works out which pairs are mutual positives, and which hard negatives count.
    """

    temperature: Temperature
    weight: float
    comm: Comm

    def prepare(self, work: StepWork) -> None:
        """Moves the step's groups to the device, and finds the hard negatives that are not captions of the batch."""
        device = self.comm.device
        self._groups = None if work.groups is None else work.groups.to(device)
        if work.negatives:
            # A hard negative that equals some pair's caption is a candidate already, and must stay its positive.
            batch_caption_ids = self.comm.gather(work.batch.caption_ids.to(device))
            self._is_outside_batch = ~torch.isin(work.negatives.caption_ids.to(device), batch_caption_ids)
            self._pair_of_negative = work.negatives.pair_rows.to(device)

    def _hard_negatives(self, pairs: LossInputs) -> HardNegatives | None:
        """Returns the hard negatives, if there are any. Those of a pair that the filter has dropped do not count."""
        if NEGATIVES not in pairs.embeddings:
            return None
        is_counted = self._is_outside_batch
        if pairs.relevant is not None:
            is_counted = is_counted & pairs.relevant[self._pair_of_negative]
        return HardNegatives(pairs.embeddings[NEGATIVES], is_counted)

    def _loss_options(self, pairs: LossInputs) -> dict[str, Any]:
        """Returns the keyword arguments that both in-batch losses take."""
        return {
            "comm": pairs.comm,
            "relevant": pairs.relevant,
            "weight": self.weight * pairs.weight,
            "groups": None if self._groups is None else self._groups[pairs.rows],
            "negatives": self._hard_negatives(pairs),
        }


@dataclass
class SoftmaxTerm(InBatchTerm):
    """CLIP's symmetric InfoNCE."""

    queue_candidates: Callable[[], int] | None = None
    """Under --queue.balance, it returns how many captions an image chooses among in the loss against the queue."""

    def _negative_weight(self, pairs: LossInputs) -> float:
        """Returns how many times each negative counts, which brings this term's best temperature near the queue's.

        If some captions are wrong, a softmax over few candidates needs smaller logits than one over many. With one
        temperature for both, the text tower, which learns from this term alone, would crowd its embeddings together.
        """
        if not self.queue_candidates:
            return 1.0
        own_candidates = len(pairs.embeddings["text"]) * pairs.comm.world
        return math.sqrt(self.queue_candidates() / own_candidates)  # The whole ratio costs accuracy on clean captions.

    def compute_loss(self, pairs: LossInputs) -> Iterator[LossAndGradients]:
        images, texts = pairs.embeddings["image"], pairs.embeddings["text"]
        yield infonce(
            images,
            texts,
            self.temperature.scale,
            negative_weight=self._negative_weight(pairs),
            **self._loss_options(pairs),
        )


class SigmoidTerm(InBatchTerm):
    """SigLIP's sigmoid loss."""

    def _new_loss(self, pairs: LossInputs) -> SigmoidLoss:
        assert self.temperature.bias is not None
        texts = pairs.embeddings["text"]
        return SigmoidLoss(texts, self.temperature.scale, self.temperature.bias, **self._loss_options(pairs))

    def prepare(self, work: StepWork) -> None:
        super().prepare(work)
        self._one_pass_loss: SigmoidLoss | None = None
        """If the images come chunk by chunk, after all captions: the loss that the chunks share. Otherwise None."""

    def set_text_embeddings(self, work: StepWork) -> None:
        self._one_pass_loss = self._new_loss(LossInputs(work.keys, self.comm))

    def compute_loss(self, pairs: LossInputs) -> Iterator[LossAndGradients]:
        """Yields the images' gradient if `pairs` has images. If it has texts, the loss and other gradients follow."""
        loss = self._one_pass_loss or self._new_loss(pairs)
        if "image" in pairs.embeddings:
            first_row = cast(slice, pairs.rows).start if self._one_pass_loss else 0
            yield loss.score(pairs.embeddings["image"], first_row)
        if "text" in pairs.embeddings:
            self._one_pass_loss = None
            yield loss.finish()
