"""sentence-transformers' cached loss, on dsclip's first weights and on dsclip's batches.

The loop does what its Trainer does in a step, and nothing else.
"""

import importlib.util
import io
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from common import dsclip, in_own_process
from PIL import Image

SCALE = 14.29
SAME_LOSS = {"temperature.mode": "fixed", "temperature.start": 1 / SCALE, "data.augment": False}
"""The flags under which dsclip takes the same step."""
MISSING = "sentence-transformers is not installed. In dsclip's folder, run: pip install '.[benchmarks]'"
Features = list[dict[str, Any]]


def is_installed() -> bool:
    return importlib.util.find_spec("sentence_transformers") is not None


def _write_first_weights(model: str, folder: Path) -> None:
    from dsclip.config import ModelConfig
    from dsclip.models.formats import open_clip_folder
    from dsclip.models.load import load_model

    loaded = load_model(ModelConfig(name=model), seed=0)
    open_clip_folder.write(folder, loaded, loaded.state_dict())


def export(model: str, folder: Path) -> Path:
    """The weights that a run of this model starts from, through `dsclip export --format transformers`."""
    in_own_process(_write_first_weights, model, folder / "first")
    dsclip("export", folder / "first", "--format", "transformers", "--out", folder / "exported")
    return folder / "exported"


class Peer:
    def __init__(self, exported: Path, chunk: int, precision: str = "fp32") -> None:
        from sentence_transformers import SentenceTransformer
        from sentence_transformers.sentence_transformer.losses import CachedMultipleNegativesRankingLoss

        self._device = "cuda" if torch.cuda.is_available() else "cpu"
        self.model = SentenceTransformer(str(exported), device=self._device).train()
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

    def batches(self, shards: str, batch: int, workers: int) -> Iterable[Features]:
        """The samples of dsclip's steps, through the model's own processor."""
        from dsclip.config import DataConfig
        from dsclip.data.sources.discovery import open_dataset

        dataset = open_dataset(shards, DataConfig(workers=0))
        order = dataset.order(seed=0)

        def read(positions: list[int]) -> Features:
            samples = [dataset.read(next(order.candidates(position))) for position in positions]
            images = [Image.open(io.BytesIO(sample.image)) for sample in samples]
            return [self.model.preprocess(images), self.model.preprocess([sample.captions[0] for sample in samples])]

        # A whole batch of fp32 pixels waits for each worker, so a large batch gets few of them.
        workers = min(workers, max(1, 16384 // batch))
        options = {"num_workers": workers, "prefetch_factor": 1 if workers else None, "collate_fn": read}
        return torch.utils.data.DataLoader(range(10**9), batch, pin_memory=self._device == "cuda", **options)

    def gradient(self, features: Features) -> torch.Tensor:
        """Leave the batch's gradient in the model, and return its loss."""
        from sentence_transformers.util import batch_to_device

        loss = self._loss([batch_to_device(dict(column), self._device) for column in features], labels=None)
        self._scaler.scale(loss).backward()
        self._scaler.unscale_(self._optimizer)
        return loss.detach()

    def steps(self, batches: Iterable[Features]) -> Iterator[dict[str, torch.Tensor]]:
        """Train, and yield each step's metrics."""
        for features in batches:
            loss = self.gradient(features)
            norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
            self._scaler.step(self._optimizer)
            self._scaler.update()
            self._optimizer.zero_grad()
            yield {"loss": loss, "grad_norm": norm}
