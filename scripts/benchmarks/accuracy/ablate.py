"""What the queue's options and the filter are worth, on the scenes of scenes.py at 28 px."""

from concurrent.futures import ThreadPoolExecutor

from scripts.benchmarks.shared.common import table
from scripts.benchmarks.shared.scenes import Scenes, parser, top1

BATCH, SHUFFLED = 32, 0.3
QUEUED = "Batch 32, queue of 1,024"


def main() -> None:
    arguments = parser(__doc__, "runs/ablation")
    arguments.add_argument("--pairs", type=int, default=128_000)
    given = arguments.parse_args()
    scenes = Scenes(given.source, given.out / str(given.pairs), side=28)
    queue = {"queue.size": 1024, "data.train": scenes.shard("clean", given.pairs)}
    noisy = {"data.train": scenes.shard("noisy", given.pairs, shuffled=SHUFFLED)}
    # The filter starts after a quarter of the run.
    filtered = {"filter.share": SHUFFLED, "filter.after": given.pairs // BATCH // 4}
    variants = {
        QUEUED: {},
        "Momentum 0": {"queue.momentum": 0},
        "256 entries sampled": {"queue.sample": 256},
        "30% of captions shuffled": noisy,
        "The same, with the lowest 30% filtered": noisy | filtered,
    }
    with ThreadPoolExecutor(given.jobs) as pool:
        runs = {
            name: [
                pool.submit(scenes.train, name, scenes.options(BATCH, queue | changes), seed)
                for seed in range(given.seeds if name == QUEUED else 1)
            ]
            for name, changes in variants.items()
        }
    rows = [(name, ", ".join(f"{top1(run.result()):.1f}" for run in seeds)) for name, seeds in runs.items()]
    print(table([f"After {given.pairs:,} pairs", "Top-1 (%), seed by seed"], rows))


if __name__ == "__main__":
    main()
