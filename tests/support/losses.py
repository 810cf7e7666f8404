"""Dense twins of the tiled losses."""

import math

import torch
import torch.nn.functional as F
from open_clip.loss import ClipLoss, SigLipLoss

from dsclip.objective.infonce import infonce
from dsclip.objective.sigmoid import SigmoidLoss
from support.reference import grouped_loss

WIDTH = 8


def unit(*shape):
    return F.normalize(torch.randn(*shape), dim=-1)


def sigmoid_loss(images, texts, *scalars_and_comm, **options):
    loss = SigmoidLoss(texts, *scalars_and_comm, **options)
    return loss.score(images) + loss.finish()


def assert_equals_dense(contrast, loss, leaves, comm):
    """`leaves` are the images, the texts, the log of the scale and perhaps the bias."""
    images, texts, *scalars = torch.autograd.grad(loss, leaves)
    found = [contrast.loss, *contrast.gradients.values(), contrast.log_scale_gradient, contrast.bias_gradient]
    for ours, dense in zip(found, [loss, comm.local_rows(images), comm.local_rows(texts), *scalars], strict=False):
        torch.testing.assert_close(ours.cpu(), dense, rtol=1e-4, atol=3e-5)


def check_in_batch(comm, pairs, tile, scale, drop):
    leaves = [unit(pairs, WIDTH), unit(pairs, WIDTH), torch.tensor(math.log(scale)), torch.tensor(-3.0)]
    images, texts, log_scale, bias = (leaf.requires_grad_() for leaf in leaves)
    kept = (torch.rand(pairs) >= drop).index_fill(0, torch.tensor(0), True)
    own = [comm.local_rows(side.detach()).to(comm.device) for side in (images, texts)]
    own.append(torch.tensor(scale, device=comm.device))
    options = {"comm": comm, "relevant": comm.local_rows(kept).to(comm.device) if drop else None, "tile": tile}
    dense = ClipLoss()(images[kept], texts[kept], log_scale.exp())
    assert_equals_dense(infonce(*own, **options), dense, leaves[:3], comm)
    dense = grouped_loss(
        log_scale.exp() * images[kept] @ texts[kept].T, torch.zeros(int(kept.sum())), negative_weight=7
    )
    assert_equals_dense(infonce(*own, negative_weight=7, **options), dense, leaves[:3], comm)
    dense = SigLipLoss()(images[kept], texts[kept], log_scale.exp(), bias)
    assert_equals_dense(sigmoid_loss(*own, bias.detach().to(comm.device), **options), dense, leaves, comm)
