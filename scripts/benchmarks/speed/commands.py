"""Times each command as users call it, start-up included, beside another library, on a small and a large input.

Every program runs on one core in fp32, and its time is its CPU seconds, so other work on the machine hardly counts.
The images are JPEGs of 500 x 375 px, made of Flickr8k's photographs, with web captions. The model is ViT-B/32 with
random weights unless --model names another. `check`, `pack` and `filter` are compared with decoding alone, so they take
a tiny model.
"""

import argparse
import csv
import functools
import io
import json
import os
import shutil
import statistics
import sys
import tarfile
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from scripts.benchmarks import ROOT
from scripts.benchmarks.shared import sentence_transformers_peer, shards
from scripts.benchmarks.shared.common import (
    TINY_MODEL,
    child_cpu_seconds,
    dsclip,
    flags,
    in_own_process,
    measured_on,
    run,
    table,
)
from scripts.benchmarks.shared.shards import add_optional_data_flag

PEER_SCRIPT = [sys.executable, ROOT / "scripts/benchmarks/shared/command_peers.py"]
PEER_PACKAGES = ("clip_benchmark==1.6.2", "faiss-cpu", "pycocoevalcap", "pycocotools")
DSCLIP = [sys.executable, "-P", "-m", "dsclip"]
"""Without -P, the checkout in the working folder would stand in for any other."""
IMAGE_SIZE, BATCH, CAPTIONS_PER_IMAGE = (500, 375), 16, 5
Command = list[object]


