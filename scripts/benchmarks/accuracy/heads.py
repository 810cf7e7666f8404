"""recipes/heads.yaml on Flickr8k, twice, and its best/ on the test split. Further flags go to both runs.

With --large, it takes two steps at batch 32,768 on made-up features in place of that, for data sets of these sizes.
"""

import argparse
import contextlib
import os
import re
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

from scripts.benchmarks.shared.common import ROOT, dsclip, flags, in_own_process, measured_on, metrics, table

RECIPE = ROOT / "recipes/heads.yaml"


class MadeUpPairs:
    def __init__(self, count: int) -> None:
        self._count = count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, number: int) -> tuple[bytes, str]:
        return b"P6 1 1 255 " + number.to_bytes(3), f"the picture with the number {number}"


def _own_memory() -> int:
    """Resident bytes, without mapped files."""
    return 1024 * sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\s+(\d+)", Path("/proc/self/status").read_text())))


def large_steps(samples: int, folder: str) -> list[Any]:
    import numpy as np

    from dsclip import fit
    from dsclip.cli.parsing import parse
    from dsclip.embeddings.embedder import Embedder
    from dsclip.run.loop import Run

    def made_up(embedder: Any, batch: Any, sides: list[str]) -> dict[str, np.ndarray]:
        shape = (len(batch.tokens), embedder.model.embed_dim)
        return {side: np.random.default_rng().standard_normal(shape, np.float32) for side in sides}

    def two_steps(run: Run, batches: Any, number: int) -> Any:
        if number > 2:
            raise KeyboardInterrupt
        return take(run, batches, number)

    def watch() -> None:
        while True:
            peak[0] = max(peak[0], _own_memory())
            time.sleep(0.01)

    take, peak = Run._take_step, [0]
    Embedder.batch, Run._take_step = made_up, two_steps
    threading.Thread(target=watch, daemon=True).start()
    options = {"config": RECIPE, "step.batch": 32768, "model.image_size": 14, "data.workers": 0, "save.keep": 0}
    options |= {"out": f"{folder}/run", "data.cache_dir": folder}
    with contextlib.suppress(KeyboardInterrupt):
        fit(parse("train", flags(options))[0], train=MadeUpPairs(samples))
    last = metrics(Path(folder, "run"))[-1]
    return [f"{samples:,}", f"{peak[0] / 2**30:.2f}", f"{last['loss']:.2f}", f"{last['pairs_per_second']:,.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--data", type=Path, default=os.environ.get("DSCLIP_DATA", "."), help="Has flickr8k/.")
    parser.add_argument("--out", type=Path, default=Path("runs/heads"))
    parser.add_argument("--large", type=int, nargs="+", metavar="SAMPLES")
    given, more = parser.parse_known_args()
    if given.large:
        rows = []
        for samples in given.large:
            with tempfile.TemporaryDirectory() as folder:
                rows.append(in_own_process(large_steps, samples, folder))
        print(f"{measured_on()}.\n\n{table(['Samples', 'Peak GiB', 'Loss', 'Pairs/s'], rows)}")
        return
    shards, rows = given.data / "flickr8k", []
    options = {"config": RECIPE, "data.train": shards, "data.val": shards, "data.embeddings_dir": given.out / "stores"}
    for name in ("first", "second"):
        started = sum(os.times()[2:4])
        dsclip("train", *flags(options | {"model.image_size": 112, "out": given.out / name}), *more)
        recall = max(row["text_to_image_R@10"] for row in metrics(given.out / name, steps=False))
        rows.append(
            [f"The {name} run, on the validation split", f"{recall:.1%}", f"{sum(os.times()[2:4]) - started:.0f}"]
        )
        print(rows[-1], flush=True)
    tested = dsclip("evaluate", given.out / "first/best", "--data.val", shards / "test")
    rows.append(["Its best/, on the test split", f"{tested['text_to_image_R@10']:.1%}", ""])
    print(f"{measured_on()}.\n\n{table(['', 'Text to image, recall at 10', 'CPU seconds'], rows)}")


if __name__ == "__main__":
    main()
