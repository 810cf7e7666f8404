"""The relevance filter."""

import torch
from torch import Tensor

from dsclip.config import FilterConfig
from dsclip.dist.comm import Comm


def most_similar(own_similarity: Tensor, config: FilterConfig, comm: Comm) -> Tensor:
    """Which of this rank's pairs stay, from each one's cosine similarity."""
    similarity = comm.gather(own_similarity)
    relevant = torch.ones_like(similarity, dtype=torch.bool)
    relevant[similarity.argsort(stable=True)[: int(config.share * len(relevant))]] = False
    if config.threshold is not None:
        relevant &= similarity >= config.threshold
    return comm.own(relevant)
