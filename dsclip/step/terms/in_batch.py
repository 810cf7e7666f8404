"""The terms in which the other pairs of the batch are the negatives."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, cast

from dsclip.config import LossConfig
from dsclip.objective.infonce import infonce
from dsclip.objective.sigmoid import SigmoidLoss
from dsclip.objective.temperature import Temperature
from dsclip.objective.tiles import Contrast
from dsclip.step.terms.term import Term
from dsclip.step.work import Pairs, Work
from dsclip.utils.comm import Comm


@dataclass
class InBatchTerm(Term):
    """Knows which pairs are positives for each other."""

    config: LossConfig
    temperature: Temperature
    weight: float
    comm: Comm

    def prepare(self, work: Work) -> None:
        groups = work.batch.meaning_ids if self.config.equal_captions else work.batch.label_ids
        has_groups = self.comm.largest([bool(groups.any())])[0]
        self._groups = groups.to(self.comm.device) if has_groups else None

    def _options(self, pairs: Pairs) -> dict[str, Any]:
        groups = None if self._groups is None else self._groups[pairs.rows]
        return {"comm": pairs.comm, "relevant": pairs.relevant, "weight": self.weight * pairs.weight, "groups": groups}


class SoftmaxTerm(InBatchTerm):
    """CLIP's symmetric InfoNCE."""

    def contrast(self, pairs: Pairs) -> Iterator[Contrast]:
        images, texts = pairs.embeddings["image"], pairs.embeddings["text"]
        yield infonce(images, texts, self.temperature.scale, **self._options(pairs))


class SigmoidTerm(InBatchTerm):
    """SigLIP's sigmoid loss."""

    def _loss(self, pairs: Pairs) -> SigmoidLoss:
        assert self.temperature.bias is not None
        return SigmoidLoss(
            pairs.embeddings["text"], self.temperature.scale, self.temperature.bias, **self._options(pairs)
        )

    def prepare(self, work: Work) -> None:
        super().prepare(work)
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
