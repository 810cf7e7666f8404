"""Refuses a tokenizer whose tokens the text tower has no embeddings for."""

from typing import Any

import torch
from open_clip.tokenizer import HFTokenizer
from torch import Tensor

from dsclip.errors import UserError, require
from dsclip.models.model import Model


class _CheckedTokenizer(HFTokenizer):
    """A tokenizer that raises UserError when a caption has a special token that the model has no embedding for.

    Published models do have such tokens, for example T5's <extra_id_0>.
    """

    embedding_count: int
    """The number of tokens that the model has embeddings for."""

    def __call__(self, *arguments: Any, **options: Any) -> Tensor:
        tokens = super().__call__(*arguments, **options)
        if tokens.numel() and (highest_id := int(tokens.max())) >= self.embedding_count:
            word = self.tokenizer.convert_ids_to_tokens(highest_id)
            raise UserError(f"A caption has the special token {word}, for which the model has no embedding. Remove it.")
        return tokens


def require_tokens_in_table(model: Model) -> None:
    """Raises UserError if ordinary text can give a token beyond the model's embedding table.

    If only special tokens lie beyond it, the tokenizer becomes a `_CheckedTokenizer`, which refuses them as they occur.
    """
    text_tower = getattr(model.clip, "text", model.clip)  # open_clip's `CLIP` class holds the text layers itself
    embedding_count, tokenizer = text_tower.vocab_size, model.tokenizer
    if not embedding_count:
        return
    with torch.device("cpu"):
        # This includes the special tokens that every caption gets.
        highest_id = int(tokenizer(["a photo of a zebra"]).max())
    ids_beyond_table: set[int] = set()
    if isinstance(tokenizer, HFTokenizer) and len(tokenizer.tokenizer) > embedding_count:
        ids_beyond_table = set(range(embedding_count, len(tokenizer.tokenizer)))
        added_tokens = tokenizer.tokenizer.added_tokens_decoder
        special_ids = {token_id for token_id, token in added_tokens.items() if token.special}
        special_ids |= set(tokenizer.tokenizer.all_special_ids)
        highest_id = max([highest_id, *(ids_beyond_table - special_ids)])
    require(
        highest_id < embedding_count,
        f"The tokenizer of {model.name} gives the token {highest_id:,}, "
        f"and text_cfg.vocab_size is only {embedding_count:,}.\n"
        "Give the model the tokenizer that it was trained with, or enlarge its table of tokens.",
    )
    if ids_beyond_table:
        tokenizer.__class__, tokenizer.embedding_count = _CheckedTokenizer, embedding_count
