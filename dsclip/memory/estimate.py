"""Estimates a step's peak memory on the device, for any DeepSpeed settings and chunking.

A *side* is one tower, "image" or "text". A `Chunking` says how many rows go through a tower at once, and how many of
those chunks keep their autograd graph until the backward pass. To *trace* is to run the real code on fake tensors.
"""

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
    TRACED_ROWS,
    Footprint,
    autocast_as_on_cuda,
    fake_tensors,
    measure_chunk,
    trace_chunk,
    trace_peak,
)
from dsclip.memory.zero import ZeroMemory, zero_memory
from dsclip.models.custom.model import CustomModel
from dsclip.models.loading.starting_model import starting_model
from dsclip.models.model import Model
from dsclip.models.towers.blocks import BlockStack
from dsclip.models.towers.positions import Size
from dsclip.objective.custom_loss import differentiate
from dsclip.objective.infonce import infonce
from dsclip.objective.tiles import tile_side
from dsclip.step.passes.chunks import Chunking, captions_per_chunk
from dsclip.step.workload import FP32_BYTES, Workload

ALLOCATOR_SLACK = 0.10
"""What the caching allocator wastes, as a fraction of the tensors' bytes."""
CUDA_CONTEXT_BYTES = 768 * 2**20

BytesByPart = dict[str, int]
"""Bytes by what they hold, such as "gradients". The keys are shown to the user."""


def metrics_and_queue_bytes(settings: Settings, workload: Workload) -> int:
    """Returns the bytes that the metrics and the queue take in an update: four fp32 copies of a tower's embeddings."""
    return 4 * FP32_BYTES * settings.batch * workload.embed_dim


@dataclass(frozen=True)
class Estimate:
    """A run's peak memory on one device."""

    phase: str
    """The phase of the step in which the peak falls."""
    parts: BytesByPart
    """The tensors alive at the peak."""
    margin_bytes: int
    """Bytes for what no trace shows: the allocator's waste, the CUDA context and attention's workspace."""

    @property
    def tensor_bytes(self) -> int:
        """The bytes of all tensors at the peak."""
        return sum(self.parts.values())

    @property
    def peak_bytes(self) -> int:
        """The bytes to allow for: the tensors and the margin."""
        return self.tensor_bytes + self.margin_bytes


@dataclass(frozen=True)
class ChunkBytes:
    """The activation memory of one chunk."""

    graph_bytes: int
    """What stays alive between the forward and the backward pass."""
    peak_bytes: int
    """The most that is alive at any time in either pass."""


