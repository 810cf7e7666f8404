"""transformers' `CLIPModel` and `SiglipModel`, as the open_clip models that compute the same."""

import os
from functools import partial
from typing import Any

import torch
from PIL import Image

from dsclip.data import pixel_range
from dsclip.errors import UserError, import_extra, library_call, require
from dsclip.models.loading import wrappers
from dsclip.models.loading.blueprint import Blueprint
from dsclip.models.model import Weights

_TANH = ("gelu_pytorch_tanh", "gelu_new", "gelu_fast")
_INTERPOLATIONS = {Image.Resampling.BICUBIC: "bicubic", Image.Resampling.BILINEAR: "bilinear"}


def blueprint(name: str, address: str) -> Blueprint:
    """The model in a folder or a Hub repository. No code that comes with it is run."""
    transformers = import_extra("transformers", "transformers")
    parts = wrappers.unwrap(name, address)
    whose = f"{parts.model}, on which the adapter {name} belongs" if parts.adapter else name
    with library_call(f"transformers could not read the config of {whose}"):
        config = transformers.AutoConfig.from_pretrained(parts.model, trust_remote_code=False)
    require(
        config.model_type != "siglip2",
        f"{name} is a NaFlex model, which takes images of any shape. Choose one of SigLIP 2's fixed-size models.",
    )
    require(config.model_type in ("clip", "siglip"), f"{name} is a {config.model_type} model, not a CLIP or a SigLIP.")
    with library_call(f"transformers could not read the image processor of {name}"):
        processor_files = parts.with_file("preprocessor_config.json", "processor_config.json")
        processor = transformers.AutoImageProcessor.from_pretrained(processor_files, trust_remote_code=False)

    architecture = (_clip if config.model_type == "clip" else _siglip)(config, name)
    model = Blueprint(name, architecture | {"custom_text": True}, origin="pretrained", loss=parts.record.get("loss"))
    model.tokenizer_files = parts.with_file("tokenizer_config.json")
    if not parts.adapter:
        model.published_as = os.path.abspath(parts.model) if os.path.isdir(parts.model) else parts.model
    model.read_weights = partial(_read_weights, transformers, name, parts)
    model.merged_from = parts.merged_from
    if parts.text_options is not None:
        model.changes += _changed_padding(name, parts.text_options, config)
    _take_preprocessing(model, processor, config.vision_config.image_size)
    if dropout := max(config.vision_config.attention_dropout, config.text_config.attention_dropout):
        model.changes.append(f"attention dropout is 0, not {dropout:g}")
    return model


def _changed_padding(name: str, options: dict[str, Any], config: Any) -> list[str]:
    """By default sentence-transformers pads to a batch's longest caption, so no one embedding is a caption's own."""
    length = config.text_config.max_position_embeddings
    cut = options.get("max_length") or length
    require(
        cut >= length,
        f"{name} cuts captions at {cut} tokens, so dsclip would not give its embeddings. "
        f"Save it with a max_seq_length or max_length of {length}.",
    )
    if config.model_type != "siglip" or options.get("padding") == "max_length":
        return []
    return [f"captions are padded to {length} tokens, as SigLIP was pretrained, and not as in sentence-transformers"]


def as_trained(tokenizer: Any) -> Any:
    """SigLIP 2 only ever read lower case, but was published with Gemma's tokenizer, which keeps capitals."""
    transformers = import_extra("transformers", "transformers")
    if type(tokenizer) is not transformers.GemmaTokenizer:
        return tokenizer
    lowering = transformers.Siglip2Tokenizer.from_pretrained(tokenizer.name_or_path)
    lowering.padding_side = tokenizer.padding_side
    return lowering


def _read_weights(transformers: Any, name: str, parts: wrappers.Parts) -> Weights:
    address, revision = parts.revision or (parts.model, None)
    with library_call(f"transformers could not load the weights of {name}"):
        loaded, report = transformers.AutoModel.from_pretrained(
            address, revision=revision, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
        )
    missing = sorted(report["missing_keys"])
    require(not missing, f"{name} lacks {len(missing)} of its tensors, such as {', '.join(missing[:2])}.")
    return wrappers.merged_weights(name, loaded, parts) if parts.adapter else loaded.state_dict()


def _mlp_ratio(tower: Any) -> float:
    """A ratio that gives the right width, although the libraries round its product down."""
    ratio = tower.intermediate_size / tower.hidden_size
    return ratio if int(ratio * tower.hidden_size) == tower.intermediate_size else ratio + 0.5 / tower.hidden_size


