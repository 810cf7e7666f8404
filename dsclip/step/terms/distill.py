"""Distillation: pulls each embedding towards the teacher's embedding of the same image or caption.

The alignment is the fixed linear map that takes the teacher's embeddings into the student's space.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from dsclip.dist.comm import Comm
from dsclip.objective.alignment import Alignment
from dsclip.objective.tiles import LossAndGradients, spans, tile_side
from dsclip.step.passes.work import LossInputs, PendingUpdate, StepWork
from dsclip.step.terms.term import Term
from dsclip.storage.embedding_store import EmbeddingStore
from dsclip.utils.state import StateDict, StoredCheckpoint

CHECKPOINT_KEY = "alignment"
"""The name under which a checkpoint holds the alignment's tensors."""


def stored_alignment(checkpoint: StoredCheckpoint, store: EmbeddingStore, width: int) -> Alignment | None:
    """Returns the alignment in a checkpoint, or None unless the checkpoint was trained with this store's teacher."""
    if checkpoint.manifest.get("teacher") != store.manifest["model_key"]:
        return None
    read_slice, teacher_width = checkpoint.reader(CHECKPOINT_KEY), store.manifest["width"]
    matrix = read_slice("matrix", 0, teacher_width * width).view(teacher_width, width)
    return Alignment(matrix, read_slice("image_shift", 0, width), read_slice("text_shift", 0, width))


@dataclass
class DistillTerm(Term):
    """`weight` times the mean squared distance between the embeddings and their targets, for each tower that trains.

    No pair depends on another, so any chunk can be scored alone. A pair that the filter drops still counts, since its
    image and its caption are each worth learning. The value is reported as `distill_loss`, and is no part of `loss`.
    """

    store: EmbeddingStore
    """The teacher's precomputed embeddings. The teacher itself is not loaded during training."""
    alignment: Alignment
    sides: Sequence[str]
    weight: float
    comm: Comm

    def __post_init__(self) -> None:
        self._device_alignment = self.alignment.map_tensors(lambda tensor: tensor.to(self.comm.device))

    def prepare(self, work: StepWork) -> None:
        self._targets = {side: self._compute_targets(side, work) for side in self.sides}
        self._weight_per_pair = self.weight / (len(work.batch.tokens) * self.comm.world)
        self._squared_distance_sum = torch.zeros((), device=self.comm.device)

    def _compute_targets(self, side: str, work: StepWork) -> Tensor:
        """Returns the teacher's embeddings of the local batch, mapped into the student's space."""
        sample_ids, caption_numbers = work.batch.sample_ids.numpy(), work.batch.caption_numbers.numpy()
        device, student_width = self.comm.device, self._device_alignment.matrix.shape[1]
        targets = torch.empty(len(sample_ids), student_width, device=device)
        for rows in spans(len(sample_ids), tile_side(device)):
            teacher_embeddings = torch.from_numpy(self.store.look_up(side, sample_ids[rows], caption_numbers[rows]))
            targets[rows] = self._device_alignment.targets(side, teacher_embeddings.to(device))
        return targets

    def compute_loss(self, pairs: LossInputs) -> Iterator[LossAndGradients]:
        """Yields each side's gradient. The squared distances are added up for `metrics`, and the loss is left at 0."""
        zero = torch.zeros_like(self._squared_distance_sum)
        for side in self.sides:
            if side in pairs.embeddings:
                difference = pairs.embeddings[side].detach() - self._targets[side][pairs.rows]
                self._squared_distance_sum += difference.norm().square()
                gradient = difference.mul_(2 * self._weight_per_pair)
                yield LossAndGradients(loss=zero, gradients={side: gradient}, log_scale_gradient=zero)

    def metrics(self, pending: PendingUpdate) -> dict[str, float]:
        return {"distill_loss": self._weight_per_pair * float(self.comm.sum_(self._squared_distance_sum.clone()))}

    def state_dict(self) -> StateDict:
        # The first rank saves each tensor whole, as one piece at offset 0.
        pieces = {(name, 0): tensor.flatten() for name, tensor in vars(self.alignment).items()}
        local_pieces = pieces if self.comm.rank == 0 else {}
        return StateDict(tensors={CHECKPOINT_KEY: local_pieces}, values={"teacher": self.store.manifest["model_key"]})
