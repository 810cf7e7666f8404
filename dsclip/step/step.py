"""One training step: embed, contrast, replay, update."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial, reduce
from operator import add

import torch
from torch import Tensor

from dsclip.config import TrainConfig
from dsclip.data.loader import Batch
from dsclip.engine.runtime import Engine
from dsclip.models.towers.pair import SIDES, Towers
from dsclip.objective import similarity
from dsclip.objective.infonce import infonce
from dsclip.objective.queue import Keys, Queue
from dsclip.objective.queue_loss import QueueLoss
from dsclip.objective.relevance import relevant_pairs
from dsclip.objective.sigmoid import sigmoid_loss
from dsclip.objective.temperature import Temperature
from dsclip.objective.tiles import Contrast
from dsclip.step.chunks import Chunking, Chunks, PixelChunks, TokenChunks
from dsclip.step.ema import EmaEncoders
from dsclip.step.gradcache import TowerPass, replay, unchanged
from dsclip.step.phases import Phases
from dsclip.utils.comm import Comm
from dsclip.utils.seeds import derive_seed

Sides = dict[str, Tensor]


@dataclass
class Pending:
    """A step whose gradient is in the engine, and which has changed nothing yet."""

    number: int
    contrast: Contrast
    embeddings: Sides
    kept: Tensor | None
    keys: Keys | None = None


@dataclass
class Step:
    config: TrainConfig
    chunking: Chunking
    towers: Towers
    engine: Engine
    temperature: Temperature
    queue: Queue | None
    momentum: EmaEncoders | None
    comm: Comm
    phase: Phases
    on_chunk: Callable[[int], None] = lambda rows: None

    def __post_init__(self) -> None:
        self.statistics = [buffer.clone() for buffer in self.towers.statistics()]
        """BatchNorm's statistics after the last whole step."""

    def gradient(self, batch: Batch, number: int) -> Pending:
        passes = self._passes(batch, number)
        if self.config.step.cache:
            return self._cached(batch, passes, number)
        return self._against_keys(batch, passes, number) if self.queue else self._accumulated(passes, number)

    def _cached(self, batch: Batch, passes: dict[str, TowerPass], number: int) -> Pending:
        """Each pair meets the whole batch, and in a second term the keys."""
        trained = self.towers.trained_sides
        with self.phase("embed"):
            embeddings = {side: passes[side].embed() for side in SIDES if side not in trained}
            # Keys come first: no graph may be alive while the towers hold other weights.
            keyed = self._key_embeddings(passes) | embeddings if self.momentum else None
            keep = {"text": self.chunking.kept_text_chunks, "image": self.chunking.kept_image_chunks}
            embeddings |= {side: passes[side].embed(keep[side]) for side in keep if side in trained}
        with self.phase("contrast"):
            kept = self._relevant(embeddings, number, self.comm)
            contrast = self._in_batch(embeddings, kept, 0.5 if self.queue else 1.0, self.comm)
            keys = None
            if self.queue:
                keys = self._keys(batch, keyed or embeddings)
                queue_loss = self._queue_loss(keys, kept, 0.5, number)
                contrast = reduce(add, (queue_loss(side, embeddings[side]) for side in SIDES), contrast)
        with self.phase("replay"), unchanged(self.towers.statistics()):
            replay([(passes[side], contrast.gradients[side]) for side in trained], self.engine.backward)
        return Pending(number, contrast, embeddings, kept, keys)

    def _against_keys(self, batch: Batch, passes: dict[str, TowerPass], number: int) -> Pending:
        """Each pair meets only keys, so a chunk's gradient is known as soon as it is embedded."""
        trained = self.towers.trained_sides
        with self.phase("embed"):
            embeddings = {side: passes[side].embed() for side in SIDES if side not in trained}
            keyed = self._key_embeddings(passes) | embeddings
        with self.phase("contrast"):
            keys, kept = self._keys(batch, keyed), self._relevant(keyed, number, self.comm)
            queue_loss = self._queue_loss(keys, kept, 1.0, number)
            parts = [queue_loss(side, locked) for side, locked in embeddings.items()]
        with self.phase("replay"):
            for side in trained:
                embeddings[side] = torch.empty_like(keyed[side])
                for index, queries in passes[side].run():
                    rows = passes[side].chunks.rows[index]
                    embeddings[side][rows] = queries.detach()
                    parts.append(queue_loss(side, queries, rows))
                    self._backward({side: queries}, parts[-1])
        return Pending(number, reduce(add, parts), embeddings, kept, keys)

    def _accumulated(self, passes: dict[str, TowerPass], number: int) -> Pending:
        """Plain accumulation: each pair meets its own micro batch."""
        alone, weight = self.comm.alone(), 1 / (len(passes["image"].chunks.rows) * self.comm.world)
        parts, seen, masks = [], [], []
        with self.phase("replay"):
            for (_, images), (_, texts) in zip(passes["image"].run(), passes["text"].run(), strict=True):
                chunk = {"image": images, "text": texts}
                masks.append(self._relevant(chunk, number, alone))
                parts.append(self._in_batch(chunk, masks[-1], weight, alone))
                self._backward(chunk, parts[-1])
                seen.append({side: chunk[side].detach() for side in SIDES})
        embeddings = {side: torch.cat([chunk[side] for chunk in seen]) for side in SIDES}
        kept = None if masks[0] is None else torch.cat([mask for mask in masks if mask is not None])
        return Pending(number, reduce(add, parts).summed_over(self.comm), embeddings, kept)

    def update(self, pending: Pending) -> dict[str, float]:
        """Apply the gradient, unless it overflowed, and return the step's metrics."""
        with self.phase("update"):
            metrics = {"loss": float(pending.contrast.loss), "logit_scale": float(self.temperature.scale)}
            adaptive = self.temperature.mode == "adaptive"
            alike = similarity.measure(pending.embeddings["image"], pending.embeddings["text"], self.comm, adaptive)
            if self.queue and pending.keys:
                metrics["queue_drift"] = self.queue.drift(pending.keys)
            self.temperature.take_gradient(pending.contrast)
            update = self.engine.step()
            if update.applied:
                self.temperature.after_update(alike.negative_deviation, self._candidates())
                if self.momentum:
                    self.momentum.follow(self.engine.updates)
                if self.queue and pending.keys:
                    self.queue.push(pending.keys, pending.kept, pending.number)
            self._settle_statistics(update.applied)

            metrics |= {"lr": update.rate, "grad_norm": update.gradient_norm, "skipped": not update.applied}
            metrics |= {"positive_similarity": alike.positive, "negative_similarity": alike.negative}
            metrics["embedding_spread"] = alike.spread
            metrics["filtered_pairs"] = 0 if pending.kept is None else int(self.comm.sum_((~pending.kept).sum()))
            if self.queue:
                metrics["queue_fill"] = self.queue.filled / self.queue.size
                metrics["queue_age"] = self.queue.mean_age(pending.number)
                metrics["masked_pairs"] = round(float(pending.contrast.masked))
            if self.engine.settings.precision == "fp16":
                metrics["loss_scale"] = self.engine.loss_scale
            return metrics

    def forward_passes(self) -> float:
        """About how often a pair goes through a tower in one step, over both towers."""
        again = self.config.step.cache + bool(self.momentum or (self.queue and not self.config.step.cache))
        return len(SIDES) + again * len(self.towers.trained_sides)

    def _passes(self, batch: Batch, number: int) -> dict[str, TowerPass]:
        lengths, size = self.towers.text.lengths(batch.tokens), self.chunking.image_chunk
        chunks: dict[str, Chunks] = {"image": PixelChunks(batch.pixels, size, self.comm.device)}
        if self.config.step.cache or self.queue:
            chunks["text"] = TokenChunks.by_length(batch.tokens, lengths, self.chunking.text_tokens, self.comm)
        else:
            chunks["text"] = TokenChunks.in_order(batch.tokens, lengths, size, self.comm)
        place = (self.config.seed, "dropout", number, self.comm.rank)
        return {
            side: TowerPass(partial(self.engine.encode, side), chunks[side], derive_seed(*place, side), self.on_chunk)
            for side in SIDES
        }

    def _key_embeddings(self, passes: dict[str, TowerPass]) -> Sides:
        # Without dropout and batch statistics, a key does not depend on its chunk or its rank.
        self.towers.eval()
        with self.momentum.in_towers() if self.momentum else nullcontext():
            keyed = {side: passes[side].embed() for side in self.towers.trained_sides}
        self.towers.train()
        return keyed

    def _keys(self, batch: Batch, keyed: Sides) -> Keys:
        ids = (batch.sample_ids.to(self.comm.device), batch.caption_ids.to(self.comm.device))
        return Keys(keyed["image"], keyed["text"], *ids)

    def _relevant(self, embeddings: Sides, number: int, comm: Comm) -> Tensor | None:
        return relevant_pairs(embeddings["image"], embeddings["text"], self.config.filter, number, comm)

    def _in_batch(self, embeddings: Sides, kept: Tensor | None, weight: float, comm: Comm) -> Contrast:
        images, texts, scale = embeddings["image"], embeddings["text"], self.temperature.scale
        if self.config.loss.kind == "sigmoid" and self.temperature.bias is not None:
            return sigmoid_loss(images, texts, scale, self.temperature.bias, comm, kept, weight)
        return infonce(images, texts, scale, comm, kept, weight)

    def _queue_loss(self, keys: Keys, kept: Tensor | None, weight: float, number: int) -> QueueLoss:
        assert self.queue
        negatives = self.queue.negatives(self.config.queue.sample, derive_seed(self.config.seed, "queue", number))
        return QueueLoss(keys, negatives, self.temperature.scale, self.comm, kept, weight)

    def _backward(self, chunk: Sides, contrast: Contrast) -> None:
        gradients, contrast.gradients = contrast.gradients, {}
        with unchanged(self.towers.statistics()):  # checkpointed blocks run forward again
            self.engine.backward((chunk[side], gradients[side]) for side in chunk if chunk[side].requires_grad)

    def _candidates(self) -> int:
        """How many captions an image chooses among."""
        if not self.queue:
            return self.engine.settings.batch if self.config.step.cache else self.chunking.image_chunk
        return self.engine.settings.batch + int(min(self.queue.filled, self.config.queue.sample or math.inf))

    def _settle_statistics(self, applied: bool) -> None:
        """Give all ranks the mean of their BatchNorm statistics, or the old ones after a skipped step."""
        for buffer, settled in zip(self.towers.statistics(), self.statistics, strict=True):
            if applied and buffer.is_floating_point():
                self.comm.sum_(buffer).div_(self.comm.world)
            settled.copy_(buffer) if applied else buffer.copy_(settled)
