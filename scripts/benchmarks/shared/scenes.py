"""A task small enough for a CPU, and runs on it through the real trainer.

An image holds 2 x 2 Fashion-MNIST items, and its caption names their four classes in order. The score is top-1 among
all 10,000 captions, on images made from the test items. It needs Debian's dataset-fashion-mnist.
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

from scripts.benchmarks.shared.common import cpu_has_bf16, flags, in_own_process, metrics, write_json

TEST_IMAGES, PATCH = 5000, 14


def parser(description: str | None, out: str) -> argparse.ArgumentParser:
    """The flags that every script on these scenes takes."""
    arguments = argparse.ArgumentParser(description=description)
    arguments.add_argument("--source", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    arguments.add_argument("--out", type=Path, default=Path(out), help="The same command again goes on there.")
    arguments.add_argument("--seeds", type=int, default=3)
    arguments.add_argument("--jobs", type=int, default=2, help="Runs at a time, each on one core.")
    return arguments


def swaps(four: np.ndarray) -> list[str]:
    """The other captions that swapping two of these items gives."""
    captions = set()
    for one, other in itertools.combinations(range(4), 2):
        swapped = four.copy()
        swapped[[one, other]] = four[[other, one]]
        captions.add(caption(swapped))
    return sorted(captions - {caption(four)})


def caption(four: np.ndarray) -> str:
    return " ".join(map(str, four))


def _bf16_products_through_fp32() -> Any:
    """While the result lives, a product of bf16 matrices is added up in fp32 and then rounded, as on a GPU."""
    import torch

    def product(operation: Any, *matrices: torch.Tensor, **factors: float) -> torch.Tensor:
        return operation(*(matrix.float() for matrix in matrices), **factors, out=torch.empty(0)).to(matrices[0].dtype)

    library = torch.library.Library("aten", "IMPL")
    for operation in (torch.ops.aten.mm, torch.ops.aten.addmm):
        library.impl(operation.default, partial(product, operation.out), "CPU")
    return library


def _fit(words: list[str], prepare: Callable[[], None] | None) -> None:
    from dsclip import UserError, fit
    from dsclip.cli.parsing import parse

    if prepare:
        prepare()
    config = parse("train", words)[0]
    is_mixed = bool({"bf16", "torch_autocast"} & json.loads(Path(config.ds_config).read_text()).keys())
    _kept_alive = _bf16_products_through_fp32() if is_mixed and not cpu_has_bf16() else None  # it halves the time
    try:
        fit(config)
    except UserError as failure:
        if "all the same" not in str(failure):  # a run that collapses has been scored, and is a result too
            raise


@dataclass
class Scenes:
    source: Path
    folder: Path
    side: int
    """Of an image: 56 px, or 28 with each item at half its size."""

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
        """Images, and each one's four classes. Fewer are the first of more."""

        def read(kind: str, header: int) -> np.ndarray:
            return np.frombuffer(gzip.decompress((self.source / f"{split}-{kind}-ubyte.gz").read_bytes()), "u1")[
                header:
            ]

        half = self.side // 2
        items = read("images-idx3", 16).reshape(-1, half, 28 // half, half, 28 // half).mean((2, 4), np.float32)
        chosen = np.random.default_rng(0).integers(len(items), size=(count, 4))
        images = items.round().astype(np.uint8)[chosen].reshape(count, 2, 2, half, half).transpose(0, 1, 3, 2, 4)
        return images.reshape(count, self.side, self.side), read("labels-idx1", 8)[chosen]

    def shard(self, name: str, count: int, split: str = "train", shuffled: float = 0.0, swapped: bool = False) -> Path:
        """A shard in which a fraction of the captions may be shuffled, and each may come with two items swapped."""
        from webdataset import TarWriter  # not earlier, since open_clip's trainer needs another version

        path = self.folder / f"{name}.tar"
        if path.exists():
            return path
        images, classes = self.draw(split, count)
        wrong = np.random.default_rng(1).permutation(count)[: int(shuffled * count)]
        classes[wrong] = classes[np.roll(wrong, 1)]
        draft, rng = path.with_suffix(".draft"), random.Random(0)
        with draft.open("wb") as file, TarWriter(file, encoder=False, mtime=0) as shard:
            for number, (image, four) in enumerate(zip(images, classes, strict=True)):
                encoded = io.BytesIO()
                Image.fromarray(image).save(encoded, "PPM")
                members = {"pgm": encoded.getvalue(), "txt": caption(four).encode()}
                if split != "train":
                    members["cls"] = caption(four).replace(" ", "").encode()
                if swapped:
                    members["json"] = json.dumps({"swapped": rng.choice(swaps(four) or [""])}).encode()
                shard.write({"__key__": f"{number:07d}"} | members)
        return draft.replace(path)

    def model(self, width: int = 64) -> Path:
        """The config of two-layer transformers of this width."""
        text = {"context_length": 6, "vocab_size": 514, "width": width, "heads": width // 16, "layers": 2}
        text["tokenizer_kwargs"] = {"bpe_path": str(self.folder / "merges.txt.gz")}
        vision = {"image_size": self.side, "patch_size": PATCH, "width": width, "head_width": 16, "layers": 2}
        architecture = {"embed_dim": width, "vision_cfg": vision, "text_cfg": text}
        preprocess = {"mean": [0.29] * 3, "std": [0.35] * 3}
        path = self.folder / f"width-{width}.json"
        return path if path.exists() else write_json(path, {"model_cfg": architecture, "preprocess_cfg": preprocess})

    def options(self, batch: int, changes: dict[str, Any]) -> dict[str, Any]:
        """The flags of a run."""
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
        """Train unless that has been done, and return the run's folder. The option `prepare` is called first."""
        out = self.folder / f"{''.join(letter for letter in name if letter.isalnum() or letter == '.')}-seed{seed}"
        if not (out / "best").exists():
            typed = options | {"seed": seed, "out": out}
            prepare = typed.pop("prepare", None)
            in_own_process(_fit, flags(typed), prepare)
        print(f"{name}, seed {seed}: {self.score(out):.1f}", flush=True)
        return out

    def score(self, out: Path) -> float:
        return top1(out)


def top1(out: Path) -> float:
    """A run's final score, in percent."""
    return 100 * metrics(out, steps=False)[-1]["zero_shot_top1"]
