"""The planner's part in a real run: "auto", --memory, and the check of the host."""

import psutil
import torch

from dsclip.config import TrainConfig
from dsclip.data.workers import default_workers
from dsclip.engine.optimizers import UpdateRule
from dsclip.engine.settings import MICRO, Settings
from dsclip.errors import UserError, require
from dsclip.models.model import Model
from dsclip.planner.estimate import CUDA_CONTEXT_BYTES, Estimator
from dsclip.planner.search import default_chunking, leanest_chunking, least_memory, ranked_chunkings
from dsclip.planner.states import Sizes, host_memory, states
from dsclip.step.chunks import Chunking
from dsclip.step.modes import choose_mode
from dsclip.utils.comm import Comm
from dsclip.utils.console import format_size, notice, parse_size, say
from dsclip.utils.machine import free_host_memory, ranks_on_node


def _check_host(config: TrainConfig, model: Model, settings: Settings, averages: int, device: torch.device) -> None:
    sizes, ranks = Sizes.of(model), ranks_on_node()
    held = states(sizes, settings, config, averages)
    workers = default_workers() if config.data.workers is None else config.data.workers
    parts = host_memory(held, sizes, settings.local_batch, model.image_size, workers)
    if device.type == "cpu":
        parts["weights and their state"] = sum(held.resident.values()) + held.gradients.sums
    if config.host_memory:
        limit, source = parse_size(config.host_memory, "--host_memory"), "--host_memory gives it"
    else:
        # What the ranks have taken so far is part of what they need.
        limit, source = free_host_memory() + ranks * psutil.Process().memory_info().rss, "the node can give it"
    needed = ranks * sum(parts.values())
    largest = sorted(parts, key=parts.__getitem__, reverse=True)[:3]
    listing = ", ".join(f"{name} {format_size(ranks * parts[name])}" for name in largest)
    require(
        needed <= limit,
        f"This run needs {format_size(needed)} of host memory ({listing}), and {source} {format_size(limit)}.\n"
        "Use a smaller batch, more nodes, less offload, or --data.workers 0, which prefetches nothing. "
        "If more is free than that, say how much with --host_memory.",
    )


def free_budget(device: torch.device) -> int:
    """The memory that a run on this device can count on now."""
    if device.type == "cuda":
        # An estimate counts the context, about half of which is already out of what is free.
        return torch.cuda.mem_get_info(device)[0] + CUDA_CONTEXT_BYTES // 2
    return free_host_memory() // (2 * ranks_on_node())


def refuse_auto_if_it_matters(config: TrainConfig, model: Model) -> None:
    """Refuse to choose the micro batch where it changes the gradient."""
    cause = "BatchNorm" if model.trains_batch_norm() else "plain accumulation"
    require(
        not (model.trains_batch_norm() or choose_mode(config).pairs_chunks),
        f"With {cause}, the micro batch changes the gradient, so dsclip will not choose it. "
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


def plan_training(config: TrainConfig, model: Model, settings: Settings, rule: UpdateRule, comm: Comm) -> Chunking:
    """The chunks that a run begins with. Every rank must call it."""
    averages = rule.averages()
    _check_host(config, model, settings, averages, comm.device)
    if settings.micro and not config.memory:
        image_trains = bool(model.trained_parameters("image"))
        return default_chunking(settings, settings.micro, model.context_length, image_trains)
    if not settings.micro:
        refuse_auto_if_it_matters(config, model)
    budget, is_users_limit = _budget(config, comm)
    estimator = Estimator(config, comm.device, averages)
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
