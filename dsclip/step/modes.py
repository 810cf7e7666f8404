"""The ways to compute a step's gradient. The planner and the summary ask the mode what it does."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from dsclip.config import TrainConfig
from dsclip.objective.tiles import total
from dsclip.step.chunks import Chunking, TokenChunks
from dsclip.step.work import Pairs, Pending, Work
from dsclip.utils.comm import Comm

if TYPE_CHECKING:
    from dsclip.step.step import Step


class Mode(ABC):
    meets: str
    """What each pair is contrasted with, in words."""
    forward_passes: int
    """How often the mode itself runs a pair through a tower that trains."""
    has_whole_batch = False
    """Whether all embeddings are known before the first backward pass. If so, graphs can be kept from then."""
    pairs_chunks = False
    """Whether a chunk's images and captions are scored together. If so, the size of a chunk changes the loss."""
    has_in_batch_term = True

    @abstractmethod
    def gradient(self, step: "Step", work: Work) -> Pending:
        """Leave the gradient of the step's loss in the engine."""

    def text_chunks(self, tokens: Tensor, lengths: Tensor, chunking: Chunking, comm: Comm) -> TokenChunks:
        """Cut the local batch's captions into chunks."""
        return TokenChunks.by_length(tokens, lengths, chunking.text_tokens, comm)

    def candidates(self, global_batch: int, chunking: Chunking) -> int:
        """How many of the batch's captions an image chooses among."""
        return global_batch


class GradientCache(Mode):
    """Each pair meets the whole batch: embed it, differentiate the loss, and replay each chunk."""

    meets = "the whole batch"
    forward_passes = 2
    has_whole_batch = True

    def gradient(self, step: "Step", work: Work) -> Pending:
        with step.phase("embed"):
            step.prepare(work)
            embeddings = dict(work.locked_embeddings)
            # Images come last, so that their graphs, which are the larger, are alive for the least time.
            for side, tower in reversed(work.trained.items()):
                embeddings[side] = tower.embed(keep=step.chunking.kept_chunks(side))
        with step.phase("contrast"):
            relevant = step.relevant(embeddings, work.number, step.comm)
            contrast = total(step.contrast(Pairs(embeddings, step.comm, relevant)))
        with step.phase("replay"):
            step.replay([(tower, contrast.gradients[side]) for side, tower in work.trained.items()])
        return Pending(work.number, contrast, embeddings, relevant)


class AgainstKeys(Mode):
    """Each pair meets only keys, which take no gradient. So a chunk goes backward as soon as it is embedded."""

    meets = "the batch's keys"
    forward_passes = 1
    has_in_batch_term = False

    def gradient(self, step: "Step", work: Work) -> Pending:
        with step.phase("embed"):
            step.prepare(work)
            embeddings = dict(work.locked_embeddings)
        with step.phase("contrast"):
            relevant = step.relevant(work.keys, work.number, step.comm)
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
    """Each pair meets its own micro batch, as in ordinary gradient accumulation."""

    meets = "its micro batch"
    forward_passes = 1
    pairs_chunks = True

    def gradient(self, step: "Step", work: Work) -> Pending:
        towers, alone = work.trained | work.locked, step.comm.alone()
        rows = towers["image"].chunks.rows
        weight = 1 / (len(rows) * step.comm.world)
        parts, masks = [], []
        seen: dict[str, list[Tensor]] = {"image": [], "text": []}
        with step.phase("replay"):
            step.prepare_terms(work)
            for (index, images), (_, texts) in zip(towers["image"].run(), towers["text"].run(), strict=True):
                chunk = {"image": images, "text": texts}
                relevant = step.relevant(chunk, work.number, alone)
                parts.append(step.backward(Pairs(chunk, alone, relevant, rows[index], weight)))
                seen["image"].append(images.detach())
                seen["text"].append(texts.detach())
                if relevant is not None:
                    masks.append(relevant)
        embeddings = {side: torch.cat(chunks) for side, chunks in seen.items()}
        contrast = total(parts).summed_over(step.comm)
        return Pending(work.number, contrast, embeddings, torch.cat(masks) if masks else None)

    def text_chunks(self, tokens: Tensor, lengths: Tensor, chunking: Chunking, comm: Comm) -> TokenChunks:
        return TokenChunks.in_order(tokens, lengths, chunking.image_chunk, comm)

    def candidates(self, global_batch: int, chunking: Chunking) -> int:
        return chunking.image_chunk


def choose_mode(config: TrainConfig) -> Mode:
    """The mode that these flags ask for."""
    if config.step.cache:
        return GradientCache()
    return AgainstKeys() if config.queue.size else PlainAccumulation()
