"""The ways to compute a step's gradient. workload.py chooses among them.

To replay a chunk is to run it through its tower again, now with a graph, and to take its cached gradient backward.
Keys are embeddings that take no gradient. `relevant` is the mask of the pairs that pass the relevance filter.
"""

import math
from abc import ABC, abstractmethod

import torch
from torch import Tensor

from dsclip.dist.comm import Comm
from dsclip.objective.tiles import sum_losses
from dsclip.step.context import StepContext
from dsclip.step.passes.chunks import Chunking, TokenChunks
from dsclip.step.passes.work import LossInputs, PendingUpdate, StepWork

BACKWARD_COST = 2
"""The cost of a backward pass, in forward passes."""
CPU_CHUNK_COST = 256
"""One more chunk of captions costs a CPU about as much time as this many tokens."""


class Mode(ABC):
    """A way to compute the gradient of one step."""

    description: str
    """What each pair is contrasted with, in words for the run's summary."""
    replayed_sides: tuple[str, ...] = ()
    """The towers that use the gradient cache: they embed the whole batch first, and are then replayed with a graph.

    Only these towers can keep graphs from their first pass.
    """
    contrasts_within_chunks = False
    """Whether a chunk's images and captions are scored together. If so, the size of a chunk changes the loss."""
    has_in_batch_term = True
    """Whether the loss contrasts a pair with the embeddings of the batch's other pairs, and not only with keys."""

    @abstractmethod
    def gradient(self, context: StepContext, work: StepWork) -> PendingUpdate:
        """Accumulates the gradient of the step's loss in the engine, and returns what the update needs."""

    def text_chunks(self, tokens: Tensor, lengths: Tensor, chunking: Chunking, comm: Comm) -> TokenChunks:
        """Cuts the local batch's captions into chunks."""
        return TokenChunks.by_length(tokens, lengths, chunking.text_tokens, comm)

    def candidates(self, global_batch: int, chunking: Chunking) -> int:
        """Returns how many of the batch's captions an image chooses among."""
        return global_batch


class GradientCache(Mode):
    """Contrasts each pair with the whole batch: embeds the batch, differentiates the loss, and replays each chunk."""

    description = "the whole batch"
    replayed_sides = ("image", "text")

    def gradient(self, context: StepContext, work: StepWork) -> PendingUpdate:
        with context.phase("embed"):
            context.prepare(work)
            embeddings = dict(work.frozen_embeddings)
            # Images come last, so that their graphs, which are the larger, are alive for the least time.
            for side, tower_pass in reversed(work.trained_passes.items()):
                embeddings[side] = tower_pass.embed(tower_pass.graphs_to_keep)
        with context.phase("contrast"):
            relevant = context.relevance_mask(work, LossInputs(embeddings, context.comm))
            result = sum_losses(context.loss_parts(LossInputs(embeddings, context.comm, relevant)))
        with context.phase("replay"):
            context.replay([(tower_pass, result.gradients[side]) for side, tower_pass in work.trained_passes.items()])
        return PendingUpdate(work.step_number, result, embeddings, relevant)


class OnePass(Mode):
    """Contrasts each pair with the whole batch, but runs the image tower only once. It needs the sigmoid loss.

    That loss has no normaliser, so an image's gradient depends only on that image and on all the captions.
    """

    description = "the whole batch, with one pass over the images"
    replayed_sides = ("text",)

    def gradient(self, context: StepContext, work: StepWork) -> PendingUpdate:
        text_passes = dict(work.trained_passes)
        image_pass = text_passes.pop("image")
        with context.phase("embed"):
            context.prepare(work)
            work.keys |= work.frozen_embeddings
            for side, tower_pass in reversed(text_passes.items()):
                work.keys[side] = tower_pass.embed(tower_pass.graphs_to_keep)
            # The images' embeddings are filled in below, chunk by chunk.
            embeddings = {"image": torch.zeros_like(work.keys["text"])} | work.keys
            context.set_text_embeddings(work)
        with context.phase("replay"), context.sync_after_backward():
            loss_parts = []
            for chunk_index, chunk_embeddings in image_pass.run():
                rows = image_pass.chunks.rows_by_chunk[chunk_index]
                embeddings["image"][rows] = chunk_embeddings.detach()
                pairs = LossInputs({"image": chunk_embeddings}, context.comm, rows=rows)
                loss_parts.append(context.score_and_backward(pairs))
        with context.phase("contrast"):
            loss_parts += context.loss_parts(LossInputs(work.keys, context.comm))  # the captions' part
            result = sum_losses(loss_parts)
        with context.phase("replay"):
            context.replay([(tower_pass, result.gradients[side]) for side, tower_pass in text_passes.items()])
        return PendingUpdate(work.step_number, result, embeddings, relevant=None)


