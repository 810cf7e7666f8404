"""Cuts a rank's share of the batch into chunks for one tower, and brings each to the device."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from dsclip.objective.tiles import spans
from dsclip.utils.comm import Comm


@dataclass(frozen=True)
class Chunking:
    """How a step spends memory. With the gradient cache, none of it changes the gradient."""

    image_chunk: int
    text_tokens: int
    kept_image_chunks: int = 1
    """Chunks whose graph is kept from the first pass, and so need no replay."""
    kept_text_chunks: int = 0
    image_checkpointing: float = 0.0
    """Share of the tower's blocks that are recomputed in the backward pass."""
    text_checkpointing: float = 0.0

    def kept_chunks(self, side: str) -> int:
        """How many of this tower's chunks keep their graph from the first pass."""
        return self.kept_image_chunks if side == "image" else self.kept_text_chunks

    def describe(self) -> str:
        """In a few words, for the plan and for notices."""
        return (
            f"chunks of {self.image_chunk:,} images and {self.text_tokens:,} tokens, keeping "
            f"{self.kept_image_chunks} and {self.kept_text_chunks} graphs, "
            f"{self.image_checkpointing:.0%} of blocks checkpointed"
        )


class Chunks(Protocol):
    @property
    def rows(self) -> Sequence[Tensor | slice]:
        """Each chunk's rows of the share."""

    def inputs(self, indices: Iterable[int]) -> Iterator[Tensor]:
        """These chunks on the device. One is valid until the next is asked for."""


class PixelChunks:
    def __init__(self, pixels: Tensor, size: int, device: torch.device) -> None:
        self._pixels, self._device = pixels, device
        self.rows = spans(len(pixels), size)

    def inputs(self, indices: Iterable[int]) -> Iterator[Tensor]:
        chunks = [self._pixels[self.rows[index]] for index in indices]
        return _copied_ahead(chunks, self._device) if self._device.type == "cuda" else iter(chunks)


_copy_streams: dict[torch.device, torch.cuda.Stream] = {}


def _copied_ahead(chunks: list[Tensor], device: torch.device) -> Iterator[Tensor]:
    """Copy each chunk on a stream of its own while the one before it computes. The host never waits."""
    if not chunks:
        return
    if device not in _copy_streams:
        _copy_streams[device] = torch.cuda.Stream(device)
    compute, copies = torch.cuda.current_stream(device), _copy_streams[device]
    slots = [torch.empty_like(max(chunks, key=len), device=device) for _ in chunks[:2]]

    def start_copy(index: int) -> tuple[Tensor, torch.cuda.Event]:
        copies.wait_stream(compute)  # until the slot's last reader is done
        with torch.cuda.stream(copies):
            slot = slots[index % 2][: len(chunks[index])].copy_(chunks[index], non_blocking=True)
        return slot, copies.record_event()

    upcoming = start_copy(0)
    for index in range(len(chunks)):
        slot, copied = upcoming
        if index + 1 < len(chunks):
            upcoming = start_copy(index + 1)
        compute.wait_event(copied)
        yield slot


class TokenChunks:
    """Captions cut to the longest in their chunk."""

    def __init__(self, tokens: Tensor, rows: Sequence[Tensor | slice], widths: list[int]) -> None:
        self._tokens, self.rows, self._widths = tokens, rows, widths

    @classmethod
    def in_order(cls, tokens: Tensor, lengths: Tensor, size: int, comm: Comm) -> "TokenChunks":
        rows = spans(len(tokens), size)
        return cls(tokens.to(comm.device), rows, [int(lengths[chunk].max()) for chunk in rows])

    @classmethod
    def by_length(cls, tokens: Tensor, lengths: Tensor, budget: int, comm: Comm) -> "TokenChunks":
        """Longest first, in chunks of at most `budget` tokens, padding included."""
        lengths, order = lengths.sort(descending=True, stable=True)
        # ZeRO 2 and 3 need the same number of chunks on every rank.
        longest = comm.max(lengths)
        cuts, start = [], 0
        while start < len(longest):
            fitting = longest[start : start + max(1, budget // int(longest[start]))]
            cuts.append(slice(start, start + _worth_joining(fitting, budget)))
            start = cuts[-1].stop
        order = order.to(comm.device)
        return cls(tokens.to(comm.device), [order[cut] for cut in cuts], [int(lengths[c.start]) for c in cuts])

    def inputs(self, indices: Iterable[int]) -> Iterator[Tensor]:
        return (self._tokens[self.rows[index], : self._widths[index]].contiguous() for index in indices)


def _worth_joining(lengths: Tensor, budget: int) -> int:
    """How many of these captions, longest first, to put in one chunk.

    It ends early where a second chunk would save a quarter of the budget in padding.
    """
    saved = (lengths[0] - lengths) * torch.arange(len(lengths), 0, -1)
    return int(saved.argmax()) if saved.max() > budget / 4 else len(lengths)
