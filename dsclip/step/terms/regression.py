"""The loss of a run on sentences: each translation is drawn towards the embedding of its source sentence."""

from collections.abc import Iterator

import torch

from dsclip.objective.tiles import LossAndGradients
from dsclip.step.passes.work import LossInputs
from dsclip.step.terms.term import Term


class RegressionTerm(Term):
    """The mean squared distance from the text embeddings to their targets, which stand on the image side."""

    def compute_loss(self, pairs: LossInputs) -> Iterator[LossAndGradients]:
        differences = pairs.embeddings["text"].detach() - pairs.embeddings["image"]
        weight_per_pair = pairs.weight / len(differences)
        loss = weight_per_pair * differences.square().sum()
        yield LossAndGradients(loss, {"text": 2 * weight_per_pair * differences}, torch.zeros_like(loss))
