"""Converts between open_clip's and transformers' tensor names and layouts, for `CLIPModel` and `SiglipModel`."""

import re
from collections.abc import Iterable

import torch

from dsclip.models.model import Weights

# Each table maps a pattern for the start of open_clip's name to transformers' replacement. {} stands for q, k or v.
_TEXT_PREFIX = r"(?:text\.)?"
_TOWER_OF_BLOCK_LIST = {
    r"visual\.(?:transformer\.resblocks|trunk\.blocks)": "vision_model",
    rf"{_TEXT_PREFIX}transformer\.resblocks": "text_model",
}
_RULES_IN_BLOCKS = {
    r"(?:ln_|norm)(\d)\.": r"layer_norm\1.",
    r"attn\.(?:in_proj_|qkv\.)": "self_attn.{}_proj.",
    r"attn\.(?:out_)?proj\.": "self_attn.out_proj.",
    r"mlp\.(?:c_fc|fc1)\.": "mlp.fc1.",
    r"mlp\.(?:c_proj|fc2)\.": "mlp.fc2.",
}
_RULES_OUTSIDE_BLOCKS = {
    r"(logit_\w+)": r"\1",
    r"visual\.proj$": "visual_projection.weight",
    r"visual\.class_embedding": "vision_model.embeddings.class_embedding",
    r"visual\.(?:positional_embedding|trunk\.pos_embed)": "vision_model.embeddings.position_embedding.weight",
    r"visual\.(?:conv1|trunk\.patch_embed\.proj)": "vision_model.embeddings.patch_embedding",
    r"visual\.ln_pre": "vision_model.pre_layrnorm",  # sic
    r"visual\.(?:ln_post|trunk\.norm)": "vision_model.post_layernorm",
    r"visual\.trunk\.attn_pool\.latent": "vision_model.head.probe",
    r"visual\.trunk\.attn_pool\.(?:q|kv)\.": "vision_model.head.attention.in_proj_",
    r"visual\.trunk\.attn_pool\.proj": "vision_model.head.attention.out_proj",
    r"visual\.trunk\.attn_pool\.norm": "vision_model.head.layernorm",
    r"visual\.trunk\.attn_pool\.mlp": "vision_model.head.mlp",
    rf"{_TEXT_PREFIX}text_projection$": "text_projection.weight",
    rf"{_TEXT_PREFIX}text_projection\.": "text_model.head.",
    rf"{_TEXT_PREFIX}positional_embedding": "text_model.embeddings.position_embedding.weight",
    rf"{_TEXT_PREFIX}token_embedding": "text_model.embeddings.token_embedding",
    rf"{_TEXT_PREFIX}ln_final": "text_model.final_layer_norm",
}


def _apply_first_rule(name: str, rules: dict[str, str]) -> str | None:
    """Returns `name` with its start replaced by the first rule that matches, or None if none does."""
    for pattern, replacement in rules.items():
        if match := re.match(pattern, name):
            return match.expand(replacement) + name[match.end() :]
    return None


def names_in_transformers(name: str) -> list[str]:
    """Returns the names of transformers' tensors that hold the open_clip tensor `name`.

    There are three for a block's fused queries, keys and values, and none if transformers has no such tensor.
    """
    for block_list, tower in _TOWER_OF_BLOCK_LIST.items():
        if match := re.fullmatch(rf"{block_list}\.(\d+)\.(.*)", name):
            block_index, name_in_block = match.groups()
            renamed = _apply_first_rule(name_in_block, _RULES_IN_BLOCKS)
            if renamed is None:
                return []
            names = [renamed.format(letter) for letter in "qkv"] if "{}" in renamed else [renamed]
            return [f"{tower}.encoder.layers.{block_index}.{each_name}" for each_name in names]
    renamed = _apply_first_rule(name, _RULES_OUTSIDE_BLOCKS)
    return [renamed] if renamed else []


def _is_transposed(name: str) -> bool:
    """Whether open_clip keeps this projection as a plain matrix, which is the transpose of a linear layer's weight."""
    return name.endswith(("visual.proj", "text_projection"))


def to_open_clip(weights: Weights, names: Iterable[str]) -> Weights:
    """Converts transformers' `weights` to the open_clip tensors called `names`, as far as `weights` holds them.

    A tensor that belongs to none of those keeps its name, so that the caller can report it.
    """
    converted, used_names = {}, set()
    for name in names:
        source_names = names_in_transformers(name)
        if not source_names or not weights.keys() >= set(source_names):
            continue
        used_names.update(source_names)
        parts = [weights[source_name] for source_name in source_names]
        tensor = torch.cat(parts) if len(parts) > 1 else parts[0]
        # In SigLIP's pooling, transformers fuses queries, keys and values, and timm keeps the queries apart.
        if ".attn_pool.q." in name:
            tensor = tensor[: len(tensor) // 3]
        elif ".attn_pool.kv." in name:
            tensor = tensor[len(tensor) // 3 :]
        elif name.endswith("trunk.pos_embed"):
            tensor = tensor[None]  # timm's has a batch dimension
        converted[name] = tensor.T if _is_transposed(name) else tensor
    unused_names = (name for name in weights if name not in used_names and not name.endswith("position_ids"))
    return converted | {name: weights[name] for name in unused_names}


def to_transformers(weights: Weights) -> Weights:
    """Converts open_clip's `weights` to transformers' names and layouts. Every tensor must have a counterpart there."""
    converted: Weights = {}
    for name, tensor in weights.items():
        if ".attn_pool.kv." in name:
            continue  # it is joined to the queries
        if ".attn_pool.q." in name:
            tensor = torch.cat([tensor, weights[name.replace(".q.", ".kv.")]])
        elif name.endswith("trunk.pos_embed"):
            tensor = tensor[0]  # transformers' has no batch dimension
        elif name.startswith("logit_"):
            tensor = tensor.reshape(1 if "logit_bias" in weights else ())  # SigLIP's have shape [1], CLIP's is a scalar
        target_names = names_in_transformers(name)
        if _is_transposed(name):
            tensor = tensor.T
        is_fused_qkv = len(target_names) == 3
        parts = tensor.chunk(3) if is_fused_qkv else [tensor]
        converted |= {target: part.contiguous() for target, part in zip(target_names, parts, strict=True)}
    return converted
