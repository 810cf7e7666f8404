"""The fastest DeepSpeed JSON for a GPU: its ZeRO stage, offload and checkpointing."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from dsclip.engine.settings import AUTO, BATCH, MICRO, Settings, resolve
from dsclip.errors import UserError
from dsclip.planner.estimate import Estimate, Estimator
from dsclip.planner.search import least_memory, ranked_chunkings, relative_time
from dsclip.planner.states import host_memory
from dsclip.step.chunks import Chunking
from dsclip.utils.console import format_size

ASSUMED_WORKERS = 8


@dataclass(frozen=True)
class Plan:
    settings: Settings
    chunking: Chunking
    device: Estimate
    host: dict[str, int]
    """For one node."""

    @property
    def host_bytes(self) -> int:
        return sum(self.host.values())

    def ds_config(self) -> dict[str, Any]:
        """The DeepSpeed JSON that runs this plan."""
        written = self.settings.written | {MICRO: self.chunking.image_chunk}
        if not self.chunking.image_checkpointing:
            written.pop("activation_checkpointing", None)
        return written


def layouts(estimator: Estimator, batch: int, ranks: int, precision: str) -> Iterator[Settings]:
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
        yield resolve(base | {"zero_optimization": zero}, ranks, estimator.device)


def node_memory(estimator: Estimator, settings: Settings, nodes: int) -> dict[str, int]:
    """The host memory of all the ranks on one node, by what it is for."""
    workers = estimator.config.data.workers
    workers = ASSUMED_WORKERS if workers is None else workers
    parts = host_memory(
        estimator.states(settings), estimator.sizes, settings.local_batch, estimator.model.image_size, workers
    )
    return {name: size * settings.world // nodes for name, size in parts.items() if size}


def ranked_plans(
    estimator: Estimator, choices: list[Settings], memory: int, host_limit: int | None = None, nodes: int = 1
) -> list[Plan]:
    """The plans that fit, the fastest first. If none does, the error says what would."""
    plans = [
        Plan(settings, chunking, estimator.estimate(settings, chunking), node_memory(estimator, settings, nodes))
        for settings in choices
        for chunking in ranked_chunkings(estimator, settings, memory)
    ]
    allowed = [plan for plan in plans if host_limit is None or plan.host_bytes <= host_limit]
    if allowed:
        return sorted(allowed, key=lambda plan: relative_time(estimator, plan.settings, plan.chunking))
    if plans:
        least_host = min(plan.host_bytes for plan in plans)
        raise UserError(
            f"What fits the GPU needs {format_size(least_host)} of host memory, above --host_memory.\n"
            "That much would do, as would more nodes or a smaller batch."
        )
    leanest = min(choices, key=lambda settings: least_memory(estimator, settings))
    device_bytes, host_bytes = least_memory(estimator, leanest), sum(node_memory(estimator, leanest, nodes).values())
    raise UserError(
        f"Nothing fits in {format_size(memory)}. A GPU of {format_size(device_bytes)} would do, "
        f"with {leanest.describe()} and {format_size(host_bytes)} on the host.\n"
        "So might more --ranks, or a smaller model, batch or queue."
    )
