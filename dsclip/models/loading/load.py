"""Builds the model that the flags describe: its origin gives a blueprint, and the flags' overrides go on top."""

import copy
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
from dsclip.errors import import_extra, library_call, require
from dsclip.models import checksums
from dsclip.models.formats.transformers_names import their_names
from dsclip.models.loading import open_clip_models, pretrained_towers, resizing, transformers_models, vocabulary
from dsclip.models.loading.blueprint import Blueprint
from dsclip.models.loading.weights import in_layout_of, read_weights, require_fit
from dsclip.models.model import Model, Weights
from dsclip.models.own.dual_encoder import PythonTowers
from dsclip.models.own.model import own_model
from dsclip.models.random_weights import WithoutRandomWeights
from dsclip.objective.sigmoid import START_BIAS
from dsclip.utils.console import notice, silenced
from dsclip.utils.keys import stored_key
from dsclip.utils.logs import without_noise
from dsclip.utils.seeds import seeded

_BIG_VISION_SUFFIXES = (".npz", ".npy")


def load_model(config: ModelConfig, weights: bool = True, blueprint: Blueprint | None = None) -> Model:
    """The model on the host in fp32, or without `weights` on the meta device, where it takes no memory.

    Give the `blueprint` if `describe_model` has made it already.
    """
    with seeded(0, torch.device("cpu")):
        return build_model(blueprint or describe_model(config), config, weights)


def build_model(blueprint: Blueprint, config: ModelConfig, weights: bool, logit_bias: float | None = None) -> Model:
    """As `load_model`, from the caller's random state. A model that has no logit bias gets any `logit_bias`."""
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # the loader forks
    if model := blueprint.built:  # with its weights in any case, since a user's code may fail on the meta device
        if model.logit_bias is None and logit_bias is not None:
            model.clip.logit_bias = torch.nn.Parameter(torch.tensor(float(logit_bias)))
        return model
    with silenced(), torch.device("cpu" if weights else "meta"):
        return _build(blueprint, config, weights, logit_bias)


