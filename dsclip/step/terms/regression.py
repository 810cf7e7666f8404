"""The loss of a run on sentences: each translation is drawn towards the embedding of its source sentence."""

from collections.abc import Iterator

import torch

from dsclip.objective.tiles import LossAndGradients
from dsclip.step.passes.work import LossInputs
from dsclip.step.terms.term import Term


class RegressionTerm(Term):
    """The mean squared distance from the text embeddings to their targets, which take the place of images."""

    def compute_loss(self, pairs: LossInputs) -> Iterator[LossAndGradients]:
        differences = pairs.embeddings["text"].detach() - pairs.embeddings["image"]
        weight_per_pair = pairs.weight / len(differences)
        loss = weight_per_pair * differences.square().sum()
        text_gradient = 2 * weight_per_pair * differences
        yield LossAndGradients(loss, {"text": text_gradient}, log_scale_gradient=torch.zeros_like(loss))
