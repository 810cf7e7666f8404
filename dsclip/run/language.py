"""Prepares a run on sentences, which teaches a CLIP's new text tower to give the original text tower's embeddings.

Each sample is a source sentence, in the CLIP's own language, with its translations. The target of a translation is the
original text tower's embedding of the source sentence.
"""

import gc
import math
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

import numpy as np
import torch

from dsclip.config import ModelConfig
from dsclip.data.find.dataset import Dataset
from dsclip.data.sample import BadSample
from dsclip.dist.comm import Comm
from dsclip.embeddings.source_sentences import SourceSentences
from dsclip.errors import require
from dsclip.evaluate.evaluator import Evaluator
from dsclip.evaluate.scores import Scores, describe_scores
from dsclip.models import language
from dsclip.models.loading.load import load_trained_model
from dsclip.models.loading.starting_model import starting_temperature
from dsclip.models.model import Model
from dsclip.run.spec import RunSpec
from dsclip.run.stores import StoreOpener
from dsclip.step.assemble import Precomputed
from dsclip.storage import run_folder
from dsclip.storage.embedding_store import SentenceTargets
from dsclip.utils.console import say
from dsclip.utils.seeds import derive_seed

FITTED_SENTENCES = 8192
"""The most sentences from which the text projection's first weights are computed."""


def prepare_language_run(
    spec: RunSpec, original_clip: ModelConfig, opener: StoreOpener, out: Path, is_resumed: bool, comm: Comm
) -> Precomputed:
    """Stores the targets, scores the original model, and in a new run fits the text projection.

    `out` is the run's folder. Every rank must call it.
    """
    data, held_out_dataset = spec.config.data, spec.datasets.sentences
    original_model = load_trained_model(original_clip, is_recorded=is_resumed)
    sentence_datasets = [spec.training, held_out_dataset] if held_out_dataset else [spec.training]
    sentences = SourceSentences(sentence_datasets, data, comm)
    if not is_resumed:
        cause = comm.on_first_rank("learnable", partial(sentences.describe_unusable, original_model))
        require(not cause, cause)
    store = opener.open(original_model, ["text"], "original text tower", Dataset([sentences]))
    targets = sentences.targets_of(spec.training, store)
    held_out_targets = sentences.targets_of(held_out_dataset, store) if held_out_dataset else None
    evaluation_stores = opener.open_for_evaluation()

    earlier_record = comm.on_first_rank("original scores", lambda: run_folder.read_json(out / run_folder.SUMMARY))
    original_scores = earlier_record.get(run_folder.ORIGINAL_SCORES, {}) if is_resumed else {}
    evaluator = Evaluator(
        original_model,
        spec.datasets,
        data,
        spec.config.eval,
        comm,
        features=evaluation_stores,
        revision=spec.scored_data_revision(),
        sentence_targets=held_out_targets,
    )
    with closing(evaluator):
        if evaluator.has_data and original_scores.get("scored_on") != evaluator.fingerprint:
            original_scores = _score_original(original_model, evaluator, opener, comm)
    del original_model, evaluator
    gc.collect()  # Free the original model now, or the loader's workers would inherit its weights.

    if not is_resumed:
        if comm.rank == 0:
            _fit_projection(spec, targets, opener, comm.single_rank())
        comm.exchange("fitted")  # The ranks wait here, because a collective would time out during a long fit.
        if comm.world > 1:
            weight = language.last_projection_weight(spec.model).data
            weight.copy_(comm.broadcast_from_(0, weight.to(comm.device)))
    return Precomputed(
        summary={"stored": f"the original text tower's embeddings of {sentences.count:,} sentences, in {store.folder}"},
        evaluation_stores=evaluation_stores,
        sentence_targets=targets,
        held_out_targets=held_out_targets,
        original_scores=original_scores,
    )


def _score_original(original_model: Model, evaluator: Evaluator, opener: StoreOpener, comm: Comm) -> Scores:
    """Prints and returns the original model's scores on the run's evaluation data."""
    say("Scoring the original model, for comparison.")
    original_model.max_log_scale = math.inf  # score at the model's own temperature, however low
    with opener.embedder(original_model, comm).on_device(["text"]) as embedder:
        scores, _ = evaluator(embedder, starting_temperature("fixed", original_model, comm.device))
    say(f"the original model: {describe_scores(scores)}")
    return {"scored_on": evaluator.fingerprint} | scores


def _fit_projection(spec: RunSpec, targets: SentenceTargets, opener: StoreOpener, comm: Comm) -> None:
    """Fits the text projection to random training sentences by least squares, as a head start for training."""
    rng = np.random.default_rng(derive_seed(spec.config.seed, "projection"))
    sample_count = min(len(spec.training), FITTED_SENTENCES)
    sample_ids = np.sort(rng.choice(len(spec.training), sample_count, replace=False))
    translation_by_sample = {}
    with closing(spec.training):
        for sample_id in sample_ids.tolist():
            with suppress(BadSample):
                translation_by_sample[sample_id] = spec.training.read(sample_id).captions[0]
    require(translation_by_sample, "Hardly any sample can be read. `dsclip check` gives the causes.")
    with opener.embedder(spec.model.without_head("text"), comm).on_device(["text"]) as embedder:
        features = embedder.embed_captions(spec.model.tokenizer(list(translation_by_sample.values()))).cpu()
    target_embeddings = torch.from_numpy(targets[np.array(list(translation_by_sample))])
    language.fit_text_projection(spec.model, features, target_embeddings)
