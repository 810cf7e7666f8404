"""Builds the model that the flags describe: first its source's blueprint, and then the flags' overrides on top."""

import copy
import dataclasses
import json
import os
import tempfile
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import open_clip
import torch
from open_clip.tokenizer import DEFAULT_CONTEXT_LENGTH, HFTokenizer
from open_clip.transformer import VisionTransformer

from dsclip.config import ModelConfig
from dsclip.config.model import RESIZE_MODES
from dsclip.data import pixel_range
from dsclip.errors import as_user_error, import_extra, require
from dsclip.models import checksums
from dsclip.models.custom.dual_encoder import PythonTowers
from dsclip.models.custom.model import build_custom_model
from dsclip.models.formats.transformers_names import names_in_transformers
from dsclip.models.loading import open_clip_models, pretrained_towers, resizing, transformers_models, vocabulary
from dsclip.models.loading.blueprint import Blueprint
from dsclip.models.loading.weights import read_weights, require_matching_tensors, to_model_layout
from dsclip.models.model import LOGIT_PARAMETERS, Model, Weights
from dsclip.models.random_weights import CheapInitialisation
from dsclip.objective.sigmoid import START_BIAS
from dsclip.utils.console import notice, stdout_silenced
from dsclip.utils.keys import stable_hash
from dsclip.utils.logs import without_noise
from dsclip.utils.seeds import seeded

_BIG_VISION_SUFFIXES = (".npz", ".npy")
_TINY_IMAGE_TOWER = {"image_size": 1, "patch_size": 1, "width": 64, "layers": 1}
_DEFAULT_IMAGE_SIZE = 224
"""The size that open_clip takes where a config gives none."""


def load_model(config: ModelConfig, with_weights: bool = True, blueprint: Blueprint | None = None) -> Model:
    """Returns the model on the host in fp32, with any random weights drawn from a fixed seed.

    If `with_weights` is false, the model is on the meta device, where it takes no memory. Pass `blueprint` if
    `describe_model` has made it already.
    """
    with seeded(0, torch.device("cpu")):
        return build_model(blueprint or describe_model(config), config, with_weights)


def build_model(
    blueprint: Blueprint, config: ModelConfig, with_weights: bool, logit_bias: float | None = None
) -> Model:
    """Builds the model, and draws any random weights from the caller's random state.

    Without weights, the model is on the meta device. If it has no logit bias and `logit_bias` is given, it gets one.
    """
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # the data loader forks this process
    if config.context_length == "auto":  # a command with training data has replaced it by now
        config = dataclasses.replace(config, context_length=None)
    if model := blueprint.built_model:  # it always has its weights, since a user's code may fail on the meta device
        if model.logit_bias is None and logit_bias is not None:
            model.clip.logit_bias = torch.nn.Parameter(torch.tensor(float(logit_bias)))
        return model
    with stdout_silenced(), torch.device("cpu" if with_weights else "meta"):
        if blueprint.original_clip:
            return _build_with_new_text_tower(blueprint, blueprint.original_clip, config, with_weights, logit_bias)
        return _build(blueprint, config, with_weights, logit_bias)


def load_trained_model(config: ModelConfig, blueprint: Blueprint | None = None, is_recorded: bool = False) -> Model:
    """Returns a pretrained model for inference, and prints a notice for each way in which the flags change it.

    `is_recorded` says that an index or a run has used this model before. It is then loaded as it was at that time, even
    if its blueprint is ambiguous.
    """
    blueprint = blueprint or describe_model(config)
    if not is_recorded:
        blueprint.require_unambiguous()
    model = load_model(config, blueprint=blueprint)
    require(
        model.origin == "pretrained",
        f"{model.name} has no trained weights. Give {config.pretrained_flag}, or a run's model/ as {config.name_flag}.",
    )
    for change in model.changes:
        notice(f"In {model.name}, {change}.")
    return model


