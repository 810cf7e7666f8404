"""Works out what --model.name refers to. It imports neither torch nor open_clip, so a typo is refused at once."""

import importlib.util
import re
from collections.abc import Collection
from pathlib import Path
from typing import Literal

from dsclip.config import ModelConfig
from dsclip.config.model import DEFAULT_MODEL, SMALL_MODEL
from dsclip.errors import UserError, did_you_mean, require

CONFIG_FILE = "open_clip_config.json"
CUSTOM_TOWERS_FILE = "dsclip_towers.json"
"""The file that marks a model saved from towers that the user wrote in Python."""
WRAPPER_FILES = ("adapter_config.json", "modules.json")
"""The files that mark a PEFT folder and a sentence-transformers folder."""
WEIGHTS_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".npz", ".npy")

LocationKind = Literal["registry", "file", "folder", "hub", "transformers"]
"""open_clip's registry, a JSON file, an open_clip folder, a Hub repository, or a transformers folder."""


def shipped_names() -> list[str]:
    """Returns the names of the model configs that come with open_clip."""
    package = importlib.util.find_spec("open_clip")
    if package is None or package.origin is None:
        raise UserError("open_clip is not installed. In dsclip's folder, run: pip install .")
    return sorted(path.stem for path in Path(package.origin).with_name("model_configs").glob("*.json"))


def _unknown_model_error(name: str, config: ModelConfig, registered_names: Collection[str]) -> UserError:
    """Returns the error for a name that refers to no model. Its message gives the likeliest cause."""
    path = Path(name)
    model_subfolders = [str(config_file.parent) for config_file in sorted(path.glob(f"*/{CONFIG_FILE}"))]
    if model_subfolders:
        return UserError(f"{name} is not a model's folder. Name {' or '.join(model_subfolders[:3])}.")
    if (path / "config.json").is_file():
        return UserError(
            f"{name} has no {CONFIG_FILE}, and is a transformers or timm model other than CLIP and SigLIP. A text "
            "encoder or a timm model can be one tower: see --model.text_tower and --model.image_tower."
        )
    if path.is_dir():
        return UserError(f"{name} is not a model's folder: it has no {CONFIG_FILE}.")
    if path.suffix.lower() in WEIGHTS_SUFFIXES:
        return UserError(
            f"{name} names a weights file. Give it as {config.pretrained_flag}, "
            f"and its architecture as {config.name_flag}."
        )
    advice = did_you_mean(name, [*registered_names, SMALL_MODEL]) or " open_clip.list_models() lists the names."
    looks_like_a_repository = name.count("/") == 1 and not path.parent.exists()
    if looks_like_a_repository:
        advice += f" A repository on the Hugging Face Hub is written hf-hub:{name}."
    return UserError(f"{config.name_flag} {name} is not an open_clip model, a model's folder or a JSON file.{advice}")


def has_custom_towers(name: str) -> bool:
    """Whether `name` is a model or a checkpoint that was saved from a user's own towers."""
    return Path(name.removeprefix("local-dir:"), CUSTOM_TOWERS_FILE).is_file()


def refuse_custom_towers(name: str) -> None:
    """Raises UserError if `name` is a model, checkpoint or run with a user's own towers, whose code is not saved."""
    folder = Path(name.removeprefix("local-dir:"))
    # `name` may be the saved folder itself, a run's folder, or a run's checkpoints/.
    for subfolder in ("", "model/", "best/", "checkpoints/step-*/", "step-*/"):
        if marker_files := sorted(folder.glob(subfolder + CUSTOM_TOWERS_FILE)):
            newest_folder = marker_files[-1].parent
            raise UserError(
                f"{name} has towers of its own, and holds their weights but not their code. Load it from Python:\n"
                f"  dsclip.load({str(newest_folder)!r}, towers=the function that you gave dsclip.fit)"
            )


def is_for_transformers(folder: str) -> bool:
    """Whether transformers is to read this folder. A folder that open_clip can load too is read as open_clip's."""
    config_file = Path(folder, "config.json")
    if Path(folder, CONFIG_FILE).is_file():
        return False
    if any(Path(folder, name).is_file() for name in WRAPPER_FILES):
        return True
    return config_file.is_file() and bool(re.search(rb'"model_type":\s*"(clip|siglip2?)"', config_file.read_bytes()))


def locate(config: ModelConfig, registered_names: Collection[str]) -> tuple[LocationKind, str]:
    """Returns (the kind of location that holds the model's config, the model's name or path there).

    `registered_names` are the model names that open_clip knows. Raises UserError if there is no such model.
    """
    name, flag = config.name or DEFAULT_MODEL, config.name_flag
    if name.startswith("hf-hub:"):
        repository = name.removeprefix("hf-hub:")
        require(repository, f"{flag} hf-hub: needs a repository, such as hf-hub:timm/ViT-B-16-SigLIP.")
        return "hub", repository
    refuse_custom_towers(name)
    if is_for_transformers(name.removeprefix("local-dir:")):
        return "transformers", name.removeprefix("local-dir:")
    if name.startswith("local-dir:"):
        folder = name.removeprefix("local-dir:")
        require(folder and Path(folder).is_dir(), f"{flag} {name}: there is no such folder.")
        if not Path(folder, CONFIG_FILE).is_file():
            raise _unknown_model_error(folder, config, registered_names)
        return "folder", folder
    if name == SMALL_MODEL:
        return "file", str(Path(__file__).with_name(f"{name}.json"))
    if name.lower().endswith(".json"):
        require(Path(name).is_file(), f"{flag} {name}: there is no such file.")
        return "file", name
    if Path(name, CONFIG_FILE).is_file():
        return "folder", name
    if name.replace("/", "-") in registered_names:  # OpenAI writes ViT-B/32
        return "registry", name.replace("/", "-")
    raise _unknown_model_error(name, config, registered_names)


def existing_weights_file(config: ModelConfig, advice: str = "") -> Path:
    """Returns the file that --model.pretrained names. If it is missing, raises UserError ending in `advice`."""
    path, flag_as_typed = Path(str(config.pretrained)), f"{config.pretrained_flag} {config.pretrained}"
    require(
        not path.is_dir(),
        f"{flag_as_typed} is a folder. Give a model's folder as {config.name_flag}, or name the weights file in it.",
    )
    require(path.is_file(), f"{flag_as_typed}: there is no such file.{advice}")
    return path


def check_model_flags(config: ModelConfig) -> None:
    """Raises UserError for a mistyped model name or a missing weights file.

    A pretrained tag is checked later, since listing the tags takes an import of open_clip.
    """
    location_kind, _ = locate(config, shipped_names())
    if not config.pretrained:
        return
    looks_like_a_file = "/" in config.pretrained or config.pretrained.lower().endswith(WEIGHTS_SUFFIXES)
    if looks_like_a_file:
        existing_weights_file(config)
    elif location_kind != "registry":
        existing_weights_file(config, " Tags belong to open_clip's own model names, such as ViT-B-32.")
