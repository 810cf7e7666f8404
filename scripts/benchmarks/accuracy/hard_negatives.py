"""Whether hard negatives teach word order, on the scenes of scenes.py at 28 px.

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
from scripts.benchmarks.shared.scenes import TEST_IMAGES, Scenes, caption, parser, swaps, top1

BATCH = 32


def prefers_right(scenes: Scenes, model: Path) -> float:
    """In percent, of the test images whose items are not all of one class."""
    rng, encoder = random.Random(1), dsclip.load(str(model))
    tests = [(image, four) for image, four in zip(*scenes.draw("t10k", TEST_IMAGES), strict=True) if swaps(four)]
    images = encoder.encode_images([Image.fromarray(image) for image, _ in tests])
    right = encoder.encode_texts([caption(four) for _, four in tests])
    swapped = encoder.encode_texts([rng.choice(swaps(four)) for _, four in tests])
    return 100 * int(((images * (right - swapped)).sum(1) > 0).sum()) / len(tests)


def main() -> None:
    arguments = parser(__doc__, "runs/hard-negatives")
    arguments.add_argument("--steps", type=int, default=1000)
    given = arguments.parse_args()
    scenes = Scenes(given.source, given.out / str(given.steps), side=28)
    data = {"data.train": scenes.shard("train", BATCH * given.steps, swapped=True), "optim.lr": 5e-4}
    variants = {"Plain CLIP": data, "With hard negatives": data | {"data.negatives": "swapped"}}
    with ThreadPoolExecutor(given.jobs) as pool:
        started = {
            name: [pool.submit(scenes.train, name, scenes.options(BATCH, changes), seed) for seed in range(given.seeds)]
            for name, changes in variants.items()
        }
    rows = []
    for name, runs in started.items():
        shares = [prefers_right(scenes, run.result() / "model") for run in runs]
        means = statistics.mean(shares), statistics.mean(top1(run.result()) for run in runs)
        rows.append((name, ", ".join(f"{share:.1f}" for share in shares), *(f"{mean:.1f}" for mean in means)))
    print(table([f"After {given.steps:,} steps", "Prefer the right caption (%), by seed", "Mean", "Mean top-1"], rows))


if __name__ == "__main__":
    main()
