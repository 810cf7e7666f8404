"""Trains with sentence-transformers' cached loss, from dsclip's initial weights and on dsclip's batches.

The loop does what sentence-transformers' Trainer does in a step, and nothing else.
"""

import importlib.util
import io
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from scripts.benchmarks.shared.common import dsclip, in_own_process

SCALE = 14.29
SAME_LOSS = {"temperature.mode": "fixed", "temperature.start": 1 / SCALE, "data.augment": False}
"""The flags with which dsclip computes the same step as sentence-transformers."""
MISSING = "sentence-transformers is not installed. In dsclip's folder, run: pip install '.[benchmarks]'"
Chunk = tuple[dict[str, Any], list[str]]
"""A chunk's preprocessed images, and their captions."""


def is_installed() -> bool:
    return importlib.util.find_spec("sentence_transformers") is not None


def write_initial_weights(model: str, folder: Path) -> None:
    """Writes the weights that a dsclip run of this model starts from, in open_clip's format."""
    from dsclip.config import ModelConfig
    from dsclip.models.formats import open_clip_folder
    from dsclip.models.loading.load import load_model

    loaded = load_model(ModelConfig(name=model))
    open_clip_folder.write(folder, loaded, loaded.state_dict())


def export(model: str, folder: Path) -> Path:
    """Writes the weights that a dsclip run starts from in transformers' format, and returns their folder."""
    in_own_process(write_initial_weights, model, folder / "first")
    dsclip("export", folder / "first", "--format", "transformers", "--out", folder / "exported")
    return folder / "exported"


class Peer:
    """A SentenceTransformer with its cached loss and its optimizer."""

    def __init__(self, exported: Path, chunk: int, precision: str = "fp32") -> None:
        from sentence_transformers import SentenceTransformer
        from sentence_transformers.sentence_transformer.losses import CachedMultipleNegativesRankingLoss

        self._device = "cuda" if torch.cuda.is_available() else "cpu"
        # On a GPU, transformers would download kernels. All trainers are timed with torch's own.
        options = {"device": self._device, "model_kwargs": {"use_kernels": False}}
        self.model = SentenceTransformer(str(exported), **options).train()
        if dtype := {"bf16": torch.bfloat16, "fp16": torch.float16}.get(precision):
            # Around the model, as its Trainer has it, since the replay runs inside the backward pass.
            self.model.forward = torch.autocast(self._device, dtype)(self.model.forward)
        self._loss = CachedMultipleNegativesRankingLoss(
            self.model,
            scale=SCALE,
            mini_batch_size=chunk,
            directions=("query_to_doc", "doc_to_query"),
            partition_mode="per_direction",
        )
        self._optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-6, fused=True)
        self._scaler = torch.amp.GradScaler(self._device, init_scale=2**8, enabled=precision == "fp16")

    def read_chunks(self, shards: str, workers: int) -> Iterable[Chunk]:
        """Returns a loader of the samples in dsclip's order. It yields chunks, so that all workers share in a batch."""
        from dsclip.config import DataConfig
        from dsclip.data.find.resolver import open_dataset

        dataset = open_dataset(shards, DataConfig(workers=0))
        order = dataset.order(seed=0)

        def read(positions: list[int]) -> Chunk:
            samples = [dataset.read(next(order.candidates(position))) for position in positions]
            images = self.model.preprocess([Image.open(io.BytesIO(sample.image)) for sample in samples])
            return dict(images), [sample.captions[0] for sample in samples]

        options = {"num_workers": workers, "collate_fn": read, "pin_memory": self._device == "cuda"}
        return torch.utils.data.DataLoader(range(10**9), self._loss.mini_batch_size, **options)

    def gradient(self, chunks: Iterable[Chunk]) -> torch.Tensor:
        """Accumulates the gradient of the batch that these chunks make up, and returns its loss."""
        from sentence_transformers.util import batch_to_device

        images, captions = zip(*chunks, strict=True)
        pixels = torch.cat([each["pixel_values"].to(self._device, non_blocking=True) for each in images])
        texts = batch_to_device(dict(self.model.preprocess(list(itertools.chain(*captions)))), self._device)
        loss = self._loss([images[0] | {"pixel_values": pixels}, texts], labels=None)
        self._scaler.scale(loss).backward()
        self._scaler.unscale_(self._optimizer)
        return loss.detach()

    def steps(self, chunks: Iterable[Chunk], chunks_per_step: int) -> Iterator[dict[str, torch.Tensor]]:
        """Trains without end, and yields each step's loss and gradient norm."""
        chunks = iter(chunks)
        while True:
            loss = self.gradient(itertools.islice(chunks, chunks_per_step))
            norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
            self._scaler.step(self._optimizer)
            self._scaler.update()
            self._optimizer.zero_grad()
            yield {"loss": loss, "grad_norm": norm}
