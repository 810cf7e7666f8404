"""Describes transformers' `CLIPModel` and `SiglipModel` as the open_clip models that compute the same.

A blueprint describes a model before it is built, and has the functions that fetch its weights.
"""

import os
from functools import partial
from typing import Any

import torch
from PIL import Image

from dsclip.data import pixel_range
from dsclip.errors import UserError, as_user_error, import_extra, require
from dsclip.models.loading import wrappers
from dsclip.models.loading.blueprint import Blueprint
from dsclip.models.model import Weights
from dsclip.utils.logs import without_noise

_TANH_GELUS = ("gelu_pytorch_tanh", "gelu_new", "gelu_fast")
_CONFIG_LOGGER = "transformers.configuration_utils"
_INTERPOLATIONS = {Image.Resampling.BICUBIC: "bicubic", Image.Resampling.BILINEAR: "bilinear"}


def describe(name: str, address: str) -> Blueprint:
    """Returns the blueprint of the model in a folder or a Hub repository. No code that comes with the model is run.

    `name` is the model's name as the user gave it, and `address` is the folder or the repository.
    """
    transformers = import_extra("transformers", "transformers")
    location = wrappers.unwrap(name, address)
    name_in_errors = f"{location.model}, on which the adapter {name} belongs" if location.adapter else name
    with as_user_error(f"transformers could not read the config of {name_in_errors}"), without_noise(_CONFIG_LOGGER):
        config = transformers.AutoConfig.from_pretrained(location.model, trust_remote_code=False)
    require(
        config.model_type != "siglip2",
        f"{name} is a NaFlex model, which takes images of any shape. Choose one of SigLIP 2's fixed-size models.",
    )
    require(config.model_type in ("clip", "siglip"), f"{name} is a {config.model_type} model, not a CLIP or a SigLIP.")
    with as_user_error(f"transformers could not read the image processor of {name}"):
        processor_files = location.folder_with("preprocessor_config.json", "processor_config.json")
        processor = transformers.AutoImageProcessor.from_pretrained(processor_files, trust_remote_code=False)

    architecture = _clip_config(config, name) if config.model_type == "clip" else _siglip_config(config, name)
    recorded_loss = location.dsclip_record.get("loss")
    blueprint = Blueprint(name, architecture | {"custom_text": True}, origin="pretrained", loss=recorded_loss)
    blueprint.tokenizer_address = location.folder_with("tokenizer_config.json")
    if not location.adapter:
        blueprint.published_as = os.path.abspath(location.model) if os.path.isdir(location.model) else location.model
    blueprint.read_weights = partial(_read_weights, transformers, name, location)
    blueprint.unmerged_checksums = location.unmerged_checksums
    if location.text_options is not None:  # sentence-transformers saved the model
        blueprint.changes += _padding_changes(name, location.text_options, config)
    _set_preprocessing(blueprint, processor, config.vision_config.image_size)
    if dropout := max(config.vision_config.attention_dropout, config.text_config.attention_dropout):
        blueprint.changes.append(f"attention dropout is 0, not {dropout:g}")
    return blueprint


def _padding_changes(name: str, options: dict[str, Any], config: Any) -> list[str]:
    """Returns a sentence if dsclip pads a sentence-transformers model's captions differently from that library.

    By default sentence-transformers pads to a batch's longest caption, so a caption's SigLIP embedding there depends on
    its batch. Raises UserError if the tokenizer `options` cut captions shorter than the model's context.
    """
    context_length = config.text_config.max_position_embeddings
    max_length = options.get("max_length") or context_length
    require(
        max_length >= context_length,
        f"{name} cuts captions at {max_length} tokens, so dsclip would not give its embeddings. "
        f"Save it with a max_seq_length or max_length of {context_length}.",
    )
    if config.model_type != "siglip" or options.get("padding") == "max_length":
        return []
    change = f"captions are padded to {context_length} tokens, as SigLIP was pretrained"
    return [f"{change}, and not as in sentence-transformers"]


def lowercased_for_siglip2(tokenizer: Any) -> Any:
    """Returns a lower-casing tokenizer in place of Gemma's, and any other tokenizer unchanged.

    SigLIP 2 was trained only on lower case, but was published with Gemma's tokenizer, which keeps capitals.
    """
    transformers = import_extra("transformers", "transformers")
    if type(tokenizer) is not transformers.GemmaTokenizer:
        return tokenizer
    lowercasing_tokenizer = transformers.Siglip2Tokenizer.from_pretrained(tokenizer.name_or_path)
    lowercasing_tokenizer.padding_side = tokenizer.padding_side
    return lowercasing_tokenizer


def _read_weights(transformers: Any, name: str, location: wrappers.ModelLocation) -> Weights:
    """Returns the model's fp32 state dict under transformers' names, with any PEFT adapter merged in."""
    address, revision = location.repository_and_revision or (location.model, None)
    with as_user_error(f"transformers could not load the weights of {name}"), without_noise(_CONFIG_LOGGER):
        model, loading_info = transformers.AutoModel.from_pretrained(
            address, revision=revision, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
        )
    missing = sorted(loading_info["missing_keys"])
    require(not missing, f"{name} lacks {len(missing)} of its tensors, such as {', '.join(missing[:2])}.")
    return wrappers.merge_peft_adapter(name, model, location) if location.adapter else model.state_dict()


def _mlp_ratio(tower_config: Any) -> float:
    """Returns the ratio from which open_clip and timm, which take int(ratio * width), get the right MLP width."""
    width, mlp_width = tower_config.hidden_size, tower_config.intermediate_size
    ratio = mlp_width / width
    if int(ratio * width) == mlp_width:
        return ratio
    return ratio + 0.5 / width  # the product fell just short of a whole number, so add half a unit to it


