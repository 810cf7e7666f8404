"""What LoRA on class folders teaches SigLIP, and what it makes it forget.

It trains on Fashion-MNIST (Debian's dataset-fashion-mnist), alone and mixed with Flickr8k. Both are scored on their
test images. The same command again goes on where it stopped.
"""

import argparse
import os
from pathlib import Path

from dsclip.config import DataConfig
from dsclip.data.find.resolver import open_dataset
from scripts.benchmarks.shared.common import ds_config, dsclip, flags, measured_on, table, write_json
from scripts.benchmarks.shared.fashion import SOURCE, write_classes

MODEL = "hf-hub:google/siglip-base-patch16-224"
BATCH, FLICKR_FRACTION = 32, 0.25


def write_photographs(shards: Path, count: int, folder: Path) -> Path:
    """The first few, each with one caption."""
    dataset = open_dataset(f"{shards}::split=all", DataConfig())
    for number in range(0 if folder.exists() else count):
        folder.mkdir(exist_ok=True)
        sample = dataset.read(number)
        (folder / f"{number}.jpg").write_bytes(sample.image)
        (folder / f"{number}.txt").write_text(sample.captions[0])
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=os.environ.get("DSCLIP_DATA", "."), help="Has flickr8k/.")
    parser.add_argument("--source", type=Path, default=SOURCE)
    parser.add_argument("--out", type=Path, default=Path("runs/lora-classes"))
    parser.add_argument("--images", type=int, default=512, help="Of Fashion-MNIST. Each is seen once.")
    parser.add_argument("--photographs", type=int, default=100, help="Of Flickr8k's test set.")
    parser.add_argument("--size", type=int, default=160, help="In every score. At 128 px SigLIP is near chance.")
    given = parser.parse_args()
    folder, steps = given.out, given.images // BATCH
    classes = write_classes(given.source, "train", range(given.images), folder / "classes")
    tests = {"eval.zero_shot": write_classes(given.source, "t10k", range(1000), folder / "test-classes")}
    tests["data.val"] = write_photographs(given.data / "flickr8k/test", given.photographs, folder / "test-photographs")
    start = {"model.name": MODEL, "model.image_size": given.size}
    options = start | {"lora.rank": 8, "model.lock_text": True, "save.keep": 0}
    options["ds_config"] = write_json(folder / "ds.json", ds_config(BATCH, BATCH, "fp32"))

    mixed = [classes, given.data / "flickr8k/train", "--data.weights", 1 - FLICKR_FRACTION, FLICKR_FRACTION]
    runs = {"LoRA": ([classes], steps), "LoRA, a quarter Flickr8k": (mixed, round(steps / (1 - FLICKR_FRACTION)))}
    scores = {"Zero-shot": dsclip("evaluate", *flags(start | tests))}
    for number, (name, (sources, length)) in enumerate(runs.items()):
        out = folder / f"run-{number}"
        dsclip("train", *flags(options | {"steps": length, "out": out}), "--data.train", *sources)
        scores[name] = dsclip("evaluate", out / "model", *flags(tests))
    names = ["zero_shot_top1", "text_to_image_R@1", "text_to_image_R@5", "text_to_image_R@10"]
    rows = [[name, *(f"{found[score]:.1%}" for score in names)] for name, found in scores.items()]
    header = ["", "Fashion-MNIST top-1", "Flickr8k text to image, at 1", "at 5", "at 10"]
    print(f"{measured_on()}.\n\n{table(header, rows)}")


if __name__ == "__main__":
    main()
