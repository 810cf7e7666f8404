"""Brings an index up to date. Every sample is read, and only what has no embedding yet is decoded and encoded."""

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
from dsclip.data.load.batch import Batch, HeldPixels
from dsclip.data.load.loader import Loader
from dsclip.data.load.readers import EvaluationReader, Piece, tokenize
from dsclip.data.sample import BadSample, Sample
from dsclip.data.transform import Transform
from dsclip.dist.comm import Comm
from dsclip.embeddings.embedder import Embedder
from dsclip.migrate.secrets import redacted_columns
from dsclip.models.model import Model
from dsclip.storage.index_folder import IMAGE_IDS, IndexFolder
from dsclip.storage.index_writer import Entry, IndexWriter, Known
from dsclip.utils.console import progress_bar
from dsclip.utils.seeds import digest

PIECE = 512
"""Samples that are listed and encoded together. A kill loses no more than that."""


def _caption_id(caption: str) -> int:
    return digest(b"caption " + caption.encode(errors="surrogatepass"))


def stored_embeddings(index: IndexFolder, with_captions: bool) -> list[tuple[np.ndarray, np.ndarray]]:
    """The ids and the embeddings of an index's images, and perhaps of its captions."""
    captions = (caption for row in index.rows() for caption in row.get("captions", ()))
    texts = [(np.fromiter(map(_caption_id, captions), np.int64), index.texts)] if with_captions else []
    return [(index.array(IMAGE_IDS), index.images), *texts]


def _row(name: dict[str, str], sample: Sample, kept: Collection[str] | None) -> dict[str, Any]:
    """A sample's line of samples.jsonl. `kept` are the columns to store, in lower case, unless all are."""
    rows = sample.columns
    if kept is not None:
        rows = [{column: cell for column, cell in cells.items() if column.casefold() in kept} for cells in rows]
    distinct = list({json.dumps(cells): cells for cells in rows if cells}.values())
    columns = {"columns": distinct[0]} if distinct else {}
    other_rows = {"other_rows": distinct[1:]} if distinct[1:] else {}
    return redacted_columns(name | {"captions": sample.captions} | columns | other_rows)


@dataclass
class _Reader(EvaluationReader):
    """A piece's `rows` are entries. Its captions and its ids are only those to encode."""

    known: Known | tuple[()] = ()
    columns: Collection[str] | None = None

    def __call__(self, positions: range, pixels: np.ndarray | None) -> Piece:
        assert pixels is not None
        piece, new_captions = Piece(), {}
        for row, number in enumerate(positions):
            try:
                sample = self.dataset.read(number)
                image_id = digest(sample.image)
                if image_id not in self.known:
                    pixels[row] = self.transform(sample.image)
                    piece.sample_ids.append(number)
                    piece.image_ids.append(image_id)
                    piece.checksums.append(sample.checksum())
            except BadSample as cause:
                piece.rows.append(Entry(self.dataset.fault(number, cause)))
                continue
            caption_ids = list(map(_caption_id, sample.captions))
            line = _row(self.dataset.name(number), sample, self.columns)
            piece.rows.append(Entry(line, sample.checksum(), image_id, caption_ids))
            for caption, caption_id in zip(sample.captions, caption_ids, strict=True):
                if caption_id not in self.known:
                    new_captions[caption_id] = caption
        piece.caption_ids, piece.captions = list(new_captions), list(new_captions.values())
        piece.tokens, _ = tokenize(self.tokenizer, piece.captions)
        return piece


def _with_only_new_images(batch: Batch, span: range) -> Batch:
    rows = (batch.sample_ids - span.start).tolist()
    if len(rows) == len(span):
        return batch
    images = [*batch.pixels.chunks([slice(row, row + 1) for row in rows])]
    none = torch.empty(0, *batch.pixels.size, 3, dtype=torch.uint8)
    return dataclasses.replace(batch, pixels=HeldPixels(torch.cat([none, *images])))


def list_and_encode(
    writer: IndexWriter,
    model: Model,
    dataset: Dataset,
    columns: Collection[str] | None,
    embedder: Embedder,
    workers: int | None,
    comm: Comm,
) -> Counter[str]:
    """Give the writer every piece, and return how many images and captions were encoded. The ranks share the work."""
    everything = range(len(dataset))
    spans = [everything[first : first + PIECE] for first in everything[::PIECE]][comm.rank :: comm.world]
    reader = _Reader(dataset, Transform.of(model.preprocess), model.tokenizer, known=writer.known(), columns=columns)
    encoded: Counter[str] = Counter()
    with (
        closing(Loader(reader, min(PIECE, len(dataset)), workers)) as loader,
        progress_bar(sum(map(len, spans)), "embedding", unit="sample") as bar,
        embedder.on_device(),
    ):
        for span, batch in zip(spans, loader.batches(spans), strict=True):
            if ids := batch.image_ids.tolist() + batch.caption_ids.tolist():
                embeddings = embedder.batch(_with_only_new_images(batch, span))
                writer.add_embeddings(ids, np.concatenate([embeddings["image"], embeddings["text"]]))
                encoded.update(images=len(batch.image_ids), captions=len(batch.caption_ids))
            writer.add_listing(span.start // PIECE, batch.rows)
            bar.update(len(span))
    return sum(map(Counter, comm.exchange("encoded", encoded)), Counter())