def load_trained_model(config: ModelConfig, blueprint: Blueprint | None = None, is_recorded: bool = False) -> Model:
    """A model to use as it is, with a notice for each way in which the flags change it.

    One that `is_recorded` in an index or a run is read as it was then, and so is not refused as ambiguous.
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
    """Ask the origin that the flags name for its blueprint. A new origin gets a branch here."""
    if isinstance(config.name, PythonTowers):
        model = own_model(config)
        return Blueprint(model.name, model.architecture, model.preprocess, model.origin, built=model)
    return _describe_published_model(config)


@silenced()
def _describe_published_model(config: ModelConfig) -> Blueprint:
    blueprint = open_clip_models.blueprint(config)
    _require_dual_encoder(blueprint)
    if config.image_tower or config.text_tower:
        return pretrained_towers.blueprint(blueprint, config)
    return blueprint


def _require_dual_encoder(blueprint: Blueprint) -> None:
    name, architecture = blueprint.name, blueprint.architecture
    towers = {key: architecture.get(key) for key in ("vision_cfg", "text_cfg")}
    missing = [key for key, tower in towers.items() if not isinstance(tower, dict)]
    if "embed_dim" not in architecture:
        missing.append("embed_dim")
    with library_call(f"{name} is not an open_clip model config"):
        has_decoder = open_clip.traits_from_config(architecture).generative
        has_decoder |= "cross_attn_ratio" in (towers["text_cfg"] or {})  # MaMMUT, as LAION's fork writes it
    require(
        not has_decoder,
        f"{name} has a captioner (CoCa and its kin), which a contrastive loss cannot train. "
        "Choose a dual encoder such as ViT-B-32.",
    )
    require("audio_cfg" not in architecture, f"{name} is an audio model; dsclip trains on images.")
    require(not missing, f"{name} is not an open_clip model config: it lacks {', '.join(sorted(missing))}.")


def _register(architecture: dict[str, Any]) -> str:
    """open_clip builds models and tokenizers only by name, so give this config one."""
    name = f"dsclip-{stored_key(architecture)}"
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"{name}.json")
        path.write_text(json.dumps(architecture))
        open_clip.add_model_config(path)
    return name


def _with_overrides(architecture: dict[str, Any], config: ModelConfig) -> dict[str, Any]:
    changed = copy.deepcopy(architecture)
    for tower, key in (("vision_cfg", "image_size"), ("vision_cfg", "patch_dropout"), ("text_cfg", "context_length")):
        if getattr(config, key) is not None:
            changed[tower][key] = getattr(config, key)
    return changed


def _build(blueprint: Blueprint, config: ModelConfig, real: bool, logit_bias: float | None) -> Model:
    path = blueprint.fetch_weights() if real and blueprint.fetch_weights else None
    stored = read_weights(path) if path and path.suffix not in _BIG_VISION_SUFFIXES else None
    if real and blueprint.read_weights:
        stored = blueprint.read_weights()
    architecture = _with_overrides(blueprint.architecture, config)
    has_own_bias = "logit_bias" in stored if stored else architecture.get("init_logit_bias") is not None
    if architecture.get("init_logit_bias") is None and (has_own_bias or logit_bias is not None):
        architecture["init_logit_bias"] = START_BIAS if logit_bias is None else logit_bias

    is_timm = bool(architecture["vision_cfg"].get("timm_model_name"))
    if is_timm:  # it is resized once it holds its weights
        architecture["vision_cfg"]["image_size"] = blueprint.architecture["vision_cfg"].get("image_size", 224)
    with WithoutRandomWeights() if stored else nullcontext():
        clip = _create(blueprint, architecture, config, real)
    if real and blueprint.read_image_trunk:
        clip.visual.trunk.load_state_dict(blueprint.read_image_trunk())
    _keep_torchs_kernels(clip)
    resizes_timm = is_timm and not config.image_tower  # a tower that the flag names is built at its size
    if resizes_timm:
        resizing.fit_timm_tower_to_weights(clip, architecture, stored or {}, config.image_size)

    changes = blueprint.changes + _changed_inputs(blueprint, config)
    as_read: Weights = {}
    if path or stored:
        as_read, changed = _load_weights(clip, blueprint.name, path or blueprint.name, stored, config)
        changes += changed
    if resizes_timm and config.image_size:
        resizing.resize_timm_tower(clip, architecture, config.image_size)
    changes += _limit_context(clip, architecture, config)
    changes += _keep_every_layer(clip)

    model = Model(
        name=blueprint.name,
        clip=clip,
        tokenizer=_tokenizer(blueprint, architecture),
        architecture=architecture,
        preprocess=_preprocess(blueprint, clip, config.fit),
        origin=blueprint.origin,
        new_layers=blueprint.new_layers,
        computed=_computed(blueprint, as_read, clip.state_dict()) if real else {},
        changes=changes,
        published_as=blueprint.published_as,
    )
    if blueprint.origin == "pretrained":
        model.loss = blueprint.loss or ("sigmoid" if has_own_bias else "softmax")
    require(
        not config.patch_dropout or is_timm or isinstance(clip.visual, VisionTransformer),
        f"{model.name} has no patches to drop. Remove --model.patch_dropout.",
    )
    vocabulary.require_fit(model)
    if real and (config.image_size or config.image_tower):
        _require_image_size(model)
    return model


def _create(blueprint: Blueprint, architecture: dict[str, Any], config: ModelConfig, real: bool) -> Any:
    """open_clip's module, with random weights except in towers that bring their own."""
    text = architecture["text_cfg"]
    if text.get("hf_model_name") or text.get("hf_tokenizer_name"):
        import_extra("transformers", "transformers")
    if os.path.isdir(text.get("hf_model_name") or ""):
        text["hf_model_name"] = os.path.abspath(text["hf_model_name"])  # open_clip reads its config at every load
    name = _register(architecture)
    hint = " with --model.patch_dropout" if config.patch_dropout else ""
    with library_call(f"The model {blueprint.name} could not be built{hint}"), without_noise("open_clip.factory"):
        return open_clip.create_model(
            name,
            pretrained_image=real and bool(config.image_tower) and not blueprint.read_image_trunk,
            pretrained_text=real and blueprint.origin != "pretrained",
            device="cpu" if real else "meta",
        )


def _keep_torchs_kernels(clip: Any) -> None:
    """On a GPU, a transformers model would download kernels and run them, at each switch to or from evaluation."""
    for module in clip.modules():
        if getattr(module, "use_kernels", False):
            module.use_kernels = False


def _changed_inputs(blueprint: Blueprint, config: ModelConfig) -> list[str]:
    """Each way in which a pretrained model is given other inputs than it was made for."""
    if blueprint.origin != "pretrained":
        return []
    vision, changes = blueprint.architecture["vision_cfg"], []
    own_size, own_dropout = vision.get("image_size", 224), vision.get("patch_dropout", 0)
    if config.image_size not in (None, own_size):
        changes.append(f"images are {config.image_size} px, not {own_size}")
    if open_clip.traits_from_config(blueprint.architecture).image_input == "naflex":
        changes.append("the NaFlex image tower gets images of one size, not at their own aspect ratios")
    if config.patch_dropout not in (None, own_dropout):
        changes.append(f"patch dropout is {config.patch_dropout:g}, not {own_dropout:g}")
    if config.fit and RESIZE_MODES[config.fit] != blueprint.preprocess.get("resize_mode", "shortest"):
        changes.append(f"images are fitted by {config.fit}, unlike those that the weights were trained on")
    own_length = blueprint.architecture["text_cfg"].get("context_length", DEFAULT_CONTEXT_LENGTH)
    if config.context_length not in (None, own_length):
        changes.append(f"captions are cut at {config.context_length} tokens, not {own_length}")
    return changes


