"""Estimates a rank's host memory, and how many decoded images fit in what is left of a budget."""

import math
from dataclasses import dataclass

from dsclip.config import TrainConfig
from dsclip.data.load.buffer import MIN_STREAMED_IMAGES, BufferPlan
from dsclip.embeddings.embedder import LOADER_BATCH_SIZE
from dsclip.engine.json.settings import Settings
from dsclip.memory.estimate import BytesByPart
from dsclip.memory.zero import next_power_of_two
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
_EVALUATION_BATCHES = 3
"""How many batches of pixels to allow for in the loader of each evaluation set."""


@dataclass(frozen=True)
class HostPlan:
    """One rank's host memory, and the image buffer that fits in it."""

    parts: BytesByPart
    """Bytes by what they hold, such as "pixels"."""
    buffer: BufferPlan
    decodes_per_image: float
    """How often a step decodes an image, on average. It is above 1 if not all of them fit in the buffer."""

    @property
    def total_bytes(self) -> int:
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
    budget_bytes: float,
) -> HostPlan:
    """Returns one rank's plan, with the largest image buffer that fits in `budget_bytes`.

    `engine_parts` is what the engine keeps on the host. If even the smallest buffer does not fit, the plan exceeds
    the budget.
    """
    local_batch = settings.local_batch
    full_image_size = workload.image_sizes[-1].size
    image_bytes = math.prod(full_image_size) * 3  # RGB in uint8
    caption_count = local_batch * (1 + workload.hard_negatives_per_pair)
    has_validation_set = bool(config.data.val or config.data.val_fraction)
    evaluation_set_count = int(has_validation_set) + int(bool(config.eval.zero_shot))
    pinned_chunk_bytes = next_power_of_two(image_chunk * image_bytes)  # torch rounds a pinned block up
    bytes_per_caption = PAIR_BYTES + TOKEN_COPIES * TOKEN_BYTES * workload.context_length
    evaluation_loader_bytes = _EVALUATION_BATCHES * LOADER_BATCH_SIZE * image_bytes + workers * WORKER_BYTES
    parts = engine_parts | {
        "captions": caption_count * bytes_per_caption,
        "chunks on their way": STAGED_CHUNKS * pinned_chunk_bytes,
        # Forked workers keep the model's pages, and saving needs as much again after they are gone.
        "model as loaded": FP32_BYTES * workload.parameters.total,
        "process and workers": PROCESS_BYTES + workers * WORKER_BYTES,
        "evaluation": evaluation_set_count * evaluation_loader_bytes,
    }
    spare_bytes = (1 - SAFETY_MARGIN) * budget_bytes - sum(parts.values())
    max_images = spare_bytes / image_bytes
    image_passes = workload.forward_passes("image")
    replays_only_text = workload.mode.replayed_sides == ("text",)
    if replays_only_text and not config.host_memory:
        # Each image is used once, so none needs to be kept. The buffer only has to keep the workers busy.
        max_images = min(max_images, 3 * MIN_STREAMED_IMAGES)
    if image_passes:
        buffer = BufferPlan.for_capacity(max_images, local_batch, workers)
        decodes_per_image = buffer.decodes_per_image(image_passes)
    else:  # the image embeddings are precomputed
        buffer = BufferPlan.without_pixels(local_batch, workers)
        decodes_per_image = 0.0
    return HostPlan({"pixels": buffer.image_count * image_bytes} | parts, buffer, decodes_per_image)
