"""The JSON's three batch sizes: global batch = micro batch x accumulation steps x ranks."""

import json
from typing import Any

import torch

from dsclip.engine.json.file import AUTO, lookup
from dsclip.errors import UserError, require
from dsclip.utils.console import notice

BATCH_KEY = "train_batch_size"
MICRO_BATCH_KEY = "train_micro_batch_size_per_gpu"
ACCUMULATION_KEY = "gradient_accumulation_steps"
DEFAULT_BATCH = {"cuda": 32768, "cpu": 64}


def _read_size(user_json: dict[str, Any], key: str) -> int | None:
    """Returns the positive integer under this key, or None if it is missing or "auto". Raises for anything else."""
    size = lookup(user_json, key)
    is_valid = size is None or (type(size) is int and size > 0)
    require(is_valid, f'"{key}" is {json.dumps(size)}, and must be a count, such as 64, or "auto".')
    return size


def _stated_batch(user_json: dict[str, Any], world: int) -> int | None:
    """Returns the global batch if the JSON gives it or all its factors, and otherwise None."""
    micro_batch, accumulation = _read_size(user_json, MICRO_BATCH_KEY), _read_size(user_json, ACCUMULATION_KEY)
    product = micro_batch * accumulation * world if micro_batch and accumulation else None
    return _read_size(user_json, BATCH_KEY) or product


def leaves_batch_open(user_json: dict[str, Any]) -> bool:
    """Returns whether the JSON gives neither a global batch nor a micro batch, so that dsclip may choose the batch."""
    return _stated_batch(user_json, world=1) is None and _read_size(user_json, MICRO_BATCH_KEY) is None


def with_batch(user_json: dict[str, Any], world: int, batch: int) -> dict[str, Any]:
    """Returns a copy of the JSON whose sizes agree with --step.batch. A notice names each value that is overruled."""
    nearest_batch = max(1, batch // world) * world
    require(batch % world == 0, f"A batch of {batch:,} does not divide among {world} ranks; {nearest_batch:,} would.")
    local_batch = batch // world
    json_batch = _stated_batch(user_json, world)
    micro_batch, accumulation = _read_size(user_json, MICRO_BATCH_KEY), _read_size(user_json, ACCUMULATION_KEY)
    changes: dict[str, Any] = {}

    if json_batch not in (None, batch):
        notice(f"--step.batch {batch:,} overrules the DeepSpeed JSON's batch of {json_batch:,}.")
        changes[BATCH_KEY] = batch
        if accumulation and not micro_batch:
            # The JSON implied a micro batch, and that is what its author knew to fit in memory.
            micro_batch = changes[MICRO_BATCH_KEY] = max(1, json_batch // (accumulation * world))
    if micro_batch and local_batch % micro_batch:
        divisor = max(size for size in range(1, min(micro_batch, local_batch) + 1) if local_batch % size == 0)
        notice(
            f"The JSON's micro batch of {micro_batch:,} does not divide the local batch of {local_batch:,}, so it is "
            f"{divisor:,}. That changes the result only with BatchNorm or --step.cache false."
        )
        micro_batch = changes[MICRO_BATCH_KEY] = divisor
    if accumulation and not micro_batch and local_batch % accumulation:
        notice(f"{accumulation:,} accumulation steps do not divide the local batch of {local_batch:,}, so they follow.")
        changes[ACCUMULATION_KEY] = AUTO
    if accumulation and micro_batch and micro_batch * accumulation != local_batch:
        changes[ACCUMULATION_KEY] = AUTO
    if changes:
        changes[BATCH_KEY] = batch
    return user_json | changes


def batch_sizes(
    user_json: dict[str, Any], world: int, device: torch.device, requested_batch: int | None
) -> tuple[int, int | None]:
    """Returns the global batch and the micro batch.

    The micro batch is None if the JSON leaves it open. dsclip then chooses one that fits in memory.
    `requested_batch` is used if the JSON does not determine the batch. Raises a `UserError` if the sizes disagree.
    """
    micro_batch, accumulation = _read_size(user_json, MICRO_BATCH_KEY), _read_size(user_json, ACCUMULATION_KEY)
    batch = _stated_batch(user_json, world) or requested_batch
    if batch is None and micro_batch:
        batch = micro_batch * world
    if batch is None:
        batch = DEFAULT_BATCH[device.type] // world * world  # rounded down to divide among the ranks
        notice(f'The JSON leaves the batch open, so it is {batch:,}. Set "{BATCH_KEY}" or --step.batch.')

    known_product = (micro_batch or 1) * (accumulation or 1) * world
    if micro_batch and accumulation:
        nearest_valid_batch = known_product
    else:  # the size that is left open can be any whole number, so any multiple is valid
        nearest_valid_batch = known_product * max(1, round(batch / known_product))
    if batch != nearest_valid_batch:
        raise UserError(
            f'The batch sizes do not multiply out: "{BATCH_KEY}" is {batch}, and must equal\n'
            f'"{MICRO_BATCH_KEY}" ({micro_batch or AUTO}) x "{ACCUMULATION_KEY}" ({accumulation or AUTO}) '
            f"x ranks ({world}).\n"
            f'Set "{BATCH_KEY}" to {nearest_valid_batch}, or change one of the others.'
        )
    if accumulation and not micro_batch:
        micro_batch = batch // known_product
    return batch, micro_batch
