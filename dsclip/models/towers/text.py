"""Text towers. Each says how much of a caption's padding can be cut without changing its embedding.

A head is a new projection on top of a frozen tower, and stored features are that tower's outputs, computed beforehand.
"""

from typing import Any

import torch
from open_clip import CLIP
from open_clip.hf_model import ClsLastHiddenStatePooler, ClsPooler, HFTextEncoder, MaxPooler, MeanPooler
from open_clip.transformer import ModernTextTransformer, TextTransformer
from torch import Tensor, nn

from dsclip.models.towers.blocks import BlockStack, has_plain_blocks
from dsclip.models.towers.packing import PADDED_LAYOUT, ChunkToPack, PackedLayout
from dsclip.models.towers.tower import ConstantBuffers, StoredFeatures, Tower


class TextTower(Tower):
    """A text encoder. It takes rows of token ids, padded at the end."""

    can_pack = False
    """Whether `forward` accepts a `ChunkToPack`, whose captions it lays end to end, without their padding."""

    def lengths(self, tokens: Tensor) -> Tensor:
        """Returns how many leading tokens of each caption affect its embedding. By default, all do."""
        return torch.full((len(tokens),), tokens.shape[1])

    def _share_modules(self, source: Any) -> None:
        """Takes the embeddings, the final norm and the projection of open_clip's text tower, without copying them."""
        self.token_embedding, self.positional_embedding = source.token_embedding, source.positional_embedding
        self.ln_final, self.text_projection = source.ln_final, source.text_projection

    def _project(self, pooled: Tensor) -> Tensor:
        """Applies the final norm and the projection, which open_clip keeps as a layer, as a matrix, or not at all."""
        pooled = self.ln_final(pooled)
        if isinstance(self.text_projection, nn.Module):
            return self.text_projection(pooled)
        return pooled if self.text_projection is None else pooled @ self.text_projection


def _end_positions(tokens: Tensor, pooling: str, end_token_id: int | None) -> Tensor:
    """Returns the position of each caption's end token. `pooling` is open_clip's `pool_type`.

    Under "argmax" that is the highest token of the row, and otherwise the first `end_token_id`.
    """
    # Token 0 is a real token as well as the padding, so only the end token tells a caption's length.
    if pooling == "argmax":
        return tokens.argmax(1)
    is_end = tokens == (end_token_id or 0)
    return is_end.int().argmax(1)  # argmax gives the first of equal values


class CausalText(TextTower):
    """A causal tower that is pooled at the end token, so that no later token affects the embedding."""

    def __init__(self, source: Any, pooling: str, end_token_id: int | None) -> None:
        """`source` is the open_clip module that holds the tower's layers, and `pooling` is its `pool_type`."""
        super().__init__()
        self._share_modules(source)
        self.pooling, self.end_token_id = pooling, end_token_id
        self.can_pack = has_plain_blocks(source.transformer)
        self.stack = BlockStack(source.transformer, is_causal=True) if self.can_pack else source.transformer
        """The blocks: dsclip's faster `BlockStack` where that computes the same, or else open_clip's transformer."""

    def lengths(self, tokens: Tensor) -> Tensor:
        return _end_positions(tokens, self.pooling, self.end_token_id) + 1

    def set_checkpointing(self, block_fraction: float) -> None:
        if isinstance(self.stack, BlockStack):
            self.stack.set_checkpointing(block_fraction)
        else:
            self.stack.set_grad_checkpointing(block_fraction > 0)

    def forward(self, chunk: Tensor | ChunkToPack) -> Tensor:
        """Returns each caption's projected output at its end token. A `ChunkToPack` is run without its padding."""
        tokens = chunk.tokens if isinstance(chunk, ChunkToPack) else chunk
        length = tokens.shape[1]
        end_positions = _end_positions(tokens, self.pooling, self.end_token_id)
        x = self.token_embedding(tokens) + self.positional_embedding[:length]
        if isinstance(self.stack, BlockStack):
            layout = PackedLayout(chunk, lengths=end_positions + 1) if isinstance(chunk, ChunkToPack) else PADDED_LAYOUT
            end_outputs = self.stack(layout.unpad(x), end_positions, layout)
        else:
            causal_mask = x.new_full((length, length), -torch.inf).triu(1)
            all_outputs = self.stack(x, attn_mask=causal_mask)
            end_outputs = PADDED_LAYOUT.at_positions(all_outputs, end_positions)
        return self._project(end_outputs[:, 0])  # they are rows x 1 x width, with only the end position left


class UnmaskedText(TextTower):
    """SigLIP's text tower. Every position attends to every other, padding included, and the last one is pooled."""

    def __init__(self, text: Any) -> None:
        super().__init__()
        self._share_modules(text)
        self.stack = BlockStack(text.transformer, is_causal=False)

    @staticmethod
    def supports(text: Any) -> bool:
        """Whether this class computes the same as open_clip's tower `text`."""
        is_plain = type(text) is TextTransformer and text.cls_emb is None and has_plain_blocks(text.transformer)
        return is_plain and text.attn_mask is None and not text.use_pad_mask and text.pool_type == "last"

    def set_checkpointing(self, block_fraction: float) -> None:
        self.stack.set_checkpointing(block_fraction)

    def forward(self, tokens: Tensor) -> Tensor:
        last_positions = tokens.new_full((len(tokens),), tokens.shape[1] - 1)
        x = self.token_embedding(tokens) + self.positional_embedding
        last_outputs = self.stack(x, last_positions)  # rows x 1 x width, with only the last position left
        return self._project(last_outputs[:, 0])


