"""CLIP's symmetric InfoNCE."""

import math
from collections.abc import Iterator
from itertools import product

import torch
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


def infonce(
    images: Tensor,
    texts: Tensor,
    scale: Tensor,
    comm: Comm,
    relevant: Tensor | None = None,
    weight: float = 1.0,
    tile: int | None = None,
    groups: Tensor | None = None,
    negatives: HardNegatives | None = None,
    negative_weight: float = 1.0,
) -> LossAndGradients:
    """Returns `weight` times the mean loss of all ranks' pairs, with its gradients. Every rank must call it.

    Pairs that `relevant` marks false are left out. Pairs with the same number in `groups` share their target evenly.
    Hard `negatives` are further captions for an image to choose among, and choose no image themselves.
    In each softmax, every negative counts `negative_weight` times.

    The logits are computed in square tiles of side `tile`. Their rows are all ranks' images, and their columns this
    rank's texts. A first sweep over the tiles finds each row's and each column's log-sum-exp (lse). A second sweep
    turns the logits into probabilities, and those into gradients.
    """
    tile = tile or tile_side(images.device)
    with strict_fp32(images.device):
        queries = comm.gather(images) * scale  # all ranks' images, whose products with the texts are the logits
        first_local_row = comm.rank * len(texts)
        all_relevant = None if relevant is None else comm.gather(relevant)
        row_slices, column_slices = spans(len(queries), tile), spans(len(texts), tile)

        positive_offset = math.log(negative_weight)  # Lowering the positives' logits equals raising all the others.

        def logits_of_tile(rows: slice, columns: slice) -> Tensor:
            tile_logits = queries[rows] @ texts[columns].T
            if positive_offset and groups is None:
                positive_diagonal(tile_logits, rows, columns, first_local_row).sub_(positive_offset)
            elif positive_offset:
                is_positive = group_index[rows, None] == local_group_index[columns]
                tile_logits.add_(is_positive, alpha=-positive_offset)
            if relevant is not None and all_relevant is not None:
                tile_logits.masked_fill_(~(all_relevant[rows, None] & relevant[columns]), MASKED_LOGIT)
            return tile_logits

        is_counted = texts.new_ones(len(texts)) if relevant is None else relevant.float()
        if groups is not None:
            global_groups = all_groups(groups, relevant, comm)
            _, group_index, group_sizes = global_groups.unique(return_inverse=True, return_counts=True)
            local_group_index = comm.local_rows(group_index)
            target_weight = is_counted / group_sizes[local_group_index]

        def targets_of_tile(rows: slice, columns: slice) -> Tensor:
            """Returns the tile's target probabilities, which are spread evenly over each group."""
            return (group_index[rows, None] == local_group_index[columns]) * target_weight[columns]

        # First sweep: the loss.
        positive_logits = torch.zeros_like(is_counted)
        if groups is None:
            positive_logits = (comm.local_rows(queries) * texts).sum(1) - positive_offset
        row_lse = queries.new_full((len(queries),), MASKED_LOGIT)
        column_lse = texts.new_full((len(texts),), MASKED_LOGIT)
        for rows, columns in product(row_slices, column_slices):
            tile_logits = logits_of_tile(rows, columns)
            row_lse[rows] = torch.logaddexp(row_lse[rows], tile_logits.logsumexp(1))
            column_lse[columns] = torch.logaddexp(column_lse[columns], tile_logits.logsumexp(0))
            if groups is not None:
                positive_logits[columns] += tile_logits.mul_(targets_of_tile(rows, columns)).sum(0)
        if negatives:
            for rows, _, tile_logits in _hard_negative_tiles(queries, negatives, all_relevant, tile):
                row_lse[rows] = torch.logaddexp(row_lse[rows], tile_logits.logsumexp(1))
        row_lse = comm.logsumexp(row_lse)
        # A pair has two cross-entropies, of its row and of its column. Each is an lse minus the positive logit.
        pair_losses = comm.local_rows(row_lse) + column_lse - 2 * positive_logits
        if relevant is not None and all_relevant is not None:  # so that a dropped pair's probabilities are 0
            row_lse.masked_fill_(~all_relevant, 0)
            column_lse.masked_fill_(~relevant, 0)

        # Second sweep: a logit's gradient is its probability in its row and in its column, less twice its target.
        query_gradient, text_gradient = torch.zeros_like(queries), torch.zeros_like(texts)
        for rows, columns in product(row_slices, column_slices):
            tile_logits = logits_of_tile(rows, columns)
            grad_logits = (tile_logits - row_lse[rows, None]).exp_()
            grad_logits.add_(tile_logits.sub_(column_lse[columns]).exp_())
            if groups is None:
                positive_entries = positive_diagonal(grad_logits, rows, columns, first_local_row)
                first_column = max(columns.start, rows.start - first_local_row)
                positive_entries -= 2 * is_counted[first_column : first_column + len(positive_entries)]
            else:
                grad_logits.sub_(targets_of_tile(rows, columns), alpha=2)
            query_gradient[rows].addmm_(grad_logits, texts[columns])
            text_gradient[columns].addmm_(grad_logits.T, queries[rows])

        gradients = {"text": text_gradient}
        # The logits are linear in the scale as in the texts, so one gradient gives the other.
        local_scale_gradient = (text_gradient * texts).sum()
        if negatives:
            gradients["negatives"] = torch.zeros_like(negatives.embeddings)
            for rows, columns, tile_logits in _hard_negative_tiles(queries, negatives, all_relevant, tile):
                grad_logits = tile_logits.sub_(row_lse[rows, None]).exp_()
                query_gradient[rows].addmm_(grad_logits, negatives.embeddings[columns])
                gradients["negatives"][columns].addmm_(grad_logits.T, queries[rows])
            local_scale_gradient += (gradients["negatives"] * negatives.embeddings).sum()

        sums = [(pair_losses * is_counted).sum(), local_scale_gradient, is_counted.sum()]
        loss, log_scale_gradient, pair_count = comm.sum_(torch.stack(sums))
        normaliser = weight / (2 * pair_count.clamp(min=1))  # the mean over the pairs and the two directions
        image_gradient = comm.local_rows(comm.sum_(query_gradient)) * (scale * normaliser)
        for gradient in gradients.values():
            gradient.mul_(normaliser)
        gradients = {"image": image_gradient} | gradients
        return LossAndGradients(loss * normaliser, gradients, log_scale_gradient * normaliser)


def _hard_negative_tiles(
    queries: Tensor, negatives: HardNegatives, relevant: Tensor | None, tile: int
) -> Iterator[tuple[slice, slice, Tensor]]:
    """Yields the rows, the columns and the logits of each tile of all ranks' images x this rank's hard negatives."""
    for rows, columns in product(spans(len(queries), tile), spans(len(negatives.is_counted), tile)):
        is_counted = negatives.is_counted[columns]
        if relevant is not None:
            is_counted = is_counted & relevant[rows, None]
        tile_logits = queries[rows] @ negatives.embeddings[columns].T
        yield rows, columns, tile_logits.masked_fill_(~is_counted, MASKED_LOGIT)
