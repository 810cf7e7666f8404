"""What each kind of queue is worth, on the scenes of scenes.py at 56 px. Every run sees each scene once, in fp32."""

from pathlib import Path

from scripts.benchmarks.shared.arms import Arm, run_all
from scripts.benchmarks.shared.common import table, write_json
from scripts.benchmarks.shared.scenes import Scenes, parser

BATCH, MICRO_BATCHES, PAIRS = 32, 4, 128_000
RATES = (2.5e-4, 5e-4, 1e-3)
PLAIN, BOTH_SIDES = "No queue", "Both sides"
CACHED, ACCUMULATED = "Captions", "Captions, no cache"
OUT = "runs/queue-sides"


def open_scenes(source: Path, out: Path, pairs: int) -> Scenes:
    return Scenes(source, out / str(pairs), side=56)


def arms(scenes: Scenes, pairs: int) -> dict[str, Arm]:
    """Where the size of a chunk changes nothing, a run takes its batch in one."""
    plain = scenes.options(BATCH, {"data.train": scenes.shard("train", pairs), "steps": pairs // BATCH})
    sizes = {"train_batch_size": BATCH, "train_micro_batch_size_per_gpu": BATCH // MICRO_BATCHES}
    accumulating = {"ds_config": write_json(scenes.folder / "accumulating.json", sizes), "step.cache": False}
    both_sides = plain | {"queue.size": 1024}
    captions = both_sides | {"queue.sides": "text"}
    options = {PLAIN: plain, BOTH_SIDES: both_sides, CACHED: captions, ACCUMULATED: captions | accumulating}
    options["Both sides, no cache"] = both_sides | {"step.cache": False}
    return {name: Arm(name, flags, RATES) for name, flags in options.items()}


def main() -> None:
    arguments = parser(__doc__, OUT)
    arguments.add_argument("--pairs", type=int, default=PAIRS)
    given = arguments.parse_args()
    scenes = open_scenes(given.source, given.out, given.pairs)
    chosen = list(arms(scenes, given.pairs).values())
    run_all(scenes, chosen, given.seeds, given.jobs)
    print(table(["Queue", *Arm.HEADER], [(arm.name, *arm.cells()) for arm in chosen]))


if __name__ == "__main__":
    main()
