"""Refuses a mistyped path or model name at once, before the seconds that importing torch takes.

Whatever passes here is checked in full when it is used.
"""

import os
import re
from typing import Any

from dsclip.config import ModelConfig
from dsclip.config.values import listed
from dsclip.engine.json.file import read_ds_config
from dsclip.errors import require
from dsclip.models.names import check_model_flags
from dsclip.utils.redaction import describe_missing

# A pattern, a variable, a URL, a command, or a source with options of its own.
_MORE_THAN_A_PATH = re.compile(r"[{*?\[$:]")
_WORLD_SIZES = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")


def _require_data(values: list[str]) -> None:
    paths = (os.path.expanduser(value) for value in values if not _MORE_THAN_A_PATH.search(value))
    missing = [path for path in paths if not os.path.exists(path)]
    require(not missing, describe_missing(missing, values))


def check_before_imports(command: str, config: Any) -> None:
    """Raise the `UserError` that the command would raise later."""
    # With several ranks, a file may be missing on one node alone. They must meet first, or the others would wait.
    if next(filter(None, map(os.environ.get, _WORLD_SIZES)), "1") != "1":
        return
    if command in ("train", "verify") or getattr(config, "ds_config", None):
        read_ds_config(config.ds_config)
    for model in config.models() if command == "train" else [getattr(config, "model", None)]:
        if isinstance(model, ModelConfig):
            check_model_flags(model)
    if hasattr(config, "data") and command not in ("plan", "verify"):  # those two can do without the data
        _require_data(listed(config.data.train) if command != "evaluate" else [])
        _require_data(listed(config.data.val))
    for run in listed(getattr(config, "runs", None) or getattr(config, "run", None)):
        require(
            os.path.exists(run) or (command == "export" and run.startswith("hf-hub:")),
            f"{run} is not a run's folder: it does not exist.",
        )
