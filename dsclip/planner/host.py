"""A rank's memory on the host, and how many images fit in what is left of a budget."""

import math
from dataclasses import dataclass

from dsclip.config import TrainConfig
from dsclip.data.room import MIN_STREAMED, Room
from dsclip.engine.settings import Settings
from dsclip.evaluate.embedding import LOADED_AT_ONCE
from dsclip.models.model import Model
from dsclip.planner.estimate import TOKEN_BYTES, Parts
from dsclip.planner.states import FP32
from dsclip.step.modes import choose_mode
from dsclip.step.staging import STAGED_CHUNKS

PROCESS_BYTES = 3 * 2**29
"""Python, torch and their libraries."""
WORKER_BYTES = 2**27
PAIR_BYTES = 1024
"""A caption as text and a sample's ids, for this batch and the next."""
TOKEN_COPIES = 3
"""This batch's tokens, the pieces that they came in, and the next batch's pieces."""
UNSPENT = 0.1
"""The fraction of a budget that pixels leave free, since the other parts are estimates."""


@dataclass(frozen=True)
class HostPlan:
    parts: Parts
    room: Room
    decodes_per_image: float

    @property
    def total(self) -> int:
        return sum(self.parts.values())

    def describe_loading(self) -> str:
        """What the loader does beyond decoding each image once, if anything."""
        if self.decodes_per_image <= 1:
            return ""
        return (
            f"{self.room.kept_fraction:.0%} of a batch's images wait on the host and the rest are decoded again, "
            f"which is about {self.decodes_per_image:.1f} times the loader's work"
        )


def _image_passes(config: TrainConfig, model: Model) -> int:
    """How often a step asks for each image."""
    if not model.trained_parameters("image"):
        return 1
    mode = choose_mode(config, model)
    return mode.forward_passes("image") + mode.key_passes("image", config.queue)


def plan_host(
    config: TrainConfig,
    model: Model,
    settings: Settings,
    held: Parts,
    image_chunk: int,
    workers: int,
    budget: float,
    needs_pixels: bool = True,
) -> HostPlan:
    """One rank's plan. `held` is what the engine keeps on the host. The least that works may exceed the budget."""
    image_bytes, rows = math.prod(model.image_size) * 3, settings.local_batch
    captions = rows * (1 + config.data.negatives_per_pair)
    sweeps = bool(config.data.val or config.data.val_fraction) + bool(config.eval.zero_shot)
    parts = held | {
        "captions": captions * (PAIR_BYTES + TOKEN_COPIES * TOKEN_BYTES * model.context_length),
        # torch rounds a pinned block up to a power of two.
        "chunks on their way": STAGED_CHUNKS << (image_chunk * image_bytes - 1).bit_length(),
        # Forked workers keep its pages, and saving needs as much again after they are gone.
        "model as loaded": FP32 * sum(parameter.numel() for parameter in model.parameters().values()),
        "process and workers": PROCESS_BYTES + workers * WORKER_BYTES,
        "evaluation": sweeps * (3 * LOADED_AT_ONCE * image_bytes + workers * WORKER_BYTES),
    }
    images = ((1 - UNSPENT) * budget - sum(parts.values())) / image_bytes
    passes = _image_passes(config, model)
    if choose_mode(config, model).cached_sides == ("text",) and not config.host_memory:
        images = min(images, 3 * MIN_STREAMED)  # in the one-pass step, a large batch need not wait
    room = Room.within(images, rows, workers) if needs_pixels else Room.without_pixels(rows, workers)
    decodes = room.decodes_per_image(passes) if needs_pixels else 0.0
    return HostPlan({"pixels": room.images * image_bytes} | parts, room, decodes)
