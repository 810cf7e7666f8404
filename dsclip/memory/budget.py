"""Plans a training run's memory: chooses its chunks for "auto" or --memory, and checks the host's memory.

A `Chunking` says how many images and tokens go through a tower at once, and what is kept or recomputed.
"""

import psutil
import torch

from dsclip.config import TrainConfig
from dsclip.data.workers import worker_count
from dsclip.dist.comm import Comm
from dsclip.dist.machine import free_host_memory, ranks_on_node
from dsclip.engine.json.batch_sizes import MICRO_BATCH_KEY
from dsclip.engine.json.settings import Settings
from dsclip.engine.optim.optimizers import UpdateRule
from dsclip.errors import UserError, require
from dsclip.memory.estimate import CUDA_CONTEXT_BYTES, Estimator
from dsclip.memory.host import HostPlan, plan_host
from dsclip.memory.search import default_chunking, leanest_chunking, min_budget_bytes, ranked_chunkings
from dsclip.memory.zero import zero_memory
from dsclip.models.loading.starting_model import starting_model
from dsclip.step.passes.chunks import Chunking
from dsclip.step.workload import Workload
from dsclip.utils.console import notice, say
from dsclip.utils.units import format_size, parse_size


def _make_estimator(config: TrainConfig, workload: Workload, rule: UpdateRule, device: torch.device) -> Estimator:
    return Estimator(config, starting_model(config, with_weights=False), workload, device, rule.states_per_weight())


def _host_limit(config: TrainConfig) -> tuple[int, str]:
    """Returns the bytes of host memory that this node's ranks may use, and a phrase that names the limit in errors."""
    if config.host_memory:
        return parse_size(config.host_memory, "--host_memory"), "--host_memory gives it"
    # The estimate includes what the ranks have already allocated, so add that back to what is free.
    allocated_bytes = ranks_on_node() * psutil.Process().memory_info().rss
    return free_host_memory() + allocated_bytes, "the node can give it"


def plan_loading(
    config: TrainConfig,
    workload: Workload,
    settings: Settings,
    rule: UpdateRule,
    chunking: Chunking,
    device: torch.device,
) -> HostPlan:
    """Returns this rank's host plan, which decides how many decoded images it keeps.

    Raises a `UserError` if the run does not fit the host even with the smallest image buffer.
    """
    ranks = ranks_on_node()
    limit_bytes, limit_phrase = _host_limit(config)
    deepspeed_memory = zero_memory(workload, settings, rule.states_per_weight())

    def plan_given_device_bytes(device_bytes: int) -> HostPlan:
        # On a CPU, the device's memory is host memory too.
        parts = deepspeed_memory.host_bytes | {"weights and their step": device_bytes if device.type == "cpu" else 0}
        workers = worker_count(config.data.workers)
        return plan_host(config, workload, settings, parts, chunking.image_chunk, workers, limit_bytes / ranks)

    bytes_without_activations = sum(deepspeed_memory.resident_bytes.values())
    bytes_without_activations += deepspeed_memory.gradients.accumulated_bytes
    plan = plan_given_device_bytes(bytes_without_activations)
    bytes_without_pixels = ranks * (plan.total_bytes - plan.parts["pixels"])
    # Tracing takes seconds, so activations are counted only if memory is tight and the run may still fit.
    activations_matter = ranks * plan.total_bytes > limit_bytes / 2 and bytes_without_pixels <= limit_bytes
    if device.type == "cpu" and activations_matter:
        estimate = _make_estimator(config, workload, rule, device).estimate(settings, chunking)
        plan = plan_given_device_bytes(estimate.peak_bytes)
    largest_part_names = sorted(plan.parts, key=plan.parts.__getitem__, reverse=True)[:3]
    listing = ", ".join(f"{name} {format_size(ranks * plan.parts[name])}" for name in largest_part_names)
    require(
        ranks * plan.total_bytes <= limit_bytes,
        f"This run needs {format_size(ranks * plan.total_bytes)} of host memory ({listing}), "
        f"and {limit_phrase} {format_size(limit_bytes)}.\n"
        "Use fewer --data.workers, less offload, smaller chunks or more nodes. "
        "If more is free than that, say how much with --host_memory.",
    )
    return plan


def free_bytes_per_rank(device: torch.device) -> int:
    """Returns the bytes that one rank on this device can count on now."""
    if device.type == "cuda":
        # An estimate includes the whole CUDA context, about half of which is already allocated, so add that back.
        free_bytes, _ = torch.cuda.mem_get_info(device)
        return free_bytes + CUDA_CONTEXT_BYTES // 2
    return free_host_memory() // (2 * ranks_on_node())  # half of this rank's share


def check_auto_micro_batch(workload: Workload) -> None:
    """Raises a `UserError` if the gradient depends on the micro batch, which then must not be left at "auto"."""
    require(
        not workload.chunk_dependence,
        f"With {workload.chunk_dependence}, the micro batch changes the gradient, so dsclip will not choose it. "
        f'Give "{MICRO_BATCH_KEY}" a number in a --ds_config file.',
    )


def _device_budget(config: TrainConfig, comm: Comm) -> tuple[int, bool]:
    """Returns each rank's budget in bytes, and True if --memory set it or False if it is just what is free."""
    free_bytes = min(comm.exchange("budget", free_bytes_per_rank(comm.device)))
    if config.memory in (None, "auto"):
        return free_bytes, False
    requested_bytes = parse_size(str(config.memory), "--memory")
    if comm.device.type == "cuda" and requested_bytes > free_bytes:
        notice(
            f"--memory is {format_size(requested_bytes)}, and the GPU has {format_size(free_bytes)} free. "
            "Planning for that."
        )
        return free_bytes, False
    return requested_bytes, True


def plan_training(
    config: TrainConfig, workload: Workload, settings: Settings, rule: UpdateRule, comm: Comm
) -> Chunking:
    """Returns the chunking that a run begins with. Every rank must call it."""
    if settings.micro_batch and not config.memory:
        return default_chunking(settings, settings.micro_batch, workload)
    if not settings.micro_batch:
        check_auto_micro_batch(workload)
    budget_bytes, is_users_limit = _device_budget(config, comm)
    estimator = _make_estimator(config, workload, rule, comm.device)
    if chunkings := ranked_chunkings(estimator, settings, budget_bytes):
        chunking = chunkings[0]
    elif comm.device.type == "cuda" and not is_users_limit:
        # The estimate's margin may be too wide. A dry run before the first step will show whether this really fits.
        chunking = leanest_chunking(estimator, settings)
    else:
        raise UserError(
            f"With this DeepSpeed JSON a step needs {format_size(min_budget_bytes(estimator, settings))}, "
            f"and the budget is {format_size(budget_bytes)}.\n"
            "Raise --memory, or let `dsclip plan` write a JSON that fits."
        )
    peak_bytes = estimator.estimate(settings, chunking).peak_bytes
    say(f"{'plan':10} {chunking.describe()}; about {format_size(peak_bytes)} of {format_size(budget_bytes)}")
    return chunking
