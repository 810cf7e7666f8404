"""A shop's table of products, and what its index holds."""

import csv
import json
import os
import signal

import numpy as np

from dsclip import DataConfig, ModelConfig
from dsclip.cli.embed import update
from dsclip.cli.options import EmbedConfig
from dsclip.dist.comm import Comm
from dsclip.embeddings import indexing
from dsclip.storage.index_writer import IndexWriter
from support.samples import WORDS, encoded, image

STORED = ("images.npy", "texts.npy", "caption_starts.npy", "checksums.npy", "image_ids.npy")


def write_shop(folder, numbers, photo_of=None):
    """products.csv. `photo_of` gives some products another's photograph."""
    (folder / "photos").mkdir(parents=True, exist_ok=True)
    rows = [["sku", "image", "title", "price", "cost"]]
    for number in numbers:
        (folder / f"photos/{number}.png").write_bytes(encoded(image((photo_of or {}).get(number, number))))
        title = f"{WORDS[number % len(WORDS)]} {number}"
        rows.append([f"{number:05d}", f"photos/{number}.png", title, f"<b>{number}.50", f"secret-{number}"])
    with (folder / "products.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return folder / "products.csv"


def embed(source, model, out, columns=None, **data):
    """`dsclip embed`, in this process."""
    flags = DataConfig(train=str(source), workers=0, **data)
    config = EmbedConfig(flags, ModelConfig(name=str(model)), str(out), columns=columns)
    return update(config, Comm())


def assert_same_index(found, expected):
    for name in STORED:
        np.testing.assert_allclose(np.load(found / name), np.load(expected / name), rtol=0, atol=1e-5)
    assert (found / "samples.jsonl").read_text() == (expected / "samples.jsonl").read_text()
    assert json.loads((found / "embeddings.json").read_text())["finished"]
    assert {path.name for path in found.iterdir()} - {".lock"} == {*STORED, "samples.jsonl", "embeddings.json"}


def killed_after_pieces(count=None):
    """For `before`: a piece is 8 samples, and the process is killed when it has encoded `count` of them."""
    indexing.SAMPLES_PER_PIECE, add, added = 8, IndexWriter.add_embeddings, []

    def adding(*given):
        added.append(add(*given))
        if len(added) == count:
            os.kill(os.getpid(), signal.SIGKILL)

    IndexWriter.add_embeddings = adding
