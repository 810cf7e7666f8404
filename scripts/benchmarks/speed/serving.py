"""Compares each model's ONNX export with dsclip's encoder: the largest difference on photographs, and the time.

A model is anything that `dsclip export` takes. If sentence-transformers loads it, that is compared too.
"""

import argparse
import io
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from PIL import Image
from sentence_transformers import SentenceTransformer

from dsclip import load
from dsclip.models.formats.onnx_encoder import Encoder
from scripts.benchmarks.shared.common import dsclip, measured_on, table
from scripts.benchmarks.shared.flickr import add_flickr_flag, read_flickr

BATCHES, ROUNDS = (1, 7), 9


def time_both(onnx_encoder: object, torch_encoder: object, method: str, inputs: list) -> str:
    """Returns the median CPU milliseconds of `method` on raw inputs, as "ONNX / PyTorch". The two take turns."""
    times: list[list[float]] = [[], []]
    for _ in range(ROUNDS):
        for encoder, encoder_times in zip((onnx_encoder, torch_encoder), times, strict=True):
            started = time.process_time()
            getattr(encoder, method)(inputs)
            encoder_times.append(1000 * (time.process_time() - started))
    return "{:.0f} / {:.0f}".format(*map(statistics.median, times))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    add_flickr_flag(parser)
    args = parser.parse_args()
    samples = read_flickr(args.data, "test", limit=max(BATCHES))
    images = [Image.open(io.BytesIO(sample.image)) for sample in samples]
    captions = [samples[0].captions[0], "dog", " ".join(samples[1].captions * 3), *samples[2].captions[:4]]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    torch.set_num_threads(1)
    rows = []
    for model in args.models:
        with tempfile.TemporaryDirectory() as folder:
            dsclip("export", model, "--format", "onnx", "--out", f"{folder}/onnx")
            onnx_encoder, torch_encoder = Encoder(f"{folder}/onnx", sess_options=options), load(model, device="cpu")
        expected = np.concatenate([torch_encoder.encode_images(images), torch_encoder.encode_texts(captions)])
        onnx_embeddings = [
            np.concatenate([onnx_encoder.encode_images(images, size), onnx_encoder.encode_texts(captions, size)])
            for size in BATCHES
        ]
        row = [model, f"{np.abs(onnx_embeddings - expected).max():.0e}", ""]
        if Path(model, "modules.json").exists():
            peer = SentenceTransformer(model, device="cpu")
            peer_embeddings = np.concatenate([peer.encode(images), peer.encode(captions)])
            row[-1] = f"{np.abs(peer_embeddings - expected).max():.0e}"
        for method, inputs in (("encode_images", images), ("encode_texts", captions)):
            row += [time_both(onnx_encoder, torch_encoder, method, inputs[:size]) for size in BATCHES]
        rows.append(row)
        print(row, flush=True)
    header = ["Model", "ONNX differs by", "sentence-transformers by", "1 image", "7 images", "1 caption", "7 captions"]
    print(f"{measured_on()}, on one thread. Times are ONNX / PyTorch, in ms.\n\n{table(header, rows)}")


if __name__ == "__main__":
    main()
