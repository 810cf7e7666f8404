"""Describes a whole model in open_clip's terms: a registered name and tag, a config file, a folder or a repository.

A blueprint describes a model before it is built, and has the functions that fetch its weights.
"""

import json
from functools import partial
from pathlib import Path
from typing import Any

import open_clip
from open_clip.factory import _find_checkpoint_in_dir
from open_clip.pretrained import download_pretrained, download_pretrained_from_hf
from open_clip.transform import PreprocessCfg

from dsclip.config import ModelConfig
from dsclip.config.model import DEFAULT_MODEL
from dsclip.errors import UserError, as_user_error, did_you_mean, require
from dsclip.models.formats import text_encoder_config
from dsclip.models.formats.open_clip_folder import DERIVED_TENSORS_KEY, FORMAT_KEY, LOSS_KEY, WEIGHTS_FILE
from dsclip.models.loading import transformers_models
from dsclip.models.loading.blueprint import Blueprint
from dsclip.models.names import CONFIG_FILE, WRAPPER_FILES, existing_weights_file, locate

_PREPROCESSING_KEYS = ("mean", "std", "interpolation", "resize_mode")


def describe(config: ModelConfig) -> Blueprint:
    """Returns the blueprint of the model that --model.name and --model.pretrained describe."""
    name = config.name or DEFAULT_MODEL
    location_kind, address = locate(config, open_clip.list_models())
    if location_kind == "registry":
        return _from_registry(address, config)
    if location_kind == "hub":
        blueprint = _from_hub(name, address)
    elif location_kind == "transformers":
        blueprint = transformers_models.describe(name, address)
    elif location_kind == "folder":
        blueprint = _from_folder(name, Path(address), has_other_weights=bool(config.pretrained))
    else:
        blueprint = _from_config(name, _read_config(Path(address)))
    if config.pretrained:
        _set_weights_file(blueprint, existing_weights_file(config))
    return blueprint


def _set_weights_file(blueprint: Blueprint, path: Path) -> None:
    """Makes the blueprint load this file, in place of any weights that it had."""
    blueprint.origin = "pretrained"
    blueprint.fetch_weights_file = lambda: path
    blueprint.read_weights = None


def _read_config(path: Path) -> dict[str, Any]:
    """Returns the content of an open_clip_config.json. A plain model config is wrapped as its "model_cfg"."""
    with as_user_error(f"{path} could not be read as JSON"):
        content = json.loads(path.read_bytes())
    require(isinstance(content, dict), f"{path} is not an open_clip model config: it is not a JSON object.")
    return content if "model_cfg" in content else {"model_cfg": content}


def _from_config(name: str, folder_config: dict[str, Any]) -> Blueprint:
    """Returns a blueprint without weights, from what `_read_config` returned."""
    preprocess = folder_config.get("preprocess_cfg") or {}
    blueprint = Blueprint(name, folder_config["model_cfg"], preprocess=preprocess, loss=folder_config.get(LOSS_KEY))
    is_object = isinstance(blueprint.architecture, dict)
    require(is_object, f"{name} is not an open_clip model config: model_cfg is not an object.")
    is_known_loss = blueprint.loss in (None, "softmax", "sigmoid")
    require(is_known_loss, f"{LOSS_KEY} in the config of {name} must be softmax or sigmoid.")
    blueprint.derived_checksums = folder_config.get(DERIVED_TENSORS_KEY, {})
    return blueprint


def _has_tokenizer_files(blueprint: Blueprint) -> bool:
    """Whether the model's tokenizer needs files that are saved with the model."""
    text_config = blueprint.architecture.get("text_cfg") or {}
    return "hf_tokenizer_name" in text_config or "tiktoken_bpe_path" in text_config


def _from_folder(name: str, folder: Path, has_other_weights: bool) -> Blueprint:
    """Returns the blueprint of an open_clip folder.

    `has_other_weights` says that --model.pretrained supplies the weights, so that the folder need not.
    """
    folder_config = _read_config(folder / CONFIG_FILE)
    blueprint = _from_config(name, folder_config)
    text_encoder_config.use_copy_if_needed(folder, blueprint.architecture)
    is_from_dsclip = FORMAT_KEY in folder_config
    if _has_tokenizer_files(blueprint):
        blueprint.tokenizer_name = f"local-dir:{folder}"
    if weights_file := _find_checkpoint_in_dir(folder):
        _set_weights_file(blueprint, Path(weights_file))
        has_bias = blueprint.architecture.get("init_logit_bias") is not None
        if is_from_dsclip and has_bias and not blueprint.loss:
            blueprint.changes.append(
                "the folder does not record its loss, which is taken to be the sigmoid "
                "(if its run had no --loss.kind sigmoid, give --loss.kind softmax)"
            )
    elif not has_other_weights:
        # A folder with only a config is open_clip's way to define a new architecture. But if dsclip exported it, or it
        # has a model card, then it once had weights and has lost them.
        require(
            not is_from_dsclip and not (folder / "README.md").exists(),
            f"{folder} has no weights file ({WEIGHTS_FILE}). Copy it there, or train this "
            f"architecture from scratch with --model.name {folder / CONFIG_FILE}",
        )
    return blueprint


