"""A user's custom loss, which replaces the in-batch term."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from dsclip.dist.comm import Comm
from dsclip.models.towers.pair import SIDES
from dsclip.objective.custom_loss import CustomLoss, differentiate
from dsclip.objective.temperature import Temperature
from dsclip.objective.tiles import LossAndGradients
from dsclip.step.passes.work import LossInputs, StepWork
from dsclip.step.terms.term import Term
from dsclip.utils.seeds import derive_seed


@dataclass
class CustomLossTerm(Term):
    """Every rank computes the user's loss on the global batch, and keeps the gradient of its local rows."""

    loss: CustomLoss
    temperature: Temperature
    weight: float
    seed: int
    comm: Comm
    _is_dry_run: bool = False
    """Whether the step is only being run to measure its memory or its speed."""

    def prepare(self, work: StepWork) -> None:
        self._step_seed = derive_seed(self.seed, "loss", work.step_number)

    def compute_loss(self, pairs: LossInputs) -> Iterator[LossAndGradients]:
        """Yields the user's loss on the global batch, with the gradients of this rank's rows and of the log scale."""
        comm, scale = self.comm, self.temperature.scale
        all_embeddings = {side: comm.gather(pairs.embeddings[side].detach()) for side in SIDES}
        if self._is_dry_run:
            # A dry run's embeddings are zeros, which a custom loss may not cope with, as when it takes a logarithm.
            all_embeddings = {side: F.normalize(torch.randn_like(all_embeddings[side]), dim=1) for side in SIDES}
        relevant_rows = slice(None) if pairs.relevant is None else comm.gather(pairs.relevant)
        images, texts = all_embeddings["image"][relevant_rows], all_embeddings["text"][relevant_rows]
        gradients = {side: torch.zeros_like(embeddings) for side, embeddings in all_embeddings.items()}
        loss, log_scale_gradient = torch.zeros_like(scale), torch.zeros_like(scale)
        if len(images):  # The filter may have dropped every pair.
            result = differentiate(self.loss, images, texts, scale, self._step_seed)
            for side in SIDES:
                gradients[side][relevant_rows] = self.weight * result.gradients[side]
            loss, log_scale_gradient = self.weight * result.loss, self.weight * result.log_scale_gradient
        # The ranks' temperatures must stay equal to the bit, so all use the first rank's scalars. The other ranks add
        # zeros, which makes the sum a broadcast.
        is_first_rank = scale.new_tensor(comm.rank) == 0
        scalars = torch.stack([loss, log_scale_gradient]).where(is_first_rank, 0)
        loss, log_scale_gradient = comm.sum_(scalars)
        local_gradients = {side: comm.local_rows(gradients[side]) for side in SIDES}
        yield LossAndGradients(loss, local_gradients, log_scale_gradient)

    @contextmanager
    def at_peak_memory(self) -> Iterator[None]:
        """Marks the steps within the block as dry runs, in which the loss gets random embeddings."""
        self._is_dry_run = True
        try:
            yield
        finally:
            self._is_dry_run = False
