"""Writes a folder that transformers loads as a `CLIPModel` or a `SiglipModel`, and sentence-transformers loads too.

The probe is a few fixed images and captions, whose embeddings show whether a saved model computes the same.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import open_clip
import torch
from open_clip.transformer import QuickGELU
from PIL import Image
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

from dsclip.data.transform import Transform
from dsclip.errors import as_user_error, import_extra, require
from dsclip.models.formats import model_card, probe, sentence_transformers_files, tokenizer_file
from dsclip.models.formats.open_clip_folder import names_without_adapters, write_tensors
from dsclip.models.formats.transformers_names import names_in_transformers, to_transformers
from dsclip.models.model import Model, Weights
from dsclip.models.towers.blocks import has_plain_blocks
from dsclip.models.towers.image import FastViT
from dsclip.models.towers.text import CausalText, UnmaskedText, text_tower
from dsclip.utils.console import stdout_silenced

WEIGHTS_FILE = "model.safetensors"


def _text_module(clip: Any) -> Any:
    """Returns the module that holds the text tower's layers. In open_clip's `CLIP` class, that is the model itself."""
    return getattr(clip, "text", clip)


def _is_siglip(clip: Any) -> bool:
    """Whether the image tower is SigLIP's: a timm ViT with attention pooling and no class token."""
    trunk: Any = getattr(clip.visual, "trunk", None)
    return isinstance(trunk, VisionTransformer) and trunk.global_pool == "map" and not trunk.num_prefix_tokens


def unsupported_reason(model: Model) -> str | None:
    """Returns the reason why transformers cannot represent this model, or None if it can."""
    clip, text, is_siglip = model.clip, _text_module(model.clip), _is_siglip(model.clip)
    has_clip_vit = FastViT.supports(clip.visual) and isinstance(clip.visual.ln_pre, nn.LayerNorm)
    if not (is_siglip or has_clip_vit):
        return "its image tower is not CLIP's or SigLIP's ViT"
    family = "SigLIP" if is_siglip else "CLIP"
    if not isinstance(text_tower(clip), UnmaskedText if is_siglip else CausalText):
        return f"its text tower is not {family}'s"
    if not isinstance(text.text_projection, nn.Linear if is_siglip else nn.Parameter):
        return f"its text projection is not {family}'s"
    if (clip.logit_bias is not None) != is_siglip:
        return "SigLIP has a logit bias, and CLIP has none"
    unmapped_names = [name for name in names_without_adapters(model) if not names_in_transformers(name)]
    if unmapped_names or not has_plain_blocks(text.transformer):
        example = f", such as {unmapped_names[0]}" if unmapped_names else ""
        return f"it has layers that {family} lacks{example}"
    is_convertible_tokenizer = not is_siglip and type(model.tokenizer) is open_clip.SimpleTokenizer
    if not (model.library == "transformers" or is_convertible_tokenizer):
        return "its tokenizer is not one of transformers'"
    height, width = model.image_size
    if height != width or model.preprocess["resize_mode"] == "longest":
        return "its input is padded, or is not square"
    return None


def _activation_name(activation: nn.Module) -> str:
    """Returns transformers' name for one of open_clip's or timm's GELUs."""
    if isinstance(activation, QuickGELU):
        return "quick_gelu"
    return "gelu_pytorch_tanh" if "tanh" in repr(activation).lower() else "gelu"


def _tower_config(blocks: Any) -> dict[str, Any]:
    """Returns the settings of transformers' tower config that can be read from open_clip's or timm's blocks."""
    block = blocks[0]
    first_norm = next(block.children())
    first_linear, activation = list(block.mlp.children())[:2]
    return {
        "hidden_size": first_linear.in_features,
        "intermediate_size": first_linear.out_features,
        "num_hidden_layers": len(blocks),
        "num_attention_heads": block.attn.num_heads,
        "hidden_act": _activation_name(activation),
        "layer_norm_eps": first_norm.eps,
    }


def _config(transformers: Any, model: Model) -> Any:
    """Returns transformers' `SiglipConfig` or `CLIPConfig` for the model."""
    visual, text, tokenizer = model.clip.visual, _text_module(model.clip), model.tokenizer
    text_config = _tower_config(text.transformer.resblocks) | {
        "vocab_size": text.vocab_size,
        "max_position_embeddings": model.context_length,
        "bos_token_id": tokenizer.sot_token_id,
        "eos_token_id": tokenizer.eot_token_id,
        "pad_token_id": tokenizer.pad_token_id,
    }
    input_sizes = {"image_size": model.image_size[0]}
    if _is_siglip(model.clip):
        input_sizes["patch_size"] = visual.trunk.patch_embed.patch_size[0]
        return transformers.SiglipConfig(
            vision_config=_tower_config(visual.trunk.blocks) | input_sizes,
            text_config=text_config | {"projection_size": model.embed_dim},
            architectures=["SiglipModel"],
        )
    causal_text = text_tower(model.clip)
    if causal_text.pooling == "eos":
        text_config["eos_token_id"] = causal_text.end_token_id
    elif tokenizer.eot_token_id != text.vocab_size - 1:
        text_config["eos_token_id"] = 2  # this value makes transformers pool at the highest token
    input_sizes["patch_size"] = visual.patch_size[0]
    projection = {"projection_dim": model.embed_dim}
    return transformers.CLIPConfig(
        vision_config=_tower_config(visual.transformer.resblocks) | input_sizes | projection,
        text_config=text_config | projection,
        architectures=["CLIPModel"],
        **projection,
    )


