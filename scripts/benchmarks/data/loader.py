"""Times dsclip's loader beside plain webdataset with open_clip's transform, on ViT-B/32's training crop.

Both have as many workers, read the same shards, and tokenize the captions.
"""

import argparse
import itertools
import statistics
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import open_clip

from scripts.benchmarks.shared.common import in_own_process, measured_on, table
from scripts.benchmarks.shared.shards import add_optional_data_flag, write_shards

# An image's size, and the batch, which keeps a run to some seconds.
SIZES = {"256 px": ((256, 256), 128), "12 megapixels": ((4032, 3024), 4)}
ROUNDS, BATCHES_PER_WORKER = 5, 12


def pairs_per_second(batches: Iterable[Any], batch: int, workers: int) -> float:
    """Returns a loader's speed, after three batches from each worker have warmed it up."""
    batches, timed_batches = iter(batches), BATCHES_PER_WORKER * workers
    for _ in itertools.islice(batches, 3 * workers):
        pass
    started = time.perf_counter()
    for _ in itertools.islice(batches, timed_batches):
        pass
    return timed_batches * batch / (time.perf_counter() - started)


def webdataset_speed(shards: str, batch: int, workers: int) -> float:
    import torch
    import webdataset

    transform, tokenizer = open_clip.image_transform(224, is_train=True), open_clip.get_tokenizer("ViT-B-32")
    samples = webdataset.WebDataset(shards, resampled=True, shardshuffle=False).shuffle(batch).decode("pilrgb")
    pairs = samples.to_tuple("jpg", "txt").map_tuple(transform, lambda caption: tokenizer(caption)[0])
    loader = torch.utils.data.DataLoader(pairs.batched(batch), batch_size=None, num_workers=workers)
    return pairs_per_second(loader, batch, workers)


def dsclip_speed(shards: str, batch: int, workers: int) -> float:
    from dsclip.config import DataConfig
    from dsclip.data.find.resolver import open_dataset
    from dsclip.data.load.loader import Loader
    from dsclip.data.load.readers import TrainingReader
    from dsclip.data.transform import Transform

    dataset, tokenizer = open_dataset(shards, DataConfig()), open_clip.get_tokenizer("ViT-B-32")
    loader = Loader(TrainingReader(dataset, Transform(224, 224), tokenizer, 0, True), batch, workers)
    positions = (range(start, start + batch) for start in itertools.count(0, batch))
    speed = pairs_per_second(loader.batches(positions), batch, workers)
    loader.close()
    return speed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_optional_data_flag(parser)
    parser.add_argument("--workers", type=int, default=1)
    args = parser.parse_args()
    rows = []
    for name, (size, batch) in SIZES.items():
        with tempfile.TemporaryDirectory() as folder:
            shards = write_shards(Path(folder, "shards"), args.data, 2 * args.workers, 8 * batch, size)
            rounds = [
                [in_own_process(measure, shards, batch, args.workers) for measure in (webdataset_speed, dsclip_speed)]
                for _ in range(ROUNDS)
            ]
        medians = [f"{statistics.median(rates):,.1f}" for rates in zip(*rounds, strict=True)]
        ratios = [dsclip_rate / webdataset_rate for webdataset_rate, dsclip_rate in rounds]
        by_round = ", ".join(f"{ratio:.2f}" for ratio in ratios)
        rows.append([name, *medians, f"{statistics.median(ratios):.2f}x", by_round])
    header = ["Images", "webdataset, pairs/s", "dsclip, pairs/s", "Median ratio", "By round"]
    print(f"{measured_on()}, with {args.workers} workers.\n\n{table(header, rows)}")


if __name__ == "__main__":
    main()
