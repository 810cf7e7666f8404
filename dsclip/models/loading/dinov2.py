"""transformers' DINOv2 as the timm ViT that computes the same, which open_clip can load afterwards."""

import os
import re
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor

from dsclip.errors import import_extra, library_call, require
from dsclip.models.loading.blueprint import Blueprint

USUAL_SIZE = 224
# Releases of transformers differ in what they call the attention's layers.
_TO_TIMM = {
    r"embeddings\.cls_token": "cls_token",
    r"embeddings\.position_embeddings": "pos_embed",
    r"embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"^layernorm": "norm",
    r"encoder\.layer": "blocks",
    r"layer_scale(\d)\.lambda1": r"ls\1.gamma",
    r"attention\.(output\.dense|o_proj)": "attn.proj",
    r"attention\.(?:attention\.)?([qkv])(?:uery|ey|alue|_proj)": r"attn.\1",
}


def is_named_by(flag: str) -> bool:
    """A folder or a repository, where timm has names of its own."""
    is_repository = "/" in flag and not flag.startswith("timm/") and ":" not in flag
    return os.path.isdir(flag) or (is_repository and "dinov2" in flag.lower())


def use(model: Blueprint, name: str, image_size: int | None) -> None:
    """Make it the blueprint's image tower, pooled at its class token."""
    transformers = import_extra("transformers", "transformers")
    with library_call(f"--model.image_tower {name} could not be loaded"):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    is_plain = config.model_type == "dinov2" and not config.use_swiglu_ffn and config.qkv_bias
    require(
        is_plain and (config.hidden_act, config.layer_norm_eps) == ("gelu", 1e-6),
        f"Of transformers' image models, DINOv2 small, base and large can be a tower. Name timm's copy of {name}.",
    )
    size = image_size or USUAL_SIZE
    require(size >= config.patch_size, f"--model.image_size must be at least a patch, which is {config.patch_size}.")
    trunk = {
        "img_size": size,
        "patch_size": config.patch_size,
        "embed_dim": config.hidden_size,
        "depth": config.num_hidden_layers,
        "num_heads": config.num_attention_heads,
        "mlp_ratio": config.mlp_ratio,
    }
    vision = {"timm_model_name": "vit_small_patch14_dinov2", "timm_pool": "token", "timm_model_kwargs": trunk}
    model.architecture = model.architecture | {"vision_cfg": vision | {"image_size": size}}
    positions = 1 + (config.image_size // config.patch_size) ** 2
    model.trunk_shapes = {"pos_embed": torch.Size([1, positions, config.hidden_size])}
    model.read_image_trunk = partial(_read_weights, transformers, name, size // config.patch_size)
    normalisation = {"mean": IMAGENET_DEFAULT_MEAN, "std": IMAGENET_DEFAULT_STD}
    model.preprocess = model.preprocess | normalisation | {"interpolation": "bicubic", "resize_mode": "shortest"}


def _read_weights(transformers: Any, name: str, grid: int) -> dict[str, Tensor]:
    with library_call(f"transformers could not load the weights of {name}"):
        loaded, report = transformers.AutoModel.from_pretrained(name, dtype=torch.float32, output_loading_info=True)
    require(not report["missing_keys"], f"{name} lacks {len(report['missing_keys'])} of its tensors.")
    weights = {}
    for theirs, tensor in loaded.state_dict().items():
        for pattern, ours in _TO_TIMM.items():
            theirs = re.sub(pattern, ours, theirs)
        weights[theirs] = tensor
    weights.pop("embeddings.mask_token", None)
    for query in [key for key in weights if ".attn.q." in key]:
        fused = torch.cat([weights.pop(query.replace(".q.", f".{part}.")) for part in "qkv"])
        weights[query.replace(".q.", ".qkv.")] = fused
    return weights | {"pos_embed": _positions(weights["pos_embed"], grid)}


def _positions(positions: Tensor, grid: int) -> Tensor:
    """Interpolated as transformers does it at each call, which is without the antialiasing that timm adds."""
    planes = positions[:, 1:].mT.unflatten(2, (round((positions.shape[1] - 1) ** 0.5), -1))
    resized = F.interpolate(planes, (grid, grid), mode="bicubic")
    return torch.cat([positions[:, :1], resized.flatten(2).mT], dim=1)
