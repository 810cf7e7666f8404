"""The planner's part in a real run: "auto", --memory, and the check of the host."""

import psutil
import torch

from dsclip.config import TrainConfig
from dsclip.data.workers import worker_count
from dsclip.dist.comm import Comm
from dsclip.dist.machine import free_host_memory, ranks_on_node
from dsclip.engine.json.batch_sizes import MICRO
from dsclip.engine.json.settings import Settings
from dsclip.engine.optim.optimizers import UpdateRule
from dsclip.errors import UserError, require
from dsclip.memory.estimate import CUDA_CONTEXT_BYTES, Estimator
from dsclip.memory.host import HostPlan, plan_host
from dsclip.memory.search import default_chunking, leanest_chunking, least_memory, ranked_chunkings
from dsclip.memory.zero import states
from dsclip.models.loading.starting_model import starting_model
from dsclip.step.passes.chunks import Chunking
from dsclip.step.workload import Workload
from dsclip.utils.console import notice, say
from dsclip.utils.units import format_size, parse_size


def _estimator(config: TrainConfig, workload: Workload, rule: UpdateRule, device: torch.device) -> Estimator:
    return Estimator(config, starting_model(config, weights=False), workload, device, rule.averages())


def _host_limit(config: TrainConfig) -> tuple[int, str]:
    if config.host_memory:
        return parse_size(config.host_memory, "--host_memory"), "--host_memory gives it"
    # What the ranks have taken so far is part of what they need.
    return free_host_memory() + ranks_on_node() * psutil.Process().memory_info().rss, "the node can give it"


def plan_loading(
    config: TrainConfig,
    workload: Workload,
    settings: Settings,
    rule: UpdateRule,
    chunking: Chunking,
    device: torch.device,
) -> HostPlan:
    """How many images this rank keeps. A run that does not fit the host even without them is refused."""
    ranks, (limit, source) = ranks_on_node(), _host_limit(config)
    held = states(workload, settings, rule.averages())

    def plan_with(on_device: int) -> HostPlan:
        parts = held.host | {"weights and their step": on_device * (device.type == "cpu")}
        workers = worker_count(config.data.workers)
        return plan_host(config, workload, settings, parts, chunking.image_chunk, workers, limit / ranks)

    plan = plan_with(sum(held.resident.values()) + held.gradients.sums)
    needed = ranks * (plan.total - plan.parts["pixels"])
    if device.type == "cpu" and ranks * plan.total > limit / 2 and needed <= limit:
        # Tracing takes seconds, so the activations are counted only where they can matter.
        plan = plan_with(_estimator(config, workload, rule, device).estimate(settings, chunking).peak)
    largest = sorted(plan.parts, key=plan.parts.__getitem__, reverse=True)[:3]
    listing = ", ".join(f"{name} {format_size(ranks * plan.parts[name])}" for name in largest)
    require(
        ranks * plan.total <= limit,
        f"This run needs {format_size(ranks * plan.total)} of host memory ({listing}), "
        f"and {source} {format_size(limit)}.\nUse fewer --data.workers, less offload, smaller chunks or more nodes. "
        "If more is free than that, say how much with --host_memory.",
    )
    return plan


def free_budget(device: torch.device) -> int:
    """The memory that a run on this device can count on now."""
    if device.type == "cuda":
        # An estimate counts the context, about half of which is already out of what is free.
        return torch.cuda.mem_get_info(device)[0] + CUDA_CONTEXT_BYTES // 2
    return free_host_memory() // (2 * ranks_on_node())


def refuse_auto_if_it_matters(workload: Workload) -> None:
    """Refuse to choose the micro batch where it changes the gradient."""
    require(
        not workload.chunk_dependence,
        f"With {workload.chunk_dependence}, the micro batch changes the gradient, so dsclip will not choose it. "
        f'Give "{MICRO}" a number in a --ds_config file.',
    )


def _budget(config: TrainConfig, comm: Comm) -> tuple[int, bool]:
    """The budget of every rank, and whether it is --memory's and not merely what is free."""
    free = min(comm.exchange("budget", free_budget(comm.device)))
    if config.memory in (None, "auto"):
        return free, False
    asked = parse_size(str(config.memory), "--memory")
    if comm.device.type == "cuda" and asked > free:
        notice(f"--memory is {format_size(asked)}, and the GPU has {format_size(free)} free. Planning for that.")
        return free, False
    return asked, True


def plan_training(
    config: TrainConfig, workload: Workload, settings: Settings, rule: UpdateRule, comm: Comm
) -> Chunking:
    """The chunks that a run begins with. Every rank must call it."""
    if settings.micro and not config.memory:
        return default_chunking(settings, settings.micro, workload)
    if not settings.micro:
        refuse_auto_if_it_matters(workload)
    budget, is_users_limit = _budget(config, comm)
    estimator = _estimator(config, workload, rule, comm.device)
    if fitting := ranked_chunkings(estimator, settings, budget):
        chunking = fitting[0]
    elif comm.device.type == "cuda" and not is_users_limit:
        chunking = leanest_chunking(estimator, settings)  # the margin may be too wide, and the rehearsal will tell
    else:
        raise UserError(
            f"With this DeepSpeed JSON a step needs {format_size(least_memory(estimator, settings))}, "
            f"and the budget is {format_size(budget)}.\nRaise --memory, or let `dsclip plan` write a JSON that fits."
        )
    peak = estimator.estimate(settings, chunking).peak
    say(f"{'plan':10} {chunking.describe()}; about {format_size(peak)} of {format_size(budget)}")
    return chunking
