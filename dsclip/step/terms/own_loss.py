"""A user's own loss, in the place of the batch's own term."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from dsclip.dist.comm import Comm
from dsclip.models.towers.pair import SIDES
from dsclip.objective.own_loss import OwnLoss, differentiate
from dsclip.objective.temperature import Temperature
from dsclip.objective.tiles import Contrast
from dsclip.step.passes.work import Pairs, Work
from dsclip.step.terms.term import Term
from dsclip.utils.seeds import derive_seed


@dataclass
class OwnLossTerm(Term):
    """Every rank computes the loss of the whole batch, and keeps the gradient of its own rows."""

    loss: OwnLoss
    temperature: Temperature
    weight: float
    seed: int
    comm: Comm
    _is_rehearsal: bool = False

    def prepare(self, work: Work) -> None:
        self._step_seed = derive_seed(self.seed, "loss", work.number)

    def contrast(self, pairs: Pairs) -> Iterator[Contrast]:
        comm, scale = self.comm, self.temperature.scale
        whole = {side: comm.gather(pairs.embeddings[side].detach()) for side in SIDES}
        if self._is_rehearsal:  # its embeddings are zeros, of which a loss may take the logarithm
            whole = {side: F.normalize(torch.randn_like(rows), dim=1) for side, rows in whole.items()}
        rows = slice(None) if pairs.relevant is None else comm.gather(pairs.relevant)
        images, texts = whole["image"][rows], whole["text"][rows]
        gradients = {side: torch.zeros_like(embeddings) for side, embeddings in whole.items()}
        loss, of_scale = torch.zeros_like(scale), torch.zeros_like(scale)
        if len(images):  # the filter may have dropped every pair
            found = differentiate(self.loss, images, texts, scale, self._step_seed)
            for side in SIDES:
                gradients[side][rows] = self.weight * found.gradients[side]
            loss, of_scale = self.weight * found.loss, self.weight * found.log_scale_gradient
        # The first rank's scalars stand for all, since the ranks' temperatures must stay equal to the bit.
        loss, of_scale = comm.sum_(torch.stack([loss, of_scale]).where(scale.new_tensor(comm.rank) == 0, 0))
        yield Contrast(loss, {side: comm.own(gradients[side]) for side in SIDES}, of_scale)

    @contextmanager
    def at_its_largest(self) -> Iterator[None]:
        self._is_rehearsal = True
        try:
            yield
        finally:
            self._is_rehearsal = False
