"""Estimates a rank's host memory, and how many decoded images fit in what is left of a budget."""

import math
from dataclasses import dataclass

from dsclip.config import TrainConfig
from dsclip.data.load.buffer import MIN_STREAMED_IMAGES, BufferPlan
from dsclip.embeddings.embedder import LOADER_BATCH_SIZE
from dsclip.engine.json.settings import Settings
from dsclip.memory.estimate import BytesByPart
from dsclip.step.passes.staging import STAGED_CHUNKS
from dsclip.step.workload import FP32_BYTES, TOKEN_BYTES, Workload

PROCESS_BYTES = 1536 * 2**20
"""What Python, torch and their libraries take."""
WORKER_BYTES = 128 * 2**20
"""What each loader worker adds."""
PAIR_BYTES = 1024
"""A caption as text and a sample's ids, for this batch and the next."""
TOKEN_COPIES = 3
"""This batch's tokens, the pieces that they came in, and the next batch's pieces."""
SAFETY_MARGIN = 0.1
"""The fraction of a budget that pixels leave free, since the other parts are estimates."""


@dataclass(frozen=True)
class HostPlan:
    """One rank's host memory, and the image buffer that fits in it."""

    parts: BytesByPart
    buffer: BufferPlan
    decodes_per_image: float
    """How often a step decodes an image, on average. It is above 1 if not all of them fit in the buffer."""

    @property
    def total(self) -> int:
        return sum(self.parts.values())

    def describe_loading(self) -> str:
        """Describes the loader's extra decoding, or returns the empty string if it decodes each image once."""
        if self.decodes_per_image <= 1:
            return ""
        return (
            f"{self.buffer.kept_fraction:.0%} of a batch's images wait on the host and the rest are decoded again, "
            f"which is about {self.decodes_per_image:.1f} times the loader's work"
        )


def plan_host(
    config: TrainConfig,
    workload: Workload,
    settings: Settings,
    engine_parts: BytesByPart,
    image_chunk: int,
    workers: int,
    budget: float,
) -> HostPlan:
    """Returns one rank's plan, with the largest image buffer that fits in `budget` bytes.

    `engine_parts` is what the engine keeps on the host. If even the smallest buffer does not fit, the plan exceeds
    the budget.
    """
    local_batch = settings.local_batch
    image_bytes = math.prod(workload.image_sizes[-1].size) * 3  # RGB in uint8, at the model's own size
    captions = local_batch * (1 + workload.hard_negatives_per_pair)
    evaluation_sets = bool(config.data.val or config.data.val_fraction) + bool(config.eval.zero_shot)
    pinned_chunk_bytes = 1 << (image_chunk * image_bytes - 1).bit_length()  # torch rounds up to a power of two
    parts = engine_parts | {
        "captions": captions * (PAIR_BYTES + TOKEN_COPIES * TOKEN_BYTES * workload.context_length),
        "chunks on their way": STAGED_CHUNKS * pinned_chunk_bytes,
        # Forked workers keep the model's pages, and saving needs as much again after they are gone.
        "model as loaded": FP32_BYTES * workload.parameters.total,
        "process and workers": PROCESS_BYTES + workers * WORKER_BYTES,
        "evaluation": evaluation_sets * (3 * LOADER_BATCH_SIZE * image_bytes + workers * WORKER_BYTES),
    }
    max_images = ((1 - SAFETY_MARGIN) * budget - sum(parts.values())) / image_bytes
    passes = workload.forward_passes("image")
    is_one_pass = workload.mode.replayed_sides == ("text",)
    if is_one_pass and not config.host_memory:
        max_images = min(max_images, 3 * MIN_STREAMED_IMAGES)  # each image is used once, so none needs to be kept
    if passes:
        buffer = BufferPlan.for_capacity(max_images, local_batch, workers)
        decodes = buffer.decodes_per_image(passes)
    else:  # the image embeddings are precomputed
        buffer = BufferPlan.without_pixels(local_batch, workers)
        decodes = 0.0
    return HostPlan({"pixels": buffer.images * image_bytes} | parts, buffer, decodes)