def describe_model(config: ModelConfig) -> Blueprint:
    """Returns the blueprint of the model that the flags name. A new source of models gets a branch here."""
    if isinstance(config.name, PythonTowers):
        model = build_custom_model(config)
        return Blueprint(model.name, model.architecture, model.preprocess, origin=model.origin, built_model=model)
    return _describe_published_model(config)


@stdout_silenced()
def _describe_published_model(config: ModelConfig) -> Blueprint:
    """Returns the blueprint of any model other than a user's own towers."""
    blueprint = open_clip_models.describe(config)
    _require_dual_encoder(blueprint)
    if config.image_tower or config.text_tower:
        return pretrained_towers.describe(blueprint, config)
    return blueprint


def _require_dual_encoder(blueprint: Blueprint) -> None:
    """Raises UserError unless the config describes an image tower and a text tower, with no captioning decoder."""
    name, architecture = blueprint.name, blueprint.architecture
    towers = {key: architecture.get(key) for key in ("vision_cfg", "text_cfg")}
    missing = [key for key, tower in towers.items() if not isinstance(tower, dict)]
    if "embed_dim" not in architecture:
        missing.append("embed_dim")
    with as_user_error(f"{name} is not an open_clip model config"):
        has_decoder = open_clip.traits_from_config(architecture).generative
        has_decoder |= "cross_attn_ratio" in (towers["text_cfg"] or {})  # MaMMUT, as LAION's fork writes it
    require(
        not has_decoder,
        f"{name} has a captioner (CoCa and its kin), which a contrastive loss cannot train. "
        "Choose a dual encoder such as ViT-B-32.",
    )
    require("audio_cfg" not in architecture, f"{name} is an audio model; dsclip trains on images.")
    require(not missing, f"{name} is not an open_clip model config: it lacks {', '.join(sorted(missing))}.")


def _register_config(architecture: dict[str, Any]) -> str:
    """Registers a config with open_clip and returns its name, since open_clip builds only from names."""
    name = f"dsclip-{stable_hash(architecture)}"
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"{name}.json")
        path.write_text(json.dumps(architecture))
        open_clip.add_model_config(path)
    return name


def _with_overrides(architecture: dict[str, Any], config: ModelConfig) -> dict[str, Any]:
    """Returns a copy of the config with the flags' image size, patch dropout and context length."""
    overridden = copy.deepcopy(architecture)
    for tower, key in (("vision_cfg", "image_size"), ("vision_cfg", "patch_dropout"), ("text_cfg", "context_length")):
        if getattr(config, key) is not None:
            overridden[tower][key] = getattr(config, key)
    return overridden


