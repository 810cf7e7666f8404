"""Refuses a mistyped path or model name at once, before the seconds that importing torch takes.

Whatever passes here is checked in full when it is used.
"""

import os
import re
from typing import Any

from dsclip.config import ModelConfig
from dsclip.config.values import as_list
from dsclip.engine.json.file import read_ds_config
from dsclip.errors import require
from dsclip.models.names import check_model_flags
from dsclip.utils.redaction import missing_data_message

# A pattern, a variable, a URL, a command, or a source with options of its own.
_NOT_A_PLAIN_PATH = re.compile(r"[{*?\[$:]")
_WORLD_SIZE_VARIABLES = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")


def _require_paths_exist(values: list[str]) -> None:
    """Raises `UserError` if a source that is given as a plain path does not exist."""
    paths = (os.path.expanduser(value) for value in values if not _NOT_A_PLAIN_PATH.search(value))
    missing = [path for path in paths if not os.path.exists(path)]
    require(not missing, missing_data_message(missing, values))


def check_before_imports(command: str, config: Any) -> None:
    """Raises the `UserError` that the command would raise later for a missing file or an unknown model."""
    # With several ranks, a file may be missing on one node alone. Exiting now would leave the others waiting.
    world_size = next(filter(None, map(os.environ.get, _WORLD_SIZE_VARIABLES)), "1")
    if world_size != "1":
        return
    if command in ("train", "verify") or getattr(config, "ds_config", None):
        read_ds_config(config.ds_config)
    models = config.models() if command == "train" else [getattr(config, "model", None)]
    for model in models:
        if isinstance(model, ModelConfig):
            check_model_flags(model)
    if hasattr(config, "data") and command not in ("plan", "verify"):  # those two can do without the data
        if command != "evaluate":
            _require_paths_exist(as_list(config.data.train))
        _require_paths_exist(as_list(config.data.val))
    run_folders = getattr(config, "runs", None) or getattr(config, "run", None)  # of `report`, or of `export`
    for run in as_list(run_folders):
        is_hub_model = command == "export" and run.startswith("hf-hub:")
        require(os.path.exists(run) or is_hub_model, f"{run} is not a run's folder: it does not exist.")