def _from_hub(name: str, repository: str) -> Blueprint:
    """Returns the blueprint of a Hub repository: as open_clip's if it has that config, or else as transformers'."""

    failure_message = f"{repository} could not be fetched from the Hugging Face Hub"

    def download(file_name: str) -> Path:
        with as_user_error(failure_message):
            return Path(download_pretrained_from_hf(repository, file_name))

    def download_weights() -> Path:
        with as_user_error(failure_message):
            return Path(download_pretrained_from_hf(repository))  # open_clip knows the weights file's names

    try:
        folder_config = _read_config(download(CONFIG_FILE))
    except UserError as error:
        for marker_file in ("config.json", *WRAPPER_FILES):
            try:
                download(marker_file)
            except UserError:
                continue
            return transformers_models.describe(name, repository)
        raise error from None
    blueprint = _from_config(name, folder_config)
    blueprint.origin, blueprint.fetch_weights_file = "pretrained", download_weights
    if _has_tokenizer_files(blueprint):
        blueprint.tokenizer_name = name
    return blueprint


def _from_registry(name: str, config: ModelConfig) -> Blueprint:
    """Returns the blueprint of one of open_clip's model names, with the weights of a pretrained tag or of a file."""
    blueprint = Blueprint(name, open_clip.get_model_config(name), tokenizer_name=name)
    pretrained = config.pretrained
    if not pretrained:
        return blueprint
    if tag_config := open_clip.get_pretrained_cfg(name, pretrained):
        blueprint.origin = "pretrained"
        blueprint.fetch_weights_file = partial(_download_tag, name, pretrained, tag_config)
        blueprint.preprocess = tag_config
        _match_activation(blueprint, tag_config)
        return blueprint

    tags = open_clip.list_pretrained_tags_by_model(name)
    advice = f"{did_you_mean(pretrained, tags)} The tags of {name} are: {', '.join(tags) or 'none'}."
    path = existing_weights_file(config, advice)
    _set_weights_file(blueprint, path)
    is_in_model_folder = (path.parent / CONFIG_FILE).is_file() and _find_checkpoint_in_dir(path.parent) == str(path)
    if is_in_model_folder:
        folder_blueprint = _from_config(name, _read_config(path.parent / CONFIG_FILE))
        blueprint.preprocess, blueprint.loss = folder_blueprint.preprocess, folder_blueprint.loss
        _match_activation(blueprint, folder_blueprint.architecture)
    else:
        _note_bare_file_assumptions(blueprint, path, tags)
    return blueprint


def _download_tag(name: str, tag_name: str, tag_config: dict[str, Any]) -> Path:
    with as_user_error(f"The weights {tag_name} of {name} could not be downloaded"):
        return Path(download_pretrained(tag_config))


def _activation(settings: dict[str, Any]) -> str:
    """Returns the name of the activation that a model config or a pretrained tag's config selects."""
    return "QuickGELU" if settings.get("quick_gelu") else "GELU"


def _match_activation(blueprint: Blueprint, trained_config: dict[str, Any]) -> None:
    """Gives the blueprint the activation that its weights were trained with, according to `trained_config`.

    open_clip registers some weights, OpenAI's among them, under model names that have the wrong activation.
    """
    if _activation(blueprint.architecture) != _activation(trained_config):
        blueprint.architecture["quick_gelu"] = bool(trained_config.get("quick_gelu"))


def _note_bare_file_assumptions(blueprint: Blueprint, path: Path, tags: list[str]) -> None:
    """Notes what is assumed about a weights file that comes without a config.

    An assumption is noted if it is wrong for one of the architecture's pretrained `tags`. If the assumed preprocessing
    is wrong for all of them, the blueprint gets the error message that asks the user for a config.
    """
    tag_configs = {tag: open_clip.get_pretrained_cfg(blueprint.name, tag) for tag in tags}
    activation, defaults = _activation(blueprint.architecture), vars(PreprocessCfg())
    tags_with_other_activation = [tag for tag in tag_configs if _activation(tag_configs[tag]) != activation]
    tags_with_other_preprocessing = [
        tag for tag in tag_configs if any(tag_configs[tag][key] != defaults[key] for key in _PREPROCESSING_KEYS)
    ]
    if tags_with_other_activation:
        blueprint.changes.append(
            f"the file's activation is taken to be {activation} (for weights that come from the tag "
            f"{tags_with_other_activation[0]}, name {blueprint.name}-quickgelu)"
        )
    if tags_with_other_preprocessing:
        blueprint.changes.append(
            f"the file's preprocessing is taken to be OpenAI's (for weights that come from the tag "
            f"{tags_with_other_preprocessing[0]}, put them in a folder with their {CONFIG_FILE})"
        )
    if tags and tags_with_other_preprocessing == tags:
        repository = tag_configs[tags[0]]["hf_hub"].rstrip("/")
        config_file = Path(open_clip.__file__).with_name("model_configs") / f"{blueprint.name}.json"
        published_config = f"hf-hub:{repository}" if repository else f"a folder with their {CONFIG_FILE}"
        blueprint.ambiguity_error = (
            f"{path} does not say how its images were prepared, and no published weights of {blueprint.name} take "
            "open_clip's default. Name a config that says so in place of that name:\n"
            f"  {published_config}   (for weights that come from the tag {tags[0]})\n"
            f"  {config_file}   (for weights that open_clip trained from scratch)"
        )
