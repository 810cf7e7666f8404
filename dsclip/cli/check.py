"""`dsclip check`: reads every sample, and reports what training would meet."""

import random
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from dsclip.cli import suspects
from dsclip.cli.options import CheckConfig
from dsclip.config import EvalConfig
from dsclip.data.find.dataset import Dataset, describe_reading
from dsclip.data.find.sides import count_copies, open_sides
from dsclip.data.load.bad_samples import crowding, too_many_bad
from dsclip.data.load.learnable import why_nothing_is_learnt
from dsclip.data.sample import by_cause
from dsclip.data.tools.inspection import Findings, inspect
from dsclip.data.transform import Transform
from dsclip.dist.comm import Comm
from dsclip.dist.machine import cores_per_rank
from dsclip.errors import require
from dsclip.models.loading.load import load_model, load_trained_model
from dsclip.models.model import Model
from dsclip.report import sheet
from dsclip.storage import run_folder
from dsclip.utils.console import say
from dsclip.utils.seeds import derive_seed
from dsclip.utils.units import counted

SHOWN_SAMPLES, SHOWN_CAUSES = 24, 5
NEAR_DUPLICATES = "near_duplicates.jsonl"


def _as_seen(dataset: Dataset, readable: np.ndarray, transform: Transform, augment: bool) -> sheet.Cells:
    """Some samples as the model will see them, each with its first caption."""
    cells = []
    shown = random.Random(0).sample(range(len(readable)), min(len(readable), SHOWN_SAMPLES))
    for number in sorted(readable[shown].tolist()):
        sample = dataset.read(number)
        seen = transform(sample.image, random.Random(derive_seed("sheet", number)) if augment else None)
        cells.append((Image.fromarray(seen), sample.captions[0]))
    return cells


def _spread(values: np.ndarray) -> dict[str, int]:
    found = np.percentile(values, [0, 50, 95, 100], method="nearest").tolist()
    return dict(zip(("least", "median", "p95", "most"), found, strict=True))


def _by_split(sources: list[dict[str, Any]]) -> dict[str, list[Any]]:
    names = sorted({name for source in sources for name in source["splits"]})
    return {name: [source["splits"].get(name, 0) for source in sources] for name in names}


def _counts(dataset: Dataset, found: Findings, label: str) -> dict[str, Any]:
    """Print and return how many samples are good, bad and left out."""
    say(f"{label}{dataset.describe()}: {len(found.images):,} good, {len(found.bad):,} bad")
    sources: list[dict[str, Any]] = []
    bad_of_source = np.bincount(dataset.sources_of(np.array(list(found.bad), int)), minlength=len(dataset.sources))
    for source, bad in zip(dataset.sources, bad_of_source.tolist(), strict=True):
        sources.append({"name": source.name, "samples": len(source), "bad_samples": bad} | source.record())
        if len(dataset.sources) > 1:
            say(f"  {source.name}: {len(source) - bad:,} good, {bad:,} bad")
        for name, text in describe_reading(source).items():
            say(f"  {name:11} {text}")
    splits = {name: None if None in counts else sum(counts) for name, counts in _by_split(sources).items()}
    for count, cause, example in by_cause(list(found.bad.values()), SHOWN_CAUSES):
        say(f"  {count:,} x {cause} ({example})")
    leftovers = dataset.leftovers()
    for line in leftovers.lines():
        say(f"  left out {line}")
    return {
        "samples": len(dataset),
        "bad_samples": len(found.bad),
        "classes": list(dict.fromkeys(name for source in sources for name in source["classes"])),
        "splits": splits,
        "sources": sources,
        "left_out": leftovers.left_out,
        "companion_files": leftovers.companions,
    }


def _statistics(found: Findings, model: Model) -> dict[str, Any]:
    """Print and return the duplicates, the captions' lengths and the images' sizes."""
    images, captions, side = found.images, found.captions, min(model.image_size)
    if not len(images):
        return {}
    result: dict[str, Any] = {
        "captions": len(captions),
        "duplicate_pictures": len(images) - len(np.unique(images["digest"])),
        "duplicate_captions": len(captions) - len(np.unique(captions["digest"])),
        "caption_tokens": _spread(captions["tokens"]),
        "truncated_captions": int((captions["tokens"] > model.context_length).sum()),
        "shorter_side": _spread(images["shorter_side"]),
        "small_pictures": int((images["shorter_side"] < side).sum()),
    }
    spread = "{least:,} to {most:,}, median {median:,}, 95% within {p95:,}".format_map
    say(
        f"  duplicates  {counted(result['duplicate_pictures'], 'image')} (byte for byte), "
        f"{counted(result['duplicate_captions'], 'caption')}\n"
        f"  captions    {len(captions):,}; tokens {spread(result['caption_tokens'])}; "
        f"{result['truncated_captions']:,} cut at {model.context_length}\n"
        f"  images      shorter side {spread(result['shorter_side'])}; "
        f"{result['small_pictures']:,} below the model's {side} px"
    )
    if negatives := int(images["negatives"].sum()):
        result["hard_negatives"] = negatives
        say(f"  negatives   {negatives:,}, for {counted(int((images['negatives'] > 0).sum()), 'image')}")
    return result


