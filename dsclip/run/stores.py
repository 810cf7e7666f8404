"""Opens the embedding stores that a run reads, and fills those that no earlier process has filled.

A store is a folder of embeddings that do not change during the run, such as those of a locked (frozen) tower.
"""

from collections.abc import Sequence
from pathlib import Path

import torch

from dsclip.data.find.dataset import Dataset
from dsclip.data.read.cache import Cache
from dsclip.data.read.python_data import PythonRows
from dsclip.dist.comm import Comm
from dsclip.dist.machine import ranks_on_node
from dsclip.embeddings.embedder import Embedder
from dsclip.embeddings.job import EmbeddingJob
from dsclip.models.model import Model
from dsclip.run.spec import RunSpec
from dsclip.storage.embedding_store import EmbeddingStore
from dsclip.storage.store_cache import StoreCache

StoresBySide = dict[str, EmbeddingStore]


class StoreOpener:
    """Embeds data sets in the run's precision, into the run's folder of stores. Every rank must call its methods."""

    def __init__(self, spec: RunSpec, out: Path, chunk_size: int, comm: Comm) -> None:
        """`out` is the run's folder, and `chunk_size` the number of images that go through a tower at once."""
        self._spec, self._run_path, self._chunk_size, self._comm = spec, out, chunk_size, comm
        data = spec.config.data
        is_single_node = ranks_on_node() == comm.world
        # Several nodes are known to share only the run's folder.
        default_folder = (Cache(data).folder if is_single_node else out) / "embeddings"
        stores_folder = Path(data.embeddings_dir or default_folder).expanduser()
        self._store_cache = StoreCache(stores_folder, limit_bytes=Cache(data).limit_bytes)
        compute_dtype = spec.settings.autocast_dtype or spec.settings.weights_dtype
        self._autocast_dtype = None if compute_dtype == torch.float32 else compute_dtype

    def embedder(self, model: Model, comm: Comm) -> Embedder:
        """Returns an embedder for this model, with the chunk size and the precision that the stores are made with."""
        return Embedder.for_model(model, self._chunk_size, comm, self._autocast_dtype)

    def open(self, model: Model, sides: Sequence[str], model_label: str, dataset: Dataset) -> EmbeddingStore:
        """Returns the store of this model's embeddings of the data set. `model_label` is for the progress bar."""
        is_evaluation_data = dataset in (self._spec.datasets.validation, self._spec.datasets.classification)
        job = EmbeddingJob(
            model,
            dataset,
            sides,
            chunk=self._chunk_size,
            workers=self._spec.config.data.workers,
            comm=self._comm,
            autocast=self._autocast_dtype,
            # Several sources may share their images, as when each has captions in another language.
            merges_images=is_evaluation_data and len(dataset.sources) > 1,
        )
        # Training checks each sample against the store as it reads it. Evaluation does not, and data from Python has
        # no modification time, so for these two the samples are compared with the store now.
        is_from_python = dataset.parts[0].kind == PythonRows.kind
        compares_samples = is_evaluation_data or is_from_python
        return job.open_store(self._store_cache, self._run_path, f"running the {model_label}", compares_samples)

    def open_for_locked_tower(self, side: str, dataset: Dataset) -> EmbeddingStore:
        """Returns the store of a locked tower's embeddings or, if a head trains on top of it, of the head's inputs."""
        has_head = side in self._spec.workload.trained_sides
        model = self._spec.model.without_head(side) if has_head else self._spec.model
        return self.open(model, [side], f"locked {side} tower", dataset)

    def open_for_evaluation(self) -> tuple[StoresBySide, StoresBySide]:
        """Returns the locked towers' stores for the validation data, and for the zero-shot data."""
        workload, datasets = self._spec.workload, self._spec.datasets
        # Captions are quick to embed, and are stored only as the inputs of a head.
        sides = [side for side in workload.precomputed_sides if side == "image" or side in workload.trained_sides]
        validation_stores, zero_shot_stores = {}, {}
        if datasets.validation:
            validation_stores = {side: self.open_for_locked_tower(side, datasets.validation) for side in sides}
        if datasets.classification and "image" in sides:
            zero_shot_stores = {"image": self.open_for_locked_tower("image", datasets.classification)}
        return validation_stores, zero_shot_stores
