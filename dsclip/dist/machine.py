"""Finds this rank's GPU, cores and free host memory, and reads its place in the run from the environment."""

import math
import os
import warnings
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from dsclip.errors import UserError, first_line, require

# When torch's reason for having no CUDA holds one of these, there is no GPU, as opposed to an unusable one.
_NO_GPU_PHRASES = ("no NVIDIA driver", "No CUDA GPUs", "not compiled with CUDA", "stub library")
_TORCH_BUILD_ADVICE = (
    "For a driver before 580, or a GPU before Turing, install torch's CUDA 12.6 build:\n"
    "  pip install --force-reinstall 'torch<2.15' torchvision --index-url https://download.pytorch.org/whl/cu126\n"
    "To run on the CPU instead, set DS_ACCELERATOR=cpu."
)
# For cgroups v2 and v1: the limit's file, the statistics' file, and its key for memory that cannot be reclaimed.
_CGROUP_MEMORY_FILES = (
    ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory.stat", "anon"),
    ("/sys/fs/cgroup/memory/memory.limit_in_bytes", "/sys/fs/cgroup/memory/memory.stat", "total_rss"),
)
_CGROUP_ROOT, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# Each MPI's variables for the rank, the world size, the local rank and the ranks on the node.
_MPI_VARIABLES = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),  # MPICH and Intel's
)
_DEFAULT_MASTER_PORT = "29500"
_ALLOCATOR_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")


def ranks_on_node() -> int:
    """Returns how many ranks share this machine."""
    return int(os.environ.get("LOCAL_SIZE") or os.environ.get("LOCAL_WORLD_SIZE") or 1)


def _is_srun_task() -> bool:
    """Returns whether srun started each rank itself, as opposed to a launcher on each node."""
    task_count = os.environ.get("SLURM_STEP_NUM_TASKS", "1")
    has_one_rank_per_task = os.environ.get("WORLD_SIZE", task_count) == task_count
    return task_count != "1" and has_one_rank_per_task


def _cpu_quota() -> float:
    """Returns the CPU time, in cores, that this process's cgroup and its parents allow. Affinity does not show it."""
    core_quotas = [math.inf]
    cgroup_lines = _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else []
    for line in cgroup_lines:
        _, controllers, cgroup_path = line.split(":", 2)
        quota_files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]  # version 1, or 2
        for ancestor in (Path(cgroup_path), *Path(cgroup_path).parents):
            folder = _CGROUP_ROOT / controllers / ancestor.relative_to("/")
            with suppress(OSError, ValueError):  # without a limit, the quota is "max" or -1
                text = " ".join((folder / name).read_text() for name in quota_files)
                quota, period = map(int, text.split())
                if quota > 0:
                    core_quotas.append(quota / period)
    return min(core_quotas)


