"""The relevance filter, which drops the pairs whose image and caption match least."""

import torch
from torch import Tensor

from dsclip.config import FilterConfig
from dsclip.dist.comm import Comm


def filter_by_similarity(local_similarity: Tensor, config: FilterConfig, comm: Comm, first_row: int = 0) -> Tensor:
    """Returns a mask of this rank's pairs that pass the filter, given each pair's cosine similarity.

    A micro batch passes its `first_row` in the local batch. Together, the micro batches then drop the configured share
    of the batch, even where that is less than one pair in each.
    """
    similarity = comm.gather(local_similarity)
    dropped_before = int(config.share * first_row)
    drop_count = int(config.share * (first_row + len(similarity))) - dropped_before
    relevant = torch.ones_like(similarity, dtype=torch.bool)
    relevant[similarity.argsort(stable=True)[:drop_count]] = False
    if config.threshold is not None:
        relevant &= similarity >= config.threshold
    return comm.local_rows(relevant)
