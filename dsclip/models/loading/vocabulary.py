"""Refuses a tokenizer whose tokens the text tower has no embeddings for."""

from typing import Any

import torch
from open_clip.tokenizer import HFTokenizer
from torch import Tensor

from dsclip.errors import UserError, require
from dsclip.models.model import Model


class _CheckedTokenizer(HFTokenizer):
    """For a tokenizer with special tokens beyond the table. Published models have them, as T5's <extra_id_0>."""

    rows: int

    def __call__(self, *arguments: Any, **options: Any) -> Tensor:
        tokens = super().__call__(*arguments, **options)
        if tokens.numel() and (highest := int(tokens.max())) >= self.rows:
            word = self.tokenizer.convert_ids_to_tokens(highest)
            raise UserError(f"A caption has the special token {word}, for which the model has no embedding. Remove it.")
        return tokens


def require_fit(model: Model) -> None:
    """Refuse the model if ordinary text can give a token beyond its table. A special token is refused when it comes."""
    rows, tokenizer = getattr(model.clip, "text", model.clip).vocab_size, model.tokenizer
    if not rows:
        return
    with torch.device("cpu"):
        highest = int(tokenizer(["a photo of a zebra"]).max())  # with the special tokens that every caption gets
    beyond: set[int] = set()
    if isinstance(tokenizer, HFTokenizer) and len(tokenizer.tokenizer) > rows:
        beyond = set(range(rows, len(tokenizer.tokenizer)))
        special = {number for number, token in tokenizer.tokenizer.added_tokens_decoder.items() if token.special}
        highest = max([highest, *(beyond - special - set(tokenizer.tokenizer.all_special_ids))])
    require(
        highest < rows,
        f"The tokenizer of {model.name} gives the token {highest:,}, and text_cfg.vocab_size is only {rows:,}.\n"
        "Give the model the tokenizer that it was trained with, or enlarge its table of tokens.",
    )
    if beyond:
        tokenizer.__class__, tokenizer.rows = _CheckedTokenizer, rows
