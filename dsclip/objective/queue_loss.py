"""InfoNCE against momentum keys: the batch's keys, which include the positive, and the queue's.

A query is an embedding that takes a gradient, and a key is one of the other tower's that takes none. "lse" stands for
log-sum-exp, and a query's expected key is the mean of the negative keys, weighted by their softmax probabilities.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from dsclip.dist.comm import Comm
from dsclip.objective.queue import Keys
from dsclip.objective.tiles import MASKED_LOGIT, LossAndGradients, spans, strict_fp32, tile_side

OPPOSITE_SIDE = {"image": "text", "text": "image"}


@dataclass
class QueueLoss:
    """The loss against one step's keys. They take no gradient, so any chunk of queries can be scored on its own."""

    batch_keys: Keys
    queue_keys: Keys
    scale: Tensor
    comm: Comm
    relevant: Tensor | None = None
    """A mask of the batch's keys that serve as negatives. By default all do."""
    tile: int | None = None
    """The side of the blocks in which the logits are computed. By default it suits the device."""

    def __post_init__(self) -> None:
        batch_negatives = self.batch_keys if self.relevant is None else self.batch_keys[self.relevant]
        self._negative_key_sets = [batch_negatives, self.queue_keys]

    def __call__(
        self, side: str, queries: Tensor, weights: Tensor, rows: Tensor | slice = slice(None)
    ) -> LossAndGradients:
        """Returns the weighted sum of the losses of these queries, which are the batch's `rows` on one `side`.

        Every rank must call it. The scalars that it returns are this rank's part, and still have to be summed.
        """
        key_side, positive_keys = OPPOSITE_SIDE[side], self.batch_keys[rows]
        with strict_fp32(queries.device):
            ids = torch.stack([positive_keys.image_ids, positive_keys.caption_ids], dim=1)
            # A dropped pair gets an id that matches no key, so that it adds nothing to the count of masked keys.
            ids = self.comm.gather(ids.masked_fill_(weights[:, None] == 0, -1))
            local_lse, expected_key, masked_count = self._sweep(self.comm.gather(queries) * self.scale, ids, key_side)
            negative_lse = self.comm.logsumexp(local_lse)
            local_probability = (local_lse - negative_lse).exp()  # the share of this rank's keys in the softmax
            expected_key = self.comm.local_rows(self.comm.sum_(expected_key.mul_(local_probability[:, None])))

            # The sweep masked each pair's own key along with its other copies. It is added back here, as the positive.
            positive_embeddings = positive_keys.embeddings[key_side]
            positive_logits = self.scale * (queries * positive_embeddings).sum(1)
            log_odds_of_error = self.comm.local_rows(negative_lse) - positive_logits
            # The loss is the softplus of those log-odds, so its derivative is their sigmoid.
            gradient_factors = self.scale * weights * log_odds_of_error.sigmoid()
            gradient = (expected_key - positive_embeddings).mul_(gradient_factors[:, None])
            losses = torch.logaddexp(log_odds_of_error, torch.zeros_like(log_odds_of_error))
            # The pairs' own keys are no false negatives. Every direction masks the same entries, so count them once.
            masked_count = (masked_count - weights.count_nonzero()).float() / len(positive_keys.embeddings)
            return LossAndGradients(
                loss=(weights * losses).sum(),
                gradients={side: gradient},
                log_scale_gradient=(gradient * queries).sum(),
                masked_count=masked_count,
            )

    def _sweep(self, queries: Tensor, ids: Tensor, side: str) -> tuple[Tensor, Tensor, Tensor]:
        """Scores all ranks' queries against this rank's keys, masking the keys that share an id with the query.

        Returns each query's log-sum-exp, its softmax-weighted mean of the keys, and the number of masked logits.
        """
        tile = self.tile or tile_side(queries.device)
        # The maximum starts far above a masked logit, so that a masked logit's exponential is always 0.
        max_logit, exp_sum = queries.new_full((len(queries),), MASKED_LOGIT / 2), queries.new_zeros(len(queries))
        expected_key, masked_count = torch.zeros_like(queries), ids.new_zeros(())
        image_ids, caption_ids = ids[:, :1], ids[:, 1:]
        key_tiles = (key_set[columns] for key_set in self._negative_key_sets for columns in spans(len(key_set), tile))
        for keys in key_tiles:
            for rows in spans(len(queries), tile):
                is_false_negative = image_ids[rows] == keys.image_ids
                is_false_negative.logical_or_(caption_ids[rows] == keys.caption_ids)
                masked_count += is_false_negative.count_nonzero()
                logits = (queries[rows] @ keys.embeddings[side].T).masked_fill_(is_false_negative, MASKED_LOGIT)
                # A running softmax: what was summed so far shrinks when a larger logit turns up.
                new_max = torch.maximum(max_logit[rows], logits.amax(1))
                rescale, exps = (max_logit[rows] - new_max).exp_(), logits.sub_(new_max[:, None]).exp_()
                exp_sum[rows] = exp_sum[rows] * rescale + exps.sum(1)
                expected_key[rows].mul_(rescale[:, None]).addmm_(exps, keys.embeddings[side])
                max_logit[rows] = new_max
        exp_sum.clamp_(min=1)  # The largest logit's term is 1, unless every key was masked.
        return max_logit + exp_sum.log(), expected_key.div_(exp_sum[:, None]), masked_count
