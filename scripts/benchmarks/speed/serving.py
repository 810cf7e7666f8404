"""Each model's ONNX export beside dsclip's encoder: the largest difference on real photographs, and the time.

A model is anything that `dsclip export` takes. Where sentence-transformers loads it, that is compared too.
"""

import argparse
import io
import os
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from PIL import Image
from sentence_transformers import SentenceTransformer

from dsclip import DataConfig, load
from dsclip.data.find.resolver import open_dataset
from dsclip.models.formats.onnx_encoder import Encoder
from scripts.benchmarks.shared.common import dsclip, measured_on, table

BATCHES, ROUNDS = (1, 7), 9


def time_ratio(served: object, ours: object, method: str, inputs: list) -> str:
    """From the raw input, in turns."""
    times: list[list[float]] = [[], []]
    for _ in range(ROUNDS):
        for encoder, own in zip((served, ours), times, strict=True):
            started = time.process_time()
            getattr(encoder, method)(inputs)
            own.append(1000 * (time.process_time() - started))
    return "{:.0f} / {:.0f}".format(*map(statistics.median, times))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--data", type=Path, default=os.environ.get("DSCLIP_DATA", "."), help="Has flickr8k/.")
    given = parser.parse_args()
    photographs = open_dataset(str(given.data / "flickr8k/test::split=all"), DataConfig(workers=0))
    samples = [photographs.read(number) for number in range(7)]
    images = [Image.open(io.BytesIO(sample.image)) for sample in samples]
    captions = [samples[0].captions[0], "dog", " ".join(samples[1].captions * 3), *samples[2].captions[:4]]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    torch.set_num_threads(1)
    rows = []
    for model in given.models:
        with tempfile.TemporaryDirectory() as folder:
            dsclip("export", model, "--format", "onnx", "--out", f"{folder}/onnx")
            served, ours = Encoder(f"{folder}/onnx", sess_options=options), load(model, device="cpu")
        expected = np.concatenate([ours.encode_images(images), ours.encode_texts(captions)])
        found = [np.concatenate([served.encode_images(images, n), served.encode_texts(captions, n)]) for n in BATCHES]
        row = [model, f"{np.abs(found - expected).max():.0e}", ""]
        if Path(model, "modules.json").exists():
            theirs = SentenceTransformer(model, device="cpu")
            row[-1] = f"{np.abs(np.concatenate([theirs.encode(images), theirs.encode(captions)]) - expected).max():.0e}"
        for method, inputs in (("encode_images", images), ("encode_texts", captions)):
            row += [time_ratio(served, ours, method, inputs[:size]) for size in BATCHES]
        rows.append(row)
        print(row, flush=True)
    header = ["Model", "ONNX differs by", "sentence-transformers by", "1 image", "7 images", "1 caption", "7 captions"]
    print(f"{measured_on()}, on one thread. Times are ONNX / PyTorch, in ms.\n\n{table(header, rows)}")


if __name__ == "__main__":
    main()
