"""The fastest DeepSpeed JSON for a GPU: its ZeRO stage, offload and checkpointing."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from dsclip.engine.settings import AUTO, BATCH, MICRO, Settings, resolve
from dsclip.errors import UserError
from dsclip.planner.estimate import Estimate, Estimator
from dsclip.planner.search import fastest_chunking, least_memory, relative_time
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

    def ds_config(self) -> dict[str, Any]:
        written = self.settings.written | {MICRO: self.chunking.image_chunk}
        if not self.chunking.image_checkpointing:
            written.pop("activation_checkpointing", None)
        return written


def layouts(estimator: Estimator, batch: int, ranks: int, precision: str) -> Iterator[Settings]:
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
    workers = estimator.config.data.workers
    workers = ASSUMED_WORKERS if workers is None else workers
    parts = host_memory(
        estimator.states(settings), estimator.sizes, settings.local_batch, estimator.model.image_size, workers
    )
    return {name: size * settings.world // nodes for name, size in parts.items() if size}


def fastest_plan(
    estimator: Estimator, choices: list[Settings], memory: int, host_limit: int | None = None, nodes: int = 1
) -> Plan:
    plans, hosts = [], [node_memory(estimator, settings, nodes) for settings in choices]
    for settings, host in zip(choices, hosts, strict=True):
        if chunking := fastest_chunking(estimator, settings, memory):
            plans.append(Plan(settings, chunking, estimator.estimate(settings, chunking), host))
    allowed = [plan for plan in plans if host_limit is None or sum(plan.host.values()) <= host_limit]
    if allowed:
        return min(allowed, key=lambda plan: relative_time(estimator, plan.settings, plan.chunking))
    if plans:
        least = min(sum(plan.host.values()) for plan in plans)
        raise UserError(
            f"What fits the GPU needs {format_size(least)} of host memory, above --host_memory.\n"
            "That much would do, as would more nodes or a smaller batch."
        )
    least, settings, host = min(
        ((least_memory(estimator, s), s, h) for s, h in zip(choices, hosts, strict=True)), key=lambda entry: entry[0]
    )
    raise UserError(
        f"Nothing fits in {format_size(memory)}. A GPU of {format_size(least)} would do, with {settings.describe()} "
        f"and {format_size(sum(host.values()))} on the host.\n"
        "So might more --ranks, or a smaller model, batch or queue."
    )
