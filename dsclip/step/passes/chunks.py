"""Cuts a rank's local batch into chunks for one tower, and brings each to the device.

Chunks of captions may be packed: the tower then drops their padding. Wrapping a chunk in `ChunkToPack` asks for that.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Protocol

import torch
from torch import Tensor

from dsclip.dist.comm import Comm
from dsclip.models.towers.packing import ChunkToPack
from dsclip.models.towers.tower import StoredFeatures
from dsclip.objective.tiles import spans
from dsclip.step.passes.staging import prefetch_to_gpu

if TYPE_CHECKING:  # `dsclip.cached_backward` comes without the loader and its imports
    from dsclip.data.load.batch import Pixels

# Below this many images, a GPU loses more time to smaller chunks than to recomputing activations.
SMALL_CHUNK = 32
# Flash attention's backward pass pads every caption to 128 positions, so on a GPU a chunk of very short
# captions would take more memory than its tokens say. There, a caption counts as at least this long.
MIN_CAPTION_TOKENS = 16
# That pass may also index the padded buffer with 32 bits. This many captions stay below 2**31 up to a width of 4,095.
MAX_CAPTIONS = 4096
MAX_PACKED_FILL = 0.8
"""A chunk is packed only if real tokens fill at most this fraction of it.

With less padding, packing gains too little to pay for the copies around attention, and might take more memory.
"""


@dataclass(frozen=True)
class Chunking:
    """The chunk sizes and the other settings that trade memory for time.

    With the gradient cache, none of them changes the gradient.
    """

    image_chunk: int
    """The images in one chunk."""
    text_tokens: int
    """The tokens in one chunk of captions, padding included."""
    kept_image_chunks: int = 1
    """How many chunks keep their graph from the first pass, and so need no replay."""
    kept_text_chunks: int = 0
    image_checkpointing: float = 0.0
    """The fraction of the tower's blocks that are recomputed in the backward pass."""
    text_checkpointing: float = 0.0

    def kept_chunks(self, side: str) -> int:
        """Returns how many of this tower's chunks keep their graph from the first pass."""
        return self.kept_image_chunks if side == "image" else self.kept_text_chunks

    def checkpointing(self, side: str) -> float:
        """Returns the fraction of this tower's blocks that are recomputed in the backward pass."""
        return self.image_checkpointing if side == "image" else self.text_checkpointing

    def halved(self) -> "Chunking":
        """Returns a copy with chunks of half the size."""
        return replace(self, image_chunk=max(1, self.image_chunk // 2), text_tokens=max(1, self.text_tokens // 2))

    def leaner(self, may_shrink: bool) -> "Chunking | None":
        """Returns the next chunking that takes less memory, at the least cost in time, or None if there is none.

        Without `may_shrink`, the chunks keep their size.
        """
        # One kept graph is free: it is the one that the first backward pass needs anyway.
        free_image_graphs = min(1, self.kept_image_chunks)
        free_text_graphs = min(1 - free_image_graphs, self.kept_text_chunks)
        cheapest_first = [
            replace(self, kept_image_chunks=free_image_graphs, kept_text_chunks=free_text_graphs),
            self.halved() if may_shrink and self.image_chunk > SMALL_CHUNK else self,
            replace(self, image_checkpointing=1.0, text_checkpointing=1.0),
            self.halved() if may_shrink and self.image_chunk > 1 else self,
            replace(self, kept_image_chunks=0, kept_text_chunks=0),
        ]
        return next((chunking for chunking in cheapest_first if chunking != self), None)

    def describe(self) -> str:
        """Returns a short description, for the plan and for notices."""
        return (
            f"chunks of {self.image_chunk:,} images and {self.text_tokens:,} tokens, keeping "
            f"{self.kept_image_chunks} and {self.kept_text_chunks} graphs, "
            f"{self.image_checkpointing:.0%} of blocks checkpointed"
        )


class Chunks(Protocol):
    """One tower's inputs for a local batch, cut into chunks."""

    @property
    def rows_by_chunk(self) -> Sequence[Tensor | slice]:
        """For each chunk, the slice or the indices of its rows in the local batch."""

    def inputs(
        self, indices: Iterable[int], is_last_use: bool = False
    ) -> Iterator[Tensor | ChunkToPack | StoredFeatures]:
        """Yields these chunks on the device. Each is valid only until the next is asked for.

        `is_last_use` says that they will not be needed again, so that their room on the host can be reused.
        """


class ReadyChunks:
    """Chunks of a tensor that is on the device already."""

    def __init__(self, values: Tensor, chunk_size: int) -> None:
        self._values = values
        self.rows_by_chunk = spans(len(values), chunk_size)

    def inputs(self, indices: Iterable[int], is_last_use: bool = False) -> Iterator[Tensor]:
        return (self._values[self.rows_by_chunk[index]] for index in indices)


class StoredFeatureChunks:
    """Chunks of a frozen tower's stored outputs, for its head. They are on the device already."""

    def __init__(self, features: Tensor, chunk_size: int) -> None:
        self._features = features
        self.rows_by_chunk = spans(len(features), chunk_size)

    def inputs(self, indices: Iterable[int], is_last_use: bool = False) -> Iterator[StoredFeatures]:
        return (StoredFeatures(self._features[self.rows_by_chunk[index]]) for index in indices)


class PixelChunks:
    """Chunks of images that are on the host, and are copied to the device one by one."""

    def __init__(self, pixels: "Pixels", chunk_size: int, device: torch.device) -> None:
        self._pixels, self._device = pixels, device
        self.rows_by_chunk = spans(len(pixels), chunk_size)

    def inputs(self, indices: Iterable[int], is_last_use: bool = False) -> Iterator[Tensor]:
        """Yields these chunks on the device. With `is_last_use`, the loader may then reuse their room on the host."""
        is_gpu = self._device.type == "cuda"
        chunks = self._pixels.chunks([self.rows_by_chunk[index] for index in indices], is_last_use, pinned=is_gpu)
        return prefetch_to_gpu(chunks, self._device) if is_gpu else chunks


@dataclass(frozen=True)
class TokenChunks:
    """Chunks of captions. Each chunk is padded only to the length of its longest caption."""

    tokens: Tensor
    rows_by_chunk: Sequence[Tensor | slice]
    lengths: Sequence[Tensor]
    """For each chunk, the lengths of its captions, on the host."""
    can_pack: bool = False
    """Whether the tower can pack a chunk."""

    @classmethod
    def in_order(cls, tokens: Tensor, lengths: Tensor, chunk_size: int, comm: Comm) -> "TokenChunks":
        """Cuts the captions into chunks of `chunk_size`, in the batch's order."""
        return cls(tokens.to(comm.device), spans(len(tokens), chunk_size), lengths.split(chunk_size))

    @classmethod
    def by_length(
        cls, tokens: Tensor, lengths: Tensor, budget: int, comm: Comm, chunk_cost: float = math.inf
    ) -> "TokenChunks":
        """Sorts the captions, longest first, and cuts them into chunks of at most `budget` tokens, padding included.

        A chunk ends early where that saves more padding than `chunk_cost` tokens, or than a quarter of the budget.
        """
        min_saving = min(chunk_cost, budget / 4)
        lengths, order = lengths.sort(descending=True, stable=True)
        # ZeRO 2 and 3 need the same number of chunks on every rank, so all cut by the ranks' elementwise maximum.
        longest_lengths = comm.max(lengths)
        chunk_slices, start = [], 0
        while start < len(longest_lengths):
            max_count = captions_per_chunk(budget, int(longest_lengths[start]), tokens.shape[1], comm.device)
            count = _chunk_size_to_save_padding(longest_lengths[start : start + max_count], min_saving)
            chunk_slices.append(slice(start, start + count))
            start += count
        order = order.to(comm.device)
        chunk_rows = [order[chunk_slice] for chunk_slice in chunk_slices]
        return cls(tokens.to(comm.device), chunk_rows, [lengths[chunk_slice] for chunk_slice in chunk_slices])

    def inputs(self, indices: Iterable[int], is_last_use: bool = False) -> Iterator[Tensor | ChunkToPack]:
        for index in indices:
            width, real_token_count = int(self.lengths[index].max()), int(self.lengths[index].sum())
            tokens = self.tokens[self.rows_by_chunk[index], :width].contiguous()
            should_pack = self.can_pack and real_token_count <= MAX_PACKED_FILL * tokens.numel()
            yield ChunkToPack(tokens, real_token_count) if should_pack else tokens


def captions_per_chunk(budget: int, length: int, context_length: int, device: torch.device) -> int:
    """Returns how many captions of this length fit into a chunk of `budget` tokens."""
    if device.type != "cuda":
        return max(1, budget // length)
    counted_length = max(length, min(MIN_CAPTION_TOKENS, context_length))
    return max(1, min(budget // counted_length, MAX_CAPTIONS))


def _chunk_size_to_save_padding(lengths: Tensor, min_saving: float) -> int:
    """Returns how many of these captions, which are sorted longest first, to put into one chunk.

    That is all of them, unless starting a second chunk would save over `min_saving` tokens of padding.
    """
    captions_from_here = torch.arange(len(lengths), 0, -1)
    # A chunk that starts at caption i is narrower by the difference in length, for each caption from i on.
    padding_saved = (lengths[0] - lengths) * captions_from_here
    return int(padding_saved.argmax()) if padding_saved.max() > min_saving else len(lengths)
