"""Muon at batch 1,024 beside AdamW at batch 128, on equal pairs, from scratch.

The tasks are the scenes of scenes.py at 28 px, and Flickr8k at 32 px with its text-to-image recall at 10 on the
validation split. --variants sets other forms of Muon beside ours, and --longer repeats the scenes on more pairs.
"""

import os
from functools import partial
from pathlib import Path
from typing import Any

from scripts.benchmarks.shared.arms import Arm, run_all
from scripts.benchmarks.shared.common import dsclip, metrics, table, write_json
from scripts.benchmarks.shared.scenes import Scenes, parser

PAIRS, SMALL_BATCH, LARGE_BATCH = 128_000, 128, 1024
MUON = {"optim.kind": "muon"}


class Flickr(Scenes):
    """Runs as those on the scenes, with other data and another score."""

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


def _as_for_language_models() -> None:
    """Momentum 0.95, on the blocks alone, with queries, keys and values apart."""
    from dsclip.engine.optim import muon
    from dsclip.models.model import Model

    every = Model.matrices

    def in_blocks(model: Model) -> dict[str, tuple[int, int, int]]:
        shapes = {name: shape for name, shape in every(model).items() if "resblocks" in name}
        return {name: (3, shape[2], shape[2]) if "in_proj" in name else shape for name, shape in shapes.items()}

    muon.MOMENTUM, Model.matrices = 0.95, in_blocks


def _as_in_timm() -> None:
    """timm's own, with its defaults. It needs whole matrices, as ZeRO 0 has them."""
    from timm.optim import Muon

    from dsclip.engine.optim.optimizers import UpdateRule

    def optimizer(rule: UpdateRule, groups: Any) -> Muon:
        return Muon(groups, lr=rule.options["lr"], weight_decay=rule.options["weight_decay"])

    UpdateRule.optimizer = optimizer


def main() -> None:
    arguments = parser(__doc__, "runs/muon")
    arguments.add_argument("--task", choices=["scenes", "flickr"], default="scenes")
    arguments.add_argument("--data", type=Path, default=os.environ.get("DSCLIP_DATA", "."), help="Has flickr8k/.")
    arguments.add_argument("--variants", action="store_true")
    arguments.add_argument(
        "--longer", type=float, nargs=2, metavar=("ADAMW_LR", "MUON_LR"), help="Four times the pairs."
    )
    arguments.add_argument("--teacher", type=Path, help="A model for every run to learn from. Give another --out.")
    given = arguments.parse_args()
    pairs = 4 * PAIRS if given.longer else PAIRS
    folder = given.out.absolute() / f"{given.task}-{pairs}"
    if given.task == "flickr":
        task, data = Flickr(given.data / "flickr8k", folder, side=32), {}
    else:
        task = Scenes(given.source, folder, side=28)
        data = {"data.train": task.shard("train", pairs)}
    if given.teacher:
        data["distill.teacher"] = given.teacher.absolute()

    def options(batch: int, changes: dict[str, Any]) -> dict[str, Any]:
        return task.options(batch, data | {"steps": pairs // batch, "save.keep": 0} | changes)

    large = partial(options, LARGE_BATCH)
    adamw, muon = [(rate,) for rate in given.longer] if given.longer else ((1e-3, 2e-3, 4e-3), (1e-2, 2e-2, 4e-2))
    arms = [Arm("AdamW, batch 128", options(SMALL_BATCH, {}), adamw), Arm("Muon, batch 1,024", large(MUON), muon)]
    large_adamw = Arm("AdamW, batch 1,024", large({}), (2e-3, 4e-3))
    if given.teacher:
        arms.append(large_adamw)
    if given.variants:
        arms = [
            large_adamw,
            Arm("Muon as for language models", large(MUON | {"prepare": _as_for_language_models}), (1e-2, 2e-2)),
            Arm("timm's Muon", large({"prepare": _as_in_timm}), (1e-2, 2e-2)),
        ]
    run_all(task, arms, given.seeds, given.jobs)
    print(table(["Optimizer", *Arm.HEADER], [(arm.name, *arm.cells()) for arm in arms]))


if __name__ == "__main__":
    main()