def _masked_padding_id(text: Any) -> int | None:
    """Returns the padding token's id if the tower masks padding everywhere, so that it can be cut. Otherwise None."""
    if isinstance(text, HFTextEncoder):
        ignores_padding = type(text.pooler) in (MeanPooler, MaxPooler, ClsPooler, ClsLastHiddenStatePooler)
        return text.config.pad_token_id if ignores_padding else None
    if type(text) is ModernTextTransformer:
        return text.pad_id
    masks_padding = type(text) is TextTransformer and text.use_pad_mask and text.cls_emb is None
    return text.pad_id if masks_padding and text.pool_type in ("first", "argmax", "eos") else None


class StockText(TextTower):
    """A text tower that is a separate module, run through open_clip's unmodified forward pass."""

    def __init__(self, text: Any) -> None:
        super().__init__()
        self.text = text
        self.masked_padding_id = _masked_padding_id(text)
        self._constant_buffers = ConstantBuffers(text)
        self._is_checkpointing = False

    def lengths(self, tokens: Tensor) -> Tensor:
        if self.masked_padding_id is None:
            return super().lengths(tokens)
        is_needed = tokens != self.masked_padding_id
        if getattr(self.text, "pool_type", "first") != "first":
            # The pooled position is needed even if it holds the padding token.
            end_positions = _end_positions(tokens, self.text.pool_type, self.text.eos_id)
            is_needed[torch.arange(len(tokens)), end_positions] = True
        trailing_padding = is_needed.flip(1).int().argmax(1)  # how far from the end the last needed token is
        return tokens.shape[1] - trailing_padding

    def set_checkpointing(self, block_fraction: float) -> None:
        """Checkpoints all blocks if the fraction is above 0, and otherwise none."""
        enable = block_fraction > 0
        if enable == self._is_checkpointing or self.trains_only_head:  # a frozen tower builds no graph
            return
        self._is_checkpointing = enable
        self.text.set_grad_checkpointing(enable)
        if isinstance(self.text, HFTextEncoder) and not enable:
            # transformers leaves this on, and layers that do not train would go on building a graph.
            self.text.transformer.disable_input_require_grads()

    def freeze_below_head(self, dropout: float) -> nn.Module:
        self.head_dropout = dropout
        return self.text.transformer

    def forward(self, inputs: Tensor | StoredFeatures) -> Tensor:
        """Returns the embeddings of tokens or, after `freeze_below_head`, of stored features."""
        if isinstance(inputs, StoredFeatures):
            return self._apply_head(self.text.proj, inputs.values)
        self._constant_buffers.cast(next(self.parameters()).dtype)
        if self.trains_only_head:
            padding_id = self.masked_padding_id
            mask = torch.ones_like(inputs) if padding_id is None else (inputs != padding_id).long()
            hidden_states = self.text.transformer(input_ids=inputs, attention_mask=mask)
            return self._apply_head(self.text.proj, self.text.pooler(hidden_states, mask))
        output = self.text(inputs)
        return output[0] if isinstance(output, tuple) else output  # a tuple is (pooled, tokens)


class StockInlineText(TextTower):
    """The text tower of open_clip's `CLIP` class, run through that class's own code.

    `CLIP` has no text module, and keeps the tower's parts as its own attributes. This class has the same attributes.
    """

    def __init__(self, clip: Any) -> None:
        super().__init__()
        self._share_modules(clip)
        self.transformer = clip.transformer
        self.text_pool_type, self.text_eos_id = clip.text_pool_type, clip.text_eos_id
        self.register_buffer("attn_mask", clip.attn_mask, persistent=False)

    def set_checkpointing(self, block_fraction: float) -> None:
        """Checkpoints all blocks if the fraction is above 0, and otherwise none."""
        self.transformer.set_grad_checkpointing(block_fraction > 0)

    def forward(self, tokens: Tensor) -> Tensor:
        return CLIP._encode_text(self, tokens)


def text_tower(clip: Any) -> TextTower:
    """Returns the fastest tower that computes this model's text embeddings."""
    end_token_poolings = ("argmax", "eos")
    if isinstance(clip, CLIP):
        if clip.attn_mask is not None and clip.text_pool_type in end_token_poolings:
            return CausalText(clip, clip.text_pool_type, clip.text_eos_id)
        return StockInlineText(clip)
    text = clip.text
    is_causal = type(text) is TextTransformer and text.attn_mask is not None and text.pool_type in end_token_poolings
    if is_causal and text.cls_emb is None and not text.use_pad_mask:
        return CausalText(text, text.pool_type, text.eos_id)
    return UnmaskedText(text) if UnmaskedText.supports(text) else StockText(text)
