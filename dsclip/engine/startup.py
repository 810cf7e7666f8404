"""Imports DeepSpeed quietly, and without its compiler."""

import functools
import os
from typing import Any

from dsclip.engine.settings import MONITORS, Settings
from dsclip.errors import UserError, import_extra
from dsclip.utils.console import silenced


@functools.cache
def deepspeed() -> Any:
    with silenced():
        import deepspeed as module

    # On a CPU, start-up would compile this op, which only inference uses.
    module.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    return module


def open_monitor(settings: Settings) -> Any:
    """DeepSpeed's writer for the JSON's monitor blocks, or None.

    It is kept from the engine, which would log the replay's surrogate as the loss.
    """
    blocks = {key: settings.written[key] for key in MONITORS if settings.written.get(key, {}).get("enabled")}
    if not blocks:
        return None
    for key in blocks.keys() & {"tensorboard", "wandb"}:
        import_extra(key, key)
    os.environ.setdefault("WANDB_SILENT", "true")
    monitor = deepspeed().monitor
    try:
        return monitor.monitor.MonitorMaster(monitor.config.get_monitor_config(blocks))
    except ValueError as error:
        raise UserError(f"A monitor block of the DeepSpeed JSON is wrong: {error}") from error
