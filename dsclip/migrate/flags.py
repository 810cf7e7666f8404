"""Upgrades the flags in recipes and stored records. Up to 0.2, --data.picture was another name for --data.image."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from dsclip.config.values import flatten_dict


def rename_picture_flag(flags: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Returns the flags with `picture` renamed to `image`. `prefix` is what precedes those names, such as "data."."""
    flags = dict(flags)
    if picture := flags.pop(f"{prefix}picture", None):
        flags[f"{prefix}image"] = picture
    return flags


def upgrade_recipe(path: str) -> str:
    """Returns what to pass to the parser for a recipe: its path or, if it has data.picture, its upgraded content.

    --print_config used to write that flag into every recipe. The file belongs to the user, and is not changed.
    """
    file = Path(path).expanduser()
    with suppress(OSError, yaml.YAMLError, AttributeError, TypeError):  # the parser will report the error
        # Only a regular file is read here, since a pipe can be read only once.
        flags = flatten_dict(yaml.safe_load(file.read_bytes())) if file.is_file() else {}
        if "data.picture" in flags:
            return json.dumps(rename_picture_flag(flags, "data."))
    return path
