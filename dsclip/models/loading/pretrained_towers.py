"""Describes a new CLIP made from a pretrained timm image model, a pretrained Hugging Face text encoder, or both.

A blueprint describes a model before it is built, and has the functions that fetch its weights.
"""

import dataclasses
import re
from typing import Any

import timm
import torch
from open_clip.hf_configs import arch_dict

from dsclip.config import ModelConfig
from dsclip.errors import UserError, as_user_error, did_you_mean, import_extra, require
from dsclip.models.loading import dinov2
from dsclip.models.loading.blueprint import Blueprint


def describe(base: Blueprint, config: ModelConfig) -> Blueprint:
    """Returns `base` with the pretrained towers that the flags name.

    `base` still gives the embedding's width, and the tower that no flag names. If it is a pretrained CLIP, only its
    text tower can be replaced.
    """
    name = f"{config.image_tower or base.name} + {config.text_tower or base.name}"
    if base.origin == "scratch":
        blueprint = dataclasses.replace(base, name=name, origin="towers")
    else:
        require(not config.image_tower, "A pretrained CLIP can take another --model.text_tower, but no image tower.")
        # A new blueprint, so that nothing of the CLIP's tokenizer or weights reaches the new text tower.
        architecture = base.architecture | {"custom_text": True}
        blueprint = Blueprint(name, architecture, base.preprocess, origin="towers", original_clip=base)
        blueprint.ambiguity_error = base.ambiguity_error
    if config.image_tower:
        if dinov2.is_transformers_model(config.image_tower):
            dinov2.set_image_tower(blueprint, config.image_tower, config.image_size)
        else:
            _set_timm_tower(blueprint, config.image_tower, config.image_size)
        blueprint.new_projections += ("visual.head.",)
        if config.head == "mlp":
            blueprint.architecture["vision_cfg"]["timm_proj"] = "mlp"
    if config.text_tower:
        _set_text_tower(blueprint, config.text_tower)
        blueprint.architecture["text_cfg"]["hf_proj_type"] = config.head
    return blueprint


def _timm_name_suggestion(name: str) -> str:
    """Returns a sentence that suggests pretrained timm models with the words of `name`, such as dinov2 and small."""
    timm_names = timm.list_pretrained()
    last_part = name.rpartition("/")[2].lower()
    words = re.split(r"[-_.]", last_part)
    names_with_all_words = [candidate for candidate in timm_names if all(word in candidate for word in words)]
    if shortest_names := sorted(names_with_all_words, key=len)[:3]:
        return f" Did you mean {' or '.join(shortest_names)}?"
    return did_you_mean(last_part, timm_names) or " timm.list_pretrained() lists the names."


def _set_timm_tower(blueprint: Blueprint, image_tower: str, image_size: int | None) -> None:
    """Makes a pretrained timm model the blueprint's image tower, with the preprocessing that it was trained with."""
    name = image_tower.removeprefix("timm/")
    try:
        with as_user_error("timm says"), torch.device("meta"):
            trunk = timm.create_model(name)
    except UserError as error:
        suggestion = _timm_name_suggestion(name)
        raise UserError(f"--model.image_tower {image_tower} is not a timm model.{suggestion}\n{error}") from error

    blueprint.original_trunk_shapes = {key: tensor.shape for key, tensor in trunk.state_dict().items()}
    pretrained_config = trunk.pretrained_cfg
    trained_size = pretrained_config["input_size"][-1]
    size = image_size or trained_size
    # An empty "timm_pool" keeps the model's own pooling.
    vision_config = {"timm_model_name": name, "timm_pool": "", "image_size": size}
    if pretrained_config.get("fixed_input_size"):
        vision_config["timm_model_kwargs"] = {"img_size": size}
    blueprint.architecture = blueprint.architecture | {"vision_cfg": vision_config}
    if size != trained_size:
        blueprint.changes.append(f"images are {size} px, and the image tower was trained at {trained_size}")

    blueprint.preprocess = blueprint.preprocess | {
        "mean": pretrained_config["mean"],
        "std": pretrained_config["std"],
        "interpolation": "bilinear" if pretrained_config.get("interpolation") == "bilinear" else "bicubic",
        "resize_mode": "squash" if pretrained_config.get("crop_mode") == "squash" else "shortest",
    }


def _set_text_tower(blueprint: Blueprint, name: str) -> None:
    """Makes a pretrained Hugging Face encoder the blueprint's text tower, mean-pooled and under a new projection."""
    transformers = import_extra("transformers", "transformers")
    with as_user_error(f"--model.text_tower {name} could not be loaded"):
        encoder_config = transformers.AutoConfig.from_pretrained(name)
    model_type = encoder_config.model_type
    require(
        model_type in arch_dict,
        f"--model.text_tower {name} is a {model_type} model, which open_clip could not load afterwards. Name a text "
        f"encoder of one of the types {', '.join(sorted(arch_dict))}. A small one is "
        "sentence-transformers/all-MiniLM-L6-v2.",
    )
    text_config: dict[str, Any] = {
        "hf_model_name": name,
        "hf_tokenizer_name": name,
        "hf_pooler_type": "mean_pooler",
        "hf_proj_type": "linear",
    }
    # open_clip masks the padding token of the model's config, which transformers never uses for that. It is wrong in
    # some, such as the multilingual MiniLM, whose embeddings would then be mostly those of the padding.
    with as_user_error(f"The tokenizer of {name} could not be loaded"):
        padding_token = transformers.AutoTokenizer.from_pretrained(name).pad_token_id
    if padding_token not in (None, encoder_config.pad_token_id):
        text_config["hf_model_config"] = {"pad_token_id": padding_token}
    blueprint.architecture = blueprint.architecture | {"text_cfg": text_config}
    blueprint.new_projections += ("text.proj.",)
    blueprint.tokenizer_name = None  # the architecture now specifies the tokenizer
