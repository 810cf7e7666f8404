"""Computes the embeddings that stay the same for a whole run: those of a locked tower, and those of a teacher."""

import gc
from collections.abc import Sequence
from pathlib import Path

import torch

from dsclip.data.find.dataset import Dataset
from dsclip.data.read.cache import Cache
from dsclip.data.read.python_data import PythonRows
from dsclip.dist.comm import Comm
from dsclip.dist.machine import ranks_on_node
from dsclip.embeddings.job import EmbeddingJob
from dsclip.migrate.models import upgrade_teacher
from dsclip.models.loading.load import load_trained_model
from dsclip.models.model import Model
from dsclip.models.towers.pair import SIDES
from dsclip.run.spec import RunSpec
from dsclip.run.teacher import AlignmentFit
from dsclip.step.assemble import Precomputed, choose_tf32
from dsclip.step.terms.distill import DistillTerm
from dsclip.storage.checkpoint import Checkpoint
from dsclip.storage.embedding_store import EmbeddingStore
from dsclip.storage.store_cache import StoreCache


def precompute(spec: RunSpec, out: Path, checkpoint: Checkpoint | None, chunk_size: int, comm: Comm) -> Precomputed:
    """Runs the locked towers and the teacher over the data, unless their embeddings are stored already.

    `chunk_size` is the number of images that go through a tower at once. Every rank must call it.
    """
    config, settings = spec.config, spec.settings
    is_single_node = ranks_on_node() == comm.world
    default_folder = (Cache(config.data).folder if is_single_node else out) / "embeddings"
    store_cache = StoreCache(Path(config.data.embeddings_dir or default_folder).expanduser(), Cache(config.data).limit)
    precision = settings.autocast_dtype or settings.weights_dtype
    autocast_dtype = None if precision == torch.float32 else precision
    choose_tf32(config, settings)

    def embed_and_store(
        model: Model, sides: Sequence[str], model_label: str, dataset: Dataset = spec.training
    ) -> EmbeddingStore:
        """Returns the store of this model's embeddings of the dataset, which it fills first if need be."""
        job = EmbeddingJob(model, dataset, sides, chunk_size, config.data.workers, comm, autocast_dtype)
        # Training checks each sample against the store as it reads it. Evaluation does not, and data from Python has
        # no modification time, so for these two the samples are compared with the store now.
        compares_samples = dataset is not spec.training or dataset.parts[0].kind == PythonRows.kind
        return job.open_store(store_cache, out, f"running the {model_label}", compares_samples)

    def locked_tower_store(side: str, dataset: Dataset) -> EmbeddingStore:
        """Returns the store of a locked tower's embeddings or, if a head trains on top of it, of the head's inputs."""
        has_head = side in spec.workload.trained_sides
        model = spec.model.without_head(side) if has_head else spec.model
        return embed_and_store(model, [side], f"locked {side} tower", dataset)

    stores = {side: locked_tower_store(side, spec.training) for side in spec.workload.precomputed_sides}
    sides_with_heads = [side for side in stores if side in spec.workload.trained_sides]
    validation, classification = spec.datasets.validation, spec.datasets.classification
    validation_stores = {side: locked_tower_store(side, validation) for side in sides_with_heads if validation}
    zero_shot_stores = {}
    if classification and "image" in sides_with_heads:
        zero_shot_stores["image"] = locked_tower_store("image", classification)
    evaluation_stores = (validation_stores, zero_shot_stores)
    store_descriptions = [f"the locked {side} tower's embeddings, in {store.folder}" for side, store in stores.items()]
    if not spec.workload.teacher:
        summary = {"stored": "; ".join(store_descriptions)} if store_descriptions else {}
        return Precomputed(stores, summary=summary, evaluation_stores=evaluation_stores)

    teacher_model = load_trained_model(spec.workload.teacher, is_recorded=bool(checkpoint))
    teacher_store = embed_and_store(teacher_model, SIDES, "teacher")
    if checkpoint:
        upgrade_teacher(checkpoint.manifest, teacher_model, teacher_store.manifest["model_key"])
    del teacher_model
    gc.collect()  # Free the teacher now, or the loader's workers would inherit its weights.
    alignment = AlignmentFit(spec, teacher_store, chunk_size, comm).alignment(checkpoint)
    distill = config.distill
    filter_store = teacher_store if config.filter.teacher else None
    term = DistillTerm(teacher_store, alignment, spec.workload.trained_sides, distill.weight, comm)
    teacher_name = " ".join(filter(None, [distill.teacher, distill.pretrained]))
    summary = {
        "teacher": f"{teacher_name}, weight {distill.weight:g}{'; it judges for the filter' if filter_store else ''}",
        "stored": "; ".join([*store_descriptions, f"the teacher's embeddings, in {teacher_store.folder}"]),
    }
    return Precomputed(
        stores=stores | {"teacher": teacher_store},
        terms=[term] if distill.weight else [],
        filter_store=filter_store,
        summary=summary,
        evaluation_stores=evaluation_stores,
    )
