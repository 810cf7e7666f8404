"""How often training misses a copy of a scored image, and how often it skips another image for one.

Each kind of image gets a scored set, a training set of other images, and copies of the scored ones in every alteration.
"""

import argparse
import gzip
import os
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from dsclip.config import DataConfig
from dsclip.data.find.overlap import ScoredImages
from dsclip.data.find.resolver import open_dataset
from dsclip.data.read.python_data import PythonData
from dsclip.dist.comm import Comm
from scripts.benchmarks.shared import fashion
from scripts.benchmarks.shared.common import machine, table
from scripts.benchmarks.shared.lookalikes import ALTERATIONS, KINDS, altered, encoded

Images = list[bytes]


def photographs(data: Path, split: str) -> Images:
    dataset = open_dataset(f"{data}/flickr8k/{split}::split=all", DataConfig(workers=0))
    return [dataset.read(number).image for number in range(len(dataset))]


def fashion_images(split: str) -> Images:
    content = gzip.decompress((fashion.SOURCE / f"{split}-images-idx3-ubyte.gz").read_bytes())
    return [encoded(Image.fromarray(each)) for each in np.frombuffer(content, np.uint8)[16:].reshape(-1, 28, 28)]


def sets(given: argparse.Namespace) -> Iterator[tuple[str, Images, Images]]:
    """Each kind's name, its scored images, and its other images."""
    for name in given.only:
        if name == "photographs":
            yield (
                name,
                photographs(given.data, "val") + photographs(given.data, "test"),
                photographs(given.data, "train"),
            )
        elif name == "fashion":
            yield name, fashion_images("t10k"), fashion_images("train")
        else:  # two numbers may draw the same image
            drawn = list(dict.fromkeys(map(KINDS[name], range(given.scored + given.others))))
            yield name, drawn[: given.scored], drawn[given.scored :]


def measure(name: str, scored: Images, others: Images, copies: int) -> list[object]:
    with tempfile.TemporaryDirectory() as cache:
        config = DataConfig(workers=0, cache_dir=cache)
        pairs = [(image, "a scored image") for image in scored]
        originals = ScoredImages.of(open_dataset(PythonData.of(pairs, "train"), config), config, Comm()).originals
    started = time.process_time()
    matches = [found for image in others if (found := list(originals.of(image)))]
    milliseconds = 1000 * (time.process_time() - started) / len(others)
    missed: Counter[str] = Counter()
    for number in range(copies):
        alteration = list(ALTERATIONS)[number % len(ALTERATIONS)]
        missed[alteration] += not any(originals.of(altered(scored[number % len(scored)], alteration)))
    causes = "; ".join(f"{count} of {alteration}" for alteration, count in (+missed).items())
    misses = f"{missed.total()} of {copies:,}" + (f" ({causes})" if causes else "")
    return [name, f"{len(scored):,}", misses, f"{len(matches):,} of {len(others):,}", f"{milliseconds:.1f}"]


def main() -> None:
    kinds = [*KINDS, "photographs", "fashion"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=os.environ.get("DSCLIP_DATA"), help="Has flickr8k/.")
    parser.add_argument("--only", nargs="+", choices=kinds, default=kinds)
    parser.add_argument("--scored", type=int, default=1000, help="Of each drawn kind.")
    parser.add_argument("--others", type=int, default=2000, help="Of each drawn kind.")
    parser.add_argument("--copies", type=int, default=800)
    given = parser.parse_args()
    header = ["Images", "Scored", "Copies missed", "Others taken for copies", "CPU ms to decode and judge another"]
    print(f"Measured on {machine()}.\n\n{table(header, [])}", end="", flush=True)
    for name, scored, others in sets(given):
        print(f"| {' | '.join(map(str, measure(name, scored, others, given.copies)))} |", flush=True)


if __name__ == "__main__":
    main()