def _stack(tower: Any, name: str) -> dict[str, Any]:
    known = ("gelu", "quick_gelu", *_TANH)
    require(
        tower.hidden_act in known, f"{name} has the activation {tower.hidden_act}. dsclip knows {', '.join(known)}."
    )
    return {
        "width": tower.hidden_size,
        "layers": tower.num_hidden_layers,
        "mlp_ratio": _mlp_ratio(tower),
        "norm_kwargs": {"eps": tower.layer_norm_eps},
        **({"act_kwargs": {"approximate": "tanh"}} if tower.hidden_act in _TANH else {}),
    }


def _text(text: Any, name: str) -> dict[str, Any]:
    return _stack(text, name) | {
        "heads": text.num_attention_heads,
        "context_length": text.max_position_embeddings,
        "vocab_size": text.vocab_size,
        "hf_tokenizer_name": "the files in the model's folder",  # for a folder, open_clip asks only whether it is set
    }


def _clip(config: Any, name: str) -> dict[str, Any]:
    vision, text = config.vision_config, config.text_config
    quick = {tower.hidden_act == "quick_gelu" for tower in (vision, text)}
    require(len(quick) == 1, f"Only one of the towers of {name} has QuickGELU, which open_clip cannot build.")
    # Old configs give 2 as the end token. transformers then pools at the highest token, as CLIP did.
    pooling = {} if text.eos_token_id == 2 else {"pool_type": "eos", "eos_id": text.eos_token_id}
    head_width = vision.hidden_size // vision.num_attention_heads
    return {
        "embed_dim": config.projection_dim,
        "quick_gelu": quick.pop(),
        "vision_cfg": _stack(vision, name)
        | {"image_size": vision.image_size, "patch_size": vision.patch_size, "head_width": head_width},
        "text_cfg": _text(text, name) | pooling,
    }


def _siglip(config: Any, name: str) -> dict[str, Any]:
    vision, text = config.vision_config, config.text_config
    is_usual = vision.layer_norm_eps == 1e-6 and "quick_gelu" not in (vision.hidden_act, text.hidden_act)
    require(is_usual, f"{name} has another activation or layer_norm_eps than SigLIP, which open_clip cannot build.")
    trunk = {
        "img_size": vision.image_size,
        "patch_size": vision.patch_size,
        "embed_dim": vision.hidden_size,
        "depth": vision.num_hidden_layers,
        "num_heads": vision.num_attention_heads,
        "mlp_ratio": _mlp_ratio(vision),
        "act_layer": "gelu_tanh" if "act_kwargs" in _stack(vision, name) else "gelu",
    }
    timm = {"timm_model_name": "vit_base_patch16_siglip_224", "timm_pool": "map", "timm_proj": "none"}
    return {
        "embed_dim": vision.hidden_size,
        "init_logit_bias": -10,
        "vision_cfg": timm | {"image_size": vision.image_size, "timm_model_kwargs": trunk},
        "text_cfg": _text(text, name) | {"no_causal_mask": True, "pool_type": "last", "proj_bias": True},
    }


def _take_preprocessing(model: Blueprint, processor: Any, side: int) -> None:
    if processor.resample not in _INTERPOLATIONS:
        raise UserError(f"The image processor of {model.name} resizes neither bicubically nor bilinearly.")
    shortest = processor.size.get("shortest_edge")
    resized = [shortest] if shortest else [processor.size.get("height"), processor.size.get("width")]
    if set(resized) != {side}:
        model.changes.append(f"images are resized to the model's {side} px, not to {resized[0]} and then cropped")
    # dsclip divides by 255 first, so any other scaling goes into the mean and the deviation.
    unit = 255 * (processor.rescale_factor if processor.do_rescale else 1)
    mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else (0.0, 1.0)
    mean, std = ((torch.tensor(values, dtype=torch.float64).expand(3) / unit).tolist() for values in (mean, std))
    model.preprocess = {
        "mean": mean,
        "std": std,
        "interpolation": _INTERPOLATIONS[processor.resample],
        "resize_mode": "shortest" if shortest else "squash",
        "library": "transformers",
    }
    if recorded := getattr(processor, pixel_range.KEY, None):
        model.preprocess[pixel_range.KEY] = recorded
