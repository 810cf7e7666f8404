"""Imports DeepSpeed quietly and without its compiler, and prepares the process for its engine."""

import functools
import os
from typing import Any

import torch
import torch.distributed as dist

from dsclip.dist.comm import COLLECTIVE_TIMEOUT
from dsclip.utils.console import stdout_silenced
from dsclip.utils.precision import allow_tf32


@functools.cache
def deepspeed() -> Any:
    """Returns the deepspeed module, which is imported on first use."""
    with stdout_silenced():
        import deepspeed as module

    # On a CPU, start-up would compile this op, which only inference uses.
    module.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    return module


def make_process_group() -> None:
    """Creates the copy of the world group that DeepSpeed communicates in. Every rank must call it.

    DeepSpeed's own copy would have NCCL's timeout of 10 minutes, which a slow save or evaluation can outlast.
    """
    groups = deepspeed().utils.groups
    if groups._WORLD_GROUP is None:
        groups._WORLD_GROUP = dist.new_group(list(range(dist.get_world_size())), timeout=COLLECTIVE_TIMEOUT)


def use_deterministic_kernels() -> None:
    """Applies the JSON's "deterministic_mode". DeepSpeed itself would refuse that key on a CPU."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS is deterministic only with a fixed workspace
    torch.use_deterministic_algorithms(True)
    allow_tf32(False)
    torch.backends.cudnn.benchmark = False
