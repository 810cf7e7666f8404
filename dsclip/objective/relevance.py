"""The relevance filter."""

import torch
from torch import Tensor

from dsclip.config import FilterConfig
from dsclip.dist.comm import Comm


def most_similar(own_similarity: Tensor, config: FilterConfig, comm: Comm, first_row: int = 0) -> Tensor:
    """Which of this rank's pairs stay, from each one's cosine similarity.

    A micro batch gives its `first_row` in the local batch. The micro batches then drop the batch's share between
    them, also where that is less than a pair in each.
    """
    similarity = comm.gather(own_similarity)
    dropped = int(config.share * (first_row + len(similarity))) - int(config.share * first_row)
    relevant = torch.ones_like(similarity, dtype=torch.bool)
    relevant[similarity.argsort(stable=True)[:dropped]] = False
    if config.threshold is not None:
        relevant &= similarity >= config.threshold
    return comm.own(relevant)
