"""The memory of a step, for any settings and chunking."""

import functools
import math
from contextlib import nullcontext, suppress
from dataclasses import dataclass

import torch

from dsclip.config import TrainConfig
from dsclip.dist.comm import Comm
from dsclip.engine.json.settings import Settings
from dsclip.memory.trace import (
    ATTENTION_TILE,
    ROWS,
    Footprint,
    autocast_as_on_cuda,
    faked,
    measure_chunk,
    trace_chunk,
    trace_peak,
)
from dsclip.memory.zero import States, states
from dsclip.models.loading.starting_model import starting_model
from dsclip.models.model import Model
from dsclip.models.own.model import OwnModel
from dsclip.models.towers.blocks import Stack
from dsclip.models.towers.positions import Size
from dsclip.objective.infonce import infonce
from dsclip.objective.own_loss import differentiate
from dsclip.objective.tiles import tile_side
from dsclip.step.passes.chunks import Chunking, most_captions
from dsclip.step.workload import FP32, Workload

ALLOCATOR_SLACK = 0.10
CUDA_CONTEXT_BYTES = 3 * 2**28

Parts = dict[str, int]
"""Bytes, by what they are for."""


def bytes_for_terms(settings: Settings, workload: Workload) -> int:
    """What the metrics and the queue take in an update: four fp32 copies of one tower's embeddings."""
    return 4 * FP32 * settings.batch * workload.embed_dim


@dataclass(frozen=True)
class Estimate:
    phase: str
    """Where the peak falls."""
    parts: Parts
    margin: int
    """For what no trace shows: the allocator's waste, the CUDA context and attention's workspace."""

    @property
    def tensors(self) -> int:
        return sum(self.parts.values())

    @property
    def peak(self) -> int:
        return self.tensors + self.margin


@dataclass(frozen=True)
class ChunkBytes:
    graph: int
    """What stays alive between the forward and the backward pass."""
    peak: int


