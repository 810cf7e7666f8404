"""The queue of negatives with its EMA (momentum) encoders, as one term of the loss."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

from torch import Tensor

from dsclip.config import QueueConfig
from dsclip.dist.comm import Comm
from dsclip.models.towers.pair import SIDES, Towers
from dsclip.objective.queue import Keys, Queue
from dsclip.objective.queue_loss import OPPOSITE_SIDE, QueueLoss
from dsclip.objective.temperature import Temperature
from dsclip.objective.tiles import LossAndGradients
from dsclip.step.passes.work import LossInputs, PendingUpdate, StepWork
from dsclip.step.terms.ema import EmaEncoders
from dsclip.step.terms.term import Term
from dsclip.utils.seeds import derive_seed
from dsclip.utils.state import StateDict, StoredCheckpoint


@dataclass
class QueueTerm(Term):
    """InfoNCE against the keys of each queued side: the batch's keys, which include the positive, and the queue's.

    A key is an embedding that takes no gradient. It comes from the EMA encoders if there are any.
    """

    config: QueueConfig
    queue: Queue
    ema: EmaEncoders | None
    towers: Towers
    temperature: Temperature
    weight: float
    seed: int
    comm: Comm
    key_encoder_sides: Sequence[str]
    """The towers that this term runs to make keys. For any other side, the step's embeddings serve as the keys."""

    def prepare(self, work: StepWork) -> None:
        """Makes the step's keys, and leaves them in `work.keys`."""
        self._step_loss: QueueLoss | None = None  # The step's first `compute_loss` creates it.
        work.keys = dict(work.frozen_embeddings)
        if self.key_encoder_sides:
            # Without dropout and batch statistics, a key does not depend on its chunk or its rank.
            with self.towers.evaluating(), self.ema.swapped_into_towers() if self.ema else nullcontext():
                work.keys |= {side: work.passes[side].embed() for side in self.key_encoder_sides}
        self._step_number, self._batch, self._key_embeddings = work.step_number, work.batch, work.keys
        self._drift = 0.0

    def compute_loss(self, pairs: LossInputs) -> Iterator[LossAndGradients]:
        """Yields the loss of each side of `pairs` against the keys of the opposite side, if that side is queued."""
        if self._step_loss is None:
            self._step_loss = self._new_loss(pairs)
            if not pairs.is_micro_batch:
                self._batch_query_weights = self._query_weights(pairs, len(self._batch.tokens))
        for side in SIDES:
            if side in pairs.embeddings and OPPOSITE_SIDE[side] in self.queue.sides:
                queries = pairs.embeddings[side]
                if pairs.is_micro_batch:
                    weights = self._query_weights(pairs, len(queries))
                else:
                    weights = self._batch_query_weights[pairs.rows]
                yield self._step_loss(side, queries, weights, pairs.rows).summed_over(pairs.comm)

    def _new_loss(self, pairs: LossInputs) -> QueueLoss:
        """Returns the loss against this step's keys, which every chunk of the step shares."""
        embeddings, device = pairs.embeddings | self._key_embeddings, self.comm.device
        queued_embeddings = {side: embeddings[side] for side in self.queue.sides}
        keys = Keys(queued_embeddings, self._batch.image_ids.to(device), self._batch.class_or_caption_ids.to(device))
        negatives = self.queue.negatives(self.config.sample, derive_seed(self.seed, "queue", self._step_number))
        # The filter judges a micro batch only when its turn comes, so there every key of the batch is a negative.
        relevant = None if pairs.is_micro_batch else pairs.relevant
        return QueueLoss(keys, negatives, self.temperature.scale, self.comm, relevant)

    def _query_weights(self, pairs: LossInputs, query_count: int) -> Tensor:
        """Returns each query's weight in the mean over the pairs that pass the filter and over the loss's directions.

        The directions are image to text and text to image, and there is one for each queued side.
        """
        is_counted = self.temperature.scale.new_ones(query_count) if pairs.relevant is None else pairs.relevant.float()
        pair_count = pairs.comm.sum_(is_counted.sum()).clamp(min=1)
        direction_count = len(self.queue.sides)
        return is_counted * (self.weight * pairs.weight) / (direction_count * pair_count)

    def commit(self, pending: PendingUpdate, updates: int) -> None:
        """Measures the queue's drift, updates the EMA encoders, and adds the step's keys to the queue."""
        assert self._step_loss
        keys = self._step_loss.batch_keys
        embeddings = pending.embeddings | keys.embeddings
        self._drift = self.queue.drift(embeddings["image"], embeddings["text"])
        if self.ema:
            self.ema.update(updates)
        self.queue.push(keys, pending.relevant, pending.step_number)
        self._step_loss, self._key_embeddings = None, {}

    def metrics(self, pending: PendingUpdate) -> dict[str, float]:
        return {
            "queue_drift": self._drift,
            "queue_fill": self.queue.entry_count / self.queue.size,
            "queue_age": self.queue.mean_age(pending.step_number),
            "masked_pairs": round(float(pending.result.masked_count)),
        }

    def candidates(self) -> int:
        """Returns how many keys a query chooses among in this step: the batch's, and those drawn from the queue."""
        return len(self._batch.tokens) * self.comm.world + self.extra_candidates()

    def extra_candidates(self) -> int:
        return min(self.queue.entry_count, self.config.sample or self.queue.size)

    @contextmanager
    def at_peak_memory(self) -> Iterator[None]:
        """Makes the queue count as full within the block."""
        real_pushed_count, self.queue.pushed_count = self.queue.pushed_count, self.queue.size
        try:
            yield
        finally:
            self.queue.pushed_count = real_pushed_count
            self._step_loss, self._key_embeddings = None, {}

    def state_dict(self) -> StateDict:
        pieces = {(name, 0): values for name, values in self.queue.columns.items()}  # each whole, at offset 0
        state = StateDict(tensors={"queue": pieces}, values={"queue_pushed": self.queue.pushed_count})
        return self.ema.state_dict() | state if self.ema else state

    def load_state_dict(self, stored: StoredCheckpoint) -> None:
        if self.ema:
            self.ema.load_state_dict(stored)
        saved_rank_count = stored.manifest["world"]
        columns_by_rank = map(stored.queue_slice, range(saved_rank_count))
        self.queue.load(stored.manifest["queue_pushed"], saved_rank_count, columns_by_rank)