class AgainstKeys(Mode):
    """Contrasts each pair only with keys, as MoCo does.

    Keys are embeddings that take no gradient, so a chunk can go backward as soon as it is embedded.
    """

    description = "the batch's keys"
    has_in_batch_term = False

    def gradient(self, context: StepContext, work: StepWork) -> PendingUpdate:
        with context.phase("embed"):
            context.prepare(work)
            embeddings = dict(work.frozen_embeddings)
        with context.phase("contrast"):
            relevant = context.relevance_mask(work, LossInputs(work.keys, context.comm))
            loss_parts = list(context.loss_parts(LossInputs(embeddings, context.comm, relevant)))
        with context.phase("replay"):
            for side, tower_pass in work.trained_passes.items():
                embeddings[side] = torch.empty_like(work.keys[side])
                for chunk_index, queries in tower_pass.run():
                    rows = tower_pass.chunks.rows_by_chunk[chunk_index]
                    embeddings[side][rows] = queries.detach()
                    pairs = LossInputs({side: queries}, context.comm, relevant=relevant, rows=rows)
                    loss_parts.append(context.score_and_backward(pairs))
        return PendingUpdate(work.step_number, sum_losses(loss_parts), embeddings, relevant)


class PlainAccumulation(Mode):
    """Contrasts each pair with its own micro batch, as ordinary gradient accumulation does.

    Each image is also contrasted with any queued captions.
    """

    description = "its micro batch"
    contrasts_within_chunks = True

    def gradient(self, context: StepContext, work: StepWork) -> PendingUpdate:
        micro_batch_rows = work.passes["image"].chunks.rows_by_chunk
        single_rank = context.comm.single_rank()  # No other rank's pairs serve as negatives.
        weight = 1 / (len(micro_batch_rows) * context.comm.world)
        loss_parts, masks = [], []
        embedded_chunks: dict[str, list[Tensor]] = {side: [] for side in work.trained_passes}
        with context.phase("embed"):
            context.prepare(work)
        with context.phase("replay"):
            # The towers run in lockstep, and each yields the index and the embeddings of the same micro batch.
            for tower_outputs in zip(*(tower_pass.run() for tower_pass in work.trained_passes.values()), strict=True):
                chunk_index, _ = tower_outputs[0]
                rows = micro_batch_rows[chunk_index]
                micro_batch = {side: embeddings[rows] for side, embeddings in work.frozen_embeddings.items()}
                for side, (_, embeddings) in zip(work.trained_passes, tower_outputs, strict=True):
                    micro_batch[side] = embeddings
                    embedded_chunks[side].append(embeddings.detach())
                relevant = context.relevance_mask(work, LossInputs(micro_batch, single_rank, rows=rows))
                pairs = LossInputs(micro_batch, single_rank, relevant, rows, weight=weight, is_micro_batch=True)
                loss_parts.append(context.score_and_backward(pairs))
                if relevant is not None:
                    masks.append(relevant)
        whole_batch = work.frozen_embeddings | {side: torch.cat(chunks) for side, chunks in embedded_chunks.items()}
        result = sum_losses(loss_parts).summed_over(context.comm)
        return PendingUpdate(work.step_number, result, whole_batch, relevant=torch.cat(masks) if masks else None)

    def text_chunks(self, tokens: Tensor, lengths: Tensor, chunking: Chunking, comm: Comm) -> TokenChunks:
        return TokenChunks.in_order(tokens, lengths, chunking.image_chunk, comm)

    def candidates(self, global_batch: int, chunking: Chunking) -> int:
        return chunking.image_chunk


class Regression(Mode):
    """Draws each text embedding towards a stored target, as in a run on sentences.

    No pair depends on another, so each chunk goes backward as soon as it is embedded.
    """

    description = "only the embedding of its source sentence"
    has_in_batch_term = False

    def gradient(self, context: StepContext, work: StepWork) -> PendingUpdate:
        with context.phase("embed"):
            context.prepare(work)
        text_pass = work.trained_passes["text"]
        targets = work.frozen_embeddings["image"]  # The targets take the place of the images.
        texts, loss_parts = torch.zeros_like(targets), []
        global_batch = len(targets) * context.comm.world
        with context.phase("replay"), context.sync_after_backward():
            for chunk_index, chunk_embeddings in text_pass.run():
                rows = text_pass.chunks.rows_by_chunk[chunk_index]
                texts[rows] = chunk_embeddings.detach()
                embeddings = {"image": targets[rows], "text": chunk_embeddings}
                pairs = LossInputs(embeddings, context.comm, rows=rows, weight=len(chunk_embeddings) / global_batch)
                loss_parts.append(context.score_and_backward(pairs))
        result = sum_losses(loss_parts).summed_over(context.comm)
        return PendingUpdate(work.step_number, result, {"image": targets, "text": texts}, relevant=None)

    def text_chunks(self, tokens: Tensor, lengths: Tensor, chunking: Chunking, comm: Comm) -> TokenChunks:
        # No chunk is replayed here, so a CPU gains from small chunks with little padding. A GPU would idle.
        chunk_cost = CPU_CHUNK_COST if comm.device.type == "cpu" else math.inf
        return TokenChunks.by_length(tokens, lengths, chunking.text_tokens, comm, chunk_cost)