def _objection(dataset: Dataset, found: Findings, limit: float, is_training: bool) -> str:
    """Why the bad samples are too many, if they are."""
    readable_sources = set(dataset.sources_of(found.images["number"]).tolist())
    if not is_training and len(readable_sources) < len(dataset.sources):
        return "Evaluation would stop, because a validation source has no sample that can be read."
    if not len(found.images) or too_many_bad(len(found.bad), len(dataset), limit):
        return "Training would stop on so many." if is_training else "Evaluation would stop on so many."
    if is_training and (crowded := crowding(dataset, list(found.bad), limit)):
        fraction, part = crowded
        return (
            f"Training might stop where the bad samples crowd together: {fraction:.1%} of what it draws with {part}, "
            f"above --data.max_bad_share {limit:g}."
        )
    return ""


def _contact_sheet(
    config: CheckConfig, model: Model, dataset: Dataset, found: Findings, is_training: bool, out: Path
) -> dict[str, Any]:
    """Draw some samples as the model will see them, the near-duplicates, and the pairs that fit worst."""
    count, alike = suspects.near_duplicates(dataset, found)
    run_folder.write_rows(out / NEAR_DUPLICATES, alike.rows)
    result: dict[str, Any] = {"near_duplicates": count}
    kinds = [alike]
    if config.worst and model.origin == "pretrained":
        trained = load_trained_model(config.model)
        kinds.append(suspects.worst_pairs(trained, dataset, config))
        result["worst_pairs"] = kinds[-1].rows

    transform = Transform.of(model.preprocess).augmenting(config.data, config.model)
    seen = _as_seen(dataset, found.images["number"], transform, config.data.augment and is_training)
    sections = [("As the model will see them", seen)]
    for kind in filter(lambda kind: kind.shown, kinds):
        sections.append(
            (kind.heading, [(sheet.whole(dataset.read(number).image), text) for number, text in kind.shown])
        )
    image, page = out / "contact_sheet.png", out / "contact_sheet.html"
    sheet.as_image(sections).save(image)
    page.write_text(sheet.as_page(sections), encoding="utf-8", errors="replace")
    say(f"What {model.name} will see: {page}, and as one image {image}")
    if alike.rows:
        say(f"{out / NEAR_DUPLICATES} lists the images that look alike.")
    return result | {"contact_sheet": image, "contact_page": page}


def run(config: CheckConfig) -> dict[str, Any]:
    """Check the training data and the validation data. With only one of them, the result is about that one."""
    data, out = config.data, Path(config.out).expanduser()
    require(data.train or data.val, "No data was given. Name some: dsclip check SOURCE")
    require(not (out / run_folder.SUMMARY).exists(), f"{out} holds a run and its own records. Choose another --out.")
    model = load_model(config.model, weights=False)
    sides = open_sides(data, EvalConfig(), Comm(), trust_counts=False, pixel_range=model.pixel_range)
    training, validation = sides.training, sides.validation
    out.mkdir(parents=True, exist_ok=True)
    workers = cores_per_rank() if data.workers is None else data.workers

    checked, results, objections = [], [], []
    for dataset in filter(None, (training, validation)):
        found = inspect(dataset, model.tokenizer, min(model.image_size), workers)
        checked.append((dataset, found))
        results.append(
            _counts(dataset, found, "" if dataset is training else "Validation: ") | _statistics(found, model)
        )
        objections.append(_objection(dataset, found, data.max_bad_share, dataset is training))
    if cause := training and why_nothing_is_learnt(training, model.tokenizer):
        say(cause)
    result: dict[str, Any] = {"passed": not (cause or any(objections))} | results[0]
    if len(checked) == 2:
        if skipped := count_copies(sides, data, Comm()):
            say(f"Training will skip {counted(skipped, 'sample')}, as copies of images that are scored.")
        result |= {"validation": results[1], "shared_images": len(sides.left_out) + skipped}

    faults = [fault for _, found in checked for fault in found.bad.values()]
    run_folder.write_rows(out / run_folder.BAD_SAMPLES, faults)
    if faults:
        say(" ".join(filter(None, [f"{out / run_folder.BAD_SAMPLES} lists the bad samples.", *objections])))
    dataset, found = checked[0]
    if len(found.images):
        result |= _contact_sheet(config, model, dataset, found, dataset is training, out)
    return result
