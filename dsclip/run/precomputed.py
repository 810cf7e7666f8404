"""Computes the embeddings that stay the same for a whole run: those of a locked tower, and those of a teacher.

A locked tower is one whose weights do not train. Each set of embeddings is kept in a store, which is a folder on disk.
"""

import gc
from pathlib import Path

from dsclip.dist.comm import Comm
from dsclip.migrate.models import upgrade_teacher
from dsclip.models.loading.load import load_trained_model
from dsclip.models.towers.pair import SIDES
from dsclip.run.language import prepare_language_run
from dsclip.run.spec import RunSpec
from dsclip.run.stores import StoreOpener
from dsclip.run.teacher import AlignmentFit
from dsclip.step.assemble import Precomputed, choose_tf32
from dsclip.step.terms.distill import DistillTerm
from dsclip.storage.checkpoint import Checkpoint


def precompute(spec: RunSpec, out: Path, checkpoint: Checkpoint | None, chunk_size: int, comm: Comm) -> Precomputed:
    """Runs the locked towers and the teacher over the data, unless their embeddings are stored already.

    `chunk_size` is the number of images that go through a tower at once. Every rank must call it.
    """
    config = spec.config
    choose_tf32(config, spec.settings)
    opener = StoreOpener(spec, out, chunk_size, comm)
    is_resumed = bool(checkpoint)
    if spec.workload.original_clip:  # The run trains on sentences and their translations.
        return prepare_language_run(spec, spec.workload.original_clip, opener, out, is_resumed, comm)

    stores = {side: opener.open_for_locked_tower(side, spec.training) for side in spec.workload.precomputed_sides}
    evaluation_stores = opener.open_for_evaluation()
    store_descriptions = [f"the locked {side} tower's embeddings, in {store.folder}" for side, store in stores.items()]
    if not spec.workload.teacher:
        summary = {"stored": "; ".join(store_descriptions)} if store_descriptions else {}
        return Precomputed(stores, summary=summary, evaluation_stores=evaluation_stores)

    teacher_model = load_trained_model(spec.workload.teacher, is_recorded=is_resumed)
    teacher_store = opener.open(teacher_model, SIDES, "teacher", spec.training)
    if checkpoint:
        upgrade_teacher(checkpoint.manifest, teacher_model, teacher_store.manifest["model_key"])
    del teacher_model
    gc.collect()  # Free the teacher now, or the loader's workers would inherit its weights.
    alignment = AlignmentFit(spec, teacher_store, chunk_size, comm).alignment(checkpoint)
    distill = config.distill
    filter_store = teacher_store if config.filter.teacher else None
    distill_term = DistillTerm(teacher_store, alignment, spec.workload.trained_sides, distill.weight, comm)
    teacher_name = " ".join(filter(None, [distill.teacher, distill.pretrained]))
    filter_note = "; it judges for the filter" if filter_store else ""
    summary = {
        "teacher": f"{teacher_name}, weight {distill.weight:g}{filter_note}",
        "stored": "; ".join([*store_descriptions, f"the teacher's embeddings, in {teacher_store.folder}"]),
    }
    return Precomputed(
        stores=stores | {"teacher": teacher_store},
        terms=[distill_term] if distill.weight else [],
        filter_store=filter_store,
        summary=summary,
        evaluation_stores=evaluation_stores,
    )
