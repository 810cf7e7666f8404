"""A run's training data: its identity, its reader, and its bad samples."""

import dataclasses
import math
from collections import deque
from typing import Any

import torch

from dsclip.config import SMALL_MODEL, TrainConfig
from dsclip.data.dataset import Dataset
from dsclip.data.images import Transform
from dsclip.data.loader import Batch
from dsclip.data.readers import TrainingReader
from dsclip.data.sample import describe_fault
from dsclip.data.sources.discovery import open_dataset
from dsclip.data.sources.synthetic import Synthetic
from dsclip.errors import UserError
from dsclip.models.model import Model
from dsclip.storage.run_folder import BAD_SAMPLES, RunFolder
from dsclip.utils.comm import Comm
from dsclip.utils.console import notice

MIN_BAD_SAMPLES = 10
RECENT_SAMPLES = 20_000


def too_many_bad(bad: int, seen: int, limit: float) -> bool:
    """Whether so many bad samples stop a run."""
    return bad >= MIN_BAD_SAMPLES and bad > limit * seen


def with_default_model(config: TrainConfig) -> TrainConfig:
    """In a run without data, the default model is the small one."""
    model = config.model
    if config.data.train or model.name or model.pretrained or model.image_tower or model.text_tower:
        return config
    return dataclasses.replace(config, model=dataclasses.replace(model, name=SMALL_MODEL))


class TrainingData:
    def __init__(
        self,
        config: TrainConfig,
        global_batch: int,
        comm: Comm,
        scope: str | None = None,
        began_as: dict[str, Any] | None = None,
    ) -> None:
        """`began_as` is the stored identity of a run that resumes."""
        self._config, self._global_batch, self._comm, self.scope = config, global_batch, comm, scope
        self._recent_bad: deque[int] = deque(maxlen=math.ceil(RECENT_SAMPLES / global_batch))
        if config.data.train:
            self.dataset = open_dataset(config.data.train, config.data, comm, scope=scope)
        else:
            notice("No --data.train was given, so this run uses built-in synthetic images.")
            self.dataset = Dataset([Synthetic()])

    def __len__(self) -> int:
        """The samples in an epoch."""
        return len(self.dataset)

    def identity(self) -> dict[str, Any]:
        """What may not change about the data when a run resumes."""
        return {"data": self.dataset.fingerprint()}

    def reader(self, model: Model) -> TrainingReader:
        """What the loader's workers run."""
        transform = Transform.of(model.preprocess)
        return TrainingReader(self.dataset, transform, model.tokenizer, self._config.seed, self._config.data.augment)

    def summary(self, steps: int) -> dict[str, str]:
        """The summary's lines about the data."""
        if self._global_batch > len(self):
            notice(f"The batch is larger than the {len(self):,} samples, so each pair meets copies of itself.")
        return {"data": self.dataset.describe()}

    def account_for(self, batch: Batch, number: int, folder: RunFolder) -> dict[str, int]:
        """Record all ranks' bad samples, stop if they are too many, and return the step's metrics about the data."""
        comm = self._comm
        bad, truncated = comm.sum_(torch.tensor([len(batch.bad), batch.truncated], device=comm.device)).tolist()
        faults = [fault for found in comm.exchange("bad", batch.bad) for fault in found] if bad else []
        folder.append(BAD_SAMPLES, [{"step": number} | fault for fault in faults])
        self._check_bad(faults, folder.path / BAD_SAMPLES)
        return {"bad_samples": bad, "truncated_captions": truncated}

    def _check_bad(self, bad: list[dict[str, str]], listing: object) -> None:
        if bad and not any(self._recent_bad):
            notice(f"A bad sample was replaced. {describe_fault(bad[0])} See {listing}.")
        self._recent_bad.append(len(bad))
        count, seen = sum(self._recent_bad), len(self._recent_bad) * self._global_batch
        limit = self._config.data.max_bad_share
        if bad and too_many_bad(count, seen, limit):
            raise UserError(
                f"{count:,} of the last {seen:,} samples were bad, above --data.max_bad_share {limit:g}.\n"
                f"{describe_fault(bad[0])}\n{listing} lists them, and `dsclip check` finds them all."
            )
