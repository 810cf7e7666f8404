"""Imports DeepSpeed quietly, and without its compiler."""

import functools
from typing import Any

from dsclip.utils.console import silenced


@functools.cache
def deepspeed() -> Any:
    with silenced():
        import deepspeed as module

    # On a CPU, start-up would compile this op, which only inference uses.
    module.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    return module
