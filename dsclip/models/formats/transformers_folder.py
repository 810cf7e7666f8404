"""A folder that transformers loads as a `CLIPModel` or a `SiglipModel`, and sentence-transformers too."""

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
from dsclip.errors import import_extra, library_call, require
from dsclip.models.formats import model_card, probe, sentence_transformers_files, tokenizer_file
from dsclip.models.formats.open_clip_folder import merged_names, write_tensors
from dsclip.models.formats.transformers_names import their_names, to_transformers
from dsclip.models.model import Model, Weights
from dsclip.models.towers.blocks import has_plain_blocks
from dsclip.models.towers.image import FastViT
from dsclip.models.towers.text import CausalText, UnmaskedText, text_tower
from dsclip.utils.console import silenced

WEIGHTS_FILE = "model.safetensors"


def _text_parts(clip: Any) -> Any:
    """The module whose attributes are the text tower's parts."""
    return getattr(clip, "text", clip)


def _is_siglip(clip: Any) -> bool:
    trunk: Any = getattr(clip.visual, "trunk", None)
    return isinstance(trunk, VisionTransformer) and trunk.global_pool == "map" and not trunk.num_prefix_tokens


def obstacle(model: Model) -> str | None:
    """Why transformers cannot hold this model, if it cannot."""
    clip, text, is_siglip = model.clip, _text_parts(model.clip), _is_siglip(model.clip)
    if not is_siglip and not (FastViT.fits(clip.visual) and isinstance(clip.visual.ln_pre, nn.LayerNorm)):
        return "its image tower is not CLIP's or SigLIP's ViT"
    family = "SigLIP" if is_siglip else "CLIP"
    if not isinstance(text_tower(clip), UnmaskedText if is_siglip else CausalText):
        return f"its text tower is not {family}'s"
    if not isinstance(text.text_projection, nn.Linear if is_siglip else nn.Parameter):
        return f"its text projection is not {family}'s"
    if (clip.logit_bias is not None) != is_siglip:
        return "SigLIP has a logit bias, and CLIP has none"
    foreign = [name for name in merged_names(model) if not their_names(name)]
    if foreign or not has_plain_blocks(text.transformer):
        return f"it has layers that {family} lacks" + "".join(f", such as {name}" for name in foreign[:1])
    if model.library != "transformers" and (is_siglip or type(model.tokenizer) is not open_clip.SimpleTokenizer):
        return "its tokenizer is not one of transformers'"
    if len(set(model.image_size)) > 1 or model.preprocess["resize_mode"] == "longest":
        return "its input is padded, or is not square"
    return None


def _tower_config(blocks: Any) -> dict[str, Any]:
    """From the blocks of open_clip or of timm."""
    block = blocks[0]
    widening, activation = list(block.mlp.children())[:2]
    is_tanh = "tanh" in repr(activation).lower()
    return {
        "hidden_size": widening.in_features,
        "intermediate_size": widening.out_features,
        "num_hidden_layers": len(blocks),
        "num_attention_heads": block.attn.num_heads,
        "hidden_act": "quick_gelu" if isinstance(activation, QuickGELU) else "gelu_pytorch_tanh" if is_tanh else "gelu",
        "layer_norm_eps": next(block.children()).eps,
    }


def _config(transformers: Any, model: Model) -> Any:
    visual, text, tokenizer = model.clip.visual, _text_parts(model.clip), model.tokenizer
    text_config = _tower_config(text.transformer.resblocks) | {
        "vocab_size": text.vocab_size,
        "max_position_embeddings": model.context_length,
        "bos_token_id": tokenizer.sot_token_id,
        "eos_token_id": tokenizer.eot_token_id,
        "pad_token_id": tokenizer.pad_token_id,
    }
    size = {"image_size": model.image_size[0]}
    if _is_siglip(model.clip):
        size["patch_size"] = visual.trunk.patch_embed.patch_size[0]
        return transformers.SiglipConfig(
            vision_config=_tower_config(visual.trunk.blocks) | size,
            text_config=text_config | {"projection_size": model.embed_dim},
            architectures=["SiglipModel"],
        )
    pooling = text_tower(model.clip)
    if pooling.pooling == "eos":
        text_config["eos_token_id"] = pooling.end_token
    elif tokenizer.eot_token_id != text.vocab_size - 1:
        text_config["eos_token_id"] = 2  # by this value, transformers pools at the highest token
    width = {"projection_dim": model.embed_dim}
    return transformers.CLIPConfig(
        vision_config=_tower_config(visual.transformer.resblocks) | size | width | {"patch_size": visual.patch_size[0]},
        text_config=text_config | width,
        architectures=["CLIPModel"],
        **width,
    )


