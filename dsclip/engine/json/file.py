"""Finds a DeepSpeed JSON, reads it, and looks up its values. It does not import torch."""

import json
from pathlib import Path
from typing import Any

from dsclip.errors import UserError, did_you_mean, require
from dsclip.utils.files import shipped_files

AUTO = "auto"


def shipped_configs() -> dict[str, Path]:
    """Returns the paths of the JSON files that come with dsclip, by the name that --ds_config takes."""
    return shipped_files("ds_configs/*.json")


def read_ds_config(name: str | None) -> dict[str, Any]:
    """Returns the content of the file or shipped config that --ds_config names, with every "auto" in lower case."""
    shipped_paths = shipped_configs()
    choices_text = f"a DeepSpeed JSON file, or one of {', '.join(sorted(shipped_paths))}"
    if name is None:
        raise UserError(f"--ds_config is missing. Give {choices_text}.")
    path = Path(name) if Path(name).is_file() else shipped_paths.get(name.lower().removesuffix(".json"))
    if path is None:
        raise UserError(f"--ds_config {name} was not found. Give {choices_text}.{did_you_mean(name, shipped_paths)}")

    def parse_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        """Builds one JSON object. It refuses a repeated key, of which `json` would silently keep the last."""
        keys = [key for key, _ in pairs]
        for key in keys:
            require(keys.count(key) == 1, f'{path} sets "{key}" twice. Remove one.')
        return {key: AUTO if str(value).strip().lower() == AUTO else value for key, value in pairs}

    try:
        user_json = json.loads(path.read_bytes(), object_pairs_hook=parse_object)
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}") from None
    require(isinstance(user_json, dict), f"{path} must hold one JSON object.")
    return user_json


def lookup(block: Any, path: str, default: Any = None, keep_auto: bool = False) -> Any:
    """Returns the value at a dotted path such as "fp16.enabled", or `default` if it is missing, null or "auto".

    With `keep_auto`, "auto" is returned as it is.
    """
    for key in path.split("."):
        block = block.get(key) if isinstance(block, dict) else None
    is_unset = block is None or (block == AUTO and not keep_auto)
    return default if is_unset else block
