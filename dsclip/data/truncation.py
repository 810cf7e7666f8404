"""Counts the texts that are too long for a model's context, and says so. Every command tokenizes through here."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dsclip.utils.console import notice
from dsclip.utils.logs import without_noise

_ADVICE = "recipes/long-captions.yaml fine-tunes a model to read more."
_MOST_CLOSING_TOKENS = 2
"""The special tokens that may follow a text: the end token, and a class token or a language's code."""


def token_counts(tokenizer: Any, texts: Sequence[str]) -> list[int]:
    """Returns how many tokens each text has before it is cut, with its start and end tokens."""
    with without_noise("transformers.tokenization_utils_base"):
        return [len(tokenizer.encode(text, add_special_tokens=True)) for text in texts]


def tokenize(tokenizer: Any, texts: Sequence[str]) -> tuple[np.ndarray, int]:
    """Returns the texts' tokens, padded or cut to the context, and the number of texts that were cut."""
    rows = tokenizer(["", *texts]).numpy()
    empty_row, tokens = rows[0], rows[1:]
    # Only a text that reaches the last few positions can have been cut, so no other is tokenized twice.
    last_few = slice(-1 - _MOST_CLOSING_TOKENS, None)
    reaches_end = (tokens[:, last_few] != empty_row[last_few]).any(axis=1)
    candidates = [texts[row] for row in np.flatnonzero(reaches_end).tolist()]
    if not candidates:
        return tokens, 0
    if hasattr(tokenizer, "encode"):
        return tokens, sum(count > tokens.shape[1] for count in token_counts(tokenizer, candidates))
    # A user's own tokenizer cuts by itself. A text counts as cut if one more word would leave its tokens unchanged.
    extended = tokenizer([f"{text} a" for text in candidates]).numpy()
    return tokens, int((extended == tokens[reaches_end]).all(axis=1).sum())


@dataclass(frozen=True)
class Truncation:
    """How many of some texts were cut. Its `str` is the message for the user."""

    cut: int
    total: int
    texts: str
    """What the texts are, in the plural, such as "validation captions"."""
    context_length: int

    def __str__(self) -> str:
        return (
            f"Cut the ends off {self.cut:,} of {self.total:,} {self.texts}, "
            f"since the context is {self.context_length:,} tokens. {_ADVICE}"
        )

    def notify(self) -> None:
        """Prints the message as a notice, if any text was cut. Commands and runs call this."""
        if self.cut:
            notice(str(self))
            notified_truncations.append(self)

    def warn(self) -> None:
        """Issues the message as a warning, if any text was cut. The Python entry points call this."""
        if self.cut:
            warnings.warn(str(self), stacklevel=3)  # the line of the program that called the function


notified_truncations: list[Truncation] = []
"""Those that have been printed. `dsclip.fit` repeats its run's as warnings."""
