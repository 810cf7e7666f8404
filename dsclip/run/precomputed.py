"""The embeddings that a run computes once, before its first step: a locked tower's, and a teacher's."""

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
from dsclip.storage.shelf import Shelf


def precompute(spec: RunSpec, out: Path, checkpoint: Checkpoint | None, chunk: int, comm: Comm) -> Precomputed:
    """Run these towers over the data, unless an earlier process has. Every rank must call it."""
    config, settings = spec.config, spec.settings
    default = (Cache(config.data).folder if ranks_on_node() == comm.world else out) / "embeddings"
    shelf = Shelf(Path(config.data.embeddings_dir or default).expanduser(), Cache(config.data).limit)
    precision = settings.autocast_dtype or settings.weights_dtype
    autocast = None if precision == torch.float32 else precision
    choose_tf32(config, settings)

    def stored(model: Model, sides: Sequence[str], what: str, dataset: Dataset = spec.training) -> EmbeddingStore:
        job = EmbeddingJob(model, dataset, sides, chunk, config.data.workers, comm, autocast)
        # Training checks each sample against its store, and scoring does not. A program's data has no time to go by.
        compares_samples = dataset is not spec.training or dataset.parts[0].kind == PythonRows.kind
        return job.on_shelf(shelf, out, f"running the {what}", compares_samples)

    def locked(side: str, dataset: Dataset) -> EmbeddingStore:
        has_head = side in spec.workload.trained_sides
        return stored(spec.model.before_head(side) if has_head else spec.model, [side], f"locked {side} tower", dataset)

    stores = {side: locked(side, spec.training) for side in spec.workload.stored_sides}
    heads = [side for side in stores if side in spec.workload.trained_sides]
    validation, classification = spec.sides.validation, spec.sides.classification
    for_scores = (
        {side: locked(side, validation) for side in heads if validation},
        {side: locked(side, classification) for side in heads if classification and side == "image"},
    )
    places = [f"the locked {side} tower's embeddings, in {store.folder}" for side, store in stores.items()]
    if not spec.workload.teacher:
        return Precomputed(stores, summary={"stored": "; ".join(places)} if places else {}, for_scores=for_scores)

    teacher_model = load_trained_model(spec.workload.teacher, is_recorded=bool(checkpoint))
    teacher = stored(teacher_model, SIDES, "teacher")
    if checkpoint:
        upgrade_teacher(checkpoint.manifest, teacher_model, teacher.manifest["model_key"])
    del teacher_model
    gc.collect()  # before the loader's workers inherit its weights
    alignment = AlignmentFit(spec, teacher, chunk, comm).alignment(checkpoint)
    distill, judge = config.distill, teacher if config.filter.teacher else None
    term = DistillTerm(teacher, alignment, spec.workload.trained_sides, distill.weight, comm)
    name = " ".join(filter(None, [distill.teacher, distill.pretrained]))
    summary = {
        "teacher": f"{name}, weight {distill.weight:g}{'; it judges for the filter' if judge else ''}",
        "stored": "; ".join([*places, f"the teacher's embeddings, in {teacher.folder}"]),
    }
    return Precomputed(stores | {"teacher": teacher}, [term] if distill.weight else [], judge, summary, for_scores)
