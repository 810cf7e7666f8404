"""Teaches SigLIP German, French and Czech with recipes/language.yaml, and scores it on Flickr8k's test images.

One run takes the translations, and one the English sentences alone. Each keeps the model that is best on the validation
images in English and Czech. The same command again goes on where it stopped.
"""

import argparse
import json
import os
from pathlib import Path
from typing import Any

from scripts.benchmarks.shared import multi30k
from scripts.benchmarks.shared.common import ds_config, measured_on, table, write_json
from scripts.benchmarks.shared.multi30k import LANGUAGES

MICRO_BATCH = 16
"""Small chunks hold less padding, which saves a CPU much time."""


def write_image_table(data: Path, split: str, folder: Path) -> list[dict[str, str]]:
    """Writes a split's images and a table of their captions in four languages. Returns the table's rows."""
    from dsclip.config import DataConfig
    from dsclip.data.find.resolver import open_dataset

    lines = (data / f"multi30k/flickr8k-{split}.jsonl").read_text().splitlines()
    rows = [row | {"image": f"{split}/{row['key']}.jpg"} for row in map(json.loads, lines)]
    if not (folder / f"{split}.jsonl").exists():
        dataset = open_dataset(f"{data}/flickr8k/{split}::split=all", DataConfig(workers=0))
        (folder / split).mkdir(parents=True, exist_ok=True)
        for number in range(len(dataset)):
            (folder / split / f"{dataset.source_and_key(number)['key']}.jpg").write_bytes(dataset.read(number).image)
        (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return rows


def teach(args: argparse.Namespace, languages: tuple[str, ...], steps: int) -> Path:
    """Runs the recipe on these languages, and returns its best model's folder."""
    import dsclip

    sentences = args.out / f"parallel-{args.rows}.jsonl"
    multi30k.write_parallel_rows(args.data, args.rows, sentences)
    config = ds_config(args.batch, MICRO_BATCH, args.precision) | {"gradient_clipping": 1.0}
    flags: dict[str, Any] = {
        "ds_config": write_json(args.out / "ds.json", config),
        "data.train": [f"{sentences}::caption={language}" for language in languages],
        "data.val": [f"{args.out}/val.jsonl::caption={language}" for language in ("en", "cs")],
        "steps": steps,
        "out": args.out / f"{'-'.join(languages)}-{steps}",
    }
    return dsclip.fit(dsclip.load_recipe("language", flags)) / "best"


def rows_not_trained_on(args: argparse.Namespace, rows: list[dict[str, str]]) -> list[dict[str, str]]:
    """Leaves out the few images whose caption, in any language, is a training sentence by chance."""
    sentences = multi30k.write_parallel_rows(args.data, args.rows, args.out / f"parallel-{args.rows}.jsonl")

    def texts(row: dict[str, str]) -> set[str]:
        return {" ".join(row[language].casefold().split()) for language in LANGUAGES}

    trained = set().union(*map(texts, sentences))
    return [row for row in rows if trained.isdisjoint(texts(row))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=os.environ.get("DSCLIP_DATA", "."), help=multi30k.DATA_HELP)
    parser.add_argument("--out", type=Path, default=Path("runs/languages"))
    parser.add_argument("--rows", type=int, default=20_000, help="Of the 29,149 sentences.")
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--steps", type=int, default=1600)
    parser.add_argument("--english_steps", type=int, default=400)
    parser.add_argument("--precision", default="bf16", choices=["fp32", "bf16"])
    args = parser.parse_args()
    import torch

    import dsclip

    write_image_table(args.data, "val", args.out)
    models = {
        "All four languages": teach(args, LANGUAGES, args.steps),
        "English sentences alone": teach(args, ("en",), args.english_steps),
    }
    test_rows = rows_not_trained_on(args, write_image_table(args.data, "test", args.out))
    files = [args.out / row["image"] for row in test_rows]
    original = dsclip.load(dsclip.load_recipe("language").model.name, precision=args.precision)
    images, some_images = original.encode_images(files), original.encode_images(files[:16])

    def recalls(encoder: Any) -> list[str]:
        queries = (encoder.encode_texts([row[language] for row in test_rows]) for language in LANGUAGES)
        hits = ((texts @ images.T).argmax(1) == torch.arange(len(images)) for texts in queries)
        return [f"{100 * is_hit.float().mean():.1f}" for is_hit in hits]

    results = [["SigLIP itself", *recalls(original)]]
    for name, folder in models.items():
        encoder = dsclip.load(folder, precision=args.precision)
        assert torch.equal(encoder.encode_images(files[:16]), some_images), "The image embeddings have changed."
        results.append([name, *recalls(encoder)])
    print(f"{measured_on()}, in {args.precision}. Text-to-image recall at 1 among {len(images)} test images:\n")
    print(table(["", *LANGUAGES], results))


if __name__ == "__main__":
    main()
