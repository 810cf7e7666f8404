"""Fine-tunes a pretrained ResNet-18 and MiniLM into a CLIP on Flickr8k, and scores it on the test shards.

The validation shards choose the best model; the test shards are read once, at the end.
Further flags go to the training run.
"""

import argparse
from pathlib import Path

from scripts.benchmarks import ROOT
from scripts.benchmarks.shared.common import ds_config, dsclip, flags, metrics, table, write_json
from scripts.benchmarks.shared.flickr import add_flickr_flag


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add_flickr_flag(parser)
    parser.add_argument("--out", type=Path, default=Path("runs/flickr"))
    parser.add_argument("--bf16", action="store_true", help="Faster on a GPU, or on a CPU with bf16 instructions.")
    args, train_flags = parser.parse_known_args()
    shards, captions = args.data / "flickr8k", {"data.caption": "captions"}
    options = {"config": ROOT / "recipes/towers.yaml", "data.train": shards / "train", "data.val": shards / "val"}
    # The photographs are stored at 96 px, but the ResNet's filters suit larger ones.
    options |= {"model.image_size": 160, "epochs": 4, "eval.every": 125, "out": args.out}
    options |= {"optim.lr": 2e-3, "optim.image_lr": 2e-4, "optim.text_lr": 5e-5, "model.update_batch_norm": True}
    precision = "autocast" if args.bf16 else "fp32"
    options["ds_config"] = write_json(args.out / "ds_config.json", ds_config(64, 64, precision, stage=0))
    dsclip("train", *flags(options | captions), *train_flags)
    rows = [(f"Validation, step {row['step']}", row) for row in metrics(args.out, steps=False)]
    test_scores = dsclip("evaluate", args.out / "best", *flags({"data.val": shards / "test"} | captions))
    rows.append(("Test, best model", test_scores))
    names = [f"{direction}_R@{k}" for direction in ("text_to_image", "image_to_text") for k in (1, 5, 10)]
    print(table(["", *names], ([title, *(f"{scores[name]:.1%}" for name in names)] for title, scores in rows)))


if __name__ == "__main__":
    main()
