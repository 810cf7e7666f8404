"""What recipes/dynamic.yaml's sampled negatives and filter are worth, on the scenes of scenes.py at 56 px.

The batch, the micro batch, the queue and the sample are a 64th of the recipe's. All else is read from the recipe.
"""

import argparse
from typing import Any

import yaml

from dsclip.config.values import flattened
from dsclip.engine.json.file import read_ds_config
from scripts.benchmarks.shared.arms import Arm, run_all
from scripts.benchmarks.shared.common import ROOT, ds_config, table, write_json
from scripts.benchmarks.shared.scenes import Scenes, parser

RECIPE = flattened(yaml.safe_load((ROOT / "recipes/dynamic.yaml").read_text()))
MICRO_BATCHES = RECIPE["step.batch"] // read_ds_config(RECIPE["ds_config"])["train_micro_batch_size_per_gpu"]
METHOD = {
    flag: value for flag, value in RECIPE.items() if flag not in ("ds_config", "epochs", "model.name", "step.batch")
}
"""The recipe's flags that hold for any model and batch."""

SCALE, PAIRS, SHUFFLED = 64, 128_000, 0.3
BATCH = RECIPE["step.batch"] // SCALE
RATES = (2.5e-4, 5e-4, 1e-3)
VARIANTS: list[dict[str, Any]] = [
    {"sample": 16384},
    {"share": 0.25},
    {"shuffled": True, "share": 0.0},
    {"shuffled": True},
    {"shuffled": True, "share": 0.25},
    {"shuffled": True, "flags": {"temperature.mode": "learned"}},
    {"shuffled": True, "flags": {"queue.sides": "both"}},
    {"shuffled": True, "flags": {"step.cache": True}},
]
"""Changes to the recipe, which are tried on one seed."""
OUT = "runs/dynamic"


def open_scenes(given: argparse.Namespace) -> Scenes:
    return Scenes(given.source, given.out / str(given.pairs), side=56)


def _options(scenes: Scenes, pairs: int, config: dict[str, Any], name: str, shuffled: bool = False) -> dict[str, Any]:
    shard = scenes.shard("noisy", pairs, shuffled=SHUFFLED) if shuffled else scenes.shard("train", pairs)
    path = write_json(scenes.folder / f"{name}.json", config)
    return scenes.options(BATCH, {"data.train": shard, "steps": pairs // BATCH, "ds_config": path})


def plain_arm(scenes: Scenes, pairs: int, shuffled: bool = False, rates: tuple[float, ...] = RATES) -> Arm:
    """CLIP's loss on the whole batch under autocast, which is open_clip's mixed precision."""
    options = _options(scenes, pairs, ds_config(BATCH, BATCH, "autocast", stage=0), "plain", shuffled)
    return Arm(f"Plain{', shuffled' * shuffled}", options, rates)


def recipe_arm(
    scenes: Scenes,
    pairs: int,
    sample: int = RECIPE["queue.sample"],
    share: float = RECIPE["filter.share"],
    shuffled: bool = False,
    rates: tuple[float, ...] = RATES,
    flags: dict[str, Any] | None = None,
) -> Arm:
    """The recipe in bf16, since a CPU has no fp16. `sample` is given at the recipe's scale."""
    config = ds_config(BATCH, BATCH // MICRO_BATCHES, "bf16") | {"data_types": {"grad_accum_dtype": "fp32"}}
    scaled = {"queue.size": RECIPE["queue.size"] // SCALE, "queue.sample": sample // SCALE, "filter.share": share}
    name = f"Sample {sample}, share {share:g}{', shuffled' * shuffled}"
    flags = flags or {}
    name += "".join(f", {flag} {value}" for flag, value in flags.items())
    return Arm(name, _options(scenes, pairs, config, "accumulating", shuffled) | METHOD | scaled | flags, rates)


def main() -> None:
    arguments = parser(__doc__, OUT)
    arguments.add_argument("--pairs", type=int, default=PAIRS)
    given = arguments.parse_args()
    scenes = open_scenes(given)
    tuned = [plain_arm(scenes, given.pairs), recipe_arm(scenes, given.pairs)]
    run_all(scenes, tuned, given.seeds, given.jobs)

    variants = [recipe_arm(scenes, given.pairs, rates=(tuned[1].best_rate,), **change) for change in VARIANTS]
    variants.append(plain_arm(scenes, given.pairs, shuffled=True, rates=(tuned[0].best_rate,)))
    run_all(scenes, variants, 1, given.jobs)
    print(table(["Run", *Arm.HEADER], [(arm.name, *arm.cells()) for arm in tuned + variants]))


if __name__ == "__main__":
    main()
