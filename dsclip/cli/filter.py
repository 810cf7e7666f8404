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
from dsclip.utils.keys import stable_hash
from dsclip.utils.units import pluralize

HISTOGRAM_BINS, BAR_WIDTH = 20, 40


def _score_pairs(
    config: FilterDataConfig, model: Model, dataset: Dataset, folder: Path
) -> tuple[np.ndarray, np.ndarray, int]:
    """Scores every pair, and lists the scores and the bad samples in files in `folder`.

    Returns each pair's sample id, each pair's cosine similarity, and the number of bad samples.
    """
    sample_ids, scores, bad_samples = [], [], []
    with (folder / "scores.jsonl").open("w") as scores_file:
        for batch, similarities in pair_scores(model, dataset, config.chunk, config.precision, config.data.workers):
            bad_samples += batch.bad_samples
            if batch.captions:
                scores.append(similarities)
                sample_ids.append(batch.sample_ids.numpy())
                pairs = zip(batch.sample_ids.tolist(), batch.captions, similarities.tolist(), strict=True)
                for sample_id, caption, score in pairs:
                    row = dataset.source_and_key(sample_id) | {"caption": caption, "score": score}
                    scores_file.write(json.dumps(row) + "\n")
    if bad_samples:
        example = describe_fault(bad_samples[0])
        require(scores, f"No sample can be read. {example}")
        require_few_bad(len(bad_samples), len(dataset), config.data.max_bad_share, example)
        run_folder.write_rows(folder / run_folder.BAD_SAMPLES, bad_samples)
        notice(f"Left out {pluralize(len(bad_samples), 'bad sample')}, which {run_folder.BAD_SAMPLES} lists. {example}")
    return np.concatenate(sample_ids), np.concatenate(scores), len(bad_samples)


def run(config: FilterDataConfig) -> dict[str, Any]:
    """Scores the pairs, prints their histogram, and writes those that pass --threshold or --top."""
    model_description = describe_model(config.model)
    resolver = Resolver(config.data, allow_held_out=True, pixel_range=model_description.pixel_range)
    dataset = resolver.dataset(config.data.train)
    model = load_trained_model(config.model, model_description)
    # An interrupted job resumes only with the same flags, the same model and the same hash of the data.
    job = {name: getattr(config, name) for name in ("threshold", "top", "shard_samples")}
    job |= {"model": fingerprints(model), "source": stable_hash(dataset.version())}
    folder = ShardFolder(str(config.out), job)
    sample_ids, scores, bad_count = _score_pairs(config, model, dataset, folder.staging)
    counts, bin_edges = np.histogram(scores, HISTOGRAM_BINS)
    for count, lower_edge in zip(counts, bin_edges, strict=False):
        bar = "#" * math.ceil(BAR_WIDTH * count / counts.max())
        say(f"{lower_edge:7.3f} {bar:{BAR_WIDTH}} {count:,}")

    is_pair_accepted = np.zeros(len(scores), bool) if config.threshold is None else scores >= config.threshold
    if config.top:
        best_first = np.argsort(-scores, kind="stable")
        top_count = max(1, round(config.top * len(scores)))
        is_pair_accepted[best_first[:top_count]] = True
    accepted_count = int(is_pair_accepted.sum())
    require(accepted_count, f"No pair reaches --threshold {config.threshold}. The best scores {scores.max():.3f}.")
    lowest_score = float(scores[is_pair_accepted].min())
    chart = histogram("Pairs by cosine similarity", counts, bin_edges, lowest_score)
    (folder.staging / "histogram.svg").write_text(chart)

    def drop_rejected_captions(sample_id: int, sample: Sample) -> Sample:
        first_pair = sample_ids.searchsorted(sample_id)  # a sample's pairs are consecutive
        is_caption_accepted = is_pair_accepted[first_pair : first_pair + len(sample.captions)]
        verdicts = zip(sample.captions, is_caption_accepted, strict=True)
        captions = [caption for caption, is_accepted in verdicts if is_accepted]
        return dataclasses.replace(sample, captions=captions)

    accepted_ids = np.unique(sample_ids[is_pair_accepted])
    result = folder.write(
        dataset,
        count=len(accepted_ids),
        sample_id_at=lambda position: int(accepted_ids[position]),
        transform=drop_rejected_captions,
        shard_samples=config.shard_samples,
        workers=config.data.workers,
        max_bad_share=config.data.max_bad_share,
    )
    say(
        f"Kept {accepted_count:,} of {pluralize(len(scores), 'pair')}, "
        f"scoring {lowest_score:.3f} or more, in {result['out']}."
    )
    return result | {
        "bad_samples": bad_count + result["bad_samples"],
        "pairs": len(scores),
        "kept_pairs": accepted_count,
        "lowest_kept_score": lowest_score,
        "histogram": {"counts": counts.tolist(), "edges": bin_edges.tolist()},
    }
