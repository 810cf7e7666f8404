"""Trains recipes/heads.yaml on Flickr8k twice, and scores best/ on the test split. Further flags go to both runs.

With --large, it instead measures the memory of two steps at batch 32,768, on data sets of so many random features.
"""

import argparse
import contextlib
import re
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

from scripts.benchmarks import ROOT
from scripts.benchmarks.shared.common import (
    GIB,
    child_cpu_seconds,
    dsclip,
    flags,
    in_own_process,
    measured_on,
    metrics,
    table,
    train_config,
)
from scripts.benchmarks.shared.flickr import add_flickr_flag
from scripts.benchmarks.shared.shards import OnePixelPairs

RECIPE = ROOT / "recipes/heads.yaml"


def _resident_bytes() -> int:
    """Returns this process's resident memory, without mapped files."""
    kibibytes = re.findall(r"Rss(?:Anon|Shmem):\s+(\d+)", Path("/proc/self/status").read_text())
    return 1024 * sum(map(int, kibibytes))


def large_steps(samples: int, folder: str) -> list[Any]:
    """Takes two steps at batch 32,768 on `samples` random features, and returns a table row."""
    import numpy as np

    from dsclip import fit
    from dsclip.embeddings.embedder import Embedder
    from dsclip.run.loop import Run

    def random_features(embedder: Any, batch: Any, sides: list[str]) -> dict[str, np.ndarray]:
        shape = (len(batch.tokens), embedder.model.embed_dim)
        return {side: np.random.default_rng().standard_normal(shape, np.float32) for side in sides}

    def stop_after_two_steps(run: Run, batches: Any, number: int) -> Any:
        if number > 2:
            raise KeyboardInterrupt
        return original_step(run, batches, number)

    def watch_memory() -> None:
        nonlocal peak
        while True:
            peak = max(peak, _resident_bytes())
            time.sleep(0.01)

    original_step, peak = Run._take_step, 0
    Embedder.embed_batch, Run._take_step = random_features, stop_after_two_steps
    threading.Thread(target=watch_memory, daemon=True).start()
    options = {"config": RECIPE, "step.batch": 32768, "model.image_size": 14, "data.workers": 0, "save.keep": 0}
    options |= {"out": f"{folder}/run", "data.cache_dir": folder}
    with contextlib.suppress(KeyboardInterrupt):
        fit(train_config(options), train=OnePixelPairs(samples))
    last = metrics(Path(folder, "run"))[-1]
    return [f"{samples:,}", f"{peak / GIB:.2f}", f"{last['loss']:.2f}", f"{last['pairs_per_second']:,.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add_flickr_flag(parser)
    parser.add_argument("--out", type=Path, default=Path("runs/heads"))
    parser.add_argument("--large", type=int, nargs="+", metavar="SAMPLES")
    args, train_flags = parser.parse_known_args()
    if args.large:
        rows = []
        for samples in args.large:
            with tempfile.TemporaryDirectory() as folder:
                rows.append(in_own_process(large_steps, samples, folder))
        print(f"{measured_on()}.\n\n{table(['Samples', 'Peak GiB', 'Loss', 'Pairs/s'], rows)}")
        return
    shards, rows = args.data / "flickr8k", []
    options = {"config": RECIPE, "data.train": shards, "data.val": shards, "data.embeddings_dir": args.out / "stores"}
    for name in ("first", "second"):
        started = child_cpu_seconds()
        dsclip("train", *flags(options | {"model.image_size": 112, "out": args.out / name}), *train_flags)
        recall = max(row["text_to_image_R@10"] for row in metrics(args.out / name, steps=False))
        rows.append(
            [f"The {name} run, on the validation split", f"{recall:.1%}", f"{child_cpu_seconds() - started:.0f}"]
        )
        print(rows[-1], flush=True)
    test_scores = dsclip("evaluate", args.out / "first/best", "--data.val", shards / "test")
    rows.append(["Its best/, on the test split", f"{test_scores['text_to_image_R@10']:.1%}", ""])
    print(f"{measured_on()}.\n\n{table(['', 'Text to image, recall at 10', 'CPU seconds'], rows)}")


if __name__ == "__main__":
    main()
