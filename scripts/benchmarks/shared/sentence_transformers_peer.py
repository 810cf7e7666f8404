"""sentence-transformers' cached loss, on dsclip's first weights and on dsclip's batches.

The loop does what its Trainer does in a step, and nothing else.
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
"""The flags under which dsclip takes the same step."""
MISSING = "sentence-transformers is not installed. In dsclip's folder, run: pip install '.[benchmarks]'"
Piece = tuple[dict[str, Any], list[str]]
"""A chunk's images as the model takes them, and their captions."""


def is_installed() -> bool:
    return importlib.util.find_spec("sentence_transformers") is not None


def write_first_weights(model: str, folder: Path) -> None:
    from dsclip.config import ModelConfig
    from dsclip.models.formats import open_clip_folder
    from dsclip.models.loading.load import load_model

    loaded = load_model(ModelConfig(name=model))
    open_clip_folder.write(folder, loaded, loaded.state_dict())


def export(model: str, folder: Path) -> Path:
    """The weights that a run of this model starts from, through `dsclip export --format transformers`."""
    in_own_process(write_first_weights, model, folder / "first")
    dsclip("export", folder / "first", "--format", "transformers", "--out", folder / "exported")
    return folder / "exported"


class Peer:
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

    def pieces(self, shards: str, workers: int) -> Iterable[Piece]:
        """The samples of dsclip's steps, a chunk at a time, so that all workers share in a batch as open_clip's do."""
        from dsclip.config import DataConfig
        from dsclip.data.find.resolver import open_dataset

        dataset = open_dataset(shards, DataConfig(workers=0))
        order = dataset.order(seed=0)

        def read(positions: list[int]) -> Piece:
            samples = [dataset.read(next(order.candidates(position))) for position in positions]
            images = self.model.preprocess([Image.open(io.BytesIO(sample.image)) for sample in samples])
            return dict(images), [sample.captions[0] for sample in samples]

        options = {"num_workers": workers, "collate_fn": read, "pin_memory": self._device == "cuda"}
        return torch.utils.data.DataLoader(range(10**9), self._loss.mini_batch_size, **options)

    def gradient(self, pieces: Iterable[Piece]) -> torch.Tensor:
        """Leave the gradient of the batch of these pieces in the model, and return its loss."""
        from sentence_transformers.util import batch_to_device

        images, captions = zip(*pieces, strict=True)
        pixels = torch.cat([each["pixel_values"].to(self._device, non_blocking=True) for each in images])
        texts = batch_to_device(dict(self.model.preprocess(list(itertools.chain(*captions)))), self._device)
        loss = self._loss([images[0] | {"pixel_values": pixels}, texts], labels=None)
        self._scaler.scale(loss).backward()
        self._scaler.unscale_(self._optimizer)
        return loss.detach()

    def steps(self, pieces: Iterable[Piece], chunks: int) -> Iterator[dict[str, torch.Tensor]]:
        """Train on batches of so many chunks, and yield each step's metrics."""
        pieces = iter(pieces)
        while True:
            loss = self.gradient(itertools.islice(pieces, chunks))
            norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
            self._scaler.step(self._optimizer)
            self._scaler.update()
            self._optimizer.zero_grad()
            yield {"loss": loss, "grad_norm": norm}
