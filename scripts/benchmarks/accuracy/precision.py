"""How far a model's embeddings in fp16 and bf16 lie from those in fp32, on Flickr8k's photographs and captions."""

import argparse
import os
from pathlib import Path

import torch.nn.functional as F

import dsclip
from dsclip.data.find.resolver import open_dataset
from scripts.benchmarks.shared.common import measured_on, table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=os.environ.get("DSCLIP_DATA", "."), help="Has flickr8k/.")
    parser.add_argument("--model", default="hf-hub:google/siglip-base-patch16-224")
    parser.add_argument("--pairs", type=int, default=32)
    given = parser.parse_args()
    dataset = open_dataset(f"{given.data}/flickr8k/test::split=all", dsclip.DataConfig(workers=0))
    samples = [dataset.read(number) for number in range(given.pairs)]

    embedded = {}
    for precision in ("fp32", "fp16", "bf16"):
        encoder = dsclip.load(given.model, precision=precision)
        images = encoder.encode_images(sample.image for sample in samples)
        embedded[precision] = images, encoder.encode_texts(sample.captions[0] for sample in samples)

    exact_images, exact_texts = embedded.pop("fp32")
    rows = []
    for precision, (images, texts) in embedded.items():
        distances = [F.pairwise_distance(*pair, eps=0) for pair in ((images, exact_images), (texts, exact_texts))]
        shifts = (images @ texts.T - exact_images @ exact_texts.T).abs()
        rows.append([precision, *(f"{each.max():.1e}" for each in (*distances, shifts))])
    header = ["The largest distance from fp32", "Of an image", "Of a caption", "Of a score"]
    print(f"{measured_on()}, {given.pairs} pairs.\n\n{table(header, rows)}")


if __name__ == "__main__":
    main()
