"""Runs a model once over a data set, and saves the result as an embedding store.

The ranks share the work, and need no collective.
"""

import math
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dsclip.config import DataConfig
from dsclip.data.find.dataset import Dataset
from dsclip.data.find.survey import map_across_ranks
from dsclip.data.images import decode, open_image
from dsclip.data.load.batch import Batch, TensorPixels
from dsclip.data.load.buffer import BufferPlan
from dsclip.data.load.loader import Loader
from dsclip.data.load.readers import EvaluationReader
from dsclip.data.same_picture import THUMBNAIL_BYTES
from dsclip.data.sample import BadSample
from dsclip.data.transform import Transform
from dsclip.data.truncation import Truncation
from dsclip.data.workers import worker_count
from dsclip.dist.comm import Comm
from dsclip.embeddings.embedder import Embedder
from dsclip.migrate.stores import upgrade_store
from dsclip.models.formats.fingerprint import fingerprint_record
from dsclip.models.model import Model
from dsclip.storage.embedding_store import PIECE, UNREADABLE, EmbeddingStore, StoreWriter, read_manifest, write_manifest
from dsclip.storage.store_cache import StoreCache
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
    merges_images: bool = False
    """Whether an image that several samples share is embedded only once. All embeddings then stay in memory."""

    def __post_init__(self) -> None:
        self._embedding_of_image: dict[int, np.ndarray] = {}
        # A run that trains on stored image features decodes no image. It needs thumbnails to find the copies of its
        # evaluation images.
        self._keeps_thumbnails = list(self.sides) == ["image"]
        record = fingerprint_record(self.model, self.sides)
        dtype_name = torch.finfo(self.autocast).dtype if self.autocast else None
        self._model_identity = (record["fingerprints"], dtype_name)
        self.key = self._first_ranks_key(self.dataset.version())
        """A hash of the model and of the data's version, which changes even if a file is only moved or touched."""
        self._manifest_keys = record | {"key": self.key}

    def _first_ranks_key(self, data_identity: Any) -> str:
        """Returns rank 0's hash of the model and of `data_identity`, so that all ranks use the same one."""
        return self.comm.exchange("store", stored_key(self._model_identity, data_identity))[0]

    def open_store(
        self, store_cache: StoreCache, run_folder: Path, progress_label: str, compares_samples: bool = False
    ) -> EmbeddingStore:
        """Returns the store for this model and data, after embedding whatever it lacks. Every rank must call it.

        The store's folder is named for the model and the data's content, and is marked as used by `run_folder`. With
        `compares_samples`, a finished store is compared with the data sample by sample, even if its key matches.
        """
        contents = [
            (source.read_options(), [(part.count, part.survey_result.content) for part in source.parts])
            for source in self.dataset.sources
        ]
        folder = store_cache.folder / self._first_ranks_key(contents)
        self.comm.on_first_rank(
            "store",
            lambda: upgrade_store(folder, self._manifest_keys, self.model, self.dataset, self.sides, self.autocast),
        )
        manifest = self.comm.on_first_rank("store", lambda: read_manifest(folder))
        if manifest and (manifest["key"] != self.key or (compares_samples and manifest["finished"])):
            self._keep_if_unchanged(folder, manifest)
        store = self._fill(folder, progress_label)
        self.comm.on_first_rank("store", lambda: store_cache.record_use(folder, run_folder))
        cut_count, caption_count = store.manifest.get("truncated_captions", 0), store.manifest["captions"]
        Truncation(cut_count, caption_count, f"captions while {progress_label}", self.model.context_length).notify()
        return store

    def _keep_if_unchanged(self, folder: Path, manifest: dict[str, Any]) -> None:
        """Gives the store this job's key if every sample is still the same, and otherwise removes the store.

        It reads the data, but decodes only the images that were unreadable before.
        """
        checksums = EmbeddingStore(folder).checksums if manifest["finished"] else None

        def is_piece_unchanged(piece: int) -> bool:
            assert checksums is not None
            for sample_id in range(len(self.dataset))[piece * PIECE : (piece + 1) * PIECE]:
                try:
                    sample = self.dataset.read(sample_id)
                    if checksums[sample_id] == UNREADABLE:
                        decode(open_image(sample.image))  # raises BadSample if it is still unreadable
                    if checksums[sample_id] != sample.checksum():
                        return False
                except BadSample:
                    if checksums[sample_id] != UNREADABLE:
                        return False
            return True

        self.dataset.close()
        piece_count = math.ceil(len(self.dataset) / PIECE)
        data_config = DataConfig(workers=self.workers)
        is_reused = manifest["finished"] and all(
            map_across_ranks(is_piece_unchanged, piece_count, "comparing", data_config, self.comm)
        )
        self.dataset.close()
        self.comm.on_first_rank(
            "store", lambda: write_manifest(folder, manifest | {"key": self.key}) if is_reused else remove(folder)
        )

    def _fill(self, folder: Path, progress_label: str) -> EmbeddingStore:
        """Embeds the pieces that the folder lacks, and returns the finished store."""
        comm = self.comm
        layout: dict[str, Any] = {
            "samples": len(self.dataset),
            "width": self.model.embed_dim,
            "sides": list(self.sides),
        }
        if "text" in self.sides:
            layout["merges_captions"] = True
        if self._keeps_thumbnails:
            layout["thumbnail_bytes"] = THUMBNAIL_BYTES
        writer = StoreWriter(folder, self._manifest_keys | layout)
        missing_pieces = comm.on_first_rank("store", writer.begin)
        if local_pieces := missing_pieces[comm.rank :: comm.world]:
            writer.require_disk_space(len(missing_pieces))
            self._write_pieces(writer, local_pieces, progress_label)
        comm.exchange("store")  # waits for all ranks
        comm.on_first_rank("store", writer.finish)
        return EmbeddingStore(folder)

    def _write_pieces(self, writer: StoreWriter, indices: list[int], progress_label: str) -> None:
        """Embeds and writes the pieces with these indices. A piece is a fixed number of consecutive samples."""
        model, dataset = self.model, self.dataset
        reader = EvaluationReader(
            dataset, Transform.of(model.preprocess), model.tokenizer, makes_thumbnails=self._keeps_thumbnails
        )
        rows = min(PIECE, len(dataset))
        buffer = None if "image" in self.sides else BufferPlan.without_pixels(rows, worker_count(self.workers))
        spans = [range(len(dataset))[index * PIECE : (index + 1) * PIECE] for index in indices]
        with (
            closing(Loader(reader, rows, self.workers, buffer)) as loader,
            progress_bar(sum(map(len, spans)), progress_label, unit="sample") as bar,
            Embedder.for_model(model, self.chunk, self.comm.single_rank(), self.autocast).on_device(
                self.sides
            ) as embedder,
        ):
            for index, span, batch in zip(indices, spans, loader.batches(spans), strict=True):
                caption_counts = np.bincount(batch.sample_ids.numpy() - span.start, minlength=len(span))
                if self.merges_images and list(self.sides) == ["image"]:
                    arrays = {"image": self._embed_new_images(embedder, batch, span)}
                else:
                    arrays = embedder.embed_batch(batch, self.sides)
                if self._keeps_thumbnails:
                    is_readable = batch.checksums.numpy() != UNREADABLE
                    arrays["thumbnail"] = np.zeros((len(span), THUMBNAIL_BYTES), np.uint8)
                    arrays["thumbnail"][is_readable] = np.reshape(batch.thumbnails, (-1, THUMBNAIL_BYTES))
                writer.write_piece(
                    index, arrays, batch.checksums.numpy(), caption_counts, batch.caption_ids.numpy(), batch.truncated
                )
                bar.update(len(span))

    def _embed_new_images(self, embedder: Embedder, batch: Batch, span: range) -> np.ndarray:
        """Returns the image embeddings of the samples in `span`, and computes only those that no earlier sample had."""
        digest_of_row = dict(zip((batch.sample_ids - span.start).tolist(), batch.image_ids.tolist(), strict=True))
        row_of_new_image = {image: row for row, image in digest_of_row.items() if image not in self._embedding_of_image}
        if rows := list(row_of_new_image.values()):
            new_images = replace(
                batch, pixels=TensorPixels(batch.pixels.whole()[rows]), checksums=batch.checksums[rows]
            )
            new_embeddings = embedder.embed_batch(new_images, ["image"])["image"]
            self._embedding_of_image.update(zip(row_of_new_image, new_embeddings, strict=True))
        embeddings = np.zeros((len(span), self.model.embed_dim), np.float32)  # a bad sample's row stays zero
        for row, image in digest_of_row.items():
            embeddings[row] = self._embedding_of_image[image]
        return embeddings
