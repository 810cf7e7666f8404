"""Runs the towers without training them, for every command and for a run's scores."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from dsclip.data.find.dataset import Dataset
from dsclip.data.load.batch import Batch, Pixels
from dsclip.data.load.buffer import BufferPlan
from dsclip.data.load.loader import Loader
from dsclip.data.load.readers import EvaluationReader
from dsclip.data.sample import describe_fault
from dsclip.data.transform import Transform
from dsclip.data.workers import worker_count
from dsclip.dist.comm import Comm
from dsclip.dist.machine import avoid_cudnn_attention
from dsclip.errors import require
from dsclip.models.model import Model
from dsclip.models.towers.pair import SIDES, Towers
from dsclip.step.out_of_memory import OutOfMemory, is_out_of_memory
from dsclip.step.passes.chunks import Chunking, Chunks, PixelChunks, ReadyChunks, TokenChunks
from dsclip.step.passes.gradcache import TowerPass
from dsclip.storage.embedding_store import UNREADABLE, EmbeddingStore
from dsclip.utils.console import notice, progress_bar
from dsclip.utils.seeds import digest
from dsclip.utils.units import counted

LOADED_AT_ONCE = 512
CPU_PIXELS, CPU_TOKENS = 8 * 224**2, 1024
"""The most that a chunk has for each thread of a CPU. A larger one is slower, since it overflows the caches."""


class Sweep:
    """This rank's consecutive part of a data set, unshuffled and unaugmented."""

    def __init__(
        self,
        dataset: Dataset,
        model: Model,
        workers: int | None,
        comm: Comm,
        features: dict[str, EmbeddingStore] | None = None,
    ) -> None:
        """`features` has, by side, what the frozen towers under the model's heads make of the data set."""
        self.dataset, self.features = dataset, features or {}
        per_rank = math.ceil(len(dataset) / comm.world)
        self.positions = range(comm.rank * per_rank, (comm.rank + 1) * per_rank)
        reader = EvaluationReader(dataset, Transform.of(model.preprocess), model.tokenizer, self.features.get("image"))
        rows = min(per_rank, LOADED_AT_ONCE)
        buffer = BufferPlan.without_pixels(rows, worker_count(workers)) if "image" in self.features else None
        self.loader = Loader(reader, rows, workers, buffer)

    def __iter__(self) -> Iterator[tuple[range, Batch]]:
        parts = [self.positions[at : at + LOADED_AT_ONCE] for at in range(0, len(self.positions), LOADED_AT_ONCE)]
        return zip(parts, self.loader.batches(parts), strict=True)


@dataclass
class Embedded:
    """A data set's samples, from all ranks. Only the embeddings are on the device."""

    images: Tensor
    """An embedding for each sample's number. That of a bad sample means nothing."""
    owners: Tensor
    """For each caption, the number of its sample."""
    image_ids: Tensor
    """For each caption, the digest of its image's bytes."""
    tokens: Tensor
    caption_digests: Tensor
    """Equal for captions that differ in no more than letter case and spacing."""
    own_captions: list[str]
    """This rank's captions as text. The first rank's come first among all."""


def _caption_digest(caption: str) -> int:
    return digest(" ".join(caption.casefold().split()).encode())