def _load_weights(
    clip: Any, name: str, path: Path | str, stored: Weights | None, config: ModelConfig
) -> tuple[Weights, list[str]]:
    """Put the weights into the model. Returns them before any resizing, and what had to be changed."""
    if stored is None:  # big_vision's arrays, which only open_clip can map to its modules
        with library_call(f"The weights in {path} could not be loaded into {name}"):
            open_clip.load_checkpoint(clip, str(path))
        return clip.state_dict(), []
    weights, own = in_layout_of(clip, stored), clip.state_dict()
    if "logit_bias" in own:
        weights.setdefault("logit_bias", own["logit_bias"])
    as_read = dict(weights)
    changes = resizing.fit_image_positions(clip, weights)
    changes += resizing.fit_text_positions(clip, weights)
    require_fit(weights, own, path, name, config.name_flag)
    clip.load_state_dict(weights)
    return as_read, changes


def _computed(blueprint: Blueprint, as_read: Weights, weights: Weights) -> checksums.Computed:
    """Those of the model's `weights` that loading resized, or merged an adapter into."""
    computed = blueprint.computed | checksums.resized(as_read, weights)
    for name, shape in blueprint.trunk_shapes.items():
        name = f"visual.trunk.{name}"
        if name in weights and weights[name].shape != shape:
            # Its library hands it over resized, so only its old shape and the other tensors can stand for it.
            computed[name] = checksums.checksum(weights[name]), list(shape)
    for name, tensor in weights.items() if blueprint.merged_from else ():
        if sources := [blueprint.merged_from[part] for part in their_names(name) if part in blueprint.merged_from]:
            computed[name] = checksums.checksum(tensor), sources
    return computed


def _limit_context(clip: Any, architecture: dict[str, Any], config: ModelConfig) -> list[str]:
    """Refuse a flag that asks for more tokens than the tower has positions. A model's own config is cut to them."""
    text, limit = architecture["text_cfg"], resizing.longest_context(clip)
    length = text.get("context_length", DEFAULT_CONTEXT_LENGTH)
    if limit is None or length <= limit:
        return []
    require(
        config.context_length is None,
        f"--model.context_length {length} is too long: {text['hf_model_name']} has positions for {limit} tokens.",
    )
    text["context_length"] = limit
    return [f"captions are cut at {limit} tokens, not {length}, since the text tower has no more positions"]


def _keep_every_layer(clip: Any) -> list[str]:
    """Switch LayerDrop off. Ranks would skip different layers, and then wait in different collectives."""
    dropping: list[Any] = [module for module in clip.modules() if getattr(module, "layerdrop", 0)]
    changes = [
        f"LayerDrop is 0, not {module.layerdrop:g}, since all ranks must run the same layers" for module in dropping
    ]
    for module in dropping:
        module.layerdrop = 0.0
    return changes


def _tokenizer(blueprint: Blueprint, architecture: dict[str, Any]) -> Any:
    length = architecture["text_cfg"].get("context_length")
    with library_call(f"The tokenizer of {blueprint.name} could not be loaded"):
        if blueprint.tokenizer_files:
            tokenizer = HFTokenizer(blueprint.tokenizer_files, length, trust_remote_code=False)
        else:
            tokenizer = open_clip.get_tokenizer(blueprint.tokenizer or _register(architecture), context_length=length)
    # Without its files, transformers makes a tokenizer that knows no word.
    knows_words = not isinstance(tokenizer, HFTokenizer) or tokenizer.vocab_size > len(set(tokenizer.all_special_ids))
    require(knows_words, f"{blueprint.name} lacks its tokenizer's files. Copy them into its folder.")
    if blueprint.preprocess.get("library") == "transformers":
        tokenizer.clean_fn = str  # unlike open_clip, transformers gives its tokenizers the caption as it is
        tokenizer.tokenizer = transformers_models.as_trained(tokenizer.tokenizer)
    return tokenizer


def _preprocess(blueprint: Blueprint, clip: Any, fit: str | None) -> dict[str, Any]:
    """open_clip's defaults, the model's own settings over them, and the size that the image tower takes."""
    defaults = open_clip.transform.PreprocessCfg()
    preprocess = open_clip.transform.merge_preprocess_dict(defaults, blueprint.preprocess)
    preprocess["size"] = clip.visual.image_size
    if fit:
        preprocess["resize_mode"] = RESIZE_MODES[fit]
    preprocess |= {key: value for key, value in blueprint.preprocess.items() if key in ("library", pixel_range.KEY)}
    open_clip.set_model_preprocess_cfg(clip, preprocess)
    return preprocess


def _require_image_size(model: Model) -> None:
    """Not every tower takes every size, nor fits open_clip's projection. Only a forward pass tells."""
    height, width = model.image_size
    failure = (
        f"The image tower of {model.name} cannot embed an image of {width} x {height} px. Choose another size or tower"
    )
    model.clip.visual.eval()
    with library_call(failure), torch.no_grad():
        model.clip.encode_image(torch.zeros(1, 3, height, width))
    model.clip.visual.train()
