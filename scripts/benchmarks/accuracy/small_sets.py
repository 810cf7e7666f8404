"""Scores recipes/lora.yaml with the real SigLIP on a few labelled images of Fashion-MNIST.

By default the recipe chooses its batch and length, and best/ is scored on separate test images. With --rules, each
BATCHxPASSES sets them instead, and model/ is scored. The same command again resumes. Further flags go to the runs.
"""

import argparse
import json
from pathlib import Path

from scripts.benchmarks import ROOT
from scripts.benchmarks.shared.common import dsclip, flags, measured_on, table
from scripts.benchmarks.shared.fashion import SOURCE, write_classes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--source", type=Path, default=SOURCE)
    parser.add_argument("--out", type=Path, default=Path("runs/small-sets"))
    parser.add_argument("--images", type=int, nargs="*", default=[30, 300, 1000])
    parser.add_argument("--tests", type=int, default=300)
    parser.add_argument("--rules", nargs="+", metavar="BATCHxPASSES")
    parser.add_argument("--size", type=int, help="In pixels. Default: the model's own.")
    args, train_flags = parser.parse_known_args()
    # The rules are compared on other test images than those that score the recipe.
    first_test_image = 5000 if args.rules else 0
    test_classes = write_classes(
        args.source,
        "t10k",
        range(first_test_image, first_test_image + args.tests),
        args.out / f"tests-{first_test_image}",
    )
    size = {"model.image_size": args.size} if args.size else {}

    def cached_top1(model: Path | str, name: str, changes: dict) -> float:
        scores_file = args.out / f"{name}.json"
        if not scores_file.exists():
            scores_file.write_text(
                json.dumps(dsclip("evaluate", model, *flags({"eval.zero_shot": test_classes} | changes)))
            )
        return json.loads(scores_file.read_text())["zero_shot_top1"]

    rows = []
    for count in args.images:
        classes = write_classes(args.source, "train", range(count), args.out / f"classes-{count}")
        for rule in args.rules or ["recipe"]:
            out = args.out / f"{count}-{rule}"
            rule_flags = dict(zip(("step.batch", "epochs"), rule.split("x"), strict=True)) if args.rules else {}
            options = {"config": ROOT / "recipes/lora.yaml", "data.train": classes, "out": out} | size
            dsclip("train", *flags(options | (rule_flags or {"eval.zero_shot": classes})), *train_flags)
            record = json.loads((out / "run.json").read_text())
            after = cached_top1(out / ("model" if args.rules else "best"), out.name, {})
            rows.append([count, record["identity"]["essential"]["batch"], record["finished"], f"{after:.1%}"])
            print(rows[-1], flush=True)
    before = cached_top1("hf-hub:google/siglip-base-patch16-224", f"before-{first_test_image}", size)
    header = ["Images", "Batch", "Steps", f"Top-1 of {args.tests} test images"]
    print(f"{measured_on()}.\n\n{table(header, [['Before', '', '', f'{before:.1%}'], *rows])}")


if __name__ == "__main__":
    main()
