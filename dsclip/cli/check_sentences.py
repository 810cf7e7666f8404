"""`dsclip check` for a run on tables of sentences."""

from pathlib import Path
from typing import Any

import numpy as np

from dsclip.cli.check_report import bad_sample_warning, report_counts, report_statistics
from dsclip.cli.options import CheckConfig
from dsclip.data.find.dataset import Dataset
from dsclip.data.find.train_eval import TrainEvalData
from dsclip.data.load.bad_samples import too_many_bad
from dsclip.data.load.learnable import describe_unlearnable_data
from dsclip.data.sample import BadSample
from dsclip.data.tools.inspection import inspect
from dsclip.data.truncation import Truncation, tokenize
from dsclip.dist.comm import Comm
from dsclip.embeddings.source_sentences import SourceSentences
from dsclip.models.loading.load import load_model
from dsclip.models.model import Model
from dsclip.objective.tiles import spans
from dsclip.storage import run_folder
from dsclip.utils.console import say

SENTENCES_PER_BATCH = 1024


def _check_sentences(
    dataset: Dataset, model: Model, original_model: Model, prefix: str
) -> tuple[dict[str, Any], list[dict[str, str]]]:
    """Reads every row of tables of sentences, and shows each source's first pair. Returns the counts and the faults."""
    faults: dict[int, dict[str, str]] = {}
    first_pairs: dict[str, tuple[str, str]] = {}
    cut_sources = cut_translations = translation_count = 0
    for rows in spans(len(dataset), SENTENCES_PER_BATCH):
        numbers, sources, translations = np.arange(rows.start, rows.stop), [], []
        for number, source_index in zip(numbers.tolist(), dataset.sources_of(numbers).tolist(), strict=True):
            try:
                sample = dataset.read(number)
            except BadSample as cause:
                faults[number] = dataset.fault_record(number, cause)
                continue
            sources.append(sample.image.decode())
            translations += sample.captions
            first_pairs.setdefault(dataset.sources[source_index].name, (sources[-1], sample.captions[0]))
        cut_sources += tokenize(original_model.tokenizer, sources)[1]
        cut_translations += tokenize(model.tokenizer, translations)[1]
        translation_count += len(translations)

    counts = report_counts(dataset, faults, prefix)
    for name, (source_sentence, translation) in first_pairs.items():
        say(f"In {name}, {translation!r} will be embedded as the CLIP embeds {source_sentence!r}.")
    Truncation(cut_sources, len(dataset) - len(faults), "source sentences", original_model.context_length).notify()
    Truncation(cut_translations, translation_count, "translations", model.context_length).notify()
    return counts | {"truncated_captions": cut_sources + cut_translations}, list(faults.values())


def check_language_run(
    config: CheckConfig, datasets: TrainEvalData, model: Model, workers: int, out: Path
) -> dict[str, Any]:
    """Checks the data of a run on sentences, and returns what --json prints."""
    data, training = config.data, datasets.training
    assert training
    original_model = load_model(config.model.original_clip(), with_weights=False)
    result, faults = _check_sentences(training, model, original_model, prefix="")
    if len(faults) == len(training) or too_many_bad(len(faults), len(training), data.max_bad_share):
        problems = ["Training would stop on so many bad samples."]
    else:
        source_sentences = SourceSentences([training], data, Comm())
        problems = [
            source_sentences.describe_unusable(original_model),
            describe_unlearnable_data(training, model.tokenizer),
        ]

    if datasets.sentences:
        result["validation"], more_faults = _check_sentences(datasets.sentences, model, original_model, "Validation: ")
        faults += more_faults
        if too_many_bad(len(more_faults), len(datasets.sentences), data.max_bad_share):
            problems.append("Evaluation would stop on so many.")
    if images := datasets.validation:
        findings = inspect(images, model.tokenizer, min(model.image_size), workers)
        counts = report_counts(images, findings.bad, prefix="Validation: ")
        result["validation"] = counts | report_statistics(findings, model)
        faults += findings.bad.values()
        problems.append(bad_sample_warning(images, findings, data.max_bad_share, is_training=False))

    run_folder.write_rows(out / run_folder.BAD_SAMPLES, faults)
    if faults:
        say(f"{out / run_folder.BAD_SAMPLES} lists the bad samples.")
    for problem in filter(None, problems):
        say(problem)
    return {"passed": not any(problems)} | result
