"""Tests whether hard negatives teach word order, on the scenes (shared/scenes.py) at 28 px.

Each training scene comes with its caption with two items swapped. The score is the share of test images that prefer
their right caption to a swapped one.
"""

import random
import statistics
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from PIL import Image

import dsclip
from scripts.benchmarks.shared.common import table
from scripts.benchmarks.shared.scenes import TEST_IMAGES, Scenes, caption, scenes_parser, swapped_captions, top1

BATCH = 32


def right_caption_share(scenes: Scenes, model: Path) -> float:
    """Returns the percentage of test scenes that prefer their caption to a swapped one, of those that have one."""
    rng, encoder = random.Random(1), dsclip.load(str(model))
    test_scenes = [
        (image, classes)
        for image, classes in zip(*scenes.draw("t10k", TEST_IMAGES), strict=True)
        if swapped_captions(classes)
    ]
    images = encoder.encode_images([Image.fromarray(image) for image, _ in test_scenes])
    right = encoder.encode_texts([caption(classes) for _, classes in test_scenes])
    swapped = encoder.encode_texts([rng.choice(swapped_captions(classes)) for _, classes in test_scenes])
    margins = (images * (right - swapped)).sum(1)
    return 100 * int((margins > 0).sum()) / len(test_scenes)


def main() -> None:
    parser = scenes_parser(__doc__, "runs/hard-negatives")
    parser.add_argument("--steps", type=int, default=1000)
    args = parser.parse_args()
    scenes = Scenes(args.source, args.out / str(args.steps), side=28)
    data = {"data.train": scenes.shard("train", BATCH * args.steps, swapped=True), "optim.lr": 5e-4}
    variants = {"Plain CLIP": data, "With hard negatives": data | {"data.negatives": "swapped"}}
    with ThreadPoolExecutor(args.jobs) as pool:
        runs_by_variant = {
            name: [pool.submit(scenes.train, name, scenes.options(BATCH, changes), seed) for seed in range(args.seeds)]
            for name, changes in variants.items()
        }
    rows = []
    for name, runs in runs_by_variant.items():
        shares = [right_caption_share(scenes, run.result() / "model") for run in runs]
        means = statistics.mean(shares), statistics.mean(top1(run.result()) for run in runs)
        rows.append((name, ", ".join(f"{share:.1f}" for share in shares), *(f"{mean:.1f}" for mean in means)))
    print(table([f"After {args.steps:,} steps", "Prefer the right caption (%), by seed", "Mean", "Mean top-1"], rows))


if __name__ == "__main__":
    main()
