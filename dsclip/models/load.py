"""Builds the open_clip model that the flags describe."""

import copy
import json
import os
import tempfile
from pathlib import Path
from typing import Any

import open_clip
import torch
from open_clip.factory import _find_checkpoint_in_dir
from open_clip.transformer import VisionTransformer

from dsclip.config import DEFAULT_MODEL, SMALL_MODEL, ModelConfig
from dsclip.errors import UserError, first_line, import_extra, require, suggestion
from dsclip.models.model import Model, Origin
from dsclip.utils.console import notice, silenced
from dsclip.utils.seeds import derive_seed, seeded

CONFIG_FILE = "open_clip_config.json"
EXPORT_MARK = "dsclip_format"


def _register(architecture: dict[str, Any]) -> str:
    """open_clip builds models and tokenizers only by name, so give this config one."""
    name = f"dsclip-{derive_seed(architecture):x}"
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"{name}.json")
        path.write_text(json.dumps(architecture))
        open_clip.add_model_config(path)
    return name


def _locate(name: str) -> tuple[str, dict[str, Any]]:
    """The name by which open_clip knows the model, and the preprocessing that a config file gives."""
    if name.startswith(("local-dir:", "hf-hub:")):
        return name, {}
    if name == SMALL_MODEL or name.lower().endswith(".json"):
        path = Path(__file__).with_name(f"{name}.json") if name == SMALL_MODEL else Path(name)
        written = json.loads(path.read_bytes())
        architecture = written.get("model_cfg", written)
        missing = {"embed_dim", "vision_cfg", "text_cfg"} - architecture.keys()
        require(not missing, f"{name} is not an open_clip model config: it lacks {', '.join(sorted(missing))}.")
        return _register(architecture), written.get("preprocess_cfg", {})
    if Path(name, CONFIG_FILE).is_file():
        return f"local-dir:{name}", {}
    known = open_clip.list_models()
    if name.replace("/", "-") in known:
        return name.replace("/", "-"), {}
    inside = [str(config.parent) for config in sorted(Path(name).glob(f"*/{CONFIG_FILE}"))]
    require(not inside, f"{name} is not a model's folder. Name {' or '.join(inside[:3])}.")
    raise UserError(
        f"--model.name {name} is not an open_clip model, a model's folder or a JSON file."
        + (suggestion(name, [*known, SMALL_MODEL]) or " open_clip.list_models() lists the names.")
    )


def _refuse_other_kinds(name: str, architecture: dict[str, Any]) -> None:
    traits = open_clip.traits_from_config(architecture)
    require(
        not traits.generative,
        f"{name} has a captioner (CoCa and its kin), which a contrastive loss cannot train. "
        "Choose a dual encoder such as ViT-B-32.",
    )
    require("audio_cfg" not in architecture, f"{name} is an audio model; dsclip trains on images.")


def _has_weights(name: str, config: ModelConfig) -> bool:
    if config.pretrained or name.startswith("hf-hub:"):
        return True
    if not name.startswith("local-dir:"):
        return False
    folder = Path(name.removeprefix("local-dir:"))
    if _find_checkpoint_in_dir(folder):
        return True
    # A config alone is open_clip's way to define a new architecture. An export has lost its weights.
    require(
        EXPORT_MARK not in json.loads((folder / CONFIG_FILE).read_bytes()),
        f"{folder} has no weights file (open_clip_model.safetensors). Copy it there, or train this "
        f"architecture from scratch with --model.name {folder / CONFIG_FILE}",
    )
    return False


def _with_towers(architecture: dict[str, Any], config: ModelConfig) -> dict[str, Any]:
    architecture = copy.deepcopy(architecture)
    if config.image_tower:
        import timm

        name = config.image_tower.removeprefix("timm/")
        with torch.device("meta"):
            native = timm.create_model(name).pretrained_cfg
        size = config.image_size or native["input_size"][-1]
        architecture["vision_cfg"] = {"timm_model_name": name, "timm_pool": "", "image_size": size}
        if native.get("fixed_input_size"):
            architecture["vision_cfg"]["timm_model_kwargs"] = {"img_size": size}
    if config.text_tower:
        architecture["text_cfg"] = {
            "hf_model_name": config.text_tower,
            "hf_tokenizer_name": config.text_tower,
            "hf_pooler_type": "mean_pooler",
            "hf_proj_type": "linear",
        }
    return architecture


