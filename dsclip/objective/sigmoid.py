"""SigLIP's sigmoid loss."""

import torch
import torch.nn.functional as F
from torch import Tensor

from dsclip.objective.tiles import LEFT_OUT, Contrast, positives, spans, strict_fp32, tile_side
from dsclip.utils.comm import Comm

START_SCALE, START_BIAS = 10.0, -10.0


def sigmoid_loss(
    images: Tensor,
    texts: Tensor,
    scale: Tensor,
    bias: Tensor,
    comm: Comm,
    relevant: Tensor | None = None,
    weight: float = 1.0,
    tile: int | None = None,
) -> Contrast:
    """As `infonce`, in one sweep, since no entry depends on another."""
    tile = tile or tile_side(images.device)
    with strict_fp32(images.device):
        queries, offset = comm.gather(images) * scale, comm.rank * len(texts)
        all_relevant = None if relevant is None else comm.gather(relevant)
        query_gradient, text_gradient = torch.zeros_like(queries), torch.zeros_like(texts)
        loss, bias_gradient = texts.new_zeros(()), texts.new_zeros(())
        for rows in spans(len(queries), tile):
            for columns in spans(len(texts), tile):
                # How far each logit lies on the wrong side of zero.
                errors = (queries[rows] @ texts[columns].T).add_(bias)
                positives(errors, rows, columns, offset).neg_()
                if relevant is not None and all_relevant is not None:
                    errors.masked_fill_(~(all_relevant[rows, None] & relevant[columns]), LEFT_OUT)
                loss += F.softplus(errors).sum()
                grad_logits = errors.sigmoid_()
                positives(grad_logits, rows, columns, offset).neg_()
                bias_gradient += grad_logits.sum()
                query_gradient[rows].addmm_(grad_logits, texts[columns])
                text_gradient[columns].addmm_(grad_logits.T, queries[rows])

        counted = texts.new_full((), len(texts)) if relevant is None else relevant.float().sum()
        sums = [loss, (text_gradient * texts).sum(), bias_gradient, counted]
        loss, log_scale_gradient, bias_gradient, pairs = comm.sum_(torch.stack(sums))
        mean = weight / pairs.clamp(min=1)
        image_gradient = comm.own(comm.sum_(query_gradient)) * (scale * mean)
        gradients = {"image": image_gradient, "text": text_gradient.mul_(mean)}
        return Contrast(loss * mean, gradients, log_scale_gradient * mean, bias_gradient * mean)
