"""Keeps a saved model loadable when the folder that its Hugging Face text encoder came from is gone.

open_clip's config has only that folder's path, and reads the encoder's architecture from there. So a model's folder
and a checkpoint each hold a copy of the encoder's config.
"""

import os
from pathlib import Path
from typing import Any

from dsclip.errors import require

SUFFIX = ".config.json"


def encoder_name(location: str) -> str:
    """Returns the last part of an encoder's name or path, which is the same for its folder and for a saved copy."""
    return os.path.basename(location).removesuffix(SUFFIX)


def _local_path(architecture: dict[str, Any]) -> str | None:
    """Returns the path of the text encoder's config. That is None if there is no such encoder, or it is on the Hub."""
    location = (architecture.get("text_cfg") or {}).get("hf_model_name")
    return location if location and os.path.isabs(location) else None


def write_copy(folder: Path, architecture: dict[str, Any], clip: Any) -> None:
    """Writes the config of the CLIP's text encoder into `folder`, if that encoder came from a local path."""
    if path := _local_path(architecture):
        clip.text.config.to_json_file(folder / f"{encoder_name(path)}{SUFFIX}")


def use_copy_if_needed(folder: Path, architecture: dict[str, Any]) -> None:
    """Points `architecture` at the copy in the model's `folder`, if the text encoder's own path is gone."""
    path = _local_path(architecture)
    if not path or os.path.exists(path):
        return
    copy = folder.absolute() / f"{encoder_name(path)}{SUFFIX}"
    require(
        copy.is_file(),
        f"The text encoder of {folder} came from {path}, which is gone.\n"
        f"Put that folder back, or copy its config.json to {copy}.",
    )
    architecture["text_cfg"]["hf_model_name"] = str(copy)
