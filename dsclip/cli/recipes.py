"""Lets a command that does not train take a training recipe, a YAML file of flags, for its model and its data."""

import json
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import yaml

from dsclip.config import TrainConfig
from dsclip.config.values import flag_fields, flatten_dict

_RUN_FOLDER_FLAGS = {"out"}
"""A recipe's `out` is the run's folder, which another command must not write into."""
_MIXING_FLAGS = {"data.weights", "data.val_fraction"}
_COMMANDS_WITH_MIXING = ("check", "evaluate")


def without_training_flags(recipe: str, command: str, command_flags: Collection[str]) -> str:
    """Returns the --config value for a recipe: the recipe itself or, if it has training-only flags, the rest as JSON.

    `recipe` is a file's path or JSON. A flag that no command knows stays in, so that the parser refuses it.
    """
    training_only = {name for name, _ in flag_fields(TrainConfig)} - set(command_flags)
    if not training_only:
        return recipe
    with suppress(OSError, yaml.YAMLError, AttributeError, TypeError):  # the parser names what is wrong with the file
        file = Path(recipe).expanduser()
        text = recipe if recipe.startswith("{") else file.read_bytes()
        flags = flatten_dict(yaml.safe_load(text))
        if not training_only.isdisjoint(flags):
            dropped_flags = training_only | _RUN_FOLDER_FLAGS
            if command not in _COMMANDS_WITH_MIXING:
                dropped_flags |= _MIXING_FLAGS
            return json.dumps({name: value for name, value in flags.items() if name not in dropped_flags})
        return recipe if file.is_file() else json.dumps(flags)  # a pipe cannot be read again
    return recipe
