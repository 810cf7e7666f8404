"""Compares Muon at batch 1,024 with AdamW at batch 128, from scratch and on as many pairs.

The tasks are the scenes (shared/scenes.py) at 28 px, and Flickr8k at 32 px, which is scored by its text-to-image recall
at 10 on the validation split.
"""

import os
from functools import partial
from pathlib import Path
from typing import Any

from scripts.benchmarks.shared.common import dsclip, metrics, table, write_json
from scripts.benchmarks.shared.flickr import add_flickr_flag
from scripts.benchmarks.shared.scenes import Scenes, scenes_parser
from scripts.benchmarks.shared.sweeps import Sweep, run_sweeps

PAIRS, SMALL_BATCH, LARGE_BATCH = 128_000, 128, 1024
MUON = {"optim.kind": "muon"}


class Flickr(Scenes):
    """Trains as `Scenes` does, but on Flickr8k, and scores by recall."""

    def __post_init__(self) -> None:
        os.environ["OMP_NUM_THREADS"] = "1"
        for split in ("train", "val"):
            if not (self.folder / split).exists():
                dsclip("pack", self.source / split, "--size", self.side, "--out", self.folder / split)

    def options(self, batch: int, changes: dict[str, Any]) -> dict[str, Any]:
        text = {"context_length": 24, "vocab_size": 49408, "width": 64, "heads": 4, "layers": 2}
        vision = {"image_size": self.side, "patch_size": 8, "width": 64, "head_width": 16, "layers": 2}
        sizes = {"train_batch_size": batch, "train_micro_batch_size_per_gpu": batch}
        return {
            "ds_config": write_json(self.folder / f"batch-{batch}.json", sizes),
            "model.name": write_json(
                self.folder / "model.json", {"embed_dim": 64, "vision_cfg": vision, "text_cfg": text}
            ),
            "data.train": self.folder / "train",
            "data.val": self.folder / "val",
            "data.workers": 0,
            "eval.every": 0,
        } | changes

    def score(self, out: Path) -> float:
        return 100 * metrics(out, steps=False)[-1]["text_to_image_R@10"]


def _use_language_model_muon() -> None:
    """Patches Muon to momentum 0.95, on the blocks alone, with queries, keys and values as separate matrices."""
    from dsclip.engine.optim import muon
    from dsclip.models.model import Model

    all_matrices = Model.matrix_shapes

    def block_matrices(model: Model) -> dict[str, tuple[int, int, int]]:
        shapes = {name: shape for name, shape in all_matrices(model).items() if "resblocks" in name}
        return {name: (3, shape[2], shape[2]) if "in_proj" in name else shape for name, shape in shapes.items()}

    muon.MOMENTUM, Model.matrix_shapes = 0.95, block_matrices


def _use_timm_muon() -> None:
    """Patches dsclip to use timm's Muon with its defaults. That needs whole matrices, as ZeRO 0 has them."""
    from timm.optim import Muon

    from dsclip.engine.optim.optimizers import UpdateRule

    def optimizer(rule: UpdateRule, groups: Any) -> Muon:
        return Muon(groups, lr=rule.options["lr"], weight_decay=rule.options["weight_decay"])

    UpdateRule.optimizer = optimizer


def main() -> None:
    parser = scenes_parser(__doc__, "runs/muon")
    parser.add_argument("--task", choices=["scenes", "flickr"], default="scenes")
    add_flickr_flag(parser)
    parser.add_argument("--variants", action="store_true", help="Other forms of Muon, and AdamW at their batch.")
    parser.add_argument("--longer", type=float, nargs=2, metavar=("ADAMW_LR", "MUON_LR"), help="Four times the pairs.")
    parser.add_argument("--teacher", type=Path, help="A model for every run to learn from. Give another --out.")
    args = parser.parse_args()
    pairs = 4 * PAIRS if args.longer else PAIRS
    folder = args.out.absolute() / f"{args.task}-{pairs}"
    if args.task == "flickr":
        task, data = Flickr(args.data / "flickr8k", folder, side=32), {}
    else:
        task = Scenes(args.source, folder, side=28)
        data = {"data.train": task.shard("train", pairs)}
    if args.teacher:
        data["distill.teacher"] = args.teacher.absolute()

    def options(batch: int, changes: dict[str, Any]) -> dict[str, Any]:
        return task.options(batch, data | {"steps": pairs // batch, "save.keep": 0} | changes)

    large_batch = partial(options, LARGE_BATCH)
    adamw_rates, muon_rates = (1e-3, 2e-3, 4e-3), (1e-2, 2e-2, 4e-2)
    if args.longer:
        adamw_rates, muon_rates = ((rate,) for rate in args.longer)
    sweeps = [
        Sweep("AdamW, batch 128", options(SMALL_BATCH, {}), adamw_rates),
        Sweep("Muon, batch 1,024", large_batch(MUON), muon_rates),
    ]
    large_adamw = Sweep("AdamW, batch 1,024", large_batch({}), (2e-3, 4e-3))
    if args.teacher:
        sweeps.append(large_adamw)
    if args.variants:
        sweeps = [
            large_adamw,
            Sweep(
                "Muon as for language models", large_batch(MUON | {"prepare": _use_language_model_muon}), (1e-2, 2e-2)
            ),
            Sweep("timm's Muon", large_batch({"prepare": _use_timm_muon}), (1e-2, 2e-2)),
        ]
    run_sweeps(task, sweeps, args.seeds, args.jobs)
    print(table(["Optimizer", *Sweep.HEADER], [(sweep.name, *sweep.cells()) for sweep in sweeps]))


if __name__ == "__main__":
    main()
