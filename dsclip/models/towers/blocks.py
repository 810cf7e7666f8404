"""open_clip's transformer blocks, run with less arithmetic on the same parameters.

A row is one image or caption. Its pooled position is the token whose output becomes the embedding.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from open_clip.transformer import ResidualAttentionBlock
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from dsclip.models.towers.packing import PADDED_LAYOUT, PaddedLayout


class Block(nn.Module):
    """One of open_clip's residual attention blocks, on the same parameters.

    It is a module and not a function, so that ZeRO 3 gathers its parameters when it is called.
    """

    def __init__(self, block: Any, is_causal: bool) -> None:
        super().__init__()
        self.is_causal, self.head_count = is_causal, block.attn.num_heads
        self.ln_1, self.ls_1, self.ln_2, self.ls_2 = block.ln_1, block.ls_1, block.ln_2, block.ls_2
        self.qkv_weight, self.qkv_bias = block.attn.in_proj_weight, block.attn.in_proj_bias
        self.qkv_adapter = getattr(block.attn, "in_proj_lora", None)
        """The LoRA adapter of the fused weight of queries, keys and values, or None."""
        self.has_dropout = bool(self.qkv_adapter and self.qkv_adapter.dropout)
        self.out_proj, self.mlp = block.attn.out_proj, block.mlp

    def forward(
        self, x: Tensor, pooled_positions: Tensor | None = None, layout: PaddedLayout = PADDED_LAYOUT
    ) -> Tensor:
        """Returns the block's output, in the same layout as `x`.

        With `pooled_positions`, it computes only that position of each row, and returns rows x 1 x width.
        """
        normed = self.ln_1(x)
        lora_qkv = self.qkv_adapter(normed) if self.qkv_adapter else None
        if pooled_positions is None:
            attended = self._attend(normed, lora_qkv, layout)
        else:
            attended = self._attend_at(pooled_positions, normed, lora_qkv, layout)
            x = layout.at_positions(x, pooled_positions)
        x = x + self.ls_1(self.out_proj(attended))
        return x + self.ls_2(self.mlp(self.ln_2(x)))

    def _attend(self, normed: Tensor, lora_qkv: Tensor | None, layout: PaddedLayout) -> Tensor:
        """Returns self-attention at every position. `lora_qkv` is an adapter's addition to queries, keys and values."""
        qkv = F.linear(normed, self.qkv_weight, self.qkv_bias)
        q, k, v = self._split_heads(layout.pad(qkv if lora_qkv is None else qkv + lora_qkv), projection_count=3)
        return layout.unpad(_join_heads(F.scaled_dot_product_attention(q, k, v, is_causal=self.is_causal)))

    def _attend_at(self, positions: Tensor, normed: Tensor, lora_qkv: Tensor | None, layout: PaddedLayout) -> Tensor:
        """Returns self-attention at one position of each row. The other positions supply only keys and values."""
        width = normed.shape[-1]
        q_weight, kv_weight = self.qkv_weight.split([width, 2 * width])
        q_bias, kv_bias = self.qkv_bias.split([width, 2 * width])
        q = F.linear(layout.at_positions(normed, positions), q_weight, q_bias)
        kv = F.linear(normed, kv_weight, kv_bias)
        if lora_qkv is not None:
            q = q + layout.at_positions(lora_qkv[..., :width], positions)
            kv = kv + lora_qkv[..., width:]
        (q,) = self._split_heads(q, projection_count=1)
        k, v = self._split_heads(layout.pad(kv), projection_count=2)
        key_positions = torch.arange(k.shape[2], device=normed.device)
        causal_mask = key_positions <= positions.view(-1, 1, 1, 1)  # rows x 1 head x 1 query x keys
        return _join_heads(F.scaled_dot_product_attention(q, k, v, attn_mask=causal_mask if self.is_causal else None))

    def _split_heads(self, projected: Tensor, projection_count: int) -> list[Tensor]:
        """Returns each of the projections that are fused in `projected`, as rows x heads x length x head width."""
        by_head = projected.unflatten(2, (projection_count, self.head_count, -1))
        return [part.transpose(1, 2) for part in by_head.unbind(2)]


def _join_heads(by_head: Tensor) -> Tensor:
    """Converts rows x heads x length x head width to rows x length x width."""
    return by_head.transpose(1, 2).flatten(2)


def has_plain_blocks(transformer: Any) -> bool:
    """Whether `Block` computes what this transformer's own blocks do."""
    return all(type(block) is ResidualAttentionBlock for block in transformer.resblocks)


class BlockStack(nn.Module):
    """A transformer's blocks. The last one computes only the position that is pooled."""

    def __init__(self, transformer: Any, is_causal: bool) -> None:
        super().__init__()
        self.blocks: Any = nn.ModuleList(Block(block, is_causal) for block in transformer.resblocks)
        self.checkpointed_count = 0

    def set_checkpointing(self, block_fraction: float) -> None:
        """Sets the fraction of the blocks, rounded up, whose activations are recomputed in the backward pass."""
        # It is the first blocks that are checkpointed, since they are recomputed after the later ones have freed their
        # activations.
        rounding_allowance = 1e-9  # so that a product just above a whole number does not count one block more
        self.checkpointed_count = math.ceil(block_fraction * len(self.blocks) - rounding_allowance)

    def forward(self, x: Tensor, pooled_positions: Tensor | None, layout: PaddedLayout = PADDED_LAYOUT) -> Tensor:
        """Runs the blocks. With `pooled_positions`, returns only that position of each row, as rows x 1 x width."""
        for index, block in enumerate(self.blocks):
            is_last = index == len(self.blocks) - 1
            positions = pooled_positions if is_last else None
            if index < self.checkpointed_count and torch.is_grad_enabled():
                x = checkpoint(block, x, positions, layout, use_reentrant=False, preserve_rng_state=block.has_dropout)
            else:
                x = block(x, positions, layout)
        return x
