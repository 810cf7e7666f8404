"""Runs the towers without training them, for the commands and for a run's evaluation.

A side is "image" or "text". A chunk is the inputs that go through a tower at once, and a chunking holds the chunks'
sizes. A head is a new projection on top of a frozen tower. A bad sample is one that cannot be read or decoded.
"""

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
from dsclip.step.passes.chunks import Chunking, Chunks, PixelChunks, StoredFeatureChunks, TokenChunks
from dsclip.step.passes.gradcache import TowerPass
from dsclip.storage.embedding_store import UNREADABLE, EmbeddingStore
from dsclip.utils.console import notice, progress_bar
from dsclip.utils.seeds import digest
from dsclip.utils.units import pluralize

LOADER_BATCH_SIZE = 512
"""The number of samples in each batch that a `DatasetPass` loads."""
CPU_PIXELS_PER_THREAD, CPU_TOKENS_PER_THREAD = 8 * 224**2, 1024
"""On a CPU, the most pixels and tokens in a chunk, per thread. Larger chunks overflow the caches and are slower."""


class DatasetPass:
    """One pass over this rank's consecutive share of a data set, without shuffling or augmentation."""

    def __init__(
        self,
        dataset: Dataset,
        model: Model,
        workers: int | None,
        comm: Comm,
        features: dict[str, EmbeddingStore] | None = None,
    ) -> None:
        """`features` holds, by side, the stored outputs of a frozen tower, of which at most the head is to be run."""
        self.dataset, self.feature_stores = dataset, features or {}
        samples_per_rank = math.ceil(len(dataset) / comm.world)
        self.positions = range(comm.rank * samples_per_rank, (comm.rank + 1) * samples_per_rank)
        """The numbers of this rank's samples. All ranks have equally many, so the last may lie beyond the data."""
        image_store = self.feature_stores.get("image")
        reader = EvaluationReader(dataset, Transform.of(model.preprocess), model.tokenizer, image_store)
        batch_size = min(samples_per_rank, LOADER_BATCH_SIZE)
        needs_pixels = "image" not in self.feature_stores
        buffer_plan = None if needs_pixels else BufferPlan.without_pixels(batch_size, worker_count(workers))
        self.loader = Loader(reader, batch_size, workers, buffer_plan)

    def __iter__(self) -> Iterator[tuple[range, Batch]]:
        """Yields (the samples' numbers, their batch)."""
        starts = range(0, len(self.positions), LOADER_BATCH_SIZE)
        sample_ranges = [self.positions[start : start + LOADER_BATCH_SIZE] for start in starts]
        return zip(sample_ranges, self.loader.batches(sample_ranges), strict=True)


@dataclass
class EmbeddedDataset:
    """A data set's image embeddings and its captions, gathered from all ranks. Only `images` is on the device."""

    images: Tensor
    """The image embeddings, by sample number. A bad sample's row is meaningless."""
    sample_ids: Tensor
    """For each caption, the number of its sample."""
    image_ids: Tensor
    """For each caption, the digest of its image's bytes."""
    tokens: Tensor
    """For each caption, its tokens."""
    caption_digests: Tensor
    """For each caption, a digest that ignores letter case and spacing."""
    local_captions: list[str]
    """This rank's captions as text. On rank 0, their indices are also those of the tensors above."""
    truncated_count: int
    """The number of captions that were too long for the context."""


def _caption_digest(caption: str) -> int:
    """Returns a digest of a caption that ignores letter case and spacing."""
    return digest(" ".join(caption.casefold().split()).encode())


