"""A folder that transformers loads as `CLIPModel` and `CLIPProcessor`."""

from pathlib import Path
from typing import Any

import open_clip
import torch
from open_clip.transformer import QuickGELU
from PIL import Image
from torch import Tensor, nn

from dsclip.data.images import Transform
from dsclip.errors import import_extra, require
from dsclip.models.formats import model_card, probe
from dsclip.models.model import Model
from dsclip.models.towers.blocks import has_plain_blocks
from dsclip.models.towers.image import FastViT
from dsclip.models.towers.text import CausalText, text_tower

_BLOCK_PARTS = {
    "ln_1": "layer_norm1",
    "ln_2": "layer_norm2",
    "attn.out_proj": "self_attn.out_proj",
    "mlp.c_fc": "mlp.fc1",
    "mlp.c_proj": "mlp.fc2",
}


def _text_parts(clip: Any) -> Any:
    """The module whose attributes are the text tower's parts."""
    return getattr(clip, "text", clip)


def _obstacle(model: Model) -> str | None:
    """Why `CLIPModel` cannot hold this model, if it cannot."""
    clip, text = model.clip, _text_parts(model.clip)
    if not FastViT.fits(clip.visual) or not isinstance(clip.visual.ln_pre, nn.LayerNorm):
        return "its image tower is not CLIP's ViT"
    if not isinstance(text_tower(clip), CausalText) or not has_plain_blocks(text.transformer):
        return "its text tower is not CLIP's"
    if not isinstance(text.text_projection, nn.Parameter) or clip.logit_bias is not None:
        return "it has a bias, or lacks a projection"
    if any(".ls_" in name for name, _ in clip.named_parameters()):
        return "its blocks have layer scales"
    if type(model.tokenizer) is not open_clip.SimpleTokenizer:
        return "its tokenizer is not CLIP's"
    if len(set(model.image_size)) > 1 or model.preprocess["resize_mode"] == "longest":
        return "its input is padded, or is not square"
    return None


def _tower_config(transformer: Any, width: int) -> dict[str, Any]:
    block = transformer.resblocks[0]
    activation = "gelu_pytorch_tanh" if getattr(block.mlp.gelu, "approximate", "") == "tanh" else "gelu"
    return {
        "hidden_size": block.attn.out_proj.in_features,
        "intermediate_size": block.mlp.c_fc.out_features,
        "num_hidden_layers": len(transformer.resblocks),
        "num_attention_heads": block.attn.num_heads,
        "hidden_act": "quick_gelu" if isinstance(block.mlp.gelu, QuickGELU) else activation,
        "layer_norm_eps": block.ln_1.eps,
        "projection_dim": width,
    }


def _weights(clip: Any) -> dict[str, Tensor]:
    visual, text = clip.visual, _text_parts(clip)
    weights = {
        "logit_scale": clip.logit_scale.reshape(()),
        "visual_projection.weight": visual.proj.T,
        "text_projection.weight": text.text_projection.T,
        "vision_model.embeddings.class_embedding": visual.class_embedding,
        "vision_model.embeddings.position_embedding.weight": visual.positional_embedding,
        "text_model.embeddings.position_embedding.weight": text.positional_embedding,
    }
    modules = {
        "vision_model.embeddings.patch_embedding": visual.conv1,
        "vision_model.pre_layrnorm": visual.ln_pre,  # sic
        "vision_model.post_layernorm": visual.ln_post,
        "text_model.embeddings.token_embedding": text.token_embedding,
        "text_model.final_layer_norm": text.ln_final,
    }
    for tower, source in (("vision_model", visual), ("text_model", text)):
        for index, block in enumerate(source.transformer.resblocks):
            layer = f"{tower}.encoder.layers.{index}"
            modules |= {f"{layer}.{theirs}": block.get_submodule(ours) for ours, theirs in _BLOCK_PARTS.items()}
            for kind in ("weight", "bias"):
                for letter, part in zip("qkv", getattr(block.attn, f"in_proj_{kind}").chunk(3), strict=True):
                    weights[f"{layer}.self_attn.{letter}_proj.{kind}"] = part
    for prefix, module in modules.items():
        weights |= dict(module.named_parameters(prefix))
    return weights


def _processor(transformers: Any, model: Model) -> Any:
    renamed = {"<start_of_text>": "<|startoftext|>", "<end_of_text>": "<|endoftext|>"}
    tokenizer = transformers.CLIPTokenizer(
        vocab={renamed.get(token, token): number for token, number in model.tokenizer.encoder.items()},
        merges=list(model.tokenizer.bpe_ranks),
        model_max_length=model.context_length,
    )
    transform = Transform.of(model.preprocess)
    square = {"height": transform.height, "width": transform.width}
    images = transformers.CLIPImageProcessor(
        size=square if transform.resize_mode == "squash" else {"shortest_edge": transform.width},
        crop_size=square,
        resample=int(transform.resample),
        image_mean=list(model.preprocess["mean"]),
        image_std=list(model.preprocess["std"]),
    )
    return transformers.CLIPProcessor(image_processor=images, tokenizer=tokenizer)


def write(folder: Path, model: Model) -> None:
    """Write the model and its processor, or refuse a model that is not CLIP's own architecture."""
    obstacle = _obstacle(model)
    require(not obstacle, f"transformers' CLIPModel cannot hold this model: {obstacle}. Use --format open_clip.")
    transformers = import_extra("transformers", "transformers")
    clip, text, tokenizer = model.clip, _text_parts(model.clip), model.tokenizer
    config = transformers.CLIPConfig(
        projection_dim=model.embed_dim,
        vision_config=_tower_config(clip.visual.transformer, model.embed_dim)
        | {"image_size": model.image_size[0], "patch_size": clip.visual.patch_size[0]},
        text_config=_tower_config(text.transformer, model.embed_dim)
        | {"vocab_size": text.vocab_size, "max_position_embeddings": model.context_length}
        | {"bos_token_id": tokenizer.sot_token_id, "eos_token_id": tokenizer.eot_token_id},
    )
    converted = transformers.CLIPModel(config)
    converted.load_state_dict(_weights(clip))
    converted.save_pretrained(folder)
    _processor(transformers, model).save_pretrained(folder)
    model_card.write(folder, "transformers")


def embeddings(folder: Path, model: Model) -> Tensor:
    """The probe's embeddings as a user of the folder gets them. The processor rounds its own way, so dsclip resizes."""
    transformers = import_extra("transformers", "transformers")
    processor = transformers.CLIPProcessor.from_pretrained(folder)
    images = [Image.fromarray(image.numpy()) for image in probe.pixels(model)]
    inputs = processor(text=probe.CAPTIONS, images=images, padding=True, truncation=True, return_tensors="pt")
    with torch.no_grad():
        output = transformers.CLIPModel.from_pretrained(folder).eval()(**inputs)
    return torch.cat([output.image_embeds, output.text_embeds])
