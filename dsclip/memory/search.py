"""The fastest chunking that fits a budget."""

import bisect
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator

from dsclip.engine.json.settings import Settings
from dsclip.memory.estimate import Estimator
from dsclip.step.modes import BACKWARD_PASS
from dsclip.step.passes.chunks import Chunking
from dsclip.step.workload import Workload

# A 24 GB GPU in 16 bits, roughly. These rank the candidates, and give the hours where nothing is measured.
FLOPS, CHUNK_SECONDS = 60e12, 0.008
DEVICE_BYTES_PER_SECOND, LINK_BYTES_PER_SECOND, HOST_UPDATES_PER_SECOND = 900e9, 10e9, 0.25e9
FP32_SLOWDOWN = 3
TYPICAL_CAPTION_TOKENS = 18
OFFLOAD_PENALTY = 1.05
"""Offload takes host memory and cores from the loader, so it has to gain more than this."""
CHECKPOINTING_STEPS = 12
MAX_CHUNK = 4096


def default_chunking(settings: Settings, micro: int, workload: Workload) -> Chunking:
    """Without a budget: the JSON's micro batch, and only the graph that costs nothing to keep."""
    checkpointed, kept = float(settings.checkpointing), (1, 0) if "image" in workload.trained_sides else (0, 1)
    return Chunking(micro, micro * workload.context_length, *kept, checkpointed, checkpointed)


def _largest(limit: int, fits: Callable[[int], bool]) -> int:
    """The largest count up to `limit` that fits, or 0."""
    return bisect.bisect_left(range(1, limit + 1), True, key=lambda count: not fits(count))


def _seconds_per_parameter(settings: Settings) -> float:
    """What each chunk costs for a parameter of its tower: adding up its gradient, and sending things."""
    crossings = 0.0
    if settings.stage >= 2:  # every chunk's gradients travel
        crossings += 2 * settings.offload_optimizer  # to the host and back
        crossings += settings.world > 1
    if settings.stage == 3:
        crossings += 0.2  # stands for the time in its hooks
        gathers_weights = settings.world > 1 or settings.offload_weights
        crossings += 2 * gathers_weights  # for the forward and for the backward pass
    return 12 / DEVICE_BYTES_PER_SECOND + 4 * crossings / LINK_BYTES_PER_SECOND


def seconds_per_operation(settings: Settings) -> float:
    """On the notional GPU."""
    return (FP32_SLOWDOWN if settings.precision == "fp32" else 1) / FLOPS