def _build(blueprint: Blueprint, config: ModelConfig, with_weights: bool, logit_bias: float | None) -> Model:
    """Creates open_clip's module, loads and resizes its weights, and adds the tokenizer and the preprocessing."""
    path = blueprint.fetch_weights_file() if with_weights and blueprint.fetch_weights_file else None
    state_dict = read_weights(path) if path and path.suffix not in _BIG_VISION_SUFFIXES else None
    if with_weights and blueprint.read_weights:
        state_dict = blueprint.read_weights()

    architecture = _with_overrides(blueprint.architecture, config)
    config_has_bias = architecture.get("init_logit_bias") is not None
    comes_with_bias = "logit_bias" in state_dict if state_dict else config_has_bias
    if not config_has_bias and (comes_with_bias or logit_bias is not None):
        architecture["init_logit_bias"] = START_BIAS if logit_bias is None else logit_bias

    is_timm = bool(architecture["vision_cfg"].get("timm_model_name"))
    if is_timm:  # a timm tower is built at the blueprint's size, and resized once it holds its weights
        original_size = blueprint.architecture["vision_cfg"].get("image_size", _DEFAULT_IMAGE_SIZE)
        architecture["vision_cfg"]["image_size"] = original_size
    with CheapInitialisation() if state_dict else nullcontext():
        clip = _create_clip(blueprint, architecture, config, with_weights)
    if with_weights and blueprint.read_trunk_weights:
        clip.visual.trunk.load_state_dict(blueprint.read_trunk_weights())
    _disable_hub_kernels(clip)
    may_resize_timm = is_timm and not config.image_tower  # --model.image_tower is built at the requested size
    if may_resize_timm:
        resizing.fit_timm_tower_to_weights(clip, architecture, state_dict or {}, config.image_size)

    changes = blueprint.changes + _input_changes(blueprint, config)
    weights_as_read: Weights = {}
    if path or state_dict:
        source = path or blueprint.name
        weights_as_read, resizing_changes = _load_weights(clip, blueprint, source, state_dict, config)
        changes += resizing_changes
    if may_resize_timm and config.image_size:
        resizing.resize_timm_tower(clip, architecture, config.image_size)
    changes += _limit_context_length(clip, architecture, config)
    changes += _disable_layer_drop(clip)

    model = Model(
        name=blueprint.name,
        clip=clip,
        tokenizer=_load_tokenizer(blueprint, architecture),
        architecture=architecture,
        preprocess=_preprocess_config(blueprint, clip, config.fit),
        origin=blueprint.origin,
        new_projections=blueprint.new_projections,
        derived_checksums=_derived_checksums(blueprint, weights_as_read, clip.state_dict()) if with_weights else {},
        changes=changes,
        published_as=blueprint.published_as,
    )
    if blueprint.origin == "pretrained":
        model.loss = blueprint.loss or ("sigmoid" if comes_with_bias else "softmax")
    require(
        not config.patch_dropout or is_timm or isinstance(clip.visual, VisionTransformer),
        f"{model.name} has no patches to drop. Remove --model.patch_dropout.",
    )
    vocabulary.require_tokens_in_table(model)
    if with_weights and (config.image_size or config.image_tower):
        _check_image_forward_pass(model)
    return model


def _build_with_new_text_tower(
    blueprint: Blueprint, original_clip: Blueprint, config: ModelConfig, with_weights: bool, logit_bias: float | None
) -> Model:
    """Builds a pretrained CLIP as usual, and the new text tower beside it. Returns the CLIP with that text tower."""
    original_flags = dataclasses.replace(config, text_tower=None, context_length=None)
    original = _build(original_clip, original_flags, with_weights, logit_bias)

    # open_clip builds a text tower only as part of a whole model, so that model gets a tiny image tower at first.
    text_config = blueprint.architecture["text_cfg"]
    architecture = original.architecture | {"custom_text": True, "text_cfg": text_config}
    text_blueprint = dataclasses.replace(blueprint, architecture=architecture | {"vision_cfg": _TINY_IMAGE_TOWER})
    text_flags = ModelConfig(text_tower=config.text_tower, context_length=config.context_length)
    model = _build(text_blueprint, text_flags, with_weights, logit_bias=None)
    for name in ("visual", *LOGIT_PARAMETERS):
        setattr(model.clip, name, getattr(original.clip, name))
    return dataclasses.replace(
        model,
        architecture=model.architecture | {"vision_cfg": original.architecture["vision_cfg"]},
        preprocess=original.preprocess,
        keeps_clip_image_tower=True,
        derived_checksums={
            name: entry for name, entry in original.derived_checksums.items() if name.startswith("visual.")
        },
        changes=original.changes + model.changes,
        loss=original.loss,
    )


def _create_clip(blueprint: Blueprint, architecture: dict[str, Any], config: ModelConfig, with_weights: bool) -> Any:
    """Returns open_clip's module.

    Its weights are random, except in a tower that timm or transformers loads pretrained.
    """
    text_config = architecture["text_cfg"]
    if text_config.get("hf_model_name") or text_config.get("hf_tokenizer_name"):
        import_extra("transformers", "transformers")
    if os.path.isdir(text_config.get("hf_model_name") or ""):
        # open_clip reads this folder whenever the saved model is loaded, from any working directory.
        text_config["hf_model_name"] = os.path.abspath(text_config["hf_model_name"])
    name = _register_config(architecture)
    hint = " with --model.patch_dropout" if config.patch_dropout else ""
    with as_user_error(f"The model {blueprint.name} could not be built{hint}"), without_noise("open_clip.factory"):
        return open_clip.create_model(
            name,
            pretrained_image=with_weights and bool(config.image_tower) and not blueprint.read_trunk_weights,
            pretrained_text=with_weights and blueprint.origin != "pretrained",
            device="cpu" if with_weights else "meta",
        )


