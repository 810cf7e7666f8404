"""The fastest DeepSpeed JSON for a GPU: its ZeRO stage, offload and checkpointing."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from dsclip.config import TrainConfig
from dsclip.engine.json.batch_sizes import BATCH, MICRO
from dsclip.engine.json.file import AUTO
from dsclip.engine.json.settings import Settings, resolve
from dsclip.errors import UserError
from dsclip.memory.estimate import Estimate, Estimator, Parts
from dsclip.memory.host import HostPlan, plan_host
from dsclip.memory.search import leanest_chunking, least_memory, ranked_chunkings, relative_time
from dsclip.step.passes.chunks import Chunking
from dsclip.utils.units import format_size

ASSUMED_WORKERS = 8
DECODES_PER_SECOND = 700
"""By one worker, from shards of 256 px. It ranks the plans, and gives the cores where nothing is measured."""


@dataclass(frozen=True)
class Plan:
    settings: Settings
    chunking: Chunking
    device: Estimate
    loading: HostPlan
    ranks_on_node: int

    @property
    def host(self) -> Parts:
        """For one node."""
        return {name: size * self.ranks_on_node for name, size in self.loading.parts.items() if size}

    @property
    def host_bytes(self) -> int:
        return sum(self.host.values())

    def ds_config(self) -> dict[str, Any]:
        """The DeepSpeed JSON that runs this plan."""
        written = self.settings.written | {BATCH: self.settings.batch, MICRO: self.chunking.image_chunk}
        if not self.chunking.image_checkpointing:
            written.pop("activation_checkpointing", None)
        return written


def assumed_workers(config: TrainConfig) -> int:
    """A rank's loader workers, on a machine that may not be this one."""
    return ASSUMED_WORKERS if config.data.workers is None else config.data.workers


def layouts(device: torch.device, batch: int, ranks: int, precision: str) -> Iterator[Settings]:
    """The ZeRO stages and offloads worth trying, from the most memory to the least."""
    offload = {"device": "cpu", "pin_memory": True}
    base: dict[str, Any] = {BATCH: batch, MICRO: AUTO, "gradient_clipping": 1.0, "activation_checkpointing": {}}
    if precision != "fp32":
        base |= {precision: {"enabled": True}, "data_types": {"grad_accum_dtype": "fp32"}}
    lean = {"stage": 3, "stage3_max_live_parameters": 10**8, "stage3_max_reuse_distance": 0}
    for zero in (
        {"stage": 1},
        {"stage": 2},
        lean,
        {"stage": 1, "offload_optimizer": offload},
        lean | {"offload_optimizer": offload},
        lean | {"offload_optimizer": offload, "offload_param": offload},
    ):
        yield resolve(base | {"zero_optimization": zero}, ranks, device)


def ranked_plans(
    estimator: Estimator, choices: list[Settings], memory: int, host_limit: int | None = None, nodes: int = 1
) -> list[Plan]:
    """The plans that fit, the fastest first. If none does, the error says what would."""
    config = estimator.config
    workers = assumed_workers(config)

    def plan(settings: Settings, chunking: Chunking) -> Plan:
        ranks, held = settings.world // nodes, estimator.states(settings).host
        budget = host_limit / ranks if host_limit else math.inf
        loading = plan_host(config, estimator.workload, settings, held, chunking.image_chunk, workers, budget)
        return Plan(settings, chunking, estimator.estimate(settings, chunking), loading, ranks)

    def seconds(plan: Plan) -> tuple[float, float]:
        computing = relative_time(estimator, plan.settings, plan.chunking)
        decodes = plan.settings.local_batch * plan.loading.decodes_per_image
        return max(computing, decodes / DECODES_PER_SECOND / max(1, workers)), computing

    plans = [plan(settings, each) for settings in choices for each in ranked_chunkings(estimator, settings, memory)]
    allowed = [plan for plan in plans if host_limit is None or plan.host_bytes <= host_limit]
    if allowed:
        return sorted(allowed, key=seconds)
    if plans:
        least_host = min(plan.host_bytes for plan in plans)
        raise UserError(
            f"What fits the GPU needs {format_size(least_host)} of host memory, above --host_memory.\n"
            "That much would do, as might more nodes or fewer --data.workers."
        )
    leanest = min(choices, key=lambda settings: least_memory(estimator, settings))
    least = plan(leanest, leanest_chunking(estimator, leanest))
    device_bytes, host_bytes = least.device.peak, least.host_bytes
    raise UserError(
        f"Nothing fits in {format_size(memory)}. A GPU of {format_size(device_bytes)} would do, "
        f"with {leanest.describe()} and {format_size(host_bytes)} on the host.\n"
        "So might more --ranks, or a smaller model, batch or queue."
    )
