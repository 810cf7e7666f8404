"""Fits the map from a teacher's embeddings to the student's targets, before the first step.

That linear map is the alignment. The teacher's embeddings are read from a store on disk.
"""

from contextlib import closing
from dataclasses import dataclass

import numpy as np
import torch

from dsclip.data.load.copy_filter import CopyFilter
from dsclip.data.load.loader import Loader
from dsclip.data.load.readers import TrainingReader
from dsclip.data.transform import Transform
from dsclip.dist.comm import Comm
from dsclip.embeddings.embedder import LOADER_BATCH_SIZE, Embedder
from dsclip.errors import require
from dsclip.models.towers.pair import SIDES
from dsclip.objective.alignment import Alignment
from dsclip.objective.tiles import TensorsBySide
from dsclip.run.spec import RunSpec
from dsclip.step.terms.distill import stored_alignment
from dsclip.storage.embedding_store import UNREADABLE, EmbeddingStore
from dsclip.utils.console import notice
from dsclip.utils.state import StoredCheckpoint

PAIRS_FOR_PCA = 16_384
"""How many pairs the principal directions are estimated from."""
PAIRS_PER_DIMENSION = 4
"""A rotation is fitted on this many pairs for each dimension of the student's embeddings."""
PROBED_PAIRS = 16
"""How many pairs are compared to find out whether both models share an embedding space."""
SAME_SPACE_COSINE = 0.5
"""The two models' embeddings have at least this mean cosine if one was made from the other. Otherwise it is near 0."""


@dataclass
class AlignmentFit:
    """Fits the alignment of one teacher to the run's model, which is the student."""

    spec: RunSpec
    store: EmbeddingStore
    chunk_size: int
    comm: Comm

    def alignment(self, checkpoint: StoredCheckpoint | None) -> Alignment:
        """Returns the checkpoint's alignment, or else fits a new one. The result is equal on every rank.

        If there is a checkpoint, the student must have its weights already.
        """
        comm, student_width = self.comm, self.spec.model.embed_dim
        if checkpoint and (saved_alignment := stored_alignment(checkpoint, self.store, student_width)):
            return saved_alignment
        if checkpoint:
            notice("The checkpoint was not trained with this teacher, which is now aligned to its weights.")
        if comm.rank == 0:
            is_trained = bool(checkpoint) or self.spec.model.origin == "pretrained"
            alignment = self._fit(is_trained)
        else:
            zero_matrix = torch.zeros(self.store.manifest["width"], student_width)
            alignment = Alignment(zero_matrix, torch.zeros(student_width), torch.zeros(student_width))
        comm.exchange("aligned")  # The ranks wait here, because a collective would time out during a long fit.
        # The other ranks hold zeros, so the sum broadcasts the first rank's alignment.
        return alignment.map_tensors(lambda tensor: comm.sum_(tensor.contiguous().to(comm.device)).cpu())

    def _fit(self, is_trained: bool) -> Alignment:
        """Returns the alignment that suits the student. `is_trained` says whether it has an embedding space already."""
        student_width = self.spec.model.embed_dim
        if not is_trained:
            return Alignment.principal(self._sampled_teacher_embeddings(), student_width)
        if self.store.manifest["width"] == student_width:
            teacher_embeddings, student_embeddings = self._teacher_and_student_embeddings(PROBED_PAIRS)
            mean_cosines = [(teacher_embeddings[side] * student_embeddings[side]).sum(1).mean() for side in SIDES]
            if all(cosine > SAME_SPACE_COSINE for cosine in mean_cosines):
                return Alignment.identity(student_width)
        return Alignment.nearest(*self._teacher_and_student_embeddings(PAIRS_PER_DIMENSION * student_width))

    def _teacher_embeddings(self, sample_ids: np.ndarray, caption_numbers: np.ndarray) -> TensorsBySide:
        return {side: torch.from_numpy(self.store.look_up(side, sample_ids, caption_numbers)) for side in SIDES}

    def _sampled_teacher_embeddings(self) -> TensorsBySide:
        """Returns the teacher's embeddings of random pairs from all over the data."""
        readable_ids = np.flatnonzero(self.store.checksums != UNREADABLE)
        require(len(readable_ids), "No sample can be read. `dsclip check` gives the causes.")
        rng = np.random.default_rng(0)
        sample_ids = np.sort(rng.choice(readable_ids, min(len(readable_ids), PAIRS_FOR_PCA), replace=False))
        caption_starts = self.store.caption_starts
        caption_counts = caption_starts[sample_ids + 1] - caption_starts[sample_ids]
        return self._teacher_embeddings(sample_ids, caption_numbers=rng.integers(caption_counts))

    def _teacher_and_student_embeddings(self, pair_count: int) -> tuple[TensorsBySide, TensorsBySide]:
        """Returns the teacher's and the student's embeddings of the run's first pairs, without augmentation."""
        student, positions = self.spec.model, range(min(pair_count, len(self.spec.training)))
        transform = Transform.of(student.preprocess)
        seed, copy_filter = self.spec.config.seed, CopyFilter.of(self.spec.datasets)
        reader = TrainingReader(
            self.spec.training, transform, student.tokenizer, seed, augment=False, copies=copy_filter
        )
        position_batches = [positions[start : start + LOADER_BATCH_SIZE] for start in positions[::LOADER_BATCH_SIZE]]
        teacher_embeddings, student_embeddings = [], []
        with (
            closing(Loader(reader, len(position_batches[0]), self.spec.config.data.workers)) as loader,
            Embedder.for_model(student, self.chunk_size, self.comm.single_rank()).on_device() as embedder,
        ):
            for batch in loader.batches(position_batches):
                sample_ids, caption_numbers = batch.sample_ids.numpy(), batch.caption_numbers.numpy()
                teacher_embeddings.append(self._teacher_embeddings(sample_ids, caption_numbers))
                student_arrays = embedder.embed_batch(batch)
                student_embeddings.append({side: torch.from_numpy(array) for side, array in student_arrays.items()})
        return _concatenated(teacher_embeddings), _concatenated(student_embeddings)


def _concatenated(embedding_batches: list[TensorsBySide]) -> TensorsBySide:
    return {side: torch.cat([embeddings[side] for embeddings in embedding_batches]) for side in SIDES}
