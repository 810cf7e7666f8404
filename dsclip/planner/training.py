"""The planner's part in a real run: "auto", --memory, and the check of the host."""

from contextlib import suppress
from pathlib import Path

import psutil
import torch
from torch.nn.modules.batchnorm import _BatchNorm

from dsclip.config import TrainConfig
from dsclip.data.workers import default_workers
from dsclip.engine.optimizers import UpdateRule
from dsclip.engine.settings import MICRO, Settings
from dsclip.errors import UserError, require
from dsclip.models.model import Model
from dsclip.planner.estimate import CUDA_CONTEXT_BYTES, Estimator
from dsclip.planner.search import default_chunking, fastest_chunking, least_memory
from dsclip.planner.states import Sizes, host_memory, states
from dsclip.step.chunks import Chunking
from dsclip.utils.comm import Comm, ranks_on_node
from dsclip.utils.console import format_size, parse_size, say


def _node_memory() -> int:
    limits = [psutil.virtual_memory().total]
    for path in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):  # a container's
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits)


def _check_host(config: TrainConfig, model: Model, settings: Settings, averages: int, device: torch.device) -> None:
    sizes = Sizes.of(model.clip)
    held = states(sizes, settings, config, averages)
    workers = default_workers() if config.data.workers is None else config.data.workers
    parts = host_memory(held, sizes, settings.local_batch, model.image_size, workers)
    if device.type == "cpu":
        parts["weights and their state"] = sum(held.resident.values()) + held.gradients
    limit = parse_size(config.host_memory, "--host_memory") if config.host_memory else _node_memory()
    needed = sum(parts.values()) * ranks_on_node()
    largest = ", ".join(
        f"{name} {format_size(parts[name] * ranks_on_node())}" for name in sorted(parts, key=parts.__getitem__)[:-4:-1]
    )
    require(
        needed <= limit,
        f"This run needs {format_size(needed)} of host memory, and the node has {format_size(limit)}: {largest}.\n"
        "Use a smaller batch, more nodes, less offload, or --data.workers 0, which prefetches nothing.",
    )


def _budget(config: TrainConfig, comm: Comm) -> int:
    if config.memory and config.memory != "auto":
        return parse_size(config.memory, "--memory")
    if comm.device.type == "cuda":
        # The estimate counts the context, about half of which is already out of what is free.
        free = torch.cuda.mem_get_info(comm.device)[0] + CUDA_CONTEXT_BYTES // 2
    else:
        free = min(psutil.virtual_memory().available, _node_memory()) // (2 * ranks_on_node())
    return min(comm.exchange("budget", free))


def refuse_auto_if_it_matters(config: TrainConfig, model: Model) -> None:
    has_norm = any(
        isinstance(m, _BatchNorm) and any(p.requires_grad for p in m.parameters()) for m in model.clip.modules()
    )
    plain = not (config.step.cache or config.queue.size)
    require(
        not (has_norm or plain),
        f"With {'BatchNorm' if has_norm else 'plain accumulation'}, the micro batch changes the gradient, so dsclip "
        f'will not choose it. Give "{MICRO}" a number in a --ds_config file.',
    )


def plan_training(config: TrainConfig, model: Model, settings: Settings, rule: UpdateRule, comm: Comm) -> Chunking:
    averages = rule.averages()
    _check_host(config, model, settings, averages, comm.device)
    if settings.micro and not config.memory:
        image_trains = any(parameter.requires_grad for parameter in model.clip.visual.parameters())
        return default_chunking(settings, settings.micro, model.context_length, image_trains)
    if not settings.micro:
        refuse_auto_if_it_matters(config, model)
    budget, estimator = _budget(config, comm), Estimator(config, comm.device, averages)
    chunking = fastest_chunking(estimator, settings, budget)
    if chunking is None:
        raise UserError(
            f"With this DeepSpeed JSON a step needs {format_size(least_memory(estimator, settings))}, "
            f"and the budget is {format_size(budget)}.\nRaise --memory, or let `dsclip plan` write a JSON that fits."
        )
    peak = estimator.estimate(settings, chunking).peak
    say(f"{'plan':10} {chunking.describe()}; about {format_size(peak)} of {format_size(budget)}")
    return chunking
