"""Loads transformers' DINOv2 as the timm ViT that computes the same, so that open_clip can load the result.

A blueprint describes a model before it is built, and has the functions that fetch its weights.
"""

import os
import re
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor

from dsclip.errors import as_user_error, import_extra, require
from dsclip.models.loading.blueprint import Blueprint

DEFAULT_IMAGE_SIZE = 224
# Releases of transformers differ in what they call the attention's layers.
_TIMM_RENAMES = {
    r"embeddings\.cls_token": "cls_token",
    r"embeddings\.position_embeddings": "pos_embed",
    r"embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"^layernorm": "norm",
    r"encoder\.layer": "blocks",
    r"layer_scale(\d)\.lambda1": r"ls\1.gamma",
    r"attention\.(output\.dense|o_proj)": "attn.proj",
    r"attention\.(?:attention\.)?([qkv])(?:uery|ey|alue|_proj)": r"attn.\1",
}


def is_transformers_model(image_tower: str) -> bool:
    """Whether --model.image_tower names a folder or a DINOv2 repository, and so not one of timm's models."""
    is_repository = "/" in image_tower and not image_tower.startswith("timm/") and ":" not in image_tower
    return os.path.isdir(image_tower) or (is_repository and "dinov2" in image_tower.lower())


def set_image_tower(blueprint: Blueprint, name: str, image_size: int | None) -> None:
    """Makes the DINOv2 in the folder or repository `name` the blueprint's image tower, pooled at its class token."""
    transformers = import_extra("transformers", "transformers")
    with as_user_error(f"--model.image_tower {name} could not be loaded"):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    is_plain_dinov2 = config.model_type == "dinov2" and not config.use_swiglu_ffn and config.qkv_bias
    require(
        is_plain_dinov2 and (config.hidden_act, config.layer_norm_eps) == ("gelu", 1e-6),
        f"Of transformers' image models, DINOv2 small, base and large can be a tower. Name timm's copy of {name}.",
    )
    size = image_size or DEFAULT_IMAGE_SIZE
    require(size >= config.patch_size, f"--model.image_size must be at least a patch, which is {config.patch_size}.")
    trunk_kwargs = {
        "img_size": size,
        "patch_size": config.patch_size,
        "embed_dim": config.hidden_size,
        "depth": config.num_hidden_layers,
        "num_heads": config.num_attention_heads,
        "mlp_ratio": config.mlp_ratio,
    }
    vision_config = {
        "timm_model_name": "vit_small_patch14_dinov2",
        "timm_pool": "token",
        "timm_model_kwargs": trunk_kwargs,
    }
    blueprint.architecture = blueprint.architecture | {"vision_cfg": vision_config | {"image_size": size}}
    trained_grid_size = config.image_size // config.patch_size
    position_count = 1 + trained_grid_size**2  # the class token and the patches
    blueprint.original_trunk_shapes = {"pos_embed": torch.Size([1, position_count, config.hidden_size])}
    blueprint.read_trunk_weights = partial(_read_weights, transformers, name, size // config.patch_size)
    normalisation = {"mean": IMAGENET_DEFAULT_MEAN, "std": IMAGENET_DEFAULT_STD}
    resizing = {"interpolation": "bicubic", "resize_mode": "shortest"}
    blueprint.preprocess = blueprint.preprocess | normalisation | resizing


def _read_weights(transformers: Any, name: str, grid_size: int) -> dict[str, Tensor]:
    """Returns DINOv2's weights under timm's names, with positions for `grid_size` x `grid_size` patches."""
    with as_user_error(f"transformers could not load the weights of {name}"):
        model, loading_info = transformers.AutoModel.from_pretrained(
            name, dtype=torch.float32, output_loading_info=True
        )
    require(not loading_info["missing_keys"], f"{name} lacks {len(loading_info['missing_keys'])} of its tensors.")
    weights = {}
    for tensor_name, tensor in model.state_dict().items():
        for pattern, replacement in _TIMM_RENAMES.items():
            tensor_name = re.sub(pattern, replacement, tensor_name)
        weights[tensor_name] = tensor
    weights.pop("embeddings.mask_token", None)
    # timm fuses each block's queries, keys and values into one tensor.
    query_names = [tensor_name for tensor_name in weights if ".attn.q." in tensor_name]
    for query_name in query_names:
        q_k_and_v = [weights.pop(query_name.replace(".q.", f".{letter}.")) for letter in "qkv"]
        weights[query_name.replace(".q.", ".qkv.")] = torch.cat(q_k_and_v)
    return weights | {"pos_embed": _resize_positions(weights["pos_embed"], grid_size)}


def _resize_positions(positions: Tensor, grid_size: int) -> Tensor:
    """Returns the position embeddings, interpolated to `grid_size` x `grid_size` patches.

    transformers does the same at each call. timm would add antialiasing, and so give other embeddings.
    """
    class_position, patch_positions = positions[:, :1], positions[:, 1:]
    trained_grid_size = round(patch_positions.shape[1] ** 0.5)
    channels_first = patch_positions.mT  # 1 x width x patches
    as_image = channels_first.unflatten(2, (trained_grid_size, -1))  # 1 x width x grid x grid
    resized = F.interpolate(as_image, (grid_size, grid_size), mode="bicubic")
    resized_positions = resized.flatten(2).mT  # 1 x patches x width
    return torch.cat([class_position, resized_positions], dim=1)