class Estimator:
    """Estimates memory by tracing a model that has no weights.

    Each tower is traced at most twice for a precision and image size: with no block checkpointed, and with all.
    """

    def __init__(
        self, config: TrainConfig, model: Model, workload: Workload, device: torch.device, states_per_weight: int = 2
    ) -> None:
        """`model` has no weights. The optimizer keeps `states_per_weight` values for each weight: 2 for Adam."""
        self.config, self.device, self._states_per_weight = config, device, states_per_weight
        self.model, self.workload = model, workload
        self.mode, self.towers = workload.mode, model.towers()
        if len(self.workload.image_sizes) > 1:
            self.towers.image.allow_other_sizes()
        self._cached_footprint = functools.cache(self._trace_tower)
        self._tile_bytes = functools.cache(self._trace_tile)
        self._custom_loss_bytes = functools.cache(self._trace_custom_loss)

    @classmethod
    def of(cls, config: TrainConfig, device: torch.device) -> "Estimator":
        """Returns an estimator for a config that belongs to no actual run, such as a teacher's or a recipe's."""
        model = starting_model(config, with_weights=False)
        return cls(config, model, Workload.of(config, model, epochs=config.epochs or 1), device)

    def _trace_tower(
        self, side: str, checkpointed: bool, dtype: torch.dtype, autocast_dtype: torch.dtype | None, size: Size
    ) -> Footprint:
        """Returns a tower's footprint. A user's own tower that cannot be traced is measured on real chunks."""
        self.towers.set_checkpointing(checkpointed, checkpointed)
        shape = (*size, 3) if side == "image" else (self.model.context_length,)

        def forward(rows: int) -> torch.Tensor:
            inputs = torch.zeros(rows, *shape, dtype=torch.uint8 if side == "image" else torch.long)
            with torch.autocast("cpu", autocast_dtype) if autocast_dtype else nullcontext():
                return self.towers(side, inputs)

        # A user's code may need a tensor's values, which a fake one lacks, and fails in many ways then.
        tolerate_failure = suppress(Exception) if isinstance(self.model, CustomModel) else nullcontext()
        cuda_autocast = autocast_as_on_cuda() if self.device.type == "cuda" else nullcontext()
        with tolerate_failure, fake_tensors(self.towers, dtype), cuda_autocast:
            return trace_chunk(self.towers, functools.partial(forward, TRACED_ROWS))
        return measure_chunk(self.towers, forward)

    def _trace_custom_loss(self, batch: int) -> int:
        """Returns the peak bytes of a user's loss, traced at the real batch since it may be tiled or dense.

        If it cannot be traced this returns 0, and only a real step on the GPU will show its memory.
        """
        assert self.workload.custom_loss
        with suppress(Exception), fake_tensors():
            embeddings, scale = torch.empty(batch, self.workload.embed_dim), torch.empty(())
            run_loss = functools.partial(differentiate, self.workload.custom_loss, embeddings, embeddings, scale)
            return trace_peak(run_loss)
        return 0

    def _trace_tile(self, width: int) -> int:
        """Returns the peak bytes of the InfoNCE loss on one square tile of logits."""
        with fake_tensors():
            embeddings, scale = torch.empty(width, 1), torch.empty(())
            return trace_peak(lambda: infonce(embeddings, embeddings, scale, Comm(), tile=width))

    def footprint(
        self, side: str, settings: Settings, checkpointed: bool = False, size: Size | None = None
    ) -> Footprint:
        """Returns a tower's activations and operations, with none or all of its blocks checkpointed."""
        size = size or self.model.image_size
        return self._cached_footprint(side, checkpointed, settings.weights_dtype, settings.autocast_dtype, size)

    def checkpointed_fraction(self, side: str, fraction: float) -> float:
        """Returns `fraction` rounded up to whole blocks.

        Only dsclip's own transformer, `BlockStack`, can checkpoint some of its blocks. Other towers count as one block.
        """
        tower = getattr(self.towers, side)
        stack = getattr(tower, "stack", None)
        block_count = len(stack.blocks) if isinstance(stack, BlockStack) else 1
        return math.ceil(fraction * block_count - 1e-9) / block_count  # the 1e-9 absorbs rounding in an exact multiple

    def chunk_bytes(self, side: str, chunking: Chunking, settings: Settings, caption_count: int = 0) -> ChunkBytes:
        """Returns the memory of one chunk.

        A text chunk has `caption_count` captions. An image chunk is taken at the run's costliest image size.
        """
        if side == "text":
            return self._chunk_bytes(side, caption_count, chunking, settings)
        chunks = []
        for image_size in self.workload.image_sizes:
            rows = min(settings.local_batch, self.workload.images_per_chunk(image_size.size, chunking))
            chunks.append(self._chunk_bytes(side, rows, chunking, settings, image_size.size))
        return ChunkBytes(max(chunk.graph_bytes for chunk in chunks), max(chunk.peak_bytes for chunk in chunks))

    def _chunk_bytes(
        self, side: str, rows: int, chunking: Chunking, settings: Settings, size: Size | None = None
    ) -> ChunkBytes:
        """Returns the memory of a chunk of `rows` rows.

        It interpolates between no checkpointing and full checkpointing, since a tower's blocks are all alike.
        """
        fraction = self.checkpointed_fraction(side, chunking.checkpointing(side))
        if fraction in (0, 1):
            footprint = self.footprint(side, settings, checkpointed=fraction == 1, size=size)
            return ChunkBytes(footprint.graph_bytes(rows), footprint.peak_bytes(rows))
        plain = self.footprint(side, settings, checkpointed=False, size=size)
        checkpointed = self.footprint(side, settings, checkpointed=True, size=size)
        max_saved_bytes = plain.graph_bytes(rows) - checkpointed.graph_bytes(rows)
        graph_bytes = round(plain.graph_bytes(rows) - fraction * max_saved_bytes)
        transient_bytes = plain.peak_bytes(rows) - plain.graph_bytes(rows)
        return ChunkBytes(graph_bytes, max(graph_bytes + transient_bytes, checkpointed.peak_bytes(rows)))

    def zero_memory(self, settings: Settings) -> ZeroMemory:
        """Returns what DeepSpeed holds with these settings."""
        return zero_memory(self.workload, settings, self._states_per_weight)

    def estimate(self, settings: Settings, chunking: Chunking) -> Estimate:
        """Returns the run's peak memory on the device, and its parts."""
        deepspeed_memory = self.zero_memory(settings)
        resident = deepspeed_memory.resident_bytes | self._batch_and_queue_bytes(settings)
        transient_by_phase = self._bytes_by_phase(settings, chunking, deepspeed_memory)
        phases = {name: resident | parts for name, parts in transient_by_phase.items()}
        phases["start-up"] = {"weights and their flattened copy": deepspeed_memory.start_up_bytes}
        phase = max(phases, key=lambda name: sum(phases[name].values()))
        parts = {name: size for name, size in phases[phase].items() if size}

        tensor_bytes = sum(parts.values())
        margin_bytes = round(ALLOCATOR_SLACK * tensor_bytes)
        if self.device.type == "cuda":
            # Attention's workspace exists only in a backward pass, so it counts as far as it raises the peak.
            workspaces = self._attention_workspace_bytes(settings, chunking)
            bytes_with_workspace = max(
                sum(phases[f"{side} backward"].values()) + size for side, size in workspaces.items()
            )
            margin_bytes += CUDA_CONTEXT_BYTES + max(0, bytes_with_workspace - tensor_bytes)
        return Estimate(phase, parts, margin_bytes)

    def _batch_and_queue_bytes(self, settings: Settings) -> BytesByPart:
        """Returns what the local batch and this rank's part of the queue hold throughout a step."""
        workload = self.workload
        key_count = math.ceil(workload.queue.size / settings.world) * len(workload.queued_sides)
        batch_bytes = {name: settings.local_batch * size for name, size in workload.bytes_per_pair().items()}
        return batch_bytes | {"queue": key_count * FP32_BYTES * workload.embed_dim}

    def _loss_bytes(self, settings: Settings, query_rows: int) -> int:
        """Returns the bytes of one tile of logits, and of the whole batch's embeddings with their gradients.

        `query_rows` is how many rows are scored at a time.
        """
        queue_size, local_batch = self.workload.queue.size, settings.local_batch
        rows = min(tile_side(self.device), query_rows)
        negatives_per_pair = self.workload.hard_negatives_per_pair
        max_candidates = max(local_batch, negatives_per_pair * local_batch, queue_size // settings.world)
        columns = min(tile_side(self.device), max_candidates)
        width = max(rows, columns)
        tile_bytes = self._tile_bytes(width) * rows * columns // width**2  # a square tile, scaled by area
        # The loss holds two embedding-sized vectors for each pair of the batch, and more for this rank's own pairs.
        vectors_per_local_pair = 4 if queue_size else 1
        embedding_count = 2 * settings.batch + vectors_per_local_pair * local_batch
        # The sigmoid loss gathers all ranks' hard negatives, with their gradient.
        vectors_per_negative = 3 * settings.batch if self.workload.loss == "sigmoid" else local_batch
        embedding_count += negatives_per_pair * vectors_per_negative
        if self.workload.custom_loss:
            tile_bytes = max(tile_bytes, self._custom_loss_bytes(settings.batch))
            embedding_count += 2 * settings.batch
        return tile_bytes + FP32_BYTES * self.model.embed_dim * embedding_count

    def _bytes_by_phase(
        self, settings: Settings, chunking: Chunking, deepspeed_memory: ZeroMemory
    ) -> dict[str, BytesByPart]:
        """Returns what each phase of a step holds, beyond what is resident throughout."""
        text_rows = min(settings.local_batch, max(1, chunking.text_tokens // self.model.context_length))
        image_chunk = self.chunk_bytes("image", chunking, settings)
        text_chunk = self.chunk_bytes("text", chunking, settings, text_rows)
        image_peak_bytes, text_peak_bytes = image_chunk.peak_bytes, text_chunk.peak_bytes
        if self.device.type == "cuda":  # the uint8 pixels of the current chunk, and of the next one being copied in
            bytes_per_image = math.prod(self.model.image_size) * 3
            image_peak_bytes += 2 * chunking.image_chunk * bytes_per_image
        if self.mode.contrasts_within_chunks:  # both towers' graphs are alive together
            image_peak_bytes += text_chunk.graph_bytes
            text_peak_bytes += image_chunk.graph_bytes
            image_peak_bytes = text_peak_bytes = max(image_peak_bytes, text_peak_bytes)

        image_graph_count = chunking.kept_image_chunks
        kept_image_bytes = image_graph_count * image_chunk.graph_bytes if "image" in self.mode.replayed_sides else 0
        # Short captions may be cut into more chunks than full ones, and never into more tokens.
        text_graph_count = min(chunking.kept_text_chunks, math.ceil(settings.local_batch / text_rows))
        kept_text_bytes = text_graph_count * text_chunk.graph_bytes if "text" in self.mode.replayed_sides else 0
        # The graphs that are alive beside the one image chunk that is going backward.
        other_graph_bytes = max(0, kept_image_bytes - image_chunk.graph_bytes) + kept_text_bytes

        if "image" not in self.mode.replayed_sides:  # each chunk is scored while its graph is alive
            image_peak_bytes += self._loss_bytes(settings, chunking.image_chunk)

        gradients = deepspeed_memory.gradients
        image_gradient_bytes = gradients.accumulated_bytes
        # Images go backward first. From stage 2 on, DeepSpeed holds both towers' gradients all the same.
        if settings.stage < 2 and not (kept_text_bytes or self.mode.contrasts_within_chunks):
            counts = self.workload.parameters
            image_parameter_count = counts.trained_by_side["image"]
            image_gradient_bytes = gradients.accumulated_bytes * image_parameter_count // counts.trained
        metrics_bytes = metrics_and_queue_bytes(settings, self.workload)
        update_copy_bytes = max(gradients.update_copy_bytes, metrics_bytes)
        any_backward = {
            "buckets and gathered weights": gradients.bucket_bytes,
            "gradients": gradients.accumulated_bytes,
        }
        contrast = {
            "kept graphs": kept_image_bytes + kept_text_bytes,
            "loss": self._loss_bytes(settings, settings.batch),
        }
        image_backward = {
            "kept graphs": other_graph_bytes,
            "one chunk": image_peak_bytes,
            "gradients": image_gradient_bytes,
        }
        text_backward = {"kept graphs": max(0, kept_text_bytes - text_chunk.graph_bytes), "one chunk": text_peak_bytes}
        reduction = {"kept graphs": other_graph_bytes, "reduction's copies": gradients.backward_copy_bytes}
        return {
            "contrast": contrast,
            "image backward": any_backward | image_backward,
            "text backward": any_backward | text_backward,
            "reduction": any_backward | reduction,
            "update": {"gradients": gradients.accumulated_bytes, "update's copies": update_copy_bytes},
        }

    def _attention_workspace_bytes(self, settings: Settings, chunking: Chunking) -> BytesByPart:
        """Returns, for each tower, the most workspace that flash attention's backward pass takes."""
        context_length = self.model.context_length
        # Attention pads every row to whole tiles, so captions take the most when they are shortest and most numerous.
        if self.mode.contrasts_within_chunks:
            caption_count = chunking.image_chunk
        else:
            shortest_length = 1
            max_captions = captions_per_chunk(chunking.text_tokens, shortest_length, context_length, self.device)
            caption_count = min(settings.local_batch, max_captions)
        tiles_per_full_caption = math.ceil(context_length / ATTENTION_TILE)
        bytes_per_short_caption = self.footprint("text", settings).workspace_bytes_per_row // tiles_per_full_caption
        # For the same reason, small images may take more than those of full size.
        image_bytes = max(
            self.workload.images_per_chunk(image_size.size, chunking)
            * self.footprint("image", settings, size=image_size.size).workspace_bytes_per_row
            for image_size in self.workload.image_sizes
        )
        return {"image": image_bytes, "text": caption_count * bytes_per_short_caption}
