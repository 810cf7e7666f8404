"""Chooses, before the first step, how a teacher's embeddings become the student's targets."""

from contextlib import closing
from dataclasses import dataclass

import numpy as np
import torch

from dsclip.data.load.copy_filter import CopyFilter
from dsclip.data.load.loader import Loader
from dsclip.data.load.readers import TrainingReader
from dsclip.data.transform import Transform
from dsclip.dist.comm import Comm
from dsclip.embeddings.embedder import LOADED_AT_ONCE, Embedder
from dsclip.errors import require
from dsclip.models.towers.pair import SIDES
from dsclip.objective.alignment import Alignment, Sides
from dsclip.run.spec import RunSpec
from dsclip.step.terms.distill import stored_alignment
from dsclip.storage.embedding_store import UNREADABLE, EmbeddingStore
from dsclip.utils.console import notice
from dsclip.utils.state import Stored

PRINCIPAL_PAIRS = 16_384
PAIRS_PER_DIMENSION = 4
"""For fitting a rotation, times the student's width."""
PROBED_PAIRS = 16
SAME_SPACE = 0.5
"""The least mean cosine of the two models' embeddings if one was made from the other. Otherwise it is near 0."""


@dataclass
class AlignmentFit:
    """Fits the alignment of one teacher to the run's model, which is the student."""

    spec: RunSpec
    store: EmbeddingStore
    chunk: int
    comm: Comm

    def alignment(self, checkpoint: Stored | None) -> Alignment:
        """The run's own, or else a new one, equal on every rank. The student has the checkpoint's weights."""
        comm, width = self.comm, self.spec.model.embed_dim
        if checkpoint and (stored := stored_alignment(checkpoint, self.store, width)):
            return stored
        if checkpoint:
            notice("The checkpoint was not trained with this teacher, which is now aligned to its weights.")
        if comm.rank == 0:
            own = self._fit(is_trained=bool(checkpoint) or self.spec.model.origin == "pretrained")
        else:
            own = Alignment(torch.zeros(self.store.manifest["width"], width), torch.zeros(width), torch.zeros(width))
        comm.exchange("aligned")  # which waits for any time, unlike a collective
        return Alignment(*(comm.sum_(part.contiguous().to(comm.device)).cpu() for part in vars(own).values()))

    def _fit(self, is_trained: bool) -> Alignment:
        width = self.spec.model.embed_dim
        if not is_trained:
            return Alignment.principal(self._teachers_across_the_data(), width)
        if self.store.manifest["width"] == width:
            teachers, students = self._both_models(PROBED_PAIRS)
            if all((teachers[side] * students[side]).sum(1).mean() > SAME_SPACE for side in SIDES):
                return Alignment.identity(width)
        return Alignment.nearest(*self._both_models(PAIRS_PER_DIMENSION * width))

    def _teachers(self, samples: np.ndarray, caption_numbers: np.ndarray) -> Sides:
        return {side: torch.from_numpy(self.store.look_up(side, samples, caption_numbers)) for side in SIDES}

    def _teachers_across_the_data(self) -> Sides:
        readable = np.flatnonzero(self.store.checksums != UNREADABLE)
        require(len(readable), "No sample can be read. `dsclip check` gives the causes.")
        rng = np.random.default_rng(0)
        samples = np.sort(rng.choice(readable, min(len(readable), PRINCIPAL_PAIRS), replace=False))
        starts = self.store.caption_starts
        return self._teachers(samples, rng.integers(starts[samples + 1] - starts[samples]))

    def _both_models(self, pairs: int) -> tuple[Sides, Sides]:
        """The teacher's and the student's embeddings of the run's first pairs, without augmentation."""
        student, positions = self.spec.model, range(min(pairs, len(self.spec.training)))
        transform = Transform.of(student.preprocess)
        seed, copies = self.spec.config.seed, CopyFilter.of(self.spec.sides)
        reader = TrainingReader(self.spec.training, transform, student.tokenizer, seed, augment=False, copies=copies)
        parts = [positions[first : first + LOADED_AT_ONCE] for first in positions[::LOADED_AT_ONCE]]
        teachers, students = [], []
        with (
            closing(Loader(reader, len(parts[0]), self.spec.config.data.workers)) as loader,
            Embedder.of(student, self.chunk, self.comm.alone()).on_device() as embedder,
        ):
            for batch in loader.batches(parts):
                teachers.append(self._teachers(batch.sample_ids.numpy(), batch.caption_numbers.numpy()))
                students.append({side: torch.from_numpy(rows) for side, rows in embedder.batch(batch).items()})
        return _joined(teachers), _joined(students)


def _joined(parts: list[Sides]) -> Sides:
    return {side: torch.cat([part[side] for part in parts]) for side in SIDES}
