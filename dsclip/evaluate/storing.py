"""Runs a model once over a data set, into the embedding store. The ranks share the work, and need no collective."""

import zlib
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dsclip.data.batch import Batch
from dsclip.data.dataset import Dataset
from dsclip.data.loader import Loader
from dsclip.data.readers import EvaluationReader
from dsclip.data.room import Room
from dsclip.data.transform import Transform
from dsclip.data.workers import worker_count
from dsclip.errors import require
from dsclip.evaluate.embedding import Embedder
from dsclip.models.formats import probe
from dsclip.models.model import Model
from dsclip.step.chunks import Chunking
from dsclip.step.memory import OutOfMemory, is_out_of_memory
from dsclip.storage.embeddings import PIECE, UNREADABLE, EmbeddingStore, StoreWriter
from dsclip.utils.comm import Comm
from dsclip.utils.console import progress_bar
from dsclip.utils.seeds import derive_seed


def model_key(model: Model, sides: Sequence[str]) -> str:
    """Changes with anything about the model that changes these towers' embeddings."""
    weights = [
        zlib.crc32(tensor.contiguous().numpy().tobytes())
        for name, tensor in model.state_dict().items()
        if model.side_of(name) in sides
    ]
    # A copy of the model in another folder has the same key.
    architecture = model.architecture | {"text_cfg": model.architecture["text_cfg"] | {"hf_tokenizer_name": None}}
    inputs = Transform.of(model.preprocess), list(model.preprocess["mean"]), list(model.preprocess["std"])
    return f"{derive_seed(weights, architecture, inputs, probe.tokens(model.tokenizer).tolist()):016x}"


@dataclass
class Inference:
    """Within its block, some of a model's towers are on the device, outside any engine."""

    model: Model
    sides: Sequence[str]
    chunk: int
    """Images on the device at a time. It is halved if memory runs out."""
    device: torch.device
    autocast: torch.dtype | None = None

    def __enter__(self) -> "Inference":
        self._towers = self.model.towers().eval()
        for side in self.sides:
            getattr(self._towers, side).to(self.device)
        return self

    def __exit__(self, *_: object) -> None:
        self._towers.cpu()
        torch.cuda.empty_cache()

    def embed(self, batch: Batch) -> dict[str, np.ndarray]:
        """The embeddings of the batch's images and captions. Those of a bad sample's image are zeros."""
        while True:
            try:
                return {side: self._embed(side, batch) for side in self.sides}
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                if self.chunk == 1:
                    raise OutOfMemory("embedding") from None
                self.chunk //= 2

    def _encode(self, side: str, inputs: Tensor) -> Tensor:
        with torch.autocast(inputs.device.type, self.autocast, enabled=self.autocast is not None):
            return self._towers(side, inputs)

    def _embed(self, side: str, batch: Batch) -> np.ndarray:
        chunking = Chunking(self.chunk, self.chunk * self.model.context_length)
        embedder = Embedder(self._towers, self._encode, chunking, Comm(device=self.device))
        if side == "image":
            embeddings = embedder.images(batch.pixels).cpu()
            embeddings[batch.checksums == UNREADABLE] = 0
        elif batch.captions:
            distinct, copy_of = batch.tokens.unique(dim=0, return_inverse=True)
            embeddings = embedder.captions(distinct).cpu()[copy_of]
        else:
            embeddings = torch.zeros(0, self.model.embed_dim)
        require(embeddings.isfinite().all(), f"{self.model.name} gives embeddings that are not finite.")
        return embeddings.numpy()


@dataclass
class Storing:
    """The job of embedding every image or every caption of a data set, or both."""

    model: Model
    dataset: Dataset
    sides: Sequence[str]
    chunk: int
    workers: int | None
    comm: Comm
    autocast: torch.dtype | None = None
    lists_samples: bool = False
    """Whether to write each sample's name and captions too."""
    notes: dict[str, Any] = field(default_factory=dict)
    """More entries for the manifest."""

    def __post_init__(self) -> None:
        self._model_key = model_key(self.model, self.sides)
        made_from = (self._model_key, self.dataset.version(), list(self.sides), self.autocast, self.lists_samples)
        self.key = self.comm.exchange("store", f"{derive_seed(*made_from):016x}")[0]

    def into(self, folder: Path, label: str) -> EmbeddingStore:
        """Embed whatever the folder lacks. Every rank must call it."""
        comm, is_first = self.comm, self.comm.rank == 0
        sizes = {"samples": len(self.dataset), "width": self.model.embed_dim, "sides": list(self.sides)}
        writer = StoreWriter(folder, {"key": self.key, "model_key": self._model_key} | sizes | self.notes)
        missing = comm.exchange("store", writer.begin() if is_first else None)[0]
        if own := missing[comm.rank :: comm.world]:
            writer.require_disk_space(len(missing))
            self._write_pieces(writer, own, label)
        comm.exchange("store")
        if is_first:
            writer.finish()
        comm.exchange("store")
        return EmbeddingStore(folder)

    def _write_pieces(self, writer: StoreWriter, indices: list[int], label: str) -> None:
        model, dataset = self.model, self.dataset
        reader = EvaluationReader(dataset, Transform.of(model.preprocess), model.tokenizer)
        rows = min(PIECE, len(dataset))
        room = None if "image" in self.sides else Room.without_pixels(rows, worker_count(self.workers))
        spans = [range(len(dataset))[index * PIECE : (index + 1) * PIECE] for index in indices]
        with (
            closing(Loader(reader, rows, self.workers, room)) as loader,
            progress_bar(sum(map(len, spans)), label, unit="sample") as bar,
            Inference(model, self.sides, self.chunk, self.comm.device, self.autocast) as inference,
        ):
            for index, span, batch in zip(indices, spans, loader.batches(spans), strict=True):
                caption_counts = np.bincount(batch.sample_ids.numpy() - span.start, minlength=len(span))
                listed = self._listed(span, batch, caption_counts) if self.lists_samples else []
                writer.write_piece(index, inference.embed(batch), batch.checksums.numpy(), caption_counts, listed)
                bar.update(len(span))

    def _listed(self, span: range, batch: Batch, caption_counts: np.ndarray) -> list[dict[str, Any]]:
        captions, faults = iter(batch.captions), iter(batch.bad)
        rows: list[dict[str, Any]] = []
        for number, checksum, count in zip(span, batch.checksums.tolist(), caption_counts, strict=True):
            if checksum == UNREADABLE:
                rows.append(next(faults))
            else:
                rows.append(self.dataset.name(number) | {"captions": [next(captions) for _ in range(count)]})
        return rows
