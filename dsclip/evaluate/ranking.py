"""Computes how often a correct candidate ranks near the top, without holding a queries x candidates matrix."""

import torch
from torch import Tensor

from dsclip.dist.comm import Comm
from dsclip.objective.tiles import spans, strict_fp32

TILE_ELEMENTS = 2**22
"""How many similarities are computed at once."""
BELOW_ANY_COSINE = -2
"""Replaces a similarity that is NaN, so that it ranks last."""


class _CorrectPairs:
    """Looks up the correct candidates of each query, given rows of a query id and a candidate id that match."""

    def __init__(self, correct_pairs: Tensor, candidate_ids: Tensor) -> None:
        # `unique` also sorts the pairs, so that those of each query id lie together.
        self._pair_queries, self._pair_candidates = correct_pairs.unique(dim=0).T.contiguous()
        self._candidate_ids, self._id_count = candidate_ids, int(candidate_ids.max()) + 1

    def mask(self, query_ids: Tensor) -> Tensor:
        """Returns a queries x candidates mask that is true where the candidate is correct for the query."""
        first_pairs = torch.searchsorted(self._pair_queries, query_ids)
        pair_counts = torch.searchsorted(self._pair_queries, query_ids, right=True) - first_pairs
        # For each pair of these queries: the query's row, and the pair's offset among that query's pairs.
        rows = torch.repeat_interleave(pair_counts)
        row_starts = pair_counts.cumsum(0) - pair_counts
        offsets = torch.arange(len(rows), device=rows.device) - row_starts[rows]
        is_correct_id = torch.zeros(len(query_ids), self._id_count, dtype=torch.bool, device=rows.device)
        pair_indices = first_pairs[rows] + offsets
        is_correct_id[rows, self._pair_candidates[pair_indices]] = True
        return is_correct_id[:, self._candidate_ids]


def hit_rates(
    queries: Tensor,
    query_ids: Tensor,
    candidates: Tensor,
    candidate_ids: Tensor,
    depths: tuple[int, ...],
    comm: Comm,
    correct_pairs: Tensor | None = None,
) -> list[float]:
    """Returns, for each k in `depths`, the fraction of queries that have a correct candidate among their top k.

    A candidate is correct if it has the query's id or, given `correct_pairs`, if a row there holds the query's id and
    the candidate's. Every rank passes all the embeddings, and computes a part of the queries. Of equal scores the
    earlier candidate wins, as in open_clip, so that a model which scores everything alike is at chance.
    """
    hit_counts = torch.zeros(len(depths), dtype=torch.long, device=queries.device)
    columns, depth_tensor = torch.arange(len(candidates), device=hit_counts.device), hit_counts.new_tensor(depths)
    pair_lookup = None if correct_pairs is None else _CorrectPairs(correct_pairs, candidate_ids)
    row_slices = spans(len(queries), max(1, TILE_ELEMENTS // len(candidates)))
    with strict_fp32(queries.device):
        for rows in row_slices[comm.rank :: comm.world]:
            scores = (queries[rows] @ candidates.T).nan_to_num_(BELOW_ANY_COSINE)
            is_correct = pair_lookup.mask(query_ids[rows]) if pair_lookup else query_ids[rows, None] == candidate_ids
            best_score, best_column = scores.where(is_correct, -torch.inf).max(1, keepdim=True)
            is_ahead = (scores > best_score) | ((scores == best_score) & (columns < best_column))
            places = is_ahead.count_nonzero(1)  # of each query's best correct candidate, counted from 0
            hit_counts += (places[:, None] < depth_tensor).sum(0)
    return [count / len(queries) for count in comm.sum_(hit_counts).tolist()]


def chance_of_hit(correct_counts: Tensor, candidate_count: int, depth: int) -> float:
    """Returns a random ranking's expected hit rate at `depth`, given each query's number of correct candidates."""
    # Candidates are drawn without replacement, and a query misses if each of its first `depth` draws is wrong.
    remaining_counts = candidate_count - torch.arange(min(depth, candidate_count))
    miss_at_each_draw = (1 - correct_counts[:, None].double() / remaining_counts).clamp(min=0)
    return 1 - float(miss_at_each_draw.prod(1).mean())
