"""The queue of negatives with its EMA (momentum) encoders, as one term of the loss."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

from dsclip.config import QueueConfig
from dsclip.models.towers.pair import SIDES, Towers
from dsclip.objective.queue import Keys, Queue
from dsclip.objective.queue_loss import QueueLoss
from dsclip.objective.temperature import Temperature
from dsclip.objective.tiles import Contrast
from dsclip.step.ema import EmaEncoders
from dsclip.step.terms.term import Term
from dsclip.step.work import Pairs, Pending, Work
from dsclip.utils.seeds import derive_seed
from dsclip.utils.state import StateDict, Stored


@dataclass
class QueueTerm(Term):
    """InfoNCE of each embedding against keys: those of the batch, its positive among them, and those of the queue."""

    config: QueueConfig
    queue: Queue
    ema: EmaEncoders | None
    towers: Towers
    temperature: Temperature
    weight: float
    seed: int
    forward_passes: int = 1
    """With 0, the step's own embeddings serve as the keys."""

    def prepare(self, work: Work) -> None:
        self._loss: QueueLoss | None = None
        if self.forward_passes:
            # Without dropout and batch statistics, a key does not depend on its chunk or its rank.
            with self.towers.evaluating(), self.ema.in_towers() if self.ema else nullcontext():
                trained = {side: work.trained[side].embed() for side in self.towers.trained_sides}
                work.keys = work.locked_embeddings | trained
        self._number, self._batch, self._key_embeddings = work.number, work.batch, work.keys

    def contrast(self, pairs: Pairs) -> Iterator[Contrast]:
        if self._loss is None:
            self._loss = self._loss_of_this_step(pairs)
            self._drift = self.queue.drift(self._loss.batch)
        for side in SIDES:
            if side in pairs.embeddings:
                yield self._loss(side, pairs.embeddings[side], pairs.rows)

    def _loss_of_this_step(self, pairs: Pairs) -> QueueLoss:
        embeddings = self._key_embeddings or pairs.embeddings
        sample_ids = self._batch.sample_ids.to(pairs.comm.device)
        caption_ids = self._batch.meaning_ids.to(pairs.comm.device)
        keys = Keys(embeddings["image"], embeddings["text"], sample_ids, caption_ids)
        negatives = self.queue.negatives(self.config.sample, derive_seed(self.seed, "queue", self._number))
        return QueueLoss(keys, negatives, self.temperature.scale, pairs.comm, pairs.relevant, self.weight)

    def commit(self, pending: Pending, updates: int) -> None:
        assert self._loss
        if self.ema:
            self.ema.follow(updates)
        self.queue.push(self._loss.batch, pending.relevant, pending.number)
        self._loss, self._key_embeddings = None, {}

    def metrics(self, pending: Pending) -> dict[str, float]:
        return {
            "queue_drift": self._drift,
            "queue_fill": self.queue.filled / self.queue.size,
            "queue_age": self.queue.mean_age(pending.number),
            "masked_pairs": round(float(pending.contrast.masked)),
        }

    def extra_candidates(self) -> int:
        return min(self.queue.filled, self.config.sample or self.queue.size)

    @contextmanager
    def at_its_largest(self) -> Iterator[None]:
        pushed, self.queue.pushed = self.queue.pushed, self.queue.size
        try:
            yield
        finally:
            self.queue.pushed = pushed
            self._loss, self._key_embeddings = None, {}

    def state_dict(self) -> StateDict:
        columns = {(name, 0): values for name, values in self.queue.columns.items()}
        state = StateDict({"queue": columns}, {"queue_pushed": self.queue.pushed})
        return self.ema.state_dict() | state if self.ema else state

    def load_state_dict(self, stored: Stored) -> None:
        if self.ema:
            self.ema.load_state_dict(stored)
        world = stored.manifest["world"]
        self.queue.load(stored.manifest["queue_pushed"], world, map(stored.queue_slice, range(world)))
