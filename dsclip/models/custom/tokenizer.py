"""Gives a user's tokenizer the interface of open_clip's tokenizers."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from dsclip.errors import require

_ADVICE = (
    "With transformers, return "
    'tokenizer(captions, padding="max_length", truncation=True, max_length=L, return_tensors="pt").input_ids'
)


class CustomTokenizer:
    """Wraps a user's tokenizer function. It checks each result, so that a batch never has rows of two lengths."""

    def __init__(self, tokenize: Callable[[list[str]], Tensor]) -> None:
        self._tokenize = tokenize
        self.context_length = self._checked_tokens(["a"]).shape[1]

    def _checked_tokens(self, captions: list[str]) -> Tensor:
        """Calls the user's function, and raises UserError unless that returns a row of integers for each caption."""
        tokens = self._tokenize(captions)
        tokens = torch.from_numpy(tokens) if isinstance(tokens, np.ndarray) else tokens
        is_matrix = isinstance(tokens, Tensor) and tokens.ndim == 2 and len(tokens) == len(captions)
        actual_type = type(tokens).__name__
        if isinstance(tokens, Tensor):
            actual_type = f"{tokens.dtype} of shape {list(tokens.shape)}"
        require(
            is_matrix and not tokens.is_floating_point(),
            f"The tokenizer must return a tensor of integers, captions x tokens, and not {actual_type}.\n{_ADVICE}",
        )
        return tokens.cpu().long()

    def __call__(self, captions: Sequence[str]) -> Tensor:
        """Returns the tokens, captions x context length."""
        if not captions:
            return torch.empty(0, self.context_length, dtype=torch.long)
        tokens = self._checked_tokens(list(captions))
        require(
            tokens.shape[1] == self.context_length,
            f"The tokenizer must pad and cut every caption to one length, and gave {self.context_length} tokens "
            f"and {tokens.shape[1]}.\n{_ADVICE}",
        )
        return tokens