class Estimator:
    """Traces a model that has no weights, once for each tower, precision and end of the checkpointing range."""

    def __init__(
        self, config: TrainConfig, model: Model, workload: Workload, device: torch.device, averages: int = 2
    ) -> None:
        """`model` has no weights. `averages` is how many vectors the optimizer keeps: 2 for Adam."""
        self.config, self.device, self._averages = config, device, averages
        self.model, self.workload = model, workload
        self.mode, self.towers = workload.mode, model.towers()
        if len(self.workload.images) > 1:
            self.towers.image.allow_other_sizes()
        self._trace = functools.cache(self._trace_tower)
        self._tile_bytes = functools.cache(self._trace_tile)
        self._own_loss_bytes = functools.cache(self._trace_own_loss)

    @classmethod
    def of(cls, config: TrainConfig, device: torch.device) -> "Estimator":
        """The estimator for flags that stand for no particular run, as a teacher's or a recipe's do."""
        model = starting_model(config, weights=False)
        return cls(config, model, Workload.of(config, model, epochs=config.epochs or 1), device)

    def _trace_tower(
        self, side: str, checkpointed: bool, dtype: torch.dtype, autocast: torch.dtype | None, size: Size
    ) -> Footprint:
        self.towers.checkpoint(checkpointed, checkpointed)
        shape = (*size, 3) if side == "image" else (self.model.context_length,)

        def forward(rows: int) -> torch.Tensor:
            inputs = torch.zeros(rows, *shape, dtype=torch.uint8 if side == "image" else torch.long)
            with torch.autocast("cpu", autocast) if autocast else nullcontext():
                return self.towers(side, inputs)

        # A user's code may need a tensor's values, which a fake one lacks, and fails in many ways then.
        may_fail = suppress(Exception) if isinstance(self.model, OwnModel) else nullcontext()
        widening = autocast_as_on_cuda() if self.device.type == "cuda" else nullcontext()
        with may_fail, faked(self.towers, dtype), widening:
            return trace_chunk(self.towers, functools.partial(forward, ROWS))
        return measure_chunk(self.towers, forward)

    def _trace_own_loss(self, batch: int) -> int:
        """At the real batch, since a user's loss may be tiled or dense. One that cannot be traced is rehearsed."""
        assert self.workload.own_loss
        with suppress(Exception), faked():
            embeddings, scale = torch.empty(batch, self.workload.embed_dim), torch.empty(())
            return trace_peak(functools.partial(differentiate, self.workload.own_loss, embeddings, embeddings, scale))
        return 0

    def _trace_tile(self, side: int) -> int:
        with faked():
            embeddings, scale = torch.empty(side, 1), torch.empty(())
            return trace_peak(lambda: infonce(embeddings, embeddings, scale, Comm(), tile=side))

    def footprint(
        self, side: str, settings: Settings, checkpointed: bool = False, size: Size | None = None
    ) -> Footprint:
        """A tower's activations and operations, with none or all of its blocks checkpointed."""
        size = size or self.model.image_size
        return self._trace(side, checkpointed, settings.weights_dtype, settings.autocast_dtype, size)

    def checkpointed_fraction(self, side: str, fraction: float) -> float:
        """What a tower makes of a fraction: whole blocks, or all or nothing."""
        stack = getattr(getattr(self.towers, side), "stack", None)
        blocks = len(stack.blocks) if isinstance(stack, Stack) else 1
        return math.ceil(fraction * blocks - 1e-9) / blocks

    def chunk_bytes(self, side: str, chunking: Chunking, settings: Settings, captions: int = 0) -> ChunkBytes:
        """The memory of so many captions, or of a chunk of images at the size where that takes most."""
        if side == "text":
            return self._chunk_bytes(side, captions, chunking, settings)
        chunks = []
        for each in self.workload.images:
            rows = min(settings.local_batch, self.workload.images_per_chunk(each.size, chunking))
            chunks.append(self._chunk_bytes(side, rows, chunking, settings, each.size))
        return ChunkBytes(max(chunk.graph for chunk in chunks), max(chunk.peak for chunk in chunks))

    def _chunk_bytes(
        self, side: str, rows: int, chunking: Chunking, settings: Settings, size: Size | None = None
    ) -> ChunkBytes:
        """Blocks are alike, so the memory is linear in those that are checkpointed."""
        fraction = self.checkpointed_fraction(side, chunking.checkpointing(side))
        if fraction in (0, 1):
            footprint = self.footprint(side, settings, bool(fraction), size)
            return ChunkBytes(footprint.kept(rows), footprint.peak(rows))
        none, every = self.footprint(side, settings, False, size), self.footprint(side, settings, True, size)
        graph = round(none.kept(rows) + fraction * (every.kept(rows) - none.kept(rows)))
        beyond_graph = none.peak(rows) - none.kept(rows)
        return ChunkBytes(graph, max(graph + beyond_graph, every.peak(rows)))

    def states(self, settings: Settings) -> States:
        """What DeepSpeed holds with these settings."""
        return states(self.workload, settings, self._averages)

    def estimate(self, settings: Settings, chunking: Chunking) -> Estimate:
        """The run's peak on the device, and its parts."""
        held = self.states(settings)
        always = held.resident | self._batch_and_queue(settings)
        phases = {name: always | parts for name, parts in self._phases(settings, chunking, held).items()}
        phases["start-up"] = {"weights and their flattened copy": held.start_up}
        phase = max(phases, key=lambda name: sum(phases[name].values()))
        parts = {name: size for name, size in phases[phase].items() if size}

        tensors = sum(parts.values())
        margin = round(ALLOCATOR_SLACK * tensors)
        if self.device.type == "cuda":
            workspaces = self._attention_workspaces(settings, chunking)
            with_workspace = max(sum(phases[f"{side} backward"].values()) + size for side, size in workspaces.items())
            margin += CUDA_CONTEXT_BYTES + max(0, with_workspace - tensors)
        return Estimate(phase, parts, margin)

    def _batch_and_queue(self, settings: Settings) -> Parts:
        workload = self.workload
        keys = math.ceil(workload.queue.size / settings.world) * len(workload.queued_sides)
        batch = {name: settings.local_batch * size for name, size in workload.bytes_per_pair().items()}
        return batch | {"queue": keys * FP32 * workload.embed_dim}

    def _loss_bytes(self, settings: Settings, at_once: int) -> int:
        """One tile of logits, and the whole batch's embeddings with their gradients."""
        queue_size, local_batch = self.workload.queue.size, settings.local_batch
        rows = min(tile_side(self.device), at_once)
        extra = self.workload.extra_captions
        columns = min(tile_side(self.device), max(local_batch, extra * local_batch, queue_size // settings.world))
        side = max(rows, columns)
        tile = self._tile_bytes(side) * rows * columns // side**2
        vectors = 2 * settings.batch + (4 if queue_size else 1) * local_batch
        # The sigmoid loss gathers all ranks' extra captions, with their gradient.
        vectors += extra * (3 * settings.batch if self.workload.loss == "sigmoid" else local_batch)
        if self.workload.own_loss:
            tile, vectors = max(tile, self._own_loss_bytes(settings.batch)), vectors + 2 * settings.batch
        return tile + FP32 * self.model.embed_dim * vectors

    def _phases(self, settings: Settings, chunking: Chunking, held: States) -> dict[str, Parts]:
        """What each phase of a step holds, beyond what is always there."""
        text_rows = min(settings.local_batch, max(1, chunking.text_tokens // self.model.context_length))
        image = self.chunk_bytes("image", chunking, settings)
        text = self.chunk_bytes("text", chunking, settings, text_rows)
        image_peak, text_peak = image.peak, text.peak
        if self.device.type == "cuda":  # the chunk that computes, and the one that is arriving
            image_peak += 2 * chunking.image_chunk * math.prod(self.model.image_size) * 3
        if self.mode.pairs_chunks:  # both towers' graphs are alive together
            image_peak = text_peak = max(image_peak + text.graph, text_peak + image.graph)

        kept_images = chunking.kept_image_chunks * image.graph if "image" in self.mode.cached_sides else 0
        # Short captions may be cut into more chunks than full ones, and never into more tokens.
        text_graphs = min(chunking.kept_text_chunks, math.ceil(settings.local_batch / text_rows))
        kept_texts = text_graphs * text.graph if "text" in self.mode.cached_sides else 0
        other_graphs = max(0, kept_images - image.graph) + kept_texts

        if "image" not in self.mode.cached_sides:  # each chunk is scored while its graph is alive
            image_peak += self._loss_bytes(settings, chunking.image_chunk)

        gradients = held.gradients
        sums_with_images = gradients.sums
        # Images go backward first. From stage 2 on, DeepSpeed holds both towers' gradients all the same.
        if settings.stage < 2 and not (kept_texts or self.mode.pairs_chunks):
            counts = self.workload.parameters
            sums_with_images = gradients.sums * counts.trained_by_side["image"] // counts.trained
        reserved = bytes_for_terms(settings, self.workload)
        backward = {"buckets and gathered weights": gradients.buckets, "gradients": gradients.sums}
        return {
            "contrast": {"kept graphs": kept_images + kept_texts, "loss": self._loss_bytes(settings, settings.batch)},
            "image backward": backward
            | {"kept graphs": other_graphs, "one chunk": image_peak, "gradients": sums_with_images},
            "text backward": backward | {"kept graphs": max(0, kept_texts - text.graph), "one chunk": text_peak},
            "reduction": backward | {"kept graphs": other_graphs, "reduction's copies": gradients.end_of_backward},
            "update": {"gradients": gradients.sums, "update's copies": max(gradients.update, reserved)},
        }

    def _attention_workspaces(self, settings: Settings, chunking: Chunking) -> Parts:
        """The most that flash attention's backward pass takes in each tower. Short captions give the most rows."""
        context = self.model.context_length
        short_captions = min(settings.local_batch, most_captions(chunking.text_tokens, 1, context, self.device))
        per_short_caption = self.footprint("text", settings).workspace_per_row // math.ceil(context / ATTENTION_TILE)
        images = max(  # fewer tokens are padded to the same tile
            self.workload.images_per_chunk(each.size, chunking)
            * self.footprint("image", settings, size=each.size).workspace_per_row
            for each in self.workload.images
        )
        return {
            "image": images,
            "text": (chunking.image_chunk if self.mode.pairs_chunks else short_captions) * per_short_caption,
        }
