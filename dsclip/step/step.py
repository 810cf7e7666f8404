"""One training step. Its mode computes the gradient of its terms, and `update` applies it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from dsclip.config import TrainConfig
from dsclip.data.batch import Batch
from dsclip.engine.gradients import Gradients
from dsclip.engine.runtime import Engine
from dsclip.models.towers.pair import SIDES, Towers
from dsclip.objective import similarity
from dsclip.objective.relevance import most_similar, relevant_pairs
from dsclip.objective.temperature import Temperature
from dsclip.objective.tiles import Contrast, total
from dsclip.step.chunks import Chunking
from dsclip.step.gradcache import TowerPass, replay, unchanged
from dsclip.step.memory import Agreement, OutOfMemory
from dsclip.step.modes import Mode
from dsclip.step.passes import Shortcuts, padded_negatives, stored_similarity, text_pass, tower_pass
from dsclip.step.phases import Phases
from dsclip.step.statistics import BatchNormStatistics
from dsclip.step.terms.term import Term
from dsclip.step.work import NEGATIVES, Pairs, Pending, Work
from dsclip.storage.embeddings import EmbeddingStore
from dsclip.utils.comm import Comm
from dsclip.utils.seeds import derive_seed


@dataclass
class Step:
    config: TrainConfig
    mode: Mode
    terms: list[Term]
    chunking: Chunking
    towers: Towers
    engine: Engine
    temperature: Temperature
    comm: Comm
    phase: Phases
    shortcuts: Shortcuts
    judge: EmbeddingStore | None = None
    """The teacher's embeddings, if the relevance filter goes by them."""
    on_chunk: Callable[[str, int], None] = lambda side, rows: None
    """Told how many rows have just been through a tower."""

    def __post_init__(self) -> None:
        self.statistics = BatchNormStatistics(self.towers.statistics(), self.comm)
        self.gradients = Gradients(self.engine)
        self.agreement = Agreement(self.comm)

    def use(self, chunking: Chunking) -> None:
        """Cut the following steps into these chunks."""
        self.chunking = chunking
        self.towers.checkpoint(chunking.image_checkpointing, chunking.text_checkpointing)

    def gradient(self, batch: Batch, number: int) -> Pending:
        """Compute the gradient of step `number`. Nothing that a checkpoint holds changes until `update`."""
        with self.phase("embed"):
            work = self.work(batch, number)
        return self.mode.gradient(self, work)

    def update(self, pending: Pending) -> dict[str, float]:
        """Apply the gradient, unless it overflowed, and return the step's metrics."""
        try:
            with self.phase("update"), self.gradients.undoable():
                return self._update(pending)
        except OutOfMemory as error:
            error.changed_nothing = not self.gradients.update_has_begun
            raise

    def _update(self, pending: Pending) -> dict[str, float]:
        metrics = {"loss": float(pending.contrast.loss), "logit_scale": float(self.temperature.scale)}
        images, texts = pending.embeddings["image"], pending.embeddings["text"]
        cosines = similarity.measure(images, texts, self.comm, deviation=self.temperature.mode == "adaptive")

        self.temperature.take_gradient(pending.contrast)
        update = self.engine.step()
        if update.applied:
            self.temperature.after_update(cosines.negative_deviation, self._candidates())
            for term in self.terms:
                term.commit(pending, self.engine.updates)
            self.statistics.commit()
        else:
            self.statistics.roll_back()

        metrics |= {
            "lr": update.rate,
            "grad_norm": update.gradient_norm,
            "skipped": not update.applied,
            "positive_similarity": cosines.positive,
            "negative_similarity": cosines.negative,
            "embedding_spread": cosines.spread,
            "filtered_pairs": 0 if pending.relevant is None else int(self.comm.sum_((~pending.relevant).sum())),
        }
        for term in self.terms:
            metrics |= term.metrics(pending)
        if self.engine.settings.precision == "fp16":
            metrics["loss_scale"] = self.engine.loss_scale
        return metrics

    def forward_passes(self, side: str) -> int:
        """How often a pair goes through this tower in one step, if no graph is kept."""
        if side not in self.towers.trained_sides:
            return int(side not in self.shortcuts.stored)
        return self.mode.forward_passes(side) + sum(side in term.embedded_sides for term in self.terms)

    def work(self, batch: Batch, number: int) -> Work:
        """Cut the local batch into each tower's chunks."""
        work = Work(number, batch, trained={}, locked={})
        towers = {side: tower_pass(self, side, batch) for side in SIDES}
        for side in towers.keys() - self.shortcuts.stored:
            towers[side].on_chunk = partial(self.on_chunk, side)
        work.negatives = padded_negatives(batch, self.comm) if self.config.data.negatives_per_pair else None
        if work.negatives:
            towers[NEGATIVES] = text_pass(self, work.negatives.tokens)
        for side, tower in towers.items():
            tower.seed = derive_seed(self.config.seed, "dropout", number, self.comm.rank, side)
            tower.around_embed = self.around_forward
            tower.is_replayed = ("text" if side == NEGATIVES else side) in self.towers.trained_sides
            passes = work.trained if tower.is_replayed else work.locked
            passes[side] = tower
        return work

    def abandon(self) -> None:
        """Undo what a step that broke off has done: drop its gradient, and restore BatchNorm's statistics."""
        self.gradients.drop()
        self.statistics.roll_back()

    @contextmanager
    def rehearsing(self) -> Iterator[None]:
        """Within the block each term is at its largest, and `gradients.rehearse_update` stands for `update`."""
        with ExitStack() as stack:
            stack.enter_context(self.gradients.rehearsing())
            for term in self.terms:
                stack.enter_context(term.at_its_largest())
            yield
        self.statistics.roll_back()

    def around_forward(self) -> AbstractContextManager[None]:
        """Below ZeRO 3 a forward pass has no collective, so ranks can agree afterwards that memory ran out."""
        return self.agreement() if self.engine.settings.stage < 3 else nullcontext()

    def around_backward(self) -> AbstractContextManager[None]:
        """The same for backward passes, which have none below ZeRO 2."""
        return self.agreement() if self.engine.settings.stage < 2 else nullcontext()

    # What the modes are made of.

    def prepare(self, work: Work) -> None:
        """Do all that comes before the first graph: embed with the locked towers, and let the terms begin."""
        work.locked_embeddings = {side: tower.embed() for side, tower in work.locked.items()}
        for term in self.terms:
            term.prepare(work)

    def begin_scoring(self, work: Work) -> None:
        """Tell each term that the captions' embeddings are in `work.keys`, and that the images come chunk by chunk."""
        for term in self.terms:
            term.begin_scoring(work)

    def relevant(self, work: Work, pairs: Pairs) -> Tensor | None:
        """Which of these pairs the relevance filter lets through. None while it is off."""
        config, comm = self.config.filter, pairs.comm
        if self.judge:
            return most_similar(stored_similarity(self.judge, work.batch, pairs.rows, comm.device), config, comm)
        return relevant_pairs(pairs.embeddings["image"], pairs.embeddings["text"], config, work.number, comm)

    def contrast(self, pairs: Pairs) -> Iterator[Contrast]:
        """The parts of the loss of these pairs, term after term."""
        for term in self.terms:
            yield from term.contrast(pairs)

    def replay(self, gradients: Sequence[tuple[TowerPass, Tensor]]) -> None:
        """Take cached gradients backward, chunk by chunk."""
        # The first pass has already moved BatchNorm's statistics.
        with self.around_backward(), unchanged(self.towers.statistics()):
            replay(gradients, self.engine.backward)

    def backward(self, pairs: Pairs) -> Contrast:
        """Score embeddings that have a graph, and take them backward at once. Returns only the scalars."""
        contrast = total(self.contrast(pairs))
        gradients, contrast.gradients = contrast.gradients, {}
        chunk = [(rows, gradients[side]) for side, rows in pairs.embeddings.items() if rows.requires_grad]
        with unchanged(self.towers.statistics()):  # checkpointed blocks run forward again
            self.engine.backward(chunk)
        return contrast

    def _candidates(self) -> int:
        """How many captions an image chooses among."""
        in_batch = self.mode.candidates(self.engine.settings.batch, self.chunking)
        return in_batch + sum(term.extra_candidates() for term in self.terms)
