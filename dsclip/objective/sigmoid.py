"""SigLIP's sigmoid loss."""

import torch
import torch.nn.functional as F
from torch import Tensor

from dsclip.dist.comm import Comm
from dsclip.objective.tiles import (
    MASKED_LOGIT,
    HardNegatives,
    LossAndGradients,
    all_groups,
    positive_diagonal,
    spans,
    strict_fp32,
    tile_side,
)

START_SCALE, START_BIAS = 10.0, -10.0
"""The logit scale and the bias with which SigLIP begins."""


class SigmoidLoss:
    """`weight` times the sigmoid loss of all ranks' pairs, without those that `relevant` marks false.

    No logit depends on another. So a rank can `score` its images against all ranks' captions in any chunks, and gets
    each chunk's gradient at once. `finish` then returns the loss and the other gradients.
    """

    def __init__(
        self,
        texts: Tensor,
        scale: Tensor,
        bias: Tensor,
        comm: Comm,
        relevant: Tensor | None = None,
        weight: float = 1.0,
        tile: int | None = None,
        groups: Tensor | None = None,
        negatives: HardNegatives | None = None,
    ) -> None:
        """Pairs with the same number in `groups` are positives for each other.

        The logits are computed in square tiles of side `tile`, whose rows are images and whose columns are captions.
        """
        self._groups = None if groups is None else all_groups(groups, relevant, comm)
        self._scale, self._bias, self._comm = scale, bias.detach(), comm
        self._tile_side = tile or tile_side(texts.device)
        self._rank_offset = comm.rank * len(texts)
        self._texts = comm.gather(texts.detach())
        self._relevant = None if relevant is None else comm.gather(relevant)
        pair_count = texts.new_full((), len(self._texts)) if self._relevant is None else self._relevant.float().sum()
        self._normaliser = weight / pair_count.clamp(min=1)
        self._caption_count = len(self._texts)
        if negatives:
            self._append_hard_negatives(negatives)
        self._text_gradient = torch.zeros_like(self._texts)
        self._loss, self._bias_gradient = texts.new_zeros(()), texts.new_zeros(())

    def _append_hard_negatives(self, negatives: HardNegatives) -> None:
        """Adds the hard negatives as further columns, which are no row's positive."""
        is_counted = self._comm.gather(negatives.is_counted)
        relevant = is_counted.new_ones(self._caption_count) if self._relevant is None else self._relevant
        self._relevant = torch.cat([relevant, is_counted])
        self._texts = torch.cat([self._texts, self._comm.gather(negatives.embeddings)])
        if self._groups is not None:
            self._groups = F.pad(self._groups, (0, len(is_counted)), value=-1)  # No pair is in group -1.

    def score(self, images: Tensor, first_row: int = 0) -> LossAndGradients:
        """Returns the gradient of these images, which begin at `first_row` of the local batch.

        Their part of the loss and of the other gradients is accumulated for `finish`.
        """
        first_global_row = self._rank_offset + first_row
        with strict_fp32(images.device):
            scaled_images, gradient = images * self._scale, torch.zeros_like(images)
            for rows in spans(len(scaled_images), self._tile_side):
                global_rows = slice(first_global_row + rows.start, first_global_row + rows.stop)
                for columns in spans(len(self._texts), self._tile_side):
                    grad_logits = self._score_tile(scaled_images[rows], global_rows, columns)
                    gradient[rows].addmm_(grad_logits, self._texts[columns])
                    self._text_gradient[columns].addmm_(grad_logits.T, scaled_images[rows])
            zero = gradient.new_zeros(())
            gradient.mul_(self._scale * self._normaliser)
            return LossAndGradients(loss=zero, gradients={"image": gradient}, log_scale_gradient=zero)

    def _score_tile(self, scaled_images: Tensor, rows: slice, columns: slice) -> Tensor:
        """Adds the tile to the loss, and returns the gradient of its logits."""
        # With the positives' logits negated, the loss is the softplus of every entry.
        signed_logits = (scaled_images @ self._texts[columns].T).add_(self._bias)
        self._negate_positives(signed_logits, rows, columns)
        if self._relevant is not None:
            signed_logits.masked_fill_(~(self._relevant[rows, None] & self._relevant[columns]), MASKED_LOGIT)
        self._loss += F.softplus(signed_logits).sum()
        grad_logits = signed_logits.sigmoid_()
        self._negate_positives(grad_logits, rows, columns)
        self._bias_gradient += grad_logits.sum()
        return grad_logits

    def _negate_positives(self, tile: Tensor, rows: slice, columns: slice) -> None:
        if self._groups is None:
            positive_diagonal(tile, rows, columns).neg_()
        else:
            tile.mul_(torch.where(self._groups[rows, None] == self._groups[columns], -1.0, 1.0))

    def finish(self) -> LossAndGradients:
        """Returns the loss, with its gradients for this rank's captions and the scalars. Every rank must call it."""
        comm, normaliser = self._comm, self._normaliser
        # The logits are linear in the scale as in the texts, so one gradient gives the other.
        sums = [self._loss, (self._text_gradient * self._texts).sum(), self._bias_gradient]
        loss, log_scale_gradient, bias_gradient = comm.sum_(torch.stack(sums)) * normaliser
        text_gradient = comm.sum_(self._text_gradient)
        gradients = {"text": comm.local_rows(text_gradient[: self._caption_count]) * normaliser}
        if len(text_gradient) > self._caption_count:
            gradients["negatives"] = comm.local_rows(text_gradient[self._caption_count :]) * normaliser
        return LossAndGradients(loss, gradients, log_scale_gradient, bias_gradient)
