"""dsclip's loader beside plain webdataset with open_clip's transform, on ViT-B/32's training crop.

Both have the same workers, read the same shards, and tokenize the captions.
"""

import argparse
import itertools
import os
import statistics
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import open_clip

from scripts.benchmarks.shared.common import in_own_process, machine, table
from scripts.benchmarks.shared.shards import write_shards

# An image's size, and the batch, which keeps a run to some seconds.
SIZES = {"256 px": ((256, 256), 128), "12 megapixels": ((4032, 3024), 4)}
ROUNDS, BATCHES_A_WORKER = 5, 12


def rate(batches: Iterable[Any], batch: int, workers: int) -> float:
    batches, timed = iter(batches), BATCHES_A_WORKER * workers
    for _ in itertools.islice(batches, 3 * workers):
        pass
    started = time.perf_counter()
    for _ in itertools.islice(batches, timed):
        pass
    return timed * batch / (time.perf_counter() - started)


def theirs(shards: str, batch: int, workers: int) -> float:
    import torch
    import webdataset

    transform, tokenizer = open_clip.image_transform(224, is_train=True), open_clip.get_tokenizer("ViT-B-32")
    samples = webdataset.WebDataset(shards, resampled=True, shardshuffle=False).shuffle(batch).decode("pilrgb")
    pairs = samples.to_tuple("jpg", "txt").map_tuple(transform, lambda caption: tokenizer(caption)[0])
    return rate(torch.utils.data.DataLoader(pairs.batched(batch), batch_size=None, num_workers=workers), batch, workers)


def ours(shards: str, batch: int, workers: int) -> float:
    from dsclip.config import DataConfig
    from dsclip.data.find.resolver import open_dataset
    from dsclip.data.load.loader import Loader
    from dsclip.data.load.readers import TrainingReader
    from dsclip.data.transform import Transform

    dataset, tokenizer = open_dataset(shards, DataConfig()), open_clip.get_tokenizer("ViT-B-32")
    loader = Loader(TrainingReader(dataset, Transform(224, 224), tokenizer, 0, True), batch, workers)
    found = rate(loader.batches(range(at, at + batch) for at in itertools.count(0, batch)), batch, workers)
    loader.close()
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=os.environ.get("DSCLIP_DATA"), help="Has flickr8k/ and captions/.")
    parser.add_argument("--workers", type=int, default=1)
    given, rows = parser.parse_args(), []
    for name, (size, batch) in SIZES.items():
        with tempfile.TemporaryDirectory() as folder:
            shards = write_shards(Path(folder, "shards"), given.data, 2 * given.workers, 8 * batch, size)
            pairs = [[in_own_process(f, shards, batch, given.workers) for f in (theirs, ours)] for _ in range(ROUNDS)]
        medians = [f"{statistics.median(rates):,.1f}" for rates in zip(*pairs, strict=True)]
        ratios = [own / other for other, own in pairs]
        by_round = ", ".join(f"{ratio:.2f}" for ratio in ratios)
        rows.append([name, *medians, f"{statistics.median(ratios):.2f}x", by_round])
    header = ["Images", "webdataset, pairs/s", "dsclip, pairs/s", "Median ratio", "By round"]
    print(f"Measured on {machine()}, with {given.workers} workers.\n\n{table(header, rows)}")


if __name__ == "__main__":
    main()
