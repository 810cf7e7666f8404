"""The scenes: a task that is small enough for a CPU, and runs on it through the real trainer.

A scene is an image of 2 x 2 Fashion-MNIST items, and its caption names their four classes in order. The score is the
top-1 accuracy among all 10,000 captions, on scenes made of test items.
"""

import argparse
import gzip
import io
import itertools
import json
import math
import os
import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from scripts.benchmarks.shared.common import cpu_has_bf16, in_own_process, metrics, train_config, write_json
from scripts.benchmarks.shared.fashion import SOURCE, read_fashion

TEST_IMAGES, PATCH = 5000, 14


def scenes_parser(description: str | None, out: str) -> argparse.ArgumentParser:
    """Returns a parser with the flags that every script on the scenes takes."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--source", type=Path, default=SOURCE, help="Fashion-MNIST's folder.")
    parser.add_argument("--out", type=Path, default=Path(out), help="The runs' folder. Finished runs are reused.")
    parser.add_argument("--seeds", type=int, default=3, help="The runs of each row, whose scores are averaged.")
    parser.add_argument("--jobs", type=int, default=2, help="Runs at a time, each on one core.")
    return parser


def swapped_captions(classes: np.ndarray) -> list[str]:
    """Returns the wrong captions that result from swapping two of a scene's four classes."""
    captions = set()
    for first, second in itertools.combinations(range(4), 2):
        swapped = classes.copy()
        swapped[[first, second]] = classes[[second, first]]
        captions.add(caption(swapped))
    return sorted(captions - {caption(classes)})


def caption(classes: np.ndarray) -> str:
    return " ".join(map(str, classes))


def _bf16_products_through_fp32() -> Any:
    """Makes torch multiply bf16 matrices in fp32 and then round, as a GPU does, while the returned object lives."""
    import torch

    def product(operation: Any, *matrices: torch.Tensor, **factors: float) -> torch.Tensor:
        return operation(*(matrix.float() for matrix in matrices), **factors, out=torch.empty(0)).to(matrices[0].dtype)

    library = torch.library.Library("aten", "IMPL")
    for operation in (torch.ops.aten.mm, torch.ops.aten.addmm):
        library.impl(operation.default, partial(product, operation.out), "CPU")
    return library


def _train(options: dict[str, Any], prepare: Callable[[], None] | None) -> None:
    from dsclip import UserError, fit

    if prepare:
        prepare()
    config = train_config(options)
    is_mixed = bool({"bf16", "torch_autocast"} & json.loads(Path(config.ds_config).read_text()).keys())
    # Without bf16 instructions, the override halves the time. It lasts only as long as this variable.
    _override = _bf16_products_through_fp32() if is_mixed and not cpu_has_bf16() else None
    try:
        fit(config)
    except UserError as failure:
        if "all the same" not in str(failure):  # a run that collapses has been scored, and is a result too
            raise


