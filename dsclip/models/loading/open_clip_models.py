"""A whole model in open_clip's terms: a registered name and tag, a config file, a folder or a hub repository."""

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
from dsclip.errors import UserError, library_call, require, suggestion
from dsclip.models.formats.open_clip_folder import COMPUTED_KEY, EXPORT_MARK, LOSS_KEY, WEIGHTS_FILE
from dsclip.models.loading import transformers_models
from dsclip.models.loading.blueprint import Blueprint
from dsclip.models.names import CONFIG_FILE, WRAPPER_FILES, locate, require_weights_file

_TAG_PREPROCESSING = ("mean", "std", "interpolation", "resize_mode")


def blueprint(config: ModelConfig) -> Blueprint:
    """The model that --model.name and --model.pretrained describe."""
    name = config.name or DEFAULT_MODEL
    place, address = locate(config, open_clip.list_models())
    if place == "registry":
        return _registered(address, config)
    if place == "hub":
        found = _on_hub(name, address)
    elif place == "transformers":
        found = transformers_models.blueprint(name, address)
    elif place == "folder":
        found = _in_folder(name, Path(address), config.pretrained)
    else:
        found = _described_by(name, _read_config(Path(address)))
    if config.pretrained:
        _use_weights(found, require_weights_file(config))
    return found


def _use_weights(model: Blueprint, path: Path) -> None:
    model.origin, model.fetch_weights, model.read_weights = "pretrained", lambda: path, None


def _read_config(path: Path) -> dict[str, Any]:
    """The content of an open_clip_config.json. A bare model config is put in that form."""
    with library_call(f"{path} could not be read as JSON"):
        written = json.loads(path.read_bytes())
    require(isinstance(written, dict), f"{path} is not an open_clip model config: it is not a JSON object.")
    return written if "model_cfg" in written else {"model_cfg": written}


def _described_by(name: str, written: dict[str, Any]) -> Blueprint:
    model = Blueprint(name, written["model_cfg"], written.get("preprocess_cfg") or {}, loss=written.get(LOSS_KEY))
    require(
        isinstance(model.architecture, dict), f"{name} is not an open_clip model config: model_cfg is not an object."
    )
    require(
        model.loss in (None, "softmax", "sigmoid"), f"{LOSS_KEY} in the config of {name} must be softmax or sigmoid."
    )
    model.computed = written.get(COMPUTED_KEY, {})
    return model


def _keeps_tokenizer_files(model: Blueprint) -> bool:
    text = model.architecture.get("text_cfg") or {}
    return "hf_tokenizer_name" in text or "tiktoken_bpe_path" in text


def _in_folder(name: str, folder: Path, other_weights: str | None) -> Blueprint:
    written = _read_config(folder / CONFIG_FILE)
    model = _described_by(name, written)
    if _keeps_tokenizer_files(model):
        model.tokenizer = f"local-dir:{folder}"
    if weights := _find_checkpoint_in_dir(folder):
        _use_weights(model, Path(weights))
        has_bias = model.architecture.get("init_logit_bias") is not None
        if EXPORT_MARK in written and has_bias and not model.loss:
            model.changes.append(
                "the folder does not record its loss, which is taken to be the sigmoid "
                "(if its run had no --loss.kind sigmoid, give --loss.kind softmax)"
            )
    elif not other_weights:
        # A config alone is open_clip's way to define a new architecture. An export, or a download with its model card,
        # has lost its weights.
        require(
            EXPORT_MARK not in written and not (folder / "README.md").exists(),
            f"{folder} has no weights file ({WEIGHTS_FILE}). Copy it there, or train this "
            f"architecture from scratch with --model.name {folder / CONFIG_FILE}",
        )
    return model


