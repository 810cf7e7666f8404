"""A new CLIP from a pretrained timm image model, a pretrained Hugging Face text encoder, or both."""

import dataclasses
import re

import timm
import torch
from open_clip.hf_configs import arch_dict

from dsclip.config import ModelConfig
from dsclip.errors import UserError, import_extra, library_call, require, suggestion
from dsclip.models.loading import dinov2
from dsclip.models.loading.blueprint import Blueprint


def blueprint(base: Blueprint, config: ModelConfig) -> Blueprint:
    """`base` with the towers that the flags name. It gives the embedding's width, and any tower that is not named."""
    require(base.origin == "scratch", "Start from a pretrained CLIP or from pretrained towers, not both.")
    name = f"{config.image_tower or base.name} + {config.text_tower or base.name}"
    model = dataclasses.replace(base, name=name, origin="towers")
    if config.image_tower:
        use = dinov2.use if dinov2.is_named_by(config.image_tower) else _use_timm_model
        use(model, config.image_tower, config.image_size)
        model.new_layers += ("visual.head.",)
        if config.head == "mlp":
            model.architecture["vision_cfg"]["timm_proj"] = "mlp"
    if config.text_tower:
        _use_text_encoder(model, config.text_tower)
        model.architecture["text_cfg"]["hf_proj_type"] = config.head
    return model


def _timm_names_like(name: str) -> str:
    """A sentence that offers timm's pretrained models with the same words, such as dinov2 and small."""
    known = timm.list_pretrained()
    last_part = name.rpartition("/")[2].lower()
    words = re.split(r"[-_.]", last_part)
    alike = sorted((other for other in known if all(word in other for word in words)), key=len)
    if alike:
        return f" Did you mean {' or '.join(alike[:3])}?"
    return suggestion(last_part, known) or " timm.list_pretrained() lists the names."


def _use_timm_model(model: Blueprint, flag: str, image_size: int | None) -> None:
    name = flag.removeprefix("timm/")
    try:
        with library_call("timm says"), torch.device("meta"):
            trunk = timm.create_model(name)
    except UserError as error:
        raise UserError(f"--model.image_tower {flag} is not a timm model.{_timm_names_like(name)}\n{error}") from error

    model.trunk_shapes = {key: tensor.shape for key, tensor in trunk.state_dict().items()}
    native = trunk.pretrained_cfg
    native_size = native["input_size"][-1]
    size = image_size or native_size
    vision = {"timm_model_name": name, "timm_pool": "", "image_size": size}
    if native.get("fixed_input_size"):
        vision["timm_model_kwargs"] = {"img_size": size}
    model.architecture = model.architecture | {"vision_cfg": vision}
    if size != native_size:
        model.changes.append(f"images are {size} px, and the image tower was trained at {native_size}")

    model.preprocess = model.preprocess | {
        "mean": native["mean"],
        "std": native["std"],
        "interpolation": "bilinear" if native.get("interpolation") == "bilinear" else "bicubic",
        "resize_mode": "squash" if native.get("crop_mode") == "squash" else "shortest",
    }


def _use_text_encoder(model: Blueprint, name: str) -> None:
    transformers = import_extra("transformers", "transformers")
    with library_call(f"--model.text_tower {name} could not be loaded"):
        model_type = transformers.AutoConfig.from_pretrained(name).model_type
    require(
        model_type in arch_dict,
        f"--model.text_tower {name} is a {model_type} model, which open_clip could not load afterwards. Name a text "
        f"encoder of one of the types {', '.join(sorted(arch_dict))}. A small one is "
        "sentence-transformers/all-MiniLM-L6-v2.",
    )
    text = {"hf_model_name": name, "hf_tokenizer_name": name, "hf_pooler_type": "mean_pooler", "hf_proj_type": "linear"}
    model.architecture = model.architecture | {"text_cfg": text}
    model.new_layers += ("text.proj.",)
    model.tokenizer = None