def _tokenizer(transformers: Any, model: Model) -> Any:
    if model.library == "transformers":
        model.tokenizer.tokenizer.model_max_length = model.context_length
        return model.tokenizer.tokenizer
    # A CLIPTokenizer would put its own cleaning in place of the file's.
    start, end = tokenizer_file.START, tokenizer_file.END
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
    transform, is_siglip = Transform.of(model.preprocess), _is_siglip(model.clip)
    square = {"height": transform.height, "width": transform.width}
    resizing: dict[str, Any] = {"size": square, "do_center_crop": False}
    if transform.resize_mode != "squash":
        resizing = {"size": {"shortest_edge": transform.width}, "crop_size": square, "do_center_crop": True}
    images = (transformers.SiglipImageProcessor if is_siglip else transformers.CLIPImageProcessor)(
        resample=int(transform.resample),
        image_mean=list(model.preprocess["mean"]),
        image_std=list(model.preprocess["std"]),
        **resizing,
        **(model.pixel_range.record() if model.pixel_range else {}),
    )
    processor = transformers.SiglipProcessor if is_siglip else transformers.CLIPProcessor
    return processor(image_processor=images, tokenizer=_tokenizer(transformers, model))


def write_preprocessing(folder: Path, model: Model) -> None:
    """Write the processor, and how sentence-transformers is to call it."""
    with silenced():
        _processor(import_extra("transformers", "transformers"), model).save_pretrained(folder)
    # transformers 5 reads both names of this class, and transformers 4 only the older one.
    settings = folder / "tokenizer_config.json"
    settings.write_bytes(settings.read_bytes().replace(b'"TokenizersBackend"', b'"PreTrainedTokenizerFast"'))
    sentence_transformers_files.write(folder, model.context_length, attends_to_padding=_is_siglip(model.clip))


def write(folder: Path, model: Model, weights: Weights) -> None:
    """Write the model with these weights, or refuse a model that is neither CLIP nor SigLIP."""
    cause = obstacle(model)
    require(not cause, f"transformers cannot hold this model: {cause}. Use --format open_clip.")
    transformers = import_extra("transformers", "transformers")
    with silenced():
        _config(transformers, model).save_pretrained(folder)
    write_preprocessing(folder, model)
    write_tensors(folder / WEIGHTS_FILE, to_transformers(weights))
    model_card.write(folder, "transformers", model.pixel_range)


def require_same_tokens(folder: Path, model: Model) -> None:
    """Refuse a written tokenizer that cleans text otherwise than the model's."""
    with library_call(f"transformers cannot load {folder}"), silenced():
        written = import_extra("transformers", "transformers").AutoProcessor.from_pretrained(folder).tokenizer
    tokenizer_file.require_same_tokens(model.tokenizer, lambda caption: written(caption, truncation=True)["input_ids"])


def probe_images(model: Model) -> list[Image.Image]:
    """The probe's images. A processor rounds otherwise than open_clip, so for open_clip's models dsclip resizes."""
    if model.library == "transformers":
        return probe.images()
    return [Image.fromarray(pixels.numpy()) for pixels in probe.pixels(model)]


@torch.no_grad()
def embeddings(folder: Path, images: list[Image.Image], wrap: Callable[[Any], Any] = lambda model: model) -> Tensor:
    """Those of these images and of the probe's captions, as a user gets them from the loaded model's `wrap`."""
    transformers = import_extra("transformers", "transformers")
    with library_call(f"transformers cannot load {folder}"), silenced(), torch.random.fork_rng(devices=[]):
        processor = transformers.AutoProcessor.from_pretrained(folder)
        loaded = wrap(transformers.AutoModel.from_pretrained(folder))
        padded = {"padding": "max_length", "max_length": processor.tokenizer.model_max_length, "truncation": True}
        inputs = processor(text=probe.CAPTIONS, images=images, return_tensors="pt", **padded)
        output = loaded.eval()(input_ids=inputs["input_ids"], pixel_values=inputs["pixel_values"])
    return torch.cat([output.image_embeds, output.text_embeds])
