"""Captions of mixed lengths, laid end to end. Only attention needs them padded to one length."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Ragged:
    """A chunk of padded captions that is worth packing."""

    tokens: Tensor
    count: int
    """Of the tokens that are no padding. The host knows it, and to count on a GPU would make the host wait."""

    @property
    def device(self) -> torch.device:
        return self.tokens.device

    def __len__(self) -> int:
        return len(self.tokens)


class Padded:
    """Activations as rows x length x width."""

    def pad(self, x: Tensor) -> Tensor:
        """As rows x length x width."""
        return x

    def unpad(self, x: Tensor) -> Tensor:
        """The other way."""
        return x

    def pick(self, x: Tensor, positions: Tensor) -> Tensor:
        """One position of each row, as a sequence of length 1."""
        return x[torch.arange(len(x), device=x.device), positions].unsqueeze(1)


class Packed(Padded):
    """Activations as tokens x width. It is exact only under a causal mask, where no token sees the padding."""

    def __init__(self, chunk: Ragged, lengths: Tensor) -> None:
        is_padding = torch.arange(chunk.tokens.shape[1], device=chunk.device) >= lengths[:, None]
        self._tokens = chunk.tokens
        self._places = is_padding.flatten().byte().argsort(stable=True)[: chunk.count]
        self._starts = lengths.cumsum(0) - lengths

    def pad(self, x: Tensor) -> Tensor:
        padded = x.new_zeros(self._tokens.numel(), x.shape[1])
        padded[self._places] = x
        return padded.unflatten(0, self._tokens.shape)

    def unpad(self, x: Tensor) -> Tensor:
        return x.flatten(0, 1).index_select(0, self._places)

    def pick(self, x: Tensor, positions: Tensor) -> Tensor:
        return x.index_select(0, self._starts + positions).unsqueeze(1)


PADDED = Padded()