def _chunk_counts(estimator: Estimator, settings: Settings, chunking: Chunking) -> dict[str, int]:
    tokens = settings.local_batch * min(TYPICAL_CAPTION_TOKENS, estimator.model.context_length)
    return {"image": settings.local_batch // chunking.image_chunk, "text": math.ceil(tokens / chunking.text_tokens)}


def overhead_seconds(estimator: Estimator, settings: Settings, chunking: Chunking) -> float:
    """What a step takes on the notional GPU beside its products: starting chunks, moving gradients, and offload."""
    sizes = estimator.workload.parameters
    seconds = sizes.trained / settings.world / HOST_UPDATES_PER_SECOND if settings.offload_optimizer else 0.0
    for side, chunks in _chunk_counts(estimator, settings, chunking).items():
        seconds += chunks * (CHUNK_SECONDS + sizes.trained_by_side[side] * _seconds_per_parameter(settings))
    return seconds


def relative_time(estimator: Estimator, settings: Settings, chunking: Chunking) -> float:
    """The part of a step's seconds on the notional GPU that differs between candidates, to rank them by."""
    untrimmed = {"image": 1.0, "text": min(1, TYPICAL_CAPTION_TOKENS / estimator.model.context_length)}
    seconds = overhead_seconds(estimator, settings, chunking)
    for side, chunks in _chunk_counts(estimator, settings, chunking).items():
        if side in estimator.workload.stored_sides:
            continue
        replayed = max(0, 1 - chunking.kept_chunks(side) / chunks) * (side in estimator.mode.cached_sides)
        recomputed = estimator.checkpointed_fraction(side, chunking.checkpointing(side))
        forward_passes = 1 + BACKWARD_PASS + replayed + recomputed
        forward_flops = untrimmed[side] * settings.local_batch * estimator.footprint(side, settings).flops_per_row
        seconds += forward_passes * forward_flops / FLOPS
    return seconds * (OFFLOAD_PENALTY if settings.offload_optimizer else 1)


def candidates(estimator: Estimator, settings: Settings) -> Iterator[Chunking]:
    """Every chunking that these settings allow, before any graph but the free one is kept."""
    local_batch = settings.local_batch
    divisors = [size for size in range(1, min(local_batch, MAX_CHUNK) + 1) if local_batch % size == 0]
    steps = range(CHECKPOINTING_STEPS + 1) if settings.checkpointing else [0]
    for micro in [settings.micro] if settings.micro else divisors:
        chunking = default_chunking(settings, micro, estimator.workload)
        for fraction in (step / CHECKPOINTING_STEPS for step in steps):
            yield dataclasses.replace(chunking, image_checkpointing=fraction, text_checkpointing=fraction)


def _captions_per_chunk(estimator: Estimator, settings: Settings, chunking: Chunking) -> int:
    """As many as take no more memory than a chunk of images, since those add nothing to the peak."""
    if "image" not in estimator.workload.trained_sides:
        return chunking.image_chunk
    room = estimator.chunk_bytes("image", chunking, settings).graph
    rows = _largest(settings.local_batch, lambda n: estimator.chunk_bytes("text", chunking, settings, n).graph <= room)
    return max(rows, chunking.image_chunk)


def _spend(estimator: Estimator, settings: Settings, chunking: Chunking, budget: int) -> Chunking | None:
    """Size the text chunks, and keep as many graphs as fit: images first, which cost more to replay."""
    local_batch, context = settings.local_batch, estimator.model.context_length

    def fits(candidate: Chunking) -> bool:
        return estimator.estimate(settings, candidate).peak <= budget

    def grown(base: Chunking, name: str, limit: int, unit: int = 1) -> Chunking | None:
        def having(count: int) -> Chunking:
            return dataclasses.replace(base, **{name: count * unit})

        count = _largest(limit, lambda count: fits(having(count)))
        return having(count) if count else None

    if estimator.mode.pairs_chunks:
        return chunking if fits(chunking) else None
    best = grown(chunking, "text_tokens", _captions_per_chunk(estimator, settings, chunking), context)
    if best:
        # Short captions may be cut into more chunks than full ones.
        text_chunks = math.ceil(local_batch * context / best.text_tokens) + 4
        limits = {"image": local_batch // best.image_chunk, "text": text_chunks}
        for side in estimator.workload.trained_sides:
            if side in estimator.mode.cached_sides:
                best = grown(best, f"kept_{side}_chunks", limits[side]) or best
    return best


def _keeps_every_graph(estimator: Estimator, settings: Settings, chunking: Chunking) -> bool:
    counts = _chunk_counts(estimator, settings, chunking)
    replayed = set(estimator.workload.trained_sides) & set(estimator.mode.cached_sides)
    return all(chunking.kept_chunks(side) >= counts[side] for side in replayed)


def ranked_chunkings(estimator: Estimator, settings: Settings, budget: int) -> list[Chunking]:
    """For each size of image chunk that fits, its fastest chunking. The fastest of all comes first."""
    fitting: list[Chunking] = []
    for _, of_one_size in itertools.groupby(candidates(estimator, settings), lambda start: start.image_chunk):
        for start in of_one_size:
            if chunking := _spend(estimator, settings, start, budget):
                fitting.append(chunking)
                if _keeps_every_graph(estimator, settings, chunking):
                    break  # more checkpointing would free memory that nothing needs, and takes seconds to trace
    by_size: dict[int, Chunking] = {}
    for chunking in sorted(fitting, key=lambda chunking: relative_time(estimator, settings, chunking)):
        by_size.setdefault(chunking.image_chunk, chunking)
    return list(by_size.values())


def leanest_chunking(estimator: Estimator, settings: Settings) -> Chunking:
    """The chunking with the lowest peak that these settings allow."""
    return min(candidates(estimator, settings), key=lambda chunking: estimator.estimate(settings, chunking).peak)


def least_memory(estimator: Estimator, settings: Settings) -> int:
    """The smallest budget that these settings fit."""
    return estimator.estimate(settings, leanest_chunking(estimator, settings)).peak
