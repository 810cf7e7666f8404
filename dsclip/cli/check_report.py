"""Prints what `dsclip check` found in one data set, and returns it for --json."""

from typing import Any

import numpy as np

from dsclip.data.find.dataset import Dataset, describe_reading
from dsclip.data.load.bad_samples import find_bad_cluster, too_many_bad
from dsclip.data.sample import commonest_causes
from dsclip.data.tools.inspection import Findings
from dsclip.data.truncation import Truncation
from dsclip.models.model import Model
from dsclip.utils.console import say
from dsclip.utils.units import pluralize

SHOWN_CAUSES = 5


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


def report_counts(dataset: Dataset, faults: dict[int, dict[str, str]], prefix: str) -> dict[str, Any]:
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


def report_statistics(findings: Findings, model: Model) -> dict[str, Any]:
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


def bad_sample_warning(dataset: Dataset, findings: Findings, max_bad_share: float, is_training: bool) -> str:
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
