"""Makes each tower's pass over a local batch, with no more work than its embeddings need."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from dsclip.data.batch import Batch, Negatives
from dsclip.step.chunks import PixelChunks, ReadyChunks
from dsclip.step.gradcache import TowerPass
from dsclip.storage.embeddings import EmbeddingStore
from dsclip.utils.comm import Comm

if TYPE_CHECKING:
    from dsclip.step.step import Step


@dataclass(frozen=True)
class Shortcuts:
    """The work that a run's steps can leave out."""

    stored: dict[str, EmbeddingStore] = field(default_factory=dict)
    """For a locked tower, its embeddings of all the data."""
    merges_captions: bool = False
    """Whether equal captions have equal embeddings, which dropout would prevent."""
    packs_captions: bool = False


def stored_embeddings(store: EmbeddingStore, side: str, batch: Batch, device: torch.device) -> Tensor:
    """What the store holds for the local batch's images or captions."""
    return torch.from_numpy(store.look_up(side, batch.sample_ids.numpy(), batch.caption_numbers.numpy())).to(device)


def stored_similarity(store: EmbeddingStore, batch: Batch, rows: Tensor | slice, device: torch.device) -> Tensor:
    """The cosine similarity of each of these pairs, by what the store holds."""
    samples, captions = batch.sample_ids[rows].numpy(), batch.caption_numbers[rows].numpy()
    images, texts = store.look_up("image", samples, captions), store.look_up("text", samples, captions)
    return torch.from_numpy(np.einsum("ij,ij->i", images, texts)).to(device)


def _distinct_captions(batch: Batch, comm: Comm) -> tuple[Tensor, Tensor | None]:
    """The tokens to encode, and each pair's row among them. None stands for the batch as it is."""
    distinct, copy_of = batch.caption_ids.unique(return_inverse=True)
    # ZeRO 2 and 3 need the same number of chunks on every rank. No pair takes a spare row, so it gets no gradient.
    count = int(comm.largest([len(distinct)])[0])
    if count == len(copy_of):
        return batch.tokens, None
    examples = copy_of.new_zeros(count).scatter_(0, copy_of, torch.arange(len(copy_of)))
    return batch.tokens[examples], copy_of.to(comm.device)


def tower_pass(step: "Step", side: str, batch: Batch) -> TowerPass:
    """Cut the local batch into this tower's chunks."""
    chunking, comm = step.chunking, step.comm
    if store := step.shortcuts.stored.get(side):
        embeddings = stored_embeddings(store, side, batch, comm.device)
        return TowerPass(lambda rows: rows, ReadyChunks(embeddings, chunking.image_chunk))

    if side == "image":
        # A chunk of small images takes the tokens, and so the memory, that a chunk of full ones does.
        factor = 1 if step.mode.pairs_chunks else step.towers.image.images_in_place_of_one(batch.pixels.size)
        chunks = PixelChunks(batch.pixels, factor * chunking.image_chunk, comm.device)
        return TowerPass(partial(step.engine.encode, side), chunks)
    merges = step.shortcuts.merges_captions and "text" in step.mode.cached_sides
    tokens, copy_of = _distinct_captions(batch, comm) if merges else (batch.tokens, None)
    return text_pass(step, tokens, copy_of)


def padded_negatives(batch: Batch, comm: Comm) -> Negatives | None:
    """The batch's hard negatives, as many as any rank has. None if no rank has any.

    The padding repeats the first pair's caption, and a caption of the batch never counts as a hard negative.
    """
    own = batch.negatives or Negatives(batch.tokens[:0], batch.caption_ids[:0], batch.caption_ids[:0])
    count = int(comm.largest([len(own.tokens)])[0])
    first = torch.zeros(count - len(own.tokens), dtype=torch.long)
    tokens, ids = torch.cat([own.tokens, batch.tokens[first]]), torch.cat([own.caption_ids, batch.caption_ids[first]])
    return Negatives(tokens, ids, torch.cat([own.owners, first])) if count else None


def text_pass(step: "Step", tokens: Tensor, copy_of: Tensor | None = None) -> TowerPass:
    """Cut captions or hard negatives into the text tower's chunks."""
    chunks = step.mode.text_chunks(tokens, step.towers.text.lengths(tokens), step.chunking, step.comm)
    chunks = replace(chunks, packs=step.shortcuts.packs_captions)
    return TowerPass(partial(step.engine.encode, "text"), chunks, copy_of=copy_of)