def _disable_hub_kernels(clip: Any) -> None:
    """Stops a transformers model on a GPU from downloading and running kernels at each `train()` or `eval()`."""
    for module in clip.modules():
        if getattr(module, "use_kernels", False):
            module.use_kernels = False


def _input_changes(blueprint: Blueprint, config: ModelConfig) -> list[str]:
    """Returns a sentence for each way in which a pretrained model gets other inputs than it was trained on."""
    if blueprint.origin != "pretrained":
        return []
    vision_config, changes = blueprint.architecture["vision_cfg"], []
    trained_size, trained_dropout = (
        vision_config.get("image_size", _DEFAULT_IMAGE_SIZE),
        vision_config.get("patch_dropout", 0),
    )
    if config.image_size not in (None, trained_size):
        changes.append(f"images are {config.image_size} px, not {trained_size}")
    if open_clip.traits_from_config(blueprint.architecture).image_input == "naflex":
        changes.append("the NaFlex image tower gets images of one size, not at their own aspect ratios")
    if config.patch_dropout not in (None, trained_dropout):
        changes.append(f"patch dropout is {config.patch_dropout:g}, not {trained_dropout:g}")
    if config.fit and RESIZE_MODES[config.fit] != blueprint.preprocess.get("resize_mode", "shortest"):
        changes.append(f"images are fitted by {config.fit}, unlike those that the weights were trained on")
    trained_length = blueprint.architecture["text_cfg"].get("context_length", DEFAULT_CONTEXT_LENGTH)
    if config.context_length not in (None, trained_length):
        changes.append(f"captions are cut at {config.context_length} tokens, not {trained_length}")
    return changes


def _load_weights(
    clip: Any, blueprint: Blueprint, source: Path | str, state_dict: Weights | None, config: ModelConfig
) -> tuple[Weights, list[str]]:
    """Loads the weights into `clip`, and returns (the weights before any resizing, a sentence for each resizing).

    `source` is the weights' file or the model's name. `state_dict` is None if `source` is a big_vision file.
    """
    if state_dict is None:  # only open_clip can map big_vision's arrays to its modules
        with as_user_error(f"The weights in {source} could not be loaded into {blueprint.name}"):
            open_clip.load_checkpoint(clip, str(source))
        return clip.state_dict(), []
    weights, model_weights = to_model_layout(clip, state_dict), clip.state_dict()
    if "logit_bias" in model_weights:
        weights.setdefault("logit_bias", model_weights["logit_bias"])
    weights_as_read = dict(weights)
    changes = resizing.fit_image_positions(clip, weights)
    changes += resizing.fit_text_positions(clip, weights, blueprint.interpolates_text_positions)
    require_matching_tensors(weights, model_weights, source, blueprint.name, config.name_flag)
    clip.load_state_dict(weights)
    return weights_as_read, changes


def _derived_checksums(blueprint: Blueprint, weights_as_read: Weights, weights: Weights) -> checksums.DerivedChecksums:
    """Returns an entry for each of the model's `weights` that loading resized, or merged an adapter into."""
    derived = blueprint.derived_checksums | checksums.resized_tensors(weights_as_read, weights)
    for name_in_trunk, original_shape in blueprint.original_trunk_shapes.items():
        name = f"visual.trunk.{name_in_trunk}"
        if name in weights and weights[name].shape != original_shape:
            # The tensor arrives already resized, so only its original shape and the other tensors identify it.
            derived[name] = checksums.checksum(weights[name]), list(original_shape)
    if unmerged := blueprint.unmerged_checksums:
        for name, tensor in weights.items():
            if sources := [unmerged[part] for part in names_in_transformers(name) if part in unmerged]:
                derived[name] = checksums.checksum(tensor), sources
    return derived


