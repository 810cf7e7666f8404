"""Scores the queue's momentum and sampling, and the relevance filter, on the scenes (shared/scenes.py) at 28 px."""

from concurrent.futures import ThreadPoolExecutor

from scripts.benchmarks.shared.common import table
from scripts.benchmarks.shared.scenes import Scenes, scenes_parser, top1

BATCH, SHUFFLED_FRACTION = 32, 0.3
BASELINE = "Batch 32, queue of 1,024"


def main() -> None:
    parser = scenes_parser(__doc__, "runs/ablation")
    parser.add_argument("--pairs", type=int, default=128_000)
    args = parser.parse_args()
    scenes = Scenes(args.source, args.out / str(args.pairs), side=28)
    queue = {"queue.size": 1024, "data.train": scenes.shard("clean", args.pairs)}
    noisy = {"data.train": scenes.shard("noisy", args.pairs, shuffled=SHUFFLED_FRACTION)}
    # The filter starts after a quarter of the run.
    filtered = {"filter.share": SHUFFLED_FRACTION, "filter.after": args.pairs // BATCH // 4}
    variants = {
        BASELINE: {},
        "Momentum 0": {"queue.momentum": 0},
        "256 entries sampled": {"queue.sample": 256},
        "30% of captions shuffled": noisy,
        "The same, with the lowest 30% filtered": noisy | filtered,
    }
    with ThreadPoolExecutor(args.jobs) as pool:
        runs = {
            name: [
                pool.submit(scenes.train, name, scenes.options(BATCH, queue | changes), seed)
                for seed in range(args.seeds if name == BASELINE else 1)
            ]
            for name, changes in variants.items()
        }
    rows = [(name, ", ".join(f"{top1(run.result()):.1f}" for run in by_seed)) for name, by_seed in runs.items()]
    print(table([f"After {args.pairs:,} pairs", "Top-1 (%), seed by seed"], rows))


if __name__ == "__main__":
    main()
