"""`dsclip check`: reads every sample, and reports what training would meet."""

import random
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from dsclip.cli import suspects
from dsclip.cli.check_report import bad_sample_warning, report_counts, report_statistics
from dsclip.cli.check_sentences import check_language_run
from dsclip.cli.options import CheckConfig
from dsclip.config import EvalConfig
from dsclip.config.values import with_flags
from dsclip.data.find.dataset import Dataset
from dsclip.data.find.train_eval import count_copies, open_train_eval_data
from dsclip.data.load.learnable import describe_unlearnable_data
from dsclip.data.tools.inspection import Findings, inspect
from dsclip.data.transform import Transform
from dsclip.dist.comm import Comm
from dsclip.dist.machine import cores_per_rank
from dsclip.errors import require
from dsclip.models.loading.context_length import resolve_context_length
from dsclip.models.loading.load import describe_model, load_model, load_trained_model
from dsclip.models.model import Model
from dsclip.report import sheet
from dsclip.storage import run_folder
from dsclip.utils.console import say
from dsclip.utils.seeds import derive_seed
from dsclip.utils.units import pluralize

SHOWN_SAMPLES = 24
NEAR_DUPLICATES_FILE = "near_duplicates.jsonl"


def _preview_cells(dataset: Dataset, readable_ids: np.ndarray, transform: Transform, augment: bool) -> sheet.Cells:
    """Returns some random samples as the model will see them, each with its first caption."""
    cells = []
    picks = random.Random(0).sample(range(len(readable_ids)), min(len(readable_ids), SHOWN_SAMPLES))
    for sample_id in sorted(readable_ids[picks].tolist()):
        sample = dataset.read(sample_id)
        rng = random.Random(derive_seed("sheet", sample_id)) if augment else None
        pixels = transform(sample.image, rng)
        cells.append((Image.fromarray(pixels), sample.captions[0]))
    return cells


def _write_contact_sheet(
    config: CheckConfig, model: Model, dataset: Dataset, findings: Findings, is_training: bool, out: Path
) -> dict[str, Any]:
    """Draws some samples as the model will see them, the near-duplicates and the lowest-scoring pairs.

    Returns the entries that this adds to the command's result.
    """
    count, duplicates = suspects.near_duplicates(dataset, findings)
    run_folder.write_rows(out / NEAR_DUPLICATES_FILE, duplicates.rows)
    result: dict[str, Any] = {"near_duplicates": count}
    suspect_lists = [duplicates]
    if config.worst and model.origin == "pretrained":
        trained_model = load_trained_model(config.model)
        suspect_lists.append(suspects.worst_pairs(trained_model, dataset, config))
        result["worst_pairs"] = suspect_lists[-1].rows

    transform = Transform.of(model.preprocess).with_augmentation(config.data, config.model)
    previews = _preview_cells(dataset, findings.images["sample_id"], transform, config.data.augment and is_training)
    sections = [("As the model will see them", previews)]
    for suspect_list in suspect_lists:
        cells = [
            (sheet.uncropped_cell(dataset.read(sample_id).image), text) for sample_id, text in suspect_list.examples
        ]
        if cells:
            sections.append((suspect_list.heading, cells))
    image_path, page_path = out / "contact_sheet.png", out / "contact_sheet.html"
    sheet.as_image(sections).save(image_path)
    page_path.write_text(sheet.as_page(sections), encoding="utf-8", errors="replace")
    say(f"What {model.name} will see: {page_path}, and as one image {image_path}")
    if duplicates.rows:
        say(f"{out / NEAR_DUPLICATES_FILE} lists the images that look alike.")
    return result | {"contact_sheet": image_path, "contact_page": page_path}


def run(config: CheckConfig) -> dict[str, Any]:
    """Checks the training data and the validation data, and returns what --json prints.

    The top level of the result describes the training data or, if there is none, the validation data.
    """
    data, out = config.data, Path(config.out).expanduser()
    require(data.train or data.val, "No data was given. Name some: dsclip check SOURCE")
    require(not (out / run_folder.SUMMARY).exists(), f"{out} holds a run and its own records. Choose another --out.")
    blueprint = describe_model(config.model)
    datasets = open_train_eval_data(
        data, EvalConfig(), Comm(), trust_count_files=False, pixel_range=blueprint.pixel_range
    )
    training, validation = datasets.training, datasets.validation
    context_length = (
        resolve_context_length(config.model, training, blueprint) if training else config.model.context_length
    )
    model = load_model(
        with_flags(config.model, {"context_length": context_length}), with_weights=False, blueprint=blueprint
    )
    out.mkdir(parents=True, exist_ok=True)
    workers = cores_per_rank() if data.workers is None else data.workers
    if training and not training.has_images:
        return check_language_run(config, datasets, model, workers, out)

    inspected, results, warnings = [], [], []
    for dataset in filter(None, (training, validation)):
        findings = inspect(dataset, model.tokenizer, min(model.image_size), workers)
        inspected.append((dataset, findings))
        counts = report_counts(dataset, findings.bad, prefix="" if dataset is training else "Validation: ")
        results.append(counts | report_statistics(findings, model))
        warnings.append(bad_sample_warning(dataset, findings, data.max_bad_share, dataset is training))
    if why_unlearnable := training and describe_unlearnable_data(training, model.tokenizer):
        say(why_unlearnable)
    result: dict[str, Any] = {"passed": not (why_unlearnable or any(warnings))} | results[0]
    if len(inspected) == 2:
        if skipped_copies := count_copies(datasets, data, Comm()):
            say(f"Training will skip {pluralize(skipped_copies, 'sample')}, as copies of images that are scored.")
        result |= {"validation": results[1], "shared_images": len(datasets.left_out) + skipped_copies}

    faults = [fault for _, findings in inspected for fault in findings.bad.values()]
    run_folder.write_rows(out / run_folder.BAD_SAMPLES, faults)
    if faults:
        say(" ".join(filter(None, [f"{out / run_folder.BAD_SAMPLES} lists the bad samples.", *warnings])))
    dataset, findings = inspected[0]
    if len(findings.images):
        result |= _write_contact_sheet(config, model, dataset, findings, dataset is training, out)
    return result
