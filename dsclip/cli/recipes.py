"""Lets a command that does not train take a training recipe, for its model and its data."""

import json
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import yaml

from dsclip.config import TrainConfig
from dsclip.config.values import flag_fields, flattened

_OF_THE_RUN = {"out"}
"""These mean something else to another command, which would write into the run's folder."""
_MIXING = {"data.weights", "data.val_fraction"}
_WITH_MIXING = ("check", "evaluate")


def without_training_flags(recipe: str, command: str, own_flags: Collection[str]) -> str:
    """What to give the parser for a recipe: itself or, if it has flags that only training takes, the rest as JSON.

    `recipe` is a file's path or JSON. A flag that no command knows stays, so that the parser refuses it.
    """
    of_training = {name for name, _ in flag_fields(TrainConfig)} - set(own_flags)
    if not of_training:
        return recipe
    with suppress(OSError, yaml.YAMLError, AttributeError, TypeError):  # the parser names what is wrong with the file
        file = Path(recipe).expanduser()
        text = recipe if recipe.startswith("{") else file.read_bytes()
        flags = flattened(yaml.safe_load(text))
        if not of_training.isdisjoint(flags):
            unused = of_training | _OF_THE_RUN | (set() if command in _WITH_MIXING else _MIXING)
            return json.dumps({name: value for name, value in flags.items() if name not in unused})
        return recipe if file.is_file() else json.dumps(flags)  # a pipe cannot be read again
    return recipe
