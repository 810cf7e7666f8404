"""Writes the TensorBoard, CSV, W&B and Comet logs that the DeepSpeed JSON asks for.

DeepSpeed's engine is not given these blocks, because it never sees the real loss: it would log the stand-in scalar
that `Engine.backward` gives it.
"""

import os
from pathlib import Path
from typing import Any

from dsclip.engine.json.keys import MONITORS
from dsclip.engine.json.settings import Settings
from dsclip.engine.startup import deepspeed
from dsclip.errors import as_user_error, import_extra


def enabled_monitors(settings: Settings) -> dict[str, dict[str, Any]]:
    """Returns the JSON's enabled monitor blocks by name. Raises a `UserError` if one's library is missing."""
    all_blocks = {name: settings.user_json.get(name) or {} for name in MONITORS}
    blocks = {name: block for name, block in all_blocks.items() if block.get("enabled")}
    for name in blocks.keys() & {"tensorboard", "wandb"}:
        import_extra(name, name)
    return blocks


class Monitors:
    """The writers of the enabled monitors, on rank 0 only. It resumes the W&B run `wandb_id`, or creates it."""

    def __init__(self, blocks: dict[str, dict[str, Any]], wandb_id: str) -> None:
        monitor = deepspeed().monitor
        with as_user_error("A monitor block of the DeepSpeed JSON cannot be used"):
            config = monitor.config.get_monitor_config(blocks)
            config.wandb.enabled = False  # DeepSpeed's writer would begin a new run in each process
            self._deepspeed_writers = monitor.monitor.MonitorMaster(config)
        if csv_writer := self._deepspeed_writers.csv_monitor:
            # Tell it which files exist, or after a resume it would write each one's header again.
            csv_writer.filenames = [path.stem for path in Path(csv_writer.log_dir).glob("*.csv")]
        self._wandb_run = _open_wandb(config.wandb, wandb_id) if "wandb" in blocks else None

    def write(self, metrics: dict[str, float], samples: int) -> None:
        """Logs the metrics, with the number of samples seen as the x-axis."""
        self._deepspeed_writers.write_events([(name, value, samples) for name, value in metrics.items()])
        if self._wandb_run:
            self._wandb_run.log(metrics | {"samples": samples})

    def close(self, has_finished: bool) -> None:
        """Sends what W&B has not sent yet. The other writers buffer nothing."""
        if self._wandb_run:
            self._wandb_run.finish(exit_code=0 if has_finished else 1)


def _open_wandb(block: Any, run_id: str) -> Any:
    os.environ.setdefault("WANDB_SILENT", "true")
    wandb = import_extra("wandb", "wandb")
    with as_user_error("W&B could not start. Run `wandb login`, or set WANDB_MODE=offline. The cause"):
        run = wandb.init(project=block.project, group=block.group, entity=block.team, id=run_id, resume="allow")
    # W&B drops a row whose own step is below the last one's, as after resuming from an earlier checkpoint.
    run.define_metric("*", step_metric="samples")
    return run