def _tokenizer(transformers: Any, model: Model) -> Any:
    """Returns a transformers tokenizer that gives the model's tokens."""
    if model.library == "transformers":
        model.tokenizer.tokenizer.model_max_length = model.context_length
        return model.tokenizer.tokenizer
    # The generic class is used, since a CLIPTokenizer would replace the text cleaning in tokenizer.json with its own.
    start, end = tokenizer_file.START_TOKEN, tokenizer_file.END_TOKEN
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer_file.for_transformers(model.tokenizer),
        bos_token=start,
        eos_token=end,
        pad_token=end,
        unk_token=end,
        model_max_length=model.context_length,
        model_input_names=["input_ids", "attention_mask"],
    )


def _processor(transformers: Any, model: Model) -> Any:
    """Returns a transformers processor that prepares images and captions as the model was trained."""
    transform, is_siglip = Transform.of(model.preprocess), _is_siglip(model.clip)
    square = {"height": transform.height, "width": transform.width}
    resizing: dict[str, Any] = {"size": square, "do_center_crop": False}
    if transform.resize_mode != "squash":
        resizing = {"size": {"shortest_edge": transform.width}, "crop_size": square, "do_center_crop": True}
    image_processor_class = transformers.SiglipImageProcessor if is_siglip else transformers.CLIPImageProcessor
    image_processor = image_processor_class(
        resample=int(transform.resample),
        image_mean=list(model.preprocess["mean"]),
        image_std=list(model.preprocess["std"]),
        **resizing,
        **(model.pixel_range.record() if model.pixel_range else {}),
    )
    processor_class = transformers.SiglipProcessor if is_siglip else transformers.CLIPProcessor
    return processor_class(image_processor=image_processor, tokenizer=_tokenizer(transformers, model))


def write_preprocessing(folder: Path, model: Model) -> None:
    """Writes the processor, and the files that tell sentence-transformers how to call it."""
    with stdout_silenced():
        _processor(import_extra("transformers", "transformers"), model).save_pretrained(folder)
    # transformers 5 reads both names of this class, and transformers 4 only the older one.
    config_file = folder / "tokenizer_config.json"
    config_file.write_bytes(config_file.read_bytes().replace(b'"TokenizersBackend"', b'"PreTrainedTokenizerFast"'))
    sentence_transformers_files.write(folder, model.context_length, attends_to_padding=_is_siglip(model.clip))


def write(folder: Path, model: Model, weights: Weights) -> None:
    """Writes the model with these weights. Raises UserError for a model that is neither CLIP nor SigLIP."""
    reason = unsupported_reason(model)
    require(not reason, f"transformers cannot hold this model: {reason}. Use --format open_clip.")
    transformers = import_extra("transformers", "transformers")
    with stdout_silenced():
        _config(transformers, model).save_pretrained(folder)
    write_preprocessing(folder, model)
    write_tensors(folder / WEIGHTS_FILE, to_transformers(weights))
    model_card.write(folder, "transformers", model.pixel_range)


def require_same_tokens(folder: Path, model: Model) -> None:
    """Raises UserError if the tokenizer in `folder` gives other tokens than the model's for the probe's captions."""
    with as_user_error(f"transformers cannot load {folder}"), stdout_silenced():
        exported = import_extra("transformers", "transformers").AutoProcessor.from_pretrained(folder).tokenizer
    tokenizer_file.require_same_tokens(model.tokenizer, lambda caption: exported(caption, truncation=True)["input_ids"])


def probe_images(model: Model) -> list[Image.Image]:
    """Returns the probe's images, for `embeddings`.

    A transformers processor rounds differently from open_clip, so for open_clip's models they come already resized.
    """
    if model.library == "transformers":
        return probe.images()
    return [Image.fromarray(pixels.numpy()) for pixels in probe.pixels(model)]


@torch.no_grad()
def embeddings(folder: Path, images: list[Image.Image], wrap: Callable[[Any], Any] = lambda model: model) -> Tensor:
    """Loads `folder` with transformers, and returns the embeddings of `images` and then of the probe's captions.

    `wrap` is applied to the loaded model first, for example to add a PEFT adapter.
    """
    transformers = import_extra("transformers", "transformers")
    with as_user_error(f"transformers cannot load {folder}"), stdout_silenced(), torch.random.fork_rng(devices=[]):
        processor = transformers.AutoProcessor.from_pretrained(folder)
        loaded = wrap(transformers.AutoModel.from_pretrained(folder))
        padding_options = {
            "padding": "max_length",
            "max_length": processor.tokenizer.model_max_length,
            "truncation": True,
        }
        inputs = processor(text=probe.CAPTIONS, images=images, return_tensors="pt", **padding_options)
        output = loaded.eval()(input_ids=inputs["input_ids"], pixel_values=inputs["pixel_values"])
    return torch.cat([output.image_embeds, output.text_embeds])
