"""`dsclip check`: reads every sample, and reports what training would meet."""

import random
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from dsclip.cli import suspects
from dsclip.cli.options import CheckConfig
from dsclip.config import EvalConfig
from dsclip.config.values import with_flags
from dsclip.data.find.dataset import Dataset, describe_reading
from dsclip.data.find.train_eval import count_copies, open_train_eval_data
from dsclip.data.load.bad_samples import find_bad_cluster, too_many_bad
from dsclip.data.load.learnable import describe_unlearnable_data
from dsclip.data.sample import BadSample, commonest_causes
from dsclip.data.tools.inspection import Findings, inspect
from dsclip.data.transform import Transform
from dsclip.data.truncation import Truncation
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

SHOWN_SAMPLES, SHOWN_CAUSES = 24, 5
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


def _percentiles(values: np.ndarray) -> dict[str, int]:
    """Returns the minimum, the median, the 95th percentile and the maximum."""
    percentiles = np.percentile(values, [0, 50, 95, 100], method="nearest").tolist()
    return dict(zip(("least", "median", "p95", "most"), percentiles, strict=True))


def _split_totals(sources: list[dict[str, Any]]) -> dict[str, int | None]:
    """Returns the number of samples in each split over all sources, or None where one source's count is unknown."""
    totals = {}
    for split in sorted({name for source in sources for name in source["splits"]}):
        counts = [source["splits"].get(split, 0) for source in sources]
        totals[split] = None if None in counts else sum(counts)
    return totals


def _report_counts(dataset: Dataset, faults: dict[int, dict[str, str]], prefix: str) -> dict[str, Any]:
    """Prints and returns how many samples are good, bad and left out.

    `faults` describes each bad sample, by its number. `prefix` begins the first line.
    """
    say(f"{prefix}{dataset.describe()}: {len(dataset) - len(faults):,} good, {len(faults):,} bad")
    sources: list[dict[str, Any]] = []
    bad_ids = np.array(list(faults), int)
    bad_per_source = np.bincount(dataset.sources_of(bad_ids), minlength=len(dataset.sources))
    for source, bad_count in zip(dataset.sources, bad_per_source.tolist(), strict=True):
        sources.append({"name": source.name, "samples": len(source), "bad_samples": bad_count} | source.record())
        if len(dataset.sources) > 1:
            say(f"  {source.name}: {len(source) - bad_count:,} good, {bad_count:,} bad")
        for name, text in describe_reading(source).items():
            say(f"  {name:11} {text}")
    for count, cause, example in commonest_causes(list(faults.values()), SHOWN_CAUSES):
        say(f"  {count:,} x {cause} ({example})")
    leftovers = dataset.leftovers()
    for line in leftovers.lines():
        say(f"  left out {line}")
    return {
        "samples": len(dataset),
        "bad_samples": len(faults),
        "classes": list(dict.fromkeys(name for source in sources for name in source["classes"])),
        "splits": _split_totals(sources),
        "sources": sources,
        "left_out": leftovers.left_out,
        "companion_files": leftovers.companions,
    }