def _transformer_config(tower_config: Any, name: str) -> dict[str, Any]:
    """Returns the open_clip settings that the image and the text transformer have in common."""
    activations = ("gelu", "quick_gelu", *_TANH_GELUS)
    require(
        tower_config.hidden_act in activations,
        f"{name} has the activation {tower_config.hidden_act}. dsclip knows {', '.join(activations)}.",
    )
    return {
        "width": tower_config.hidden_size,
        "layers": tower_config.num_hidden_layers,
        "mlp_ratio": _mlp_ratio(tower_config),
        "norm_kwargs": {"eps": tower_config.layer_norm_eps},
        **({"act_kwargs": {"approximate": "tanh"}} if tower_config.hidden_act in _TANH_GELUS else {}),
    }


def _text_config(text_config: Any, name: str) -> dict[str, Any]:
    """Returns open_clip's `text_cfg` for transformers' text config, without the pooling."""
    return _transformer_config(text_config, name) | {
        "heads": text_config.num_attention_heads,
        "context_length": text_config.max_position_embeddings,
        "vocab_size": text_config.vocab_size,
        # When it loads a folder, open_clip checks only that this is set.
        "hf_tokenizer_name": "the files in the model's folder",
    }


def _clip_config(config: Any, name: str) -> dict[str, Any]:
    """Returns the open_clip model config for transformers' `CLIPConfig`."""
    vision_config, text_config = config.vision_config, config.text_config
    has_quick_gelu = vision_config.hidden_act == "quick_gelu"
    require(
        has_quick_gelu == (text_config.hidden_act == "quick_gelu"),
        f"Only one of the towers of {name} has QuickGELU, which open_clip cannot build.",
    )
    # Old configs give 2 as the end token. transformers then pools at the highest token, as CLIP did.
    pooling = {} if text_config.eos_token_id == 2 else {"pool_type": "eos", "eos_id": text_config.eos_token_id}
    head_width = vision_config.hidden_size // vision_config.num_attention_heads
    vision_sizes = {
        "image_size": vision_config.image_size,
        "patch_size": vision_config.patch_size,
        "head_width": head_width,
    }
    return {
        "embed_dim": config.projection_dim,
        "quick_gelu": has_quick_gelu,
        "vision_cfg": _transformer_config(vision_config, name) | vision_sizes,
        "text_cfg": _text_config(text_config, name) | pooling,
    }


def _siglip_config(config: Any, name: str) -> dict[str, Any]:
    """Returns the open_clip model config for transformers' `SiglipConfig`. Its image tower is a timm ViT."""
    vision_config, text_config = config.vision_config, config.text_config
    has_quick_gelu = "quick_gelu" in (vision_config.hidden_act, text_config.hidden_act)
    is_standard = vision_config.layer_norm_eps == 1e-6 and not has_quick_gelu
    require(is_standard, f"{name} has another activation or layer_norm_eps than SigLIP, which open_clip cannot build.")
    has_tanh_gelu = "act_kwargs" in _transformer_config(vision_config, name)
    trunk_kwargs = {
        "img_size": vision_config.image_size,
        "patch_size": vision_config.patch_size,
        "embed_dim": vision_config.hidden_size,
        "depth": vision_config.num_hidden_layers,
        "num_heads": vision_config.num_attention_heads,
        "mlp_ratio": _mlp_ratio(vision_config),
        "act_layer": "gelu_tanh" if has_tanh_gelu else "gelu",
    }
    timm_settings = {"timm_model_name": "vit_base_patch16_siglip_224", "timm_pool": "map", "timm_proj": "none"}
    return {
        "embed_dim": vision_config.hidden_size,
        "init_logit_bias": -10,
        "vision_cfg": timm_settings | {"image_size": vision_config.image_size, "timm_model_kwargs": trunk_kwargs},
        "text_cfg": _text_config(text_config, name) | {"no_causal_mask": True, "pool_type": "last", "proj_bias": True},
    }


def _set_preprocessing(blueprint: Blueprint, processor: Any, image_size: int) -> None:
    """Sets the blueprint's preprocessing to that of transformers' image `processor`."""
    if processor.resample not in _INTERPOLATIONS:
        raise UserError(f"The image processor of {blueprint.name} resizes neither bicubically nor bilinearly.")
    shortest_edge = processor.size.get("shortest_edge")
    resized_sides = [shortest_edge] if shortest_edge else [processor.size.get("height"), processor.size.get("width")]
    if set(resized_sides) != {image_size}:
        blueprint.changes.append(
            f"images are resized to the model's {image_size} px, not to {resized_sides[0]} and then cropped"
        )
    # dsclip always divides by 255, so any other rescaling is folded into the mean and the standard deviation.
    pixel_scale = 255 * (processor.rescale_factor if processor.do_rescale else 1)
    mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else (0.0, 1.0)

    def rescaled_per_channel(values: Any) -> list[float]:
        return (torch.tensor(values, dtype=torch.float64).expand(3) / pixel_scale).tolist()

    blueprint.preprocess = {
        "mean": rescaled_per_channel(mean),
        "std": rescaled_per_channel(std),
        "interpolation": _INTERPOLATIONS[processor.resample],
        "resize_mode": "shortest" if shortest_edge else "squash",
        "library": "transformers",
    }
    if recorded_range := getattr(processor, pixel_range.KEY, None):
        blueprint.preprocess[pixel_range.KEY] = recorded_range