def _lock(model: Model, config: ModelConfig) -> None:
    if config.lock_image:
        model.clip.lock_image_tower(config.unlocked_image_layers)
    if config.lock_text:
        model.clip.lock_text_tower(config.unlocked_text_layers)
    for name, parameter in model.clip.named_parameters():
        if name.startswith(model.new_layers):
            parameter.requires_grad = True  # a locked random projection could never be useful


def _build(config: ModelConfig, shown: str, weights: bool, logit_bias: float | None) -> Model:
    name, preprocess = _locate(shown)
    pretrained = _has_weights(name, config)
    towers = bool(config.image_tower or config.text_tower)
    architecture = open_clip.get_model_config(name)
    _refuse_other_kinds(shown, architecture)
    if towers:
        require(not pretrained, "Start from a pretrained CLIP or from pretrained towers, not both.")
        architecture = _with_towers(architecture, config)
        name = _register(architecture)
    if any(key.startswith("hf_") and key.endswith("_name") for key in architecture["text_cfg"]):
        import_extra("transformers", "transformers")
    overrides = {}
    if logit_bias is not None and architecture.get("init_logit_bias") is None:
        overrides["init_logit_bias"] = logit_bias
    # open_clip ignores `pretrained` beside a folder or a hub name.
    own_file = config.pretrained if ":" in name else None
    clip = open_clip.create_model(
        name,
        pretrained=config.pretrained if weights and not own_file else None,
        load_weights=weights,
        require_pretrained=weights and pretrained and not own_file,
        pretrained_image=weights and bool(config.image_tower),
        pretrained_text=weights,
        device="cpu" if weights else "meta",
        force_patch_dropout=config.patch_dropout,
        force_image_size=None if config.image_tower else config.image_size,
        force_context_length=config.context_length,
        force_preprocess_cfg=preprocess,
        **overrides,
    )
    if own_file and weights:
        open_clip.load_checkpoint(clip, own_file)
    if overrides:
        clip.logit_bias.data.fill_(logit_bias)  # loading a checkpoint without a bias leaves it at 0

    architecture |= overrides
    for tower, key in (("vision", "image_size"), ("vision", "patch_dropout"), ("text", "context_length")):
        if getattr(config, key) is not None:
            architecture[f"{tower}_cfg"][key] = getattr(config, key)
    preprocess = dict(open_clip.get_model_preprocess_cfg(clip))
    if config.image_tower:
        preprocess |= {key: clip.visual.trunk.pretrained_cfg[key] for key in ("mean", "std")}
    tokenizer = open_clip.get_tokenizer(name, context_length=config.context_length)
    new_layers = ("visual.head.",) * bool(config.image_tower) + ("text.proj.",) * bool(config.text_tower)
    origin: Origin = "pretrained" if pretrained else "towers" if towers else "scratch"
    if towers:
        shown = f"{config.image_tower or shown} + {config.text_tower or shown}"
    return Model(shown, clip, tokenizer, architecture, preprocess, origin, new_layers)


def load_model(config: ModelConfig, seed: int = 0, weights: bool = True, logit_bias: float | None = None) -> Model:
    """The model on the host in fp32, or without `weights` on the meta device, where it takes no memory."""
    name = config.name or DEFAULT_MODEL
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # the loader forks
    try:
        with silenced(), seeded(seed, torch.device("cpu")), torch.device("cpu" if weights else "meta"):
            model = _build(config, name, weights, logit_bias)
            _lock(model, config)
    except (OSError, RuntimeError, ValueError, TypeError, KeyError, AssertionError) as error:
        tags = open_clip.list_pretrained_tags_by_model(name) if config.pretrained else []
        hint = f"\nIts pretrained tags are: {', '.join(tags)}." if tags else ""
        raise UserError(f"The model {name} could not be loaded: {first_line(error)}{hint}") from error
    vision = model.architecture["vision_cfg"]
    require(
        not config.patch_dropout or isinstance(model.clip.visual, VisionTransformer) or "timm_model_name" in vision,
        f"{name} has no patches to drop. Remove --model.patch_dropout.",
    )
    if weights and name.startswith("local-dir:") and model.origin == "scratch":
        notice(f"{name} holds NO WEIGHTS, only a config: the model starts from random weights.")
    return model


def load_trained_model(config: ModelConfig) -> Model:
    model = load_model(config)
    require(
        model.origin == "pretrained",
        f"{model.name} has no trained weights. Give --model.pretrained, or a run's model/ as --model.name.",
    )
    return model
