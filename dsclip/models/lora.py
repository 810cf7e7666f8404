"""LoRA: a frozen weight W acts as W + scale * up @ down, and only the two low-rank factors train."""

import re
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parametrize

from dsclip.config import LoraConfig, ModelConfig
from dsclip.errors import require
from dsclip.models.model import Model, Weights
from dsclip.models.towers.blocks import BlockStack

_NAME_IN_BLOCK = re.compile(r"(^|\.)(resblocks|blocks?|layers?)\.\d+\.")
"""Matches the name of a module inside a numbered transformer block."""
_FACTOR_NAME = re.compile(r"(.*[._])lora\.(down|up)")
"""Matches the name of a LoRA factor in a state dict."""


class Adapter(nn.Module):
    """The LoRA factors of one weight.

    `parts` is 3 for a weight that fuses queries, keys and values, and 1 otherwise. Each part has its own pair of
    factors, as in PEFT. `settings` holds the "rank", the "alpha" and the "dropout".
    """

    def __init__(self, weight: Tensor, parts: int, settings: dict[str, Any]) -> None:
        super().__init__()
        out_features, in_features = weight.shape
        rank = settings["rank"]
        bound = in_features**-0.5  # as in nn.Linear's initialisation
        self.down = nn.Parameter(weight.new_empty(parts, rank, in_features).uniform_(-bound, bound))
        self.up = nn.Parameter(weight.new_zeros(parts, out_features // parts, rank))
        self.scale, self.dropout = settings["alpha"] / rank, settings["dropout"]

    def forward(self, x: Tensor) -> Tensor:
        stacked_downs = self.down.flatten(0, 1)  # (parts * rank) x in_features
        low_rank = F.linear(F.dropout(x, self.dropout, self.training), stacked_downs) * self.scale
        # In a block-diagonal matrix, each part's `up` meets only the output of its own `down`.
        return F.linear(low_rank, torch.block_diag(*self.up))


def _add_adapter_output(linear: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    """A forward hook that adds the output of a linear layer's adapter to the layer's own."""
    return output + linear.lora(inputs[0])


def add_adapters(model: Model, flags: ModelConfig, config: LoraConfig) -> None:
    """Adds an adapter to each unlocked linear layer in the pretrained blocks, and freezes the pretrained weights."""
    require(model.origin != "scratch", "--lora.rank needs pretrained weights, which it leaves as they are.")
    is_as_published = not (flags.image_size or flags.context_length or flags.pretrained or flags.fit)
    base = model.published_as if is_as_published else None  # with None, a PEFT export brings a copy of the model
    model.lora_settings = {
        "rank": config.rank,
        "alpha": config.alpha or config.rank,
        "dropout": config.dropout,
        "base": base,
    }
    towers = model.towers()
    for side in ("image", "text"):
        is_pretrained = model.origin == "pretrained" or model.keeps_clip_image_tower or getattr(flags, f"{side}_tower")
        trainable = model.trained_parameters(side)
        to_freeze = [parameter for name, parameter in trainable.items() if not model.is_new_projection(name)]
        if not (is_pretrained and to_freeze):
            continue
        tower = getattr(towers, side)
        has_dsclip_blocks = isinstance(getattr(tower, "stack", None), BlockStack)
        adapted_count = _adapt_tower(model, side, has_dsclip_blocks)
        require(
            adapted_count,
            f"The {side} tower has no transformer block for LoRA to adapt. Add --model.lock_{side} true.",
        )
        for parameter in to_freeze:
            parameter.requires_grad = False


def _adapt_tower(model: Model, side: str, has_dsclip_blocks: bool) -> int:
    """Adds adapters inside one tower's blocks, and returns how many `nn.Linear` layers got one.

    `has_dsclip_blocks` says that dsclip's own code runs the blocks, in place of open_clip's forward pass.
    """
    adapted_count = 0
    for name, module in list(model.clip.named_modules()):
        if model.side_of(name) != side or not _NAME_IN_BLOCK.search(name):
            continue
        if hasattr(module, "qkv_bias_separate"):
            # Otherwise timm's EVA and BEiT use the qkv weight directly, and never call its module or its hook.
            module.qkv_bias_separate = True
        if isinstance(module, nn.Linear) and module.weight.requires_grad:
            module.lora = Adapter(module.weight, parts=3 if name.endswith(".qkv") else 1, settings=model.lora_settings)
            module.register_forward_hook(_add_adapter_output)
            adapted_count += 1
        elif has_dsclip_blocks and hasattr(module, "in_proj_weight") and module.in_proj_weight.requires_grad:
            # open_clip's attention has no module to hook for its fused weight, so only dsclip's `Block` applies this.
            module.in_proj_lora = Adapter(module.in_proj_weight, parts=3, settings=model.lora_settings)
    return adapted_count


def adapters_in(weights: Weights) -> Weights:
    """Returns the LoRA factors in a state dict."""
    return {name: tensor for name, tensor in weights.items() if _FACTOR_NAME.fullmatch(name)}


def factors_by_weight(adapters: Weights) -> dict[str, tuple[Tensor, Tensor]]:
    """Returns each adapter's (down, up) factors, by the name of the weight that it adapts."""
    prefixes = [name.removesuffix("lora.down") for name in adapters if name.endswith("lora.down")]
    return {f"{prefix}weight": (adapters[f"{prefix}lora.down"], adapters[f"{prefix}lora.up"]) for prefix in prefixes}


def merge_adapters(weights: Weights, settings: dict[str, Any], sign: int = 1) -> Weights:
    """Returns a state dict without adapters, in which each adapter's product is added to its weight.

    `settings` holds the "alpha" and the "rank". A `sign` of -1 subtracts the products, which undoes an earlier merge.
    """
    adapters = adapters_in(weights)
    merged_weights = {name: tensor for name, tensor in weights.items() if name not in adapters}
    for name, (down, up) in factors_by_weight(adapters).items():
        scale = sign * settings["alpha"] / settings["rank"]
        merged_weights[name] = merged_weights[name] + (up @ down).flatten(0, 1) * scale
    return merged_weights


class _MergedWeight(nn.Module):
    """A parametrization that adds an adapter's product to a weight whenever the weight is read."""

    def __init__(self, adapter: Adapter) -> None:
        super().__init__()
        self.adapter = adapter

    def forward(self, weight: Tensor) -> Tensor:
        return weight + (self.adapter.up @ self.adapter.down).flatten(0, 1) * self.adapter.scale


def merge_at_each_use(clip: nn.Module) -> None:
    """Makes open_clip's own forward pass apply the adapters, by merging them into the weights whenever those are read.

    The adapters' dropout is then not applied.
    """
    for module in list(clip.modules()):
        for prefix in ("", "in_proj_"):  # a linear layer's `weight`, and attention's fused `in_proj_weight`
            if adapter := getattr(module, f"{prefix}lora", None):
                module._forward_hooks.clear()  # `_add_adapter_output` would apply the adapter a second time
                parametrize.register_parametrization(module, f"{prefix}weight", _MergedWeight(adapter))
