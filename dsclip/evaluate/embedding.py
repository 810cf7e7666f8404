"""Embeds a data set or a list of captions. Every rank runs the same number of chunks, as ZeRO 3 needs."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from dsclip.data.dataset import Dataset
from dsclip.data.images import Transform
from dsclip.data.loader import Batch, Loader
from dsclip.data.readers import EvaluationReader
from dsclip.models.model import Model
from dsclip.models.towers.pair import Towers
from dsclip.step.chunks import Chunking, PixelChunks, TokenChunks
from dsclip.step.gradcache import TowerPass
from dsclip.utils.comm import Comm

LOADED_AT_ONCE = 512


class Sweep:
    """This rank's consecutive part of a data set, unshuffled and unaugmented."""

    def __init__(self, dataset: Dataset, model: Model, workers: int | None, comm: Comm) -> None:
        self.dataset = dataset
        share = -(-len(dataset) // comm.world)
        self.positions = range(comm.rank * share, (comm.rank + 1) * share)
        reader = EvaluationReader(dataset, Transform.of(model.preprocess), model.tokenizer)
        self.loader = Loader(reader, min(share, LOADED_AT_ONCE), workers)

    def __iter__(self) -> Iterator[tuple[range, Batch]]:
        parts = [self.positions[at : at + LOADED_AT_ONCE] for at in range(0, len(self.positions), LOADED_AT_ONCE)]
        return zip(parts, self.loader.batches(parts), strict=True)


@dataclass
class Embedder:
    towers: Towers
    encode: Callable[[str, Tensor], Tensor]
    chunking: Chunking
    comm: Comm

    def images(self, pixels: Tensor) -> Tensor:
        chunks = PixelChunks(pixels, self.chunking.image_chunk, self.comm.device)
        return TowerPass(partial(self.encode, "image"), chunks).embed()

    def captions(self, tokens: Tensor) -> Tensor:
        """The embeddings of captions that every rank holds alike. Each rank computes a part."""
        padding = tokens[:1].expand(-len(tokens) % self.comm.world, -1)
        own = self.comm.own(torch.cat([tokens, padding]))
        chunks = TokenChunks.by_length(own, self.towers.text.lengths(own), self.chunking.text_tokens, self.comm)
        return self.comm.gather(TowerPass(partial(self.encode, "text"), chunks).embed())[: len(tokens)]
