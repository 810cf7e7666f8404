"""TensorBoard, W&B and CSV logs, as the DeepSpeed JSON asks for them."""

import os
from typing import Any

from dsclip.engine.settings import MONITORS, Settings
from dsclip.engine.startup import deepspeed
from dsclip.errors import UserError, import_extra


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