@dataclass
class Scenes:
    """Writes the task's data and configs into a folder, and trains there."""

    source: Path
    """Fashion-MNIST's folder."""
    folder: Path
    """Holds the shards, the configs and the runs."""
    side: int
    """An image's side in pixels: 56, or 28 with each item at half its size."""

    def __post_init__(self) -> None:
        os.environ["OMP_NUM_THREADS"] = "1"
        self.folder = self.folder.absolute()
        self.folder.mkdir(parents=True, exist_ok=True)
        self.test = self.shard("test", TEST_IMAGES, split="t10k")
        write_json(self.folder / "names.json", [" ".join(f"{number:04d}") for number in range(10_000)])
        (self.folder / "template.txt").write_text("{}")
        # With no merges, the vocabulary is 514 tokens, and each class's digit is one of them.
        (self.folder / "merges.txt.gz").write_bytes(gzip.compress(b"#version: 0.2", mtime=0))

    def draw(self, split: str, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns `count` scenes and each one's four classes. A smaller count gives a prefix of a larger one."""
        items, labels = read_fashion(self.source, split)
        item_side = self.side // 2
        shrink = items.shape[1] // item_side
        items = items.reshape(-1, item_side, shrink, item_side, shrink).mean((2, 4), np.float32)
        chosen = np.random.default_rng(0).integers(len(items), size=(count, 4))
        grids = items.round().astype(np.uint8)[chosen].reshape(count, 2, 2, item_side, item_side)
        return grids.transpose(0, 1, 3, 2, 4).reshape(count, self.side, self.side), labels[chosen]

    def shard(self, name: str, count: int, split: str = "train", shuffled: float = 0.0, swapped: bool = False) -> Path:
        """Writes a shard of scenes unless it exists, and returns its path.

        `shuffled` is the fraction of scenes that get another's caption. With `swapped`, each scene also gets a hard
        negative, which is its caption with two items swapped.
        """
        from webdataset import TarWriter  # not earlier, since open_clip's trainer needs another version

        path = self.folder / f"{name}.tar"
        if path.exists():
            return path
        images, all_classes = self.draw(split, count)
        mislabelled = np.random.default_rng(1).permutation(count)[: int(shuffled * count)]
        all_classes[mislabelled] = all_classes[np.roll(mislabelled, 1)]
        draft, rng = path.with_suffix(".draft"), random.Random(0)
        with draft.open("wb") as file, TarWriter(file, encoder=False, mtime=0) as shard:
            for number, (image, classes) in enumerate(zip(images, all_classes, strict=True)):
                encoded = io.BytesIO()
                Image.fromarray(image).save(encoded, "PPM")
                members = {"pgm": encoded.getvalue(), "txt": caption(classes).encode()}
                if split != "train":
                    members["cls"] = caption(classes).replace(" ", "").encode()
                if swapped:
                    members["json"] = json.dumps({"swapped": rng.choice(swapped_captions(classes) or [""])}).encode()
                shard.write({"__key__": f"{number:07d}"} | members)
        return draft.replace(path)

    def model(self, width: int = 64) -> Path:
        """Returns the path of a config for two-layer transformers of this width."""
        text = {"context_length": 6, "vocab_size": 514, "width": width, "heads": width // 16, "layers": 2}
        text["tokenizer_kwargs"] = {"bpe_path": str(self.folder / "merges.txt.gz")}
        vision = {"image_size": self.side, "patch_size": PATCH, "width": width, "head_width": 16, "layers": 2}
        architecture = {"embed_dim": width, "vision_cfg": vision, "text_cfg": text}
        preprocess = {"mean": [0.29] * 3, "std": [0.35] * 3}
        path = self.folder / f"width-{width}.json"
        return path if path.exists() else write_json(path, {"model_cfg": architecture, "preprocess_cfg": preprocess})

    def options(self, batch: int, changes: dict[str, Any]) -> dict[str, Any]:
        """Returns the flags of a run at this batch, with `changes` applied."""
        sizes = {"train_batch_size": batch, "train_micro_batch_size_per_gpu": batch}
        path = self.folder / f"batch-{batch}.json"
        return {
            "ds_config": path if path.exists() else write_json(path, sizes),
            "model.name": self.model(),
            "data.augment": False,
            "data.workers": 0,
            "data.cache_dir": self.folder / "cache",
            "optim.lr": 1e-3 * math.sqrt(batch / 32),
            "eval.every": 0,
            "eval.zero_shot": self.test,
            "eval.class_names": self.folder / "names.json",
            "eval.templates": self.folder / "template.txt",
        } | changes

    def train(self, name: str, options: dict[str, Any], seed: int) -> Path:
        """Trains a run unless it has finished before, and returns its folder.

        `options` are dsclip's flags. Under the key `prepare`, they may also hold a function that patches the
        training process before it starts.
        """
        folder_name = "".join(letter for letter in name if letter.isalnum() or letter == ".")
        out = self.folder / f"{folder_name}-seed{seed}"
        if not (out / "best").exists():
            run_options = options | {"seed": seed, "out": out}
            prepare = run_options.pop("prepare", None)
            in_own_process(_train, run_options, prepare)
        print(f"{name}, seed {seed}: {self.score(out):.1f}", flush=True)
        return out

    def score(self, out: Path) -> float:
        return top1(out)


def top1(out: Path) -> float:
    """Returns a run's last zero-shot top-1 accuracy, in percent."""
    return 100 * metrics(out, steps=False)[-1]["zero_shot_top1"]
