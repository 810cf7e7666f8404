"""Counts how often training misses a copy of a validation image, and how often it takes another image for one.

Each kind of image gets a validation set, a set of other images, and copies of the validation images in each alteration.
"""

import argparse
import tempfile
import time
from collections import Counter
from pathlib import Path

from PIL import Image

from dsclip.config import DataConfig
from dsclip.data.find.overlap import ScoredImages
from dsclip.data.find.resolver import open_dataset
from dsclip.data.read.python_data import PythonData
from dsclip.dist.comm import Comm
from scripts.benchmarks.shared.common import measured_on, table
from scripts.benchmarks.shared.fashion import SOURCE, read_fashion
from scripts.benchmarks.shared.flickr import add_flickr_flag, read_flickr
from scripts.benchmarks.shared.lookalikes import ALTERATIONS, KINDS, altered, encoded

Images = list[bytes]


def photographs(data: Path, split: str) -> Images:
    return [sample.image for sample in read_flickr(data, split)]


def fashion_images(split: str) -> Images:
    images, _ = read_fashion(SOURCE, split)
    return [encoded(Image.fromarray(image)) for image in images]


def image_sets(kind: str, args: argparse.Namespace) -> tuple[Images, Images]:
    """Returns the validation images of this kind, and other images of it that are no copies of those."""
    if kind == "photographs":
        return photographs(args.data, "val") + photographs(args.data, "test"), photographs(args.data, "train")
    if kind == "fashion":
        return fashion_images("t10k"), fashion_images("train")
    drawn = map(KINDS[kind], range(args.scored + args.others))
    distinct = list(dict.fromkeys(drawn))  # two numbers may draw the same image
    return distinct[: args.scored], distinct[args.scored :]


def measure(name: str, scored: Images, others: Images, copies: int) -> list[object]:
    """Checks the other images and `copies` altered copies against the `scored` images, and returns a table row."""
    with tempfile.TemporaryDirectory() as cache:
        config = DataConfig(workers=0, cache_dir=cache)
        pairs = [(image, "a scored image") for image in scored]
        copy_finder = ScoredImages.of(open_dataset(PythonData.of(pairs, "train"), config), config, Comm()).copy_finder
    started = time.process_time()
    false_matches = [image for image in others if list(copy_finder.find_originals(image))]
    milliseconds = 1000 * (time.process_time() - started) / len(others)
    missed: Counter[str] = Counter()
    for number in range(copies):
        alteration = list(ALTERATIONS)[number % len(ALTERATIONS)]
        missed[alteration] += not any(copy_finder.find_originals(altered(scored[number % len(scored)], alteration)))
    causes = "; ".join(f"{count} of {alteration}" for alteration, count in missed.items() if count)
    misses = f"{missed.total()} of {copies:,}" + (f" ({causes})" if causes else "")
    return [name, f"{len(scored):,}", misses, f"{len(false_matches):,} of {len(others):,}", f"{milliseconds:.1f}"]


def main() -> None:
    kinds = [*KINDS, "photographs", "fashion"]
    parser = argparse.ArgumentParser(description=__doc__)
    add_flickr_flag(parser)
    parser.add_argument("--only", nargs="+", choices=kinds, default=kinds)
    parser.add_argument("--scored", type=int, default=1000, help="Validation images of each generated kind.")
    parser.add_argument("--others", type=int, default=2000, help="Other images of each generated kind.")
    parser.add_argument("--copies", type=int, default=800)
    args = parser.parse_args()
    header = ["Images", "Scored", "Copies missed", "Others taken for copies", "CPU ms to decode and judge another"]
    print(f"{measured_on()}.\n\n{table(header, [])}", end="", flush=True)
    for kind in args.only:
        row = measure(kind, *image_sets(kind, args), args.copies)
        print(f"| {' | '.join(map(str, row))} |", flush=True)


if __name__ == "__main__":
    main()
