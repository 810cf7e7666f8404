"""Cuts a rank's local batch into chunks for one tower, and brings each to the device."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Protocol

import torch
from torch import Tensor

from dsclip.objective.tiles import spans
from dsclip.utils.comm import Comm

if TYPE_CHECKING:  # `dsclip.cached_backward` comes without the loader and its imports
    from dsclip.data.batch import Pixels

# Below this many images, a GPU loses more time to smaller chunks than to recomputing activations.
SMALL_CHUNK = 32
# Flash attention's backward pass pads every caption to 128 positions, so on a GPU a chunk of very short
# captions would take more memory than its tokens say. There, a caption counts as at least this long.
MIN_CAPTION_TOKENS = 16
STAGED_CHUNKS = 3
"""The most chunks that wait in pinned memory."""


@dataclass(frozen=True)
class Chunking:
    """How a step spends memory. With the gradient cache, none of it changes the gradient."""

    image_chunk: int
    text_tokens: int
    kept_image_chunks: int = 1
    """Chunks whose graph is kept from the first pass, and so need no replay."""
    kept_text_chunks: int = 0
    image_checkpointing: float = 0.0
    """The fraction of the tower's blocks that are recomputed in the backward pass."""
    text_checkpointing: float = 0.0

    def kept_chunks(self, side: str) -> int:
        """How many of this tower's chunks keep their graph from the first pass. Hard negatives keep none."""
        return {"image": self.kept_image_chunks, "text": self.kept_text_chunks}.get(side, 0)

    def checkpointing(self, side: str) -> float:
        """The fraction of this tower's blocks that are recomputed in the backward pass."""
        return self.image_checkpointing if side == "image" else self.text_checkpointing

    def halved(self) -> "Chunking":
        """The same with chunks of half the size."""
        return replace(self, image_chunk=max(1, self.image_chunk // 2), text_tokens=max(1, self.text_tokens // 2))

    def leaner(self, may_shrink: bool) -> "Chunking | None":
        """The next chunking that takes less memory, at the least cost in time. None if there is none."""
        # One kept graph is free: it is the one that the first backward pass needs anyway.
        free_image = min(1, self.kept_image_chunks)
        free_text = min(1 - free_image, self.kept_text_chunks)
        in_order = [
            replace(self, kept_image_chunks=free_image, kept_text_chunks=free_text),
            self.halved() if may_shrink and self.image_chunk > SMALL_CHUNK else self,
            replace(self, image_checkpointing=1.0, text_checkpointing=1.0),
            self.halved() if may_shrink and self.image_chunk > 1 else self,
            replace(self, kept_image_chunks=0, kept_text_chunks=0),
        ]
        return next((chunking for chunking in in_order if chunking != self), None)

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
        """Each chunk's rows of the local batch."""

    def inputs(self, indices: Iterable[int], is_last_use: bool = False) -> Iterator[Tensor]:
        """These chunks on the device. One is valid until the next is asked for."""


class ReadyChunks:
    """Rows that are on the device already."""

    def __init__(self, values: Tensor, size: int) -> None:
        self._values, self.rows = values, spans(len(values), size)

    def inputs(self, indices: Iterable[int], is_last_use: bool = False) -> Iterator[Tensor]:
        return (self._values[self.rows[index]] for index in indices)


class PixelChunks:
    """Images that come from the host."""

    def __init__(self, pixels: "Pixels", size: int, device: torch.device) -> None:
        self._pixels, self._device = pixels, device
        self.rows = spans(len(pixels), size)

    def inputs(self, indices: Iterable[int], is_last_use: bool = False) -> Iterator[Tensor]:
        is_gpu = self._device.type == "cuda"
        chunks = self._pixels.chunks([self.rows[index] for index in indices], is_last_use, pinned=is_gpu)
        return _copied_ahead(chunks, self._device) if is_gpu else chunks


_copy_streams: dict[torch.device, torch.cuda.Stream] = {}


def _copied_ahead(chunks: Iterator[Tensor], device: torch.device) -> Iterator[Tensor]:
    """Copy each chunk on a stream of its own while the one before it computes. The first is the largest."""
    if device not in _copy_streams:
        _copy_streams[device] = torch.cuda.Stream(device)
    compute, copies = torch.cuda.current_stream(device), _copy_streams[device]
    slots: list[Tensor] = []
    copied: deque[torch.cuda.Event] = deque(maxlen=STAGED_CHUNKS - 1)
    arrived: Tensor | None = None
    try:
        for index, chunk in enumerate(chunks):
            if index < 2:
                slots.append(torch.empty(chunk.shape, dtype=chunk.dtype, device=device))
            # The host waits only when it is so far ahead that the GPU has work. That bounds the pinned memory.
            if len(copied) == copied.maxlen and not copied[0].query():
                copied[0].synchronize()
            slot = slots[index % 2][: len(chunk)]
            copies.wait_stream(compute)  # until the slot's last reader is done
            with torch.cuda.stream(copies):
                slot.copy_(chunk, non_blocking=True)
            copied.append(copies.record_event())
            if arrived is not None:
                yield arrived
            compute.wait_event(copied[-1])
            arrived = slot
        if arrived is not None:
            yield arrived
    finally:
        # If a step breaks off, a copy may still be writing to a slot that the allocator is about to hand out.
        compute.wait_stream(copies)


class TokenChunks:
    """Captions cut to the longest in their chunk."""

    def __init__(self, tokens: Tensor, rows: Sequence[Tensor | slice], widths: list[int]) -> None:
        self._tokens, self.rows, self._widths = tokens, rows, widths

    @classmethod
    def in_order(cls, tokens: Tensor, lengths: Tensor, size: int, comm: Comm) -> "TokenChunks":
        """Chunks of `size` captions, in the batch's order."""
        rows = spans(len(tokens), size)
        widths = [int(lengths[chunk].max()) for chunk in rows]
        return cls(tokens.to(comm.device), rows, widths)

    @classmethod
    def by_length(cls, tokens: Tensor, lengths: Tensor, budget: int, comm: Comm) -> "TokenChunks":
        """Longest first, in chunks of at most `budget` tokens, padding included."""
        lengths, order = lengths.sort(descending=True, stable=True)
        # ZeRO 2 and 3 need the same number of chunks on every rank.
        longest = comm.max(lengths)
        least_length = min(MIN_CAPTION_TOKENS, tokens.shape[1]) if comm.device.type == "cuda" else 1
        cuts, start = [], 0
        while start < len(longest):
            most_captions = max(1, budget // max(int(longest[start]), least_length))
            count = _worth_joining(longest[start : start + most_captions], budget)
            cuts.append(slice(start, start + count))
            start += count
        order = order.to(comm.device)
        rows = [order[cut] for cut in cuts]
        widths = [int(lengths[cut.start]) for cut in cuts]
        return cls(tokens.to(comm.device), rows, widths)

    def inputs(self, indices: Iterable[int], is_last_use: bool = False) -> Iterator[Tensor]:
        return (self._tokens[self.rows[index], : self._widths[index]].contiguous() for index in indices)


def _worth_joining(lengths: Tensor, budget: int) -> int:
    """How many of these captions, longest first, to put in one chunk.

    It ends early where a second chunk would save a quarter of the budget in padding.
    """
    captions_from_here = torch.arange(len(lengths), 0, -1)
    saved = (lengths[0] - lengths) * captions_from_here
    return int(saved.argmax()) if saved.max() > budget / 4 else len(lengths)
