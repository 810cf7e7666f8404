"""Cuts a local batch into chunks for each tower, leaving out the work that its embeddings do not need.

The result for one tower is a `TowerPass`: its inputs in chunks, with the function that encodes them.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from dsclip.data.load.batch import Batch, Negatives
from dsclip.dist.comm import Comm
from dsclip.engine.zero.runtime import Engine
from dsclip.models.towers.pair import SIDES, Towers
from dsclip.objective.groups import positive_groups
from dsclip.step.out_of_memory import sync_after_forward
from dsclip.step.passes.chunks import Chunking, PixelChunks, ReadyChunks, StoredFeatureChunks
from dsclip.step.passes.gradcache import TowerPass
from dsclip.step.passes.work import NEGATIVES, StepWork
from dsclip.step.workload import Workload
from dsclip.storage.embedding_store import StoredRows
from dsclip.utils.seeds import derive_seed

OnChunk = Callable[[str, int], None]
"""A callback that gets a tower's side, and the number of rows that have just gone through that tower."""


@dataclass(frozen=True)
class Cutter:
    """Turns each batch into the towers' passes over it."""

    workload: Workload
    engine: Engine
    towers: Towers
    comm: Comm
    seed: int
    stores: dict[str, StoredRows]
    """The precomputed embeddings of the locked towers, by side."""
    merges_captions: bool
    """Whether equal captions are encoded only once. That is exact unless the text tower has dropout."""
    packs_captions: bool
    """Whether a chunk with much padding goes through the text tower without it."""

    def cut(
        self, batch: Batch, step_number: int, chunking: Chunking, on_chunk: OnChunk = lambda side, rows: None
    ) -> StepWork:
        """Returns the passes of this step, cut into chunks but not yet run. Every rank must call it."""
        class_or_caption_ids = batch.class_or_caption_ids if self.workload.equal_captions else batch.label_ids
        groups = positive_groups([batch.image_ids, class_or_caption_ids], self.comm)
        work = StepWork(step_number, batch, passes={}, groups=groups)
        for side in SIDES:
            if side in self.stores:
                tower_pass = self._stored_pass(side, batch, chunking)
            else:
                make_pass = self._image_pass if side == "image" else self._caption_pass
                tower_pass = make_pass(batch, chunking)
                tower_pass.on_chunk = partial(on_chunk, side)
            tower_pass.trains = side in self.workload.trained_sides
            tower_pass.graphs_to_keep = chunking.kept_chunks(side)
            work.passes[side] = tower_pass
        work.negatives = _padded_negatives(batch, self.comm) if self.workload.hard_negatives_per_pair else None
        if work.negatives:
            work.passes[NEGATIVES] = self._text_pass(work.negatives.tokens, chunking)
            work.passes[NEGATIVES].trains = work.passes["text"].trains
        for side, tower_pass in work.passes.items():
            tower_pass.seed = derive_seed(self.seed, "dropout", step_number, self.comm.rank, side)
            tower_pass.make_embed_context = partial(sync_after_forward, self.engine, self.comm)
        return work

    def _stored_pass(self, side: str, batch: Batch, chunking: Chunking) -> TowerPass:
        """Returns a pass over a locked tower's stored outputs, which go through its head if that trains."""
        stored_embeddings = self.stores[side].look_up(side, batch.sample_ids.numpy(), batch.caption_numbers.numpy())
        embeddings = torch.from_numpy(stored_embeddings).to(self.comm.device)
        if side in self.workload.trained_sides:
            return TowerPass(partial(self.engine.encode, side), StoredFeatureChunks(embeddings, chunking.image_chunk))
        return TowerPass(lambda rows: rows, ReadyChunks(embeddings, chunking.image_chunk))

    def _image_pass(self, batch: Batch, chunking: Chunking) -> TowerPass:
        chunk_size = self.workload.images_per_chunk(batch.pixels.image_size, chunking)
        return TowerPass(partial(self.engine.encode, "image"), PixelChunks(batch.pixels, chunk_size, self.comm.device))

    def _caption_pass(self, batch: Batch, chunking: Chunking) -> TowerPass:
        """Returns the pass over the batch's own captions, with equal ones merged if the gradient cache is used."""
        should_merge = self.merges_captions and "text" in self.workload.mode.replayed_sides
        tokens, input_of_pair = _distinct_captions(batch, self.comm) if should_merge else (batch.tokens, None)
        return replace(self._text_pass(tokens, chunking), input_of_pair=input_of_pair)

    def _text_pass(self, tokens: Tensor, chunking: Chunking) -> TowerPass:
        """Returns a pass of the text tower over these tokens."""
        chunks = self.workload.mode.text_chunks(tokens, self.towers.text.lengths(tokens), chunking, self.comm)
        return TowerPass(partial(self.engine.encode, "text"), replace(chunks, can_pack=self.packs_captions))


def _distinct_captions(batch: Batch, comm: Comm) -> tuple[Tensor, Tensor | None]:
    """Returns the tokens of the distinct captions, and each pair's row among them.

    If merging would save nothing, it returns the batch's tokens and None.
    """
    distinct_ids, input_of_pair = batch.caption_ids.unique(return_inverse=True)
    # ZeRO 2 and 3 need the same number of chunks on every rank, so a rank with fewer captions adds spare rows.
    # No pair refers to those, so they get no gradient.
    max_count = int(comm.max_numbers([len(distinct_ids)])[0])
    if max_count == len(input_of_pair):
        return batch.tokens, None
    # For each distinct caption, one pair that has it. The spare rows get the first pair.
    pair_for_caption = input_of_pair.new_zeros(max_count).scatter_(0, input_of_pair, torch.arange(len(input_of_pair)))
    return batch.tokens[pair_for_caption], input_of_pair.to(comm.device)


def _padded_negatives(batch: Batch, comm: Comm) -> Negatives | None:
    """Returns the batch's hard negatives, padded to the largest count on any rank, or None if no rank has any.

    The padding repeats the first pair's caption. That is harmless, since a caption of the batch never counts as a hard
    negative.
    """
    no_negatives = Negatives(batch.tokens[:0], batch.caption_ids[:0], pair_rows=batch.caption_ids[:0])
    local_negatives = batch.negatives or no_negatives
    max_count = int(comm.max_numbers([len(local_negatives.tokens)])[0])
    # Each padding row refers to row 0 of the batch.
    padding_rows = torch.zeros(max_count - len(local_negatives.tokens), dtype=torch.long)
    tokens = torch.cat([local_negatives.tokens, batch.tokens[padding_rows]])
    caption_ids = torch.cat([local_negatives.caption_ids, batch.caption_ids[padding_rows]])
    owners = torch.cat([local_negatives.pair_rows, padding_rows])
    return Negatives(tokens, caption_ids, owners) if max_count else None
