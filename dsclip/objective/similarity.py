"""Statistics of a batch's cosine similarities, computed from sums so that no batch x batch matrix is needed.

The pairs of one group share an image, a class or a caption, and so are no negatives for each other.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from dsclip.dist.comm import Comm


@dataclass(frozen=True)
class Similarities:
    """The statistics by which a run's health is judged."""

    positive: float
    """The mean cosine of an image and its own caption."""
    negative: float
    """The mean cosine of an image and the captions of other groups."""
    spread: float
    """How far apart the embeddings of different groups lie, from 0 to about 1.

    It is the lower of the towers' values.
    """
    positives_per_pair: float
    """The mean size of a pair's group. If one group is the whole batch, `negative` and `spread` mean nothing."""


class _WithinGroupSums(NamedTuple):
    """Sums over all ordered couples of two different pairs in one group: their count, and three kinds of cosine."""

    couple_count: int = 0
    image_text: float = 0
    image_image: float = 0
    text_text: float = 0


def measure(images: Tensor, texts: Tensor, comm: Comm, groups: Tensor | None = None) -> Similarities:
    """Returns the statistics of the global batch.

    `groups` comes from `positive_groups`. Without it, every pair is its own group.
    """
    pair_count, width = len(images) * comm.world, images.shape[1]
    local_positive_sum = (images * texts).sum(1).sum(0, keepdim=True)
    sums = comm.sum_(torch.cat([images.sum(0), texts.sum(0), local_positive_sum]))
    image_sum, text_sum, (positive_sum,) = sums.double().cpu().split([width, width, 1])
    within_groups = _WithinGroupSums() if groups is None else _within_group_sums(images, texts, groups, comm)
    negative_count = max(1, pair_count * (pair_count - 1) - within_groups.couple_count)

    # The inner product of two sums of embeddings is the sum of the cosines between their members.
    negative_sum = float(image_sum @ text_sum - positive_sum) - within_groups.image_text
    image_image_sum = float(image_sum.square().sum()) - within_groups.image_image
    text_text_sum = float(text_sum.square().sum()) - within_groups.text_text
    # These two sums include each embedding's cosine with itself, which is 1.
    mean_cosine_in_tower = (max(image_image_sum, text_text_sum) - pair_count) / negative_count
    return Similarities(
        positive=float(positive_sum) / pair_count,
        negative=negative_sum / negative_count,
        spread=(1 - mean_cosine_in_tower) * (pair_count - 1) / pair_count,
        positives_per_pair=1 + within_groups.couple_count / pair_count,
    )


def negative_deviation(images: Tensor, texts: Tensor, comm: Comm) -> float | None:
    """Returns the root mean square of the negatives' similarities, or None if a side's embeddings are all equal.

    Each side is first centred, and scaled to a mean square of 1. Towers that are unsure, as on noisy data, crowd their
    embeddings together to soften the softmax, and that does not change this figure. A temperature that followed the raw
    deviation would undo the softening, and drive the embeddings closer still.
    """
    pair_count = len(images) * comm.world
    centred = torch.stack([images, texts]).double()  # 2 x pairs x width
    centred -= comm.sum_(centred.sum(1, keepdim=True)) / pair_count
    image_covariance, text_covariance = comm.sum_(centred.mT @ centred) / pair_count
    variance_product = float(image_covariance.trace() * text_covariance.trace())
    if not variance_product > 0:
        return None
    # The mean of all squared similarities is the inner product of the two covariance matrices.
    all_squares_sum = pair_count**2 * (image_covariance * text_covariance).sum()
    positive_similarities = centred.prod(0).sum(1)  # of each image with its caption
    positive_squares_sum = comm.sum_(positive_similarities.square().sum())
    mean_square = float(all_squares_sum - positive_squares_sum) / (pair_count * (pair_count - 1))
    return (max(mean_square, 0.0) / variance_product) ** 0.5


def _within_group_sums(images: Tensor, texts: Tensor, groups: Tensor, comm: Comm) -> _WithinGroupSums:
    """Returns the sums that `measure` subtracts, so that the pairs of one group do not count as negatives."""
    global_groups = groups if comm.world == 1 else comm.gather(groups.to(comm.device)).cpu()
    group_numbers, group_sizes = global_groups[global_groups != 0].unique(return_counts=True)
    (grouped_rows,) = groups.nonzero(as_tuple=True)
    group_indices = torch.searchsorted(group_numbers, groups[grouped_rows]).to(images.device)
    # The embeddings of the pairs that are in a group, as pairs x 2 x width.
    members = torch.stack([side[grouped_rows.to(images.device)] for side in (images, texts)], dim=1)
    local_group_sums = members.new_zeros(len(group_numbers), *members.shape[1:]).index_add_(0, group_indices, members)
    group_sums = comm.sum_(local_group_sums).double()

    def inner_products(stacked: Tensor) -> Tensor:
        """Returns the image-text, image-image and text-text inner products, each summed over the rows."""
        image, text = stacked[:, 0], stacked[:, 1]
        return torch.stack([(image * text).sum(), (image * image).sum(), (text * text).sum()])

    # The products of a group's sums include those of each member with itself.
    cosine_sums = inner_products(group_sums) - comm.sum_(inner_products(members))
    couple_count = int((group_sizes * (group_sizes - 1)).sum())
    return _WithinGroupSums(couple_count, *cosine_sums.tolist())
