"""What a --model.name stands for. It imports neither torch nor open_clip, so a typo is refused at once."""

import importlib.util
import re
from collections.abc import Collection
from pathlib import Path
from typing import Literal

from dsclip.config import ModelConfig
from dsclip.config.model import DEFAULT_MODEL, SMALL_MODEL
from dsclip.errors import UserError, require, suggestion

CONFIG_FILE = "open_clip_config.json"
OWN_TOWERS_FILE = "dsclip_towers.json"
WRAPPER_FILES = ("adapter_config.json", "modules.json")
"""Those that mark a folder of PEFT and one of sentence-transformers."""
WEIGHTS_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".npz", ".npy")

Place = Literal["registry", "file", "folder", "hub", "transformers"]


def shipped_names() -> list[str]:
    """The names of the model configs that come with open_clip."""
    package = importlib.util.find_spec("open_clip")
    if package is None or package.origin is None:
        raise UserError("open_clip is not installed. In dsclip's folder, run: pip install .")
    return sorted(path.stem for path in Path(package.origin).with_name("model_configs").glob("*.json"))


def _not_a_model(name: str, config: ModelConfig, registered: Collection[str]) -> UserError:
    """The error for a name that stands for no model, with the likeliest cause."""
    path = Path(name)
    inside = [str(found.parent) for found in sorted(path.glob(f"*/{CONFIG_FILE}"))]
    if inside:
        return UserError(f"{name} is not a model's folder. Name {' or '.join(inside[:3])}.")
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
    advice = suggestion(name, [*registered, SMALL_MODEL]) or " open_clip.list_models() lists the names."
    if name.count("/") == 1 and not path.parent.exists():
        advice += f" A repository on the Hugging Face Hub is written hf-hub:{name}."
    return UserError(f"{config.name_flag} {name} is not an open_clip model, a model's folder or a JSON file.{advice}")


def has_own_towers(name: str) -> bool:
    """Whether this is a model or a checkpoint that was saved from a user's own towers."""
    return Path(name.removeprefix("local-dir:"), OWN_TOWERS_FILE).is_file()


def refuse_own_towers(name: str) -> None:
    """Refuse such a model, or a run that holds one, since only the user has its code."""
    folder = Path(name.removeprefix("local-dir:"))
    found = (
        path
        for inside in ("", "model/", "best/", "checkpoints/step-*/", "step-*/")
        for path in sorted(folder.glob(inside + OWN_TOWERS_FILE), reverse=True)
    )
    if path := next(found, None):
        raise UserError(
            f"{name} has towers of its own, and holds their weights but not their code. Load it from Python:\n"
            f"  dsclip.load({str(path.parent)!r}, towers=the function that you gave dsclip.fit)"
        )


def is_for_transformers(folder: str) -> bool:
    """A folder that open_clip can load too is read as open_clip's."""
    config = Path(folder, "config.json")
    if Path(folder, CONFIG_FILE).is_file():
        return False
    if any(Path(folder, name).is_file() for name in WRAPPER_FILES):
        return True
    return config.is_file() and bool(re.search(rb'"model_type":\s*"(clip|siglip2?)"', config.read_bytes()))


def locate(config: ModelConfig, registered: Collection[str]) -> tuple[Place, str]:
    """The kind of place that holds this model's config, and its name or path there."""
    name, flag = config.name or DEFAULT_MODEL, config.name_flag
    if name.startswith("hf-hub:"):
        repository = name.removeprefix("hf-hub:")
        require(repository, f"{flag} hf-hub: needs a repository, such as hf-hub:timm/ViT-B-16-SigLIP.")
        return "hub", repository
    refuse_own_towers(name)
    if is_for_transformers(name.removeprefix("local-dir:")):
        return "transformers", name.removeprefix("local-dir:")
    if name.startswith("local-dir:"):
        folder = name.removeprefix("local-dir:")
        require(folder and Path(folder).is_dir(), f"{flag} {name}: there is no such folder.")
        if not Path(folder, CONFIG_FILE).is_file():
            raise _not_a_model(folder, config, registered)
        return "folder", folder
    if name == SMALL_MODEL:
        return "file", str(Path(__file__).with_name(f"{name}.json"))
    if name.lower().endswith(".json"):
        require(Path(name).is_file(), f"{flag} {name}: there is no such file.")
        return "file", name
    if Path(name, CONFIG_FILE).is_file():
        return "folder", name
    if name.replace("/", "-") in registered:  # OpenAI writes ViT-B/32
        return "registry", name.replace("/", "-")
    raise _not_a_model(name, config, registered)


def require_weights_file(config: ModelConfig, advice: str = "") -> Path:
    """The file that --model.pretrained names, or an error that ends in `advice`."""
    path, typed = Path(str(config.pretrained)), f"{config.pretrained_flag} {config.pretrained}"
    require(
        not path.is_dir(),
        f"{typed} is a folder. Give a model's folder as {config.name_flag}, or name the weights file in it.",
    )
    require(path.is_file(), f"{typed}: there is no such file.{advice}")
    return path


def check_model_flags(config: ModelConfig) -> None:
    """Refuse a mistyped model name or a missing weights file. A tag is checked later, since open_clip lists them."""
    place, _ = locate(config, shipped_names())
    if not config.pretrained:
        return
    looks_like_a_file = "/" in config.pretrained or config.pretrained.lower().endswith(WEIGHTS_SUFFIXES)
    if looks_like_a_file:
        require_weights_file(config)
    elif place != "registry":
        require_weights_file(config, " Tags belong to open_clip's own model names, such as ViT-B-32.")
