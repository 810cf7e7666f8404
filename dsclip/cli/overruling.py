"""How flags on the command line override a recipe, which is a YAML file of flags.

A flag replaces the recipe's value for it, and also unsets the recipe's flags that belong to the same choice. For
example, --model.name unsets the recipe's --model.pretrained, which names weights for another model.
"""

from collections.abc import Collection
from importlib import import_module
from pathlib import Path
from typing import Any

from dsclip.config import ModelConfig
from dsclip.config.model import DEFAULT_MODEL
from dsclip.errors import UserError
from dsclip.models.names import locate, shipped_names

_TOWER_FLAGS = ("model.image_tower", "model.text_tower")
# Each flag, and the recipe's flags that it unsets.
_UNSETS = {
    "steps": ("epochs",),
    "epochs": ("steps",),
    "model.name": ("model.pretrained", *_TOWER_FLAGS),
    "model.pretrained": _TOWER_FLAGS,
    "distill.teacher": ("distill.pretrained",),
}
# Where a recipe gives a pretrained CLIP another text tower, each of the two can be chosen without the other.
_UNSETS_IF_TEXT_TOWER_IS_REPLACED = _UNSETS | {"model.name": ("model.pretrained",), "model.pretrained": ()}


def flags_to_unset(recipe: dict[str, Any], command_line: dict[str, str]) -> list[str]:
    """Returns the recipe's flags that the command line unsets. Both dictionaries are keyed by dotted flag names."""
    changed_flags = [flag for flag, value in command_line.items() if value != recipe.get(flag)]
    replaces_text_tower = recipe.get("model.text_tower") and _has_pretrained_clip(recipe)
    unsets = _UNSETS_IF_TEXT_TOWER_IS_REPLACED if replaces_text_tower else _UNSETS
    flags = [other for flag in changed_flags for other in unsets.get(flag, ())]
    if "model.image_tower" in changed_flags and _has_pretrained_clip(recipe):
        flags += ["model.name", "model.pretrained"]
    return [flag for flag in flags if flag not in command_line and recipe.get(flag) is not None]


def _has_pretrained_clip(flags: dict[str, Any]) -> bool:
    """Returns whether the flags name a whole pretrained model, as opposed to random weights or separate towers."""
    return bool(flags.get("model.pretrained")) or _has_weights(flags.get("model.name") or DEFAULT_MODEL)


def _is_fine_tune(flags: dict[str, Any]) -> bool:
    """Returns whether the flags give both towers pretrained weights."""
    return _has_pretrained_clip(flags) or all(map(flags.get, _TOWER_FLAGS))


def _has_weights(name: str) -> bool:
    """Returns whether this --model.name comes with weights, and is not just an architecture."""
    try:
        kind, location = locate(ModelConfig(name), shipped_names())
    except UserError:
        return name.startswith("local-dir:")  # the loader will report what is wrong with it
    if kind == "folder":
        return any(path.suffix in (".safetensors", ".bin", ".pth") for path in Path(location).iterdir())
    return kind not in ("registry", "file")  # open_clip's own names, and JSON files, give only an architecture


def require_still_pretrained(
    recipe: dict[str, Any], merged_flags: dict[str, Any], command_line: Collection[str]
) -> None:
    """Refuses a command line that would turn the recipe's fine-tune into training from random weights."""
    if not _is_fine_tune(recipe) or "model.pretrained" in command_line or _is_fine_tune(merged_flags):
        return
    gives_text_tower_without_model = "model.text_tower" in command_line and "model.name" not in command_line
    if "model.image_tower" in command_line or gives_text_tower_without_model:
        both_flags = " and ".join(f"--{flag}" for flag in _TOWER_FLAGS)
        raise UserError(f"The recipe fine-tunes, and one tower would have random weights. Give {both_flags}.")
    name = merged_flags["model.name"] or DEFAULT_MODEL
    _, architecture = locate(ModelConfig(name), shipped_names())
    tags = ", ".join(import_module("open_clip").list_pretrained_tags_by_model(architecture))
    tags_advice = f" or one of its tags: {tags}" if tags else ""
    raise UserError(
        f"The recipe fine-tunes, and {name} alone has random weights.\n"
        f"Add --model.pretrained with a weights file{tags_advice}."
    )
