"""Scores a model on the validation and zero-shot sources."""

from collections.abc import Sequence
from typing import Any

from dsclip.config import DataConfig, EvalConfig
from dsclip.data.find.sides import Sides
from dsclip.dist.comm import Comm
from dsclip.embeddings.embedder import Embedder, Sweep
from dsclip.errors import require
from dsclip.evaluate.retrieval import Retrieval
from dsclip.evaluate.scores import Scores
from dsclip.evaluate.zero_shot import ZeroShot
from dsclip.models.model import Model
from dsclip.objective.temperature import Temperature
from dsclip.storage.embedding_store import EmbeddingStore
from dsclip.utils.seeds import derive_seed

Details = dict[str, Any]
"""What is not a score: `examples` of retrieval, and the accuracy of the `classes` with their `confusions`."""


class Evaluator:
    """Keeps the loaders of a run's or a command's evaluation data."""

    def __init__(
        self,
        model: Model,
        sides: Sides,
        data: DataConfig,
        config: EvalConfig,
        comm: Comm,
        features: Sequence[dict[str, EmbeddingStore]] = ({}, {}),
        revision: int | None = None,
    ) -> None:
        """`features` are the `Sweep`'s, for the validation data and for the data to classify.

        `revision` stands for edits to the data that its files' names, sizes and sampled content do not show.
        """
        self._first_bad_counts: Scores | None = None
        self._comm = comm
        self._retrieval = self._zero_shot = None
        if sides.validation:
            self._retrieval = Retrieval(
                Sweep(sides.validation, model, data.workers, comm, features[0]),
                config.equal_captions,
                data.max_bad_share,
            )
        if sides.classification:
            self._zero_shot = ZeroShot(
                Sweep(sides.classification, model, data.workers, comm, features[1]), model.tokenizer, data.max_bad_share
            )
        tasks = (self._retrieval, self._zero_shot)
        self._sweeps = [task.sweep for task in tasks if task]
        self.has_data = bool(self._sweeps)

        files = [task and task.sweep.dataset.fingerprint() for task in tasks]
        named = self._zero_shot.classes if self._zero_shot else []
        prompts: list[Any] = [(each.names if each.origin else None, each.templates) for each in named] or [None]
        contents = [sweep.dataset.content() for sweep in self._sweeps]
        details: list[Any] = [contents, config.equal_captions, data.caption, data.caption_lines]
        sources = [source for sweep in self._sweeps for source in sweep.dataset.sources]
        details += [source.meaning() for source in sources if source.listed_captions > 1 or "pixels" in source.options]
        details += [] if revision is None else [revision]
        self.fingerprint = derive_seed(files, *prompts, *details) % 2**32
        """Scores can be compared only where this is the same."""

    def __call__(self, embedder: Embedder, temperature: Temperature) -> tuple[Scores, Details]:
        """The scores, and what lies behind them."""
        scores: Scores = {}
        details: Details = {"examples": []}
        with embedder.towers.evaluating():
            if self._retrieval:
                scores, details["examples"] = self._retrieval(embedder, temperature)
            if self._zero_shot:
                accuracies, by_class = self._zero_shot(embedder, temperature)
                scores, details = scores | accuracies, details | by_class
        self._require_same_images(scores)
        return scores, details

    def _require_same_images(self, scores: Scores) -> None:
        """Stop if images have gone bad since the first evaluation. Fewer images would give a higher score."""
        counts = {name: value for name, value in scores.items() if name.endswith("_bad_samples")}
        self._first_bad_counts = self._first_bad_counts or counts
        require(
            counts == self._first_bad_counts,
            "The images that can be scored have changed while the run was reading them.\n"
            "Restore them to go on with comparable scores. Otherwise best/ starts again when the run resumes.",
        )

    def close(self) -> None:
        """End the loader workers."""
        for sweep in self._sweeps:
            sweep.loader.close()
