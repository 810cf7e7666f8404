"""Brings an index up to date. Every sample is read, and only what has no embedding yet is decoded and encoded.

The index keeps each embedding under an id, which is a hash of the image's bytes or of the caption. A piece is a run of
consecutive samples that are read and saved together.
"""

import dataclasses
import json
from collections import Counter
from collections.abc import Collection
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from dsclip.data.find.dataset import Dataset
from dsclip.data.load.batch import Batch, TensorPixels
from dsclip.data.load.loader import Loader
from dsclip.data.load.readers import EvaluationReader, Piece
from dsclip.data.sample import BadSample, Sample
from dsclip.data.transform import Transform
from dsclip.data.truncation import tokenize
from dsclip.dist.comm import Comm
from dsclip.embeddings.embedder import Embedder
from dsclip.migrate.secrets import redacted_columns
from dsclip.models.model import Model
from dsclip.storage.index_folder import IMAGE_IDS, IndexFolder
from dsclip.storage.index_writer import IndexEntry, IndexWriter, KnownEmbeddings
from dsclip.utils.console import progress_bar
from dsclip.utils.seeds import digest

SAMPLES_PER_PIECE = 512
"""How many samples are read, encoded and saved together. A killed update loses no more than that."""


def _caption_id(caption: str) -> int:
    """Returns the id under which an index keeps a caption's embedding."""
    return digest(b"caption " + caption.encode(errors="surrogatepass"))


def stored_embeddings(index: IndexFolder, with_captions: bool) -> list[tuple[np.ndarray, np.ndarray]]:
    """Returns (ids, embeddings) of an index's images and then, if `with_captions`, of its captions."""
    ids_and_embeddings = [(index.array(IMAGE_IDS), index.images)]
    if with_captions:
        captions = (caption for row in index.rows() for caption in row.get("captions", ()))
        ids_and_embeddings.append((np.fromiter(map(_caption_id, captions), np.int64), index.texts))
    return ids_and_embeddings


def _sample_line(source_and_key: dict[str, str], sample: Sample, columns: Collection[str] | None) -> dict[str, Any]:
    """Returns a sample's line of samples.jsonl. `columns` names those to store, in lower case. None stores all.

    An image may have several rows in its table. The first goes under "columns", and the rest under "other_rows".
    """
    table_rows = sample.columns
    if columns is not None:
        table_rows = [{name: cell for name, cell in row.items() if name.casefold() in columns} for row in table_rows]
    rows_by_json = {json.dumps(row): row for row in table_rows if row}
    distinct_rows = list(rows_by_json.values())
    line: dict[str, Any] = {**source_and_key, "captions": sample.captions}
    if distinct_rows:
        line["columns"] = distinct_rows[0]
    if len(distinct_rows) > 1:
        line["other_rows"] = distinct_rows[1:]
    return redacted_columns(line)


@dataclass
class _IndexingReader(EvaluationReader):
    """Reads samples in a loader's worker, and decodes only what has no embedding yet.

    The `Piece` that it returns has an `IndexEntry` in `index_entries` for every sample, but the ids and captions of
    only the new images and captions.
    """

    embedded_ids: KnownEmbeddings | tuple[()] = ()
    """The ids that have an embedding already."""
    columns: Collection[str] | None = None
    """The columns to store, in lower case. None stores all."""

    def __call__(self, positions: range, pixels: np.ndarray | None) -> Piece:
        """Reads the samples at `positions`, and writes each new image into its sample's row of `pixels`."""
        assert pixels is not None
        piece, new_captions = Piece(), {}
        for row, sample_id in enumerate(positions):
            try:
                sample = self.dataset.read(sample_id)
                image_id = digest(sample.image)
                if image_id not in self.embedded_ids:
                    pixels[row] = self.transform(sample.image)
                    piece.sample_ids.append(sample_id)
                    piece.image_ids.append(image_id)
                    piece.checksums.append(sample.checksum())
            except BadSample as cause:
                piece.index_entries.append(IndexEntry(self.dataset.fault_record(sample_id, cause)))
                continue
            caption_ids = list(map(_caption_id, sample.captions))
            line = _sample_line(self.dataset.source_and_key(sample_id), sample, self.columns)
            piece.index_entries.append(IndexEntry(line, sample.checksum(), image_id, caption_ids))
            for caption, caption_id in zip(sample.captions, caption_ids, strict=True):
                if caption_id not in self.embedded_ids:
                    new_captions[caption_id] = caption
        piece.caption_ids, piece.captions = list(new_captions), list(new_captions.values())
        piece.tokens, piece.truncated = tokenize(self.tokenizer, piece.captions)
        return piece


def _with_only_new_images(batch: Batch, sample_range: range) -> Batch:
    """Returns the batch of the samples in `sample_range`, without the rows of pixels that the reader left empty."""
    new_rows = (batch.sample_ids - sample_range.start).tolist()
    if len(new_rows) == len(sample_range):
        return batch
    row_slices = [slice(row, row + 1) for row in new_rows]
    images = list(batch.pixels.chunks(row_slices))
    no_images = torch.empty(0, *batch.pixels.image_size, 3, dtype=torch.uint8)  # torch.cat refuses an empty list
    return dataclasses.replace(batch, pixels=TensorPixels(torch.cat([no_images, *images])))


def index_samples(
    writer: IndexWriter,
    model: Model,
    dataset: Dataset,
    columns: Collection[str] | None,
    embedder: Embedder,
    workers: int | None,
    comm: Comm,
) -> Counter[str]:
    """Gives the writer every sample's metadata, and the embeddings of the images and captions that are new.

    `columns` names the table's columns to store, in lower case. None stores all.

    The ranks share the work. Returns how many "images" and "captions" all of them encoded, and how many of
    those captions were "truncated".
    """
    all_sample_ranges = [
        range(start, min(start + SAMPLES_PER_PIECE, len(dataset)))
        for start in range(0, len(dataset), SAMPLES_PER_PIECE)
    ]
    sample_ranges = all_sample_ranges[comm.rank :: comm.world]
    reader = _IndexingReader(
        dataset, Transform.of(model.preprocess), model.tokenizer, embedded_ids=writer.known(), columns=columns
    )
    encoded_counts: Counter[str] = Counter()
    with (
        closing(Loader(reader, min(SAMPLES_PER_PIECE, len(dataset)), workers)) as loader,
        progress_bar(sum(map(len, sample_ranges)), "embedding", unit="sample") as bar,
        embedder.on_device(),
    ):
        for sample_range, batch in zip(sample_ranges, loader.batches(sample_ranges), strict=True):
            if ids := batch.image_ids.tolist() + batch.caption_ids.tolist():
                embeddings = embedder.embed_batch(_with_only_new_images(batch, sample_range))
                writer.add_embeddings(ids, np.concatenate([embeddings["image"], embeddings["text"]]))
                encoded_counts.update(
                    images=len(batch.image_ids), captions=len(batch.caption_ids), truncated=batch.truncated
                )
            piece_number = sample_range.start // SAMPLES_PER_PIECE
            writer.add_listing(piece_number, batch.index_entries)
            bar.update(len(sample_range))
    counts_by_rank = comm.exchange("encoded", encoded_counts)
    return sum(map(Counter, counts_by_rank), Counter())
