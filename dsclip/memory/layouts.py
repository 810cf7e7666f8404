"""Finds the fastest DeepSpeed JSON for a GPU. A *layout* is a ZeRO stage with a choice of what is offloaded."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from dsclip.config import TrainConfig
from dsclip.engine.json.batch_sizes import BATCH_KEY, MICRO_BATCH_KEY
from dsclip.engine.json.file import AUTO
from dsclip.engine.json.settings import Settings, resolve_settings
from dsclip.errors import UserError
from dsclip.memory.estimate import BytesByPart, Estimate, Estimator
from dsclip.memory.host import HostPlan, plan_host
from dsclip.memory.search import leanest_chunking, min_budget_bytes, ranked_chunkings
from dsclip.memory.speed_model import ranking_seconds
from dsclip.step.passes.chunks import Chunking
from dsclip.utils.units import format_size

ASSUMED_WORKERS = 8
DECODES_PER_SECOND = 700
"""The images of 256 px that one worker decodes in a second. It is assumed wherever the loader is not timed."""


@dataclass(frozen=True)
class Plan:
    """One way to run: DeepSpeed's settings and a chunking, with the memory that they take on the device and host."""

    settings: Settings
    chunking: Chunking
    device_memory: Estimate
    host_plan: HostPlan
    ranks_on_node: int

    @property
    def host_parts(self) -> BytesByPart:
        """The host memory of all ranks on one node, by part."""
        return {name: size * self.ranks_on_node for name, size in self.host_plan.parts.items() if size}

    @property
    def host_bytes(self) -> int:
        return sum(self.host_parts.values())

    def ds_config(self) -> dict[str, Any]:
        """Returns the DeepSpeed JSON that runs this plan."""
        ds_json = self.settings.user_json | {BATCH_KEY: self.settings.batch, MICRO_BATCH_KEY: self.chunking.image_chunk}
        if not self.chunking.image_checkpointing:
            ds_json.pop("activation_checkpointing", None)
        return ds_json


def assumed_workers(config: TrainConfig) -> int:
    """Returns --data.workers, or else a typical number, since the plan may be for another machine."""
    return ASSUMED_WORKERS if config.data.workers is None else config.data.workers


def layouts(device: torch.device, batch: int, ranks: int, precision: str) -> Iterator[Settings]:
    """Yields the settings of each layout worth trying, from the most memory to the least."""
    to_cpu = {"device": "cpu", "pin_memory": True}
    base_json: dict[str, Any] = {
        BATCH_KEY: batch,
        MICRO_BATCH_KEY: AUTO,
        "gradient_clipping": 1.0,
        "activation_checkpointing": {},
    }
    if precision != "fp32":
        base_json |= {precision: {"enabled": True}, "data_types": {"grad_accum_dtype": "fp32"}}
    # Few weights stay gathered at once, and none is kept for its next use.
    lean_stage_3 = {"stage": 3, "stage3_max_live_parameters": 10**8, "stage3_max_reuse_distance": 0}
    for zero_block in (
        {"stage": 1},
        {"stage": 2},
        lean_stage_3,
        {"stage": 1, "offload_optimizer": to_cpu},
        lean_stage_3 | {"offload_optimizer": to_cpu},
        lean_stage_3 | {"offload_optimizer": to_cpu, "offload_param": to_cpu},
    ):
        yield resolve_settings(base_json | {"zero_optimization": zero_block}, ranks, device)


def ranked_plans(
    estimator: Estimator,
    candidate_settings: list[Settings],
    device_limit_bytes: int,
    host_limit_bytes: int | None = None,
    nodes: int = 1,
) -> list[Plan]:
    """Returns the plans that fit, the fastest first. If none does, raises a `UserError` that says what would.

    `device_limit_bytes` applies to each GPU, and `host_limit_bytes`, if given, to each node.
    """
    config, workload = estimator.config, estimator.workload
    workers = assumed_workers(config)

    def make_plan(settings: Settings, chunking: Chunking) -> Plan:
        ranks, engine_parts = settings.world // nodes, estimator.zero_memory(settings).host_bytes
        budget_bytes = host_limit_bytes / ranks if host_limit_bytes else math.inf
        host_plan = plan_host(config, workload, settings, engine_parts, chunking.image_chunk, workers, budget_bytes)
        return Plan(settings, chunking, estimator.estimate(settings, chunking), host_plan, ranks)

    def ranking_key(plan: Plan) -> tuple[float, float]:
        """Returns the step's time, whether the model or the loader limits it, and the model's time to break ties."""
        compute_seconds = ranking_seconds(estimator, plan.settings, plan.chunking)
        decodes_per_step = plan.settings.local_batch * plan.host_plan.decodes_per_image
        loading_seconds = decodes_per_step / DECODES_PER_SECOND / max(1, workers)
        return max(compute_seconds, loading_seconds), compute_seconds

    plans = [
        make_plan(settings, chunking)
        for settings in candidate_settings
        for chunking in ranked_chunkings(estimator, settings, device_limit_bytes)
    ]
    max_host_bytes = math.inf if host_limit_bytes is None else host_limit_bytes
    plans_within_host_limit = [plan for plan in plans if plan.host_bytes <= max_host_bytes]
    if plans_within_host_limit:
        return sorted(plans_within_host_limit, key=ranking_key)
    if plans:
        least_host_bytes = min(plan.host_bytes for plan in plans)
        raise UserError(
            f"What fits the GPU needs {format_size(least_host_bytes)} of host memory, above --host_memory.\n"
            "That much would do, as might more nodes or fewer --data.workers."
        )
    leanest_settings = min(candidate_settings, key=lambda settings: min_budget_bytes(estimator, settings))
    leanest_plan = make_plan(leanest_settings, leanest_chunking(estimator, leanest_settings))
    device_bytes, host_bytes = leanest_plan.device_memory.peak_bytes, leanest_plan.host_bytes
    raise UserError(
        f"Nothing fits in {format_size(device_limit_bytes)}. A GPU of {format_size(device_bytes)} would do, "
        f"with {leanest_settings.describe()} and {format_size(host_bytes)} on the host.\n"
        "So might more --ranks, or a smaller model, batch or queue."
    )
