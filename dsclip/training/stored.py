"""The embeddings that a run computes once, before its first step."""

import gc
from collections.abc import Sequence
from pathlib import Path

import torch

from dsclip.config import TrainConfig
from dsclip.data.dataset import Dataset
from dsclip.data.sources.cache import Cache
from dsclip.engine.settings import Settings
from dsclip.evaluate.storing import Storing
from dsclip.models.load import load_trained_model
from dsclip.models.model import Model
from dsclip.models.names import about_the_teacher
from dsclip.models.towers.pair import SIDES
from dsclip.storage.embeddings import EmbeddingStore
from dsclip.utils.comm import Comm
from dsclip.utils.console import notice
from dsclip.utils.machine import ranks_on_node


class StoredEmbeddings:
    def __init__(self, config: TrainConfig, dataset: Dataset, settings: Settings, out: Path, comm: Comm) -> None:
        self._config, self._dataset, self._settings, self._comm = config, dataset, settings, comm
        on_one_node = ranks_on_node() == comm.world
        default = (Cache(config.data).folder if on_one_node else out) / "embeddings"
        self._folder = Path(config.data.embeddings_dir or default).expanduser()
        self.stores: dict[str, EmbeddingStore] = {}
        """By the locked tower that they stand in for."""
        self.teacher: EmbeddingStore | None = None

    def locked_side(self, model: Model, steps: int) -> str | None:
        """The tower whose embeddings never change, if the run sees enough of them again to gain by storing them."""
        config = self._config
        side = next((side for side in SIDES if not model.trained_parameters(side)), None)
        if not side or not config.step.shortcuts or steps * self._settings.batch <= len(self._dataset):
            return None
        if side == "image" and config.data.augment:
            notice(
                "The locked image tower runs at every step, since augmentation crops an image differently each time. "
                "With --data.augment false it runs once over the data, and later epochs are much faster."
            )
            return None
        return side

    def _store(self, model: Model, sides: Sequence[str], chunk: int, label: str) -> EmbeddingStore:
        precision = self._settings.autocast_dtype or self._settings.weights_dtype
        autocast = None if precision == torch.float32 else precision
        job = Storing(model, self._dataset, sides, chunk, self._config.data.workers, self._comm, autocast)
        return job.into(self._folder / job.key, label)

    def store_locked_tower(self, model: Model, side: str, chunk: int) -> None:
        """Run this tower over the data, unless an earlier process has. Every rank must call it."""
        self.stores[side] = self._store(model, [side], chunk, f"running the locked {side} tower")

    def store_teacher(self, chunk: int) -> EmbeddingStore:
        """The same for the teacher, which is loaded only for this."""
        with about_the_teacher():
            teacher = load_trained_model(self._config.distill.model)
        self.teacher = self._store(teacher, SIDES, chunk, "running the teacher")
        del teacher
        gc.collect()  # before the loader's workers inherit its weights
        return self.teacher

    def all(self) -> list[EmbeddingStore]:
        """Every store that the step takes embeddings from."""
        return [*self.stores.values(), *filter(None, [self.teacher])]

    def summary(self) -> dict[str, str]:
        """A line for each store."""
        lines = [f"the locked {side} tower's embeddings, in {store.folder}" for side, store in self.stores.items()]
        if self.teacher:
            lines.append(f"the teacher's embeddings, in {self.teacher.folder}")
        return {"stored": "; ".join(lines)} if lines else {}
