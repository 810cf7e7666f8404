"""Measures how far a model's fp16 and bf16 embeddings lie from its fp32 ones, on Flickr8k's pairs."""

import argparse

import torch.nn.functional as F

import dsclip
from scripts.benchmarks.shared.common import measured_on, table
from scripts.benchmarks.shared.flickr import add_flickr_flag, read_flickr


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_flickr_flag(parser)
    parser.add_argument("--model", default="hf-hub:google/siglip-base-patch16-224")
    parser.add_argument("--pairs", type=int, default=32)
    args = parser.parse_args()
    samples = read_flickr(args.data, "test", limit=args.pairs)

    embeddings = {}
    for precision in ("fp32", "fp16", "bf16"):
        encoder = dsclip.load(args.model, precision=precision)
        images = encoder.encode_images(sample.image for sample in samples)
        embeddings[precision] = images, encoder.encode_texts(sample.captions[0] for sample in samples)

    exact_images, exact_texts = embeddings.pop("fp32")
    rows = []
    for precision, (images, texts) in embeddings.items():
        distances = [F.pairwise_distance(*pair, eps=0) for pair in ((images, exact_images), (texts, exact_texts))]
        score_errors = (images @ texts.T - exact_images @ exact_texts.T).abs()
        rows.append([precision, *(f"{errors.max():.1e}" for errors in (*distances, score_errors))])
    header = ["The largest distance from fp32", "Of an image", "Of a caption", "Of a score"]
    print(f"{measured_on()}, {args.pairs} pairs.\n\n{table(header, rows)}")


if __name__ == "__main__":
    main()