def _report_statistics(findings: Findings, model: Model) -> dict[str, Any]:
    """Prints and returns the number of duplicates, the captions' lengths and the images' sizes."""
    images, captions, input_side = findings.images, findings.captions, min(model.image_size)
    if not len(images):
        return {}
    result: dict[str, Any] = {
        "captions": len(captions),
        "duplicate_pictures": len(images) - len(np.unique(images["digest"])),
        "duplicate_captions": len(captions) - len(np.unique(captions["digest"])),
        "caption_tokens": _percentiles(captions["tokens"]),
        "truncated_captions": int((captions["tokens"] > model.context_length).sum()),
        "shorter_side": _percentiles(images["shorter_side"]),
        "small_pictures": int((images["shorter_side"] < input_side).sum()),
    }
    describe_range = "{least:,} to {most:,}, median {median:,}, 95% within {p95:,}".format_map
    say(
        f"  duplicates  {pluralize(result['duplicate_pictures'], 'image')} (byte for byte), "
        f"{pluralize(result['duplicate_captions'], 'caption')}\n"
        f"  captions    {len(captions):,}; tokens {describe_range(result['caption_tokens'])}; "
        f"{result['truncated_captions']:,} cut at {model.context_length}\n"
        f"  images      shorter side {describe_range(result['shorter_side'])}; "
        f"{result['small_pictures']:,} below the model's {input_side} px"
    )
    if negatives := int(images["negatives"].sum()):
        result["hard_negatives"] = negatives
        say(f"  negatives   {negatives:,}, for {pluralize(int((images['negatives'] > 0).sum()), 'image')}")
    Truncation(result["truncated_captions"], len(captions), "captions", model.context_length).notify()
    return result


def _bad_sample_warning(dataset: Dataset, findings: Findings, max_bad_share: float, is_training: bool) -> str:
    """Returns a sentence that says why the bad samples would stop a run, or the empty string if they would not."""
    readable_sources = set(dataset.sources_of(findings.images["sample_id"]).tolist())
    if not is_training and len(readable_sources) < len(dataset.sources):
        return "Evaluation would stop, because a validation source has no sample that can be read."
    if not len(findings.images) or too_many_bad(len(findings.bad), len(dataset), max_bad_share):
        return "Training would stop on so many." if is_training else "Evaluation would stop on so many."
    if is_training and (worst_cluster := find_bad_cluster(dataset, list(findings.bad), max_bad_share)):
        fraction, part = worst_cluster
        return (
            f"Training might stop where the bad samples crowd together: {fraction:.1%} of what it draws with {part}, "
            f"above --data.max_bad_share {max_bad_share:g}."
        )
    return ""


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


def _check_sentences(dataset: Dataset, model: Model, max_bad_share: float, out: Path) -> dict[str, Any]:
    """Reads every row of tables of sentences, shows each source's first pair, and returns what --json prints."""
    faults: dict[int, dict[str, str]] = {}
    first_pairs: dict[str, tuple[str, str]] = {}
    for number, source_index in enumerate(dataset.sources_of(np.arange(len(dataset))).tolist()):
        try:
            sample = dataset.read(number)
            first_pairs.setdefault(dataset.sources[source_index].name, (sample.image.decode(), sample.captions[0]))
        except BadSample as cause:
            faults[number] = dataset.fault_record(number, cause)
    result = _report_counts(dataset, faults, prefix="")
    for name, (source_sentence, translation) in first_pairs.items():
        say(f"In {name}, {translation!r} will be embedded as the CLIP embeds {source_sentence!r}.")
    run_folder.write_rows(out / run_folder.BAD_SAMPLES, list(faults.values()))
    would_stop = len(faults) == len(dataset) or too_many_bad(len(faults), len(dataset), max_bad_share)
    if faults:
        say(f"{out / run_folder.BAD_SAMPLES} lists the bad samples.{' Training would stop on so many.' * would_stop}")
    if why_unlearnable := describe_unlearnable_data(dataset, model.tokenizer):
        say(why_unlearnable)
    return {"passed": not (would_stop or why_unlearnable)} | result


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
    if training and not training.has_images:
        return _check_sentences(training, model, data.max_bad_share, out)
    workers = cores_per_rank() if data.workers is None else data.workers

    inspected, results, warnings = [], [], []
    for dataset in filter(None, (training, validation)):
        findings = inspect(dataset, model.tokenizer, min(model.image_size), workers)
        inspected.append((dataset, findings))
        counts = _report_counts(dataset, findings.bad, prefix="" if dataset is training else "Validation: ")
        results.append(counts | _report_statistics(findings, model))
        warnings.append(_bad_sample_warning(dataset, findings, data.max_bad_share, dataset is training))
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
