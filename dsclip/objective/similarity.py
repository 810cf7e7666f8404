"""The distribution of a batch's similarities, from sums that need no batch x batch matrix."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dsclip.dist.comm import Comm


@dataclass(frozen=True)
class Similarities:
    positive: float
    """Mean cosine of an image and its own caption."""
    negative: float
    """Mean cosine of an image and the captions of other groups."""
    spread: float
    """How far the embeddings of different groups lie apart, in the tower where that is less: from 0 to about 1."""
    positives_per_pair: float
    """The mean size of a pair's group. If it is the whole batch, the last two say nothing."""


def measure(images: Tensor, texts: Tensor, comm: Comm, groups: Tensor | None = None) -> Similarities:
    """`groups` are those of `groups_of`. Without them, each pair is its own."""
    pairs = len(images) * comm.world
    sums = comm.sum_(torch.cat([images.sum(0), texts.sum(0), (images * texts).sum(1).sum(0, keepdim=True)]))
    image_sum, text_sum, (own_sum,) = sums.double().cpu().split([images.shape[1]] * 2 + [1])
    mates, across, among_images, among_texts = (0, 0, 0, 0) if groups is None else _mates(images, texts, groups, comm)
    others = float(image_sum @ text_sum - own_sum)
    negatives = max(1, pairs * (pairs - 1) - mates)
    closest = max(float(image_sum.square().sum()) - among_images, float(text_sum.square().sum()) - among_texts)
    spread = (1 - (closest - pairs) / negatives) * (pairs - 1) / pairs
    negative = (others - across) / negatives
    return Similarities(float(own_sum) / pairs, negative, spread, 1 + mates / pairs)


def negative_deviation(images: Tensor, texts: Tensor, comm: Comm) -> float | None:
    """The root mean square of the negatives' similarities, with each side centred and scaled to a mean square of 1.

    Towers that are unsure, as on noisy data, crowd their embeddings together to soften the softmax. That does not
    change this figure. A temperature that followed the raw deviation would undo it, and drive them closer still.
    Returns None if a side's embeddings are all equal.
    """
    pairs = len(images) * comm.world
    centred = torch.stack([images, texts]).double()
    centred -= comm.sum_(centred.sum(1, keepdim=True)) / pairs
    image_covariance, text_covariance = comm.sum_(centred.mT @ centred) / pairs
    variances = float(image_covariance.trace() * text_covariance.trace())
    if not variances > 0:
        return None
    # The mean of all squared similarities is the inner product of the two covariance matrices.
    all_squares = pairs**2 * (image_covariance * text_covariance).sum()
    own_squares = comm.sum_(centred.prod(0).sum(1).square().sum())
    mean_square = float(all_squares - own_squares) / (pairs * (pairs - 1))
    return (max(mean_square, 0.0) / variances) ** 0.5


def _mates(images: Tensor, texts: Tensor, groups: Tensor, comm: Comm) -> list[float]:
    """Over every two different pairs of one group: their count, and the sums of three kinds of cosine."""
    everyones = groups if comm.world == 1 else comm.gather(groups.to(comm.device)).cpu()
    numbers, sizes = everyones[everyones != 0].unique(return_counts=True)
    (rows,) = groups.nonzero(as_tuple=True)
    places = torch.searchsorted(numbers, groups[rows]).to(images.device)
    members = torch.stack([side[rows.to(images.device)] for side in (images, texts)], dim=1)
    of_groups = comm.sum_(members.new_zeros(len(numbers), *members.shape[1:]).index_add_(0, places, members)).double()

    def products(both: Tensor) -> Tensor:
        return torch.stack([(both[:, first] * both[:, second]).sum() for first, second in ((0, 1), (0, 0), (1, 1))])

    return [int((sizes * (sizes - 1)).sum()), *(products(of_groups) - comm.sum_(products(members))).tolist()]