def _on_hub(name: str, repository: str) -> Blueprint:
    def download(filename: str | None = None) -> Path:
        with library_call(f"{repository} could not be fetched from the Hugging Face Hub"):
            return Path(download_pretrained_from_hf(repository, filename))

    try:
        written = _read_config(download(CONFIG_FILE))
    except UserError as error:
        for mark in ("config.json", *WRAPPER_FILES):
            try:
                download(mark)
            except UserError:
                continue
            return transformers_models.blueprint(name, repository)
        raise error from None
    model = _described_by(name, written)
    model.origin, model.fetch_weights = "pretrained", download
    if _keeps_tokenizer_files(model):
        model.tokenizer = name
    return model


def _registered(name: str, config: ModelConfig) -> Blueprint:
    model, pretrained = Blueprint(name, open_clip.get_model_config(name), tokenizer=name), config.pretrained
    if not pretrained:
        return model
    if tag := open_clip.get_pretrained_cfg(name, pretrained):
        model.origin, model.fetch_weights = "pretrained", partial(_download_tag, name, pretrained, tag)
        model.preprocess = tag
        _take_activation(model, tag)
        return model

    tags = open_clip.list_pretrained_tags_by_model(name)
    advice = f"{suggestion(pretrained, tags)} The tags of {name} are: {', '.join(tags) or 'none'}."
    path = require_weights_file(config, advice)
    _use_weights(model, path)
    is_in_model_folder = (path.parent / CONFIG_FILE).is_file() and _find_checkpoint_in_dir(path.parent) == str(path)
    if is_in_model_folder:
        made_as = _described_by(name, _read_config(path.parent / CONFIG_FILE))
        model.preprocess, model.loss = made_as.preprocess, made_as.loss
        _take_activation(model, made_as.architecture)
    else:
        _doubt_bare_file(model, path, tags)
    return model


def _download_tag(name: str, pretrained: str, tag: dict[str, Any]) -> Path:
    with library_call(f"The weights {pretrained} of {name} could not be downloaded"):
        return Path(download_pretrained(tag))


def _activation(settings: dict[str, Any]) -> str:
    return "QuickGELU" if settings.get("quick_gelu") else "GELU"


def _take_activation(model: Blueprint, made_with: dict[str, Any]) -> None:
    """open_clip registers OpenAI's weights, among others, under names that have the wrong activation."""
    if _activation(model.architecture) != _activation(made_with):
        model.architecture["quick_gelu"] = bool(made_with.get("quick_gelu"))


def _doubt_bare_file(model: Blueprint, path: Path, tags: list[str]) -> None:
    """Note the assumptions about a bare weights file that are wrong for published weights of this architecture."""
    published = {tag: open_clip.get_pretrained_cfg(model.name, tag) for tag in tags}
    activation, defaults = _activation(model.architecture), vars(PreprocessCfg())
    other_activation = [tag for tag, made in published.items() if _activation(made) != activation]
    other_preprocessing = [
        tag for tag, made in published.items() if any(made[key] != defaults[key] for key in _TAG_PREPROCESSING)
    ]
    if other_activation:
        model.changes.append(
            f"the file's activation is taken to be {activation} (for weights that come from the tag "
            f"{other_activation[0]}, name {model.name}-quickgelu)"
        )
    if other_preprocessing:
        model.changes.append(
            f"the file's preprocessing is taken to be OpenAI's (for weights that come from the tag "
            f"{other_preprocessing[0]}, put them in a folder with their {CONFIG_FILE})"
        )
    if tags and other_preprocessing == tags:
        repository = published[tags[0]]["hf_hub"].rstrip("/")
        config_file = Path(open_clip.__file__).with_name("model_configs") / f"{model.name}.json"
        model.ambiguity = (
            f"{path} does not say how its images were prepared, and no published weights of {model.name} take "
            "open_clip's default. Name a config that says so in place of that name:\n"
            f"  {f'hf-hub:{repository}' if repository else f'a folder with their {CONFIG_FILE}'}   "
            f"(for weights that come from the tag {tags[0]})\n"
            f"  {config_file}   (for weights that open_clip trained from scratch)"
        )
