"""The terms in which the other pairs of the batch are the negatives."""

from collections.abc import Iterator
from dataclasses import dataclass

from dsclip.objective.infonce import infonce
from dsclip.objective.sigmoid import sigmoid_loss
from dsclip.objective.temperature import Temperature
from dsclip.objective.tiles import Contrast
from dsclip.step.terms.term import Term
from dsclip.step.work import Pairs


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

    def contrast(self, pairs: Pairs) -> Iterator[Contrast]:
        images, texts = pairs.embeddings["image"], pairs.embeddings["text"]
        scale, bias = self.temperature.scale, self.temperature.bias
        assert bias is not None
        yield sigmoid_loss(images, texts, scale, bias, pairs.comm, pairs.relevant, self.weight * pairs.weight)
