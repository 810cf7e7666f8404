"""A rough model of a step's time on a reference GPU: a typical card of 24 GB, computing in 16 bits.

It ranks the candidate settings and chunk sizes for a run, and gives the run's hours where nothing is measured.
A *side* is one tower. A *replayed* chunk runs forward a second time, because its graph was not kept.
"""

import math

from dsclip.engine.json.settings import Settings
from dsclip.memory.estimate import Estimator
from dsclip.step.modes import BACKWARD_COST
from dsclip.step.passes.chunks import Chunking

FLOPS_PER_SECOND = 60e12
"""Floating-point operations a second."""
FP32_SLOWDOWN = 3
CHUNK_SECONDS = 0.008
"""The fixed cost of starting a chunk."""
DEVICE_BYTES_PER_SECOND = 900e9
LINK_BYTES_PER_SECOND = 10e9
"""The bandwidth to the host, or to another rank."""
HOST_UPDATES_PER_SECOND = 0.25e9
"""How many weights an offloaded optimizer updates in a second."""
TYPICAL_CAPTION_TOKENS = 18
OFFLOAD_PENALTY = 1.05
"""Offload takes host memory and cores from the loader, so it has to gain more than this factor."""
_ACCUMULATION_BYTES = 12
"""The memory traffic of adding one value to an fp32 sum: two reads and a write."""
_TRANSFER_BYTES = 4
"""What one transfer sends for each parameter."""
_STAGE_3_HOOK_COST = 0.2
"""The time in ZeRO 3's hooks, counted as this fraction of a transfer."""


def _seconds_per_parameter(settings: Settings) -> float:
    """Returns the time that each chunk spends on one parameter: adding up its gradient, and any transfers."""
    transfers = 0.0
    if settings.stage >= 2:  # every chunk's gradients travel
        if settings.offload_optimizer:
            transfers += 2  # to the host and back
        if settings.world > 1:
            transfers += 1  # to the other ranks
    if settings.stage == 3:
        transfers += _STAGE_3_HOOK_COST
        gathers_weights = settings.world > 1 or settings.offload_weights
        if gathers_weights:
            transfers += 2  # for the forward and for the backward pass
    accumulation_seconds = _ACCUMULATION_BYTES / DEVICE_BYTES_PER_SECOND
    return accumulation_seconds + _TRANSFER_BYTES * transfers / LINK_BYTES_PER_SECOND


def seconds_per_operation(settings: Settings) -> float:
    """Returns the time of one floating-point operation in the settings' precision."""
    return (FP32_SLOWDOWN if settings.precision == "fp32" else 1) / FLOPS_PER_SECOND


def chunk_counts(estimator: Estimator, settings: Settings, chunking: Chunking) -> dict[str, int]:
    """Returns how many chunks each tower runs in a step, with captions of typical length."""
    token_count = settings.local_batch * min(TYPICAL_CAPTION_TOKENS, estimator.model.context_length)
    return {
        "image": settings.local_batch // chunking.image_chunk,
        "text": math.ceil(token_count / chunking.text_tokens),
    }


def overhead_seconds(estimator: Estimator, settings: Settings, chunking: Chunking) -> float:
    """Returns a step's time apart from its matrix products: starting chunks, moving gradients, and offload."""
    parameter_counts = estimator.workload.parameters
    seconds = parameter_counts.trained / settings.world / HOST_UPDATES_PER_SECOND if settings.offload_optimizer else 0.0
    for side, chunk_count in chunk_counts(estimator, settings, chunking).items():
        gradient_seconds = parameter_counts.trained_by_side[side] * _seconds_per_parameter(settings)
        seconds += chunk_count * (CHUNK_SECONDS + gradient_seconds)
    return seconds


def ranking_seconds(estimator: Estimator, settings: Settings, chunking: Chunking) -> float:
    """Returns the part of a step's seconds that differs between candidates, by which they are ranked."""
    # Captions are trimmed of their padding, so a typical one costs only a fraction of the full context.
    length_fraction = {"image": 1.0, "text": min(1, TYPICAL_CAPTION_TOKENS / estimator.model.context_length)}
    seconds = overhead_seconds(estimator, settings, chunking)
    for side, chunk_count in chunk_counts(estimator, settings, chunking).items():
        if side in estimator.workload.precomputed_sides:
            continue
        is_replayed = side in estimator.mode.replayed_sides
        replayed_fraction = max(0, 1 - chunking.kept_chunks(side) / chunk_count) if is_replayed else 0
        recomputed_fraction = estimator.checkpointed_fraction(side, chunking.checkpointing(side))
        forward_passes = 1 + BACKWARD_COST + replayed_fraction + recomputed_fraction
        flops_per_row = estimator.footprint(side, settings).flops_per_row
        forward_flops = length_fraction[side] * settings.local_batch * flops_per_row
        seconds += forward_passes * forward_flops / FLOPS_PER_SECOND
    return seconds * (OFFLOAD_PENALTY if settings.offload_optimizer else 1)
