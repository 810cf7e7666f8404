"""Trains recipes/heads.yaml on Flickr8k with a Matryoshka loss and without, and scores narrower embeddings of both.

With --large, it instead gives the small model's peak memory under that loss, at batches 512 and 32,768.
"""

import argparse
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

import dsclip
from scripts.benchmarks.shared.common import (
    GIB,
    cpu_has_bf16,
    ds_config,
    in_own_process,
    measured_on,
    metrics,
    table,
    write_json,
)
from scripts.benchmarks.shared.flickr import add_flickr_flag, read_flickr

DIVISORS, RECALL_AT = (1, 4, 8), 10
PRECISION = "bf16" if torch.cuda.is_available() or cpu_has_bf16() else "fp32"
Embeddings = tuple[Tensor, Tensor]
"""The images' embeddings, and their captions': five for the first image, then five for the second, and so on."""


def matryoshka(images: Tensor, texts: Tensor, scale: Tensor) -> Tensor:
    """Returns the mean of CLIP's loss at four widths, as in docs/own-parts.md."""
    widths = [images.shape[1] // part for part in (1, 2, 4, 8)]
    sliced = [(F.normalize(images[:, :width]), F.normalize(texts[:, :width])) for width in widths]
    return sum(dsclip.clip_loss(*pair, scale) for pair in sliced) / len(sliced)


def train(data: Path, out: Path, name: str) -> Path:
    """Trains the run `plain` or `matryoshka`, and returns its best model's folder."""
    ds_config_path = write_json(
        out / "ds.json", ds_config("auto", "auto", PRECISION) | {"data_types": {"grad_accum_dtype": "fp32"}}
    )
    flags = {"data.train": data, "data.val": data, "data.embeddings_dir": out / "stores", "model.image_size": 112}
    config = dsclip.load_recipe("heads", flags | {"ds_config": ds_config_path, "out": out / name})
    return dsclip.fit(config, loss=matryoshka if name == "matryoshka" else None) / "best"


def embed_split(model: Path, data: Path, split: str) -> Embeddings:
    encoder, samples = dsclip.load(model, precision=PRECISION), read_flickr(data, split)
    texts = encoder.encode_texts(caption for sample in samples for caption in sample.captions)
    return encoder.encode_images(sample.image for sample in samples), texts


def recall(images: Tensor, texts: Tensor) -> str:
    """Returns the text-to-image recall in percent."""
    nearest = (F.normalize(texts) @ F.normalize(images).T).topk(RECALL_AT).indices
    right_image = torch.arange(len(images)).repeat_interleave(len(texts) // len(images))
    return f"{100 * (nearest == right_image[:, None]).any(1).float().mean():.1f}"


def on_principal_axes(embeddings: Embeddings, fitted_on: Embeddings) -> Embeddings:
    """Returns the embeddings in the PCA basis of `fitted_on`. Both sides share a rotation, but not a mean."""
    means = [side.mean(0) for side in fitted_on]
    covariance = sum(torch.cov(side.T) for side in fitted_on)
    axes = torch.linalg.eigh(covariance).eigenvectors.flip(1)
    images, texts = ((side - mean) @ axes for side, mean in zip(embeddings, means, strict=True))
    return images, texts


def peak_memory(batch: int) -> str:
    with tempfile.TemporaryDirectory() as folder:
        ds_config_path = write_json(Path(folder, "ds.json"), ds_config(batch, 512, "fp32"))
        config = dsclip.TrainConfig(str(ds_config_path), f"{folder}/run", steps=1, save=dsclip.SaveConfig(keep=0))
        return f"{metrics(dsclip.fit(config, loss=matryoshka))[-1]['peak_memory_bytes'] / GIB:.2f} GiB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_flickr_flag(parser)
    parser.add_argument("--out", type=Path, default=Path("runs/matryoshka"))
    parser.add_argument("--large", action="store_true")
    args = parser.parse_args()
    if args.large:
        peaks = [in_own_process(peak_memory, batch) for batch in (512, 32768)]
        print(f"{measured_on()}.\n\n{table(['Batch 512', 'Batch 32,768'], [peaks])}")
        return
    data = args.data / "flickr8k"
    plain, nested = (in_own_process(train, data, args.out, name) for name in ("plain", "matryoshka"))
    plain_test = embed_split(plain, args.data, "test")
    variants = {
        "Matryoshka, sliced": embed_split(nested, args.data, "test"),
        "Plain, sliced": plain_test,
        "Plain, reduced by PCA": on_principal_axes(plain_test, embed_split(plain, args.data, "val")),
    }
    widths = [plain_test[0].shape[1] // divisor for divisor in DIVISORS]
    rows = [
        [name, *(recall(images[:, :width], texts[:, :width]) for width in widths)]
        for name, (images, texts) in variants.items()
    ]
    print(f"{measured_on()}, in {PRECISION}.\n\n{table([f'Recall at {RECALL_AT} (%), by width', *widths], rows)}")


if __name__ == "__main__":
    main()