@dataclass
class Embedder:
    """Runs the towers in chunks, without gradients.

    Inside a training run, every rank runs the same number of chunks, as ZeRO 3 needs.
    """

    towers: Towers
    encode: Callable[[str, Tensor], Tensor]
    """`encode(side, inputs)` embeds one chunk."""
    chunking: Chunking
    comm: Comm
    model: Model | None = None
    """The model, outside a training run. None inside one.

    Only outside a run does the embedder retry by itself when memory runs out, since a run's ranks must agree on that.
    """
    autocast: torch.dtype | None = None
    """The dtype in which the towers run under autocast, outside a training run. None means fp32."""

    @property
    def _is_in_training_run(self) -> bool:
        return self.model is None

    @classmethod
    def for_model(cls, model: Model, chunk: int, comm: Comm, autocast: torch.dtype | None = None) -> "Embedder":
        """Returns an embedder for use outside a training run, which embeds at most `chunk` images at a time."""
        towers = model.towers().eval()
        chunk_images, chunk_tokens = chunk, chunk * model.context_length
        if comm.device.type == "cuda":
            avoid_cudnn_attention()
        else:
            threads = torch.get_num_threads()
            images_per_thread = max(1, CPU_PIXELS_PER_THREAD // math.prod(model.image_size))
            chunk_images = min(chunk_images, threads * images_per_thread)
            chunk_tokens = min(chunk_tokens, threads * CPU_TOKENS_PER_THREAD)
        chunking = Chunking(chunk_images, chunk_tokens)
        return cls(towers=towers, encode=towers, chunking=chunking, comm=comm, model=model, autocast=autocast)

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

    def _embed(self, side: str, make_chunks: Callable[[Chunking], Chunks]) -> Tensor:
        """Returns the embeddings of the chunks that `make_chunks` cuts under the current chunking.

        Outside a run, it retries with smaller chunks if memory runs out, and in fp32 if fp16 overflows.
        """
        if self._is_in_training_run:
            return TowerPass(partial(self.encode, side), make_chunks(self.chunking)).embed()
        while True:
            try:
                with torch.autocast(self.comm.device.type, self.autocast, enabled=self.autocast is not None):
                    embeddings = TowerPass(partial(self.encode, side), make_chunks(self.chunking)).embed()
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                if self.chunking.image_chunk == 1:
                    raise OutOfMemory("embedding") from None
                self.chunking = self.chunking.halved()
                continue
            has_overflowed = self.autocast == torch.float16 and not embeddings.isfinite().all()
            if not has_overflowed:
                return embeddings
            assert self.model
            notice(f"{self.model.name} overflows fp16, so it runs in fp32.")
            self.autocast = None

    def embed_images(self, pixels: Pixels) -> Tensor:
        """Returns the embeddings of this rank's images."""
        return self._embed("image", lambda chunking: PixelChunks(pixels, chunking.image_chunk, self.comm.device))

    def embed_captions(self, tokens: Tensor) -> Tensor:
        """Returns the embeddings of all the captions. Every rank passes the same tokens, and computes a share."""
        padding_count = -len(tokens) % self.comm.world  # to give each rank an equal share
        padding = tokens[:1].expand(padding_count, -1)
        local_tokens = self.comm.local_rows(torch.cat([tokens, padding]))
        lengths = self.towers.text.lengths(local_tokens)
        # Only in a training run must the ranks agree on the number of chunks.
        chunk_comm = self.comm if self._is_in_training_run else self.comm.single_rank()
        embeddings = self._embed(
            "text", lambda chunking: TokenChunks.by_length(local_tokens, lengths, chunking.text_tokens, chunk_comm)
        )
        return self.comm.gather(embeddings)[: len(tokens)]

    def embed_batch(self, batch: Batch, sides: Sequence[str] = SIDES) -> dict[str, np.ndarray]:
        """Returns the embeddings of a batch's images and captions, by side. A bad image's embedding is zeros.

        It is for a single process, outside a run.
        """
        assert self.model
        embeddings = {side: torch.zeros(0, self.model.embed_dim) for side in sides}
        if "image" in sides and len(batch.pixels):
            embeddings["image"] = self.embed_images(batch.pixels).cpu()
            embeddings["image"][batch.checksums == UNREADABLE] = 0
        if "text" in sides and batch.captions:
            distinct_tokens, distinct_row_of_caption = batch.tokens.unique(dim=0, return_inverse=True)
            embeddings["text"] = self.embed_captions(distinct_tokens).cpu()[distinct_row_of_caption]
        is_finite = all(rows.isfinite().all() for rows in embeddings.values())
        require(is_finite, f"{self.model.name} gives embeddings that are not finite.")
        return {side: rows.numpy() for side, rows in embeddings.items()}

    def embed_dataset_captions(self, dataset_pass: DatasetPass, embedded: EmbeddedDataset) -> Tensor:
        """Returns the embeddings of all the captions that `embed_dataset` collected from the same pass."""
        if not (store := dataset_pass.feature_stores.get("text")):
            return self.embed_captions(embedded.tokens)
        sample_ids = embedded.sample_ids.numpy()
        # The captions are in their samples' order, so this finds the first caption of each caption's sample.
        first_of_sample = sample_ids.searchsorted(sample_ids)
        index_in_sample = np.arange(len(sample_ids)) - first_of_sample
        features = store.look_up("text", sample_ids, index_in_sample)
        return self._apply_head("text", torch.from_numpy(features))

    def _apply_head(self, side: str, features: Tensor) -> Tensor:
        """Returns the embeddings that a tower's head makes of stored features. Without a head, they are unchanged."""
        if not getattr(self.towers, side).trains_only_head:
            return features.to(self.comm.device)
        return self._embed(
            side, lambda chunking: StoredFeatureChunks(features.to(self.comm.device), chunking.image_chunk)
        )

    def embed_dataset(self, dataset_pass: DatasetPass) -> EmbeddedDataset:
        """Embeds every image of the data set, and collects its captions without embedding them. Every rank calls it."""
        images, tokens, sample_ids, image_ids, captions, bad_samples = [], [], [], [], [], []
        local_truncated_count = 0
        with progress_bar(len(dataset_pass.positions), "evaluating", leave=False, delay=2) as bar:
            for positions, batch in dataset_pass:
                if store := dataset_pass.feature_stores.get("image"):
                    # A position beyond the data gets the last sample's features.
                    features = torch.from_numpy(store.vectors["image"].take(positions, axis=0, mode="clip"))
                    images.append(self._apply_head("image", features))
                else:
                    images.append(self.embed_images(batch.pixels))
                tokens.append(batch.tokens)
                sample_ids.append(batch.sample_ids)
                image_ids.append(batch.image_ids)
                captions += batch.captions
                bad_samples += batch.bad_samples
                local_truncated_count += batch.truncated
                bar.update(len(positions))
        self._report_bad_samples(bad_samples, len(dataset_pass.dataset))
        caption_digests = torch.tensor(list(map(_caption_digest, captions)), dtype=torch.long)
        return EmbeddedDataset(
            images=self.comm.gather(torch.cat(images)),
            sample_ids=self._gather_uneven(torch.cat(sample_ids)),
            image_ids=self._gather_uneven(torch.cat(image_ids)),
            tokens=self._gather_uneven(torch.cat(tokens)),
            caption_digests=self._gather_uneven(caption_digests),
            local_captions=captions,
            truncated_count=self.comm.sum_counts([local_truncated_count])[0],
        )

    def _gather_uneven(self, rows: Tensor) -> Tensor:
        """Returns all ranks' rows, concatenated on the host. The ranks may hold different numbers of rows."""
        comm = self.comm
        counts = comm.gather(torch.tensor([len(rows)], device=comm.device)).tolist()
        padding = rows.new_zeros(max(counts) - len(rows), *rows.shape[1:])
        padded = torch.cat([rows, padding])
        padded_by_rank = comm.gather(padded.to(comm.device)).cpu().chunk(comm.world)
        return torch.cat([rank_rows[:count] for rank_rows, count in zip(padded_by_rank, counts, strict=True)])

    def _report_bad_samples(self, local_bad_samples: list[dict[str, str]], sample_count: int) -> None:
        """Prints how many samples of all ranks were bad, with an example. Raises UserError if every one was."""
        counts_and_examples = self.comm.exchange("evaluation", [len(local_bad_samples), local_bad_samples[:1]])
        if bad_count := sum(count for count, _ in counts_and_examples):
            example = next(examples[0] for _, examples in counts_and_examples if examples)
            message = f"The scores leave out {pluralize(bad_count, 'bad sample')}. {describe_fault(example)}"
            require(bad_count < sample_count, message)
            notice(message)