def cores_per_rank() -> int:
    """Returns how many cores this rank and its loader workers may use."""
    affinity_cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota_cores = _cpu_quota() / ranks_on_node()
    if not _is_srun_task():
        return max(1, int(min(affinity_cores / ranks_on_node(), quota_cores)))
    # srun may have bound the task to its own cores already, so those must not be divided again.
    node_cores = int(os.environ.get("SLURM_CPUS_ON_NODE", affinity_cores))
    granted_cores = int(os.environ.get("SLURM_CPUS_PER_TASK", node_cores // ranks_on_node()))
    return max(1, int(min(affinity_cores, granted_cores, quota_cores)))


def free_host_memory() -> int:
    """Returns the bytes of host memory that are still available, within the container's limit if there is one."""
    free_bytes_by_limit = [psutil.virtual_memory().available]
    for limit_file, statistics_file, unreclaimable_key in _CGROUP_MEMORY_FILES:
        with suppress(OSError, ValueError, KeyError):
            statistics = dict(line.split() for line in Path(statistics_file).read_text().splitlines())
            used_bytes = int(statistics[unreclaimable_key])
            free_bytes_by_limit.append(int(Path(limit_file).read_text()) - used_bytes)
    return min(free_bytes_by_limit)


def adopt_slurm_environment() -> None:
    """Under srun, sets RANK, WORLD_SIZE and the other variables that a launcher would set."""
    if "RANK" in os.environ or not _is_srun_task():
        return
    require("MASTER_ADDR" in os.environ, "Under srun, export MASTER_ADDR as scripts/train.slurm does.")
    os.environ["RANK"] = os.environ["SLURM_PROCID"]
    os.environ["WORLD_SIZE"] = os.environ["SLURM_STEP_NUM_TASKS"]
    # With --gpus-per-task=1, each task sees only its own GPU, as number 0.
    os.environ["LOCAL_RANK"] = "0" if torch.cuda.device_count() == 1 else os.environ["SLURM_LOCALID"]
    tasks_per_node = os.environ["SLURM_STEP_TASKS_PER_NODE"]  # such as "4(x2),3"
    tasks_on_first_node = tasks_per_node.replace("(", ",").split(",")[0]
    os.environ["LOCAL_SIZE"] = tasks_on_first_node
    os.environ.setdefault("MASTER_PORT", _DEFAULT_MASTER_PORT)


def adopt_mpi_environment() -> None:
    """Under mpirun, sets RANK, WORLD_SIZE and the other variables that a launcher would set."""
    for rank_variable, world_variable, local_rank_variable, local_size_variable in _MPI_VARIABLES:
        if "RANK" in os.environ or os.environ.get(world_variable, "1") == "1":
            continue
        is_one_node = os.environ.get(local_size_variable) == os.environ[world_variable]
        require(is_one_node or "MASTER_ADDR" in os.environ, "Under mpirun, export MASTER_ADDR as rank 0's address.")
        mpi_names = {
            "RANK": rank_variable,
            "WORLD_SIZE": world_variable,
            "LOCAL_RANK": local_rank_variable,
            "LOCAL_SIZE": local_size_variable,
        }
        for name, mpi_name in mpi_names.items():
            if mpi_name in os.environ:
                os.environ[name] = os.environ[mpi_name]
        os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
        os.environ.setdefault("MASTER_PORT", _DEFAULT_MASTER_PORT)


def _has_cuda() -> bool:
    """Returns whether to run on CUDA.

    Raises a `UserError` if there is a GPU that torch cannot use, since the run would otherwise crawl on the CPU.
    """
    if os.environ.get("DS_ACCELERATOR") == "cpu":
        return False
    with warnings.catch_warnings(record=True) as caught_warnings:
        warnings.simplefilter("always")
        is_available = torch.cuda.is_available()
    user_hid_gpus = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if not is_available and user_hid_gpus:
        return False
    reasons = [str(warning.message) for warning in caught_warnings if "CUDA" in str(warning.message)]
    try:
        # This raises the reason, which the check above may miss: torch warns only once.
        # And under DeepSpeed's launcher it asks NVML, which counts a GPU whatever its driver.
        torch.cuda.init()
        if is_available:
            return True
    except (RuntimeError, AssertionError) as error:
        reasons.append(first_line(error))
    for reason in reasons:
        if not any(phrase in reason for phrase in _NO_GPU_PHRASES):
            raise UserError(f"torch {torch.__version__} cannot use the GPU: {reason}\n{_TORCH_BUILD_ADVICE}")
    return False


def _require_kernels(index: int) -> None:
    """Raises a `UserError` if this GPU is older than every architecture that torch was built for."""
    suffixes = [name[len("sm_") :] for name in torch.cuda.get_arch_list()]  # such as the 86 of sm_86
    built_capabilities = [int(suffix) for suffix in suffixes if suffix.isdecimal()]
    major, minor = torch.cuda.get_device_capability(index)
    capability = 10 * major + minor
    require(
        capability >= min(built_capabilities, default=0),
        f"torch {torch.__version__} has no kernels for the {torch.cuda.get_device_name(index)}.\n{_TORCH_BUILD_ADVICE}",
    )


def avoid_cudnn_attention() -> None:
    """Turns off cuDNN's attention in favour of flash attention.

    cuDNN builds a plan for each new shape, and nearly every chunk of captions has a new shape.
    """
    torch.backends.cuda.enable_cudnn_sdp(False)


def use_expandable_segments(device: torch.device) -> None:
    """Turns on the CUDA allocator's expandable segments, unless the user has configured the allocator.

    Chunks of captions vary in shape, which fragments segments of a fixed size.
    """
    if device.type != "cuda" or any(name in os.environ for name in _ALLOCATOR_VARIABLES):
        return
    # Setting the environment variable would come too late: the allocator read it when CUDA started.
    torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    try:
        torch.empty(1, device=device)
    except RuntimeError:  # some drivers cannot map such segments, as under WSL 2
        torch._C._accelerator_setAllocatorSettings("expandable_segments:False")


def local_device() -> torch.device:
    """Returns this rank's GPU and makes it the current device, or returns the CPU on a machine without a GPU."""
    if not _has_cuda():
        return torch.device("cpu")
    index, gpu_count = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
    if index >= gpu_count:
        raise UserError(f"Local rank {index} has no GPU: this node shows {gpu_count}. Start one rank for each GPU.")
    torch.cuda.set_device(index)
    _require_kernels(index)
    return torch.device("cuda", index)
