"""Searches for the fastest chunking that fits a memory budget.

A `Chunking` says how many images and tokens go through a tower (a *side*) at once. A chunk whose graph is *kept*
after the first pass need not be *replayed*, that is, run forward again for its backward pass.
"""

import bisect
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator

from dsclip.engine.json.settings import Settings
from dsclip.memory.estimate import Estimator
from dsclip.memory.speed_model import chunk_counts, ranking_seconds
from dsclip.step.passes.chunks import Chunking
from dsclip.step.workload import Workload

CHECKPOINTING_STEPS = 12
"""The search tries checkpointed fractions in steps of one over this."""
MAX_CHUNK = 4096
EXTRA_TEXT_CHUNKS = 4
"""Short captions may be cut into a few more chunks than full ones."""


def default_chunking(settings: Settings, micro_batch: int, workload: Workload) -> Chunking:
    """Returns the chunking of a run without a memory budget: chunks of the micro batch, and one kept graph.

    That graph costs nothing to keep, since the first backward pass needs it anyway.
    """
    checkpointed_fraction = float(settings.checkpointing)
    trains_images = "image" in workload.trained_sides
    return Chunking(
        image_chunk=micro_batch,
        text_tokens=micro_batch * workload.context_length,
        kept_image_chunks=1 if trains_images else 0,
        kept_text_chunks=0 if trains_images else 1,
        image_checkpointing=checkpointed_fraction,
        text_checkpointing=checkpointed_fraction,
    )


def _largest_fitting(limit: int, fits: Callable[[int], bool]) -> int:
    """Returns the largest count from 1 to `limit` that fits, by binary search, or 0 if none does."""
    # The counts that fit come first, so the index of the first that does not is the largest that does.
    return bisect.bisect_left(range(1, limit + 1), True, key=lambda count: not fits(count))


def _base_chunkings(estimator: Estimator, settings: Settings) -> Iterator[Chunking]:
    """Yields the default chunking for each micro batch and checkpointed fraction that these settings allow."""
    local_batch = settings.local_batch
    divisors = [size for size in range(1, min(local_batch, MAX_CHUNK) + 1) if local_batch % size == 0]
    fractions = [0.0]
    if settings.checkpointing:
        fractions = [step / CHECKPOINTING_STEPS for step in range(CHECKPOINTING_STEPS + 1)]
    micro_batches = [settings.micro_batch] if settings.micro_batch else divisors
    for micro_batch in micro_batches:
        chunking = default_chunking(settings, micro_batch, estimator.workload)
        for fraction in fractions:
            yield dataclasses.replace(chunking, image_checkpointing=fraction, text_checkpointing=fraction)


def _max_captions_per_chunk(estimator: Estimator, settings: Settings, chunking: Chunking) -> int:
    """Returns how many captions take no more memory than a chunk of images, and so add nothing to the peak."""
    if "image" not in estimator.workload.trained_sides:
        return chunking.image_chunk
    image_graph_bytes = estimator.chunk_bytes("image", chunking, settings).graph_bytes

    def fits(caption_count: int) -> bool:
        return estimator.chunk_bytes("text", chunking, settings, caption_count).graph_bytes <= image_graph_bytes

    return max(_largest_fitting(settings.local_batch, fits), chunking.image_chunk)


def _grow_to_budget(estimator: Estimator, settings: Settings, chunking: Chunking, budget_bytes: int) -> Chunking | None:
    """Returns the chunking with the largest text chunks and the most kept graphs that fit, or None if nothing fits.

    Image graphs are kept before text graphs, because images cost more to replay.
    """
    local_batch, context_length = settings.local_batch, estimator.model.context_length

    def fits(candidate: Chunking) -> bool:
        return estimator.estimate(settings, candidate).peak_bytes <= budget_bytes

    def maximise_field(base: Chunking, field_name: str, limit: int, unit: int = 1) -> Chunking | None:
        """Returns `base` with `field_name` set to the largest multiple of `unit` that fits, up to `limit` times `unit`.

        Returns None if not even one `unit` fits.
        """

        def with_units(count: int) -> Chunking:
            return dataclasses.replace(base, **{field_name: count * unit})

        count = _largest_fitting(limit, lambda count: fits(with_units(count)))
        return with_units(count) if count else None

    if estimator.mode.contrasts_within_chunks:  # text chunks must match the image chunks, and no graph is kept
        return chunking if fits(chunking) else None
    max_captions = _max_captions_per_chunk(estimator, settings, chunking)
    grown_chunking = maximise_field(chunking, "text_tokens", limit=max_captions, unit=context_length)
    if not grown_chunking:
        return None
    max_chunks = {
        "image": local_batch // grown_chunking.image_chunk,
        "text": math.ceil(local_batch * context_length / grown_chunking.text_tokens) + EXTRA_TEXT_CHUNKS,
    }
    for side in estimator.workload.trained_sides:
        if side in estimator.mode.replayed_sides:
            with_kept_graphs = maximise_field(grown_chunking, f"kept_{side}_chunks", limit=max_chunks[side])
            grown_chunking = with_kept_graphs or grown_chunking
    return grown_chunking


def _keeps_every_graph(estimator: Estimator, settings: Settings, chunking: Chunking) -> bool:
    """Returns whether no chunk has to be replayed."""
    chunk_count_by_side = chunk_counts(estimator, settings, chunking)
    replayed_sides = set(estimator.workload.trained_sides) & set(estimator.mode.replayed_sides)
    return all(chunking.kept_chunks(side) >= chunk_count_by_side[side] for side in replayed_sides)


def ranked_chunkings(estimator: Estimator, settings: Settings, budget_bytes: int) -> list[Chunking]:
    """Returns the fastest chunking for each size of image chunk that fits the budget, the fastest first."""
    fitting_chunkings: list[Chunking] = []
    for _, bases_of_one_size in itertools.groupby(_base_chunkings(estimator, settings), lambda base: base.image_chunk):
        for base in bases_of_one_size:
            if chunking := _grow_to_budget(estimator, settings, base, budget_bytes):
                fitting_chunkings.append(chunking)
                if _keeps_every_graph(estimator, settings, chunking):
                    break  # more checkpointing would free memory that nothing needs, and takes seconds to trace
    fastest_by_size: dict[int, Chunking] = {}
    for chunking in sorted(fitting_chunkings, key=lambda chunking: ranking_seconds(estimator, settings, chunking)):
        fastest_by_size.setdefault(chunking.image_chunk, chunking)
    return list(fastest_by_size.values())


def leanest_chunking(estimator: Estimator, settings: Settings) -> Chunking:
    """Returns the chunking with the lowest peak memory that these settings allow."""
    candidates = _base_chunkings(estimator, settings)
    return min(candidates, key=lambda chunking: estimator.estimate(settings, chunking).peak_bytes)


def min_budget_bytes(estimator: Estimator, settings: Settings) -> int:
    """Returns the smallest budget, in bytes, that these settings fit in."""
    return estimator.estimate(settings, leanest_chunking(estimator, settings)).peak_bytes
