"""Scores each kind of queue on the scenes (shared/scenes.py) at 56 px. Every run sees each scene once, in fp32."""

from scripts.benchmarks.shared.common import table, write_json
from scripts.benchmarks.shared.scenes import Scenes, scenes_parser
from scripts.benchmarks.shared.sweeps import Sweep, run_sweeps

BATCH, MICRO_BATCHES, PAIRS = 32, 4, 128_000
RATES = (2.5e-4, 5e-4, 1e-3)


def queue_sweeps(scenes: Scenes, pairs: int) -> list[Sweep]:
    """Returns a sweep for each kind of queue. A run takes its batch in one chunk unless chunks change its result."""
    plain = scenes.options(BATCH, {"data.train": scenes.shard("train", pairs), "steps": pairs // BATCH})
    sizes = {"train_batch_size": BATCH, "train_micro_batch_size_per_gpu": BATCH // MICRO_BATCHES}
    accumulating = {"ds_config": write_json(scenes.folder / "accumulating.json", sizes), "step.cache": False}
    both_sides = plain | {"queue.size": 1024}
    captions = both_sides | {"queue.sides": "text"}
    options = {
        "No queue": plain,
        "Both sides": both_sides,
        "Captions": captions,
        "Captions, no cache": captions | accumulating,
        "Both sides, no cache": both_sides | {"step.cache": False},
    }
    return [Sweep(name, flags, RATES) for name, flags in options.items()]


def main() -> None:
    parser = scenes_parser(__doc__, "runs/queue-sides")
    parser.add_argument("--pairs", type=int, default=PAIRS)
    args = parser.parse_args()
    scenes = Scenes(args.source, args.out / str(args.pairs), side=56)
    sweeps = queue_sweeps(scenes, args.pairs)
    run_sweeps(scenes, sweeps, args.seeds, args.jobs)
    print(table(["Queue", *Sweep.HEADER], [(sweep.name, *sweep.cells()) for sweep in sweeps]))


if __name__ == "__main__":
    main()