def _limit_context_length(clip: Any, architecture: dict[str, Any], config: ModelConfig) -> list[str]:
    """Cuts the config's context length to the text tower's positions, and returns a sentence if it did so.

    Raises UserError instead if --model.context_length asked for the longer context.
    """
    text_config, limit = architecture["text_cfg"], resizing.max_context_length(clip)
    length = text_config.get("context_length", DEFAULT_CONTEXT_LENGTH)
    if limit is None or length <= limit:
        return []
    require(
        config.context_length is None,
        f"--model.context_length {length} is too long: "
        f"{text_config['hf_model_name']} has positions for {limit} tokens.",
    )
    text_config["context_length"] = limit
    return [f"captions are cut at {limit} tokens, not {length}, since the text tower has no more positions"]


def _disable_layer_drop(clip: Any) -> list[str]:
    """Switches LayerDrop off, and returns a sentence for each module that had it.

    With LayerDrop, ranks would skip different layers, and then wait in different collectives.
    """
    modules: list[Any] = [module for module in clip.modules() if getattr(module, "layerdrop", 0)]
    changes = [
        f"LayerDrop is 0, not {module.layerdrop:g}, since all ranks must run the same layers" for module in modules
    ]
    for module in modules:
        module.layerdrop = 0.0
    return changes


def _load_tokenizer(blueprint: Blueprint, architecture: dict[str, Any]) -> Any:
    """Returns the model's tokenizer, which cleans captions as the model's own library does."""
    length = architecture["text_cfg"].get("context_length")
    with as_user_error(f"The tokenizer of {blueprint.name} could not be loaded"):
        if blueprint.tokenizer_address:
            tokenizer = HFTokenizer(blueprint.tokenizer_address, length, trust_remote_code=False)
        else:
            tokenizer = open_clip.get_tokenizer(
                blueprint.tokenizer_name or _register_config(architecture), context_length=length
            )
    # Without its files, transformers makes a tokenizer that knows no word.
    knows_words = not isinstance(tokenizer, HFTokenizer) or tokenizer.vocab_size > len(set(tokenizer.all_special_ids))
    require(knows_words, f"{blueprint.name} lacks its tokenizer's files. Copy them into its folder.")
    if blueprint.preprocess.get("library") == "transformers":
        tokenizer.clean_fn = str  # unlike open_clip, transformers gives its tokenizers the caption as it is
        tokenizer.tokenizer = transformers_models.lowercased_for_siglip2(tokenizer.tokenizer)
    return tokenizer


def _preprocess_config(blueprint: Blueprint, clip: Any, fit: str | None) -> dict[str, Any]:
    """Returns the preprocessing config, and sets it on `clip`.

    It holds open_clip's defaults, overridden by the model's settings, the image tower's size and --model.fit.
    """
    defaults = open_clip.transform.PreprocessCfg()
    preprocess = open_clip.transform.merge_preprocess_dict(defaults, blueprint.preprocess)
    preprocess["size"] = clip.visual.image_size
    if fit:
        preprocess["resize_mode"] = RESIZE_MODES[fit]
    preprocess |= {key: value for key, value in blueprint.preprocess.items() if key in ("library", pixel_range.KEY)}
    open_clip.set_model_preprocess_cfg(clip, preprocess)
    return preprocess


def _check_image_forward_pass(model: Model) -> None:
    """Embeds one blank image, and raises UserError if the image tower fails on it.

    A tower may reject the image size, or give an output that open_clip's projection cannot take. Only a forward pass
    shows either.
    """
    height, width = model.image_size
    message_on_failure = (
        f"The image tower of {model.name} cannot embed an image of {width} x {height} px. Choose another size or tower"
    )
    model.clip.visual.eval()
    with as_user_error(message_on_failure), torch.no_grad():
        model.clip.encode_image(torch.zeros(1, 3, height, width))
    model.clip.visual.train()