@dataclass
class Inputs:
    """Makes each input when it is first asked for."""

    folder: Path
    data: Path | None
    published_model: str | None
    """The model that --model names, if any."""

    @functools.cached_property
    def model(self) -> Path | str:
        """The model's folder or repository, in transformers' format."""
        return self.published_model or sentence_transformers_peer.export("ViT-B-32", self.folder / "vit")

    @functools.cached_property
    def open_clip_model(self) -> str:
        dsclip("export", self.model_flag(self.model), "--format", "open_clip", "--out", self.folder / "open_clip")
        return f"local-dir:{self.folder / 'open_clip'}"

    @functools.cached_property
    def tiny_model(self) -> Path:
        in_own_process(sentence_transformers_peer.write_initial_weights, TINY_MODEL, self.folder / "tiny")
        return self.folder / "tiny"

    def model_flag(self, model: Path | str) -> str:
        """Returns the value of --model.name for a folder or a Hugging Face repository."""
        return str(model) if os.path.exists(model) else f"hf-hub:{model}"

    def photos(self, count: int) -> Path:
        """Returns a folder of `count` JPEGs."""
        folder = self.folder / f"photos-{count}"
        if not folder.exists():
            folder.mkdir()
            for number, jpeg in enumerate(in_own_process(shards.jpegs, self.data, IMAGE_SIZE, count)):
                (folder / f"{number:05d}.jpg").write_bytes(jpeg)
        return folder

    def table(self, count: int) -> Path:
        """Returns a CSV file of `count` pairs."""
        images = (path.relative_to(self.folder) for path in sorted(self.photos(count).iterdir()))
        path = self.folder / f"pairs-{count}.csv"
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([("image", "caption"), *zip(images, shards.captions(self.data), strict=False)])
        return path

    def benchmark(self, count: int) -> Path:
        """Returns a retrieval set of `count` images in clip_benchmark's layout."""
        root, captions = self.folder / f"benchmark-{count}", shards.captions(self.data)
        (root / "test").mkdir(parents=True, exist_ok=True)
        (root / "test/nshards.txt").write_text("1")
        (root / "dataset_type.txt").write_text("retrieval")
        with tarfile.open(root / "test/0.tar", "w") as shard:
            for path in sorted(self.photos(count).iterdir()):
                lines = "\n".join(" ".join(next(captions).split()) for _ in range(CAPTIONS_PER_IMAGE))
                for name, content in ((path.name, path.read_bytes()), (f"{path.stem}.txt", lines.encode())):
                    header = tarfile.TarInfo(name)
                    header.size = len(content)
                    shard.addfile(header, io.BytesIO(content))
        return root

    def index(self, rows: int, checkout: Path) -> Path:
        """Returns an index in the format of that checkout's `embed`, with `rows` random embeddings."""
        folder = self.folder / f"index-{rows}-{checkout.name}"
        if folder.exists():
            return folder
        embed = ["embed", self.photos(2), "--model.name", self.model_flag(self.model), "--out", folder]
        run([*DSCLIP, *embed], checkout=checkout)
        width = np.load(folder / "images.npy").shape[1]
        embeddings_file = self.folder / f"images-{rows}.npy"
        if not embeddings_file.exists():
            np.save(embeddings_file, np.random.default_rng(0).random((rows, width), np.float32) - 0.5)
        (folder / "images.npy").unlink()
        os.link(embeddings_file, folder / "images.npy")
        np.save(folder / "checksums.npy", np.resize(np.load(folder / "checksums.npy"), rows))
        (folder / "samples.jsonl").write_text((folder / "samples.jsonl").read_text() * (rows // 2))
        return folder


class Programs(NamedTuple):
    """The two commands that a case compares."""

    dsclip: Callable[[Path], Command]
    """Gives dsclip's command for a checkout."""
    peer: Command


def fine_tune(inputs: Inputs, size: int, out: Path, rank: int = 0) -> Programs:
    options = {"config": "finetune", "model.name": inputs.model_flag(inputs.model), "data.train": inputs.table(size)}
    options |= {"epochs": 1, "step.batch": BATCH, "lora.rank": rank, "out": out}
    peer = ["train_with_sentence_transformers", inputs.model, inputs.table(size), out, BATCH, rank]
    return Programs(lambda _: [*DSCLIP, "train", *flags(options)], [*PEER_SCRIPT, *peer])


def embed(inputs: Inputs, size: int, out: Path) -> Programs:
    command = [*DSCLIP, "embed", inputs.photos(size), "--model.name", inputs.model_flag(inputs.model), "--out", out]
    return Programs(
        lambda _: command, [*PEER_SCRIPT, "encode_with_sentence_transformers", inputs.model, inputs.photos(size), out]
    )


def encode_images(inputs: Inputs, size: int, out: Path) -> Programs:
    command = [*PEER_SCRIPT, "encode_with_dsclip", inputs.model_flag(inputs.model), inputs.photos(size), out]
    return Programs(lambda _: command, embed(inputs, size, out).peer)


def evaluate(inputs: Inputs, size: int, out: Path) -> Programs:
    root, model = inputs.benchmark(size), inputs.open_clip_model
    command = [*DSCLIP, "evaluate", model, "--data.val", root / "test/0.tar", "--data.caption_lines", "separate"]
    options = {"dataset": "wds/flickr8k", "dataset_root": root, "task": "zeroshot_retrieval", "model": model}
    options |= {"pretrained": "none", "num_workers": 0, "output": out}
    return Programs(
        lambda _: command, [sys.executable, "-m", "clip_benchmark.cli", "eval", *flags(options), "--no_amp"]
    )


def search(inputs: Inputs, size: int, out: Path) -> Programs:
    peer = [*PEER_SCRIPT, "search_with_faiss", inputs.model, inputs.index(size, ROOT)]
    return Programs(lambda checkout: [*PEER_SCRIPT, "search_with_dsclip", inputs.index(size, checkout)], peer)


def data_command(name: str, inputs: Inputs, size: int, out: Path) -> Programs:
    extra_flags = {"check": ["--worst", 0], "pack": [], "filter": ["--top", 0.5]}[name]
    model = [] if name == "pack" else ["--model.name", inputs.tiny_model]
    command = [*DSCLIP, name, inputs.table(size), "--out", out, *model, *extra_flags]
    return Programs(lambda _: command, [*PEER_SCRIPT, "decode", inputs.photos(size)])


TRAINER, ENCODE = "sentence-transformers' trainer", "sentence-transformers' `encode`"
# Each case's programs, its peer's name, and its sizes in images.
CASES: dict[str, tuple[Callable[[Inputs, int, Path], Programs], str, tuple[int, int]]] = {
    "fine-tune": (fine_tune, TRAINER, (32, 160)),
    "fine-tune with LoRA": (functools.partial(fine_tune, rank=8), TRAINER, (32, 160)),
    "embed": (embed, ENCODE, (20, 400)),
    "encode_images": (encode_images, ENCODE, (20, 400)),
    "evaluate": (evaluate, "clip_benchmark", (20, 120)),
    "warm search": (search, "FAISS's flat index", (10_000, 1_000_000)),
    **{name: (functools.partial(data_command, name), "decoding", (200, 5000)) for name in ("check", "pack", "filter")},
}


def peer_packages() -> Path:
    """Installs `PEER_PACKAGES` into a folder unless they are there, and returns it."""
    folder = ROOT / "runs/command-peers"
    if not (folder / "faiss").is_dir():
        run([sys.executable, "-m", "pip", "install", "--no-deps", "--target", folder, *PEER_PACKAGES])
    return folder


def cpu_seconds(command: Command, checkout: Path, scratch: Path) -> float:
    """Returns the CPU seconds of a whole command with an empty cache, or for a search those of one warm query."""
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir()
    started = child_cpu_seconds()
    output = run(command, checkout, PYTHONPATH=peer_packages(), XDG_CACHE_HOME=scratch / "cache")
    if output.startswith('{"seconds"'):
        return json.loads(output)["seconds"]
    return child_cpu_seconds() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_optional_data_flag(parser)
    parser.add_argument("--model", help="A CLIP or a SigLIP of transformers, as a folder or a repository.")
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--sizes", nargs="+", type=int, help="In place of each case's own.")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--other", type=Path, help="Another checkout of dsclip, to time as well.")
    args = parser.parse_args()
    rows = []
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    os.environ |= {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    os.environ.setdefault("HF_HOME", str(Path.home() / ".cache/huggingface"))
    checkouts = [args.other.absolute(), ROOT] if args.other else [ROOT]
    with tempfile.TemporaryDirectory() as folder:
        inputs, scratch = Inputs(Path(folder), args.data, args.model), Path(folder, "scratch")
        for name in args.only:
            programs, peer_name, sizes = CASES[name]
            for size in args.sizes or sizes:
                command_for, peer = programs(inputs, size, scratch / "out")
                commands = [(peer, ROOT), *((command_for(checkout), checkout) for checkout in checkouts)]
                rounds = [
                    [cpu_seconds(*command_and_checkout, scratch) for command_and_checkout in commands]
                    for _ in range(args.rounds)
                ]
                cells = [f"{statistics.median(seconds):.3g}" for seconds in zip(*rounds, strict=True)]
                for column in range(1, len(commands)):
                    cells[column] += f" ({statistics.median(times[0] / times[column] for times in rounds):.2f}x)"
                rows.append([name, f"{size:,}", peer_name, *cells])
                print(*rows[-1], sep=" | ", file=sys.stderr, flush=True)
    header = ["Command", "Images", "Peer", "Its seconds", *(["The other checkout"] if args.other else []), "dsclip"]
    print(f"{measured_on()}. In brackets is how many times as fast as the peer.\n\n{table(header, rows)}")


if __name__ == "__main__":
    main()
