"""Runs a model once over a data set, and saves the result as an embedding store.

A store is a folder of embeddings with a JSON manifest. It is written in pieces, each of `PIECE` consecutive samples.
The ranks share the pieces, and need no collective. A data set's parts are its shards, tables and folders.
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
from dsclip.utils.keys import stable_hash


@dataclass
class EmbeddingJob:
    """The job of embedding every image or every caption of a data set, or both."""

    model: Model
    dataset: Dataset
    sides: Sequence[str]
    """The towers to run: "image", "text" or both."""
    chunk: int
    """The most images that go through a tower at once."""
    workers: int | None
    comm: Comm
    autocast: torch.dtype | None = None
    """The dtype in which the towers run under autocast. None means fp32."""
    merges_images: bool = False
    """Whether an image that several samples share is embedded only once. All embeddings then stay in memory."""

    def __post_init__(self) -> None:
        self._embedding_of_image: dict[int, np.ndarray] = {}
        """With `merges_images`, the embeddings so far, by the digest of the image's bytes."""
        # A run that trains on stored image features decodes no image. It needs thumbnails to find the copies of its
        # evaluation images.
        self._keeps_thumbnails = list(self.sides) == ["image"]
        record = fingerprint_record(self.model, self.sides)
        dtype_name = torch.finfo(self.autocast).dtype if self.autocast else None
        self._model_identity = (record["fingerprints"], dtype_name)
        self.key = self._key_from_rank_0(self.dataset.version())
        """A hash of the model and of the data's version, which changes even if a file is only moved or touched."""
        self._manifest_entries = record | {"key": self.key}

    def _key_from_rank_0(self, data_identity: Any) -> str:
        """Returns rank 0's hash of the model and of `data_identity`, so that all ranks use the same one."""
        return self.comm.exchange("store", stable_hash(self._model_identity, data_identity))[0]

    def open_store(
        self, store_cache: StoreCache, run_folder: Path, progress_label: str, compares_samples: bool = False
    ) -> EmbeddingStore:
        """Returns the store for this model and data, after embedding whatever it lacks. Every rank must call it.

        The store's folder is named for the model and the data's content, and is marked as used by `run_folder`. With
        `compares_samples`, a finished store is compared with the data sample by sample, even if its key matches.
        """
        content_digests = [
            (source.read_options(), [(part.count, part.survey_result.content) for part in source.parts])
            for source in self.dataset.sources
        ]
        folder = store_cache.folder / self._key_from_rank_0(content_digests)

        def upgrade_old_store() -> None:
            upgrade_store(folder, self._manifest_entries, self.model, self.dataset, self.sides, self.autocast)

        self.comm.on_first_rank("store", upgrade_old_store)
        manifest = self.comm.on_first_rank("store", lambda: read_manifest(folder))
        if manifest:
            has_other_key = manifest["key"] != self.key
            if has_other_key or (compares_samples and manifest["finished"]):
                self._keep_if_unchanged(folder, manifest)
        store = self._embed_missing_pieces(folder, progress_label)
        self.comm.on_first_rank("store", lambda: store_cache.record_use(folder, run_folder))
        cut_count, caption_count = store.manifest.get("truncated_captions", 0), store.manifest["captions"]
        Truncation(cut_count, caption_count, f"captions while {progress_label}", self.model.context_length).notify()
        return store

    def _keep_if_unchanged(self, folder: Path, manifest: dict[str, Any]) -> None:
        """Gives the store this job's key if every sample is still the same, and otherwise removes the store.

        It reads the data, but decodes only the images that were unreadable before.
        """
        checksums = EmbeddingStore(folder).checksums if manifest["finished"] else None

        def is_piece_unchanged(piece_number: int) -> bool:
            assert checksums is not None
            for sample_id in self._samples_of_piece(piece_number):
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
        is_unchanged = False
        if manifest["finished"]:
            is_unchanged = all(map_across_ranks(is_piece_unchanged, piece_count, "comparing", data_config, self.comm))
        self.dataset.close()
        if is_unchanged:
            self.comm.on_first_rank("store", lambda: write_manifest(folder, manifest | {"key": self.key}))
        else:
            self.comm.on_first_rank("store", lambda: remove(folder))

    def _samples_of_piece(self, piece_number: int) -> range:
        """Returns the numbers of a piece's samples."""
        return range(len(self.dataset))[piece_number * PIECE : (piece_number + 1) * PIECE]

    def _embed_missing_pieces(self, folder: Path, progress_label: str) -> EmbeddingStore:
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
        writer = StoreWriter(folder, self._manifest_entries | layout)
        missing_pieces = comm.on_first_rank("store", writer.begin)
        if local_pieces := missing_pieces[comm.rank :: comm.world]:
            writer.require_disk_space(len(missing_pieces))
            self._write_pieces(writer, local_pieces, progress_label)
        comm.exchange("store")  # waits for all ranks
        comm.on_first_rank("store", writer.finish)
        return EmbeddingStore(folder)

    def _write_pieces(self, writer: StoreWriter, piece_numbers: list[int], progress_label: str) -> None:
        """Embeds and writes these pieces."""
        model, dataset = self.model, self.dataset
        reader = EvaluationReader(
            dataset, Transform.of(model.preprocess), model.tokenizer, makes_thumbnails=self._keeps_thumbnails
        )
        batch_size, needs_pixels = min(PIECE, len(dataset)), "image" in self.sides
        buffer_plan = None if needs_pixels else BufferPlan.without_pixels(batch_size, worker_count(self.workers))
        sample_ranges = [self._samples_of_piece(piece_number) for piece_number in piece_numbers]
        single_rank = self.comm.single_rank()
        with (
            closing(Loader(reader, batch_size, self.workers, buffer_plan)) as loader,
            progress_bar(sum(map(len, sample_ranges)), progress_label, unit="sample") as bar,
            Embedder.for_model(model, self.chunk, single_rank, self.autocast).on_device(self.sides) as embedder,
        ):
            batches = loader.batches(sample_ranges)
            for piece_number, sample_range, batch in zip(piece_numbers, sample_ranges, batches, strict=True):
                row_of_caption = batch.sample_ids.numpy() - sample_range.start
                caption_counts = np.bincount(row_of_caption, minlength=len(sample_range))
                if self.merges_images and list(self.sides) == ["image"]:
                    arrays = {"image": self._embed_new_images(embedder, batch, sample_range)}
                else:
                    arrays = embedder.embed_batch(batch, self.sides)
                if self._keeps_thumbnails:
                    is_readable = batch.checksums.numpy() != UNREADABLE
                    arrays["thumbnail"] = np.zeros((len(sample_range), THUMBNAIL_BYTES), np.uint8)
                    arrays["thumbnail"][is_readable] = np.reshape(batch.thumbnails, (-1, THUMBNAIL_BYTES))
                checksums, caption_ids = batch.checksums.numpy(), batch.caption_ids.numpy()
                writer.write_piece(piece_number, arrays, checksums, caption_counts, caption_ids, batch.truncated)
                bar.update(len(sample_range))

    def _embed_new_images(self, embedder: Embedder, batch: Batch, sample_range: range) -> np.ndarray:
        """Returns the image embeddings of these samples, and computes only those that no earlier sample had."""
        row_of_caption = (batch.sample_ids - sample_range.start).tolist()
        digest_of_row = dict(zip(row_of_caption, batch.image_ids.tolist(), strict=True))
        row_of_new_digest = {
            digest: row for row, digest in digest_of_row.items() if digest not in self._embedding_of_image
        }
        if new_rows := list(row_of_new_digest.values()):
            new_pixels = TensorPixels(batch.pixels.whole()[new_rows])
            batch_of_new_images = replace(batch, pixels=new_pixels, checksums=batch.checksums[new_rows])
            new_embeddings = embedder.embed_batch(batch_of_new_images, ["image"])["image"]
            self._embedding_of_image.update(zip(row_of_new_digest, new_embeddings, strict=True))
        embeddings = np.zeros((len(sample_range), self.model.embed_dim), np.float32)  # a bad sample's row stays zero
        for row, digest in digest_of_row.items():
            embeddings[row] = self._embedding_of_image[digest]
        return embeddings
