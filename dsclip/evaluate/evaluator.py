"""Scores a model on the validation and zero-shot sources.

A `DatasetPass` holds a data set and the loader with which it is embedded. A "tower" is the image or the text encoder.
"""

from collections.abc import Sequence
from typing import Any

from dsclip.config import DataConfig, EvalConfig
from dsclip.data.find.train_eval import TrainEvalData
from dsclip.dist.comm import Comm
from dsclip.embeddings.embedder import DatasetPass, Embedder
from dsclip.errors import require
from dsclip.evaluate.retrieval import Retrieval
from dsclip.evaluate.scores import Scores
from dsclip.evaluate.translation import TranslationRetrieval
from dsclip.evaluate.zero_shot import ZeroShot
from dsclip.models.model import Model
from dsclip.objective.temperature import Temperature
from dsclip.storage.embedding_store import EmbeddingStore, SentenceTargets
from dsclip.utils.seeds import derive_seed

EvaluationDetails = dict[str, Any]
"""An evaluation's results besides its scores: retrieval "examples", the accuracy of the "classes", and "confusions"."""


class Evaluator:
    """Scores a model on the validation and zero-shot data. It keeps its loaders between evaluations."""

    def __init__(
        self,
        model: Model,
        datasets: TrainEvalData,
        data: DataConfig,
        config: EvalConfig,
        comm: Comm,
        features: Sequence[dict[str, EmbeddingStore]] = ({}, {}),
        revision: int | None = None,
        sentence_targets: SentenceTargets | None = None,
    ) -> None:
        """`features` has the stored features of each tower, for the validation data and then the zero-shot data.

        `revision` stands for edits to the data that its files' names, sizes and sampled content do not show.

        `sentence_targets` has the original model's embeddings of the held-out source sentences, if there are any.
        """
        self._first_bad_counts: Scores | None = None
        self._retrieval = self._zero_shot = None
        validation_features, zero_shot_features = features
        if datasets.validation:
            dataset_pass = DatasetPass(datasets.validation, model, data.workers, comm, validation_features)
            self._retrieval = Retrieval(dataset_pass, config.equal_captions, data.max_bad_share)
        if datasets.classification:
            dataset_pass = DatasetPass(datasets.classification, model, data.workers, comm, zero_shot_features)
            self._zero_shot = ZeroShot(dataset_pass, model.tokenizer, data.max_bad_share)
        self._translation = None
        if datasets.sentences and sentence_targets:
            self._translation = TranslationRetrieval(
                datasets.sentences, sentence_targets, model.tokenizer, data.max_bad_share
            )
        self._dataset_passes = [task.dataset_pass for task in (self._retrieval, self._zero_shot) if task]
        self.has_data = bool(self._dataset_passes or self._translation)
        self.fingerprint = self._compute_fingerprint(data, config, revision)
        """Identifies the evaluation data and how it is scored. Scores can be compared only where it is the same."""

    def _compute_fingerprint(self, data: DataConfig, config: EvalConfig, revision: int | None) -> int:
        """Returns a hash of everything that decides the scores.

        Runs store it. So a setting is hashed only where it is used, and the hashes of other runs stay the same.
        """
        tasks = (self._retrieval, self._zero_shot)
        files = [task.dataset_pass.dataset.fingerprint() if task else None for task in tasks]
        prompts: list[Any] = [None]
        if self._zero_shot and self._zero_shot.classes:
            all_classes = self._zero_shot.classes
            prompts = [(classes.names if classes.origin else None, classes.templates) for classes in all_classes]
        contents = [dataset_pass.dataset.content_digests() for dataset_pass in self._dataset_passes]
        settings: list[Any] = [contents, config.equal_captions, data.caption, data.caption_lines]
        for dataset_pass in self._dataset_passes:
            for source in dataset_pass.dataset.sources:
                if source.max_listed_captions > 1 or "pixels" in source.options:
                    settings.append(source.read_options())
        if data.has_sentences:  # the sources may differ in nothing but their language
            datasets = [dataset_pass.dataset for dataset_pass in self._dataset_passes]
            datasets += [self._translation.dataset] if self._translation else []
            for dataset in datasets:
                for source in dataset.sources:
                    settings.append((source.name, len(source), source.read_options(), source.content_digest()))
        if revision is not None:
            settings.append(revision)
        return derive_seed(files, *prompts, *settings) % 2**32

    def __call__(self, embedder: Embedder, temperature: Temperature) -> tuple[Scores, EvaluationDetails]:
        """Runs an evaluation, and returns its scores and its details. Every rank must call it."""
        scores: Scores = {}
        details: EvaluationDetails = {"examples": []}
        with embedder.towers.evaluating():
            if self._retrieval:
                scores, details["examples"] = self._retrieval(embedder, temperature)
            if self._zero_shot:
                zero_shot_scores, class_details = self._zero_shot(embedder, temperature)
                scores, details = scores | zero_shot_scores, details | class_details
            if self._translation:
                scores |= self._translation(embedder)
        self._require_same_images(scores)
        return scores, details

    def _require_same_images(self, scores: Scores) -> None:
        """Raises `UserError` if the number of bad images has changed since the first evaluation.

        The scores could not be compared then, since fewer images give a higher score.
        """
        counts = {name: value for name, value in scores.items() if name.endswith("_bad_samples")}
        self._first_bad_counts = self._first_bad_counts or counts
        require(
            counts == self._first_bad_counts,
            "The images that can be scored have changed while the run was reading them.\n"
            "Restore them to go on with comparable scores. Otherwise best/ starts again when the run resumes.",
        )

    def close(self) -> None:
        """Ends the loaders' workers."""
        for dataset_pass in self._dataset_passes:
            dataset_pass.loader.close()
