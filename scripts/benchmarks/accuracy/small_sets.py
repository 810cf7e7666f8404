"""What recipes/lora.yaml makes of a few labelled images: real SigLIP on Fashion-MNIST.

By default the recipe sizes itself, and best/ is scored on test images that chose nothing. With --rules, each
BATCHxPASSES is typed in its place, and model/ is scored on other test images. The same command again goes on.
Further flags go to the runs.
"""

import argparse
import json
from pathlib import Path

from scripts.benchmarks.shared.common import ROOT, dsclip, flags, measured_on, table
from scripts.benchmarks.shared.fashion import SOURCE, write_classes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--source", type=Path, default=SOURCE)
    parser.add_argument("--out", type=Path, default=Path("runs/small-sets"))
    parser.add_argument("--images", type=int, nargs="*", default=[30, 300, 1000])
    parser.add_argument("--tests", type=int, default=300)
    parser.add_argument("--rules", nargs="+", metavar="BATCHxPASSES")
    parser.add_argument("--size", type=int, help="In pixels. Default: the model's own.")
    given, more = parser.parse_known_args()
    first = 5000 if given.rules else 0
    tests = write_classes(given.source, "t10k", range(first, first + given.tests), given.out / f"tests-{first}")
    size = {"model.image_size": given.size} if given.size else {}

    def scored(model: Path | str, name: str, changes: dict) -> float:
        kept = given.out / f"{name}.json"
        if not kept.exists():
            kept.write_text(json.dumps(dsclip("evaluate", model, *flags({"eval.zero_shot": tests} | changes))))
        return json.loads(kept.read_text())["zero_shot_top1"]

    rows = []
    for count in given.images:
        classes = write_classes(given.source, "train", range(count), given.out / f"classes-{count}")
        for rule in given.rules or ["recipe"]:
            out = given.out / f"{count}-{rule}"
            typed = dict(zip(("step.batch", "epochs"), rule.split("x"), strict=True)) if given.rules else {}
            options = {"config": ROOT / "recipes/lora.yaml", "data.train": classes, "out": out} | size
            dsclip("train", *flags(options | (typed or {"eval.zero_shot": classes})), *more)
            record = json.loads((out / "run.json").read_text())
            after = scored(out / ("model" if given.rules else "best"), out.name, {})
            rows.append([count, record["identity"]["essential"]["batch"], record["finished"], f"{after:.1%}"])
            print(rows[-1], flush=True)
    before = scored("hf-hub:google/siglip-base-patch16-224", f"before-{first}", size)
    header = ["Images", "Batch", "Steps", f"Top-1 of {given.tests} test images"]
    print(f"{measured_on()}.\n\n{table(header, [['Before', '', '', f'{before:.1%}'], *rows])}")


if __name__ == "__main__":
    main()
