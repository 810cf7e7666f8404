"""Scores recipes/dynamic.yaml against plain training on the scenes (shared/scenes.py), with clean and noisy captions.

The batch, the micro batch, the queue and the sample are a 64th of the recipe's. All else is read from the recipe.
"""

import argparse
from typing import Any

import yaml

from dsclip.config.values import flatten_dict
from dsclip.engine.json.file import read_ds_config
from scripts.benchmarks import ROOT
from scripts.benchmarks.shared.common import ds_config, table, write_json
from scripts.benchmarks.shared.scenes import Scenes, scenes_parser
from scripts.benchmarks.shared.sweeps import Sweep, run_sweeps

RECIPE = flatten_dict(yaml.safe_load((ROOT / "recipes/dynamic.yaml").read_text()))
MICRO_BATCHES = RECIPE["step.batch"] // read_ds_config(RECIPE["ds_config"])["train_micro_batch_size_per_gpu"]
METHOD_FLAGS = {
    flag: value for flag, value in RECIPE.items() if flag not in ("ds_config", "epochs", "model.name", "step.batch")
}
"""The recipe's flags that hold for any model and batch."""

SCALE, PAIRS, SHUFFLED_FRACTION = 64, 128_000, 0.3
BATCH = RECIPE["step.batch"] // SCALE
RATES = (2.5e-4, 5e-4, 1e-3)
VARIANTS: list[dict[str, Any]] = [
    {"sample": 16384},
    {"share": 0.25},
    {"shuffled": True, "share": 0.0},
    {"shuffled": True, "share": 0.25},
    {"shuffled": True, "flags": {"queue.balance": False}},
    {"shuffled": True, "flags": {"queue.sides": "both"}},
    {"shuffled": True, "flags": {"step.cache": True}},
]
"""Arguments of `recipe_sweep` that change the recipe. Each is tried on one seed."""
OUT = "runs/dynamic"


def open_scenes(args: argparse.Namespace) -> Scenes:
    return Scenes(args.source, args.out / str(args.pairs), side=56)


def _options(scenes: Scenes, pairs: int, config: dict[str, Any], name: str, shuffled: bool = False) -> dict[str, Any]:
    """Returns the flags of one pass over the scenes, with the DeepSpeed `config` written to a file of this `name`."""
    shard = scenes.shard("noisy", pairs, shuffled=SHUFFLED_FRACTION) if shuffled else scenes.shard("train", pairs)
    path = write_json(scenes.folder / f"{name}.json", config)
    return scenes.options(BATCH, {"data.train": shard, "steps": pairs // BATCH, "ds_config": path})


def plain_sweep(scenes: Scenes, pairs: int, shuffled: bool = False, rates: tuple[float, ...] = RATES) -> Sweep:
    """Returns the baseline: CLIP's loss on the whole batch under autocast, which is open_clip's mixed precision."""
    options = _options(scenes, pairs, ds_config(BATCH, BATCH, "autocast", stage=0), "plain", shuffled)
    return Sweep(f"Plain{', shuffled' if shuffled else ''}", options, rates)


def recipe_sweep(
    scenes: Scenes,
    pairs: int,
    sample: int = RECIPE["queue.sample"],
    share: float = RECIPE["filter.share"],
    shuffled: bool = False,
    rates: tuple[float, ...] = RATES,
    flags: dict[str, Any] | None = None,
) -> Sweep:
    """Returns the recipe's sweep, in bf16 since a CPU has no fp16.

    `sample` is --queue.sample at the recipe's full scale, `share` is --filter.share, and `flags` are further changes.
    """
    config = ds_config(BATCH, BATCH // MICRO_BATCHES, "bf16") | {"data_types": {"grad_accum_dtype": "fp32"}}
    scaled = {"queue.size": RECIPE["queue.size"] // SCALE, "queue.sample": sample // SCALE, "filter.share": share}
    name = f"Sample {sample}, share {share:g}{', shuffled' if shuffled else ''}"
    flags = flags or {}
    name += "".join(f", {flag} {value}" for flag, value in flags.items())
    return Sweep(name, _options(scenes, pairs, config, "accumulating", shuffled) | METHOD_FLAGS | scaled | flags, rates)


def main() -> None:
    parser = scenes_parser(__doc__, OUT)
    parser.add_argument("--pairs", type=int, default=PAIRS)
    args = parser.parse_args()
    scenes = open_scenes(args)
    plain, recipe = plain_sweep(scenes, args.pairs), recipe_sweep(scenes, args.pairs)
    run_sweeps(scenes, [plain, recipe], args.seeds, args.jobs)

    noisy = [
        plain_sweep(scenes, args.pairs, shuffled=True, rates=(plain.best_rate,)),
        recipe_sweep(scenes, args.pairs, shuffled=True, rates=(recipe.best_rate,)),
    ]
    run_sweeps(scenes, noisy, args.seeds, args.jobs)
    variants = [recipe_sweep(scenes, args.pairs, rates=(recipe.best_rate,), **change) for change in VARIANTS]
    run_sweeps(scenes, variants, seeds=1, jobs=args.jobs)
    print(table(["Run", *Sweep.HEADER], [(sweep.name, *sweep.cells()) for sweep in (plain, recipe, *noisy, *variants)]))


if __name__ == "__main__":
    main()
