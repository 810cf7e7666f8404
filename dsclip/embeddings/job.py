"""Runs a model once over a data set, into the embedding store. The ranks share the work, and need no collective."""

import math
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dsclip.config import DataConfig
from dsclip.data.find.dataset import Dataset
from dsclip.data.find.survey import shared_among_ranks
from dsclip.data.images import decode, open_image
from dsclip.data.load.buffer import BufferPlan
from dsclip.data.load.loader import Loader
from dsclip.data.load.readers import EvaluationReader
from dsclip.data.same_picture import THUMBNAIL_BYTES
from dsclip.data.sample import BadSample
from dsclip.data.transform import Transform
from dsclip.data.workers import worker_count
from dsclip.dist.comm import Comm
from dsclip.embeddings.embedder import Embedder
from dsclip.migrate.stores import upgrade_store
from dsclip.models.formats.fingerprint import model_record
from dsclip.models.model import Model
from dsclip.storage.embedding_store import PIECE, UNREADABLE, EmbeddingStore, StoreWriter, read_manifest, write_manifest
from dsclip.storage.shelf import Shelf
from dsclip.utils.console import progress_bar
from dsclip.utils.files import remove
from dsclip.utils.keys import stored_key


@dataclass
class EmbeddingJob:
    """The job of embedding every image or every caption of a data set, or both."""

    model: Model
    dataset: Dataset
    sides: Sequence[str]
    chunk: int
    workers: int | None
    comm: Comm
    autocast: torch.dtype | None = None

    def __post_init__(self) -> None:
        # A step that decodes no image must still find the copies of those that are scored.
        self._keeps_thumbnails = list(self.sides) == ["image"]
        record = model_record(self.model, self.sides)
        self._made_by = (record["fingerprints"], self.autocast and torch.finfo(self.autocast).dtype)
        self.key = self.comm.exchange("store", stored_key(self._made_by, self.dataset.version()))[0]
        self._keys = record | {"key": self.key}

    def on_shelf(self, shelf: Shelf, run: Path, label: str, compares_samples: bool = False) -> EmbeddingStore:
        """The store, in a folder that is named for the model and the data's content. Every rank must call it.

        With `compares_samples`, a store is reused only if every sample is the same, even where the data seems to be.
        """
        contents = [
            (source.meaning(), [(part.count, part.surveyed.content) for part in source.parts])
            for source in self.dataset.sources
        ]
        folder = shelf.folder / self.comm.exchange("store", stored_key(self._made_by, contents))[0]
        self.comm.on_first_rank(
            "store", lambda: upgrade_store(folder, self._keys, self.model, self.dataset, self.sides, self.autocast)
        )
        manifest = self.comm.on_first_rank("store", lambda: read_manifest(folder))
        if manifest and (manifest["key"] != self.key or (compares_samples and manifest["finished"])):
            self._adopt_or_remove(folder, manifest)
        store = self._fill(folder, label)
        self.comm.on_first_rank("store", lambda: shelf.use(folder, run))
        return store

    def _adopt_or_remove(self, folder: Path, manifest: dict[str, Any]) -> None:
        """Read the data, without decoding it, and remove the store unless every sample is still the same."""
        checksums = EmbeddingStore(folder).checksums if manifest["finished"] else None

        def is_same(piece: int) -> bool:
            assert checksums is not None
            for number in range(len(self.dataset))[piece * PIECE : (piece + 1) * PIECE]:
                try:
                    sample = self.dataset.read(number)
                    if checksums[number] == UNREADABLE:
                        decode(open_image(sample.image))
                    if checksums[number] != sample.checksum():
                        return False
                except BadSample:
                    if checksums[number] != UNREADABLE:
                        return False
            return True

        self.dataset.close()
        pieces = math.ceil(len(self.dataset) / PIECE)
        flags = DataConfig(workers=self.workers)
        is_reused = manifest["finished"] and all(shared_among_ranks(is_same, pieces, "comparing", flags, self.comm))
        self.dataset.close()
        self.comm.on_first_rank(
            "store", lambda: write_manifest(folder, manifest | {"key": self.key}) if is_reused else remove(folder)
        )

    def _fill(self, folder: Path, label: str) -> EmbeddingStore:
        """Embed whatever the folder lacks."""
        comm = self.comm
        sizes: dict[str, Any] = {"samples": len(self.dataset), "width": self.model.embed_dim, "sides": list(self.sides)}
        if "text" in self.sides:
            sizes["merges_captions"] = True
        if self._keeps_thumbnails:
            sizes["thumbnail_bytes"] = THUMBNAIL_BYTES
        writer = StoreWriter(folder, self._keys | sizes)
        missing = comm.on_first_rank("store", writer.begin)
        if own := missing[comm.rank :: comm.world]:
            writer.require_disk_space(len(missing))
            self._write_pieces(writer, own, label)
        comm.exchange("store")
        comm.on_first_rank("store", writer.finish)
        return EmbeddingStore(folder)

    def _write_pieces(self, writer: StoreWriter, indices: list[int], label: str) -> None:
        model, dataset = self.model, self.dataset
        reader = EvaluationReader(
            dataset, Transform.of(model.preprocess), model.tokenizer, makes_thumbnails=self._keeps_thumbnails
        )
        rows = min(PIECE, len(dataset))
        buffer = None if "image" in self.sides else BufferPlan.without_pixels(rows, worker_count(self.workers))
        spans = [range(len(dataset))[index * PIECE : (index + 1) * PIECE] for index in indices]
        with (
            closing(Loader(reader, rows, self.workers, buffer)) as loader,
            progress_bar(sum(map(len, spans)), label, unit="sample") as bar,
            Embedder.of(model, self.chunk, self.comm.alone(), self.autocast).on_device(self.sides) as embedder,
        ):
            for index, span, batch in zip(indices, spans, loader.batches(spans), strict=True):
                caption_counts = np.bincount(batch.sample_ids.numpy() - span.start, minlength=len(span))
                arrays = embedder.batch(batch, self.sides)
                if self._keeps_thumbnails:
                    arrays["thumbnail"] = np.zeros((len(span), THUMBNAIL_BYTES), np.uint8)
                    arrays["thumbnail"][batch.checksums.numpy() != UNREADABLE] = np.reshape(
                        batch.thumbnails, (-1, THUMBNAIL_BYTES)
                    )
                writer.write_piece(index, arrays, batch.checksums.numpy(), caption_counts, batch.caption_ids.numpy())
                bar.update(len(span))
