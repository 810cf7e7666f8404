"""The ways to compute a step's gradient. The planner and the summary ask the mode what it does."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from dsclip.config import QueueConfig, TrainConfig
from dsclip.models.model import Model
from dsclip.objective.tiles import total
from dsclip.step.chunks import Chunking, TokenChunks
from dsclip.step.work import Pairs, Pending, Work
from dsclip.utils.comm import Comm

if TYPE_CHECKING:
    from dsclip.step.step import Step

BACKWARD_PASS = 2
"""What one costs, in forward passes."""


class Mode(ABC):
    meets: str
    """What each pair is contrasted with, in words."""
    cached_sides: tuple[str, ...] = ()
    """The towers that embed the whole batch first, and are then replayed. Only they can keep graphs."""
    pairs_chunks = False
    """Whether a chunk's images and captions are scored together. If so, the size of a chunk changes the loss."""
    has_in_batch_term = True

    def __init__(self, queued_sides: tuple[str, ...] = ()) -> None:
        self.queued_sides = queued_sides

    @abstractmethod
    def gradient(self, step: "Step", work: Work) -> Pending:
        """Leave the gradient of the step's loss in the engine."""

    def forward_passes(self, side: str) -> int:
        """How often the mode itself runs a pair through this tower, if it trains."""
        return 2 if side in self.cached_sides else 1

    def key_passes(self, side: str, queue: QueueConfig) -> int:
        """How often the queue's term does. Without EMA encoders, a first pass gives its keys for nothing."""
        return int(side in self.queued_sides and (queue.momentum > 0 or not self.cached_sides))

    def text_chunks(self, tokens: Tensor, lengths: Tensor, chunking: Chunking, comm: Comm) -> TokenChunks:
        """Cut the local batch's captions into chunks."""
        return TokenChunks.by_length(tokens, lengths, chunking.text_tokens, comm)

    def candidates(self, global_batch: int, chunking: Chunking) -> int:
        """How many of the batch's captions an image chooses among."""
        return global_batch


class GradientCache(Mode):
    """Each pair meets the whole batch: embed it, differentiate the loss, and replay each chunk."""

    meets = "the whole batch"
    cached_sides = ("image", "text")

    def gradient(self, step: "Step", work: Work) -> Pending:
        with step.phase("embed"):
            step.prepare(work)
            embeddings = dict(work.locked_embeddings)
            # Images come last, so that their graphs, which are the larger, are alive for the least time.
            for side, tower in reversed(work.trained.items()):
                embeddings[side] = tower.embed(keep=step.chunking.kept_chunks(side))
        with step.phase("contrast"):
            relevant = step.relevant(work, Pairs(embeddings, step.comm))
            contrast = total(step.contrast(Pairs(embeddings, step.comm, relevant)))
        with step.phase("replay"):
            step.replay([(tower, contrast.gradients[side]) for side, tower in work.trained.items()])
        return Pending(work.number, contrast, embeddings, relevant)


class OnePass(Mode):
    """The sigmoid loss has no normaliser, so an image's gradient needs only that image and all the captions."""

    meets = "the whole batch, with one pass over the images"
    cached_sides = ("text",)

    def gradient(self, step: "Step", work: Work) -> Pending:
        images = work.trained["image"]
        texts = {side: tower for side, tower in work.trained.items() if tower is not images}
        with step.phase("embed"):
            step.prepare(work)
            work.keys |= work.locked_embeddings
            for side, tower in reversed(texts.items()):
                work.keys[side] = tower.embed(keep=step.chunking.kept_chunks(side))
            embeddings = {"image": torch.zeros_like(work.keys["text"])} | work.keys
            step.begin_scoring(work)
        with step.phase("replay"), step.around_backward():
            parts = []
            for index, chunk in images.run():
                rows = images.chunks.rows[index]
                embeddings["image"][rows] = chunk.detach()
                parts.append(step.backward(Pairs({"image": chunk}, step.comm, rows=rows)))
        with step.phase("contrast"):
            contrast = total([*parts, *step.contrast(Pairs(work.keys, step.comm))])
        with step.phase("replay"):
            step.replay([(tower, contrast.gradients[side]) for side, tower in texts.items()])
        return Pending(work.number, contrast, embeddings, relevant=None)


