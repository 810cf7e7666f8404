"""The fastest chunking that fits a budget."""

import bisect
import dataclasses
import math
from collections.abc import Callable, Iterator

from dsclip.engine.settings import Settings
from dsclip.planner.estimate import Estimator
from dsclip.step.chunks import Chunking

# A 24 GB GPU, roughly. These only rank the candidates; they predict no time.
FLOPS, CHUNK_SECONDS = 60e12, 0.008
DEVICE_BYTES_PER_SECOND, LINK_BYTES_PER_SECOND, HOST_UPDATES_PER_SECOND = 900e9, 10e9, 0.25e9
TYPICAL_CAPTION_TOKENS = 18
CHECKPOINTING_STEPS = 12
MAX_CHUNK = 4096


def default_chunking(settings: Settings, micro: int, context_length: int, image_trains: bool = True) -> Chunking:
    """Without a budget: the JSON's micro batch, and only the graph that costs nothing to keep."""
    share = float(settings.checkpointing)
    return Chunking(micro, micro * context_length, int(image_trains), int(not image_trains), share, share)


def _largest(limit: int, fits: Callable[[int], bool]) -> int:
    """The largest count up to `limit` that fits, or 0."""
    return bisect.bisect_left(range(1, limit + 1), True, key=lambda count: not fits(count))


def relative_time(estimator: Estimator, settings: Settings, chunking: Chunking) -> float:
    sizes, context, share = estimator.sizes, estimator.model.context_length, settings.local_batch
    trimmed = min(1, TYPICAL_CAPTION_TOKENS / context)
    text_chunks = math.ceil(share * context * trimmed / chunking.text_tokens)
    seconds = sizes.trained / settings.world / HOST_UPDATES_PER_SECOND * settings.offload_optimizer
    for side, chunks, work, parameters in (
        ("image", share // chunking.image_chunk, 1, sizes.trained_image),
        ("text", text_chunks, trimmed, sizes.trained - sizes.trained_image),
    ):
        replayed = max(0, 1 - getattr(chunking, f"kept_{side}_chunks") / chunks)
        recomputed = estimator.checkpointed_share(side, getattr(chunking, f"{side}_checkpointing"))
        seconds += (
            (3 + replayed + recomputed) * work * share * estimator.footprint(side, settings).flops_per_row / FLOPS
        )
        # From stage 2 on, every chunk's gradients travel; at stage 3 its weights do too.
        crossings: float = (settings.stage >= 2) * (2 * settings.offload_optimizer + (settings.world > 1))
        crossings += (settings.stage == 3) * (0.2 + 2 * (settings.world > 1 or settings.offload_weights))
        traffic = 12 / DEVICE_BYTES_PER_SECOND + 4 * crossings / LINK_BYTES_PER_SECOND
        seconds += chunks * (CHUNK_SECONDS + parameters * traffic)
    return seconds


def candidates(estimator: Estimator, settings: Settings) -> Iterator[Chunking]:
    """Every chunking that these settings allow, before any graph but the free one is kept."""
    share, context = settings.local_batch, estimator.model.context_length
    micros = [settings.micro] if settings.micro else [n for n in range(1, min(share, MAX_CHUNK) + 1) if share % n == 0]
    steps = range(CHECKPOINTING_STEPS + 1) if settings.checkpointing else [0]
    for micro in micros:
        for checkpointing in (step / CHECKPOINTING_STEPS for step in steps):
            chunking = default_chunking(settings, micro, context, "image" in estimator.towers.trained_sides)
            yield dataclasses.replace(chunking, image_checkpointing=checkpointing, text_checkpointing=checkpointing)


def _spend(estimator: Estimator, settings: Settings, chunking: Chunking, budget: int) -> Chunking | None:
    """Size the text chunks, and keep as many graphs as fit: images first, which cost more to replay."""
    share, context, config = settings.local_batch, estimator.model.context_length, estimator.config

    def grown(base: Chunking, name: str, limit: int, unit: int = 1) -> Chunking | None:
        def having(count: int) -> Chunking:
            return dataclasses.replace(base, **{name: count * unit})

        count = _largest(limit, lambda count: estimator.estimate(settings, having(count)).peak <= budget)
        return having(count) if count else None

    if not (config.step.cache or config.queue.size):
        return chunking if estimator.estimate(settings, chunking).peak <= budget else None
    # A text chunk that takes no more than an image chunk adds nothing to the peak.
    room = estimator.chunk_bytes("image", chunking.image_chunk, chunking.image_checkpointing, settings)[0]
    rows = _largest(share, lambda n: estimator.chunk_bytes("text", n, chunking.text_checkpointing, settings)[0] <= room)
    rows = rows if "image" in estimator.towers.trained_sides else 0
    best = grown(chunking, "text_tokens", max(rows, chunking.image_chunk), context)
    if best and config.step.cache:
        # Short captions may be cut into more chunks than full ones.
        limits = {"image": share // best.image_chunk, "text": math.ceil(share * context / best.text_tokens) + 4}
        for side in estimator.towers.trained_sides:
            best = grown(best, f"kept_{side}_chunks", limits[side]) or best
    return best


def fastest_chunking(estimator: Estimator, settings: Settings, budget: int) -> Chunking | None:
    fitting = filter(None, (_spend(estimator, settings, start, budget) for start in candidates(estimator, settings)))
    return min(fitting, key=lambda chunking: relative_time(estimator, settings, chunking), default=None)


def least_memory(estimator: Estimator, settings: Settings) -> int:
    return min(estimator.estimate(settings, chunking).peak for chunking in candidates(estimator, settings))
