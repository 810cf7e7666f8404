"""What the queue and its options are worth, on a task small enough for a CPU.

Images hold 2 x 2 Fashion-MNIST items at 28 px, and a caption names their four classes in order.
The score is top-1 among all 10,000 captions, on images made from the test items.
It needs Debian's dataset-fashion-mnist. The same command again goes on where it stopped.
"""

import argparse
import gzip
import io
import math
import statistics
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from common import dsclip, flags, metrics, table, write_json
from PIL import Image
from webdataset import TarWriter

TEST_IMAGES, SHUFFLED_SHARE = 5000, 0.3
QUEUE = {"queue.size": 1024}
PLAIN, LARGE, QUEUED = "Batch 32", "Batch 256", "Batch 32, queue of 1,024"


def variants(pairs: int) -> dict[str, tuple[int, str, dict[str, Any]]]:
    """Each row's batch, data and flags. The first three run with every seed."""
    # The filter starts after a quarter of the run.
    filtered = {"filter.share": SHUFFLED_SHARE, "filter.after": pairs // 32 // 4}
    return {
        PLAIN: (32, "clean", {}),
        LARGE: (256, "clean", {}),
        QUEUED: (32, "clean", QUEUE),
        "Queue, momentum 0": (32, "clean", QUEUE | {"queue.momentum": 0}),
        "Queue, 256 entries sampled": (32, "clean", QUEUE | {"queue.sample": 256}),
        "Queue, adaptive temperature": (32, "clean", QUEUE | {"temperature.mode": "adaptive"}),
        "Queue, 30% of captions shuffled": (32, "noisy", QUEUE),
        "The same, lowest 30% filtered": (32, "noisy", QUEUE | filtered),
    }


def scenes(source: Path, split: str, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Images, and each one's four classes."""
    read = lambda kind, header: np.frombuffer(  # noqa: E731
        gzip.decompress((source / f"{split}-{kind}-ubyte.gz").read_bytes()), np.uint8, offset=header
    )
    items = read("images-idx3", 16).reshape(-1, 14, 2, 14, 2).mean((2, 4)).round().astype(np.uint8)
    chosen = np.random.default_rng(0).integers(len(items), size=(count, 4))
    images = items[chosen].reshape(count, 2, 2, 14, 14).transpose(0, 1, 3, 2, 4).reshape(count, 28, 28)
    return images, read("labels-idx1", 8)[chosen]


def write_shard(path: Path, images: np.ndarray, classes: np.ndarray) -> None:
    with TarWriter(str(path), encoder=False, mtime=0) as shard:
        for number, (image, four) in enumerate(zip(images, classes, strict=True)):
            encoded, digits = io.BytesIO(), list(map(str, four))
            Image.fromarray(image).save(encoded, "PPM")
            texts = {"txt": " ".join(digits).encode(), "cls": "".join(digits).encode()}
            shard.write({"__key__": f"{number:07d}", "pgm": encoded.getvalue()} | texts)


def prepare(source: Path, folder: Path, pairs: int) -> None:
    if (folder / "model.json").exists():
        return
    folder.mkdir(parents=True, exist_ok=True)
    write_shard(folder / "test.tar", *scenes(source, "t10k", TEST_IMAGES))
    images, classes = scenes(source, "train", pairs)
    write_shard(folder / "clean.tar", images, classes)
    wrong = np.random.default_rng(1).permutation(pairs)[: int(SHUFFLED_SHARE * pairs)]
    classes[wrong] = classes[np.roll(wrong, 1)]
    write_shard(folder / "noisy.tar", images, classes)
    (folder / "names.txt").write_text("\n".join(" ".join(f"{number:04d}") for number in range(10_000)))
    (folder / "template.txt").write_text("{}")
    # With no merges, the vocabulary is 514 tokens, and each class's digit is one of them.
    (folder / "merges.txt.gz").write_bytes(gzip.compress(b"#version: 0.2"))
    text = {"context_length": 6, "vocab_size": 514, "width": 64, "heads": 4, "layers": 2}
    text["tokenizer_kwargs"] = {"bpe_path": str(folder / "merges.txt.gz")}
    vision = {"image_size": 28, "patch_size": 14, "width": 64, "head_width": 16, "layers": 2}
    architecture = {"embed_dim": 64, "vision_cfg": vision, "text_cfg": text}
    preprocess = {"mean": [0.29] * 3, "std": [0.35] * 3}
    write_json(folder / "model.json", {"model_cfg": architecture, "preprocess_cfg": preprocess})


def score(folder: Path, pairs: int, name: str, seed: int) -> float:
    batch, data, options = variants(pairs)[name]
    out = folder / f"{''.join(filter(str.isalnum, name))}-seed{seed}"
    sizes = {"train_batch_size": batch, "train_micro_batch_size_per_gpu": batch}
    options = options | {
        "ds_config": write_json(out / "ds_config.json", sizes),
        "model.name": folder / "model.json",
        "data.train": folder / f"{data}.tar",
        "data.augment": False,
        "data.workers": 0,
        "optim.lr": 1e-3 * math.sqrt(batch / 32),
        "eval.every": 0,
        "eval.zero_shot": folder / "test.tar",
        "eval.class_names": folder / "names.txt",
        "eval.templates": folder / "template.txt",
    }
    try:
        dsclip("train", *flags(options | {"seed": seed, "out": out}), OMP_NUM_THREADS=1)
    except SystemExit as failure:
        if "No model was written" not in str(failure):  # a run that collapses has been scored, and is a result too
            raise
    top1 = 100 * metrics(out, steps=False)[-1]["zero_shot_top1"]
    print(f"{name}, seed {seed}: {top1:.1f}", flush=True)
    return top1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--out", type=Path, default=Path("runs/ablation"))
    parser.add_argument("--pairs", type=int, default=128_000)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=2, help="Runs at a time, each on one core.")
    given = parser.parse_args()
    folder = given.out.absolute() / str(given.pairs)
    prepare(given.source, folder, given.pairs)
    seeds = {name: range(given.seeds if name in (PLAIN, LARGE, QUEUED) else 1) for name in variants(given.pairs)}
    with ThreadPoolExecutor(given.jobs) as pool:
        started = {name: [pool.submit(score, folder, given.pairs, name, s) for s in seeds[name]] for name in seeds}
    scores = {name: [future.result() for future in futures] for name, futures in started.items()}
    rows = [
        (name, ", ".join(f"{value:.1f}" for value in values), f"{statistics.mean(values):.1f}")
        for name, values in scores.items()
    ]
    for other in (PLAIN, LARGE):
        gains = [ours - theirs for ours, theirs in zip(scores[QUEUED], scores[other], strict=True)]
        listed = ", ".join(f"{gain:+.1f}" for gain in gains)
        rows.append((f"Queue minus {other.lower()}", listed, f"{statistics.mean(gains):+.1f}"))
    print(table([f"Top-1 (%) after {given.pairs:,} pairs", "Seed by seed", "Mean"], rows))


if __name__ == "__main__":
    main()
