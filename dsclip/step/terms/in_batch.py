"""The terms in which the other pairs of the batch are the negatives."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import cast

from dsclip.objective.infonce import infonce
from dsclip.objective.sigmoid import SigmoidLoss
from dsclip.objective.temperature import Temperature
from dsclip.objective.tiles import Contrast
from dsclip.step.terms.term import Term
from dsclip.step.work import Pairs, Work
from dsclip.utils.comm import Comm


@dataclass
class SoftmaxTerm(Term):
    """CLIP's symmetric InfoNCE."""

    temperature: Temperature
    weight: float

    def contrast(self, pairs: Pairs) -> Iterator[Contrast]:
        images, texts = pairs.embeddings["image"], pairs.embeddings["text"]
        yield infonce(images, texts, self.temperature.scale, pairs.comm, pairs.relevant, self.weight * pairs.weight)


@dataclass
class SigmoidTerm(Term):
    """SigLIP's sigmoid loss."""

    temperature: Temperature
    weight: float
    comm: Comm

    def _loss(self, pairs: Pairs) -> SigmoidLoss:
        scale, bias = self.temperature.scale, self.temperature.bias
        assert bias is not None
        return SigmoidLoss(
            pairs.embeddings["text"], scale, bias, pairs.comm, pairs.relevant, self.weight * pairs.weight
        )

    def prepare(self, work: Work) -> None:
        self._in_one_pass: SigmoidLoss | None = None

    def begin_scoring(self, work: Work) -> None:
        self._in_one_pass = self._loss(Pairs(work.keys, self.comm))

    def contrast(self, pairs: Pairs) -> Iterator[Contrast]:
        loss = self._in_one_pass or self._loss(pairs)
        if "image" in pairs.embeddings:
            first_row = cast(slice, pairs.rows).start if self._in_one_pass else 0
            yield loss.score(pairs.embeddings["image"], first_row)
        if "text" in pairs.embeddings:
            self._in_one_pass = None
            yield loss.finish()