class AgainstKeys(Mode):
    """Each pair meets only keys, which take no gradient. So a chunk goes backward as soon as it is embedded."""

    meets = "the batch's keys"
    has_in_batch_term = False

    def gradient(self, step: "Step", work: Work) -> Pending:
        with step.phase("embed"):
            step.prepare(work)
            embeddings = dict(work.locked_embeddings)
        with step.phase("contrast"):
            relevant = step.relevant(work, Pairs(work.keys, step.comm))
            parts = list(step.contrast(Pairs(embeddings, step.comm, relevant)))
        with step.phase("replay"):
            for side, tower in work.trained.items():
                embeddings[side] = torch.empty_like(work.keys[side])
                for index, queries in tower.run():
                    rows = tower.chunks.rows[index]
                    embeddings[side][rows] = queries.detach()
                    parts.append(step.backward(Pairs({side: queries}, step.comm, relevant, rows)))
        return Pending(work.number, total(parts), embeddings, relevant)


class PlainAccumulation(Mode):
    """Each pair meets its own micro batch, as in ordinary gradient accumulation, and its image any queued captions."""

    meets = "its micro batch"
    pairs_chunks = True

    def gradient(self, step: "Step", work: Work) -> Pending:
        micro_batches, alone = (work.trained | work.locked)["image"].chunks.rows, step.comm.alone()
        weight = 1 / (len(micro_batches) * step.comm.world)
        parts, masks = [], []
        seen: dict[str, list[Tensor]] = {side: [] for side in work.trained}
        with step.phase("embed"):
            step.prepare(work)
        with step.phase("replay"):
            for encoded in zip(*(tower.run() for tower in work.trained.values()), strict=True):
                rows = micro_batches[encoded[0][0]]
                chunk = {side: embeddings[rows] for side, embeddings in work.locked_embeddings.items()}
                for side, (_, embeddings) in zip(work.trained, encoded, strict=True):
                    chunk[side] = embeddings
                    seen[side].append(embeddings.detach())
                relevant = step.relevant(work, Pairs(chunk, alone, rows=rows))
                parts.append(step.backward(Pairs(chunk, alone, relevant, rows, weight, is_micro_batch=True)))
                if relevant is not None:
                    masks.append(relevant)
        whole_batch = work.locked_embeddings | {side: torch.cat(chunks) for side, chunks in seen.items()}
        contrast = total(parts).summed_over(step.comm)
        return Pending(work.number, contrast, whole_batch, torch.cat(masks) if masks else None)

    def text_chunks(self, tokens: Tensor, lengths: Tensor, chunking: Chunking, comm: Comm) -> TokenChunks:
        return TokenChunks.in_order(tokens, lengths, chunking.image_chunk, comm)

    def candidates(self, global_batch: int, chunking: Chunking) -> int:
        return chunking.image_chunk


def choose_mode(config: TrainConfig, model: Model) -> Mode:
    """The mode that these flags ask for."""
    image_trains = bool(model.trained_parameters("image"))
    queued_sides = config.queue.queued_sides(image_trains)
    if not config.step.cache:
        # Without image keys, the captions have only their micro batch's images to learn from.
        return AgainstKeys(queued_sides) if "image" in queued_sides else PlainAccumulation(queued_sides)
    is_sigmoid = (config.loss.kind or model.loss) == "sigmoid" and not queued_sides
    # The filter needs every pair's similarity first. A locked image tower has only one pass anyway.
    if is_sigmoid and config.step.shortcuts and not config.filter.is_on and image_trains:
        return OnePass()
    return GradientCache(queued_sides)
