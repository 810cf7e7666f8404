"""`dsclip filter`: scores each pair with a trained model, and writes the best as shards."""

import dataclasses
import json
import math
from pathlib import Path
from typing import Any

import numpy as np

from dsclip.cli.options import FilterDataConfig
from dsclip.data.find.dataset import Dataset
from dsclip.data.find.resolver import Resolver
from dsclip.data.sample import Sample, describe_fault
from dsclip.data.tools.packing import ShardFolder, require_few_bad
from dsclip.embeddings.pair_scores import pair_scores
from dsclip.errors import require
from dsclip.models.formats.fingerprint import fingerprints
from dsclip.models.loading.load import describe_model, load_trained_model
from dsclip.models.model import Model
from dsclip.report.charts import histogram
from dsclip.storage import run_folder
from dsclip.utils.console import notice, say
from dsclip.utils.keys import stored_key
from dsclip.utils.units import counted

BINS, BAR_WIDTH = 20, 40


def _score(
    config: FilterDataConfig, model: Model, dataset: Dataset, folder: Path
) -> tuple[np.ndarray, np.ndarray, int]:
    """Each pair's sample and cosine similarity, and the count of bad samples. Both kinds are listed in `folder`."""
    owners, scores, bad = [], [], []
    with (folder / "scores.jsonl").open("w") as listing:
        for batch, similarities in pair_scores(model, dataset, config.chunk, config.precision, config.data.workers):
            bad += batch.bad
            if batch.captions:
                scores.append(similarities)
                owners.append(batch.sample_ids.numpy())
                for number, caption, score in zip(owners[-1], batch.captions, similarities.tolist(), strict=True):
                    listing.write(json.dumps(dataset.name(int(number)) | {"caption": caption, "score": score}) + "\n")
    if bad:
        example = describe_fault(bad[0])
        require(scores, f"No sample can be read. {example}")
        require_few_bad(len(bad), len(dataset), config.data.max_bad_share, example)
        run_folder.write_rows(folder / run_folder.BAD_SAMPLES, bad)
        notice(f"Left out {counted(len(bad), 'bad sample')}, which {run_folder.BAD_SAMPLES} lists. {example}")
    return np.concatenate(owners), np.concatenate(scores), len(bad)


def run(config: FilterDataConfig) -> dict[str, Any]:
    """Score the pairs, print their histogram, and write those that pass."""
    blueprint = describe_model(config.model)
    dataset = Resolver(config.data, only_copies=True, pixel_range=blueprint.pixel_range).dataset(config.data.train)
    model = load_trained_model(config.model, blueprint)
    job = {name: getattr(config, name) for name in ("threshold", "top", "shard_samples")}
    job |= {"model": fingerprints(model), "source": stored_key(dataset.version())}
    folder = ShardFolder(str(config.out), job)
    owners, scores, bad = _score(config, model, dataset, folder.work)
    counts, edges = np.histogram(scores, BINS)
    for count, edge in zip(counts, edges, strict=False):
        say(f"{edge:7.3f} {'#' * math.ceil(BAR_WIDTH * count / counts.max()):{BAR_WIDTH}} {count:,}")

    passes = np.zeros(len(scores), bool) if config.threshold is None else scores >= config.threshold
    if config.top:
        passes[np.argsort(-scores, kind="stable")[: max(1, round(config.top * len(scores)))]] = True
    require(passes.any(), f"No pair reaches --threshold {config.threshold}. The best scores {scores.max():.3f}.")
    lowest = float(scores[passes].min())
    (folder.work / "histogram.svg").write_text(histogram("Pairs by cosine similarity", counts, edges, lowest))

    def with_kept_captions(number: int, sample: Sample) -> Sample:
        own = passes[owners.searchsorted(number) :][: len(sample.captions)]
        kept = [caption for caption, stays in zip(sample.captions, own, strict=True) if stays]
        return dataclasses.replace(sample, captions=kept)

    chosen = np.unique(owners[passes])
    result = folder.write(
        dataset,
        len(chosen),
        lambda at: int(chosen[at]),
        with_kept_captions,
        config.shard_samples,
        config.data.workers,
        config.data.max_bad_share,
    )
    say(f"Kept {passes.sum():,} of {counted(len(scores), 'pair')}, scoring {lowest:.3f} or more, in {result['out']}.")
    return result | {
        "bad_samples": bad + result["bad_samples"],
        "pairs": len(scores),
        "kept_pairs": int(passes.sum()),
        "lowest_kept_score": lowest,
        "histogram": {"counts": counts.tolist(), "edges": edges.tolist()},
    }
