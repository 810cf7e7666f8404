"""Scores what LoRA on class folders teaches SigLIP, and what it makes it forget.

It trains on Fashion-MNIST, alone and mixed with Flickr8k, and scores the test images of both. The same command again
resumes it.
"""

import argparse
from pathlib import Path

from scripts.benchmarks.shared.common import ds_config, dsclip, flags, measured_on, table, write_json
from scripts.benchmarks.shared.fashion import SOURCE, write_classes
from scripts.benchmarks.shared.flickr import add_flickr_flag, read_flickr

MODEL = "hf-hub:google/siglip-base-patch16-224"
BATCH, FLICKR_FRACTION = 32, 0.25


def write_photographs(data: Path, count: int, folder: Path) -> Path:
    """Writes Flickr8k's first `count` test images with one caption each, unless `folder` exists, and returns it."""
    if not folder.exists():
        samples = read_flickr(data, "test", limit=count)
        folder.mkdir()
        for number, sample in enumerate(samples):
            (folder / f"{number}.jpg").write_bytes(sample.image)
            (folder / f"{number}.txt").write_text(sample.captions[0])
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_flickr_flag(parser)
    parser.add_argument("--source", type=Path, default=SOURCE)
    parser.add_argument("--out", type=Path, default=Path("runs/lora-classes"))
    parser.add_argument("--images", type=int, default=512, help="Fashion-MNIST images, each trained on once.")
    parser.add_argument("--photographs", type=int, default=100, help="Flickr8k's test images to score.")
    parser.add_argument("--size", type=int, default=160, help="The image size. At 128 px SigLIP is near chance.")
    args = parser.parse_args()
    folder, steps = args.out, args.images // BATCH
    classes = write_classes(args.source, "train", range(args.images), folder / "classes")
    test_data = {"eval.zero_shot": write_classes(args.source, "t10k", range(1000), folder / "test-classes")}
    test_data["data.val"] = write_photographs(args.data, args.photographs, folder / "test-photographs")
    base_model = {"model.name": MODEL, "model.image_size": args.size}
    options = base_model | {"lora.rank": 8, "model.lock_text": True, "save.keep": 0}
    options["ds_config"] = write_json(folder / "ds.json", ds_config(BATCH, BATCH, "fp32"))

    mixed_sources = [classes, args.data / "flickr8k/train", "--data.weights", 1 - FLICKR_FRACTION, FLICKR_FRACTION]
    runs = {
        "LoRA": ([classes], steps),
        "LoRA, a quarter Flickr8k": (mixed_sources, round(steps / (1 - FLICKR_FRACTION))),
    }
    scores = {"Zero-shot": dsclip("evaluate", *flags(base_model | test_data))}
    for number, (name, (sources, run_steps)) in enumerate(runs.items()):
        out = folder / f"run-{number}"
        dsclip("train", *flags(options | {"steps": run_steps, "out": out}), "--data.train", *sources)
        scores[name] = dsclip("evaluate", out / "model", *flags(test_data))
    names = ["zero_shot_top1", "text_to_image_R@1", "text_to_image_R@5", "text_to_image_R@10"]
    rows = [[name, *(f"{run_scores[score]:.1%}" for score in names)] for name, run_scores in scores.items()]
    header = ["", "Fashion-MNIST top-1", "Flickr8k text to image, at 1", "at 5", "at 10"]
    print(f"{measured_on()}.\n\n{table(header, rows)}")


if __name__ == "__main__":
    main()
