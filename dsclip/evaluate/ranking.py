"""Where the right answer ranks, without a queries x candidates matrix."""

import torch
from torch import Tensor

from dsclip.objective.tiles import spans, strict_fp32
from dsclip.utils.comm import Comm

TILE_ELEMENTS = 2**22


def hit_rates(
    queries: Tensor, query_ids: Tensor, candidates: Tensor, candidate_ids: Tensor, depths: tuple[int, ...], comm: Comm
) -> list[float]:
    """For each depth, the share of queries with a candidate of their own id that near the top.

    Every rank holds everything, and takes a part of the queries. Of equal scores the earlier candidate
    wins, as in open_clip, so that a model which scores everything alike is at chance.
    """
    hits = torch.zeros(len(depths), dtype=torch.long, device=queries.device)
    places, limits = torch.arange(len(candidates), device=hits.device), hits.new_tensor(depths)
    with strict_fp32(queries.device):
        for rows in spans(len(queries), max(1, TILE_ELEMENTS // len(candidates)))[comm.rank :: comm.world]:
            scores = (queries[rows] @ candidates.T).nan_to_num_(-2)
            right = query_ids[rows, None] == candidate_ids
            best, place = scores.where(right, -torch.inf).max(1, keepdim=True)
            ahead = ((scores > best) | ((scores == best) & (places < place))).count_nonzero(1)
            hits += (ahead[:, None] < limits).sum(0)
    return [count / len(queries) for count in comm.sum_(hits).tolist()]