@dataclass
class Embedder:
    """Runs the towers in chunks, without gradients. In a run, every rank takes as many chunks, as ZeRO 3 needs."""

    towers: Towers
    encode: Callable[[str, Tensor], Tensor]
    chunking: Chunking
    comm: Comm
    model: Model | None = None
    """Set outside a run. The embedder then retries by itself, where a run's ranks must agree on that."""
    autocast: torch.dtype | None = None

    @classmethod
    def of(cls, model: Model, chunk: int, comm: Comm, autocast: torch.dtype | None = None) -> "Embedder":
        """The embedder of a model outside a run, for at most `chunk` images at a time."""
        towers = model.towers().eval()
        tokens = chunk * model.context_length
        if comm.device.type == "cuda":
            avoid_cudnn_attention()
        else:
            threads = torch.get_num_threads()
            chunk = min(chunk, threads * max(1, CPU_PIXELS // math.prod(model.image_size)))
            tokens = min(tokens, threads * CPU_TOKENS)
        return cls(towers, towers, Chunking(chunk, tokens), comm, model, autocast)

    @contextmanager
    def on_device(self, sides: Sequence[str] = SIDES) -> Iterator["Embedder"]:
        """Within the block, these towers are on the device."""
        for side in sides:
            getattr(self.towers, side).to(self.comm.device)
        try:
            yield self
        finally:
            self.towers.cpu()
            torch.cuda.empty_cache()

    def _run(self, side: str, cut: Callable[[Chunking], Chunks]) -> Tensor:
        """Outside a run, it retries in smaller chunks if memory runs out, and in fp32 if fp16 overflows."""
        if not self.model:
            return TowerPass(partial(self.encode, side), cut(self.chunking)).embed()
        while True:
            try:
                with torch.autocast(self.comm.device.type, self.autocast, enabled=self.autocast is not None):
                    embeddings = TowerPass(partial(self.encode, side), cut(self.chunking)).embed()
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                if self.chunking.image_chunk == 1:
                    raise OutOfMemory("embedding") from None
                self.chunking = self.chunking.halved()
                continue
            if self.autocast != torch.float16 or embeddings.isfinite().all():
                return embeddings
            notice(f"{self.model.name} overflows fp16, so it runs in fp32.")
            self.autocast = None

    def images(self, pixels: Pixels) -> Tensor:
        """The embeddings of this rank's images."""
        return self._run("image", lambda chunking: PixelChunks(pixels, chunking.image_chunk, self.comm.device))

    def captions(self, tokens: Tensor) -> Tensor:
        """The embeddings of captions that every rank holds alike. Each rank computes a part."""
        padding = tokens[:1].expand(-len(tokens) % self.comm.world, -1)
        own = self.comm.own(torch.cat([tokens, padding]))
        lengths = self.towers.text.lengths(own)
        in_step = self.comm.alone() if self.model else self.comm
        embeddings = self._run(
            "text", lambda chunking: TokenChunks.by_length(own, lengths, chunking.text_tokens, in_step)
        )
        return self.comm.gather(embeddings)[: len(tokens)]

    def batch(self, batch: Batch, sides: Sequence[str] = SIDES) -> dict[str, np.ndarray]:
        """For one process outside a run: the embeddings of a batch's images and captions. A bad image's are zeros."""
        assert self.model
        found = {side: torch.zeros(0, self.model.embed_dim) for side in sides}
        if "image" in sides and len(batch.pixels):
            found["image"] = self.images(batch.pixels).cpu()
            found["image"][batch.checksums == UNREADABLE] = 0
        if "text" in sides and batch.captions:
            distinct, copy_of = batch.tokens.unique(dim=0, return_inverse=True)
            found["text"] = self.captions(distinct).cpu()[copy_of]
        is_finite = all(embeddings.isfinite().all() for embeddings in found.values())
        require(is_finite, f"{self.model.name} gives embeddings that are not finite.")
        return {side: embeddings.numpy() for side, embeddings in found.items()}

    def captions_of(self, sweep: Sweep, found: Embedded) -> Tensor:
        """The embeddings of all the captions that the sweep has found."""
        if not (store := sweep.features.get("text")):
            return self.captions(found.tokens)
        owners = found.owners.numpy()
        numbers = np.arange(len(owners)) - owners.searchsorted(owners)
        return self._through_head("text", torch.from_numpy(store.look_up("text", owners, numbers)))

    def _through_head(self, side: str, features: Tensor) -> Tensor:
        return self._run(side, lambda chunking: ReadyChunks(features.to(self.comm.device), chunking.image_chunk))

    def dataset(self, sweep: Sweep) -> Embedded:
        """Embed every image, and collect the captions."""
        images, tokens, owners, image_ids, captions, bad = [], [], [], [], [], []
        with progress_bar(len(sweep.positions), "evaluating", leave=False, delay=2) as bar:
            for positions, batch in sweep:
                if store := sweep.features.get("image"):
                    inputs = torch.from_numpy(store.vectors["image"].take(positions, axis=0, mode="clip"))
                    images.append(self._through_head("image", inputs))
                else:
                    images.append(self.images(batch.pixels))
                tokens.append(batch.tokens)
                owners.append(batch.sample_ids)
                image_ids.append(batch.image_ids)
                captions += batch.captions
                bad += batch.bad
                bar.update(len(positions))
        self._report(bad, len(sweep.dataset))
        return Embedded(
            self.comm.gather(torch.cat(images)),
            self._from_all(torch.cat(owners)),
            self._from_all(torch.cat(image_ids)),
            self._from_all(torch.cat(tokens)),
            self._from_all(torch.tensor(list(map(_caption_digest, captions)), dtype=torch.long)),
            captions,
        )

    def _from_all(self, rows: Tensor) -> Tensor:
        """Every rank's rows on the host, where ranks hold different numbers of them."""
        comm = self.comm
        counts = comm.gather(torch.tensor([len(rows)], device=comm.device)).tolist()
        padded = torch.cat([rows, rows.new_zeros(max(counts) - len(rows), *rows.shape[1:])])
        of_each_rank = comm.gather(padded.to(comm.device)).cpu().chunk(comm.world)
        return torch.cat([own[:count] for own, count in zip(of_each_rank, counts, strict=True)])

    def _report(self, own_bad: list[dict[str, str]], samples: int) -> None:
        of_each_rank = self.comm.exchange("evaluation", [len(own_bad), own_bad[:1]])
        if bad := sum(count for count, _ in of_each_rank):
            example = next(first[0] for _, first in of_each_rank if first)
            message = f"The scores leave out {counted(bad, 'bad sample')}. {describe_fault(example)}"
            require(bad < samples, message)
            notice(message)
