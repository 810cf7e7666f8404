"""The memory of a step, for any settings and chunking."""

import dataclasses
import functools
import math
from contextlib import nullcontext
from dataclasses import dataclass

import torch

from dsclip.config import TrainConfig
from dsclip.engine.settings import Settings
from dsclip.models.load import load_model
from dsclip.models.towers.blocks import Stack
from dsclip.objective.infonce import infonce
from dsclip.objective.tiles import tile_side
from dsclip.planner.states import Sizes, States, states
from dsclip.planner.trace import ROWS, Footprint, faked, trace_chunk, trace_peak
from dsclip.step.chunks import Chunking
from dsclip.utils.comm import Comm

ALLOCATOR_SLACK = 0.10
CUDA_CONTEXT_BYTES = 3 * 2**28


@dataclass(frozen=True)
class Estimate:
    phase: str
    """Where the peak falls."""
    parts: dict[str, int]
    margin: int

    @property
    def tensors(self) -> int:
        return sum(self.parts.values())

    @property
    def peak(self) -> int:
        return self.tensors + self.margin


class Estimator:
    """Traces a model that has no weights, once for each tower, precision and end of the checkpointing range."""

    def __init__(self, config: TrainConfig, device: torch.device, averages: int = 2) -> None:
        self.config, self.device, self._averages = config, device, averages
        self.model = load_model(config.model, weights=False)
        self.towers = self.model.towers()
        self.sizes = Sizes.of(self.model.clip)
        self._trace = functools.cache(self._trace_tower)
        self._tile_bytes = functools.cache(self._trace_tile)

    def _trace_tower(
        self, side: str, checkpointed: bool, dtype: torch.dtype, autocast: torch.dtype | None
    ) -> Footprint:
        self.towers.checkpoint(checkpointed, checkpointed)
        shape = (*self.model.image_size, 3) if side == "image" else (self.model.context_length,)
        with faked(self.towers, dtype):
            inputs = torch.zeros(ROWS, *shape, dtype=torch.uint8 if side == "image" else torch.long)

            def forward() -> torch.Tensor:
                with torch.autocast("cpu", autocast) if autocast else nullcontext():
                    return self.towers(side, inputs)

            return trace_chunk(self.towers, forward)

    def _trace_tile(self, rows: int, columns: int) -> int:
        with faked():
            side = max(rows, columns)
            embeddings, scale = torch.empty(side, 1), torch.empty(())
            return (
                trace_peak(lambda: infonce(embeddings, embeddings, scale, Comm(), tile=side))
                * rows
                * columns
                // side**2
            )

    def footprint(self, side: str, settings: Settings, checkpointed: bool = False) -> Footprint:
        return self._trace(side, checkpointed, settings.weights_dtype, settings.autocast_dtype)

    def checkpointed_share(self, side: str, share: float) -> float:
        """What a tower makes of a share: whole blocks, or all or nothing."""
        stack = getattr(getattr(self.towers, side), "stack", None)
        blocks = len(stack.blocks) if isinstance(stack, Stack) else 1
        return math.ceil(share * blocks - 1e-9) / blocks

    def chunk_bytes(self, side: str, rows: int, share: float, settings: Settings) -> tuple[int, int]:
        """A chunk's kept graph, and its peak. Blocks are alike, so memory is linear in those checkpointed."""
        share = self.checkpointed_share(side, share)
        if share in (0, 1):
            footprint = self.footprint(side, settings, bool(share))
            return footprint.kept(rows), footprint.peak(rows)
        none, every = self.footprint(side, settings), self.footprint(side, settings, True)
        kept = round(none.kept(rows) + share * (every.kept(rows) - none.kept(rows)))
        return kept, max(kept + none.peak(rows) - none.kept(rows), every.peak(rows))

    def states(self, settings: Settings) -> States:
        return states(self.sizes, settings, self.config, self._averages)

    def estimate(self, settings: Settings, chunking: Chunking) -> Estimate:
        config, held, share = self.config, self.states(settings), settings.local_batch
        row, queue = 4 * self.model.embed_dim, config.queue.size
        always = held.resident | {"queue": math.ceil(queue / settings.world) * 2 * row}
        # Embeddings and their gradients for both towers, and the keys.
        always["embeddings"] = share * (row * (6 if queue else 4) + 8 * self.model.context_length)

        text_rows = min(share, max(1, chunking.text_tokens // self.model.context_length))
        image_graph, image_peak = self.chunk_bytes(
            "image", chunking.image_chunk, chunking.image_checkpointing, settings
        )
        text_graph, text_peak = self.chunk_bytes("text", text_rows, chunking.text_checkpointing, settings)
        if self.device.type == "cuda":  # the chunk that computes, and the one that is arriving
            image_peak += 2 * chunking.image_chunk * math.prod(self.model.image_size) * 3
        if not (config.step.cache or queue):  # both towers' graphs are alive together
            image_peak = text_peak = max(image_peak + text_graph, text_peak + image_graph)
        if not config.step.cache:
            chunking = dataclasses.replace(chunking, kept_image_chunks=0, kept_text_chunks=0)
        images_kept, texts_kept = (chunking.kept_image_chunks * image_graph, chunking.kept_text_chunks * text_graph)
        # From stage 2 on, DeepSpeed holds both towers' gradients from the first chunk.
        both = texts_kept or settings.stage >= 2 or not (config.step.cache or queue)
        image_gradients = held.gradients if both else held.gradients * self.sizes.trained_image // self.sizes.trained
        other_graphs = max(0, images_kept - image_graph) + texts_kept

        side = tile_side(self.device)
        tiles = self._tile_bytes(min(side, settings.batch), min(side, max(share, queue // settings.world)))
        loss = tiles + row * (2 * settings.batch + (4 if queue else 1) * share)
        backward = {"buckets and gathered weights": held.reduction}
        phases = {
            "contrast": {"kept graphs": images_kept + texts_kept, "loss": loss},
            "image backward": backward | {
                "kept graphs": other_graphs,
                "one chunk": image_peak,
                "gradients": image_gradients,
            },
            "text backward": backward | {
                "kept graphs": max(0, texts_kept - text_graph),
                "one chunk": text_peak,
                "gradients": held.gradients,
            },
            "reduction": backward | {
                "kept graphs": other_graphs,
                "gradients": held.gradients,
                "reduction's copies": held.reduced,
            },
            "update": {"gradients": held.gradients, "update's copies": held.update},
        }  # fmt: skip
        phase = max(phases, key=lambda name: sum(phases[name].values()))
        parts = {name: size for name, size in (always | phases[phase]).items() if size}
        context = CUDA_CONTEXT_BYTES if self.device.type == "cuda" else 0
        return Estimate(phase, parts, round(ALLOCATOR_SLACK * sum(parts.values())) + context)
