"""Estimates a step's peak memory on the device, for any DeepSpeed settings and chunking."""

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
from dsclip.models.towers.blocks import Stack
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


def term_update_bytes(settings: Settings, workload: Workload) -> int:
    """Returns the bytes that the metrics and the queue take in an update: four fp32 copies of a tower's embeddings."""
    return 4 * FP32_BYTES * settings.batch * workload.embed_dim


@dataclass(frozen=True)
class Estimate:
    """A run's peak memory on one device."""

    phase: str
    """The phase of the step in which the peak falls."""
    parts: BytesByPart
    """The tensors alive at the peak."""
    margin: int
    """Bytes for what no trace shows: the allocator's waste, the CUDA context and attention's workspace."""

    @property
    def tensors(self) -> int:
        """The bytes of all tensors at the peak."""
        return sum(self.parts.values())

    @property
    def peak(self) -> int:
        """The bytes to allow for: the tensors and the margin."""
        return self.tensors + self.margin


@dataclass(frozen=True)
class ChunkBytes:
    """The activation memory of one chunk."""

    graph: int
    """What stays alive between the forward and the backward pass."""
    peak: int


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
        self._trace = functools.cache(self._trace_tower)
        self._tile_bytes = functools.cache(self._trace_tile)
        self._own_loss_bytes = functools.cache(self._trace_own_loss)

    @classmethod
    def of(cls, config: TrainConfig, device: torch.device) -> "Estimator":
        """Returns an estimator for a config that belongs to no actual run, such as a teacher's or a recipe's."""
        model = starting_model(config, with_weights=False)
        return cls(config, model, Workload.of(config, model, epochs=config.epochs or 1), device)

    def _trace_tower(
        self, side: str, checkpointed: bool, dtype: torch.dtype, autocast: torch.dtype | None, size: Size
    ) -> Footprint:
        """Returns a tower's footprint. A user's own tower that cannot be traced is measured on real chunks."""
        self.towers.set_checkpointing(checkpointed, checkpointed)
        shape = (*size, 3) if side == "image" else (self.model.context_length,)

        def forward(rows: int) -> torch.Tensor:
            inputs = torch.zeros(rows, *shape, dtype=torch.uint8 if side == "image" else torch.long)
            with torch.autocast("cpu", autocast) if autocast else nullcontext():
                return self.towers(side, inputs)

        # A user's code may need a tensor's values, which a fake one lacks, and fails in many ways then.
        tolerate_failure = suppress(Exception) if isinstance(self.model, CustomModel) else nullcontext()
        cuda_autocast = autocast_as_on_cuda() if self.device.type == "cuda" else nullcontext()
        with tolerate_failure, fake_tensors(self.towers, dtype), cuda_autocast:
            return trace_chunk(self.towers, functools.partial(forward, TRACED_ROWS))
        return measure_chunk(self.towers, forward)

    def _trace_own_loss(self, batch: int) -> int:
        """Returns the peak bytes of a user's loss, traced at the real batch since it may be tiled or dense.

        If it cannot be traced this returns 0, and only the rehearsal on the GPU will show its memory.
        """
        assert self.workload.custom_loss
        with suppress(Exception), fake_tensors():
            embeddings, scale = torch.empty(batch, self.workload.embed_dim), torch.empty(())
            return trace_peak(
                functools.partial(differentiate, self.workload.custom_loss, embeddings, embeddings, scale)
            )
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
        return self._trace(side, checkpointed, settings.weights_dtype, settings.autocast_dtype, size)

    def checkpointed_fraction(self, side: str, fraction: float) -> float:
        """Returns `fraction` rounded up to whole blocks. A tower without a `Stack` checkpoints all or nothing."""
        stack = getattr(getattr(self.towers, side), "stack", None)
        blocks = len(stack.blocks) if isinstance(stack, Stack) else 1
        return math.ceil(fraction * blocks - 1e-9) / blocks  # the 1e-9 absorbs rounding in an exact multiple

    def chunk_bytes(self, side: str, chunking: Chunking, settings: Settings, captions: int = 0) -> ChunkBytes:
        """Returns the memory of a chunk of this many `captions`, or of an image chunk at its costliest image size."""
        if side == "text":
            return self._chunk_bytes(side, captions, chunking, settings)
        chunks = []
        for each in self.workload.image_sizes:
            rows = min(settings.local_batch, self.workload.images_per_chunk(each.size, chunking))
            chunks.append(self._chunk_bytes(side, rows, chunking, settings, each.size))
        return ChunkBytes(max(chunk.graph for chunk in chunks), max(chunk.peak for chunk in chunks))

    def _chunk_bytes(
        self, side: str, rows: int, chunking: Chunking, settings: Settings, size: Size | None = None
    ) -> ChunkBytes:
        """Interpolates between no checkpointing and full checkpointing, since a tower's blocks are all alike."""
        fraction = self.checkpointed_fraction(side, chunking.checkpointing(side))
        if fraction in (0, 1):
            footprint = self.footprint(side, settings, bool(fraction), size)
            return ChunkBytes(footprint.graph_bytes(rows), footprint.peak_bytes(rows))
        plain = self.footprint(side, settings, checkpointed=False, size=size)
        checkpointed = self.footprint(side, settings, checkpointed=True, size=size)
        graph = round(plain.graph_bytes(rows) + fraction * (checkpointed.graph_bytes(rows) - plain.graph_bytes(rows)))
        transient_bytes = plain.peak_bytes(rows) - plain.graph_bytes(rows)
        return ChunkBytes(graph, max(graph + transient_bytes, checkpointed.peak_bytes(rows)))

    def zero_memory(self, settings: Settings) -> ZeroMemory:
        """Returns what DeepSpeed holds with these settings."""
        return zero_memory(self.workload, settings, self._states_per_weight)

    def estimate(self, settings: Settings, chunking: Chunking) -> Estimate:
        """Returns the run's peak memory on the device, and its parts."""
        deepspeed_memory = self.zero_memory(settings)
        resident = deepspeed_memory.resident | self._batch_and_queue_bytes(settings)
        phases = {
            name: resident | parts for name, parts in self._bytes_by_phase(settings, chunking, deepspeed_memory).items()
        }
        phases["start-up"] = {"weights and their flattened copy": deepspeed_memory.start_up}
        phase = max(phases, key=lambda name: sum(phases[name].values()))
        parts = {name: size for name, size in phases[phase].items() if size}

        tensors = sum(parts.values())
        margin = round(ALLOCATOR_SLACK * tensors)
        if self.device.type == "cuda":
            workspaces = self._attention_workspaces(settings, chunking)
            peak_with_workspace = max(
                sum(phases[f"{side} backward"].values()) + size for side, size in workspaces.items()
            )
            margin += CUDA_CONTEXT_BYTES + max(0, peak_with_workspace - tensors)
        return Estimate(phase, parts, margin)

    def _batch_and_queue_bytes(self, settings: Settings) -> BytesByPart:
        """Returns what the local batch and this rank's part of the queue hold throughout a step."""
        workload = self.workload
        key_count = math.ceil(workload.queue.size / settings.world) * len(workload.queued_sides)
        batch = {name: settings.local_batch * size for name, size in workload.bytes_per_pair().items()}
        return batch | {"queue": key_count * FP32_BYTES * workload.embed_dim}

    def _loss_bytes(self, settings: Settings, query_rows: int) -> int:
        """Returns the bytes of one tile of logits, and of the whole batch's embeddings with their gradients.

        `query_rows` is how many rows are scored at a time.
        """
        queue_size, local_batch = self.workload.queue.size, settings.local_batch
        rows = min(tile_side(self.device), query_rows)
        extra_captions_per_pair = self.workload.hard_negatives_per_pair
        most_keys = max(local_batch, extra_captions_per_pair * local_batch, queue_size // settings.world)
        columns = min(tile_side(self.device), most_keys)
        width = max(rows, columns)
        tile_bytes = self._tile_bytes(width) * rows * columns // width**2  # a square tile, scaled by area
        # The embedding-sized vectors that the loss holds: two for each pair of the batch, and some for local pairs.
        embedding_count = 2 * settings.batch + (4 if queue_size else 1) * local_batch
        # The sigmoid loss gathers all ranks' extra captions, with their gradient.
        vectors_per_extra_caption = 3 * settings.batch if self.workload.loss == "sigmoid" else local_batch
        embedding_count += extra_captions_per_pair * vectors_per_extra_caption
        if self.workload.custom_loss:
            tile_bytes = max(tile_bytes, self._own_loss_bytes(settings.batch))
            embedding_count += 2 * settings.batch
        return tile_bytes + FP32_BYTES * self.model.embed_dim * embedding_count

    def _bytes_by_phase(
        self, settings: Settings, chunking: Chunking, deepspeed_memory: ZeroMemory
    ) -> dict[str, BytesByPart]:
        """Returns what each phase of a step holds, beyond what is resident throughout."""
        text_rows = min(settings.local_batch, max(1, chunking.text_tokens // self.model.context_length))
        image = self.chunk_bytes("image", chunking, settings)
        text = self.chunk_bytes("text", chunking, settings, text_rows)
        image_peak, text_peak = image.peak, text.peak
        if self.device.type == "cuda":  # the uint8 pixels of the current chunk, and of the next one being copied in
            image_peak += 2 * chunking.image_chunk * math.prod(self.model.image_size) * 3
        if self.mode.contrasts_within_chunks:  # both towers' graphs are alive together
            image_peak = text_peak = max(image_peak + text.graph, text_peak + image.graph)

        kept_image_bytes = chunking.kept_image_chunks * image.graph if "image" in self.mode.replayed_sides else 0
        # Short captions may be cut into more chunks than full ones, and never into more tokens.
        text_graphs = min(chunking.kept_text_chunks, math.ceil(settings.local_batch / text_rows))
        kept_text_bytes = text_graphs * text.graph if "text" in self.mode.replayed_sides else 0
        # The graphs that are alive beside the one image chunk that is going backward.
        other_graph_bytes = max(0, kept_image_bytes - image.graph) + kept_text_bytes

        if "image" not in self.mode.replayed_sides:  # each chunk is scored while its graph is alive
            image_peak += self._loss_bytes(settings, chunking.image_chunk)

        gradients = deepspeed_memory.gradients
        image_phase_gradients = gradients.sums
        # Images go backward first. From stage 2 on, DeepSpeed holds both towers' gradients all the same.
        if settings.stage < 2 and not (kept_text_bytes or self.mode.contrasts_within_chunks):
            counts = self.workload.parameters
            image_phase_gradients = gradients.sums * counts.trained_by_side["image"] // counts.trained
        term_bytes = term_update_bytes(settings, self.workload)
        any_backward = {"buckets and gathered weights": gradients.buckets, "gradients": gradients.sums}
        contrast = {
            "kept graphs": kept_image_bytes + kept_text_bytes,
            "loss": self._loss_bytes(settings, settings.batch),
        }
        image_backward = {"kept graphs": other_graph_bytes, "one chunk": image_peak, "gradients": image_phase_gradients}
        text_backward = {"kept graphs": max(0, kept_text_bytes - text.graph), "one chunk": text_peak}
        reduction = {"kept graphs": other_graph_bytes, "reduction's copies": gradients.end_of_backward}
        return {
            "contrast": contrast,
            "image backward": any_backward | image_backward,
            "text backward": any_backward | text_backward,
            "reduction": any_backward | reduction,
            "update": {"gradients": gradients.sums, "update's copies": max(gradients.update, term_bytes)},
        }

    def _attention_workspaces(self, settings: Settings, chunking: Chunking) -> BytesByPart:
        """Returns, for each tower, the most workspace that flash attention's backward pass takes."""
        context = self.model.context_length
        # Attention pads every row to whole tiles, so captions take the most when they are shortest and most numerous.
        if self.mode.contrasts_within_chunks:
            captions = chunking.image_chunk
        else:
            captions = min(settings.local_batch, captions_per_chunk(chunking.text_tokens, 1, context, self.device))
        tiles_per_full_caption = math.ceil(context / ATTENTION_TILE)
        bytes_per_short_caption = self.footprint("text", settings).workspace_per_row // tiles_per_full_caption
        image_bytes = max(  # for the same reason, small images may take more than those of full size
            self.workload.images_per_chunk(each.size, chunking)
            * self.footprint("image", settings, size=each.size).workspace_per_row
            for each in self.workload.image_sizes
        )
        return {"image": image_bytes, "text": captions * bytes_per_short_caption}
