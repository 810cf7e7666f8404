"""Packs captions of mixed lengths end to end, without their padding. Only attention needs them padded.

A chunk is the captions that go through the text tower at once. A layout says how its activations are arranged.
"""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class ChunkToPack:
    """A chunk of padded captions with so much padding that the tower is to pack them."""

    tokens: Tensor
    """The token ids, rows x length, still with their padding."""
    token_count: int
    """The number of tokens other than padding. It is counted on the host, which would otherwise wait for the GPU."""

    @property
    def device(self) -> torch.device:
        return self.tokens.device

    def __len__(self) -> int:
        return len(self.tokens)


class PaddedLayout:
    """The plain layout of activations: rows x length x width."""

    def pad(self, x: Tensor) -> Tensor:
        """Converts activations from this layout to rows x length x width."""
        return x

    def unpad(self, x: Tensor) -> Tensor:
        """Converts activations from rows x length x width to this layout."""
        return x

    def at_positions(self, x: Tensor, positions: Tensor) -> Tensor:
        """Returns the activation at one position of each row, as rows x 1 x width."""
        return x[torch.arange(len(x), device=x.device), positions].unsqueeze(1)


class PackedLayout(PaddedLayout):
    """Activations as tokens x width, without the padding.

    It is exact only under a causal mask, where no token attends to the padding.
    """

    def __init__(self, chunk: ChunkToPack, lengths: Tensor) -> None:
        """`lengths` holds each caption's number of tokens, without its padding."""
        is_padding = torch.arange(chunk.tokens.shape[1], device=chunk.device) >= lengths[:, None]
        self._padded_tokens = chunk.tokens
        # A stable sort puts the real tokens first and in order. Unlike nonzero(), it does not make the host wait.
        real_tokens_first = is_padding.flatten().byte().argsort(stable=True)
        self._token_indices = real_tokens_first[: chunk.token_count]
        """For each packed token, its index in the flattened rows x length."""
        self._row_starts = lengths.cumsum(0) - lengths
        """For each caption, the index of its first token among the packed tokens."""

    def pad(self, x: Tensor) -> Tensor:
        padded = x.new_zeros(self._padded_tokens.numel(), x.shape[1])
        padded[self._token_indices] = x
        return padded.unflatten(0, self._padded_tokens.shape)

    def unpad(self, x: Tensor) -> Tensor:
        return x.flatten(0, 1).index_select(0, self._token_indices)

    def at_positions(self, x: Tensor, positions: Tensor) -> Tensor:
        return x.index_select(0, self._row_starts + positions).unsqueeze(1)


PADDED_LAYOUT = PaddedLayout()
